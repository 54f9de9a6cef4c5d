"""Block Gauss-Seidel sweeps of vector @ matrix, for large sparse matrices, on threads.

A plain sparse product waits on memory, since every link lands somewhere else. Here links are sorted once into
tiles by where they land: a tile's sums stay in the cache, and its sources are read in order. Tiles are swept
in runs, each using the results of all but the last few before it, whatever the number of threads.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ergode.chains.matrices import Matrix
from ergode.engine.memory import add_scaled, prefetch
from ergode.engine.native import native
from ergode.engine.runner import Runner

_USUAL_TILES = 32  # Each reads the sources anew.
_MOST_TILE_BITS = 16  # Eight bytes for each state of a tile make 512 kB.
_STAGES = 8
_GROUP, _AHEAD = 8, 384  # Of links: to a line of the cache, and being fetched.
_FEWEST_FOR_THREADS = 500_000
_unsigned = np.uintp


class Sweeps:
    """Sweeps of 1 or 2 `vectors` through the matrix with each row divided by its sum, kept in `totals`."""

    def __init__(self, matrix: Matrix, vectors: int, diagonal: bool, dtype: type = np.float64) -> None:
        self._size = size = matrix.shape[0]
        self._arrays = (matrix.indptr, matrix.indices, matrix.data)
        self._has_many_links = matrix.nnz >= _FEWEST_FOR_THREADS
        self._workers = parts = Runner(progress=False).workers if self._has_many_links else 1
        self._helpers = ThreadPoolExecutor(parts)
        widest = _MOST_TILE_BITS - (vectors * np.dtype(dtype).itemsize > 8)
        self._bits = bits = min(widest, (size // _USUAL_TILES).bit_length())
        self._tiles = ((size - 1) >> bits) + 1
        self._links = tuple(np.empty(matrix.nnz, kind) for kind in (np.uint32, np.uint16, dtype))
        self.totals = np.empty(size)
        rows = np.arange(parts + 1) * size // parts
        columns = np.split(matrix.indices, matrix.indptr[rows[1:]])
        counts = np.zeros((parts, self._tiles + 16), np.int64)  # Padding keeps the threads' counters apart.
        self._each(lambda part: _count(columns[part], bits, counts[part]), parts)
        self._starts = np.append(0, np.cumsum(counts.sum(axis=0)))
        cursors = self._starts[:-1] + np.cumsum(counts, axis=0) - counts
        fixed = (self._arrays, bits, diagonal, self._links, self.totals)
        self._each(lambda part: _sort(rows[part], rows[part + 1], cursors[part], *fixed), parts)

    def _each(self, work: Callable[[int], Any], count: int) -> list:
        if self._workers == 1:
            return [work(item) for item in range(count)]
        # Not by `map`, which on Ctrl-C could cancel a run that a later one is waiting for.
        return [future.result() for future in [self._helpers.submit(work, item) for item in range(count)]]

    def exact_product(self, vector: np.ndarray) -> np.ndarray:
        """One plain product in float64, without the diagonal."""
        sums, rows = np.zeros((2, self._size)), (0, self._size // 2, self._size)
        self._each(
            lambda half: _push(self._arrays, rows[half], rows[half + 1], vector, self.totals, sums[half]), 2
        )
        return np.add(sums[0], sums[1], out=sums[0])

    def sweep(self, old: np.ndarray, new: np.ndarray, finish: Callable[[slice], Any]) -> np.ndarray:
        """Fill `new`, shaped (states,) or (states, 2), and return what `finish` said of each run of states.

        `finish(states)` turns those states' inflows into their values, in place, while they are in the cache.
        """
        if new.ndim == 2:  # As one complex number, a pair is read and written together.
            old, new = (each.view(np.result_type(each, np.complex64))[:, 0] for each in (old, new))
        # The runs depend on the size alone, so that sums over them do not depend on the threads.
        lag = min(max(self._size >> _MOST_TILE_BITS + 3, 2), 16) if self._has_many_links else 1
        runs = lag * _STAGES
        bounds = [run * self._tiles // runs for run in range(runs + 1)]
        finished = [threading.Event() for _ in range(runs)] if self._workers > 1 else []

        def sweep_run(run: int) -> Any:
            first, last, ready = bounds[run], bounds[run + 1], max(run + 1 - lag, 0)
            try:
                for earlier in finished[max(ready - lag, 0) : ready]:
                    earlier.wait()
                _gather(
                    self._links, self._starts, first, last, self._bits, bounds[ready] << self._bits, old, new
                )
                return finish(slice(first << self._bits, last << self._bits))
            finally:
                if finished:
                    finished[run].set()

        return np.array(self._each(sweep_run, runs))


@native
def _count(columns: np.ndarray, bits: int, counts: np.ndarray) -> None:
    for link in range(len(columns)):
        counts[_unsigned(columns[link] >> bits)] += 1


@native
def _sort(
    start: int,
    stop: int,
    cursors: np.ndarray,
    matrix: tuple,
    bits: int,
    diagonal: bool,
    links: tuple,
    totals: np.ndarray,
) -> None:
    pointers, columns, values = matrix
    sources, places, weights = links
    for row in range(start, stop):
        total = 0.0
        for link in range(_unsigned(pointers[row]), _unsigned(pointers[row + 1])):
            total += values[link] if diagonal or columns[link] != row else 0.0
        totals[row], scale = total, 1 / total if total else 0.0
        for link in range(_unsigned(pointers[row]), _unsigned(pointers[row + 1])):
            column = columns[link]
            slot = _unsigned(cursors[_unsigned(column >> bits)])
            cursors[_unsigned(column >> bits)] += 1
            prefetch(sources, slot + _unsigned(32))
            prefetch(places, slot + _unsigned(64))
            prefetch(weights, slot + _unsigned(32))
            sources[slot], places[slot] = row, column & ((1 << bits) - 1)
            weights[slot] = values[link] * scale if diagonal or column != row else 0.0


@native
def _push(
    matrix: tuple, start: int, stop: int, vector: np.ndarray, totals: np.ndarray, sums: np.ndarray
) -> None:
    pointers, columns, values = matrix
    for row in range(start, stop):
        mass = vector[row] / totals[row]
        prefetch(columns, pointers[row] + _AHEAD)
        prefetch(values, pointers[row] + _AHEAD)
        for link in range(_unsigned(pointers[row]), _unsigned(pointers[row + 1])):
            if columns[link] != row:
                sums[_unsigned(columns[link])] += mass * values[link]


@native
def _gather(
    links: tuple,
    starts: np.ndarray,
    first: int,
    last: int,
    bits: int,
    fresh: int,
    old: np.ndarray,
    new: np.ndarray,
) -> None:
    """Sum the links of the tiles first:last, reading sources before `fresh` from `new`, others from `old`."""
    sources, places, weights = links
    for tile in range(first, last):
        middle, high, sums = starts[tile], starts[tile + 1], new[tile << bits : (tile + 1) << bits]
        while middle < high:
            half = (middle + high) // 2
            middle, high = (half + 1, high) if sources[half] < fresh else (middle, half)
        for place in range(len(sums)):
            sums[place] = 0
        for values, low, high in ((new, starts[tile], middle), (old, middle, starts[tile + 1])):
            whole = high - (high - low) % _GROUP
            for group in range(low, whole, _GROUP):
                prefetch(sources, group + _AHEAD)
                prefetch(places, group + _AHEAD)
                prefetch(weights, group + _AHEAD)
                for offset in range(_GROUP):
                    link = _unsigned(group + offset)
                    add_scaled(sums, places[link], values, sources[link], weights[link])
            for odd in range(whole, high):
                add_scaled(sums, places[odd], values, sources[odd], weights[odd])
