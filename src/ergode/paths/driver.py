"""Inside a kernel: lead each path from its start through the stops of the schedule, and record it.

Lanes run free. One that has finished its path takes the next, whatever the others are doing.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import INT, Expression, cast, element
from ergode.engine.functions import SMALL_WHOLE, all_of, isfinite, minimum, small_to_int
from ergode.engine.lanes import Buffer, Variable, any_lane, argument, claim, masked, repeat, when
from ergode.paths.form import FIRST_INEXACT_COUNT
from ergode.paths.path import Path
from ergode.paths.triggers import Triggers


class Driver:
    """A method of simulation is a subclass that says how a path gets from one stop to the next."""

    # Lanes that reach a stop wait for this many rounds at most, so that several are served at once.
    rounds = 4
    # Whether the schedule may have marks, at which nothing happens but a change of step.
    takes_marks = False

    def __init__(self, path: Path) -> None:
        self.path, self.form, self.equations = path, path.form, path.equations
        self.triggers = Triggers(path)
        self._stops = argument("stops", INT)
        self._next_stop = Variable(self._stops)
        self._alive = Variable(True)
        # Where the path's results begin. Few processors multiply vectors of integers quickly.
        self._first_rows = {"counts": Variable(0), "reals": Variable(0)}
        self.passes_stops = self.form.has_breaks or (self.takes_marks and not self.form.resumes)

    def begin(self) -> None:
        """A new path has its start."""

    def refresh(self) -> None:
        """The state or the formulas have changed other than by `advance`."""

    def enter(self, segment: Expression) -> None:
        """Prepare for the segment from edge number `segment` to the next, and set `path.running`."""
        raise NotImplementedError

    def advance(self) -> None:
        """Move on a little, and clear `path.running` on reaching the end of the segment."""
        raise NotImplementedError

    def at_rest(self) -> Expression:
        """Whether the state will never change again by itself."""
        return cast(False)

    def between_rounds(self) -> None:
        """A place for checks that are too dear for every step."""

    def describe(self) -> None:
        path = self.path
        with repeat(lambda: any_lane(self._alive.value)):
            with when(self._alive.value & ~path.running.value):
                self._serve()
            rounds = Variable(0, uniform=True)
            with repeat(
                lambda: (rounds.value < self.rounds) & any_lane(path.running.value), interruptible=False
            ):
                with when(path.running.value):  # The branch tells a single lane that it needs no mask.
                    self.advance()
                rounds.value += 1
            self.between_rounds()

    def _serve(self) -> None:
        with when(self._next_stop.value < self._stops):
            self._arrive()
        with when(self._next_stop.value == self._stops):
            number = claim()
            self._alive.value = number < argument("paths", INT)
            with when(self._alive.value):
                self._start(number)
        with masked(self._alive.value & ~self.path.stopped.value):
            # A lane with no path left is past the last segment, and `element` reads even for such lanes.
            self.enter(minimum(self._next_stop.value, self._stops - 1))

    def _start(self, number: Expression) -> None:
        path, form = self.path, self.form
        path.number.value, path.time.value, path.stopped.value = number, element("edges", 0), False
        self._next_stop.value = 0
        for output, first in self._first_rows.items():
            first.value = number * (len(getattr(form, output)) * argument("columns", INT))
        for stream in path.streams:
            stream.restart(number + argument("first_path", INT))
        row = number * len(form.cells) if form.resumes else 0
        path.cells.assign(lambda cell: Buffer("starts")[row + cell])
        path.look_up_tables()
        if form.random_starts:
            formulas = {name: term.expression for name, term in form.random_starts.items()}
            values = dict(zip(formulas, path.bind(formulas.values()), strict=True))
            path.assign(values, {name: [formula] for name, formula in formulas.items()}, "start", 0)
        if form.until is not None:
            Buffer("stop_times")[number] = np.nan
        if form.steering:
            path.tilt.value = 0.0
        self.begin()
        self.triggers.reset()
        self.triggers.settle()
        with masked(~path.stopped.value):
            self.refresh()

    def _arrive(self) -> None:
        path, stop = self.path, self._next_stop.value
        column, is_output, over = stop, cast(True), path.stopped.value
        timed_lets = "t" in graph.symbols_in(*(term.expression for term in self.equations.lets.values()))
        if self.form.has_breaks or timed_lets:
            with masked(~over):
                path.time.value = element("edges", stop + 1)
        elif not self.form.reset:
            over |= self.at_rest()
        if self.form.has_breaks:
            with when(~over & (element("breaks", stop, INT) != 0)):
                path.look_up_tables()
                self.triggers.fire_due(stop)
                self.triggers.settle()
                with masked(~path.stopped.value):
                    self.refresh()
        if self.passes_stops:
            column = element("recorded", stop, INT)
            is_output = element("recorded", stop + 1, INT) > column
        self._next_stop.value = stop + 1
        with when(is_output & ~over):
            self._record(column, None)
            if self.form.reset:
                self.triggers.settle()
                self.refresh()
        if not over.equals(False) and (self.form.until is not None or not self.at_rest().equals(False)):
            with when(over):
                self._record(column, argument("columns", INT))
                self._next_stop.value = self._stops

    def _row(self, output: str, row: Any) -> tuple[Buffer, Expression]:
        """The buffer "counts" or "reals", and where one of the path's rows begins in it."""
        first = self._first_rows[output].value + row * argument("columns", INT)
        return Buffer(output, np.int64 if output == "counts" else np.float64), first

    def _write(self, column: Expression, end: Expression | None, output: str, row: Any, value: Any) -> None:
        buffer, first = self._row(output, row)
        if end is None:
            buffer[first + column] = value
        else:
            buffer.fill(first + column, first + end, value)

    def _counts_are_under(self, limit: float) -> Expression:
        cells, under = self.path.cells, Variable(True)

        def look(cell: Any) -> None:
            under.value &= abs(cells[cell]) < limit

        cells.each(look, 0, len(self.form.counts))
        return under.value

    def _check_counts(self) -> None:
        self.path.fail(~self._counts_are_under(FIRST_INEXACT_COUNT), "huge count")

    def _record_counts(self, write: Callable[[Any, Expression], None]) -> None:
        cells, counts = self.path.cells, len(self.form.counts)
        if self.form.sums:
            cells.each(lambda cell: write(cell, cells[cell]), 0, counts)
            return
        cells.each(lambda cell: write(cell, small_to_int(cells[cell])), 0, counts)
        with when(~self._counts_are_under(SMALL_WHOLE), rare=True):
            self._check_counts()
            cells.each(lambda cell: write(cell, cast(cells[cell], INT)), 0, counts)

    def _record(self, column: Expression, end: Expression | None) -> None:
        """Write the state to one column, or to all from there to `end`. Outputs are (path, row, time)."""
        path, form, plain_from = self.path, self.form, len(self.form.counts)
        write = functools.partial(self._write, column, end)
        if form.counts:
            self._record_counts(functools.partial(write, "counts"))
        path.cells.each(
            lambda cell: write("reals", cell - plain_from, path.cells[cell]),
            plain_from,
            plain_from + len(form.plain),
        )
        others = path.visible(path.read(list(form.cells)[plain_from + len(form.plain) :]))
        lets = path.bind(term.expression for term in self.equations.lets.values())
        for row, value in enumerate([*others.values(), *lets], start=len(form.plain)):
            write("reals", row, value)
        path.fail(~all_of(map(isfinite, lets)), "let")
        if form.steering:
            Buffer("tilts")[path.number.value] = path.tilt.value
        path.write(dict.fromkeys(form.reset, cast(0.0)))
