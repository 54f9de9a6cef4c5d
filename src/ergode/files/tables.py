"""Read tables as people save them: CSV, TSV, workbooks and Parquet."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from ergode.errors import choices, warn
from ergode.files import tables_cells, tables_layout, tables_values
from ergode.files.tables_cells import Grid
from ergode.files.tables_values import AmbiguousCellError, CellError, folded

_ROWS_FOR_EVIDENCE, _COLUMNS_FOR_EVIDENCE = 1000, 30
_MOST_COLUMNS_APART = 30
# A column with more texts than this among its first rows holds remarks, which may well be alike.
_MOST_LABELS = 100
# From 1927 to 2118, as spreadsheets count.
_SERIAL_DAYS = (10_000, 80_000)


@dataclasses.dataclass(frozen=True)
class Style:
    """How a file is written. What is left out is found from the file, or asked for if it is ambiguous."""

    sheet: str | None = None
    header: bool | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    missing: Collection[str] = ()
    separator: str | None = None
    encoding: str | None = None


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Named columns, each converted only when it is asked for. `rows` numbers them as a spreadsheet does."""

    source: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    rows: np.ndarray
    style: Style
    separator: str | None = None
    has_header: bool = True
    is_typed: bool = False

    def __contains__(self, name: str) -> bool:
        return folded(name) in self._places

    def place(self, name: str) -> int:
        alike = self._places.get(folded(name), [])
        places = [place for place in alike if self.names[place] == name] or alike
        if not places:
            headless = "" if self.has_header else " It has no header, so its columns are numbered."
            raise ValueError(f"{self.source} has no column {name!r}.{headless} {choices(name, self.names)}")
        if len(places) > 1:
            raise ValueError(f"{self.source} has {len(places)} columns called {name!r}. Rename all but one.")
        return places[0]

    def texts(self, name: str) -> pa.ChunkedArray:
        texts = self.columns[self.place(name)].cast(pa.string())
        texts = texts.fill_null("") if texts.null_count else texts
        if self.style.missing:
            texts = compute.if_else(compute.is_in(texts, pa.array(list(self.style.missing))), "", texts)
        return texts

    def labels(self, *names: str) -> list[pd.Categorical]:
        """Columns that name things of one kind, such as the two ends of edges."""
        together = tables_values.labels(
            pa.chunked_array([part for name in names for part in self.texts(name).chunks])
        )
        self._announce_twins(pa.array(together.categories))
        return [together[start : start + len(self.rows)] for start in range(0, len(together), len(self.rows))]

    def numbers(self, name: str, gaps: bool = True) -> np.ndarray:
        values = self._numbers(name)
        if not gaps and (missing := np.isnan(values)).any():
            with self._locating(name):
                raise CellError(int(missing.argmax()), "which needs a number in every row")
        return values

    def _numbers(self, name: str) -> np.ndarray:
        column = self.columns[self.place(name)]
        if (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)) and not self.style.missing:
            return np.asarray(column)
        # Where cells end in semicolons, or other cells have decimal commas, 1.234 may be a thousand and more.
        plain = self.separator != ";" and "," not in self._decimal_marks
        read = functools.partial(tables_values.numbers, texts := self.texts(name), points_are_decimal=plain)
        with self._locating(name):
            try:
                return read(self.style.decimal)
            except AmbiguousCellError as error:
                marks, point = self._decimal_marks, "." in texts[error.position].as_py()
                if len(marks) != 1 or (point and self.separator != ";"):
                    raise
                return read(*marks)

    def times(self, name: str) -> Any:
        """Numbers or dates."""
        try:
            values = self.numbers(name)
        except CellError as not_numbers:
            try:
                with self._locating(name):
                    return tables_values.dates(self.texts(name), self.style.dayfirst)
            except CellError as not_dates:
                errors = (not_numbers, not_dates)
                raise max(
                    errors, key=lambda each: (isinstance(each, AmbiguousCellError), each.position)
                ) from None
        if folded(name) == "date" and ((values > _SERIAL_DAYS[0]) & (values < _SERIAL_DAYS[1])).all():
            warn(f"{self.source} has {values[0]} as a date. Such numbers are read as a spreadsheet's days.")
            return pd.to_datetime(values, unit="D", origin="1899-12-30").round("ms")
        return values

    def values(self, name: str) -> Any:
        """Numbers or dates if all the cells are, and otherwise text."""
        column = self.columns[self.place(name)]
        if self.is_typed:
            return column.to_pandas(date_as_object=False).array
        texts = self.texts(name)
        try:
            values = self.times(name)
            if values.dtype.kind == "M" or not tables_values.holds_codes(texts):
                return values
        except CellError as error:
            is_ambiguous = isinstance(error, AmbiguousCellError)
            if (is_ambiguous or tables_values.is_mostly_numbers(texts)) and not tables_values.holds_codes(
                texts
            ):
                if is_ambiguous:
                    raise
                warn(f"{error} The column is read as text.")
        return self._as_text(texts).to_pandas().array

    def _as_text(self, texts: pa.ChunkedArray) -> pa.ChunkedArray:
        if len(tables_values.as_text(texts[:_ROWS_FOR_EVIDENCE]).unique()) > _MOST_LABELS:
            return tables_values.as_text(texts)
        typed = tables_values.as_text(distinct := texts.unique())
        self._announce_twins(typed.unique().drop_null().sort())
        return texts if typed.equals(distinct) else typed.take(compute.index_in(texts, distinct))

    def _announce_twins(self, labels: pa.Array) -> None:
        if twins := tables_values.near_twins(labels):
            warn(f"{self.source} has both {twins[0]!r} and {twins[1]!r}. They are kept apart.")

    def where(self, name: str, value: str) -> "Sheet":
        """The rows in which a column has a value."""
        (labels,) = self.labels(name)
        kept = np.asarray(labels.rename_categories(str) == value) | np.asarray(
            compute.equal(self.texts(name), value)
        )
        if not kept.any():
            raise ValueError(
                f"No row of {self.source} has {value!r} in {name!r}. {choices(value, labels.categories)}"
            )
        others = [place for place in range(len(self.names)) if place != self.place(name)]
        columns = [self.columns[place].filter(kept) for place in others]
        names = [self.names[place] for place in others]
        return dataclasses.replace(self, names=names, columns=columns, rows=self.rows[kept])

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            places.setdefault(folded(name), []).append(place)
        return places

    @functools.cached_property
    def _decimal_marks(self) -> set[str]:
        columns = (each[:_ROWS_FOR_EVIDENCE] for each in self.columns[:_COLUMNS_FOR_EVIDENCE])
        parts = [part for each in columns if each.type == pa.string() for part in each.chunks]
        return tables_values.decimal_marks(pa.chunked_array(parts, pa.string()))

    @contextlib.contextmanager
    def _locating(self, name: str) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            cell, row = self.texts(name)[error.position].as_py(), self.rows[error.position]
            message = f"{self.source}: row {row} has {cell[:60]!r} in the column {name!r}, {error}."
            raise type(error)(error.position, message) from None


