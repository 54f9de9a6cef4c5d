"""Powers and roots."""

import math

from ergode.engine.expression import Expression, where
from ergode.engine.functions import (
    ROUNDER,
    copysign,
    isfinite,
    isnan,
    multiply_add,
    polynomial,
    rint,
    sqrt,
)
from ergode.engine.vector_math.coefficients import CUBE_ROOT
from ergode.engine.vector_math.exponentials import exp_of_product
from ergode.engine.vector_math.logarithms import precise_log, split
from ergode.engine.vector_math.parts import power_of_two, unless


def power(x: Expression, y: Expression) -> Expression:
    """exp(y log x). The product can reach 745, so the logarithm needs ten bits more than the result."""
    estimate, logarithm = precise_log(abs(x))
    size = exp_of_product(y, logarithm, y * estimate)
    ordinary = (x > 0) & (x < math.inf) & isfinite(y)
    return unless(~ordinary, size, lambda: _special_power(x, y, size))


def _special_power(x: Expression, y: Expression, size: Expression) -> Expression:
    """The rules of IEEE 754 for negative bases, zeros, infinities and NaN."""
    limit = where((abs(x) > 1) ^ (y > 0), 0.0, math.inf)
    size = where((x == 0) | ~isfinite(x) | ~isfinite(y), where(abs(x) == 1, 1.0, limit), size)
    whole = rint(y) == y
    signed = where(whole & (rint(y / 2) != y / 2), copysign(size, x), size)
    undefined = isnan(x) | isnan(y) | ((x < 0) & isfinite(x) & ~whole)
    return where((y == 0) | (x == 1), 1.0, where(undefined, math.nan, signed))


def cbrt(x: Expression) -> Expression:
    """A guess good to 7 digits, then one step of third order."""
    exponent, mantissa = split(abs(x))
    rounded = multiply_add(exponent, 1 / 3, ROUNDER)
    spare = multiply_add(rounded - ROUNDER, -3.0, exponent)
    cube = mantissa * power_of_two(spare + ROUNDER)
    spare_root = where(spare < 0, 2 ** (-1 / 3), where(spare > 0, 2 ** (1 / 3), 1.0))
    guess = polynomial(mantissa, CUBE_ROOT) * spare_root
    miss = multiply_add(guess * guess, -guess, cube) / cube
    root = multiply_add(guess * miss, multiply_add(miss, 2 / 9, 1 / 3), guess)
    return where(isfinite(x) & (x != 0), copysign(root * power_of_two(rounded), x), x)


def hypot(x: Expression, y: Expression) -> Expression:
    x, y = abs(x), abs(y)
    large, small = where(x < y, y, x), where(x < y, x, y)
    # Scaling by a power of two is exact, and keeps the squares in range.
    doublings = where(large > 2.0**500, ROUNDER - 600, where(large < 2.0**-400, ROUNDER + 600, ROUNDER))
    large, small = large * power_of_two(doublings), small * power_of_two(doublings)
    length = sqrt(multiply_add(large, large, small * small)) * power_of_two(2 * ROUNDER - doublings)
    return where((x == math.inf) | (y == math.inf), math.inf, length)
