"""The Kalman filter, and the smoother of Rauch, Tung and Striebel.

Series are taken in one at a time, so gaps cost nothing and no matrix is inverted. Covariances are updated in
Joseph's form, after `wide_start` has taken any rows that need more. Once they have settled, and for as long
as rows are alike, only the means are updated.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numba.extending import get_cython_function_address

from ergode.engine.from_numba import call_address, without_allocation
from ergode.engine.native import native_with
from ergode.engine.runner import require_memory
from ergode.filtering import wide_start
from ergode.filtering.linear import Matrices

# Control returns to Python, and so to Ctrl-C, after about this many operations.
_OPERATIONS_A_CALL = 10**8
# A variance this small beside its earlier size is rounding.
_SINGULAR = 1e-14
# So is a change this small in a covariance, beside the variances.
_SETTLED = 1e-14
_BLAS_SIZE = 12
# Lags, seasons and trends leave a move with under this share of entries.
_SPARSE, _DENSE = 0.15, np.empty((0, 2), np.int64)

_reordered = native_with(_nrt=False, fastmath={"reassoc", "contract"})


class _Blas(NamedTuple):
    """The address of `dgemm`, or 0 to do without, and the constants that it takes by address."""

    address: int
    size: np.ndarray
    letters: np.ndarray
    one: np.ndarray


@functools.cache
def _blas(size: int) -> _Blas:
    address = get_cython_function_address("scipy.linalg.cython_blas", "dgemm") if size >= _BLAS_SIZE else 0
    return _Blas(address, np.array([size], np.int32), np.array([*b"TN"], np.uint8), np.ones(1))


class Beliefs(NamedTuple):
    """`terms` of the log-likelihood and moments by row, all NaN after a term that is not finite.

    `covariances` holds every row's, or only the last.
    """

    terms: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    covariances: np.ndarray


def stretches(rows: int, cost: float, start: int = 0) -> Iterator[tuple[int, int]]:
    """Cut `range(start, rows)`, at `cost` operations each, into pieces that take well under a second."""
    length = max(int(_OPERATIONS_A_CALL / cost), 1)
    return ((first, min(first + length, rows)) for first in range(start, rows, length))


def run_filter(
    matrices: Matrices, observed: np.ndarray, mean: np.ndarray, covariance: np.ndarray, keep: bool = False
) -> tuple[Beliefs, list[np.ndarray]]:
    """Also the roots of a wide start. `observed` is `(row, series)`. The moments precede the first move."""
    rows, size = len(observed), len(mean)
    require_memory(8.0 * rows * size * (2 + size * keep), "Use fewer rows.")
    moments = np.empty((2, rows, size))
    found = Beliefs(np.empty(rows), moments[0], moments[1], np.empty((rows if keep else 1, size, size)))
    work, gains = np.empty((4, size + 1, size)), np.empty((observed.shape[1], size + 2))
    work[0, :size], work[0, size], entries = covariance, mean, _entries(matrices.moves)
    roots: list[np.ndarray] = []
    if wide_start.is_wide(matrices, covariance):
        for row, (term, level, root) in enumerate(wide_start.filtered(matrices, observed, mean, covariance)):
            found.terms[row], found.means[row], work[0, size] = term, level, level
            found.covariances[row * keep] = work[0, :size] = root @ root.T
            found.variances[row] = work[0].diagonal()
            roots.append(root)
    for first, last in stretches(rows, 2 * size**3 + 4 * observed.shape[1] * (size**2 + 10), len(roots)):
        done = _filter(matrices, found, _blas(size), entries, observed, first, last, work, gains)
        if done < last:
            found.terms[done + 1 :] = moments[:, done:] = found.covariances[done * keep :] = np.nan
            break
    return found, roots


def _entries(moves: np.ndarray) -> np.ndarray:
    """The rows and columns in which any move has an entry, if so few that it pays to skip the rest."""
    if moves.shape[1] >= _BLAS_SIZE and (used := (moves != 0).any(axis=0)).mean() < _SPARSE:
        return np.ascontiguousarray(np.argwhere(used))
    return _DENSE


def smooth(matrices: Matrices, beliefs: Beliefs, roots: list[np.ndarray]) -> None:
    """Turn filtered moments, with every covariance kept, into smoothed ones."""
    rows, size = beliefs.means.shape
    work = np.empty((8, size + 1, size))
    for first, last in reversed(list(stretches(rows - 1, 10 * size**3 + 50, len(roots)))):
        _smooth(matrices, first, last, work, beliefs.means, beliefs.covariances, _blas(size))
    wide_start.smooth(matrices, roots, beliefs.means, beliefs.covariances)
    beliefs.variances[:] = np.einsum("tii->ti", beliefs.covariances)


# A matrix of `work` has one row more than columns, for the mean that goes with it.


@without_allocation
def _at(table: np.ndarray, number: int) -> int:
    """In a table that may have one entry for all."""
    return min(number, len(table) - 1)


@_reordered
def _add_product(left: np.ndarray, right: np.ndarray, result: np.ndarray, blas: _Blas) -> None:
    """`result += left @ right.T` on the square parts."""
    if blas.address:
        letters, side, one = blas.letters.ctypes.data, blas.size.ctypes.data, blas.one.ctypes.data
        first, second, out = right.ctypes.data, left.ctypes.data, result.ctypes.data
        plain = letters + np.uint64(1)
        call_address(
            blas.address, (letters, plain, side, side, side, one, first, side, second, side, one, out, side)
        )
        return
    for i in range(left.shape[1]):
        for j in range(left.shape[1]):
            total = result[i, j]
            for k in range(left.shape[1]):
                total += left[i, k] * right[j, k]
            result[i, j] = total


@without_allocation
def _transform(
    matrix: np.ndarray, covariance: np.ndarray, half: np.ndarray, result: np.ndarray, blas: _Blas
) -> None:
    """Add `matrix @ covariance @ matrix.T` to the result, and leave the first product in `half`."""
    for i in range(half.shape[1]):
        for j in range(half.shape[1]):
            half[i, j] = 0.0
    _add_product(matrix, covariance, half, blas)
    _add_product(half, matrix, result, blas)


@_reordered
def _add_rows(matrix: np.ndarray, entries: np.ndarray, right: np.ndarray, result: np.ndarray) -> None:
    """`result += matrix @ right`, by the listed entries."""
    for at in range(len(entries)):
        factor, source, target = (
            matrix[entries[at, 0], entries[at, 1]],
            right[entries[at, 1]],
            result[entries[at, 0]],
        )
        for j in range(len(target)):
            target[j] += factor * source[j]


@_reordered
def _transform_sparsely(
    matrix: np.ndarray, entries: np.ndarray, covariance: np.ndarray, work: np.ndarray, result: np.ndarray
) -> None:
    """As `_transform`, along rows, and with two matrices of `work` for the first product."""
    size, half, turned = len(matrix), work[0], work[1]
    for i in range(size):
        for j in range(size):
            half[i, j] = 0.0
    _add_rows(matrix, entries, covariance, half)
    for i in range(size):
        for j in range(size):
            turned[i, j] = half[j, i]
    _add_rows(matrix, entries, turned, result)


@without_allocation
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(source.shape[1]):
        for j in range(source.shape[1]):
            target[i, j] = source[i, j]


@without_allocation
def _store(source: np.ndarray, target: np.ndarray) -> bool:
    """Copy a covariance, made symmetric. Whether the target held the same already."""
    same = True
    for i in range(source.shape[1]):
        for j in range(i + 1):
            value = (source[i, j] + source[j, i]) / 2
            same &= (value - target[i, j]) ** 2 <= _SETTLED**2 * abs(source[i, i] * source[j, j]) < math.inf
            target[i, j] = target[j, i] = value
    return same


@_reordered
def _move_mean(model: Matrices, move: int, mean: np.ndarray, result: np.ndarray) -> None:
    matrix, shift = model.moves[_at(model.moves, move)], model.shifts[_at(model.shifts, move)]
    for i in range(len(mean)):
        total = 0.0
        for j in range(len(mean)):
            total += matrix[i, j] * mean[j]
        result[i] = total + shift[i]


@_reordered
def _condition(
    state: np.ndarray, slopes: np.ndarray, noise: float, gain: np.ndarray, across: np.ndarray
) -> None:
    """Update the covariance for one series. The `gain` ends with the surprise's variance and log scale."""
    size, variance = len(slopes), noise
    for i in range(size):
        total = 0.0
        for j in range(size):
            total += state[i, j] * slopes[j]
        across[i], variance = total, variance + slopes[i] * total
    gain[size], gain[size + 1] = variance, math.log(2 * math.pi * variance)
    for i in range(size):
        gain[i] = across[i] / variance
    for i in range(0 if variance <= 0 else size):
        own, left = gain[i], 0.0
        for j in range(size):
            state[i, j] -= own * across[j]
            left += state[i, j] * slopes[j]
        left = noise * own - left
        for j in range(size):
            state[i, j] += left * gain[j]


