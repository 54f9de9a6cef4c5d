"""Figures of walks on a lattice."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ergode.plot import histograms
from ergode.plot.canvas import ACCENTS, BAND, GREY, INK, Chart, Panel, abreast, describe, legend, spaced
from ergode.plot.request import Request

_MOST_SITES, _FEWEST_WALKS_AVERAGED = 200_000, 20


def walks(result: xr.Dataset, _request: Request) -> Chart:
    """The first few walks and, if there are many, how they spread; with draws, their squared distances."""
    position = result["position"]
    position = position if "path" in position.dims else position.expand_dims("path")
    sites = position.transpose("path", "time", "axis").values
    panels: list[Panel] = [partial(_shapes, sites=sites[:3, spaced(sites.shape[1], _MOST_SITES)])]
    if len(sites) >= _FEWEST_WALKS_AVERAGED and sites.shape[1] > 2:
        steps = np.unique(np.geomspace(1, sites.shape[1] - 1, 60).round().astype(int))
        squares = ((sites[:, steps] - sites[:, :1]) ** 2).sum(axis=2).mean(axis=0)
        panels.append(partial(_spread, steps=steps, squares=squares))
    if "squared_distance" in result:
        drawn = result["squared_distance"].values.ravel()
        panels.append(partial(histograms.histogram, values=drawn, name="squared distance"))
    chart = abreast(panels) if len(panels) > 1 else Chart(panels, panel_size=(5.6, 5.2))
    return replace(chart, in_space=sites.shape[2] == 3)


def _shapes(ax: Any, sites: np.ndarray) -> None:
    """Flat Axes show a walk in space from above."""
    sites = sites[..., : 3 if ax.name == "3d" else 2]
    for walk, colour in zip(sites, (BAND, *ACCENTS), strict=False):
        ax.plot(*walk.T, color=colour, linewidth=1.8 if len(walk) < 200 else 0.7)
        ax.plot(*walk[-1:].T, "o", color=colour, markersize=5)
    ax.plot(*sites[0, :1].T, "s", color=INK, markersize=5)
    if sites.shape[2] == 3:
        ax.set_box_aspect(None, zoom=0.88)  # Or the third label falls off the figure.
        ax.set_zlabel("z")
    ax.set_aspect("equal", adjustable="datalim")
    ax.locator_params(integer=True, nbins=6)
    describe(ax, "x", "y")


def _spread(ax: Axes, steps: np.ndarray, squares: np.ndarray) -> None:
    ax.loglog(steps, squares, "o-", color=INK, markersize=3, label="these walks")
    ax.loglog(steps, steps, "--", color=GREY, label="a free random walk")
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    describe(ax, "steps", "mean squared distance")
    legend(ax)


def counts(result: xr.Dataset, _request: Request) -> Chart:
    def growth(ax: Axes) -> None:
        ax.semilogy(result["steps"], result["walks"], "o-", color=INK, markersize=3)
        ax.locator_params(axis="x", integer=True)
        describe(ax, "steps", "self-avoiding walks")

    steps, squares = result["steps"].values[1:], result["mean_squared_distance"].values[1:]
    return abreast([growth, partial(_spread, steps=steps, squares=squares)] if len(steps) else [growth])
