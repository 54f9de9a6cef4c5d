"""Estimate the bias of a step size from two coupled ensembles, one with twice the steps of the other."""

from typing import Any, NamedTuple

import numpy as np

# A variable without any spread is resolved to this share of the range that it covers: the first
# while that is cheap, the second once it takes a million steps.
_DETERMINISTIC_TOLERANCES = (1e-6, 1e-4)
_TOLERANCE_PER_STEP = 1e-10
_SIGNIFICANT_ERRORS = 4.0
_WILD_RATIO = 6.0
_SHRINKING = 0.85


class Bias(NamedTuple):
    """At each time, in units of the sampling error: what the bias at least is, and what it at most is."""

    least: np.ndarray
    most: np.ndarray


def is_wild(coarse: np.ndarray, fine: np.ndarray) -> bool:
    """Whether one run flies off where the other does not. A single such path would pass for noise."""
    reach = [np.abs(each - fine[:, :, :1]).max(axis=(0, 2)) for each in (coarse, fine)]
    slack = 1e-9 * np.abs(fine[:, :, 0]).max(axis=0)
    return bool((np.maximum(*reach) > _WILD_RATIO * np.minimum(*reach) + slack).any())


class Judge:
    """Compares means, variances and bounded measures of shape. The arrays are (path, quantity, time)."""

    def __init__(self, paths: float) -> None:
        self._paths = paths
        self._shrinkings: Any = 0

    def compare(self, coarse: np.ndarray, fine: np.ndarray, steps: float, lets: slice) -> Bias:
        runs = np.ascontiguousarray(np.stack([coarse, fine]).transpose(0, 2, 3, 1))
        runs -= runs[1, :, :1].mean(axis=-1, keepdims=True)
        reach = np.abs(runs[1]).max(axis=(1, 2))[:, None]
        reach[reach == 0] = 1.0
        runs /= reach[..., None]  # Squares of very large or small values would not fit.
        spreads = runs.std(axis=-1)
        tolerance = np.clip(steps * _TOLERANCE_PER_STEP, *_DETERMINISTIC_TOLERANCES)
        least_spread = (tolerance + 1e-12 * np.abs(fine[0]) / reach) * np.sqrt(self._paths)
        scale = np.maximum(np.hypot(*spreads) / np.sqrt(2), least_spread)
        scale[self._only_error(runs, spreads, lets)] = np.inf
        return self._differences((runs - runs[1].mean(axis=-1, keepdims=True)) / scale[..., None])

    def _only_error(self, runs: np.ndarray, spreads: np.ndarray, lets: slice) -> np.ndarray:
        """Where the true spread is 0, the bias never gets small beside the spread that the steps cause.

        Such are a variable that is pinned at one time, and a let value that the dynamics conserve.
        """
        self._shrinkings = (self._shrinkings + 1) * (spreads[1] < _SHRINKING * spreads[0])
        found = (self._shrinkings >= 4) & (spreads[1] < 0.005)
        moved = np.abs(runs[:, lets] - runs[:, lets, :1]).mean(axis=(2, 3))
        found[lets] |= (moved[1] < _SHRINKING * moved[0])[:, None]
        return found

    def _differences(self, standard: np.ndarray) -> Bias:
        squares = standard * standard
        bounded = standard / np.sqrt(1 + squares)
        least, most = np.zeros((2, standard.shape[2]))
        # With each measure, its spread for a normal law: one that hardly varies must not be held to less.
        for measure, usual in ((standard, 1.0), (squares, 1.4), (bounded, 0.58), (bounded * bounded, 0.27)):
            differences = measure[1] - measure[0]
            tolerance = np.maximum(measure[1].std(axis=-1), usual) / np.sqrt(self._paths)
            size, error = (
                np.abs(differences.mean(axis=-1)),
                differences.std(axis=-1) / np.sqrt(standard.shape[-1]),
            )
            least = np.maximum(least, ((size - _SIGNIFICANT_ERRORS * error) / tolerance).max(axis=0))
            most = np.maximum(most, ((size + error) / tolerance).max(axis=0))
        return Bias(least, most)
