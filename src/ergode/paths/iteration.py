"""The kernels for processes in discrete time. A path is the same under both, and whatever is recorded."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ergode.distributions import Bernoulli, Uniform, distribution_of, realize
from ergode.distributions.continuous import FromNormal
from ergode.distributions.draws import realize_crowds
from ergode.engine import graph
from ergode.engine.expression import FLOAT, INT, Expression, cast, element, rebuild, symbol, where
from ergode.engine.functions import any_of, minimum
from ergode.engine.lanes import Variable, any_lane, argument, masked, repeat, span, when
from ergode.engine.operations import ARITHMETIC
from ergode.formulas.discrete import DiscreteEquations
from ergode.paths.driver import Driver
from ergode.paths.form import FIRST_INEXACT_COUNT, Form
from ergode.paths.lockstep import LockStep
from ergode.paths.path import CHANCE, DETAIL, WIENER, Path
from ergode.paths.rations import MOST_FACES, PERIOD, Coin, Die, Normals

# Each coin or die takes a register.
_MOST_OF_A_KIND = 4
_LOST_DIGITS = (
    "the step takes the remainder of a number beyond 2**53, whose last digits are lost. "
    "Split the product, and take the remainder of each part."
)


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


def _dice(nodes: list[Expression], results: Iterable[Expression]) -> dict[Any, float]:
    """The draws that appear only as `floor(Uniform(0, n))`, each with its n."""
    unrounded = {*results, *(part for each in nodes if each.operation != "floor" for part in each.arguments)}
    draws = (each for each in nodes if _is_draw(each, Uniform) and each not in unrounded)
    return {
        each.payload: each.arguments[1].payload
        for each in draws
        if each.arguments[0].equals(0) and any(map(each.arguments[1].equals, range(1, MOST_FACES + 1)))
    }


def _done_before_choosing(each: Expression) -> Expression | None:
    """`2*where(c, a, b)` as `where(c, 2*a, 2*b)`, if all lanes have the same a and b."""
    varying = [part for part in each.arguments if part.varying]
    if each.operation not in ARITHMETIC or len(varying) != 1 or varying[0].operation != "where":
        return None
    condition, *options = varying[0].arguments
    if any(option.varying for option in options):
        return None
    given = (tuple(option if part.varying else part for part in each.arguments) for option in options)
    return where(condition, *(rebuild(each, arguments) for arguments in given))


def _loses_digits(formulas: list[Expression]) -> Expression:
    """Whether a result rests on the remainder of a rounded sum or product, as `(a*n + c) % m` may."""
    lost: dict[Expression, Expression] = {}
    for each in graph.walk(formulas):
        parts = [lost[part] for part in each.arguments]
        if each.operation == "where":
            parts[1:] = [where(each.arguments[0], *parts[1:])]
        elif each.operation in ("remainder", "fmod") and each.arguments[0].operation in ARITHMETIC:
            size = abs(cast(each.arguments[0], FLOAT))
            parts.append((size >= FIRST_INEXACT_COUNT) & (size < np.inf))  # Infinity gives NaN instead.
        lost[each] = any_of(parts)
    return any_of(lost[each] for each in formulas)


class _Step:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._formulas = {name: term.expression for name, term in path.equations.updates}
        nodes = list(graph.walk(self._formulas.values()))
        self._normals = Normals(sum(_is_draw(each, FromNormal) for each in nodes), path.streams[WIENER])
        tosses = [each.payload for each in nodes if _is_draw(each, Bernoulli)][:_MOST_OF_A_KIND]
        dice = list(_dice(nodes, self._formulas.values()).items())[:_MOST_OF_A_KIND]
        self._dice = {roll: Die(path.streams[WIENER], faces) for roll, faces in dice}
        self._coins = {toss: Coin(path.streams[WIENER], path.streams[DETAIL]) for toss in tosses}

    def restart(self) -> None:
        self._normals.restart()
        for coin in self._coins.values():
            coin.restart()
        for die in self._dice.values():
            die.restart()

    def _drawn(self, each: Expression, normals: list[Expression]) -> Expression | None:
        if each.operation != "draw":
            return _done_before_choosing(each)
        if each.payload in self._dice:
            return self._dice[each.payload].roll()
        if each.payload not in self._coins:
            return realize([each], self._path.streams[CHANCE], normals)[0]
        heads = self._coins[each.payload].toss(*each.arguments)
        return where(heads, *(where(distribution_of(each).valid(), side, np.nan) for side in (1.0, 0.0)))

    def take(self) -> None:
        path, normals = self._path, self._normals.next()
        spare = [normals[position] for position in range(normals.size)]
        lost = _loses_digits([each for name, each in self._formulas.items() if name in path.form.discrete])
        bound = graph.substitute([*self._formulas.values(), lost], path.point())
        bound = realize_crowds(bound, path.streams[CHANCE])
        *values, lost = graph.rewrite(bound, lambda each: self._drawn(each, spare))
        path.fail(lost, _LOST_DIGITS)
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
        path, going = self.path, Variable(True)
        stop_is_near = any_lane(self._due.value <= path.time.value + PERIOD)
        stride = Variable(where(stop_is_near, 1, PERIOD), uniform=True).value
        with span(0, PERIOD, stride):
            going.value = path.running.value
            with span(0, stride), masked(going.value):  # The fewer branches, the more stays in registers.
                self._step.take()
                if self.form.has_tables:
                    with when(self._due.value <= path.time.value):
                        path.look_up_tables()
                going.overwrite(going.value & ~self.triggers.stop_is_due())
            with when(path.running.value & ~going.value):
                self.triggers.stop()
            with when(stride == 1):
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
