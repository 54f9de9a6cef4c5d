"""Maximise a smooth log-likelihood over bounded parameters, and measure its curvature there.

The search is BFGS on central differences. SciPy's methods are not used because a likelihood is often
-inf or NaN just beside the path, where their line searches give up and report success.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd

from ergode.errors import warn
from ergode.fitting.free import Free

_MOST_ITERATIONS = 500
_MOST_RESTARTS = 6
_LONGEST_STEP = 2.0
# In units of log-likelihood: what may be left to gain, and what counts as no change at all.
_TOLERANCE, _NEGLIGIBLE = 1e-9, 1e-4
# Below this eigenvalue of the information, scaled to a unit diagonal, a direction counts as flat.
_FLAT = 1e-6

Function = Callable[[np.ndarray], float]
# For a point, a cheaper function with the same gradient there, such as EM's expected log-likelihood.
Tangent = Callable[[np.ndarray], Function] | None


@dataclass(frozen=True)
class Optimum:
    """`covariance` is NaN for a parameter at a bound, or one that the data do not determine."""

    free: Free
    estimate: np.ndarray
    covariance: np.ndarray
    log_likelihood: float
    converged: bool = True
    evaluations: int = 0

    @property
    def values(self) -> dict:
        return self.free.values(self.estimate)

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """`Fit.params`. Intervals are symmetric in the logarithm or logit of a bounded parameter."""
        free, stderr = self.free, np.sqrt(np.diag(self.covariance))
        reach = NormalDist().inv_cdf((1 + checked_level(level)) / 2) * stderr * np.array([[-1], [1]])
        point = free.unbounded(self.estimate)
        with np.errstate(all="ignore"):
            inside = free.natural(point + reach / free.slopes(point))
        low, high = np.where(free.bounded, inside, self.estimate + reach)
        columns = {"estimate": self.estimate, "stderr": stderr, "low": low, "high": high}
        return pd.DataFrame(columns, pd.Index(free.labels, name="parameter"))


def checked_level(level: float) -> float:
    if not isinstance(level, float) or not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}.")
    return level


class _Surface:
    """The log-likelihood in unbounded coordinates, with difference steps that adapt to its curvature."""

    def __init__(self, log_likelihood: Function, free: Free, tangent: Tangent = None) -> None:
        self._function, self.free, self._tangent = log_likelihood, free, tangent
        self.steps, self.evaluations = np.full(len(free), 1e-4), 0

    def __call__(self, point: np.ndarray) -> float:
        self.evaluations += 1
        try:
            with np.errstate(all="ignore"):
                value = float(self._function(self.free.natural(point)))
        except ValueError:  # The model refuses these values, which is a bound that nobody declared.
            return -np.inf
        return value if np.isfinite(value) else -np.inf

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
                up, down = self(point + step * unit), self(point - step * unit)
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
    error reaches the caller. A search that fails, or ends at a bound or on a ridge, warns by name.
    """
    start = free.start if start is None else start
    value = float(log_likelihood(start))
    if not np.isfinite(value):
        raise ValueError(
            f"The log-likelihood is {value} at the start, {free.shown(start)}. "
            "Start from values under which the data are possible, using with_params."
        )
    surface, point = _Surface(log_likelihood, free, tangent), free.unbounded(start)
    for _ in range(_MOST_RESTARTS):
        before = value
        point, value = _climb(surface, point, value)
        point, value = _leave_plateaus(surface, point, value)
        if value - before < 100 * _TOLERANCE * max(1.0, 1e-4 * abs(value)):
            break
    return _assess(surface, point, value)


def improve(function: Function, free: Free, start: np.ndarray) -> np.ndarray:
    """One climb from `start`, with no checks of where it ends."""
    surface, point = _Surface(function, free), free.unbounded(start)
    return free.natural(_climb(surface, point, surface(point))[0])


def assess(log_likelihood: Function, free: Free, estimate: np.ndarray, tangent: Tangent = None) -> Optimum:
    """The checks and the covariance of `maximize`, for a maximum that was found some other way."""
    return _assess(
        _Surface(log_likelihood, free, tangent), free.unbounded(estimate), log_likelihood(estimate)
    )


def _climb(surface: _Surface, point: np.ndarray, value: float) -> tuple[np.ndarray, float]:
    gradient, curvature = surface.slopes(point, value)
    inverse = np.diag(1 / np.maximum(np.maximum(np.abs(curvature), np.abs(gradient) / _LONGEST_STEP), 1e-8))
    for _ in range(_MOST_ITERATIONS):
        direction = inverse @ gradient
        if not direction @ gradient > _TOLERANCE:
            break
        step, reached = _line_search(surface, point, value, direction, gradient)
        if not reached > value:
            break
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
    for axis in np.flatnonzero(at_edge):
        warn(
            f"{free.labels[axis]!r} ended at {estimate[axis]:.6g}, at the edge of its range, so it has no "
            "standard error. Fix it there, or check its bounds and the model."
        )
    covariance = invert_information(information, free.labels, ~at_edge)
    known = ~np.isnan(np.diag(covariance))
    left = np.where(known, gradient * (np.nan_to_num(covariance) @ gradient), np.abs(gradient) * ~at_edge) / 2
    converged = bool(abs(left.sum()) < 100 * _NEGLIGIBLE)
    if not converged:
        warn(
            f"The fit did not converge: the log-likelihood still rises along {free.labels[left.argmax()]!r} "
            f"at {free.shown(estimate)}. Start elsewhere with with_params, give bounds, or free fewer."
        )
    return Optimum(
        free, estimate, free.natural_covariance(point, covariance), value, converged, surface.evaluations
    )


def _at_edge(surface: _Surface, point: np.ndarray, value: float, axis: int) -> bool:
    """Whether the likelihood stays level out to a bound, or ends just beside the point, on one side only."""
    unit = np.eye(len(point))[axis]
    if surface.free.bounded[axis]:
        return sum(surface(point + sign * 3 * unit) > value - _NEGLIGIBLE for sign in (1, -1)) == 1 or (
            abs(point[axis] - surface.free.unbounded(surface.free.start)[axis]) > 8
            and max(surface(point + sign * unit) for sign in (1, -1)) > value - _NEGLIGIBLE
        )
    return min(surface(point + sign * 1e-6 * unit) for sign in (1, -1)) == -np.inf


def invert_information(information: np.ndarray, labels: list[str], among: np.ndarray) -> np.ndarray:
    """The covariance of those in the mask `among`. Any along a flat direction get NaN and a warning."""
    diagonal = np.diag(information)
    curved = among & (diagonal > 1e-7)
    scale = np.outer(*[diagonal[curved] ** -0.5] * 2)
    sizes, directions = np.linalg.eigh(information[np.ix_(curved, curved)] * scale)
    firm = sizes > _FLAT
    covariance = np.full(information.shape, np.nan)
    covariance[np.ix_(curved, curved)] = (directions[:, firm] / sizes[firm]) @ directions[:, firm].T * scale
    loose = among & ~curved
    loose[curved] = (np.abs(directions[:, ~firm]) > 0.02).any(axis=1)
    covariance[loose], covariance[:, loose] = np.nan, np.nan
    if loose.any():
        names = ", ".join(repr(labels[axis]) for axis in np.flatnonzero(loose))
        warn(
            f"The data do not determine {names}: the log-likelihood has no peak there, so there is no "
            "standard error. Leave one out of free, or start elsewhere with with_params."
        )
    return covariance
