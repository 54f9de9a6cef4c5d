"""Stationary laws of quickly mixing chains by iteration, returned only once verified.

A small residual proves nothing: two wells joined by a rate of 1e-15 balance whatever their masses. So two
iterations run from independent random starts. A set of states that is closed, or nearly so, keeps its share
of their difference, which is about 1/sqrt(states) or more; if they meet to 1e-9 in every component, the
chance that such a set exists is about 1e-6 at a million states. That also shows the chain irreducible.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from ergode.chains.matrices import Matrix, exit_rates, off_diagonal, row_sums
from ergode.engine.native import native

AGREEMENT = 1e-9
_TOLERANCE = 2e-11


def random_starts(size: int) -> np.ndarray:
    return np.random.default_rng(0).random((2, size)) + 0.5


def spread(first: np.ndarray, second: np.ndarray) -> float:
    """The greatest relative difference between two positive vectors, whatever their scales."""
    with np.errstate(all="ignore"):
        ratio = first / second
        return float(ratio.max() / ratio.min() - 1)


def iterated_law(rates: Matrix) -> np.ndarray | None:
    """The stationary law, or None as soon as it is clear that iteration will not get there."""
    is_sparse = sparse.issparse(rates)
    most_sweeps = 400 if is_sparse else 30
    gaps, change, previous = [], np.inf, None
    for sweep, laws in enumerate(_sparse_sweeps(rates) if is_sparse else _dense_sweeps(rates)):
        gaps.append(spread(*laws))
        if not np.isfinite(gaps[-1]) or sweep == most_sweeps:
            break
        if gaps[-1] < 1000 * AGREEMENT:
            before, change = change, np.inf if previous is None else spread(laws[0], previous)
            remaining = change * max(change / (before - change), 0.25) if change < before < np.inf else np.inf
            if gaps[-1] < AGREEMENT and (remaining < _TOLERANCE or change < 1e-14):
                return laws[0] / laws[0].sum()
            previous = laws[0].copy()
        if sweep >= 8 and gaps[-1] > AGREEMENT:
            rate = min(gaps[-1] / gaps[-5], 1.0) ** 0.25
            if gaps[-1] * rate ** (most_sweeps - sweep) > _TOLERANCE:
                break
    return None


def _dense_sweeps(rates: np.ndarray) -> Iterator[np.ndarray]:
    rates = off_diagonal(rates)
    exits = row_sums(rates)
    if exits.all():
        laws = random_starts(len(exits)) / exits
        while True:
            laws = np.array([law @ rates / exits for law in laws])
            yield laws


def _sparse_sweeps(rates: Matrix) -> Iterator[np.ndarray]:
    exits = exit_rates(rates)
    if exits.all():
        inflows = random_starts(len(exits))
        laws = np.empty_like(inflows)
        while True:
            for inflow, law in zip(inflows, laws, strict=True):
                _push(rates.indptr, rates.indices, rates.data, exits, inflow, law)
            yield laws


@native
def _push(
    pointers: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    exits: np.ndarray,
    inflow: np.ndarray,
    law: np.ndarray,
) -> None:
    for state in range(len(law)):
        law[state] = mass = inflow[state] / exits[state]
        for link in range(np.uintp(pointers[state]), np.uintp(pointers[state + 1])):
            inflow[np.uintp(columns[link])] += mass * values[link]
        inflow[state] = 0.0
