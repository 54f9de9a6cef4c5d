"""Chains and matrices with the same eigenvalues, in forms where rounding moves them less.

Where a chain moves one way through a run of n states, rounding alone moves eigenvalues by the n-th root of
1e-16. The zeros that such runs give are taken out exactly, and a drift is undone by a change of scale.
"""

import numpy as np
from scipy import sparse

from ergode.chains.elimination import Factors, plan_for
from ergode.chains.matrices import (
    Matrix,
    as_dense,
    as_sparse,
    off_diagonal,
    plus_diagonal,
    row_numbers,
    row_sums,
    scaled,
    transposed,
)
from ergode.chains.stationary import is_affordable

_TIE = 1e-14  # Entries that differ by this share differ by rounding.
_ALIKE = 1e-11  # The same, after thousands of mergers.
_MOST_MERGED_ENTRIES = 1e8
_MOST_NEWTON_STEPS = 60


def without_restarts(matrix: Matrix, discrete: bool) -> tuple[Matrix, float]:
    """Take out the jumps to a state that most states make at one rate, and none more slowly.

    Returns what is left and their total rate, by which they hasten every decay (Brauer's theorem).
    """
    size, is_sparse = matrix.shape[0], sparse.issparse(matrix)
    if size <= 2:
        return matrix, 0.0
    filled = np.bincount(matrix.indices, minlength=size) if is_sparse else np.count_nonzero(matrix, axis=0)
    targets = np.flatnonzero(filled >= size - (not discrete))
    columns = as_dense(matrix[:, targets])
    if not discrete:
        columns[targets, np.arange(len(targets))] = np.inf
    least = columns.min(axis=0)
    tied = columns <= least * (1 + _TIE)
    least *= 2 * tied.sum(axis=0) > size
    if not least.any():
        return matrix, 0.0
    taken = np.where(tied & (least > 0), columns, least)
    if is_sparse:
        taken = as_sparse(taken) @ sparse.eye_array(size, format="csr")[targets]
        return matrix - taken, float(least.sum())
    rest = matrix.copy()
    rest[:, targets] -= taken
    return rest, float(least.sum())


def merged(matrix: Matrix) -> tuple[Matrix, float]:
    """Merge states that lead on alike or are entered alike, while there are any.

    Each merger takes out one decay, the fastest exit rate. That is returned too, or else infinity.
    """
    rates = off_diagonal(matrix)
    exits = row_sums(rates)
    idle = exits.max() - exits
    steps, work = plus_diagonal(rates, idle * (idle > _TIE * exits)), 0
    while work < _MOST_MERGED_ENTRIES:
        size, entering = steps.shape[0], row_sums(steps.T) + 1e-300
        labels = _twins(steps, row_sums(steps) + 1e-300)
        labels = _twins(steps.T, entering) if labels is None else labels
        if labels is None:
            break
        groups = sparse.csr_array((np.ones(size), labels, np.arange(size + 1)))
        shares = scaled(groups, entering / np.bincount(labels, entering)[labels])
        steps = transposed(shares) @ as_sparse(steps) @ groups
        work += steps.nnz + 20_000
    if not work:
        return matrix, np.inf
    return plus_diagonal(steps, np.full(steps.shape[0], matrix.diagonal().min())), float(exits.max())


def _twins(matrix: Matrix, sums: np.ndarray) -> np.ndarray | None:
    """One number for each set of rows that are proportional, or None if no two are."""
    keys = matrix @ np.sqrt(np.arange(len(sums))) / sums
    order = keys.argsort()
    pairs = np.flatnonzero(np.diff(keys[order]) <= _ALIKE * keys[order[1:]])
    if not len(pairs):
        return None
    matrix = sparse.csr_array(matrix)
    first, second = (scaled(matrix[rows], 1 / sums[rows]) for rows in (order[pairs], order[pairs + 1]))
    is_new = np.ones(len(sums), bool)
    is_new[pairs + 1] = row_sums(abs(first - second) > _ALIKE * first) > 0
    return None if is_new.all() else (is_new.cumsum() - 1)[order.argsort()]


def balanced(rates: Matrix) -> tuple[Matrix, np.ndarray] | None:
    """The rates as rate(i, j) * exp(logs[i] - logs[j]), with the least sum, and the logs.

    No drift is then left, and a reversible chain is symmetric. Newton's method finds the logs, which may
    differ by more than a float's range. Each link must lie on a cycle. None if this would cost too much.
    """
    rates = as_sparse(off_diagonal(rates))
    plan = plan_for(rates)
    if plan is None or not is_affordable(plan, rates):
        return None
    rows, logs = row_numbers(rates), np.zeros(rates.shape[0])
    for _ in range(_MOST_NEWTON_STEPS):
        outward, inward = row_sums(rates), row_sums(rates.T)
        both = outward + inward
        if (abs(outward - inward) <= 1e-12 * both).all():
            break
        weights = scaled(as_sparse(rates + rates.T), 1 / both)
        step = Factors(weights, np.full(len(logs), 1e-16), plan).solve_right((inward - outward) / both)
        tilts = step[rows] - step[rates.indices]
        share = min(1.0, 500 / abs(tilts).max())
        while share * abs(tilts).max() > 1 and rates.data @ np.expm1(share * tilts) > 0:
            share /= 2
        rates.data *= np.exp(share * tilts)
        logs += share * step
        if abs(tilts).max() < 1e-5:
            break
    return rates, logs - logs.max()
