"""One step of a scheme with its checks, and the kernel that takes equal steps and nothing else."""

import math
from collections.abc import Callable

from ergode.engine import graph
from ergode.engine.expression import INT, Expression, cast, element, where
from ergode.engine.functions import any_of, isfinite, maximum, minimum, multiply_add, sqrt, total
from ergode.engine.lanes import Variable, argument, repeat, span, when
from ergode.engine.streams import EarlyNormals
from ergode.formulas.parts import NonNegative
from ergode.paths.lockstep import LockStep
from ergode.paths.path import WIENER, Path, State
from ergode.paths.reflection import pushed_off_walls
from ergode.paths.schemes import Step
from ergode.paths.wiener import Wiener

Scheme = Callable[[Step], State]

_LARGEST_SPRINTING_MODEL, _SPRINT = 60, 16


class Stepper:
    """Normals come in pairs, for two steps. With the argument "coarse", one step uses both, so a run with
    half the steps follows the same Wiener paths.
    """

    def __init__(self, path: Path, scheme: Scheme) -> None:
        self.path, self.scheme, self.wiener = path, scheme, Wiener(path.equations.noise)
        self.normals, self.coarse = EarlyNormals(path.streams[WIENER]), argument("coarse", INT) != 0
        self.first, self.second = self.wiener.vector(), self.wiener.vector()

    def draw(self) -> None:
        """The normals of the next step, `first`, and unless the run is coarse of the `second`."""
        self.wiener.fill([self.first, self.second], self.normals)
        with when(self.coarse, rare=True):
            self.first.assign(lambda index: (self.first[index] + self.second[index]) * math.sqrt(0.5))

    def attempt(self, length: Expression, increments: list[Expression]) -> State:
        step = Step(self.path, length, increments)
        state = self.scheme(step)
        self.check(step, state)
        return state

    def check(self, step: Step, reached: State) -> None:
        self._check_clipped(step)
        self.path.fail(~isfinite(total(reached.values())), "step", step.length)

    def _check_clipped(self, step: Step) -> None:
        """Counting a variable as 0 is right only if its drift and noise really keep it from falling."""
        declared = [
            name for name in self.path.form.clipped if self.path.equations.walls[name].kind is NonNegative
        ]
        if not declared:
            return
        with when(any_of(step.state[name] < 0 for name in declared)):
            drift, factors = step.drift(), step.factors()
            for name in declared:
                falls = any_of(
                    [
                        drift.get(name, cast(0.0)) < 0,
                        *(abs(each) > 0 for each in factors.get(name, {}).values()),
                    ]
                )
                self.path.fail((step.state[name] < 0) & falls, "falls", 0.0, {name: step.state[name]})

    def _held_back(self, name: str, value: Expression) -> Expression:
        """A value beyond a reflecting wall may drift back in, but no further out."""
        walls, before = (
            self.path.equations.walls[name].bound(self.path.constant),
            self.path.read([name])[name],
        )
        if not walls.confines:
            return value
        return where(
            before < walls.low,
            maximum(value, before),
            where(before > walls.high, minimum(value, before), value),
        )

    def accept(self, state: State, time: Expression) -> None:
        state = pushed_off_walls(self.path, state, time - self.path.time.value)
        latent = {name: self._held_back(name, state[name]) for name in self.path.form.clipped}
        self.path.write(self.path.confined(state) | latent)
        self.path.time.value = time


class Segment:
    """The equal steps that the buffer "steps" gives for a segment. A "wiener_sign" of -1 mirrors noise."""

    def __init__(self, uniform: bool) -> None:
        self.origin, self.end, self.length, self.root, self.taken, self.steps = (
            Variable(0.0, uniform) for _ in range(6)
        )

    def enter(self, number: Expression) -> None:
        origin, end, steps = element("edges", number), element("edges", number + 1), element("steps", number)
        self.origin.value, self.end.value, self.steps.value, self.taken.value = origin, end, steps, 0.0
        self.length.value = length = (end - origin) / steps
        self.root.value = sqrt(length) * argument("wiener_sign")

    @property
    def left(self) -> Expression:
        return self.steps.value - self.taken.value

    def count_step(self, may_be_last: bool = True) -> Expression:
        """Gives the time at which that step ends."""
        self.taken.value += 1
        reached = multiply_add(self.taken.value, self.length.value, self.origin.value)
        return where(self.left > 0, reached, self.end.value) if may_be_last else reached


class Stepping(LockStep):
    takes_marks = True

    def __init__(self, path: Path, scheme: Scheme) -> None:
        super().__init__(path)
        self._stepper, self._segment = Stepper(path, scheme), Segment(uniform=True)
        self._number, self._has_spare = Variable(0, uniform=True), Variable(False, uniform=True)
        small = sum(1 for _ in graph.walk(self.equations.dynamics)) <= _LARGEST_SPRINTING_MODEL
        # A user's loop might never end on a NaN, and a resumed run may be impossible to repeat.
        self._sprints = small and self.equations.tier == "lanes" and not self.form.resumes

    def begin(self) -> None:
        self._stepper.normals.begin()
        self._number.value, self._has_spare.value = 0, False

    def reach(self, end: Expression) -> None:
        stepper, segment = self._stepper, self._segment
        segment.enter(self._number.value)
        self._number.value += 1
        with repeat(lambda: segment.left > 0):
            has_spare = self._has_spare.value
            with when(has_spare):
                stepper.first.assign(lambda index: stepper.second[index])
            with when(~has_spare):
                if self._sprints:
                    self._sprint()
                stepper.draw()
            self._has_spare.value = ~has_spare & ~stepper.coarse
            normals = self.path.steered(stepper.first, segment.length.value)
            increments = stepper.wiener.correlated(normals, segment.root.value)
            stepper.accept(stepper.attempt(segment.length.value, increments), segment.count_step())

    def _sprint(self) -> None:
        """Far from the stop, take the same steps with one check after several.

        A fault is then found late, so the caller runs again without sprints to see where it began.
        """
        stepper, segment, wiener = self._stepper, self._segment, self._stepper.wiener
        with repeat(lambda: ~stepper.coarse & (argument("sprints", INT) != 0) & (segment.left > _SPRINT)):
            with span(0, _SPRINT // wiener.steps_at_once):
                for normals in wiener.normals(stepper.normals):
                    step = Step(
                        self.path, segment.length.value, wiener.correlated(normals, segment.root.value)
                    )
                    stepper.accept(stepper.scheme(step), segment.count_step(may_be_last=False))
            after = Step(self.path, segment.length.value, [])
            stepper.check(after, after.state)
