"""The probability, moments and draws of a basic family on an interval, however far in its tail."""

import functools
import math
from typing import Any

import numpy as np

from ergode.distributions import bells
from ergode.distributions.base import Distribution, Recipe
from ergode.distributions.continuous import FromExponential, FromNormal, StudentT
from ergode.distributions.special import log_sum_exp, numerically, traced, where
from ergode.distributions.variates import computed_now, either, first_accepted
from ergode.engine.expression import Expression, cast
from ergode.engine.functions import clip
from ergode.engine.lanes import Variable, repeat, when
from ergode.engine.opaque import Opaque
from ergode.engine.streams import Stream

# Below these, a difference of tails has cancelled and a tail is about to underflow.
_LOG_LEAST_SHARE = math.log(1e-4)
_LOG_LEAST_TAIL = math.log(1e-280)
_LAWS_INTEGRATED_AT_ONCE = 512
_MOST_TERMS_TRACED = 16
_PLAIN_ATTEMPTS = 4


def within_support(law: Distribution, low: Any, high: Any) -> tuple[Any, Any]:
    least, greatest = law.support()
    if law.is_whole:
        low, high = np.ceil(low), np.floor(high)
    return _tighter(np.maximum, low, least, -np.inf), _tighter(np.minimum, high, greatest, np.inf)


def _tighter(choose: Any, first: Any, second: Any, open_end: float) -> Any:
    """An end that is known to be open drops out, so that a traced law stays short."""
    if traced(first, second) and (cast(first).equals(open_end) or cast(second).equals(open_end)):
        return cast(second if cast(first).equals(open_end) else first)
    return choose(first, second)


def has_mass(law: Distribution, low: Any, high: Any) -> Any:
    """Whether a draw can fall from `low` to `high`, which are within the support."""
    mean, variance = law._moments()
    spans = (low <= high) & (low < np.inf) if law.is_whole else low < high
    return where(variance == 0, (low <= mean) & (mean <= high), spans)


def log_mass(law: Distribution, low: Any, high: Any) -> Any:
    """log P(low <= X <= high), for ends within the support."""
    if not traced(low, high, *law._values):
        mass, doubtful = _from_tails(law, low, high)
        mass = np.array(np.broadcast_to(mass, np.broadcast_shapes(np.shape(mass), law.shape)))
        mass[doubtful] = _integrate(law, low, high, np.broadcast_to(doubtful, mass.shape))[0]
        return mass[()]
    low, high = cast(low), cast(high)
    if all(value.is_constant for value in (low, high, *law._values)):
        return _by_numpy(law, low, high, 0)
    try:
        return _from_tails(law, low, high)[0]
    except TypeError:
        return _from_terms(law, low, high) if law.is_whole else _by_numpy(law, low, high, 0)


def _from_tails(law: Distribution, low: Any, high: Any) -> tuple[Any, Any]:
    """The logarithm as a difference of the smaller tails, and whether that has lost its precision."""
    least, greatest = law.support()
    before = low - 1 if law.is_whole else low

    def tail(x: Any, upper: bool) -> Any:
        inside = where(x < least, 0.0 if upper else -np.inf, law._log_tail(x, upper))
        return where(x >= greatest, -np.inf if upper else 0.0, inside)

    if traced(high) and high is cast(greatest):
        larger, share = tail(before, True), cast(0.0)
    elif traced(low) and low is cast(least):
        larger, share = tail(high, False), cast(0.0)
    else:
        right = tail(before, True) < math.log(0.5)
        larger = where(right, tail(before, True), tail(high, False))
        share = np.log(-np.expm1(where(right, tail(high, True), tail(before, False)) - larger))
    possible, certain = has_mass(law, low, high), law._var() == 0
    mass = where(possible, where(certain, 0.0, larger + share), -np.inf)
    in_range = True if isinstance(law, FromNormal | FromExponential) else larger > _LOG_LEAST_TAIL
    return mass, possible & ~certain & ~((share > _LOG_LEAST_SHARE) & in_range)


def _from_terms(law: Distribution, low: Expression, high: Expression) -> Expression:
    """The two common truncations of a count need no incomplete gamma or beta function."""
    if low.equals(1) and high is cast(law.support()[1]):
        return np.log(-np.expm1(law._logpdf(cast(0.0))))
    if low.is_constant and high.is_constant and 0 <= high.payload - low.payload < _MOST_TERMS_TRACED:
        return log_sum_exp([law._logpdf(cast(count)) for count in np.arange(low.payload, high.payload + 1)])
    return _by_numpy(law, low, high, 0)


def _integrate(law: Distribution, low: Any, high: Any, wanted: np.ndarray) -> np.ndarray:
    """`bells.integrate` for the wanted entries, a few at a time."""
    results = np.empty((3, np.count_nonzero(wanted)))
    if results.size:
        recipe, leaves = law._parts
        table = np.array([np.broadcast_to(each, wanted.shape)[wanted] for each in (low, high, *leaves)])
        for start in range(0, table.shape[1], _LAWS_INTEGRATED_AT_ONCE):
            part = slice(start, start + _LAWS_INTEGRATED_AT_ONCE)
            results[:, part] = bells.integrate(recipe.assemble(iter(table[2:, part])), *table[:2, part])
    return results


