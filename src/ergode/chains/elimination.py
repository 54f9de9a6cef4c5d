"""Direct solution of a chain's linear systems, with small relative error in every component."""

import numpy as np
from scipy import sparse

from ergode.chains import fronts
from ergode.chains.matrices import Matrix, as_dense, as_sparse, exit_rates, row_numbers, usual_reach
from ergode.chains.ordering import Plan, band_plan, dense_plan, sparse_plan

_ALWAYS_DENSE = 400
_NARROW, _FEW_STATES = 32, 5000  # Up to so many states, a band twice as wide still beats a dissection.
_WORK_BETWEEN_INTERRUPTS = 5e9
_OUT_OF_RANGE = (
    "Parts of this chain are left so rarely (under once in 1e280 moves) that floating point cannot hold "
    "the answer. Analyse each part by itself, or lower the barrier between them."
)


def plan_for(rates: Matrix) -> Plan | None:
    """How to eliminate these states, or None if that would not fit in memory."""
    size = rates.shape[0]
    if size <= _ALWAYS_DENSE or (not sparse.issparse(rates) and (rates[::7] > 0).mean() > 0.02):
        return dense_plan(size)
    rates, narrow = as_sparse(rates), _NARROW * (1 + (size <= _FEW_STATES))
    if usual_reach(rates) <= narrow:
        reach = int(abs(rates.indices - row_numbers(rates)).max(initial=0))
        if reach <= narrow:
            return band_plan(size, reach)
    return sparse_plan(rates)


def eliminated_law(rates: Matrix, plan: Plan) -> np.ndarray:
    """The stationary law of an irreducible chain."""
    anchor = np.zeros(rates.shape[0])
    factors = Factors(rates, anchor, plan)
    law = factors.null_vector()
    if not factors.is_stuck[:-1].any():
        return law
    # The way up from a deep well underflowed. The way down does not: let the chain leak at the bottom.
    anchor[law.argmax()] = exit_rates(rates)[law.argmax()]
    factors = Factors(rates, anchor, plan)
    if factors.solve_right(np.full(len(law), anchor.max())).max() > 1e250:
        raise ValueError(_OUT_OF_RANGE)
    law = factors.solve_left(anchor)
    return law / law.sum()


class Factors:
    """Triangular factors of A = diag(exit rates + leak) - rates. One plan serves any leak."""

    def __init__(self, rates: Matrix, leak: np.ndarray, plan: Plan) -> None:
        self._order, self._layout, (tallest, self._widest) = plan.order, plan.layout, plan.largest_block
        self._onward, self._inward = (np.empty if plan.is_dense else np.zeros)((2, plan.area))
        self._pivots = np.empty(len(leak))
        self._assemble(rates, plan)
        state = (self._onward, self._inward, leak[plan.order], self._pivots)
        scratch = np.empty(self._widest, np.int64), np.empty(self._widest * max(tallest, fronts.FEW_LATER))
        start = 0
        while start < len(plan.progress):
            stop = int(plan.progress.searchsorted(plan.progress[start] + _WORK_BETWEEN_INTERRUPTS))
            fronts.eliminate(start, stop, self._layout, *state, *scratch, fronts.blas_arguments())
            start = stop

    def _assemble(self, rates: Matrix, plan: Plan) -> None:
        if plan.is_dense:
            rates, offsets = as_dense(rates), self._layout[3]
            for low, high, start, stop in zip(plan.first, plan.first[1:], offsets, offsets[1:], strict=False):
                self._onward[start:stop].reshape(high - low, -1)[:] = rates[low:high, low:]
                self._inward[start:stop].reshape(high - low, -1)[:] = rates[low:, low:high].T
        else:
            rates, rank = as_sparse(rates), np.empty_like(plan.order)
            rank[plan.order] = np.arange(len(rank))
            matrix = (rates.indptr.astype(np.int64), rates.indices.astype(np.int32, copy=False), rates.data)
            fronts.assemble(matrix, rank, self._layout, self._onward, self._inward)

    def solve_left(self, source: np.ndarray) -> np.ndarray:
        """x with x A = source: the time spent in each state before leaking, from the law `source`."""
        return self._solve(source, from_left=True)

    def solve_right(self, reward: np.ndarray) -> np.ndarray:
        """x with A x = reward: the reward gathered before leaking, from each state."""
        return self._solve(reward, from_left=False)

    def _solve(self, known: np.ndarray, from_left: bool) -> np.ndarray:
        values = np.asarray(known, float)[self._order]
        down, up = (self._onward, self._inward) if from_left else (self._inward, self._onward)
        fronts.substitute(self._layout, down, up, self._pivots, from_left, values, np.empty(self._widest))
        if not np.isfinite(values).all():
            raise ValueError(_OUT_OF_RANGE)
        return self._in_given_order(values)

    def null_vector(self) -> np.ndarray:
        """With no leak, the stationary law, unless more than the last state `is_stuck`."""
        size = len(self._order)
        values, exponents = np.empty(size), np.empty(size, np.int64)
        fronts.balance(self._layout, self._inward, self._pivots, values, exponents, np.empty(self._widest))
        law = np.ldexp(values, np.maximum(exponents - exponents[values > 0].max(), -2000).astype(np.int32))
        return self._in_given_order(law / law.sum())

    @property
    def is_stuck(self) -> np.ndarray:
        """In the order of elimination, whether a state's way out to the later ones underflowed."""
        return self._pivots == 0

    def _in_given_order(self, values: np.ndarray) -> np.ndarray:
        result = np.empty_like(values)
        result[self._order] = values
        return result
