"""Bridges beside a zero of the noise, in a model with several variables, jumps or time dependence.

Steps converge too slowly there for refinement to notice. But under a noise sqrt(x), with all else held still,
x is a Cox-Ingersoll-Ross process. The same bridges on the same random numbers make nearly the same error in
its density, which is known, so that error can be taken out. So is that of a passenger which it alone carries.
"""

import copy
import functools
import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import special

from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.expression import Expression, cast, symbol
from ergode.engine.functions import log
from ergode.engine.kernel import Kernel
from ergode.fitting.bridge_kernel import BridgeKernel, Passenger
from ergode.fitting.bridges import Bridges, Term
from ergode.fitting.coordinates import flattened, placed
from ergode.fitting.transitions import Moves, Part, Setting, Span
from ergode.fitting.triangles import Vector, cholesky, determinant, dot
from ergode.fitting.unresolved import Edge
from ergode.fitting.vanishing import zeros_around
from ergode.formulas.parameters import Parameters

# Near 0 is under so many times the variance of a move from 1. Beyond this order, the drift keeps paths away.
_NEAR, _HIGHEST_ORDER = 2.5, 4.0
# Bridges fail if the size of the noise changes by this many times itself over one sd of a move.
_STEEP = 2.0
_LEAST_RESOLVED = 1e-20
_CANCELLED, _RIPPLE_AT_AN_EDGE = 1e-3, 1.0
# A fit that has not settled by so many steps is kept from it by the ripples, which only samples smooth.
_LATE_STEPS, _LATE_VARIANCE, _LATE_WORK = 8, 0.005, 3e6
# The coefficients of the held process, and then the level and the slope of a passenger's drift and variance.
_HELD = [f"held {name}" for name in ("level", "slope", "variance", "trend", "tilt", "floor", "spread")]
# A hyperbola for Fourier's inversion, along which the integrand dies away instead of oscillating.
_CONTOUR_STEP = 0.125
_NODES = (np.arange(64)[:, None] + 0.5) * _CONTOUR_STEP - 1j * math.pi / 8
_CONTOUR = np.array([np.sinh(_NODES), np.cosh(_NODES)])
_MOST_BESSEL_TERMS = 500


def _held_symbols(width: int, rides: bool) -> list[str]:
    return [*_HELD[: None if rides else 3], *(f"held mix {axis}" for axis in range(width))]


_passenger_in = functools.lru_cache(maxsize=16)(Passenger)


@functools.lru_cache(maxsize=16)
def _noise_of(part: Part, axis: int) -> list[Expression]:
    """A variable's variance, and its loadings on the normals that the bridges draw."""
    return [
        cast(each) for each in (part.covariance[axis][axis], *cholesky(part.covariance)[axis][: axis + 1])
    ]


class _HeldKernel(BridgeKernel):
    """For a lone square root, whose noise is a mix of the normals that `width` variables would draw."""

    def __init__(self, width: int, rides: bool) -> None:
        (level, slope, variance, trend, tilt, floor, spread), x = map(symbol, _HELD), symbol("x")
        covariance = [[variance * x, cast(0.0)], [cast(0.0), floor + spread * x]]
        both = Part(["x", "y"], [level + slope * x, trend + tilt * x], covariance, [], {})
        both, self._width = replace(flattened(both, {"x": cast(0.5)}, {}), has_passenger=True), width
        super().__init__(both if rides else both.steered, Parameters({}), _held_symbols(width, rides))

    def normals(self, size: int) -> list[Vector]:
        mix = [self.by_move[f"held mix {axis}"] for axis in range(self._width)]
        return [[dot(mix, each)] for each in super().normals(len(mix))]


@functools.cache
def _held_kernel(width: int, rides: bool) -> Kernel:
    return Kernel(_HeldKernel(width, rides))


def _exact(ends: np.ndarray, length: np.ndarray, *coefficients: np.ndarray) -> np.ndarray:
    """The log density of 2 sqrt(x). Without a drift away from it, 0 absorbs."""
    (start, end), (level, slope, variance) = ends, coefficients
    order, scale = 2 * level / variance - 1, 2 / (variance * length * special.exprel(slope * length))
    kept, reached = np.sqrt(start * np.exp(slope * length)), np.sqrt(end)
    bessel = special.ive(np.where(level > 0, order, -order), 2 * scale * kept * reached)
    return np.log(scale * reached * bessel) - scale * (kept - reached) ** 2 + order * np.log(reached / kept)


