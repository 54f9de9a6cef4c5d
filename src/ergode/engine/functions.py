"""Mathematical functions of expressions and plain numbers, with NumPy's names and meanings."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ergode.engine.expression import BOOL, FLOAT, Expression, apply, cast, where

# Adding this rounds to a whole number, and leaves that number in the lowest bits of the sum. Converting
# between reals and integers this way is quick even where vectors have no instruction for it.
ROUNDER = 1.5 * 2.0**52
SMALL_WHOLE = 2.0**51

sqrt = functools.partial(apply, "sqrt")
floor = functools.partial(apply, "floor")
ceil = functools.partial(apply, "ceil")
trunc = functools.partial(apply, "trunc")
rint = functools.partial(apply, "rint")
copysign = functools.partial(apply, "copysign")
exp = functools.partial(apply, "exp")
expm1 = functools.partial(apply, "expm1")
log = functools.partial(apply, "log")
log1p = functools.partial(apply, "log1p")
sin = functools.partial(apply, "sin")
cos = functools.partial(apply, "cos")
erfc = functools.partial(apply, "erfc")
gammaln = functools.partial(apply, "gammaln")
to_bits = functools.partial(apply, "to_bits")
from_bits = functools.partial(apply, "from_bits")
# a*b + c. The first is fused where the processor can; the second always, at whatever cost.
multiply_add = functools.partial(apply, "multiply_add")
fused_multiply_add = functools.partial(apply, "fused_multiply_add")


def isnan(value: Any) -> Expression:
    return apply("not_equal", value, value)


def isfinite(value: Any) -> Expression:
    return abs(cast(value, FLOAT)) < np.inf


def maximum(first: Any, second: Any) -> Expression:
    """NaN if either is."""
    first, second = _constant_last(first, second)
    return where((first < second) | isnan(second), second, first)


def minimum(first: Any, second: Any) -> Expression:
    """NaN if either is."""
    first, second = _constant_last(first, second)
    return where((second < first) | isnan(second), second, first)


def _constant_last(first: Any, second: Any) -> tuple[Expression, Expression]:
    # The test for NaN then folds away, which leaves a single instruction.
    first, second = cast(first), cast(second)
    return (second, first) if first.is_constant else (first, second)


def clip(value: Any, low: Any, high: Any) -> Expression:
    return minimum(maximum(value, low), high)


def sign(value: Any) -> Expression:
    return where(value > 0, 1.0, where(value < 0, -1.0, value))


def total(terms: Iterable[Any]) -> Expression:
    """The sum, taken in pairs, so that the additions do not wait for one another."""
    level = [cast(term, FLOAT) for term in terms] or [cast(0.0)]
    while len(level) > 1:
        level = [sum(level[at + 1 : at + 2], level[at]) for at in range(0, len(level), 2)]
    return level[0]


def any_of(conditions: Iterable[Any]) -> Expression:
    return functools.reduce(lambda a, b: a | cast(b, BOOL), conditions, cast(False))


def all_of(conditions: Iterable[Any]) -> Expression:
    return functools.reduce(lambda a, b: a & cast(b, BOOL), conditions, cast(True))


def pick(index: Any, options: Sequence[Any]) -> Expression:
    """`options[index]` without touching memory; the first option if the index is out of range."""
    chosen = cast(options[0])
    for position, option in enumerate(options[1:], start=1):
        chosen = where(index == position, option, chosen)
    return chosen


def polynomial(x: Expression, coefficients: Sequence[float]) -> Expression:
    """The sum of coefficients[k] * x**k, as even and odd halves that run side by side."""
    if len(coefficients) < 6:
        return horner(x, coefficients)
    square = x * x
    return multiply_add(horner(square, coefficients[1::2]), x, horner(square, coefficients[::2]))


def horner(x: Expression, coefficients: Sequence[float]) -> Expression:
    """The same sum in the fewest operations, each of which waits for the last."""
    result = cast(coefficients[-1], FLOAT)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def small_to_int(whole: Any) -> Expression:
    """A whole number under `SMALL_WHOLE` in size as an INT, in a quarter of the work of `cast`."""
    return to_bits(whole + ROUNDER) - to_bits(ROUNDER)
