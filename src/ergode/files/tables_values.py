"""A column of text as labels, numbers or dates. Where it can be read in two ways, neither is guessed."""

import contextlib
import re
import unicodedata
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format
from pyarrow import compute

from ergode.files.tables_cells import bytes_of, on_threads

# Among numbers and dates. Among labels, only an empty cell is a gap.
GAPS = ("", "na", "n/a", "nan", "null", "none", "#n/a", "-", "\N{EN DASH}", "\N{EM DASH}", ".", "?")

# Arrow takes longer to convert these than to go through a short column.
_GAP_TEXTS, _NO_TEXT = pa.array(GAPS), pa.scalar(None, pa.string())

# What a spreadsheet would run gets an apostrophe. So does what has one, to be told apart on reading.
_FORMULA = r"('*(?:[\t\r]|\s*[=+\-@]))"
_WHOLE = r"^-?(0|[1-9]\d{0,14})([.,]0{1,2}|\.0{4,})?$|^-?\d(\.\d+)?[eE][-+](0\d|1[0-4]|\d)$"
_LOOKALIKES = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | dict.fromkeys(
    (0xA0, 0x202F, 0x3000), 32
)
_GLANCED_CELLS, _PROBED_CELLS, _FIRST_CELLS, _FEWEST_CELLS_A_THREAD = 10, 50, 1000, 20_000
_EITHER_MARK = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_ONLY_A_DECIMAL_COMMA = re.compile(r"-?\d+,(\d\d?|\d{4,})")
_NO_NUMBER = re.compile(r"(?!inf|nan)[a-z]|\d+[-/]\d", re.IGNORECASE)
_DATE = re.compile(
    r"\d{4}[-/.]\d\d?([-/.]\d\d?)?\b|\d{4}-?Q[1-4]$|\d\d?([-/.])\d\d?\2\d\d|.*[A-Za-z]{3}.*\b\d{4}\b|\d\d?-[A-Za-z]{3}-\d\d"
)


class CellError(ValueError):
    """The cell at `position` is not what its column should hold."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position


class AmbiguousCellError(CellError):
    """It has two meanings, and nothing in the file says which is meant."""


def folded(name: Any) -> str:
    """A column's name, whatever its letter case, spaces and underscores."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").split())


def guarded(texts: pa.Array) -> pa.Array:
    """Text that no spreadsheet takes for a formula."""
    marked = compute.replace_substring_regex(texts, f"^{_FORMULA}", r"'\1")
    return compute.if_else(compute.match_substring_regex(texts, r"^[+-]\d+\.?\d*$"), texts, marked)


def unguarded(texts: Any) -> Any:
    return compute.replace_substring_regex(texts, f"^'{_FORMULA}", r"\1")


def _matches(texts: Any, pattern: str) -> np.ndarray:
    return np.asarray(compute.match_substring_regex(texts, pattern).fill_null(False))


def _by_parts(function: Callable[[Any], Any], texts: pa.ChunkedArray) -> np.ndarray:
    """A function of each cell."""
    is_long = len(texts) > _FEWEST_CELLS_A_THREAD * texts.num_chunks
    parts = texts.chunks if is_long else [texts]
    return np.concatenate(on_threads(lambda part: function(part).to_numpy(zero_copy_only=False), parts))


def _converted(function: Callable[[Any], Any], texts: pa.ChunkedArray) -> np.ndarray | None:
    """None if Arrow refuses a cell. Each refusal is slow, so the first cells are tried alone."""
    try:
        function(texts[:_PROBED_CELLS])
        return _by_parts(function, texts)
    except pa.ArrowInvalid:
        return None


def _with_gaps(texts: Any) -> Any:
    return compute.if_else(compute.is_in(compute.ascii_lower(texts), _GAP_TEXTS), _NO_TEXT, texts)


def holds_codes(texts: pa.ChunkedArray) -> bool:
    """Whether some are digits that name something: 01, or more of them than a number keeps."""

    def has_codes(part: pa.StringArray) -> bool:
        data, bounds = bytes_of(part)
        lengths = np.diff(bounds)
        suspects = lengths > 18
        if len(data):
            suspects |= (data.take(bounds[:-1], mode="clip") == ord("0")) & (lengths > 1)
        return bool(suspects.any() and (suspects & np.asarray(compute.ascii_is_decimal(part))).any())

    return any(map(has_codes, texts.chunks))


