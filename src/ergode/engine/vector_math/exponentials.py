"""Exponential and hyperbolic functions. Each writes x as k log(2) + r, with |r| at most log(2)/2."""

import math

from ergode.engine.expression import Expression, where
from ergode.engine.functions import (
    ROUNDER,
    clip,
    copysign,
    from_bits,
    fused_multiply_add,
    minimum,
    multiply_add,
    polynomial,
    to_bits,
)
from ergode.engine.vector_math.coefficients import COSH, EXP, EXPM1, LOG2_OF_E, LOG_OF_2, SINH
from ergode.engine.vector_math.parts import (
    EXPONENT_BIAS,
    FRACTION_BITS,
    Pair,
    power_of_two,
    quotient,
    shallow_polynomial,
)

# Beyond this, exp is 0 or infinite.
_EXP_RANGE = 746.0
# Beyond this, exp(-x) is lost beside 1.
_SATURATED = 40.0
# Below this, x**2 is lost beside x.
_LINEAR = 2.0**-60
# Leaves k in the lowest bits together with the biases of two exponents.
_TWICE_BIASED = ROUNDER + 2 * EXPONENT_BIAS


def _reduce(x: Expression, rounder: float = ROUNDER) -> tuple[Expression, Expression, Expression]:
    """`rounder + k`, k, and r but for the small part of log(2). Up to here nothing is lost."""
    rounded = multiply_add(x, LOG2_OF_E[0], rounder)
    doublings = rounded - rounder
    return rounded, doublings, multiply_add(doublings, -LOG_OF_2[0], x)


def _scaled_exp(rest: Expression, rounded: Expression) -> Expression:
    """exp(r) 2**k. Two factors make up 2**k, so that overflow and gradual underflow come by themselves."""
    excess = multiply_add(rest * rest, shallow_polynomial(rest, EXP), rest)
    first = (to_bits(rounded) >> 1) << FRACTION_BITS
    second = (to_bits(rounded) << FRACTION_BITS) - first
    return multiply_add(excess, from_bits(first), from_bits(first)) * from_bits(second)


def exp(x: Expression) -> Expression:
    rounded, doublings, head = _reduce(clip(x, -_EXP_RANGE, _EXP_RANGE), _TWICE_BIASED)
    return _scaled_exp(multiply_add(doublings, -LOG_OF_2[1], head), rounded)


def exp_of_product(factor: Expression, other: Pair, estimate: Expression) -> Expression:
    """exp(factor * other), without rounding the product. An estimate of it, good to 0.003, chooses k."""
    rounded, doublings, _ = _reduce(clip(estimate, -_EXP_RANGE, _EXP_RANGE), _TWICE_BIASED)
    head = fused_multiply_add(factor, other[0], doublings * -LOG_OF_2[0])
    rest = head + multiply_add(factor, other[1], doublings * -LOG_OF_2[1])
    return _scaled_exp(where(abs(estimate) < _EXP_RANGE, rest, 0.0), rounded)


def exp2(x: Expression) -> Expression:
    x = clip(x, -1100.0, 1100.0)
    rounded = x + _TWICE_BIASED
    return _scaled_exp((x - (rounded - _TWICE_BIASED)) * math.log(2), rounded)


def _half_expm1(x: Expression) -> Pair:
    """Halved, since 2**k overflows a little before exp does."""
    rounded, doublings, head = _reduce(x)
    tail = doublings * -LOG_OF_2[1]
    rest, scale = head + tail, power_of_two(rounded, -1)
    curve = multiply_add(rest * rest, polynomial(rest, EXPM1), tail)
    return multiply_add(scale, head, scale - 0.5), scale * curve


def expm1(x: Expression) -> Expression:
    head, tail = _half_expm1(clip(x, -_SATURATED, 710.0))
    return where(abs(x) < _LINEAR, x, 2 * (head + tail))


def tanh(x: Expression) -> Expression:
    """h/(h + 1) for h = expm1(2x)/2."""
    head, tail = _half_expm1(minimum(2 * abs(x), _SATURATED))
    total = head + 1
    ratio = quotient((head, tail), (total, (head - (total - 1)) + tail))
    return where(abs(x) < _LINEAR, x, copysign(ratio, x))


def _hyperbolic(x: Expression, sign: int) -> Expression:
    """(exp|x| + sign exp(-|x|))/2 by the addition theorem, which needs no division and barely cancels."""
    rounded, doublings, head = _reduce(minimum(abs(x), 711.0))
    tail = doublings * -LOG_OF_2[1]
    rest = head + tail
    square = rest * rest
    # An eighth of the result is computed, to keep 2**k finite.
    rising = power_of_two(rounded, -4)
    falling = where(abs(x) < _SATURATED, sign * power_of_two(ROUNDER - doublings, -4), 0.0)
    value, slope = rising + falling, rising - falling
    odd = multiply_add(rest * square, polynomial(square, SINH), tail)
    curve = multiply_add(value, square * polynomial(square, COSH), slope * odd)
    return 8 * (multiply_add(slope, head, value) + curve)


def sinh(x: Expression) -> Expression:
    return where(abs(x) < _LINEAR, x, copysign(_hyperbolic(x, -1), x))


def cosh(x: Expression) -> Expression:
    return _hyperbolic(x, 1)
