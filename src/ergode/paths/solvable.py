"""Recognise, from a model's expressions, the variables whose transition laws are known.

Only the form of an expression counts, never its value at some points, so a match holds for all parameters.
"""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ergode.engine import graph
from ergode.engine.expression import Expression, cast, symbol, where
from ergode.engine.functions import maximum, sqrt
from ergode.formulas.equations import Equations
from ergode.formulas.parts import NonNegative

# A sum of powers of one symbol, as the coefficient of each power.
Powers = dict[float, Expression]


class UnsolvableError(Exception):
    """Its text says why, and follows the word "since"."""


class Family(enum.Enum):
    LINEAR = "dx = (level + slope x) dt + factor dW, and jumps that do not depend on x"
    GEOMETRIC = "dx = slope x dt + factor x dW, and jumps in proportion to x"
    ROOT = "dx = (level + slope x) dt + factor sqrt(x) dW"
    BRIDGE = "dx = (level - x) / (horizon - t) dt + factor dW"


@dataclass(frozen=True, eq=False)
class Solvable:
    """One variable's equation. Its coefficients do not change along a path."""

    family: Family
    level: Expression
    slope: Expression
    factors: Mapping[int, Expression]
    horizon: Expression = field(default_factory=lambda: cast(0.0))


def powers_of(root: Expression, name: str, moving: Collection[str]) -> Powers | None:
    """The expression in powers of `name`, if it is such a sum and no coefficient holds a `moving` symbol."""
    found: dict[Expression, Powers | None] = {}
    fixed: set[Expression] = set()
    for each in graph.walk([root]):
        if each.operation == "symbol" and each.payload in moving:
            found[each] = {1: cast(1.0)} if each.payload == name else None
        elif all(argument in fixed for argument in each.arguments):
            fixed.add(each)
            found[each] = {} if each.equals(0) else {0: each}
        else:
            found[each] = _combined(each, [found[argument] for argument in each.arguments], name, fixed)
    return found[root]


def _combined(
    each: Expression, given: list[Powers | None], name: str, fixed: set[Expression]
) -> Powers | None:
    variable, zero = symbol(name), cast(0.0)
    # Guards against a negative value change nothing for a variable that never has one.
    if each.operation == "sqrt" and any(
        each.arguments[0] is a for a in (abs(variable), maximum(variable, 0.0))
    ):
        return {0.5: cast(1.0)}
    parts = [part for part in given if part is not None]
    if len(parts) < len(given):
        return None
    match each.operation, parts:
        case "add", [first, second]:
            return _sum(first, second)
        case "subtract", [first, second]:
            return _sum(first, {power: -value for power, value in second.items()})
        case "negative", [first]:
            return {power: -value for power, value in first.items()}
        case "multiply", [first, second] if each.arguments[0] in fixed or each.arguments[1] in fixed:
            scale, scaled = (first, second) if each.arguments[0] in fixed else (second, first)
            return {power: scale[0] * value for power, value in scaled.items()} if scale else {}
        case "divide", [first, _] if each.arguments[1] in fixed:
            return {power: value / each.arguments[1] for power, value in first.items()}
        case "sqrt", [first] if first.keys() == {1}:
            return {0.5: sqrt(first[1])}
        case "where", [_, first, second] if each.arguments[0] in fixed:
            return {
                power: where(each.arguments[0], first.get(power, zero), second.get(power, zero))
                for power in {**first, **second}
            }
    return None


def _sum(first: Powers, second: Powers) -> Powers:
    return {power: first.get(power, 0.0) + second.get(power, cast(0.0)) for power in {**first, **second}}


def recognise(equations: Equations) -> dict[str, Solvable]:
    """The equation of every variable that moves, or `UnsolvableError`."""
    if equations.events:
        raise UnsolvableError("it has events")
    changed = {*equations.flowing, *(name for name, _ in equations.updates)}
    moving = {*changed, "t"}
    for jump in equations.jumps:
        if not moving.isdisjoint(graph.symbols_in(jump.rate.expression)):
            raise UnsolvableError(f"the rate of {jump.label} changes along a path")
    found = {name: _solvable(equations, name, moving) for name in equations.names if name in changed}
    for name in found.keys() & equations.walls.keys():
        positive = found[name].family in (Family.GEOMETRIC, Family.ROOT)
        if not (positive and equations.walls[name].kind is NonNegative):
            raise UnsolvableError(f"{name!r} has a domain that it could leave")
    _require_shared_clocks(equations, found)
    return found


def _solvable(equations: Equations, name: str, moving: set[str]) -> Solvable:
    unknown = UnsolvableError(f"the equation of {name!r} has no known transition law")

    def expanded(root: Expression) -> Powers:
        if (powers := powers_of(root, name, moving)) is None:
            raise unknown
        return powers

    zero = cast(0.0)
    noises = {source: expanded(factor) for source, factor in equations.noise.factors.get(name, {}).items()}
    changes = [expanded(term.expression) for changed, term in equations.updates if changed == name]
    orders = {power for each in (*noises.values(), *changes) for power in each}
    if len(orders) > 1:
        raise unknown
    order = max(orders, default=0)
    factors = {source: each[order] for source, each in noises.items() if each}
    if order == 0 and not changes and (ends := _bridge(equations.drift.get(name, zero), name, moving)):
        return Solvable(Family.BRIDGE, ends[0], zero, factors, ends[1])
    drift = expanded(equations.drift.get(name, zero))
    if not drift.keys() <= ({1} if order == 1 else {0, 1}) or (order == 0.5 and changes):
        raise unknown
    family = {0: Family.LINEAR, 0.5: Family.ROOT, 1: Family.GEOMETRIC}[order]
    return Solvable(family, drift.get(0, zero), drift.get(1, zero), factors)


def _bridge(drift: Expression, name: str, moving: set[str]) -> tuple[Expression, Expression] | None:
    """The level and the horizon, if the drift is (level - x) / (horizon - t)."""
    negated = drift.operation == "negative"
    quotient = drift.arguments[0] if negated else drift
    if quotient.operation != "divide":
        return None
    above = powers_of(-quotient.arguments[0] if negated else quotient.arguments[0], name, moving)
    below = powers_of(quotient.arguments[1], "t", moving)
    if not above or not below or 0.5 in {*above, *below} or 1 not in above or above[1] is not below.get(1):
        return None
    if not above[1].is_constant or not 0 < abs(above[1].payload) < float("inf"):
        return None
    return above.get(0, 0.0) / -above[1], below.get(0, 0.0) / -above[1]


def _require_shared_clocks(equations: Equations, found: Mapping[str, Solvable]) -> None:
    """Variables may share noise only if each weighs it over time in the same way."""
    mixed = set(equations.noise.mixed)
    users: dict[int | None, tuple[str, tuple[object, ...]]] = {}
    for name, each in found.items():
        clock: tuple[object, ...] = {
            Family.LINEAR: (id(each.slope),) * (not each.slope.equals(0)),
            Family.GEOMETRIC: (),
            Family.ROOT: (name,),
            Family.BRIDGE: (Family.BRIDGE, id(each.horizon)),
        }[each.family]
        for source in each.factors:
            other, its_clock = users.setdefault(None if source in mixed else source, (name, clock))
            if its_clock != clock:
                raise UnsolvableError(f"{other!r} and {name!r} have related noises but unlike equations")
