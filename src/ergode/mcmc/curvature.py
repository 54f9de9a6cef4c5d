"""Fit the coordinates of NUTS to points and to the gradients there.

In the right coordinates both have the same covariance. Matching them is exact for a normal target, even from
a few points that have not mixed, where the points' covariance alone takes thousands of steps to learn.
"""

import numpy as np

from ergode.mcmc.driver import Chains
from ergode.mcmc.shaping import distortion, rescale, stretched

# With too many unknowns for a full matrix, this many of the widest and of the narrowest directions are tried.
_DIRECTIONS, _POWER_ITERATIONS = 8, 3
_LEAST_STRETCH = 1.3
_MOST_POINTS = 2000


def fit_to_gradients(chains: Chains, points: np.ndarray, gradients: np.ndarray) -> float:
    """From two arrays `(entry, point)`. Return the change."""
    sound = np.flatnonzero(np.isfinite(gradients).all(axis=0))[-_MOST_POINTS:]
    if len(sound) < 4:
        return np.inf
    mean = points[:, sound].mean(axis=1)
    points, gradients = points[:, sound] - mean[:, None], gradients[:, sound]
    gradients -= gradients.mean(axis=1, keepdims=True)
    if "transposed" not in chains.settings:
        return _fit_directions(chains, mean, points, gradients)
    covariance = _matched(points, gradients)
    rescale(chains, mean, np.linalg.cholesky(covariance))
    return distortion(np.linalg.eigvalsh(covariance))


def _matched(points: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """The matrix C for which C @ cov(gradients) @ C is cov(points). It stays near 1 where both are tiny."""
    size, count = points.shape
    spread, steepness = ((each @ each.T + 0.05 * size * np.eye(size)) / count for each in (points, gradients))
    root = np.linalg.cholesky(steepness + 1e-12 * np.diag(steepness.diagonal()))
    values, vectors = np.linalg.eigh(root.T @ spread @ root)
    half = np.linalg.solve(root.T, vectors) * np.maximum(values, 1e-14 * values[-1]) ** 0.25
    covariance = half @ half.T
    return covariance + 1e-12 * np.diag(covariance.diagonal())


def _widest(vectors: np.ndarray) -> np.ndarray:
    basis = vectors[:, -_DIRECTIONS:]
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(vectors @ (vectors.T @ basis))[0]
    return basis


def _fit_directions(chains: Chains, mean: np.ndarray, points: np.ndarray, gradients: np.ndarray) -> float:
    """A scale for each entry, and then a stretch along a few directions, in place of the earlier ones."""
    size, rank = len(points), chains.settings["rank"]
    directions = chains.settings["directions"][: rank * size].reshape(rank, size)
    old, z = chains.settings["stretches"][:rank], chains.state[size : 2 * size]
    # Taken with the old stretches in place, or one narrow direction would shrink every entry that it touches.
    scales = ((points.var(axis=1) + 1e-6) / (gradients.var(axis=1) + 1e-6)) ** 0.25
    points, gradients = stretched(points, directions, old), stretched(gradients, directions, 1 / old)
    z[:] = stretched(z, directions, old)
    rescale(chains, stretched(mean[:, None], directions, old)[:, 0], scales)
    points, gradients = points / scales[:, None], gradients * scales[:, None]
    basis = np.linalg.qr(np.hstack([_widest(points), _widest(gradients)]))[0]
    variances, vectors = np.linalg.eigh(_matched(basis.T @ points, basis.T @ gradients))
    kept = abs(np.log(variances)) > 2 * np.log(_LEAST_STRETCH)
    directions, new = (basis @ vectors[:, kept]).T, np.sqrt(variances[kept])
    z[:] = stretched(z, directions, 1 / new)
    chains.settings |= stretching(directions, new)
    return distortion(np.append(scales, distortion(new) / distortion(old))) ** 2


def stretching(directions: np.ndarray, stretches: np.ndarray) -> dict[str, object]:
    """The settings for stretches along orthonormal rows. Spare entries keep the buffers from being empty."""
    spare = np.zeros(2)
    return {
        "rank": len(stretches),
        "directions": np.append(directions, spare),
        "stretches": np.append(stretches, spare),
    }
