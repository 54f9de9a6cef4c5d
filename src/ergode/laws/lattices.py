"""Continuous variables that visit only separate points, such as a price that moves in ticks or doubles.

A passage follows them exactly, like counts: cells would smear a point over a threshold that lies on it.
"""

import numpy as np

from ergode.engine import graph
from ergode.formulas.system import System
from ergode.laws.outcomes import TooLargeError
from ergode.laws.pieces import Pieces

_MOST_POINTS = 300_000
_ROUNDING = 1e-10


def keeps_to_points(system: System, name: str) -> bool:
    """Whether it starts at one point, and only ever moves to one of a few others."""
    equations = system.equations
    updates = [term.expression for other, term in equations.updates if other == name]
    others = graph.symbols_in(*updates) & {*equations.names, "t"} - system.discrete - {name}
    if name in equations.flowing or name not in system.start or others:
        return False
    return not any(Pieces({name: each}, [], [name]).has_continuum for each in updates)


class Lattice:
    """The points met so far. Two ways to one point differ by rounding, and are given the same value.

    Near 0 that rounding is relative to the `step`, if fixed amounts are added.
    """

    def __init__(self, step: float) -> None:
        self._points, self._step = np.zeros(1), step

    def snapped(self, values: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(values, return_inverse=True)
        finite = np.flatnonzero(np.isfinite(distinct))
        found = distinct[finite]
        slack = _ROUNDING * (np.abs(found) + self._step)
        is_new = ~(np.abs(self._at_least(found - slack) - found) <= slack)
        is_new &= np.diff(found, prepend=-np.inf) > slack
        if is_new.any():
            self._points = np.insert(
                self._points, np.searchsorted(self._points, found[is_new]), found[is_new]
            )
        if len(self._points) > _MOST_POINTS:
            raise TooLargeError(f"A variable visits more than {_MOST_POINTS:,} points. Use simulate instead.")
        distinct[finite] = self._points[np.searchsorted(self._points, found + slack, "right") - 1]
        return distinct[places]

    def guessed(self, values: np.ndarray) -> np.ndarray:
        """Likewise for sums of many steps, which are further from the decimals that single steps reach."""
        short = values.round(9)
        is_short = np.abs(short - values) <= _ROUNDING / 100 * (np.abs(values) + self._step)
        return self.snapped(np.where(is_short, short + 0.0, values))

    def _at_least(self, values: np.ndarray) -> np.ndarray:
        return self._points.take(np.searchsorted(self._points, values), mode="clip")
