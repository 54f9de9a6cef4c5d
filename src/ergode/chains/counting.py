"""Counts of transitions in coded sequences. A code is a state's position, or -1 for a gap or a break."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ergode.chains.matrices import Matrix
from ergode.engine.native import native, next_uniform, open_stream
from ergode.engine.runner import Runner

MOST_DENSE_STATES = 2048
_FEWEST_FOR_THREADS = 400_000
_LONGEST_PIECE = 2**28  # A piece's counts fit in 32 bits, and it takes well under a second.


def count_pairs(sources: np.ndarray, targets: np.ndarray, size: int) -> Matrix:
    """How often each source is paired with each target, as floats: dense for few states, else sparse."""
    if size > MOST_DENSE_STATES:
        seen = (sources >= 0) & (targets >= 0)
        ends = sources[seen].astype(np.int32), targets[seen].astype(np.int32)
        return sparse.csr_array((np.ones(len(ends[0])), ends), shape=(size, size))

    def count(start: int, stop: int) -> np.ndarray:
        # Single bytes keep the table in the cache; the carries are seldom touched.
        units, carries = np.zeros((size, size), np.uint8), np.zeros((size, size), np.int32)
        carried = _count(sources[start:stop], targets[start:stop], units, carries)
        return units + 256 * carries if carried else units

    total, *others = in_pieces(count, len(sources))
    total = np.add(total, others.pop() if others else 0, dtype=float)
    for piece in others:
        total += piece
    return total


def in_pieces(work: Callable[[int, int], Any], length: int) -> list:
    """The results of `work(start, stop)` over a long array, a piece on each thread."""
    if length < _FEWEST_FOR_THREADS:
        return [work(0, length)]
    runner = Runner(progress=False)
    return list(runner.map(work, length, min(-(-length // runner.workers), _LONGEST_PIECE)))


@native
def _count(sources: np.ndarray, targets: np.ndarray, units: np.ndarray, carries: np.ndarray) -> bool:
    carried = False
    for place in range(len(sources)):
        source, target = sources[place], targets[place]
        if source >= 0 and target >= 0:
            cell = np.uintp(source), np.uintp(target)
            units[cell] = count = np.uint8(units[cell] + 1)
            if count == 0:
                carries[cell] += 1
                carried = True
    return carried


def number_pairs(first: np.ndarray, second: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct pairs (-1 if one is missing), and list their sorted keys, first*size + second."""
    first, second = (np.ascontiguousarray(each, np.int32) for each in (first, second))
    if (possible := (int(first.max(initial=0)) + 1) * size) < 4 * len(first) + 100_000:
        numbers, table = np.empty_like(first), np.full(possible, -1, np.int32)
        _number_by_table(first, second, size, table, numbers)
        return numbers, np.flatnonzero(table >= 0)
    seen, numbers = (first >= 0) & (second >= 0), np.full_like(first, -1)
    distinct, numbers[seen] = np.unique(first[seen] * np.int64(size) + second[seen], return_inverse=True)
    return numbers, distinct


@native
def _number_by_table(
    first: np.ndarray, second: np.ndarray, size: int, table: np.ndarray, numbers: np.ndarray
) -> None:
    for place in range(len(first)):
        if first[place] | second[place] >= 0:
            table[np.uintp(first[place] * size + second[place])] = 0
    count = 0
    for key in range(len(table)):
        table[key], count = (count, count + 1) if table[key] == 0 else (-1, count)
    for place in range(len(first)):
        is_seen = first[place] | second[place] >= 0
        numbers[place] = table[np.uintp(first[place] * size + second[place])] if is_seen else -1


def delayed(codes: np.ndarray, steps: int = 1) -> np.ndarray:
    return np.concatenate(
        [np.full(min(steps, len(codes)), -1, codes.dtype), codes[: max(len(codes) - steps, 0)]]
    )


