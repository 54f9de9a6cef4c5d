"""Curves with error bands: running means, autocovariances, spectra, displacements and coefficients."""

from functools import partial

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ergode.plot.canvas import ACCENTS, INK, Chart, abreast, describe, legend
from ergode.plot.request import Request

_STATISTICS = ("mean", "autocovariance", "power", "msd")
_MOST_POINTS = 4000


def _pairs(result: xr.Dataset) -> dict[str, str]:
    """The name of each curve's standard error."""
    found = {}
    for name in (str(name) for name, each in result.items() if {*each.dims} - {"path"}):
        stems = [name.removesuffix(each) for each in _STATISTICS if name.endswith(each)]
        for stem in (f"{name}_", *stems):
            # A summary of paths has a standard deviation too, which says more.
            if f"{stem}stderr" in result and f"{stem}sd" not in result:
                found[name] = f"{stem}stderr"
    return found


def has_errors(result: xr.Dataset) -> bool:
    return bool(_pairs(result))


def with_errors(result: xr.Dataset, request: Request) -> Chart:
    pairs = _pairs(result)
    names = request.choose(list(pairs))
    return abreast([partial(_curve, values=result[name], errors=result[pairs[name]]) for name in names])


def _curve(ax: Axes, values: xr.DataArray, errors: xr.DataArray) -> None:
    along = next((each for each in ("lag", "frequency", "time") if each in values.dims), values.dims[-1])
    x, name = values[along].values, str(values.name)
    rows, spreads = (each.transpose(..., along).values.reshape(-1, len(x)) for each in (values, errors))
    is_running, is_power_law = along == "time", name.endswith(("power", "msd"))
    kept = np.arange(len(x))
    if is_running:
        x = kept + 1
        kept = np.unique(np.geomspace(1, len(x), _MOST_POINTS).round().astype(int)) - 1
    elif is_power_law:
        kept = np.flatnonzero(x > 0)
    colours = (INK,) if len(rows) == 1 else ACCENTS
    for row, colour in zip(rows[:, kept], colours, strict=False):
        ax.plot(x[kept], row, color=colour, linewidth=1.3, marker="o" * (len(kept) <= 40), markersize=3.5)
    ends = rows[0, kept] - 2 * spreads[0, kept], rows[0, kept] + 2 * spreads[0, kept]
    ax.fill_between(x[kept], *ends, color=colours[0], alpha=0.2, linewidth=0, label="two standard errors")
    if is_running:  # The first few errors are huge, and must not set the scale.
        low, high = np.nanmin(rows[: len(colours)]), np.nanmax(rows[: len(colours)])
        ax.set(xscale="log", ylim=(low - ((high - low) or 1) / 20, high + ((high - low) or 1) / 20))
    elif is_power_law and (rows[:, kept] > 0).any():
        ax.set(xscale="log", yscale="log")
    describe(ax, "points so far" if is_running else along, f"running {name}" if is_running else name)
    legend(ax)


def agreement(check: xr.Dataset, request: Request) -> Chart:
    def draw(ax: Axes, name: str) -> None:
        own = check.sel(variable=name)
        ax.plot(own["time"], own["distance"], "o-", color=INK, label="paths against the equation")
        ax.plot(own["time"], own["limit"], "_--", color=ACCENTS[0], markersize=12, label="limit")
        ax.set_ylim(bottom=0)
        describe(ax, "time", f"distance for {name}")
        legend(ax)

    return abreast([partial(draw, name=name) for name in request.choose(check["variable"].values.tolist())])


def plain(result: xr.Dataset, request: Request) -> Chart:
    def draw(ax: Axes, values: xr.DataArray) -> None:
        ax.plot(values[values.dims[0]], values, color=INK)
        describe(ax, values.dims[0], values.name)

    names = request.choose([name for name, each in result.items() if each.ndim == 1])
    return abreast([partial(draw, values=result[name]) for name in names])
