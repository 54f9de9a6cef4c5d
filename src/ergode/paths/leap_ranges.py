"""Bounds on what rates and conditions can do within a tau-leap. Bounds, unlike samples, miss no bump.

They range over `axes`: the time, and the variables in which a formula is not plain. A leap gives values to
the symbols that `extent` names.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from ergode.engine import graph, intervals, operations
from ergode.engine.calculus import derivative
from ergode.engine.expression import BOOL, FLOAT, Expression, cast, symbol, where
from ergode.engine.functions import any_of, sqrt, total
from ergode.formulas.timing import switches_in
from ergode.paths.form import Form

# Up to this degree, a polynomial that is steady at a few points has no room for a bump between them.
_MOST_PLAIN_DEGREE = 4
_KEEPING_THE_DEGREE = frozenset({"add", "subtract", "negative", "where", "cast", "snap", "and", "or", "not"})


class Ranges:
    """`in_time` holds the least and the greatest rates at the present state, and `in_all` along all `axes`.

    `errors` are those of the rates' means over the leap, and `turns` says whether a condition may change.
    """

    def __init__(self, form: Form, rates: Sequence[Expression], movers: Collection[str]) -> None:
        variables = form.equations.variables
        own = [[*curved_in(rate, movers), *graph.symbols_in(rate) & {"t"}] for rate in rates]
        watched = [name for condition in form.watched for name in curved_in(condition, movers)]
        self.axes = sorted({*watched, *(axis for axes in own for axis in axes)})
        pairs = list(zip(rates, own, strict=True))
        self.in_time = list(zip(*_bounds(rates, ["t"], variables), strict=True))
        self.in_all = list(zip(*(_bounds([rate], axes, variables)[0] for rate, axes in pairs), strict=True))
        self.errors = [_averaging_error(rate, axes, variables) for rate, axes in pairs]
        self.turns = _may_turn(form.watched, watched, variables)


def degree(root: Expression, name: str) -> float:
    """As a polynomial in one variable, or infinite.

    Linear levels and denominators are allowed in it, since `LeapLimits` keeps leaps far from their zeros.
    """
    degrees: dict[Expression, float] = {}
    for each in graph.walk([root]):
        parts = [degrees[part] for part in each.arguments]
        if not any(parts):
            degrees[each] = each is symbol(name)
        elif each.operation == "multiply" or (each.operation == "divide" and parts[1] <= 1):
            degrees[each] = sum(parts)
        elif each.operation in operations.COMPARISONS:
            degrees[each] = 0 if max(parts) <= 1 or not _is_level(each) else math.inf
        else:
            degrees[each] = max(parts) if each.operation in _KEEPING_THE_DEGREE else math.inf
    return degrees[root]


def curved_in(root: Expression, names: Collection[str]) -> list[str]:
    """Those of the variables in which a formula may hide a feature."""
    used = sorted(name for name in graph.symbols_in(root) if name in names)
    return [name for name in used if degree(root, name) > _MOST_PLAIN_DEGREE]


def extent(axis: str) -> tuple[str, str, str]:
    """The symbols for the ends of an axis, and for the length of a usual move along it."""
    return f"least {axis}", f"most {axis}", f"move of {axis}"


def _bounds(
    roots: Sequence[Expression], axes: Iterable[str], variables: Iterable[str]
) -> list[intervals.Bounds]:
    """A stair such as floor(t) is held, since no leap passes one of its steps."""
    stairs = {each for each in switches_in(roots, variables) if each.kind is FLOAT}

    def held(each: Expression) -> Expression | None:
        if each in stairs:
            return graph.substitute([each], {"t": symbol(extent("t")[0])})[0]
        return each.arguments[0] if each.operation == "snap" else None

    # The bounds of a choice that may go either way are its two sides, so one symbol frees all the axes.
    freed = {axis: where(symbol("leap side") < 0, *map(symbol, extent(axis)[:2])) for axis in axes}
    return intervals.bounds(graph.substitute(graph.rewrite(roots, held), freed), "leap side", -1.0, 1.0)


def can_bound(root: Expression, name: str, variables: Iterable[str]) -> bool:
    try:
        _bounds([root], [name], variables)
    except intervals.UnboundedError:
        return False
    return True


def _averaging_error(rate: Expression, axes: Sequence[str], variables: Sequence[str]) -> Expression:
    """A bound on the error in the rate's mean over a leap, as its Simpson rule takes it.

    The rule is exact for parabolas, so by Peano's theorem only the range of the second derivative counts.
    The axes add up as they do across a ridge. Where that range is unknown, as across a kink, the range of
    the rate itself must do.
    """
    if not axes:
        return cast(0.0)
    low, high = _bounds([rate], axes, variables)[0]
    try:
        bends = _bounds([derivative(derivative(rate, axis), axis) for axis in axes], axes, variables)
        kinked = _may_turn([rate], axes, variables)
    except intervals.UnboundedError:
        return high - low
    moves = (symbol(extent(axis)[2]) for axis in axes)
    error = total(sqrt(most - least) * move for (least, most), move in zip(bends, moves, strict=True))
    error = error * error / 162
    return where(~kinked & (error < high - low), error, high - low)


def _may_turn(roots: Sequence[Expression], axes: Sequence[str], variables: Sequence[str]) -> Expression:
    """Whether they may switch or kink within the leap. Switches that time alone decides lie between leaps."""
    nodes, scheduled = list(graph.walk(roots)), set(switches_in(roots, variables))
    turns = [each.arguments[0] < 0 for each in nodes if each.operation == "absolute"]
    turns += [each for each in (*switches_in(roots, ()), *filter(_is_level, nodes)) if each not in scheduled]
    found = _bounds(list(dict.fromkeys(turns)), axes, variables)
    return any_of(low ^ high if low.kind is BOOL else low != high for low, high in found if low is not high)


def levels(nodes: Iterable[Expression]) -> list[Expression]:
    """What is 0 where each comparison switches."""
    return [cast(each.arguments[0], FLOAT) - each.arguments[1] for each in nodes if _is_level(each)]


def _is_level(each: Expression) -> bool:
    return each.operation in operations.COMPARISONS and len({*each.arguments}) > 1