def contexts(codes: np.ndarray, size: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Number the runs of `order` codes that end at each place, and list the distinct runs as rows."""
    numbers, runs = np.zeros(len(codes), np.int32), np.zeros((1, 0), np.int64)
    for length in range(order):
        numbers, keys = number_pairs(delayed(numbers) if length else numbers, codes, size)
        runs = np.column_stack([runs[keys // size], keys % size])
    return numbers, runs


class Pearson(NamedTuple):
    """`mean` and `variance` are exact given the margins, even where counts are too thin for chi-squared.

    See Haldane (1940) and Dawson (1954). `thinness` is the sum of 1 / count over the cells that occur.
    """

    statistic: float
    freedom: int
    mean: float
    variance: float
    thinness: float


def independence(strata: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> Pearson | None:
    """Whether rows are independent of columns within each stratum. None if no place has all three codes."""
    height, width = max(int(rows.max()), 0) + 1, max(int(columns.max()), 0) + 1
    lines, line_keys = number_pairs(strata, rows, height)
    cells, cell_keys = number_pairs(lines, columns, width)
    counts = np.bincount(cells + 1)[1:].astype(float)
    if not len(counts):
        return None
    strata, rows = np.divmod(line_keys[cell_keys // width], height)
    totals, margins, shapes = np.bincount(strata, counts), [], []
    for codes, size in ((rows, height), (cell_keys % width, width)):
        numbers, keys = number_pairs(strata, codes, size)
        sums = np.bincount(numbers, counts)
        margins.append(sums[numbers])
        shapes.append([np.bincount(keys // size, each, len(totals)) for each in (None, 1 / sums)])
    terms = counts * (counts * totals[strata] / margins[0] / margins[1] - 1)
    useful = (shapes[0][0] > 1) & (shapes[1][0] > 1)
    total = totals[useful]
    freedom, even, uneven = np.ones((3, len(total)))
    for levels, reciprocals in shapes:
        levels, reciprocals = levels[useful], reciprocals[useful]
        skew = (total * reciprocals - levels**2) / np.maximum(total - 2, 1)
        freedom, uneven = freedom * (levels - 1), uneven * skew
        even = even * ((levels - 1) * (total - levels) / (total - 1) - skew)
    variance = 2 * total / np.maximum(total - 3, 1) * even + total**2 / (total - 1) * uneven
    mean = freedom * total / (total - 1)
    kept = useful[strata]
    return Pearson(
        terms[kept].sum(), int(freedom.sum()), mean.sum(), variance.sum(), (1 / counts[kept]).sum()
    )


def imitations(contexts: np.ndarray, groups: np.ndarray, codes: np.ndarray) -> Iterator[np.ndarray]:
    """Endless copies of the data as one chain would have made them, as rows of past, group and code.

    `contexts` are those that end at each place. Each stretch starts as it did, and goes on by steps drawn
    from all that were seen. One that stopped in a dead end, such as death, could have lasted as long as any.
    """
    past = delayed(contexts)
    is_step = (past >= 0) & (codes >= 0)
    starts, stops = np.flatnonzero(np.diff(is_step, prepend=False, append=False)).reshape(-1, 2).T
    pool = np.flatnonzero(is_step)[np.argsort(past[is_step], kind="stable")]
    bounds = np.searchsorted(past[pool], np.arange(contexts.max() + 2))
    lengths = np.where(np.diff(bounds)[contexts[stops - 1]], stops - starts, (stops - starts).max())
    stretches, steps = np.array([past[starts], starts, stops, lengths]), (bounds, codes[pool], contexts[pool])
    for seed in itertools.count():
        key, rows = np.random.SFC64(seed).random_raw(4), np.empty((3, 2 * len(pool)), np.int32)
        yield rows[:, : _imitate(stretches, steps, groups, key, rows)]


@native
def _imitate(
    stretches: np.ndarray, steps: tuple, groups: np.ndarray, key: np.ndarray, rows: np.ndarray
) -> int:
    (bounds, codes, contexts), stream, made = steps, open_stream(key, 0), 0
    for context, start, stop, length in stretches.T:
        for place in range(start, start + length):
            low, high = bounds[context], bounds[context + 1]
            if low == high or made == rows.shape[1]:
                break
            uniform, stream = next_uniform(stream)
            drawn = low + int(uniform * (high - low))
            rows[0, made], rows[1, made], rows[2, made] = context, groups[min(place, stop - 1)], codes[drawn]
            context, made = contexts[drawn], made + 1
    return made
