"""A chain's matrix from a table, with or without labels."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from ergode.errors import choices, warn
from ergode.files import tables_layout, tables_values
from ergode.files.tables import Sheet
from ergode.files.tables_cells import HEAD_ROWS, Grid
from ergode.files.tables_layout import is_value, is_word
from ergode.files.tables_values import folded

# Published tables leave out zeros.
_ZEROS = ("", "-", "\N{EN DASH}", "\N{EM DASH}", ".")


def split_matrix(grid: Grid, expected: Collection[str], header: bool | None) -> tuple[list[str] | None, Grid]:
    """As `tables_layout.split`. States may be numbers, so the shape says whether there is a header."""
    head = grid.cells(0, HEAD_ROWS)
    place = tables_layout.first_row(grid, head, tables_layout.numeric_columns(head))
    if header is None:
        rows = tables_layout.without_footer(grid.part(place + 1, len(grid.rows))).rows
        header = _has_header(head[place], head[place + 1 :], len(rows))
    return tables_layout.split(grid, expected, header)


def _has_header(row: Sequence[str], below: Sequence[Sequence[str]], count: int) -> bool:
    corner, firsts = row[0], [each[0] for each in below]
    if any(map(is_word, row[1:])):
        return True
    if is_word(corner):  # It is the first row's label, or it heads labels that are numbers.
        return not any(map(is_word, firsts)) or set(firsts) <= set(row)
    if corner in _ZEROS and set(firsts) <= set(row) and len(set(firsts)) == len(firsts) > 1:
        return True
    return count == len(row) and corner not in _ZEROS


def matrix_of(sheet: Sheet) -> pd.DataFrame:
    """Rows are where a step starts. The columns are in the order of the rows, then those that have no row."""
    labelling = _labelling_column(sheet)
    names = [name for name in sheet.names if name != labelling]
    if labelling is not None:
        names = [name for name in names if not _holds_remarks(sheet, name)] or names
    if labelling is not None and tables_layout.TOTAL.fullmatch(names[-1]):
        warn(f"The column {names.pop()!r} is taken for totals and left out.")
    values = np.column_stack([_entries(sheet, name) for name in names])
    if labelling is None:
        return pd.DataFrame(values, columns=_labels(names) if sheet.has_header else None)
    written = tables_values.as_typed(sheet.texts(labelling)).to_pylist()
    if "" in written:
        raise ValueError(
            f"{sheet.source}: row {sheet.rows[written.index('')]} has no state in {labelling!r}."
        )
    if not sheet.has_header:
        return pd.DataFrame(values, _labels(written))
    rows, columns = np.split(_labels([*written, *_spelt_like(names, written)]).to_numpy(), [len(written)])
    table = pd.DataFrame(values, pd.Index(rows), pd.Index(columns))
    if (repeats := table.index.duplicated()).any():
        raise ValueError(
            f"{sheet.source}: row {sheet.rows[repeats.argmax()]} repeats the state "
            f"{written[repeats.argmax()]!r}. If the file holds several matrices, choose one with where=."
        )
    for place in np.flatnonzero(~table.index.isin(columns)):
        raise ValueError(
            f"{sheet.source}: row {sheet.rows[place]} is for the state {written[place]!r}, which has no "
            f"column. {choices(written[place], columns)}"
        )
    return table[[*rows, *table.columns.difference(rows, sort=False)]]


def _holds_remarks(sheet: Sheet, name: str) -> bool:
    cells = sheet.texts(name)
    if is_value(cells[0].as_py()):
        return False
    texts = cells.to_pylist()
    return not any(map(is_value, texts)) and any(map(is_word, texts))


def _labels(texts: list[str]) -> pd.Index:
    return pd.Index(np.asarray(tables_values.labels(pa.chunked_array([texts]))))


def _spelt_like(names: list[str], rows: list[str]) -> list[str]:
    """The header may be in another letter case, unless case tells states apart, as in Aa and AA."""
    spelling = {folded(row): row for row in rows}
    if len(spelling) < len(set(rows)) or len(set(map(folded, names))) < len(names):
        return names
    return [spelling.get(folded(name), name) for name in names]


def _labelling_column(sheet: Sheet) -> str | None:
    states = set(map(folded, sheet.names))
    ends = list(dict.fromkeys([*sheet.names[:3], sheet.names[-1]]))
    cells = {name: list(map(folded, sheet.texts(name).to_pylist())) for name in ends}
    first = sheet.names[0]
    if (not sheet.has_header or len(sheet.names) == len(sheet.rows)) and not any(map(is_word, cells[first])):
        return None
    if not sheet.has_header:
        return first
    return max(ends, key=lambda name: (len(set(cells[name]) & states), name == first))


def _entries(sheet: Sheet, name: str) -> np.ndarray:
    values = sheet.numbers(name).astype(float)
    if (gaps := np.isnan(values)).any():
        values[gaps & np.asarray(compute.is_in(sheet.texts(name), pa.array(_ZEROS)))] = 0
    return values