def moments(law: Distribution, low: Any, high: Any) -> tuple[Any, Any]:
    """The mean and variance given that the draw is from `low` to `high`, which are within the support."""
    if traced(low, high, *law._values):
        return _by_numpy(law, low, high, 1), _by_numpy(law, low, high, 2)
    shape = np.broadcast_shapes(law.shape, np.shape(low), np.shape(high))
    _, mean, variance = _integrate(law, low, high, np.ones(shape, bool)).reshape(3, *shape)
    if isinstance(law, StudentT):
        heavy = (law.parameters["df"] < 4) & (high - low == np.inf)
        mean, variance = np.where(heavy, _heavy_moments(law, low, high), (mean, variance))
    certain = law._var() == 0
    return where(certain, law._mean(), mean), where(certain, 0.0, variance)


def _heavy_moments(law: StudentT, low: Any, high: Any) -> tuple[Any, Any]:
    """By parts, for an unbounded interval: the tail of x**2 can outlast the range of floats."""
    df, loc, scale = law._values
    mass, first, second = log_mass(law, low, high), 0.0, df
    for end, sign in ((low, 1), (high, -1)):
        t = (end - loc) / scale
        term = sign * (df + t * t) * scale * np.exp(law._logpdf(end) - mass)
        first, second = first + where(np.isinf(t), 0.0, term), second + where(np.isinf(t), 0.0, t * term)
    mean, endless = first / (df - 1), where(low > -np.inf, np.inf, where(high < np.inf, -np.inf, np.nan))
    variance = where(df > 2, scale * scale * (second / (df - 2) - mean * mean), np.inf)
    return where(df > 1, loc + scale * mean, endless), where(df > 1, variance, abs(endless))


class _Quantity(Opaque):
    """The log probability (0), mean (1) or variance (2) on an interval, from the ends and the leaves."""

    def __init__(self, recipe: Recipe, which: int) -> None:
        super().__init__(1, ())
        self._recipe, self._which = recipe, which

    def compute(self, inputs: np.ndarray, buffers: Any) -> np.ndarray:
        result = np.full((1, inputs.shape[1]), np.nan)
        with np.errstate(all="ignore"):
            valid = self._recipe.assemble(iter(inputs[2:]))._valid() & ~np.isnan(inputs[:2]).any(axis=0)
            low, high, *leaves = inputs[:, valid]
            law = self._recipe.assemble(iter(leaves))
            result[0, valid] = (
                moments(law, low, high)[self._which - 1] if self._which else log_mass(law, low, high)
            )
        return result


# One object for each, or every trace would look like a new program and be compiled again.
_quantity = functools.cache(_Quantity)


def _by_numpy(law: Distribution, low: Any, high: Any, which: int) -> Expression:
    """What has no closed form: computed now if the values are known, else by a call from the kernel."""
    quantity, inputs = _quantity(law._parts[0], which), [cast(each) for each in (low, high, *law._values)]
    if all(each.is_constant for each in inputs):
        return numerically(lambda *numbers: quantity.evaluate(numbers, {})[0], *inputs)
    return quantity(*inputs)[0]


def draw(law: Distribution, stream: Stream, low: Expression, high: Expression) -> Expression:
    """A draw given that it is from `low` to `high`, which are within the support and have mass between."""
    if isinstance(law, FromNormal):
        value = _draw_normal(law, stream, low, high)
    elif isinstance(law, FromExponential):
        start = law._hazard(low - 1 if law.is_whole else low)
        value = law._transform(start - np.log1p(stream.uniform() * np.expm1(start - law._hazard(high))))
    else:
        value = _draw_by_rejection(law, stream, low, high)
    return clip(value, low, high)  # Only rounding can have taken it outside.


def _draw_by_rejection(law: Distribution, stream: Stream, low: Expression, high: Expression) -> Expression:
    value, missed, attempts = Variable(0.0), Variable(True), Variable(0)
    with repeat(lambda: missed.value & (attempts.value < _PLAIN_ATTEMPTS), interruptible=False):
        value.value = plain = law._draw(stream)
        missed.value = (plain < low) | (plain > high)
        attempts.value += 1
    with when(missed.value):
        value.value = bells.draw_between(law, stream, low, high)
    return value.value


def _draw_normal(law: FromNormal, stream: Stream, low: Expression, high: Expression) -> Expression:
    """Plain draws if the interval holds the bulk, else Robert's exponential proposal from the nearer end."""
    mean, sd = law._values
    low, high = law._unwarp(low), law._unwarp(high)
    flipped = high - mean < mean - low
    origin, stride = where(flipped, high, low), where(flipped, -sd, sd)
    near, length = computed_now((origin - mean) / stride, (high - low) / sd)

    def plainly() -> tuple[Expression, Expression]:
        first, second = stream.normal_pair()
        z = where((first < near) | (first - near > length), second, first)
        return z, (z < near) | (z - near > length)

    def from_the_end() -> Expression:
        best = np.minimum(2 / (near + np.sqrt(near * near + 4)), length / 2)
        rate = np.maximum(near + best, 1e-100)
        aim, share, scale = computed_now(best, np.expm1(-rate * length), -1 / rate)

        def trial() -> tuple[Expression, Expression]:
            offset = np.log1p(stream.uniform() * share) * scale
            return offset, 2 * stream.exponential() < (offset - aim) ** 2

        return origin + stride * first_accepted(trial)

    off_centre = ((near > -0.5) | (length < 2.5)) & (sd > 0)
    return law._warp(either(off_centre, from_the_end, lambda: mean + stride * first_accepted(plainly)))
