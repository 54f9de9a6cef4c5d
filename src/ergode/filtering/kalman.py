"""The Kalman filter, and the smoother of Rauch, Tung and Striebel.

Series are taken in one at a time, so gaps cost nothing and no matrix is inverted. Covariances are updated in
Joseph's form, which stays accurate under a very wide start.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ergode.engine.from_numba import without_allocation
from ergode.engine.native import native_with
from ergode.engine.runner import require_memory

# Control returns to Python, and so to Ctrl-C, after about this many operations.
_OPERATIONS_A_CALL = 10**8
# A variance this small beside its earlier size is rounding.
_SINGULAR = 1e-14


class Matrices(NamedTuple):
    """Row r follows the move `which[r]`. The last three have an entry for each row, or one for all."""

    which: np.ndarray
    moves: np.ndarray
    shifts: np.ndarray
    spreads: np.ndarray
    slopes: np.ndarray
    offsets: np.ndarray
    noises: np.ndarray


@dataclass(frozen=True)
class Beliefs:
    """`terms` of the log-likelihood and moments by row, all NaN after a term that is not finite.

    `covariances` holds every row's, or only the last.
    """

    terms: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    covariances: np.ndarray


def stretches(rows: int, cost: float) -> Iterator[tuple[int, int]]:
    """Cut `range(rows)`, at `cost` operations each, into pieces that take well under a second."""
    length = max(int(_OPERATIONS_A_CALL / cost), 1)
    return ((first, min(first + length, rows)) for first in range(0, rows, length))


def run_filter(
    matrices: Matrices, observed: np.ndarray, mean: np.ndarray, covariance: np.ndarray, keep: bool = False
) -> Beliefs:
    """`observed` is `(row, series)`, and the moments hold before the first move."""
    rows, size = len(observed), len(mean)
    require_memory(8.0 * rows * size * (2 + size * keep), "Use fewer rows.")
    terms, means, variances = (
        np.full(rows, np.nan),
        np.full((rows, size), np.nan),
        np.full((rows, size), np.nan),
    )
    covariances = np.full((rows if keep else 1, size, size), np.nan)
    work = np.empty((4, size + 1, size))
    work[0, :size], work[0, size] = covariance, mean
    for first, last in stretches(rows, 2 * size**3 + 4 * observed.shape[1] * (size**2 + 10)):
        if not _filter(matrices, observed, first, last, work, terms, means, variances, covariances):
            break
    return Beliefs(terms, means, variances, covariances)


def smooth(matrices: Matrices, beliefs: Beliefs) -> None:
    """Turn filtered moments, with every covariance kept, into smoothed ones."""
    rows, size = beliefs.means.shape
    work = np.empty((7, size + 1, size))
    for first, last in reversed(list(stretches(rows - 1, 10 * size**3 + 50))):
        _smooth(matrices, first, last, work, beliefs.means, beliefs.covariances)
    beliefs.variances[:] = np.einsum("tii->ti", beliefs.covariances)


# A matrix of `work` has one row more than columns, for the mean that goes with it.


@native_with(_nrt=False, fastmath={"reassoc", "contract"})
def _add_products(left: np.ndarray, right: np.ndarray, result: np.ndarray, symmetric: np.bool_) -> None:
    """`result += left @ right.T` on the square parts, two rows at a time to reuse each load."""
    size = left.shape[1]
    for i in range(0, size, 2):
        other = min(i + 1, size - 1)
        for j in range(other + 1 if symmetric else size):
            first, second = result[i, j], result[other, j]
            for k in range(size):
                first += left[i, k] * right[j, k]
                second += left[other, k] * right[j, k]
            result[i, j], result[other, j] = first, second
    for i in range(size if symmetric else 0):
        for j in range(i):
            result[j, i] = result[i, j]


@without_allocation
def _transform(matrix: np.ndarray, covariance: np.ndarray, half: np.ndarray, result: np.ndarray) -> None:
    """Add `matrix @ covariance @ matrix.T` to the result, and leave the first product in `half`."""
    for i in range(half.shape[1]):
        for j in range(half.shape[1]):
            half[i, j] = 0.0
    _add_products(matrix, covariance, half, np.bool_(False))
    _add_products(half, matrix, result, np.bool_(True))


@without_allocation
def _predict(
    model: Matrices, row: int, mean: np.ndarray, covariance: np.ndarray, half: np.ndarray, result: np.ndarray
) -> None:
    size, move = len(mean), model.which[row]
    for i in range(size):
        result[size, i] = model.shifts[move, i]
        for j in range(size):
            result[size, i] += model.moves[move, i, j] * mean[j]
            result[i, j] = model.spreads[move, i, j]
    _transform(model.moves[move], covariance, half, result)


@without_allocation
def _update(state: np.ndarray, slopes: np.ndarray, surprise: float, noise: float, work: np.ndarray) -> float:
    """Take in one value, less its offset, and return its log density."""
    size, variance = len(slopes), noise
    for i in range(size):
        across = 0.0
        for j in range(size):
            across += state[i, j] * slopes[j]
        work[0, i] = across
        variance += slopes[i] * across
        surprise -= slopes[i] * state[size, i]
    if variance <= 0:
        return 0.0 if surprise == 0 else -math.inf
    for i in range(size):
        work[1, i] = work[0, i] / variance
    for i in range(size):
        gain, left = work[1, i], 0.0
        state[size, i] += gain * surprise
        for j in range(size):
            state[i, j] -= gain * work[0, j]
            left += state[i, j] * slopes[j]
        for j in range(size):
            state[i, j] += (noise * gain - left) * work[1, j]
    return -0.5 * (math.log(2 * math.pi * variance) + surprise * surprise / variance)


@without_allocation
def _filter(
    model: Matrices,
    observed: np.ndarray,
    first: int,
    last: int,
    work: np.ndarray,
    terms: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    covariances: np.ndarray,
) -> bool:
    size, before, state = means.shape[1], work[0], work[1]
    for row in range(first, last):
        _predict(model, row, before[size], before, work[2], state)
        at, term = min(row, len(model.slopes) - 1), 0.0
        for series in range(observed.shape[1]):
            if not math.isnan(observed[row, series]):
                surprise = observed[row, series] - model.offsets[at, series]
                term += _update(state, model.slopes[at, series], surprise, model.noises[at, series], work[3])
        terms[row] = term
        if not math.isfinite(term):
            return False
        for i in range(size):
            before[size, i] = means[row, i] = state[size, i]
            variances[row, i] = state[i, i]
            for j in range(size):
                before[i, j] = covariances[min(row, len(covariances) - 1), i, j] = (
                    state[i, j] + state[j, i]
                ) / 2
    return True


@without_allocation
def _solve(matrix: np.ndarray, sides: np.ndarray, diagonal: np.ndarray) -> None:
    """Replace `sides` by a solution of `matrix @ x = sides`, for a covariance that may be singular."""
    size = len(diagonal)
    for k in range(size):
        diagonal[k] = matrix[k, k]
    for k in range(size):
        scale = 1 / matrix[k, k] if matrix[k, k] > _SINGULAR * diagonal[k] else 0.0
        for j in range(size):
            matrix[k, j] *= scale
            sides[k, j] *= scale
        for i in range(size):
            factor = matrix[i, k]
            if i != k and factor != 0:
                for j in range(size):
                    matrix[i, j] -= factor * matrix[k, j]
                    sides[i, j] -= factor * sides[k, j]


@without_allocation
def _smooth(
    model: Matrices, first: int, last: int, work: np.ndarray, means: np.ndarray, covariances: np.ndarray
) -> None:
    size = means.shape[1]
    ahead, half, gain, rest, later, result = work[0], work[1], work[2], work[3], work[4], work[5]
    for row in range(last - 1, first - 1, -1):
        move = model.which[row + 1]
        _predict(model, row + 1, means[row], covariances[row], half, ahead)
        _solve(ahead, half, work[6, 0])
        for i in range(size):
            for j in range(size):
                gain[i, j], rest[i, j], result[i, j] = half[j, i], 1.0 if i == j else 0.0, 0.0
                later[i, j] = model.spreads[move, i, j] + covariances[row + 1, i, j]
            for k in range(size):
                means[row, i] += gain[i, k] * (means[row + 1, k] - ahead[size, k])
                for j in range(size):
                    rest[i, j] -= gain[i, k] * model.moves[move, k, j]
        _transform(rest, covariances[row], half, result)
        _transform(gain, later, half, result)
        for i in range(size):
            for j in range(size):
                covariances[row, i, j] = result[i, j]
