"""Means and autocorrelation times of stationary series of shape (paths, points)."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from ergode.series import memory

FEWEST_POINTS = 8
ENOUGH_PATHS = 32
# A series that the sum of its correlations puts below these is refused, in all and in each path.
FEWEST_EFFECTIVE, FEWEST_TIMES_A_PATH = 10, 5
# An error bar from n independent points is itself uncertain, like one with n / 2 degrees of freedom.
# Student's quantile is then about 1 + this / n times the normal one.
_STUDENT = 2.5
_SKEW = 1.3  # What each unit of squared skew adds to that, by Edgeworth's expansion.
_STRETCHES = FEWEST_POINTS
_MOST_BLOCKS = 4096
_BLOCK, _LAGS, _FEWEST_BLOCKS = 3, 32, 40
_CONSISTENT = 2.5  # Standard errors of the coarser estimate, which shares much of its error with the finer.


class Worth(NamedTuple):
    """How many independent points give as good a mean as a series does. NaN for a constant."""

    summed: float  # By the sum of its correlations alone.
    likely: float  # With long memory, where that is clear.
    covering: float  # With the doubt about that figure too, so that its error bar covers the true mean.
    share: float  # The relative error of `likely`, from `worth_within_paths` only.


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
    steps, window = _summed_correlations(scores)
    return _worth(steps, _error_of_sum(scores, steps, window), scores, scores.size)


def worth_of_mean(scores: np.ndarray) -> Worth:
    """Of standardised values, which may have gaps. Paths that disagree lower it."""
    seen = ~np.isnan(scores)
    paths, count = int(np.count_nonzero(seen.any(axis=1))), int(np.count_nonzero(seen))
    if paths < ENOUGH_PATHS:
        # Paths laid end to end, without their gaps, make one stationary series with the same mean.
        joined, filled = scores.ravel(), scores
        if count < scores.size:
            joined, filled = scores[seen], np.nan_to_num(scores) * math.sqrt(scores.size / count)
        worth = _worth(_summed_correlations(joined[None])[0], np.nan, filled, count)
        # Long memory sets paths apart too, and is then allowed for already.
        return (
            _with_disagreement(worth, filled[seen.any(axis=1)] if count < scores.size else filled)
            if paths > 1 and worth.likely == worth.summed
            else worth
        )
    # Many independent paths show the error of their mean directly, however short they are.
    totals = scores.sum(axis=1, where=seen)
    squared_error = np.einsum("p,p", totals, totals) * paths / (paths - 1) / count**2
    size = 1 / squared_error if squared_error else np.inf if scores[seen].any() else np.nan
    return Worth(size, size, size / (1 + _SKEW * _squared_skew(totals, paths) / paths) ** 2, np.nan)


def _with_disagreement(worth: Worth, scores: np.ndarray) -> Worth:
    """Where a few paths differ more than the stretches of each do, their scatter sets the error bar."""
    paths, points = scores.shape
    stretches = np.einsum(
        "psl->ps", scores[:, : points // _STRETCHES * _STRETCHES].reshape(paths, _STRETCHES, -1)
    )
    between, within = stretches.mean(axis=1).var(ddof=1), stretches.var(axis=1, ddof=1).mean() / _STRETCHES
    if between <= within:
        return worth
    chance = special.fdtrc(paths - 1, paths * (_STRETCHES - 1), between / max(within, 1e-30 * between))
    size = paths * (points // _STRETCHES) ** 2 / between / (special.stdtrit(paths - 1, 0.975) / 1.96) ** 2
    weight = np.interp(-chance, [-0.07, -0.01], [0, 1])
    return worth._replace(covering=worth.covering * min(size / worth.covering, 1) ** weight)


def _squared_skew(deviations: np.ndarray, independent: float) -> float:
    """Beyond what chance gives to so many normal points. A mean of rare events is low when its error is."""
    line = deviations.ravel()
    if not (total := np.einsum("i,i", line, line)):
        return 0.0
    return max(len(line) * (np.einsum("i,i,i", line, line, line) / total) ** 2 / total - 54 / independent, 0)


def _worth(steps: float, share: float, scores: np.ndarray, count: int) -> Worth:
    if np.isnan(steps):
        return Worth(np.nan, np.nan, np.nan, np.nan)
    widening = (_STUDENT + _SKEW * _squared_skew(scores, count / steps)) * steps / count
    summed = memory.Steps(steps, share, steps * (1 + widening) ** 2)
    likely, share, covering = memory.allowed_for(scores, summed)
    # The scatter about a series' own mean lacks the variance of that mean, which long memory makes large.
    return Worth(count / steps, count / likely + 1 - steps / likely, count / covering, share)


def _summed_correlations(scores: np.ndarray) -> tuple[float, int]:
    """1 + 2 (sum of autocorrelations), and how many lags it takes in, on both sides together.

    Geyer's rule stops the sum where correlations first die, which is too soon if they oscillate or if a faint
    slow part lies beneath. Means of blocks have the same sum and show both, so they are tried at ever longer
    blocks, and the finest estimate that no coarser one contradicts is taken.
    """
    if not scores.any():
        return np.nan, 1
    floor, length, found = 1 / scores.size, 1, []
    while True:
        paths, points = scores.shape
        steps, variance, lags, has_ended = _geyer(scores)
        blocks = points // _BLOCK
        is_last = blocks < FEWEST_POINTS or paths * blocks < _FEWEST_BLOCKS
        if has_ended or is_last:
            error = _sokal(steps, scores.size)
            found.append((max(steps * variance * length, floor), error, length * (2 * lags + 1)))
        if is_last:
            break
        scores = scores[:, : blocks * _BLOCK].reshape(paths, blocks, _BLOCK) @ np.full(_BLOCK, 1 / _BLOCK)
        length *= _BLOCK
    steps, _, window = found[_finest_consistent(*np.transpose(found)[:2])]
    return steps, window


def _error_of_sum(scores: np.ndarray, steps: float, window: int) -> float:
    """Its relative error, from the scatter of each block's part in it, which assumes no normal law.

    A block and its two neighbours make up the window. Rare events leave all of the sum to a few blocks.
    """
    paths, points = scores.shape
    length = min(max(window // 3, 1), points // 4)
    blocks = scores[:, : points // length * length].reshape(paths, -1, length)
    powers = blocks * blocks
    sums, squares = np.einsum("pbl->pb", blocks), np.einsum("pbl->pb", powers)
    parts = sums * sums
    parts[:, 1:] += 2 * sums[:, 1:] * sums[:, :-1]
    parts -= steps * squares
    parts -= parts.mean()
    seen = math.sqrt(np.einsum("pb,pb", parts, parts)) / (steps * (squares.sum() or np.nan))
    # A sum that is long for its size has a slow part, of which it lacks the tail that chance hides.
    seen *= np.clip(math.sqrt(window / (5 * steps)), 1, 1.5)
    # The share of the sum that one event holds. So much would one more change it, and the fewer the events,
    # the more likely that the longest kind is missing, both from the sum and from this scatter.
    kurtosis = np.einsum("i,i", powers.ravel(), powers.ravel()) / powers.size - 3
    event = np.clip(kurtosis * steps / scores.size, 0, 1)
    return math.hypot(max(seen, _sokal(steps, scores.size)) * (1 + 3 * math.sqrt(event)), 1.5 * event)


def _sokal(steps: float, points: int) -> float:
    """The relative error of a normal series' sum that is cut off at two or three autocorrelation times."""
    return math.sqrt(7 * max(steps, 1.5) / points)


