"""Drift, diffusion and jump rate from observed paths, as the short-time limits that define them.

Steps are sorted into jumps and the rest, and binned by where they start. Each coefficient is averaged over
one step and over two, and the pair is extrapolated to a step of zero, which removes the bias of first
order in the sampling interval.
"""

from dataclasses import dataclass

import numpy as np

FEWEST_STEPS = 20
_SCALE_GROUP = 400
_MOST_BINS = 40
_MOST_WHOLE_STATES = 100
_QUARTILE_RANGE = 1.349  # Of the standard normal law.

Estimate = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Steps:
    """The observed steps of all paths, end to end. `chained` marks those that the next one continues."""

    start: np.ndarray
    change: np.ndarray
    duration: np.ndarray
    chained: np.ndarray


@dataclass(frozen=True)
class Coefficients:
    state: np.ndarray
    count: np.ndarray
    drift: Estimate
    diffusion: Estimate
    jump_rate: Estimate
    jump_from: np.ndarray
    jump_size: np.ndarray
    hidden_share: float


def steps_of(values: np.ndarray, times: np.ndarray) -> Steps:
    change = np.diff(values, axis=1, append=np.nan)
    seen = ~np.isnan(change)
    duration = np.broadcast_to(np.diff(times, append=np.nan), change.shape)
    return Steps(values[seen], change[seen], duration[seen], np.roll(seen, -1, axis=1)[seen])


def default_edges(start: np.ndarray, bins: int | None) -> np.ndarray:
    """One bin for each whole number where the states are few such, and otherwise equal bins."""
    low, high = start.min(), start.max()
    if low == high or (bins is None and high - low < _MOST_WHOLE_STATES and (start % 1 == 0).all()):
        return np.arange(high - low + 2) + low - 0.5
    inner = np.quantile(start, [0.005, 0.995])
    if inner[0] < inner[1] and bins != 1:
        low, high = inner
    return np.linspace(low, high, (bins or min(max(int(len(start) ** (1 / 3) / 2), 1), _MOST_BINS)) + 1)


def estimate(steps: Steps, edges: np.ndarray, threshold: float | None) -> Coefficients:
    """The coefficients in each bin that holds enough steps."""
    if threshold is None:
        surprise, limit = _surprise(steps)
    else:
        surprise, limit = steps.change, np.full(len(steps.change), threshold)
    jumped = abs(surprise) > limit
    weight, doubt = jumped.astype(float), np.zeros(len(jumped))
    if threshold is None:
        _add_hidden_jumps(surprise, limit, weight, doubt)

    bins = _Bins(steps, edges)
    smooth, calm = np.where(jumped, 0, steps.change), np.where(jumped, 0, steps.duration)
    unbroken = ~(jumped | np.roll(jumped, -1))
    twice_smooth, twice_calm = bins.with_next(smooth) * unbroken, bins.with_next(calm) * unbroken
    drift = bins.limit(smooth, twice_smooth, calm, twice_calm)
    speed = drift[0][bins.index]
    diffusion = bins.limit(
        (smooth - speed * calm) ** 2, (twice_smooth - speed * twice_calm) ** 2, calm, twice_calm
    )

    # Two jumps in one step look like one jump or none, and must look so over two steps as well.
    visible = abs(bins.with_next(surprise * jumped)) > np.minimum(limit, np.roll(limit, -1))
    twice_weight = visible * np.where(jumped, weight, np.roll(weight, -1))
    rate, rate_error = bins.limit(weight, twice_weight, steps.duration, bins.with_next(steps.duration))
    time = np.maximum(bins.total(steps.duration), np.finfo(float).tiny)
    # Seeing no jump at all still leaves room for a rate of about one in the time observed.
    rate_error = np.hypot(np.maximum(rate_error, 1 / time), bins.total(doubt) / time)

    count = bins.total(None)
    kept = np.flatnonzero(count[:-1] >= FEWEST_STEPS)
    return Coefficients(
        state=bins.total(steps.start)[kept] / count[kept],
        count=count[kept],
        drift=(drift[0][kept], drift[1][kept]),
        diffusion=(np.maximum(diffusion[0][kept], 0), diffusion[1][kept]),
        jump_rate=(np.maximum(rate[kept], 0), rate_error[kept]),
        jump_from=steps.start[jumped],
        jump_size=surprise[jumped],
        hidden_share=1 - jumped.sum() / weight.sum() if jumped.any() else 0.0,
    )


