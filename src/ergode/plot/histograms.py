"""Histograms of draws, over the exact law if there is one."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ergode.api.law_summary import LawSummary
from ergode.plot.canvas import BAND, INK, Chart, Panel, abreast, central, describe, legend, quantiles, spaced
from ergode.plot.request import Request

_MOST_BARS, _MOST_POINTS = 120, 5000
_UNSHOWN_TAIL = 0.001


def entries(result: xr.Dataset, along: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Each number in the variables that have these dimensions, by a name such as `theta[2]`."""
    found = {}
    for name, variable in result.items():
        if {*along} <= {*variable.dims}:
            values = variable.transpose(..., *along).values
            for place in np.ndindex(values.shape[: -len(along)]):
                found[f"{name}[{', '.join(map(str, place))}]" if place else str(name)] = values[place]
    return found


def panels(named: dict[str, np.ndarray], request: Request, time: Any = None) -> list[Panel]:
    names = request.choose(list(named))
    laws = {name: _at_time(law, time) for name, law in request.exact(names).items()}
    return [partial(histogram, values=named[name], name=name, law=laws.get(name)) for name in names]


def draws(result: xr.Dataset, request: Request) -> Chart:
    named = entries(result, ("draw",))
    pair = request.choose(list(named))
    joint: list[Panel] = (
        [partial(_scatter, named={name: named[name] for name in pair})] if len(pair) == 2 else []
    )
    return abreast(joint + panels(named, request))


def numbers(values: Any, request: Request) -> Chart:
    values = np.asarray(values)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise ValueError("An array is drawn as a histogram, so it must be one row of numbers.")
    return abreast(panels({"x": values}, request))


def distribution(law: Any, _request: Request) -> Chart:
    if law.shape:
        raise ValueError(f"This distribution has the shape {law.shape}. Draw one entry at a time.")

    def draw(ax: Axes) -> None:
        low, high = central(law.ppf, _UNSHOWN_TAIL)
        pad = 0 if law.is_whole else (high - low) / 20
        _exact_curve(ax, law, "x", (low - pad, high + pad), law.is_whole)
        if law.is_whole:
            places, heights = ax.lines[-1].get_data()
            ax.vlines(places, 0, heights, color=BAND)
        describe(ax, "x", "probability" if law.is_whole else "density", repr(law)[:70])
        ax.set_ylim(bottom=0)

    return Chart([draw])


def histogram(ax: Axes, values: np.ndarray, name: str, law: Any = None) -> None:
    total, values = values.size, values[np.isfinite(values)]
    is_whole = values.dtype.kind in "biu" or getattr(law, "is_whole", False) is True
    is_whole = is_whole or (law is None and _are_counts(values))
    describe(ax, name, "probability" if is_whole else "density")
    if not values.size:
        ax.text(0.5, 0.5, "no finite values", ha="center", transform=ax.transAxes)
        return
    values = values.astype(float, copy=False)
    values.sort()
    edges = _edges(values, is_whole)
    below = [*np.searchsorted(values, edges[:-1]), np.searchsorted(values, edges[-1], "right")]
    # Dividing by all the values keeps the heights true when some lie outside the window.
    heights = np.diff(below) / total / np.diff(edges)
    ax.stairs(heights, edges, fill=True, color=BAND, alpha=0.55, label=f"{total:,} draws")
    ax.locator_params(axis="x", integer=is_whole)
    if law is not None:
        _exact_curve(ax, law, name, (edges[0], edges[-1]), is_whole)
        legend(ax)


def _are_counts(values: np.ndarray) -> bool:
    """Stopping times in steps are floats, so as to hold NaN. Huge floats are whole only by rounding."""
    return bool(values.size and (values == np.floor(values)).all() and abs(values).max() < 2**52)


def _edges(values: np.ndarray, is_whole: bool) -> np.ndarray:
    first, last = central(partial(quantiles, values), 0)
    bars = int(np.clip(2 * values.size ** (1 / 3), 8, _MOST_BARS))
    if is_whole:
        width = np.ceil((last - first + 1) / _MOST_BARS)
        if width > 1:  # Were only every other value possible, bars of three would alternate in height.
            spacing = max(np.gcd.reduce((values[:: len(values) // 1000 + 1] - values[0]).astype(np.int64)), 1)
            width = np.ceil(width / spacing) * spacing
        return np.arange(np.floor(first) - 0.5, np.ceil(last) + width, width)
    pad = max(abs(first), 1) / 100 if last - first <= 1e-12 * abs(first) else 0
    return np.linspace(first - pad, last + pad, bars + 1)


def _at_time(law: Any, time: Any) -> Any:
    if not isinstance(law, xr.DataArray):
        if not (callable(law) or any(hasattr(law, name) for name in ("logpdf", "logpmf"))):
            raise ValueError(f"exact must be a distribution, a density function or a law, not {law!r}.")
        return law
    if "time" not in law.dims:
        return law
    times = law["time"].values
    matches = np.isclose(times, time, rtol=1e-9, atol=0) if time is not None else np.array([len(times) == 1])
    if not matches.any():
        raise ValueError("exact has no law at the time of these draws. Evolve to that time, or select one.")
    return law.isel(time=matches.argmax())


def _exact_curve(ax: Axes, law: Any, name: str, window: tuple[float, float], is_whole: bool) -> None:
    low, high = window
    x = np.linspace(low, high, 600)
    if is_whole:
        x = np.unique(np.linspace(np.ceil(low), np.floor(high), 600).round())
    if isinstance(law, xr.DataArray):
        summary = LawSummary(law)
        own = name if name in summary.variables or len(summary.variables) > 1 else summary.variables[0]
        marginal = summary.marginal(own).sel({own: slice(low, high)})
        x, y = marginal[own].values, marginal.values
    elif hasattr(law, "logpdf") or hasattr(law, "logpmf"):
        y = np.exp(law.logpmf(x) if hasattr(law, "logpmf") else law.logpdf(x))
    else:
        y = np.array([law(point) for point in x])
    style = "o" if is_whole and len(x) <= _MOST_BARS else "-"
    ax.plot(x, y, style, color=INK, linewidth=1.5, markersize=4, label="exact")
    ax.locator_params(axis="x", integer=bool(is_whole))


def _scatter(ax: Axes, named: dict[str, np.ndarray]) -> None:
    x, y = named.values()
    shown = spaced(len(x), _MOST_POINTS)
    ax.plot(x[shown], y[shown], ".", color=BAND, markersize=2.5)
    describe(ax, *named)
