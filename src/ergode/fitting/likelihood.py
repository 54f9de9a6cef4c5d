"""Maximise a smooth log-likelihood over bounded parameters, and measure its curvature there.

Newton's method serves a few parameters and a plain peak, and BFGS on central differences the rest. SciPy's
methods are not used because a likelihood is often -inf or NaN just beside the path, where their line searches
give up and report success.
"""

import collections
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import pandas as pd

from ergode.errors import warn
from ergode.fitting.free import Free
from ergode.fitting.intervals import Landscape
from ergode.fitting.newton import Search, newton
from ergode.fitting.ridges import Profiles, firm_among

_MOST_ITERATIONS = 500
_MOST_RESTARTS = 6
_LONGEST_STEP = 2.0
# In units of log-likelihood: what may be left to gain, and what counts as no change at all.
_TOLERANCE, _NEGLIGIBLE = 1e-9, 1e-4
# A climb that gains less over a few steps for each parameter is on a ridge, which profiles follow faster.
_CREEPING = 0.01
# Below this eigenvalue of the information, scaled to a unit diagonal, a direction counts as flat.
_FLAT = 1e-6
_NO_CURVATURE, _ROUNDING = 1e-7, 1e-15
_MOST_FOR_NEWTON, _MOST_FOR_PROFILES = 6, 24
_FINE = Search(reach=5e-3, near=1e-2, longest=_LONGEST_STEP)
# A peak is plain if no standard error is wider, in unbounded coordinates, and no correlation is nearer to 1.
_WIDEST_PLAIN, _FLATTEST_PLAIN = 1.0, 1e-3

# In standard errors: the differences on a likelihood without ripples.
SMOOTH_REACH = 0.03

_COLUMNS = pd.Index(["estimate", "stderr", "low", "high"])

Function = Callable[[np.ndarray], float]
# For a point, a cheaper function with the same gradient there, such as EM's expected log-likelihood.
Tangent = Callable[[np.ndarray], Function] | None


@dataclass(frozen=True)
class Optimum:
    """`covariance` is NaN for a parameter at a bound, or one that the data do not determine.

    `allowances` are the standard errors by which the low and the high ends of intervals reach further.
    """

    free: Free
    estimate: np.ndarray
    covariance: np.ndarray
    log_likelihood: float
    converged: bool = True
    doubts: tuple[str, ...] = ()
    allowances: np.ndarray | float = 0.0

    def announced(self) -> "Optimum":
        """Itself, after a warning for each doubt."""
        for doubt in self.doubts:
            warn(doubt)
        return self

    @property
    def values(self) -> dict:
        return self.free.values(self.estimate)

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """`Fit.params`. Intervals are symmetric in the logarithm or logit of a bounded parameter."""
        free, stderr = self.free, np.sqrt(np.diag(self.covariance))
        reach = (depth_of(level) + self.allowances) * stderr * np.array([[-1], [1]])
        point = free.unbounded(self.estimate)
        with np.errstate(all="ignore"):
            inside = free.natural(point + reach / free.slopes(point))
        low, high = np.where(free.bounded, inside, self.estimate + reach)
        return estimates_table(free.labels, self.estimate, stderr, low, high)

    def profiled_table(self, function: Function, level: float, reach: float = SMOOTH_REACH) -> pd.DataFrame:
        """With intervals from the profiles of this log-likelihood, if its peak was found."""
        if not self.converged:
            return self.table(level)
        return self.table_with(self.ends(function, level, reach))

    def table_with(self, ends: np.ndarray) -> pd.DataFrame:
        return estimates_table(self.free.labels, self.estimate, np.sqrt(self.covariance.diagonal()), *ends)

    def ends(
        self,
        function: Function,
        level: float,
        reach: float = SMOOTH_REACH,
        moving: np.ndarray | None = None,
        among: np.ndarray | bool = True,
    ) -> np.ndarray:
        """Of the profile intervals of those `among` a mask, with the `moving` ones, or all, fitted afresh."""
        moving = np.ones(len(self.free), bool) if moving is None else moving
        with np.errstate(all="ignore"):
            depths = np.full((2, len(self.free)), depth_of(level) + self.allowances)
            return self.landscape(function, reach, moving).ends(depths, among)

    def landscape(self, function: Function, reach: float, moving: np.ndarray) -> Landscape:
        return Landscape(guarded(function), self.free, self.estimate, self.covariance, reach, moving)


@functools.lru_cache(maxsize=16)
def _index(*labels: str) -> pd.Index:
    """An index of strings takes longer to make than a small likelihood takes to maximise."""
    return pd.Index(labels, name="parameter")


