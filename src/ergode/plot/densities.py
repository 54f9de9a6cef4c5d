"""Figures of laws and of passage times."""

from functools import partial

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes

from ergode.api.law_summary import LawSummary, edges_of
from ergode.plot.canvas import BAND, INK, Chart, Panel, abreast, central, describe, entry, legend, spaced
from ergode.plot.request import Request

_TIMES_SHOWN, _FEWEST_TIMES_IN_A_MAP = 5, 12
_UNSHOWN_TAIL, _ATOM, _MANY_TIMES_WIDER = 0.001, 10, 1000


def law(array: xr.DataArray, request: Request) -> Chart:
    """Over many times, a heat map for each variable. Otherwise, a joint law of two and each marginal."""
    summary = LawSummary(array)
    names = request.choose(summary.variables)
    marginals = {name: summary.marginal(name) for name in names}
    panels: list[Panel] = []
    if array.sizes.get("time", 1) >= _FEWEST_TIMES_IN_A_MAP:
        panels += [partial(_heat_map, marginal=each, name=name) for name, each in marginals.items()]
        if len(names) > 1:
            return abreast(panels)
    elif len(names) == 2 and {*names} <= {*array.dims}:
        joint = summary.marginal(*names)
        panels.append(partial(_joint, law=joint.isel(time=-1) if "time" in joint.dims else joint))
    return abreast(panels + [partial(_curves, marginal=each, name=name) for name, each in marginals.items()])


def _edges(law: xr.DataArray, name: str) -> np.ndarray:
    return edges_of(law, name) if law.sizes[name] > 1 else law[name].values + np.array([-0.5, 0.5])


def _window(law: xr.DataArray, name: str) -> tuple[float, float]:
    summary, edges = LawSummary(law), _edges(law, name)
    low, high = central(partial(summary.quantile, name=name), _UNSHOWN_TAIL)
    pad = (high - low) / 12 + (0.0 if summary.is_continuous(name) else 0.5)
    return max(low - pad, edges[0]), min(high + pad, edges[-1])


def _heat_map(ax: Axes, marginal: xr.DataArray, name: str) -> None:
    values, times = marginal.transpose(name, "time").values, marginal["time"].values
    edges = np.concatenate([times[:1], (times[1:] + times[:-1]) / 2, times[-1:]])
    # A point start is a spike that would leave everything after it pale.
    top = np.quantile(values.max(axis=0), 0.8)
    mesh = ax.pcolormesh(
        edges, _edges(marginal, name), values, cmap="Blues", vmin=0, vmax=top, rasterized=True
    )
    ax.figure.colorbar(mesh, ax=ax, label=str(marginal.name), extend="max")
    ax.set_ylim(_window(marginal, name))
    ax.locator_params(axis="y", integer=not LawSummary(marginal).is_continuous(name))
    describe(ax, "time", name)


def _curves(ax: Axes, marginal: xr.DataArray, name: str) -> None:
    count, is_continuous = marginal.sizes.get("time", 0), LawSummary(marginal).is_continuous(name)
    if count > 1:
        is_spike = int(np.count_nonzero(marginal.values[0]) <= 2)
        marginal = marginal.isel(time=spaced(count, _TIMES_SHOWN + is_spike)[is_spike:])
    window, decades = _window(marginal, name), is_continuous and _decades(marginal, name)
    if decades:
        marginal = (marginal * marginal[name] * np.log(10)).rename("probability per decade")
    marker = "o" if not is_continuous and window[1] - window[0] < 60 else ""
    style = {"marker": marker, "markersize": 4, "linewidth": 1.5}
    if count:
        colours = colormaps["viridis"](np.linspace(0, 0.85, len(marginal)))[::-1]
        for row, colour in zip(marginal, colours, strict=True):
            # A walk visits only every other site, and a line through the gaps would zigzag.
            row = row if is_continuous or (row[::2].any() and row[1::2].any()) else row[row.values > 0]
            ax.plot(row[name], row, color=colour, label=f"t = {float(row['time']):.4g}", **style)  # type: ignore[arg-type]
        legend(ax)
    else:
        ax.plot(marginal[name], marginal, color=INK, **style)  # type: ignore[arg-type]
        ax.fill_between(marginal[name], marginal, color=BAND, alpha=0.2 * is_continuous, linewidth=0)
    ax.locator_params(axis="x", integer=not is_continuous)
    if decades:
        ax.set_xscale("log")
    ax.set(xlim=decades or window, ylim=(0, None))
    if is_continuous and not decades and marginal.sizes[name] > 2:
        _cut_off_atoms(ax, marginal, name)
    describe(ax, name, marginal.name)


