"""The kernel for processes that move by drift and noise alone, in equal steps."""

import math
from collections.abc import Callable

from ergode.engine import graph
from ergode.engine.cells import Cells
from ergode.engine.expression import INT, Expression, cast, element, where
from ergode.engine.functions import any_of, isfinite, maximum, minimum, multiply_add, sqrt, total
from ergode.engine.lanes import Variable, any_lane, argument, repeat, span, when
from ergode.engine.streams import EarlyNormals
from ergode.formulas.parts import NonNegative
from ergode.paths.driver import Driver
from ergode.paths.path import WIENER, Path, State
from ergode.paths.reflection import pushed_off_walls
from ergode.paths.schemes import Step
from ergode.paths.wiener import Wiener

Scheme = Callable[[Step], State]

_LARGEST_SPRINTING_MODEL = 60
_SPRINT_PAIRS = 6


class Stepping(Driver):
    """Takes the number of equal steps that the buffer "steps" gives for each segment.

    Normals come in pairs, for two steps. With the argument "coarse", one step uses both, so a run with half
    the steps follows the same Wiener paths. A "wiener_sign" of -1 mirrors them.
    """

    def __init__(self, path: Path, scheme: Scheme) -> None:
        super().__init__(path)
        self._scheme, self._wiener = scheme, Wiener(path.equations.noise)
        self._origin, self._end, self._length, self._root, self._taken, self._steps = (
            Variable(0.0) for _ in range(6)
        )
        self._early = EarlyNormals(path.streams[WIENER])
        small = sum(1 for _ in graph.walk(self.equations.dynamics)) <= _LARGEST_SPRINTING_MODEL
        # A user's loop might never end on a NaN, and a resumed run may be impossible to repeat.
        self._sprints = small and self.equations.tier == "lanes" and not self.form.resumes

    def enter(self, segment: Expression) -> None:
        origin, end, steps = (
            element("edges", segment),
            element("edges", segment + 1),
            element("steps", segment),
        )
        self._origin.value, self._end.value, self._steps.value, self._taken.value = origin, end, steps, 0.0
        self._length.value = length = (end - origin) / steps
        self._root.value = sqrt(length) * argument("wiener_sign")
        self.path.running.value = steps > 0

    def begin(self) -> None:
        self._early.begin()

    def _normals_of_steps(self) -> tuple[Cells, Cells, Expression]:
        """Those of the next steps, and how many steps that is."""
        first, second = self._wiener.normal_pairs(self._early)
        coarse = argument("coarse", INT) != 0
        with when(coarse):
            first.assign(lambda index: (first[index] + second[index]) * math.sqrt(0.5))
        return first, second, where(coarse, 1, 2)

    def advance(self) -> None:
        if self._sprints:
            self._sprint((argument("coarse", INT) == 0) & (argument("sprints", INT) != 0))
        first, second, count = self._normals_of_steps()
        with span(0, count), when(self.path.running.value):
            end, increments = self._next_end(), self._wiener.correlated(first, self._root.value)
            self.path.running.value = self._taken.value < self._steps.value
            self._accept(self._attempt(self._length.value, increments), end)
            first.assign(lambda index: second[index])

    def _sprint(self, allowed: Expression) -> None:
        """While every lane is far from its stop, take the same steps with one check after several.

        A fault is then found late, so the caller runs again without sprints to see where it began.
        """
        path = self.path
        with repeat(lambda: allowed & ~any_lane(self._steps.value - self._taken.value <= 2 * _SPRINT_PAIRS)):
            with span(0, 2 * _SPRINT_PAIRS // self._wiener.steps_at_once):
                for normals in self._wiener.normals(self._early):
                    self._taken.value += 1
                    step = Step(path, self._length.value, self._wiener.correlated(normals, self._root.value))
                    self._accept(self._scheme(step), self._time_reached())
            after = Step(path, self._length.value, [])
            self._check(after, after.state)

    def _time_reached(self) -> Expression:
        return multiply_add(self._taken.value, self._length.value, self._origin.value)

    def _next_end(self) -> Expression:
        """Count another step, and give the time at which it ends."""
        self._taken.value += 1
        return where(self._taken.value < self._steps.value, self._time_reached(), self._end.value)

    def _attempt(self, length: Expression, increments: list[Expression]) -> State:
        step = Step(self.path, length, increments)
        state = self._scheme(step)
        self._check(step, state)
        return state

    def _check(self, step: Step, reached: State) -> None:
        self._check_clipped(step)
        self.path.fail(~isfinite(total(reached.values())), "step", step.length)

    def _check_clipped(self, step: Step) -> None:
        """Counting a variable as 0 is right only if its drift and noise really keep it from falling."""
        declared = [name for name in self.form.clipped if self.equations.walls[name].kind is NonNegative]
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
        walls, before = self.equations.walls[name].bound(self.path.constant), self.path.read([name])[name]
        if not walls.confines:
            return value
        return where(
            before < walls.low,
            maximum(value, before),
            where(before > walls.high, minimum(value, before), value),
        )

    def _accept(self, state: State, time: Expression) -> None:
        state = pushed_off_walls(self.path, state, time - self.path.time.value)
        latent = {name: self._held_back(name, state[name]) for name in self.form.clipped}
        self.path.write(self.path.confined(state) | latent)
        self.path.time.value = time
