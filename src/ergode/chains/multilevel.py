"""Stationary laws of slowly mixing chains whose elimination is too costly, by repeated aggregation.

Relaxation balances neighbours quickly. What it cannot move, the mass of whole regions, comes from a smaller
chain between groups of strongly linked states, and in the end from an exact elimination. No step subtracts.
Anderson's method, on the logarithms, speeds the cycles up, and two starts must agree.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ergode.chains.elimination import eliminated_law, plan_for
from ergode.chains.iteration import AGREEMENT, random_starts, spread
from ergode.chains.matrices import Matrix, as_sparse, off_diagonal, row_numbers, row_sums, scaled, transposed
from ergode.chains.ordering import Plan
from ergode.engine.native import native

_COARSEST = 600
_MOST_CYCLES = 400
_MOST_SWEEPS = 27
_MEMORY = 12
_SETTLED = 1e-11
_FLOOR = 1e-270


@dataclass(frozen=True)
class _Grouping:
    """Each state's group, and the entry of the groups' matrix that each entry adds to (-1 within a group)."""

    groups: np.ndarray
    slots: np.ndarray
    pattern: Matrix


class _Cycle:
    """Works on transposed matrices, whose row j holds the rates into j. Groups last until `regroup`."""

    def __init__(self, rates: Matrix) -> None:
        self._inflows = transposed(off_diagonal(as_sparse(rates)))
        self._exits = row_sums(self._inflows.T)
        self.sweeps = 1
        self.regroup()

    def regroup(self) -> None:
        self._groupings: list[_Grouping] = []
        self._plan: Plan | None = None

    def __call__(self, logs: np.ndarray) -> np.ndarray:
        law = self._improve(self._inflows, self._exits, np.maximum(np.exp(logs - logs.max()), _FLOOR), 0)
        return np.log(np.maximum(law / law.sum(), _FLOOR))

    def _improve(self, inflows: Matrix, exits: np.ndarray, law: np.ndarray, depth: int) -> np.ndarray:
        if len(law) <= _COARSEST:
            rates = transposed(inflows)
            self._plan = self._plan or plan_for(rates)
            assert self._plan is not None
            return eliminated_law(rates, self._plan)
        matrix = (inflows.indptr, inflows.indices, inflows.data)
        for sweep in range(self.sweeps):
            _relax(*matrix, exits, law, (-1) ** sweep)
        if depth == len(self._groupings):
            self._groupings.append(_group(scaled(inflows, np.ones(len(law)), law)))
        grouping = self._groupings[depth]
        count = grouping.pattern.shape[0]
        masses, coarse = np.bincount(grouping.groups, law, count), grouping.pattern.copy()
        shares = law / masses[grouping.groups]
        _add_flows(inflows.indices, inflows.data, shares, grouping.slots, coarse.data)
        coarse_exits = row_sums(coarse.T)
        # A second visit makes up for the crudeness of grouping, where the smaller chain is cheap enough.
        for _ in range(2 if count > _COARSEST and 2.5 * coarse.nnz < inflows.nnz else 1):
            masses = self._improve(coarse, coarse_exits, masses, depth + 1)
        law = shares * masses[grouping.groups]
        for sweep in range(self.sweeps):
            _relax(*matrix, exits, law, -((-1) ** sweep))
        return law


def aggregated_law(rates: Matrix) -> np.ndarray | None:
    """The stationary law of an irreducible chain, or None if it could not be verified."""
    cycle = _Cycle(rates)
    first, second = np.log(random_starts(rates.shape[0])).T
    logs = _converge(cycle, first, regroup=True)
    if logs is None:
        return None
    other = _converge(cycle, logs + second, regroup=False)
    if other is None or not spread(np.exp(logs), np.exp(other)) < 10 * AGREEMENT:
        return None
    return np.where(logs > np.log(_FLOOR), np.exp(logs), 0.0)


def _converge(cycle: _Cycle, logs: np.ndarray, regroup: bool) -> np.ndarray | None:
    """Iterate to a fixed point, regrouping while the flows that the groups rest on still change much."""
    moves, turns = np.empty((2, _MEMORY, len(logs)))
    grouped_at, previous, stored = logs, None, 0
    least = checked = np.inf
    for count in range(1, _MOST_CYCLES):
        image = cycle(logs)
        step = image - logs
        step -= step.mean()
        least = min(least, np.abs(step).max())
        if least < _SETTLED:
            return image
        logs = image
        if count % _MEMORY == 0:
            # One-way flows make groups overshoot, unless relaxation first carries the flow through them.
            if least > checked / 4 and cycle.sweeps < _MOST_SWEEPS:
                cycle.sweeps, previous, stored = 3 * cycle.sweeps, None, 0
            checked = least
        if regroup and np.ptp(image - grouped_at) > 3:
            cycle.regroup()
            grouped_at, previous, stored = image, None, 0
            continue
        if previous is not None:
            moves[stored % _MEMORY], turns[stored % _MEMORY] = image - previous[0], step - previous[1]
            stored += 1
            recent = turns[:stored]
            gram = recent @ recent.T
            norms = np.sqrt(gram.diagonal()) + 1e-300
            weights = np.linalg.lstsq(gram / np.outer(norms, norms), recent @ step / norms, rcond=1e-12)[0]
            jump = weights / norms @ moves[:stored]
            logs = image - jump / max(1.0, np.abs(jump).max())
        previous = image, step
    return None


def _group(flows: Matrix) -> _Grouping:
    """Pair states along their strongest flows, then pair the pairs."""
    flows.data += 1e-300  # A flow that underflowed must still let its states be grouped.
    groups, strengths = np.arange(flows.shape[0], dtype=np.int32), sparse.csr_array(flows + flows.T)
    for _ in range(2):
        pairs = np.full(strengths.shape[0], -1, np.int32)
        count = _pair(strengths.indptr, strengths.indices, strengths.data, pairs)
        groups = pairs[groups]
        if count < _COARSEST or len(pairs) < len(groups):
            break
        strengths = _strengths_between(strengths, pairs, count)
    rows, columns = groups[row_numbers(flows)], groups[flows.indices]
    between = rows != columns
    keys, found = np.unique(rows[between].astype(np.int64) * count + columns[between], return_inverse=True)
    slots = np.full(flows.nnz, -1, np.int32)
    slots[between] = found
    pointers = np.searchsorted(keys, np.arange(count + 1) * count).astype(np.int32)
    pattern = (np.zeros(len(keys)), (keys % count).astype(np.int32), pointers)
    return _Grouping(groups, slots, sparse.csr_array(pattern, shape=(count, count)))


def _strengths_between(strengths: Matrix, pairs: np.ndarray, count: int) -> Matrix:
    """A pair may not attach itself by a link that is weak beside its own: relaxation could not cross it."""
    rows, columns = pairs[row_numbers(strengths)], pairs[strengths.indices]
    within = np.zeros(count)
    np.maximum.at(within, rows, strengths.data)
    between = off_diagonal(sparse.csr_array((strengths.data, (rows, columns)), shape=(count, count)))
    between.data *= between.data >= 0.1 * within[row_numbers(between)]
    return between


@native
def _pair(pointers: np.ndarray, columns: np.ndarray, strengths: np.ndarray, pairs: np.ndarray) -> int:
    """Pair each state with a free neighbour whose link is strong, or else join its strongest's group."""
    count = 0
    for state in range(len(pairs)):
        if pairs[state] >= 0:
            continue
        strongest, greatest, free, greatest_free = state, 0.0, state, 0.0
        for link in range(pointers[state], pointers[state + 1]):
            if strengths[link] > greatest:
                strongest, greatest = columns[link], strengths[link]
            if pairs[columns[link]] < 0 and strengths[link] > 1.01 * greatest_free:
                free, greatest_free = columns[link], strengths[link]
        if greatest_free >= 0.25 * greatest:
            pairs[state] = pairs[free] = count
            count += 1
        else:
            pairs[state] = pairs[strongest]
    return count


@native
def _relax(
    pointers: np.ndarray, sources: np.ndarray, rates: np.ndarray, exits: np.ndarray, law: np.ndarray, way: int
) -> None:
    """One Gauss-Seidel sweep, forward or backward, damped a little so that cycles do not oscillate."""
    for place in range(len(law)):
        state, inflow = place if way > 0 else len(law) - 1 - place, 0.0
        for link in range(np.uintp(pointers[state]), np.uintp(pointers[state + 1])):
            inflow += rates[link] * law[np.uintp(sources[link])]
        balanced = inflow / exits[state]
        law[state] = max(0.9 * balanced + 0.1 * min(law[state], 2 * balanced), _FLOOR * 1e-10)


@native
def _add_flows(
    sources: np.ndarray, rates: np.ndarray, shares: np.ndarray, slots: np.ndarray, totals: np.ndarray
) -> None:
    for link in range(len(slots)):
        if slots[link] >= 0:
            totals[slots[link]] += rates[link] * shares[np.uintp(sources[link])]
