"""Tests of a chain's order and of its homogeneity, as tests of independence given the recent past."""

import numpy as np
import xarray as xr
from scipy import special

from ergode.api.chain_sequences import Sequences
from ergode.chains import counting
from ergode.errors import warn

# Within short sequences, how often a state occurs depends on what followed it, which mimics a difference.
_FEWEST_A_GROUP = 30


def order_test(data: Sequences, order: int) -> xr.Dataset:
    return _test(data, order, counting.delayed(data.codes, order + 1))


def homogeneity_test(data: Sequences, order: int, parts: int | None) -> xr.Dataset:
    lengths = np.diff(data.starts, append=len(data.codes) + 1)
    groups = np.repeat(np.arange(len(lengths)), lengths)[:-1]
    if parts is not None or len(lengths) == 1:
        groups = (np.arange(len(groups)) - data.starts[groups]) * (parts or 2) // lengths.max()
    result = _test(data, order, groups)
    if order and len(groups) < _FEWEST_A_GROUP * (groups.max() + 1):
        warn(
            f"With under {_FEWEST_A_GROUP} observations in each sequence or part, this p-value tends to be "
            "too small. Compare longer sequences or fewer parts."
        )
    return result


def _test(data: Sequences, order: int, candidate: np.ndarray) -> xr.Dataset:
    """Whether `candidate` says more about each state than the `order` states before it do."""
    past = counting.contexts(data.codes, len(data.labels), min(order, len(data.codes)))[0]
    past = counting.delayed(past) if order else past
    if (found := counting.independence(past, candidate, data.codes)) is None:
        raise ValueError(f"The sequences are too short for a test of order {order}.")
    statistic, freedom, mean, variance = found
    # A chi-squared law, scaled to the exact mean and variance.
    p_value = (
        special.chdtrc(2 * mean**2 / variance, 2 * mean * statistic / variance) if variance > 1e-9 else 1.0
    )
    return xr.Dataset({"statistic": statistic, "degrees_of_freedom": freedom, "p_value": p_value})
