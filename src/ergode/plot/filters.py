"""Figures of hidden states and of forecasts."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from ergode.plot import states
from ergode.plot.canvas import ACCENTS, Chart, Panel, bands, clock, describe, entry, legend_on_top, stacked
from ergode.plot.request import Request

_MOST_POINTS_AS_SHAPES = 20_000


def hidden_states(result: xr.Dataset, request: Request) -> Chart:
    """Bands, or a chain's probabilities. A column of data joins the band of its name, or the only one."""
    is_chain, fields = "probability" in result, [str(name) for name in result.data_vars]
    names = [name[:-5] for name in fields if name.endswith("_mean") and f"{name[:-5]}_sd" in fields]
    names = request.choose(["state"] * is_chain + [name for name in names if not is_chain or name != "state"])
    data = _observations(request.option("data"), result)
    homes = {column: column if column in names else None for column in data}
    if len(names) == len(homes) == 1 and not is_chain:
        homes = dict.fromkeys(homes, names[0])
    panels: list[Panel] = []
    for name in names:
        if is_chain and name == "state":
            panels.append(partial(states.courses, array=result["probability"]))
        else:
            seen = data[[column for column, home in homes.items() if home == name]]
            panels.append(partial(_band, result=result, name=name, seen=seen, first=not panels))
    apart = [partial(_points, seen=data[[column]]) for column, home in homes.items() if home is None]
    return stacked(panels + apart)


def _observations(data: Any, result: xr.Dataset) -> pd.DataFrame:
    if data is None:
        return pd.DataFrame()
    if isinstance(data, xr.Dataset | xr.DataArray):
        data = (data.isel(path=0, drop=True) if "path" in data.dims else data).to_pandas()
    table = pd.DataFrame(data).rename(columns={0: "data"})
    table = table.set_index("time") if "time" in table.columns else table
    times = result.get_index("time")
    if "level" in result.attrs:  # A forecast, which has other times.
        _require_earlier(table.index, times)
    elif len(table) == len(times):
        table = table.set_axis(times)
    return table.select_dtypes("number").astype(float)


def _require_earlier(rows: pd.Index, times: pd.Index) -> None:
    is_alike = pd.api.types.is_numeric_dtype(rows) == pd.api.types.is_numeric_dtype(times)
    if not is_alike or rows.max() > times.max():
        raise ValueError(
            f"The data end at {rows.max()} and the forecast at {times.max()}, so they share no axis. "
            "Forecast at times that continue the data's index."
        )


def _points(ax: Axes, seen: pd.DataFrame) -> None:
    for column in seen:
        series = xr.DataArray(seen[column].to_numpy(), {"time": seen.index.rename("time")})
        size = 4 if len(seen) < 300 else 2
        ax.plot(
            clock(ax, series),
            series,
            ".",
            color=ACCENTS[0],
            markersize=size,
            label=entry(column),
            rasterized=len(seen) > _MOST_POINTS_AS_SHAPES,
        )
        describe(ax, y=column)


def _band(ax: Axes, result: xr.Dataset, name: str, seen: pd.DataFrame, first: bool) -> None:
    mean, sd = result[f"{name}_mean"].values, result[f"{name}_sd"].values
    ranges = {"two sd": (mean - 2 * sd, mean + 2 * sd)}
    if f"{name}_low" in result:
        share = f"{100 * result.attrs['level']:g}% interval" if "level" in result.attrs else "interval"
        ranges = {share: (result[f"{name}_low"].values, result[f"{name}_high"].values)}
    elif f"{name}_quantile" in result and result.sizes["quantile"] > 1:
        ends = result[f"{name}_quantile"].sortby("quantile").isel(quantile=[0, -1]).transpose("quantile", ...)
        low, high = 100 * np.asarray(ends["quantile"])
        ranges = {f"{low:g}% to {high:g}%": tuple(ends.values)}
    _points(ax, seen)
    bands(ax, clock(ax, result), mean, "mean", ranges)
    describe(ax, y=name)
    if first or not seen.empty:
        legend_on_top(ax)
