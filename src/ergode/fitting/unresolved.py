"""Values that lie exactly where a square-root noise vanishes, although the drift leads away from there.

The process is never at such an edge, but can come nearer than rounding or a simulation's steps resolve. So
these values count as "under a limit". There the density is a power of the distance, so its integral follows
from its value at any one point.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from ergode.engine import graph
from ergode.fitting.transitions import Part, Record, Route, Setting

# Of the variance of a move from 1: how far from the edge the density is still a power.
_POWER_LAW = 0.02
# Of the limit: where the unresolved values are put.
_DEPTH, _LEAST_LIMIT = 1e-12, 1e-280
# Less counts as 0, since densities overflow there. Unresolved values are put above it.
_UNDERFLOW = 1e-300
# A drift and a correlation can match fewer moves almost exactly, and then the likelihood has no peak.
_FEWEST_AVOIDING = 20
# In limits: how far from the edge the steps or the rounding that hid those values still distort a move.
_BLURRED = 10
# Of the variance of a move from 1: nearer than this, bridges cannot follow the other variables either.
_CLINGING = 1e-6


class Edge(NamedTuple):
    """The noise along `axis` vanishes at `place`, and the data lie on one `side` of that."""

    axis: int
    place: float
    side: float

    def coefficients(self, part: Part, distance: float, values: dict) -> list[np.ndarray]:
        """The drift away from the edge, and the variance, at a distance from it."""
        formulas = [self.side * part.drift[self.axis], part.covariance[self.axis][self.axis]]
        return graph.evaluate(formulas, values | {part.names[self.axis]: self.place + self.side * distance})


def touched_edges(part: Part, record: Record, setting: Setting) -> Iterator[Edge]:
    for axis, name in enumerate(part.names):
        if name not in graph.symbols_in(part.covariance[axis][axis]):
            continue
        data = record.values[:, record.complete]
        for row, side in ((data[axis].argmin(), 1.0), (data[axis].argmax(), -1.0)):
            place = data[axis, row] * (abs(data[axis, row]) > _UNDERFLOW)
            edge, reach = Edge(axis, place, side), 1e-7 * np.ptp(data[axis])
            values = setting.values(record.times[record.complete[row]])
            values = values | dict(zip(part.names, data[:, row], strict=True))
            drift, variance = edge.coefficients(part, 0.0, values)
            if variance == 0 and drift > 0:
                near, further = (edge.coefficients(part, each, values)[1] for each in (reach, 2 * reach))
                if abs(further / near - 2) < 1e-3:
                    yield edge


def _unit_variance(start: np.ndarray, end: np.ndarray) -> float:
    """Of a move from 1, estimated from the distances of the moves' ends."""
    return np.sum((end - start) ** 2) / end.sum()


def _limit(start: np.ndarray, end: np.ndarray) -> float:
    """From the distances of the moves' ends: as a rule, the least that shows."""
    shown = np.append(start[start > 0], end[end > 0])
    if len(exits := end[(start == 0) & (end > 0)]):
        usual = min(np.median(exits), _POWER_LAW * _unit_variance(start, end))
        # A simulation's steps spread the least values evenly, where the process would crowd them at the edge.
        if len(small := shown[shown <= usual]) and np.median(small) > usual / 10:
            return usual
    return max(shown.min() if len(shown) else 0.0, _LEAST_LIMIT)


class Unresolved(Route):
    """For moves that end under the limit: what turns their density in `record` into a probability.

    `touches` marks the rows that end a move from or to near there, and `avoids` those that end the others,
    unless these are a mere handful.
    """

    def __init__(self, part: Part, record: Record, edge: Edge) -> None:
        self._part, self._edge, moves = part, edge, record.moves()
        distances = abs(record.values[edge.axis] - edge.place)
        start, end = (abs(each[edge.axis] - edge.place) for each in (moves.start, moves.end))
        self._limit = _limit(start, end)
        inside = edge.place + edge.side * max(_DEPTH * self._limit, np.spacing(abs(edge.place)))
        values, self._depth = record.values.copy(), abs(inside - edge.place)
        values[edge.axis, distances < self._limit] = inside
        self.record, self._moves = (
            replace(record, values=values),
            moves.among(np.flatnonzero(end < self._limit)),
        )
        near = max(_BLURRED * self._limit, _CLINGING * _unit_variance(start, end))
        self.rows, is_under = self._moves.rows, np.minimum(start, end) < near
        is_under |= (~is_under).sum() < min(_FEWEST_AVOIDING, is_under.sum())
        self.touches, self.avoids = (
            np.isin(np.arange(len(distances)), moves.rows[each]) for each in (is_under, ~is_under)
        )

    def log_densities(self, setting: Setting) -> np.ndarray:
        moves, distance = self._moves, max(self._depth, 1e-100)
        values = setting.values(moves.time + moves.length * (1 - 1e-9))
        values = values | dict(zip(self._part.names, moves.end, strict=True))
        drift, variance = self._edge.coefficients(self._part, distance, values)
        slope = (self._edge.coefficients(self._part, self._limit, values)[0] - drift) / self._limit
        power = 2 * drift * distance / variance + np.zeros(len(self.rows))
        # Under a small noise the power fades out before the limit. Without that, a chance could exceed 1.
        reach = variance / distance * moves.length * special.exprel(slope * moves.length) / 2
        span = np.maximum(self._limit / reach, 1e-16)  # SciPy's function fails at far smaller ones.
        fading = special.hyp1f1(power, power + 1, -span)
        return np.log(self._depth) + np.log(fading / power) + power * np.log(self._limit / self._depth)
