"""Check and copy a large matrix in one pass, where separate passes would rival solving it."""

from typing import Any

import numpy as np
from scipy import sparse

from ergode.chains.matrices import Matrix
from ergode.engine.native import native, native_with
from ergode.engine.runner import Runner

_FEWEST_ENTRIES, _FEWEST_DENSE = 1_000_000, 10_000


def copy_if_stochastic(given: Any) -> Matrix | None:
    """A copy of a large array or CSR matrix that needs no cleaning or rescaling, and else None."""
    if type(given) is np.ndarray and given.size >= _FEWEST_DENSE and given.shape == (len(given),) * 2:
        copy = np.empty(given.shape)
        return copy if given.dtype == float and given.flags.carray and _copy_dense(given, copy) else None
    is_csr = sparse.issparse(given) and given.format == "csr" and given.dtype == np.float64
    if not is_csr or given.nnz < _FEWEST_ENTRIES or given.shape != (given.shape[0],) * 2:
        return None
    copies = np.empty_like(given.data), np.empty_like(given.indices)
    arrays, size, runner = (given.indptr, given.data, given.indices), given.shape[0], Runner(progress=False)
    verdicts = runner.map(lambda start, stop: _copy_rows(*arrays, *copies, start, stop), size, size // 8 + 1)
    return (
        sparse.csr_array((*copies, given.indptr.copy()), shape=given.shape) if all(list(verdicts)) else None
    )


@native_with(fastmath={"reassoc"})
def _copy_dense(given: np.ndarray, copy: np.ndarray) -> bool:
    for row in range(len(given)):
        total, negatives = 0.0, 0
        for column in range(len(given)):
            copy[row, column] = value = given[row, column]
            total, negatives = total + value, negatives + (value < 0)
        if negatives or not abs(total - 1) <= 1e-14:
            return False
    return True


@native
def _copy_rows(
    pointers: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    new_values: np.ndarray,
    new_columns: np.ndarray,
    start: int,
    stop: int,
) -> bool:
    is_clean = True
    for row in range(start, stop):
        total, before = 0.0, -1
        for link in range(np.uintp(pointers[row]), np.uintp(pointers[row + 1])):
            value, column = values[link], columns[link]
            new_values[link], new_columns[link] = value, column
            is_clean &= (value > 0) & (column > before)
            total, before = total + value, column
        is_clean &= (abs(total - 1) <= 1e-14) & (before < len(pointers) - 1)
    return is_clean
