"""Gibbs updates for an unknown whose conditional is known only as a log density."""

import abc
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ergode.engine.expression import FLOAT, INT, Expression, cast, element, where
from ergode.engine.functions import exp, floor, log, maximum, minimum
from ergode.engine.lanes import Variable, fail, masked, span, when
from ergode.mcmc import methods
from ergode.mcmc.driver import Chains, Trouble
from ergode.mcmc.frame import Frame, Rows
from ergode.mcmc.metropolis import accept, adapted
from ergode.mcmc.model import Model
from ergode.mcmc.slicing import slice_step
from ergode.mcmc.sweeps import Update
from ergode.mcmc.target import Density
from ergode.mcmc.unknowns import Unknown, size_of
from ergode.mcmc.updates import level_at

_ACCEPTANCE_AIM = 0.44
# The widest leap, on the real line that bounds are mapped to. Nearer to a bound, formulas lose their digits.
_FARTHEST = 4.0
# Spread evenly over a grid's cells, so that none is out of reach because of the value at its middle.
_EVEN_SHARE = 0.01


@dataclass(frozen=True)
class Entrywise(Update):
    unknown: Unknown
    density: Density
    evaluations: ClassVar[int]

    @property
    def formulas(self) -> list[Expression]:
        return [self.density.value]

    def cost(self, model: Model) -> float:
        return self.unknown.size * self.evaluations * (model.effort(self.formulas)[1] + 100)

    def check(self, chains: Chains) -> None:
        point = chains.state[: chains.sampler.size, 0]
        if not np.isfinite(chains.model.evaluate(self.density.value, point)):
            methods.refuse_start(chains, self.density, point)

    def apply(self, frame: Frame) -> Expression | None:
        accepted, own = Variable(0.0), self.unknown
        # On an open side, a leap finds an angle's copies, or values so large that a formula is all rounding.
        frame = frame if own.below and own.above and not own.mixed else replace(frame, leaping=cast(False))
        with span(own.offset, own.offset + own.size, interruptible=True) as row:
            share = self.move(frame, row)
            accepted.value += 0.0 if share is None else cast(share, FLOAT) / own.size
        return None if share is None else accepted.value

    @abc.abstractmethod
    def move(self, frame: Frame, row: Expression) -> Expression | None:
        """Update one entry. Return whether its proposal was accepted, if there is one."""

    def level(self, frame: Frame, row: Expression, value: Any) -> Expression:
        """Write a value to the state, and return the log density there."""
        frame.state[row] = value
        return level_at(frame, self.density.label, self.density.value, frame.state)

    def free_level(self, frame: Frame, row: Expression, free: Expression) -> Expression:
        """`level` for a point on the real line, with its Jacobian."""
        value, _, volume = self.unknown.constrain(row, free)
        level = Variable(volume)
        with masked(level.value > -np.inf):
            level.value += self.level(frame, row, value)
        return level.value

    def origin(self, frame: Frame, row: Expression) -> Expression:
        """The entry on the real line. A whole number stands for a whole cell, so a point in that is drawn."""
        within = frame.stream.uniform() - 0.5 if self.unknown.whole else 0.0
        return Variable(self.unknown.free(row, frame.state[row] + within)).value

    def reach(self, frame: Frame, width: Expression) -> Expression:
        """The width for this step. Leaps, on every scale, find a conditional's other modes."""
        reach = Variable(width)
        with when(frame.leaping):
            reach.value *= exp(frame.stream.uniform() * log(maximum(_FARTHEST / width, 1.0)))
        return reach.value


class SliceUpdate(Entrywise):
    evaluations = 8

    def move(self, frame: Frame, row: Expression) -> None:
        origin, old, width_row = self.origin(frame, row), frame.state[row], size_of(frame.layout) + row
        width = frame.state[width_row]
        reach = self.reach(frame, width)
        point = slice_step(frame.stream, origin, reach, lambda free: self.free_level(frame, row, free))
        frame.state[row] = where(point == origin, old, frame.state[row])
        # A good width is about three times the usual move.
        frame.state[width_row] = where(
            frame.leaping, width, adapted(width, abs(point - origin) > width / 4, 0.5)
        )


class WalkUpdate(Entrywise):
    evaluations = 2

    def move(self, frame: Frame, row: Expression) -> Expression:
        origin, old, width_row = self.origin(frame, row), frame.state[row], size_of(frame.layout) + row
        before, width = self.free_level(frame, row, origin), frame.state[width_row]
        tried = origin + self.reach(frame, width) * frame.stream.normal()
        accepted = accept(frame, self.free_level(frame, row, tried) - before)
        frame.state[row] = where(accepted, frame.state[row], old)
        frame.state[width_row] = where(frame.leaping, width, adapted(width, accepted, _ACCEPTANCE_AIM))
        return accepted


@dataclass(frozen=True)
class TableUpdate(Entrywise):
    """Over the `count` values in the buffer `values`, or else over as many cells between the bounds.

    A draw from the cells is only a proposal, so the grid's coarseness costs efficiency and not accuracy.
    """

    count: int
    values: str | None
    evaluations = 1

    def cost(self, model: Model) -> float:
        return self.count * super().cost(model)

    def check(self, chains: Chains) -> None:
        """Any start will do."""

    def move(self, frame: Frame, row: Expression) -> Expression | None:
        old, low = frame.state[row], element("low", row)
        width = (element("high", row) - low) / self.count
        weights, highest, total = Rows.new(self.count), Variable(-np.inf), Variable(0.0)
        with span(0, self.count, interruptible=True) as cell:
            point = low + (cell + 0.5) * width if self.values is None else element(self.values, cell)
            weights[cell] = self.level(frame, row, point)
            highest.value = maximum(highest.value, weights[cell])
        frame.state[row] = old
        trouble = Trouble(self.density.label, "is -inf all over its grid", "Move the grid, or the start.")
        fail(highest.value == -np.inf, trouble, frame.state.scratch)
        even = _EVEN_SHARE / self.count if self.values is None else 0.0
        with span(0, self.count) as cell:
            weights[cell] = exp(weights[cell] - highest.value) + even
            total.value += weights[cell]
        left, chosen = Variable(frame.stream.uniform() * total.value), Variable(0)
        with span(0, self.count) as cell:
            chosen.value = where((left.value > 0) & (weights[cell] > 0), cell, chosen.value)
            left.value -= weights[cell]
        if self.values is not None:
            frame.state[row] = element(self.values, chosen.value)
            return None
        former = cast(minimum(floor((old - low) / width), self.count - 1.0), INT)
        before = self.level(frame, row, old) - log(weights[former])
        after = self.level(frame, row, low + (chosen.value + frame.stream.uniform()) * width)
        accepted = accept(frame, after - log(weights[chosen.value]) - before)
        frame.state[row] = where(accepted, frame.state[row], old)
        return accepted
