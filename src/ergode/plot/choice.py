"""`eg.plot`: tell from a result's fields what it is, and draw its natural figure."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from ergode.api.fit import Fit
from ergode.distributions import Distribution
from ergode.plot import (
    curves,
    densities,
    diagrams,
    estimates,
    filters,
    histograms,
    paths,
    samples,
    states,
    walks,
)
from ergode.plot.canvas import Chart
from ergode.plot.request import Request
from ergode.results import Estimate

Maker = Callable[[Any, Request], Chart]

# The first row whose fields and dimensions a Dataset has decides its figure.
_DATASETS: Sequence[tuple[set[str], set[str], Maker]] = (
    ({"position"}, {"axis", "time"}, walks.walks),
    ({"walks"}, {"steps"}, walks.counts),
    ({"history"}, {"stage"}, samples.cooling),
    ({"log_likelihood"}, {"time"}, filters.hidden_states),
    ({"conditional_mean"}, set(), densities.passage),
    ({"occupancy"}, {"state"}, states.occupancy),
    ({"time_spent"}, {"state"}, states.time_spent),
    ({"probability"}, {"state", "end"}, states.absorption),
    ({"distance", "limit"}, {"variable"}, curves.agreement),
    ({"jump"}, {"event"}, paths.events),
    (set(), {"chain", "draw"}, samples.traces),
    (set(), {"draw"}, histograms.draws),
)
_TYPES: Sequence[tuple[Any, Maker]] = (
    (Fit, estimates.fit),
    (Estimate, estimates.estimate),
    (Distribution, histograms.distribution),
    (xr.DataTree, samples.traces),
    (pd.Series, states.ranking),
    (np.ndarray | list, histograms.numbers),
)


def plot(result: Any, ax: Any = None, *, variables: Any = None, exact: Any = None, data: Any = None) -> Any:
    """Draw the natural figure for a result, a chain or a distribution.

    Parameters
    ----------
    result
        What any question returned, or one variable of it.
    ax
        A Matplotlib Axes for the first panel, or several for as many panels. Left out, a new pyplot figure
        holds them all.
    variables
        A name or a list of names, to choose the panels.
    exact
        A law to draw over a histogram: a distribution, a density function, a result of `evolve` or
        `stationary`, or a dict of these by variable.
    data
        Observations to draw with a filter's bands.

    Returns
    -------
    Axes or array of Axes
        One for each panel. Their `figure` can be saved.
    """
    axes = None if ax is None else np.ravel(np.asarray(ax, object)).tolist()
    if axes is not None and not (axes and all(isinstance(each, Axes) for each in axes)):
        raise ValueError(f"ax must be a Matplotlib Axes, or several, not {type(ax).__name__}.")
    request = Request({"variables": variables, "exact": exact, "data": data})
    chart = _chart(result, request)
    request.require_all_read()
    if not chart.panels:
        raise ValueError("There is nothing to draw: no variable of this result has a figure.")
    drawn = chart.draw(axes)
    return drawn[0] if len(drawn) == 1 else np.array(drawn, object)


def _chart(result: Any, request: Request) -> Chart:
    if isinstance(result, xr.DataArray | xr.Dataset) and 0 in [result.sizes.get(d) for d in ("path", "time")]:
        raise ValueError("There is nothing to draw: the result is empty.")
    if isinstance(result, pd.Series) and (result.index.name == "time" or result.index.dtype.kind == "M"):
        result = xr.DataArray(result.rename_axis("time"))
    if isinstance(result, xr.DataArray):
        return _of_array(result, request)
    if isinstance(result, xr.Dataset):
        return _of_dataset(result, request)
    if diagrams.is_chain(result):
        return diagrams.chain(result, request)
    for kind, make in _TYPES:
        if isinstance(result, kind):
            return make(result, request)
    advice = "Give a result of Ergode's, a chain or a distribution."
    if hasattr(result, "simulate"):
        advice = "Ask it a question first, as in eg.plot(model.simulate(times, paths=1000))."
    raise ValueError(f"A {type(result).__name__} has no figure. {advice}")


def _of_array(array: xr.DataArray, request: Request) -> Chart:
    if "state" in array.dims and "tolerance" not in array.attrs:
        return states.by_state(array, request)
    is_sampled = {"path", "draw"} & {*array.dims}
    if array.name in ("density", "probability") and {*array.dims} - {"time"} and not is_sampled:
        return densities.law(array, request)
    return _of_dataset(array.to_dataset(name=array.name or "value").assign_attrs(array.attrs), request)


def _of_dataset(result: xr.Dataset, request: Request) -> Chart:
    for fields, dimensions, make in _DATASETS:
        if fields <= {*result.data_vars} and dimensions <= {*result.dims}:
            return make(result, request)
    if "seed" not in result.attrs and curves.has_errors(result):
        return curves.with_errors(result, request)
    if "time" in result.dims or "path" in result.dims:
        return paths.simulation(result, request)
    return curves.plain(result, request)
