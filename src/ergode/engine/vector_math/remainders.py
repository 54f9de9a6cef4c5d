"""Remainders and floored quotients of real numbers, equal to NumPy's to the last bit."""

from ergode.engine.expression import Expression, apply, where
from ergode.engine.functions import copysign, floor, fused_multiply_add, trunc
from ergode.engine.vector_math.parts import library, unless


def fmod(x: Expression, y: Expression) -> Expression:
    size, period = abs(x), abs(y)
    # While it counts in ones, the rounded quotient is right or one too large, and the rest is exact.
    count = trunc(size / period)
    rest = fused_multiply_add(-count, period, size)
    rest = where(size < period, size, where(rest < 0, rest + period, rest))
    return unless(count >= 2.0**53, copysign(rest, x), lambda: library("fmod", x, y))


def _wraps(rest: Expression, y: Expression) -> Expression:
    return (rest != 0) & ((rest < 0) ^ (y < 0))


def remainder(x: Expression, y: Expression) -> Expression:
    rest = apply("fmod", x, y)
    return copysign(where(_wraps(rest, y), rest + y, rest), y)


def floor_divide(x: Expression, y: Expression) -> Expression:
    rest = apply("fmod", x, y)
    count = (x - rest) / y
    count = where(_wraps(rest, y), count - 1, count)
    # The count is whole but for rounding. NumPy breaks a tie downward, where rint would go to even.
    nearest = where(count - floor(count) > 0.5, floor(count) + 1, floor(count))
    return where(y == 0, x / y, copysign(nearest, x / y))
