"""Warm-up: find the scales, then learn the target's shape in rounds of growing length, pooled over chains."""

import math

import numpy as np

from ergode.errors import SimulationError
from ergode.mcmc import metropolis
from ergode.mcmc.driver import Chains
from ergode.mcmc.metropolis import MetropolisSampler
from ergode.mcmc.target import Whitened, factor_of, whitening
from ergode.mcmc.unknowns import freed, labels_of

_SWEEPS = 10
_MOST_SCALING_ROUNDS = 40
_GROWTH = 1.6
# How far beyond its start, as a factor, an unknown may go before the target is taken to be improper.
_FARTHEST = 1e40
# Thinning aims at this correlation between one draw and the next.
_CORRELATION_LEFT = 0.4


def place_chains(chains: Chains, points: np.ndarray) -> None:
    """Put Metropolis chains at the points `(entry, chain)`, with unit scales, and evaluate the density there."""
    sampler = chains.sampler
    assert isinstance(sampler, MetropolisSampler)
    size, free = sampler.size, freed(sampler.layout, points, chains.model.buffers)
    chains.state = np.zeros((sampler.rows, points.shape[1]))
    chains.settings |= whitening(free[:, 0].copy(), np.eye(size) if sampler.dense else np.ones(size))
    chains.state[size : 2 * size] = free - free[:, :1]
    own = sampler.own(chains.state)
    own[metropolis.SINGLE_SCALES :] = 1.0
    own[metropolis.SCALE : metropolis.SCALE + 2] = [[2.38 / size**0.5], [min(1.0, 2.38 / size**0.5)]]
    chains.advance(1, warming=True, single=1, still=1, strict=0)


def find_scales(chains: Chains, most_sweeps: float) -> int:
    """Move one coordinate at a time until the chains stop climbing. Return the number of sweeps."""
    sampler, sweeps = chains.sampler, 0
    assert isinstance(sampler, MetropolisSampler)
    size, level = sampler.size, -np.inf
    for _ in range(4 if sampler.density.noisy else _MOST_SCALING_ROUNDS):
        if (count := int(min(_SWEEPS, most_sweeps - sweeps))) < 1:
            break
        chains.advance(1, count * size, warming=True, single=1, rate=2.0, strict=0)
        sweeps += count
        check_drift(chains)
        _rescue_laggards(chains)
        scales = sampler.own(chains.state)[metropolis.SINGLE_SCALES :]
        pooled = np.exp(np.log(scales).mean(axis=1))
        scales[:] = 1.0
        _rescale(chains, chains.state[size : 2 * size].mean(axis=1), pooled)
        previous, level = level, np.median(chains.state[2 * size : 2 * size + 2].sum(axis=0))
        if abs(np.log(pooled)).max() < 2 and level - previous < 2 + size**0.5:
            break
    _rescale(chains, np.zeros(size), np.full(size, 1 / 2.4))  # A good step is 2.4 standard deviations.
    return sweeps


def check_drift(chains: Chains) -> None:
    """Refuse a target on which chains run off to infinity, or into a bound."""
    values, start, bounds = chains.state[: chains.sampler.size], chains.model.starts, chains.model.buffers
    gone = abs(values) > _FARTHEST * np.maximum(abs(start).max(axis=1, keepdims=True), 1.0)
    if isinstance(chains.sampler, Whitened):
        real = np.concatenate([[not each.whole] * each.size for each in chains.sampler.layout])
        gaps = np.minimum(values - bounds["low"][:, None], bounds["high"][:, None] - values)
        gone |= (gaps < 1e-280) & real[:, None]
    if gone.any():
        row, chain = np.argwhere(gone)[0]
        raise SimulationError(
            f"The chains drift away: {labels_of(chains.sampler.layout)[row]} reached {values[row, chain]:.3g}. "
            "The target is probably improper. Check the sign of the log density, and give every unknown "
            "a proper prior or bounds."
        )


