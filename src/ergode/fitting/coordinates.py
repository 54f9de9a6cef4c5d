"""Coordinates in which a noise that is a power of its variable becomes even (Lamperti's transform).

Bridges are far more accurate there. For a noise x^p it is Box and Cox's (x^(1 - p) - 1) / (1 - p).
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ergode.engine import graph
from ergode.engine.expression import Expression, cast, symbol, where
from ergode.engine.functions import exp, expm1, log, log1p, maximum, minimum
from ergode.fitting.transitions import Leap, Part
from ergode.formulas.parts import Reflecting
from ergode.formulas.walls import Walls

_ABRUPT = {
    "floor",
    "ceil",
    "trunc",
    "rint",
    "floor_divide",
    "remainder",
    "fmod",
    "copysign",
    "arctan2",
    "cast",
    "call",
}


def exponent_in(formula: Expression, name: str, moving: Collection[str]) -> Expression | None:
    """The constant p if the formula is the variable to the power p, times something without it."""
    variable = symbol(name)
    if name not in graph.symbols_in(formula):
        return cast(0.0)
    if any(formula is each for each in (variable, maximum(variable, 0.0))):
        return cast(1.0)
    if formula.operation not in ("multiply", "divide", "sqrt", "power", "negative", "absolute"):
        return None
    first, last = (exponent_in(formula.arguments[end], name, moving) for end in (0, -1))
    if first is None or last is None:
        return None
    if formula.operation == "power":
        return None if graph.symbols_in(formula.arguments[1]) & {*moving} else first * formula.arguments[1]
    return {"multiply": first + last, "divide": first - last, "sqrt": first / 2}.get(formula.operation, first)


def is_smooth(formulas: Sequence[Expression], part: Part) -> bool:
    """Whether the formulas are sure to be continuous in the variables."""
    moving: set[Expression] = {symbol(name) for name in part.names}
    for each in graph.walk(formulas):
        if any(argument in moving for argument in each.arguments):
            moving.add(each)
            if each.operation == "where" and each.arguments[0] in moving:
                _, chosen, otherwise = each.arguments
                if not any(each is extreme(otherwise, chosen) for extreme in (maximum, minimum)):
                    return False
            elif each.operation in _ABRUPT:
                return False
    return True


def _coordinate(value: Expression, power: Expression) -> Expression:
    return where(power == 1, log(value), expm1((1 - power) * log(value)) / (1 - power))


def _variable(coordinate: Expression, power: Expression) -> tuple[Expression, Expression]:
    """The variable, and its power."""
    if power.equals(0.5):
        root = 1 + coordinate / 2
        return root * root, root
    logarithm = where(power == 1, coordinate, log1p((1 - power) * coordinate) / (1 - power))
    return exp(logarithm), exp(power * logarithm)


def flattened(part: Part, powers: Mapping[str, Expression]) -> Part:
    """The same process, with the named variables standing for their new coordinates."""
    values: dict[str, Any] = {}
    slopes, walls = [cast(1.0)] * len(part.names), dict(part.walls)
    for name, power in powers.items():
        values[name], scale = _variable(symbol(name), power)
        slopes[part.names.index(name)] = 1 / scale
        walls.pop(name, None)
        if power.equals(0.5):  # Under a square root, 0 can be reached and left again.
            walls[name] = Walls(Reflecting, cast(-2.0), cast(math.inf))
    drift = graph.substitute(part.drift, values)
    covariance = [graph.substitute(row, values) for row in part.covariance]
    jumps = [
        Leap(leap.label, graph.substitute([leap.rate], values)[0], graph.substitute(leap.changes, values))
        for leap in part.jumps
    ]
    for name, power in powers.items():
        axis = part.names.index(name)
        drift[axis] = (drift[axis] - power / 2 * covariance[axis][axis] / values[name]) * slopes[axis]
        for changes in (leap.changes for leap in jumps if not leap.changes[axis].equals(0)):
            changes[axis] = _coordinate(values[name] + changes[axis], power) - symbol(name)
    covariance = [
        [each if each.equals(0) else each * (slopes[i] * slopes[j]) for j, each in enumerate(row)]
        for i, row in enumerate(covariance)
    ]
    return Part(part.names, drift, covariance, jumps, walls, powers)
