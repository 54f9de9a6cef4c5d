"""One passage, solved on ever wider and then ever finer states."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ergode.laws.arrival import LEAST, Arrival, reflected_arrival, solved_arrival
from ergode.laws.axes import Axis
from ergode.laws.balance import SlowMixingError, as_far_as
from ergode.laws.domain import PILOT_LEVEL, Domain
from ergode.laws.evolution import law_on
from ergode.laws.exploration import Explorer
from ergode.laws.generator import Generator
from ergode.laws.horizons import Horizons, horizons_of
from ergode.laws.joint_wells import hidden_wells, times_at
from ergode.laws.landmarks import Landmarks
from ergode.laws.marched_arrival import marched_arrival
from ergode.laws.marching import March
from ergode.laws.meshes import score_quantiles
from ergode.laws.passage_ends import FEW_LOST, NEGLIGIBLE, SMALL, Ends
from ergode.laws.passage_figures import Figures, Passage, curves_of
from ergode.laws.periods import Cycle
from ergode.laws.refinement import refine
from ergode.laws.request import Request
from ergode.laws.sites import Sites
from ergode.laws.space import Scheme, Space
from ergode.laws.starts import Held, starting
from ergode.laws.timeline import timeline_of

_FINE_PILOT_LEVEL = 4 * PILOT_LEVEL
_FIRST_SITES = 1000
_RARE, _FINE_CURVE, _NOTABLE_WELL = 1e3, 0.1, 0.01
_SIGNED_ROUNDING = 1e-16
_STEPPING_NOISE = 1e-12  # Steps in time cannot tell a smaller share of the arrivals from none.
_FAR_IF_RIPPLED = 20  # Further out, cells would be too coarse for the ripples, and make false wells.


class Problem:
    def __init__(
        self,
        request: Request,
        times: np.ndarray,
        signed: bool,
        cycle: Cycle | None = None,
        landmarks: Landmarks | None = None,
    ) -> None:
        self._request, self._model, self._times = request, request.model, times
        self._domain, self._signed, self._cycle = Domain(request, landmarks), signed, cycle
        # With signed rates, the long times spent very far out would magnify rounding.
        is_open = not self._model.system.ends.keys() & {*self._model.spatial}
        far = 100 if (signed or cycle) and is_open else 1e8
        self._ends = Ends(self._domain, self._domain.dimensions > 1 or self._is_marched, far)
        self._probes = cycle.probes if cycle else [0.0]  # The times at which jumps are tried.
        self._sites: Sites | None = None
        self._latest: Arrival | None = None
        self._solve: Callable[..., Arrival] = solved_arrival
        self._unweighed = 0.0  # The share of the mean that a well may hold, which cannot be solved for.
        self._domain.require_start()
        self._domain.survey(None)

    @property
    def _is_marched(self) -> bool:
        return not (self._model.is_autonomous or self._cycle)

    def answer(self) -> Passage:
        self._find_ends()
        return self._refined()

    def _refined(self) -> Passage:
        domain, request, ends = self._domain, self._request, self._ends
        if self._is_marched and domain.closes_in and self._model.has_leaps:
            domain.levels = (domain.levels[0] // 2, *domain.levels)  # Each step must factor a full matrix.
        order = 2 if self._signed or all(self._model.noisy) else 1
        figures, error = refine(
            domain, self._figures, Figures.beyond, self._distance, order, self._is_delicate
        )
        assert self._latest is not None
        lost = ends.lost(self._latest)
        error += lost if (request.grid or request.limits) and ends.verdict.returns else 0.0
        return figures.passage(self._latest, ends.verdict, lost, error + self._unweighed)

    def _distance(self, first: Figures, second: Figures) -> float:
        return first.distance(second, self._times, self._ends.verdict.converges)

    def _is_delicate(self, figures: Figures) -> bool:
        """Errors of two orders may cancel across a high barrier, or where forcing outweighs noise.

        So they may where jumps land on a sharp edge, or in the thin layer that noise makes beside an exit,
        or over the many scales that an escape must pass.
        """
        model, chance = self._model, figures.chances.sum()
        if self._domain.dimensions > 1 or chance < 1e10 * LEAST:
            return False
        is_slow = (
            self._ends.verdict.converges and figures.means.max() > _RARE * self._domain.landmarks.timescale()
        )
        is_edged = model.has_leaps and (any(model.noisy) or not model.has_smooth_fates)
        is_far = all(model.noisy) and not self._ends.verdict.returns and not self._is_marched
        # They cannot cancel all along a curve that shows most of the arrivals.
        is_shown = np.diff(figures.curves[:, 0], prepend=0.0, append=chance).max() < _FINE_CURVE * chance
        return bool(
            not (model.is_autonomous or is_shown) or is_edged or is_slow or is_far or chance < 1 / _RARE
        )

    def _is_far_enough(self, before: Arrival | None, after: Arrival, is_last: bool) -> bool:
        return self._ends.suffice(before, after, is_last)

    def _find_ends(self) -> None:
        domain, before = self._domain, None
        if not domain.free or (domain.closes_in and domain.spans[0].is_enclosed):
            return
        level, far = (PILOT_LEVEL, 1e60) if domain.dimensions == 1 else (domain.levels[0], 1000)
        if timeline_of(self._model).last_change == np.inf:
            far = min(far, 1e6 if self._is_marched else 1e4)
        far = _FAR_IF_RIPPLED if any(span.ripples.reach_far() for span in domain.spans) else far
        while True:
            start, arrival = self._arrive(domain.axes(level), level)
            is_rare = arrival.chances[self._model.exit_sinks].sum() < FEW_LOST
            if self._signed and level == PILOT_LEVEL and is_rare:
                level, before = _FINE_PILOT_LEVEL, None  # On coarse cells, ripples drown so small a chance.
                continue
            if before is None and domain.closes_in and not self._is_marched and arrival.occupancy.any():
                span, law = domain.spans[0], law_on(start.space, arrival.occupancy / arrival.occupancy.max())
                span.include(score_quantiles(law.edges[span.name], law.marginal(span.name)))
            if self._is_far_enough(before, arrival, domain.has_spread(far)):
                return
            length = domain.spans[0].length
            if self._cycle and domain.has_spread(100):  # A leap from here would land where rounding prevails.
                domain.spans[0].calm()
            if not domain.widen(arrival.chances, min(self._ends.lost(arrival) / 100, SMALL)):
                return
            before, self._ends.growth = arrival, domain.spans[0].length / length if domain.closes_in else 1.0

    def _start(self, axes: list[Axis], scheme: Scheme) -> Held:
        return starting(self._model, axes, replace(scheme, signed=True), self._request.start)

    def _march(self, start: Held, scheme: Scheme) -> March:
        accuracy = self._request.accuracy
        return March(start, 0.0, scheme, replace(accuracy, step=accuracy.step / 10), self._request.limits)

    def _arrive(self, axes: list[Axis], level: int) -> tuple[Held, Arrival]:
        scheme = Scheme(self._signed, level, self._cycle.period if self._cycle else None)
        start = self._start(axes, scheme)
        if not self._is_marched:
            return self._on_enough_sites(start, scheme)
        march = self._march(start, replace(scheme, signed=bool(axes)))
        finish = functools.partial(self._finished, scheme)
        return start, marched_arrival(march, finish, self._request.tolerance, self._horizons)

    def _finished(self, scheme: Scheme, held: Held, time: float) -> Arrival:
        """The arrivals from this time on, if nothing changes again. What spills over the rim has strayed."""
        self._probes, model = [time], self._model
        arrival = self._on_enough_sites(held, scheme)[1]
        table = np.array([arrival.chances, arrival.moments])
        table[:, model.stray] += table[:, model.sinks :].sum(axis=1)
        return replace(arrival, chances=table[0, : model.sinks], moments=table[1, : model.sinks])

    def _on_enough_sites(self, start: Held, scheme: Scheme) -> tuple[Held, Arrival]:
        model, axes, before = self._model, start.space.axes, None
        explorer = Explorer(model, axes, self._probes, self._request.limits)
        sites = self._first_sites(start.space, explorer)
        while True:
            masses = start.space.sites.spread(start.masses.reshape(start.space.shape), sites).ravel()
            held, self._sites = Held(Space(model, axes, sites), masses, start.sunk), sites
            generator, arrival = self._solution(held, scheme)
            rim = generator.rim.values
            spilt = arrival.chances[model.sinks :] * explorer.allows(rim)
            if not self._has_enough_sites(explorer, start.space, generator, spilt, before, arrival):
                seeds, wanted = rim[:, spilt > 1e-6 * min(spilt.max(), SMALL)], 3 if explorer.is_line else 2
                sites, before = explorer.grow(sites, seeds, len(sites) * wanted), arrival
            elif wider := self._with_hidden_wells(generator, held, arrival):
                sites, before = wider, None
            else:
                return held, arrival

    def _solution(self, held: Held, scheme: Scheme) -> tuple[Generator, Arrival]:
        generator = Generator(held.space, scheme, self._probes)
        if self._cycle is None:
            return generator, self._solve(generator, held)
        is_rough = scheme.resolution == PILOT_LEVEL or not self._ends.verdict.converges
        return generator, self._cycle.arrival(generator, held, is_rough)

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
        if spilt.sum() < (self._request.accuracy.loss if start.axes else NEGLIGIBLE * (before is None)):
            return True
        size, rim = generator.space.size // (10 if explorer.is_line else 1), generator.rim.values
        is_last = not spilt.any() or explorer.escapes(size, start.sites.centre, rim[:, spilt.argmax()])
        return self._is_far_enough(before, arrival, is_last)

    def _with_hidden_wells(self, generator: Generator, held: Held, arrival: Arrival) -> Sites | None:
        """The sites on which to solve again with closed ends, if a well could hold up a few paths."""
        request, space = self._request, generator.space
        is_first = self._solve is solved_arrival and self._latest is None
        is_leaky = self._ends.lost(arrival) > 0 and self._ends.lose_little(arrival) and not arrival.trapped
        if request.grid or self._cycle or self._is_marched or not (is_first and is_leaky):
            return None
        wells = hidden_wells(request, self._domain.landmarks, space, arrival)
        if not len(wells):
            return None
        if generator.operator.is_positive:
            self._solve, counts = reflected_arrival, wells[:, len(space.axes) :]
            return as_far_as(counts, space, request.limits) if counts.size else space.sites
        if len(space.axes) == 1:
            raise SlowMixingError  # The positive scheme will take over.
        self._unweighed = _rough_weight(held, wells)
        return None

    @functools.cached_property
    def _horizons(self) -> Horizons:
        return horizons_of(self._domain.landmarks, self._times)

    def _figures(self, level: int) -> tuple[Figures, int]:
        axes, exits = self._domain.axes(level), self._model.exit_sinks
        start, self._latest = self._arrive(axes, level)
        if self._latest.is_heavy:
            self._ends.verdict = replace(self._ends.verdict, converges=False)
        chances, moments = self._latest.chances[exits], self._latest.moments[exits]
        if self._signed and len(axes) == 1 and not self._is_marched and chances.sum() < _SIGNED_ROUNDING:
            raise SlowMixingError
        curves, scheme = np.empty((0, 1 + len(chances))), Scheme(bool(axes), level)
        if len(self._times):
            curves = self._curves(self._march(start if axes else self._start([], scheme), scheme))
        figures = Figures.of(chances, moments, curves, _STEPPING_NOISE * self._is_marched)
        return figures, len(start.space.sites)

    def _curves(self, march: March) -> np.ndarray:
        return curves_of(march, self._times)


def _rough_weight(start: Held, wells: np.ndarray) -> float:
    """Of these wells beside the likeliest state, if notable, by positive rates that only add to the noise."""
    generator = Generator(start.space, Scheme(signed=False), [0.0])
    operator = generator.operator
    positive = operator.only(operator.rates > 0)
    occupancy = np.abs(reflected_arrival(generator, start, positive).occupancy)
    weight = times_at(wells, start.space, occupancy)[0].max() / occupancy.max()
    return float(weight) if weight > _NOTABLE_WELL else 0.0
