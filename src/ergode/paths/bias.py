"""Estimate the bias of a step size from two coupled ensembles, one with twice the steps of the other."""

from typing import NamedTuple

import numpy as np

# A variable without any spread is resolved to this share of the range that it covers.
_DETERMINISTIC_TOLERANCE = 1e-6
_SIGNIFICANT_ERRORS = 4.0
_WILD_RATIO = 6.0


class Bias(NamedTuple):
    """At each time, in units of the sampling error: what the bias at least is, and what it at most is."""

    least: np.ndarray
    most: np.ndarray


def is_wild(coarse: np.ndarray, fine: np.ndarray) -> bool:
    """Whether one run flies off where the other does not. A single such path would pass for noise."""
    reach = [np.abs(each - fine[:, :, :1]).max(axis=(0, 2)) for each in (coarse, fine)]
    slack = 1e-9 * np.abs(fine[:, :, 0]).max(axis=0)
    return bool((np.maximum(*reach) > _WILD_RATIO * np.minimum(*reach) + slack).any())


def estimate(coarse: np.ndarray, fine: np.ndarray, paths: float) -> Bias:
    """Compare means, variances and bounded measures of shape. The arrays are (path, quantity, time)."""
    count = len(fine)
    runs = np.ascontiguousarray(np.stack([coarse, fine]).transpose(0, 2, 3, 1))
    runs -= runs[1, :, :1].mean(axis=-1, keepdims=True)
    reach = np.abs(runs[1]).max(axis=(1, 2))[:, None]
    runs /= np.where(reach > 0, reach, 1.0)[..., None]  # Squares of very large or small values would not fit.
    rounding = 1e-12 * np.abs(fine[0]) / np.where(reach > 0, reach, 1.0)
    spread = np.sqrt(runs.var(axis=-1).mean(axis=0))
    least_spread = (_DETERMINISTIC_TOLERANCE + rounding) * np.sqrt(paths)
    standard = (runs - runs[1].mean(axis=-1, keepdims=True)) / np.maximum(spread, least_spread)[..., None]
    squares = standard * standard
    bounded = standard / np.sqrt(1 + squares)
    least, most = np.zeros(fine.shape[2]), np.zeros(fine.shape[2])
    # With each measure, its spread for a normal law: one that hardly varies must not be held to less.
    for measure, usual in ((standard, 1.0), (squares, 1.4), (bounded, 0.58), (bounded * bounded, 0.27)):
        differences = measure[1] - measure[0]
        tolerance = np.maximum(measure[1].std(axis=-1), usual) / np.sqrt(paths)
        size, error = np.abs(differences.mean(axis=-1)), differences.std(axis=-1) / np.sqrt(count)
        least = np.maximum(least, ((size - _SIGNIFICANT_ERRORS * error) / tolerance).max(axis=0))
        most = np.maximum(most, ((size + error) / tolerance).max(axis=0))
    return Bias(least, most)
