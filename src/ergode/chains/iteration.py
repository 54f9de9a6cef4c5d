"""Stationary laws of quickly mixing chains by iteration, returned only once verified.

A small residual proves nothing: two wells joined by a rate of 1e-15 balance whatever their masses. So two
iterations run from independent random starts. A set of states that is closed, or nearly so, keeps its share
of their difference, which is about 1/sqrt(states) or more; if they meet to 1e-9 in every component, the
chance that such a set exists is about 1e-6 at a million states. That also shows the chain irreducible.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from ergode.chains.matrices import Matrix, off_diagonal, row_sums
from ergode.chains.sweeps import Sweeps
from ergode.engine.native import native

AGREEMENT = 1e-9
_TOLERANCE = 2e-11


def random_starts(size: int) -> np.ndarray:
    return np.random.Generator(np.random.SFC64(0)).uniform(0.5, 1.5, (size, 2))


def spread(first: np.ndarray, second: np.ndarray) -> float:
    """The greatest relative difference between two positive vectors, whatever their scales."""
    with np.errstate(all="ignore"):
        ratio = first / second
        return float(ratio.max() / ratio.min() - 1)


def iterated_law(rates: Matrix) -> np.ndarray | None:
    """The stationary law, or None as soon as it is clear that iteration will not get there."""
    is_sparse = sparse.issparse(rates)
    most_sweeps = 400 if is_sparse else 30
    gaps, before = [], 0.0
    for sweep, (law, gap, change) in enumerate(_sparse_sweeps(rates) if is_sparse else _dense_sweeps(rates)):
        if not np.isfinite(gap) or sweep == most_sweeps:
            break
        # Changes that shrink geometrically have change^2 / (before - change) still to come.
        if gap < AGREEMENT and (change < 1e-14 or change**2 < _TOLERANCE * (before - change)):
            return law / law.sum()
        before = change
        gaps.append(gap)
        if sweep >= 8 and gap > AGREEMENT:
            rate = min(gap / gaps[-5], 1.0) ** 0.25
            if gap * rate ** (most_sweeps - sweep) > _TOLERANCE:
                break
    return None


def _dense_sweeps(rates: np.ndarray) -> Iterator[tuple[np.ndarray, float, float]]:
    """Yield the first iterate, its spread from the second, and its spread from the sweep before."""
    rates = off_diagonal(rates)
    exits = row_sums(rates)
    if exits.all():
        first, second = random_starts(len(exits)).T / exits
        while True:
            before, first, second = first, first @ rates / exits, second @ rates / exits
            yield first, spread(first, second), spread(first, before)


def _sparse_sweeps(rates: Matrix) -> Iterator[tuple[np.ndarray, float, float]]:
    sweeps = Sweeps(rates, vectors=2, diagonal=False)
    exits = sweeps.totals

    def finish(states: slice) -> tuple:
        return _balance(new[states], old[states], exits[states])

    if exits.all():
        new = random_starts(len(exits))
        old = np.ones_like(new)
        finish(slice(None))
        while True:
            old, new = new, old
            bounds = sweeps.sweep(old, new, finish).max(axis=0)
            with np.errstate(invalid="ignore"):
                gap, change = bounds[::2] / -bounds[1::2] - 1 if bounds[1::2].all() else (np.inf, np.inf)
            yield new[:, 0], gap, change


@native
def _balance(new: np.ndarray, old: np.ndarray, exits: np.ndarray) -> tuple:
    """Divide inflows by exit rates. Return the greatest of +-first/second and of +-new/old."""
    high = low = rise = fall = -np.inf
    for state in range(len(exits)):
        first, second = new[state, 0] / exits[state], new[state, 1] / exits[state]
        new[state, 0], new[state, 1] = first, second
        ratio, growth = first / second, first / old[state, 0]
        if not 0 < ratio < np.inf:
            return np.inf, 0.0, np.inf, 0.0
        high, low = ratio if ratio > high else high, -ratio if -ratio > low else low
        rise, fall = growth if growth > rise else rise, -growth if -growth > fall else fall
    return high, low, rise, fall
