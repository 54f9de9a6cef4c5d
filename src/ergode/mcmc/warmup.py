"""Warm-up: find the scales, then learn the target's shape in rounds of growing length, pooled over chains."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from ergode.errors import SimulationError
from ergode.mcmc import metropolis
from ergode.mcmc.driver import Chains
from ergode.mcmc.metropolis import MetropolisSampler
from ergode.mcmc.target import Whitened, factor_of, whitening
from ergode.mcmc.unknowns import freed, labels_of, wholeness

_SWEEPS = 10
_MOST_SCALING_ROUNDS = 40
_GROWTH = 1.6
# For Jarque and Bera's statistic, which is about 2 for a normal law.
_SIGNIFICANT = 25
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
        gaps = np.minimum(values - bounds["low"][:, None], bounds["high"][:, None] - values)
        gone |= (gaps < 1e-280) & ~wholeness(chains.sampler.layout)[:, None]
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
    scores = special.ndtri(0.5 + (np.arange(half) + 0.5) / (2 * half))
    for row in odd:
        ordered = np.sort(points[row])
        sides = (ordered[half] - ordered[half - 1 :: -1], ordered[-half:] - ordered[half])
        bends[row] = ordered[half], *_side(scores, sides[0]), *_side(scores, sides[1])
    z, slopes = _unbent(bends, chains.state[size : 2 * size])
    chains.state[size : 2 * size] = z
    chains.state[2 * size] += np.log(slopes).sum(axis=0)
    chains.settings |= {"bent": 1, "bends": bends.ravel()}
    _fit_tails(chains, _unbent(bends, points[:, :: max(1, count // 500)])[0])


def _side(scores: np.ndarray, distances: np.ndarray) -> tuple[float, float]:
    """The slope and curvature that best match one side's quantiles. A parabola makes an exponential tail normal."""
    straight = max(scores @ distances / (scores @ scores), 0.1)
    curvature = np.linalg.lstsq(np.column_stack([scores, scores**2]), distances)[0][1]
    curvature = min(max(curvature, 0.0), straight / 2)
    return straight - curvature * (scores**3).sum() / (scores @ scores), curvature


def _unbent(bends: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates that are bent into these points, and the slopes there."""
    middle, *sides = bends.T[..., None]
    gaps = points - middle
    slope, curvature = np.where(gaps < 0, sides[0], sides[2]), np.where(gaps < 0, sides[1], sides[3])
    slopes = np.sqrt(slope**2 + 4 * curvature * abs(gaps))
    return 2 * gaps / (slope + slopes), slopes


def _correlations(rows: np.ndarray) -> np.ndarray:
    """For each entry, between one draw and the next, about the mean of all chains. 0 if it is constant."""
    variances = rows.reshape(len(rows), -1).var(axis=1)
    jumps = np.diff(rows, axis=1).reshape(len(rows), -1)
    mean_squares = np.einsum("ij,ij->i", jumps, jumps) / jumps.shape[1]
    return np.clip(np.where(variances > 0, 1 - mean_squares / (2 * variances + 1e-300), 0.0), 0.0, 1 - 1e-9)


class Round(NamedTuple):
    """What some steps of warm-up showed. `points` is `(entry, point)`, and `worth` their effective number."""

    points: np.ndarray
    worth: np.ndarray
    # The steps that a draw needs if neighbours are to be only mildly correlated.
    needed: float


def one_round(chains: Chains, steps: int, wanted: float, rate: float) -> Round | None:
    """Make these steps and tune. None if they were too few to show anything."""
    size, recorded = chains.sampler.size, max(32, math.ceil(1.5 * wanted / chains.count))
    thin = max(steps // recorded, 1)
    draws, rest = divmod(steps, thin)
    if rest:
        chains.advance(1, rest, warming=True, rate=rate, strict=0)
    trace = chains.advance(draws, thin, warming=True, rate=rate, strict=0)[draws // 5 :, :size]
    check_drift(chains)
    chains.sampler.tune(chains)
    if len(trace) < 4:
        return None
    rows = np.ascontiguousarray(trace.transpose(1, 0, 2))
    correlations = _correlations(rows)
    worth = len(trace) * chains.count * (1 - correlations) / (1 + correlations)
    needed = thin * math.log(_CORRELATION_LEFT) / math.log(max(correlations.max(), 1e-3))
    return Round(rows.reshape(size, -1), worth, needed)


def settle(
    chains: Chains, first: int, most: float, wanted: float, rate: float, reshape: bool, exact: bool
) -> tuple[int, int]:
    """Tune until a round is worth `wanted` independent points and changes little, or for `most` steps if `exact`.

    Return the steps made in all, and in the last round.
    """
    spent, length, steps = 0, float(first), 0
    # A whole number may rest for one round and move in the next.
    leeway = np.where(wholeness(chains.sampler.layout), 0.1, 1e-150)
    spreads = leeway
    while (left := most - spent) >= 1:
        steps = int(left if left < (1 + _GROWTH) * length else length)
        spent, length, change = spent + steps, length * _GROWTH, 1.0
        if (found := one_round(chains, steps, wanted, rate)) is None:
            continue
        if reshape:
            _rescue_laggards(chains)
            # Second moments forget faster than the points do.
            change = fit_shape(chains, found.points, max(1.5 * float(found.worth.mean()), chains.count))
        else:
            spreads, earlier = found.points.std(axis=1) + leeway, spreads
            change = math.sqrt(np.maximum(spreads / earlier, earlier / spreads).max())
        if found.worth.mean() > wanted / 2 and found.worth.min() > wanted / 4 and change < 2.5 and not exact:
            break
    return spent, steps


def polish(chains: Chains, steps: int, wanted: float, rate: float) -> float:
    """Two last rounds of so many steps in the final coordinates. Return the steps that a draw needs."""
    found, sampler = one_round(chains, steps, wanted, rate), chains.sampler
    if found is not None and isinstance(sampler, MetropolisSampler) and sampler.dense:
        fit_bends(chains, found.points, float(found.worth.mean()))
    found = one_round(chains, steps, wanted, rate)
    return 1.0 if found is None else found.needed
