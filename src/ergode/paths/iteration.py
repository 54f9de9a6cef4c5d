"""The kernels for processes in discrete time. A path is the same under both, and whatever is recorded."""

from ergode.distributions import realize
from ergode.distributions.continuous import FromNormal
from ergode.engine import graph
from ergode.engine.expression import INT, Expression, element
from ergode.engine.functions import minimum
from ergode.engine.lanes import Variable, argument, masked, repeat, span, when
from ergode.formulas.discrete import DiscreteEquations
from ergode.paths.driver import Driver
from ergode.paths.form import Form
from ergode.paths.lockstep import LockStep, Normals
from ergode.paths.path import CHANCE, WIENER, Path


def obstacle(form: Form) -> str | None:
    """Why the model cannot be iterated, or None if it can."""
    return None if isinstance(form.equations, DiscreteEquations) else "it is in continuous time"


def driver(path: Path) -> Driver:
    return Iteration(path) if path.form.until is None else WatchedIteration(path)


def _is_gaussian(each: Expression) -> bool:
    return each.operation == "draw" and issubclass(each.payload.recipe.family, FromNormal)


class _Step:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._formulas = {name: term.expression for name, term in path.equations.updates}
        count = sum(map(_is_gaussian, graph.walk(self._formulas.values())))
        self.normals = Normals(count, path.streams[WIENER])

    def take(self) -> None:
        path, normals = self._path, self.normals.next()
        spare = [normals[position] for position in range(normals.size)]
        values = realize(graph.substitute(self._formulas.values(), path.point()), path.streams[CHANCE], spare)
        sources = {name: [formula] for name, formula in self._formulas.items()}
        path.assign(dict(zip(self._formulas, values, strict=True)), sources, "iteration", 0)
        path.time.value += 1


class Iteration(LockStep):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._step = _Step(path)

    def begin(self) -> None:
        self._step.normals.restart()

    def reach(self, end: Expression) -> None:
        with repeat(lambda: self.path.time.value < end):
            self._step.take()


class WatchedIteration(Driver):
    """Looks at `until` after each step. A path runs through all its stops in one go, recording on the way."""

    rounds = 4

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._step, self._due = _Step(path), Variable(0.0)

    def enter(self, segment: Expression) -> None:
        self._due.value, self.path.running.value = element("edges", 1), True
        self._pass_stops()

    def advance(self) -> None:
        path = self.path
        with (
            span(0, 2),
            masked(path.running.value),
        ):  # Two, so that the lanes' pairs of normals stay in phase.
            self._step.take()
            if self.form.has_tables:
                with when(self._due.value <= path.time.value):
                    path.look_up_tables()
            self.triggers.settle()
            self._pass_stops()

    def _arrive(self) -> None:
        self._record(self._column(), argument("columns", INT))
        self._next_stop.value = self._stops

    def _column(self) -> Expression:
        stop = self._next_stop.value
        return element("recorded", stop, INT) if self.form.has_breaks else stop

    def _pass_stops(self) -> None:
        path = self.path
        with repeat(lambda: path.running.value & (self._due.value <= path.time.value), interruptible=False):
            stop, column = self._next_stop.value, self._column()
            with when(element("recorded", stop + 1, INT) > column if self.form.has_breaks else True):
                self._record(column, None)
            self._next_stop.value = stop + 1
            path.running.value = stop + 1 < self._stops
            self._due.value = element("edges", minimum(stop + 2, self._stops))
