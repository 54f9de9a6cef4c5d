"""Fit the samplers' coordinates, and the t law that pulls keep, to points from the target."""

import math

import numpy as np
from scipy import special

from ergode.mcmc.driver import Chains
from ergode.mcmc.target import factor_of, whitening
from ergode.mcmc.unknowns import freed

# For Jarque and Bera's statistic, which is about 2 for a normal law.
_SIGNIFICANT = 25


def rescale(chains: Chains, mean: np.ndarray, root: np.ndarray) -> None:
    """Change coordinates, so that `mean + root @ new` is the old z. A vector stands for a diagonal root."""
    size, factor = chains.sampler.size, factor_of(chains.settings)
    shift = factor @ mean if factor.ndim == 2 else factor * mean
    centred = chains.state[size : 2 * size] - mean[:, None]
    chains.state[size : 2 * size] = (
        np.linalg.solve(root, centred) if root.ndim == 2 else centred / root[:, None]
    )
    chains.settings |= whitening(
        chains.settings["centre"] + shift, factor @ root if root.ndim == 2 else factor * root
    )


def stretched(vectors: np.ndarray, directions: np.ndarray, stretches: np.ndarray) -> np.ndarray:
    return vectors + directions.T @ ((stretches[:, None] - 1) * (directions @ vectors))


def whitened(chains: Chains, moves: np.ndarray) -> np.ndarray:
    """Moves `(entry, move)` on the real line, in the chains' coordinates before any bend."""
    settings, factor = chains.settings, factor_of(chains.settings)
    if factor.ndim == 2:
        return np.linalg.solve(factor, moves)
    if not (rank := settings.get("rank")):
        return moves / factor[:, None]
    directions = settings["directions"][: rank * len(moves)].reshape(rank, -1)
    return stretched(moves / factor[:, None], directions, 1 / settings["stretches"][:rank])


def coordinates_of(chains: Chains, points: np.ndarray) -> np.ndarray:
    """Of values `(entry, point)`."""
    settings, free = chains.settings, freed(chains.sampler.layout, points, chains.model.buffers)
    z = whitened(chains, free - settings["centre"][:, None])
    return _unbent(settings["bends"].reshape(-1, 5), z)[0] if settings["bent"] else z


def shape_of(points: np.ndarray, effective: float, dense: bool) -> tuple[np.ndarray, np.ndarray, float]:
    """The mean and a root of the covariance of `(entry, point)`, and how far that is from the unit ball's.

    The points are worth `effective` independent ones.
    """
    size, mean = len(points), points.mean(axis=1)
    centred = points - mean[:, None]
    # The coordinates in use count as some points too, which keeps few or stuck points from flattening them.
    trust = effective / (effective + (size if dense else 0) + 4)
    if dense:
        covariance = trust * (centred @ centred.T) / centred.shape[1] + (1 - trust) * np.eye(size)
        covariance[np.diag_indices(size)] *= 1 + 1e-12
        root, variances = np.linalg.cholesky(covariance), np.linalg.eigvalsh(covariance)
    else:
        variances = trust * (centred * centred).mean(axis=1) + (1 - trust)
        root = np.sqrt(variances)
    return mean, root, distortion(variances)


def distortion(ratios: np.ndarray) -> float:
    """The greatest factor by which any of them differs from 1."""
    return float(max(ratios.max(initial=1.0), 1 / max(ratios.min(initial=1.0), 1e-300)))


def fit_shape(chains: Chains, points: np.ndarray, effective: float) -> float:
    """Whiten by the points. Return the change."""
    dense = "transposed" in chains.settings
    mean, root, change = shape_of(points, effective, dense)
    rescale(chains, mean, root)
    few = points[:, :: max(1, points.shape[1] // 500)] - mean[:, None]
    fit_tails(chains, np.linalg.inv(root) @ few if dense else few / root[:, None], 2 * len(points) + 4)
    return change


def fit_tails(chains: Chains, z: np.ndarray, most_degrees: float) -> None:
    """Match the t law's mean and variance of the logarithm of the squared radius."""
    size, radii = len(z), np.log((z * z).sum(axis=0) + 1e-3)
    excess = max(radii.var() - special.zeta(2, size / 2), 1e-9)
    degrees = min(max(2 / excess + 1, 1.0), most_degrees)
    core = math.exp(radii.mean() - special.digamma(size / 2) + special.digamma(degrees / 2))
    chains.settings |= {"degrees": degrees, "core": core}


def fit_bends(chains: Chains, points: np.ndarray, effective: float) -> None:
    """Bend the coordinates that are clearly not normal, so that pulls reach their tails.

    The coordinates cannot be whitened again after this.
    """
    size, count = points.shape
    standard = (points - points.mean(axis=1, keepdims=True)) / (points.std(axis=1, keepdims=True) + 1e-300)
    squares = standard * standard
    skew, excess = (squares * standard).mean(axis=1), (squares * squares).mean(axis=1) - 3
    odd = np.flatnonzero(effective * (skew**2 / 6 + np.maximum(excess, 0) ** 2 / 24) > _SIGNIFICANT)
    if not len(odd):
        return
    bends, half = np.tile([0.0, 1.0, 0.0, 1.0, 0.0], (size, 1)), count // 2
    scores: np.ndarray = special.ndtri(0.5 + (np.arange(half) + 0.5) / (2 * half))
    for row in odd.tolist():
        ordered = np.sort(points[row])
        sides = (ordered[half] - ordered[half - 1 :: -1], ordered[-half:] - ordered[half])
        bends[row] = ordered[half], *_side(scores, sides[0]), *_side(scores, sides[1])
    z, slopes = _unbent(bends, chains.state[size : 2 * size])
    chains.state[size : 2 * size] = z
    chains.state[2 * size] += np.log(slopes).sum(axis=0)
    chains.settings |= {"bent": 1, "bends": bends.ravel()}
    # A target that needs bending is odd in other ways too, and pulls stick if their tails are light.
    fit_tails(chains, _unbent(bends, points[:, :: max(1, count // 500)])[0], size / 2 + 4)


def _side(scores: np.ndarray, distances: np.ndarray) -> tuple[float, float]:
    """The slope and curvature that match one side's quantiles. A parabola suits an exponential tail."""
    straight = max(scores @ distances / (scores @ scores), 0.1)
    curvature = np.linalg.lstsq(np.column_stack([scores, scores**2]), distances)[0][1]
    curvature = min(max(curvature, 0.0), straight / 2)
    return straight - curvature * (scores**3).sum() / (scores @ scores), curvature


def _unbent(bends: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates that are bent into these points, and the slopes there."""
    middle, *sides = bends.T[..., None]
    gaps = points - middle
    slope, curvature = np.where(gaps < 0, sides[0], sides[2]), np.where(gaps < 0, sides[1], sides[3])
    slopes = np.sqrt(np.square(slope) + 4 * curvature * abs(gaps))
    return 2 * gaps / (slope + slopes), slopes
