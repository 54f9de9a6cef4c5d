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
_NOTE = re.compile(r"(sources?|(foot)?notes?|quelle)\b|[*\u2020]", re.IGNORECASE)
_MOST_ROWS_OF_DETAILS = 8

Row = Sequence[str]


def is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell if cell.isascii() else folded(cell)))


def is_word(cell: str) -> bool:
    return cell.lower() not in GAPS and not is_value(cell)


def _is_remark(row: Row) -> bool:
    """A comment, or a detail such as "Exported:" and a date."""
    first, *rest = filter(None, row)
    if first.startswith(("# ", "```", "sep=")) or (first[0] == "#" and len(row) > 1 and not rest):
        return True
    return first.endswith(":") and len(row) > 1 and not any(cell.endswith(":") for cell in rest)


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def numeric_columns(head: Sequence[Row]) -> list[int]:
    """Those in which most of the later cells are numbers or dates."""
    tail = [
        [cell for cell in column if cell.lower() not in GAPS]
        for column in zip(*head[len(head) // 2 :], strict=True)
    ]
    return [place for place, cells in enumerate(tail) if 2 * sum(map(is_value, cells)) > len(cells)]


def _names_numbers(row: Row, numeric: Sequence[int]) -> bool:
    """Whether a row has words, and nothing else, above the numbers."""
    cells = [row[place] for place in numeric]
    return not any(map(is_value, cells)) and any(map(is_word, cells))


def _spans_the_table(head: Sequence[Row], place: int, used: Sequence[int], numeric: Sequence[int]) -> bool:
    row, below = head[place], head[min(place + 1, len(head) - 1)]
    if _is_remark(row):
        return False
    # The corner above row labels is often empty.
    if all(row[column] for column in used[1:]):
        return True
    if _names_numbers(row, numeric):  # A header with a name missing, unless the real one is below it.
        return _filled(row) > 1 and not _names_numbers(below, numeric)
    has_values = any(is_value(row[column]) for column in numeric)
    return _filled(row) > 1 and has_values and not _names_numbers(below, numeric)


def _first_rows(grid: Grid, head: Sequence[Row], numeric: Sequence[int]) -> list[int]:
    """In each block of rows between empty ones, the first that is as wide as the table."""
    tail = head[len(head) // 2 :]
    used = [place for place in range(len(head[0])) if 2 * sum(bool(row[place]) for row in tail) >= len(tail)]
    found: list[int] = []
    searching = True
    for place in range(len(head)):
        searching |= _follows_an_empty_row(grid, place)
        if searching and _spans_the_table(head, place, used, numeric):
            found, searching = [*found, place], False
    return found


def _recurs(grid: Grid, cells: Row, place: int) -> bool:
    """Whether any of the cells comes again below row `place`, as labels do and names of columns do not."""
    wanted = pa.array(list(filter(None, cells)), pa.string())
    return any(compute.any(compute.is_in(column[place + 1 :], wanted)).as_py() for column in grid.columns)


def first_row(grid: Grid, head: Sequence[Row], numeric: Sequence[int]) -> int:
    """Where the table begins, with its header if it has one."""
    first, *later = _first_rows(grid, head, numeric) or [0]
    for place in (place for place in later if place <= _MOST_ROWS_OF_DETAILS):
        if numeric and _names_numbers(head[place], numeric):
            if len(grid.columns) > 1 or not _recurs(grid, head[place], place):
                return place
        elif len(grid.columns) == 1 and not numeric and _is_heading(grid, head, place):
            return place
    return first


def _is_heading(grid: Grid, head: Sequence[Row], place: int) -> bool:
    """In one column of labels, only their coming again tells them from a title and a header."""
    unique = not any(_recurs(grid, head[above], above) for above in range(place + 1))
    return unique and len(set(head[place:])) < len(head[place:])


def _named_row(grid: Grid, head: Sequence[Row], place: int, expected: Collection[str]) -> int | None:
    """The row near `place` that has the most of the expected names, unless they are labels there."""
    if not expected:
        return None
    wanted, near = set(map(folded, expected)), head[: place + _MOST_ROWS_OF_DETAILS]
    hits = [len(wanted & set(map(folded, _uncommented(row)))) for row in near]
    best = hits.index(max(hits))
    if not hits[best] or 2 * _filled(head[best]) <= _filled(head[place]):
        return None
    if best <= place and hits[best] >= min(2, len(wanted)):
        return best
    return None if _recurs(grid, head[best], best) else best


def _uncommented(row: Row) -> list[str]:
    return [row[0].removeprefix("# "), *row[1:]]


def _is_header(grid: Grid, head: Sequence[Row], place: int, numeric: Sequence[int]) -> bool:
    row, number = head[place], grid.rows[place]
    if len(row) > 1 and any(is_word(row[column]) for column in numeric):
        return True
    recurring = [_recurs(grid, [cell], place) for cell in row if cell and not is_value(cell)]
    if all(recurring):
        if len(row) == 1 and recurring:
            warn(f"{row[0]!r} in row {number} is taken as data. If it names the column, give header=True.")
        elif grid.separator == "," and len(row) == 2 and place and grid.rows[place - 1] == number - 1:
            _refuse_decimal_commas(head[place - 1], row, number)
        return False
    if any(recurring) or any(is_value(row[column]) for column in numeric):
        raise ValueError(
            f"Row {number} ({', '.join(row[:4])}) could be the header or data. "
            "Say which with header=True or header=False."
        )
    return True


def _refuse_decimal_commas(above: Row, row: Row, number: int) -> None:
    if row[1].isdigit() and "." not in row[0] and not _is_remark(above):
        raise ValueError(
            f"Row {number} has {','.join(row)} under the one name {above[0]!r}. If that is a decimal comma, "
            "give separator=';'. If there are two columns under a title, give header=False."
        )


def split(grid: Grid, expected: Collection[str], header: bool | None) -> tuple[list[str] | None, Grid]:
    """The header, if there is one, and the rows of data. `expected` names help to find the header."""
    head, given = grid.cells(0, HEAD_ROWS), header is not None
    numeric = numeric_columns(head)
    place = first_row(grid, head, numeric)
    if header is not False and (named := _named_row(grid, head, place, expected)) is not None:
        place, header = named, True
    else:
        header = _is_header(grid, head, place, numeric) if header is None else header
        _question_rows_above(grid, head[:place], numeric, head[place] if header else ())
    body = without_footer(grid.part(place + header, len(grid.rows)))
    if not len(body.rows):
        raise ValueError("It has a header but no rows of data.")
    if header and not given and len(grid.columns) > 1:
        _refuse_second_header(body, head[place], numeric)
    if gaps := [row for row in grid.gaps if row > header * grid.rows[place]]:
        body = body.with_rows(gaps)
    if len(grid.columns) == 1 and (skips := np.flatnonzero(np.diff(body.rows) > 1)).size:
        empty = body.rows[skips[0]] + 1
        warn(f'Row {empty} is empty, and is skipped. If it is a gap, write "" there.')
    return _uncommented(head[place]) if header else None, body


def _question_rows_above(grid: Grid, above: Sequence[Row], numeric: Sequence[int], header: Row) -> None:
    """Rows that are skipped as a title or details, but fill the header and have numbers where the data do."""
    alike = [
        (number, row)
        for number, row in zip(grid.rows, above, strict=False)
        if _filled(row) >= _filled(header)
        and not _is_remark(row)
        and any(is_value(row[column]) for column in numeric)
        and not any(is_word(row[column]) for column in numeric)
    ]
    records = [(number, row) for number, row in alike if is_value(row[0]) and _filled(row) > 1]
    start, usual = grid.rows[len(above)], bool(header)  # One detail, such as a date, is usual above a header.
    for number, row in records if len(records) > usual else ():
        raise ValueError(
            f"Row {number} ({', '.join(row[:4])}) holds data, but a table begins in row {start}. "
            "Keep one table in a file, with no words among its numbers."
        )
    if records or len(alike) > usual:
        warn(f"The rows above row {start} are taken for a title and left out. Row {alike[0][0]} has numbers.")


def _refuse_second_header(body: Grid, header: Row, numeric: Sequence[int]) -> None:
    # Only here is "inf" surely a number. In a header, it may stand for infected.
    row = ["1" if cell.lstrip("+-").lower() in ("inf", "infinity") else cell for cell in body.cells(0, 1)[0]]
    if (numeric and set(row) <= {"", "-"}) or _names_numbers(row, numeric):
        raise ValueError(
            f"Row {body.rows[0]} ({', '.join(filter(None, row))[:60]}) has text where the rows below have "
            "numbers. If it holds units or a second header, delete it. If it is data, give header=True."
        )
    again = compute.index(body.columns[-1], header[-1]).as_py() if header[-1] else -1
    if again >= 0 and body.cells(again, again + 1)[0] == header:
        raise ValueError(f"Row {body.rows[again]} repeats the header. Delete it, or split the file there.")


def _start_of_notes(body: Grid) -> int:
    """Notes are comments, or words alone in the first column after an empty row or with a colon."""
    count = end = len(body.rows)
    has_hashes = any(label.startswith("# ") for label in body.columns[0][:1].to_pylist())
    openings: list[int] = []
    for place in reversed(range(max(count - HEAD_ROWS, 1), count)):
        (row,) = body.cells(place, place + 1)
        first = next(filter(None, row))
        stands_out = len(row) > 1 or (": " in first and _NOTE.match(first))
        is_lone_word = stands_out and _filled(row) == 1 and is_word(row[0])
        if first.startswith("```") or (first.startswith("# ") and not has_hashes):
            count, openings = place, []
        elif not is_lone_word or _recurs(body.part(0, place), [first], -1):
            break
        elif ": " in first or _follows_an_empty_row(body, place):
            openings.insert(0, place)
        end = place
    labels = list(filter(is_word, body.columns[0][max(end - HEAD_ROWS, 0) : end].to_pylist()))
    return next((place for place in openings if _is_note(body, place, labels)), count)


def _follows_an_empty_row(grid: Grid, place: int) -> bool:
    return place > 0 and grid.rows[place] > grid.rows[place - 1] + 1


def _is_note(body: Grid, place: int, labels: Sequence[str]) -> bool:
    """Rather than one more of the `labels` above it, whose values are missing."""
    text, number = body.columns[0][place].as_py(), body.rows[place]
    if not labels or _NOTE.match(text):
        return True
    if not _follows_an_empty_row(body, place) and any(": " in label for label in labels):
        return False
    warn(f"Row {number}, {text[:60]!r}, has no values. It is left out as a note, with any below it.")
    return True


def without_footer(body: Grid) -> Grid:
    """Without the notes below the data, and then without a row of totals."""
    count = _start_of_notes(body)
    if count > 1 and len(body.columns) > 1:
        first = next(filter(None, body.cells(count - 1, count)[0]))
        if TOTAL.fullmatch(first) and not _recurs(body.part(0, count - 1), [first], -1):
            count -= 1
            warn(f"Row {body.rows[count]}, {first!r}, is taken for a row of totals and left out.")
    return body.part(0, count)
