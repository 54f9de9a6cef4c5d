"""Trigonometric functions and their inverses."""

import math

from ergode.engine.expression import Expression, cast, where
from ergode.engine.functions import (
    ROUNDER,
    copysign,
    fused_multiply_add,
    multiply_add,
    polynomial,
    sqrt,
    to_bits,
)
from ergode.engine.vector_math.coefficients import ARCSIN, ARCTAN, COS, EIGHTH_TURN, QUARTER_TURN, SIN
from ergode.engine.vector_math.parts import Pair, add_product, flip_sign, library, quotient, unless

# Up to here three parts of pi/2 leave the remainder accurate, however near a multiple the angle lies.
_LARGEST_REDUCED = 2.0**40


def _reduce(x: Expression) -> tuple[Expression, Pair]:
    """|x| as k pi/2 + r: a word that ends in the bits of k, and r."""
    rounded = multiply_add(abs(x), 2 / math.pi, ROUNDER)
    turns = rounded - ROUNDER
    exact = fused_multiply_add(turns, -QUARTER_TURN[0], abs(x))
    rough = fused_multiply_add(turns, -QUARTER_TURN[1], exact)
    head = multiply_add(turns, -QUARTER_TURN[2], rough)
    tail = multiply_add(turns, -QUARTER_TURN[2], fused_multiply_add(turns, -QUARTER_TURN[1], exact - head))
    # The tail is right only if the head dwarfs k times the second part, and matters only for a large head.
    return to_bits(rounded), (head, where(abs(head) > 2.0**-6, tail, 0.0))


def _unless_huge(name: str, x: Expression, usual: Expression) -> Expression:
    # With the branch first, the usual work shares a block with what follows, and the two can overlap.
    huge = abs(x) > _LARGEST_REDUCED
    return where(huge, unless(huge, x, lambda: library(name, x)), usual)


def _sine_and_cosine(rest: Expression) -> tuple[Expression, Expression]:
    square = rest * rest
    sine = multiply_add(rest * square, polynomial(square, SIN), rest)
    return sine, multiply_add(multiply_add(polynomial(square, COS), square, -0.5), square, 1.0)


def sin(x: Expression) -> Expression:
    quadrant, (rest, _) = _reduce(x)
    size = where(quadrant & 1 == 0, *_sine_and_cosine(rest))
    return _unless_huge("sin", x, flip_sign(size, (quadrant << 62) ^ to_bits(x)))


def cos(x: Expression) -> Expression:
    quadrant, (rest, _) = _reduce(x)
    size = where(quadrant & 1 != 0, *_sine_and_cosine(rest))
    return _unless_huge("cos", x, flip_sign(size, (quadrant + 1) << 62))


def tan(x: Expression) -> Expression:
    """The sine and cosine are kept as pairs, or their errors would add up to 3 ulp."""
    quadrant, (rest, tail) = _reduce(x)
    square, even = rest * rest, quadrant & 1 == 0
    cosine, cosine_tail = add_product(1.0, rest, -0.5 * rest)
    cosine_tail = multiply_add(
        square * square, polynomial(square, COS), multiply_add(rest, -tail, cosine_tail)
    )
    sine_tail = multiply_add(rest * square, polynomial(square, SIN), tail * cosine)
    above = where(even, rest, cosine), where(even, sine_tail, cosine_tail)
    below = where(even, cosine, rest), where(even, cosine_tail, sine_tail)
    return _unless_huge("tan", x, flip_sign(quotient(above, below), (quadrant << 63) ^ to_bits(x)))


def _angle(eighths: Expression, small: Expression, curvature: Expression) -> Expression:
    """eighths pi/4 + small (1 + curvature), for up to four eighths of a turn."""
    tail = multiply_add(small, curvature, eighths * EIGHTH_TURN[1])
    return multiply_add(eighths, EIGHTH_TURN[0], small) + tail


def _arctan_beside(eighths: Expression, tangent: Expression) -> Expression:
    square = tangent * tangent
    return _angle(eighths, tangent, square * polynomial(square, ARCTAN))


def _nearest_direction(rise: Expression, run: Expression) -> tuple[Expression, Expression]:
    """Which of 0, 1 or 2 eighths of a turn is near, and the tangent of what is left, at most 1/2."""
    flat, steep = 2 * rise < run, 2 * run < rise
    above = where(flat, rise, where(steep, -run, rise - run))
    below = where(flat, run, where(steep, rise, rise + run))
    return where(flat, 0.0, where(steep, 2.0, 1.0)), above / below


def arctan(x: Expression) -> Expression:
    return copysign(_arctan_beside(*_nearest_direction(abs(x), cast(1.0))), x)


def arctan2(y: Expression, x: Expression) -> Expression:
    rise, run = abs(y), abs(x)
    scale = where((rise > 2.0**1022) | (run > 2.0**1022), 0.25, 1.0)  # Their sum must not overflow.
    eighths, tangent = _nearest_direction(rise * scale, run * scale)
    # Two zeros or two infinities have no quotient, but an agreed angle.
    eighths, tangent = where(rise == 0, 0.0, eighths), where(rise == run, 0.0, tangent)
    behind = to_bits(x) < 0
    return copysign(_arctan_beside(where(behind, 4 - eighths, eighths), flip_sign(tangent, to_bits(x))), y)


def _arcsin_parts(x: Expression) -> tuple[Expression, Expression, Expression]:
    """Whether |x| is over 1/2; and s and c, where s (1 + c) is arccos|x| if so, and else arcsin|x|."""
    outer = abs(x) > 0.5
    square = where(outer, multiply_add(abs(x), -0.5, 0.5), x * x)
    return outer, where(outer, 2 * sqrt(square), abs(x)), square * polynomial(square, ARCSIN)


def arcsin(x: Expression) -> Expression:
    outer, small, curvature = _arcsin_parts(x)
    return copysign(_angle(where(outer, 2.0, 0.0), where(outer, -small, small), curvature), x)


def arccos(x: Expression) -> Expression:
    outer, small, curvature = _arcsin_parts(x)
    eighths = where(outer, where(x < 0, 4.0, 0.0), 2.0)
    return _angle(eighths, flip_sign(where(outer, small, -small), to_bits(x)), curvature)
