"""Ripples and steps in a drift, which need finer cells than the law's own width would ask for."""

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import symbol
from ergode.formulas import timing
from ergode.laws.axes import narrowed
from ergode.laws.landmarks import MOST_POINTS, Landmarks
from ergode.laws.meshes import Sizes

_CLOSER = np.linspace(-3, 3, 257)
_WAVES = ("sin", "cos", "remainder", "fmod", "floor", "ceil", "trunc", "rint", "floor_divide")
_RIPPLING = (*_WAVES, "exp", "tanh", "arctan", "erf", "sqrt", "hypot", "call")
_SCANNED, _SCAN_GROUP, _BEND, _MOST_BLOCKS = 256, 32, 2.5, 1500
_MOST_STEPS = 6000
_ABRUPT, _HARMLESS_SHIFT = 0.15, 4e-4


class Ripples:
    """Those along one continuous variable."""

    def __init__(self, landmarks: Landmarks, number: int) -> None:
        self._landmarks, self._model = landmarks, landmarks.model
        self._name = self._model.spatial[number]
        self._centre, self._is_noisy = landmarks.centre[self._name], self._model.noisy[number]
        self._drift, self._variance = self._model.drift[number], self._model.covariance[number, number]

    def exist(self) -> bool:
        """Whether the drift has a function in it that can turn within much less than the law's width."""
        name, parts = self._name, graph.walk([self._drift])
        return self._is_noisy and any(
            each.operation in _RIPPLING and name in graph.symbols_in(each) for each in parts
        )

    def reach_far(self) -> bool:
        """Whether the drift is periodic in part, and no growing noise drowns that far from the start."""
        name = self._name
        if self._landmarks.horizon < np.inf:
            return True
        waves = (each for each in graph.walk([self._drift]) if each.operation in _WAVES)
        places = self._centre + np.array([0.0, -1e6, 1e6])
        near, *far = self._landmarks.evaluate([self._variance], {name: places})[0] + 0 * places
        return name in graph.symbols_in(*waves) and not min(far) > 1e6 * near

    def sizes(self, low: float, high: float) -> Sizes:
        """The blocks that such a drift needs: over one of them, the potential is not far from a parabola."""
        places, spacing = np.linspace(low, high, _SCANNED * _SCAN_GROUP + 2, retstep=True)
        rises, bends = (each.reshape(_SCANNED, -1) for each in self._differences(places))
        with np.errstate(all="ignore"):
            lengths = np.maximum(_BEND * spacing * np.cbrt(1 / (spacing * bends.max(axis=1))), 4 * spacing)
        middles = places[_SCAN_GROUP // 2 : -1 : _SCAN_GROUP]
        order = np.argsort(np.abs(middles - self._centre))
        order = order[np.cumsum(_SCAN_GROUP * spacing / lengths[order]) < _MOST_BLOCKS]
        order = order[lengths[order] < (high - low) / 12]
        abrupt = order[bends.max(axis=1)[order] > _ABRUPT * rises.max(axis=1)[order]]
        sizes = Sizes.of(middles[order], lengths[order])
        if not 0 < len(abrupt) <= MOST_POINTS:  # More are ripples that the scan itself is too coarse for.
            return sizes
        return sizes | self._ledges(places[1 + _SCAN_GROUP * abrupt + bends[abrupt].argmax(axis=1)], spacing)

    def steps(self, low: float, high: float) -> np.ndarray:
        """Where such a drift jumps, as a saw does, unless too often to follow or too little to matter."""
        name, most = self._name, _MOST_BLOCKS if self._model.jumps else _MOST_STEPS
        as_time = graph.substitute([self._drift], {name: symbol("t"), "t": symbol(name)})
        if not (stairs := timing.switches_in(as_time, self._model.equations.variables)):
            return np.empty(0)

        def levels(at: np.ndarray) -> np.ndarray:
            return np.nan_to_num(np.array(self._landmarks.evaluate(stairs, {"t": at}), float))

        places = np.linspace(low, high, 4 * most)
        found = np.flatnonzero(np.diff(levels(places)).any(axis=0))
        bump = self._differences(places)[0].max() * (high - low) / max(len(found), 1)
        if len(found) > most or bump < _HARMLESS_SHIFT / 4:
            return np.empty(0)
        below = levels(places[found, None])
        return narrowed(lambda at: (levels(at) != below).any(axis=0), places[found], places[found + 1], 8)[1]

    def _ledges(self, places: np.ndarray, within: float) -> Sizes:
        """The blocks near places where the drift nearly jumps. Nodes that miss that misplace it by a cell."""
        probes = places[:, None] + within * _CLOSER
        rises, bends = self._differences(probes)
        with np.errstate(all="ignore"):
            widths = (probes[:, 1] - probes[:, 0]) * rises.max(axis=1) / bends.max(axis=1)
            lengths = np.fmax(8 * widths, _HARMLESS_SHIFT / rises.sum(axis=1))
        return Sizes.of(probes[np.arange(len(places)), 1 + bends.argmax(axis=1)], lengths)

    def _differences(self, places: np.ndarray) -> list[np.ndarray]:
        """The sizes of the drift's first and second differences at the inner places, over the variance."""
        formulas = [self._drift, self._variance]
        drift, variance = self._landmarks.evaluate(formulas, {self._name: places})
        with np.errstate(all="ignore"):
            rises, variance = np.diff(drift), (variance + 0 * places)[..., 1:-1]
            found = np.abs(rises[..., 1:]) / variance, np.abs(np.diff(rises)) / variance
        return [np.where(each < np.inf, each, 0.0) for each in found]