Splitter = Callable[[Grid, Collection[str], bool | None], tuple[list[str] | None, Grid]]


def open_sheet(
    path: str | os.PathLike[str],
    style: Style,
    expected: Collection[str] = (),
    split: Splitter = tables_layout.split,
) -> Sheet:
    """The table in a file. Names that are `expected` in it help to find its sheet and its header."""
    path = Path(path).expanduser()
    source = "standard input" if str(path) == "-" else path.name
    if style.decimal not in (None, ".", ","):
        raise ValueError(f"decimal= must be '.' or ',', not {style.decimal!r}.")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _parquet(path, style)
        if path.suffix.lower() in tables_cells.WORKBOOKS:
            grid = _chosen(tables_cells.sheet_grids(path), style.sheet, expected)
        else:
            grid = tables_cells.text_grid(path, style.encoding, style.separator)
        if not len(grid.rows):
            raise ValueError("It is empty.")
        header, body = split(grid, expected, style.header)
        names, columns = _named(header, body)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    return Sheet(source, names, columns, body.rows, style, body.separator, header is not None)


def _parquet(path: Path, style: Style) -> Sheet:
    from pyarrow import parquet

    with path.open("rb") as file:
        table = parquet.ParquetFile(file).read()
    if not len(table):
        raise ValueError("It has no rows.")
    columns = [
        compute.if_else(compute.is_nan(each), None, each) if pa.types.is_floating(each.type) else each
        for each in table.columns
    ]
    names = [name.strip() for name in table.column_names]
    return Sheet(path.name, names, columns, np.arange(len(table)) + 1, style, is_typed=True)


