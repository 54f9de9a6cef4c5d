"""Ways to share the rows among a hidden chain's states, from which its fit can start afresh.

EM stops where two states share one cluster and another state straddles two, or where a state has no rows.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

_NEIGHBOURS, _MOST_SPLITS = 5, 6
# Of the data's own: the least variance of a state, lest one on a single count seem infinitely sharp.
_LEAST_VARIANCE = 1e-6


def _standardised(series: np.ndarray) -> np.ndarray:
    """A gap gets the mean."""
    values = np.ma.masked_invalid(series)
    return ((values - values.mean(axis=1, keepdims=True)) / values.std(axis=1, keepdims=True)).filled(0.0)


def _leading(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's place along the direction in which the weighted rows vary most."""
    offsets = scores - (scores @ weights / weights.sum())[:, None]
    return np.linalg.eigh(offsets * weights @ offsets.T)[1][:, -1] @ offsets


def _by_rank(places: np.ndarray, states: int) -> np.ndarray:
    return np.eye(states)[:, np.argsort(np.argsort(places)) * states // len(places)]


def _losses_of_merging(scores: np.ndarray, laws: np.ndarray) -> np.ndarray:
    """For each pair of states, if the series were normal."""
    sums = np.stack([laws @ (scores**power).T for power in range(3)])

    def cost(mass: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (mass * np.log(abs(second / mass - (first / mass) ** 2) + _LEAST_VARIANCE)).sum(axis=-1)

    alone = cost(*sums)
    return cost(*(sums[:, :, None] + sums[:, None])) - alone - alone[:, None] + np.diag(np.inf + alone)


def _split_and_merged(scores: np.ndarray, laws: np.ndarray) -> Iterator[np.ndarray]:
    """One state is split, and the two most alike among the others are merged to make room."""
    losses = _losses_of_merging(scores, laws)
    for split in np.argsort(-laws.sum(axis=1))[: _MOST_SPLITS * (len(laws) > 2)]:
        is_split = np.arange(len(laws)) == split
        kept, freed = divmod(np.where(is_split | is_split[:, None], np.inf, losses).argmin(), len(laws))
        is_above, shares = _leading(scores, laws[split]) > 0, laws.copy()
        shares[kept] += laws[freed]
        shares[freed], shares[split] = laws[split] * is_above, laws[split] * ~is_above
        yield shares


def partitions(series: np.ndarray, laws: np.ndarray) -> Iterator[np.ndarray]:
    """Shares `(state, row)`: by level, by spread, and by rearranging the `laws` that a fit has reached."""
    scores, count = _standardised(series), series.shape[1]
    yield _by_rank(_leading(scores, np.ones(count)), len(laws))
    spreads = np.convolve(abs(scores).sum(axis=0), np.ones(min(_NEIGHBOURS, count)), "same")
    yield _by_rank(spreads, len(laws))
    yield from _split_and_merged(scores, laws + 1e-12)


def matched(shares: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
    """In the order that suits these densities `(state, row)`, so that states keep their roles."""
    suits = np.nan_to_num(log_densities, neginf=-1e30) @ (shares.T / (shares.sum(axis=1) + 1e-12))
    order = list(range(len(shares)))
    for first, second in [*combinations(order, 2)] * 2:
        one, other = order[first], order[second]
        if suits[first, other] + suits[second, one] > suits[first, one] + suits[second, other]:
            order[first], order[second] = other, one
    return shares[order]
