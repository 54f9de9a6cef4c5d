"""The moves of one variable where bridges fail: beside a zero of its noise, or wherever they settle slowly.

Relative to the speed measure the density is smooth, in the coordinate that makes the noise even. So a
few dozen finite volumes suffice, however close the data come, and one eigendecomposition serves all moves.
An end that absorbs is first made to repel, by Doob's transform.
"""

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, special

from ergode.engine import graph
from ergode.engine.blas import one_blas_thread
from ergode.filtering.ends import closed, log_slope, opened
from ergode.fitting.bridges import Bridges
from ergode.fitting.transitions import Moves, Part, Route, Setting

# In typical moves: what counts as near, the longest move that the eigenvectors resolve, and the margin.
_NEAR, _LONGEST, _MARGIN = 4.0, 5.5, 5.0
_CELLS_A_MOVE, _POINTS_A_CELL, _MOST_LEVELS, _MOST_MOVES_WIDE = 3, 4, 6, 60
# In the logarithm of the distance from an end.
_DEPTH, _DEPTH_BESIDE_A_NUMBER, _PROBE_STEP = 34.0, 22.0, 0.02
_PROBES, _MANY_CELLS = 20_000, 300
# How much a finer grid may change the average log density, if it is to replace bridges.
_SOUND = 0.02
# For each of a cubic's four nodes, the other three.
_OTHERS = np.array([[0, 1, 2], [-1, 1, 2], [-1, 0, 2], [-1, 0, 1]])


