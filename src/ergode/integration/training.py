"""Fit a map to the integrand. The points that do so never enter the estimate."""

import functools
from typing import Any

import numpy as np

from ergode.integration.kernel import BINS_KEPT
from ergode.integration.maps import BINS, Map
from ergode.integration.sampler import Sampler, floor_to_power_of_two
from ergode.integration.tally import Tally

_MOST_ROUNDS = 40
_HITS_PER_AXIS = 64
# A round counts as progress if it cuts the error to this share of the best so far.
_PROGRESS = 0.75
_LOST = 5.0


def _hits(on_log_scale: bool, outputs: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The bins and the log weights of the points that have a weight. Odd replicates get bins of their own."""
    bins, weights = outputs["bins"], outputs["kept"]
    bins[:, 1::2] += BINS
    hit = (weights != (-np.inf if on_log_scale else 0)).any(axis=0)
    if not hit.all():
        bins, weights = bins.compress(hit, axis=1), weights.compress(hit, axis=1)
    with np.errstate(divide="ignore"):
        return bins, weights if on_log_scale else np.log(abs(weights))


def capped(log_weights: np.ndarray, wanted: int) -> tuple[np.ndarray, float]:
    """Squared weights, capped if too few points would carry them all, and the logarithm of the cut.

    A lower power would spread the weight too, but would shrink the map onto the middle of a diagonal ridge.
    """
    top = log_weights.max()
    squares = np.exp(2 * np.maximum(log_weights - top, -150.0))
    if squares.sum() ** 2 >= wanted * np.square(squares).sum():
        return squares, 0.0
    cap = np.partition(log_weights, -1 - wanted // 2)[-1 - wanted // 2]
    return np.exp(2 * np.clip(log_weights - cap, -150.0, 0.0)), top - cap


def weighed(sampler: Sampler, through: Map, count: int) -> tuple[Tally, np.ndarray, np.ndarray]:
    """New points: their totals, and the bins and one log weight of each that has a weight."""
    run = sampler.sobol(through)
    chunks = run.extend(count, BINS_KEPT, functools.partial(_hits, sampler.integrand.log))
    bins, log_weights = (np.concatenate(each, axis=1) for each in zip(*chunks, strict=True))
    tally, seen = run.tally, run.tally.magnitude > 0
    if len(log_weights) > 1:  # Each component counts in proportion to its own size.
        log_weights = log_weights[seen] - (np.log(tally.magnitude[seen]) + tally.scale[seen])[:, None]
    return tally, bins, log_weights.max(axis=0, initial=-np.inf)


def _histograms(bins: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    squares, cut = capped(log_weights, min(len(log_weights) // 4, max(64, 12 * len(bins))))
    halves = np.array([np.bincount(row, squares, 2 * BINS) for row in bins])
    return halves.reshape(len(bins), 2, BINS).swapaxes(0, 1), cut


def train(sampler: Sampler, start: Map, count: int, hit_rate: float, allowance: int) -> Map:
    """Refine a map in rounds of about `count` points until it stops improving, or `allowance` is spent."""
    current, best, least, stalls = start, start, np.inf, 0
    limit = sampler.spent + allowance
    for _ in range(_MOST_ROUNDS):
        size = floor_to_power_of_two(
            max(count, min(_HITS_PER_AXIS * (1 + len(start.controls)) / hit_rate, allowance / 4))
        )
        if sampler.spent + size > limit:
            break
        tally, bins, log_weights = weighed(sampler, current, size)
        hits = len(log_weights)
        hit_rate = max(hits, 1) / size
        if hits < 2:
            continue
        halves, cut = _histograms(bins, log_weights)
        merit = tally.merit * np.sqrt(size)
        # While the best points dwarf the next best, the error says little about the map.
        lost = cut > _LOST
        stalls = 0 if merit < _PROGRESS * least or lost else stalls + 1
        refined = current.refined(halves)
        if merit < least or lost:
            best, least = refined if lost else current, np.inf if lost else merit
        if stalls > (cut > 0):
            break
        current = refined
    return best
