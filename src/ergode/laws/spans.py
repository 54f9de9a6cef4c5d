"""The stretch of one continuous variable that is solved on, and how finely."""

import math

import numpy as np

from ergode.engine import graph
from ergode.engine.functions import any_of
from ergode.laws import meshes
from ergode.laws.axes import NO_GATES, Axis, End
from ergode.laws.landmarks import Landmarks
from ergode.laws.layers import Layer
from ergode.laws.meshes import SCORES, Sizes
from ergode.laws.ripples import Ripples
from ergode.laws.walls import WallTests

_MIDDLE = len(SCORES) // 2
_TWELFTHS = np.linspace(0, 1, 12)
_LONG_TAILS = 8
_PINCH, _LAYERS = 1e-4, 4
_EARLY_SHARE = 0.7
_BLOCKS_ACROSS_WELLS = 24
_NOWHERE = Sizes.of([], [])


class Span:
    """It runs from `reach[0]` to `reach[1]`, within the `walls`, and always covers the `needed` places."""

    def __init__(self, landmarks: Landmarks, number: int, given: tuple[float, float, int] | None) -> None:
        model = landmarks.model
        self.name, self.given, self._landmarks, self._number = model.spatial[number], given, landmarks, number
        self.centre = landmarks.centre[self.name]
        self.ripples, self._wall_tests = Ripples(landmarks, number), WallTests(landmarks, number)
        self.walls, self._kinds = self._find_walls()
        self._ending = any_of([*model.exits, model.crossing])
        self._ends_alone = graph.symbols_in(self._ending) & {"t", *model.equations.variables} == {self.name}
        self.goals = self._find_goals()
        self.gates = list(NO_GATES)
        self._open_walls_at_goals()
        self._is_rippled = len(model.spatial) == 1 and self.ripples.exist()
        # Without noise, or in discrete time, a cell is instead cut where a move from it changes abruptly.
        is_diffusing = model.noisy[number] and not model.is_stepwise
        changes = [term.expression for _, term in model.equations.updates] * is_diffusing
        formulas = [*model.equations.dynamics, *model.borders, *changes]
        self.anchors = np.union1d(self.goals, landmarks.thresholds(self.name, formulas))
        # Without noise to damp them, ripples spread from wherever the width of a flow's cells jumps.
        self._is_carried = model.is_flowing and not model.noisy[number]
        self._breaks = [each for each in self.anchors if not self._is_carried and each not in self.goals]
        self.sizes, self._fixed, self.needed = _NOWHERE, _NOWHERE, np.empty(0)
        self.reach = [max(given[0], self.walls[0]), min(given[1], self.walls[1])] if given else [0.0, 0.0]
        # The narrowest and the widest standard deviation that the law shows, for choosing the result's cells.
        self.finest = self.broadest = np.inf
        self.narrowest = np.inf  # Like `broadest`, at the middle of the law, where `finest` is at any part.
        self._widenings = [0.0, 0.0]
        self._bulk = (-np.inf, np.inf)
        # A passage may fail by drifting for ever toward a wall where the noise fades: that is a far end.
        sides = zip(self.walls, self._kinds, strict=True)
        self._fading = [
            bool(model.exits) and kind is End.WALL and self._wall_tests.fades(wall) for wall, kind in sides
        ]
        self._first_extent, self._divides = 0.0, np.empty(0)
        self.layers: dict[int, Layer] = {}  # By side.
        self._blocks: tuple[tuple, list[np.ndarray]] = (), []

    def _find_goals(self) -> np.ndarray:
        """The thresholds of exits and resets. A mere kink, such as that of `abs(x) >= 1` at 0, is none."""
        model = self._landmarks.model
        goals = self._landmarks.thresholds(self.name, [*model.exits, model.crossing])
        if len(goals) < 2 or not self._ends_alone:
            return goals
        middles = goals[:-1] + np.diff(goals) / 2
        between = self._is_barred(
            np.concatenate([[2 * goals[0] - middles[0]], middles, [2 * goals[-1] - middles[-1]]])
        )
        return goals[(between[:-1] != between[1:]) | (between[1:] != self._is_barred(goals))]

    def _is_barred(self, places: np.ndarray) -> np.ndarray:
        """Whether no path can stay there, whatever the time and the other variables."""
        ends = self._ends_alone and self._landmarks.evaluate([self._ending], {self.name: places})[0]
        return np.broadcast_to(ends, places.shape)

    def _find_walls(self) -> tuple[list[float], list[End]]:
        system = self._landmarks.model.system
        self._declared = system.ends.get(self.name, (-np.inf, np.inf))
        if self.name in system.ends and system.equations.walls[self.name].wraps:
            return list(self._declared), [End.WRAP, End.WRAP]
        natural = self._wall_tests.natural()
        walls = [max(self._declared[0], natural[0]), min(self._declared[1], natural[1])]
        kinds = [
            self._wall_tests.kind(wall, inward) if np.isfinite(wall) else End.OPEN
            for wall, inward in zip(walls, (1, -1), strict=True)
        ]
        return walls, kinds

    def _open_walls_at_goals(self) -> None:
        """An exit needs cells beyond it, even at a wall, unless paths can never get there."""
        self._singular = np.array(
            [wall for wall, kind in zip(self.walls, self._kinds, strict=True) if kind is End.STILL]
        )
        for side, wall in enumerate(self.walls):
            kind = self._kinds[side]
            if wall not in self.goals or kind is End.WRAP:
                continue
            fades = kind is not End.STILL and self._wall_tests.fades(wall)
            if fades or self._wall_tests.repels(wall, 1 - 2 * side):
                self._kinds[side] = End.WALL
            else:
                self.walls[side], self._kinds[side] = (np.inf if side else -np.inf), End.OPEN
                if not self._ends_alone:
                    self.gates[side] = wall

    @property
    def ends(self) -> tuple[End, End]:
        low, high = (
            self._kinds[side] if self.reach[side] == self.walls[side] else End.OPEN for side in (0, 1)
        )
        return (End.OPEN, End.OPEN) if (low is End.WRAP) != (high is End.WRAP) else (low, high)

    @property
    def is_enclosed(self) -> bool:
        """Whether an exit's threshold lies on each side of the start, and the exit holds beyond both."""
        if not (
            len(self.goals) and self.reach[0] < self.goals[0] < self.centre < self.goals[-1] < self.reach[1]
        ):
            return False
        exits = self._landmarks.model.exits
        return bool(np.all(self._landmarks.evaluate([any_of(exits)], {self.name: np.array(self.reach)})[0]))

    @property
    def length(self) -> float:
        return self.reach[1] - self.reach[0]

    @property
    def bulk_length(self) -> float:
        return min(self._bulk[1] - self._bulk[0], self.length)

    def cover(self, low: float, high: float) -> None:
        """Span these ends, or run on to a wall that is near them."""
        low, high = min(low, self.needed.min(initial=low)), max(high, self.needed.max(initial=high))
        pad = 1e-9 * max(abs(low), abs(high)) * (high - low < 1e-9 * abs(high))
        length, room = high - low + 2 * pad, self.walls[1] - self.walls[0]
        near = np.inf if room < 20 * length or self._kinds[0] is End.WRAP else length / 2
        # The many cells at a wall with a power law are not worth having unless they are needed.
        nears = [1e-9 * length if side in self.learned_layers else near for side in (0, 1)]
        self.reach = [
            self.walls[0] if low - self.walls[0] < nears[0] else low - pad,
            self.walls[1] if self.walls[1] - high < nears[1] else high + pad,
        ]
        for side in (0, 1):
            if self._fading[side] and self.walls[side] != self.centre:
                self._approach(side, 1e-3)
        self._first_extent = (
            max(self._first_extent, self._extent) if not any(self._widenings) else self._first_extent
        )

    def draw_in(self, low: float, high: float) -> None:
        """Shrink to these ends."""
        self.reach = [max(low, self.reach[0]), min(high, self.reach[1])]
        self.calm()

    def calm(self) -> None:
        """Let any further widening start gently."""
        self._widenings = [-0.5, -0.5]

    def _approach(self, side: int, share: float) -> None:
        """End short of a wall, by this share of the distance from the centre."""
        wall = self.walls[side]
        gap = max(abs(self.centre - wall) * share, 1e-9 * abs(wall))
        self.reach[side] = wall - gap if side else wall + gap
        self._fixed |= Sizes.of(self.reach[side], gap / 2)

    @property
    def _extent(self) -> float:
        shares = (self._gap_share(side) for side in (0, 1) if self._fading[side])
        return self.length / min((share for share in shares if share), default=1.0)

    def _gap_share(self, side: int) -> float:
        return abs(self.reach[side] - self.walls[side]) / (abs(self.centre - self.walls[side]) or 1.0)

    @property
    def spread(self) -> float:
        """How many times further out the ends are than they first were, or infinity if they must stop."""
        if any(self._widenings) and self.length > self._landmarks.horizon:
            return np.inf
        return self._extent / self._first_extent if self._first_extent else 1.0

    def require_wells(self, places: np.ndarray, widths: np.ndarray) -> None:
        """Apart from what lies where no path can stay, beyond an exit or the threshold of a reset."""
        needed, is_open = self.needed, ~self._is_barred(places)
        self._require(places[is_open], widths[is_open], margin=6.0)
        added = self.needed[len(needed) :]
        self.needed = np.append(needed, added[~self._is_barred(added)])

    def _require(self, places: np.ndarray, lengths: np.ndarray, margin: float) -> None:
        """Always resolve these places, and cover `margin` lengths on each side of them."""
        inside = (places >= self.walls[0]) & (places <= self.walls[1])
        places, lengths = places[inside], lengths[inside]
        self.needed = np.concatenate([self.needed, places - margin * lengths, places + margin * lengths])
        if len(places):  # What lies between them matters too: it sets the height of a barrier.
            low, high = min(places.min(), self.centre), max(places.max(), self.centre)
            passage = Sizes.of(np.linspace(low, high, 9), max((high - low) / 6, lengths.min()))
            self._fixed |= Sizes.of(places, lengths) | passage

    def pinch(self, places: np.ndarray, share: float = _PINCH) -> None:
        """Close in on points where a density may be infinite."""
        inside = places[(places >= self.reach[0]) & (places <= self.reach[1])]
        self._fixed |= Sizes.of(inside, self.length * share)

    def require_basins(self, wells: np.ndarray, divides: np.ndarray) -> None:
        """Cover wells that only jumps join, on cells that are alike all the way, so as to favour none."""
        if not np.ptp(wells) > 1e-6 * np.abs(wells).max():
            return
        places = np.linspace(wells.min(), wells.max(), 2 * _BLOCKS_ACROSS_WELLS + 1)
        self.needed = np.append(self.needed, wells + np.ptp(wells) / 20 * np.array([[-1], [1]]))
        self._fixed |= Sizes.of(
            places, np.ptp(wells) / _BLOCKS_ACROSS_WELLS * len(self._landmarks.model.spatial)
        )
        # A cell that lay across a divide would send all that lands in it to one side.
        self._divides = divides

    def release_walls(self) -> None:
        """Take the node off a wall that paths grow away from: in the long run it would trap them all."""
        for side, inward in enumerate((1, -1)):
            wall, power = self.walls[side], 0.0
            if self._kinds[side] is End.STILL:
                power = self._wall_tests.escape_power(wall, inward)
            elif self._kinds[side] is End.OPEN and np.isfinite(wall := self._wall_tests.hidden_wall(inward)):
                power = np.nan
            if power:
                self._release(side, wall, power)

    def _release(self, side: int, wall: float, power: float) -> None:
        self.walls[side], self._kinds[side] = wall, End.WALL
        may_grow = self._wall_tests.may_grow(wall, 1 - 2 * side)
        self.layers[side] = Layer(wall, abs(self.centre - wall), power, may_grow)
        self._fixed |= Sizes.of(wall, self.layers[side].length)
        if self.given:
            self.reach = [max(self.given[0], self.walls[0]), min(self.given[1], self.walls[1])]
        # A well on the wall may take everything in the end, however far the law seems to stay from it.
        gaps = np.abs(self._landmarks.wells()[:, self._number] - wall)
        if len(self._landmarks.model.spatial) == 1 or (gaps < 1e-6 * abs(self.centre - wall)).any():
            self.needed = np.append(self.needed, wall)

    def thin_layers(self, edges: np.ndarray, masses: np.ndarray) -> bool:
        """Suit the blocks at the walls to this law. The result says whether that changed the cells."""
        thinned = [each for each in self.layers.values() if each.learn(edges, masses)]
        for layer in thinned:
            self._fixed |= Sizes.of(layer.wall, layer.length)
        return bool(thinned)

    @property
    def learned_layers(self) -> dict[int, Layer]:
        return {side: each for side, each in self.layers.items() if each.is_learned}

    def require_goals(self) -> None:
        """The nearest threshold of an exit on each side."""
        if not len(self.goals):
            return
        goals = np.append(self.goals[self.goals < self.centre][-1:], self.goals[self.goals > self.centre][:1])
        distances = np.abs(goals - self.centre)
        self._require(goals, distances / 6, margin=1.0)
        self._fixed |= Sizes.of(self.centre, distances / 4)
        if self._landmarks.model.has_leaps and len(self._landmarks.model.spatial) == 1:
            # Of the jumps that land short of an exit, weak noise carries over only those in a thin layer.
            layers = self._landmarks.layers(goals)
            self._fixed |= Sizes.of(
                goals[layers > 0], np.maximum(_LAYERS * layers, distances / 300)[layers > 0]
            )
        singular = np.isin(goals, self._singular)
        self._fixed |= Sizes.of(goals[singular], distances[singular] * 1e-7)

    def require_target(self, ends: np.ndarray) -> None:
        """Resolve a region that reaches between these along this variable."""
        if np.isfinite(ends).all():
            self._require(ends, np.full(2, np.ptp(ends) / 2), margin=1.0)

    def guess(self, horizon: float) -> None:
        """From the drift and the noise at the start."""
        landmarks, spread = self._landmarks, self._landmarks.spread[self.name]
        drift, variance = landmarks.motion(self._number)
        time = min(horizon, landmarks.relaxation)
        time = time if time < np.inf else landmarks.timescale()
        time = landmarks.steady_for(self._number, time)
        scale = max(math.sqrt(variance * time), np.ptp(spread) / 6, abs(drift) * time / 20)
        scale = min(scale or abs(self.centre) / 100 or 1.0, self.walls[1] - self.walls[0])
        low, high = spread[0] + min(drift * time, 0), spread[-1] + max(drift * time, 0)
        self.sizes = Sizes.of(low + (high - low) * _TWELFTHS, max(scale, (high - low) / 12))
        low, high = low - 7 * scale, high + 7 * scale
        below, above = self.goals[self.goals < spread[0]], self.goals[self.goals > spread[-1]]
        self.cover(below[-1] if len(below) else low, above[0] if len(above) else high)
        self.finest = self.broadest = scale

    def focus(self, wait: float) -> None:
        """Within a given grid, resolve the law this long after the start."""
        drift, variance = self._landmarks.motion(self._number)
        width = max(math.sqrt(variance * wait), np.ptp(self._landmarks.spread[self.name]) / 6)
        self._fixed = Sizes.of(self.centre + drift * wait + width * np.array([-2, 0, 2]), width)

    def fit(self, quantiles: np.ndarray, floor: float, early: slice = slice(0)) -> bool:
        """Resolve laws with these quantiles. The result says whether the cells were already near enough.

        The `early` rows are not asked for. Their moments survive on coarse cells, which are much less stiff.
        """
        lengths = np.ptp(quantiles, axis=1)
        if not len(quantiles) or not lengths.max():
            return True
        least = floor * lengths
        least[early] = np.maximum(least[early], _EARLY_SHARE * lengths[early.stop :].min() / np.ptp(SCORES))
        quantiles, least = quantiles[lengths > 0], least[lengths > 0, None]
        if End.STILL in self.ends:  # An atom at the wall would draw the cells in without end.
            least = np.maximum(least, 1e-6 * lengths.max())
        least = np.maximum(least, min((each.length for each in self.learned_layers.values()), default=0.0))
        before, self.sizes = self.sizes | self._fixed, Sizes.resolving(quantiles, least)
        self._bulk = (min(quantiles[:, 2].min(), self.centre), max(quantiles[:, -3].max(), self.centre))
        self._measure(quantiles)
        is_resolved = self._resolves(before, self.sizes, 3)
        self.sizes |= self._beside_shrinking(quantiles)
        return is_resolved

    def _beside_shrinking(self, quantiles: np.ndarray) -> Sizes:
        """Steps that multiply would be pushed back from the last cell, so it lies far out in the tail."""
        wall = self.walls[0]
        if not (self._landmarks.model.is_stepwise and self._wall_tests.fades(wall)):
            return _NOWHERE
        outer, inner = quantiles[:, [0, 3]].T - wall
        return Sizes.of(wall, (outer**2 / inner).min()) if (outer > 0).all() else _NOWHERE

    def suits(self, quantiles: np.ndarray) -> bool:
        """Whether laws with these quantiles are resolved as it is, and fill a fair part of it."""
        self._measure(quantiles)
        is_filled = np.ptp(quantiles) > self.length / 5
        return is_filled and self._resolves(self.sizes | self._fixed, Sizes.resolving(quantiles, 0.0), 2)

    def _measure(self, quantiles: np.ndarray) -> None:
        cores = np.diff(quantiles[:, _MIDDLE - 2 : _MIDDLE + 3]) / (SCORES[1] - SCORES[0])
        middles = cores[:, 1:3].mean(axis=1)
        self.finest, self.narrowest, self.broadest = map(float, (cores.min(), middles.min(), middles.max()))

    def _resolves(self, sizes: Sizes, wanted: Sizes, slack: float) -> bool:
        return bool((np.minimum(sizes.at(wanted.places), self.length / 6) < slack * wanted.lengths).all())

    def include(self, quantiles: np.ndarray) -> None:
        """Resolve laws with these quantiles too."""
        self.sizes |= Sizes.resolving(quantiles, np.ptp(quantiles) / 100)

    def level(self) -> None:
        """Use even cells, except in tails that are far longer than the bulk of the law."""
        self.sizes, self._fixed, (low, high) = _NOWHERE, _NOWHERE, self._bulk
        if 0 < _LONG_TAILS * (high - low) < self.length:
            self.sizes = Sizes.of(np.linspace(low, high, 9), (high - low) / 2)

    @property
    def is_even(self) -> bool:
        return self.sizes is _NOWHERE

    def widen(self, side: int, boldness: float) -> None:
        """Move one end out, further each time."""
        if self.reach[side] == self.walls[side]:  # Then a jump has crossed a natural wall.
            self.walls[side], self._kinds[side] = self._declared[side], End.OPEN
            if np.isfinite(self.walls[side]):
                self._kinds[side] = End.WALL
        self._widenings[side] += 1
        count = self._widenings[side]
        factor = boldness * 2.0 ** (count if boldness < 1 else count * (count + 1) // 2 - (count < 1))
        if self._fading[side] and self._gap_share(side):
            self._approach(side, self._gap_share(side) / (10 * factor))
            return
        step = max(abs(self.reach[side] - self.centre), self.length / 4) * factor
        self.reach[side] += step if side else -step
        self.reach = [max(self.reach[0], self.walls[0]), min(self.reach[1], self.walls[1])]

    def axis(self, level: int, given_cells: int) -> Axis:
        """With `level` cells to a block, or else `given_cells` over the grid that the user gave."""
        plan = (*self.reach, self.sizes, self._fixed)
        if plan != self._blocks[0]:
            ripples = _NOWHERE
            if self._is_rippled:
                ripples = self.ripples.sizes(*self.reach)
                steps = self.ripples.steps(*self.reach)
                below, above = self.anchors.searchsorted(steps + np.array([[-1e-10], [1e-10]]) * self.length)
                self.anchors = np.union1d(self.anchors, new := steps[below == above])
                self._breaks += list(new)
            self._blocks = plan, self._planned(self.sizes | self._fixed | ripples)
        if not self._blocks[1]:
            return Axis.between(np.linspace(self.reach[0], self.reach[1], given_cells + 1), self.ends)
        cells = level if self.given is None else math.ceil(given_cells / 8)
        return meshes.subdivided(self._blocks[1], cells, self.ends, self._breaks)

    def _planned(self, sizes: Sizes) -> list[np.ndarray]:
        """The blocks. A given grid has eight, and more where it is too coarse; none if even cells will do."""
        low, high = self.reach
        if self.given is None:
            anchors = self.goals if self._is_carried and self.is_even else self.anchors
            return meshes.blocks(low, high, sizes, np.union1d(anchors, self._divides))
        lengths = sizes.lengths * max(self.given[2] / 128, 1)  # Its blocks hold more cells.
        is_finer, breaks = lengths < self.length / 40, [each for each in self._breaks if low < each < high]
        if not (len(self.goals) or breaks or is_finer.any()):
            return []
        pad = np.where(np.isin(self.reach, self.goals), self.length / 8, 0.0) * [-1, 1]
        sizes = Sizes.of(np.linspace(low, high, 64), self.length / 8) | Sizes(
            sizes.places[is_finer], lengths[is_finer]
        )
        return meshes.blocks(low + pad[0], high + pad[1], sizes, np.union1d(self.goals, breaks))
