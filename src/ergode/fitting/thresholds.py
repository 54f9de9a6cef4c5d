"""Parameters that place a threshold among the data, as c does in `a if x < c else b` or `max(t - c, 0)`.

The likelihood has a step or a corner wherever the threshold passes a row. So a climb stops at one of many
small peaks, and the curvature there means nothing. Its profile is scanned instead, and its spread measured.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.expression import FLOAT, Expression
from ergode.fitting.free import Free
from ergode.fitting.likelihood import Function, Optimum, depth_of, maximize, polish
from ergode.fitting.transitions import Record, Setting
from ergode.formulas.examples import has_draws

# What a scan leaves on each side, since a regime can fit fewer almost perfectly.
_FEWEST_MOVES = 10
_FIRST_PLACES, _ROUGH_SPLITS, _SPLITS = 10, 10, 36
_FLAT = 0.1  # A fall in the log-likelihood that is too small to tell two places apart.


def _gaps(formulas: Sequence[Expression]) -> Iterator[Expression]:
    """Quantities at whose zeros a formula switches."""
    for each in graph.walk(formulas):
        if each.operation in ("less", "less_equal"):
            yield each.arguments[0] - each.arguments[1]
        elif each.operation == "absolute":
            yield each.arguments[0]


def places_in(
    formulas: Sequence[Expression], names: Sequence[str], record: Record, setting: Setting, free: Free
) -> dict[int, np.ndarray]:
    """For each threshold's axis, the values at which it meets a row."""
    found = {}
    for gap in _gaps(formulas):
        used = graph.symbols_in(gap)
        if len(own := used & {*free.labels}) != 1 or gap.kind is not FLOAT or has_draws([gap]):
            continue
        (name,), point = own, setting.at(names, moves := record.moves())
        if used <= point.keys() and (slope := derivative(gap, name)).is_constant and len(moves.rows):
            # Starting from 0 leaves no rounding error between a root and its row.
            roots = np.sort(0.0 - graph.evaluate([gap / slope], {**point, name: 0.0})[0], axis=None)
            axis = free.labels.index(name)
            if len(_spanning(roots, free.low[axis], free.high[axis])) > 2:
                found[axis] = roots
    return found


def _spanning(roots: np.ndarray, low: float, high: float) -> np.ndarray:
    """Evenly spaced, and also by rank for the sake of skewed data."""
    trimmed = min(_FEWEST_MOVES / len(roots), 0.1)
    ranked = np.quantile(roots, np.linspace(trimmed, 1 - trimmed, _FIRST_PLACES))
    ends = ranked[[0, -1]].clip(low, high)
    places = np.union1d(ranked, np.linspace(ends[0], ends[1], _FIRST_PLACES + 1))
    return places[(places > low) & (places < high)] if ends[0] < ends[1] else places[:0]


class _Scan(NamedTuple):
    """In the order of one threshold's places: the best parameters there, and their log-likelihoods."""

    axis: int
    vectors: np.ndarray
    values: np.ndarray

    @property
    def best(self) -> np.ndarray:
        return self.vectors[self.values.argmax()]

    @property
    def _weights(self) -> np.ndarray:
        weights = np.exp(self.values - self.values.max()) * np.gradient(self.vectors[:, self.axis])
        return weights / weights.sum()

    @property
    def covariance(self) -> np.ndarray:
        return (self.vectors - self.best).T * self._weights @ (self.vectors - self.best)

    def ends(self, level: float, free: Free) -> np.ndarray:
        """Central shares of the likelihood, which for a location cover at their level whatever its shape."""
        shares, places = self._weights.cumsum() - self._weights / 2, self.vectors[:, self.axis]
        low, high = np.interp([(1 - level) / 2, (1 + level) / 2], shares, places)
        is_open = self.values.max() - self.values[[0, -1]] < depth_of(level) ** 2 / 2
        ends = min(low, self.best[self.axis]), max(high, self.best[self.axis])
        return np.where(is_open, [free.low[self.axis], free.high[self.axis]], ends)

    def rounded(self, function: Function, roots: np.ndarray, end: float, side: int) -> float:
        """The lower (0) or upper (1) end, moved out to the next row if the likelihood is flat up to there."""
        above = np.searchsorted(roots, end, "left" if side else "right")
        if not 0 < above < len(roots):
            return end
        edge, vector = roots[above - 1 + side], self.vectors[abs(self.vectors[:, self.axis] - end).argmin()]
        is_own = np.arange(len(vector)) == self.axis
        near, far = (function(np.where(is_own, end + share * (edge - end), vector)) for share in (0.01, 0.99))
        return edge if far > near - _FLAT else end


