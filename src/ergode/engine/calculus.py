"""Derivatives of expressions."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ergode.engine import functions
from ergode.engine.expression import FLOAT, Expression, apply, cast, rebuild, where
from ergode.engine.functions import cos, exp, log, sin, sqrt
from ergode.engine.graph import walk

# Balances truncation and rounding in a central difference.
_RELATIVE_STEP = 6e-6
_LEAST_STEP = 3e-8

# The partial derivatives, from the result and the arguments. None stands for an exact zero.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda _, a, b: (1, 1),
    "subtract": lambda _, a, b: (1, -1),
    "negative": lambda _, a: (-1,),
    "multiply": lambda _, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b, -y / b),
    "multiply_add": lambda _, a, b, c: (b, a, 1),
    "fused_multiply_add": lambda _, a, b, c: (b, a, 1),
    "snap": lambda _, a, size: (1, None),
    "remainder": lambda _, a, b: (1, -(a // b)),
    "fmod": lambda _, a, b: (1, -functions.trunc(a / b)),
    "absolute": lambda _, a: (functions.sign(a),),
    "copysign": lambda y, a, b: (functions.sign(a) * functions.sign(y), None),
    "sqrt": lambda y, a: (0.5 / y,),
    "cbrt": lambda y, a: (1 / (3 * y * y),),
    "power": lambda y, a, b: (b * a ** (b - 1), where(y == 0, 0.0, y * log(a))),
    "hypot": lambda y, a, b: (a / y, b / y),
    "exp": lambda y, a: (y,),
    "exp2": lambda y, a: (y * math.log(2),),
    "expm1": lambda y, a: (exp(a),),
    "log": lambda _, a: (1 / a,),
    "log2": lambda _, a: (1 / (a * math.log(2)),),
    "log10": lambda _, a: (1 / (a * math.log(10)),),
    "log1p": lambda _, a: (1 / (1 + a),),
    "sin": lambda _, a: (cos(a),),
    "cos": lambda _, a: (-sin(a),),
    "tan": lambda y, a: (1 + y * y,),
    "arcsin": lambda _, a: (1 / sqrt(1 - a * a),),
    "arccos": lambda _, a: (-1 / sqrt(1 - a * a),),
    "arctan": lambda _, a: (1 / (1 + a * a),),
    "arctan2": lambda _, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "sinh": lambda _, a: (apply("cosh", a),),
    "cosh": lambda _, a: (apply("sinh", a),),
    "tanh": lambda y, a: (1 - y * y,),
    "arcsinh": lambda _, a: (1 / sqrt(a * a + 1),),
    "arccosh": lambda _, a: (1 / sqrt(a * a - 1),),
    "arctanh": lambda _, a: (1 / (1 - a * a),),
    "erf": lambda _, a: (exp(-a * a) * (2 / math.sqrt(math.pi)),),
    "erfc": lambda _, a: (exp(-a * a) * (-2 / math.sqrt(math.pi)),),
}
# Finite where their slope is not. An argument that stands still there, as a clipped one does, moves nothing.
_STEEP = frozenset({"sqrt", "cbrt", "power", "hypot", "arcsin", "arccos", "arccosh"})
_FLAT = frozenset({"floor", "ceil", "trunc", "rint", "floor_divide", "cast", "element", "call"})


def derivatives(roots: Iterable[Expression], direction: Mapping[str, Any]) -> list[Expression]:
    """The rate of change of each root while each named symbol moves at the given rate.

    A root that does not depend on them gives the constant 0. Steps count as flat, and functions with no
    known derivative are differenced.
    """
    roots = list(roots)
    rates: dict[Expression, Expression] = {}
    for each in walk(roots):
        rate = _rate(each, rates, direction) if each.kind is FLOAT else None
        if rate is not None and not rate.equals(0):
            rates[each] = rate
    return [rates.get(root, cast(0.0)) for root in roots]


def derivative(root: Expression, name: str) -> Expression:
    return derivatives([root], {name: 1.0})[0]


def _rate(each: Expression, rates: dict[Expression, Expression], direction: Mapping[str, Any]) -> Any:
    if each.operation == "symbol":
        return cast(direction.get(each.payload, 0.0), FLOAT)
    arguments = each.arguments[0].arguments if each.operation == "output" else each.arguments
    if each.operation in _FLAT or not any(argument in rates for argument in arguments):
        return None
    if each.operation == "where":
        return where(arguments[0], rates.get(arguments[1], 0.0), rates.get(arguments[2], 0.0))
    known = _PARTIALS[each.operation](each, *arguments) if each.operation in _PARTIALS else None
    terms = []
    for position, argument in enumerate(arguments):
        if argument in rates:
            partial = _difference(each, position) if known is None else known[position]
            if partial is not None and not cast(partial).equals(0):
                rate, term = rates[argument], rates[argument] * partial
                terms.append(where(rate == 0, 0.0, term) if each.operation in _STEEP else term)
    return functions.total(terms)


def _difference(each: Expression, position: int) -> Expression:
    source = each.arguments[0] if each.operation == "output" else each
    point = source.arguments[position]

    def at(moved: Expression) -> Expression:
        result = rebuild(source, (*source.arguments[:position], moved, *source.arguments[position + 1 :]))
        return result if source is each else rebuild(each, (result,))

    # A step in proportion keeps the sign, so a function defined only above 0 is not called below it.
    outer, inner = point * (1 + _RELATIVE_STEP), point * (1 - _RELATIVE_STEP)
    rise = at(outer) - at(inner)
    # Beside 0 such a step can vanish in the rounding of the result. A fixed one, away from 0, does not.
    lost = (abs(point) < 1e-3) & (abs(rise) <= 1e-9 * abs(at(inner)))
    beyond = point + where(point < 0, -_LEAST_STEP, _LEAST_STEP)
    return where(lost, (at(beyond) - at(inner)) / (beyond - inner), rise / (outer - inner))
