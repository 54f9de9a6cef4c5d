"""The first passage of a process in discrete time."""

import numpy as np

from ergode.laws.arrival import Arrival, solved_arrival
from ergode.laws.axes import Axis
from ergode.laws.discrete import DiscreteModel
from ergode.laws.discrete_steps import Steps
from ergode.laws.exploration import Explorer
from ergode.laws.generator import Generator
from ergode.laws.marched_arrival import marched_arrival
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
    return _StepwiseProblem(request, times, signed=False).answer()


class _StepwiseProblem(Problem):
    _model: DiscreteModel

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
            arrival = solved_arrival(generator, Held(generator.space, masses, start.sunk))
            rim = generator.rim.values
            spilt = arrival.chances[model.sinks :] * explorer.allows(rim)
            if spilt.sum() <= _NEGLIGIBLE * arrival.chances[self._exits].sum():
                return arrival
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
