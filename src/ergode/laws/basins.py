"""Wells that jumps make, or between which only runs of jumps carry probability."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.laws.axes import Axis
from ergode.laws.landmarks import Landmarks
from ergode.laws.law import Law
from ergode.laws.mean_drift import mean_drift

_SCANNED = 601
_SITES_TRIED, _UNLIKELY = 3, 1e-9


@dataclass(frozen=True)
class Basins:
    """`wells` are rows, and there are several or none. Along a lone variable, `divides` lie between them.

    `counts` has a row for each well that the sites must reach, if they would not do so unaided.
    """

    wells: np.ndarray
    divides: np.ndarray
    counts: np.ndarray | None = None

    def of(self, axes: Sequence[Axis]) -> np.ndarray:
        """The number of the well for each cell."""
        if len(axes) == 1:
            return self.divides.searchsorted(axes[0].places)
        cells = np.stack(np.meshgrid(*(axis.places for axis in axes), indexing="ij"), axis=-1)
        offsets = (cells[..., None, :] - self.wells) / [np.ptp(axis.edges) for axis in axes]
        return (offsets**2).sum(axis=-1).argmin(axis=-1)


NO_BASINS = Basins(np.empty((0, 0)), np.empty(0))


def basins_of(landmarks: Landmarks) -> Basins:
    """Those that the start leads to, however rarely."""
    model = landmarks.model
    is_noiseless_line = model.noisy == [False]
    if not (model.jumps if is_noiseless_line else model.has_leaps):
        return NO_BASINS
    # Frequent jumps act as a drift too, and may make wells of their own.
    pushed = mean_drift(model).spatial
    if is_noiseless_line:
        drifts = dict.fromkeys([*model.drift, *pushed])
        return max((_basins(landmarks, drift) for drift in drifts), key=lambda each: len(each.wells))
    if {*pushed} <= {*model.drift} or len(wells := landmarks.wells(pushed)) <= max(len(landmarks.wells()), 1):
        return NO_BASINS
    return _basins(landmarks, pushed[0]) if len(pushed) == 1 else Basins(wells, np.empty(0))


def with_more_wells(landmarks: Landmarks, law: Law) -> Landmarks | None:
    """For the mean or likeliest counts of this law, if they make several wells, and more than the start."""
    model = landmarks.model
    if landmarks.held or not model.counted:
        return None
    pushed = mean_drift(model).spatial
    if graph.symbols_in(*pushed).isdisjoint(model.counted):
        return None
    masses = law.masses.reshape(-1, len(law.sites)).sum(axis=0)
    likeliest = np.argsort(-masses)[: min(_SITES_TRIED, (masses > _UNLIKELY).sum())]
    sites = [law.sites.values @ masses / masses.sum(), *law.sites.values.T[likeliest]]
    others = [Landmarks(model, None, dict(zip(model.counted, each, strict=True))) for each in sites]
    best = max([landmarks, *others], key=lambda each: max(len(each.wells()), len(each.wells(pushed)), 1))
    return None if best is landmarks else best


def with_joint_wells(basins: Basins, joint: np.ndarray, dimensions: int) -> Basins:
    """`joint` has a row for each well of the spatial variables and the counts together."""
    places, counts = np.hsplit(joint, [dimensions])
    places = np.unique(places, axis=0) if dimensions else basins.wells
    if len(places) <= max(len(basins.wells), 1):
        return replace(basins, counts=counts)
    return Basins(places, (places[1:, 0] + places[:-1, 0]) / 2 if dimensions == 1 else np.empty(0), counts)


def _basins(landmarks: Landmarks, drift: Expression) -> Basins:
    name = landmarks.model.spatial[0]
    turns, is_well = landmarks.switches(name, drift > 0)
    if is_well.sum() < 2:
        return NO_BASINS
    low, high = (-np.inf, np.inf) if landmarks.model.noisy[0] else _range_reached(landmarks, turns[is_well])
    wells = turns[is_well & (low <= turns) & (turns <= high)]
    divides = turns[turns.searchsorted(wells[:-1], "right")]
    # A wall that cuts a basin short of its well takes the place of that well.
    ends = landmarks.model.system.ends.get(name, (-np.inf, np.inf))
    inside = np.flatnonzero((ends[0] < divides) & (divides < ends[1]))
    if not len(inside):
        return NO_BASINS
    return Basins(np.clip(wells[inside[0] : inside[-1] + 2, None], *ends), divides[inside])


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
