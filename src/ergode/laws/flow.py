"""Drift and noise as rates between neighbouring cells.

The rates give each step the model's own mean and covariance, so the grid need not be even. The positive
scheme fits them exponentially (Allen and Southwell's form of the Scharfetter-Gummel rates), which widens the
law where drift dominates. The signed scheme instead takes the drift from two cubics, and leans on the one
downstream just enough to damp ripples of the size of a cell.
"""

import functools
import itertools
from collections import defaultdict
from typing import Any

import numpy as np
from scipy import special

from ergode.engine import graph
from ergode.laws.axes import NO_GATES, End, narrowed
from ergode.laws.space import Links, Space

_STEPS = (-2, -1, 1, 2)
# Among those, the nodes of the cubic that leans up and of that which leans down, in their three rotations.
_CUBICS = np.array([np.roll([[1, 2, 3], [2, 1, 0]], -turn, axis=1) for turn in range(3)])
_LEAN, _LEAN_TO_GRADING, _PHASES = 0.3, 6, np.arange(64) / 64
_STEEPEST = 200.0  # A rate against a steeper drift would come too near underflow for elimination.

Offset = tuple[int, ...]


def _slopes(distances: np.ndarray) -> np.ndarray:
    """For each way, the weight of each step in the slope of a cubic through one node behind and two ahead."""
    slopes, (own, second, third) = np.zeros((2, *distances.shape)), distances[_CUBICS]
    slopes[[[0], [1]], _CUBICS[0]] = second * third / (own * (own - second) * (own - third))
    return slopes


