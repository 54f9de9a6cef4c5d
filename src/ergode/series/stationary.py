"""Means, autocorrelation times and spectra of stationary series of shape (paths, points)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from ergode.series import memory

FEWEST_POINTS = 8
ENOUGH_PATHS = 32
# A series that the sum of its correlations puts below these is refused, in all and in each path.
FEWEST_EFFECTIVE, FEWEST_TIMES_A_PATH = 10, 5
# An error bar from n independent points is itself uncertain, like one with n / 2 degrees of freedom.
# Student's quantile is then about 1 + this / n times the normal one.
_STUDENT = 2.5
_SEGMENTS = 32
_BLOCK, _LAGS, _FEWEST_BLOCKS = 3, 32, 40
_CONSISTENT = 2.5  # Standard errors of the coarser estimate, which shares much of its error with the finer.
_CACHED_POINTS = 1 << 16


class Worth(NamedTuple):
    """How many independent points give as good a mean as a series does. NaN for a constant."""

    summed: float  # By the sum of its correlations alone.
    likely: float  # With long memory, where that is clear.
    covering: float  # With the doubt about that figure too, so that its error bar covers the true mean.
    share: float  # The relative error of `likely`.


def standardised(values: np.ndarray) -> tuple[np.ndarray, float, float]:
    """The values in standard deviations from their mean, then that mean and deviation. Gaps stay NaN."""
    seen = values[~np.isnan(values)] if np.isnan(values.sum()) else values.ravel()
    low, high = seen.min(), seen.max()
    if low == high:
        return values - low, float(low), 0.0
    centre = seen.mean()
    scaled = (seen - centre) / (high - low)  # Squares of the values themselves could overflow.
    deviation = (high - low) * math.sqrt(np.einsum("i,i", scaled, scaled) / (len(seen) - 1))
    if len(seen) < values.size:
        return (values - centre) / deviation, centre, deviation
    scaled *= (high - low) / deviation
    return scaled.reshape(values.shape), centre, deviation


def worth_within_paths(scores: np.ndarray) -> Worth:
    """From the correlations within each path of standardised values, which have no gaps."""
    return _worth(*_summed_correlations(scores), scores, scores.size)


def worth_of_mean(scores: np.ndarray) -> Worth:
    """Of standardised values, which may have gaps. Paths that disagree lower it."""
    seen = ~np.isnan(scores)
    paths, count = np.count_nonzero(seen.any(axis=1)), int(np.count_nonzero(seen))
    if paths < ENOUGH_PATHS:
        # Paths laid end to end, without their gaps, make one stationary series with the same mean.
        joined, filled = scores.ravel(), scores
        if count < scores.size:
            joined, filled = scores[seen], np.nan_to_num(scores) * math.sqrt(scores.size / count)
        return _worth(*_summed_correlations(joined[None]), filled, count)
    # Many independent paths show the error of their mean directly, however short they are.
    squared_error = (scores.sum(axis=1, where=seen) ** 2).sum() * paths / (paths - 1) / count**2
    size = 1 / squared_error if squared_error else np.inf if scores[seen].any() else np.nan
    return Worth(size, size, size, math.sqrt(2 / (paths - 1)))


def _worth(steps: float, share: float, scores: np.ndarray, count: int) -> Worth:
    if np.isnan(steps):
        return Worth(np.nan, np.nan, np.nan, np.nan)
    summed = memory.Steps(steps, share, steps * (1 + _STUDENT * steps / count) ** 2)
    likely, share, covering = memory.allowed_for(scores, summed)
    # The scatter about a series' own mean lacks the variance of that mean, which long memory makes large.
    return Worth(count / steps, count / likely + 1 - steps / likely, count / covering, share)


def _summed_correlations(scores: np.ndarray) -> tuple[float, float]:
    """1 + 2 (sum of autocorrelations), and its relative error.

    Geyer's rule stops the sum where correlations first die, which is too soon if they oscillate or if a faint
    slow part lies beneath. Means of blocks have the same sum and show both, so they are tried at ever longer
    blocks, and the finest estimate that no coarser one contradicts is taken.
    """
    if not scores.any():
        return np.nan, np.nan
    floor, length, found = 1 / scores.size, 1, []
    while True:
        paths, points = scores.shape
        steps, variance, has_ended = _geyer(scores)
        blocks = points // _BLOCK
        is_last = blocks < FEWEST_POINTS or paths * blocks < _FEWEST_BLOCKS
        if has_ended or is_last:
            # Sokal's variance, for a sum that is cut off at two or three autocorrelation times.
            found.append(
                (max(steps * variance * length, floor), math.sqrt(7 * max(steps, 1.5) / scores.size))
            )
        if is_last:
            break
        scores = scores[:, : blocks * _BLOCK].reshape(paths, blocks, _BLOCK) @ np.full(_BLOCK, 1 / _BLOCK)
        length *= _BLOCK
    return _finest_consistent(found)


def _finest_consistent(found: list[tuple[float, float]]) -> tuple[float, float]:
    """Where the finest is contradicted, the first that is not may still be biased, so the next is taken."""
    estimates, errors = np.transpose(found)
    ratios = estimates / estimates[:, None]
    contradicted = np.triu(abs(ratios - 1) > _CONSISTENT * errors * np.sqrt(np.maximum(ratios, 1))).any(
        axis=1
    )
    level = int(contradicted.argmin())
    return found[min(level + 1, len(found) - 1) if level else 0]


def _geyer(scores: np.ndarray) -> tuple[float, float, bool]:
    """The sum over the initial monotone sequence, the variance, and whether that sequence was seen to end."""
    paths, points = scores.shape
    lags = min(2 * (points // 4), _LAGS)
    padded = np.zeros((paths, points + lags))
    padded[:, :points] = scores
    line, sums = padded.ravel(), np.zeros(lags)
    for start in range(0, len(line) - lags, 8192):  # Longer products would leave the cache.
        piece = line[start : start + 8192 + lags - 1]
        sums += np.correlate(piece, piece[: len(piece) - lags + 1])
    covariance = sums / (paths * (points - np.arange(lags)))
    pairs = np.minimum.accumulate(covariance[::2] + covariance[1::2])
    steps = 2 * pairs[pairs > 0].sum() / covariance[0] - 1 if covariance[0] else 1.0
    # An alternating series sums to about 0, give or take noise. Its blocks give the figure. A short
    # series often seems to alternate by chance, so the least sum that is believed is higher.
    return max(steps, 0.3, min(math.sqrt(10 / scores.size), 1)), covariance[0], pairs[-1] <= 0


def running_mean(scores: np.ndarray, size: float) -> tuple[np.ndarray, np.ndarray]:
    """Each path's mean so far of standardised values and its error, given the effective size of them all."""
    seen = ~np.isnan(scores)
    counts = np.arange(1.0, scores.shape[1] + 1)
    if not seen.all():
        scores, counts = np.where(seen, scores, 0), np.cumsum(seen, axis=1, dtype=float)
        counts[counts == 0] = np.nan
    means = np.cumsum(scores, axis=1)
    means /= counts
    # No mean is more variable than a single point.
    return means, np.broadcast_to(np.sqrt(np.minimum(np.count_nonzero(seen) / size / counts, 1)), means.shape)


