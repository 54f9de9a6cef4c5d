"""Mathematics that takes numbers and expressions alike. SciPy is imported only when numbers need it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ergode.engine import expression, functions
from ergode.engine.expression import Expression, cast

LARGEST = float(np.finfo(float).max)
SMALLEST = float(np.finfo(float).tiny)
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
# Past this, SciPy's incomplete gamma function and its inverse go wrong in the lower tail.
HUGE_SHAPE = 1e5
# Makes ppf(cdf(k)) return k for a count, even if q was rounded on the way.
QUANTILE_SLACK = 1 - 2.0**-51

_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)
# From here up, the series above is exact to rounding.
_STIRLING_REACH = 15.0
# A little short of where erfc underflows.
_NORMAL_TAIL = 35.0


def traced(*values: Any) -> bool:
    return any(isinstance(value, Expression) for value in values)


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if condition is False:
        return otherwise
    if traced(condition, chosen, otherwise):
        return expression.where(condition, chosen, otherwise)
    return np.where(condition, chosen, otherwise)[()]


def numerically(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function that has no form as an expression, which works only for known values."""
    if not traced(*values):
        return function(*values)
    if not all(cast(value).is_constant for value in values):
        raise TypeError("This distribution has no closed form for that, so it cannot be traced.")
    with np.errstate(all="ignore"):
        return cast(float(function(*(np.float64(cast(value).payload) for value in values))))


def scipy(name: str, *values: Any) -> Any:
    from scipy import special

    return numerically(getattr(special, name), *values)


def gammaln(x: Any) -> Any:
    return functions.gammaln(x) if traced(x) else scipy("gammaln", x)


def normal_cdf(z: Any) -> Any:
    return functions.erfc(z * -math.sqrt(0.5)) / 2 if traced(z) else scipy("ndtr", z)


def log_normal_cdf(z: Any) -> Any:
    if not traced(z):
        return scipy("log_ndtr", z)
    # Each side sees only its own range, which keeps infinities out of the derivative.
    far = np.maximum(-z, _NORMAL_TAIL)
    mills_ratio = functions.polynomial(1 / (far * far), (1, -1, 3, -15, 105, -945)) / far
    asymptotic = np.log(mills_ratio) - (far * far / 2 + LOG_ROOT_TWO_PI)
    return where(z < -_NORMAL_TAIL, asymptotic, np.log(normal_cdf(np.maximum(z, -_NORMAL_TAIL))))


def log_sum_exp(terms: list[Any]) -> Any:
    top = np.minimum(np.maximum(functools.reduce(np.maximum, terms), -LARGEST), LARGEST)
    # A term of -inf can have an infinite slope, which must not reach the derivative of the sum.
    return top + np.log(sum(where(term == -np.inf, 0.0, np.exp(term - top)) for term in terms))


def times(count: Any, logarithm: Any) -> Any:
    """count * logarithm, where 0 times an infinite logarithm is 0."""
    return where(count == 0, 0.0, count * logarithm)


def stirling_series(x: Any) -> Any:
    """`stirling_error` for large x: out by 2e-3 / x**11 at most."""
    inverse = 1 / x
    if traced(x):
        return inverse * functions.polynomial(inverse * inverse, _STIRLING_SERIES)
    return inverse * np.polyval(_STIRLING_SERIES[::-1], inverse * inverse)


def stirling_error(x: Any) -> Any:
    """log(x!) less Stirling's formula for it, for x above 0."""
    direct = gammaln(x) - (x - 0.5) * np.log(x) + x - LOG_ROOT_TWO_PI
    return where(x < _STIRLING_REACH, direct, stirling_series(x))


def deviance(x: Any, mean: Any) -> Any:
    """x log(x / mean) + mean - x for x above 0, without cancellation near the mean."""
    gap = x - mean
    ratio = gap / (x + mean)
    square = ratio * ratio
    series = 0.0
    for power in range(17, 1, -2):
        series = (series + 2 / power) * square
    quotient = x / mean
    in_range = (quotient > SMALLEST) & (quotient < np.inf)
    far = x * where(in_range, np.log(quotient), np.log(x) - np.log(mean)) - gap
    return where(square < 0.01, ratio * (gap + x * series), far)


