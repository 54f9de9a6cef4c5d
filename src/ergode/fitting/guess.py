"""A start for the search, for when the model's own values are far from the data.

From there an exact likelihood leads onto plateaus, such as that of infinitely fast reversion, or is 0. The
mean and the variance of one Euler step are biased, but have neither fault.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression, symbol, where
from ergode.engine.functions import all_of, total
from ergode.fitting.free import Free
from ergode.fitting.likelihood import improve
from ergode.fitting.refinement import likelihood_of, with_implied_bounds
from ergode.fitting.transitions import Moves, Part, Route, Setting
from ergode.formulas.examples import has_draws

_MOST_MOVES = 2000
_ROUNDS = 3
# A start is left alone if it predicts the spread and the size of the changes to within this factor.
_PLAUSIBLE = 3.0


@functools.lru_cache(maxsize=16)
def _residuals_and_variances(part: Part) -> list[Expression]:
    length, is_valid, formulas = symbol("the length"), all_of(leap.rate >= 0 for leap in part.jumps), []
    for axis, name in enumerate(part.names):
        mean = part.drift[axis] + total(leap.rate * leap.changes[axis] for leap in part.jumps)
        variance = part.covariance[axis][axis] + total(
            leap.rate * leap.changes[axis] ** 2 for leap in part.jumps
        )
        if not (variance.equals(0) or has_draws([variance])):
            residual = symbol(f"next {name}") - symbol(name) - mean * length
            formulas += [residual, where(is_valid, variance * length, np.nan)]
    return formulas


class Moments(Route):
    """Each variable's change as an independent normal, with the moments at its start or `halfway` along."""

    def __init__(self, part: Part, moves: Moves, halfway: bool = False) -> None:
        self._names, self._moves = (
            part.names,
            moves.among(np.arange(0, len(moves.rows), len(moves.rows) // _MOST_MOVES + 1)),
        )
        if halfway:
            start, end = self._moves.start, self._moves.end
            self._moves = self._moves._replace(start=(start + end) / 2, end=end + (end - start) / 2)
        self.rows, self._formulas = self._moves.rows, _residuals_and_variances(part)

    def table(self, setting: Setting) -> np.ndarray:
        """The residuals and their variances."""
        values = graph.evaluate(self._formulas, setting.at(self._names, self._moves))
        return np.array([np.ravel(values[0::2]), np.ravel(values[1::2])])

    def log_densities(self, setting: Setting) -> np.ndarray:
        residual, variance = self.table(setting)
        return np.where(variance == 0, 0.0, -(np.log(variance) + residual**2 / variance) / 2)


class _LeastSquares:
    """Gauss and Newton's method, to which the scale of the data does not matter."""

    def __init__(self, residuals: Callable[[np.ndarray], np.ndarray], free: Free) -> None:
        self._residuals, self._free = residuals, free
        self.in_mean = np.zeros(len(free), bool)

    def _miss(self, vector: np.ndarray) -> float:
        return np.nan_to_num(np.linalg.norm(self._residuals(vector)), nan=np.inf)

    def _slope(self, vector: np.ndarray, residual: np.ndarray, axis: int) -> np.ndarray:
        """From a step that is long enough to show beside the residuals."""
        step, slope = 1e-4 * np.maximum(abs(vector), self._free.scale)[axis], 0 * residual
        for _ in range(3):
            fall = residual - self._residuals(vector + step * (np.arange(len(vector)) == axis))
            if not np.isfinite(fall).all():
                break
            slope, share = fall / step, np.linalg.norm(fall) / np.linalg.norm(residual)
            if not share < 1e-4:
                break
            step *= 1e-3 / max(float(share), 1e-13)
        return slope

    def _moved(self, vector: np.ndarray, moving: np.ndarray, rounds: int) -> np.ndarray:
        for _ in range(rounds * moving.any()):
            axes, residual = np.flatnonzero(moving), self._residuals(vector)
            slopes = np.array([self._slope(vector, residual, axis) for axis in axes.tolist()])
            sizes, moved = np.linalg.norm(slopes, axis=1), vector.copy()
            if not np.isfinite(sizes).all():
                break
            self.in_mean[axes] |= sizes > 0
            sizes[sizes == 0] = np.inf
            moved[axes] += np.linalg.lstsq(slopes.T / sizes, residual, 1e-11)[0] / sizes
            vector = np.where((moved > self._free.low) & (moved < self._free.high), moved, vector)
        return vector

    def solve(self) -> np.ndarray:
        start = self._free.start
        options = [self._moved(start, np.ones(len(start), bool), 1)]
        # In a product such as kappa*theta, one factor overshoots if the other was far off. Hold each in turn.
        if self._miss(options[0]) > self._miss(start):
            masks = self.in_mean & ~np.eye(len(start), dtype=bool)[self.in_mean]
            options += [self._moved(options[0], moving, 2) for moving in masks]
        return min((self._moved(each, self.in_mean, _ROUNDS) for each in options), key=self._miss)


def guess(parts: Sequence[Moments], setting: Setting, free: Free) -> np.ndarray | None:
    """None if the start will do."""

    def table(vector: np.ndarray) -> np.ndarray:
        return np.hstack([part.table(setting.updated(free.values(vector))) for part in parts])

    residual, variance = table(free.start)
    scores = (residual / np.sqrt(variance))[kept := variance > 0]
    if not kept.any() or (scores.var() > 1 / _PLAUSIBLE and np.mean(scores**2) < _PLAUSIBLE):
        return None
    free = with_implied_bounds(parts, setting, free)
    weights = np.where(kept, variance**-0.5, 0.0)

    def residuals(vector: np.ndarray) -> np.ndarray:
        try:
            return table(vector)[0] * weights
        except ValueError:  # As for a correlation beyond 1.
            return np.nan * weights

    squares = _LeastSquares(residuals, free)
    vector, in_mean = squares.solve(), squares.in_mean
    function = likelihood_of(parts, setting, free)
    return np.where(
        in_mean, vector, improve(lambda at: function(np.where(in_mean, vector, at)), free, vector)
    )
