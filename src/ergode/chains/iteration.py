"""Stationary laws of quickly mixing chains by iteration, returned only once verified.

A small residual proves nothing: two wells joined by a rate of 1e-15 balance whatever their masses. So two
iterations run from starts that differ at random. A set of states that is closed, or nearly so, keeps its
share of their difference, which is about 1/sqrt(states) or more; if they meet to 1e-9 in every component, the
chance that such a set exists is about 1e-6 at a million states. That also shows that there is one law.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from ergode.chains.matrices import Matrix, multiplier, off_diagonal, row_sums
from ergode.chains.sweeps import Sweeps
from ergode.engine.native import native

AGREEMENT = 1e-9
_CORRECTED = 1e-5  # A correction is finished once it changes by this share of itself.

# After each sweep: a function that gives the iterate, its spread from the second, and from the sweep before.
Progress = Iterator[tuple[Callable[[], np.ndarray], float, float]]


def random_starts(size: int, dtype: type = np.float64) -> np.ndarray:
    """Two columns: an even start, and one that differs from it at random."""
    starts: np.ndarray = np.ones((size, 2), dtype)
    noise = np.random.SFC64(0).random_raw(size // 4 + 1).view(np.uint16)[:size]
    starts[:, 1] = noise * np.float32(1.5 / 2**16) + np.float32(0.25)
    return starts


def spread(first: np.ndarray, second: np.ndarray) -> float:
    """The greatest relative difference between two positive vectors, whatever their scales."""
    with np.errstate(all="ignore"):
        ratio = first / second
        return float(ratio.max() / ratio.min() - 1)


def iterated_law(rates: Matrix) -> np.ndarray | None:
    """The stationary law, or None as soon as it is clear that iteration will not get there."""
    if not sparse.issparse(rates):
        return _verified(_dense_sweeps(rates), most_sweeps=40, span=2, tolerance=1e-15)
    law = _verified(_sparse_sweeps(rates, _precision(rates)), most_sweeps=400, span=4, tolerance=3e-11)
    # States that nothing leads to lose all their mass. So could others, by underflow.
    return law if law is None or law.all() or not (rates @ (1.0 * (law == 0)))[law > 0].any() else None


def _verified(progress: Progress, most_sweeps: int, span: int, tolerance: float) -> np.ndarray | None:
    """Gives up once the progress over `span` sweeps is too slow."""
    gaps, changes = [], []
    for sweep, (iterate, gap, change) in enumerate(progress):
        if not np.isfinite(gap) or sweep == most_sweeps:
            break
        gaps.append(gap)
        changes.append(change)
        if gap < AGREEMENT and sweep >= 2:
            rate = max(changes[-1] / (changes[-2] or 1), changes[-2] / (changes[-3] or 1))
            if change < 1e-14 or change * rate < tolerance * (1 - rate):
                law = iterate()
                return np.divide(law, law.sum(), out=law)
        elif sweep >= 2 * span:
            rate = min(gap / (gaps[-1 - span] or 1), 1.0) ** (1 / span)
            if gap * rate ** (most_sweeps - sweep) > AGREEMENT:
                break
    return None


def _dense_sweeps(rates: np.ndarray) -> Progress:
    rates = off_diagonal(rates)
    exits = row_sums(rates)
    if exits.all():
        laws, move = random_starts(len(exits)).T / exits, multiplier(rates.T)
        while True:
            before, laws = laws[0], np.array([move(law) for law in laws]) / exits
            yield laws[0].copy, spread(*laws), spread(laws[0], before)


def _precision(rates: Matrix) -> type:
    """Float32 halves the traffic to memory, but cannot add up the thousands of links into a hub."""
    if not 500_000 < rates.nnz < 100 * rates.shape[0]:
        return np.float64
    sample = rates.indices[np.random.default_rng(0).integers(rates.nnz, size=rates.nnz // 300)]
    return np.float32 if np.unique(sample, return_counts=True)[1].max() <= 6 else np.float64


def _sparse_sweeps(rates: Matrix, dtype: type) -> Progress:
    """Iterate on the flow out of each state. Sweeps find corrections to it; its residual is in float64.

    The first column of `new` is the correction so far, and the second the difference between the two runs.
    """
    sweeps = Sweeps(rates, vectors=2, diagonal=False, dtype=dtype)
    if not sweeps.totals.all():
        return
    flows, new = np.zeros(rates.shape[0]), random_starts(rates.shape[0], dtype)
    old, (rounded, residual) = np.empty_like(new), np.zeros((2, len(flows)), new.dtype)

    def iterate() -> np.ndarray:
        law = flows + new[:, 0]
        return np.divide(law, sweeps.totals, out=law)

    def finish(states: slice) -> tuple:
        return _measure(new[states].ravel(), old[states].ravel(), rounded[states], residual[states])

    while True:
        old, new = new, old
        bounds = sweeps.sweep(old, new, finish).max(axis=0)
        if not -bounds[5] > 1e12 * np.finfo(new.dtype).tiny:
            if dtype is np.float32:
                yield from _sparse_sweeps(rates, np.float64)
            return
        gap, change, size = bounds[0] + bounds[1], bounds[2] + bounds[3], bounds[4]
        yield iterate, gap, change
        if change < _CORRECTED * size:
            flows += new[:, 0]
            _restart(flows, sweeps.exact_product(flows), (bounds[0] - bounds[1]) / 2, new, rounded, residual)


@native
def _restart(
    flows: np.ndarray,
    image: np.ndarray,
    common: float,
    new: np.ndarray,
    rounded: np.ndarray,
    residual: np.ndarray,
) -> None:
    """Begin the next correction, and take from the second run the multiple of the flows that both share."""
    for state in range(len(flows)):
        rounded[state] = flows[state]
        new[state, 0] = residual[state] = image[state] - flows[state]
        new[state, 1] -= common * flows[state]


@native
def _ordered(bits: Any) -> Any:
    """Turns a float's bits into an integer that sorts as it does, and back. Integer maxima vectorise."""
    return bits ^ (bits >> 63 & 2**63 - 1)


@native
def _key(value: float) -> Any:
    return _ordered(np.float64(value).view(np.int64))


@native
def _value(key: int) -> Any:
    return np.int64(_ordered(key)).view(np.float64)


@native
def _measure(new: np.ndarray, old: np.ndarray, flows: np.ndarray, residual: np.ndarray) -> tuple:
    """Add the residual. Return the greatest, relative to the flow, of +-difference, +-change and correction.

    The last value is minus the least flow; if that is near underflow, the others mean nothing. States
    with no flow at all are left out.
    """
    high = rise = size = bottom = _key(-np.inf)
    low = fall = least = top = _key(np.inf)
    for state in range(len(flows)):
        first, second = np.uintp(2 * state), np.uintp(2 * state + 1)
        correction, apart = new[first] + residual[state], new[second]
        new[first], new[second] = correction, apart  # Writing both lets the loop be vectorised.
        flow = flows[state] + correction
        unit = new.dtype.type(1) / flow
        difference, change = _key(apart * unit), _key((correction - old[first]) * unit)
        ceiling, floor = (top, bottom) if flow else (bottom, top)
        high, low = max(high, min(difference, ceiling)), min(low, max(difference, floor))
        rise, fall = max(rise, min(change, ceiling)), min(fall, max(change, floor))
        size = max(size, min(_key(abs(correction * unit)), ceiling))
        least = min(least, max(_key(flow), floor))
    return _value(high), -_value(low), _value(rise), -_value(fall), _value(size), -_value(least)