def _chosen(grids: Mapping[str, Grid], sheet: str | None, expected: Collection[str]) -> Grid:
    def has_names(grid: Grid) -> bool:
        cells = {folded(cell) for row in grid.cells(0, tables_cells.HEAD_ROWS) for cell in row}
        return not cells.isdisjoint(map(folded, expected))

    if sheet is not None:
        found = [grid for name, grid in grids.items() if folded(name) == folded(sheet)]
        if not found:
            raise ValueError(f"It has no sheet {sheet!r} with anything in it. {choices(sheet, grids)}")
    else:
        found = list(filter(has_names, grids.values())) or list(grids.values())
        tables = [name for name, grid in grids.items() if len(grid.columns) > 1]
        if len(found) > 1 == len(tables):
            warn(f"Of the sheets {', '.join(grids)}, only {tables[0]} has several columns, and is read.")
            found = [grids[tables[0]]]
    if len(found) > 1:
        raise ValueError(f"It has the sheets {', '.join(grids)}. Choose one with sheet=.")
    return found[0] if found else Grid([], np.zeros(0, int))


def _named(header: Sequence[str] | None, body: Grid) -> tuple[list[str], list[pa.ChunkedArray]]:
    """A column without a name is called by its number."""
    names: list[str] = []
    columns = []
    last = (
        max(place for place, name in enumerate(header) if name or not place) if header else len(body.columns)
    )
    for place, column in enumerate(body.columns):
        name = header[place] if header else ""
        if not name and (row := compute.index(compute.equal(column, ""), False).as_py()) < 0:
            continue
        if place > last:
            raise ValueError(
                f"Row {body.rows[row]} has more cells than the header has names. Name every column, and put "
                f"quotes round cells that hold {body.separator or ','!r}. If it is one column with decimal "
                "commas, give separator=';'."
            )
        names.append(name or f"{'column ' * bool(header)}{len(names) + 1}")
        columns.append(column)
    return tables_values.as_typed(pa.array(names)).to_pylist(), columns


def read_table(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    *,
    index: str | None = None,
    labels: Sequence[str] = (),
    **style: Any,
) -> pd.DataFrame:
    """A CSV, TSV, workbook or Parquet file as a DataFrame, however it was saved.

    Parameters
    ----------
    columns, index
        The columns to keep, and the one that labels the rows. They match in any letter case, and the result
        spells them as given here.
    labels
        Columns of names, in which "NA" is a name even among numbers.
    **style
        `sheet`, `header`, `decimal`, `dayfirst`, `separator` and `encoding`, for a file that is ambiguous
        without them, and `missing`, more texts that mark a gap.
    """
    columns = [columns] if isinstance(columns, str) else columns
    labels = [labels] if isinstance(labels, str) else labels
    if isinstance(style.get("missing"), str):
        style["missing"] = [style["missing"]]
    asked = [*(columns or ()), *labels, *([index] if index else ())]
    sheet = open_sheet(path, Style(**style), asked)
    spelling = {sheet.place(name): name for name in asked}
    kept = range(len(sheet.names)) if columns is None else [sheet.place(name) for name in asked]
    names = [spelling.get(place, sheet.names[place]) for place in kept]
    found = {
        name: np.asarray(*sheet.labels(name)) if name in labels else sheet.values(name) for name in names
    }
    # Parquet's arrays are read-only. Many columns are gathered into blocks, or pandas would be slow on them.
    table = pd.DataFrame(found, copy=sheet.is_typed or len(found) > _MOST_COLUMNS_APART)
    return table.set_index(index) if index else table
