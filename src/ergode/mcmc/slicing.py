"""Slice sampling with stepping out and shrinkage (Neal, Annals of Statistics 31, 2003)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from ergode.engine.expression import Expression, where
from ergode.engine.functions import floor
from ergode.engine.lanes import Variable, masked, repeat
from ergode.engine.streams import Stream
from ergode.mcmc.driver import Chains
from ergode.mcmc.frame import Frame
from ergode.mcmc.target import Place, Whitened

_MOST_WIDTHS = 64
# In standard deviations.
_WIDTH = 3.0
_START, _LEFT, _RIGHT, _SHRINK, _DONE = range(5)


def slice_step(
    stream: Stream,
    origin: Expression,
    width: Expression | float,
    level_at: Callable[[Expression], Expression],
    level: Expression | None = None,
) -> Expression:
    """A new point on a line, which is also the last that `level_at` is called at in each lane.

    Lanes go through the stages at their own pace, and share one evaluation in each round. `level` is that
    at the origin, if it is known.
    """
    left = Variable(origin - width * stream.uniform())
    right, point, depth = Variable(left.value + width), Variable(origin), Variable(stream.exponential()).value
    lefts = Variable(floor(_MOST_WIDTHS * stream.uniform()))
    rights = Variable(_MOST_WIDTHS - 1 - lefts.value)
    stage = Variable(_START if level is None else _LEFT)
    height = Variable(0.0 if level is None else level - depth)
    with repeat(lambda: stage.value != _DONE):
        now, inner = stage.value, left.value + (right.value - left.value) * stream.uniform()
        ends = where(now == _LEFT, left.value, right.value)
        point.value = where(now == _START, origin, where(now == _SHRINK, inner, ends))
        found = level_at(point.value)
        inside = Variable(found > height.value).value
        height.value = where(now == _START, found - depth, height.value)
        for own, end, steps, step in ((_LEFT, left, lefts, -width), (_RIGHT, right, rights, width)):
            with masked((now == own) & inside & (steps.value > 0)):
                end.value += step
                steps.value -= 1
                stage.value -= 1
        with masked((now == _SHRINK) & ~inside & (point.value != origin)):
            left.value = where(point.value < origin, point.value, left.value)
            right.value = where(point.value < origin, right.value, point.value)
            stage.value -= 1
        stage.value += 1
    return point.value


@dataclass(frozen=True)
class SliceSampler(Whitened):
    """A step moves along one of the whitened axes."""

    statistics: ClassVar = ("lp",)

    @property
    def rows(self) -> int:
        return self.after_place

    def step(self, frame: Frame, count: Expression) -> None:
        here, there, axis = Place(frame.state, self.size), Place.new(self.size), count % self.size
        there.z.copy(here.z)

        def level_at(position: Expression) -> Expression:
            there.z[axis] = position
            self.evaluate(frame, there)
            return there.level

        slice_step(frame.stream, here.z[axis], _WIDTH, level_at, here.level)
        here.rows.copy(there.rows)

    def report(self, frame: Frame) -> list[Expression]:
        return [Place(frame.state, self.size).value]

    def tune(self, chains: Chains) -> None:
        """Whitening is all the tuning that it needs."""
