"""Turn a state-space model's data, and the times that it is asked about, into rows."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from ergode.api.data import Data, as_index, read_data, with_every_step
from ergode.checks import increasing_times
from ergode.engine.runner import require_memory
from ergode.errors import warn
from ergode.filtering.observations import Observations, Rows

if TYPE_CHECKING:
    from ergode.api.state_space import StateSpace


def data_rows(
    space: "StateSpace", data: Any, origin: Any, time_unit: Any, after: xr.Dataset | None = None
) -> tuple[Rows, Data]:
    observations, discrete = space._observations, space._in_steps
    earlier, last = 0, 0.0
    if after is not None:
        if not isinstance(after, xr.Dataset) or "rows" not in after.attrs:
            raise ValueError("after must be the result of an earlier call of filter.")
        if after["log_likelihood"] == -np.inf:
            raise ValueError("The earlier filter stopped at an impossible row, so it cannot be continued.")
        earlier, last = int(after.attrs["rows"]), float(after.attrs["last_time"])
        origin, time_unit = after.attrs.get("origin"), after.attrs.get("time_unit")
    whole = with_every_step(data, -1 if after is None else after["time"].values[-1]) if discrete else data
    # Nothing has been counted by step 0, so that one may be missing.
    if whole is not data and space.reset and np.setdiff1d(whole["time"], data["time"]).any():
        raise ValueError(
            "These data skip steps, so they count over several, but a filter resets after each step. "
            "Simulate every step, or make one step of the model as long as a row."
        )
    table = read_data(whole, [*observations.names, *observations.covariates], discrete, origin, time_unit)
    times = table.times + earlier if discrete and earlier else table.times
    if earlier and times[0] <= last:
        raise ValueError(
            f"The earlier filter ended at t = {last:g}, but {table.row(0)} is no later. Pass only new rows."
        )
    space._parameters.knots(last, float(times[-1]))
    return Rows(times, table.columns, table.row, last, earlier), table


def progress(table: Data, rows: Rows) -> dict[str, Any]:
    """The attributes from which `data_rows` continues."""
    attrs: dict[str, Any] = {"rows": rows.earlier + len(rows), "last_time": float(rows.times[-1])}
    if table.clock is not None and table.clock.unit is not None:
        return attrs | {"origin": str(table.clock.origin), "time_unit": f"{table.clock.unit.value}ns"}
    return attrs if table.clock is None else attrs | {"origin": table.clock.origin}


def at_given_rows(result: xr.Dataset, data: Any) -> xr.Dataset:
    """Without the steps that a simulated path skipped."""
    is_longer = isinstance(data, xr.Dataset) and data.sizes["time"] < result.sizes["time"]
    return result.sel(time=data["time"].values) if is_longer else result


def unseen_rows(
    observations: Observations,
    times: np.ndarray,
    covariates: Any,
    wanted: Any = slice(None),
    origin: float = 0.0,
    earlier: int = 0,
) -> Rows:
    """Rows without data. The covariates belong to the `wanted` ones."""
    columns = {name: np.full(len(times), np.nan) for name in (*observations.names, *observations.covariates)}
    if observations.covariates:
        count = len(times[wanted])
        given = None if covariates is None else read_data(covariates, observations.covariates, discrete=True)
        if given is None or len(given) != count:
            raise ValueError(
                f"Pass covariates= with {', '.join(observations.covariates)} for each of the {count} times."
            )
        for name, values in given.columns.items():
            columns[name][wanted] = values
    return Rows(times, columns, lambda row: f"the row for t = {times[row]:g}", origin, earlier)


def future_rows(
    observations: Observations, table: Data, times: Any, covariates: Any
) -> tuple[Rows, np.ndarray, pd.Index]:
    """The rows to go through, the positions of those asked for, and their labels."""
    index, last = as_index(times), float(table.times[-1])
    ahead = increasing_times(_model_times(table, index))
    if ahead[0] <= last:
        raise ValueError(
            f"A forecast is for times after the last row, at t = {last:g}, but the first is {ahead[0]:g}. "
            "Times count from the model's time 0."
        )
    wanted = np.arange(len(ahead))
    if table.clock is None:
        if (np.abs(ahead - np.rint(ahead)) > 1e-6).any():
            raise ValueError("In discrete time, a forecast is for whole steps.")
        require_memory(64 * (ahead[-1] - last), "Forecast fewer steps ahead.")
        # Every step is a row, so that `reset` acts as it does in the data.
        wanted, ahead = np.rint(ahead - last - 1).astype(int), np.arange(last + 1, np.rint(ahead[-1]) + 1)
    return unseen_rows(observations, ahead, covariates, wanted, last, len(table)), wanted, index


def _model_times(table: Data, index: pd.Index) -> Any:
    known, dated = table.index, index.dtype.kind in "Mm"
    if dated and table.clock is not None and table.clock.unit is not None:
        return table.clock.times(index)
    if dated:
        return _steps_to(known, index)
    if known.dtype.kind not in "iuf" or not len(index) or len(known) < 2:
        return index
    if not (index[0] > known[-1] and _continues_labels(table, index[0])):
        return index
    if table.clock is not None:
        return table.clock.times(index)
    gaps = np.diff(known)
    if not np.allclose(gaps, gaps[0]):
        raise ValueError(f"The index is uneven, so count the times in steps: the next is {len(known)}.")
    return (index - known[0]) / gaps.mean()


def _continues_labels(table: Data, first: float) -> bool:
    """Whether a time beyond the last label, such as a year, is a label itself and not a model time."""
    known, last = table.index, table.times[-1]
    gap = 1.0 if table.clock is not None else (known[-1] - known[0]) / last
    if gap <= 0:
        return False
    as_label, as_time = (first - known[-1]) / gap, first - last
    if as_time <= 0 or as_time > 3 * as_label or known[-1] > 3 * last:
        return True
    if table.clock is None and as_label != as_time:
        warn(
            f"Times count from 0, so t = {first:g} is {as_time:g} steps after the last row, although that is "
            f"labelled {known[-1]:g}. The next step is t = {last + 1:g}."
        )
    return False


def _steps_to(known: pd.Index, dates: pd.Index) -> np.ndarray:
    known = known.to_timestamp() if isinstance(known, pd.PeriodIndex) else known
    if isinstance(known, pd.DatetimeIndex) and (
        frequency := known.freq or pd.DatetimeIndex(known, freq="infer").freq
    ):
        steps = pd.date_range(known[0], dates.max(), freq=frequency).get_indexer(dates)
        if (steps >= 0).all():
            return steps
    raise ValueError(
        "These dates do not continue the data's index. Give the times as numbers, counted from time 0."
    )
