"""Read results, pandas objects and arrays as series with a clock, and label what is computed from them."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ergode.checks import positive_number
from ergode.errors import warn
from ergode.results import dataset

_CLOCKS = ("time", "draw")
_REPEATS = ("path", "chain")
_ARRAY_DIMS = {1: ("time",), 2: ("path", "time"), 3: ("path", "time", "axis")}
_NUMERIC = "biuf"


def even_step(times: np.ndarray, remedy: str) -> float:
    """The spacing of evenly spaced times, which may have been rounded to a hundredth of it."""
    step = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else 1.0
    if abs(times - times[0] - step * np.arange(len(times))).max() > step / 100:
        gaps = np.diff(times)
        raise ValueError(
            f"The times must be evenly spaced, but their spacing runs from {gaps.min():g} to {gaps.max():g}. "
            + remedy
        )
    return float(step)


@dataclass(frozen=True)
class Series:
    """One variable, with `values` of shape (cases, paths, points). Cases are analysed apart."""

    name: str
    array: xr.DataArray
    cases: tuple[Any, ...]
    repeats: tuple[Any, ...]
    clock: Any
    values: np.ndarray
    dt: float | None
    has_gaps: bool

    def times(self) -> np.ndarray:
        """Time since the first point; in days, where the labels are dates."""
        if self.dt is not None or self.clock not in self.array.coords:
            return np.arange(float(self.values.shape[-1])) * (self.dt or 1.0)
        labels = self.array.get_index(self.clock)
        if labels.dtype.kind in "mM":
            times = np.asarray((labels - labels[0]) / pd.Timedelta(days=1))
        elif labels.dtype.kind in _NUMERIC:
            times = np.asarray(labels - labels[0], float)
        else:
            raise ValueError(f"{self.name} is labelled by {labels[0]!r} and the like, not by times. Give dt.")
        if not (np.diff(times) > 0).all():
            raise ValueError(f"The times of {self.name} must increase. Sort it by time, or give dt.")
        return times

    def step(self) -> float:
        if self.dt is not None or self.clock not in self.array.coords:
            return self.dt or 1.0
        return even_step(self.times(), "Fill the missing times with NaN, or give dt to treat them as even.")

    def require_points(self, fewest: int, purpose: str) -> None:
        missing = np.isnan(self.values).sum(axis=(1, 2)).max() if self.has_gaps else 0
        points = min(self.values.shape[-1], self.values[0].size - missing)
        if points < fewest:
            layout = " An array is read as (path, time)." if self.values.shape[1] > points else ""
            raise ValueError(
                f"{self.name} is too short for {purpose}: it has {points} points, and needs at least "
                f"{fewest}. Record a longer series.{layout}"
            )

    def require_no_gaps(self, purpose: str) -> None:
        if self.has_gaps:
            raise ValueError(
                f"{self.name} has gaps (NaN), which {purpose} cannot bridge. Use a stretch without gaps, or "
                "autocovariance, which skips them."
            )

    def label(self, fields: Mapping[str, Any], dims: tuple[Any, ...] = (), **coords: Any) -> xr.Dataset:
        """Each field holds one result for each case, along `dims`."""
        dims = self.cases + dims
        shape = [len(coords[dim]) if dim in coords else self.array.sizes[dim] for dim in dims]
        own = self.array.coords.variables
        kept = {name: coord for name, coord in own.items() if set(coord.dims) <= set(dims)}
        variables = {name: (dims, np.reshape(field, shape)) for name, field in fields.items()}
        return dataset(variables, kept | coords, {})


def analyse(
    data: Any, compute: Callable[[Series], xr.Dataset], dt: float | None = None, until_stopped: bool = False
) -> xr.Dataset:
    """Apply `compute` to each variable. Fields from a table of variables take their names as a prefix."""
    dt = None if dt is None else positive_number(dt, "dt")
    data = _as_xarray(data)
    if isinstance(data, xr.DataArray):
        return compute(_series(data, dt))
    names = [
        name for name, each in data.items() if set(each.dims) & set(_CLOCKS) and each.dtype.kind in _NUMERIC
    ]
    if not names:
        raise ValueError("The data has no numeric variable along 'time' or 'draw'. Pass one variable of it.")
    results = []
    for name in names:
        array = data[name]
        if until_stopped and "stop_time" in data:
            array = array.where(~(array["time"].shift(time=1) >= data["stop_time"])).rename(name)
        result = compute(_series(array, dt))
        results.append(result.rename({field: f"{name}_{field}" for field in [*result, *_unlabelled(result)]}))
    return xr.merge(results, join="outer", compat="override")


def _unlabelled(result: xr.Dataset) -> list[str]:
    """The list of jumps has a different length for each variable, so each needs its own dimension."""
    return ["jump"] if "jump" in result.dims else []


def _as_xarray(data: Any) -> xr.DataArray | xr.Dataset:
    if isinstance(data, xr.DataTree):
        return (data["posterior"] if "posterior" in data.children else data).to_dataset()
    if isinstance(data, xr.DataArray | xr.Dataset):
        return data
    if isinstance(data, pd.Series | pd.DataFrame):
        return _from_pandas(data)
    if isinstance(data, Mapping):
        return xr.Dataset({name: _as_xarray(each) for name, each in data.items()})
    try:
        values = np.ma.filled(data.astype(float), np.nan) if np.ma.isMaskedArray(data) else np.asarray(data)
    except ValueError:
        raise ValueError("The paths differ in length. Pad the shorter ones with NaN.") from None
    if values.ndim not in _ARRAY_DIMS:
        raise ValueError(
            f"An array must have the shape (time,), (path, time) or (path, time, axis), not {values.shape}."
        )
    if values.dtype == object and all(each is None or isinstance(each, numbers.Real) for each in values.flat):
        values = values.astype(float)
    if values.ndim == 2 and values.dtype.kind in _NUMERIC and _runs_downward(values):
        warn(
            f"An array of shape {values.shape} is read as (path, time), but each row of this one resembles "
            "the last. If time runs down it, pass data.T, or data[None] for one path with several "
            "components. If the rows are paths, name the dimensions in a DataArray."
        )
    return xr.DataArray(values, dims=_ARRAY_DIMS[values.ndim])


def _runs_downward(values: np.ndarray) -> bool:
    """Whether a tall array's rows are far too alike from one to the next to be independent paths."""
    column = values[np.isfinite(values[:, -1]), -1].astype(float)
    if len(column) <= max(values.shape[1], 50) or not np.ptp(column):
        return False
    alike = (column > np.median(column)) - np.mean(column > np.median(column))
    # Rare values that happen to be neighbours prove nothing.
    return alike @ alike > 12 and alike[1:] @ alike[:-1] > 7 * (alike @ alike) / np.sqrt(len(column))