@without_allocation
def _correct(mean: np.ndarray, slopes: np.ndarray, surprise: float, gain: np.ndarray) -> float:
    """Update the mean for one value, less its offset, and return its log density."""
    size = len(mean)
    for i in range(size):
        surprise -= slopes[i] * mean[i]
    if gain[size] <= 0:
        return 0.0 if surprise == 0 else -math.inf
    for i in range(size):
        mean[i] += gain[i] * surprise
    return -0.5 * (gain[size + 1] + surprise * surprise / gain[size])


@without_allocation
def _filter(
    model: Matrices,
    found: Beliefs,
    blas: _Blas,
    entries: np.ndarray,
    observed: np.ndarray,
    first: int,
    last: int,
    work: np.ndarray,
    gains: np.ndarray,
) -> int:
    """The number of the first row whose term is not finite, or else `last`."""
    size, before, state, settled = work.shape[2], work[0], work[1], False
    for row in range(first, last):
        move, term = model.which[row], 0.0
        if settled:
            settled = move == model.which[row - 1] and len(model.slopes) == len(model.noises) == 1
            for series in range(len(gains)):
                settled &= math.isnan(observed[row, series]) == math.isnan(observed[row - 1, series])
        if move < 0:
            _copy(before, state)
            for i in range(size):
                state[size, i] = before[size, i]
        else:
            _move_mean(model, move, before[size], state[size])
        if move >= 0 and not settled:
            _copy(model.spreads[_at(model.spreads, move)], state)
            matrix = model.moves[_at(model.moves, move)]
            if len(entries):
                _transform_sparsely(matrix, entries, before, work[2:], state)
            else:
                _transform(matrix, before, work[2], state, blas)
        for series in range(len(gains)):
            if not math.isnan(observed[row, series]):
                slopes = model.slopes[_at(model.slopes, row), series]
                if not settled:
                    noise = model.noises[_at(model.noises, row), series]
                    _condition(state, slopes, noise, gains[series], work[3, 0])
                surprise = observed[row, series] - model.offsets[_at(model.offsets, row), series]
                term += _correct(state[size], slopes, surprise, gains[series])
        found.terms[row] = term
        if not math.isfinite(term):
            return row
        settled = settled or _store(state, before)
        for i in range(size):
            before[size, i] = found.means[row, i] = state[size, i]
            found.variances[row, i] = before[i, i]
        if len(found.covariances) > 1 or row == len(observed) - 1:
            _copy(before, found.covariances[_at(found.covariances, row)])
    return last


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
def _smoothing_gain(model: Matrices, move: int, filtered: np.ndarray, work: np.ndarray, blas: _Blas) -> None:
    """Leave the gain in `work[0]`, and in `work[1]` the smoothed covariance if the next state were known."""
    size, gain, known, half, ahead, rest = work.shape[2], work[0], work[1], work[2], work[3], work[4]
    matrix, spread = model.moves[_at(model.moves, move)], model.spreads[_at(model.spreads, move)]
    _copy(spread, ahead)
    _transform(matrix, filtered, half, ahead, blas)
    _solve(ahead, half, ahead[size])
    for i in range(size):
        for j in range(size):
            gain[i, j], ahead[i, j] = half[j, i], -matrix[j, i]
            rest[i, j], known[i, j] = 1.0 if i == j else 0.0, 0.0
    _add_product(gain, ahead, rest, blas)
    _transform(rest, filtered, half, known, blas)
    _transform(gain, spread, half, known, blas)


@without_allocation
def _smooth(
    model: Matrices,
    first: int,
    last: int,
    work: np.ndarray,
    means: np.ndarray,
    covariances: np.ndarray,
    blas: _Blas,
) -> None:
    size, gain, filtered, smoothed, result = work.shape[2], work[0], work[5], work[6], work[7]
    settled = False
    _copy(covariances[last], smoothed)
    for row in range(last - 1, first - 1, -1):
        move, alike = model.which[row + 1], row < last - 1 and model.which[row + 1] == model.which[row + 2]
        for i in range(size):
            for j in range(size):
                alike &= filtered[i, j] == covariances[row, i, j]
        if not alike:
            _copy(covariances[row], filtered)
            _smoothing_gain(model, move, filtered, work, blas)
        _move_mean(model, move, means[row], result[size])
        for i in range(size):
            total = 0.0
            for k in range(size):
                total += gain[i, k] * (means[row + 1, k] - result[size, k])
            means[row, i] += total
        if not (alike and settled):
            _copy(work[1], result)
            _transform(gain, smoothed, work[2], result, blas)
            settled = _store(result, smoothed)
        _copy(smoothed, covariances[row])
