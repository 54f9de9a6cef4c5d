"""Averages over pairs of points a given lag apart, by FFT, with error bars from batches.

Series are arrays of shape (paths, points), in which NaN is a gap. Each path is cut into blocks, and a pair
belongs to the block of its earlier point. Blocks that are long beside the lag are nearly independent, and
their scatter gives a standard error that assumes nothing about the law of the series.
"""

from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from ergode.engine.runner import Runner, available_cores

_BATCHES = 32
_FEWEST_BATCHES = 4
_CACHED_POINTS = 1 << 15


class _Blocks:
    """Sums over each block of a[t] b[t + lag], as arrays of shape (paths, blocks, lags)."""

    def __init__(self, paths: int, points: int, max_lag: int) -> None:
        wanted = max(_BATCHES / paths, points / max(8 * max_lag, _CACHED_POINTS), 1)
        self.count = 1 << int(min(np.ceil(np.log2(wanted)), np.log2(points)))
        self.length = -(-points // self.count)
        self.points, self.lags = points, np.arange(max_lag + 1)
        self.size = fft.next_fast_len(self.length + max_lag, real=True)
        # How many of a block's points have a partner inside the series, at each lag.
        remaining = points - self.length * np.arange(self.count)[:, None]
        self.pairs = np.clip(remaining - self.lags, 0, self.length)

    def windows(self, series: np.ndarray) -> np.ndarray:
        """Each block, followed by as many points as the longest lag."""
        padded = np.zeros((*series.shape[:-1], self.count * self.length + self.lags[-1]))
        padded[..., : self.points] = series
        return sliding_window_view(padded, self.length + self.lags[-1], axis=-1)[..., :: self.length, :]

    def products(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """Summed over any axis before that of the paths."""
        spectrum = fft.rfft(self.windows(later) if self.count > 1 else later[..., None, :], self.size)
        if earlier is later and self.count == 1:
            spectrum *= spectrum.conj()
        else:
            spectrum *= fft.rfft(self.windows(earlier)[..., : self.length], self.size).conj()
        return fft.irfft(spectrum.sum(axis=0) if later.ndim == 3 else spectrum, self.size)[
            ..., : len(self.lags)
        ]

    def counts(self, seen: np.ndarray) -> np.ndarray:
        return self.pairs[None] if seen.all() else np.rint(self.products(seen, seen))

    def ends(self, series: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sums of `series` at the earlier and at the later point of every pair."""
        if not seen.all():
            return self.products(series, seen), self.products(seen, series)
        windows = self.windows(series)
        running = np.zeros((*windows.shape[:2], windows.shape[2] + 1))
        np.cumsum(windows, axis=2, out=running[..., 1:])
        earlier = running[:, np.arange(self.count)[:, None], self.pairs]
        return earlier, running[..., self.length :] - running[..., : len(self.lags)]

    def tabulate(
        self, values: np.ndarray, total: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Collect the sums and counts that `total` gives for a few paths at a time, which stay in cache."""
        sums, counts = np.empty((2, len(values), self.count, len(self.lags)))
        rows = max(1, _CACHED_POINTS // self.points)

        def fill(start: int, stop: int) -> None:
            with fft.set_workers(
                available_cores() if len(values) == 1 and self.points > _CACHED_POINTS else 1
            ):
                sums[start:stop], counts[start:stop] = total(values[start:stop])

        if values.size > _CACHED_POINTS:
            deque(Runner(progress=False).map(fill, len(values), rows), maxlen=0)
        else:
            fill(0, len(values))
        return sums, counts

    def stderr(self, sums: np.ndarray, counts: np.ndarray, memory: np.ndarray) -> np.ndarray:
        """The error of the average at each lag, from batches at least `memory` points long."""
        residuals = sums - _average(sums, counts) * counts
        stderr = np.full(len(self.lags), np.nan)
        length, done = self.length, 0
        while True:
            paths, blocks, _ = residuals.shape
            if blocks == 1 or paths * blocks < 2 * _BATCHES:
                ready = len(self.lags) if blocks == 1 else int(np.searchsorted(memory, length, "right"))
                stderr[done:ready] = _scatter(residuals[..., done:ready], counts[..., done:ready])
                done = ready
            if done == len(self.lags):
                return stderr
            residuals, counts = residuals[:, ::2] + residuals[:, 1::2], counts[:, ::2] + counts[:, 1::2]
            length *= 2


def _average(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    pairs = counts.sum(axis=(0, 1))
    return sums.sum(axis=(0, 1)) / np.where(pairs > 0, pairs, np.nan)


def _scatter(residuals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    batches = np.count_nonzero(counts, axis=(0, 1))
    batches = np.where(batches >= _FEWEST_BATCHES, batches, np.nan)
    squares = np.einsum("pbl,pbl->l", residuals, residuals)
    return np.sqrt(squares * batches / (batches - 1)) / counts.sum(axis=(0, 1))


def autocovariance(values: np.ndarray, max_lag: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean product of deviations from the overall mean at each lag, and its standard error."""
    blocks, centre = _Blocks(len(values), values.shape[1], max_lag), values.mean(where=~np.isnan(values))

    def total(some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        seen = ~np.isnan(some)
        deviations = np.where(seen, some - centre, 0)
        return blocks.products(deviations, deviations), blocks.counts(seen)

    sums, counts = blocks.tabulate(values, total)
    covariance = _average(sums, counts)
    # Products of deviations are correlated as the square of the series' own correlation.
    positive = covariance[np.logical_and.accumulate(covariance > 0)]
    memory = 2 * blocks.lags + 10 * ((positive / covariance[0]) ** 2).sum()
    return covariance, blocks.stderr(sums, counts, memory)


def squared_displacement(values: np.ndarray, max_lag: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean squared displacement at each lag, and its error. `values` is (paths, axes, points)."""
    blocks = _Blocks(len(values), values.shape[2], max_lag)

    def total(some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        seen = ~np.isnan(some).any(axis=1)
        counts = blocks.counts(seen)
        return _squared_steps(blocks, some.swapaxes(0, 1), seen, counts), counts

    sums, counts = blocks.tabulate(values, total)
    sums[..., 0] = 0
    np.maximum(sums, 0, out=sums)  # Only rounding can take a sum of squares below 0.
    return _average(sums, counts), blocks.stderr(sums, counts, 2 * blocks.lags)


def _squared_steps(blocks: _Blocks, axes: np.ndarray, seen: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Expanding (b - a)² loses the digits that a and b share, so each path's trend is handled apart."""
    rows = np.arange(len(seen))
    first, last = seen.argmax(axis=1), blocks.points - 1 - seen[:, ::-1].argmax(axis=1)
    origin = axes[:, rows, first]
    slope = np.nan_to_num(axes[:, rows, last] - origin) / np.maximum(last - first, 1)
    wobble = axes - origin[..., None]
    wobble -= slope[..., None] * (np.arange(float(blocks.points)) - first[:, None])
    wobble[:, ~seen] = 0
    earlier, later = blocks.ends(np.einsum("ap,apt->pt", slope, wobble), seen)
    squares = sum(blocks.ends(np.einsum("apt,apt->pt", wobble, wobble), seen))
    carried = 2 * (later - earlier) + (slope**2).sum(axis=0)[:, None, None] * blocks.lags * counts
    return squares - 2 * blocks.products(wobble, wobble) + blocks.lags * carried


def squared_distance_from_start(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The average over paths of the squared distance from their first point, and its error."""
    squares = ((values - values[..., :1]) ** 2).sum(axis=1, keepdims=True)
    seen = ~np.isnan(squares)
    squares[~seen] = 0
    average = _average(squares, seen)
    return average, _scatter(squares - average * seen, seen)
