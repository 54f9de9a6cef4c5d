"""Judge from the largest values of a sample whether its variance can be trusted."""

import numpy as np

# Tails with an index from here up have no variance.
INFINITE_VARIANCE = 0.5
_FEWEST = 24
_GRID = 1 - np.sqrt(32 / (np.arange(32) + 0.5))


def tail_index(largest: np.ndarray) -> float:
    """The shape of the generalised Pareto law that fits these values, given in rising order.

    A tail that falls as x**-a has the index 1/a, and a bounded one has an index below 0. The estimate is
    Zhang and Stephens's: the likelihood's mean over a grid, which is steadier than its maximum.
    """
    index = _fitted(largest)
    # A few strays above a crowd of bounded values can pass for a heavy tail, but not among the very largest.
    return min(index, _fitted(largest[-2 * _FEWEST :]) + 0.6) if index > INFINITE_VARIANCE else index


def _fitted(largest: np.ndarray) -> float:
    excess = largest[1:] - largest[:1]
    if len(excess) < _FEWEST or not excess[len(excess) // 4] > 1e-12 * largest[-1]:
        return 0.0
    excess = excess / excess[-1]
    rates = 1 + _GRID / (3 * excess[len(excess) // 4])
    shapes = np.log1p(-rates[:, None] * excess).sum(axis=1) / len(excess)
    with np.errstate(all="ignore"):
        likelihoods = np.fmax(len(excess) * (np.log(-rates / shapes) - shapes), -np.inf)
    weights = np.exp(likelihoods - likelihoods.max())
    return float(np.log1p(-(weights @ rates / weights.sum()) * excess).sum()) / len(excess)
