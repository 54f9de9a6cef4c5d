"""Data and its clock: which model time each row of a table belongs to."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ergode.engine.runner import require_memory
from ergode.errors import choices, warn

# A first row beyond both of these is more likely a year than a model time.
_FAR_FROM_ZERO, _FAR_IN_GAPS = 500, 10
_DAYS_IN = {"year": 365.25, "quarter": 365.25 / 4, "month": 365.25 / 12, "week": 7.0}
_SHORT_UNITS = {"Y": "year", "Q": "quarter", "M": "month", "W": "week"}


@dataclass(frozen=True)
class Clock:
    """`origin` is the index value at time 0. For dates, `unit` is the length of one unit of model time."""

    origin: Any = 0.0
    unit: pd.Timedelta | None = None

    def times(self, index: pd.Index) -> np.ndarray:
        if self.unit is None:
            return index.to_numpy(float) - self.origin
        return ((index - self.origin) / self.unit).to_numpy(float, na_value=np.nan)


@dataclass(frozen=True)
class Data:
    """`index` labels the rows. `columns` are float arrays, perhaps the user's own, in which NaN is a gap.

    In discrete time `clock` is None and `times` is 0, 1, 2, ...
    """

    index: pd.Index
    columns: Mapping[str, np.ndarray]
    clock: Clock | None

    def __len__(self) -> int:
        return len(self.index)

    @property
    def times(self) -> np.ndarray:
        return np.arange(len(self), dtype=float) if self.clock is None else self.clock.times(self.index)

    def row(self, position: int) -> str:
        """A row as messages name it."""
        return _row(self.index, position)


def _row(index: pd.Index, position: int) -> str:
    label = str(index[position]).removesuffix(" 00:00:00")
    return f"row {position}" + ("" if label == str(position) else f" (at {label})")


def read_data(
    data: Any,
    required: Sequence[str],
    discrete: bool,
    origin: Any = None,
    time_unit: Any = None,
    optional: Iterable[str] = (),
) -> Data:
    """Check a DataFrame, a dict of arrays, one simulated path or, for one required column, a bare series."""
    index, table = _table(data, required)
    for name in required:
        if name not in table:
            raise ValueError(f"The data have no column {name!r}. {choices(name, table)}")
    if not len(index):
        raise ValueError("The data have no rows.")
    names = [*required, *(name for name in optional if name in table)]
    columns = {name: _column(table[name], name, index) for name in names}
    if discrete:
        if origin is not None or time_unit is not None:
            raise ValueError(
                "In discrete time the rows are consecutive steps. Leave out origin and time_unit."
            )
        _check_order(index)
        return Data(index, columns, None)
    index = as_index(index)
    return Data(index, columns, _clock(index, origin, time_unit))


def with_every_step(data: Any, latest: Any = None) -> Any:
    """The times of a simulated path are steps and no mere labels, so those that it skipped are gaps.

    `latest` labels the row that came before these.
    """
    if not (isinstance(data, xr.Dataset) and "seed" in data.attrs and data.sizes.get("time", 0)):
        return data
    times = data["time"].values
    if times.dtype.kind != "i" or (np.diff(times) <= 0).any():
        return data
    first = min(latest + 1, times[0]) if isinstance(latest, int | np.integer) else times[0]
    if times[-1] - first < len(times):
        return data
    require_memory(64.0 * (times[-1] - first), "Record the path at shorter gaps.")
    return data.reindex(time=np.arange(first, times[-1] + 1))


def _numbers_rows(index: pd.Index) -> bool:
    """Whether the index looks like pandas' own, perhaps after rows were dropped, sorted or joined."""
    return index.name is None and index.dtype.kind in "iu"


def _check_order(index: pd.Index) -> None:
    """In discrete time the index only labels the steps, but times out of order mean rows out of order."""
    if index.dtype.kind not in "iufMm" and not isinstance(index, pd.PeriodIndex):
        return
    if index.is_monotonic_increasing and index.is_unique:
        return
    if not _numbers_rows(index):
        raise ValueError(
            f"{_disorder(index)} Sort the rows with sort_index, and merge those of one time. "
            "If they are consecutive steps as they stand, use reset_index(drop=True)."
        )
    warn(f"{_disorder(index)} The rows are taken as consecutive steps in the order given.")


