"""The order in which to eliminate states, and where the elimination will create new entries."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from ergode.chains.matrices import Matrix
from ergode.engine.native import native

_WIDEST_BLOCK = 128
_LEAF = 12
_DEEPEST = 100
_PLACED = -1
_wide: Any = np.int64  # One integer type in every call, so that each kernel is compiled once.


@dataclass(frozen=True)
class Plan:
    """States, renumbered by `order`, are eliminated in blocks of consecutive numbers.

    Block b holds the states first[b]:first[b + 1]. Its front, members[spans[b]:spans[b + 1]], is those
    states followed by the later ones that they will be linked to by then, in increasing order.
    """

    order: np.ndarray
    first: np.ndarray
    spans: np.ndarray
    members: np.ndarray
    is_dense: bool = False

    @functools.cached_property
    def layout(self) -> tuple:
        """`first`, `spans`, `members`, where each block's panel begins, and the block of each state."""
        offsets = np.append(0, np.cumsum(np.diff(self.first) * np.diff(self.spans)))
        return self.first, self.spans, self.members, offsets, _block_of_each(self.first)

    @property
    def area(self) -> int:
        """The entries of one factor."""
        return int(self.layout[3][-1])

    @functools.cached_property
    def progress(self) -> np.ndarray:
        """Roughly the floating-point operations up to the end of each block."""
        return np.cumsum(2.0 * np.diff(self.layout[3]) * np.diff(self.spans) + 2000)

    @property
    def work(self) -> float:
        return self.progress[-1]

    @functools.cached_property
    def largest_block(self) -> tuple[int, int]:
        """The most states in a block, and in a front."""
        return int(np.diff(self.first).max()), int(np.diff(self.spans).max())


@functools.lru_cache(16)
def dense_plan(size: int) -> Plan:
    """Kept, since making it takes longer than eliminating a few states."""
    return replace(band_plan(size, size), is_dense=True)


def band_plan(size: int, reach: int) -> Plan:
    """In the given order, where no link spans more than `reach` states."""
    height = _WIDEST_BLOCK if reach >= size else min(max(reach, 4), 16)
    first = np.append(np.arange(0, size, height), size)
    widths = np.minimum(height + reach, size - first[:-1])
    spans = np.append(0, np.cumsum(widths))
    members = np.arange(spans[-1]) + np.repeat(first[:-1] - spans[:-1], widths)
    return Plan(np.arange(size, dtype=np.int32), first, spans, members.astype(np.int32))


def sparse_plan(rates: Matrix) -> Plan | None:
    """Order by nested dissection. None if the factors would fill over half of the free memory."""
    import psutil  # Slow to import.

    size = rates.shape[0]
    links = sparse.csr_array((np.ones(rates.nnz, bool), rates.indices, rates.indptr), shape=rates.shape)
    links = links + links.T
    pointers, neighbours = links.indptr.astype(np.int64), links.indices.astype(np.int32, copy=False)
    order, first = _order(pointers, neighbours)
    rank = np.empty(size, np.int32)
    rank[order] = np.arange(size, dtype=np.int32)
    limit = psutil.virtual_memory().available // 32

    def trace(cursor: np.ndarray, members: np.ndarray) -> bool:
        parents, seen = np.full((2, len(cursor)), -1, np.int32)
        owner = _block_of_each(first)
        return _trace_fronts(
            pointers, neighbours, order, rank, first, owner, parents, seen, cursor, members, limit
        )

    lengths = np.zeros(len(first) - 1, np.int64)
    if not trace(lengths, np.empty(0, np.int32)):
        return None
    spans = np.append(0, np.cumsum(lengths))
    members = np.empty(spans[-1], np.int32)
    trace(spans[:-1].copy(), members)
    return Plan(order, first, spans, members)


def _block_of_each(first: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(first) - 1, dtype=np.int32), np.diff(first))


