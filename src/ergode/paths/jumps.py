"""Inside a kernel: choose a jump by its rate and make it, and notice a process that explodes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import INT, Expression, cast, element, where
from ergode.engine.lanes import Buffer, Variable, argument, when
from ergode.paths.mass_action import safe_counts
from ergode.paths.path import Path
from ergode.paths.stoichiometry import looked_up

_BLOCK = 4
# The work that may be done in every lane, to spare a branch for the lanes that need it.
_LARGEST_SELECTED_CHANGE = 12

_FIRST_LOOK_AT_GROWTH = 2.0**17
# The jumps still to come would outnumber those so far by e to this power.
_HOPELESS_GROWTHS = 12.0


def running_totals(rates: Sequence[Expression]) -> list[Expression]:
    """Summed in blocks, which shortens the chain of additions. A rate of 0 still adds exactly nothing."""
    totals: list[Expression] = []
    for first in range(0, len(rates), _BLOCK):
        base, partial = totals[-1] if totals else cast(0.0), cast(0.0)
        for rate in rates[first : first + _BLOCK]:
            partial += rate
            totals.append(base + partial)
    return totals


def invalid(rates: Sequence[Expression], sum_of_all: Expression) -> Expression:
    """Whether some rate is negative, infinite or NaN."""
    lowest = functools.reduce(lambda a, b: where(a < b, a, b), rates, cast(0.0))
    return (lowest < 0) | ~(sum_of_all < np.inf)


def _is_simple(change: Mapping[str, Expression]) -> bool:
    nodes = [each for each in graph.walk(change.values()) if each.arguments or each.operation == "draw"]
    return len(nodes) <= _LARGEST_SELECTED_CHANGE and not any(
        each.operation in ("draw", "call") for each in nodes
    )


class Jumps:
    """The jumps with these numbers, in this order."""

    def __init__(self, path: Path, numbers: Sequence[int]) -> None:
        self._path, self._numbers, self._safe = path, numbers, safe_counts(path.form)
        rules = [path.equations.jumps[number] for number in numbers]
        self.rates = [path.form.rates[number] for number in numbers]
        self._changes = [{name: term.expression for name, term in rule.change.items()} for rule in rules]

    def number(self, totals: Sequence[Expression], target: Expression) -> Expression:
        """The jump whose share of the running totals holds the target, or -1 beyond them all."""
        chosen = cast(-1.0)
        for number, reach in zip(reversed(self._numbers), reversed(totals), strict=True):
            chosen = where(target < reach, float(number), chosen)
        return chosen

    def fire(self, totals: Sequence[Expression], target: Expression, always: bool = False) -> None:
        """Make that jump. With `always`, the target is known to lie below the last total."""
        below = [target < reach for reach in totals]
        if always:
            below[-1] = cast(True)
        simple = [change if _is_simple(change) else {} for change in self._changes]
        touched = {name: None for change in simple for name in change}
        sources = {name: [change[name] for change in simple if name in change] for name in touched}
        amounts = looked_up(simple, below) or {name: _selected(name, simple, below) for name in touched}
        self._add(amounts, sources, self.number(totals, target))
        for position, change in enumerate(self._changes):
            if change and not simple[position]:
                with when(below[position] & ~below[position - 1] if position else below[0]):
                    self._add(
                        change, {name: [each] for name, each in change.items()}, self._numbers[position]
                    )

    def _add(
        self, change: Mapping[str, Expression], sources: Mapping[str, list[Expression]], number: Any
    ) -> None:
        path = self._path
        amounts, state = (
            path.bind(path.form.decimals.comparable(change.values())),
            path.visible(path.read(change)),
        )
        after = {name: state[name] + amount for name, amount in zip(change, amounts, strict=True)}
        path.write({name: after.pop(name) for name in change if name in self._safe})
        path.assign(after, sources, "jump", number)


def _selected(
    name: str, changes: Sequence[Mapping[str, Expression]], below: Sequence[Expression]
) -> Expression:
    """One variable's change. Neighbouring jumps that agree on it share a selection."""
    chosen = following = cast(0.0)
    for change, is_below in zip(reversed(changes), reversed(below), strict=True):
        amount = change.get(name, cast(0.0))
        if amount is not following:
            chosen, following = where(is_below, amount, chosen), amount
    return chosen


class Log:
    """Counts each path's jumps, and writes down as many as there is room for."""

    def __init__(self, path: Path) -> None:
        self._path, self._count = path, Variable(0)

    def begin(self) -> None:
        if self._path.form.logs:
            self._count.value = 0
            Buffer("jump_counts", np.int64)[self._path.number.value] = 0

    def note(self, number: Expression) -> None:
        path = self._path
        if not path.form.logs:
            return
        with when(number >= 0):
            with when(self._count.value < argument("log_rows", INT)):
                row = element("log_starts", path.number.value, INT) + self._count.value
                values = {
                    "time": path.time.value,
                    "jump": number,
                    **path.visible(path.read(path.form.logged)),
                }
                for name, dtype in path.form.log_columns.items():
                    Buffer(f"log of {name}", dtype)[row] = values[name]
            self._count.value += 1
            Buffer("jump_counts", np.int64)[path.number.value] = self._count.value


class Growth:
    """Notices a total rate that keeps up with the number of jumps, or outruns it, with far still to go.

    It looks each time that number doubles. Faster than linear growth is an explosion. Linear growth is
    exponential in time, and is given longer in case it levels off.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._events, self._look_at, self._rate, self._linear, self._faster = (
            Variable(0.0) for _ in range(5)
        )

    def begin(self) -> None:
        self._events.value, self._look_at.value = 0.0, _FIRST_LOOK_AT_GROWTH
        self._rate.value, self._linear.value, self._faster.value = np.inf, 0.0, 0.0

    def count(self, events: float, rate: Expression) -> None:
        path = self._path
        self._events.value += events
        with when(self._events.value >= self._look_at.value, rare=True):
            for streak, factor in ((self._linear, 1.9), (self._faster, 2.4)):
                streak.value = where(rate > factor * self._rate.value, streak.value + 1, 0.0)
            self._rate.value, self._look_at.value = rate, 2 * self._look_at.value
            ahead = rate * (element("edges", argument("stops", INT)) - path.time.value)
            grace = 3 if path.form.conditions else 0  # A condition may yet end the growth.
            growing = (self._faster.value >= 8 + grace) | (self._linear.value >= 10 + grace)
            hopeless = growing & (ahead > _HOPELESS_GROWTHS * self._events.value)
            path.fail(hopeless | (rate * path.time.value > 2.0**54), "explosion", rate)
