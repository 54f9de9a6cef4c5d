"""Figures of anything that is counted by a chain's states, or by other labels."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from ergode.plot.canvas import (
    ACCENTS,
    BAND,
    Chart,
    clock,
    curve,
    describe,
    entry,
    legend_on_top,
    name_ticks,
    spaced,
)
from ergode.plot.request import Request

_MOST_BARS, _MOST_LINES, _MOST_ROWS = 20, 10, 1000
# Shades stop at the states that never reach this share of the peak of a spread-out law.
_FAINTEST = 1e-3
_MOST_PATHS_SHOWN, _MOST_PATHS_COUNTED = 4, 20_000


def _bar_chart(values: pd.Series, name: Any) -> Chart:
    height = 1.2 + 0.22 * len(values) if len(values) <= _MOST_BARS else 4.6
    return Chart([partial(bars, values=values, name=name)], panel_size=(6.4, height))


def ranking(scores: pd.Series, _request: Request) -> Chart:
    if scores.empty or not pd.api.types.is_numeric_dtype(scores):
        raise ValueError("A Series is drawn as a ranking, so it must hold numbers.")
    return _bar_chart(
        scores.astype(float).sort_values(ascending=False, kind="stable"), scores.name or "score"
    )


def bars(ax: Axes, values: pd.Series, name: Any) -> None:
    """A bar for each label. Of many, the largest; but numbered states in order keep their axis."""
    labels = values.index
    if len(values) > _MOST_BARS:
        if pd.api.types.is_numeric_dtype(labels) and labels.is_monotonic_increasing and name != "pagerank":
            ax.plot(labels, values, color=BAND, drawstyle="steps-mid")
            ax.set_ylim(bottom=min(0, values.min()))
            describe(ax, "state", name)
            return
        describe(ax, title=f"The largest {_MOST_BARS} of {len(values):,}")
        values = values.nlargest(_MOST_BARS)
    drawn = ax.barh(np.arange(len(values)), values.where(np.isfinite(values), 0), color=BAND)
    ax.bar_label(drawn, [f"{value:.3g}" for value in values], padding=3, fontsize="small")
    name_ticks(ax.yaxis, values.index)
    ax.set_ylim(len(values) - 0.4, -0.6)
    ax.margins(x=0.12)
    describe(ax, x=name)


def by_state(array: xr.DataArray, _request: Request) -> Chart:
    array = array.squeeze([name for name in array.dims if name != "state" and array.sizes[name] == 1])
    if array.ndim == 1:
        return _bar_chart(array.to_series(), array.name)
    if array.ndim > 2:
        raise ValueError(f"Select along one of the dimensions {array.dims} first.")
    return Chart([partial(courses if "time" in array.dims else _table, array=array)])


def occupancy(result: xr.Dataset, request: Request) -> Chart:
    return by_state(result["occupancy"], request)


def time_spent(result: xr.Dataset, request: Request) -> Chart:
    spent = result["time_spent"]
    return by_state(
        (spent.mean("path") if "path" in spent.dims else spent).rename("mean time spent"), request
    )


def absorption(result: xr.Dataset, _request: Request) -> Chart:
    waits = partial(bars, values=result["mean_time"].to_series(), name="mean time to absorption")
    ends = [partial(_table, array=result["probability"])] if result.sizes["end"] > 1 else []
    return Chart([*ends, waits], 2, (5.0, 4.0))


def courses(ax: Axes, array: xr.DataArray) -> None:
    """Each state's probability over time: lines for a few states, and shades for many."""
    array = array.transpose("time", "state")
    times, labels = clock(ax, array), array.get_index("state")
    if len(labels) <= _MOST_LINES:
        marker = "o" if len(times) <= 30 else ""
        for label, values in zip(labels, array.values.T, strict=True):
            curve(ax, times, values, marker=marker, markersize=3.5, linewidth=1.4, label=entry(label))
        ax.update_datalim([(0, 0)], updatex=False)
        describe(ax, y=array.name)
        legend_on_top(ax)
        if ax.get_ylim()[1] > 1 >= array.max().round(6):  # The room for the legend is no probability.
            ax.set_yticks([tick for tick in ax.get_yticks() if 0 <= round(tick, 6) <= 1])
        return
    rows = spaced(len(times), _MOST_ROWS)
    peaks = np.nan_to_num(array.values[rows]).max(axis=0)
    reached = np.flatnonzero(peaks >= _FAINTEST * peaks.max() / len(labels) ** 0.5)
    array = array.isel(state=slice(max(reached[0] - 1, 0), reached[-1] + 2))
    labels = array.get_index("state")
    group = -(-len(labels) // _MOST_ROWS)
    firsts = np.arange(0, len(labels), group)
    shades = np.add.reduceat(array.values[rows], firsts, axis=1)
    # A start in one state would otherwise leave all later times pale.
    top = np.nanquantile(shades.max(axis=1), 0.9)
    mesh = ax.pcolormesh(times[rows], firsts, shades.T, cmap="Blues", vmin=0, vmax=top, rasterized=True)
    name = f"{array.name}" + f", by {group:,} states" * (group > 1)
    ax.figure.colorbar(mesh, ax=ax, label=name, extend="max")
    name_ticks(ax.yaxis, labels, most=15)
    describe(ax, y="state")


def _table(ax: Axes, array: xr.DataArray) -> None:
    array = array.transpose("state", ...)
    across = array.dims[1]
    image = ax.imshow(array.values, cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=str(array.name))
    name_ticks(ax.xaxis, array.get_index(across), most=15)
    name_ticks(ax.yaxis, array.get_index("state"), most=20)
    describe(ax, across, "state")


def _positions(values: np.ndarray, labels: list[Any]) -> np.ndarray:
    if values.dtype.kind in "iu":
        return values
    return pd.Index(labels, tupleize_cols=False).get_indexer(values.ravel()).reshape(values.shape)


def shares(values: xr.DataArray, labels: list[Any]) -> np.ndarray:
    """From states `(path, time)`, the share of paths in each, `(time, state)`."""
    positions = _positions(values[:_MOST_PATHS_COUNTED].values, labels)
    return np.array([np.bincount(column, minlength=len(labels)) for column in positions.T]) / len(positions)


def visits(ax: Axes, values: xr.DataArray, labels: list[Any]) -> None:
    """A few paths themselves, or the shares of many."""
    if len(values) >= 100:
        values = values.isel(time=spaced(values.sizes["time"], _MOST_ROWS))
        coordinates = {"time": values["time"], "state": pd.Index(labels, tupleize_cols=False)}
        courses(ax, xr.DataArray(shares(values, labels), coordinates, ("time", "state"), "share of paths"))
        return
    times, paths = clock(ax, values), _positions(values[:_MOST_PATHS_SHOWN].values, labels)
    for number, (path, colour) in enumerate(zip(paths, ACCENTS, strict=False)):
        apart = 0.05 * (number - (len(paths) - 1) / 2)  # Paths in one state would hide each other.
        curve(ax, times, path + apart, color=colour, linewidth=1, drawstyle="steps-post")
    name_ticks(ax.yaxis, labels, most=15)
    describe(ax, y="state")
