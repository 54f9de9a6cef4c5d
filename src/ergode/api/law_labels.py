"""Laws and passages as xarray objects."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

import ergode
from ergode.api.law_summary import width_name
from ergode.laws.law import MOST_ENTRIES, Law
from ergode.laws.passage_figures import Passage
from ergode.laws.request import Request
from ergode.laws.sites import Sites
from ergode.results import data_array, dataset

_ROOMY_ENTRIES = 100_000_000
_MOST_GAPS_FILLED = 10_000


def labelled(law: Law, request: Request, times: np.ndarray | None) -> xr.DataArray:
    attrs = {"error": min(law.error + law.sharp, 2.0), "blurred_error": law.error}
    attrs |= {"lost_mass": law.lost, "tolerance": request.tolerance}
    return law_array(law, request.variables, times, request.limits, attrs)


def law_array(
    law: Law, names: Sequence[str], times: np.ndarray | None, limits: Any, attrs: dict[str, Any]
) -> xr.DataArray:
    """With a dimension for each variable, unless that is too large and some counts follow from the others."""
    values = dict(zip(law.counted, law.sites.values, strict=True))
    axes = {name: _count_axis(each, limits.get(name)) for name, each in values.items()}
    implied = _implied(law, axes)
    free = [name for name in axes if name not in implied]
    places, shape = (
        tuple(np.searchsorted(axes[name], values[name]) for name in free),
        [len(axes[name]) for name in free],
    )
    data = law.masses[..., 0] if not free else law.masses
    if free and shape != [len(law.sites)]:
        data = np.zeros((*law.masses.shape[:-1], *shape))
        data[(..., *places)] = law.masses
    indexed, others = ({} if times is None else {"time": times}) | {name: axes[name] for name in free}, {}
    for name in implied:
        others[name] = free, np.zeros(shape, np.int64)
        others[name][1][places] = values[name]
    for number, (name, edges) in enumerate(law.edges.items(), 1):
        widths = edges[1:] - edges[:-1]
        data = data / widths.reshape(-1, *[1] * (data.ndim - number - 1))
        indexed[name] = edges[:-1] + widths / 2
        others[width_name(name, names)] = [name], widths
    dims, order = ["time", *law.edges, *free], ["time", *(name for name in names if name not in implied)]
    data = data.transpose([dims.index(name) for name in order])
    order, data = (order[1:], data[0]) if times is None else (order, data)
    kind = "density" if law.edges else "probability"
    return data_array(kind, (order, data), indexed | others, {**attrs, "version": ergode.__version__})


def _count_axis(values: np.ndarray, limits: tuple[float, float] | None) -> np.ndarray:
    """Every whole number in the range, unless the values are few and far apart."""
    distinct = np.unique(values)
    low, high = (distinct[0], distinct[-1]) if limits is None else limits
    low, high = min(math.ceil(low), distinct[0]), max(math.floor(high), distinct[-1])
    is_full = high - low < _MOST_GAPS_FILLED + 2 * len(distinct)
    return (np.arange(low, high + 1) if is_full else distinct).astype(np.int64)


def _implied(law: Law, axes: dict[str, np.ndarray]) -> list[str]:
    """The counts to give as coordinates rather than dimensions, because a conservation law fixes them."""
    free, rows = list(axes), law.masses[..., 0].size

    def entries() -> int:
        return rows * math.prod(len(axes[name]) for name in free)

    for name in reversed(axes) if entries() > _ROOMY_ENTRIES else ():
        others = law.sites.values[[law.counted.index(each) for each in free if each != name]]
        if len(others) and len(Sites.among(others)) == len(law.sites):
            free.remove(name)
    if entries() > 2 * MOST_ENTRIES:
        raise ValueError(
            f"The joint law of {', '.join(axes)} would be an array of {entries():.3g} numbers. "
            f"Ask for fewer times, or for a marginal, as in variables=[{free[0]!r}]."
        )
    return [name for name in axes if name not in free]


def labelled_passage(
    found: Passage, exits: list[str], times: np.ndarray | None, request: Request
) -> xr.Dataset:
    fields: dict[str, Any] = {
        "probability": ((), np.array(found.probability)),
        "mean": ((), np.array(found.mean)),
        "conditional_mean": ((), np.array(found.conditional_mean)),
        "exit_probability": ("exit", found.chances),
        "exit_mean": ("exit", found.means),
    }
    coordinates: dict[str, Any] = {"exit": np.array(exits)}
    if times is not None:
        coordinates["time"] = times
        fields |= {
            "survival": ("time", found.survival),
            "density": ("time", found.densities.sum(axis=1)),
            "exit_density": (("time", "exit"), found.densities),
        }
    attrs = {"error": found.error, "lost_mass": found.lost, "tolerance": request.tolerance}
    return dataset(fields, coordinates, {**attrs, "version": ergode.__version__})
