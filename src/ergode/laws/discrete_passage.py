"""The first passage of a process in discrete time."""

import contextlib
from dataclasses import replace

import numpy as np

from ergode.distributions import Normal
from ergode.laws.arrival import Arrival
from ergode.laws.discrete import DiscreteModel
from ergode.laws.discrete_steps import Steps
from ergode.laws.exploration import Explorer
from ergode.laws.generator import Generator
from ergode.laws.marching import March
from ergode.laws.outcomes import DEEP_TAIL, NEGLECTED_TAIL, TooLargeError, is_bounded
from ergode.laws.passage_ends import Verdict
from ergode.laws.passage_figures import Figures, Passage
from ergode.laws.passage_problem import Problem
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
    with contextlib.suppress(_TooShallowError):
        return _StepwiseProblem(request, times, may_deepen=True).answer()
    with contextlib.suppress(TooLargeError):
        return _StepwiseProblem(replace(request, model=request.model.with_tail(DEEP_TAIL)), times).answer()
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
        if not self._model.step.is_random:
            return 0.0
        return np.inf if self._latest.is_restless else self._ends.mean(self._latest) * NEGLECTED_TAIL

    def _figures(self, level: int) -> tuple[Figures, int]:
        figures = super()._figures(level)
        assert self._latest is not None
        allowed = self._request.tolerance / 10 * self._latest.chances[self._model.exit_sinks].sum()
        if self._may_deepen and self._neglected > allowed:
            raise _TooShallowError
        return figures

    def _is_far_enough(self, before: Arrival | None, after: Arrival, is_last: bool) -> bool:
        return super()._is_far_enough(before, after, is_last or self._domain.has_spread(_WIDEST))

    def _march(self, start: Held, scheme: Scheme) -> Steps:
        return Steps(start, 0.0, scheme, self._request.accuracy, self._request.limits)

    def _on_enough_sites(self, start: Held, scheme: Scheme) -> tuple[Held, Arrival]:
        if start.space.axes:
            return super()._on_enough_sites(start, scheme)
        return start, self._solved(start, scheme)

    def _solved(self, start: Held, scheme: Scheme) -> Arrival:
        """On ever more sites. One step can reach thousands, so it is the links that limit them."""
        model, sites, before, count = self._model, start.space.sites, None, 1
        explorer, centre = Explorer(model, (), self._probes, self._request.limits), sites.centre
        while True:
            generator = Generator(Space(model, (), sites), scheme, self._probes)
            masses = start.space.sites.spread(start.masses, sites)
            held = Held(generator.space, masses, start.sunk)
            arrival = self._solve(generator, held)
            rim = generator.rim.values
            spilt = arrival.chances[model.sinks :] * explorer.allows(rim)
            if spilt.sum() <= _NEGLIGIBLE * arrival.chances[self._model.exit_sinks].sum():
                if not (wider := self._with_hidden_wells(generator, held, arrival)):
                    return arrival
                sites, before = wider, None
                continue
            seeds = rim[:, spilt >= 1e-6 * min(spilt.max(), _SPENT)]
            is_large = len(generator.operator.rates) > _MANY_LINKS
            if before is not None and is_large and not model.is_drawn_back(centre, seeds):
                self._conclude(before, arrival, len(sites) / count)
                return arrival
            count = len(sites)
            sites, before = explorer.grow(sites, seeds, max(count, _FIRST_SITES)), arrival

    def _conclude(self, before: Arrival, after: Arrival, growth: float) -> None:
        """From how fast the share that leaves by the far sites shrinks as they grow."""
        lost, earlier = self._ends.lost(after), self._ends.lost(before)
        gained = after.chances[self._model.exit_sinks].sum() - before.chances[self._model.exit_sinks].sum()
        returns = lost < earlier * growth**-0.3
        is_settled = returns or gained <= _SPENT * after.chances[self._model.exit_sinks].sum()
        converges = self._ends.mean(after) <= 1.02 * self._ends.mean(before)
        self._ends.verdict = Verdict(returns, converges, doubt=0.0 if is_settled else lost)

    def _curves(self, march: March) -> np.ndarray:
        """At each time, the chance of having arrived, and that of arriving just then at each exit."""
        steps = np.union1d(self._times, np.maximum(self._times - 1, 0))
        arrived = np.concatenate(
            [
                stretch.weights @ stretch.basis[:, generator.space.size :][:, self._model.exit_sinks]
                for generator, stretch in march.through(steps)
            ]
        )
        places = np.searchsorted(steps, self._times)
        earlier = arrived[places - 1] * (self._times > 0)[:, None]
        return np.column_stack([arrived[places].sum(axis=1), arrived[places] - earlier])
