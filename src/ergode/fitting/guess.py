"""A start for the search, for when the model's own values are far from the data.

From there an exact likelihood leads onto plateaus, such as that of infinitely fast reversion, or is 0. The
mean and the variance of one Euler step are biased, but have neither fault.
"""

from collections.abc import Sequence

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
_ROUNDS = 4
# A start is left alone if it predicts the mean square of the changes to within this factor.
_PLAUSIBLE = 3.0


class Moments(Route):
    """Each variable's change as an independent normal."""

    def __init__(self, part: Part, moves: Moves) -> None:
        self._names, self._moves = (
            part.names,
            Moves(*(each[..., :: len(moves.rows) // _MOST_MOVES + 1] for each in moves)),
        )
        self.rows, self._formulas = self._moves.rows, list[Expression]()
        length, is_valid = symbol("the length"), all_of(leap.rate >= 0 for leap in part.jumps)
        for axis, name in enumerate(part.names):
            mean = part.drift[axis] + total(leap.rate * leap.changes[axis] for leap in part.jumps)
            variance = part.covariance[axis][axis] + total(
                leap.rate * leap.changes[axis] ** 2 for leap in part.jumps
            )
            if not (variance.equals(0) or has_draws([variance])):
                residual = symbol(f"next {name}") - symbol(name) - mean * length
                self._formulas += [residual, where(is_valid, variance * length, np.nan)]

    def table(self, setting: Setting) -> np.ndarray:
        """The residuals and their variances."""
        values = graph.evaluate(self._formulas, setting.at(self._names, self._moves))
        return np.array([np.ravel(values[0::2]), np.ravel(values[1::2])])

    def log_densities(self, setting: Setting) -> np.ndarray:
        residual, variance = self.table(setting)
        return np.where(variance == 0, 0.0, -(np.log(variance) + residual**2 / variance) / 2)


def guess(parts: Sequence[Moments], setting: Setting, free: Free) -> np.ndarray | None:
    """None if the start will do."""

    def table(vector: np.ndarray) -> np.ndarray:
        return np.hstack([part.table(setting.updated(free.values(vector))) for part in parts])

    residual, variance = table(free.start)
    if (
        not (kept := variance > 0).any()
        or 1 / _PLAUSIBLE < np.mean((residual**2 / variance)[kept]) < _PLAUSIBLE
    ):
        return None
    free = with_implied_bounds(parts, setting, free)
    vector, weights = free.start, np.where(kept, variance**-0.5, 0.0)
    in_mean = np.zeros(len(free), bool)
    for _ in range(_ROUNDS):  # Gauss and Newton's method, to which the scale of the data does not matter.
        residual = table(vector)[0]
        steps = 1e-4 * np.maximum(abs(vector), free.scale)
        slopes = np.array([(residual - table(vector + move)[0]) * weights for move in np.diag(steps)])
        if not np.isfinite(slopes).all():
            break
        in_mean[:] = slopes.any(axis=1)
        sizes = np.where(in_mean, np.linalg.norm(slopes, axis=1), np.inf)
        moved = vector + steps * np.linalg.lstsq(slopes.T / sizes, residual * weights, 1e-9)[0] / sizes
        vector = np.where((moved > free.low) & (moved < free.high), moved, vector)
    function = likelihood_of(parts, setting, free)
    return np.where(
        in_mean, vector, improve(lambda at: function(np.where(in_mean, vector, at)), free, vector)
    )
