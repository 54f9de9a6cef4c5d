"""What is known of the nodes in a scope's formulas. Each node is looked at once, however many share it."""

import math
from collections.abc import Iterable

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import BOOL, FLOAT, Expression, cast, where
from ergode.engine.functions import any_of, isfinite, isnan
from ergode.engine.intervals import extreme_of
from ergode.engine.operations import COMPARISONS

# These can make NaN out of finite numbers. The second kind cannot, given a fixed divisor.
_PARTIAL = frozenset("sqrt log log2 log10 log1p power arcsin arccos arccosh arctanh gamma output sum".split())
_DIVIDING = frozenset({"divide", "floor_divide", "remainder", "fmod"})
_NEVER = cast(False)


def _is_nan(each: Expression) -> bool:
    return each.is_constant and each.payload != each.payload


class Survey:
    """`parameters` are the symbols that never change. To divide by them is taken to be safe."""

    def __init__(self, parameters: Iterable[Expression] = ()) -> None:
        self._fixed = set(parameters)
        self._random: set[Expression] = set()
        self._undecided: dict[Expression, Expression] = {}
        self._undefined: dict[Expression, Expression] = {}

    def has_draws(self, roots: list[Expression]) -> bool:
        self._visit(roots)
        return not self._random.isdisjoint(roots)

    def undecided(self, roots: list[Expression]) -> Expression:
        """Where one of the values depends on a comparison with NaN, which would otherwise pass for false."""
        self._visit(roots)
        return _either(self._undecided[root] for root in roots)

    def settle(self, checked: list[Expression], is_random: bool) -> None:
        """These are NaN wherever their formula fails. A check of their checks would grow along a chain."""
        for each in checked:
            self._undecided[each], self._undefined[each] = _NEVER, isnan(each)
        self._random.update(checked if is_random else ())

    def _visit(self, roots: list[Expression]) -> None:
        for each in graph.walk(roots, self._undecided):
            if each.operation == "draw" or not self._random.isdisjoint(each.arguments):
                self._random.add(each)
            elif each.is_constant or (each.arguments and self._fixed.issuperset(each.arguments)):
                self._fixed.add(each)
            self._undecided[each] = self._doubt(each)

    def _doubt(self, each: Expression) -> Expression:
        doubts = [self._undecided[argument] for argument in each.arguments]
        if each.operation in COMPARISONS and not _tests_finiteness(*each.arguments):
            doubts += map(self._where_undefined, each.arguments)
        if (anywhere := _either(doubts)) is _NEVER:
            return _NEVER
        if each.operation == "where":
            return _doubt_of_choice(each, *doubts)
        if each.operation == "multiply" or (each.operation in ("and", "or") and each.kind is BOOL):
            # One side can settle the result alone, as in (n > 0) & (k/n > 1).
            first, second = (cast(side, BOOL) for side in each.arguments)
            first, second = (~first, ~second) if each.operation == "or" else (first, second)
            return (doubts[0] & (doubts[1] | second)) | (doubts[1] & first)
        return anywhere

    def _where_undefined(self, root: Expression) -> Expression:
        """Judged at the sources of NaN, so that most formulas need no test, and none tests a plain draw."""
        for each in graph.walk([root], self._undefined):
            found = [self._undefined[argument] for argument in each.arguments]
            if each.kind is not FLOAT:
                undefined = _NEVER
            elif each.operation == "draw":
                undefined = ~distribution_of(each).valid()
            elif each.operation == "where":
                undefined = where(each.arguments[0], *found[1:])
            else:
                undefined = isnan(each) if _is_nan(each) or self._is_partial(each) else _either(found)
            self._undefined[each] = undefined
        return self._undefined[root]

    def _is_partial(self, each: Expression) -> bool:
        if each.operation in _DIVIDING:
            return each.arguments[1] not in self._fixed or each.arguments[1].equals(0)
        return each.operation in _PARTIAL


def _doubt_of_choice(choice: Expression, of_test: Expression, *of_sides: Expression) -> Expression:
    """A test that cannot be decided matters only between two finite values that may differ.

    Otherwise it is a guard, as in `v if v > 0 else 0` and `-inf if not v > 0 else 1`.
    """
    test, *sides = choice.arguments
    of_taken = where(test, *of_sides)
    is_guard = any(side.is_constant and not math.isfinite(side.payload) for side in sides)
    if of_test is _NEVER or is_guard or extreme_of(choice):
        return of_taken
    gap = cast(sides[0], FLOAT) - cast(sides[1], FLOAT)
    return of_taken | (of_test & isfinite(gap) & ((gap != 0) | _either(of_sides)))


def _either(conditions: Iterable[Expression]) -> Expression:
    return any_of(possible) if (possible := [each for each in conditions if each is not _NEVER]) else _NEVER


def _tests_finiteness(first: Expression, second: Expression) -> bool:
    return first is second or any(each.is_constant and math.isinf(each.payload) for each in (first, second))
