"""Find the header and the data in a grid that may also hold titles, units, totals and footnotes."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ergode.errors import warn
from ergode.files.tables_cells import HEAD_ROWS, Grid
from ergode.files.tables_values import GAPS, folded

TOTAL = re.compile(r"((grand|row|column) )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)

# Loose on purpose: it only tells a number or a date from a name.
_VALUE = re.compile(r"[-+(\u2212]?[.,]?\d([\d\s.,'\u2019/:+\-TZQeE%)]*|\d?[ -][A-Za-z]{3,9}[ -]\d+)")
_MOST_ROWS_OF_DETAILS = 8

Row = Sequence[str]


def is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell if cell.isascii() else folded(cell)))


def _is_remark(row: Row) -> bool:
    first = next(filter(None, row))
    return first.startswith(("#", "```", "sep=")) or first.endswith(":")


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _numeric_columns(head: Sequence[Row]) -> list[int]:
    """Those in which most of the later cells are numbers or dates."""
    tail = [
        [cell for cell in column if cell.lower() not in GAPS]
        for column in zip(*head[len(head) // 2 :], strict=True)
    ]
    return [place for place, cells in enumerate(tail) if 2 * sum(map(is_value, cells)) > len(cells)]


def _names_numbers(row: Row, numeric: Sequence[int]) -> bool:
    """Whether a row has words, and nothing else, above the numbers."""
    cells = [row[place] for place in numeric]
    return not any(map(is_value, cells)) and any(cell.lower() not in GAPS for cell in cells)


def _spans_the_table(head: Sequence[Row], place: int, used: Sequence[int], numeric: Sequence[int]) -> bool:
    row, below = head[place], head[min(place + 1, len(head) - 1)]
    if _is_remark(row):
        return False
    # The corner above row labels is often empty.
    if all(row[column] for column in used[1:]):
        return True
    if _names_numbers(row, numeric):  # A header with a name missing, unless the real one is below it.
        return _filled(row) > 1 and not _names_numbers(below, numeric)
    return (
        _filled(row) > 1
        and any(is_value(row[column]) for column in numeric)
        and not _names_numbers(below, numeric)
    )


def _first_rows(grid: Grid, head: Sequence[Row], numeric: Sequence[int]) -> list[int]:
    """In each block of rows between empty ones, the first that is as wide as the table."""
    tail = head[len(head) // 2 :]
    used = [place for place in range(len(head[0])) if 2 * sum(bool(row[place]) for row in tail) >= len(tail)]
    found, searching = [], True
    for place in range(len(head)):
        searching |= place > 0 and grid.rows[place] > grid.rows[place - 1] + 1
        if searching and _spans_the_table(head, place, used, numeric):
            found, searching = [*found, place], False
    return found


def first_row(grid: Grid, head: Sequence[Row]) -> int:
    """Where the table begins, with its header if it has one."""
    numeric = _numeric_columns(head)
    starts = _first_rows(grid, head, numeric) or [0]
    later = [place for place in starts[1:] if place <= _MOST_ROWS_OF_DETAILS]
    if len(grid.columns) == 1 and not numeric and starts[:2] == [0, 1] and not _recurs(grid, head[1], 1):
        return 1
    return next((place for place in later if _names_numbers(head[place], numeric)), starts[0])


def _recurs(grid: Grid, row: Row, place: int) -> bool:
    cells = [cell for cell in row if cell]
    return any(
        compute.any(compute.is_in(column[place + 1 :], pa.array(cells))).as_py() for column in grid.columns
    )


def _is_header(grid: Grid, head: Sequence[Row], place: int) -> bool:
    row, numeric = head[place], _numeric_columns(head)
    if any(
        row[column] and not is_value(row[column]) and row[column].lower() not in GAPS for column in numeric
    ):
        return True
    words = [cell for cell in row if cell and not is_value(cell)]
    if not words or _recurs(grid, words, place):
        if len(row) == 1 and words:
            warn(
                f"{words[0]!r} in row {grid.rows[place]} is taken as data. If it names the column, give header=True."
            )
        return False
    if any(is_value(row[column]) for column in numeric):
        raise ValueError(
            f"Row {grid.rows[place]} ({', '.join(row[:4])}) could be the header or data. "
            "Say which with header=True or header=False."
        )
    return True


def _uncommented(row: Row) -> list[str]:
    cells = [row[0].lstrip("#").strip(), *row[1:]]
    return cells[1:] if row[0] == "#" and len(cells) > 1 else cells


def split(grid: Grid, expected: Collection[str], header: bool | None) -> tuple[list[str] | None, Grid]:
    """The header, if there is one, and the rows of data. A row with an `expected` name is the header."""
    head = grid.cells(0, HEAD_ROWS)
    place, wanted = first_row(grid, head), set(map(folded, expected))
    hits = [
        len(wanted & set(map(folded, _uncommented(row)))) for row in head[: place + _MOST_ROWS_OF_DETAILS]
    ]
    named = hits.index(max(hits)) if any(hits) and header is not False else None
    # Below the top, a name that also occurs further on is a label.
    if (
        named is not None
        and named != place
        and (_recurs(grid, head[named], named) or 2 * _filled(head[named]) <= _filled(head[place]))
    ):
        named = None
    if named is not None:
        place, header = named, True
    elif header is None:
        header = _is_header(grid, head, place)
    names = list(head[place]) if header else None
    if header is not False and place == named and head[place][0].startswith("# "):
        names = [*_uncommented(head[place]), ""][: len(grid.columns)]
    body = without_footer(grid.part(place + header, len(grid.rows)))
    if not len(body.rows):
        raise ValueError("It has a header but no rows of data.")
    if header:
        _refuse_second_header(body, _numeric_columns(head))
    if len(grid.columns) == 1 and (skips := np.flatnonzero(np.diff(body.rows) > 1)).size:
        warn(
            f"Row {body.rows[skips[0]] + 1} is empty, and is skipped. For a gap, write NA and give missing=."
        )
    return names, body


def _refuse_second_header(body: Grid, numeric: Sequence[int]) -> None:
    (row,) = body.cells(0, 1)
    dashes = bool(numeric) and set(row) <= {"", "-"}
    if len(row) > 1 and (dashes or _names_numbers(row, numeric)):
        raise ValueError(
            f"Row {body.rows[0]} ({', '.join(filter(None, row))[:60]}) has text where the rows below have "
            "numbers. If it holds units or a second header, delete it."
        )


def without_footer(body: Grid) -> Grid:
    count = len(body.rows)
    while count and (row := body.cells(count - 1, count)[0]):
        first = next(filter(None, row))
        apart = count > 1 and body.rows[count - 1] > body.rows[count - 2] + 1
        alone = _filled(row) == 1 < len(row) and first == row[0] and not is_value(first)
        if len(row) > 1 and TOTAL.fullmatch(first) and not _is_label_above(body, first, count - 1):
            warn(f"Row {body.rows[count - 1]}, {first!r}, is taken for a row of totals and left out.")
        elif not (first.startswith(("# ", "```")) or (alone and (apart or ": " in first))):
            break
        count -= 1
    return body.part(0, count)


def _is_label_above(body: Grid, cell: str, stop: int) -> bool:
    return _recurs(body.part(0, stop), [cell], -1)
