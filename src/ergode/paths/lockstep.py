"""Inside a kernel: lead paths that all keep the same time, and record them several columns at once."""

from typing import Any

from ergode.engine.cells import Cells
from ergode.engine.expression import FLOAT, INT, Expression, element
from ergode.engine.functions import minimum
from ergode.engine.lanes import Scratch, Variable, any_lane, argument, claim, repeat, span, when
from ergode.engine.streams import Stream
from ergode.paths.driver import Driver
from ergode.paths.path import Path

_COLUMNS_AT_ONCE = 4
_MOST_NORMALS_IN_REGISTERS = 4


class Normals:
    """A vector of standard normals for each step. They come in pairs, so every other step draws none.

    All lanes must begin their paths an even number of steps apart.
    """

    def __init__(self, count: int, stream: Stream) -> None:
        self._stream, self._used_up = stream, Variable(True, uniform=True)
        self._present, self._spare = (Cells(count, count > _MOST_NORMALS_IN_REGISTERS) for _ in range(2))

    def restart(self) -> None:
        self._used_up.value = True

    def next(self) -> Cells:
        def draw(index: Any) -> None:
            self._present[index], self._spare[index] = self._stream.normal_pair()

        used_up = self._used_up.value
        with when(~used_up):
            self._present.assign(lambda index: self._spare[index])
        with when(used_up):
            self._present.each(draw)
        self._used_up.value = ~used_up
        return self._present


class LockStep(Driver):
    """For methods under which nothing stops a path early. Time is then uniform, and no lane is masked."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        path.time = Variable(0.0, uniform=True)
        # The latest columns of each row, until there are enough to write together.
        self._held = {
            output: Scratch(len(getattr(self.form, output)) * _COLUMNS_AT_ONCE, kind)
            for output, kind in (("counts", INT), ("reals", FLOAT))
        }

    def reach(self, end: Expression) -> None:
        """Take the path to the time `end`, which it may be at already."""
        raise NotImplementedError

    def describe(self) -> None:
        last, more = argument("paths", INT) - 1, Variable(True, uniform=True)
        with repeat(lambda: more.value):
            number = claim()
            with when(any_lane(number <= last)):
                self._start(minimum(number, last))  # Spare lanes repeat the last path.
                with span(0, self._stops, interruptible=True) as stop:
                    self.reach(element("edges", stop + 1))
                    self._halt(stop)
                self._write_rest()
            more.value = ~any_lane(number >= last)

    def _halt(self, stop: Expression) -> None:
        if not self.form.has_breaks:
            self._note(stop)
            return
        with when(element("breaks", stop, INT) != 0):
            self.path.look_up_tables()
        column = element("recorded", stop, INT)
        with when(element("recorded", stop + 1, INT) > column):
            self._note(column)

    def _note(self, column: Expression) -> None:
        self._record(column, None)
        with when(column & (_COLUMNS_AT_ONCE - 1) == _COLUMNS_AT_ONCE - 1):
            for output, held in self._held.items():
                if rows := len(getattr(self.form, output)):
                    with span(0, rows) as row:
                        buffer, first = self._row(output, row)
                        values = [held[row * _COLUMNS_AT_ONCE + k] for k in range(_COLUMNS_AT_ONCE)]
                        buffer.write(first + (column - (_COLUMNS_AT_ONCE - 1)), values)

    def _write(self, column: Expression, end: Expression | None, output: str, row: Any, value: Any) -> None:
        self._held[output][row * _COLUMNS_AT_ONCE + (column & (_COLUMNS_AT_ONCE - 1))] = value

    def _write_rest(self) -> None:
        columns = argument("columns", INT)
        for output, held in self._held.items():
            if rows := len(getattr(self.form, output)):
                with span(0, rows) as row, span(columns & -_COLUMNS_AT_ONCE, columns) as column:
                    value = held[row * _COLUMNS_AT_ONCE + (column & (_COLUMNS_AT_ONCE - 1))]
                    super()._write(column, None, output, row, value)