class Thresholds:
    """Searches among `free`, of which some or none are thresholds. Differences span `reach` standard errors.

    `roots` are the values at which each meets a row, in order and by axis.
    """

    def __init__(self, free: Free, roots: Mapping[int, np.ndarray]) -> None:
        self._free, self._roots = free, roots
        self._places = {
            axis: _spanning(each, free.low[axis], free.high[axis]) for axis, each in roots.items()
        }
        self._moving = ~np.isin(np.arange(len(free)), list(roots))

    def held(self, function: Function, vector: np.ndarray) -> Optimum:
        """The maximum over the other parameters. Thresholds stay, and have a covariance of NaN."""
        free, moving, vector = self._free, self._moving, vector.copy()
        covariance = np.full((len(free), len(free)), np.nan)
        if moving.all():
            return maximize(function, free, vector)
        if not moving.any():
            return Optimum(free, vector, covariance, function(vector))

        def of_others(values: np.ndarray) -> float:
            vector[moving] = values
            return function(vector)

        names = [name for name in free.names if name not in {free.labels[axis] for axis in self._places}]
        found = maximize(of_others, Free(free.values(vector), names, free.bounds))
        vector[moving], covariance[np.ix_(moving, moving)] = found.estimate, found.covariance
        return replace(found, free=free, estimate=vector, covariance=covariance)

    def _scan(self, function: Function, optimum: Optimum, axis: int, reach: float, splits: int) -> _Scan:
        """Each gap that could hold the most of the likelihood is halved in turn."""
        landscape = optimum.landscape(function, reach, self._moving)
        found = {optimum.estimate[axis]: landscape.peak}
        for place in sorted(self._places[axis], key=lambda each: abs(each - optimum.estimate[axis])):
            found[place] = landscape.moved(found[min(found, key=lambda each: abs(each - place))], axis, place)
        for _ in range(splits):
            places = np.array(sorted(found))
            values = np.array([found[each].value for each in places])
            gap = (np.log(np.diff(places)) + np.maximum(values[1:], values[:-1]) / 2).argmax()
            better, place = places[gap + values[gap : gap + 2].argmax()], places[gap : gap + 2].mean()
            found[place] = landscape.moved(found[better], axis, place)
        points, _, values, _ = zip(*(found[each] for each in sorted(found)), strict=True)
        return _Scan(axis, landscape.free.natural(np.array(points)), np.array(values))

    def located(self, function: Function, reach: float) -> tuple["Thresholds", Optimum]:
        """Roughly. One that seems to lie beyond the data is from then on an ordinary parameter."""
        optimum = self.held(function, self._free.start)
        for axis in [*self._places] * min(len(self._places), 2):
            optimum = self.held(function, self._scan(function, optimum, axis, reach, _ROUGH_SPLITS).best)
        inside = {
            axis: self._roots[axis]
            for axis, each in self._places.items()
            if each[0] < optimum.estimate[axis] < each[-1]
        }
        if len(inside) == len(self._places):
            return self, optimum
        return (fewer := Thresholds(self._free, inside)), fewer.held(function, optimum.estimate)

    def measured(
        self, function: Function, optimum: Optimum, reach: float, level: float
    ) -> tuple[Optimum, pd.DataFrame]:
        """The peak, with a covariance and intervals that allow for the doubt about the thresholds."""
        scans = []
        for axis in self._places:
            scans.append(self._scan(function, optimum, axis, reach, _SPLITS))
            optimum = replace(optimum, estimate=scans[-1].best)
            optimum = polish(function, optimum, reach, reach) or self.held(function, optimum.estimate)
        if not (scans and optimum.converged):
            return optimum, optimum.profiled_table(function, level, reach)
        free, estimate, narrow = self._free, optimum.estimate, optimum.covariance
        covariance = np.where(np.outer(self._moving, self._moving), narrow, 0.0)
        covariance += sum(scan.covariance for scan in scans)
        reaches = optimum.ends(function, level, reach, self._moving) - estimate
        ends = (estimate + reaches * np.sqrt(covariance.diagonal() / narrow.diagonal())).clip(
            free.low, free.high
        )
        for scan in scans:
            low, high = scan.ends(level, free)
            rounded = [
                scan.rounded(function, self._roots[scan.axis], *each) for each in ((low, 0), (high, 1))
            ]
            ends[:, scan.axis] = np.clip(rounded, free.low[scan.axis], free.high[scan.axis])
        optimum = replace(optimum, covariance=covariance)
        return optimum, optimum.table_with(ends)
