"""Variables that move in decimal steps, where ten additions of 0.1 must reach 1."""

from collections.abc import Collection, Iterable

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import FLOAT, Expression, rebuild, where
from ergode.engine.functions import rint
from ergode.engine.operations import COMPARISONS
from ergode.formulas.equations import Equations

_ROUNDING = 2.0**-51
_SUDDEN = frozenset({*COMPARISONS, "floor", "ceil", "trunc"})


def _size(value: Expression, depth: int = 3) -> Expression:
    """What its rounding error is relative to: for a sum, the terms, since they may cancel."""
    if not depth or value.operation not in ("add", "subtract", "negative", "absolute"):
        return abs(value)
    first, *rest = (_size(each, depth - 1) for each in value.arguments)
    return sum(rest, first)


def snapped(value: Expression, source: Expression | None = None) -> Expression:
    """The short decimal from which the value differs only by rounding, if there is one, or else the value.

    `source` is the sum that it was folded from. Large values keep fewer places, so that the
    candidates stay far more than a rounding error apart.
    """
    size = _size(value if source is None else source)
    scale = where(size < 1e3, 1e9, 1e4)
    nearest = rint(value * scale) / scale
    return where((abs(nearest - value) <= _ROUNDING * size) & (size < 1e10), nearest, value)


def decimal_variables(
    equations: Equations, counts: Collection[str], conditions: Iterable[Expression]
) -> frozenset[str]:
    """The real variables that can hop from point to point, and that meet a threshold or a wall."""
    gradual = {"t", *equations.flowing}

    def is_gradual(each: Expression) -> bool:
        if each.operation == "draw":
            return not distribution_of(each).is_whole
        return each.operation == "symbol" and each.payload in gradual

    hopping = {
        name
        for name, term in equations.updates
        if not (name in counts or name in gradual or any(map(is_gradual, graph.walk([term.expression]))))
    }
    if not hopping:
        return frozenset()
    terms = [*equations.lets.values(), *(term for _, term in equations.updates)]
    nodes = graph.walk([*equations.dynamics, *conditions, *(term.expression for term in terms)])
    compared = graph.symbols_in(*(each for each in nodes if each.operation in _SUDDEN))
    return frozenset(hopping & {*compared, *equations.walls})


def with_snapped_thresholds(
    roots: Iterable[Expression], names: Collection[str], equations: Equations
) -> list[Expression]:
    """What such variables are compared with is snapped like them: 3*0.1 is a little over 0.3."""

    def rule(each: Expression) -> Expression | None:
        used = graph.symbols_in(each) if each.operation in _SUDDEN else set()
        if used.isdisjoint(names) or not used.isdisjoint(["t", *equations.flowing]):
            return None
        sides = (
            snapped(side)
            if side.kind is FLOAT and not (side.operation == "symbol" and side.payload in names)
            else side
            for side in each.arguments
        )
        return rebuild(each, tuple(sides))

    return graph.rewrite(roots, rule) if names else list(roots)
