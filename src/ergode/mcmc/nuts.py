"""The no-U-turn sampler (Hoffman and Gelman 2014), choosing among a path's points by their weights.

The lanes build their trees in step, so the checks for U-turns fall at the same leaves in all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ergode.engine.expression import INT, Expression, cast, where
from ergode.engine.functions import exp, minimum, multiply_add
from ergode.engine.lanes import Variable, argument, masked, span, when
from ergode.mcmc.driver import Chains
from ergode.mcmc.frame import Frame, Rows, each, flag
from ergode.mcmc.target import Place, Whitened

# Until the coordinates fit, paths would be long and of little use. Each round of warm-up lets them double.
FIRST_DEPTH, DEEPEST = 4, 10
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


def _turned(first: Rows, last: Rows, total: Callable[[Any], Expression]) -> Expression:
    """From the momenta at the ends of a stretch, and the sum of all its momenta by row."""
    sums = Variable(0.0), Variable(0.0)

    def add(row: Any) -> None:
        along = total(row)
        for own, end in zip(sums, (first, last), strict=True):
            own.value = multiply_add(end[row], along, own.value)

    each(first.size, add)
    return ~((sums[0].value > 0) & (sums[1].value > 0))


class _Mark:
    """A leaf's momentum, and the sum of those before it."""

    def __init__(self, rows: Rows) -> None:
        self._momentum, self._before = rows.part(0, rows.size // 2), rows.part(rows.size // 2, rows.size // 2)

    def set(self, momentum: Rows, total: Rows) -> None:
        self._momentum.copy(momentum)
        self._before.copy(total)

    def turned(self, momentum: Rows, total: Rows) -> Expression:
        """Over the stretch from here to a later leaf."""
        return _turned(self._momentum, momentum, lambda row: total[row] + momentum[row] - self._before[row])


def _subtrees_turned(
    marks: Rows, leaf: Expression, depth: Expression, momentum: Rows, total: Rows
) -> Expression:
    """Check each subtree, and each of its halves with one leaf of the other.

    On a round target, a half may fall just short of a U-turn while the whole has come full circle.
    """
    turned, width = Variable(False), 2 * total.size
    with span(0, depth) as level:
        first, middle = (_Mark(marks.part((2 * level + part) * width, width)) for part in range(2))
        half = cast(1) << level
        place = leaf & (2 * half - 1)
        with when(place == 0):
            first.set(momentum, total)
        with when((place == half - 1) & (level > 0)):
            middle.set(momentum, total)
        with when((place == half) | (place == 2 * half - 1)):
            turned.value |= first.turned(momentum, total)
        with when((place == 2 * half - 1) & (level > 0)):
            turned.value |= middle.turned(momentum, total)
    return turned.value


@dataclass(frozen=True)
class NoUTurnSampler(Whitened):
    statistics: ClassVar = ("lp", "step_size", "acceptance_rate", "n_steps", "diverging")

    @property
    def rows(self) -> int:
        return self.watched.stop

    @property
    def lasting(self) -> int:
        return self.after_place + 4

    @property
    def watched(self) -> range:
        """The point at which the last step began, and the gradient there."""
        return range(self.lasting, self.lasting + 2 * self.size)

    def step(self, frame: Frame, count: Expression) -> None:
        size, stream, own = self.size, frame.stream, frame.state.part(self.after_place, 4)
        here, near, far, total = Place(frame.state, size), _End(size), _End(size), Rows.new(size)
        joint = Rows.new(size)
        near.place.z.copy(here.z)
        self.evaluate(frame, near.place, near.gradient)
        with when(flag("warming")):
            frame.state.part(self.watched.start, size).copy(here.z)
            frame.state.part(self.watched.start + size, size).copy(near.gradient)
        near.momentum.fill_with_normals(stream)
        far.rows.copy(near.rows)
        total.copy(near.momentum)
        # A fixed step can resonate with the period of a round target, and hide its U-turns.
        leap = Variable(own[STEP_SIZE] * (0.8 + 0.4 * stream.uniform()))
        energy, weight, going = Variable(near.energy()).value, Variable(1.0), Variable(True)
        own[_ACCEPTANCE] = own[_LEAPS] = 0.0
        with span(0, argument("deepest", INT)) as depth, when(going.value):
            with masked(stream.uniform() < 0.5):
                near.swap(far)
                leap.value = -leap.value
            joint.copy(near.momentum)
            chosen, first, added, own_weight = self._double(frame, near, depth, leap.value, energy, going)
            with masked(going.value & (stream.uniform() * weight.value < own_weight)):
                here.rows.copy(chosen.rows)
            weight.value += own_weight
            going.value &= ~_turned(far.momentum, first, lambda row: total[row] + first[row])
            going.value &= ~_turned(joint, near.momentum, lambda row: added[row] + joint[row])
            total.assign(lambda row: total[row] + added[row])
            going.value &= ~_turned(near.momentum, far.momentum, total.__getitem__)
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
    ) -> tuple[Place, Rows, Rows, Expression]:
        """Add 2**depth points. Return one of them, the first momentum, and sums of momenta and weights."""
        size, own = self.size, frame.state.part(self.after_place, 4)
        chosen, total, weight = Place.new(size), Rows.new(size), Variable(0.0)
        first, marks = Rows.new(size), Rows.new(4 * size * DEEPEST)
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
            with when(leaf == 0):
                first.copy(end.momentum)
            turned = _subtrees_turned(marks, leaf, depth, end.momentum, total)
            total.assign(lambda row: total[row] + end.momentum[row])
            going.value &= fine & ~turned
        return chosen, first, total, weight.value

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
        sizes[:] = np.exp(np.log(sizes).mean())
        chains.settings["deepest"] = min(chains.settings["deepest"] + 1, DEEPEST)
