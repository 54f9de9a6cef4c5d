"""One linear Gaussian variable whose coefficients change with time, as with a season or a covariate.

Each move is cut into pieces with the coefficients of their middles, which are solved exactly, so that fast
reversion does no harm. Two lengths of piece extrapolate the error to the fourth order.
"""

import copy
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.fitting.transitions import Moves, Route, Setting

_FIRST_PIECES, _FINER = 2, 4
# All moves are compared with this many pieces if that is cheap, since a few could all miss a brief pulse.
_CHECKED_PIECES, _CHEAP_VALUES, _MOST_VALUES = 128, 2e5, 2e7
# The root of the sum over the moves of their squared errors in log density.
_TOLERANCE = 0.01
# Only a switch in time needs so many pieces. Its error falls slowly, so it is allowed ever more, up to this.
_SWITCH_PIECES, _SWITCH_TOLERANCE = (128, 2048), 0.1


def _growth(exponents: np.ndarray) -> np.ndarray:
    """The mean of exp over the way from 0 to each."""
    return np.divide(np.expm1(exponents), exponents, out=np.ones(exponents.shape), where=exponents != 0)


class TimedGaussian(Route):
    """`coefficients` are the drift's slope and level, and the variance. If `logged`, of the logarithm."""

    name = "quadrature"
    is_final = False
    ripple = 0.1
    _is_cut_short = False

    def __init__(self, moves: Moves, coefficients: Sequence[Expression], logged: bool) -> None:
        self.rows, self._coefficients = moves.rows, coefficients
        start, end = moves.start[0], moves.end[0]
        self._moves = moves._replace(start=0 * start, end=np.log(end / start)) if logged else moves
        self._constant = (-np.log(abs(end)) if logged else 0.0) - math.log(2 * math.pi) / 2
        # Even gaps leave a constant slope or variance one value for all moves.
        self._is_even = bool(len(self.rows)) and np.ptp(moves.length) < 1e-9 * moves.length[0]
        self._by_pieces = {_FIRST_PIECES: np.arange(len(self.rows))}

    def _law(self, setting: Setting, moves: Moves, pieces: int) -> np.ndarray:
        """The mean and the log variance at the end of each move."""
        length = (moves.length[:1] if self._is_even else moves.length) / pieces
        times = moves.time + length * (np.arange(pieces)[:, None] + 0.5)
        slope, level, variance = (
            each * length for each in graph.evaluate(self._coefficients, setting.values(times))
        )
        onward = np.broadcast_to(slope, (pieces, slope.shape[-1]))[::-1].cumsum(axis=0)[::-1]
        kept = np.exp(onward - slope)
        mean = moves.start.ravel() * np.exp(onward[0]) + (kept * (level * _growth(slope))).sum(axis=0)
        log_variance = np.log((kept * kept * (variance * _growth(2 * slope))).sum(axis=0))
        return np.array(np.broadcast_arrays(mean, log_variance))

    def _logs(self, setting: Setting, among: np.ndarray, pieces: int) -> np.ndarray:
        moves = self._moves if len(among) == len(self.rows) else self._moves.among(among)
        mean, log_variance = (
            4 * self._law(setting, moves, 2 * pieces) - self._law(setting, moves, pieces)
        ) / 3
        return -(log_variance + (moves.end.ravel() - mean) ** 2 * np.exp(-log_variance)) / 2

    def log_densities(self, setting: Setting) -> np.ndarray:
        logs = np.empty(len(self.rows))
        for pieces, among in self._by_pieces.items():
            logs[among] = self._logs(setting, among, pieces)
        return logs + self._constant

    def refined(self, setting: Setting) -> Self | None:
        """Each move gets the fewest pieces that agree with many more, so a switch costs only its own move."""
        if self._is_cut_short:
            return None
        finer, left, pieces = copy.copy(self), np.arange(len(self.rows)), _FIRST_PIECES
        checked, finer._by_pieces = min(int(_CHEAP_VALUES / len(left)) + 1, _CHECKED_PIECES), {}
        reference = self._logs(setting, left, checked)
        while len(left):
            if _FINER * pieces * len(left) > _MOST_VALUES:
                return finer._cut_short(left) if _FINER * len(left) < _CHEAP_VALUES else None
            if _FINER * pieces > checked:
                reference = self._logs(setting, left, _FINER * pieces)
            tolerance = np.interp(pieces, _SWITCH_PIECES, (_TOLERANCE, _SWITCH_TOLERANCE)) / len(left) ** 0.5
            is_off = abs(self._logs(setting, left, pieces) - reference) > tolerance
            finer._by_pieces |= {} if is_off.all() else {pieces: left[~is_off]}
            left, reference, pieces = left[is_off], reference[is_off], _FINER * pieces
        return finer

    def _cut_short(self, left: np.ndarray) -> Self:
        """The moves that are `left` get what pieces are cheap, and no refinement can follow."""
        pieces = int(_CHEAP_VALUES / len(left))
        self._by_pieces[pieces] = np.union1d(self._by_pieces.get(pieces, left), left)
        self._is_cut_short = True
        return self
