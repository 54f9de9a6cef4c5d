"""Variables that move in decimal steps, where ten additions of 0.1 must reach 1."""

from collections.abc import Collection, Iterable

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import FLOAT, Expression, apply, rebuild
from ergode.engine.operations import COMPARISONS
from ergode.formulas.equations import Equations

_SUDDEN = frozenset({*COMPARISONS, "floor", "ceil", "trunc"})


def _size(value: Expression, depth: int = 3) -> Expression:
    """What its rounding error is relative to: for a sum, the terms, since they may cancel."""
    if value.operation == "snap":
        return value.arguments[1]
    if not depth or value.operation not in ("add", "subtract", "negative", "absolute"):
        return abs(value)
    first, *rest = (_size(each, depth - 1) for each in value.arguments)
    return sum(rest, first)


def snapped(value: Expression, source: Expression | None = None) -> Expression:
    """The short decimal that it stands for, if any. `source` is the sum that it was folded from."""
    if value.kind is not FLOAT or value.operation == "snap":
        return value
    return apply("snap", value, _size(value if source is None else source))


class Decimals:
    """Paths and equations both snap the variables in `names` at each change, and what they are compared with.

    Those are the real ones that hop from point to point by jumps and events, and meet a threshold or a wall.
    A step in discrete time is left as Python would compute it, since a map may magnify the last digit.
    """

    def __init__(self, equations: Equations, counts: Collection[str], until: Iterable[Expression]) -> None:
        self._gradual = {"t", *equations.flowing}
        self.names = {
            name
            for name, term in (equations.updates if equations.jumps or equations.events else ())
            if not (name in counts or name in self._gradual or self._is_gradual(term.expression))
        }
        if self.names:
            terms = [
                *equations.lets.values(),
                *equations.conditions,
                *(each for _, each in equations.updates),
            ]
            nodes = graph.walk([*equations.dynamics, *until, *(term.expression for term in terms)])
            compared = graph.symbols_in(*(each for each in nodes if each.operation in _SUDDEN))
            self.names &= {*compared, *equations.walls}
        self.walls = {
            name: each.bound(snapped) if name in self.names else each
            for name, each in equations.walls.items()
        }

    def _is_gradual(self, formula: Expression) -> bool:
        draws = (distribution_of(each) for each in graph.walk([formula]) if each.operation == "draw")
        return bool(graph.symbols_in(formula) & self._gradual) or not all(each.is_whole for each in draws)

    def snapped(self, name: str, value: Expression, source: Expression | None = None) -> Expression:
        return snapped(value, source) if name in self.names else value

    def comparable(self, formulas: Iterable[Expression]) -> list[Expression]:
        """With both sides of their comparisons snapped: 3*0.1 is a little over 0.3."""
        return graph.rewrite(formulas, self._comparable) if self.names else list(formulas)

    def _comparable(self, each: Expression) -> Expression | None:
        used = graph.symbols_in(each) if each.operation in _SUDDEN else set()
        if used.isdisjoint(self.names) or not used.isdisjoint(self._gradual):
            return None
        sides = (
            side if side.operation == "symbol" and side.payload in self.names else snapped(side)
            for side in each.arguments
        )
        return rebuild(each, tuple(sides))
