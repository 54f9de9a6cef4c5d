"""Counts of transitions in coded sequences. A code is a state's position, or -1 for a gap or a break."""

import numpy as np
from scipy import sparse

from ergode.chains.matrices import Matrix
from ergode.engine.native import native
from ergode.engine.runner import Runner

MOST_DENSE_STATES = 2048
_FEWEST_FOR_THREADS = 400_000
_LONGEST_PIECE = 2**28  # A piece's counts fit in 32 bits, and it takes well under a second.


def count_pairs(sources: np.ndarray, targets: np.ndarray, size: int) -> Matrix:
    """How often each source is paired with each target, as floats: dense for few states, else sparse."""
    if size > MOST_DENSE_STATES:
        return sparse_counts(sources, targets, size)

    def count(start: int, stop: int) -> np.ndarray:
        # Single bytes keep the table in the cache; the carries are seldom touched.
        units, carries = np.zeros((size, size), np.uint8), np.zeros((size, size), np.int32)
        carried = _count(sources[start:stop], targets[start:stop], units, carries)
        return units + 256 * carries if carried else units

    if len(sources) < _FEWEST_FOR_THREADS:
        return count(0, len(sources)).astype(float)
    runner = Runner(progress=False)
    pieces = runner.map(count, len(sources), min(-(-len(sources) // runner.workers), _LONGEST_PIECE))
    total = next(pieces).astype(float)
    for piece in pieces:
        total += piece
    return total


def sparse_counts(sources: np.ndarray, targets: np.ndarray, size: int) -> Matrix:
    seen = (sources >= 0) & (targets >= 0)
    ends = sources[seen].astype(np.int32), targets[seen].astype(np.int32)
    return sparse.csr_array((np.ones(len(ends[0])), ends), shape=(size, size))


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
    seen = (first >= 0) & (second >= 0)
    keys = first[seen].astype(np.int64) * size + second[seen]
    numbers = np.full(len(first), -1)
    if len(keys) and keys.max() < 4 * len(keys):
        present = np.zeros(keys.max() + 1, bool)
        present[keys] = True
        distinct, numbers[seen] = np.flatnonzero(present), (np.cumsum(present) - 1)[keys]
    else:
        distinct, numbers[seen] = np.unique(keys, return_inverse=True)
    return numbers, distinct


def delayed(codes: np.ndarray, steps: int = 1) -> np.ndarray:
    return np.concatenate([np.full(min(steps, len(codes)), -1), codes[: max(len(codes) - steps, 0)]])


def contexts(codes: np.ndarray, size: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Number the runs of `order` codes that end at each place, and list the distinct runs as rows."""
    numbers, runs = np.zeros(len(codes), np.int64), np.zeros((1, 0), np.int64)
    for length in range(order):
        numbers, keys = number_pairs(delayed(numbers) if length else numbers, codes, size)
        runs = np.column_stack([runs[keys // size], keys % size])
    return numbers, runs


def independence(
    strata: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> tuple[float, int, float, float]:
    """Pearson's statistic for rows being independent of columns within each stratum, and its freedom.

    Then its exact mean and variance given the margins (Haldane 1940, Dawson 1954), which still hold where
    counts are too thin for the chi-squared law.
    """
    seen = (strata >= 0) & (rows >= 0) & (columns >= 0)
    strata, rows, columns = strata[seen], rows[seen], columns[seen]
    totals = np.bincount(strata).astype(float)
    margins, shapes = [], []
    for codes in (rows, columns):
        numbers, keys = number_pairs(strata, codes, codes.max() + 1)
        sums, stratum = np.bincount(numbers), keys // (codes.max() + 1)
        margins.append((numbers, sums))
        shapes.append((np.bincount(stratum, None, len(totals)), np.bincount(stratum, 1 / sums, len(totals))))
    (row_of, row_sums), (column_of, column_sums) = margins
    cells = number_pairs(row_of, column_of, len(column_sums))[0]
    terms = np.bincount(cells)[cells] * totals[strata] / row_sums[row_of] / column_sums[column_of]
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
    return (
        float((terms - 1)[useful[strata]].sum()),
        int(freedom.sum()),
        float(mean.sum()),
        float(variance.sum()),
    )