def estimates_table(labels: list[str], *columns: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(np.column_stack(columns), _index(*labels).view(), _COLUMNS.view(), copy=False)


def checked_level(level: float) -> float:
    if not isinstance(level, float) or not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}.")
    return level


def depth_of(level: float) -> float:
    """In standard errors: how far an interval of this level reaches on a parabola."""
    return NormalDist().inv_cdf((1 + checked_level(level)) / 2)


def guarded(function: Function) -> Function:
    """The same, but -inf wherever it fails."""

    def at(vector: np.ndarray) -> float:
        try:
            value = float(function(vector))
        except ValueError:  # The model refuses these values, which is a bound that nobody declared.
            return -np.inf
        return value if math.isfinite(value) else -np.inf

    return at


class _Surface:
    """The log-likelihood in unbounded coordinates, with difference steps that adapt to its curvature."""

    def __init__(self, log_likelihood: Function, free: Free, tangent: Tangent = None) -> None:
        self.at, self.free, self._tangent = guarded(log_likelihood), free, tangent
        self.steps = np.full(len(free), 1e-4)

    def __call__(self, point: np.ndarray) -> float:
        return self.at_each(point[None])[0]

    def at_each(self, points: np.ndarray) -> list[float]:
        with np.errstate(all="ignore"):
            return [self.at(vector) for vector in self.free.natural(points)]

    def at_natural(self, vectors: np.ndarray) -> list[float]:
        inside = ((vectors > self.free.low) & (vectors < self.free.high)).all(axis=1)
        with np.errstate(all="ignore"):
            return [self.at(each) if valid else -np.inf for each, valid in zip(vectors, inside, strict=True)]

    def slopes(self, point: np.ndarray, value: float, drop: float = 1e-6) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the curvature along each axis, from steps over which it bends by about `drop`."""
        if self._tangent is not None:
            touching = _Surface(self._tangent(self.free.natural(point)), self.free)
            touching.steps = self.steps
            return touching.slopes(point, touching(point), drop)
        drop = max(drop, 1e-11 * abs(value))
        gradient, curvature = np.zeros(len(point)), np.zeros(len(point))
        for axis, unit in enumerate(np.eye(len(point))):
            step, longest = self.steps[axis], 0.05
            for _ in range(8):
                up, down = self.at_each(np.array([point + step * unit, point - step * unit]))
                bend = 2 * value - up - down
                if not np.isfinite(bend):
                    step = longest = step / 16
                    continue
                gradient[axis], curvature[axis] = (up - down) / (2 * step), bend / step**2
                ideal = min(max(step * np.sqrt(drop / max(abs(bend), drop * 1e-4)), 1e-12), longest)
                self.steps[axis] = step
                if step / 5 < ideal < 5 * step:
                    break
                step = ideal
        return gradient, curvature

    def information(self, point: np.ndarray, value: float) -> tuple[np.ndarray, np.ndarray]:
        """The gradient, and minus the matrix of second derivatives."""
        gradient, _ = self.slopes(point, value)
        _, curvature = self.slopes(point, value, drop=2e-4)
        matrix, moves = np.diag(curvature), np.diag(self.steps)
        if self._tangent is not None:
            changes = [
                self.slopes(point - move, value)[0] - self.slopes(point + move, value)[0] for move in moves
            ]
            matrix = np.array(changes) / (2 * np.diag(moves)[:, None])
            return gradient, (matrix + matrix.T) / 2
        bends = curvature * self.steps**2
        for row, column in zip(*np.tril_indices(len(point), -1), strict=True):
            both = moves[row] + moves[column]
            bend = 2 * value - self(point + both) - self(point - both) - bends[row] - bends[column]
            matrix[row, column] = matrix[column, row] = bend / (2 * self.steps[row] * self.steps[column])
        return gradient, np.where(np.isfinite(matrix), matrix, 0.0)


def maximize(
    log_likelihood: Function, free: Free, start: np.ndarray | None = None, tangent: Tangent = None
) -> Optimum:
    """The maximum from `start`, by default `free.start`. The function takes a vector in natural units.

    It may return -inf or NaN, or raise ValueError, where the parameters make no sense; at the start such an
    error reaches the caller. A search that fails, or ends at a bound or on a ridge, has `doubts`.
    """
    start = free.start if start is None else start
    value = float(log_likelihood(start))
    if not np.isfinite(value):
        raise ValueError(
            f"The log-likelihood is {value} at the start, {free.shown(start)}. "
            "Start from values under which the data are possible, using with_params."
        )
    surface, point = _Surface(log_likelihood, free, tangent), free.unbounded(start)
    if len(free) <= _MOST_FOR_NEWTON and tangent is None and (plain := _plain_peak(surface, point, value)):
        return plain
    for _ in range(_MOST_RESTARTS):
        before = value
        point, value = _leave_plateaus(surface, *_climb(surface, point, value))
        if value - before < _CREEPING:
            break
    return _assess(surface, point, value)


def improve(function: Function, free: Free, start: np.ndarray) -> np.ndarray:
    """One climb from `start`, with no checks of where it ends."""
    surface, point = _Surface(function, free), free.unbounded(start)
    return free.natural(_climb(surface, point, surface(point))[0])


def assess(log_likelihood: Function, free: Free, estimate: np.ndarray, tangent: Tangent = None) -> Optimum:
    """The checks and the covariance of `maximize`, for a maximum that was found some other way."""
    surface, value = _Surface(log_likelihood, free, tangent), log_likelihood(estimate)
    return replace(_assess(surface, free.unbounded(estimate), value), estimate=estimate, log_likelihood=value)


def polish(
    function: Function, optimum: Optimum, reach: float, near: float, is_even: bool = False
) -> Optimum | None:
    """Newton's method from the peak of a similar likelihood, or None if that is too far away."""
    free, known = optimum.free, np.isfinite(np.diag(optimum.covariance))
    surface, point = _Surface(function, free), free.unbounded(optimum.estimate)
    slopes, axes = free.slopes(point)[known], np.zeros((known.sum(), len(point)))
    sizes, directions = np.linalg.eigh(optimum.covariance[np.ix_(known, known)] / np.outer(slopes, slopes))
    axes[:, known] = (directions * np.sqrt(sizes.clip(0))).T
    search = Search(reach, near, _LONGEST_STEP, is_even=is_even)
    if (peak := newton(surface.at_each, point, surface(point), axes, search)) is None:
        return None
    covariance = free.natural_covariance(peak.point, peak.covariance) + 0 * optimum.covariance
    return replace(
        optimum, estimate=free.natural(peak.point), covariance=covariance, log_likelihood=peak.value
    )


