"""The no-U-turn sampler (Hoffman and Gelman 2014), choosing among a path's points by their weights.

The lanes build their trees in step, so the checks for U-turns fall at the same leaves in all of them.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ergode.engine.expression import Expression, cast, where
from ergode.engine.functions import exp, minimum, multiply_add
from ergode.engine.lanes import Variable, argument, masked, span, when
from ergode.mcmc.driver import Chains
from ergode.mcmc.frame import Frame, Rows, each
from ergode.mcmc.target import Place, Whitened

_DEEPEST = 10
_DIVERGENCE = 1000.0
_ACCEPTANCE_AIM = 0.85
# The rows after the place.
STEP_SIZE, _ACCEPTANCE, _LEAPS, _DIVERGED = range(4)


class _End:
    """One end of the path."""

    def __init__(self, size: int) -> None:
        self.rows = Rows.new(4 * size + 2)
        self.place = Place(self.rows, size)
        self.gradient, self.momentum = self.rows.part(2 * size + 2, size), self.rows.part(3 * size + 2, size)

    def swap(self, other: "_End") -> None:
        with span(0, self.rows.size) as row:
            self.rows[row], other.rows[row] = other.rows[row], self.rows[row]

    def energy(self) -> Expression:
        return self.momentum.dot(self.momentum) / 2 - self.place.level


def _turned(first: Rows, last: Rows, total: Rows) -> Expression:
    return ~((first.dot(total) > 0) & (last.dot(total) > 0))


@dataclass(frozen=True)
class NoUTurnSampler(Whitened):
    statistics: ClassVar = ("lp", "step_size", "acceptance_rate", "n_steps", "diverging")

    @property
    def rows(self) -> int:
        return self.after_place + 4

    def step(self, frame: Frame, count: Expression) -> None:
        size, stream, own = self.size, frame.stream, frame.state.part(self.after_place, 4)
        here, near, far, total = Place(frame.state, size), _End(size), _End(size), Rows.new(size)
        near.place.z.copy(here.z)
        self.evaluate(frame, near.place, near.gradient)
        near.momentum.fill_with_normals(stream)
        far.rows.copy(near.rows)
        total.copy(near.momentum)
        # A fixed step can resonate with the period of a round target, and hide its U-turns.
        leap = Variable(own[STEP_SIZE] * (0.8 + 0.4 * stream.uniform()))
        energy, weight, going = Variable(near.energy()).value, Variable(1.0), Variable(True)
        own[_ACCEPTANCE] = own[_LEAPS] = 0.0
        with span(0, _DEEPEST) as depth, when(going.value):
            with masked(stream.uniform() < 0.5):
                near.swap(far)
                leap.value = -leap.value
            chosen, added, own_weight = self._double(frame, near, depth, leap.value, energy, going)
            with masked(going.value & (stream.uniform() * weight.value < own_weight)):
                here.rows.copy(chosen.rows)
            weight.value += own_weight
            total.assign(lambda row: total[row] + added[row])
            going.value &= ~_turned(near.momentum, far.momentum, total)
        own[_ACCEPTANCE] /= own[_LEAPS]
        own[STEP_SIZE] *= exp(argument("rate") * (own[_ACCEPTANCE] - _ACCEPTANCE_AIM))

    def _double(
        self,
        frame: Frame,
        end: _End,
        depth: Expression,
        leap: Expression,
        energy: Expression,
        going: Variable,
    ) -> tuple[Place, Rows, Expression]:
        """Add 2**depth points. Return one of them, the sum of their momenta and that of their weights."""
        size, own = self.size, frame.state.part(self.after_place, 4)
        chosen, total, weight = Place.new(size), Rows.new(size), Variable(0.0)
        # For each size of subtree, the momentum at the first leaf of the current one, and the sum from there.
        marks = Rows.new(2 * size * _DEEPEST)
        total.assign(lambda _: 0.0)
        with span(0, cast(1) << depth, interruptible=True) as leaf, when(going.value):
            self._leapfrog(frame, end, leap)
            gain = energy - end.energy()
            fine = Variable(gain > -_DIVERGENCE).value
            share = Variable(where(fine, exp(minimum(gain, 500.0)), 0.0)).value
            own[_ACCEPTANCE] += minimum(share, 1.0)
            own[_LEAPS] += 1.0
            own[_DIVERGED] = where(fine, own[_DIVERGED], 1.0)
            weight.value += share
            with masked(frame.stream.uniform() * weight.value < share):
                chosen.rows.copy(end.place.rows)
            sound = Variable(fine)
            with span(0, depth) as level:
                first, before = marks.part(2 * size * level, size), marks.part(2 * size * level + size, size)
                last = (cast(2) << level) - 1
                with when((leaf & last) == 0):
                    first.copy(end.momentum)
                    before.copy(total)
                with when((leaf & last) == last):
                    before.assign(lambda row: total[row] + end.momentum[row] - before[row])
                    sound.value &= ~_turned(first, end.momentum, before)
            total.assign(lambda row: total[row] + end.momentum[row])
            going.value &= sound.value
        return chosen, total, weight.value

    def _leapfrog(self, frame: Frame, end: _End, leap: Expression) -> None:
        def kick(row: Expression) -> None:
            end.momentum[row] = multiply_add(leap / 2, end.gradient[row], end.momentum[row])

        each(self.size, kick)
        end.place.z.assign(lambda row: multiply_add(leap, end.momentum[row], end.place.z[row]))
        self.evaluate(frame, end.place, end.gradient)
        each(self.size, kick)

    def report(self, frame: Frame) -> list[Expression]:
        own = frame.state.part(self.after_place, 4)
        statistics = [Place(frame.state, self.size).value, *(own[row] for row in range(4))]
        own[_DIVERGED] = 0.0
        return statistics

    def tune(self, chains: Chains) -> None:
        sizes = chains.state[self.after_place + STEP_SIZE]
        sizes[:] = np.median(sizes)
