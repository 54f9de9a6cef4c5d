"""The kernel for processes in discrete time."""

from ergode.distributions import distribution_of
from ergode.distributions.continuous import FromNormal
from ergode.engine import graph
from ergode.engine.expression import INT, Expression, element
from ergode.engine.functions import minimum
from ergode.engine.lanes import Variable, argument, masked, repeat, when
from ergode.formulas.discrete import DiscreteEquations
from ergode.paths.driver import Driver
from ergode.paths.form import Form
from ergode.paths.path import CHANCE, Path


def obstacle(form: Form) -> str | None:
    """Why the model cannot be iterated, or None if it can."""
    return None if isinstance(form.equations, DiscreteEquations) else "it is in continuous time"


class Iteration(Driver):
    """Takes two steps a round, which share pairs of normals, and records on the way.

    A path is thus the same whichever of its steps are recorded.
    """

    equations: DiscreteEquations

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._due = Variable(0.0)

    def _arrive(self) -> None:
        with when(self.path.stopped.value):
            self._record(self._column(), argument("columns", INT))
        self._next_stop.value = self._stops

    def _column(self) -> Expression:
        stop = self._next_stop.value
        return element("recorded", stop, INT) if self.form.has_breaks else stop

    def enter(self, segment: Expression) -> None:
        self._due.value, self.path.running.value = element("edges", 1), True
        self._pass_stops()

    def advance(self) -> None:
        normals: list[Expression] = []
        self._step(normals)
        with masked(self.path.running.value):
            self._step(normals)

    def _step(self, normals: list[Expression]) -> None:
        path, stream = self.path, self.path.streams[CHANCE]

        def sampled(each: Expression) -> Expression | None:
            if each.operation != "draw":
                return None
            law = distribution_of(each)
            if not isinstance(law, FromNormal):
                return law.draw(stream)
            if not normals:
                normals.extend(stream.normal_pair())
            return law.draw_from(normals.pop(0))

        formulas = {name: term.expression for name, term in self.equations.step.items()}
        values = graph.rewrite(graph.substitute(formulas.values(), path.point()), sampled)
        sources = {name: [formula] for name, formula in formulas.items()}
        path.assign(dict(zip(formulas, values, strict=True)), sources, "iteration", 0)
        path.time.value += 1
        if self.form.has_tables:
            with when(self._due.value <= path.time.value):
                path.look_up_tables()
        self.triggers.settle()
        self._pass_stops()

    def _pass_stops(self) -> None:
        path = self.path
        with repeat(lambda: path.running.value & (self._due.value <= path.time.value), interruptible=False):
            stop, column = self._next_stop.value, self._column()
            with when(element("recorded", stop + 1, INT) > column if self.form.has_breaks else True):
                self._record(column, None)
            self._next_stop.value = stop + 1
            path.running.value = stop + 1 < self._stops
            self._due.value = element("edges", minimum(stop + 2, self._stops))


def driver(path: Path) -> Driver:
    return Iteration(path)
