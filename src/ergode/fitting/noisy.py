"""Finish a search on a log-likelihood that can only be estimated, and measure its curvature.

Differences would be all noise. Instead a quadratic is fitted to estimates scattered about one standard error
around a centre, and the centre and the scatter move until they match the quadratic's peak and width.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ergode.fitting.free import Free
from ergode.fitting.likelihood import Optimum, invert_information, undetermined

_MOST_ROUNDS = 24
_FIRST_SCATTER, _WIDEST_SCATTER = 0.05, 1.0
# In units of the scatter: the least curvature that counts as a peak, and the longest move in a round.
_LEAST_CURVATURE, _LONGEST_MOVE = 0.25, 2.5
_POINTS_PER_COEFFICIENT, _FEWEST_POINTS, _FINAL_FACTOR = 5, 60, 5


class _Quadratic(NamedTuple):
    """The curvature `sizes` along the columns of `axes`, the `move` to the peak, and the share `failed`."""

    sizes: np.ndarray
    axes: np.ndarray
    move: np.ndarray
    failed: float


def refine(
    estimates: Callable[[np.ndarray], np.ndarray],
    free: Free,
    start: np.ndarray,
    generator: np.random.Generator,
) -> Optimum:
    """`estimates` maps rows of parameters to independent estimates, -inf where there is none.

    The result's `log_likelihood` is NaN, and is for the caller to estimate.
    """
    centre, scatter, settled = free.unbounded(start), _FIRST_SCATTER * np.eye(len(free)), False
    points = max(_POINTS_PER_COEFFICIENT * (len(free) + 1) * (len(free) + 2) // 2, _FEWEST_POINTS)

    def survey(count: int) -> _Quadratic:
        offsets = generator.standard_normal((count // 2, len(free)))
        offsets = np.concatenate([offsets, -offsets])
        return _regress(offsets, estimates(free.natural(centre + offsets @ scatter.T)))

    for _ in range(_MOST_ROUNDS):
        found = survey(points)
        if found.failed > 0.25:
            scatter = scatter / 2
            continue
        before, centre = scatter, centre + scatter @ found.move
        axes, widths, _ = np.linalg.svd(
            scatter @ found.axes / np.sqrt(np.clip(found.sizes, _LEAST_CURVATURE, 64))
        )
        scatter = axes * np.minimum(widths, _WIDEST_SCATTER)
        growth = np.linalg.svd(np.linalg.solve(before, scatter), compute_uv=False)
        if settled := bool(np.abs(np.log(growth)).max() < 0.4 and np.linalg.norm(found.move) < 1):
            break
    found = survey(_FINAL_FACTOR * points)
    step, inverse = scatter @ found.move, np.linalg.inv(scatter @ found.axes)
    centre, converged = centre + step, settled and bool(np.linalg.norm(found.move) < 1)
    information = inverse.T * np.where(found.sizes > _LEAST_CURVATURE, found.sizes, 0.0) @ inverse
    covariance = _covariance(information, scatter @ found.axes[:, found.sizes <= _LEAST_CURVATURE])
    doubts = undetermined(free.labels, np.isnan(np.diag(covariance)))
    if not converged:
        moving = free.labels[np.argmax(np.abs(step) / np.linalg.norm(scatter, axis=1))]
        doubts.append(
            f"The fit did not converge: {moving!r} was still moving at {free.shown(free.natural(centre))}. "
            "Use more particles, start elsewhere with with_params, give bounds, or free fewer."
        )
    return Optimum(
        free, free.natural(centre), free.natural_covariance(centre, covariance), np.nan, converged, (*doubts,)
    )


def _regress(offsets: np.ndarray, values: np.ndarray) -> _Quadratic:
    size, finite = offsets.shape[1], np.isfinite(values)
    rows, columns = np.triu_indices(size)
    design = np.column_stack([np.ones(len(offsets)), offsets, offsets[:, rows] * offsets[:, columns]])[finite]
    values, weights = values[finite], np.ones(finite.sum())
    for _ in range(4):  # A filter's estimate has a long lower tail, which must not steer the fit.
        coefficients = np.linalg.lstsq(design * weights[:, None], values * weights)[0]
        misses = np.abs(values - design @ coefficients)
        limit = 3 * np.median(misses) + 1e-3 if len(misses) else 1.0
        weights = np.sqrt(limit / np.maximum(misses, limit))
    upper = np.zeros((size, size))
    upper[rows, columns] = coefficients[1 + size :]
    sizes, axes = np.linalg.eigh(-(upper + upper.T))
    move = axes @ (coefficients[1 : 1 + size] @ axes / np.maximum(sizes, 2 * _LEAST_CURVATURE))
    return _Quadratic(
        sizes, axes, move / max(float(np.linalg.norm(move)) / _LONGEST_MOVE, 1), 1 - finite.mean()
    )


def _covariance(information: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """A parameter with a large part in a `flat` direction is given no information."""
    loose = (np.abs(flat) > 0.3 * np.abs(flat).max(axis=0, initial=0.0)).any(axis=1)
    return invert_information(information * np.outer(~loose, ~loose), np.ones(len(loose), bool))
