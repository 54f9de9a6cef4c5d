"""The law of a process in discrete time at given steps."""

import math
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from ergode.laws.exponential import Stretch
from ergode.laws.generator import Generator
from ergode.laws.marching import March
from ergode.laws.operator import Operator
from ergode.laws.sites import Sites
from ergode.laws.space import Space
from ergode.laws.starts import after_event, settled

_LAWS_AT_ONCE = 32
_FIRST_LEG = 64
_ROUNDING = 1e-14
_NEGLIGIBLE_MASS, _SPENT = 1e-20, 1e-11
_FEW_PRODUCTS = 1e8
_LARGEST_SQUARED = 4000
_STEPS_TO_LIST = 5, 25  # The effort of listing a step's outcomes, without cells and with them.


class _Unassembled(Generator):
    """Names the states of a law that was reached without any generator."""

    def __init__(self, space: Space) -> None:
        self.space = space


class Steps(March):
    """A time between two steps stands for the later one."""

    def _advance(self, end: float, asked: np.ndarray) -> Iterator[tuple[Generator, Stretch]]:
        if self._model.is_autonomous:
            yield from super()._advance(end, asked)
            self.error = _ROUNDING * min(end, 1e5)
            return
        for goal in np.union1d(asked, [end]):
            for step in range(math.ceil(self.now) + 1, math.ceil(goal) + 1):
                self._take(step)
            self.now = goal
            if goal in asked:
                yield self._standing(goal)

    def _standing(self, time: float) -> tuple[Generator, Stretch]:
        if not time:  # A step sends what it lands in an exit to its sink, but a given start does not.
            self.held = settled(self.held, self.held.space.fates(time))
        return _Unassembled(self.held.space), Stretch.of(time, np.append(self.held.masses, self.held.sunk))

    def _take(self, step: int) -> None:
        """The one step that leads into this time, for formulas that change with it."""
        if np.abs(self.held.masses).sum() < _SPENT:
            return
        self.held = after_event(self.held, self._model.jumps[0], step, self._scheme)
        sites = self.held.space.sites
        self._spend(_STEPS_TO_LIST[len(self.held.space.axes)])
        weights = np.abs(self.held.masses).reshape(-1, len(sites)).sum(axis=0)
        kept = weights > _NEGLIGIBLE_MASS
        for name, (low, high) in self._limits.items():
            row = sites.values[self._model.counted.index(name)]
            kept &= (low <= row) & (row <= high)
        kept[0] |= not kept.any()
        self._regrow(Sites(sites.values[:, kept]))

    def _stretches(self, generator: Generator, time: float, goals: np.ndarray) -> Iterator[Stretch]:
        vector, operator, now = self._vector(generator, time), generator.at(time), self.now
        matrix = _transitions(operator)
        while now < goals[-1]:
            # Where the sites may prove too few, short legs keep what was done before that.
            limit = now + max(now / 4, _FIRST_LEG) // 1 if len(generator.rim) else np.inf
            leg = np.unique(np.minimum(goals[goals > now][:_LAWS_AT_ONCE], limit))
            laws = _powers(
                matrix, vector, np.ceil(leg).astype(np.int64) - math.ceil(now), operator.is_positive
            )
            vector, now = laws[-1], leg[-1]
            yield Stretch(leg, np.eye(len(leg)), laws)


def _transitions(operator: Operator) -> sparse.csr_array:
    """The matrix of one step among the states and the sinks. A state that is always left gets a true 0."""
    staying = 1 - np.pad(operator.exits, (0, operator.sinks))
    return sparse.csr_array(operator.chain + sparse.diags_array(staying * (np.abs(staying) > _ROUNDING)))


def _powers(matrix: sparse.csr_array, law: np.ndarray, steps: np.ndarray, is_positive: bool) -> np.ndarray:
    """The law after each of these numbers of steps."""
    products = float(steps[-1]) * (matrix.nnz + 5000)
    if is_positive and products > _FEW_PRODUCTS:
        from ergode.chains.evolution import evolve_discrete  # It brings in Numba.

        return evolve_discrete(matrix, law, steps)
    laws, backward = [], matrix.T.toarray() if 5 * matrix.nnz + 20_000 > len(law) ** 2 else matrix.T.tocsr()
    for count in np.diff(steps, prepend=0).tolist():
        if len(law) <= _LARGEST_SQUARED and count * (matrix.nnz + 5000) > len(law) ** 3 + _FEW_PRODUCTS:
            law = law @ np.linalg.matrix_power(matrix.toarray(), count)
        else:
            for _ in range(count):
                law = backward @ law
        laws.append(law)
    return np.array(laws)
