"""A process in discrete time as the equation sees it.

Let it take its steps at the times of a Poisson process of rate 1. That changes neither its stationary law nor
its chances and mean times of arrival, so those come from the solvers for continuous time. Only the law at a
given step needs a march of its own.
"""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression, cast, symbol
from ergode.engine.functions import rint, sqrt
from ergode.errors import ModelError
from ergode.formulas.system import System
from ergode.laws.balance import NO_LAW
from ergode.laws.exploration import Explorer
from ergode.laws.model import Model
from ergode.laws.outcomes import draws_in
from ergode.laws.pieces import has_density, is_fault
from ergode.laws.sites import Sites
from ergode.laws.space import Scheme
from ergode.laws.starts import starting

_TELLING_SITES = 200
_AROUND = np.outer([-1, 1], np.geomspace(1e-9, 1e9, 19)).ravel()
_FAR = np.array([1e1, 1e3, 1e6])


class DiscreteModel(Model):
    """The step is the only jump. The step "at" a time is the one that leads into it."""

    is_stepwise = True

    def __init__(self, system: System, wanted: Collection[str], exits: Sequence[Expression] = ()) -> None:
        super().__init__(system, wanted, exits)
        if len(self.spatial) > 1:
            raise ModelError(
                "In discrete time the equation takes one continuous variable, and this needs "
                f"{len(self.spatial)} ({', '.join(self.spatial[:8])}). Use simulate instead."
            )
        self.step = self._move("the step", dict(self.equations.updates))
        self.jumps = [self.step]
        for name in self.spatial:
            # These only guide the choice of the grid.
            (free,) = self._merged([self._with_density(name)])
            typical, beside = (_typical(free, deviations) for deviations in (0, 1))
            self.drift, self.covariance = [typical - symbol(name)], {(0, 0): (beside - typical) ** 2}
            self.noisy = [True]

    @property
    def is_flowing(self) -> bool:
        return False

    def moment(self, time: float) -> float:
        return max(time - 1, 0.0)

    def rise_of_count(self, name: str) -> Expression:
        term = dict(self.equations.updates).get(name)
        return cast(0.0) if term is None else term.expression - symbol(name)

    def _with_density(self, name: str) -> Expression:
        """Its step without the floor or the ceiling, which become its `stops`."""
        step = dict(self.equations.updates).get(name)
        free = symbol(name) if step is None else step.expression
        while stop := self._stop_in(free):
            side, place, free = stop
            self.stops = {side: place} | self.stops
        if not has_density(free):
            raise ModelError(
                f"{name!r} is not a count, and its step has no density: it can land on single points. "
                "If it keeps to a lattice, rescale it to whole numbers. Otherwise use simulate."
            )
        return free

    def _stop_in(self, step: Expression) -> tuple[int, float, Expression] | None:
        """If it cuts something off at a fixed number: the side, the number, and what is cut."""
        if step.operation != "where":
            return None
        for fixed, free in itertools.permutations(step.arguments[1:]):
            if self.involves_state(fixed) or self.varies(fixed) or draws_in([fixed]):
                continue
            probed = graph.rewrite([step], {free: symbol(" ")}.get)
            if self.involves_state(*probed) or self.varies(*probed) or draws_in(probed):
                continue
            (place,) = graph.evaluate([fixed], values := self.system.values())
            trials = place + _AROUND
            (landed,) = graph.evaluate(probed, values | {" ": trials})
            for side, limited in enumerate((np.maximum, np.minimum)):
                if np.array_equal(landed, limited(trials, place)):
                    return side, float(place), free
        return None

    def is_drawn_back(self, centre: np.ndarray, edges: np.ndarray) -> bool:
        """Whether, far beyond every one of these sites, a typical step leads back towards the centre."""
        axis = int(np.abs(edges - centre[:, None]).max(axis=1).argmax())
        name, offsets = self.counted[axis], edges[axis] - centre[axis]
        if name not in self.step.results:
            return False
        far = np.rint(edges[axis] + offsets * _FAR[:, None])
        values = {**self.system.values(), **dict(zip(self.counted, edges, strict=True)), name: far}
        (typical,) = graph.evaluate([_typical(self.step.results[name], 0, rounded=False)], values)
        return bool((~((typical - far) * offsets >= 0)).all(axis=1).any())

    def refuse_free_counts(self) -> None:
        """Refuse a count that nothing depends on, if two sites differ in it alone.

        Any stationary law that one of them leads to, the other then leads to shifted.
        """
        results = self.step.results
        for name in (each for each in results if _is_shifted(results[each], each)):
            if self.spatial or name in graph.symbols_in(*(results[each] for each in results if each != name)):
                continue
            start = starting(self, [], Scheme(signed=False), None).space.sites
            sites = Explorer(self, (), [0.0], {}).grow(
                Sites(start.values[:, :0]), start.values, _TELLING_SITES
            )
            if len(Sites.among(np.delete(sites.values, self.counted.index(name), axis=0))) < len(sites):
                raise ModelError(
                    f"{NO_LAW}, or has several: nothing depends on {name!r}, so it wanders off or ends up "
                    "anywhere. Use evolve for the law at given times, or ask only for the other variables."
                )

    def varies(self, *expressions: Expression) -> bool:
        return "t" in graph.symbols_in(*expressions)


def _is_shifted(result: Expression, name: str) -> bool:
    """Whether this is the variable plus something that does not depend on it."""
    if result.operation == "where" and name not in graph.symbols_in(result.arguments[0]):
        return all(_is_shifted(each, name) or is_fault(each) for each in result.arguments[1:])
    while result.operation in ("add", "subtract"):
        first, second = result.arguments
        holds = [name in graph.symbols_in(each) for each in (first, second)]
        if all(holds) or (holds[1] and result.operation == "subtract"):
            return False
        result = second if holds[1] else first
    return result is symbol(name)


def _typical(result: Expression, deviations: float, rounded: bool = True) -> Expression:
    """The result with each draw this many standard deviations above its mean."""

    def fixed(each: Expression) -> Expression | None:
        if each.operation != "draw":
            return None
        law = distribution_of(each)
        if law.is_whole:
            return rint(law.mean()) if rounded else cast(law.mean())
        return law.mean() + deviations * sqrt(law.var())

    return graph.rewrite([result], fixed)[0] if draws_in([result]) else result
