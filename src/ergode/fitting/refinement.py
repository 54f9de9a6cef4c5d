"""Maximise a likelihood made of transition densities, refining approximate ones until it settles."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ergode.errors import warn
from ergode.fitting.free import Free
from ergode.fitting.likelihood import Optimum, maximize
from ergode.fitting.transitions import Route, Setting

Function = Callable[[np.ndarray], float]

# In standard errors: how far a last refinement may move the estimates, and a last step of Newton's.
_SETTLED, _NEAR = 0.15, 0.6
_MOST_NEWTON_STEPS = 12
_LEAST_CURVATURE, _RIPPLE = 0.25, 0.2


def likelihood_of(routes: Sequence[Route], setting: Setting, free: Free) -> Function:
    def log_likelihood(vector: np.ndarray) -> float:
        try:
            moved = setting.updated(free.values(vector))
            return sum(route.log_likelihood(moved) for route in routes)
        except ValueError:
            return np.nan

    return log_likelihood


def with_implied_bounds(routes: Sequence[Route], setting: Setting, free: Free) -> Free:
    """Add bounds of 0 and ±1 beyond which the model makes no sense, and of 0 where a sign is immaterial."""
    function = likelihood_of(routes, setting, free)
    reference = function(free.start)
    found: dict[str, Any] = {
        label.partition("[")[0]: ends for label, *ends in zip(free.labels, free.low, free.high, strict=True)
    }

    def at(label: str, value: float) -> float:
        return function(np.where(np.array(free.labels) == label, value, free.start))

    for label, start, bounded in zip(free.labels, free.start, free.bounded, strict=True):
        if bounded or label not in free.names:
            continue
        mirrored, low = at(label, -start), None
        if start > 0 and (np.isnan([mirrored, at(label, -1e-6 * start)]).all() or mirrored == reference):
            low = 0.0 if at(label, 2 * start) != reference else None
        ends = [
            end
            if abs(start) < 1
            and np.isnan(at(label, end * 1.000001))
            and np.isfinite(at(label, end * 0.999999))
            else None
            for end in (-1.0, 1.0)
        ]
        found[label] = (ends[0] if low is None else low, ends[1])
    return Free(free.values(free.start), free.names, found)


def estimate(routes: Sequence[Route], setting: Setting, free: Free) -> tuple[Optimum, dict[str, float]]:
    """The optimum and, if the density is approximate, measures of the error that is left."""
    if all(route.is_final for route in routes):
        return maximize(likelihood_of(routes, setting, free), free), {}
    (optimum, doubts), shift = _search(likelihood_of(routes, setting, free), free, free.start), np.inf
    while shift > _SETTLED:
        finer = [route.refined(setting.updated(optimum.values)) for route in routes]
        if None in finer:
            break
        routes, before = [route for route in finer if route is not None], optimum
        function, reach = likelihood_of(routes, setting, free), max(route.ripple for route in routes)
        # A parameter that was stuck at first may come loose, but only once is that worth a whole search.
        polished = None if doubts and shift == np.inf else _polished(function, optimum, reach)
        optimum, doubts = _search(function, free, before.estimate) if polished is None else (polished, doubts)
        shift = _distance(before, optimum)
    if shift > 2 * _SETTLED:
        doubts.append(
            "The transition density did not settle within the limit on work: its last refinement moved the "
            f"estimates by {shift:.2g} standard errors. Use rows closer in time, or fit a StateSpace."
        )
    for message in doubts:
        warn(message)
    values, variances = np.transpose([route.measured(setting.updated(optimum.values)) for route in routes])
    errors = {"last_shift": float(shift), "log_likelihood_stderr": float(np.sqrt(variances.sum()))}
    return replace(optimum, log_likelihood=values.sum()), errors


def _distance(before: Optimum, after: Optimum) -> float:
    """The greatest change in an estimate, or in its standard error, in standard errors."""
    old, new = (np.sqrt(np.diag(each.covariance)) for each in (before, after))
    return np.nanmax(abs(np.append(after.estimate - before.estimate, new - old)) / np.tile(new, 2), initial=0)


def _search(function: Function, free: Free, start: np.ndarray) -> tuple[Optimum, list[str]]:
    """The warnings are held back, since a finer density may lift them."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimum = maximize(function, free, start)
    return optimum, [str(each.message) for each in caught]


def _polished(function: Function, optimum: Optimum, reach: float) -> Optimum | None:
    """Newton's method from the peak of a similar likelihood, or None if that is too far away."""
    free, known = optimum.free, np.isfinite(np.diag(optimum.covariance))
    point, covariance = free.unbounded(optimum.estimate), optimum.covariance.copy()
    slopes = free.slopes(point)[known]
    # A row for each direction in which the likelihood falls like a standard normal's.
    axes = np.zeros((known.sum(), len(point)))
    sizes, directions = np.linalg.eigh(covariance[np.ix_(known, known)] / np.outer(slopes, slopes))
    axes[:, known] = (directions * np.sqrt(sizes.clip(0))).T
    for _ in range(_MOST_NEWTON_STEPS):
        value, gradient, information = _quadratic(lambda at: function(free.natural(at)), point, axes, reach)
        if not np.isfinite(information).all():
            return None
        # Far from the peak the curvature can mislead, so it may lengthen an axis only so much at a time.
        sizes, directions = np.linalg.eigh(information)
        whitening = (directions / np.sqrt(np.maximum(abs(sizes), _LEAST_CURVATURE))).T
        axes, step = whitening @ axes, whitening @ gradient
        if np.linalg.norm(step) < _NEAR and (sizes > _LEAST_CURVATURE).all():
            point = point + step @ axes
            axes = axes * free.slopes(point)
            return replace(optimum, estimate=free.natural(point), covariance=axes.T @ axes + 0 * covariance)
        moves = (share * step @ axes for share in (1, 0.3, 0.1))
        rising = (move for move in moves if function(free.natural(point + move)) > value - _RIPPLE * reach)
        if (move := next(rising, None)) is None:
            return None
        point = point + move
    return None


def _quadratic(
    function: Function, point: np.ndarray, axes: np.ndarray, reach: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """The value, the gradient and the information along the axes, by steps of about `reach` times them."""
    steps = reach * np.minimum(1.0, 0.15 / abs(axes).max(axis=1, initial=0))
    moves, value = axes * steps[:, None], function(point)
    up, down = (np.array([function(point + sign * move) for move in moves]) for sign in (1, -1))
    bends = np.diag(2 * value - up - down)
    for row, column in zip(*np.tril_indices(len(axes), -1), strict=True):
        bend = up[row] + up[column] - value - function(point + moves[row] + moves[column])
        bends[row, column] = bends[column, row] = bend
    return value, (up - down) / (2 * steps), bends / np.outer(steps, steps)
