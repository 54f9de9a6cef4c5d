"""Check and copy a large sparse matrix in one pass, where separate passes would rival solving it."""

from typing import Any

import numpy as np
from scipy import sparse

from ergode.chains.matrices import Matrix
from ergode.engine.native import native
from ergode.engine.runner import Runner

_FEWEST_ENTRIES = 1_000_000


def copy_if_stochastic(given: Any) -> Matrix | None:
    """A copy of a large CSR matrix that needs no cleaning or rescaling, and None for anything else."""
    is_csr = sparse.issparse(given) and given.format == "csr" and given.dtype == np.float64
    if not is_csr or given.nnz < _FEWEST_ENTRIES or given.shape != (given.shape[0],) * 2:
        return None
    copies = np.empty_like(given.data), np.empty_like(given.indices)
    arrays, size, runner = (given.indptr, given.data, given.indices), given.shape[0], Runner(progress=False)
    verdicts = runner.map(lambda start, stop: _copy_rows(*arrays, *copies, start, stop), size, size // 8 + 1)
    return (
        sparse.csr_array((*copies, given.indptr.copy()), shape=given.shape) if all(list(verdicts)) else None
    )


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
