"""Bounds on an expression while one symbol ranges over an interval.

The bounds are expressions too, so NumPy can evaluate them and a kernel can compile them. They may be
loose, and tighten as the interval shrinks. A condition's bounds are "surely true" and "possibly true".
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from ergode.engine import graph
from ergode.engine.expression import BOOL, FLOAT, Expression, apply, cast, rebuild, where
from ergode.engine.functions import floor, isnan, maximum, minimum

Bounds = tuple[Expression, Expression]

_RISING = frozenset(
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p floor ceil trunc rint arcsin arctan sinh tanh arcsinh "
    "arccosh arctanh erf".split()
)
_FROM_ZERO = frozenset({"sqrt", "log", "log2", "log10"})
_FALLING = frozenset({"negative", "not", "arccos", "erfc"})


class UnboundedError(Exception):
    """The expression holds an operation whose range is not known."""


def _hull(*values: Expression) -> Bounds:
    distinct = list(dict.fromkeys(values))
    return functools.reduce(minimum, distinct), functools.reduce(maximum, distinct)


def _unless(condition: Expression, bounds: Bounds) -> Bounds:
    return where(condition, -math.inf, bounds[0]), where(condition, math.inf, bounds[1])


def _magnitude(a: Bounds) -> Bounds:
    return maximum(maximum(a[0], -a[1]), 0.0), maximum(-a[0], a[1])


def _product(a: Bounds, b: Bounds) -> Bounds:
    return _hull(*(where((x == 0) | (y == 0), 0.0, x * y) for x in a for y in b))


def _quotient(a: Bounds, b: Bounds) -> Bounds:
    corners = _hull(*(x / y for x in a for y in b))
    return corners if b[0] is b[1] else _unless((b[0] <= 0) & (b[1] >= 0), corners)


def _wave(name: str, crest: float, a: Bounds) -> Bounds:
    def passes(phase: float) -> Expression:
        return floor((a[0] - phase) / math.tau) != floor((a[1] - phase) / math.tau)

    low, high = _hull(apply(name, a[0]), apply(name, a[1]))
    return where(passes(crest + math.pi), -1.0, low), where(passes(crest), 1.0, high)


def _power(a: Bounds, b: Bounds) -> Bounds:
    # Over a base of one sign the extremes lie at corners. Across 0, they may also lie at 0.
    nearest_zero = minimum(maximum(a[0], 0.0), a[1])
    lowest = where(isnan(a[0] ** b[0]), nearest_zero, a[0])
    corners = _hull(*(x**y for x in (lowest, nearest_zero, a[1]) for y in b))
    return _unless((a[0] < 0) & (a[1] >= 0) & (b[0] < 0), corners)


def _remainder(name: str, a: Bounds, b: Bounds) -> Bounds:
    if b[0] is not b[1]:
        raise UnboundedError
    low, high, period = apply(name, a[0], b[0]), apply(name, a[1], b[0]), abs(b[0])
    wraps = (high < low) | (a[1] - a[0] > period / 2)
    least = minimum(b[0], 0.0) if name == "remainder" else where(a[0] < 0, -period, 0.0)
    return where(wraps, least, low), where(wraps, period, high)


def _choice(condition: Bounds, chosen: Bounds, otherwise: Bounds) -> Bounds:
    surely, possibly = condition
    if chosen[0].kind is BOOL:
        low, high = chosen[0] & otherwise[0], chosen[1] | otherwise[1]
    else:
        low, high = minimum(chosen[0], otherwise[0]), maximum(chosen[1], otherwise[1])
    return (
        where(surely, chosen[0], where(possibly, low, otherwise[0])),
        where(surely, chosen[1], where(possibly, high, otherwise[1])),
    )


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return (a[0] == b[1]) & (a[1] == b[0]), (a[0] <= b[1]) & (b[0] <= a[1])


def _opposite(a: Bounds) -> Bounds:
    return ~a[1], ~a[0]


def _sum(a: Bounds, b: Bounds) -> Bounds:
    return a[0] + b[0], a[1] + b[1]


_RULES: dict[str, Callable[..., Bounds]] = {
    "add": _sum,
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "multiply": _product,
    "multiply_add": lambda a, b, c: _sum(_product(a, b), c),
    "divide": _quotient,
    "floor_divide": lambda a, b: (floor(_quotient(a, b)[0]), floor(_quotient(a, b)[1])),
    "power": _power,
    "absolute": _magnitude,
    "cosh": lambda a: (apply("cosh", _magnitude(a)[0]), apply("cosh", _magnitude(a)[1])),
    "sin": functools.partial(_wave, "sin", math.pi / 2),
    "cos": functools.partial(_wave, "cos", 0.0),
    "remainder": functools.partial(_remainder, "remainder"),
    "fmod": functools.partial(_remainder, "fmod"),
    "less": lambda a, b: (a[1] < b[0], a[0] < b[1]),
    "less_equal": lambda a, b: (a[1] <= b[0], a[0] <= b[1]),
    "equal": _equal,
    "not_equal": lambda a, b: _opposite(_equal(a, b)),
    "and": lambda a, b: (a[0] & b[0], a[1] & b[1]),
    "or": lambda a, b: (a[0] | b[0], a[1] | b[1]),
    "where": _choice,
}


def extreme_of(each: Expression) -> tuple[Callable[..., Expression], Expression, Expression] | None:
    """Recognise `maximum` and `minimum`, whose bounds as a mere choice would straddle the kink."""
    if each.operation == "where" and each.kind is FLOAT:
        _, second, first = each.arguments
        for function in (maximum, minimum):
            if function(first, second) is each:
                return function, first, second
    return None


def _bounds_of(each: Expression, known: dict[Expression, Bounds]) -> Bounds:
    operation, given = each.operation, [known[argument] for argument in each.arguments]
    if extreme := extreme_of(each):
        function, first, second = extreme
        return function(known[first][0], known[second][0]), function(known[first][1], known[second][1])
    if operation in ("multiply", "not_equal") and each.arguments[0] is each.arguments[1]:
        low, high = _magnitude(given[0])
        return (low * low, high * high) if operation == "multiply" else (cast(False), cast(False))
    if operation in _RISING or operation in _FALLING or operation == "cast":
        low, high = given[0][::-1] if operation in _FALLING else given[0]
        if operation in _FROM_ZERO:  # A loose bound may reach below 0 where the argument never does.
            low = maximum(low, 0.0)
        return rebuild(each, (low,)), rebuild(each, (high,))
    if operation not in _RULES:
        raise UnboundedError
    return _RULES[operation](*given)


def bounds(roots: Iterable[Expression], name: str, low: Any, high: Any) -> list[Bounds]:
    """The least and greatest value of each root while the symbol `name` lies from `low` to `high`."""
    roots = list(roots)
    known: dict[Expression, Bounds] = {}
    moving: set[Expression] = set()
    for each in graph.walk(roots):
        if each.operation == "symbol" and each.payload == name:
            known[each] = cast(low, FLOAT), cast(high, FLOAT)
        elif any(argument in moving for argument in each.arguments):
            known[each] = _bounds_of(each, known)
        else:
            known[each] = each, each
            continue
        moving.add(each)
    return [known[root] for root in roots]