def _order(pointers: np.ndarray, neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Trees first, since they create no entries; then the dissected rest; then hubs, which defeat it."""
    size = len(pointers) - 1
    order, queue, level = np.empty((3, size), np.int32)
    part = np.zeros(size, np.int32)
    degree = np.diff(pointers)
    hubs = np.flatnonzero(degree > max(10 * np.median(degree), np.sqrt(size)))
    part[hubs] = _PLACED
    peeled = _peel(pointers, neighbours, part, order, level)
    core = np.flatnonzero(part == 0)
    order[peeled:] = np.concatenate([core, hubs])
    opens = np.zeros(size + 1, bool)
    opens[: peeled + 1] = opens[peeled + len(core)] = opens[size] = True
    if len(core):
        # A piece is (start, stop, depth); its states carry the label start + 1 in `part`.
        part[core] = peeled + 1
        pieces = np.empty((len(core) // _LEAF + 2, 3), np.int32)
        pieces[0], waiting = (peeled, peeled + len(core), 0), 1
        while waiting:
            waiting = _dissect(pointers, neighbours, part, order, opens, queue, level, pieces, waiting)
    starts = np.flatnonzero(opens)
    for wide in np.flatnonzero(np.diff(starts) > _WIDEST_BLOCK):
        opens[starts[wide] : starts[wide + 1] : _WIDEST_BLOCK] = True
    return order, np.flatnonzero(opens)


@native
def _peel(
    pointers: np.ndarray, neighbours: np.ndarray, part: np.ndarray, order: np.ndarray, degree: np.ndarray
) -> int:
    """Place states with at most one unplaced neighbour until none is left, and count them."""
    for state in range(len(part)):
        degree[state] = 0
        for link in range(pointers[state], pointers[state + 1]):
            degree[state] += neighbours[link] != state and part[neighbours[link]] == 0
    placed = 0
    for start in range(len(part)):
        state = start
        while part[state] == 0 and degree[state] <= 1:
            part[state], order[placed] = _PLACED, state
            placed += 1
            for link in range(pointers[state], pointers[state + 1]):
                if part[neighbours[link]] == 0:
                    state = neighbours[link]
                    degree[state] -= 1
                    break
    return placed


@native
def _search(
    pointers: np.ndarray,
    neighbours: np.ndarray,
    part: np.ndarray,
    queue: np.ndarray,
    level: np.ndarray,
    root: int,
    start: int,
    label: int,
) -> int:
    """List the root's part breadth first in queue[start:], relabelling it. Return where the list stops."""
    old = part[root]
    queue[start], level[root], part[root] = root, 0, label
    head, stop = start, start + 1
    while head < stop:
        state = queue[head]
        head += 1
        for link in range(pointers[state], pointers[state + 1]):
            other = neighbours[link]
            if part[other] == old:
                queue[stop], level[other], part[other] = other, level[state] + 1, label
                stop += 1
    return stop


@native
def _best_level(queue: np.ndarray, level: np.ndarray, start: int, stop: int) -> int:
    """The narrowest level for the balance that it gives, or else the middle one."""
    best, least = level[queue[(start + stop) // 2]], np.inf
    opened = start
    for place in range(start + 1, stop):
        if level[queue[place]] != level[queue[opened]]:
            before, after = opened - start, stop - place
            if 6 * before > stop - start and 6 * after > stop - start:
                score = (place - opened) / (before * after)
                if score < least:
                    best, least = level[queue[opened]], score
            opened = place
    return best - (best == level[queue[stop - 1]])


@native
def _dissect(
    pointers: np.ndarray,
    neighbours: np.ndarray,
    part: np.ndarray,
    order: np.ndarray,
    opens: np.ndarray,
    queue: np.ndarray,
    level: np.ndarray,
    pieces: np.ndarray,
    waiting: int,
) -> int:
    """Cut waiting pieces along a level of a breadth-first search, for a fraction of a second."""
    visited = 0
    while waiting and visited < 3_000_000:
        waiting -= 1
        low, high, depth = _wide(pieces[waiting, 0]), _wide(pieces[waiting, 1]), pieces[waiting, 2]
        visited += high - low
        stop = low
        for place in range(low, high):
            if part[order[place]] == low + 1:
                root = _wide(order[place])
                stop = _search(pointers, neighbours, part, queue, level, root, stop, -low - 2)
        stop = high
        while stop > low:  # Each connected component in turn, searched again from its far end.
            start = stop - 1
            while level[queue[start]]:
                start -= 1
            _search(pointers, neighbours, part, queue, level, _wide(queue[stop - 1]), start, start + 1)
            divisible = stop - start > _LEAF and level[queue[stop - 1]] > 1 and depth < _DEEPEST
            cut = _best_level(queue, level, start, stop) if divisible else -1
            kept, separator = start, stop
            for place in range(start, stop):
                state, separates = queue[place], not divisible
                if level[state] == cut:
                    for link in range(pointers[state], pointers[state + 1]):
                        separates |= part[neighbours[link]] == start + 1 and level[neighbours[link]] > cut
                if separates:
                    separator -= 1
                    order[separator], part[state] = state, _PLACED
                else:
                    order[kept] = state
                    kept += 1
            opens[start] = True
            if kept - start > _LEAF:
                opens[separator] = True
                pieces[waiting, 0], pieces[waiting, 1], pieces[waiting, 2] = start, kept, depth + 1
                waiting += 1
            stop = start
    return waiting


@native
def _trace_fronts(
    pointers: np.ndarray,
    neighbours: np.ndarray,
    order: np.ndarray,
    rank: np.ndarray,
    first: np.ndarray,
    owner: np.ndarray,
    parents: np.ndarray,
    seen: np.ndarray,
    cursor: np.ndarray,
    members: np.ndarray,
    limit: int,
) -> bool:
    """Add each state to the fronts of all blocks between its earlier neighbours' and its own.

    With empty `members` this only counts. It returns False once the fronts' area passes `limit`.
    """
    for state in range(len(order)):
        home = owner[state]
        seen[home] = state
        if len(members):
            members[cursor[home]] = state
        cursor[home] += 1
        for link in range(pointers[order[state]], pointers[order[state] + 1]):
            block = owner[rank[neighbours[link]]]
            while block < home and seen[block] != state:
                seen[block] = state
                if len(members):
                    members[cursor[block]] = state
                cursor[block] += 1
                limit -= first[block + 1] - first[block]
                if parents[block] < 0:
                    parents[block] = home
                block = parents[block]
        if limit < 0:
            return False
    return True
