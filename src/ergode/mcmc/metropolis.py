"""Metropolis steps of three kinds, which share one evaluation of the density.

A *single* step moves one coordinate, with a scale of its own; it finds the scales, and anneals. A *walk* is
the usual random walk. A *pull* shrinks the point towards the centre and adds noise in a way that leaves a
Student t law unchanged (a t-preconditioned Crank-Nicolson step), so the acceptance ratio only has to correct
for the difference between that law and the target. At full scale it is an independent draw.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ergode.distributions import Gamma
from ergode.engine.expression import INT, Expression, cast, where
from ergode.engine.functions import clip, exp, log, minimum, multiply_add, sqrt
from ergode.engine.lanes import Variable, argument, masked, when
from ergode.mcmc.driver import Chains, middle
from ergode.mcmc.frame import Frame, Rows, flag
from ergode.mcmc.target import Place, Whitened

# Of this many steps in a row, the setting "walks" says how many are walks.
CYCLE = 8
# The rows after the place. Those for walks are followed by their twins for pulls.
SCALE, JUMPS, ACCEPTED, SINGLE_SCALES = 0, 2, 4, 5


def accept(frame: Frame, gain: Expression) -> Expression:
    """Metropolis's rule for the logarithm of the ratio. NaN, from two impossible points, rejects."""
    return Variable(gain + frame.stream.exponential() > 0).value


def adapted(scale: Expression, accepted: Expression, aim: Any) -> Expression:
    """A scale nudged so that the share `aim` of steps is accepted. The setting "rate" is 0 after warm-up."""
    rate = argument("rate")
    return scale * where(accepted, exp(rate * (1 - aim)), exp(-rate * aim))


@dataclass(frozen=True)
class MetropolisSampler(Whitened):
    statistics: ClassVar[tuple[str, ...]] = ("lp", "acceptance_rate")

    @property
    def rows(self) -> int:
        return self.after_place + SINGLE_SCALES + self.size

    def own(self, state: np.ndarray) -> np.ndarray:
        return state[self.after_place :]

    def first_settings(self) -> dict[str, Any]:
        halved = 0.5 if self.density.noisy else 1.0  # Noise rejects steps however short they are.
        aims = {"single aim": 0.44 * halved, "joint aim": 0.234 + 0.2 / self.size, "longest single": np.inf}
        moves = {"single": 0, "leaping": 0, "walks": CYCLE // 2, "degrees": 5.0, "core": 5.0}
        return {
            **aims,
            **moves,
            "beta": 1.0,
            "rate": 0.0,
            "strict": 1,
            "still": 0,
            "spread": 0.0,
            "bent": 0,
            "bends": np.zeros(5),
        }

    def step(self, frame: Frame, count: Expression) -> None:
        here, there = Place(frame.state, self.size), Place.new(self.size)
        own = frame.state.part(self.after_place, SINGLE_SCALES + self.size)
        single, pulling = flag("single"), cast(count % CYCLE >= argument("walks", INT), INT)
        coordinate = count % self.size
        scale_row = where(single, SINGLE_SCALES + coordinate, SCALE + pulling)
        correction, jump = Variable(0.0), Variable(0.0)
        with when(single):
            there.z.copy(here.z)
            normal, other = frame.stream.normal_pair()
            # A ratio of normals is a Cauchy step, which can leave a well even if the scale has shrunk to it.
            stride = own[scale_row] * where(flag("leaping"), normal / abs(other), normal)
            stride *= exp(argument("spread") * other)
            longest = argument("longest single")
            there.z[coordinate] += where(flag("still"), 0.0, clip(stride, -longest, longest))
        with when(~single):
            correction.value, jump.value = self._propose(frame, here.z, there.z, own[scale_row], pulling != 0)
        self.evaluate(frame, there)
        gain = (there.base - here.base) + argument("beta") * (there.value - here.value) + correction.value
        accepted = accept(frame, gain) | flag("still")
        with masked(accepted):
            here.rows.copy(there.rows)
            own[ACCEPTED] += 1.0
            own[JUMPS + pulling] += jump.value
        aim = where(single, argument("single aim"), argument("joint aim"))
        with when(argument("rate") > 0):
            longest = where(single, argument("longest single"), where(pulling != 0, 1.0, np.inf))
            own[scale_row] = minimum(adapted(own[scale_row], accepted, aim), longest)

    def _propose(
        self, frame: Frame, old: Rows, new: Rows, scale: Expression, pulling: Expression
    ) -> tuple[Expression, Expression]:
        """Fill `new`, and return the Hastings term and the squared length of the step."""
        noise, shape = Rows.new(self.size), (argument("degrees") + self.size) / 2
        noise.fill_with_normals(frame.stream)
        spread, kept, before = Variable(scale), Variable(1.0), old.dot(old)
        with when(pulling):
            precision = Gamma(shape, 0.5).draw(frame.stream)
            spread.value = scale * sqrt((argument("core") + before) / precision)
            kept.value = sqrt(1 - scale * scale)
        new.assign(lambda row: multiply_add(spread.value, noise[row], kept.value * old[row]))
        after, correction = new.dot(new), Variable(0.0)
        with when(pulling):
            correction.value = shape * log((argument("core") + after) / (argument("core") + before))
        return correction.value, before + after - 2 * new.dot(old)

    def report(self, frame: Frame) -> list[Expression]:
        row = self.after_place + ACCEPTED
        accepted = frame.state[row]
        frame.state[row] = 0.0
        return [Place(frame.state, self.size).value, accepted / argument("thin", INT)]

    def tune(self, chains: Chains) -> None:
        own, walks = self.own(chains.state), chains.settings["walks"]
        own[SCALE : SCALE + 2] = middle(own[SCALE : SCALE + 2])
        walked, pulled = own[JUMPS : JUMPS + 2].sum(axis=1) / (walks, CYCLE - walks)
        own[JUMPS : JUMPS + 2] = 0.0
        # Walks always keep a share: they leave the places that the t law fits badly, where pulls stick.
        chains.settings["walks"] = (
            1 if pulled > 4 * walked else CYCLE // 2 if pulled > walked / 2 else CYCLE - 2
        )
