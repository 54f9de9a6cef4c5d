"""Estimate the bias of a step size from two coupled ensembles, one with twice the steps of the other."""

from typing import Any, NamedTuple

import numpy as np

from ergode.paths.form import Form

# A variable without any spread is resolved to this share of the range that it covers: the first
# while that is cheap, the second once it takes a million steps.
_DETERMINISTIC_TOLERANCES = (1e-6, 1e-4)
_TOLERANCE_PER_STEP = 1e-10
_SIGNIFICANT_ERRORS = 4.0
_WILD_RATIO = 6.0
# Of the middle half of the paths, in standard deviations. A normal law has 1.35.
_NARROW_BULK, _NARROWEST_BULK = 0.35, 1e-6
_PATHS_FOR_QUARTILES = 128
_SHRINKING = 0.85
_UNRELATED = 0.05
# Other times are looked at only in case the runs agree at the outputs by accident.
_WEIGHT_BETWEEN_OUTPUTS = 0.2
# The spread of each measure for a normal law: one that hardly varies must not be held to less.
_USUAL_SPREADS = np.array([1.0, 1.4, 0.58, 0.27])[:, None, None]


class Bias(NamedTuple):
    """At each time, in units of the sampling error: what the bias at least is, and what it at most is."""

    least: np.ndarray
    most: np.ndarray


def _mean(values: np.ndarray) -> np.ndarray:
    return np.add.reduce(values, axis=-1) / values.shape[-1]


def _mean_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In one pass each, since a small call spends most of its time here. No mean may dwarf its spread."""
    mean = _mean(values)
    return mean, np.sqrt(np.abs(np.einsum("...i,...i", values, values) / values.shape[-1] - mean * mean))


def _is_wild(coarse: np.ndarray, fine: np.ndarray) -> bool:
    """Whether one run flies off where the other does not. A single such path would pass for noise."""
    reach = [np.abs(each - fine[:, :, :1]).max(axis=(0, 2)) for each in (coarse, fine)]
    slack = 1e-9 * np.abs(fine[:, :, 0]).max(axis=0)
    return bool((np.maximum(*reach) > _WILD_RATIO * np.minimum(*reach) + slack).any())


def are_unrelated(coarse: np.ndarray, fine: np.ndarray) -> bool:
    """Whether in each path, some quantity at some time differs by a good part of the range that it covers."""
    return bool((abs(coarse - fine).max(axis=2) > _UNRELATED * np.ptp(fine, axis=2)).any(axis=1).all())


def _with_bulks(standard: np.ndarray, rows: list[int]) -> np.ndarray:
    """Where a few far paths make the spread, no error in all the others would show beside it.

    So add such quantities again, on a logarithmic scale around their median. The axes are (run, quantity,
    time, path), and spreads are at most 1.
    """
    some = np.sort(standard[1, rows, :, :_PATHS_FOR_QUARTILES])
    low, middle, high = (some[..., some.shape[-1] * quarter // 4, None] for quarter in (1, 2, 3))
    is_narrow = (high > low) & (high - low < _NARROW_BULK * _mean_and_spread(standard[1, rows])[1][..., None])
    if not is_narrow.any():
        return standard
    kept = is_narrow.any(axis=(1, 2))
    unit = np.where(is_narrow, np.maximum(high - low, _NARROWEST_BULK), np.inf)[kept]
    bulks = np.arcsinh((standard[:, np.compress(kept, rows)] - middle[kept]) / unit)
    return np.concatenate([standard, bulks], axis=1)


class Judge:
    """Compares means, variances and bounded measures of shape. The arrays are (path, quantity, time)."""

    def __init__(self, form: Form, paths: float, wanted: np.ndarray) -> None:
        self._weights = np.where(wanted, 1.0, _WEIGHT_BETWEEN_OUTPUTS)
        self._paths, self._flowing = paths, form.rows_of(form.equations.flowing)
        self._lets = slice(len(form.reals) - len(form.equations.lets), len(form.reals))
        # The law of a root may crowd at its wall over any number of decades, and no step would follow them.
        self._smooth = form.rows_of(name for name in form.equations.flowing if name not in form.fading)
        self._shrinkings: Any = 0

    def compare(self, coarse: np.ndarray, fine: np.ndarray, steps: float) -> Bias | None:
        """None if the runs are too far apart to be compared."""
        with np.errstate(all="ignore"):
            if _is_wild(coarse[:, self._flowing], fine[:, self._flowing]):
                return None
            standard = self._standardised(coarse, fine, steps)
            found = self._differences(_with_bulks(standard, self._smooth))
        return found if np.isfinite(found.most).all() else None

    def _standardised(self, coarse: np.ndarray, fine: np.ndarray, steps: float) -> np.ndarray:
        runs = np.empty((2, *fine.shape[1:], len(fine)))
        runs[0], runs[1] = coarse.transpose(1, 2, 0), fine.transpose(1, 2, 0)
        runs -= _mean(runs[1, :, :1])[..., None]
        reach = np.abs(runs[1]).max(axis=(1, 2))[:, None]
        reach[reach == 0] = 1.0
        runs /= reach[..., None]  # Squares of very large or small values would not fit.
        centred = runs - _mean(runs[1])[..., None]
        spreads = _mean_and_spread(centred)[1]
        least, most = _DETERMINISTIC_TOLERANCES
        tolerance = min(max(steps * _TOLERANCE_PER_STEP, least), most)
        least_spread = (tolerance + 1e-12 * np.abs(fine[0]) / reach) * self._paths**0.5
        scale = np.maximum(np.hypot(*spreads) / 2**0.5, least_spread)
        scale[self._only_error(runs, spreads, self._lets)] = np.inf
        return centred / scale[..., None]

    def _only_error(self, runs: np.ndarray, spreads: np.ndarray, lets: slice) -> np.ndarray:
        """Where the true spread is 0, the bias never gets small beside the spread that the steps cause.

        Such are a variable that is pinned at one time, and a let value that the dynamics conserve.
        """
        varies = (runs[0] != runs[0, ..., :1]).any(axis=-1)  # Rounding gives equal values a spread too.
        self._shrinkings = (self._shrinkings + 1) * (varies & (spreads[1] < _SHRINKING * spreads[0]))
        found = (self._shrinkings >= 4) & (spreads[1] < 0.005)
        if lets.stop > lets.start:
            moved = np.abs(runs[:, lets] - runs[:, lets, :1]).mean(axis=(2, 3))
            found[lets] |= (moved[1] < _SHRINKING * moved[0])[:, None]
        return found

    def _differences(self, standard: np.ndarray) -> Bias:
        measures = np.empty((4, *standard.shape))
        measures[0] = standard
        np.square(standard, out=measures[1])
        np.divide(standard, np.sqrt(1 + measures[1]), out=measures[2])
        np.square(measures[2], out=measures[3])
        tolerance = np.maximum(_mean_and_spread(measures[:, 1])[1], _USUAL_SPREADS) / self._paths**0.5
        mean, spread = _mean_and_spread(measures[:, 1] - measures[:, 0])
        size, error = np.abs(mean) / tolerance, spread / (tolerance * standard.shape[-1] ** 0.5)
        least = np.maximum((size - _SIGNIFICANT_ERRORS * error).max(axis=(0, 1)), 0.0)
        return Bias(least * self._weights, (size + error).max(axis=(0, 1)) * self._weights)
