"""Comparing paths with the equation."""

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr

from ergode.api.law_summary import LawSummary, edges_of

_FALSE_ALARMS = 1e-4
# The bias that simulate may leave in a probability: the sampling error of 10,000 paths or more.
_UNBIASED_PATHS = 10_000
_ATOM_SLACK = 0.01


def compare(laws: Sequence[xr.DataArray], paths: xr.Dataset) -> xr.Dataset:
    """`laws` holds the marginals. The limit is the Dvoretzky-Kiefer-Wolfowitz bound, over all tests."""
    names, count = [str(law.dims[1]) for law in laws], paths.sizes["path"]
    chance = math.sqrt(math.log(2 * len(laws) * paths.sizes["time"] / _FALSE_ALARMS) / (2 * count))
    bias = 0.5 / math.sqrt(max(count, _UNBIASED_PATHS)) if "dt" in paths.attrs else 0.0
    columns = []
    for name, law in zip(names, laws, strict=True):
        samples, summary = paths[name].values.T, LawSummary(law)
        distances = [_distance(law.isel(time=row), name, sample) for row, sample in enumerate(samples)]
        columns.append(
            {
                "distance": np.array(distances),
                "limit": np.full(len(samples), chance + bias + law.attrs["blurred_error"]),
                "law_mean": summary.mean().values,
                "path_mean": samples.mean(axis=1),
                "path_stderr": samples.std(axis=1, ddof=1) / math.sqrt(count),
                "law_sd": summary.sd().values,
                "path_sd": samples.std(axis=1, ddof=1),
            }
        )
    table = {field: np.column_stack([each[field] for each in columns]) for field in columns[0]}
    fields = {field: (("time", "variable"), values) for field, values in table.items()}
    agree = bool((table["distance"] <= table["limit"]).all())
    attrs = {**paths.attrs, "error": max(law.attrs["blurred_error"] for law in laws)}
    return xr.Dataset({"agree": agree, **fields}, {"time": paths["time"].values, "variable": names}, attrs)


def _distance(law: xr.DataArray, name: str, sample: np.ndarray) -> float:
    """The greatest difference between the cumulative laws. An atom may be 1% of the range out of place."""
    sample = np.sort(sample)
    if not LawSummary(law).is_continuous(name):
        return float(
            np.abs(
                np.searchsorted(sample, law[name].values, "right") / len(sample) - law.values.cumsum()
            ).max()
        )
    edges = edges_of(law, name)
    totals = np.append(0, np.cumsum(law.values * np.diff(edges)))
    has_atom = (
        np.unique(np.round((sample - edges[0]) / np.ptp(edges), 9), return_counts=True)[1].max()
        > 10 + len(sample) / 500
    )
    slack, places = math.ceil(_ATOM_SLACK * len(edges)) * has_atom, np.arange(len(edges))
    at_most, below = (np.searchsorted(sample, edges, side) / len(sample) for side in ("right", "left"))
    excess = below - totals[np.minimum(places + slack, places[-1])]
    return float(max(excess.max(), (totals[np.maximum(places - slack, 0)] - at_most).max()))
