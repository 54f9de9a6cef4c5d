"""Trace a function that branches, by running it once along each way through its `if` statements."""

import bisect
import math
import sys
from collections.abc import Callable
from typing import Any

from ergode.distributions import Distribution, Mixture
from ergode.engine import arrays, graph
from ergode.engine.expression import FLOAT, Expression, branch_decider, cast, refusing_look_ups
from ergode.formulas import failures
from ergode.formulas.stored import position_in, spelled_out

# Every way is computed in every lane, so beyond these a scalar function is the faster one.
_MOST_WAYS = 128
_DEEPEST_WAY = 48
_MOST_TESTS = 100_000
_LONGEST_BRANCHING_LIST = 32


class UntraceableError(TypeError):
    """The function needs actual numbers."""


class _CutShortError(UntraceableError):
    """A way has taken as many branches as it may."""


def parameters_of(distribution: Distribution) -> list[Any]:
    found: list[Any] = []

    def note(parameter: Any) -> Any:
        found.append(parameter)
        return parameter

    distribution.map(note)
    return found


def entries_in(value: Any) -> list[Any]:
    """The numbers and expressions that a formula's value consists of."""
    if isinstance(value, Expression):
        return [value]
    pieces = parameters_of(value) if isinstance(value, Distribution) else [value]
    return [entry for piece in pieces for entry in arrays.plain(piece).flat]


def map_entries(function: Callable[[Expression], Any], value: Any) -> Any:
    """Apply a function to each expression in a formula's value."""
    if isinstance(value, Distribution):
        return value.map(lambda parameter: map_entries(function, parameter))
    if not arrays.is_symbolic(value):
        return value
    return arrays.elementwise(
        lambda entry: function(entry) if isinstance(entry, Expression) else entry, value
    )


def merge(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise`, for numbers, arrays and distributions."""
    if isinstance(chosen, Distribution) and isinstance(otherwise, Distribution):
        if chosen.map(lambda _: "any") != otherwise.map(lambda _: "any"):
            return Mixture([cast(condition, FLOAT), cast(~condition, FLOAT)], [chosen, otherwise])
        others = iter(parameters_of(otherwise))
        return chosen.map(lambda parameter: merge(condition, parameter, next(others)))
    sides = (
        side.as_draw() if isinstance(side, Distribution) else spelled_out(side)
        for side in (chosen, otherwise)
    )
    return arrays.elementwise(arrays.select, condition, *sides)


class _Run:
    """One call of the function: it repeats the given decisions, and then takes every branch."""

    def __init__(self, call: Callable[[], Any], given: list[tuple[Expression, bool]], depth: int) -> None:
        self.decisions, self._call, self._depth = list(given), call, depth
        self._replies: list[int] = []
        self._answers: dict[Expression, bool] = {}
        self._earlier_draws: dict[Any, Expression] = {}

    def decide(self, condition: Expression) -> bool:
        if condition not in self._answers:
            position = len(self._answers)
            if position < len(self.decisions):
                # Each call makes draws of its own; those that decided a branch must stay the same ones.
                pairs = zip(_draws(condition), _draws(self.decisions[position][0]), strict=True)
                self._earlier_draws.update((new.payload, old) for new, old in pairs)
            elif position == self._depth:
                raise _CutShortError("it loops on a condition")
            else:
                self.decisions.append((self.shared(condition), True))
            self._answers[condition] = self.decisions[position][1]
        self._replies.append(self._answers[condition])
        if len(self._replies) > _MOST_TESTS:
            raise UntraceableError("it loops on a condition that does not change")
        return self._answers[condition]

    def index(self, value: Expression) -> int:
        """A look-up in a list of the function's own, as in `[a, b, c][k]`: a branch for each entry."""
        asking, replies = sys._getframe(2), [*self._replies]
        site = asking.f_code, asking.f_lasti
        tried = range(_LONGEST_BRANCHING_LIST + 1)
        length = bisect.bisect(tried, False, key=lambda each: _overruns(self._call, [*replies, each], site))
        if not 0 < length < len(tried):
            self._replies.append(-1)  # NumPy may go on in another way.
            raise UntraceableError("it needs a whole number, and not for a look-up in a short list")
        position = position_in(value, length, "the list")
        chosen = next((each for each in range(length - 1) if position == each), length - 1)
        self._replies = [*replies, chosen]
        return chosen

    def shared(self, value: Expression) -> Expression:
        if not self._earlier_draws:
            return value
        earlier = self._earlier_draws
        return graph.rewrite(
            [value], lambda each: earlier.get(each.payload) if each.operation == "draw" else None
        )[0]


class _Replay:
    """Gives the same replies as an earlier call did, and ends the call at the next branch."""

    def __init__(self, replies: list[int]) -> None:
        self._replies = iter(replies)

    def decide(self, condition: Expression) -> bool:
        return bool(next(self._replies))

    def index(self, value: Expression) -> int:
        if (reply := next(self._replies, 0)) < 0:
            raise UntraceableError
        return reply


def _overruns(call: Callable[[], Any], replies: list[int], site: tuple[Any, int]) -> bool:
    """Whether the last reply is beyond the list indexed at this site. Python tells an index no more."""
    token = branch_decider.set(_Replay(replies))
    try:
        with failures.collecting():
            call()
    except Exception as error:
        place: Any = error.__traceback__
        while place.tb_next:
            place = place.tb_next
        return isinstance(error, IndexError) and (place.tb_frame.f_code, place.tb_lasti) == site
    finally:
        branch_decider.reset(token)
    return False


def _draws(value: Expression) -> list[Expression]:
    return [each for each in graph.walk([value]) if each.operation == "draw"]


def explore(call: Callable[[], Any], cut: int | None = None) -> Any:
    """The value of `call()` with its branches turned into selections; NaN after `cut` branches, if given."""
    ways = 0

    def follow(given: list[tuple[Expression, bool]]) -> Any:
        nonlocal ways
        if (ways := ways + 1) > _MOST_WAYS:
            raise UntraceableError("it has too many branches")
        run = _Run(call, given, cut or _DEEPEST_WAY)
        token = branch_decider.set(run)
        try:
            with failures.collecting() as found:
                value = map_entries(run.shared, call())
        except _CutShortError:
            if cut is None:
                raise
            value = cast(math.nan)
        finally:
            branch_decider.reset(token)
        reached = cast(True)
        for condition, answer in run.decisions:
            reached &= condition if answer else ~condition
        failures.report([each._replace(condition=run.shared(each.condition)) for each in found], reached)
        for position in reversed(range(len(given), len(run.decisions))):
            condition = run.decisions[position][0]
            value = merge(condition, value, follow([*run.decisions[:position], (condition, False)]))
        return value

    with refusing_look_ups():
        return follow([])
