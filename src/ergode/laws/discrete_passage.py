"""The first passage of a process in discrete time."""

from dataclasses import replace

import numpy as np

from ergode.distributions import Normal
from ergode.laws.arrival import Arrival
from ergode.laws.axes import Axis
from ergode.laws.discrete import DiscreteModel
from ergode.laws.discrete_steps import Steps
from ergode.laws.exploration import Explorer
from ergode.laws.generator import Generator
from ergode.laws.marched_arrival import marched_arrival
from ergode.laws.outcomes import DEEP_TAIL, NEGLECTED_TAIL, TooLargeError, is_bounded
from ergode.laws.passage import Passage, Problem, Verdict
from ergode.laws.request import Request
from ergode.laws.space import Scheme, Space
from ergode.laws.starts import Held

_SPENT, _NEGLIGIBLE = 1e-9, 1e-14
_FIRST_SITES = 200
_MANY_LINKS = 150_000
# Much further out, a step would be lost in the rounding of the state.
_WIDEST = 1e7


def first_passage(request: Request, times: np.ndarray) -> Passage:
    """If arrival is so rare that the far tails of the draws could matter, it is solved again with those."""
    try:
        return _StepwiseProblem(request, times, may_deepen=True).answer()
    except _TooShallowError:
        request.model.tail = DEEP_TAIL
    try:
        return _StepwiseProblem(request, times).answer()
    except TooLargeError:
        request.model.tail = NEGLECTED_TAIL
    return _StepwiseProblem(request, times).answer()


class _TooShallowError(Exception):
    """The tails that were left out could change the answer."""


class _StepwiseProblem(Problem):
    _model: DiscreteModel

    def __init__(self, request: Request, times: np.ndarray, may_deepen: bool = False) -> None:
        super().__init__(request, times, signed=False)
        self._may_deepen = may_deepen

    def answer(self) -> Passage:
        passage = super().answer()
        laws = self._model.step.laws
        is_cut = any(not (each.is_whole or isinstance(each, Normal) or is_bounded(each)) for each in laws)
        if self._model.tail == DEEP_TAIL and not is_cut:
            return passage
        return replace(passage, error=passage.error + min(self._neglected, 1.0))

    @property
    def _neglected(self) -> float:
        """The chance that on the way to an exit some draw falls in a tail that is usually left out."""
        assert self._latest is not None
        if not (self._model.is_autonomous and self._model.step.is_random):
            return 0.0
        return np.inf if self._latest.is_restless else self._mean(self._latest) * NEGLECTED_TAIL

    def _figures(self, level: int) -> tuple[np.ndarray, int]:
        figures = super()._figures(level)
        assert self._latest is not None
        allowed = self._request.tolerance / 10 * self._latest.chances[self._exits].sum()
        if self._may_deepen and self._neglected > allowed:
            raise _TooShallowError
        return figures

    def _judge(self, before: Arrival | None, after: Arrival, is_last: bool) -> bool:
        return super()._judge(before, after, is_last or self._domain.has_spread(_WIDEST))

    def _march(self, start: Held, scheme: Scheme) -> Steps:
        return Steps(start, 0.0, scheme, self._request.accuracy, self._request.limits)

    def _arrive(self, axes: list[Axis], level: int) -> tuple[Held, Arrival]:
        if axes and self._model.is_autonomous:
            return super()._arrive(axes, level)
        scheme = Scheme(bool(axes), level)
        start = self._start(axes, scheme)
        if self._model.is_autonomous:
            return start, self._solved(start, scheme)
        march = self._march(start, scheme)
        return start, marched_arrival(march, scheme, self._request.tolerance, self._horizons)

    def _solved(self, start: Held, scheme: Scheme) -> Arrival:
        """On ever more sites. One step can reach thousands, so it is the links that limit them."""
        model, sites, before, count = self._model, start.space.sites, None, 1
        explorer, centre = Explorer(model, (), [0.0], self._request.limits), sites.centre
        while True:
            generator = Generator(Space(model, (), sites), scheme, [0.0])
            masses = start.space.sites.spread(start.masses, sites)
            arrival = self._solve(generator, Held(generator.space, masses, start.sunk))
            rim = generator.rim.values
            spilt = arrival.chances[model.sinks :] * explorer.allows(rim)
            if spilt.sum() <= _NEGLIGIBLE * arrival.chances[self._exits].sum():
                if not (wider := self._with_hidden_wells(generator, arrival)):
                    return arrival
                sites, before = wider, None
                continue
            seeds = rim[:, spilt >= 1e-6 * min(spilt.max(), _SPENT)]
            is_large = len(generator.at(0.0).rates) > _MANY_LINKS
            if before is not None and is_large and not model.is_drawn_back(centre, seeds):
                self._conclude(before, arrival, len(sites) / count)
                return arrival
            count = len(sites)
            sites, before = explorer.grow(sites, seeds, max(count, _FIRST_SITES)), arrival

    def _conclude(self, before: Arrival, after: Arrival, growth: float) -> None:
        """From how fast the share that leaves by the far sites shrinks as they grow."""
        lost, earlier = self._lost(after), self._lost(before)
        gained = after.chances[self._exits].sum() - before.chances[self._exits].sum()
        returns = lost < earlier * growth**-0.3
        is_settled = returns or gained <= _SPENT * after.chances[self._exits].sum()
        converges = self._mean(after) <= 1.02 * self._mean(before)
        self._verdict = Verdict(returns, converges, doubt=0.0 if is_settled else lost)

    def _curves(self, start: Held, scheme: Scheme) -> np.ndarray:
        """At each time, the chance of having arrived, and that of arriving just then at each exit."""
        start = start if start.space.axes else self._start([], scheme)
        steps = np.union1d(self._times, np.maximum(self._times - 1, 0))
        arrived = np.concatenate(
            [
                stretch.weights @ stretch.basis[:, generator.space.size :][:, self._exits]
                for generator, stretch in self._march(start, scheme).through(steps)
            ]
        )
        places = np.searchsorted(steps, self._times)
        earlier = arrived[places - 1] * (self._times > 0)[:, None]
        return np.column_stack([arrived[places].sum(axis=1), arrived[places] - earlier])