def _table(data: Any, required: Sequence[str]) -> tuple[pd.Index, Mapping[Any, Any]]:
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name=required[0] if len(required) == 1 else data.name)
    if isinstance(data, xr.Dataset):
        data = data.squeeze([name for name, size in data.sizes.items() if size == 1 and name != "time"])
        if set(data.dims) != {"time"}:
            raise ValueError("The data must run along time alone. Choose one path, as in data.isel(path=0).")
        return data.get_index("time"), {name: each.values for name, each in data.items() if each.ndim}
    if isinstance(data, pd.Series) and len(required) == 1:
        return data.index, {required[0]: data}
    if isinstance(data, np.ndarray | list | tuple) and len(required) == 1:
        data = {required[0]: data}
    if isinstance(data, Mapping) and any(isinstance(each, pd.Series) for each in data.values()):
        data = pd.DataFrame(data)
    if isinstance(data, pd.DataFrame):
        index, table = data.index, {name: data[name] for name in data.columns}
    elif isinstance(data, Mapping):
        table = {name: np.atleast_1d(each) for name, each in data.items()}
        lengths = {name: len(each) for name, each in table.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of the data differ in length: {lengths}. Mark gaps with NaN.")
        index = pd.RangeIndex(max(lengths.values(), default=0))
    else:
        raise ValueError(f"data must be a DataFrame or a dict of arrays, not {type(data).__name__}.")
    # No model may use the name, so such a column can only be meant as the clock.
    if "time" in table and _numbers_rows(index):
        index = pd.Index(table["time"], name="time")
    return index, table


def _column(given: Any, name: str, index: pd.Index) -> np.ndarray:
    if given.ndim != 1:
        raise ValueError(f"The column {name!r} must be one series, but has the shape {given.shape}.")
    if isinstance(given.dtype, np.dtype) and given.dtype.kind in "biuf":
        values = np.ascontiguousarray(given, float)
    else:
        series = pd.Series(given).astype(object)
        values = pd.to_numeric(series, errors="coerce").to_numpy(float, na_value=np.nan)
        if (wrong := np.isnan(values) & series.notna().to_numpy()).any():
            row = int(wrong.argmax())
            raise ValueError(
                f"{name!r} is {series.iloc[row]!r} in {_row(index, row)}, which is not a number."
            )
    if (infinite := np.isinf(values)).any():
        raise ValueError(
            f"{name!r} is infinite in {_row(index, int(infinite.argmax()))}. Mark a gap with NaN."
        )
    return values


def as_index(labels: Any) -> pd.Index:
    """Times as numbers, dates or durations."""
    index = labels if isinstance(labels, pd.Index) else pd.Index(labels if np.ndim(labels) else [labels])
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.dtype.kind in "iufMm":
        return index
    try:
        if index.inferred_type in ("integer", "floating", "mixed-integer-float"):
            return index.astype(float)
        return pd.to_datetime(index, format="ISO8601")
    except (TypeError, ValueError):
        raise ValueError(
            f"In continuous time the index holds numbers or dates, but it begins with {index[0]!r}."
        ) from None


def _disorder(index: pd.Index) -> str:
    row = int(np.argmin(index[1:] > index[:-1])) + 1
    relation = "repeats the time of" if index[row] == index[row - 1] else "comes before"
    return f"Times must increase, but {_row(index, row)} {relation} {_row(index, row - 1)}."


def _clock(index: pd.Index, origin: Any, time_unit: Any) -> Clock:
    clock = _calendar(index, origin, time_unit) if index.dtype.kind in "Mm" else _counter(origin, time_unit)
    times = clock.times(index)
    if not np.isfinite(times).all():
        raise ValueError(f"Row {np.isfinite(times).argmin()} has no time. Drop it or fill it in.")
    if not (times[1:] > times[:-1]).all():
        raise ValueError(f"{_disorder(index)} Sort the rows with sort_index, and merge those of one time.")
    if times[0] < 0:
        raise ValueError(
            f"The model starts at {clock.origin}, after {_row(index, 0)}. Give an earlier origin=."
        )
    gap = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else 0.0
    if origin is None and clock.unit is None and times[0] > max(_FAR_FROM_ZERO, _FAR_IN_GAPS * gap):
        raise ValueError(
            f"The first row is at {index[0]}, far from the model's start at time 0. Say which index value is "
            f"time 0, as in origin={index[0]}, or confirm it with origin=0."
        )
    return clock


def _counter(origin: Any, time_unit: Any) -> Clock:
    if time_unit is not None:
        raise ValueError("time_unit is for an index of dates. An index of numbers is in model time already.")
    if origin is not None and not (isinstance(origin, numbers.Real) and np.isfinite(float(origin))):
        raise ValueError(f"origin must be a number, as the index is, not {origin!r}.")
    return Clock(float(origin or 0.0))


def _calendar(index: pd.Index, origin: Any, time_unit: Any) -> Clock:
    if time_unit is None:
        raise ValueError(
            "An index of dates needs time_unit=, the length of one unit of model time, such as 'day'. "
            "origin= says which date is time 0, by default the first."
        )
    unit = _duration(time_unit)
    if index.dtype.kind == "m":
        return Clock(pd.Timedelta(origin or 0), unit)
    try:
        if isinstance(origin, numbers.Real):
            raise TypeError
        start = index[0] if origin is None else pd.Timestamp(origin)
    except (TypeError, ValueError):
        raise ValueError(f"origin must be a date, as the index is, not {origin!r}.") from None
    return Clock(start if start.tz else start.tz_localize(pd.DatetimeIndex(index).tz), unit)


def _duration(unit: Any) -> pd.Timedelta:
    try:
        if isinstance(unit, str):
            name = _SHORT_UNITS.get(unit.removeprefix("1"), unit.lower().removesuffix("s"))
            if name in _DAYS_IN:
                return pd.Timedelta(days=_DAYS_IN[name])
            unit = unit if unit[:1].isdigit() else f"1{unit}"
        if not isinstance(unit, numbers.Real) and (length := pd.Timedelta(unit)) > pd.Timedelta(0):
            return length
    except (TypeError, ValueError):
        pass
    raise ValueError(f"time_unit must be a duration such as 'day', 'year' or '6h', not {unit!r}.")
