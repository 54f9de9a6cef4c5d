"""The logarithm of a formula's magnitude, in a form that keeps its slopes where the formula underflows."""

import math
from collections.abc import Callable

from ergode.engine import graph
from ergode.engine.expression import FLOAT, Expression, cast, where
from ergode.engine.functions import exp, log, log1p

# From here on, erfc is its asymptote to 0.1%, and soon underflows.
_FAR_IN_ERFC = 25.0


def log_size(root: Expression) -> Expression:
    sizes: dict[Expression, Expression] = {}

    def size(each: Expression) -> Expression:
        return sizes[each] if each in sizes else log(abs(cast(each, FLOAT)))

    for each in graph.walk([root]):
        if each.arguments and (found := _from_parts(each, size)) is not None:
            sizes[each] = found
    return size(root)


def _from_parts(each: Expression, size: Callable[[Expression], Expression]) -> Expression | None:
    first, last = each.arguments[0], each.arguments[-1]
    match each.operation:
        case "exp":
            return first
        case "exp2":
            return first * math.log(2)
        case "cosh":
            return abs(first) + log1p(exp(-2 * abs(first))) - math.log(2)
        case "erfc":
            return where(first > _FAR_IN_ERFC, -first * first - log(first * math.sqrt(math.pi)), log(each))
        case "power":
            return where(last == 0, 0.0, last * size(first))
        case "multiply":
            return size(first) + size(last)
        case "divide":
            return size(first) - size(last)
        case "negative":
            return size(first)
    return None
