"""Newton's method by differences along axes that come to match the peak's scales and correlations."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Far from the peak the curvature can mislead, so an axis may only double in one step.
_LEAST_CURVATURE = 0.25
# Differences that were much longer than was meant are no measure of the curvature.
_MOST_CURVATURE = 16.0
# Of the reach: the fall that a step may bring, since an approximate likelihood has ripples.
_RIPPLE = 0.2
# In standard errors: the longest last step.
_LONGEST_LAST = 0.1


class Search(NamedTuple):
    """Differences span `reach` standard errors, and the search ends with a step of under `near`.

    No coordinate changes by more than `longest` at once. If it `is_even`, mixed differences go both ways,
    since long ones to one side take the skew of a peak for a correlation.
    """

    reach: float
    near: float
    longest: float
    most_steps: int = 16
    is_even: bool = False


class Peak(NamedTuple):
    """Along each row of `axes`, the function falls like a standard normal's log density."""

    point: np.ndarray
    axes: np.ndarray
    value: float

    @property
    def covariance(self) -> np.ndarray:
        return self.axes.T @ self.axes


@functools.cache
def _stencil(count: int, is_even: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points in units of the axes, and the matrices that turn the rises there into slopes and bends."""
    units, (rows, columns) = np.eye(count), np.tril_indices(count, -1)
    diagonals = units[rows] + units[columns]
    points = np.concatenate([units, -units, diagonals, -diagonals[: len(rows) * is_even]])
    up, down, ahead, behind = np.split(np.eye(len(points)), [count, 2 * count, 2 * count + len(rows)])
    bends = np.zeros((count, count, len(points)))
    bends[np.diag_indices(count)], bends[rows, columns] = -up - down, up[rows] + up[columns] - ahead
    if is_even:
        bends[rows, columns] = (bends[rows, columns] + down[rows] + down[columns] - behind) / 2
    return points, (up - down) / 2, bends


def newton(
    at_each: Callable[[np.ndarray], list[float]],
    point: np.ndarray,
    value: float,
    axes: np.ndarray,
    search: Search,
) -> Peak | None:
    """`at_each` gives the function at rows of points, and `axes` are a guess. None if the search fails."""
    stencil, slopes, bends = _stencil(len(axes), search.is_even)
    travelled = 0.0
    for _ in range(search.most_steps):
        steps = search.reach * np.minimum(1.0, 0.075 * search.longest / abs(axes).max(axis=1, initial=0))
        rises = np.array(at_each(point + stencil * steps @ axes)) - value
        if not math.isfinite(rises.sum()):
            return None
        sizes, directions = np.linalg.eigh(bends @ rises / (steps * steps[:, None]))
        whitening = (directions / np.sqrt(np.maximum(abs(sizes), _LEAST_CURVATURE))).T
        axes, step = whitening @ axes, whitening @ (slopes @ rises / steps)
        move, length, least, most = (
            step @ axes,
            math.sqrt(step @ step),
            sizes.min(initial=1),
            sizes.max(initial=1),
        )
        # If the curvature hardly changed on the way here, it holds for a longer last step too.
        trusted = min(search.near * travelled / (5 * max(1 - least, most - 1, 1e-9)), _LONGEST_LAST)
        if length < max(trusted, search.near) and least > _LEAST_CURVATURE and most < _MOST_CURVATURE:
            return Peak(point + move, axes, value + length**2 / 2)
        move /= (excess := max(abs(move).max() / search.longest, 1.0))
        for share in (1, 0.3, 0.1, 0.02):
            if (reached := at_each(point + share * move[None])[0]) > value - _RIPPLE * search.reach:
                break
        else:
            return None
        point, value, travelled = point + share * move, reached, share * length / excess
    return None
