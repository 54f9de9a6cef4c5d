"""Forward, backward and Viterbi passes in logarithms: for any chain, dense or sparse, at any odds."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ergode.engine.from_numba import without_allocation
from ergode.filtering.kalman import stretches

# A sum of scaled terms below this may have lost some of them to underflow.
_DOUBTFUL = 1e-250


class Links(NamedTuple):
    """Matrices that share one compressed-row pattern. Row r of the data follows `values[which[r]]`."""

    starts: np.ndarray
    targets: np.ndarray
    values: np.ndarray
    which: np.ndarray


@dataclass(frozen=True)
class Transitions:
    """`first` is the law at the first row, before its data. `links.which` is empty if there is one matrix."""

    first: np.ndarray
    links: Links

    @property
    def sources(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.first)), np.diff(self.links.starts))

    def incoming(self) -> Links:
        links, order = self.links, np.argsort(self.links.targets, kind="stable")
        starts = np.searchsorted(links.targets[order], np.arange(len(self.first) + 1))
        return Links(starts, self.sources[order], np.ascontiguousarray(links.values[:, order]), links.which)

    def stretches(self, rows: int) -> list[tuple[int, int]]:
        return list(stretches(rows, 2 * len(self.links.targets) + 40 * len(self.first)))


def forward(transitions: Transitions, logs: np.ndarray) -> np.ndarray:
    """Turn log densities `(row, state)`, the first with its law, into log filtered laws. Gives the terms."""
    terms, links, work = np.full(len(logs), np.nan), transitions.incoming(), np.empty((3, logs.shape[1]))
    for first, last in transitions.stretches(len(logs)):
        if not _forward(links, logs, first, last, work, terms):
            logs[np.isfinite(terms).argmin() :] = np.nan
            break
    return terms


def backward(transitions: Transitions, densities: np.ndarray, laws: np.ndarray) -> np.ndarray:
    """Turn log filtered laws into smoothed laws, spoiling the densities. Gives each link's expected use."""
    counts, work = np.zeros(transitions.links.values.shape), np.empty((3, laws.shape[1]))
    laws[-1] = np.exp(laws[-1])
    for first, last in reversed(transitions.stretches(len(laws) - 1)):
        _backward(transitions.links, densities, laws, first, last, work, counts)
    return counts


def most_likely(transitions: Transitions, logs: np.ndarray) -> np.ndarray:
    """Viterbi's path, from log densities as for `forward`, which it spoils."""
    links, path = transitions.incoming(), np.empty(len(logs), np.int64)
    with np.errstate(divide="ignore"):
        links = links._replace(values=np.log(links.values))
    choices = np.empty(logs.shape, np.int32)
    for first, last in transitions.stretches(len(logs)):
        _viterbi(links, logs, first, last, choices, path)
    return path


@without_allocation
def _log_sum(logs: np.ndarray, scaled: np.ndarray) -> float:
    """The logarithm of the sum of the exponentials. `scaled` gets their shares of it."""
    peak, total = -math.inf, 0.0
    for value in logs:
        peak = max(peak, value)
    if peak == -math.inf:
        return peak
    for state in range(len(logs)):
        scaled[state] = math.exp(logs[state] - peak)
        total += scaled[state]
    for state in range(len(logs)):
        scaled[state] /= total
    return peak + math.log(total)


@without_allocation
def _log_product(links: Links, matrix: int, state: int, logs: np.ndarray, shares: np.ndarray) -> float:
    """One entry of `log(matrix @ exp(logs))`, where `shares` is `exp(logs)` as far as that can be held."""
    total, peak = 0.0, -math.inf
    start, stop = links.starts[state], links.starts[state + 1]
    for link in range(start, stop):
        total += links.values[matrix, link] * shares[np.uint64(links.targets[link])]
    if total > _DOUBTFUL:
        return math.log(total)
    total = 0.0
    for link in range(start, stop):
        if logs[links.targets[link]] > -math.inf and links.values[matrix, link] > 0:
            term = math.log(links.values[matrix, link]) + logs[links.targets[link]]
            total = total * math.exp(peak - term) + 1 if term > peak else total + math.exp(term - peak)
            peak = max(peak, term)
    return peak + math.log(total)


@without_allocation
def _forward(
    links: Links, logs: np.ndarray, first: int, last: int, work: np.ndarray, terms: np.ndarray
) -> bool:
    for row in range(first, last):
        matrix = links.which[row] if len(links.which) else 0
        for state in range(logs.shape[1] if row else 0):
            logs[row, state] += _log_product(links, matrix, state, logs[row - 1], work[0])
        terms[row] = _log_sum(logs[row], work[0])
        if terms[row] == -math.inf:
            return False
        for state in range(logs.shape[1]):
            logs[row, state] -= terms[row]
    return True


@without_allocation
def _backward(
    links: Links,
    densities: np.ndarray,
    laws: np.ndarray,
    first: int,
    last: int,
    work: np.ndarray,
    counts: np.ndarray,
) -> None:
    size, shares, futures, joint = laws.shape[1], work[0], work[1], work[2]
    for row in range(last - 1, first - 1, -1):
        matrix, later = links.which[row + 1] if len(links.which) else 0, densities[row + 1]
        scale = _log_sum(later, shares)
        for state in range(size):
            later[state] -= scale
        for state in range(size):
            futures[state] = _log_product(links, matrix, state, later, shares)
            joint[state] = laws[row, state] + futures[state]
            densities[row, state] += futures[state]
        _log_sum(joint, laws[row])
        for state in range(size):
            if laws[row, state] > 0:
                scale = math.exp(-futures[state])
                for link in range(links.starts[state], links.starts[state + 1]):
                    target, chance = links.targets[link], links.values[matrix, link]
                    if scale < 1 / _DOUBTFUL:
                        chance *= shares[target] * scale
                    else:
                        chance = math.exp(math.log(chance) + later[target] - futures[state])
                    counts[matrix, link] += laws[row, state] * chance


@without_allocation
def _viterbi(
    links: Links, logs: np.ndarray, first: int, last: int, choices: np.ndarray, path: np.ndarray
) -> None:
    for row in range(max(first, 1), last):
        matrix = links.which[row] if len(links.which) else 0
        for state in range(logs.shape[1]):
            best, choice = -math.inf, 0
            for link in range(links.starts[state], links.starts[state + 1]):
                score = logs[row - 1, np.uint64(links.targets[link])] + links.values[matrix, link]
                choice = links.targets[link] if score > best else choice
                best = max(best, score)
            logs[row, state] += best
            choices[row, state] = choice
    if last == len(logs):
        path[-1] = 0
        for state in range(logs.shape[1]):
            path[-1] = state if logs[-1, state] > logs[-1, path[-1]] else path[-1]
        for row in range(len(logs) - 1, 0, -1):
            path[row - 1] = choices[row, path[row]]
