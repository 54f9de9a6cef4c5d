"""Logarithms. Each writes x as 2**k (1 + f), and sums log(1 + f) = 2 atanh(s) for s = f/(2 + f)."""

import math

from ergode.engine.expression import Expression, where
from ergode.engine.functions import ROUNDER, from_bits, fused_multiply_add, multiply_add, polynomial, to_bits
from ergode.engine.vector_math.coefficients import (
    LOG,
    LOG2_OF_E,
    LOG10_OF_2,
    LOG10_OF_E,
    LOG_OF_2,
    PRECISE_LOG,
    TWELFTH,
)
from ergode.engine.vector_math.parts import (
    EXPONENT_BIAS,
    FRACTION_BITS,
    SMALLEST_NORMAL,
    Pair,
    add_product,
    exact_product,
    power_of_two,
    shallow_polynomial,
)


def _split_normal(x: Expression, bias: Expression | float = ROUNDER + EXPONENT_BIAS) -> Pair:
    root_of_half = to_bits(math.sqrt(0.5))
    shifted = to_bits(x) + (to_bits(1.0) - root_of_half)
    exponent = from_bits((shifted >> FRACTION_BITS) | to_bits(ROUNDER)) - bias
    return exponent, from_bits((shifted & (2**FRACTION_BITS - 1)) + root_of_half)


def split(x: Expression) -> Pair:
    """k and m such that x = 2**k m, with m within a factor of root 2 of 1. For finite x above 0."""
    subnormal, bias = x < SMALLEST_NORMAL, ROUNDER + EXPONENT_BIAS
    return _split_normal(where(subnormal, x * 2.0**54, x), where(subnormal, bias + 54, bias))


def _series(excess: Expression) -> Pair:
    """Two factors of log(1 + f) - f. Taking f out, which is exact, damps the rounding of the division."""
    ratio = excess / (2 + excess)
    square = ratio * ratio
    return ratio, multiply_add(square, polynomial(square, LOG), -excess)


def _natural(exponent: Expression, excess: Expression) -> Expression:
    small = multiply_add(*_series(excess), exponent * LOG_OF_2[1])
    return multiply_add(exponent, LOG_OF_2[0], excess + small)


def _within_domain(x: Expression, result: Expression) -> Expression:
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, math.nan))


def log_of_positive(x: Expression) -> Expression:
    exponent, mantissa = split(x)
    return _natural(exponent, mantissa - 1)


def log(x: Expression) -> Expression:
    return _within_domain(x, log_of_positive(x))


def log1p(x: Expression) -> Expression:
    # The rounded 1 + x only chooses k, and f comes from x itself. The 4 keeps 2**-k normal.
    exponent, _ = _split_normal(1 + x)
    scale = power_of_two(ROUNDER - exponent, 2)
    excess = multiply_add(x, scale, scale - 4) / 4
    return where(x == 0, x, _within_domain(1 + x, _natural(exponent, excess)))


def _in_base(x: Expression, of_two: tuple[float, float], of_e: tuple[float, float]) -> Expression:
    """Rounded about once, so that whole powers of the base give whole numbers."""
    exponent, mantissa = split(x)
    excess = mantissa - 1
    ratio, series = _series(excess)
    head, tail = add_product(exponent * of_two[0], excess, of_e[0])
    tail = multiply_add(excess, of_e[1], multiply_add(exponent, of_two[1], tail))
    return _within_domain(x, head + multiply_add(ratio * series, of_e[0], tail))


def log2(x: Expression) -> Expression:
    return _in_base(x, (1.0, 0.0), LOG2_OF_E)


def log10(x: Expression) -> Expression:
    return _in_base(x, LOG10_OF_2, LOG10_OF_E)


def precise_log(x: Expression) -> tuple[Expression, Pair]:
    """For finite x above 0: an early estimate good to 18 bits, and a pair good to about 64.

    With u = 2s, the terms u + u**3/12 are kept in pairs.
    """
    exponent, mantissa = split(x)
    excess, inverse = mantissa - 1, 2 / (mantissa + 1)
    ratio = excess * inverse
    ratio_tail = fused_multiply_add(ratio, -0.5 * excess, excess - ratio) * inverse
    square, square_tail = exact_product(ratio, ratio)
    cube, cube_tail = exact_product(square, ratio)
    linear, linear_tail = add_product(exponent * LOG_OF_2[0], ratio, 1.0)
    head, tail = add_product(linear, cube, TWELFTH[0])
    tail = multiply_add(exponent, LOG_OF_2[1], tail + linear_tail)
    tail = multiply_add(multiply_add(square_tail, ratio, cube_tail), TWELFTH[0], tail)
    tail = multiply_add(ratio_tail, polynomial(square, (1.0, 1 / 4, 1 / 16)), tail)
    tail = multiply_add(cube, multiply_add(square, shallow_polynomial(square, PRECISE_LOG), TWELFTH[1]), tail)
    return multiply_add(cube * square, 1 / 80, head), (head, tail)