def is_mostly_numbers(texts: pa.ChunkedArray) -> bool:
    head = _with_gaps(texts[:_FIRST_CELLS]).drop_null()
    return len(head) > 0 and _matches(head, r"^[-+]?[\d.,]+$").mean() >= 0.75


def as_text(texts: Any) -> Any:
    typed, empty = as_typed(texts), compute.equal(texts, "")
    return compute.if_else(empty, None, typed) if compute.any(empty).as_py() else typed


def as_typed(texts: Any) -> Any:
    """Text that looks the same is made the same: accents, kinds of space and full-width letters."""
    if compute.any(compute.starts_with(texts, "'")).as_py():
        texts = unguarded(texts)
    if compute.all(compute.string_is_ascii(texts)).as_py():
        return texts
    distinct = texts.unique()
    typed = [unicodedata.normalize("NFC", text).translate(_LOOKALIKES) for text in distinct.to_pylist()]
    if typed == distinct.to_pylist():
        return texts
    return pa.array(typed).take(compute.index_in(texts, distinct))


def labels(texts: pa.ChunkedArray) -> pd.Categorical:
    """Names as they are written, in order. If all are plain whole numbers, they are integers."""
    encoded = texts.combine_chunks().dictionary_encode()
    names = as_text(encoded.dictionary)
    if (np.asarray(names.is_null()) | _matches(names, _WHOLE)).all():
        values = compute.replace_substring(names, ",", ".").cast(pa.float64())
        with contextlib.suppress(pa.ArrowInvalid):  # Such as 1.5e+00.
            names = values.cast(pa.int64())
    distinct = names.unique().drop_null().sort()
    codes = np.asarray(compute.index_in(names, distinct).fill_null(-1))[np.asarray(encoded.indices)]
    return pd.Categorical.from_codes(codes, pd.Index(distinct.to_pandas()), validate=False)


def near_twins(names: pa.Array) -> list[str]:
    """Two labels that differ only as a slip in typing would make them, if there are such."""
    if pa.types.is_integer(names.type) or len(names) < 2:
        return []
    keys = compute.utf8_rtrim(compute.utf8_lower(names), ".,;")
    if len(keys.unique()) == len(keys):
        return []
    repeat = keys[pd.Index(keys.to_pandas()).duplicated().argmax()]
    return names.filter(compute.equal(keys, repeat))[:2].to_pylist()


def _pattern(decimal: str) -> str:
    mark, other = (r"\.", ",") if decimal == "." else (",", r"\.")
    whole = rf"(\d+|[1-9]\d{{0,2}}(({other}\d{{3}})+|([ '\x{{2019}}]\d{{3}})+))"
    return rf"^[-+]?(({whole}({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?|(?i:inf|infinity))$"


def _tidied(texts: Any) -> Any:
    """Without typography: full-width digits, no-break spaces, and negatives as accountants write them."""
    if not compute.all(compute.string_is_ascii(texts)).as_py():
        texts = compute.replace_substring(compute.utf8_normalize(texts, "NFKC"), "\N{MINUS SIGN}", "-")
    if any(compute.any(compute.ends_with(texts, end)).as_py() for end in ")-"):
        texts = compute.replace_substring_regex(texts, r"^(?:\((.+)\)|(.+)-)$", r"-\1\2")
    return compute.replace_substring_regex(texts, r" ?%$", "") if _percents(texts).any() else texts


def _percents(texts: Any) -> np.ndarray:
    return np.asarray(compute.ends_with(texts, "%").fill_null(False))


def decimal_marks(texts: Any) -> set[str]:
    """The marks that some cell proves: 1,5 proves the comma, and 1,500 proves nothing."""
    tidy = _tidied(texts)
    point, comma = (_matches(tidy, _pattern(mark)) for mark in ".,")
    return {mark for mark, only in {".": point & ~comma, ",": comma & ~point}.items() if only.any()}


