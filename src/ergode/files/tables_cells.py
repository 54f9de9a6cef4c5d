"""A file as a grid of cells, before anything is known of its header or its types."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from pyarrow import compute

from ergode.engine.runner import Runner
from ergode.files.text import read_utf8

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
HEAD_ROWS = 60

_COMMENTS = ("# ", "% ")
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n)|[^\r\n]+")
_SAMPLE_BYTES, _PIECE_BYTES, _BLOCK_BYTES = 1 << 20, 1 << 21, 1 << 24


@dataclass(frozen=True)
class Grid:
    """Columns of trimmed text, without empty rows. `rows` numbers the others as a spreadsheet does.

    `gaps` numbers the rows that are one pair of quotes: in one column they mark gaps, unlike blank lines.
    """

    columns: list[pa.ChunkedArray]
    rows: np.ndarray
    separator: str | None = None
    gaps: Sequence[int] = ()

    def cells(self, start: int, stop: int) -> list[tuple[str, ...]]:
        return list(zip(*(column[start:stop].to_pylist() for column in self.columns), strict=True))

    def part(self, start: int, stop: int) -> "Grid":
        return Grid([column[start:stop] for column in self.columns], self.rows[start:stop], self.separator)

    def with_rows(self, numbers: Sequence[int]) -> "Grid":
        """With these rows put back, empty."""
        rows = np.union1d(self.rows, numbers)
        places = pa.array(np.searchsorted(self.rows, rows), mask=~np.isin(rows, self.rows))
        return Grid([column.take(places).fill_null("") for column in self.columns], rows, self.separator)


def on_threads(function: Callable[[Any], Any], parts: Sequence[Any]) -> list[Any]:
    """Arrow releases the GIL, so the parts of a long table are worked on at once."""
    if len(parts) == 1:
        return [function(parts[0])]
    return list(Runner(progress=False).map(lambda place, _: function(parts[place]), len(parts), 1))


def bytes_of(cells: pa.StringArray) -> tuple[np.ndarray, np.ndarray]:
    """The cells end to end, and the bounds of each. NumPy scans them far faster than Arrow does, by cell."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return np.frombuffer(data, np.int8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def _separator(text: bytes, spaces: bool) -> str:
    lines = [line.rstrip("\r\n") for line in itertools.islice(_head(text), HEAD_ROWS)]
    if lines and lines[0].lower().startswith("sep=") and len(lines[0]) == 5:  # Excel's own notation.
        return lines[0][4]
    lines = [line for line in lines if line.strip() and not line.startswith(_COMMENTS)]
    sample = "\n".join(lines)
    if marks := [each for each in "\t;,|" if each in sample]:
        return marks[0] if len(marks) == 1 else _most_consistent(lines, marks)
    widths = {len(line.split()) for line in lines}
    return " " if spaces and len(widths) == 1 and widths != {1} else ","


def _head(text: bytes) -> Iterator[str]:
    """The sample may end within a letter."""
    return (line[0].decode(errors="ignore") for line in _LINE.finditer(text, 0, _SAMPLE_BYTES))


def _most_consistent(lines: Sequence[str], marks: Sequence[str]) -> str:
    counts = [row for line in lines if any(row := [line.count(mark) for mark in marks])]
    first, *others = (set(column) for column in zip(*counts, strict=True))
    if len(first) == 1 and marks[0] != "," and all(0 in each for each in others):  # As with decimal commas.
        return marks[0]
    from clevercsv.consistency import ConsistencyDetector  # Slow to import.
    from clevercsv.dialect import SimpleDialect

    dialects = [SimpleDialect(each, '"', "") for each in marks]
    scores = ConsistencyDetector(skip=False).compute_consistency_scores("\n".join(lines), dialects)
    return max(dialects, key=lambda dialect: scores[dialect].Q).delimiter


def text_grid(path: Path, encoding: str | None, separator: str | None) -> Grid:
    text = read_utf8(path, encoding)
    # In a CSV file a space is part of a label. Lists of edges and NumPy's matrices are split at spaces.
    separator = separator or _separator(text, spaces=".csv" not in map(str.lower, path.suffixes))
    separator = "\t" if separator in ("tab", r"\t") else separator
    if len(separator) != 1 or not separator.isascii():
        raise ValueError(f"separator= must be one character, not {separator!r}.")
    if separator == " ":
        lines = ("" if line.startswith(_COMMENTS) else line for line in text.decode().splitlines())
        text = "\n".join(" ".join(line.split()) for line in lines).encode()
    if not text or text.isspace():
        return _grid([], separator)
    try:
        widths = collections.Counter(
            map(len, itertools.islice(filter(None, _records(_head(text), separator)), HEAD_ROWS))
        )
        width = max(widths, key=lambda width: (widths[width], width), default=1)
        pieces = on_threads(lambda part: _cells(text[part], separator, width), _pieces(text))
        records = csv.reader(io.StringIO(text.decode(), newline="")) if width == 1 and b'""' in text else ()
        gaps = [number for number, record in enumerate(records, 1) if record == [""]]
    except (csv.Error, pa.ArrowInvalid) as error:
        raise ValueError(f"It cannot be split into cells: {error}. Look for a quote left open.") from None
    table = pa.concat_tables(pieces, promote_options="default")  # A piece may have a row with more cells.
    grid = _grid([each.fill_null("") if each.null_count else each for each in table.columns], separator)
    return replace(grid, gaps=gaps) if len(grid.columns) == 1 else grid


