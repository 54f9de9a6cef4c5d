"""Exact counts of self-avoiding walks, by backtracking from one prefix in each symmetry class."""

import numpy as np

from ergode.walks.kernels import helper, kernel
from ergode.walks.lattice import all_walks, unpack

# Prefixes are long enough to leave at most this many steps, so that each is finished in a moment.
MOST_SEARCHED_STEPS = {2: 20, 3: 13}

# A free cell holds one walk in its high half and its squared distance in its low half; a visited cell
# holds 0. One sum over neighbours then gives both totals, without a branch.
_HALF = 32


def totals_by_listing(steps: int, dim: int) -> np.ndarray:
    """Rows of (walks, sum of squared distances) for 0 to `steps` steps, from lists of all the walks."""
    ends = [np.stack(unpack(all_walks(length, dim)[:, -1])) for length in range(steps + 1)]
    return np.array([(each.shape[1], (each**2).sum()) for each in ends], np.int64)


def prefixes(steps: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """One walk from each symmetry class, as (walk, site, axis), and the size of each class.

    The chosen walk takes up the axes in order, and first moves forwards along each.
    """
    sites = np.stack(unpack(all_walks(steps, dim))[:dim], axis=-1)
    used = np.count_nonzero(sites, axis=1) > 0
    first = np.where(used, (sites != 0).argmax(axis=1), steps + 1)
    backwards = np.take_along_axis(sites, np.minimum(first, steps)[:, None], axis=1)[:, 0] < 0
    chosen = (np.diff(first, axis=1) >= 0).all(axis=1) & ~backwards.any(axis=1)
    return sites[chosen], np.where(used[chosen], 2 * np.arange(dim, 0, -1), 1).prod(axis=1)


def totals_from(starts: np.ndarray, weights: np.ndarray, steps: int) -> np.ndarray:
    """The same rows, for the longer walks that begin with these prefixes. `steps` is at least 2 longer."""
    dim, side = starts.shape[2], 2 * steps + 1
    cells = (1 << _HALF) + ((np.indices((side,) * dim) - steps) ** 2).sum(axis=0).ravel()
    strides = side ** np.arange(dim)
    moves = tuple(np.concatenate([strides, -strides]).astype(np.uint64))
    totals = np.zeros((steps + 1, 2), np.int64)
    trail, waiting = np.empty(steps, np.uint64), np.empty((2 * dim * steps, 2), np.uint64)
    for start, weight in zip((starts + steps) @ strides, weights, strict=True):
        free = cells.copy()
        free[start[:-1]] = 0
        found = np.zeros_like(totals)
        waiting[0] = start[-1], len(start) - 1
        _extend(free, cells, moves, trail, waiting, found)
        totals += weight * found
    return totals


@helper
def _around(free: np.ndarray, site: np.uint64, moves: tuple[np.uint64, ...]) -> int:
    total = 0
    for move in moves:
        total += free[site + move]
    return total


@helper
def _add(totals: np.ndarray, length: int, packed: int) -> None:
    totals[np.uint64(length), 0] += packed >> _HALF
    totals[np.uint64(length), 1] += packed & ((1 << _HALF) - 1)


@kernel
def _extend(
    free: np.ndarray,
    cells: np.ndarray,
    moves: tuple[np.uint64, ...],
    trail: np.ndarray,
    waiting: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Search depth first from the site and length in waiting[0]. The last two steps are only summed."""
    steps = len(totals) - 1
    count, visited = 1, int(np.int64(waiting[0, 1]))
    while count:
        count -= 1
        site, length = waiting[np.uint64(count), 0], int(np.int64(waiting[np.uint64(count), 1]))
        for left in range(length, visited):
            free[trail[left]] = cells[trail[left]]
        free[site] = 0
        _add(totals, length + 1, _around(free, site, moves))
        if length == steps - 2:
            last = 0
            for move in moves:
                last += (free[site + move] != 0) * _around(free, site + move, moves)
            _add(totals, steps, last)
            free[site], visited = cells[site], length
            continue
        trail[length], visited = site, length + 1
        for move in moves:
            waiting[np.uint64(count), 0], waiting[np.uint64(count), 1] = site + move, length + 1
            count += free[site + move] != 0
