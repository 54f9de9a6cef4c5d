"""Exact samples of stationary Gaussian processes on an even grid.

The covariance matrix is embedded in a circulant one, whose square root is an FFT (Dietrich and Newsam,
1997). Some valid covariances, a cosine for one, have no such embedding. Those are factorised by Schur's
algorithm, in n² steps, which also finds out whether a covariance is valid at all.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy import fft, linalg

from ergode.distributions import Normal
from ergode.engine.runner import Arrays
from ergode.errors import ModelError

MOST_FACTORISED_POINTS = 100_000

# The largest change in any covariance, as a share of the variance, that counts as rounding.
_ROUNDING = 1e-10
_JITTERS = (1e-12, _ROUNDING, 1e-8)
_MOST_PADDING = 16
_MOST_DENSE_POINTS, _COLUMNS = 400, 128
_POINTS_A_STREAM = 1 << 17
_STANDARD = Normal(0, 1)

# Covariances at the lags 0, 1, ..., count - 1, or at fewer if no more are known.
Covariances = Callable[[int], np.ndarray]


def fractional_covariances(count: int, hurst: float) -> np.ndarray:
    """Of fractional Gaussian noise with unit variance."""
    power, near = 2 * hurst, np.arange(min(count, 16.0))
    direct = ((near + 1) ** power + abs(near - 1) ** power) / 2 - near**power
    # At long lags that second difference cancels to nothing, so its binomial series is summed instead.
    far = np.arange(16.0, count)
    terms = np.cumprod((power - np.arange(14)) / np.arange(1, 15))[1::2]
    return np.concatenate([direct, far ** (power - 2) * np.polyval(terms[::-1], far**-2)])


def circulant_amplitudes(covariances: Covariances, points: int) -> np.ndarray | None:
    """The standard deviation of each Fourier mode in the smallest valid embedding, if there is one."""
    half = fft.next_fast_len(max(points - 1, 1), real=True)
    while half <= _MOST_PADDING * points:
        row = covariances(half + 1)
        eigenvalues = fft.dct(row, 1) if len(row) > 1 else np.repeat(row, 2)
        if -eigenvalues[eigenvalues < 0].sum() <= _ROUNDING * row[0] * len(row):
            amplitudes = np.sqrt(np.maximum(eigenvalues, 0) / 2)
            amplitudes[[0, -1]] *= np.sqrt(2)  # These two modes have no imaginary part to share with.
            return amplitudes
        if len(row) <= half:
            break
        half *= 2
    return None


def _paths_a_stream(width: int) -> int:
    """Short paths share a generator, which fills them in order, so that none depends on how many follow."""
    return max(1, _POINTS_A_STREAM // width)


def _normals(seed: int, start: int, stop: int, width: int) -> Iterator[np.ndarray]:
    """Rows of standard normal draws for these paths, a stream at a time. `start` opens a stream."""
    rows = _paths_a_stream(width)
    for first in range(start, stop, rows):
        yield _STANDARD.sample((min(stop - first, rows), width), rng=seed << 64 | first, threads=1)


def paths_a_chunk(amplitudes: np.ndarray) -> int:
    rows = _paths_a_stream(2 * len(amplitudes))
    return rows if rows == 1 else 2 * rows


def fill_circulant(amplitudes: np.ndarray, seed: int, start: int, stop: int, rows: Arrays) -> None:
    values, done = rows["x"], 0
    for draws in _normals(seed, start, stop, 2 * len(amplitudes)):
        modes = draws.view(complex)
        modes *= amplitudes
        periodic = fft.irfft(modes, norm="ortho", overwrite_x=True)
        values[done : done + len(draws)] = periodic[:, : values.shape[1]]
        done += len(draws)


class _NotDefinite(Exception):
    """The covariance matrix of this many consecutive points is not positive definite."""


def _cholesky_columns(row: np.ndarray) -> Iterator[np.ndarray]:
    """The columns of the Cholesky factor of a Toeplitz matrix, each from the diagonal down."""
    column = row / math.sqrt(row[0])
    rest = column[1:].copy()
    yield column
    for point in range(1, len(row)):
        reflection = rest[0] / column[0]
        if not abs(reflection) < 1:
            raise _NotDefinite(point + 1)
        # This mixed form of the hyperbolic rotation is the stable one.
        shrink = math.sqrt((1 - reflection) * (1 + reflection))
        column = (column[:-1] - reflection * rest) / shrink
        rest = shrink * rest[1:] - reflection * column[1:]
        yield column


def _multiply_by_factor(row: np.ndarray, draws: np.ndarray) -> np.ndarray:
    if len(row) <= _MOST_DENSE_POINTS:
        factor, points = linalg.lapack.dpotrf(linalg.toeplitz(row).T, clean=False, overwrite_a=True)
        if points:
            raise _NotDefinite(points)
        return linalg.blas.dtrmm(1.0, factor, draws.T, trans_a=True).T  # NumPy's threads would fight SciPy's.
    values, columns = np.zeros_like(draws), _cholesky_columns(row)
    for first in range(0, len(row), _COLUMNS):
        block = np.zeros((min(_COLUMNS, len(row) - first), len(row) - first))
        for offset, line in enumerate(block):
            line[offset:] = next(columns)
        values[:, first:] += draws[:, first : first + _COLUMNS] @ block
    return values


def sample_factorised(row: np.ndarray, seed: int, paths: int) -> np.ndarray:
    """Paths with the covariances in `row`, or an error if no process has them."""
    if len(row) > MOST_FACTORISED_POINTS:
        sample_factorised(row[:4096], seed, 1)  # An invalid covariance deserves its own error.
        raise ValueError(
            f"This covariance has no circulant embedding, and the slower method takes at most "
            f"{MOST_FACTORISED_POINTS:,} times, not {len(row):,}. Use fewer times, or a covariance that "
            "dies away within their span."
        )
    draws = np.concatenate(list(_normals(seed, 0, paths, len(row))))
    for jitter in _JITTERS:
        # A singular matrix is valid, but rounding leaves it as likely to be indefinite as not.
        try:
            return _multiply_by_factor(np.r_[row[0] * (1 + jitter), row[1:]], draws)
        except _NotDefinite as failure:
            points = failure.args[0]
    raise ModelError(
        f"The covariance is not positive definite: it gives a negative variance to a combination of "
        f"{points} consecutive times, so no process has it. Use one whose Fourier transform is nowhere "
        "negative, such as exp(-lag), or raise its value at lag 0."
    )
