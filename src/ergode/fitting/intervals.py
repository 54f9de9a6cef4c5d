"""Intervals from the profile likelihood: the values that a likelihood ratio test would not reject.

The curvature at the peak misleads wherever a standard error depends on the estimates. A series that happened
to stay near its mean gives a fast reversion, and with it a far too narrow interval for that mean.
"""

import copy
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
_ROUNDING, _UNKNOWN_VARIANCE = 1e-13, 0.01

AtEach = Callable[[np.ndarray], list[float]]


class _Station(NamedTuple):
    """The best point with one coordinate held. `depth` is the root of twice its fall from the peak.

    The rows of `axes` span the other coordinates, and are about a standard error long.
    """

    point: np.ndarray
    axes: np.ndarray
    depth: float


def _has_levelled(travelled: float, before: _Station, last: _Station, depth: float) -> bool:
    """Whether a profile will never reach this depth. One that is shallow but steepening still may."""
    rise = last.depth - before.depth
    return abs(travelled) > (_FAR if rise < min(before.depth, depth - last.depth) else _ENDLESS)


class _Profile:
    """`at_each` is the log-likelihood at rows of points. Differences span `reach` standard errors."""

    def __init__(self, at_each: AtEach, peak: np.ndarray, covariance: np.ndarray, reach: float) -> None:
        self._at_each, self._peak, self._covariance, self._reach = at_each, peak, covariance, reach
        self._top = at_each(peak[None])[0]

    def ends(self, axis: int, depth: float) -> list[float]:
        """Where the profile along an axis has this depth, below and above the peak."""
        order = [axis, *(each for each in range(len(self._peak)) if each != axis)]
        rows = np.linalg.cholesky(self._covariance[order][:, order]).T[:, np.argsort(order)]
        peak, heading = _Station(self._peak, rows[1:], 0.0), rows[0] * depth
        heading *= min(1.0, _LONGEST_STEP / abs(heading).max())
        return [self._end(axis, depth, peak, self._peak + side * heading) for side in (-1, 1)]

    def _end(self, axis: int, depth: float, inside: _Station, aim: np.ndarray) -> float:
        """By secants, which once the end is passed keep well within the bracket."""
        last, outside = inside, None
        for _ in range(_MOST_STEPS):
            before, last = last, self._climbed(aim, inside.axes)
            inside, outside = (last, outside) if last.depth < depth else (inside, last)
            other = before if outside is None else inside if last is outside else outside
            share = (depth - last.depth) / (other.depth - last.depth or -1e-9)
            if abs(last.depth - depth) < _CLOSE * min(1.0, 0.25 / max(abs(share), 1e-9)):
                return last.point[axis] + share * (other.point[axis] - last.point[axis])
            if outside is not None:
                share = min(max(share, 0.1), 0.9) if math.isfinite(share) and share else 0.5
            elif _has_levelled(travelled := last.point[axis] - self._peak[axis], before, last, depth):
                return travelled * math.inf
            else:
                longest = min(_GROWTH, _LONGEST_STEP / abs(last.point[axis] - other.point[axis]))
                share = max(share, -longest) if share < 0 else -longest
            aim = last.point + share * (other.point - last.point)
        return aim[axis]

    def _climbed(self, point: np.ndarray, axes: np.ndarray) -> _Station:
        """Newton's method. Unlike a search for a peak, it is content with a level ridge."""
        value = self._at_each(point[None])[0]
        for _ in range(_MOST_STEPS if len(axes) and value > -math.inf else 0):
            axes, slopes = self._surveyed(point, value, axes)
            if slopes @ slopes < _NEAR**2:
                point, value = point + slopes @ axes, value + slopes @ slopes / 2
                break
            move = slopes @ axes * min(1.0, _LONGEST_STEP / abs(slopes @ axes).max())
            for share in 0.25 ** np.arange(4):
                if (reached := self._at_each(point + share * move[None])[0]) > value:
                    break
            else:
                break
            point, value = point + share * move, reached
        return _Station(point, axes, math.sqrt(2 * max(self._top - value, 0.0)))

    def _surveyed(self, point: np.ndarray, value: float, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Better axes, and the slopes along them."""
        steps = np.minimum(self._reach, 0.1 * _LONGEST_STEP / abs(axes).max(axis=1))
        moves = axes * steps[:, None]
        up, down = np.array(self._at_each(point + np.concatenate([moves, -moves]))).reshape(2, -1) - value
        bends = np.diag(-up - down)
        # Pairs of axes are dear, and seldom interact unless one has changed its length.
        if (abs(bends.diagonal() / steps**2 - 1) > _CHANGED).any():
            rows, columns = np.tril_indices(len(axes), -1)
            both = np.array(self._at_each(point + moves[rows] + moves[columns])) - value
            bends[rows, columns] = up[rows] + up[columns] - both
        bends, slopes = (
            np.where(np.isfinite(each), each, 0.0) for each in (bends, (up - down) / (2 * steps))
        )
        sizes, directions = np.linalg.eigh(bends / (steps * steps[:, None]))
        whitening = (directions / np.sqrt(np.maximum(abs(sizes), _GROWTH**-2))).T
        return whitening @ axes, whitening @ slopes


def profile_ends(
    at: Callable[[np.ndarray], float],
    free: Free,
    estimate: np.ndarray,
    covariance: np.ndarray,
    depth: float,
    reach: float,
) -> np.ndarray:
    """The low and the high ends, `depth` standard errors away if the log-likelihood `at` is a parabola.

    A parameter without a standard error has none, but may move along the profiles of the others.
    """
    free, known = copy.copy(free), covariance.diagonal() > 0
    # The scale of the start may be far off, and would bend a straight ridge.
    free.scale = 10 * (abs(estimate) + np.where(known, np.sqrt(covariance.diagonal()), free.scale))
    slopes = free.slopes(peak := free.unbounded(estimate))
    spread = np.where(np.outer(known, known), covariance / np.outer(slopes, slopes), 0.0)
    spread += np.diag(np.where(known, _ROUNDING * spread.diagonal(), _UNKNOWN_VARIANCE))
    profile = _Profile(lambda points: [at(each) for each in free.natural(points)], peak, spread, reach)
    ends = [profile.ends(axis, depth) if known[axis] else [math.nan] * 2 for axis in range(len(free))]
    return np.sort(free.natural(np.transpose(ends)), axis=0)
