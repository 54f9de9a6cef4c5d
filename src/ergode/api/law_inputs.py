"""Reading the arguments of the calls that solve a process's equation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from ergode.api.law_summary import edges_of
from ergode.checks import whole_number
from ergode.distributions import Normal, Truncated
from ergode.errors import SimulationError, choices
from ergode.laws.landmarks import Landmarks
from ergode.laws.law import Law
from ergode.laws.model import Model
from ergode.laws.sites import Sites

_SCOUTS = 2000
_MASS_TOLERANCE = 0.01


def _require_variable(name: Any, model: Model, subject: str) -> None:
    if name not in model.equations.names:
        raise ValueError(
            f"{subject} names {name!r}, which is not a variable. {choices(name, model.equations.names)}"
        )


def read_variables(variables: Any, model: Model) -> list[str]:
    names = (
        model.equations.names
        if variables is None
        else [variables]
        if isinstance(variables, str)
        else variables
    )
    for name in names:
        _require_variable(name, model, "variables")
    if not len(names):
        raise ValueError("variables must name at least one variable, or be left out.")
    return list(dict.fromkeys(names))


def read_grid(grid: Any, model: Model) -> tuple[dict[str, Any], dict[str, Any]]:
    """The cells of continuous variables, and the limits of counts."""
    if grid is not None and not isinstance(grid, Mapping):
        raise ValueError(f"grid must be a dict such as {{'x': (low, high, cells)}}, not {grid!r}.")
    cells, limits = {}, {}
    for name, given in (grid or {}).items():
        _require_variable(name, model, "grid")
        is_count = name in model.counted
        try:
            low, high, *count = map(float, given)
        except (TypeError, ValueError):
            low, high, count = np.nan, np.nan, []
        if not -np.inf < low < high < np.inf or not 1 - is_count <= len(count) <= 1:
            form = "(low, high)" if is_count else "(low, high, cells)"
            raise ValueError(
                f"The grid of {name!r} must be {form}, finite and with low below high, not {given!r}."
            )
        if is_count:
            limits[name] = (low, high)
            if not low <= model.system.start.get(name, low) <= high:
                raise ValueError(f"{name!r} starts outside its grid, {low:g} to {high:g}. Widen the grid.")
        else:
            cells[name] = (low, high, whole_number(count[0], f"The number of cells of {name!r}", least=2))
    return cells, limits


def read_start(start: Any, model: Model) -> Law:
    """A density along continuous variables and a probability along counts, as `evolve` returns."""
    names = model.equations.names
    if isinstance(start, xr.DataArray) and start.sizes.get("time") == 1:
        start = start.isel(time=0)
    if not isinstance(start, xr.DataArray) or not {*start.dims} <= {*names} <= {*start.coords}:
        raise ValueError(
            f"start must be a DataArray with coordinates {', '.join(names)} and no other dimension, "
            "such as one time of a result of evolve."
        )
    if not (start.values >= 0).all():
        raise ValueError("start holds a negative number or NaN, but must be a density or a probability.")
    start = start.sortby(list(start.dims))
    start = start.transpose(*model.spatial, ...)
    edges = {name: edges_of(start, name) for name in model.spatial}
    masses = start.values.astype(float)
    for number, each in enumerate(edges.values()):
        masses = masses * np.diff(each).reshape(-1, *[1] * (masses.ndim - number - 1))
    if abs(masses.sum() - 1) > _MASS_TOLERANCE:
        raise ValueError(f"The total probability of start is {masses.sum():.6g}, not 1. Divide it by that.")
    counts = start.isel(dict.fromkeys(model.spatial, 0))
    fixed = model.system.start
    rows = [
        counts[name].broadcast_like(counts).transpose(*counts.dims).values.ravel()
        if name in names
        else np.full(counts.size, fixed[name])
        for name in model.counted
    ]
    values = np.array(rows, float).reshape(len(rows), counts.size)
    masses = masses.reshape(1, *masses.shape[: len(edges)], -1) / masses.sum()
    held = masses.reshape(-1, counts.size).any(axis=0)
    sites = Sites.among(values[:, held])
    return Law(edges, model.counted, sites, Sites(values[:, held]).spread(masses[..., held], sites))


def scout(
    simulate: Callable[..., xr.Dataset], model: Model, until: Any, times: np.ndarray
) -> dict[str, np.ndarray]:
    """A few paths, to show where the law goes. The grid is checked anyway, so they need not be exact."""
    until = None if isinstance(until, Mapping) and len(until) != 1 else until
    until = next(iter(until.values())) if isinstance(until, Mapping) else until
    try:
        paths = simulate(times, _SCOUTS, 0, until=until, progress=False)
    except SimulationError as error:
        raise SimulationError(f"While sample paths were finding the grid: {error}") from None
    stopped = np.zeros((1, 1), bool) if until is None else paths["stop_time"].values[:, None] <= times
    return {name: np.where(stopped, np.nan, paths[name].values) for name in model.spatial}


def starts_near(model: Model, start: Law) -> dict[str, Any]:
    """Independent normal starts, of the centres and spreads of a given law."""
    landmarks, state = Landmarks(model, start), {}
    for name in model.equations.names:
        low, *_, high = landmarks.spread[name]
        centre, walls = landmarks.centre[name], model.system.ends.get(name, (-np.inf, np.inf))
        ends = max(low, walls[0]), min(high, walls[1])
        state[name] = Truncated(Normal(centre, (high - low) / 6), *ends) if high > low else centre
    return state
