"""The wells of a lone variable without noise, between which only runs of jumps carry probability."""

from dataclasses import dataclass

import numpy as np

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression, cast, symbol
from ergode.engine.functions import total
from ergode.laws.landmarks import Landmarks
from ergode.laws.model import Model

_SCANNED = 601


@dataclass(frozen=True)
class Basins:
    """One of the `divides` lies between each two `wells`. Both are empty unless there are several wells."""

    name: str
    wells: np.ndarray
    divides: np.ndarray

    def of(self, places: np.ndarray) -> np.ndarray:
        return self.divides.searchsorted(places)


NO_BASINS = Basins("", np.empty(0), np.empty(0))


def basins_of(landmarks: Landmarks) -> Basins:
    """Those that the start leads to, however rarely."""
    model = landmarks.model
    if model.noisy != [False] or not model.jumps:
        return NO_BASINS
    # Frequent jumps act as a drift too, and may make wells of their own.
    drifts = dict.fromkeys([model.drift[0], _mean_drift(model)])
    return max((_basins(landmarks, drift) for drift in drifts), key=lambda each: len(each.wells))


def _mean_drift(model: Model) -> Expression:
    """With that of the jumps, if each draw took its mean."""

    def averaged(each: Expression) -> Expression | None:
        return cast(distribution_of(each).mean()) if each.operation == "draw" else None

    name = model.spatial[0]
    pushes = [jump.rate * (jump.results[name] - symbol(name)) for jump in model.jumps if name in jump.results]
    return graph.rewrite([total([model.drift[0], *pushes])], averaged)[0]


def _basins(landmarks: Landmarks, drift: Expression) -> Basins:
    name = landmarks.model.spatial[0]
    turns, is_well = landmarks.switches(name, drift > 0)
    if is_well.sum() < 2:
        return NO_BASINS
    low, high = _range_reached(landmarks, turns[is_well])
    wells = turns[is_well & (low <= turns) & (turns <= high)]
    divides = turns[turns.searchsorted(wells[:-1], "right")]
    # A wall that cuts a basin short of its well takes the place of that well.
    ends = landmarks.model.system.ends.get(name, (-np.inf, np.inf))
    inside = np.flatnonzero((ends[0] < divides) & (divides < ends[1]))
    if not len(inside):
        return NO_BASINS
    return Basins(name, np.clip(wells[inside[0] : inside[-1] + 2], *ends), divides[inside])


def _range_reached(landmarks: Landmarks, wells: np.ndarray) -> tuple[float, float]:
    """Up to the first place on each side that neither the drift nor any jump passes.

    The size of the jumps is no limit, since any number of them can come before the drift has undone one.
    """
    name = landmarks.model.spatial[0]
    first, last = landmarks.spread[name][[0, -1]]
    marks = np.union1d(wells, [first, last])
    marks = np.concatenate([[marks[0] - np.ptp(marks)], marks, [marks[-1] + np.ptp(marks)]])
    places = np.interp(np.linspace(0, len(marks) - 1, _SCANNED), np.arange(len(marks)), marks)
    drift = landmarks.evaluate(landmarks.model.drift, {name: places})[0]
    lowest, highest = places.copy(), places.copy()
    for leaps in landmarks.leaps(name, places):
        np.fmin.at(lowest, leaps.origins, leaps.values[0])
        np.fmax.at(highest, leaps.origins, leaps.values[0])
    is_floor = (places <= first) & (drift > 0) & (np.minimum.accumulate(lowest[::-1])[::-1] >= places)
    is_ceiling = (places >= last) & (drift < 0) & (np.maximum.accumulate(highest) <= places)
    return places[is_floor].max(initial=-np.inf), places[is_ceiling].min(initial=np.inf)
