"""The kernels for processes in discrete time. A path is the same under both, and whatever is recorded."""

import numpy as np

from ergode.distributions import Bernoulli, distribution_of, realize
from ergode.distributions.continuous import FromNormal
from ergode.distributions.draws import realize_crowds
from ergode.engine import graph
from ergode.engine.expression import INT, Expression, element, symbol, where
from ergode.engine.functions import minimum
from ergode.engine.lanes import Variable, any_lane, argument, masked, repeat, span, when
from ergode.formulas.discrete import DiscreteEquations
from ergode.paths.driver import Driver
from ergode.paths.form import Form
from ergode.paths.lockstep import LockStep
from ergode.paths.path import CHANCE, DETAIL, WIENER, Path
from ergode.paths.rations import PERIOD, Coin, Normals

# Each takes a register.
_MOST_COINS = 4


def obstacle(form: Form) -> str | None:
    """Why the model cannot be iterated, or None if it can."""
    return None if isinstance(form.equations, DiscreteEquations) else "it is in continuous time"


def driver(path: Path) -> Driver:
    return Iteration(path) if path.form.until is None else WatchedIteration(path)


def _is_draw(each: Expression, family: type) -> bool:
    return each.operation == "draw" and issubclass(each.payload.recipe.family, family)


def _change(name: str, formula: Expression) -> Expression:
    """The part of a step that can go wrong: of `x + u`, only `u`."""
    is_shift = formula.operation in ("add", "subtract") and formula.arguments[0] is symbol(name)
    return formula.arguments[1] if is_shift else formula


class _Step:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._formulas = {name: term.expression for name, term in path.equations.updates}
        nodes = list(graph.walk(self._formulas.values()))
        self._normals = Normals(sum(_is_draw(each, FromNormal) for each in nodes), path.streams[WIENER])
        tosses = [each.payload for each in nodes if _is_draw(each, Bernoulli)][:_MOST_COINS]
        self._coins = {toss: Coin(path.streams[WIENER], path.streams[DETAIL]) for toss in tosses}

    def restart(self) -> None:
        self._normals.restart()
        for coin in self._coins.values():
            coin.restart()

    def _drawn(self, each: Expression, normals: list[Expression]) -> Expression | None:
        if each.operation != "draw":
            return None
        if each.payload not in self._coins:
            return realize([each], self._path.streams[CHANCE], normals)[0]
        heads = self._coins[each.payload].toss(*each.arguments)
        return where(distribution_of(each).valid(), where(heads, 1.0, 0.0), np.nan)

    def take(self) -> None:
        path, normals = self._path, self._normals.next()
        spare = [normals[position] for position in range(normals.size)]
        bound = graph.substitute(self._formulas.values(), path.point())
        bound = realize_crowds(bound, path.streams[CHANCE])
        values = graph.rewrite(bound, lambda each: self._drawn(each, spare))
        sources = {name: [_change(name, formula)] for name, formula in self._formulas.items()}
        path.assign(dict(zip(self._formulas, values, strict=True)), sources, "iteration", 0)
        path.time.value += 1


class Iteration(LockStep):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._step = _Step(path)

    def begin(self) -> None:
        self._step.restart()

    def reach(self, end: Expression) -> None:
        with repeat(lambda: self.path.time.value < end):
            self._step.take()


class WatchedIteration(Driver):
    """Looks at `until` after each step. A path runs through all its stops in one go, recording on the way."""

    rounds = 2

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._step, self._due = _Step(path), Variable(0.0)

    def enter(self, segment: Expression) -> None:
        self._due.value, self.path.running.value = element("edges", 1), True
        self._pass_stops()

    def advance(self) -> None:
        path = self.path
        stop_is_near = Variable(any_lane(self._due.value <= path.time.value + PERIOD), uniform=True)
        with span(0, PERIOD), masked(path.running.value):
            self._step.take()
            if self.form.has_tables:
                with when(self._due.value <= path.time.value):
                    path.look_up_tables()
            self.triggers.settle()
            with when(stop_is_near.value):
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