def _plain_peak(surface: _Surface, point: np.ndarray, value: float) -> Optimum | None:
    peak, free = newton(surface.at_each, point, value, np.eye(len(point)), _FINE), surface.free
    if peak is None or (sds := np.sqrt(peak.covariance.diagonal())).max() > _WIDEST_PLAIN:
        return None
    if np.linalg.eigvalsh(peak.covariance / (sds * sds[:, None]))[0] < _FLATTEST_PLAIN:
        return None
    return Optimum(
        free, free.natural(peak.point), free.natural_covariance(peak.point, peak.covariance), peak.value
    )


def _climb(surface: _Surface, point: np.ndarray, value: float) -> tuple[np.ndarray, float]:
    gradient, curvature = surface.slopes(point, value)
    inverse = np.diag(1 / np.maximum(np.maximum(np.abs(curvature), np.abs(gradient) / _LONGEST_STEP), 1e-8))
    recent = collections.deque([-math.inf], 10 + 2 * len(point))
    for _ in range(_MOST_ITERATIONS):
        direction = inverse @ gradient
        if not direction @ gradient > _TOLERANCE or value - recent[0] < _CREEPING:
            break
        step, reached = _line_search(surface, point, value, direction, gradient)
        if not reached > value:
            break
        recent.append(value)
        point, value, previous = point + step, reached, gradient
        gradient, _ = surface.slopes(point, value)
        change = previous - gradient
        if (along := step @ change) > 0:
            projection = np.eye(len(point)) - np.outer(step, change) / along
            inverse = projection @ inverse @ projection.T + np.outer(step, step) / along
    return point, value


def _line_search(
    surface: _Surface, point: np.ndarray, value: float, direction: np.ndarray, gradient: np.ndarray
) -> tuple[np.ndarray, float]:
    step = direction * min(1.0, _LONGEST_STEP / np.abs(direction).max())
    for _ in range(30):
        if (reached := surface(point + step)) >= value + 1e-4 * (step @ gradient):
            break
        step = step / 3
    # While the rise is nearly straight, the step is too short to reveal the curvature.
    while reached - value > 0.8 * (step @ gradient) and np.abs(step).max() < _LONGEST_STEP / 2:
        if not (further := surface(point + 2 * step)) > reached:
            break
        step, reached = 2 * step, further
    return step, reached


