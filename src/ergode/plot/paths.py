"""Figures of simulated paths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_MOST_PANELS = 6
_PATHS_SHOWN = 4
# The bands of more paths than this look no different.
_MOST_PATHS_IN_BANDS = 50_000
_BAND = "#3b75af"
_PATH_COLOURS = ("#d1603d", "#3a9970", "#8e5ea2", "#c9a227")


def fan_chart(result: xr.Dataset, axes: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """A panel for each variable: its central 50% and 90% over time, its median and a few paths.

    For a summary, the mean and one and two standard deviations.
    """
    summary = "path" not in result.dims
    names = [str(name) for name, variable in result.items() if "time" in variable.dims]
    if summary:
        names = [name.removesuffix("_mean") for name in names if name.endswith("_mean")]
    if axes is None:
        panels = min(len(names), _MOST_PANELS)
        figure = Figure(figsize=(7.5, 1.6 + 2.1 * panels), layout="constrained")
        axes = list(figure.subplots(panels, sharex=True, squeeze=False)[:, 0])
        if len(names) > panels:
            figure.suptitle(f"The first {panels} of {len(names)} variables")
    for name, panel in zip(names, axes, strict=False):
        (_draw_summary if summary else _draw_paths)(panel, result, name)
        panel.set_ylabel(name, parse_math=False)
        panel.margins(x=0)
        panel.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("time")
    if axes[0].get_legend_handles_labels()[0]:
        axes[0].legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)
    return axes


def _draw_bands(panel: Axes, times: np.ndarray, levels: Any, labels: Sequence[str]) -> None:
    panel.fill_between(times, levels[0], levels[4], color=_BAND, alpha=0.18, linewidth=0, label=labels[0])
    panel.fill_between(times, levels[1], levels[3], color=_BAND, alpha=0.32, linewidth=0, label=labels[1])
    panel.plot(
        times,
        levels[2],
        color="#16324f",
        linewidth=1.8,
        label=labels[2],
        marker="o" if len(times) == 1 else "",
    )


def _draw_summary(panel: Axes, result: xr.Dataset, name: str) -> None:
    levels = result[f"{name}_mean"].values + np.arange(-2, 3)[:, None] * result[f"{name}_sd"].values
    _draw_bands(panel, result["time"].values, levels, ("two sd", "one sd", "mean"))


def _draw_paths(panel: Axes, result: xr.Dataset, name: str) -> None:
    times, values = result["time"].values, result[name].transpose("path", "time").values
    if len(values) > _PATHS_SHOWN:
        levels = np.quantile(values[:_MOST_PATHS_IN_BANDS].T, (0.05, 0.25, 0.5, 0.75, 0.95), axis=1)
        _draw_bands(panel, times, levels, ("90% of paths", "50% of paths", "median"))
    style = "steps-post" if values.dtype.kind == "i" else "default"
    for number, (path, colour) in enumerate(zip(values, _PATH_COLOURS, strict=False)):
        label = "single paths" if number == 0 and len(values) > _PATHS_SHOWN else None
        panel.plot(times, path, color=colour, linewidth=0.8, drawstyle=style, label=label)
