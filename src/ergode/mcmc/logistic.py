"""Logarithms of the logistic function, rewritten so that they neither overflow nor round to log(0).

As users write them, they put a wall into the target where the odds pass exp(709), or even exp(37). That cuts
off a heavy tail, and makes a regression on separated data look proper.
"""

from ergode.engine import graph
from ergode.engine.expression import Expression, node, where
from ergode.engine.functions import exp, log, minimum
from ergode.engine.sums import Loop

# Beyond this, 1 + exp(x) is exp(x) to the last bit.
_SATURATED = 40.0


def steadied(root: Expression) -> Expression:
    return graph.rewrite([root], _rule)[0]


def _rule(each: Expression) -> Expression | None:
    if each.operation == "sum":
        loop = Loop(graph.rewrite(each.payload.terms, _rule), each.payload.length)
        return node("sum", each.arguments, each.kind, loop)
    if each.operation not in ("log", "log1p"):
        return None
    inner = each.arguments[0] if each.operation == "log" else 1 + each.arguments[0]
    if (power := _exponent(inner)) is not None:
        return _softplus(power)
    if (odds := _log_odds(inner)) is not None:
        return where(odds > _SATURATED, 0.0, odds - _softplus(odds))
    if (taken := _taken_from_one(inner)) is not None and (odds := _log_odds(taken)) is not None:
        return -_softplus(odds)
    return None


def _softplus(x: Expression) -> Expression:
    return where(x > _SATURATED, x, log(1 + exp(minimum(x, _SATURATED))))


def _added_to_one(each: Expression, operation: str) -> Expression | None:
    """The x of `1 + operation(x)`."""
    if each.operation == "add":
        for one, other in (each.arguments, each.arguments[::-1]):
            if one.equals(1) and other.operation == operation:
                return other.arguments[0]
    return None


def _exponent(each: Expression) -> Expression | None:
    """The x of `1 + exp(x)`."""
    return _added_to_one(each, "exp")


def _taken_from_one(each: Expression) -> Expression | None:
    """The x of `1 - x`."""
    if each.operation == "subtract" and each.arguments[0].equals(1):
        return each.arguments[1]
    return _added_to_one(each, "negative")


def _log_odds(each: Expression) -> Expression | None:
    """The x of `1 / (1 + exp(-x))`, or of `exp(x) / (1 + exp(x))`."""
    if each.operation != "divide" or (power := _exponent(each.arguments[1])) is None:
        return None
    return -power if each.arguments[0].equals(1) else power if each.arguments[0] is exp(power) else None
