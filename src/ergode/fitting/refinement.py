"""Maximise a likelihood made of transition densities, refining those that are approximate until it settles."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ergode.errors import warn
from ergode.fitting.free import Free
from ergode.fitting.likelihood import Optimum, maximize
from ergode.fitting.transitions import Route, Setting

# In standard errors: how far a refinement may move the estimates, and beyond which the search starts anew.
_SETTLED, _FAR = 0.1, 0.7


def _likelihood(routes: Sequence[Route], setting: Setting, free: Free) -> Callable[[np.ndarray], float]:
    def log_likelihood(vector: np.ndarray) -> float:
        try:
            moved = setting.updated(free.values(vector))
            return sum(route.log_likelihood(moved) for route in routes)
        except ValueError:
            return np.nan

    return log_likelihood


def implied_bounds(routes: Sequence[Route], setting: Setting, free: Free) -> dict[str, Any]:
    """Bounds of 0 and ±1 beyond which the model makes no sense, and 0 for a noise, whose sign is immaterial."""
    function = _likelihood(routes, setting, free)
    reference, found = function(free.start), {}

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
    return found


def estimate(routes: Sequence[Route], setting: Setting, free: Free) -> tuple[Optimum, dict[str, float]]:
    """The optimum and, if the density is approximate, measures of the error that is left."""
    if all(route.is_final for route in routes):
        return maximize(_likelihood(routes, setting, free), free), {}
    optimum, doubts = _search(routes, setting, free, free.start)
    shift = np.inf
    while shift > _SETTLED:
        finer = [route.refined(setting.updated(optimum.values)) for route in routes]
        if None in finer:
            break
        routes, before = [route for route in finer if route is not None], optimum.estimate
        optimum, shift = _newton_step(_likelihood(routes, setting, free), optimum)
        if shift > _FAR:
            optimum, doubts = _search(routes, setting, free, optimum.estimate)
            shift = np.nanmax(
                abs(optimum.estimate - before) / np.sqrt(np.diag(optimum.covariance)), initial=0
            )
    if shift > 2 * _SETTLED:
        doubts.append(
            "The transition density did not settle within the limit on work: its last refinement moved the "
            f"estimates by {shift:.2g} standard errors. Use rows that lie closer in time, or fit a StateSpace."
        )
    for message in doubts:
        warn(message)
    values, variances = np.transpose([route.measured(setting.updated(optimum.values)) for route in routes])
    errors = {"last_shift": float(shift), "log_likelihood_stderr": float(np.sqrt(variances.sum()))}
    return replace(optimum, log_likelihood=values.sum()), errors


def _search(
    routes: Sequence[Route], setting: Setting, free: Free, start: np.ndarray
) -> tuple[Optimum, list[str]]:
    """The warnings are held back, since a finer density may lift them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimum = maximize(_likelihood(routes, setting, free), free, start)
    return optimum, [str(each.message) for each in caught]


def _newton_step(function: Callable[[np.ndarray], float], optimum: Optimum) -> tuple[Optimum, float]:
    """Move toward the peak of a nearby likelihood. Also gives the length of the move, in standard errors."""
    free, point, stderr = optimum.free, optimum.estimate, np.sqrt(np.diag(optimum.covariance))
    known = np.isfinite(stderr)
    reach = np.minimum(0.002 * stderr, np.minimum(point - free.low, free.high - point) / 2)[known]
    moves = np.eye(len(point))[known] * reach[:, None]
    gradient = np.array([function(point + move) - function(point - move) for move in moves]) / (2 * reach)
    step = np.zeros(len(point))
    step[known] = optimum.covariance[np.ix_(known, known)] @ gradient
    shift, moved = np.max(abs(step / stderr)[known], initial=0), point + step
    if not (shift < _FAR and ((moved > free.low) & (moved < free.high))[known].all()):
        return optimum, np.inf
    return replace(optimum, estimate=moved), shift
