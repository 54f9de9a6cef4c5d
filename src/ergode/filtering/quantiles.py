"""Quantiles of weighted particles, in linear time: a histogram finds a few candidates for each level."""

import numpy as np

from ergode.engine.from_numba import without_allocation
from ergode.engine.native import native_with
from ergode.engine.runner import Runner

_PARTICLES_A_BIN, _MOST_BINS = 8, 2048
_VALUES_A_CHUNK = 2**17


def weighted_quantiles(
    values: np.ndarray, weights: np.ndarray, levels: np.ndarray, runner: Runner
) -> np.ndarray:
    """From `(row, quantity, particle)` and `(row, particle)` to `(quantity, row, level)`.

    Each is the least value whose share reaches the level. A row's weights add up to 1.
    """
    rows, quantities, particles = values.shape
    result, order = np.empty((rows, quantities, len(levels))), np.argsort(levels)
    bins = min(particles // _PARTICLES_A_BIN + 1, _MOST_BINS)

    def fill(first: int, last: int) -> None:
        part = values[first:last]
        low = part.min(axis=2)
        with np.errstate(all="ignore"):
            scale = np.nan_to_num((bins - 0.5) / (part.max(axis=2) - low), posinf=0.0)
        room = (
            np.empty(bins),
            np.empty(bins, np.int32),
            np.empty(particles, np.int32),
            np.empty((2, particles)),
        )
        _fill(part, weights[first:last], low, scale, levels, order, *room, result[first:last])

    if len(levels) and values.size > _VALUES_A_CHUNK:
        list(runner.map(fill, rows, max(_VALUES_A_CHUNK // (quantities * particles), 1)))
    elif len(levels) and rows:
        fill(0, rows)
    return result.swapaxes(0, 1)


@native_with(_nrt=False)
def _fill(
    values: np.ndarray,
    weights: np.ndarray,
    lows: np.ndarray,
    scales: np.ndarray,
    levels: np.ndarray,
    order: np.ndarray,
    masses: np.ndarray,
    heads: np.ndarray,
    links: np.ndarray,
    pairs: np.ndarray,
    result: np.ndarray,
) -> None:
    for row in range(values.shape[0]):
        for quantity in range(values.shape[1]):
            own, shares = values[row, quantity], weights[row]
            _bin(own, shares, lows[row, quantity], scales[row, quantity], masses, heads, links)
            place, last, below = 0, len(masses) - 1, 0.0
            while last > 0 and masses[last] == 0:
                last -= 1
            for level in order:
                while place < last and below + masses[place] < levels[level]:
                    place, below = place + 1, below + masses[place]
                count, particle = 0, heads[place]
                while particle >= 0:
                    pairs[0, count], pairs[1, count] = own[particle], shares[particle]
                    count, particle = count + (shares[particle] > 0), links[particle]
                result[row, quantity, level] = _select(pairs[0], pairs[1], count, levels[level] - below)


@without_allocation
def _bin(
    values: np.ndarray,
    weights: np.ndarray,
    low: float,
    scale: float,
    masses: np.ndarray,
    heads: np.ndarray,
    links: np.ndarray,
) -> None:
    """Each bin gets its mass, and a list of its particles that begins in `heads` and goes on in `links`."""
    for place in range(len(masses)):
        masses[place], heads[place] = 0.0, -1
    for particle in range(len(values)):
        links[particle] = np.int32((values[particle] - low) * scale if scale else 0.0)
    for particle in range(len(values)):
        own = np.uint32(links[particle])
        masses[own] += weights[particle]
        links[particle], heads[own] = heads[own], particle


@without_allocation
def _select(values: np.ndarray, weights: np.ndarray, count: int, share: float) -> float:
    """Quickselect among the first `count`, which it overwrites. Rounding may ask for more than they weigh."""
    while count:
        pivot, below, equal, above = values[count // 2], 0.0, 0.0, 0
        for at in range(count):
            below += weights[at] if values[at] < pivot else 0.0
            equal += weights[at] if values[at] == pivot else 0.0
            above += values[at] > pivot
        lower, kept = below > 0 and below >= share, 0
        if not lower and (below + equal >= share or not above):
            return pivot
        for at in range(count):
            value = values[at]
            values[kept], weights[kept] = value, weights[at]
            kept += value < pivot if lower else value > pivot
        count, share = kept, share if lower else share - below - equal
    return np.nan
