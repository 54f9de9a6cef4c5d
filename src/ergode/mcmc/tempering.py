"""Parallel tempering. Each chain owns a ladder of ever flatter targets, and reports its coldest rung."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ergode.engine.expression import INT, Expression, element
from ergode.engine.functions import multiply_add
from ergode.engine.lanes import argument, masked, span
from ergode.mcmc.driver import Chains
from ergode.mcmc.frame import Frame, Rows
from ergode.mcmc.metropolis import accept, adapted
from ergode.mcmc.target import Place, Whitened
from ergode.mcmc.unknowns import is_lattice

# The hottest rung is wider than the target by about the root of this.
_HOTTEST = 1e5
# A power of a heavy-tailed density can be improper, so hot rungs lean on a normal law this wide.
_REACH = 1000.0


@dataclass(frozen=True)
class TemperingSampler(Whitened):
    """Each rung has a place and then its scale. A last row counts the swaps."""

    statistics: ClassVar = ("lp", "swap_rate")

    @property
    def rungs(self) -> int:
        """Neighbours then swap about a third of the time on a normal target."""
        return 1 + math.ceil(math.log(_HOTTEST) * (self.size + 1) ** 0.5 / 2)

    @property
    def rows(self) -> int:
        return self.rungs * (self.after_place + 1) + 1

    def first_state(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A ladder at each of the places, and the power of the target on each rung."""
        betas = np.geomspace(1, 1 / _HOTTEST, self.rungs)
        ones = np.ones((1, places.shape[1]))
        rungs = [np.concatenate([places, 2.38 / (beta * self.size) ** 0.5 * ones]) for beta in betas]
        return np.concatenate([*rungs, 0 * ones]), betas

    def _rung(self, frame: Frame, rung: Expression) -> tuple[Place, Rows]:
        rows = frame.state.part(rung * (self.after_place + 1), self.after_place + 1)
        return Place(rows, self.size), rows.part(self.after_place, 1)

    def step(self, frame: Frame, count: Expression) -> None:
        there = Place.new(self.size)
        with span(0, self.rungs) as rung:
            here, scale = self._rung(frame, rung)
            self._propose(frame, here.z, there.z, scale[0], count)
            self.evaluate(frame, there)
            gain = self._leaning(there) - self._leaning(here)
            gain += element("betas", rung) * (self._excess(there) - self._excess(here))
            accepted = accept(frame, gain)
            with masked(accepted):
                here.rows.copy(there.rows)
            scale[0] = adapted(scale[0], accepted, argument("joint aim"))
        # Even and odd pairs take turns, which carries a point up or down the ladder without dithering.
        with span(count % 2, self.rungs - 1, 2) as rung:
            colder, hotter = self._rung(frame, rung)[0], self._rung(frame, rung + 1)[0]
            gap = element("betas", rung) - element("betas", rung + 1)
            with masked(accept(frame, gap * (self._excess(hotter) - self._excess(colder)))):
                there.rows.copy(colder.rows)
                colder.rows.copy(hotter.rows)
                hotter.rows.copy(there.rows)
                frame.state[self.rows - 1] += 2 / (self.rungs - 1)

    def report(self, frame: Frame) -> list[Expression]:
        swaps = frame.state[self.rows - 1]
        frame.state[self.rows - 1] = 0.0
        return [Place(frame.state, self.size).value, swaps / argument("thin", INT)]

    def tune(self, chains: Chains) -> None:
        scales = chains.state[self.after_place :: self.after_place + 1]
        scales[:] = np.median(scales, axis=1, keepdims=True)

    def _propose(self, frame: Frame, old: Rows, new: Rows, scale: Expression, count: Expression) -> None:
        if is_lattice(self.layout):  # A joint step that is short enough to be accepted would change nothing.
            new.copy(old)
            new[count % self.size] += scale * frame.stream.normal()
            return
        noise = Rows.new(self.size)
        noise.fill_with_normals(frame.stream)
        new.assign(lambda row: multiply_add(scale, noise[row], old[row]))

    def _leaning(self, place: Place) -> Expression:
        """What is left of the target at infinite heat. On a lattice, that is the even law."""
        return place.base if is_lattice(self.layout) else place.z.dot(place.z) * (-0.5 / _REACH**2)

    def _excess(self, place: Place) -> Expression:
        return place.level - self._leaning(place)