def _finest_consistent(estimates: np.ndarray, errors: np.ndarray) -> int:
    """Where the finest is contradicted, the first that is not may still be biased, so the next is taken."""
    ratios = estimates / estimates[:, None]
    contradicted = np.triu(abs(ratios - 1) > _CONSISTENT * errors * np.sqrt(np.maximum(ratios, 1))).any(
        axis=1
    )
    level = int(contradicted.argmin())
    return min(level + 1, len(estimates) - 1) if level else 0


def _geyer(scores: np.ndarray) -> tuple[float, float, int, bool]:
    """The sum over the initial monotone sequence, the variance, its last lag, and whether it ended there."""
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
    steps = max(steps, 0.3, min(math.sqrt(10 / scores.size), 1))
    return steps, covariance[0], max(2 * int(np.count_nonzero(pairs > 0)) - 1, 1), pairs[-1] <= 0


def running_mean(scores: np.ndarray, size: float) -> tuple[np.ndarray, np.ndarray]:
    """Each path's mean so far of standardised values and its error, given the effective size of them all."""
    seen = ~np.isnan(scores)
    counts = np.arange(1.0, scores.shape[1] + 1)
    if not seen.all():
        scores, counts = np.where(seen, scores, 0), np.cumsum(seen, axis=1, dtype=float)
        counts[counts == 0] = np.nan
    means, steps = np.cumsum(scores, axis=1), np.count_nonzero(seen) / size
    variances = (_excess(means, steps) / counts + steps) / counts
    means /= counts
    # No mean is more variable than a single point.
    return means, np.broadcast_to(np.sqrt(np.minimum(variances, 1)), means.shape)


def _excess(sums: np.ndarray, steps: float) -> float:
    """The most that a sum's variance exceeds `steps` a point, as it does until oscillations cancel."""
    paths, points = sums.shape
    lengths = 2 ** np.arange((points // 8).bit_length())[:, None]
    starts = np.arange(0, points - points // 8, points // 200 + 1)
    variances = np.mean((sums[:32, starts + lengths] - sums[:32, None, starts]) ** 2, axis=(0, 2))
    independent = min(paths, 32) * np.minimum(len(starts), points / lengths[:, 0])
    return np.max(
        variances / (1 + np.sqrt(8 / independent)) - steps * lengths[:, 0], initial=max(1 - steps, 0)
    )


def variance_of_mean(values: np.ndarray) -> float:
    """Quickly, from the means of blocks. Gaps are skipped."""
    paths, points = values.shape
    block = points // _MOST_BLOCKS + 1
    means = np.einsum("pbl->pb", values[:, : points // block * block].reshape(paths, -1, block)) / block
    if np.isnan(means).mean() > 0.2:
        means = values
    if np.count_nonzero(~np.isnan(means)) < FEWEST_POINTS:
        return 0.0
    scores, _, deviation = standardised(means)
    return deviation**2 / max(worth_of_mean(scores).covering, 1) if deviation else 0.0
