"""Averages over pairs of points a given lag apart, by FFT, with error bars from batches.

Series are arrays of shape (paths, points), in which NaN is a gap. Each path is cut into blocks, and a pair
belongs to the block of its earlier point. Blocks that are long beside the lag are nearly independent, and
their scatter gives a standard error that assumes nothing about the law of the series.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import fft

from ergode.engine.runner import Runner, available_cores
from ergode.series import pairs

_BATCHES = 32
_FEWEST_BATCHES = 4
_CACHED_POINTS = 1 << 15


class _Band(NamedTuple):
    first: int
    width: int
    batches: int


class _Blocks:
    """Sums of a[t] b[t + lag], as arrays of shape (paths, cells). A cell is one lag in one batch of blocks.

    Lags come in bands as wide as a block. A batch must outlast twice the lag, so later bands have fewer.
    """

    def __init__(self, paths: int, points: int, max_lag: int) -> None:
        wanted = max(_BATCHES / paths, points / max(8 * max_lag, _CACHED_POINTS), 1)
        self.count = 1 << int(min(np.ceil(np.log2(wanted)), np.log2(points)))
        self.points, self.length = points, points
        self.size = fft.next_fast_len(points + max_lag, real=True)
        if self.count > 1:
            self.length = fft.next_fast_len(-(-points // self.count), real=True)
            self.size = 2 * self.length
        self.bands = [_Band(0, min(self.length, max_lag) + 1, self.count)] + [
            _Band(first, min(self.length, max_lag + 1 - first), max(self.count >> (2 * band).bit_length(), 1))
            for band, first in enumerate(range(self.length + 1, max_lag + 1, self.length), start=1)
        ]
        # How many of a cell's points have a partner inside the series.
        self.pairs = self.cells(
            lambda lags, starts, span, out: np.subtract(points - starts, lags, out).clip(0, span, out)
        )

    def cells(self, fill: Callable[[np.ndarray, np.ndarray, int, np.ndarray], object]) -> np.ndarray:
        """A row that `fill(lags, each batch's first point, its length, out)` writes, band by band."""
        cells = np.empty((1, sum(band.width * band.batches for band in self.bands)))
        for (first, width, batches), out in zip(self.bands, self._split(cells), strict=True):
            span = self.length * self.count // batches
            fill(
                np.arange(first, first + width, 1.0), span * np.arange(float(batches))[:, None], span, out[0]
            )
        return cells[0]

    def _split(self, cells: np.ndarray) -> Iterator[np.ndarray]:
        """Each band, with the shape (paths, batches, lags)."""
        stop = 0
        for _, width, batches in self.bands:
            start, stop = stop, stop + width * batches
            yield cells[:, start:stop].reshape(-1, batches, width)

    def transform(self, series: np.ndarray) -> np.ndarray:
        """Of each block, for series of shape (axes, paths, points)."""
        if self.count == 1:
            return fft.rfft(series[..., None, :], self.size)
        padded, whole = np.zeros((*series.shape[:2], self.count, self.size)), self.points // self.length
        padded[..., :whole, : self.length] = series[..., : whole * self.length].reshape(
            *series.shape[:2], whole, -1
        )
        padded[..., whole : whole + 1, : self.points % self.length] = series[..., None, whole * self.length :]
        return fft.rfft(padded)

    def products(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """From two transforms, and summed over the axes."""
        cells, rows = np.empty((later.shape[1], len(self.pairs))), max(2 * _CACHED_POINTS // self.size, 4)
        for band, whole in enumerate(self._split(cells)):
            merged, skipped = self.count // whole.shape[1], min(band, 1)
            for first in range(0, whole.shape[1], rows):
                part = whole[:, first : first + rows]
                spectra = np.zeros((*part.shape[:2], later.shape[3]), complex)
                pairs.add_products(earlier, later, band, first * merged, merged, spectra)
                part[:] = fft.irfft(spectra, self.size)[..., skipped : skipped + part.shape[2]]
        return cells

    def tabulate(
        self, values: np.ndarray, total: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each band's sums and counts. `total` gives them for a few paths at a time, which stay in cache."""
        if values.size <= _CACHED_POINTS or len(values) == 1:
            with fft.set_workers(available_cores() if values.size > _CACHED_POINTS else 1):
                sums, counts = total(values)
            counts = np.broadcast_to(counts, sums.shape)
        else:
            sums, counts = np.empty((2, len(values), len(self.pairs)))

            def fill(start: int, stop: int) -> None:
                sums[start:stop], counts[start:stop] = total(values[start:stop])

            rows = max(1, _CACHED_POINTS // self.points)
            deque(Runner(progress=False).map(fill, len(values), rows), maxlen=0)
        return list(zip(self._split(sums), self._split(counts), strict=True))

    def stderr(self, table: list, averages: np.ndarray, memory: float) -> np.ndarray:
        """The error of the average at each lag, from batches that outlast twice the lag by `memory`."""
        stderr = np.full(len(averages), np.nan)
        for (first, width, _), (sums, counts) in zip(self.bands, table, strict=True):
            sums -= averages[first : first + width] * counts
            done, stop = first, first + width
            while done < stop:
                paths, batches, _ = sums.shape
                if batches == 1 or paths * batches < 2 * _BATCHES:
                    longest = (self.length * self.count // batches - memory) // 2
                    ready = stop - done if batches == 1 else int(np.clip(longest + 1, done, stop)) - done
                    stderr[done : done + ready] = _scatter(sums[..., :ready], counts[..., :ready])
                    sums, counts, done = sums[..., ready:], counts[..., ready:], done + ready
                sums, counts = sums[:, ::2] + sums[:, 1::2], counts[:, ::2] + counts[:, 1::2]
        return stderr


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
    blocks, centre = _Blocks(len(values), values.shape[1], max_lag), values.mean()
    if has_gaps := np.isnan(centre):
        centre = np.nanmean(values)

    def total(some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        deviations, counts = some[None] - centre, blocks.pairs
        if has_gaps:
            seen = blocks.transform(1.0 - np.isnan(deviations))
            deviations, counts = np.nan_to_num(deviations), np.rint(blocks.products(seen, seen))
        spectrum = blocks.transform(deviations)
        return blocks.products(spectrum, spectrum), counts

    table = blocks.tabulate(values, total)
    covariance = np.concatenate([_average(*band) for band in table])
    # Products of deviations are correlated as the square of the series' own correlation.
    positive = covariance[np.logical_and.accumulate(covariance > 0)]
    return covariance, blocks.stderr(table, covariance, 10 * ((positive / covariance[0]) ** 2).sum())


def squared_displacement(values: np.ndarray, max_lag: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean squared displacement at each lag, and its error. `values` is (paths, axes, points).

    Expanding (b - a)² loses the digits that a and b share, so each path's trend is handled apart.
    """
    blocks = _Blocks(len(values), values.shape[2], max_lag)
    lags = blocks.cells(lambda lags, starts, span, out: np.copyto(out, lags))
    starts = blocks.cells(lambda lags, starts, span, out: np.copyto(out, starts))

    def total(some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        wobble, squares, along, seen, speeds = pairs.without_trends(np.require(some, requirements=["C", "W"]))
        spectrum = blocks.transform(wobble)
        if seen.all():
            counts, ends = blocks.pairs, pairs.end_terms(squares, along, lags, starts, blocks.pairs)
        else:
            seen, squares, along = (blocks.transform(1.0 * each[None]) for each in (seen, squares, along))
            counts = np.rint(blocks.products(seen, seen))
            ends = blocks.products(squares, seen) + blocks.products(seen, squares)
            ends += 2 * lags * (blocks.products(seen, along) - blocks.products(along, seen))
        sums = ends - 2 * blocks.products(spectrum, spectrum) + speeds[:, None] * lags**2 * counts
        # Only rounding can take a sum of squares below 0.
        return np.where((lags > 0) & (counts > 0), np.maximum(sums, 0), 0), counts

    table = blocks.tabulate(values, total)
    average = np.concatenate([_average(*band) for band in table])
    return average, blocks.stderr(table, average, 0)


def squared_distance_from_start(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The average over paths of the squared distance from their first point, and its error."""
    squares = ((values - values[..., :1]) ** 2).sum(axis=1, keepdims=True)
    seen = ~np.isnan(squares)
    squares[~seen] = 0
    average = _average(squares, seen)
    return average, _scatter(squares - average * seen, seen)
