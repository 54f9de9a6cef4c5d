"""Figures of simulated paths."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes

from ergode.plot import histograms, states
from ergode.plot.canvas import (
    ACCENTS,
    Chart,
    Panel,
    abreast,
    bands,
    clock,
    curve,
    describe,
    entry,
    legend_on_top,
    quantiles,
    spaced,
    stacked,
)
from ergode.plot.request import Request

# The bands of more paths or times than these look no different.
_MOST_PATHS_IN_BANDS, _MOST_TIMES_IN_BANDS = 20_000, 1000
_FEWEST_PATHS_IN_BANDS, _MOST_SETS = 20, 8


def simulation(result: xr.Dataset, request: Request) -> Chart:
    """A fan chart for each variable or, at a single time, a histogram."""
    if result.sizes.get("time", 1) == 1 and "path" in result.dims and "set" not in result.dims:
        return _at_one_time(result, request)
    fields = {str(name): each for name, each in result.items() if "time" in each.dims}
    summarised = [name[:-5] for name in fields if name.endswith("_mean") and f"{name[:-5]}_sd" in fields]
    is_summary = bool(summarised) and "path" not in result.dims
    panels: list[Panel] = []
    for name in request.choose(summarised if is_summary else list(fields)):
        values = fields[f"{name}_mean" if is_summary else name]
        if extra := {*values.dims} - {"set", "path", "time"}:
            raise ValueError(f"{name} has the further dimension {extra.pop()!r}. Select along it first.")
        if "set" in values.dims:
            panels.append(partial(_sweep, values=values, name=name, first=not panels))
        elif is_summary:
            panels.append(partial(_summary, result=result, name=name, first=not panels))
        elif labels := _labels(result, name):
            panels.append(partial(states.visits, values=_by_path(values), labels=labels))
        else:
            panels.append(partial(_fan, values=_by_path(values), first=not panels))
    return stacked(panels)


def _by_path(values: xr.DataArray) -> xr.DataArray:
    return (values if "path" in values.dims else values.expand_dims("path")).transpose("path", "time")


def _labels(result: xr.Dataset, name: str) -> list[Any]:
    """The states of a chain, if that is what the variable holds."""
    values = result[name]
    if values.dtype.kind in "OUT":
        return pd.unique(values.values.ravel()).tolist()
    if name == "state" and "states" in result.attrs:
        return list(result.attrs["states"])
    is_chain = name == "state" and result.attrs.get("method") == "alias"
    return (
        list(range(last + 1)) if is_chain and values.min() >= 0 and (last := int(values.max())) < 12 else []
    )


def _at_one_time(result: xr.Dataset, request: Request) -> Chart:
    last = result.squeeze("time") if "time" in result.dims else result
    if "state" in last and (labels := _labels(last, "state")):
        shares = states.shares(last["state"].expand_dims(row=1, axis=1), labels)[0]
        return Chart(
            [partial(states.bars, values=pd.Series(shares, pd.Index(labels)), name="share of paths")]
        )
    named = histograms.entries(last, ("path",))
    if "stop_time" in named:  # With `until`, the time of stopping is what was asked for.
        named = {"stop_time": named["stop_time"], **named}
    return abreast(histograms.panels(named, request, last["time"].item() if "time" in last.coords else None))


def _fan(ax: Axes, values: xr.DataArray, first: bool) -> None:
    times, has_bands = clock(ax, values), len(values) >= _FEWEST_PATHS_IN_BANDS
    paths = values[: 3 if has_bands else None].values  # A store is read no further than it is drawn.
    if has_bands:
        kept = spaced(len(times), _MOST_TIMES_IN_BANDS)
        sample = values[:_MOST_PATHS_IN_BANDS, kept if len(kept) < len(times) else slice(None)].values
        columns = (np.sort(each.astype(float, copy=False)) for each in sample.T)
        levels = np.transpose([quantiles(each, (0.05, 0.25, 0.5, 0.75, 0.95)) for each in columns])
        ranges = {"90% of paths": (levels[0], levels[4]), "50%": (levels[1], levels[3])}
        bands(ax, times[kept], levels[2], "median", ranges)
    style = "steps-post" if paths.dtype.kind in "biu" else "default"
    for number, path in enumerate(paths):
        label = "single paths" if has_bands and number == 0 else None
        colour, marker = ACCENTS[number % len(ACCENTS)], "o" if len(times) == 1 else ""
        curve(ax, times, path, color=colour, linewidth=0.8, drawstyle=style, marker=marker, label=label)
    ax.locator_params(axis="y", integer=paths.dtype.kind in "biu")
    describe(ax, y=values.name)
    if first:
        legend_on_top(ax)


def _summary(ax: Axes, result: xr.Dataset, name: str, first: bool) -> None:
    mean, sd = result[f"{name}_mean"].values, result[f"{name}_sd"].values
    ranges = {"two sd": (mean - 2 * sd, mean + 2 * sd), "one sd": (mean - sd, mean + sd)}
    bands(ax, clock(ax, result), mean, "mean", ranges)
    describe(ax, y=name)
    if first:
        legend_on_top(ax)


def _sweep(ax: Axes, values: xr.DataArray, name: str, first: bool) -> None:
    means = (values.mean("path") if "path" in values.dims else values).transpose("set", "time")
    swept = [each for each, coordinate in means.coords.items() if coordinate.dims == ("set",)]
    swept = [each for each in swept if each != "set"] or ["set"]
    times, named = clock(ax, means), spaced(len(means), _MOST_SETS)
    for number, colour in enumerate(colormaps["viridis"](np.linspace(0, 0.9, len(means)))):
        settings = ((each, means[each].values[number]) for each in swept)
        label = ", ".join(f"{k} = {v:.4g}" if isinstance(v, float) else f"{k} = {v}" for k, v in settings)
        marker = "o" if len(times) == 1 else ""
        label = entry(label) if number in named else "_"
        ax.plot(times, means.values[number], color=colour, marker=marker, label=label)
    describe(ax, y=f"mean of {name}")
    if first:
        legend_on_top(ax)


def events(log: xr.Dataset, request: Request) -> Chart:
    """The first few paths, from their first jumps on."""

    def draw(ax: Axes, name: str) -> None:
        for number, colour in zip(np.unique(log["path"]), ACCENTS, strict=False):
            own = log.isel(event=log["path"].values == number)
            style = "." if name == "jump" else ".-" if log.sizes["event"] < 100 else "-"
            curve(
                ax,
                own["time"].values,
                own[name].values,
                style,
                color=colour,
                linewidth=0.8,
                drawstyle="steps-post",
            )
        ax.locator_params(axis="y", integer=log[name].dtype.kind == "i")
        describe(ax, "time", name)

    names = [str(name) for name in log.data_vars if name not in ("path", "time", "jump")]
    return stacked([partial(draw, name=name) for name in request.choose(names or ["jump"])])
