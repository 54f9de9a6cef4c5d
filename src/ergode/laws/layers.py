"""The block of cells at a wall that paths approach but never reach, where a stationary law is a power law."""

import math

import numpy as np

from ergode.laws.meshes import FINEST

_AT_WALL, _THINNEST, _DIED_OUT, _FIRST_POWER = 1e-4, 1e-50, 0.98, 4.0


class Layer:
    """Its cells cannot follow the power law, so its `length` is such that it holds little probability.

    `distance` is that of the start from the wall. A `power` of NaN has to be learned from solutions.
    `unresolved` is the probability that lies nearer to the wall than any cells can follow.
    """

    def __init__(self, wall: float, distance: float, power: float, may_grow: bool) -> None:
        self.wall, self._distance, self._may_grow = wall, distance, may_grow
        self.is_learned, self.takes_all = math.isnan(power), False
        self._suit(_FIRST_POWER if self.is_learned else power)

    def _suit(self, power: float) -> None:
        self.length = max(self._distance * _AT_WALL ** (1 / power), _THINNEST, FINEST * abs(self.wall))
        self.unresolved = max(min(self.length / self._distance, 1.0) ** power - _AT_WALL, 0.0)

    @property
    def is_steep(self) -> bool:
        """Whether solutions have shown the density to be infinite at the wall."""
        return self.is_learned and self.length < _AT_WALL * self._distance / 2

    def learn(self, edges: np.ndarray, masses: np.ndarray) -> bool:
        """Take the power from this law. The result says whether the layer has become thinner."""
        before, totals = self.length, np.append(0, masses.cumsum())
        offsets = np.outer([before, math.sqrt(before * self._distance)], [-1, 1])
        share, near = np.ptp(np.interp(self.wall + offsets, edges, totals), axis=1)
        if not (self.is_learned and share > 3 * _AT_WALL):
            return False
        # By stages, as a law that fills the block may only live far nearer the wall than the start.
        self._suit(np.log(min(share, math.sqrt(_AT_WALL))) / np.log(before / self._distance))
        if self.length == before:
            # How near the wall a path lies matters only if it can grow back from there.
            self.unresolved, self.takes_all = share * self._may_grow, near > _DIED_OUT
        return self.length != before