class _Line(NamedTuple):
    """The variable between two zeros of its noise, which may be infinitely far."""

    part: Part
    low: float
    high: float

    @property
    def is_endless(self) -> bool:
        return self.low == -math.inf and self.high == math.inf

    @property
    def ends(self) -> tuple[float, float]:
        return self.low, self.high

    def closed(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The variable at `opened` points, and its slope."""
        return closed(points, *self.ends), np.exp(log_slope(points, *self.ends))

    def coefficients(self, values: np.ndarray, setting: Setting) -> list[np.ndarray]:
        """The drift and the variance."""
        formulas, point = [self.part.drift[0], self.part.covariance[0][0]], {self.part.names[0]: values}
        return [each + 0 * values for each in graph.evaluate(formulas, setting.values() | point)]

    def even_coordinate(self, data: np.ndarray, setting: Setting) -> tuple[np.ndarray, np.ndarray]:
        """Points of `opened` from end to end, or to far beyond the data, and the integral of 1/noise."""
        top = opened(np.array([data.min(), data.max()]), *self.ends)
        centre = 0.0 if self.high - self.low < math.inf else top[int(self.high == math.inf)]
        below, above = (
            _DEPTH if end == 0 else _DEPTH_BESIDE_A_NUMBER if abs(end) < math.inf else 5.0
            for end in self.ends
        )
        points = centre + np.arange(-below, above, _PROBE_STEP)
        if self.is_endless:
            points = data.min() + np.ptp(data) * np.linspace(-2, 3, _PROBES)
        values, slopes = self.closed(points)
        return points, _integral(slopes / np.sqrt(self.coefficients(values, setting)[1]), points)


def _integral(integrand: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.append(0.0, np.cumsum((integrand[1:] + integrand[:-1]) * np.diff(points)) / 2)


def _log_pieces(logs: np.ndarray, points: np.ndarray, tails: tuple[bool, bool]) -> np.ndarray:
    """The log integral of exp(logs) before the points, between each two and after them, by straight lines."""
    widths, rises = np.diff(points), np.diff(logs)
    inner = np.maximum(logs[1:], logs[:-1]) + np.log(widths * special.exprel(-abs(rises)))
    slopes = rises[0] / widths[0], -rises[-1] / widths[-1]
    first, last = (
        logs[at] - math.log(max(slope, 1e-9)) if has_tail else -math.inf
        for at, slope, has_tail in zip((0, -1), slopes, tails, strict=True)
    )
    return np.concatenate([[first], inner, [last]])


def _extended(at: np.ndarray, points: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Interpolated, and straight beyond the ends."""
    first, last = ((logs[end + 1] - logs[end]) / (points[end + 1] - points[end]) for end in (0, -2))
    return (
        np.interp(at, points, logs)
        + first * np.minimum(at - points[0], 0)
        + last * np.maximum(at - points[-1], 0)
    )


def _slow_modes(diagonal: np.ndarray, beside: np.ndarray, lowest: float) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues above `lowest` and their vectors. Selecting first pays only in a large matrix."""
    if len(diagonal) > _MANY_CELLS:
        return linalg.eigh_tridiagonal(
            diagonal, beside, False, "v", (lowest, math.inf), lapack_driver="stemr"
        )
    roots, modes = linalg.eigh_tridiagonal(diagonal, beside)
    return roots[roots > lowest], modes[:, roots > lowest]


class _Grid:
    """For moves of about one size near one end. `cells`, and twice as many, span `reach` evenly."""

    def __init__(
        self, line: _Line, moves: Moves, even: tuple[np.ndarray, np.ndarray], reach: np.ndarray, cells: int
    ) -> None:
        self._line, self._lengths = line, moves.length
        self._data = opened(np.array([moves.start[0], moves.end[0]]), *line.ends)
        self._places: np.ndarray = (np.interp(self._data, *even) - reach[0]) / (reach[1] - reach[0])
        self._log_slopes = log_slope(self._data[1], *line.ends)
        self._touches = (
            reach[0] == 0 and line.low > -math.inf,
            reach[1] == even[1][-1] and line.high < math.inf,
        )
        fine = np.interp(np.linspace(reach[0], reach[1], 2 * cells * _POINTS_A_CELL + 1), even[1], even[0])
        self._points = np.union1d(fine, even[0][::4][(even[0][::4] > fine[0]) & (even[0][::4] < fine[-1])])
        self._edges: np.ndarray = np.searchsorted(self._points, fine[::_POINTS_A_CELL])
        self._centres = fine[_POINTS_A_CELL // 2 :: _POINTS_A_CELL]
        rates = np.interp(self._points[self._edges], even[0], np.gradient(even[1], even[0]))
        self._log_nearness = np.log(rates * 2 * cells / (reach[1] - reach[0]))

    @one_blas_thread()
    def log_densities(self, setting: Setting) -> np.ndarray:
        values, slopes = self._line.closed(self._points)
        drift, variance = self._line.coefficients(values, setting)
        # The logs of the scale's slope and of the speed measure, by the opened coordinate.
        scale = np.log(slopes) - _integral(2 * drift / variance * slopes, self._points)
        speed = np.log(2 * slopes**2 / variance) - scale
        if not np.isfinite(speed).all():
            return np.full(len(self._lengths), np.nan)
        harmonic, killing = self._transform(scale, speed, setting)
        speed, flux = speed + 2 * harmonic, 2 * harmonic - scale
        killing = np.interp(self._centres, self._points, killing)
        coarse, fine = (self._log_kernel(speed, flux, killing, stride) for stride in (2, 1))
        weight = _extended(self._data[1], self._points, speed - harmonic) - self._log_slopes
        return fine + (fine - coarse) / 3 + weight + _extended(self._data[0], self._points, harmonic)

    def _transform(
        self, scale: np.ndarray, speed: np.ndarray, setting: Setting
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log of a function that is 0 at the ends that absorb, and the rate of killing that it leaves."""
        inward = self._line.coefficients(np.array(self._line.ends), setting)[0] * [1, -1]
        absorbs = self._touches[0] and inward[0] <= 0, self._touches[1] and inward[1] <= 0
        harmonic = np.zeros(len(scale))
        if any(absorbs):
            pieces = _log_pieces(scale, self._points, absorbs)
            harmonic += np.logaddexp.accumulate(pieces[:-1]) if absorbs[0] else 0.0
            harmonic += np.logaddexp.accumulate(pieces[:0:-1])[::-1] if absorbs[1] else 0.0
        return harmonic, 2 * np.exp(scale - speed - harmonic) if all(absorbs) else 0 * harmonic

    def _log_kernel(
        self, speed: np.ndarray, flux: np.ndarray, killing: np.ndarray, stride: int
    ) -> np.ndarray:
        """The log density of each move relative to the speed measure."""
        edges, pieces = self._edges[::stride], _log_pieces(speed, self._points, self._touches)
        masses = np.logaddexp.reduceat(pieces, np.append(0, edges[1:-1] + 1))
        links = flux[edges[1:-1]] + self._log_nearness[::stride][1:-1] - math.log(stride)
        exits = np.append(np.exp(links - masses[:-1]), 0) + np.append(0, np.exp(links - masses[1:]))
        exits += killing.reshape(-1, stride).mean(axis=1)
        couplings = np.exp(links - (masses[1:] + masses[:-1]) / 2)
        roots, modes = _slow_modes(-exits, couplings, -36 / self._lengths.min())
        # Cubics through four centres, mirrored at the ends.
        place = self._places * len(masses) - 0.5
        share, cells = (place % 1)[..., None], np.floor(place).astype(int)[..., None] + np.arange(-1, 3)
        cells = np.minimum(np.maximum(cells, -1 - cells), 2 * len(masses) - 1 - cells)
        weights = ((share[..., None] - _OTHERS) / (np.arange(-1, 3)[:, None] - _OTHERS)).prod(axis=-1)
        own = masses[cells[..., 1]]
        shapes = np.einsum(
            "smc,smck->smk", weights * np.exp((own[..., None] - masses[cells]) / 2), modes[cells]
        )
        sums = (shapes[0] * shapes[1] * np.exp(np.outer(self._lengths, roots))).sum(axis=1)
        return np.log(np.maximum(sums, 1e-16)) - own.sum(axis=0) / 2


def zeros_around(part: Part, axis: int, data: np.ndarray, setting: Setting) -> tuple[float, float] | None:
    """The nearest numbers where a variable's noise vanishes throughout a fit, if walls are only there."""
    variance, walls = part.covariance[axis][axis], part.walls.get(part.names[axis])
    numbers = [float(each.payload) for each in graph.walk([variance]) if each.is_constant]
    given = setting.parameters.numbers
    numbers += [given[name] for name in graph.symbols_in(variance) & given.keys()]
    candidates = np.array([0.0, *numbers, *np.negative(numbers)])
    moved = {name: value * (1 + np.pi * 1e-3) + 1e-9 for name, value in given.items() if name in setting.free}
    point = dict(zip(part.names, data.mean(axis=1), strict=True)) | {part.names[axis]: candidates}
    zeros = candidates[
        graph.evaluate([variance], setting.updated(moved).values(np.pi / 10) | point)[0] + 0 * candidates == 0
    ]
    low = zeros[zeros <= data[axis].min()].max(initial=-math.inf)
    high = zeros[zeros >= data[axis].max()].min(initial=math.inf)
    if (
        walls is not None
        and walls.confines
        and (walls.wraps or [*setting.numbers([walls.low, walls.high])] != [low, high])
    ):
        return None
    is_inside = low < data[axis].min() < data[axis].max() < high
    return (low, high) if is_inside else None


class _Survey:
    """Where the moves lie in the even coordinate, as their distances from each end."""

    def __init__(self, line: _Line, moves: Moves, setting: Setting) -> None:
        self._line, self._moves, data = line, moves, np.array([moves.start[0], moves.end[0]])
        self._even = line.even_coordinate(data, setting)
        places, self.whole = np.interp(opened(data, *line.ends), *self._even), self._even[1][-1]
        self._distances, self._changes = (places, self.whole - places), abs(places[1] - places[0])
        self._pace, self._spread = np.sqrt(np.mean(self._changes**2 / moves.length)), places.std()

    def _size(self, among: np.ndarray) -> float:
        """Of a typical move."""
        return min(self._pace * np.sqrt(self._moves.length[among].mean()), 1.5 * self._spread)

    def groups(self, everywhere: bool) -> Iterator[tuple[np.ndarray, int]]:
        """Moves of about one length near one end, or anywhere, and the number of that end."""
        classes = np.rint(np.log(self._moves.length / np.median(self._moves.length)) / math.log(4))
        ends = (
            [int(self._line.low == -math.inf)] if everywhere else np.flatnonzero(np.isfinite(self._line.ends))
        )
        for members in (classes == each for each in np.unique(classes)):
            size = self._size(members)
            members &= self._changes < _LONGEST * size
            for end in ends:
                if (near := members & (everywhere | (self._distances[end].min(axis=0) < _NEAR * size))).any():
                    yield np.flatnonzero(near), int(end)
                    members &= ~near

    def grid(self, among: np.ndarray, end: int, level: int) -> _Grid:
        size, distances = self._size(among), self._distances[end][:, among]
        reach = np.clip([distances.min() - _MARGIN * size, distances.max() + _MARGIN * size], 0, self.whole)
        cells = math.ceil(_CELLS_A_MOVE * 1.4**level * min(np.ptp(reach) / size, _MOST_MOVES_WIDE))
        reach = self.whole - reach[::-1] if end else reach
        return _Grid(self._line, self._moves.among(among), self._even, reach, max(cells, 8))


class _Gridded(Route):
    """Grids for the groups of moves near a zero of the noise or `everywhere`, and bridges for the others."""

    name = "bridge"
    is_final = False

    def __init__(
        self,
        line: _Line,
        moves: Moves,
        setting: Setting,
        bridged: Callable[[Moves], Bridges],
        everywhere: bool = False,
    ) -> None:
        self.rows, self._line, self._moves, self._everywhere = moves.rows, line, moves, everywhere
        self._level, self._groups, self._grids = 2 * everywhere, [], []
        if (everywhere or not line.is_endless) and np.isfinite(
            (survey := _Survey(line, moves, setting)).whole
        ):
            self._groups = list(survey.groups(everywhere))
            self._grids = [survey.grid(*group, self._level) for group in self._groups]
        self._far = np.ones(len(moves.rows), bool)
        for among, _ in self._groups:
            self._far[among] = False
        self._bridged, self._bridges = bridged, bridged(moves.among(np.flatnonzero(self._far)))
        self.ripple = self._bridges.ripple if self._far.any() else Route.ripple

    def _near(self, setting: Setting) -> np.ndarray:
        logs = np.zeros(len(self.rows))
        for (among, _), grid in zip(self._groups, self._grids, strict=True):
            logs[among] = grid.log_densities(setting)
        return logs

    def log_densities(self, setting: Setting) -> np.ndarray:
        if not self._groups:
            return self._bridges.log_densities(setting)
        logs = self._near(setting)
        logs[self._far] = self._bridges.log_densities(setting)
        return logs

    def refined(self, setting: Setting) -> Self | None:
        given = self._line, self._moves, setting, self._bridged
        # Which moves are near was judged at the start, which may have been far off.
        finer = (self if self._level or self._line.is_endless else type(self)(*given))._finer(setting)
        if not self._everywhere and (finer is None or finer._bridges.is_dear):
            coarse = type(self)(*given, everywhere=True)
            whole = coarse._finer(setting) if coarse._groups else None
            # Grids fail where the data span very many moves, or the drift far outweighs the noise.
            if whole is not None and abs(whole._near(setting) - coarse._near(setting)).mean() < _SOUND:
                return whole
        return finer

    def _finer(self, setting: Setting) -> Self | None:
        if self._everywhere and self._level == _MOST_LEVELS:
            return None
        finer = copy.copy(self)
        finer._level = min(self._level + 1, _MOST_LEVELS)
        if self._groups:
            if not np.isfinite((survey := _Survey(self._line, self._moves, setting)).whole):
                return None
            finer._grids = [survey.grid(*group, finer._level) for group in self._groups]
        if (bridges := self._bridges.refined(setting) if self._far.any() else self._bridges) is None:
            return None
        finer._bridges = bridges
        return finer

    def measured(self, setting: Setting) -> tuple[float, float]:
        value, variance = self._bridges.measured(setting) if self._far.any() else (0.0, 0.0)
        return value + self._near(setting).sum(), variance

    def doubts(self, setting: Setting) -> list[str]:
        return self._bridges.doubts(setting) if self._line.is_endless and self._far.all() else []


def with_grids(part: Part, moves: Moves, setting: Setting, bridged: Callable[[Moves], Bridges]) -> Route:
    """`bridged` gives the bridges for some moves. They take all, but for a lone diffusion."""
    if len(part.names) > 1 or part.jumps or "t" in graph.symbols_in(part.drift[0], part.covariance[0][0]):
        return bridged(moves)
    ends = zeros_around(part, 0, np.hstack([moves.start, moves.end]), setting) if len(moves.rows) else None
    return bridged(moves) if ends is None else _Gridded(_Line(part, *ends), moves, setting, bridged)
