"""Solving on finer and finer grids, and extrapolating to cells of no width, until the answer holds still."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ergode.laws.domain import Domain
from ergode.laws.law import Law, aligned
from ergode.laws.outcomes import TooLargeError

Answer = TypeVar("Answer")

_BLURS = 100


class OutgrownError(Exception):
    """The domain has been widened, so that the solutions so far do not fit it."""


def refine(
    domain: Domain,
    solve: Callable[[int], tuple[Answer, int]],
    beyond: Callable[[Answer, Answer, float], Answer],
    distance: Callable[[Answer, Answer], float],
    order: int,
    is_delicate: Callable[[Answer], bool] = lambda _: False,
) -> tuple[Answer, float]:
    """The best answer, and an estimate of its error.

    `solve` gives the answer at a level and its number of sites, and `beyond(fine, coarse, weight)` is
    fine + weight * (fine - coarse). The error is expected to shrink with this `order`. For an answer that
    `is_delicate`, two solutions are no proof, nor is an agreement that comes sooner than the order allows.
    """
    levels, tolerance = domain.levels, domain.request.tolerance
    coarse, sites = solve(levels[0])
    best, error, change = coarse, 0.0, np.inf
    for rung, level in enumerate(levels[1:]):
        is_done = error <= 0.8 * tolerance and not (rung == 1 and is_delicate(best))
        if rung and (is_done or not domain.affords(level, sites)):
            break
        try:
            fine, sites = solve(level)
        except TooLargeError:
            if not rung:
                raise
            break
        ratio, earlier, change = level / levels[rung], change, distance(fine, coarse)
        seen = _order_seen(order, change, earlier, ratio, levels[rung] / levels[rung - 1]) if rung else order
        latest = beyond(fine, coarse, 1 / (ratio ** (seen or min(order, 2)) - 1))
        expected = max(change, earlier / ratio**seen) if rung and seen and is_delicate(best) else change
        error = expected / (ratio ** ((seen or 1) if rung else min(order, 2)) - 1)
        if rung and seen:
            error = min(error, distance(latest, best))
        best, coarse = latest, fine
    return best, error


def _order_seen(order: int, change: float, earlier: float, ratio: float, earlier_ratio: float) -> int:
    """The order that two successive changes bear out: the one expected, or else 2, or else 0 for none."""
    for each in (order, min(order, 2)):
        power = 0.75 * each
        if change <= earlier * (1 - ratio**-power) / (earlier_ratio**power - 1):
            return each
    return 0


def refine_law(domain: Domain, solve: Callable[[int], Law], order: int, extrapolates: bool = True) -> Law:
    solved: dict[int, Law] = {}

    def counted(level: int) -> tuple[Law, int]:
        law = solve(level)
        if domain.rough:
            solved[level] = law
        return law, len(law.sites)

    beyond = _beyond if extrapolates else lambda fine, *_: fine
    law, error = refine(domain, counted, beyond, _distance, order)
    # Beside a moving edge the error is of first order at best.
    sharp = _unblurred_error(domain, solved, beyond, order if extrapolates else 1) if law.rough else 0.0
    masses, removed = _non_negative(law, domain.rough)
    total = error + law.error + removed + law.lost
    return replace(law, masses=masses, error=total, sharp=max(sharp - error, 0.0))


def _unblurred_error(domain: Domain, solved: dict[int, Law], beyond: Callable, order: int) -> float:
    def recalled(level: int) -> tuple[Law, int]:
        if level not in solved:
            raise TooLargeError
        return replace(solved[level], rough=()), len(solved[level].sites)

    return refine(domain, recalled, beyond, _distance, order)[1]


def _beyond(fine: Law, coarse: Law, weight: float) -> Law:
    sites, (near, far) = aligned([fine, coarse])
    return replace(fine, sites=sites, masses=near + weight * (near - far))


def _distance(first: Law, second: Law) -> float:
    """The L1 distance at the worst time, after blurring each rough variable over a hundredth of its range."""
    difference = np.subtract(*aligned([first, second])[1])
    for number, name in enumerate(first.edges, 1):
        if name in first.rough:
            places = np.linspace(0, _BLURS, difference.shape[number])
            blur = np.exp(-((places[:, None] - np.arange(-3, _BLURS + 4)) ** 2) / 2) / np.sqrt(2 * np.pi)
            difference = np.moveaxis(np.moveaxis(difference, number, -1) @ blur, -1, number)
    return float(np.abs(difference, out=difference).reshape(len(difference), -1).sum(axis=1).max())


def _without_ripples(masses: np.ndarray) -> np.ndarray:
    """Along the last axis, by the nearest cumulative law that never falls, which moves nothing far."""
    from scipy.optimize import isotonic_regression  # Slow to import.

    totals = np.cumsum(masses, axis=-1).reshape(-1, masses.shape[-1])
    sizes = np.abs(totals).max(axis=1, keepdims=True)
    lifted = totals + 2 * np.cumsum(sizes, axis=0) - sizes  # Each row above the last, so one call serves all.
    changes = isotonic_regression(lifted.ravel()).x.reshape(lifted.shape) - lifted
    rising = np.clip(totals + changes, 0.0, np.maximum(totals[:, -1:], 0.0))
    return np.diff(rising, prepend=0.0).reshape(masses.shape)


def _non_negative(law: Law, rough: list[str]) -> tuple[np.ndarray, float]:
    """Remove the negative part of the error, keeping the total, and say how much that was."""
    masses = law.masses
    if masses.min() >= 0:
        return masses, 0.0
    for number, name in enumerate(law.edges, 1):
        if name in rough:  # Ripples beside an atom cancel their neighbours; clipping would add mass.
            masses = np.moveaxis(_without_ripples(np.moveaxis(masses, number, -1)), -1, number)
    axes = tuple(range(1, masses.ndim))
    wanted, kept = law.masses.sum(axis=axes, keepdims=True), np.maximum(masses, 0.0)
    found = kept.sum(axis=axes, keepdims=True)
    kept *= np.maximum(wanted, 0.0) / np.maximum(found, 1e-300)
    return kept, float((found - wanted).max())
