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


def _hits(on_log_scale: bool, outputs: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The bins and the log weights of the points that have a weight. Odd replicates get bins of their own."""
    bins, weights = outputs["bins"], outputs["kept"]
    bins[:, 1::2] += BINS
    hit = (weights != (-np.inf if on_log_scale else 0)).any(axis=0)
    if not hit.all():
        bins, weights = bins.compress(hit, axis=1), weights.compress(hit, axis=1)
    with np.errstate(divide="ignore"):
        return bins, weights if on_log_scale else np.log(abs(weights))


def _tempered(log_weights: np.ndarray, wanted: float) -> tuple[np.ndarray, bool]:
    """Squared weights, or a lower power of them if too few points would carry them all; and which it is."""
    shifted = log_weights - log_weights.max()
    for halvings in range(40):
        powers = np.exp(np.maximum(shifted * 2.0 ** (1 - halvings), -300.0))
        if powers.sum() ** 2 >= wanted * np.square(powers).sum():
            break
    return powers, halvings > 0


def _histograms(chunks: list[tuple[np.ndarray, np.ndarray]], tally: Tally) -> tuple[np.ndarray, bool]:
    bins, log_weights = (np.concatenate(each, axis=1) for each in zip(*chunks, strict=True))
    if len(log_weights) > 1:  # Each component counts in proportion to its own size.
        seen = tally.magnitude > 0
        log_weights = log_weights[seen] - (np.log(tally.magnitude[seen]) + tally.scale[seen])[:, None]
    wanted = min(bins.shape[1] / 4, max(64, 12 * len(bins)))
    powers, tempered = _tempered(log_weights.max(axis=0), wanted)
    halves = np.array([np.bincount(row, powers, 2 * BINS) for row in bins])
    return halves.reshape(len(bins), 2, BINS).swapaxes(0, 1), tempered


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
        run = sampler.sobol(current)
        chunks = run.extend(size, BINS_KEPT, functools.partial(_hits, sampler.integrand.log))
        hits = run.tally.hits.max()
        hit_rate = max(hits, 1) / size
        if hits < 2:
            continue
        halves, tempered = _histograms(chunks, run.tally)
        merit = run.tally.merit * np.sqrt(size)
        # While a few points carry all the weight, the error says little about the map.
        lost = tempered and run.tally.merit > 0.1
        stalls = 0 if merit < _PROGRESS * least or lost else stalls + 1
        refined = current.refined(halves)
        if merit < least or lost:
            best, least = refined if lost else current, np.inf if lost else merit
        if stalls > tempered:
            break
        current = refined
    return best
