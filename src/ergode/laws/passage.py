"""Whether, when and through which exit a process first arrives.

On an unbounded domain some probability leaves through the far ends. They are moved out until it is clear
whether that share vanishes, so that arrival is certain, and whether the mean time converges.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ergode.laws.arrival import Arrival, reflected_arrival, solved_arrival
from ergode.laws.axes import Axis
from ergode.laws.balance import SlowMixingError, as_far_as
from ergode.laws.domain import PILOT_LEVEL, Domain
from ergode.laws.evolution import law_on
from ergode.laws.exploration import Explorer
from ergode.laws.exponential import Stretch
from ergode.laws.generator import Generator
from ergode.laws.horizons import Horizons, horizons_of
from ergode.laws.joint_wells import hidden_wells
from ergode.laws.landmarks import landmarks_of
from ergode.laws.marched_arrival import marched_arrival
from ergode.laws.marching import March
from ergode.laws.meshes import score_quantiles
from ergode.laws.model import Model
from ergode.laws.outcomes import TooLargeError
from ergode.laws.periods import Cycle, smooth_period_of
from ergode.laws.refinement import refine
from ergode.laws.request import Request
from ergode.laws.sites import Sites
from ergode.laws.space import Scheme, Space
from ergode.laws.starts import Held, starting

_NEGLIGIBLE, _SMALL, _FEW_LOST = 1e-14, 1e-8, 1e-5
_FINE_PILOT_LEVEL = 4 * PILOT_LEVEL
_FIRST_SITES, _INSTANT = 1000, 1e-9
_LEAST, _RARE, _FINE_CURVE = 1e-300, 1e3, 0.1
_SIGNED_ROUNDING = 1e-16
_STEPPING_NOISE = 1e-12  # Steps in time cannot tell a smaller share of the arrivals from none.
_FAR_IF_RIPPLED = 20  # Further out, cells would be too coarse for the ripples, and make false wells.


@dataclass(frozen=True)
class Passage:
    """`chances` and `means` are by exit, and `densities` by time and exit."""

    probability: float
    mean: float
    conditional_mean: float
    chances: np.ndarray
    means: np.ndarray
    survival: np.ndarray
    densities: np.ndarray
    lost: float
    error: float


@dataclass(frozen=True)
class Verdict:
    """Whether what leaves by the far ends would return, and whether the mean over arrivals is finite."""

    returns: bool = True
    converges: bool = True
    doubt: float = 0.0


def first_passage(request: Request, times: np.ndarray) -> Passage:
    model = request.model
    if model.lattices:
        try:
            return _on_lattices(request, times)
        except TooLargeError:  # So many points are as good as a continuum.
            on_cells = Model(model.system, [*model.kept], model.exits)
            on_cells.require_supported()
            return first_passage(replace(request, model=on_cells), times)
    return _solved(request, times)


def _on_lattices(request: Request, times: np.ndarray) -> Passage:
    landmarks = landmarks_of(request.model, None)
    for name, lattice in request.model.lattices.items():
        lattice.snapped(landmarks.thresholds(name, request.model.exits))
        lattice.snapped(np.array([landmarks.centre[name]]))
    return _solved(request, times)


def _solved(request: Request, times: np.ndarray) -> Passage:
    model = request.model
    if not model.is_autonomous and model.noisy in ([], [True]) and (period := smooth_period_of(model)):
        with contextlib.suppress(SlowMixingError):
            return Problem(request, times, False, Cycle(period, request.tolerance)).answer()
    # Without noise the positive scheme is only of first order, so it is kept for where nothing else will do.
    is_smoothed = len(model.spatial) > 1 or any(jump.is_random for jump in model.jumps)
    # It also lengthens the short jumps of a diffusion.
    if (is_smoothed and not all(model.noisy)) or (model.noisy == [True] and model.is_dense):
        try:
            return Problem(request, times, signed=True).answer()
        except SlowMixingError:
            if len(model.spatial) > 1:
                raise
    return Problem(request, times, signed=False).answer()


class Problem:
    """One passage, solved on ever wider and then ever finer states."""

    def __init__(self, request: Request, times: np.ndarray, signed: bool, cycle: Cycle | None = None) -> None:
        self._request, self._model, self._times = request, request.model, times
        self._exits = slice(self._model.faults.stop, self._model.sinks)
        self._domain = Domain(request)
        self._signed, self._cycle = signed, cycle
        self._is_marched = not (self._model.is_autonomous or cycle)
        self._sites: Sites | None = None
        self._verdict, self._growth = Verdict(), 1.0
        self._latest: Arrival | None = None
        self._solve: Callable[[Generator, Held], Arrival] = solved_arrival

    def answer(self) -> Passage:
        domain = self._domain
        domain.require_start()
        domain.survey(None)
        if domain.free and not (domain.closes_in and domain.spans[0].is_enclosed):
            self._find_ends()
        if self._is_marched and domain.closes_in and self._model.has_leaps:
            domain.levels = (domain.levels[0] // 2, *domain.levels)  # Each step must factor a full matrix.
        order = 2 if self._signed or all(self._model.noisy) else 1
        figures, error = refine(domain, self._figures, _beyond, self._distance, order, self._is_delicate)
        return self._passage(figures, error)

    def _is_delicate(self, figures: np.ndarray) -> bool:
        """Errors of two orders may cancel across a high barrier, or where forcing outweighs noise.

        So they may where jumps land on a sharp edge, or in the thin layer that noise makes beside an exit.
        """
        model, (chances, means, curves) = self._model, self._unpacked(figures)
        if self._domain.dimensions > 1 or chances.sum() < 1e10 * _LEAST:
            return False
        is_slow = self._verdict.converges and means.max() > _RARE * self._domain.landmarks.timescale()
        is_edged = model.has_leaps and (any(model.noisy) or not model.has_smooth_fates)
        # They cannot cancel all along a curve that shows most of the arrivals.
        is_shown = (
            np.diff(curves[:, 0], prepend=0.0, append=chances.sum()).max() < _FINE_CURVE * chances.sum()
        )
        return bool(not (model.is_autonomous or is_shown) or is_edged or is_slow or chances.sum() < 1 / _RARE)

    def _lost(self, arrival: Arrival) -> float:
        return float(
            np.abs(arrival.chances[: self._model.faults.start]).sum()
            + arrival.chances[self._model.sinks :].sum()
        )

    def _mean(self, arrival: Arrival) -> float:
        return float(arrival.moments[self._exits].sum() / max(arrival.chances[self._exits].sum(), _LEAST))

    def _is_brief(self, arrival: Arrival) -> bool:
        """The paths that leave by the ends may be few, and yet so long that they would dominate the mean."""
        times, share = np.abs(arrival.moments), min(1e-4, self._request.tolerance / 10)
        return bool(times.sum() - times[self._exits].sum() <= share * times[self._exits].sum())

    def _loses_little(self, arrival: Arrival) -> bool:
        is_costly = self._domain.dimensions > 1 or self._is_marched
        return self._lost(arrival) < (_FEW_LOST if is_costly else _SMALL) and self._is_brief(arrival)

    def _judge(self, before: Arrival | None, after: Arrival, is_last: bool) -> bool:
        """Whether the ends are far enough, judging by how the answer changed when they were last moved."""
        lost, is_brief = self._lost(after), self._is_brief(after)
        if self._loses_little(after):
            return True
        if before is None:
            return is_last
        change = abs(lost - self._lost(before))
        # With signed rates, the long times spent very far out would magnify rounding.
        is_open = not self._model.system.ends.keys() & {*self._model.spatial}
        is_far = self._domain.has_spread(100 if (self._signed or self._cycle) and is_open else 1e8)
        if not (is_last or lost < _NEGLIGIBLE or (change < 0.02 * lost and is_far)):
            return False
        returns = lost < 0.9 * self._lost(before) or not lost
        converges = is_brief or abs(self._mean(after) - self._mean(before)) <= 0.02 * self._mean(before)
        is_levelling = not (returns or converges) and self._mean(after) < 1.5 * self._mean(before)
        if is_levelling and not (is_last or self._domain.has_spread(1e8)):
            return False  # The chance of escape settles sooner than the mean of the others.
        doubt = (
            change**2 / lost if not returns else lost if len(self._model.exits) > 1 or lost > 2e-3 else 0.0
        )
        if returns and len(self._model.exits) == 1 and self._growth > 1:
            # If paths only just return, the loss is inverse to the distance. Escape adds half its chance.
            doubt = min(doubt, 2 * abs(lost - change / (self._growth - 1)))
        self._verdict = Verdict(returns, converges, doubt)
        return True

    def _find_ends(self) -> None:
        domain, before = self._domain, None
        level, far = (PILOT_LEVEL, 1e60) if domain.dimensions == 1 else (domain.levels[0], 1000)
        far = far if self._model.last_change < np.inf else min(far, 1e6 if self._is_marched else 1e4)
        far = _FAR_IF_RIPPLED if any(span.ripples.reach_far() for span in domain.spans) else far
        while True:
            start, arrival = self._arrive(domain.axes(level), level)
            if self._signed and level == PILOT_LEVEL and arrival.chances[self._exits].sum() < _FEW_LOST:
                level, before = _FINE_PILOT_LEVEL, None  # On coarse cells, ripples drown so small a chance.
                continue
            if before is None and domain.closes_in and not self._is_marched and arrival.occupancy.any():
                span, law = domain.spans[0], law_on(start.space, arrival.occupancy / arrival.occupancy.max())
                span.include(score_quantiles(law.edges[span.name], law.marginal(span.name)))
            if self._judge(before, arrival, domain.has_spread(far)):
                return
            length = domain.spans[0].length
            if self._cycle and domain.has_spread(100):  # A leap from here would land where rounding prevails.
                domain.spans[0].calm()
            if not domain.widen(arrival.chances, min(self._lost(arrival) / 100, _SMALL)):
                return
            before, self._growth = arrival, domain.spans[0].length / length if domain.closes_in else 1.0

    def _start(self, axes: list[Axis], scheme: Scheme) -> Held:
        return starting(self._model, axes, replace(scheme, signed=True), self._request.start)

    def _march(self, start: Held, scheme: Scheme) -> March:
        accuracy = self._request.accuracy
        return March(start, 0.0, scheme, replace(accuracy, step=accuracy.step / 10), self._request.limits)

    def _arrive(self, axes: list[Axis], level: int) -> tuple[Held, Arrival]:
        model, request = self._model, self._request
        scheme = Scheme(self._signed, level, self._cycle.period if self._cycle else None)
        start = self._start(axes, scheme)
        if self._is_marched:
            march = self._march(start, replace(scheme, signed=bool(axes)))
            return start, marched_arrival(march, scheme, request.tolerance, self._horizons)
        probes = self._cycle.probes if self._cycle else [0.0]
        is_rough = level == PILOT_LEVEL or not self._verdict.converges
        explorer, before = Explorer(model, axes, probes, request.limits), None
        sites = self._first_sites(start.space, explorer)
        while True:
            generator = Generator(Space(model, axes, sites), scheme, probes)
            masses = start.space.sites.spread(start.masses.reshape(start.space.shape), sites).ravel()
            held, self._sites = Held(generator.space, masses, start.sunk), sites
            arrival = (
                self._cycle.arrival(generator, held, is_rough)
                if self._cycle
                else self._solve(generator, held)
            )
            rim = generator.rim.values
            spilt = arrival.chances[model.sinks :] * explorer.allows(rim)
            if not self._has_enough_sites(explorer, start.space, generator, spilt, before, arrival):
                seeds, wanted = rim[:, spilt > 1e-6 * min(spilt.max(), _SMALL)], 3 if explorer.is_line else 2
                sites, before = explorer.grow(sites, seeds, len(sites) * wanted), arrival
            elif wider := self._with_hidden_wells(generator, arrival):
                sites, before = wider, None
            else:
                return held, arrival

    def _first_sites(self, start: Space, explorer: Explorer) -> Sites:
        if self._sites is not None:
            return Sites.among(self._sites.values, start.sites.values)
        return explorer.around(start.sites, 8 if start.axes or self._model.lattices else _FIRST_SITES)

    def _has_enough_sites(
        self,
        explorer: Explorer,
        start: Space,
        generator: Generator,
        spilt: np.ndarray,
        before: Arrival | None,
        arrival: Arrival,
    ) -> bool:
        if spilt.sum() < (self._request.accuracy.loss if start.axes else _NEGLIGIBLE * (before is None)):
            return True
        size, rim = generator.space.size // (10 if explorer.is_line else 1), generator.rim.values
        is_last = not spilt.any() or explorer.escapes(size, start.sites.centre, rim[:, spilt.argmax()])
        return self._judge(before, arrival, is_last)

    def _with_hidden_wells(self, generator: Generator, arrival: Arrival) -> Sites | None:
        """The sites on which to solve again with closed ends, if a well could hold up a few paths."""
        request, space = self._request, generator.space
        is_first = self._solve is solved_arrival and self._latest is None and not self._cycle
        is_leaky = self._lost(arrival) > 0 and self._loses_little(arrival) and not arrival.trapped
        if request.grid or not (is_first and is_leaky):
            return None
        wells = hidden_wells(request, self._domain.landmarks, space, arrival.occupancy)
        if not len(wells) or (len(space.axes) > 1 and not generator.at(0.0).is_positive):
            return None
        if not generator.at(0.0).is_positive:
            raise SlowMixingError  # The positive scheme will take over.
        self._solve, counts = reflected_arrival, wells[:, len(space.axes) :]
        return as_far_as(counts, space, request.limits) if counts.size else space.sites

    @functools.cached_property
    def _horizons(self) -> Horizons:
        return horizons_of(self._domain.landmarks, self._times)

    def _figures(self, level: int) -> tuple[np.ndarray, int]:
        """Logarithms of the chances and mean times by exit, for relative accuracy, and then the curves."""
        axes = self._domain.axes(level)
        start, self._latest = self._arrive(axes, level)
        if self._latest.is_heavy:
            self._verdict = replace(self._verdict, converges=False)
        chances = self._latest.chances[self._exits]
        if self._signed and len(axes) == 1 and not self._is_marched and chances.sum() < _SIGNED_ROUNDING:
            raise SlowMixingError
        is_seen = chances > max(_LEAST, _STEPPING_NOISE * chances.sum() * self._is_marched)
        chances = np.where(is_seen, chances, _LEAST)
        means = np.maximum(self._latest.moments[self._exits] * is_seen / chances, _LEAST)
        curves = self._curves(start, Scheme(bool(axes), level)) if len(self._times) else np.empty(0)
        return np.concatenate([np.log(chances), np.log(means), curves.ravel()]), len(start.space.sites)

    def _curves(self, start: Held, scheme: Scheme) -> np.ndarray:
        """At each time, the chance of having arrived and the density at each exit."""
        model, rows, times = self._model, [], self._times
        start = start if start.space.axes else self._start([], scheme)
        # Where an exit leaps onto the law, the density is infinite at first. So give that of just before.
        is_break = np.isin(times, model.breaks(0.0, times[-1])) & (times > 0) & bool(model.spatial)
        before = np.where(is_break, times * (1 - _INSTANT), times)
        every = np.union1d(times, before)
        for generator, stretch in self._march(start, scheme).through(every):
            arrived = stretch.basis[:, generator.space.size :][:, self._exits].sum(axis=1)
            rows.append(
                np.column_stack([stretch.weights @ arrived, _outflows(generator, stretch)[:, self._exits]])
            )
        table = np.concatenate(rows)
        return np.hstack([table[every.searchsorted(times), :1], table[every.searchsorted(before), 1:]])

    def _unpacked(self, figures: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        count = len(self._model.exits)
        chances, means = np.exp(figures[: 2 * count]).reshape(2, count)
        return chances, means, figures[2 * count :].reshape(-1, count + 1)

    def _distance(self, first: np.ndarray, second: np.ndarray) -> float:
        """The worst error: relative for the chances and the mean, and absolute for the curves."""
        (chances, means, curves), (others, other_means, other_curves) = map(self._unpacked, (first, second))
        gaps = [np.abs(chances - others).sum() / chances.sum()]
        if self._verdict.converges:
            gaps.append(abs(1 - (others / others.sum() @ other_means) / (chances / chances.sum() @ means)))
        if len(curves):
            differences = np.abs(curves - other_curves)
            weights = np.diff(self._times, prepend=0.0)
            gaps += [differences[:, 0].max(), weights @ differences[:, 1:].sum(axis=1)]
        return float(max(gaps))

    def _passage(self, figures: np.ndarray, error: float) -> Passage:
        assert self._latest is not None
        arrival, verdict, (chances, means, curves) = self._latest, self._verdict, self._unpacked(figures)
        lost = self._lost(arrival)
        is_possible = chances > 1e10 * _LEAST
        chances, means = (
            chances * is_possible,
            np.where(is_possible, means * (means > 10 * _LEAST) if verdict.converges else np.inf, np.nan),
        )
        is_certain = verdict.returns and not arrival.trapped and not arrival.undecided and is_possible.any()
        bounded = self._request.grid or self._request.limits
        chances /= chances.sum() if is_certain else max(chances.sum(), 1.0)
        error += verdict.doubt + arrival.doubt + arrival.undecided
        error += lost if bounded and verdict.returns else 0.0
        shares = chances[is_possible] / chances.sum()
        conditional = (
            float(shares @ means[is_possible]) if is_possible.any() and not arrival.undecided else np.nan
        )
        mean = conditional if is_certain or arrival.undecided else np.inf
        survival = np.minimum.accumulate(np.clip(1 - curves[:, 0], 0.0, 1.0).round(15))
        probability = 1.0 if is_certain else float(chances.sum())
        densities = np.maximum(curves[:, 1:], 0.0)
        return Passage(probability, mean, conditional, chances, means, survival, densities, lost, error)


def _outflows(generator: Generator, stretch: Stretch) -> np.ndarray:
    """At each of its times, the rate at which each sink fills."""
    if generator.space.model.is_steady:
        return stretch.weights @ [*map(generator.at(stretch.times[0]).outflow, stretch.basis)]
    laws = zip(stretch.times, stretch.weights @ stretch.basis, strict=True)
    return np.array([generator.at(time).outflow(law) for time, law in laws])


def _beyond(fine: np.ndarray, coarse: np.ndarray, weight: float) -> np.ndarray:
    """The logarithm that stands for 0 is no point to extrapolate from."""
    return fine + weight * (fine - coarse) * (np.minimum(fine, coarse) > np.log(10 * _LEAST))
