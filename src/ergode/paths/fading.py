"""Read from formulas how a noise fades out at a wall, and whether a result depends on the law there."""

import functools
import math
from collections.abc import Iterable

from ergode.engine import graph
from ergode.engine.expression import Expression, cast
from ergode.engine.functions import maximum, minimum, total
from ergode.formulas.walls import is_zero

# These magnify no small distance from a wall, so their means follow those that truncation keeps.
_GENTLE = frozenset({"add", "subtract", "multiply", "multiply_add", "negative", "absolute"})


def vanishes(formula: Expression, name: str, wall: Expression) -> bool:
    return is_zero(graph.substitute([formula], {name: wall})[0])


def power_at(factors: Iterable[Expression], name: str, wall: Expression) -> Expression:
    """The power of the distance from the wall with which the slowest of these factors fades out."""
    factors, powers = list(factors), dict[Expression, Expression]()
    nodes = list(graph.walk(factors))
    for each, at_wall in zip(nodes, graph.substitute(nodes, {name: wall}), strict=True):
        if is_zero(at_wall):
            powers[each] = _power(each, powers)
    return functools.reduce(minimum, (powers.get(each, cast(0.0)) for each in factors))


def _power(each: Expression, powers: dict[Expression, Expression]) -> Expression:
    """`powers` has the parts that vanish. A zero that none of them explains, as of `1 - x`, is simple."""
    parts = each.arguments[1:] if each.operation == "where" else each.arguments
    known = [powers[part] for part in parts if part in powers]
    if each.is_constant:
        return cast(math.inf)
    if not known:
        return cast(1.0)
    if each.operation == "sqrt":
        return known[0] * 0.5
    if each.operation == "power":
        return known[0] * parts[1]
    if each.operation == "multiply":
        return total(known)
    if each.operation == "divide":
        return known[0] - total(known[1:])
    return functools.reduce(minimum, known)


def switches(formulas: Iterable[Expression], name: str) -> bool:
    """Whether a test of this variable picks between formulas, other than for a maximum or a minimum."""
    choices = (
        each for each in graph.walk(graph.rewrite(formulas, _without_kink)) if each.operation == "where"
    )
    return name in graph.symbols_in(*(each.arguments[0] for each in choices))


def looks_closely(formulas: Iterable[Expression], names: Iterable[str]) -> bool:
    """Whether the formulas might tell one of these variables at its wall from one just beside it."""
    parts = (part for each in graph.walk(graph.rewrite(formulas, _without_kink)) for part in _magnified(each))
    return not graph.symbols_in(*parts).isdisjoint(names)


def _without_kink(each: Expression) -> Expression | None:
    """A maximum or a minimum holds a comparison, but is no steeper than its two sides together."""
    if each.operation != "where":
        return None
    _, chosen, otherwise = each.arguments
    is_kink = any(each is extreme(otherwise, chosen) for extreme in (maximum, minimum))
    return chosen + otherwise if is_kink else None


def _magnified(each: Expression) -> tuple[Expression, ...]:
    if each.operation == "divide":
        return each.arguments[1:]
    return () if each.operation in _GENTLE else each.arguments