def _bessel_series(order: np.ndarray, square: np.ndarray) -> np.ndarray:
    """I(order, 2 sqrt(square)) over its first term. Most need few terms, which is far faster than SciPy."""
    sums, orders = np.ones(square.shape, complex), np.broadcast_to(order, square.shape).ravel()
    going, squares, terms = np.arange(sums.size), square.ravel(), sums.flatten()
    for count in range(1, _MOST_BESSEL_TERMS):
        terms *= squares * (1 / (count * (count + orders)))
        sums.ravel()[going] += terms
        if count % 4 == 1:
            kept = abs(terms) > 1e-15
            going, squares, terms, orders = going[kept], squares[kept], terms[kept], orders[kept]
            if not len(going):
                break
    return sums


def _exact_ride(ride: np.ndarray, start: np.ndarray, end: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """The log density of a passenger's change given the ends of x, or NaN where it is too small to resolve.

    It is normal given the integral of x, whose Laplace transform is a ratio of two Bessel kernels.
    """
    length, level, slope, variance, trend, tilt, floor, spread = others
    order = np.where(level > 0, 1, -1) * (2 * level / variance - 1)

    def kernel(cost: Any) -> tuple[np.ndarray, np.ndarray]:
        """An exponent and a factor."""
        rate = np.sqrt(slope * slope + 2 * variance * cost + 1e-10 / length**2)
        ratio = rate / (fall := -np.expm1(-rate * length))
        log_scale = np.log(abs(ratio)) + 1j * np.angle(ratio) - rate * length / 2
        bessel = _bessel_series(order, 4 * start * end / variance**2 * ratio * ratio * (1 - fall))
        return (order + 1) * log_scale - (start + end) * (2 * ratio - rate) / variance, bessel

    area, miss = length * (start + end + variance * length * (order + 2) / 4) / 2, ride - trend * length
    sd = np.sqrt(floor * length + area * (spread + (tilt * length) ** 2 * variance / 4))
    waves, widths = np.where(miss < 0, _CONTOUR.conj(), _CONTOUR)
    waves /= sd
    (logs, factors), (log_whole, whole) = kernel(waves * (spread * waves / 2 - 1j * tilt)), kernel(0.0)
    logs -= log_whole + waves * (1j * miss + floor * length * waves / 2)
    terms = np.exp(logs) * factors * widths / whole
    density = terms.real.sum(axis=0) * _CONTOUR_STEP / math.pi
    return np.log(np.where(density > 1e-7 + 1e3 * abs(terms[-1]), density / sd, np.nan))


def spans_of(part: Part, data: np.ndarray, setting: Setting) -> dict[str, Span]:
    """For each noise that vanishes like a square root at a number beside the data, or at one on each side."""
    found: dict[str, Span] = {}
    point = setting.values() | dict(zip(part.names, data.mean(axis=1), strict=True))
    for axis, name in enumerate(part.names):
        ends = np.array(zeros_around(part, axis, data, setting) or (-math.inf, math.inf))
        if (finite := np.isfinite(ends)).any():
            beside = ends[finite] + np.array([[1, -1], [2, -2]])[:, finite] * 1e-7 * np.ptp(data[axis])
            near, further = graph.evaluate([part.covariance[axis][axis]], point | {name: beside})[0]
            if np.allclose(further / near, 2, rtol=1e-3):
                found[name] = Span(float(ends[finite][0]), 1.0 if finite[0] else -1.0, float(np.ptp(ends)))
    return found


def passenger_of(part: Part, moves: Moves, setting: Setting) -> int | None:
    """A variable on which nothing depends and whose noise vanishes with another's, as a price's can.

    The formulas are tried at and around the data, since a change of coordinates leaves factors that cancel.
    """
    roots = {name for name, power in part.powers.items() if power.equals(0.5)}
    if not roots or part.jumps or not len(moves.rows):
        return None
    parameters, moves = setting.parameters, placed(part, moves, setting)[0]
    point = setting.at(part.names, moves)
    # A coupling may start at 0.
    for name in (*parameters.numbers, *(f"{name}[]" for name in parameters.arrays)):
        point[name] = point[name] + np.pi * 1e-3
    formulas = [*part.drift, *(each for row in part.covariance for each in row)]
    for axis, (name, own) in enumerate(zip(part.names, moves.start, strict=True)):
        if name not in part.walls and graph.symbols_in(part.covariance[axis][axis]) & roots:
            around = own + (1 + np.ptp(own)) * np.array([[-1], [0], [1]])
            tried = np.array(
                np.broadcast_arrays(*graph.evaluate(formulas, point | {name: around}), around)[:-1]
            )
            if (np.ptp(tried, axis=1) <= 1e-10 * abs(tried).max(axis=(0, 1))).all():
                return axis
    return None


def _squares(edge: Edge, points: np.ndarray) -> np.ndarray:
    """The variable of the Cox-Ingersoll-Ross process, from coordinates."""
    return (points[edge.axis] - edge.place) ** 2 / 4


class CorrectedBridges(Bridges):
    def __init__(self, part: Part, moves: Moves, kernel: Kernel, setting: Setting, seed: int) -> None:
        super().__init__(part, moves, kernel, setting, seed)
        # Whether the held process has the passenger too. That is too dear for the first search.
        self._rides = False
        self._near = self._near_moves(setting)

    def _at_ends(self, moves: Moves, setting: Setting) -> dict[str, Any]:
        """Values for formulas. The power by which a density grows toward 0 is that at the end of the move."""
        values = setting.values(moves.time + moves.length * (1 - 1e-9))
        return values | dict(zip(self._part.names, moves.end, strict=True))

    def _held(self, edge: Edge, moves: Moves, setting: Setting) -> np.ndarray:
        """The coefficients of `_HeldKernel`, for each of these placed moves."""
        part, axis, values = self._part, edge.axis, self._at_ends(moves, setting)
        variance, *row = graph.evaluate(_noise_of(part, axis), values)
        far = np.maximum(_squares(edge, moves.start), _squares(edge, moves.end)) + variance * moves.length / 4
        points = edge.place + 2 * edge.side * np.sqrt([1e-7 * far, far])
        pull = graph.evaluate([part.drift[axis]], values | {part.names[axis]: points})[0]
        level, drift = (points - edge.place) * pull / 2 + variance / 4
        mix = [edge.side * each / np.sqrt(variance) for each in row] + [0.0] * (
            len(part.steered.names) - len(row)
        )
        held = [level, (drift - level) / far, variance]
        if self._rides:
            rates = _passenger_in(part).trend, _passenger_in(part).variance
            for rate in graph.evaluate(rates, values | {part.names[axis]: points}):
                near, further = rate + 0 * points
                held += [near - 1e-7 * (further - near), (further - near) / far]
            held[5] = held[5].clip(0)
        return np.array(np.broadcast_arrays(*held, *mix))

    def _near_moves(self, setting: Setting) -> dict[Edge, np.ndarray]:
        found, part, moves = {}, self._part, placed(self._part, self._moves, setting)[0]
        for name in (name for name, power in part.powers.items() if power.equals(0.5)):
            low, high = setting.numbers([part.walls[name].low, part.walls[name].high])
            axis = part.names.index(name)
            is_low = moves.start[axis] + moves.end[axis] < low + high
            for edge, is_own in ((Edge(axis, low, 1), is_low), (Edge(axis, high, -1), ~is_low)):
                level, _, variance, *_ = self._held(edge, moves, setting)
                nearest = np.minimum(_squares(edge, moves.start), _squares(edge, moves.end))
                is_near = is_own & (nearest < _NEAR * variance * moves.length)
                if len(among := np.flatnonzero(is_near & (abs(2 * level / variance - 1) < _HIGHEST_ORDER))):
                    found[edge] = among
        return found

    def _errors(self, edge: Edge, given: Moves, setting: Setting, batch: int) -> np.ndarray:
        """Of the log densities of some moves, by whole and by half steps."""
        moves = placed(self._part, given, setting)[0]
        held, width = self._held(edge, moves, setting), len(self._part.steered.names)
        start, end = _squares(edge, moves.start), _squares(edge, moves.end)
        # A density follows a power down to 0, far below what the coordinate can resolve.
        origin, side, _ = self._part.spans.get(self._part.names[edge.axis], Span())
        values = side * (np.array([given.start[edge.axis], given.end[edge.axis]]) - origin)
        true_ends = np.where((values < _LEAST_RESOLVED) & (edge.side > 0), values, [start, end])
        exact, ride = _exact(true_ends, moves.length, *held[:3]), np.zeros(len(start))
        if self._rides:
            middle = {self._part.names[0]: (moves.start[0] + moves.end[0]) / 2}
            (slope,) = graph.evaluate(
                _passenger_in(self._part).slopes, self._at_ends(moves, setting) | middle
            )
            ride = moves.end[1] - moves.start[1] - slope * (moves.end[0] - moves.start[0])
            exact += _exact_ride(ride, start, end, moves.length, *held[: len(_HELD)])
        kernel, logs = _held_kernel(width, self._rides), []
        buffers = dict(zip(_held_symbols(width, self._rides), held, strict=True))
        for image in (2, -2):
            ends = np.array([[2 * np.sqrt(start) - 2, 0 * ride], [image * np.sqrt(end) - 2, ride]])
            own = moves._replace(start=ends[0], end=ends[1])
            logs.append(self._launch(kernel, Term((), ((1, 0),), own.rows, own), buffers, batch))
        errors = np.logaddexp(*logs) - exact
        return np.where(np.isfinite(errors), errors, 0.0)

    def _weighed_terms(self, setting: Setting, batch: int) -> list[np.ndarray]:
        weighed = super()._weighed_terms(setting, batch)
        moves = placed(self._part, self._moves, setting)[0] if self._near else self._moves
        for edge, among in self._near.items():
            errors, nears = (
                np.zeros((2, len(self.rows))),
                _squares(edge, moves.end) < _squares(edge, moves.start),
            )
            errors[:, among] = self._errors(edge, self._moves.among(among), setting, batch)
            for term, logs in zip(self._terms, weighed, strict=True):
                pairs = zip(term.counts, self._part.jumps, strict=True)
                is_continuous = all(leap.changes[edge.axis].equals(0) for count, leap in pairs if count)
                # A path that jumps away from the edge is not like one that has to diffuse all the way.
                logs -= (errors * (is_continuous | nears))[:, term.among]
        return weighed

    def refined(self, setting: Setting) -> Self | None:
        moved = copy.copy(self)
        moved._near = self._near_moves(setting)
        moved._rides = self._part.has_passenger and len(self._part.names) == 2
        finer = super(CorrectedBridges, moved).refined(setting)
        # Paths that graze an edge put ripples in whatever part of the weight the correction does not cancel.
        if finer is not None and finer._near and finer.pilot_variance > _CANCELLED:
            finer.ripple, finer.grazes = max(finer.ripple, _RIPPLE_AT_AN_EDGE), True
            if finer._steps >= _LATE_STEPS:
                finer.quieten(_LATE_VARIANCE, _LATE_WORK)
        return finer

    def doubts(self, setting: Setting) -> list[str]:
        """Of zeros that no coordinate has taken away."""
        part, moves = self._part.steered, placed(self._part, self._moves, setting)[0]
        # Right at an edge, the slopes would be all rounding.
        for name, start, end in zip(part.names, moves.start, moves.end, strict=False):
            if name in part.spans:
                low, high = setting.numbers([part.walls[name].low, part.walls[name].high])
                margin = 0.01 * np.std(end - start)
                end[:] = end.clip(low + margin, high - margin)
        volume = log(determinant(cholesky(part.covariance)))
        slopes = [derivative(volume, name) for name in part.names]
        variance = cast(dot(slopes, [dot(row, slopes) for row in part.covariance]))
        is_steep = graph.evaluate([variance], self._at_ends(moves, setting))[0] * moves.length > _STEEP**2
        is_steep = is_steep | self._lingers(moves, setting)
        return bool(is_steep.any()) * [
            f"The noise of {', '.join(map(repr, self._part.names))} nearly vanishes in {is_steep.sum():,} of "
            "the rows. Bridges are inaccurate there, so the estimates can be off by half a standard error or "
            "more. Fit a StateSpace to check them."
        ]

    def _lingers(self, moves: Moves, setting: Setting) -> np.ndarray:
        """Where an edge attracts. A passenger then favours other paths than those of x alone."""
        found = np.zeros(len(moves.rows), bool)
        for edge, among in self._near.items() if self._part.has_passenger and not self._rides else ():
            level, _, variance, *_ = self._held(edge, moves.among(among), setting)
            found[among] |= level < variance / 4
        return found
