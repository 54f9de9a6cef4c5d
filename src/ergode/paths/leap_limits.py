"""How far a tau-leap may go, as expressions of the state.

A gauge is anything that a leap must change only by a small share: a rate, a variable that a rate depends on,
a linear denominator, and the distance to a wall or to the level in a comparison. A jump that moves some gauge
much by itself is critical, and is never leapt over. Compare Cao, Gillespie and Petzold, "Efficient step size
selection for the tau-leaping simulation method" (2006).
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping

from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.expression import BOOL, Expression, cast, symbol, where
from ergode.engine.functions import all_of, floor, total
from ergode.formulas.equations import JumpRule
from ergode.paths.form import Form
from ergode.paths.leap_ranges import can_bound, curved_in, degree, levels

# A jump is critical if fewer than this many of it could use a gauge up.
_FEWEST_FIRINGS = 20.0
# Stands for infinity, so that a flux of 0 times it is still 0.
_STEEPEST = 1e100
_STAIRS = frozenset(
    {"floor", "ceil", "trunc", "rint", "floor_divide", "remainder", "fmod", "copysign", "call"}
)


def _largest(values: Iterable[Expression]) -> Expression:
    return functools.reduce(lambda a, b: where(a > b, a, b), values, cast(0.0))


def _has_fixed_change(jump: JumpRule, moving: set[str]) -> bool:
    nodes = graph.walk(term.expression for term in jump.change.values())
    return not any(
        each.operation == "draw" or (each.operation == "symbol" and each.payload in moving) for each in nodes
    )


class LeapLimits:
    """`changes` holds, by number, the jumps that can ever be leapt over, and `leaps` whether each may now.

    `pace` is the share by which some gauge would move in unit time, if all those jumps pushed it one way.
    That also bounds the fastest rate of relaxation, so a leap that is short against it is stable.
    """

    def __init__(self, form: Form) -> None:
        self._form, jumps, variables = form, form.equations.jumps, {*form.cells}
        rates = [jump.rate.expression for jump in jumps]
        nodes = list(graph.walk([*rates, *form.watched]))
        # No slope tells how near the next stair is, or what an opaque function will do.
        unreadable = graph.symbols_in(*filter(_is_stair, nodes)) | {
            name
            for root in (*rates, *form.watched)
            for name in curved_in(root, variables)
            if not can_bound(root, name, variables)
        }
        self.changes = {
            number: {name: term.expression for name, term in jump.change.items()}
            for number, jump in enumerate(jumps)
            if unreadable.isdisjoint(jump.change) and _has_fixed_change(jump, variables | {"t"})
        }
        self.movers: dict[str, dict[int, Expression]] = {}
        for number, change in self.changes.items():
            for name, amount in change.items():
                self.movers.setdefault(name, {})[number] = amount
        felt = [symbol(name) for name in sorted(graph.symbols_in(*rates) & variables)]
        gauges = dict.fromkeys([*rates, *felt, *levels(nodes), *self._poles(nodes), *self._distances()])
        shares = [self._shares(gauge) for gauge in gauges]
        by_variable: dict[str, list[Expression]] = {name: [] for name in self.movers}
        for each in shares:
            for name, share in each.items():
                by_variable[name].append(share)
        steepest = {name: _largest(each) for name, each in by_variable.items()}
        self.leaps = {number: self._is_gentle(change, steepest) for number, change in self.changes.items()}
        flux = {
            name: total(abs(amount) * where(self.leaps[n], rates[n], 0.0) for n, amount in amounts.items())
            for name, amounts in self.movers.items()
        }
        self.pace = _largest(total(share * flux[name] for name, share in each.items()) for each in shares)

    def _poles(self, nodes: Iterable[Expression]) -> Iterator[Expression]:
        for each in (node.arguments[1] for node in nodes if node.operation == "divide"):
            if any(degree(each, name) == 1 for name in graph.symbols_in(each) & self.movers.keys()):
                yield each

    def _distances(self) -> Iterator[Expression]:
        """To each wall that some jump heads for."""
        for name, walls in self._form.equations.walls.items():
            for wall, side in ((walls.low, -1), (walls.high, 1)):
                amounts = self.movers.get(name, {}).values()
                recedes = all(amount.is_constant and amount.payload * side <= 0 for amount in amounts)
                if not (recedes or wall.equals(side * math.inf)):
                    yield symbol(name) - wall

    def _shares(self, gauge: Expression) -> dict[str, Expression]:
        """For each variable, the share of the gauge that one unit of it makes."""
        shares, inverse = {}, 1 / abs(gauge)
        for name in sorted(graph.symbols_in(gauge) & self.movers.keys()):
            slope = abs(derivative(gauge, name))
            shares[name] = where(
                slope == 0, 0.0, where(slope * inverse < _STEEPEST, slope * inverse, _STEEPEST)
            )
        return shares

    def _is_gentle(self, change: Mapping[str, Expression], steepest: Mapping[str, Expression]) -> Expression:
        # An amount that is NaN, infinite or wrongly fractional is left for the exact method to report.
        small = (abs(amount) * steepest[name] <= 1 / _FEWEST_FIRINGS for name, amount in change.items())
        whole = (floor(amount) == amount for name, amount in change.items() if name in self._form.discrete)
        return all_of([*small, *whole])


def _is_stair(each: Expression) -> bool:
    return each.operation in _STAIRS or (each.operation == "cast" and each.arguments[0].kind is not BOOL)
