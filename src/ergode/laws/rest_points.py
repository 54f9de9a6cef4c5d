"""The rest points of a drift in several variables, by Newton's method from many starts."""

from collections.abc import Callable
from typing import Any

import numpy as np

STARTS, _STEPS = 256, 40


def scattered(centre: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows of starts at many distances from a centre, and the least of those along each variable."""
    radii = np.exp(random.uniform(-3, 5, (STARTS, 1))) * np.where(centre == 0, 1.0, np.abs(centre))
    return centre + radii * random.standard_normal(radii.shape), radii.min(axis=0)


def rest_points(
    points: np.ndarray,
    evaluate: Callable[[np.ndarray], list[Any]],
    directions: np.ndarray,
    reach: np.ndarray | float,
    grain: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ones, as rows like the `points`, and which are stable. A `grain` is a small distance.

    `evaluate` takes a row for each variable, and gives the drift and then its Jacobian. Points move only
    along the orthonormal rows of `directions`, and are dropped once out of `reach` of the middle one.
    """
    count, middle = points.shape[1], np.median(points, axis=0)
    for _ in range(_STEPS):
        points = points[(np.abs(points - middle) <= reach).all(axis=1)]
        table = np.empty((count + count**2, len(points)))
        for row, each in zip(table, evaluate(points.T), strict=True):
            row[:] = each
        with np.errstate(all="ignore"):
            slopes = directions @ table[count:].T.reshape(-1, count, count) @ directions.T
            usable = (np.abs(table) < 1e100).all(axis=0) & (np.abs(np.linalg.det(slopes)) > 0)
        drifts, slopes = table[:count, usable].T @ directions.T, slopes[usable]
        steps = np.linalg.solve(slopes, drifts[..., None])[..., 0] @ directions
        points = points[usable] - steps
        resting = (np.abs(steps) <= 1e-9 * (np.abs(points) + grain)).all(axis=1)
        if resting.all():
            break
    points, slopes = points[resting], slopes[resting]
    distinct = np.unique(np.round(points / grain, 4), axis=0, return_index=True)[1]
    return points[distinct], np.linalg.eigvals(slopes[distinct]).real.max(axis=1) < 0
