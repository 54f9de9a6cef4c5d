"""The sites that fixed steps lead to, many layers at a time.

Rates are formulas, which cost a call to NumPy for each layer. So the steps are first taken as if all were
possible, and then those sites are kept to which a chain of possible steps leads.
"""

import numpy as np

from ergode.engine.native import native

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def spread(
    known: np.ndarray, old: int, steps: np.ndarray, bounds: np.ndarray, wanted: int, grain: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From the columns of `known` after the first `old`, those sites and about `wanted` more within bounds.

    For each of them and each step, the second result has the position of the site that it leads to: -1 for
    none, and less for an old one. Values within a `grain` of each other count as one.
    """
    most = known.shape[1] + wanted + len(steps)
    sites, leads = np.empty((most + 1, len(known))), np.full((most - old, len(steps)), -1, np.int32)
    count = _spread(known.T.copy(), old, steps, bounds, grain, sites, leads)
    return sites[old:count].T, leads[: count - old]


def reached(leads: np.ndarray, is_possible: np.ndarray, seeds: int) -> np.ndarray:
    """The positions to which possible steps lead from the first few."""
    queue = np.arange(len(leads))
    return queue[: _reached(leads, is_possible, seeds, queue, queue < seeds)]


@native
def _spread(
    known: np.ndarray,
    old: int,
    steps: np.ndarray,
    bounds: np.ndarray,
    grain: np.ndarray,
    sites: np.ndarray,
    leads: np.ndarray,
) -> int:
    width, most, count = known.shape[1], len(sites) - 1, 0
    slots, keys = np.full(3 * most, -1, np.int32), np.empty(most + 1, np.uint64)
    for turn in range(len(known) + (most - old) * len(steps)):
        parent, step = divmod(turn - len(known), len(steps))
        if turn >= len(known) and (old + parent == count or count == most):
            break
        key, is_inside = np.uint64(0), True
        for axis in range(width):
            value = known[turn, axis] if turn < len(known) else sites[old + parent, axis] + steps[step, axis]
            sites[count, axis] = value
            is_inside &= bounds[0, axis] <= value <= bounds[1, axis]
            key = (key + np.uint64(np.int64(np.rint(value / grain[axis])))) * _MIXER
            key ^= key >> _HALF
        if not is_inside and turn >= len(known):
            continue
        slot = np.int64(((key * _MIXER >> _HALF) * np.uint64(len(slots))) >> _HALF)
        while slots[slot] >= 0 and (keys[slots[slot]] != key or turn < len(known)):
            slot = (slot + 1) % len(slots)
        if slots[slot] < 0:
            slots[slot], keys[count] = count, key
            count += 1
        if turn >= len(known):
            leads[parent, step] = slots[slot] - old if slots[slot] >= old else -2
    return count


@native
def _reached(
    leads: np.ndarray, is_possible: np.ndarray, count: int, queue: np.ndarray, is_seen: np.ndarray
) -> int:
    for turn in range(len(leads)):
        if turn == count:
            break
        for step in range(leads.shape[1]):
            target = leads[queue[turn], step]
            if target >= 0 and is_possible[step, queue[turn]] and not is_seen[target]:
                is_seen[target], queue[count] = True, target
                count += 1
    return count
