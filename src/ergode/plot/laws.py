"""Figures of laws and of passage times."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ergode.api.law_summary import LawSummary, edges_of

_MOST_PANELS, _TIMES_SHOWN = 6, 5
_UNSHOWN_TAIL = 0.002
_INK = "#16324f"


def law_chart(law: xr.DataArray) -> Sequence[Axes]:
    """Each variable's marginal at a few times, and the last joint law if there are just two variables."""
    if (
        "state" in law.dims and "tolerance" not in law.attrs
    ):  # A chain's states are labels: draw their positions.
        law = law.assign_coords(state=np.arange(law.sizes["state"]))
    summary = LawSummary(law)
    names = summary.variables[:_MOST_PANELS]
    last = law.isel(time=-1) if "time" in law.dims else law
    has_joint = last.ndim == 2 and min(last.shape) > 5
    count = len(names) + has_joint
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = Figure(figsize=(2.5 + 3.8 * columns, 3.8 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for name, panel in zip(names, axes, strict=False):
        _draw_marginal(panel, summary.marginal(name), name)
    if "time" in law.dims:
        axes[0].legend(frameon=False)
    if has_joint:
        _draw_joint(axes[-1], last)
    return axes


def _window(law: xr.DataArray, name: str) -> tuple[float, float]:
    summary = LawSummary(law)
    low, high = summary.quantile(_UNSHOWN_TAIL, name).min(), summary.quantile(1 - _UNSHOWN_TAIL, name).max()
    pad = float(high - low) / 12 + (0.0 if summary.is_continuous(name) else 0.5)
    return float(low) - pad, float(high) + pad


def _draw_marginal(panel: Axes, law: xr.DataArray, name: str) -> None:
    if "time" not in law.dims:
        law = law.expand_dims(time=[np.inf])
    # A point start is a spike that would flatten every other curve.
    is_spike = law.sizes["time"] > 1 and np.count_nonzero(law.values[0]) <= 2
    shown = np.unique(np.linspace(0, law.sizes["time"] - 1, _TIMES_SHOWN + is_spike).round().astype(int))
    law = law.isel(time=shown[int(is_spike) :])
    is_continuous, window = LawSummary(law).is_continuous(name), _window(law, name)
    colours = colormaps["viridis"](np.linspace(0, 0.85, law.sizes["time"]))[::-1]
    marker = "o" if not is_continuous and window[1] - window[0] < 60 else ""
    for row, colour in zip(law, colours, strict=True):
        label = f"t = {float(row['time']):.4g}"
        panel.plot(law[name], row, color=colour, marker=marker, markersize=4, linewidth=1.5, label=label)
    if not is_continuous:
        panel.locator_params(axis="x", integer=True)
    panel.set_xlabel(name, parse_math=False)
    panel.set(xlim=window, ylim=(0, None), ylabel=str(law.name))
    panel.spines[["top", "right"]].set_visible(False)


def _draw_joint(panel: Axes, law: xr.DataArray) -> None:
    across, up = map(str, law.dims)
    mesh = panel.pcolormesh(
        edges_of(law, across), edges_of(law, up), law.values.T, cmap="Blues", rasterized=True
    )
    panel.figure.colorbar(mesh, ax=panel, label=str(law.name))
    panel.set(xlim=_window(law, across), ylim=_window(law, up))
    panel.set_xlabel(across, parse_math=False)
    panel.set_ylabel(up, parse_math=False)
    if "time" in law.coords:
        panel.set_title(f"t = {float(law['time']):.4g}")


def passage_chart(passage: xr.Dataset) -> Sequence[Axes]:
    """The survival curve, and the density of the passage time with its part through each exit."""
    if "time" not in passage.dims:
        raise ValueError("A figure of a passage needs its curves. Give first_passage some times.")
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(passage["time"], passage["survival"], color=_INK)
    right.plot(passage["time"], passage["density"], color=_INK, label="all exits")
    if passage.sizes.get("exit", 0) > 1:
        for name in passage["exit"].values:
            label = f"{name} ({float(passage['exit_probability'].sel(exit=name)):.3g})"
            right.plot(passage["time"], passage["exit_density"].sel(exit=name), "--", label=label)
        for text in right.legend(frameon=False).get_texts():
            text.set_parse_math(False)
    left.set(ylabel="chance of not having arrived", ylim=(0, 1.02))
    right.set(ylabel="density of the passage time", ylim=(0, None))
    for panel in (left, right):
        panel.set_xlabel("time")
        panel.margins(x=0)
        panel.spines[["top", "right"]].set_visible(False)
    return [left, right]
