"""Block Gauss-Seidel sweeps of vector @ matrix, for large sparse matrices, on threads.

A plain sparse product waits on memory, since every link lands somewhere else. Here links are sorted once into
tiles by where they land: a tile's sums stay in the cache, and its sources are read in order. Tiles are swept
in stages, each using the results of those before it, whatever the number of threads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ergode.chains.matrices import Matrix
from ergode.engine.native import native, native_with
from ergode.engine.runner import Runner

_TILE_BITS = 15  # Two float64 sums for each state of a tile take 512 kB.
_STAGES = 8
_FEWEST_FOR_THREADS = 500_000
_unsigned = np.uintp


class Sweeps:
    """`vectors` is 1 or 2. `totals` holds the row sums, with the diagonal or without it as the sweeps do."""

    def __init__(self, matrix: Matrix, vectors: int, diagonal: bool) -> None:
        self._size = size = matrix.shape[0]
        self._runner = Runner(progress=False)
        self._workers = self._runner.workers if matrix.nnz >= _FEWEST_FOR_THREADS else 1
        self._bits = min(_TILE_BITS + 2 - vectors, max((size // _STAGES).bit_length() - 1, 0))
        tiles = ((size - 1) >> self._bits) + 1
        self._stage = -(-tiles // _STAGES)
        self.totals = np.empty(size)
        self._links = tuple(np.empty(matrix.nnz, dtype) for dtype in (np.uint32, np.uint16, np.float64))
        parts, arrays = self._workers, (matrix.indptr, matrix.indices, matrix.data)
        rows = np.arange(parts + 1) * size // parts
        cursors = np.zeros((parts, tiles + 16), np.int64)  # Padding keeps the threads' counters apart.
        columns = np.split(matrix.indices, matrix.indptr[rows[1:]])
        self._each(lambda part: _count(columns[part], self._bits, cursors[part]), range(parts))
        self._starts = np.append(0, np.cumsum(cursors.sum(axis=0)))
        cursors = self._starts[:-1] + np.cumsum(cursors, axis=0) - cursors
        fixed = (self._bits, diagonal, self._links, self.totals)
        self._each(
            lambda part: _sort(arrays, rows[part], rows[part + 1], cursors[part], *fixed), range(parts)
        )

    def _each(self, work: Callable[[int], Any], items: range) -> list:
        def run(start: int, stop: int) -> list:
            return [work(item) for item in items[start:stop]]

        if self._workers == 1:
            return run(0, len(items))
        chunks = self._runner.map(run, len(items), -(-len(items) // self._workers))
        return [result for chunk in chunks for result in chunk]

    def sweep(self, old: np.ndarray, new: np.ndarray, finish: Callable[[slice], Any]) -> np.ndarray:
        """Fill `new`, shaped (states, vectors), and return what `finish` said of each tile.

        `finish(states)` turns those states' inflows into their values, in place, while they are in the cache.
        """
        tiles = range(((self._size - 1) >> self._bits) + 1)

        def sweep_tile(tile: int) -> Any:
            states = slice(tile << self._bits, (tile + 1) << self._bits)
            fresh = (tile - tile % self._stage) << self._bits
            _gather(self._links, self._starts[tile], self._starts[tile + 1], fresh, old, new, new[states])
            return finish(states)

        stages = (tiles[first : first + self._stage] for first in tiles[:: self._stage])
        return np.array([result for stage in stages for result in self._each(sweep_tile, stage)])


@native
def _count(columns: np.ndarray, bits: int, counts: np.ndarray) -> None:
    for link in range(len(columns)):
        counts[_unsigned(columns[link] >> bits)] += 1


@native
def _sort(
    matrix: tuple,
    start: int,
    stop: int,
    cursors: np.ndarray,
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
            column = columns[link]
            weight = values[link] if diagonal or column != row else 0.0
            slot = _unsigned(cursors[_unsigned(column >> bits)])
            cursors[_unsigned(column >> bits)] += 1
            sources[slot], places[slot], weights[slot] = row, column & ((1 << bits) - 1), weight
            total += weight
        totals[row] = total


@native_with(fastmath={"contract"})
def _gather(
    links: tuple, start: int, stop: int, fresh: int, old: np.ndarray, new: np.ndarray, sums: np.ndarray
) -> None:
    """Sum one tile's links, reading sources before `fresh` from `new` and the others from `old`."""
    sources, places, weights = links
    middle, high = start, stop
    while middle < high:
        half = (middle + high) // 2
        middle, high = (half + 1, high) if sources[half] < fresh else (middle, half)
    totals = sums.reshape(-1)
    for entry in range(len(totals)):
        totals[entry] = 0.0
    for values, low, high in ((new.reshape(-1), start, middle), (old.reshape(-1), middle, stop)):
        if sums.shape[1] == 1:
            for link in range(_unsigned(low), _unsigned(high)):
                totals[places[link]] += weights[link] * values[sources[link]]
        else:
            for link in range(_unsigned(low), _unsigned(high)):
                place, source, weight = 2 * np.intp(places[link]), 2 * np.intp(sources[link]), weights[link]
                first = totals[_unsigned(place)] + weight * values[_unsigned(source)]
                second = totals[_unsigned(place + 1)] + weight * values[_unsigned(source + 1)]
                totals[_unsigned(place)], totals[_unsigned(place + 1)] = first, second
