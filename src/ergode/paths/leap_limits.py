"""How far a tau-leap may go, as expressions of the state.

A gauge is anything that a leap must change only by a small share: a rate, a variable that a rate depends on,
and the distance to a wall or to the level in a comparison. A jump that moves some gauge much by itself is
critical, and is never leapt over. Compare Cao, Gillespie and Petzold, "Efficient step size selection for the
tau-leaping simulation method" (2006).
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ergode.engine import graph, intervals, operations
from ergode.engine.calculus import derivative
from ergode.engine.expression import BOOL, FLOAT, Expression, cast, symbol, where
from ergode.engine.functions import all_of, any_of, floor, total
from ergode.formulas.equations import JumpRule
from ergode.formulas.timing import clock_only, switches_in
from ergode.paths.form import Form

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
        unreadable = graph.symbols_in(*filter(_is_stair, nodes))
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
        gauges = dict.fromkeys([*rates, *felt, *_levels(nodes), *self._distances()])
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


def time_bounds(roots: Sequence[Expression], variables: Iterable[str]) -> list[intervals.Bounds]:
    """From `t` to "leap end". A stair such as floor(t) is held, since no leap passes one of its steps."""
    stairs = {each for each in switches_in(roots, variables) if each.kind is FLOAT}
    held = graph.rewrite(
        roots, lambda each: graph.substitute([each], {"t": symbol("now")})[0] if each in stairs else None
    )
    found = intervals.bounds(held, "t", symbol("t"), symbol("leap end"))
    ends = graph.substitute([end for pair in found for end in pair], {"now": symbol("t")})
    return list(zip(ends[::2], ends[1::2], strict=True))


def averaging_error(rate: Expression, variables: Sequence[str]) -> Expression:
    """A bound on the error in the rate's mean from `t` to "leap end", as a leap's Simpson rule takes it.

    The rule is exact for parabolas, so by Peano's theorem only the range of the second derivative counts.
    Where that is unknown, as across a kink, the range of the rate itself must do.
    """
    if "t" not in graph.symbols_in(rate):
        return cast(0.0)
    low, high = time_bounds([rate], variables)[0]
    try:
        least, most = time_bounds([derivative(derivative(rate, "t"), "t")], variables)[0]
        kinked = _may_kink(rate, variables)
    except intervals.UnboundedError:
        return high - low
    length = symbol("leap end") - symbol("t")
    error = (most - least) * (length * length / 162)
    return where(~kinked & (error < high - low), error, high - low)


def _may_kink(rate: Expression, variables: Sequence[str]) -> Expression:
    """Whether it may do so within the leap. Switches that time alone decides lie between leaps."""
    turns = [each.arguments[0] < 0 for each in clock_only([rate], ()) if each.operation == "absolute"]
    scheduled = set(switches_in([rate], variables))
    turns += [each for each in switches_in([rate], ()) if each not in scheduled]
    return any_of(low != high for low, high in time_bounds(turns, variables))


def _is_stair(each: Expression) -> bool:
    return each.operation in _STAIRS or (each.operation == "cast" and each.arguments[0].kind is not BOOL)


def _levels(nodes: Iterable[Expression]) -> Iterator[Expression]:
    for each in nodes:
        if each.operation in operations.COMPARISONS and len({*each.arguments}) > 1:
            yield cast(each.arguments[0], FLOAT) - each.arguments[1]
