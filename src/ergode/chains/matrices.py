"""The few operations on rate matrices that differ between dense and sparse storage."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

Matrix = Any  # A float64 NumPy array or SciPy CSR matrix.
MOST_DENSE = 2000  # States, for work that grows as their cube.


def entries(matrix: Matrix) -> int:
    return int(matrix.nnz if sparse.issparse(matrix) else matrix.size)


def as_dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def as_sparse(matrix: Matrix) -> Matrix:
    if sparse.issparse(matrix):
        return matrix
    # SciPy's own conversion goes through another format, and takes twice as long.
    is_link = matrix != 0
    places = np.flatnonzero(is_link)
    pointers = places.searchsorted(np.arange(len(matrix) + 1) * matrix.shape[1])
    arrays = 1.0 * matrix[is_link], (places % matrix.shape[1]).astype(np.int32), pointers.astype(np.int32)
    return sparse.csr_array(arrays, shape=matrix.shape)


def row_numbers(matrix: Matrix) -> np.ndarray:
    """The row of each stored entry of a sparse matrix."""
    return np.repeat(np.arange(matrix.shape[0], dtype=matrix.indices.dtype), np.diff(matrix.indptr))


def usual_reach(matrix: Matrix) -> int:
    """The most states that a link spans, among a sample of a sparse matrix's links."""
    links = np.random.default_rng(0).integers(matrix.nnz or 1, size=min(matrix.nnz, 1000))
    rows = np.searchsorted(matrix.indptr, links.astype(matrix.indptr.dtype), "right") - 1
    return int(abs(matrix.indices[links] - rows).max(initial=0))


def off_diagonal(matrix: Matrix) -> Matrix:
    """A copy with zeros on the diagonal."""
    result = matrix.copy()
    if sparse.issparse(matrix):
        result.data[result.indices == row_numbers(result)] = 0
        result.eliminate_zeros()
    else:
        np.fill_diagonal(result, 0)
    return result


def row_sums(matrix: Matrix, weights: np.ndarray | None = None) -> np.ndarray:
    """Or matrix @ weights. A dense product would wake NumPy's BLAS, which spins on cores needed next."""
    if sparse.issparse(matrix):
        return matrix @ (np.ones(matrix.shape[1]) if weights is None else weights.astype(float))
    if weights is None:
        return np.einsum("ij->i", matrix, dtype=float)
    if 16 * len(used := weights.nonzero()[0]) < len(weights):
        matrix, weights = matrix[:, used], weights[used]
    return np.einsum("ij,j", matrix, 1.0 * weights)


def multiplier(matrix: Matrix) -> Callable[[np.ndarray], np.ndarray]:
    """Maps a vector to matrix @ vector. If dense, by SciPy's BLAS, whose threads elimination uses too."""
    if sparse.issparse(matrix):
        return matrix.__matmul__
    from scipy.linalg import blas  # Slow to import.

    if matrix.flags.f_contiguous:
        return functools.partial(blas.dgemv, 1.0, matrix)
    return functools.partial(blas.dgemv, 1.0, np.asfortranarray(matrix.T), trans=True)


def exit_rates(rates: Matrix) -> np.ndarray:
    return row_sums(off_diagonal(rates))


def plus_diagonal(matrix: Matrix, diagonal: np.ndarray, in_place: bool = False) -> Matrix:
    """With `in_place`, the result may be the matrix itself."""
    if sparse.issparse(matrix):
        return sparse.csr_array(matrix + sparse.diags_array(diagonal))
    result = matrix.astype(float, order="C", copy=not in_place)
    result.flat[:: len(result) + 1] += diagonal
    return result


def scaled(matrix: Matrix, rows: np.ndarray, columns: np.ndarray | None = None) -> Matrix:
    """diag(rows) @ matrix @ diag(columns)."""
    if not sparse.issparse(matrix):
        return rows[:, None] * matrix if columns is None else rows[:, None] * matrix * columns
    result = matrix.copy()
    result.data *= np.repeat(rows, np.diff(matrix.indptr))
    if columns is not None:
        result.data *= columns[matrix.indices]
    return result


def transposed(matrix: Matrix) -> Matrix:
    return matrix.T.tocsr() if sparse.issparse(matrix) else np.ascontiguousarray(matrix.T)


def restricted(rates: Matrix, keep: np.ndarray) -> tuple[Matrix, np.ndarray]:
    """The rates among the states in the mask `keep`, and the rate at which each leaks to the others.

    The rates may be a view of those given.
    """
    if keep.all():
        return rates, np.zeros(len(keep))
    kept = np.flatnonzero(keep)
    part = slice(kept[0], kept[-1] + 1) if len(kept) and kept[-1] - kept[0] < len(kept) else kept
    leak = row_sums(rates, ~keep)[part]
    if isinstance(part, slice):
        return rates[part, part], leak
    return rates[part][:, part] if sparse.issparse(rates) else rates[part].take(part, axis=1), leak


def with_extra_state(rates: Matrix, into: np.ndarray, out_of: np.ndarray, stay: float = 0.0) -> Matrix:
    """Append one state, with the given rates into it and out of it, and `stay` on the diagonal."""
    if not sparse.issparse(rates):
        whole = np.empty((len(into) + 1,) * 2)
        whole[:-1, :-1], whole[:-1, -1], whole[-1, :-1], whole[-1, -1] = rates, into, out_of, stay
        return whole
    size, last = len(into), np.append(out_of, stay)
    entering, leaving = np.flatnonzero(into), np.flatnonzero(last)
    places = np.append(rates.indptr[entering + 1], np.full(len(leaving), rates.nnz))
    values = np.insert(rates.data, places, np.append(into[entering], last[leaving]))
    columns = np.insert(rates.indices, places, np.append(np.full(len(entering), size), leaving))
    pointers = np.append(rates.indptr + np.append(0, np.cumsum(into != 0)), len(values))
    index_type = np.int32 if len(values) < 2**31 else np.int64
    arrays = values, columns.astype(index_type, copy=False), pointers.astype(index_type)
    return sparse.csr_array(arrays, shape=(size + 1, size + 1))