def _decades(marginal: xr.DataArray, name: str) -> tuple[float, float] | None:
    """The window on a logarithmic axis, for a positive law that would be a mere spike on a plain one."""
    summary, edges = LawSummary(marginal), _edges(marginal, name)
    shares = (_UNSHOWN_TAIL, 0.1, 0.9, 1 - _UNSHOWN_TAIL)
    least, low, high, most = (summary.quantile(each, name).values for each in shares)
    is_wide = edges[0] >= 0 and least.min() > edges[1] and (high > _MANY_TIMES_WIDER * low).any()
    return (least.min(), most.max()) if is_wide else None


def _cut_off_atoms(ax: Axes, marginal: xr.DataArray, name: str) -> None:
    """The spike of an atom at a wall would flatten the rest. Its latest probability is written instead."""
    rows, widths = np.atleast_2d(marginal.transpose(..., name).values), np.diff(_edges(marginal, name))
    inner = rows[:, 1:-1].max()
    for side in (each for each in (0, -1) if rows[:, each].max() > _ATOM * inner > 0):
        ax.set_ylim(top=1.2 * inner)
        chance, alignment = rows[-1, side] * widths[side], "right" if side else "left"
        label = f" {chance:.1%} at the wall "
        ax.text(-side, 0.98, label, transform=ax.transAxes, ha=alignment, va="top")


def _joint(ax: Axes, law: xr.DataArray) -> None:
    across, up = map(str, law.dims)
    mesh = ax.pcolormesh(_edges(law, across), _edges(law, up), law.values.T, cmap="Blues", rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label=str(law.name))
    ax.set(xlim=_window(law, across), ylim=_window(law, up))
    describe(ax, across, up, f"t = {float(law['time']):.4g}" if "time" in law.coords else None)


def passage(result: xr.Dataset, request: Request) -> Chart:
    """The density of the passage time, with its part through each exit, and the survival curve."""
    if "time" not in result.dims:
        raise ValueError("A figure of a passage needs its curves. Give first_passage some times.")
    times = result["time"].values
    is_stepped = times.dtype.kind in "iu"
    marker = "o" if len(times) == 1 or (is_stepped and len(times) <= 60) else ""

    def density(ax: Axes) -> None:
        ax.plot(times, result["density"], color=INK, marker=marker, markersize=3.5)
        ax.fill_between(times, result["density"], color=BAND, alpha=0.2 * (not is_stepped), linewidth=0)
        for name in result["exit"].values if result.sizes.get("exit", 0) > 1 else ():
            own = result.sel(exit=name)
            ax.plot(times, own["exit_density"], "--", label=f"{entry(name)} ({own['exit_probability']:.3g})")
        if times[0] <= (mean := float(result["mean"])) <= times[-1]:
            ax.axvline(mean, color=INK, linestyle=":", linewidth=1, label=f"mean {mean:.4g}")
        finish(ax, "chance of arriving then" if is_stepped else "density of the passage time")
        legend(ax)

    def survival(ax: Axes) -> None:
        ax.plot(times, result["survival"], color=INK, marker=marker, markersize=3.5)
        finish(ax, "chance of not having arrived")
        ax.set_ylim(top=1.02)

    def finish(ax: Axes, name: str) -> None:
        ax.margins(x=0.02 * bool(marker))
        ax.set_ylim(bottom=0)
        ax.locator_params(axis="x", integer=is_stepped)
        describe(ax, "time", name)

    panels = {"density": density, "survival": survival}
    return abreast([panels[name] for name in request.choose(list(panels))])
