"""Intervals from the profile likelihood: the values that a likelihood ratio test would not reject.

The curvature at the peak misleads wherever a standard error depends on the estimates. A series that happened
to stay near its mean gives a fast reversion, and with it a far too narrow interval for that mean.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ergode.fitting.free import Free

# In standard errors: how near the end a search stops and extrapolates, and the longest last step of a climb.
_CLOSE, _NEAR = 0.12, 0.45
# In unbounded coordinates: the longest step, and how far a profile is followed if level, and at most.
_LONGEST_STEP, _FAR, _ENDLESS = 2.0, 3.9, 20.0
# The most that a step, or an axis, may grow at once.
_GROWTH = 3.0
# The share by which the curvature along an axis may differ from 1, for the axes to be kept.
_CHANGED = 0.5
_MOST_STEPS = 30
# Moves off a bound, in unbounded coordinates, and the fall in log-likelihood that ends them.
_DISTANCES, _FELT = np.arange(1.0, 41, 1.5), 0.1
_ROUNDING, _UNKNOWN_VARIANCE = 1e-13, 0.01


class Station(NamedTuple):
    """The best point with one coordinate held. `depth` is the root of twice its fall from the peak.

    The rows of `axes` span the other coordinates, and are about a standard error long.
    """

    point: np.ndarray
    axes: np.ndarray
    value: float
    depth: float = 0.0


@functools.cache
def _pairs(count: int) -> tuple[np.ndarray, ...]:
    return np.tril_indices(count, -1)


def _has_levelled(travelled: float, before: Station, last: Station, depth: float) -> bool:
    """Whether a profile will never reach this depth. One that is shallow but steepening still may."""
    rise = last.depth - before.depth
    return abs(travelled) > (_FAR if rise < min(before.depth, depth - last.depth) else _ENDLESS)


class Landscape:
    """The log-likelihood `at` around its peak. Differences span `reach` standard errors.

    Those that are `moving` are fitted afresh along a profile, even if they have no standard error.
    """

    def __init__(
        self,
        at: Callable[[np.ndarray], float],
        free: Free,
        estimate: np.ndarray,
        covariance: np.ndarray,
        reach: float,
        moving: np.ndarray,
    ) -> None:
        self._at, self._reach, self._moving = at, reach, np.flatnonzero(moving).tolist()
        self.free, self._known = free, known = copy.copy(free), covariance.diagonal() > 0
        # The scale of the start may be far off, and would bend a straight ridge.
        free.scale = 10 * (abs(estimate) + np.where(known, np.sqrt(covariance.diagonal()), free.scale))
        slopes = free.slopes(point := free.unbounded(estimate))
        self._spread = np.where(np.outer(known, known), covariance / np.outer(slopes, slopes), 0.0)
        self._spread += np.diag(np.where(known, _ROUNDING * self._spread.diagonal(), _UNKNOWN_VARIANCE))
        self.peak = Station(point, self._axes(self._moving), at(estimate))

    def _at_each(self, points: np.ndarray) -> list[float]:
        return [self._at(each) for each in self.free.natural(points)]

    def _axes(self, order: list[int]) -> np.ndarray:
        """Each leaves the coordinates before it in this order alone."""
        axes = np.zeros((len(order), len(self._spread)))
        axes[:, order] = np.linalg.cholesky(self._spread[order][:, order]).T
        return axes

    def moved(self, near: Station, axis: int, place: float) -> Station:
        """With a parameter that is not `moving` at another value."""
        point = near.point.copy()
        point[axis] = self.free.unbounded(np.full(len(point), place))[axis]
        return self._climbed(point, near.axes)

    def ends(self, depths: np.ndarray, among: np.ndarray | bool = True) -> np.ndarray:
        """The low and the high ends, which on a parabola are `depths` standard errors away, or NaN."""
        ends = np.full((2, len(self._known)), np.nan)
        for axis in np.flatnonzero(self._known & among).tolist():
            axes = self._axes([axis, *(each for each in self._moving if each != axis)])
            peak = self.peak._replace(axes=axes[1:])
            for side, depth in enumerate(depths[:, axis].tolist()):
                heading = axes[0] * min(depth, _LONGEST_STEP / abs(axes[0]).max()) * (2 * side - 1)
                ends[side, axis] = self._outermost(axis, depth, peak, heading)
        return np.sort(self.free.natural(ends), axis=0)

    @functools.cached_property
    def _releases(self) -> list[np.ndarray]:
        """For each parameter at a bound, a move off it to where the likelihood begins to feel it."""
        found, stuck = [], self.free.bounded & ~self._known
        for unit in (np.eye(len(stuck))[axis] for axis in self._moving if stuck[axis]):
            for moves in (_DISTANCES[:, None] * unit, -_DISTANCES[:, None] * unit):
                has_fallen = np.array(self._at_each(self.peak.point + moves)) < self.peak.value - _FELT
                if (first := has_fallen.argmax()) > 0:
                    found.append(moves[first])
        return found

    def _outermost(self, axis: int, depth: float, peak: Station, heading: np.ndarray) -> float:
        """At a bound the coordinates are so flat that no climb leaves it, though the profile may."""
        end, last = self._end(axis, depth, peak, peak.point + heading)
        for release in self._releases if math.isfinite(end) else ():
            point = np.where(release, self.peak.point + release, last.point)
            if (freed := self._climbed(point, peak.axes)).depth < min(last.depth, depth) - _CLOSE:
                end, last = self._end(axis, depth, freed, freed.point + heading / 2)
        return end

    def _end(self, axis: int, depth: float, inside: Station, aim: np.ndarray) -> tuple[float, Station]:
        """With the last station. By secants, which once the end is passed keep well within the bracket."""
        last, outside = inside, None
        for _ in range(_MOST_STEPS):
            before, last = last, self._climbed(aim, inside.axes)
            inside, outside = (last, outside) if last.depth < depth else (inside, last)
            other = before if outside is None else inside if last is outside else outside
            share = (depth - last.depth) / (other.depth - last.depth or -1e-9)
            if abs(last.depth - depth) < _CLOSE * min(1.0, 0.25 / max(abs(share), 1e-9)):
                return last.point[axis] + share * (other.point[axis] - last.point[axis]), last
            if outside is not None:
                share = min(max(share, 0.1), 0.9) if math.isfinite(share) and share else 0.5
            elif _has_levelled(travelled := last.point[axis] - self.peak.point[axis], before, last, depth):
                return travelled * math.inf, last
            else:
                longest = min(_GROWTH, _LONGEST_STEP / abs(last.point[axis] - other.point[axis]))
                share = max(share, -longest) if share < 0 else -longest
            aim = last.point + share * (other.point - last.point)
        return aim[axis], last

    def _climbed(self, point: np.ndarray, axes: np.ndarray) -> Station:
        """Newton's method. Unlike a search for a peak, it is content with a level ridge."""
        value = self._at_each(point[None])[0]
        for _ in range(_MOST_STEPS if len(axes) and value > -math.inf else 0):
            axes, slopes = self._surveyed(point, value, axes)
            if slopes @ slopes < _NEAR**2:
                point, value = point + slopes @ axes, value + slopes @ slopes / 2
                break
            move = slopes @ axes * min(1.0, _LONGEST_STEP / abs(slopes @ axes).max())
            for share in (1, 1 / 4, 1 / 16, 1 / 64):
                if (reached := self._at_each(point + share * move[None])[0]) > value:
                    break
            else:
                break
            point, value = point + share * move, reached
        return Station(point, axes, value, math.sqrt(2 * max(self.peak.value - value, 0.0)))

    def _surveyed(self, point: np.ndarray, value: float, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Better axes, and the slopes along them."""
        steps = np.minimum(self._reach, 0.1 * _LONGEST_STEP / abs(axes).max(axis=1))
        moves = axes * steps[:, None]
        up, down = np.array(self._at_each(point + np.concatenate([moves, -moves]))).reshape(2, -1) - value
        bends = np.diag(-up - down)
        # Pairs of axes are dear, and seldom interact unless one has changed its length.
        if len(axes) > 1 and (abs(bends.diagonal() / steps**2 - 1) > _CHANGED).any():
            rows, columns = _pairs(len(axes))
            both = np.array(self._at_each(point + moves[rows] + moves[columns])) - value
            bends[rows, columns] = up[rows] + up[columns] - both
        bends, slopes = (
            np.where(np.isfinite(each), each, 0.0) for each in (bends, (up - down) / (2 * steps))
        )
        sizes, directions = np.linalg.eigh(bends / (steps * steps[:, None]))
        whitening = (directions / np.sqrt(np.maximum(abs(sizes), _GROWTH**-2))).T
        return whitening @ axes, whitening @ slopes