def log_poisson(count: Any, mean: Any) -> Any:
    """log(mean**count exp(-mean) / count!) for any real count from 0 up, by Loader's saddle-point form."""
    value = -(stirling_error(count) + 0.5 * np.log(count) + LOG_ROOT_TWO_PI) - deviance(count, mean)
    return where(count == 0, -mean, where(mean == np.inf, -np.inf, value))


def log_binomial(successes: Any, failures: Any, p: Any, q: Any) -> Any:
    """The binomial law's logarithm for real counts, where q = 1 - p is given to full precision."""
    trials = successes + failures
    both = log_poisson(successes, trials * p) + log_poisson(failures, trials * q)
    return both - log_poisson(trials, trials)


def gamma_tail(shape: Any, x: Any, upper: bool) -> Any:
    """P(X > x) or P(X <= x) for a standard gamma variate."""
    if traced(shape, x):
        return numerically(functools.partial(gamma_tail, upper=upper), shape, x)
    tail = scipy("gammaincc" if upper else "gammainc", shape, x)
    if np.all(shape < HUGE_SHAPE):
        return tail
    # Below the mean SciPy stops its series early, by a factor of 100 at shape 1e12. Temme's expansion holds.
    loss, gap = deviance(shape, x), (x - shape) / shape
    eta = -np.sqrt(2 * loss / shape)
    series = 1 / gap - 1 / eta + (1 / eta**3 - 1 / gap**3 - 1 / gap**2 - 1 / (12 * gap)) / shape
    lower = normal_cdf(-np.sqrt(2 * loss)) - np.exp(-loss - LOG_ROOT_TWO_PI) / np.sqrt(shape) * series
    far = (shape >= HUGE_SHAPE) & (gap < -4 / np.sqrt(shape)) & (gap > -0.5)
    return where(far, 1 - lower if upper else lower, tail)


def beta_tail(a: Any, b: Any, x: Any, rest: Any, upper: bool) -> Any:
    """P(X > x) or P(X <= x) for a beta variate, where rest = 1 - x is given to full precision."""
    if traced(a, b, x):
        return numerically(functools.partial(beta_tail, upper=upper), a, b, x, rest)
    a, b, x, rest = np.broadcast_arrays(*((b, a, rest, x) if upper else (a, b, x, rest)))
    tail = np.asarray(scipy("betainc", a, b, x))
    near_one = rest < 0.01  # Only there does x lack digits that justify the far slower complement.
    tail[near_one] = scipy("betaincc", b[near_one], a[near_one], rest[near_one])
    return tail[()]


def _ordinal(x: np.ndarray) -> np.ndarray:
    """The place of each float among all floats, from its bits."""
    bits = x.view(np.int64)
    return np.where(bits < 0, -(bits & np.int64(2**63 - 1)), bits)


def _from_ordinal(place: np.ndarray) -> np.ndarray:
    return np.copysign(np.asarray(abs(place)).view(np.float64), place)


def _least(reached: Callable[[Any], Any], low: Any, high: Any, whole: bool) -> Any:
    """The least value from `low` to `high` where a rising condition holds, or else `high`.

    Bisection on the order of floats takes at most 64 steps, however wide the range.
    """
    shape = np.shape(reached(low + 0 * np.minimum(high, LARGEST)))
    below, above = (_ordinal(np.full(shape, end, float)) for end in (low, high))
    below = below - 1
    while (unsettled := below + 1 < above).any():
        middle = (below >> 1) + (above >> 1) + (below & above & 1)
        if whole:  # A whole law is constant between whole numbers, so each step can settle a whole stretch.
            value = np.floor(_from_ordinal(middle))
            first, last = _ordinal(np.asarray(value)), _ordinal(np.asarray(value + 1)) - 1
        else:
            value, first, last = _from_ordinal(middle), middle, middle
        holds = reached(value)
        above = np.where(unsettled & holds, np.maximum(first, below + 1), above)
        below = np.where(unsettled & ~holds, np.clip(last, middle, above - 1), below)
    return _from_ordinal(above)[()]


def invert_cdf(cdf: Callable[[Any], Any], q: Any, low: Any, high: Any, whole: bool) -> Any:
    if traced(q):
        raise TypeError("This distribution has no closed form for ppf, so it cannot be traced.")
    level = q * QUANTILE_SLACK if whole else q
    found = _least(lambda x: cdf(x) >= level, low, high, whole)
    return where(q == 1, high, where(np.isnan(q), np.nan, found))
