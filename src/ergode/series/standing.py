"""The jump rate of a series that stands still between jumps, and may make several in a step.

The chance of standing still gives it, unless jumps cancel or that chance is too small to measure. Where all
changes are multiples of one unit, `cancelling` and the cumulants of a step then take over, and
`embedding` where the states are few.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ergode.series import cancelling, embedding
from ergode.series.binning import Steps
from ergode.series.rests import is_one_way, unit_of

_FEWEST_STILL = 5
_CROWDED = 0.3  # Jumps in a step, below which the cumulants add nothing.
_TINY = 1e-300

Estimate = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _Span:
    """One step from each start, or two. Those that the data cut short are in bin 0, which is never kept."""

    bins: np.ndarray
    change: np.ndarray
    duration: np.ndarray
    length: int

    @cached_property
    def count(self) -> np.ndarray:
        return self.total(None)

    @cached_property
    def time(self) -> np.ndarray:
        return self.total(self.duration)

    @cached_property
    def typical(self) -> np.ndarray:
        """The duration, averaged over time."""
        return self.total(self.duration**2) / self.time

    @cached_property
    def squares(self) -> np.ndarray:
        """Of the changes about their mean."""
        return (self.change - (self.total(self.change) / self.time)[self.bins] * self.duration) ** 2

    def total(self, amounts: np.ndarray | None) -> np.ndarray:
        return np.bincount(self.bins, amounts, self.length) + _TINY

    def per_time(self, amounts: np.ndarray) -> Estimate:
        """In each bin, and each step's part in the error of that."""
        rate = self.total(amounts) / self.time
        return rate, (amounts - rate[self.bins] * self.duration) / self.time[self.bins]


def jump_rate(steps: Steps, bins: np.ndarray, kept: np.ndarray) -> Estimate:
    """The rate and its error in the `kept` bins."""
    unit, bins = unit_of(steps.change), bins.astype(np.intp)
    units = None if unit is None else np.rint(steps.change / unit)
    one = _Span(bins, steps.change if units is None else units, steps.duration, bins.max() + 1)
    change, duration = (each + np.roll(each, -1) for each in (one.change, one.duration))
    two = _Span(bins * steps.chained, change, duration, one.length)
    rate, error, bias = (each[kept] for each in _by_standing(one, two))
    time, factor, share, warp = one.time[kept], 1.0, 0.0, np.zeros(len(kept))
    spacing = time / one.count[kept]
    returns = (steps.chained & (two.change == 0) & (one.change != 0)).any()
    if len(kept) and (returns or (units is not None and not is_one_way(units))):  # Jumps can cancel.
        (factor, share), warp = _relaxation(one, steps.chained), _warp(one, two, kept)
        if units is not None and np.ptp(steps.duration) < 1e-6 * spacing[0]:
            rate, error, bias = cancelling.corrected(rate, error, units, spacing[0], bins, kept)
        else:  # Extrapolation restores them to first order only.
            bias = np.hypot(bias, rate * (rate * spacing) ** 2 / 8)
    error = np.hypot(error, bias)
    is_crowded = (rate * spacing > _CROWDED).any()
    if units is not None and is_crowded:
        rate, error = _better(rate, error, *_by_cumulants(one, two, kept, rate, factor))
    error = np.hypot(error, (rate + _TINY) * np.hypot(share, warp * np.minimum(rate * spacing, 2)))
    if unit is not None and is_crowded and np.isfinite(share):
        rate, error = _with_fit(rate, error, embedding.jump_rate(steps, unit, bins, kept))
    # Counting every jump would do no better. Seeing none leaves room for about one in the time observed.
    return rate, np.maximum(error, np.sqrt(rate.clip(0) * time + 1) / time)


def _better(rate: np.ndarray, error: np.ndarray, other: np.ndarray, its_error: np.ndarray) -> Estimate:
    """Of two estimates, of which the first reads low where they disagree."""
    is_other = (its_error < 0.7 * error) | (other - rate > 3 * np.hypot(error, its_error))
    error = np.maximum(error, other - rate - its_error)
    return np.where(is_other, other, rate), np.where(is_other, its_error, error)


def _with_fit(rate: np.ndarray, error: np.ndarray, fit: embedding.Rates | None) -> Estimate:
    """Even a fit that is not sound shows where an abrupt change blurs the rate, and by about how much."""
    if fit is None:
        return rate, error
    better = fit[:2] if fit.is_sound else (rate, np.maximum(error, abs(fit.rate - rate)))
    rate, error = np.where(np.isnan(fit.rate), (rate, error), better)
    return rate, error


