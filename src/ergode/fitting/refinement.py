"""Maximise a likelihood made of transition densities, refining approximate ones until it settles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ergode.fitting.free import Free
from ergode.fitting.likelihood import SMOOTH_REACH, Function, Optimum, maximize, polish
from ergode.fitting.reversion import Reversion
from ergode.fitting.thresholds import Thresholds
from ergode.fitting.transitions import Route, Setting

# In standard errors: how far a last refinement may move the estimates, and a last step of Newton's.
_SETTLED, _NEAR = 0.15, 0.6
_USUAL_REFINEMENTS = 2
# In units of log-likelihood.
_SAME = 1e-3
# A Monte Carlo variance of the average log density at which refinements could agree by chance.
_NOISIEST_MOVE = 0.01


def likelihood_of(routes: Sequence[Route], setting: Setting, free: Free) -> Function:
    def log_likelihood(vector: np.ndarray) -> float:
        try:
            moved = setting.updated(free.values(vector))
            return sum([route.log_likelihood(moved) for route in routes])
        except ValueError:
            return np.nan

    return log_likelihood


def with_implied_bounds(routes: Sequence[Route], setting: Setting, free: Free) -> Free:
    """Add bounds of 0 and ±1 beyond which the model makes no sense, and of 0 where a sign is immaterial."""
    function = likelihood_of(routes, setting, free)
    reference = function(free.start)
    found = free.bounds

    def at(label: str, value: float) -> float:
        vector = free.start.copy()
        vector[free.labels.index(label)] = value
        return function(vector)

    for label, start, bounded in zip(free.labels, free.start, free.bounded, strict=True):
        if bounded or label not in free.names:
            continue
        mirrored, low = at(label, -start) if start > 0 else np.inf, None
        is_even = mirrored == reference and reference != at(label, 2 * start) == at(label, -2 * start)
        if is_even or (np.isnan(mirrored) and np.isnan(at(label, -1e-6 * start))):
            low = 0.0
        ends = [
            end
            if abs(start) < 1
            and (end > 0 or low is None)
            and np.isnan(at(label, end * 1.000001))
            and np.isfinite(at(label, end * 0.999999))
            else None
            for end in (-1.0, 1.0)
        ]
        found[label] = (ends[0] if low is None else low, ends[1])
    return Free(free.values(free.start), free.names, found)


def estimate(
    routes: Sequence[Route],
    setting: Setting,
    free: Free,
    places: Mapping[int, np.ndarray],
    reversion: Reversion,
    level: float,
) -> tuple[Optimum, pd.DataFrame, dict[str, float]]:
    """The optimum, its table and, if the density is approximate, measures of the error that is left."""
    thresholds, function = Thresholds(free, places), likelihood_of(routes, setting, free)
    if places:
        thresholds, optimum = thresholds.located(function, _reach(routes))
    else:
        optimum = _first_search(routes, setting, free)
    if all(route.is_final for route in routes):
        return *thresholds.measured(function, reversion.allowed_for(optimum, level), SMOOTH_REACH, level), {}
    shift, refinements = np.inf, 0
    while shift > _SETTLED:
        near, before = setting.updated(optimum.values), optimum
        finer = [refined for route in routes if (refined := route.refined(near)) is not None]
        if len(finer) < len(routes):
            break
        change = sum(_change(*pair, near) for pair in zip(routes, finer, strict=True))
        function = likelihood_of(finer, setting, free)
        if not change < _SAME:
            polished = _polished(function, optimum, finer, refinements)
            optimum = polished or thresholds.held(function, before.estimate)
        routes, shift, refinements = finer, _distance(before, optimum), refinements + 1
        if change < _SETTLED < shift:  # The search is creeping along a ridge, which no finer density cures.
            optimum, shift = (
                optimum if optimum.doubts else thresholds.held(function, optimum.estimate),
                change,
            )
    unsettled = (
        "The transition density did not settle within the limit on work: its last refinement moved the "
        f"estimates by {shift:.2g} standard errors. Use rows closer in time, or fit a StateSpace.",
    )
    optimum, table = thresholds.measured(
        function, reversion.allowed_for(optimum, level), _reach(routes), level
    )
    near = setting.updated(optimum.values)
    values, variances = np.transpose([route.measured(near) for route in routes])
    errors = {"last_shift": float(shift), "log_likelihood_stderr": float(np.sqrt(variances.sum()))}
    doubts = optimum.doubts + (unsettled if shift > 2 * _SETTLED else ())
    if variances.sum() > 1 + _NOISIEST_MOVE * sum(len(route.rows) for route in routes):
        doubts += (
            "The weights of the bridges are too uneven, so the estimates and their errors are unreliable: "
            f"the log-likelihood has an sd of {variances.sum() ** 0.5:.2g}. Use rows closer in time, or fit "
            "a StateSpace.",
        )
    doubts += tuple(doubt for route in routes for doubt in route.doubts(near))
    return replace(optimum, log_likelihood=values.sum(), doubts=doubts), table, errors


def _polished(
    function: Function, optimum: Optimum, routes: Sequence[Route], refinements: int
) -> Optimum | None:
    """None if a whole search is needed."""
    # A parameter that was stuck at first may come loose, but only once is that worth a whole search.
    if optimum.doubts and not refinements:
        return None
    reach, grazes = _reach(routes), any(route.grazes for route in routes)
    polished = polish(function, optimum, reach, _NEAR, grazes)
    # Among ripples, a long last step overshoots, and each refinement would undo the one before.
    if polished and grazes and refinements >= _USUAL_REFINEMENTS:
        return polish(function, polished, reach, _SETTLED, grazes) or polished
    return polished


def _reach(routes: Sequence[Route]) -> float:
    return max(route.ripple for route in routes)


def _first_search(routes: Sequence[Route], setting: Setting, free: Free) -> Optimum:
    function = likelihood_of(routes, setting, free)
    if any(route.sketch for route in routes):
        sketched = likelihood_of([route.sketch or route for route in routes], setting, free)
        rough = maximize(sketched, free) if np.isfinite(sketched(free.start)) else None
        if rough and not rough.doubts and (polished := polish(function, rough, SMOOTH_REACH, _NEAR / 2)):
            return polished
    return maximize(function, free)


def _change(coarse: Route, fine: Route, setting: Setting) -> float:
    """What a refinement does to the log densities, without letting those of different moves cancel."""
    return 0.0 if fine is coarse else abs(fine.log_densities(setting) - coarse.log_densities(setting)).sum()


def _distance(before: Optimum, after: Optimum) -> float:
    """The greatest change in an estimate, or in its standard error, in standard errors."""
    old, new = (np.sqrt(np.diag(each.covariance)) for each in (before, after))
    return np.nanmax(abs(np.append(after.estimate - before.estimate, new - old)) / np.tile(new, 2), initial=0)
