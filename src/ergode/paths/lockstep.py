"""Inside a kernel: lead paths that all keep the same time, and record them several columns at once."""

from typing import Any

from ergode.engine.expression import FLOAT, INT, Expression, element
from ergode.engine.functions import minimum
from ergode.engine.lanes import Scratch, Variable, any_lane, argument, claim, repeat, span, when
from ergode.paths.driver import Driver
from ergode.paths.path import Path
from ergode.paths.summary import Totals

_COLUMNS_AT_ONCE = 4
# What the lanes hold back stays within the fastest cache.
_VALUES_HELD = 16


class LockStep(Driver):
    """For methods under which nothing stops a path early. Time is then uniform, and no lane is masked."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        path.time = Variable(0.0, uniform=True)
        # The latest columns of each row, until there are enough to write together.
        rows = {output: len(getattr(self.form, output)) for output in ("counts", "reals")}
        self._room = max(_VALUES_HELD >> (sum(rows.values()) - 1).bit_length(), _COLUMNS_AT_ONCE)
        self._held = {
            output: Scratch(rows[output] * self._room, kind)
            for output, kind in (("counts", INT), ("reals", FLOAT))
            if rows[output] and not self.form.sums
        }
        self._totals = Totals() if self.form.sums else None

    def reach(self, end: Expression) -> None:
        """Take the path to the time `end`, which it may be at already."""
        raise NotImplementedError

    def describe(self) -> None:
        last, more = argument("paths", INT) - 1, Variable(True, uniform=True)
        with repeat(lambda: more.value):
            number = claim()
            with when(any_lane(number <= last)):
                self._start(minimum(number, last))  # Spare lanes repeat the last path.
                if self._totals:
                    self._totals.counts.value = number <= last
                    self._totals.is_first_round.value = any_lane(number == 0)
                self._follow()
            more.value = ~any_lane(number >= last)

    def _follow(self) -> None:
        columns, stop = argument("columns", INT), Variable(0, uniform=True)
        with span(0, columns, self._room, interruptible=True) as first:
            count = minimum(columns - first, self._room)
            with span(0, count) as place:
                if self.passes_stops:
                    self._reach_output(stop)
                else:
                    self.reach(element("edges", first + 1 + place))
                self._record(first + place, None)
            self._write_out(first, count)
            if self._totals:  # Sums are rounded in any case, so a look every few columns will do.
                self._check_counts()

    def _reach_output(self, next_stop: Variable) -> None:
        arrived = Variable(False, uniform=True)
        with repeat(lambda: ~arrived.value):
            stop = next_stop.value
            self.reach(element("edges", stop + 1))
            if self.form.has_breaks:
                with when(element("breaks", stop, INT) != 0):
                    self.path.look_up_tables()
                    self.triggers.fire_due(stop)
            next_stop.value = stop + 1
            arrived.value = element("recorded", stop + 1, INT) > element("recorded", stop, INT)

    def _write(self, column: Expression, end: Expression | None, output: str, row: Any, value: Any) -> None:
        if self._totals:
            self._totals.add(output, row * argument("columns", INT) + column, value)
        else:
            self._held[output][row * self._room + (column & (self._room - 1))] = value

    def _write_out(self, first: Expression, count: Expression) -> None:
        together = count & -_COLUMNS_AT_ONCE
        for output, held in self._held.items():
            with span(0, len(getattr(self.form, output))) as row:
                buffer, start = self._row(output, row)
                start, source = start + first, row * self._room
                with span(0, together, _COLUMNS_AT_ONCE) as at:
                    buffer.write(start + at, [held[source + at + k] for k in range(_COLUMNS_AT_ONCE)])
                with span(together, count) as at:
                    buffer[start + at] = held[source + at]
