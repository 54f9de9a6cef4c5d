"""Tell a level ridge from a long, narrow peak by the profile likelihood.

Differences cannot: their errors lend a ridge some curvature, above all if it bends, and hide that of a long
peak. So a parameter that the others can nearly make up for is moved by itself, while they are fitted afresh.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ergode.fitting.free import Free
from ergode.fitting.newton import Peak, Search, newton

_SEARCH = Search(reach=0.01, near=1e-3, longest=math.inf, most_steps=12)
# A parameter is firm if the others leave it this share of its information, and this much of it.
_FIRM_SHARE, _FIRM_INFORMATION = 0.02, 1e-3
# In units of log-likelihood: the bend that a step aims at, a slight change, and none at all.
_BEND, _SLIGHT, _LEVEL = 1e-4, 1e-3, 3e-7
# The longest step as a share of the parameter's size, and the factor by which a step may change.
_STRIDE, _GROWTH = 0.3, 30.0
_MOST_ROUNDS = 30
# In standard errors: how far a ridge must take another parameter for that to be undetermined too.
_CARRIED = 0.02

AtEach = Callable[[np.ndarray], list[float]]


def firm_among(information: np.ndarray, among: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A mask of parameters whose peak is plain while the rest are held.

    Those whose `sizes` span the most widths come last, since a step of that order shows the most of a ridge.
    """
    left, firm = information, np.zeros(len(among), bool)
    for axis in np.argsort(sizes * sizes * information.diagonal()):
        if among[axis] and left[axis, axis] > max(_FIRM_SHARE * information[axis, axis], _FIRM_INFORMATION):
            left, firm[axis] = left - np.outer(left[axis], left[axis]) / left[axis, axis], True
    return firm


class Profiles(NamedTuple):
    """`at_each` is the log-likelihood and `information` its rough curvature, both in natural units."""

    at_each: AtEach
    free: Free
    information: np.ndarray

    def survey(
        self, point: np.ndarray, firm: np.ndarray, others: np.ndarray
    ) -> tuple[Peak, np.ndarray] | None:
        """The peak and a mask of those that it leaves undetermined, or None if a search fails."""
        roots, loose = np.sqrt(self.information.diagonal()[firm]), np.zeros(len(point), bool)
        axes = np.zeros((len(roots), len(point)))
        axes[:, firm] = (
            np.linalg.inv(np.linalg.cholesky(self.information[firm][:, firm] / np.outer(roots, roots)))
            / roots
        )
        if (peak := self._summit(point, axes)) is None:
            return None
        for axis in np.flatnonzero(others).tolist():
            if (found := self._follow(peak, axis)) is None:
                return None
            peak, loose = found[0], loose | found[1]
        return peak, loose

    def _summit(self, point: np.ndarray, axes: np.ndarray) -> Peak | None:
        value = self.at_each(point[None])[0]
        if value == -math.inf:
            return None
        return newton(self.at_each, point, value, axes, _SEARCH) if len(axes) else Peak(point, axes, value)

    def _follow(self, peak: Peak, axis: int) -> tuple[Peak, np.ndarray] | None:
        """Newton's method on one parameter's profile. A peak gains an axis, and a ridge gives its mask."""
        width = self.information[axis, axis] ** -0.5
        direction = (np.arange(len(peak.point)) == axis) - peak.covariance @ self.information[axis]
        step, ceiling, has_aimed = 0.1 * width, math.inf, False
        for _ in range(_MOST_ROUNDS):
            place = peak.point[axis]
            room = min(max(abs(place), width), place - self.free.low[axis], self.free.high[axis] - place)
            step = min(step, longest := min(_STRIDE * room, ceiling))
            up, down = (self._summit(peak.point + each * direction, peak.axes) for each in (step, -step))
            for side, other in ((up, down), (down, up)):
                # A ridge may end on one side, as a quarter of a circle does.
                is_telling = 2 * step > longest or other is None or other.value < peak.value - _SLIGHT
                if side and is_telling and abs(side.value - peak.value) < _LEVEL:
                    return peak, _carried(peak, side)
            if up is None or down is None:
                if (ceiling := step / 8) < 1e-3 * min(width, room):
                    return None
                continue
            direction = (up.point - down.point) / (2 * step)
            rise, bend = (up.value - down.value) / 2, 2 * peak.value - up.value - down.value
            if has_aimed and 2 * step > longest and bend / 2 < abs(rise) < _SLIGHT:  # Toward an asymptote.
                return peak, _carried(peak, up)
            ideal = min(step * math.sqrt(_BEND / max(abs(bend), _BEND / _GROWTH**2)), longest)
            if step / 3 < ideal < 2 * step and abs(rise) < bend / 4 and bend > _LEVEL:
                axes = np.vstack([peak.axes, direction * step / math.sqrt(bend)])
                return peak._replace(axes=axes), np.zeros(len(direction), bool)
            wanted = step * rise / max(abs(bend), _LEVEL / _GROWTH)
            move = math.copysign(min(abs(wanted), 3 * longest, 10 * _GROWTH * ideal), rise)
            has_aimed, step = move == wanted and 2 * step > longest, ideal
            tries = (
                self._summit(peak.point + share * move * direction, peak.axes) for share in (1, 0.3, 0.1)
            )
            peak = next((each for each in tries if each and each.value > peak.value), peak)
        return None


def _carried(peak: Peak, along: Peak) -> np.ndarray:
    return abs(along.point - peak.point) > _CARRIED * np.sqrt(peak.covariance.diagonal())
