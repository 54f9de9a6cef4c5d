"""Coordinates in which a noise that is a power of its variable becomes even (Lamperti's transform).

Bridges are far more accurate there. For a noise x^p it is Box and Cox's (x^(1 - p) - 1) / (1 - p).
A square root may vanish at any number. If it does so at two, the coordinate is an arcsine.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.expression import Expression, cast, symbol, where
from ergode.engine.functions import exp, expm1, log, log1p, maximum, minimum, sqrt
from ergode.fitting.transitions import Leap, Moves, Part, Setting, Span
from ergode.formulas.parts import Reflecting
from ergode.formulas.walls import Walls

_BESIDE_THE_WALL = -2 + 2.0**-46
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
_OPAQUE = {"element", "call", "sum", "captured", "draw"}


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


def _branches_meet(choice: Expression, names: Sequence[str]) -> bool:
    """Whether they agree where a linear condition switches, tried for symbols of all sizes and signs."""
    test, *branches = choice.arguments
    if (
        test.operation not in ("less", "less_equal")
        or {each.operation for each in graph.walk([choice])} & _OPAQUE
    ):
        return False
    gap, symbols = test.arguments[0] - test.arguments[1], sorted(graph.symbols_in(choice))
    name = min(graph.symbols_in(gap) & {*names})
    if not (slope := derivative(gap, name)).is_constant or slope.equals(0):
        return False
    tried = np.sinh(np.random.default_rng(0).normal(0, 5, (len(symbols), 256)))
    point = dict(zip(symbols, tried, strict=True)) | {name: 0.0}
    point[name] = graph.evaluate([-gap / slope], point)[0]
    first, second = graph.evaluate(branches, point)
    return bool(np.isfinite(first).any()) and np.allclose(first, second, rtol=1e-9, atol=0, equal_nan=True)


def is_smooth(formulas: Sequence[Expression], part: Part, compares_branches: bool = False) -> bool:
    """Whether the formulas are sure to be continuous in the variables.

    Of choices, only `max` and `min` count as such, unless it `compares_branches`.
    """
    moving: set[Expression] = {symbol(name) for name in part.names}
    for each in graph.walk(formulas):
        if any(argument in moving for argument in each.arguments):
            moving.add(each)
            if each.operation == "where" and each.arguments[0] in moving:
                _, chosen, otherwise = each.arguments
                is_extreme = any(each is extreme(otherwise, chosen) for extreme in (maximum, minimum))
                if not (is_extreme or (compares_branches and _branches_meet(each, part.names))):
                    return False
            elif each.operation in _ABRUPT:
                return False
    return True


def placed(part: Part, moves: Moves, setting: Setting) -> tuple[Moves, Any]:
    """The moves in a flattened part's coordinates, and the log of the Jacobian at their ends."""
    both, jacobian = np.array([moves.start, moves.end]), 0.0
    for name, power in zip(part.powers, setting.numbers(list(part.powers.values())), strict=True):
        origin, side, top = part.spans.get(name, Span())
        values = both[:, part.names.index(name)]
        values[:] = side * (values - origin)
        if top == math.inf:
            jacobian -= power * np.log(values[1])
            values[:] = special.boxcox(values, 1 - power)
        else:
            jacobian -= np.log(values[1] * (1 - values[1] / top)) / 2
            values[:] = 2 * top**0.5 * np.arcsin(np.sqrt(values / top)) - 2
        if part.powers[name].equals(0.5):  # Rounding must not put a value on the wall, where formulas fail.
            np.maximum(values, _BESIDE_THE_WALL, out=values)
    return moves._replace(start=both[0], end=both[1]), jacobian


def _coordinate(value: Expression, power: Expression, top: float) -> Expression:
    if top < math.inf:
        return 2 * top**0.5 * np.arcsin(sqrt(value / top)) - 2
    return where(power == 1, log(value), expm1((1 - power) * log(value)) / (1 - power))


def _variable(coordinate: Expression, power: Expression, top: float) -> tuple[Expression, Expression]:
    """The variable, and its slope."""
    if top < math.inf:
        angle = (1 + coordinate / 2) / top**0.5
        root = top**0.5 * np.sin(angle)
        return root * root, root * np.cos(angle)
    if power.equals(0.5):
        root = 1 + coordinate / 2
        return root * root, root
    logarithm = where(power == 1, coordinate, log1p((1 - power) * coordinate) / (1 - power))
    return exp(logarithm), exp(power * logarithm)


def flattened(part: Part, powers: Mapping[str, Expression], spans: Mapping[str, Span]) -> Part:
    """The same process, with the named variables standing for their new coordinates."""
    values: dict[str, Any] = {}
    distances = {}
    slopes, walls = [cast(1.0)] * len(part.names), dict(part.walls)
    for name, power in powers.items():
        origin, side, top = spans.get(name, Span())
        distances[name], scale = _variable(symbol(name), power, top)
        values[name] = origin + side * distances[name] if origin or side < 0 else distances[name]
        slopes[part.names.index(name)] = side / scale
        walls.pop(name, None)
        if power.equals(0.5):  # Under a square root, its zero can be reached and left again.
            walls[name] = Walls(Reflecting, cast(-2.0), cast(math.pi * top**0.5 - 2))
    drift = graph.substitute(part.drift, values)
    covariance = [graph.substitute(row, values) for row in part.covariance]
    jumps = [
        Leap(leap.label, graph.substitute([leap.rate], values)[0], graph.substitute(leap.changes, values))
        for leap in part.jumps
    ]
    for name, power in powers.items():
        axis, (origin, side, top) = part.names.index(name), spans.get(name, Span())
        bend = power / distances[name] - (power / (top - distances[name]) if top < math.inf else 0.0)
        drift[axis] = (drift[axis] - side / 2 * bend * covariance[axis][axis]) * slopes[axis]
        for changes in (leap.changes for leap in jumps if not leap.changes[axis].equals(0)):
            changes[axis] = _coordinate(distances[name] + side * changes[axis], power, top) - symbol(name)
    covariance = [
        [each if each.equals(0) else each * (slopes[i] * slopes[j]) for j, each in enumerate(row)]
        for i, row in enumerate(covariance)
    ]
    inflows = [
        span.side * graph.substitute([own], values | {name: cast(span.origin)})[0]
        for name, own in zip(part.names, part.drift, strict=True)
        if name in part.walls and name in powers and powers[name].equals(0.5)
        for span in [spans.get(name, Span())]
    ]
    return Part(part.names, drift, covariance, jumps, walls, powers, spans, inflows=inflows)
