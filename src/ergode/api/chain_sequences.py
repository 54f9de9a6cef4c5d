"""Turn observed sequences, in whatever form, into one array of codes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ergode.api.chain_states import as_index, distinct_labels, label_at, positions_of
from ergode.chains.counting import MOST_DENSE_STATES, in_pieces, number_pairs
from ergode.errors import choices
from ergode.results import is_xarray

_FEWEST_WORDS, _FEWEST_LETTERS = 3, 8
_SUBJECT_NAMES = ("subject", "path")
_SEQUENCE = (list, tuple, range, np.ndarray, pd.Series, pd.Index, pd.api.extensions.ExtensionArray)


@dataclass(frozen=True)
class Sequences:
    """`codes` are positions in `labels`, with -1 at gaps and between sequences, which begin at `starts`.

    With `has_unseen`, labels that never occur are no states: integers were taken as their own codes.
    """

    codes: np.ndarray
    labels: pd.Index
    starts: np.ndarray
    has_unseen: bool = False


def read_sequences(given: Any, states: Any, subject: Any, time: Any, state: Any) -> Sequences:
    if isinstance(given, pd.Series | pd.DataFrame) and "time" in given.index.names[1:]:
        # As from `to_dataframe`: the index holds the subject and the time.
        given, subject = (
            given.reset_index(),
            (given.index.names[0] or "level_0") if subject is None else subject,
        )
    if isinstance(given, pd.DataFrame):
        time = "time" if time is None and state != "time" and "time" in given and given.shape[1] > 1 else time
        values, starts, times = read_long_table(given, subject, time, state)
        if times is not None and given[time].dtype.kind in "MO":
            times = _in_working_days(times)
        breaks = starts if times is None else np.union1d(starts, _after_missing_rows(times, starts))
    elif subject is not None or time is not None or state is not None:
        raise ValueError("subject=, time= and state= name the columns of a DataFrame, but this is none.")
    else:
        if is_xarray(given, "Dataset") and "state" in given.data_vars:
            given = _simulated(given)
        values, starts = _concatenated(given)
        breaks = starts
    if not len(values):
        raise ValueError("There are no observations to fit.")
    codes, labels, has_unseen = encode(values, states, trust_integers=True)
    if len(breaks) > 1:
        codes = np.insert(codes, breaks[1:], -1)
    return Sequences(codes, labels, starts + np.searchsorted(breaks, starts), has_unseen)


def _is_sequence(given: Any) -> bool:
    return isinstance(given, _SEQUENCE) or is_xarray(given)


def _simulated(paths: Any) -> np.ndarray:
    if np.diff(paths["time"].values, 2).round(9).any():
        raise ValueError("These paths were saved at uneven times, so their steps do not share one matrix.")
    rows = np.atleast_2d(paths["state"].transpose(..., "time").values)
    return as_index(paths.attrs["states"]).to_numpy()[rows] if "states" in paths.attrs else rows


def _concatenated(given: Any) -> tuple[Any, np.ndarray]:
    """All the values end to end, and where each sequence starts."""
    if isinstance(given, str):
        given = given.split() if len(given.split(maxsplit=1)) > 1 else _characters(given.strip())
    if isinstance(given, list | tuple) and (parts := _spelled_out(given)):
        given = parts
    elif isinstance(given, Mapping):
        given = list(given.values())
    elif isinstance(given, Iterator):
        given = list(given)
    elif is_xarray(given):
        given = given.transpose(..., "time", missing_dims="ignore").values
    elif isinstance(given, np.ma.MaskedArray):
        given = np.array(given.tolist(), object)
    if not _is_sequence(given) or getattr(given, "ndim", 1) not in (1, 2):
        raise ValueError("sequences must be one sequence of states, a list of sequences or a DataFrame.")
    if isinstance(given, np.ndarray) and given.ndim == 2:
        rows = given.T if given.shape[1] == 1 else given
        return np.asarray(rows).ravel(), np.arange(len(rows)) * rows.shape[1]
    return _joined(given)


def _characters(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<U1")


def _spelled_out(given: list | tuple) -> list | None:
    """Strings as sequences of words or of characters, if that is what they are.

    Labels such as "light rain" are short, and recur as wholes. In a sequence it is the parts that recur.
    """
    if not given or not all(isinstance(each, str) and len(each) >= _FEWEST_LETTERS // 2 for each in given):
        return None
    distinct = set(given)
    words = [each.split() for each in distinct]
    if min(map(len, words)) >= _FEWEST_WORDS:
        if len(distinct) == len(given) or all(len(set(each)) < len(each) for each in words):
            return [each.split() for each in given]
    elif len(distinct) == len(given) and max(map(len, words)) == 1:
        letters = "".join(given)
        if len(letters) >= max(_FEWEST_LETTERS * len(given), 4 * len(set(letters))):
            return [_characters(each) for each in given]
    return None


def _joined(given: Any) -> tuple[Any, np.ndarray]:
    first = next(iter(given), None)
    if _is_sequence(first) and not (isinstance(first, tuple) and not isinstance(given, list | tuple)):
        if not all(_is_sequence(each) for each in given):
            raise ValueError("sequences mixes sequences with single states. Put each state in a sequence.")
        parts: list[Any] = [each.values if is_xarray(each) else each for each in given if len(each)]
        starts = np.cumsum([0, *map(len, parts)])[:-1]
        if all(isinstance(each, np.ndarray) and each.dtype == parts[0].dtype for each in parts) and parts:
            return np.concatenate(parts), starts
        return _objects([value for each in parts for value in each]), starts
    return _objects(given) if isinstance(given, list | tuple | range) else given, np.zeros(1, int)


def _objects(values: Any) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def encode(values: Any, states: Any, trust_integers: bool = False) -> tuple[np.ndarray, pd.Index, bool]:
    """Codes, their labels (sorted, unless given or categorical), and whether labels may be unseen."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Categorical(values).remove_unused_categories()
        codes, labels = values.codes, as_index(values.categories)
    else:
        if (
            trust_integers
            and states is None
            and isinstance(values.dtype, np.dtype)
            and values.dtype.kind == "i"
        ):
            codes = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
            unsigned = codes.view(f"u{codes.itemsize}")  # Negative values look huge.
            highest = int(max(in_pieces(lambda start, stop: unsigned[start:stop].max(), len(codes))))
            if highest < min(MOST_DENSE_STATES, np.iinfo(codes.dtype).max, len(codes)):
                return codes, pd.RangeIndex(highest + 1), True
        codes, labels = _factorized(values)
    if states is None:
        return codes, labels, False
    known = distinct_labels(states, "states")
    return np.append(positions_of(known, labels, "The data"), -1)[codes], known, False


