"""Read and check the matrix of a chain, as people have it: lists, arrays, tables or sparse."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ergode.api.chain_states import SUM_TOLERANCE, as_index, distinct_labels, label_at, positions_of
from ergode.chains.matrices import Matrix, off_diagonal, plus_diagonal, row_sums, scaled
from ergode.chains.screening import copy_if_stochastic
from ergode.errors import ModelError, choices, warn
from ergode.results import is_xarray

_REMEDIES = (
    "normalize=True rescales rows of counts, percentages or rounded figures, and absorbing=[...] supplies "
    "the rows that a table leaves out."
)


def stochastic_matrix(given: Any, states: Any, absorbing: Any, normalize: bool) -> tuple[Matrix, pd.Index]:
    screened = copy_if_stochastic(given)
    matrix, labels, rows = _read(given, states, "matrix", screened)
    closed = np.zeros(len(labels), bool)
    if absorbing is not None:
        closed[positions_of(labels, absorbing, "absorbing")] = True
    matrix = _square(matrix, labels, rows, closed, _REMEDIES)
    if closed.any():
        matrix = plus_diagonal(matrix, closed.astype(float), in_place=True)
    return matrix if screened is not None else _summing_to_one(matrix, labels, normalize), labels


def _summing_to_one(matrix: Matrix, labels: pd.Index, normalize: bool) -> Matrix:
    check_entries(matrix, labels, "matrix", "Probabilities are finite and at least 0.")
    sums = _checked_sums(matrix, labels)
    furthest = max(sums.max() - 1, 1 - sums.min())
    if furthest > SUM_TOLERANCE:
        row = int((np.abs(sums - 1) > SUM_TOLERANCE).argmax() if not normalize else sums.argmin())
        fault = f"Row {label_at(labels, row)!r} of the matrix sums to {sums[row]:.8g}, not 1."
        if (sums.all() or not normalize) and np.abs(row_sums(matrix.T) - 1).max() <= SUM_TOLERANCE:
            hint = (
                "Its columns sum to 1, so it looks transposed: rows are where a step starts. Pass matrix.T."
            )
            if not normalize:
                raise ModelError(f"{fault} {hint}")
            warn(f"normalize=True rescaled the rows of this matrix. {hint}")
        if not normalize or not sums.all():
            raise ModelError(f"{fault} {_REMEDIES}")
    return scaled(matrix, 1 / sums) if furthest > 1e-14 else matrix


def generator_matrix(given: Any, states: Any) -> tuple[Matrix, pd.Index]:
    matrix, labels, rows = _read(given, states, "rates")
    remedy = "An absorbing state has a row of zeros."
    matrix = _square(matrix, labels, rows, np.zeros(len(labels), bool), remedy)
    rates, diagonal = off_diagonal(matrix), matrix.diagonal()
    check_entries(rates, labels, "rates", "Rates between states are finite and at least 0.")
    exits = _checked_sums(rates, labels)
    wrong = ~(np.abs(diagonal + exits) <= SUM_TOLERANCE * exits)
    if diagonal.any() and wrong.any():
        row, entries = int(wrong.argmax()), row_sums(rates.T)
        hint = "Correct the diagonal, or make all of it 0 to have it filled in."
        if (np.abs(diagonal + entries) <= SUM_TOLERANCE * entries).all():
            hint = "Its columns sum to 0, so it looks transposed: rows are where a jump starts. Pass rates.T."
        elif np.abs(diagonal + exits - 1).max() <= SUM_TOLERANCE:
            hint = "Every row sums to 1: for probabilities of a step, use MarkovChain."
        total = diagonal[row] + exits[row]
        raise ModelError(f"Row {label_at(labels, row)!r} of the rates sums to {total:.8g}, not 0. {hint}")
    if not diagonal.all() or not sparse.issparse(matrix):
        return plus_diagonal(rates, -exits), labels
    matrix.setdiag(-exits)  # In place, since every entry is there already.
    return matrix, labels


def link_matrix(given: Any, nodes: Any) -> tuple[Matrix, pd.Index]:
    """A graph's matrix, unchecked. It is only read, so a sparse one is not copied."""
    if sparse.issparse(given) and given.ndim == 2 and given.dtype.kind != "c":
        matrix, rows = sparse.csr_array(given, dtype=float), None
        labels = _named(pd.RangeIndex(matrix.shape[1]), nodes, "graph")
    else:
        matrix, labels, rows = _read(given, nodes, "graph")
    remedy = "For a list of edges, pass a DataFrame with the columns source and target."
    return _square(matrix, labels, rows, np.zeros(len(labels), bool), remedy), labels