def _leave_plateaus(surface: _Surface, point: np.ndarray, value: float) -> tuple[np.ndarray, float]:
    """Near a bound the coordinates flatten every slope, so look further along each flat axis."""
    for unit in np.eye(len(point))[surface.slopes(point, value)[1] < 0.1]:
        for distance in (1, -1, 2, -2, 4, -4, 8, -8, 16, -16):
            if (reached := surface(point + distance * unit)) > value + _NEGLIGIBLE:
                point, value = point + distance * unit, reached
    return point, value


def _assess(surface: _Surface, point: np.ndarray, value: float) -> Optimum:
    free, estimate = surface.free, surface.free.natural(point)
    gradient, information = surface.information(point, value)
    at_edge = np.array([_at_edge(surface, point, value, axis) for axis in range(len(point))])
    doubts = [
        f"{free.labels[axis]!r} ended at {estimate[axis]:.6g}, at the edge of its range, so it has no "
        "standard error. Fix it there, or check its bounds and the model."
        for axis in np.flatnonzero(at_edge)
    ]
    covariance = invert_information(information, ~at_edge)
    known = ~np.isnan(np.diag(covariance))
    left = np.where(known, gradient * (np.nan_to_num(covariance) @ gradient), np.abs(gradient) * ~at_edge) / 2
    covariance, curved = (
        free.natural_covariance(point, covariance),
        ~at_edge & (information.diagonal() > _NO_CURVATURE),
    )
    firm = firm_among(information, curved, estimate / free.slopes(point))
    if ((curved & ~firm).any() or abs(left.sum()) > _NEGLIGIBLE) and curved.sum() <= _MOST_FOR_PROFILES:
        with np.errstate(all="ignore"):
            profiles = Profiles(
                surface.at_natural, free, information / free.natural_covariance(point, np.ones(1))
            )
            found = profiles.survey(estimate, firm, curved & ~firm)
        if found is not None:
            (peak, loose), left = found, left * ~curved
            estimate, value, known = peak.point, peak.value, curved & ~loose
            covariance = np.where(np.outer(known, known), peak.covariance, np.nan)
    doubts += undetermined(free.labels, ~known & ~at_edge)
    # A peak as narrow as rounding is where the rise could no longer be followed.
    if (np.sqrt(abs(covariance.diagonal())) <= _ROUNDING * abs(estimate)).any():
        left[abs(point - free.unbounded(free.start)).argmax()] = np.inf
    converged = bool(abs(left.sum()) < 100 * _NEGLIGIBLE)
    if not converged:
        doubts.append(
            f"The fit did not converge: the log-likelihood still rises along {free.labels[left.argmax()]!r} "
            f"at {free.shown(estimate)}. Start elsewhere with with_params, give bounds, or free fewer."
        )
    return Optimum(free, estimate, covariance, value, converged, (*doubts,))


def _at_edge(surface: _Surface, point: np.ndarray, value: float, axis: int) -> bool:
    """Whether the likelihood stays level out to a bound, or ends just beside the point, on one side only."""
    unit = np.eye(len(point))[axis]
    if surface.free.bounded[axis]:
        return sum(surface(point + sign * 3 * unit) > value - _NEGLIGIBLE for sign in (1, -1)) == 1 or (
            abs(point[axis] - surface.free.unbounded(surface.free.start)[axis]) > 8
            and max(surface(point + sign * unit) for sign in (1, -1)) > value - _NEGLIGIBLE
        )
    return min(surface(point + sign * 1e-6 * unit) for sign in (1, -1)) == -np.inf


def invert_information(information: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The covariance of those in the mask `among`. Any along a flat direction get NaN."""
    diagonal = np.diag(information)
    curved = among & (diagonal > _NO_CURVATURE)
    scale = np.outer(*[diagonal[curved] ** -0.5] * 2)
    sizes, directions = np.linalg.eigh(information[np.ix_(curved, curved)] * scale)
    firm = sizes > _FLAT
    covariance = np.full(information.shape, np.nan)
    covariance[np.ix_(curved, curved)] = (directions[:, firm] / sizes[firm]) @ directions[:, firm].T * scale
    loose = among & ~curved
    loose[curved] = (np.abs(directions[:, ~firm]) > 0.02).any(axis=1)
    covariance[loose], covariance[:, loose] = np.nan, np.nan
    return covariance


def undetermined(labels: list[str], loose: np.ndarray) -> list[str]:
    """The doubt about the parameters in a mask, if there are any."""
    names = ", ".join(repr(labels[axis]) for axis in np.flatnonzero(loose))
    return bool(names) * [
        f"The data do not determine {names}: the log-likelihood has no peak there, so there is no "
        "standard error. Leave one out of free, or start elsewhere with with_params."
    ]
