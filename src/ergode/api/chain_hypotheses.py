"""Tests of a chain's order and of its homogeneity, as tests of independence given the recent past."""

import itertools

import numpy as np
import xarray as xr
from scipy import special

from ergode.api.chain_sequences import Sequences
from ergode.chains import counting
from ergode.chains.counting import Pearson

_FEWEST_IMITATIONS, _MOST_IMITATIONS, _STEPS_IMITATED = 20, 200, 20_000_000
_NEGLIGIBLE = 0.4  # Of the statistic's standard deviation. The bias is seldom half of the thinness.


def order_test(data: Sequences, order: int) -> xr.Dataset:
    return _result(_pearson(data, order, counting.delayed(data.codes, order + 1))[0])


def homogeneity_test(data: Sequences, order: int, parts: int | None) -> xr.Dataset:
    lengths = np.diff(data.starts, append=len(data.codes) + 1)
    groups = np.repeat(np.arange(len(lengths)), lengths)[:-1]
    if parts is not None or len(lengths) == 1:
        groups = (np.arange(len(groups)) - data.starts[groups]) * (parts or 2) // lengths.max()
    found, contexts = _pearson(data, order, groups)
    if order and found.variance > 1e-9 and found.thinness > _NEGLIGIBLE * found.variance**0.5:
        found = _calibrated(found, contexts, groups, data.codes)
    return _result(found)


def _pearson(data: Sequences, order: int, candidate: np.ndarray) -> tuple[Pearson, np.ndarray]:
    """Whether `candidate` says more about each state than the `order` states before it, and the contexts."""
    contexts = counting.contexts(data.codes, len(data.labels), min(order, len(data.codes)))[0]
    found = counting.independence(counting.delayed(contexts) if order else contexts, candidate, data.codes)
    if found is None:
        raise ValueError(f"The sequences are too short for a test of order {order}.")
    return found, contexts


def _calibrated(found: Pearson, contexts: np.ndarray, groups: np.ndarray, codes: np.ndarray) -> Pearson:
    """With the mean and variance that the statistic has on imitations of the data by one chain.

    How often a sequence visits a state depends on what followed its visits, which mimics a difference.
    The effect is slight in each sequence, but adds up over many.
    """
    count = int(np.clip(_STEPS_IMITATED // len(codes), _FEWEST_IMITATIONS, _MOST_IMITATIONS))
    copies = itertools.islice(counting.imitations(contexts, groups, codes), count)
    statistics, _, means, variances, _ = np.transpose([counting.independence(*each) for each in copies])
    if variances.sum() < 1e-9:
        return found
    excess = statistics - means
    bias = excess.sum() / variances.sum()
    spread = ((excess - bias * variances) ** 2).sum() / variances.sum() * (count + 1) / (count - 1)
    return found._replace(mean=found.mean + bias * found.variance, variance=found.variance * spread)


def _result(found: Pearson) -> xr.Dataset:
    """The p-value is from a chi-squared law, scaled to the statistic's mean and variance."""
    scale = 2 * found.mean / found.variance if found.variance > 1e-9 else 0.0
    p_value = special.chdtrc(scale * found.mean, scale * found.statistic) if scale > 0 else 1.0
    return xr.Dataset({"statistic": found.statistic, "degrees_of_freedom": found.freedom, "p_value": p_value})