def _checked_sums(matrix: Matrix, labels: pd.Index) -> np.ndarray:
    with np.errstate(over="ignore"):
        sums = row_sums(matrix)
    if (extreme := (sums > 1e300) | ((sums > 0) & (sums < 1e-300))).any():
        row = label_at(labels, extreme.argmax())
        raise ModelError(
            f"Row {row!r} sums to {sums[extreme][0]:g}, at the edge of floating point. Rescale it."
        )
    return sums


def check_entries(matrix: Matrix, labels: pd.Index, name: str, rule: str) -> None:
    """Refuse negative and non-finite entries."""
    values = matrix.data if sparse.issparse(matrix) else matrix.ravel()
    if values.view(np.uint64).max(initial=0) < np.float64(np.inf).view(np.uint64):
        return  # As unsigned integers, negative numbers and NaN all lie above infinity.
    if not (valid := (values >= 0) & (values < np.inf)).all():
        place = int(valid.argmin())
        row, column = divmod(place, matrix.shape[1])
        if sparse.issparse(matrix):
            row, column = int(np.searchsorted(matrix.indptr, place, "right")) - 1, matrix.indices[place]
        value = (
            "NaN" if np.isnan(values[place]) else f"{'negative, ' * bool(values[place] < 0)}{values[place]:g}"
        )
        where = f"row {label_at(labels, row)!r}, column {label_at(labels, column)!r}"
        raise ModelError(f"The entry in {where} of the {name} is {value}. {rule}")


def _read(
    given: Any, states: Any, name: str, copy: Matrix | None = None
) -> tuple[Matrix, pd.Index, np.ndarray | None]:
    """A private float copy, the labels of its columns, and each row's position among them if it says.

    `copy` is that copy, if it has been made already.
    """
    labels = None if states is None else distinct_labels(states, "states")
    if isinstance(given, Mapping):
        given = _nested_table(given, name)
    if is_xarray(given) and given.ndim == 2:
        given = given.to_pandas()
    if isinstance(given, pd.DataFrame):
        return _read_table(given, labels, name)
    if copy is not None:
        matrix = copy
    elif sparse.issparse(given) and given.ndim == 2 and given.dtype.kind != "c":
        matrix = sparse.csr_array(given, dtype=float, copy=True)
        if not (given.format == "csr" and given.has_canonical_format):
            matrix.sum_duplicates()
        if not matrix.data.all():
            matrix.eliminate_zeros()
    else:
        matrix = _numbers(given, name)
    if not matrix.shape[1]:
        raise ModelError(f"The {name} must have at least one state.")
    return matrix, _named(pd.RangeIndex(matrix.shape[1]), labels, name), None


def _named(columns: pd.Index, labels: pd.Index | None, name: str) -> pd.Index:
    if labels is not None and len(labels) != len(columns):
        raise ModelError(f"There are {len(labels)} labels for the {len(columns)} columns of the {name}.")
    return columns if labels is None else labels


def _numbers(given: Any, name: str) -> np.ndarray:
    if isinstance(given, list | tuple) and all(np.ndim(row) == 1 for row in given):
        for number, row in enumerate(given):
            if len(row) != len(given[0]):
                raise ModelError(
                    f"Row {number} of the {name} has {len(row)} entries; row 0 has {len(given[0])}."
                )
    try:
        if np.iscomplexobj(given):
            raise TypeError("they are complex")
        matrix = np.array(given, float, order="C")
    except (TypeError, ValueError) as error:
        raise ModelError(f"The entries of the {name} must be real numbers: {error}.") from None
    if matrix.ndim != 2:
        raise ModelError(f"The {name} must have rows and columns, but its shape is {matrix.shape}.")
    return matrix