def _surprise(steps: Steps) -> tuple[np.ndarray, np.ndarray]:
    """Each change less the local drift, and the most that the local noise could account for."""
    count = len(steps.change)
    if np.count_nonzero(steps.change) < count / 2 or _counts_with_pauses(steps):
        return steps.change, np.zeros(count)
    # Groups of neighbouring starts, smaller towards the ends, where the starts are far apart.
    doubling = _SCALE_GROUP * 2 ** np.arange(max(int(np.log2(count / _SCALE_GROUP / 16)), 0))
    even = np.linspace(0, count, min(max(count // _SCALE_GROUP, 1), 32) + 1).astype(int)[1:-1]
    outer = doubling[doubling < count / 64]
    root = np.sqrt(steps.duration)
    local = []
    for group in np.split(np.argsort(steps.start), np.concatenate([outer, even, count - outer[::-1]])):
        group = group[:: 1 + len(group) // (16 * _SCALE_GROUP)]
        speed = np.median(steps.change[group] / steps.duration[group])
        low, high = np.quantile(steps.change[group] / root[group] - speed * root[group], [0.25, 0.75])
        local.append((np.median(steps.start[group]), speed, (high - low) / _QUARTILE_RANGE))
    centres, speeds, scales = np.transpose(local)
    carried = np.interp(steps.start, centres, speeds) * steps.duration
    # Noise that vanishes at a wall makes steps from near it look huge, so the far end has a say too.
    scale = sum(np.interp(end, centres, scales) for end in (steps.start, steps.start + steps.change)) / 2
    # The largest of n normal draws is about sqrt(2 log n). A path without noise needs the second term.
    deviations = max(5.0, np.sqrt(2 * np.log(count)))
    return steps.change - carried, np.maximum(deviations * scale * root, abs(carried) / 2)


def _counts_with_pauses(steps: Steps) -> bool:
    return bool(np.count_nonzero(steps.change) < 0.8 * len(steps.change) and (steps.change % 1 == 0).all())


def _add_hidden_jumps(surprise: np.ndarray, limit: np.ndarray, weight: np.ndarray, doubt: np.ndarray) -> None:
    """Let the jumps just above the limit stand for those below it, which the noise hides.

    The density of sizes in the next two bands of equal width is extrapolated inwards as an even quadratic,
    and the quadratic term is added to the error. Sizes that thin out towards the limit hide nothing.
    """
    jumps = np.flatnonzero((weight > 0) & (limit > 0))
    size = abs(surprise[jumps]) / limit[jumps]
    first, second = size < 2, (size >= 2) & (size < 3)
    near = first.sum()
    if near >= 10 and (size < 1.25).sum() >= near / 4 - np.sqrt(near):
        doubt[jumps] = 0.5 * first - 0.5 * second
        weight[jumps] += first + doubt[jumps]


class _Bins:
    """Sums over the steps that start in each bin. One more bin takes those outside the edges."""

    def __init__(self, steps: Steps, edges: np.ndarray) -> None:
        self.steps, self.size = steps, len(edges)
        self.index = (np.searchsorted(edges[:-1], steps.start, "right") - 1) % self.size
        self.index[steps.start > edges[-1]] = self.size - 1
        self.overlaps = steps.chained & (self.index == np.roll(self.index, -1))

    def total(self, weights: np.ndarray | None) -> np.ndarray:
        return np.bincount(self.index, weights, self.size)

    def with_next(self, amounts: np.ndarray) -> np.ndarray:
        return (amounts + np.roll(amounts, -1)) * self.steps.chained

    def _rate(self, amount: np.ndarray, time: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, ...]:
        """The amount per unit time, the mean span it is taken over, and each step's part in its error."""
        exposure = self.total(time)
        share = np.divide(1, exposure, out=np.zeros(self.size), where=exposure > 0)
        rate = self.total(amount) * share
        return rate, self.total(time * span) * share, (amount - rate[self.index] * time) * share[self.index]

    def limit(
        self, once: np.ndarray, twice: np.ndarray, time: np.ndarray, twice_time: np.ndarray
    ) -> Estimate:
        """Extrapolate the amounts per unit time over one step and over two to no time at all."""
        short, short_span, short_error = self._rate(once, time, self.steps.duration)
        long, long_span, long_error = self._rate(twice, twice_time, self.with_next(self.steps.duration))
        gap = long_span - short_span
        lever = np.divide(short_span, gap, out=np.zeros(self.size), where=gap > short_span / 4)
        error = short_error + lever[self.index] * (short_error - long_error)
        variance = self.total(error * (error + 2 * np.roll(error, -1) * self.overlaps))
        return short + lever * (short - long), np.sqrt(np.maximum(variance, self.total(short_error**2)))