def numbers(texts: pa.ChunkedArray, decimal: str | None, points_are_decimal: bool) -> np.ndarray:
    """Integers if all are written so, and otherwise floats with NaN for gaps. 5% is 0.05."""
    first = texts[0].as_py()
    if first.lower() not in GAPS and _NO_NUMBER.match(first):  # Spares labels and dates the patterns below.
        raise CellError(0, "which is not a number")
    is_point = decimal == "." or (decimal is None and points_are_decimal)
    is_comma = decimal == "," or (decimal is None and _begins_with_decimal_commas(texts))
    if (values := _without_typography(texts, is_point and not is_comma, is_comma)) is not None:
        return values
    if len(texts) > _FIRST_CELLS:  # The first cells usually settle the mark, or show that it is all text.
        head = _tidied(_with_gaps(texts[:_FIRST_CELLS]))
        _require_numbers(head, ".,")
        if decimal is None and len(marks := decimal_marks(head)) == 1:
            return numbers(texts, marks.pop(), points_are_decimal)
    given = _with_gaps(texts)
    if given.null_count and (values := _without_typography(given, is_point, decimal == ",")) is not None:
        return values
    tidy = _tidied(given)
    mark = decimal or _decimal_mark(tidy, points_are_decimal)
    _require_numbers(tidy, mark)
    tidy = compute.replace_substring_regex(tidy, rf"[ '\x{{2019}}{',' if mark == '.' else '.'}]|^\+", "")
    values, percents = _without_typography(tidy, True, True), _percents(given)
    assert values is not None
    if not percents.any():
        return values
    if (bare := ~percents & (abs(values) > 0)).any():
        raise AmbiguousCellError(int(bare.argmax()), "among percentages. Write all with % or all without")
    return values / 100


def _without_typography(texts: pa.ChunkedArray, is_point: bool, is_comma: bool) -> np.ndarray | None:
    """The quick way, for numbers as programs write them."""

    def floats(part: Any) -> Any:
        if is_comma or not is_point:
            cells = part.combine_chunks() if isinstance(part, pa.ChunkedArray) else part
            part = _with_points(cells, is_point, is_comma)
        return part.cast(pa.float64())

    whole = _converted(lambda part: part.cast(pa.int64()), texts) if _begins_whole(texts) else None
    return _converted(floats, texts) if whole is None else whole


def _with_points(cells: pa.StringArray, is_point: bool, is_comma: bool) -> pa.StringArray:
    """Decimal commas become points, and points that are no decimal marks are refused."""
    data, bounds = bytes_of(cells.fill_null("") if cells.null_count else cells)
    if not is_point and (data == ord(".")).any():
        raise pa.ArrowInvalid
    data = data + (data == ord(",")) * np.int8(is_comma * (ord(".") - ord(",")))
    changed = pa.StringArray.from_buffers(len(cells), pa.py_buffer(bounds), pa.py_buffer(data))
    return compute.if_else(cells.is_valid(), changed, None) if cells.null_count else changed


def _begins_with_decimal_commas(texts: pa.ChunkedArray) -> bool:
    """The usual case of `decimal_marks`, whose patterns take longer than reading a short column does."""
    return any(map(_ONLY_A_DECIMAL_COMMA.fullmatch, texts[:_GLANCED_CELLS].to_pylist()))


def _begins_whole(texts: pa.ChunkedArray) -> bool:
    return compute.all(compute.ascii_is_decimal(compute.ascii_ltrim(texts[:_FIRST_CELLS], "-"))).as_py()


def _require_numbers(tidy: Any, marks: str) -> None:
    valid = np.asarray(tidy.is_null()) | _matches(tidy, "|".join(map(_pattern, marks)))
    if not valid.all():
        raise CellError(int(valid.argmin()), "which is not a number")


def _decimal_mark(tidy: Any, points_are_decimal: bool) -> str:
    if marks := decimal_marks(tidy):
        return max(marks, key=lambda mark: (_matches(tidy, _pattern(mark)).sum(), mark))
    doubtful = _matches(tidy, _EITHER_MARK)
    if (doubtful & _matches(tidy, "," if points_are_decimal else "[.,]")).any():
        raise AmbiguousCellError(
            int(doubtful.argmax()),
            "which may have decimals or thousands. Give the decimal mark, as decimal='.' or decimal=','",
        )
    return "."


