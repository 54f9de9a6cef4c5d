"""Decide from its form whether an expression always gives a whole number."""

from collections.abc import Collection

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import FLOAT, Expression

_ALWAYS = frozenset({"floor", "ceil", "trunc", "rint", "floor_divide", "cast"})
_PRESERVING = frozenset(
    "add subtract multiply multiply_add negative absolute remainder fmod where gamma".split()
)


def is_whole(root: Expression, whole: Collection[str], known: dict[Expression, bool] | None = None) -> bool:
    """`whole` names the symbols and arrays that hold whole numbers. NaN, which is a fault, does not count.

    `known` keeps the answers from one call to the next, for the same `whole`.
    """
    found = {} if known is None else known
    for each in () if root in found else graph.walk([root], found):
        if each.kind is not FLOAT or each.operation in _ALWAYS:
            found[each] = True
        elif each.operation in _PRESERVING:
            found[each] = all(found[argument] for argument in each.arguments)
        elif each.operation == "constant":
            found[each] = each.payload.is_integer() or each.payload != each.payload
        elif each.operation in ("symbol", "element"):
            found[each] = each.payload.removesuffix("[]") in whole
        elif each.operation == "captured":
            found[each] = bool((each.payload.array == each.payload.array.round()).all())
        else:
            found[each] = each.operation == "draw" and distribution_of(each).is_whole
    return found[root]
