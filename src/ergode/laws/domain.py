"""Finding where a law lives, and the ladder of ever finer grids on which it is solved there.

In one dimension, coarse solutions show where the law is and the grid closes in on it. In more, a coarse grid
would blur the law too much for that, and a few sample paths are used instead. Either way, an end through
which probability is then seen to leave is moved out.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import special

from ergode.engine import graph
from ergode.laws.atoms import atoms_on
from ergode.laws.axes import Axis, End
from ergode.laws.landmarks import Landmarks, landmarks_of
from ergode.laws.law import Law
from ergode.laws.meshes import SCORES, coarsened, quantiles_of, score_quantiles
from ergode.laws.model import Model
from ergode.laws.request import Request
from ergode.laws.spans import Span
from ergode.laws.targets import targets_of

PILOT_LEVEL = 5
# Cells to a block, by the number of dimensions, and the most states that refinement may ask for.
_LEVELS = {
    0: (1,),
    1: tuple(8 * 2**power for power in range(12)),
    2: (4, 6, 9, 13, 19, 28, 42, 63),
    3: (2, 3, 4, 6, 8, 11, 15),
}
_MOST_REFINED = {1: 300_000, 2: 500_000, 3: 1_500_000}
_ROUGH_RUNG, _MOST_ROUGH_CELLS = {1: 3, 2: 2, 3: 1}, 7000
_FEWEST_GIVEN, _MOST_GIVEN, _CHEAPLY_HALVED = {1: 128, 2: 36, 3: 21}, {2: 72, 3: 30}, 300
# The result's cells to a standard deviation, and the least and the most of them along one variable.
_RESULT_CELLS = {1: (40, 400, 20_000), 2: (10, 80, 400), 3: (5, 40, 100)}
RESULT_ENTRIES, _FINER_AT_WALLS = 1e7, 100
_NEGLECTED_TAIL = 1e-8
_MOST_ZOOMS, _GENTLE_PINCH, _WINDOW_PINCH = 8, 3e-3, 3e-4
_SCOUTED_SCORE, _COVERED_SCORE = 2.5, 5.2
_FEWEST_SCOUTS = 200


def rough_variables(model: Model) -> list[str]:
    """The continuous variables that may have atoms: no Wiener process reaches them, or steps are cut."""
    smooth = {
        name for name, noisy in zip(model.spatial, model.noisy, strict=True) if noisy and not model.stops
    }
    for _ in model.spatial:
        driven = zip(model.spatial, model.drift, strict=True)
        smooth |= {name for name, drift in driven if graph.symbols_in(drift) & smooth}
    return [name for name in model.spatial if name not in smooth]


def sample_times(times: np.ndarray, since: float) -> np.ndarray:
    """A few times that show the whole course of the law, and its narrowest at any of the given ones."""
    waits = times[times > since] - since
    if not len(waits):
        return times
    early = waits[0] * 3.0 ** np.arange(math.ceil(math.log(waits[-1] / waits[0], 3)))
    return np.union1d(since + np.union1d(early, waits[-1] * np.arange(1, 12) / 12), times[-1:])


def most_result_cells(dimensions: int, rows: int) -> int:
    _, least, most = _RESULT_CELLS[dimensions]
    return max(min(most, int((RESULT_ENTRIES / rows) ** (1 / dimensions))), least)


class Domain:
    def __init__(self, request: Request, landmarks: Landmarks | None = None) -> None:
        self.request, self.model = request, request.model
        self.dimensions = len(self.model.spatial)
        self.landmarks = landmarks or landmarks_of(self.model, request.start)
        self.spans = [
            Span(self.landmarks, number, request.grid.get(name))
            for number, name in enumerate(self.model.spatial)
        ]
        self.free = [span for span in self.spans if span.given is None]
        self.rough = rough_variables(self.model)
        self.levels = _LEVELS[self.dimensions]
        self._found_atoms: dict[tuple[float, ...], np.ndarray] = {}
        self._tightenings, self._is_partly_smooth = 0, False
        self.closes_in = self.dimensions == 1 and bool(self.free)

    def require_start(self) -> None:
        for span in self.spans:
            if span.given and not span.reach[0] <= span.centre <= span.reach[1]:
                raise ValueError(
                    f"{span.name!r} starts at {span.centre:g}, outside its grid, {span.given[0]:g} to "
                    f"{span.given[1]:g}. Widen the grid, or leave it out to have one chosen."
                )

    def survey(self, times: np.ndarray | None) -> None:
        """Make a first choice of cells for the law at these times, or else in the long run."""
        since = self.request.since
        wells = self.landmarks.wells() if times is None and self.free else np.empty((0, self.dimensions))
        targets = targets_of(self.landmarks) if self.dimensions > 1 else []
        for span in self.free:
            span.require_goals()
            for extent in targets:
                span.require_target(extent[self.spans.index(span)])
            places = wells[:, 0] if self.closes_in else np.empty(0)
            widths = self.landmarks.well_widths(places)
            if len(places):
                span.require_wells(places[widths > 0], widths[widths > 0])
            span.guess(np.inf if times is None else times[-1] - since)
            if len(places) and not self.model.exits:
                span.pinch(places[widths == 0])
            if self.dimensions > 1 and any(np.isfinite(each.gates).any() for each in self.spans):
                span.pinch(span.goals, _WINDOW_PINCH)  # The flux is infinite at the rim of a window.
        if times is not None and times[-1] == since:
            return
        if self.free and not self.closes_in:
            self._scout(times, wells)
        elif times is not None and self.model.noisy == [True] and not self.free:
            self.spans[0].focus(times[times > since][0] - since)

    def _scout(self, times: np.ndarray | None, wells: np.ndarray) -> None:
        found, early = self._scouted_quantiles(times)
        if not all(len(found[span.name]) for span in self.free):
            return
        latest = np.array([found[name][-1] for name in self.model.spatial])
        hidden = wells[((wells < latest[:, 0]) | (wells > latest[:, -1])).any(axis=1)]
        for span in self.free:
            number, quantiles = self.spans.index(span), found[span.name]
            shifts = hidden[:, number] - latest[number, len(SCORES) // 2]
            shifts = shifts[(hidden[:, number] > span.walls[0]) & (hidden[:, number] < span.walls[1])]
            resolved = quantiles[-1:] if times is None and not self.model.exits else quantiles
            resolved = np.vstack([resolved, quantiles[-1] + shifts[:, None]])
            if np.ptp(resolved):
                covered = np.vstack([quantiles, resolved])
                slopes = (covered[:, [1, -2]] - covered[:, [3, -4]]) / (SCORES[-2] - SCORES[-4])
                tails = covered[:, [1, -2]] + slopes * (_COVERED_SCORE - _SCOUTED_SCORE)
                span.cover(min(tails.min(), span.centre), max(tails.max(), span.centre))
                span.fit(resolved, floor=1 / 60, early=early)

    def _scouted_quantiles(self, times: np.ndarray | None) -> tuple[dict[str, np.ndarray], slice]:
        """Follow paths to the last time, or until their spread has settled or most have stopped.

        The slice holds the rows that come before any time that was asked for.
        """
        since, unit = self.request.since, self.landmarks.timescale()
        end = np.inf if times is None else times[-1] - since
        for horizon in unit * 16 * 4.0 ** np.arange(4):
            horizon = end if end < 4 * horizon else horizon
            asked = np.array([horizon / 32]) if times is None else times[times < since + horizon] - since
            samples = sample_times(np.append(asked, horizon), 0.0)
            paths = self.request.scout(samples)
            found = {name: _sample_quantiles(paths[name]) for name in self.model.spatial}
            stopped = np.isnan(paths[self.model.spatial[0]][:, -1]).mean() > 0.5
            if horizon == end or stopped or all(map(_has_settled, found.values())):
                break
        if times is None:
            return found, slice(0)
        early = int((samples < min(times[times > since][0] - since, horizon) * 0.999).sum())
        if self.request.start is None and times[0] > since:
            return found, slice(early)
        found = {name: np.vstack([self.landmarks.spread[name], each]) for name, each in found.items()}
        return found, slice(1, early + 1)

    def close_in(self, pilot: Callable[[list[Axis]], tuple[Law, np.ndarray]], threshold: float) -> bool:
        """In one dimension, fit the cells to coarse solutions, each given with its loss at either end.

        The result is false if the law kept shrinking, or kept escaping.
        """
        span, zooms, trims, trimmed = self.spans[0], 0, True, False
        while zooms < _MOST_ZOOMS:
            law, losses = pilot(self.axes(PILOT_LEVEL))
            if self.widen(losses, threshold):
                trims = trims and not trimmed  # The tail that was cut off is a way to somewhere else.
                if self.has_spread(1e15):
                    return False
                continue
            edges, masses, length = law.edges[span.name], law.marginal(span.name), span.length
            tails = quantiles_of(edges, masses, np.array([_NEGLECTED_TAIL, 1 - _NEGLECTED_TAIL]))
            if trims and len(tails):
                pad = np.ptp(tails) / 40
                span.cover(tails.min() - pad, tails.max() + pad)
                span.calm()
                trimmed = True
            is_rough = bool(self.rough) and len(masses) > 1
            floor = 1 / 30 if is_rough else 1e-3 if self.rough else 0.0
            is_resolved = span.fit(score_quantiles(edges, masses), floor)
            zooms += 3 if is_rough else 1
            if is_resolved and span.length > length / 4:
                return True
        return False

    def accepts(self, law: Law) -> bool:
        """In one dimension, whether the first guess suits a coarse solution well enough to stay."""
        span = self.spans[0]
        rows = sorted({round(len(law.masses) ** (step / 11)) - 1 for step in range(12)})
        quantiles = score_quantiles(law.edges[span.name], law.marginal(span.name)[rows])
        return len(quantiles) == len(rows) and span.suits(quantiles)

    def expect_atoms(self, wait: float) -> None:
        """An atom may be anywhere along a rough variable, so its cells are even, and fine from the first.

        They are finer still where the density will have become infinite after this `wait`.
        """
        for span in self.free:
            if span.name in self.rough and not self.model.stops:
                span.level()
                if self.closes_in and self.model.is_flowing and self.model.jumps:
                    span.pinch(self.landmarks.heaps(wait), _GENTLE_PINCH)
                blocks = len(span.axis(1, 0))
                levels = _LEVELS[self.dimensions]
                rung = _ROUGH_RUNG[self.dimensions] - (round(math.log2(blocks / 6)) if self.closes_in else 0)
                self.levels = levels[max(rung, 1) :]
                others = [each for each in self.spans if each.name not in self.rough]
                self._is_partly_smooth = not self.request.grid and self._are_smooth(others)

    def widen(self, losses: np.ndarray, threshold: float) -> bool:
        """Move out each end that is ours to choose and loses more than the threshold."""
        widened = False
        for span, pair in zip(self.spans, np.abs(losses[: 2 * self.dimensions]).reshape(-1, 2), strict=True):
            for side in np.flatnonzero(pair > threshold) if span.given is None else ():
                is_bold = self.dimensions == 1 and not self.spans[0].ripples.reach_far()
                span.widen(int(side), boldness=1.0 if is_bold else 0.25)
                widened = True
        return widened

    def tighten(self, law: Law, threshold: float) -> bool:
        """Draw in ends that are far too wide for a variable that only jumps.

        Coarse solutions spread short jumps too far, and blurring over a range that wide would hide any error.
        """
        if not (self.closes_in and self.rough and law.edges) or self._tightenings == _MOST_ZOOMS:
            return False
        span, shares = self.spans[0], np.array([threshold / 3, 1 - threshold / 3])
        tails = quantiles_of(law.edges[span.name], law.marginal(span.name), shares)
        tails, length = np.append(tails, span.needed), span.length
        if self.model.is_flowing or not self.model.jumps or np.ptp(tails) > length / 4:
            return False
        span.draw_in(tails.min() - np.ptp(tails) / 4, tails.max() + np.ptp(tails) / 4)
        self._tightenings += 1
        return span.length < length

    def has_spread(self, factor: float) -> bool:
        return any(span.spread > factor for span in self.spans)

    @property
    def is_smooth(self) -> bool:
        return not self.rough and self._are_smooth(self.spans)

    def _are_smooth(self, spans: list[Span]) -> bool:
        """Whether nothing is in sight that would put a kink in the law along these, or an edge to it."""
        ends = {end for span in spans for end in span.ends}
        return bool(ends) and ends <= {End.OPEN, End.WRAP} and self.model.is_smooth

    def axes(self, level: int, smooth: bool = False) -> list[Axis]:
        return [self._axis(span, level, smooth) for span in self.spans]

    def _axis(self, span: Span, level: int, smooth: bool) -> Axis:
        if self._is_partly_smooth and span.name not in self.rough:
            # Cells as fine as a rough variable's would only make the equation stiff.
            level, smooth = round(level * _LEVELS[self.dimensions][0] / self.levels[0]), True
        axis = replace(span.axis(level, self._given_cells(span, level)), gates=(span.gates[0], span.gates[1]))
        if self.dimensions == 1 and not (
            self.model.is_flowing or self.model.is_stepwise or self.request.start
        ):
            return replace(axis, atoms=self._atoms(span, axis))
        return axis.smooth() if smooth else axis

    def _atoms(self, span: Span, axis: Axis) -> np.ndarray:
        if (reach := tuple(span.reach)) not in self._found_atoms:
            self._found_atoms[reach] = atoms_on(axis, self.landmarks, span.anchors)
        return self._found_atoms[reach]

    def _given_cells(self, span: Span, level: int) -> int:
        """A user's grid is the second rung of the ladder, unless it is very coarse, or needlessly fine."""
        if span.given is None:
            return 0
        low, high, cells = span.given
        cells = max(round(cells * span.length / (high - low)), 1)
        if self.request.given_tolerance:
            cells = min(cells, _MOST_GIVEN.get(self.dimensions, cells))
        if self.dimensions == 1 and cells < _CHEAPLY_HALVED and not self.is_smooth:
            cells *= 2  # Both rungs then nest in the user's cells, and nothing has to be interpolated.
        cells *= 2 ** max(math.ceil(math.log2(_FEWEST_GIVEN[self.dimensions] / cells)), 0)
        return round(cells * level / self.levels[1])

    def affords(self, level: int, sites: int) -> bool:
        cells = [len(axis) for axis in self.axes(level)]
        has_atoms, is_dense = self.levels != _LEVELS[self.dimensions], self.model.is_dense
        if (has_atoms or is_dense) and max(cells) > _MOST_ROUGH_CELLS // (1 + (has_atoms and is_dense)):
            return False
        return math.prod(cells) * sites <= _MOST_REFINED[self.dimensions]

    def result_edges(self, rows: int) -> dict[str, np.ndarray]:
        """The cells of the result: even ones, unless those could not show the law at every time."""
        kept = [span for span in self.spans if span.name in self.request.variables]
        edges = {}
        for span in kept:
            (density, least, _), most = _RESULT_CELLS[len(kept)], most_result_cells(len(kept), rows)
            widest = min(span.broadest / 8, span.narrowest / 2) if len(kept) == 1 else span.broadest / 3
            is_steep = any(layer.is_steep for layer in span.layers.values())
            if span.given is not None:
                edges[span.name] = np.linspace(*span.given[:2], span.given[2] + 1)
            elif is_steep or (span.name in self.rough and not span.is_even):
                cells = 80 * density // len(span.axis(1, 0)) if len(kept) == 1 else density // 2
                # Towards a point of infinite density, cells finer than the solver's own would hold guesses.
                finest = span.bulk_length / (80 * density * (_FINER_AT_WALLS if is_steep else 1))
                edges[span.name] = coarsened(span.axis(cells, 0).edges, finest)
            elif span.name in self.rough or span.length / most < widest:
                wanted = density * (80 if span.name in self.rough else span.length / max(span.finest, 1e-300))
                edges[span.name] = np.linspace(
                    span.reach[0], span.reach[1], int(np.clip(wanted, least, most)) + 1
                )
            else:
                edges[span.name] = span.axis(density if len(kept) == 1 else density // 2, 0).edges
        return edges

    def edge_masses(self, law: Law) -> np.ndarray:
        """For each end that is open, the density there times its distance from the median."""
        found = np.zeros((self.dimensions, 2))
        for span, pair in zip(self.spans, found, strict=True):
            edges, masses = law.edges[span.name], law.marginal(span.name)
            median = quantiles_of(edges, masses, np.array([0.5]))[0, 0]
            for side in (each for each in (0, -1) if span.ends[each] is End.OPEN):
                pair[side] = abs(masses[0, side]) * max(abs(edges[side] - median) / np.diff(edges)[side], 1.0)
        return found.ravel()


def _sample_quantiles(paths: np.ndarray) -> np.ndarray:
    """A row for each time at which enough paths are going. The outermost columns are extrapolated."""
    samples = (column[~np.isnan(column)] for column in paths.T)
    shares = special.ndtr(SCORES[1:-1])
    inner = np.array([np.quantile(each, shares) for each in samples if len(each) >= _FEWEST_SCOUTS])
    inner = inner.reshape(-1, len(shares))
    return np.column_stack([2 * inner[:, 0] - inner[:, 1], inner, 2 * inner[:, -1] - inner[:, -2]])


def _has_settled(quantiles: np.ndarray) -> bool:
    core = quantiles[:, 3:-3]
    return len(core) > 7 and np.abs(core[-1] - core[-7]).max() <= 0.08 * np.ptp(core[-1])
