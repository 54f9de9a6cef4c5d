"""Finding the sites that a process can reach. Only those are listed, so conservation laws cost nothing."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy import sparse

from ergode.engine import graph
from ergode.laws.axes import Axis
from ergode.laws.model import Model
from ergode.laws.outcomes import TooLargeError, draws_in
from ergode.laws.sites import Sites, keys_of
from ergode.laws.space import Space

MOST_STATES = 5_000_000
_SEARCHED_ON_LINE, _SEARCHED = 10_000, 100_000
_NARROW_FRONT, _LONGEST_LEAP, _LAYERS_BEFORE_LEAP = 24, 2048, 32
_MOST_DECADES = 40
_FEWEST_GUESSES, _MANY_SITES, _FASTER = 64, 2000, 1.15
_LIKELY = 0.2
_FAR = np.array([1e1, 1e3, 1e6])

Limits = Mapping[str, tuple[float, float]]


def explore(
    known: Sites, seeds: np.ndarray, wanted: int, successors: Callable[[np.ndarray], np.ndarray]
) -> Sites:
    """Add the seeds and then their successors, layer by layer, until `wanted` are new or none is left."""
    seen, found, count = set(known.keys.tolist()), [known.values], 0
    while True:
        keys, firsts = np.unique(keys_of(seeds), return_index=True)
        listed = keys.tolist()
        seeds = seeds[:, firsts[[key not in seen for key in listed]]]
        seen.update(listed)
        found.append(seeds)
        count += seeds.shape[1]
        if count >= wanted or not seeds.shape[1]:
            return Sites.among(*found)
        seeds = successors(seeds)


def _within(sites: np.ndarray, names: Sequence[str], limits: Mapping[str, Sequence[float]]) -> np.ndarray:
    inside = np.ones(sites.shape[1], bool)
    for name, row in zip(names, sites, strict=True):
        if name in limits:
            inside &= (limits[name][0] <= row) & (row <= limits[name][1])
    return inside


class Explorer:
    """Grows sets of sites along the jumps that can happen at one of the `times`, within the `limits`."""

    def __init__(
        self,
        model: Model,
        axes: Sequence[Axis],
        times: Sequence[float],
        limits: Limits,
        is_thrifty: bool = False,
    ) -> None:
        self.is_thrifty = is_thrifty
        self._model, self._axes, self._times, self._limits = model, axes, times, limits
        self._cells = math.prod(map(len, axes))
        self._jumps = [jump for jump in model.jumps if jump.results.keys() & {*model.counted}]
        self._most = self._narrow_layers = 0
        self._patience = 2 if len(model.counted) == 1 else _LAYERS_BEFORE_LEAP

    def allows(self, values: np.ndarray) -> np.ndarray:
        return _within(values, self._model.counted, self._limits)

    def around(self, sites: Sites, count: int) -> Sites:
        """These sites and those nearest to them, about this many in all."""
        if len(sites) >= count or not self._jumps:
            return sites
        return self.grow(Sites(sites.values[:, :0]), sites.values, count)

    def whole(self, sites: Sites, most: int) -> Sites:
        """All that these lead to within the limits, or else over `most` of them."""
        while len(sites) <= most:
            seeds = self._next_outside(sites, sites.values)
            if not seeds.shape[1]:
                break
            sites = self.grow(sites, seeds, min(3 * len(sites), most + 1 - len(sites) // 2))
        return sites

    def grow(self, sites: Sites, seeds: np.ndarray, wanted: int) -> Sites:
        room = MOST_STATES // self._cells - len(sites)
        if room < seeds.shape[1]:
            raise TooLargeError(
                f"The equation needs more than {MOST_STATES:,} states, which is too many. "
                "Use simulate instead, or give the counts smaller limits with grid."
            )
        self._most = min(wanted, room)
        if len(self._steps) == len(self._jumps) > 0 and not self._axes:
            return self._spread(sites, seeds)
        return explore(sites, seeds, self._most, self._successors)

    def _spread(self, sites: Sites, seeds: np.ndarray) -> Sites:
        from ergode.laws import spreading  # It brings in Numba.

        model, steps, goal, fastest = self._model, self._steps, len(sites) + self._most, 0.0
        grain = np.array(
            [
                1e-6 * np.abs(each[each != 0]).min(initial=1.0) if (each % 1).any() else 1e-3
                for each in steps.T
            ]
        )
        while seeds.shape[1]:
            known = np.concatenate([sites.values, seeds], axis=1)
            wanted = max(goal - known.shape[1], _FEWEST_GUESSES)
            guesses, leads = spreading.spread(known, len(sites), steps, self._bounds(known), wanted, grain)
            space = Space(model, (), Sites(model.snapped(guesses)))
            rates = self._rates(space)
            is_possible = rates > 0
            if self.is_thrifty and len(sites) > _MANY_SITES and not self.is_line:
                # The fastest site sets the step in time, so the set grows least towards faster ones.
                exits = np.where(is_possible, rates, 0.0).sum(axis=0)
                fastest = fastest or _FASTER * exits[: seeds.shape[1]].max()
                is_possible &= exits <= fastest
            if model.exits:
                is_open = space.exit_at(space.coordinates, self._times[0]) < 0
                is_possible &= is_open[np.maximum(leads.T, 0)] | (leads.T < 0)
            kept = spreading.reached(leads, is_possible, seeds.shape[1])
            sites = Sites.among(sites.values, space.sites.values.take(kept, axis=1))
            if goal - len(sites) <= self._most * (0.85 if fastest else 0.5) or len(leads) < wanted:
                break
            unfinished = kept[(is_possible[:, kept] & (leads[kept].T == -1)).any(axis=0)]
            seeds = self._next_outside(sites, space.sites.values[:, unfinished])
        return sites

    def _next_outside(self, sites: Sites, front: np.ndarray) -> np.ndarray:
        """The allowed sites that are one jump from the front, and not yet among these."""
        landed = self._links(front)[1]
        return Sites.among(landed[:, (sites.find(landed) < 0) & self.allows(landed)]).values

    def _bounds(self, known: np.ndarray) -> np.ndarray:
        """Rows of the least and the greatest values worth guessing. Few counts ever turn negative."""
        ends = [self._model.system.ends.get(name, (-np.inf, np.inf)) for name in self._model.counted]
        walls = self._model.equations.walls
        limits = [self._limits.get(name, (-np.inf, np.inf)) for name in self._model.counted]
        low = np.maximum.reduce(
            [np.transpose(ends)[0], np.transpose(limits)[0], np.where(known.min(axis=1) < 0, -np.inf, 0)]
        )
        wraps = [name in walls and walls[name].wraps for name in self._model.counted]
        return np.array(
            [low, np.minimum(np.transpose(ends)[1] - 1e-9 * np.array(wraps), np.transpose(limits)[1])]
        )

    def _rates(self, space: Space) -> np.ndarray:
        """For each jump and state, the greatest rate at any of the times."""
        rates = [jump.rate for jump in self._jumps]
        times = self._times if "t" in graph.symbols_in(*rates) else self._times[:1]
        found = np.full((len(rates), *space.shape), -np.inf)
        for time in times:
            for row, rate in zip(found, space.evaluate(rates, time), strict=True):
                np.maximum(row, rate, out=row)
        return found.reshape(len(rates), space.size)

    def _links(self, sites: np.ndarray, least: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """For each jump that can happen, the position of its source and the site where it lands.

        Sizes are left out whose chance is under the share `least` of the likeliest's from that source.
        """
        space, sources, found = (
            Space(self._model, self._axes, Sites(sites)),
            [np.empty(0, int)],
            [sites[:, :0]],
        )
        for jump, rates in zip(self._jumps, self._rates(space), strict=True):
            landings = space.landings(jump, np.flatnonzero(rates > 0), self._times[0], 1.0)
            kept = landings.sinks < 0
            if least and jump.is_random:
                np.maximum.at(likeliest := np.zeros(space.size), landings.sources, landings.weights)
                kept &= landings.weights >= least * likeliest[landings.sources]
            sources.append(landings.sources[kept])
            found.append(space.sites_of(landings)[:, kept])
        return np.concatenate(sources), np.concatenate(found, axis=1)

    def _successors(self, front: np.ndarray) -> np.ndarray:
        # The far tail of a burst would outrun the other counts, into sites that are fast and never visited.
        is_choosy = self.is_thrifty and len(front) > 1 and not self._model.is_stepwise
        reached = self._links(front, _LIKELY * is_choosy)[1]
        if not self._axes and not self._limits:
            reached = np.concatenate([reached, *self._leaps(front, reached)], axis=1)
        return reached[:, self.allows(reached)]

    def _leaps(self, front: np.ndarray, reached: np.ndarray) -> list[np.ndarray]:
        """Along a strip, layers hold few sites. So guess at sites further on, and keep those that connect."""
        if not 0 < reached.shape[1] <= _NARROW_FRONT * front.shape[1] or front.shape[1] > _NARROW_FRONT:
            return []
        known = Sites.among(front, reached)
        self._narrow_layers += len(known) <= _NARROW_FRONT
        if len(known) > _NARROW_FRONT or self._most < _NARROW_FRONT or self._narrow_layers <= self._patience:
            return []
        from scipy.sparse import csgraph  # Slow to import.

        length = min(self._most // 2, _LONGEST_LEAP)
        shifts = np.kron(np.eye(len(front)), np.arange(-length, length + 1.0))
        guesses = (known.values[:, :, None] + shifts[:, None]).reshape(len(front), -1)
        guessed = Sites.among(self._model.snapped(guesses))
        sources, landed = self._links(guessed.values)
        targets = guessed.find(landed)
        links = np.ones((targets >= 0).sum()), (sources[targets >= 0], targets[targets >= 0])
        network = sparse.csr_array(links, (len(guessed),) * 2)
        distances = csgraph.dijkstra(network, indices=guessed.find(reached), unweighted=True, min_only=True)
        connected = np.isfinite(distances)
        if len(front) > 1 and connected.sum() < length / 2:
            self._patience = 4 * self._narrow_layers
        return [guessed.values[:, connected]]

    @functools.cached_property
    def is_line(self) -> bool:
        """Whether all jumps are by fixed steps along one line, where layers would hold one site each."""
        steps = self._steps
        return len(steps) > 0 and bool(
            (np.abs(steps @ steps[0]) ** 2 == (steps**2).sum(axis=1) * (steps[0] ** 2).sum()).all()
            or steps.shape[1] == 1
        )

    @functools.cached_property
    def _steps(self) -> np.ndarray:
        """A row for each jump that changes a count, or none unless all are fixed."""
        model, steps = self._model, []
        if model.is_triggered:
            return np.empty((0, len(model.counted)))
        for rule in model.rules:
            names = [name for name in rule.change if name in model.counted]
            changes = [rule.change[name].expression for name in names]
            if draws_in(changes) or model.involves_state(*changes) or "t" in graph.symbols_in(*changes):
                return np.empty((0, len(model.counted)))
            values = dict(zip(names, graph.evaluate(changes, model.system.values()), strict=True))
            steps.append([values.get(name, 0.0) for name in model.counted])
        return np.array([step for step in steps if any(step)], float).reshape(-1, len(model.counted))

    def continues(self, site: np.ndarray, outward: np.ndarray) -> bool:
        """Whether a jump leads on from a site in this direction."""
        self._most = 0
        return bool((outward @ (self._successors(site[:, None]) - site[:, None]) > 0).any())

    def escapes(self, states: int, centre: np.ndarray, edge: np.ndarray) -> bool:
        """Whether, after a fair search, nothing is seen to draw the counts back from beyond an edge."""
        sizes = np.abs(edge[edge * centre != 0] / centre[edge * centre != 0])
        if (np.abs(np.log10(sizes)) > _MOST_DECADES).any():  # Repeated factors would soon overflow.
            return True
        if states < (_SEARCHED_ON_LINE if self.is_line else _SEARCHED):
            return False
        # One count can carry another outward for a while, so the farthest must also escape by itself.
        alone = np.where(np.arange(len(edge)) == np.abs(edge - centre).argmax(), centre, edge)
        return all((self.outlook(each, edge) >= 0).all() for each in [centre, *[alone] * (not self.is_line)])

    def is_uniform(self, sites: np.ndarray, axis: int, offset: float) -> bool:
        """Whether the jumps from these sites stay the same however far one count moves this way."""

        def jumps(multiple: float) -> np.ndarray:
            moved = sites + np.eye(len(sites))[:, [axis]] * np.rint(offset * multiple)
            space = Space(self._model, self._axes, Sites(moved))
            origins, landed = self._links(moved)
            return np.concatenate(
                [*self._rates(space), (landed - moved[:, origins % moved.shape[1]]).ravel()]
            )

        near = jumps(0.0)
        return all(far.shape == near.shape and np.allclose(far, near, atol=0) for far in map(jumps, _FAR))

    def outlook(self, centre: np.ndarray, edge: np.ndarray, multiples: np.ndarray = _FAR) -> np.ndarray:
        """The mean outward speed, over the distance, far along the line from a centre through an edge.

        It is NaN where the process cannot be, or where an exit holds.
        """
        direction = edge - centre
        far = Space(self._model, self._axes, Sites(np.rint(edge[:, None] + direction[:, None] * multiples)))
        speeds, traffic = np.zeros((2, len(multiples)))
        for jump, rates in zip(self._jumps, self._rates(far), strict=True):
            speeds[np.flatnonzero(~(rates >= 0)) % len(multiples)] = np.nan
            landings = far.landings(jump, np.flatnonzero(rates > 0), self._times[0], 1.0)
            origins = landings.sources % len(multiples)
            flux = rates[landings.sources] * landings.weights
            advance = direction @ (far.sites_of(landings) - far.sites.values[:, origins])
            speeds += np.bincount(
                origins, flux * np.where(landings.sinks < 0, advance, np.nan), len(multiples)
            )
            traffic += np.bincount(origins, flux * np.abs(advance), len(multiples))
        return np.where(np.abs(speeds) < 1e-12 * traffic, 0.0, speeds) / multiples