class Flow:
    def __init__(self, space: Space, signed: bool, period: float | None) -> None:
        self._space, self._signed, self._period = space, signed, period
        # What depends only on the cells and the exits, kept from one time to the next.
        self._shapes: list[tuple] = []
        self._shut: np.ndarray | None = None  # The states behind a gate that is closed.
        # Steps of one cell, or these less a share of steps of two, which cancels their leading error.
        is_fourth = signed and any(axis.is_smooth for axis in space.axes)
        self._reaches = {1: 4 / 3, 2: -1 / 3} if is_fourth else {1: 1.0}
        self._exits_move = "t" in graph.symbols_in(*space.model.exits, space.model.crossing)

    @functools.cached_property
    def _padded(self) -> np.ndarray:
        """The number of each state, with two more layers for the sink or the states beyond each end."""
        space = self._space
        numbers = np.arange(space.size).reshape(space.shape)
        for number, axis in enumerate(space.axes):
            numbers = numbers.take(
                np.arange(-2, len(axis) + 2), number, mode="wrap" if axis.wraps else "clip"
            )
            for side, layers in enumerate((slice(2), slice(-2, None))):
                if axis.ends[side] is End.OPEN:
                    numbers[(slice(None),) * number + (layers,)] = space.size + 2 * number + side
        return numbers

    def _offset(self, *steps: tuple[int, int]) -> Offset:
        offset = [0] * len(self._space.axes)
        for number, step in steps:
            offset[number] = step
        return tuple(offset)

    def _neighbours(self, offset: Offset) -> np.ndarray:
        cuts = (
            slice(2 + step, 2 + step + len(axis)) for step, axis in zip(offset, self._space.axes, strict=True)
        )
        return self._padded[tuple(cuts)]

    def _distances(self, number: int) -> np.ndarray:
        """To the node at each of the steps, along a first axis before those of the space."""
        axis, shape = self._space.axes[number], [1] * len(self._space.shape)
        shape[number] = count = len(axis)
        nodes = np.array([axis.padded_nodes[2 + step : 2 + step + count] for step in _STEPS])
        return (nodes - axis.nodes).reshape(-1, *shape)

    def links(self, time: float) -> tuple[Links, np.ndarray]:
        """The rates, and the mask of states where they are not defined."""
        space, model = self._space, self._space.model
        if self._exits_move or not self._shapes:
            has_bounds = model.exits or model.is_triggered
            ended = space.ends_flow(space.coordinates, time) if has_bounds else None
            self._shut = None if self._outside is None or ended is None else self._outside & ~ended
            self._shapes = [self._shape(number, time, ended) for number in range(len(space.axes))]
        values = space.evaluate([*model.drift, *model.covariance.values()], time)
        covariance = dict(zip(model.covariance, values[len(model.drift) :], strict=True))
        rates: dict[Offset, Any] = defaultdict(float)
        gaps = {}
        with np.errstate(all="ignore"):
            for number, drift in enumerate(values[: len(model.drift)]):
                gaps[number] = self._shapes[number][0]
                usual = np.where(*self._mean_drift, drift) if self._period else drift
                along = self._along(usual, covariance[number, number], *self._shapes[number])
                if self._period:
                    # Fitted rates would blur a swing to and fro on wide cells, and drown a weak mean drift.
                    down, up = gaps[number][-1], gaps[number][1]
                    swing = (drift - usual) / (up + down)
                    along = {-1: along[-1] - swing * up / down, 1: along[1] + swing * down / up}
                for step, rate in along.items():
                    rates[self._offset((number, step))] = rate
            for pair in [pair for pair in covariance if pair[0] != pair[1]]:
                self._add_diagonals(rates, pair, covariance[pair], gaps)
        stacked = np.empty((len(rates), *space.shape))
        for layer, rate in zip(stacked, rates.values(), strict=True):
            layer[...] = rate
        targets = np.concatenate([self._neighbours(offset) for offset in rates], axis=None)
        broken = ~np.isfinite(stacked).all(axis=0).ravel()
        sources = np.concatenate([np.arange(space.size)] * len(rates))
        if self._shut is not None:
            is_shut = np.pad(self._shut.ravel(), (0, model.stray))
            targets = np.where(is_shut[targets] & ~is_shut[sources], sources, targets)
        return (sources, targets, stacked.ravel()), broken

    @functools.cached_property
    def _outside(self) -> np.ndarray | None:
        """The mask of the states behind a gate, or None if there is no gate."""
        space, masks = self._space, []
        for number, axis in enumerate(space.axes):
            if axis.gates != NO_GATES:
                masks.append(space.along((axis.nodes < axis.gates[0]) | (axis.nodes > axis.gates[1]), number))
        return space.flat(functools.reduce(np.logical_or, masks)).reshape(space.shape) if masks else None

    @functools.cached_property
    def _mean_drift(self) -> tuple[np.ndarray, np.ndarray]:
        """The nodes of the only axis that have a neighbour on each side, and the drift's mean at each."""
        assert self._period
        space, times = self._space, _PHASES.reshape(-1, *[1] * len(self._space.shape)) * self._period
        is_inner = space.along(np.pad(np.ones(len(space.axes[0]) - 2, bool), 1), 0)
        return is_inner, (space.evaluate(space.model.drift, times)[0] + 0 * times).mean(axis=0)

    @np.errstate(all="ignore")
    def _shape(self, number: int, time: float, ended: np.ndarray | None) -> tuple:
        distances = self._distances(number)
        gaps = self._space.gaps.get(number) or {
            step: self._gap(number, step, distances[_STEPS.index(step)], time, ended) for step in (-1, 1)
        }
        if not self._exits_move:
            self._space.gaps[number] = gaps
        if not self._signed:
            return gaps, None, None, None
        shares = np.array([self._reaches.get(abs(step), 0.0) for step in _STEPS])
        curvature = (shares / (distances * (distances - distances[::-1])).T).T
        return gaps, self._is_clear(number, ended), _slopes(distances), curvature

    def _along(self, drift: Any, variance: Any, gaps: dict, clear: Any, slopes: Any, curvature: Any) -> dict:
        down, up = gaps[-1], gaps[1]
        rising, speed = drift > 0, np.abs(drift)
        ahead, behind = np.where(rising, up, down), np.where(rising, down, up)
        pull = speed * ahead
        peclet = np.fmin(2 * pull / variance, _STEEPEST)
        fitted = variance / special.exprel(peclet)
        against = fitted / (behind * (up + down))
        onward = (speed + against * behind) / ahead
        rates = {-1: np.where(rising, against, onward), 1: np.where(rising, onward, against)}
        if not self._signed or not (len(self._reaches) > 1 or np.any(drift)):
            return rates
        # Where cells widen, the cubics themselves feed ripples, which only noise would otherwise damp.
        share = np.minimum(_LEAN + _LEAN_TO_GRADING * np.abs(up / down - 1) * (variance == 0), 1.0)
        lean = share * speed * pull / (pull + variance + 1e-300)
        signed = (drift + lean) / 2 * slopes[0] + (drift - lean) / 2 * slopes[1] + variance * curvature
        return {
            step: np.where(clear, each, rates.get(step, 0.0))
            for step, each in zip(_STEPS, signed, strict=True)
        }

    def _is_clear(self, number: int, ended: np.ndarray | None) -> np.ndarray:
        """Whether two neighbours on each side are ordinary states."""
        space, axis = self._space, self._space.axes[number]
        clear = np.ones(len(axis), bool)
        if not axis.wraps:
            clear[:2] = clear[-2:] = False
        clear = space.along(clear, number)
        if ended is not None:
            barred = ended if self._shut is None else ended | self._shut
            for step in _STEPS:
                clear = clear & ~np.roll(barred, step, number)
        return clear

    def _gap(
        self, number: int, step: int, distance: np.ndarray, time: float, ended: np.ndarray | None
    ) -> np.ndarray:
        """The distance to the next node, or to the point before it where an exit first holds."""
        if ended is None:
            return np.abs(distance)
        space = self._space
        neighbours = self._neighbours(self._offset((number, step))).ravel()
        ended, distance = ended.ravel(), space.flat(distance)
        beside = np.flatnonzero(~ended & (neighbours < space.size) & ended.take(neighbours, mode="clip"))
        if len(beside):
            name, axis = space.model.spatial[number], space.axes[number]
            points = {each: values[:, None] for each, values in space.points(beside).items()}

            def ends(offsets: np.ndarray) -> np.ndarray:
                probes = points[name] + offsets
                if axis.wraps:
                    probes = axis.edges[0] + (probes - axis.edges[0]) % np.ptp(axis.edges)
                return space.ends_flow({**points, name: probes}, time)

            distance[beside] = sum(narrowed(ends, np.zeros(len(beside)), distance[beside])) / 2
        return np.abs(distance).reshape(space.shape)

    def _add_diagonals(self, rates: dict, pair: tuple[int, ...], covariance: Any, gaps: dict) -> None:
        """Covariance moves probability from the axes to the diagonal that it favours."""
        clear = len(self._reaches) > 1 and self._shapes[pair[0]][1] & self._shapes[pair[1]][1]
        for (reach, share), signs in itertools.product(
            self._reaches.items(), ((1, 1), (-1, -1), (1, -1), (-1, 1))
        ):
            rate = (
                np.maximum(covariance * (signs[0] * signs[1]), 0.0) / 2 * np.where(clear, share, reach == 1)
            )
            if not np.any(rate):
                continue
            steps = [(number, sign * reach) for number, sign in zip(pair, signs, strict=True)]
            for number, step in steps:
                axis, side = self._space.axes[number], -(step > 0)
                passable = np.ones(len(axis))
                passable[side] = axis.ends[side] in (End.OPEN, End.WRAP)
                gap = (
                    gaps[number][step] if reach == 1 else np.abs(self._distances(number)[_STEPS.index(step)])
                )
                rate = rate * self._space.along(passable, number) / gap
            rates[self._offset(*steps)] = rate
            for single in steps:
                rates[self._offset(single)] = rates[self._offset(single)] - rate
