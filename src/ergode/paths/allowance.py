"""Inside a kernel: keep steps that adapt from shrinking, or from going on, without end."""

from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression, where
from ergode.engine.functions import clip, maximum, multiply_add
from ergode.engine.lanes import Buffer, Variable, argument, when
from ergode.paths.path import Path
from ergode.paths.triggers import Triggers

# A shorter step would be lost in the rounding of the time.
_SHARE_OF_THE_TIME = 2e-15
_FALL, _FAR_ABOVE = 0.25, 1e4
# An event that comes again within this share of the time is coming ever faster.
_RECURRENCE = 1e-10


class Tally:
    """Counts the steps that adapting shortens, and those that a jump or a crossing ends.

    A trial passes a finite "most_steps" for the first count, and finds both in the buffer "tally".
    """

    def __init__(self, path: Path) -> None:
        self._path, self.shortened, self.interrupted = path, Variable(0.0), Variable(0.0)

    def begin(self) -> None:
        self.shortened.value, self.interrupted.value = 0.0, 0.0

    def report(self) -> None:
        path, most = self._path, argument("most_steps")
        with when(most < np.inf):
            path.fail(self.shortened.value > most, "effort")
            # A lane that never had a path has counted nothing.
            with when(~path.running.value & (self.shortened.value + self.interrupted.value > 0)):
                Buffer("tally").write(2 * path.number.value, [self.shortened.value, self.interrupted.value])


class Allowance:
    """The shortest step is a share of the longest, from `least` to `most`.

    That share rises each time a shorter step is wanted, so a path that stays on a switch or a pole moves on.
    """

    def __init__(self, path: Path, density: Expression, least: float) -> None:
        self._path, self._least = path, least
        # Slowly enough for a path that is leaving a pole to outrun it.
        self._rise = 1 + 0.25 / density
        self._share = Variable(least)
        equations = path.equations
        by_chance = {*equations.noise.factors, *(name for jump in equations.jumps for name in jump.change)}
        self._last_fired = {
            watch: Variable(0.0)
            for watch, condition in enumerate(equations.conditions)
            if by_chance.isdisjoint(graph.symbols_in(condition.value))
        }

    def begin(self) -> None:
        self._share.value = self._least
        for time in self._last_fired.values():
            time.value = -np.inf

    def allowed(self, wanted: Expression, longest: Expression, most: Any) -> tuple[Expression, Expression]:
        """The step to take, and whether it is the shortest."""
        shortest = multiply_add(self._share.value, longest, _SHARE_OF_THE_TIME * self._path.time.value)
        forced = ~(wanted > shortest)
        factor = where(forced, self._rise, where(wanted > _FAR_ABOVE * shortest, _FALL, 1.0))
        self._share.value = clip(self._share.value * factor, self._least, most)
        return where(forced, shortest, wanted), forced

    def ease(self) -> None:
        self._share.value = maximum(self._share.value * 0.5, self._least)

    def settle(self, triggers: Triggers) -> None:
        """Act on the conditions. Bounces that come ever faster would end in a fall through the floor."""
        now, armed = self._path.time.value, {watch: triggers.armed[watch].value for watch in self._last_fired}
        triggers.settle()
        for watch, last in self._last_fired.items():
            with when(armed[watch] & ~triggers.armed[watch].value):
                self._path.fail(now - last.value < _RECURRENCE * now, "rebound", watch)
                last.value = now