def _factorized(values: Any) -> tuple[np.ndarray, pd.Index]:
    if isinstance(values, np.ndarray) and values.dtype == "<U1":
        codes, points = number_pairs(values.view("<i4"), np.zeros(len(values), np.int32), 1)
        return codes, as_index(points.astype("<i4").view("<U1").tolist())
    try:
        codes, found = pd.factorize(values)
    except TypeError:
        raise ValueError(
            "A state must be a label such as a string, a number or a tuple, not a list."
        ) from None
    labels = as_index(found.tolist())
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels % 1 == 0).all():
        labels = labels.astype(np.int64)  # A gap turns a column of whole numbers into floats.
    try:
        order = labels.argsort()
    except TypeError:  # Labels of mixed types keep their order of appearance.
        return codes, labels
    return np.append(np.argsort(order), -1)[codes], labels[order]


def read_long_table(
    table: pd.DataFrame, subject: Any, time: Any, state: Any
) -> tuple[pd.Series, np.ndarray, np.ndarray | None]:
    """The states sorted by subject and time, where each subject starts, and the times (dates as days)."""
    if subject is None and table.shape[1] > 1:
        subject = next((name for name in _SUBJECT_NAMES if name in table and name not in (time, state)), None)
    if state is None:
        others = [name for name in table.columns if name not in (subject, time)]
        if len(others) != 1 and "state" not in others:
            raise ValueError(
                f"Say with state= which of {', '.join(map(str, table.columns))} holds the states. "
                "For a table with one sequence in each row, pass table.to_numpy()."
            )
        state = others[0] if len(others) == 1 else "state"
    for keyword, name in {"subject": subject, "time": time, "state": state}.items():
        if name is not None and name not in table.columns:
            raise ValueError(f"{keyword}={name!r} is not a column. {choices(name, table.columns)}")
        if name is not None and keyword != "state" and table[name].hasnans:
            raise ValueError(f"Row {label_at(table.index, table[name].isna().argmax())!r} has no {name!r}.")
    subjects = np.zeros(len(table), int) if subject is None else pd.factorize(table[subject])[0]
    times = None if time is None or table.empty else _as_numbers(table[time])
    order = np.argsort(subjects, kind="stable")
    if times is not None and ((np.diff(times[order]) < 0) & (np.diff(subjects[order]) == 0)).any():
        order = np.argsort(times)
        order = order[np.argsort(subjects[order], kind="stable")]
    same = np.diff(subjects[order], prepend=-1) == 0
    if times is not None:
        times = times[order]
        repeated = same & (np.diff(times, prepend=np.nan) == 0)
        if repeated.any():
            row = order[repeated.argmax()]
            remedy = "Name the column that tells sequences apart, with subject=." * (subject is None)
            raise ValueError(
                f"Row {label_at(table.index, row)!r} repeats the time {table[time].iloc[row]} within one "
                f"sequence. {remedy or 'Drop one of the two rows.'}"
            )
    return table[state].iloc[order], np.flatnonzero(~same), times


def _as_numbers(column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    elif isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        return column.cat.codes.to_numpy(float)
    elif column.dtype.kind not in "iufmM":
        try:
            return pd.to_numeric(column.astype(str)).to_numpy(float)
        except ValueError:
            try:
                column = pd.to_datetime(column.astype(str), format="ISO8601", utc=True)
            except ValueError:
                raise ValueError(
                    f"The column {column.name!r} must hold numbers, dates, or dates written as 2024-12-31. "
                    "Convert it, for example with pandas.to_datetime."
                ) from None
    elapsed = column - column.min()
    return (elapsed / pd.Timedelta(days=1) if column.dtype.kind in "mM" else elapsed).to_numpy(float)


def _in_working_days(days: np.ndarray) -> np.ndarray:
    """Daily data that never fall on a weekend have no row missing between Friday and Monday."""
    weeks, weekdays = np.divmod(days.round(), 7)
    kept, places = np.unique(weekdays, return_inverse=True)
    is_daily = abs(days - days.round()).max() < 0.05  # Clocks change by an hour.
    return weeks * len(kept) + places if is_daily and len(kept) in (5, 6) and weeks.max() >= 3 else days


def _after_missing_rows(times: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Where rows are missing from a regular clock. Irregular times only put the rows in order."""
    gaps = np.diff(times, prepend=np.nan)
    gaps[starts] = np.nan
    if np.isnan(gaps).all():
        return starts
    single = gaps < 1.15 * np.nanmin(gaps)  # Months differ by a tenth.
    steps = gaps / gaps[single].mean()
    is_regular = (
        2 * single.sum() >= len(times) - len(starts) and np.nanmax(abs(steps - steps.round()) / steps) < 0.1
    )
    return np.flatnonzero(steps > 1.5) if is_regular else starts