def default_segment(paths: int, points: int) -> int:
    """The longest segment that leaves enough of them to average."""
    return min(points, max(FEWEST_POINTS, 2 * math.isqrt(points), 2 * paths * points // (_SEGMENTS + paths)))


def spectrum(values: np.ndarray, step: float, segment: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Frequencies, Welch's one-sided density and its error. SciPy's own is slow with many segments."""
    window = np.sin(np.pi / segment * np.arange(segment)) ** 2
    stretches = sliding_window_view(values - values.mean(), segment, axis=1)[:, :: segment - segment // 2]
    (paths, segments), power = stretches.shape[:2], np.zeros(segment // 2 + 1)
    across = max(_CACHED_POINTS // segment, 1)
    down = max(across // segments, 1)
    for path, first in np.ndindex(-(-paths // down), -(-segments // across)):
        some = stretches[path * down : (path + 1) * down, first * across : (first + 1) * across]
        parts = fft.rfft(some * window).view(float)
        power += np.einsum("psf,psf->f", parts, parts).reshape(-1, 2).sum(axis=1)
    density = power * (2 * step / (window @ window * paths * segments))
    # Hann windows that overlap by half have periodograms with correlation 1/36.
    variance = np.full(len(density), (1 + (1 - 1 / segments) / 18) / (segments * paths))
    variance[[0] if segment % 2 else [0, -1]] *= 2  # Their transforms are real.
    return fft.rfftfreq(segment, step), density, density * np.sqrt(variance)
