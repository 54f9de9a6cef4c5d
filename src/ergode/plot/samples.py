"""Figures of MCMC and of annealing."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ergode.plot import histograms
from ergode.plot.canvas import ACCENTS, BAND, INK, Chart, Panel, describe, legend, spaced
from ergode.plot.request import Request

_MOST_DRAWS_SHOWN, _MOST_CHAINS_SHOWN = 1000, 16


def traces(result: Any, request: Request) -> Chart:
    """For each unknown, its trace and its histogram."""
    if isinstance(result, xr.DataTree):
        result = (result["posterior"] if "posterior" in result.children else result).to_dataset()
    named = histograms.entries(result, ("chain", "draw"))
    panels: list[Panel] = []
    for name, histogram in zip(request.choose(list(named)), histograms.panels(named, request), strict=True):
        trace = partial(_trace, chains=named[name], name=name)
        panels += [trace, histogram] if request.option("exact") is None else [histogram, trace]
    return Chart(panels, 2, (4.8, 3.0 if len(panels) == 2 else 1.8), most=12)


def _trace(ax: Axes, chains: np.ndarray, name: str) -> None:
    shown = spaced(chains.shape[1], _MOST_DRAWS_SHOWN)
    ax.plot(shown, chains[:_MOST_CHAINS_SHOWN, shown].T, linewidth=0.4, alpha=0.6)
    ax.margins(x=0)
    describe(ax, "draw", name)


def cooling(result: xr.Dataset, _request: Request) -> Chart:
    def draw(ax: Axes) -> None:
        history, best = result["history"].transpose("stage", "chain").values, float(result["energy"])
        ax.plot(history, color=BAND, linewidth=0.5, alpha=0.5)
        ax.plot(np.median(history, axis=1), color=INK, label="median of the chains")
        ax.axhline(best, color=ACCENTS[0], linestyle="--", linewidth=1, label=f"lowest, {best:.7g}")
        # The hottest stages can be orders of magnitude higher than all that matters.
        if (reach := np.quantile(history[np.isfinite(history)], 0.95) - best) > 0:
            ax.set_ylim(best - reach / 20, best + 1.2 * reach)
        describe(ax, "stage of cooling", "energy")
        legend(ax)

    return Chart([draw])