def _rescue_laggards(chains: Chains) -> None:
    """Chains far below the rest would take long to catch up, and would spoil the covariance meanwhile."""
    size = chains.sampler.size
    levels = chains.state[2 * size : 2 * size + 2].sum(axis=0)
    order = np.argsort(levels)[::-1]
    behind = np.flatnonzero(levels < levels[order[len(order) // 4]] - (30 + 10 * size**0.5))
    chains.state[:, behind] = chains.state[:, order[np.arange(len(behind)) % (len(order) - len(behind))]]


def _rescale(chains: Chains, mean: np.ndarray, root: np.ndarray) -> None:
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


def fit_shape(chains: Chains, points: np.ndarray, effective: float) -> float:
    """Whiten by the points `(entry, point)`, worth `effective` independent ones. Return how much that changed."""
    size, mean = len(points), points.mean(axis=1)
    centred = points - mean[:, None]
    dense = "transposed" in chains.settings
    # The coordinates in use count as some points too, which keeps few or stuck points from flattening them.
    trust = effective / (effective + (size if dense else 0) + 4)
    if dense:
        covariance = trust * (centred @ centred.T) / centred.shape[1] + (1 - trust) * np.eye(size)
        covariance[np.diag_indices(size)] *= 1 + 1e-12
        root, variances = np.linalg.cholesky(covariance), np.linalg.eigvalsh(covariance)
    else:
        variances = trust * (centred * centred).mean(axis=1) + (1 - trust)
        root = np.sqrt(variances)
    _rescale(chains, mean, root)
    few = centred[:, :: max(1, centred.shape[1] // 500)]
    _fit_tails(chains, np.linalg.inv(root) @ few if dense else few / root[:, None])
    return float(max(variances.max(), 1 / max(variances.min(), 1e-300)))


def _digamma(x: float, order: int) -> float:
    """The first or second derivative of the logarithm of the gamma function, to a few digits."""
    step = x / 100
    below, middle, above = math.lgamma(x - step), math.lgamma(x), math.lgamma(x + step)
    return (above - below) / (2 * step) if order == 1 else (above - 2 * middle + below) / step**2


def _fit_tails(chains: Chains, z: np.ndarray) -> None:
    """Match the t law's mean and variance of the logarithm of the squared radius."""
    size, radii = len(z), np.log((z * z).sum(axis=0) + 1e-3)
    excess = max(radii.var() - _digamma(size / 2, 2), 1e-9)
    degrees = min(max(2 / excess + 1, 3.0), 2.0 * size + 4)
    core = math.exp(radii.mean() - _digamma(size / 2, 1) + _digamma(degrees / 2, 1))
    chains.settings |= {"degrees": degrees, "core": core}


def _correlations(trace: np.ndarray) -> np.ndarray:
    """For each entry, between one draw and the next, about the mean of all chains. 0 if it is constant."""
    rows = np.ascontiguousarray(trace.transpose(1, 0, 2))
    variances = rows.reshape(len(rows), -1).var(axis=1)
    jumps = np.diff(rows, axis=1).reshape(len(rows), -1)
    mean_squares = np.einsum("ij,ij->i", jumps, jumps) / jumps.shape[1]
    return np.clip(np.where(variances > 0, 1 - mean_squares / (2 * variances + 1e-300), 0.0), 0.0, 1 - 1e-9)


def settle(
    chains: Chains,
    first: int,
    most: float,
    wanted: float,
    rate: float,
    reshape: bool,
    exact: bool,
) -> tuple[int, float]:
    """Tune until one round is worth `wanted` independent points and changes little, or for `most` steps if `exact`.

    Return the steps made, and the steps that a draw needs if neighbours are to be only mildly correlated.
    """
    size, spent, length, needed = chains.sampler.size, 0, float(first), 1.0
    recorded = max(32, math.ceil(1.5 * wanted / chains.count))
    while (left := most - spent) >= 1:
        steps = int(left if left < (1 + _GROWTH) * length else length)
        thin = math.ceil(steps / recorded) if steps > 2 * recorded else 1
        draws = steps // thin
        trace = chains.advance(draws, thin, warming=True, rate=rate, strict=0)[draws // 5 :, :size]
        if steps == int(left) and steps > draws * thin:
            chains.advance(1, steps - draws * thin, warming=True, strict=0)
        spent += steps
        check_drift(chains)
        chains.sampler.tune(chains)
        if len(trace) < 4:
            continue
        correlations, change = _correlations(trace), 1.0
        worth = len(trace) * chains.count * (1 - correlations) / (1 + correlations)
        needed = thin * math.log(_CORRELATION_LEFT) / math.log(max(correlations.max(), 1e-3))
        if reshape:
            _rescue_laggards(chains)
            # Second moments forget faster than the points do.
            effective = max(1.5 * float(worth.mean()), chains.count)
            change = fit_shape(chains, trace.transpose(1, 0, 2).reshape(size, -1), effective)
        if worth.mean() > wanted / 2 and worth.min() > wanted / 4 and change < 2.5 and not exact:
            break
        length *= _GROWTH
    return spent, needed