def _nested_table(rows: Mapping, name: str) -> pd.DataFrame:
    if not all(isinstance(row, Mapping) for row in rows.values()):
        raise ModelError(f"As a dict, the {name} maps each state to a dict of the states that it leads to.")
    columns = list(dict.fromkeys([*rows, *(label for row in rows.values() for label in row)]))
    values = [[row.get(label, 0.0) for label in columns] for row in rows.values()]
    return pd.DataFrame(values, as_index(rows), as_index(columns))


def _read_table(
    table: pd.DataFrame, labels: pd.Index | None, name: str
) -> tuple[Matrix, pd.Index, np.ndarray | None]:
    if table.empty:
        raise ModelError(f"The {name} must have at least one state.")
    numbered = table.index.equals(pd.RangeIndex(len(table)))
    has_spare_column = numbered and table.shape[1] > len(table) and isinstance(table.columns[0], str)
    if has_spare_column and set(table.iloc[:, 0].astype(str)) <= set(table.columns[1:].astype(str)):
        # The row labels were read as a column.
        table, numbered = table.iloc[:, 1:].set_axis(table.iloc[:, 0]), False
    columns, index = distinct_labels(table.columns, "the columns"), distinct_labels(table.index, "the rows")
    matrix = _numbers(table.to_numpy(), name)
    rows = columns.get_indexer(index)
    if (rows < 0).any():  # A file's header is text even where its row labels are numbers.
        rows = as_index(map(str, columns)).get_indexer(as_index(map(str, index)))
        if len(rows) == len(columns) and (rows >= 0).all():
            columns = index[np.argsort(rows)]
    if (rows < 0).any() and not numbered:
        if not columns.equals(pd.RangeIndex(len(index))):
            unknown = label_at(index, rows.argmin())
            raise ModelError(f"Row {unknown!r} of the {name} has no column. {choices(unknown, columns)}")
        columns = index
    known = rows if (rows >= 0).all() else None
    if labels is None or columns.equals(pd.RangeIndex(len(columns))):
        return matrix, _named(columns, labels, name), known
    order = positions_of(columns, _named(columns, labels, name), "states")
    rows = np.arange(len(matrix)) if known is None else known
    return np.ascontiguousarray(matrix[:, order]), labels, np.argsort(order)[rows]


def _square(
    matrix: Matrix, labels: pd.Index, rows: np.ndarray | None, closed: np.ndarray, remedy: str
) -> Matrix:
    """Put each row in its state's place, and leave zeros in the rows of the states in `closed`."""
    count, size = matrix.shape
    if rows is None:
        if count == size and not closed.any():
            return matrix
        if count not in (size, size - closed.sum()):
            lacking = f", so {label_at(labels, count)!r} has no row" if count < size else ""
            raise ModelError(
                f"The matrix must be square but has {count} rows and {size} columns{lacking}. {remedy}"
            )
        rows = np.arange(size) if count == size else np.flatnonzero(~closed)
    lacks_row = ~closed
    lacks_row[rows] = False
    if lacks_row.any():
        missing = ", ".join(map(repr, labels[lacks_row][:10].tolist()))
        raise ModelError(f"The table is not square: it has no row for {missing}. {remedy}")
    if not sparse.issparse(matrix):
        if not np.array_equal(rows, np.arange(size)):
            given, matrix = matrix, np.zeros((size, size))
            matrix[rows] = given
        matrix[closed] = 0
        return matrix
    kept = np.flatnonzero(~closed[rows])
    placing = sparse.csr_array((np.ones(len(kept)), (rows[kept], kept)), shape=(size, count))
    return (placing @ matrix).sorted_indices()