def _from_pandas(data: Any) -> xr.DataArray | xr.Dataset:
    if isinstance(data, pd.DataFrame):
        known = {name: str(name).strip().lower() for name in data.columns}
        data = data.rename(
            columns={old: new for old, new in known.items() if new in {"time", "path"} - set(known)}
        )
        if set(_CLOCKS) & set(data.columns):
            data = data.set_index([name for name in _REPEATS + _CLOCKS if name in data.columns])
        data = data.select_dtypes(["number", "bool", "boolean"], exclude="timedelta").astype(float)
    elif pd.api.types.is_numeric_dtype(data):
        data = data.astype(float)
    if data.index.nlevels > 1:
        return data.to_xarray()
    time = {"time": data.index.rename("time")}
    if isinstance(data, pd.Series):
        return xr.DataArray(data.to_numpy(), time, name=data.name)
    return xr.Dataset({str(name): ("time", column.to_numpy()) for name, column in data.items()}, time)


def _series(array: xr.DataArray, dt: float | None) -> Series:
    name = "The series" if array.name is None else f"The series {array.name!r}"
    if array.dtype.kind not in _NUMERIC:
        raise ValueError(f"{name} must hold real numbers. Turn labels into numbers, as in data == 'heads'.")
    if not array.ndim or not array.size:
        raise ValueError(f"{name} is too short for any statistic: its shape is {array.shape}.")
    clock = next((dim for dim in _CLOCKS if dim in array.dims), array.dims[-1])
    repeats = tuple(dim for dim in array.dims if dim in _REPEATS and dim != clock)
    # Components come last among the cases, where a displacement can gather them.
    others = [dim for dim in array.dims if dim != clock and dim not in repeats]
    cases = tuple(sorted(others, key=lambda dim: dim == "axis"))
    values = np.ascontiguousarray(array.variable.transpose(*cases, *repeats, clock).values, float)
    has_gaps = not np.isfinite(values).all()
    if has_gaps and np.isinf(values).any():
        raise ValueError(f"{name} holds an infinite value. Replace it with NaN to treat it as a gap.")
    count = int(np.prod(values.shape[: len(cases)]))
    return Series(
        name, array, cases, repeats, clock, values.reshape(count, -1, values.shape[-1]), dt, has_gaps
    )
