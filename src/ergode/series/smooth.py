"""The smooth drift and diffusion that best explain the mean and variance of the steps from each state.

Each is a sum of polynomials whose weights fall with the degree, by as much as the data say. What steps of
this length cannot show is left as wide as that prior.
"""

from typing import NamedTuple

import numpy as np

from ergode.series import propagation
from ergode.series.propagation import Durations, Grid

_DEGREES, _FALL = 14, 2.0
_VAGUE = 10.0  # The prior deviation of the drift's level and slope, and of the diffusion's logarithm.
_DRIFT_BEND, _DIFFUSION_BEND = 1.2, 0.3  # Usual weights of degree 1, relative to the coefficient itself.
_FEWEST = 5  # Steps in a cell.
_FAINTEST = 4  # Over the root of the number of steps: a memory that cannot be told from none.
_ITERATIONS, _HALVINGS, _SETTLED = 30, 8, 1.0


class Cells(NamedTuple):
    """The steps that start nearest to each node."""

    steps: np.ndarray
    average: np.ndarray  # Takes a function at the nodes to its mean over each cell's starts.
    moments: np.ndarray  # The mean change, then its second, third and fourth central moments.


class _Problem(NamedTuple):
    grid: Grid
    durations: Durations
    basis: np.ndarray  # (coefficients, nodes, weights), for the drift and the logarithm of the diffusion.
    whitening: np.ndarray  # Takes both moments at all nodes to figures with independent errors of size 1.
    seen: np.ndarray

    def coefficients(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """And their slopes in the weights."""
        values, slopes = self.basis @ weights, self.basis.copy()
        values[1] = np.exp(values[1])
        slopes[1] *= values[1][:, None]
        return values, slopes

    def residuals(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """And the slopes of what is expected."""
        values, own = self.coefficients(weights)
        residuals, slopes = self.seen.copy(), np.zeros((len(self.seen), len(weights)))
        for duration, chance in zip(*self.durations, strict=True):
            moments, its_slopes = propagation.moments(self.grid, values, duration)
            residuals -= chance * self.whitening @ moments.ravel()
            slopes += chance * self.whitening @ (its_slopes.reshape(values.size, -1) @ np.concatenate(own))
        return residuals, slopes


def fit(grid: Grid, cells: Cells, durations: Durations) -> np.ndarray | None:
    """Of shape (coefficients, nodes, 1 + sources): each value, then its errors from independent sources.

    States are standardised, and time counts mean steps. None if a step forgets its start, since any faster
    process would look the same, or if the fit fails.
    """
    cells = Cells(*(each[cells.steps >= _FEWEST] for each in cells))
    if len(cells.steps) < 2 or (memory := _memory(grid, cells)) < min(
        _FAINTEST / np.sqrt(cells.steps.sum()), 0.1
    ):
        return None
    rate, speed = (
        max(-np.log(memory), 1e-6),
        np.sqrt(cells.steps @ cells.moments[:, 0] ** 2 / cells.steps.sum()),
    )
    basis, groups = _basis(grid.nodes, max(rate, speed))
    problem = _Problem(grid, durations, basis, *_whitened(cells))
    try:
        with np.errstate(all="ignore"):  # A trial that overflows is only a poor one.
            weights, errors = _most_probable(problem, _first_guess(problem, cells, rate), groups)
    except np.linalg.LinAlgError:
        return None
    values, slopes = problem.coefficients(weights)
    return np.dstack([values, slopes @ errors]) if np.isfinite(errors).all() else None


def _memory(grid: Grid, cells: Cells) -> float:
    """The share of its start that a step keeps, under the best linear drift."""
    states = cells.average @ grid.nodes
    states -= np.average(states, weights=cells.steps)
    return 1 + (cells.steps * states) @ cells.moments[:, 0] / (cells.steps @ states**2)


def _basis(nodes: np.ndarray, speed: float) -> tuple[np.ndarray, np.ndarray]:
    """Scaled to the prior. Then, for the drift and the diffusion, which weights bend it."""
    degrees = np.arange(1, min(_DEGREES, len(nodes) - 2) + 1)
    bends = np.cos(np.arccos(np.linspace(-1, 1, len(nodes)))[:, None] * degrees) / degrees**_FALL
    level = np.full(len(nodes), _VAGUE)
    basis = np.zeros((2, len(nodes), 2, len(degrees) + 1))
    basis[0, :, 0] = np.column_stack([level, _VAGUE * nodes, speed * _DRIFT_BEND * bends[:, 1:]])
    basis[1, :, 1] = np.column_stack([level, _DIFFUSION_BEND * bends])
    groups = np.kron(np.eye(2), np.append(0, np.ones(len(degrees))))
    groups[0, 1] = 0
    return basis.reshape(2, len(nodes), -1), groups


def _whitened(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Neighbours share their errors, or a cell whose steps are small by chance would count for too much."""
    mean, variance = cells.moments.T[:2]
    index = np.arange(len(mean))
    shares = cells.steps * np.exp(-abs(index - index[:, None]) * np.sqrt(cells.steps[:, None] / 200))
    shares /= shares.sum(axis=1, keepdims=True)
    scale = variance + 1e-6 * variance.mean() + 1e-14
    skew, kurtosis = (shares @ (cells.moments[:, 2:] / scale[:, None] ** [1.5, 2])).T
    scale = np.exp(shares @ np.log(scale))
    first = np.sqrt(cells.steps / scale)
    second = np.sqrt(cells.steps / np.maximum(kurtosis - 1 - skew**2, 1)) / scale
    tilt = 2 * mean + skew * np.sqrt(scale)
    mixing = np.array([[first, 0 * first], [-tilt * second, second]])
    seen = np.einsum("abc,bc->ac", mixing, [mean, variance + mean**2])
    return np.einsum("abc,cn->acbn", mixing, cells.average).reshape(seen.size, -1), seen.ravel()


def _first_guess(problem: _Problem, cells: Cells, rate: float) -> np.ndarray:
    """As if each step relaxed at the same `rate`."""
    mean, variance = cells.moments.T[:2]
    kept = [
        problem.durations.chances @ -np.expm1(-each * problem.durations.values) / each
        for each in (rate, 2 * rate)
    ]
    wanted = mean / kept[0], np.log((variance + 1e-14) / kept[1])
    precisions = np.concatenate([cells.steps / (variance.mean() + 1e-14), cells.steps / 2])
    design = np.concatenate(cells.average @ problem.basis)
    information = (design.T * precisions) @ design + np.eye(design.shape[1])
    return np.linalg.solve(information, (design.T * precisions) @ np.concatenate(wanted))


def _most_probable(
    problem: _Problem, weights: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The weights and a square root of their covariance, by Gauss and Newton's method."""
    precisions, (residuals, slopes) = np.ones(len(weights)), problem.residuals(weights)
    for _ in range(_ITERATIONS):
        information, pull = slopes.T @ slopes, slopes.T @ (residuals + slopes @ weights)
        precisions, covariance = _prior(information, pull, precisions, groups)
        step = covariance @ pull - weights
        if step @ information @ step + step**2 @ precisions < _SETTLED:
            break
        cost = residuals @ residuals + weights**2 @ precisions
        for trial in weights + step * 0.5 ** np.arange(_HALVINGS)[:, None]:
            found = problem.residuals(trial)
            if found[0] @ found[0] + trial**2 @ precisions < cost:
                weights, (residuals, slopes) = trial, found
                break
        else:
            break
    return weights, np.linalg.inv(np.linalg.cholesky(information + np.diag(precisions))).T


def _prior(
    information: np.ndarray, pull: np.ndarray, precisions: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """MacKay's update of how much each coefficient bends, and the covariance that follows.

    One imaginary weight of the usual size keeps data that show no bend from ruling one out.
    """
    covariance = np.linalg.inv(information + np.diag(precisions))
    known = groups @ (1 - precisions * covariance.diagonal())
    precisions = ((known + 1) / (groups @ (covariance @ pull) ** 2 + 1) - 1) @ groups + 1
    return precisions, np.linalg.inv(information + np.diag(precisions))
