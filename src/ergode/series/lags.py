"""Averages over pairs of points a given lag apart, by FFT, with error bars from batches.

Series are arrays of shape (paths, points), in which NaN is a gap. Each path is cut into blocks, and a pair
belongs to the block of its earlier point. Blocks that are long beside the lag are nearly independent, and
their scatter gives a standard error that assumes nothing about the law of the series.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import fft

from ergode.engine.runner import Runner
from ergode.series import pairs, stationary

_BATCHES = 32
_CACHED_POINTS = 1 << 15
_SHARES = 4
# The variance of a mean by a sum of correlations, in standard errors, below which it is ignored. Long memory
# can make the true one twenty times as large.
_SLIGHT = 0.03

Table = tuple[np.ndarray, np.ndarray]  # Sums and counts, of shape (paths, cells).


class _Band(NamedTuple):
    start: int  # Its first cell, and then its first lag.
    first: int
    width: int
    batches: int

    @property
    def stop(self) -> int:
        return self.start + self.width * self.batches

    def part_of(self, cells: np.ndarray) -> np.ndarray:
        """With the shape (paths, batches, lags)."""
        return cells[:, self.start : self.stop].reshape(-1, self.batches, self.width)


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
        self._at_once = 4 * max(_CACHED_POINTS // (2 * self.size), 1)  # Blocks. The FFT takes them in fours.
        self.bands = [_Band(0, 0, min(self.length, max_lag) + 1, self.count)]
        for band, first in enumerate(range(self.length + 1, max_lag + 1, self.length), start=1):
            width, batches = (
                min(self.length, max_lag + 1 - first),
                max(self.count >> (2 * band).bit_length(), 1),
            )
            self.bands.append(_Band(self.bands[-1].stop, first, width, batches))
        # How many of a cell's points have a partner inside the series.
        self.pairs = self.cells(
            lambda lags, starts, span, out: np.subtract(points - starts, lags, out).clip(0, span, out)
        )

    def cells(self, fill: Callable[[np.ndarray, np.ndarray, int, np.ndarray], object]) -> np.ndarray:
        """A row that `fill(lags, each batch's first point, its length, out)` writes, band by band."""
        cells = np.empty((1, self.bands[-1].stop), np.int32)
        for band in self.bands:
            lags, span = np.arange(band.width, dtype=np.int32), self.length * self.count // band.batches
            starts = span * np.arange(band.batches, dtype=np.int32)
            fill(band.first + lags, starts[:, None], span, band.part_of(cells)[0])
        return cells[0]

    def transform(self, series: np.ndarray, centre: float = 0.0) -> np.ndarray:
        """Of each block, less `centre`, for series of shape (axes, paths, points)."""
        if self.count == 1:
            return fft.rfft(series[..., None, :] - centre if centre else series[..., None, :], self.size)
        spectra = np.empty((*series.shape[:2], self.count, self.length + 1), complex)

        def fill(start: int, stop: int) -> None:
            # Fresh memory costs as much as the FFT, so one padded buffer serves, and nothing is copied out.
            padded = np.zeros((*series.shape[:2], min(self._at_once, stop - start), self.size))
            for first in range(start, stop, self._at_once):
                some = padded[:, :, : stop - first]
                pairs.cut(series, centre, first, some)
                np.fft.rfft(some, out=spectra[:, :, first : first + some.shape[2]])

        _each(fill, self.count, max(self.count // _SHARES, self._at_once), series.size > _CACHED_POINTS)
        return spectra

    def products(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """From two transforms, and summed over the axes."""
        cells, rows = np.empty((later.shape[1], len(self.pairs))), self._at_once
        pieces = [
            (number, first)
            for number, band in enumerate(self.bands)
            for first in range(0, band.batches, rows)
        ]

        def fill(start: int, stop: int) -> None:
            shape = later.shape[1], min(rows, self.count)
            spectra, sums = np.empty((*shape, later.shape[3]), complex), np.empty((*shape, self.size))
            for number, first in pieces[start:stop]:
                band, skipped = self.bands[number], min(number, 1)
                part, merged = band.part_of(cells)[:, first : first + rows], self.count // band.batches
                some, out = spectra[:, : part.shape[1]], sums[:, : part.shape[1]]
                some.fill(0)
                pairs.add_products(earlier, later, number, first * merged, merged, some)
                part[:] = np.fft.irfft(some, self.size, out=out)[..., skipped : skipped + band.width]

        _each(fill, len(pieces), -(-len(pieces) // _SHARES), later.size > 2 * _CACHED_POINTS)
        return cells

    def pairs_among(self, seen: np.ndarray) -> np.ndarray:
        """The counts where there are gaps, from the transform of 1 at each point that was seen."""
        return np.rint(self.products(seen, seen)).astype(np.int32)

    def tabulate(self, values: np.ndarray, total: Callable[[np.ndarray], Table]) -> Table:
        """Each cell's sum and count. `total` gives them for a few paths at a time, which stay in cache."""
        if values.size <= _CACHED_POINTS or len(values) == 1:
            sums, counts = total(values)
            return sums, np.atleast_2d(counts)
        sums, counts = (np.empty((len(values), len(self.pairs)), kind) for kind in (float, np.int32))

        def fill(start: int, stop: int) -> None:
            sums[start:stop], counts[start:stop] = total(values[start:stop])

        _each(fill, len(values), max(1, _CACHED_POINTS // self.points), True)
        return sums, counts

    def averages(self, table: Table) -> np.ndarray:
        return np.concatenate([_average(table, band) for band in self.bands])

    def stderr(self, table: Table, averages: np.ndarray, memory: float) -> np.ndarray:
        """The error of the average at each lag, from batches that outlast twice the lag by `memory`."""
        errors = []
        for start, first, width, batches in self.bands:
            done, merged = 0, 1
            while done < width:
                longest = (self.length * self.count * merged // batches - memory) // 2
                ready = width if merged == batches else int(min(max(longest + 1 - first, done), width))
                if ready > done and (merged == batches or len(table[0]) * batches < 2 * _BATCHES * merged):
                    some = averages[first + done : first + ready]
                    errors.append(pairs.scatter(*table, start + done, width, batches, merged, some))
                    done = ready
                merged *= 2
        return np.concatenate(errors)


def _each(work: Callable[[int, int], None], total: int, chunk: int, is_long: bool) -> None:
    """On threads, if the work is long."""
    if is_long:
        deque(Runner(progress=False).map(work, total, chunk), maxlen=0)
    else:
        for start in range(0, total, chunk):
            work(start, min(start + chunk, total))


def _average(table: Table, band: _Band) -> np.ndarray:
    """One row of counts serves all paths."""
    sums, counts = (pairs.totals(each, band.start, band.width, band.batches) for each in table)
    return sums / np.where(counts > 0, counts * (len(table[0]) // len(table[1])), np.nan)


def autocovariance(values: np.ndarray, max_lag: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean product of deviations from the overall mean at each lag, and its standard error."""
    blocks, centre = _Blocks(len(values), values.shape[1], max_lag), values.mean()
    if has_gaps := np.isnan(centre):
        centre = np.nanmean(values)

    def total(some: np.ndarray) -> Table:
        if not has_gaps:
            spectrum = blocks.transform(some[None], centre)
            return blocks.products(spectrum, spectrum), blocks.pairs
        spectrum = blocks.transform(np.nan_to_num(some[None] - centre))
        return blocks.products(spectrum, spectrum), blocks.pairs_among(
            blocks.transform(1.0 - np.isnan(some[None]))
        )

    table = blocks.tabulate(values, total)
    covariance = blocks.averages(table)
    memory, steps = _memory(covariance, values.shape)
    stderr = blocks.stderr(table, covariance, memory)
    # Deviations from a series' own mean lack the variance of that mean, in every batch alike.
    if len(values) < _BATCHES and not steps / values.size < _SLIGHT * stderr[0] / (covariance[0] or np.inf):
        stderr = np.hypot(stderr, stationary.variance_of_mean(values))
    return covariance, stderr


def _memory(covariance: np.ndarray, shape: tuple[int, ...]) -> tuple[float, float]:
    """How long products of deviations stay correlated, and roughly the autocorrelation time of the series.

    Their correlation is the square of the series' own. Chance adds to the sum of that at every lag.
    """
    if not (len(covariance) and covariance[0] > 0):
        return 0.0, 0.0
    paths, points = shape
    correlation = covariance[: points // 4 + 1] / covariance[0]
    correlation[np.isnan(correlation)] = 0
    near = correlation[: (correlation <= 0).argmax() or None]
    squares = np.einsum("i,i", correlation, correlation) / (1 + 2 * len(correlation) / (paths * points))
    # An oscillation remembers past its first zero. A strict season does so for ever, and does no harm.
    return max(10 * np.einsum("i,i", near, near), min(10 * squares, paths * points / 25)), 2 * near.sum() - 1


def squared_displacement(values: np.ndarray, max_lag: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean squared displacement at each lag, and its error. `values` is (paths, axes, points).

    Expanding (b - a)² loses the digits that a and b share, so each path's trend is handled apart.
    """
    blocks = _Blocks(len(values), values.shape[2], max_lag)
    lags = blocks.cells(lambda lags, starts, span, out: np.copyto(out, lags))
    starts = blocks.cells(lambda lags, starts, span, out: np.copyto(out, starts))

    def total(some: np.ndarray) -> Table:
        wobble, squares, along, seen, speeds = pairs.without_trends(np.require(some, requirements=["C", "W"]))
        spectrum = blocks.transform(wobble)
        if seen.all():
            counts, ends = blocks.pairs, pairs.end_terms(squares, along, lags, starts, blocks.pairs)
        else:
            seen, squares, along = (blocks.transform(1.0 * each[None]) for each in (seen, squares, along))
            counts = blocks.pairs_among(seen)
            ends = blocks.products(squares, seen) + blocks.products(seen, squares)
            ends += 2.0 * lags * (blocks.products(seen, along) - blocks.products(along, seen))
        sums = ends - 2 * blocks.products(spectrum, spectrum) + speeds[:, None] * lags * lags * counts
        # Only rounding can take a sum of squares below 0.
        return np.where((lags > 0) & (counts > 0), np.maximum(sums, 0), 0), counts

    table = blocks.tabulate(values, total)
    average = blocks.averages(table)
    if len(values) >= _BATCHES:  # Whole paths are the batches.
        return average, blocks.stderr(table, average, 0)
    return average, _error_within_paths(values, blocks, table, average)


def _error_within_paths(values: np.ndarray, blocks: _Blocks, table: Table, average: np.ndarray) -> np.ndarray:
    """The steps may be correlated. With long memory their mean wanders, and all batches share its square."""
    paths, _, points = values.shape
    speeds = np.nan_to_num((values[..., -1] - values[..., 0]).mean(axis=0)) / (points - 1)
    covariance = np.diff(np.append(average[1:2], average), 2) / 2 - speeds @ speeds
    memory, steps = _memory(covariance, (paths, points))
    stderr = blocks.stderr(table, average, np.clip(memory - 10, 0, paths * points / 25))
    if steps <= 1 or steps * covariance[0] / (paths * points) < _SLIGHT * stderr[1]:
        return stderr
    variances = np.array([stationary.variance_of_mean(np.diff(each)) for each in values.swapaxes(0, 1)])
    return np.maximum(
        stderr, np.arange(len(average)) ** 2 * np.sqrt(2 * variances @ (variances + 2 * speeds**2))
    )


def squared_distance_from_start(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The average over paths of the squared distance from their first point, and its error."""
    squares = np.ascontiguousarray(((values - values[..., :1]) ** 2).sum(axis=1))
    seen, band = ~np.isnan(squares), _Band(0, 0, squares.shape[1], 1)
    table = np.where(seen, squares, 0.0), seen.astype(np.int32)
    average = _average(table, band)
    return average, pairs.scatter(*table, 0, band.width, 1, 1, average)