def dates(texts: pa.ChunkedArray, dayfirst: bool | None) -> pd.DatetimeIndex:
    """Dates in one style throughout. Those with offsets become UTC."""
    start = _first_filled(texts)
    if not _DATE.match(first := texts[start].as_py()):
        raise CellError(start, "which is not a date")
    if (plain := _iso_dates(texts)) is not None or (
        plain := _iso_dates(given := _with_gaps(texts))
    ) is not None:
        return plain
    known = np.asarray(given.is_valid())
    cells = pd.Index(given.to_pandas())
    if "Q" in first:
        cells, styles = (
            cells.str.replace(r"-?Q([1-4])$", lambda m: f"-{3 * int(m[1]) - 2:02}", regex=True),
            ["%Y-%m"],
        )
    else:
        styles = _styles(first, dayfirst)
    readings = [
        pd.to_datetime(cells, format=each, errors="coerce", utc=True).tz_localize(None) for each in styles
    ]
    faults = [known & reading.isna() for reading in readings] or [known]
    whole = [reading for reading, fault in zip(readings, faults, strict=False) if not fault.any()]
    if not whole:
        raise CellError(int(min(faults, key=np.sum).argmax()), "which is not a date like the others")
    if (differ := known & (whole[0] != whole[-1])).any():
        raise AmbiguousCellError(
            int(differ.argmax()),
            "which may begin with the day or the month. Give dayfirst=True or dayfirst=False",
        )
    return _in_one_run(whole[0]) if "%y" in styles[0] else whole[0]


def _first_filled(texts: pa.ChunkedArray) -> int:
    """The position of the first cell that is no gap, or 0."""
    if texts[0].as_py().lower() not in GAPS:
        return 0
    return max(compute.index(_with_gaps(texts).is_valid(), True).as_py(), 0)


def _in_one_run(dates: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """With years of two digits, 68 is read as 2068 and 69 as 1969, which would tear a long record in two."""
    past = dates.where(dates <= pd.Timestamp.now(), dates - pd.DateOffset(years=100))
    return past if past.max() - past.min() < dates.max() - dates.min() - pd.Timedelta(days=366) else dates


def _iso_dates(texts: pa.ChunkedArray) -> pd.DatetimeIndex | None:
    """Far faster than by pandas."""
    values = _converted(lambda part: part.cast(pa.timestamp("us")), texts)
    return None if values is None else pd.DatetimeIndex(values, copy=False)


def _styles(first: str, dayfirst: bool | None) -> list[str]:
    if re.match(r"\d{4}-\d\d", first):
        return ["ISO8601"]
    orders = [True, False] if dayfirst is None else [dayfirst]
    if re.match(r"\d{4}", first):
        orders = [False]
    elif re.match(r"\d\d?\.\d", first) and dayfirst is None:  # Nobody writes the month first with points.
        orders = [True]
    # pandas guesses no style for a year of two digits, a month without a day, or a clock of twelve hours.
    day, clock = re.split(r"(?=,? \d\d?:\d\d)|$", first, maxsplit=1)
    full = re.sub(r"^(\d\d?[-/.]\w{1,3}[-/.])(\d\d)$", r"\g<1>20\2", day)
    with warnings.catch_warnings(action="ignore"):  # That only the other order fits.
        styles = [style for order in orders if (style := guess_datetime_format(full, dayfirst=order))]
    if "May" in day:  # Both short and long.
        styles = [
            style.replace("%B", "%b").replace("%b", month) for style in styles for month in ("%b", "%B")
        ]
    hour = "%I" if re.search("[AaPp][Mm]$", clock) else "%H"
    for pattern, code in {
        r"\d+(?=:)": hour,
        r"(?<=:)\d\d": "%M",
        r"(?<=%M:)\d\d": "%S",
        r"(?<=\.)\d+": "%f",
        "[AaPp][Mm]$": "%p",
    }.items():
        clock = re.sub(pattern, code, clock, count=1)
    return [
        (style if full == day else style.replace("%Y", "%y")) + clock
        for style in styles or ("%b %Y", "%B %Y")
    ]