def _extrapolated(measure: Callable[[_Span], Estimate], one: _Span, two: _Span) -> tuple[np.ndarray, ...]:
    """The limit of a measure at a step of zero, its error, and how far it is from the measure of one step."""
    (short, short_parts), (long, long_parts) = measure(one), measure(two)
    near, far = one.typical, two.typical
    lever = np.divide(
        near, far - near, out=np.zeros(one.length), where=(far > 1.25 * near) & (two.count >= 1)
    )
    parts = (1 + lever[one.bins]) * short_parts - lever[two.bins] * long_parts * (two.bins > 0)
    overlap = 2 * np.roll(parts, -1) * (two.bins == np.roll(one.bins, -1))
    variance = np.maximum(one.total(parts * (parts + overlap)), one.total(short_parts**2))
    return short + lever * (short - long), np.sqrt(variance), lever * (short - long)


def _by_standing(one: _Span, two: _Span) -> tuple[np.ndarray, ...]:
    """The rate, its error, and the size of the bias that may remain."""
    rate, error, shift = _extrapolated(_rate_of_leaving, one, two)
    once, twice = (each.total(each.change == 0) for each in (one, two))
    # With too few to count, the rate over two steps is only a lower bound, and so may that over one be.
    is_bound = twice < _FEWEST_STILL
    rate = np.maximum(rate - shift * is_bound, 0)
    doubt = np.where(is_bound, shift, 2 * shift**2 / (rate + abs(shift) + _TINY))
    return rate, error, np.where(once < 1, rate, doubt)


def _rate_of_leaving(span: _Span) -> Estimate:
    """The rate at which as many steps would stand still as do, by Newton's method."""
    still, count = span.change == 0, span.count
    wanted = (span.total(still) + 0.5) * count / (count + 0.5)  # The half offsets the bias of a logarithm.
    rate = np.log(count / wanted) * count / span.time
    for _ in range(50):
        chances = np.exp(-rate[span.bins] * span.duration)
        expected, slope = span.total(chances), span.total(chances * span.duration)
        if abs(excess := np.log(expected / wanted)).max() < 1e-9:
            break
        rate += excess * expected / slope
    return rate, (chances - still) / slope[span.bins]


def _relaxation(one: _Span, chained: np.ndarray) -> tuple[float, float]:
    """The factor by which a linear restoring drift lowers an extrapolated variance, and its relative error.

    That is infinite if a step may forget its start altogether, since any faster process would look the same.
    """
    moves = one.change - one.duration * one.change.sum() / one.duration.sum()
    products = (moves * np.roll(moves, -1))[chained] / np.mean(moves**2)
    if len(products) < 2:
        return 1.0, np.inf
    memory, doubt = 1 + 2 * products.mean(), 2 * products.std() / np.sqrt(len(products))
    left = np.clip([max(memory, doubt), memory - 3 * doubt], 1e-9, 1 - 1e-6) ** 2
    factor, most = -2 * np.log(left) / ((1 - left) * (3 - left))
    return factor, (most / factor - 1) / 3 + (1 - 1 / factor) / 2 if memory > 3 * doubt else np.inf


def _warp(one: _Span, two: _Span, kept: np.ndarray) -> np.ndarray:
    """How much more than in most bins the variance bends over two steps, as it does beside an empty queue."""
    variance, error, shift = (each[kept] for each in _extrapolated(_second, one, two))
    scale = np.maximum(variance, variance - shift) + _TINY
    return (abs(shift / scale - np.median(shift / scale)) - error / scale).clip(0)


def _by_cumulants(one: _Span, two: _Span, kept: np.ndarray, least: np.ndarray, factor: float) -> Estimate:
    """From cumulants per unit time, of which the nth sums rate x sizeⁿ. `least` is a lower bound.

    The rate is at most the second, and at least that less a quarter of the fourth's excess over it. These
    bounds meet if every jump is one unit, and the lower is exact for one or two. If all jumps go one way, the
    first and second serve in the same manner, with a half.
    """
    measures = (_first, _second_less_first) if is_one_way(one.change) else (_second, _fourth_less_second)
    (most, error), (excess, its_error) = (
        (each[kept] for each in _extrapolated(measure, one, two)[:2]) for measure in measures
    )
    # A bin alone has too few steps for the higher cumulant.
    weights = one.count[kept] / max(one.count[kept] @ most.clip(0), _TINY)
    doubt = np.linalg.norm(weights * its_error)
    share = np.clip(weights @ excess, 0, 1) * (weights @ excess > 2 * doubt)
    most, error = factor * most.clip(_TINY), factor * error
    rate = np.clip(least, most * (1 - share), most)
    gap = np.minimum(np.hypot((most - rate) / 2, most * doubt), rate)
    return rate, np.hypot(gap, error * (rate / most))


def _first(span: _Span) -> Estimate:
    return span.per_time(abs(span.change))


def _second_less_first(span: _Span) -> Estimate:
    return span.per_time((span.squares - abs(span.change)) / 2)


def _second(span: _Span) -> Estimate:
    return span.per_time(span.squares)


def _fourth_less_second(span: _Span) -> Estimate:
    squares = span.squares
    variances = (span.total(squares) / span.time)[span.bins] * span.duration
    return span.per_time((squares * (squares - 6 * variances - 1) + 3 * variances**2) / 4)
