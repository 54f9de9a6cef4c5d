"""Figures of estimates and of fits."""

from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from ergode.api.fit import Fit
from ergode.plot import diagrams, histograms
from ergode.plot.canvas import (
    ACCENTS,
    BAND,
    GREY,
    INK,
    Chart,
    Panel,
    abreast,
    describe,
    legend_on_top,
    name_ticks,
    words,
)
from ergode.plot.request import Request
from ergode.results import Estimate, with_error

_MOST_POINTS, _MOST_INTERVALS = 20_000, 30


def estimate(result: Estimate, _request: Request) -> Chart:
    """The accepted and rejected points, if they were kept, and each component's course."""
    panels: list[Panel] = [] if result.points is None else [partial(_points, points=result.points)]
    history = result.history
    values, errors = (histograms.entries(history[[name]], ("evaluations",)) for name in ("value", "stderr"))
    for (name, value), error in zip(values.items(), errors.values(), strict=True):
        panels.append(
            partial(_course, counts=history["evaluations"].values, value=value, error=error, name=name)
        )
    return abreast(panels)


def _course(ax: Axes, counts: np.ndarray, value: np.ndarray, error: np.ndarray, name: str) -> None:
    reach = np.where(np.isfinite(error), 2 * error, np.nan)
    ax.axhline(value[-1], color=GREY, linewidth=0.8)
    ax.errorbar(counts, value, reach, fmt="o", color=INK, ecolor=BAND, markersize=4, capsize=3)
    if counts.min() > 0:
        ax.set(xscale="log", xlim=(counts.min() / 4, counts.max() * 4))
    describe(ax, "evaluations", f"{name}, with two standard errors", with_error(value[-1], error[-1]))


def _points(ax: Axes, points: xr.Dataset) -> None:
    points = points.isel(point=slice(_MOST_POINTS))
    named = histograms.entries(points.drop_vars("accepted"), ("point",))
    (across, x), (up, y) = list(named.items())[:2]
    accepted = points["accepted"].values.astype(bool)
    size = float(np.clip(150 / np.sqrt(len(x) + 1), 1.5, 6))
    for label, chosen, colour in (("accepted", accepted, BAND), ("rejected", ~accepted, ACCENTS[0])):
        if chosen.any():
            ax.plot(x[chosen], y[chosen], ".", color=colour, markersize=size, label=label, rasterized=True)
    if not up.startswith("integrand") and np.ptp(y) / 3 < np.ptp(x) < 3 * np.ptp(y):
        ax.set_aspect("equal")
    describe(ax, across, up)
    legend_on_top(ax, markerscale=8 / size)


def fit(result: Fit, request: Request) -> Chart:
    """Each estimate with its interval, after the diagram of a chain."""
    level = result.attrs.get("level", 0.95)
    if not diagrams.is_chain(result.model):
        table = result.params.loc[request.choose(result.params.index.tolist())]
        height = 1.2 + 0.3 * min(len(table), _MOST_INTERVALS)
        return Chart([partial(_intervals, table=table, level=level)], panel_size=(6.4, height))
    panels = [diagrams.panel(result.model)]
    if len(result.model.states) <= _MOST_INTERVALS and 0 < len(result.params) <= _MOST_INTERVALS:
        panels.append(partial(_intervals, table=result.params, level=level))
    return Chart(panels, 2, (5.4, 4.6 if len(result.model.states) > 2 else 2.6))


def _bars(ax: Axes, ends: np.ndarray) -> None:
    """One that has no end runs to the edge, where an arrow points on."""
    ax.update_datalim([(each, 0) for each in ends[np.isfinite(ends)]], updatey=False)
    ax.autoscale_view()
    limits = ax.set_xlim(ax.get_xlim())
    ax.hlines(range(len(ends)), *np.clip(ends, *limits).T, color=BAND, linewidth=2.5, zorder=1)
    for limit, is_endless, marker in zip(limits, np.isinf(ends).T, "<>", strict=True):
        if len(rows := np.flatnonzero(is_endless)):
            ax.plot(np.full(len(rows), limit), rows, marker, color=BAND, clip_on=False)


def _intervals(ax: Axes, table: pd.DataFrame, level: float) -> None:
    if len(table) > _MOST_INTERVALS:
        describe(ax, title=f"The first {_MOST_INTERVALS} of {len(table):,} estimates")
    table = table.iloc[:_MOST_INTERVALS]
    rows, is_transition = np.arange(len(table)), table.index.nlevels == 2
    ax.plot(table["estimate"], rows, "o", color=INK, markersize=5)
    for row, value, error in zip(rows, table["estimate"], table["stderr"], strict=True):
        text = with_error(value, error) if error > 0 else f"{value:.4g}"
        ax.annotate(text, (1.02, row), xycoords=("axes fraction", "data"), va="center", size="small")
    # Each end is shortened by itself, or a long start would hide where a transition leads.
    names = [" → ".join(words(end, 16) for end in each) if is_transition else each for each in table.index]
    name_ticks(ax.yaxis, names)
    smallest = table[["low", "estimate"]].min(axis=None)
    if smallest > 0 and table["estimate"].max() > 50 * table["estimate"].min():
        ax.set_xscale("log")
    _bars(ax, table[["low", "high"]].to_numpy())
    ax.set_ylim(len(table) - 0.4, -0.6)
    ax.grid(axis="y", color="#e8eaee")
    ax.set_axisbelow(True)
    describe(ax, x=f"estimate, with its {100 * level:g}% interval")
