"""The likelihood of a continuous-time chain seen at visits, and its gradient.

By uniformization, P(t) is a Poisson mixture of the powers of one stochastic matrix. All visits share those
powers, so each costs a few dozen multiplications, and one pass backward gives every derivative. Nothing is
subtracted, and unlike eigenvectors it does not mind equal rates.
"""

import math
from typing import NamedTuple

import numpy as np

from ergode.engine.native import native

_NEGLIGIBLE = 1e-15


class Visits(NamedTuple):
    """Distinct moves, sorted by `start`. If `exact`, the end was entered just as `length` ran out."""

    start: np.ndarray
    end: np.ndarray
    exact: np.ndarray
    length: np.ndarray
    copies: np.ndarray


class Links(NamedTuple):
    """The jumps that a chain of `size` states allows."""

    source: np.ndarray
    target: np.ndarray
    size: int


class Expected(NamedTuple):
    """Given the data: the jumps along each link, over its rate, and the time spent in its source."""

    log_likelihood: float
    flow: np.ndarray
    exposure: np.ndarray

    @property
    def gradient(self) -> np.ndarray:
        return self.flow - self.exposure


@native
def _mix(chances: np.ndarray, mean: float, count: float, pulls: np.ndarray, weights: np.ndarray) -> float:
    """The log of a Poisson mixture of `chances`. Adds `count` times its derivatives to `pulls`."""
    low = high = 0 if mean < 50 else int(mean)
    weight = first = math.exp(low * math.log(mean) - mean - math.lgamma(low + 1) if low else -mean)
    total = 0.0
    while high < len(chances) and (high <= mean or weight > _NEGLIGIBLE * total):
        weights[high] = weight
        total += weight * chances[high]
        high += 1
        weight *= mean / high
    while low > 0 and first > _NEGLIGIBLE * total:
        first *= low / mean
        low -= 1
        weights[low] = first
        total += first * chances[low]
    scale = count / total
    for step in range(low, high):
        pulls[step] += scale * weights[step]
    return count * np.log(total)


@native
def _from_one_state(
    visits: Visits, links: Links, rates: np.ndarray, stays: np.ndarray, fastest: float, found: np.ndarray
) -> float:
    """For visits with one start, sorted by end. Adds to the rows of `found`: the flows and the exposures."""
    source, target, size = links
    mean = fastest * visits.length.max()
    steps = int(mean + 9 * math.sqrt(mean)) + 25 + min(size, 200)
    laws, pulls = np.zeros((steps, size)), np.zeros((steps, size))
    laws[0, visits.start[0]] = 1.0
    for step in range(1, steps):
        for state in range(size):
            laws[step, state] = laws[step - 1, state] * stays[state]
        for link in range(len(rates)):
            laws[step, target[link]] += laws[step - 1, source[link]] * (rates[link] / fastest)
    result, visit, ending = 0.0, 0, np.empty(size)
    chances, pull, weights = np.empty(steps), np.empty(steps), np.empty(steps)
    while visit < len(visits.end):
        end, exact = visits.end[visit], visits.exact[visit]
        ending[:], chances[:], pull[:] = 0.0, 0.0, 0.0
        ending[end] = not exact
        for link in range(len(rates)):
            if exact and target[link] == end:
                ending[source[link]] = rates[link]
        for state in range(size):
            for step in range(steps * (ending[state] > 0)):
                chances[step] += laws[step, state] * ending[state]
        while visit < len(visits.end) and visits.end[visit] == end:
            result += _mix(chances, fastest * visits.length[visit], visits.copies[visit], pull, weights)
            visit += 1
        for state in range(size):
            for step in range(steps * (ending[state] > 0)):
                pulls[step, state] += pull[step] * ending[state]
        for link in range(len(rates)):
            for step in range(steps * (exact and target[link] == end)):
                found[0, link] += pull[step] * laws[step, source[link]]
    for step in range(steps - 2, -1, -1):
        for state in range(size):
            pulls[step, state] += stays[state] * pulls[step + 1, state]
        for link in range(len(rates)):
            here, ahead = source[link], pulls[step + 1, target[link]] / fastest
            pulls[step, here] += rates[link] * ahead
            found[0, link] += laws[step, here] * ahead
            found[1, link] += laws[step, here] * pulls[step + 1, here] / fastest
    return result


class PanelLikelihood:
    def __init__(self, visits: Visits, links: Links) -> None:
        cuts = np.flatnonzero(np.diff(visits.start)) + 1
        self._groups = [
            Visits(*each) for each in zip(*(np.split(each, cuts) for each in visits), strict=True)
        ]
        # The derivatives need steps to be taken, even if every rate is 0.
        self.links, self._slowest = links, 0.1 / visits.length.max()

    def __call__(self, rates: np.ndarray) -> Expected:
        exits = np.bincount(self.links.source, rates, self.links.size)
        fastest, found = max(exits.max(), self._slowest), np.zeros((2, len(rates)))
        stays = 1 - exits / fastest
        value = sum(_from_one_state(each, self.links, rates, stays, fastest, found) for each in self._groups)
        return Expected(value, *found)
