"""Means, autocorrelation times and spectra of stationary series of shape (paths, points)."""

import math

import numpy as np
from scipy import fft

FEWEST_POINTS = 8
ENOUGH_PATHS = 32
_SEGMENTS = 32


def autocorrelation_steps(values: np.ndarray) -> float:
    """1 + 2 (sum of autocorrelations), by Geyer's initial monotone sequence. NaN for a constant.

    ArviZ's version centres each path on its own mean, which with hundreds of paths reads 40% too long.
    """
    if np.ptp(values) == 0:
        return np.nan
    points = values.shape[1]
    lags = 2 * (points // 4)
    size = fft.next_fast_len(points + lags, real=True)
    power = (abs(fft.rfft(values - values.mean(), size)) ** 2).sum(axis=0)
    covariance = fft.irfft(power, size)[:lags] / (points - np.arange(lags))
    pairs = np.minimum.accumulate(covariance[::2] + covariance[1::2])
    # An alternating series sums to about 0, give or take noise. The floor is the one that Stan uses.
    return max(2 * pairs[pairs > 0].sum() / covariance[0] - 1, 1 / np.log10(values.size))


def effective_size(values: np.ndarray) -> float:
    """How many independent points would give as good a mean. NaN for a constant."""
    seen = ~np.isnan(values)
    paths, joined = np.count_nonzero(seen.any(axis=1)), values[seen]
    if np.ptp(joined) == 0:
        return np.nan
    # ArviZ takes any series whose range is under 1e-15 for a constant, whatever its units.
    centre, scale = joined.mean(), joined.std(ddof=1)
    if paths < ENOUGH_PATHS:
        from arviz_stats.base import array_stats

        # Paths laid end to end, without their gaps, make one stationary series with the same mean.
        return float(array_stats.ess(((joined - centre) / scale)[None], method="mean"))
    # Many independent paths show the error of their mean directly, however short they are.
    residuals = np.nansum(values - centre, axis=1) / scale
    squared_error = (residuals**2).sum() * paths / (paths - 1) / len(joined) ** 2
    return 1 / squared_error if squared_error else np.inf


def running_mean(values: np.ndarray, size: float) -> tuple[np.ndarray, np.ndarray]:
    """Each path's mean so far and its error, given the effective size of all the paths."""
    seen = ~np.isnan(values)
    counts = np.cumsum(seen, axis=1, dtype=float)
    counts[counts == 0] = np.nan
    centre = np.nanmean(values)
    mean = centre + np.cumsum(np.where(seen, values - centre, 0), axis=1) / counts
    # No mean is more variable than a single point.
    return mean, np.nanstd(values, ddof=1) * np.sqrt(np.minimum(seen.sum() / size / counts, 1))


def default_segment(paths: int, points: int) -> int:
    """The longest segment that leaves enough of them to average."""
    return min(points, max(FEWEST_POINTS, 2 * math.isqrt(points), 2 * paths * points // (_SEGMENTS + paths)))


def spectrum(values: np.ndarray, step: float, segment: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Frequencies, Welch's one-sided density and its standard error."""
    from scipy import signal

    frequency, density = signal.welch(values - values.mean(), 1 / step, nperseg=segment, detrend=False)
    density = density.mean(axis=0)
    segments = (values.shape[1] - segment // 2) // (segment - segment // 2)
    # Hann windows that overlap by half have periodograms with correlation 1/36.
    variance = np.full(len(density), (1 + (1 - 1 / segments) / 18) / (segments * len(values)))
    # SciPy halves the two ends, whose bins are half as wide; a density should not dip there. Their
    # transforms are real, which doubles their variance.
    ends = [0] if segment % 2 else [0, -1]
    density[ends] *= 2
    variance[ends] *= 2
    return frequency, density, density * np.sqrt(variance)