def _records(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _pieces(text: bytes) -> list[slice]:
    """Whole rows. Between quotes a new line ends no row, so text that has any stays in one piece."""
    marks = () if b'"' in text else range(_PIECE_BYTES, len(text), _PIECE_BYTES)
    ends = sorted({0, len(text), *(text.find(b"\n", mark) + 1 for mark in marks)})
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _cells(text: bytes, separator: str, width: int) -> pa.Table:
    columns = _split(text, separator, width)
    for column in columns:
        if "\n" in (last := column[-1].as_py()) and text.decode().rstrip().endswith(last.rstrip()[-50:]):
            raise ValueError(f"A quote in row {len(column)} is never closed.")
    is_bare = text.isascii() and not any(each in text for each in b' "\t\0' if each != ord(separator))
    return pa.table(columns if is_bare else list(map(_trimmed, columns)), list(map(str, range(len(columns)))))


def _split(text: bytes, separator: str, width: int) -> list[pa.ChunkedArray]:
    """Arrow reads the rows of the usual width. The few others, such as titles, are put back among them."""

    def set_aside(row: Any) -> str:
        others[row.number - 1] = row.text
        return "skip"

    names = list(map(str, range(width)))
    others: dict[int, str] = {}
    table = pyarrow.csv.read_csv(
        pa.py_buffer(text if text.endswith((b"\n", b"\r")) else text + b"\n"),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    if not others:
        return table.columns
    count = len(table)
    rows: list[list[str]] = [
        next(_records(io.StringIO(each, newline=""), separator), []) for each in others.values()
    ]
    places = np.array(list(others)) - np.arange(len(rows))
    extras = itertools.zip_longest([""] * len(names), *rows, fillvalue="")
    return [
        _inserted(pa.chunked_array([pa.repeat("", count)]) if column is None else column, places, extra[1:])
        for column, extra in itertools.zip_longest(table.columns, extras)
    ]


def _inserted(column: pa.ChunkedArray, places: np.ndarray, cells: Sequence[str]) -> pa.ChunkedArray:
    """Only the rows between the first place and the last are picked one by one. The rest are copied whole."""
    first, count = places[0], places[-1] - places[0]
    order = np.insert(np.arange(count), places - first, count + np.arange(len(cells)))
    middle = pa.concat_arrays([*column[first : first + count].chunks, pa.array(cells)]).take(order)
    return pa.chunked_array(
        [pa.concat_arrays([*column[:first].chunks, middle, *column[first + count :].chunks])]
    )


def sheet_grids(path: Path) -> dict[str, Grid]:
    """The visible sheets that hold anything."""
    import python_calamine as calamine

    try:
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        sheets = {
            sheet.name: book.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for sheet in book.sheets_metadata
            if sheet.visible == calamine.SheetVisibleEnum.Visible
            and sheet.typ == calamine.SheetTypeEnum.WorkSheet
        }
    except calamine.CalamineError as error:
        raise ValueError(f"It is damaged, protected or no workbook: {error}.") from None
    return {
        name: _grid(
            [
                _trimmed(pa.chunked_array([list(map(_cell_text, column))]))
                for column in zip(*rows, strict=True)
            ]
        )
        for name, rows in sheets.items()
        if rows
    }


def _cell_text(cell: Any) -> str:
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _grid(columns: list[pa.ChunkedArray], separator: str | None = None) -> Grid:
    """Without empty rows and columns."""
    filled = [compute.binary_length(column).to_numpy() > 0 for column in columns]
    kept = np.logical_or.reduce(filled) if filled else np.zeros(0, bool)
    columns = [column for column, cells in zip(columns, filled, strict=True) if cells.any()]
    if not kept.all():
        columns = [column.filter(kept) for column in columns]
    return Grid(columns, np.flatnonzero(kept) + 1, separator)


def _may_be_padded(cells: pa.StringArray) -> bool:
    """Whether any begins or ends with a space, a control character or one beyond ASCII, which is negative."""
    data, bounds = bytes_of(cells)
    return len(data) > 0 and any(data.take(bounds - back, mode="clip").min() <= ord(" ") for back in (0, 1))


def _trimmed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not any(map(_may_be_padded, column.chunks)):
        return column
    if compute.any(compute.starts_with(column, ' "')).as_py():  # After a space, Arrow leaves quotes on.
        column = compute.replace_substring_regex(column, r'^ "(.*)"\s*$', r"\1")
    return compute.utf8_trim(column, " \t\r\n\0\xa0\u2009\u200b\u202f\u3000\ufeff")
