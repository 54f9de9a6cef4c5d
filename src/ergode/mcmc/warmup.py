"""Warm-up: find the scales, then learn the target's shape in rounds of growing length, pooled over chains."""

import math
from typing import NamedTuple

import numpy as np

from ergode.errors import SimulationError
from ergode.mcmc import metropolis
from ergode.mcmc.curvature import fit_to_gradients
from ergode.mcmc.driver import Chains, middle
from ergode.mcmc.metropolis import MetropolisSampler
from ergode.mcmc.nuts import STEP_SIZE
from ergode.mcmc.shaping import fit_bends, fit_shape, rescale
from ergode.mcmc.target import Whitened, factor_of, whitening
from ergode.mcmc.unknowns import freed, labels_of, wholeness

_SWEEPS = 10
_MOST_SCALING_ROUNDS = 40
_GROWTH = 1.6
# A change of the coordinates by less than this factor in any variance is small.
_SETTLED = 2.5
# How far beyond its start, as a factor, an unknown may go before the target is taken to be improper.
_FARTHEST = 1e40
# And how near to a bound.
_NEAREST = 1e-280
# Along an endless ridge, rounding stops the chains sooner: once it is this many times as long as it is wide.
_LONGEST_RIDGE = 1e13
# Thinning aims at this correlation between one draw and the next.
_CORRELATION_LEFT = 0.4


def place_chains(chains: Chains, points: np.ndarray) -> None:
    """Put Metropolis chains at the points `(entry, chain)`, with unit scales, and evaluate them."""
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
        rescale(chains, chains.state[size : 2 * size].mean(axis=1), pooled)
        previous, level = level, middle(chains.state[2 * size : 2 * size + 2].sum(axis=0))[0]
        if abs(np.log(pooled)).max() < 2 and level - previous < 2 + size**0.5:
            break
    rescale(chains, np.zeros(size), np.full(size, 1 / 2.4))  # A good step is 2.4 standard deviations.
    return sweeps


def check_drift(chains: Chains, may_touch: bool = False) -> None:
    """Refuse a target on which chains run off to infinity or, unless they `may_touch` it, into a bound."""
    values, start, bounds = chains.state[: chains.sampler.size], chains.model.starts, chains.model.buffers
    gone = abs(values) > _FARTHEST * np.maximum(abs(start).max(axis=1, keepdims=True), 1.0)
    if isinstance(chains.sampler, Whitened):
        gaps = np.minimum(values - bounds["low"][:, None], bounds["high"][:, None] - values)
        if gaps.min() < _NEAREST and not may_touch:
            gone |= (gaps < _NEAREST) & ~wholeness(chains.sampler.layout)[:, None]
        if len(values) > 1 and (factor := abs(factor_of(chains.settings))).ndim == 2:
            gone |= (factor.max(axis=1) / _LONGEST_RIDGE > factor.diagonal())[:, None]
    if gone.any():
        row, chain = np.argwhere(gone)[0]
        raise SimulationError(
            f"The chains drift away: {labels_of(chains.sampler.layout)[row]} reached "
            f"{values[row, chain]:.3g}. The target is probably improper. Check the sign of the log density, "
            "and give every unknown a proper prior or bounds."
        )


def _rescue_laggards(chains: Chains) -> None:
    """Chains far below the rest would take long to catch up, and would spoil the covariance meanwhile."""
    size = chains.sampler.size
    levels = chains.state[2 * size : 2 * size + 2].sum(axis=0)
    order = np.argsort(levels)[::-1]
    behind = np.flatnonzero(levels < levels[order[len(order) // 4]] - (30 + 10 * size**0.5))
    chains.state[:, behind] = chains.state[:, order[np.arange(len(behind)) % (len(order) - len(behind))]]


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
    # At the points, or empty if the sampler has none.
    gradients: np.ndarray


def one_round(chains: Chains, steps: int, wanted: float, rate: float, strict: bool = False) -> Round | None:
    """Make these steps and tune. None if they were too few to show anything."""
    size, recorded = chains.sampler.size, max(32, math.ceil(1.5 * wanted / chains.count))
    thin = max(steps // recorded, 1)
    draws, rest = divmod(steps, thin)
    if rest:
        chains.advance(1, rest, warming=True, rate=rate, strict=int(strict))
    trace = chains.advance(draws, thin, warming=True, rate=rate, strict=int(strict))
    trace = trace[draws // 5 :, : len(chains.sampler.watched)]
    check_drift(chains)
    chains.sampler.tune(chains)
    if len(trace) < 4:
        return None
    rows = np.ascontiguousarray(trace.transpose(1, 0, 2))
    correlations = _correlations(rows[:size])
    worth = len(trace) * chains.count * (1 - correlations) / (1 + correlations)
    needed = thin * math.log(_CORRELATION_LEFT) / math.log(max(correlations.max(), 1e-3))
    rows = rows.reshape(len(rows), -1)
    return Round(rows[:size], worth, needed, rows[size:])


def _reshape(chains: Chains, found: Round) -> float:
    if not len(found.gradients):  # Second moments forget faster than the points do.
        return fit_shape(chains, found.points, max(1.5 * float(found.worth.mean()), chains.count))
    change = fit_to_gradients(chains, found.points, found.gradients)
    if change > _SETTLED:  # Steps shrink quickly and grow slowly.
        sizes = chains.state[2 * len(found.points) + 2 + STEP_SIZE]
        sizes[:] = np.maximum(sizes, len(found.points) ** -0.25)
    return change


def settle(
    chains: Chains, first: int, most: float, wanted: float, rate: float, reshape: bool, exact: bool
) -> tuple[int, int]:
    """Tune until a round is worth `wanted` independent points and changes little, within `most` steps.

    If `exact`, make them all. Return the steps made in all, and in the last round.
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
            change = _reshape(chains, found)
        else:
            spreads, earlier = found.points.std(axis=1) + leeway, spreads
            change = math.sqrt(np.maximum(spreads / earlier, earlier / spreads).max())
        if (
            found.worth.mean() > wanted / 2
            and found.worth.min() > wanted / 4
            and change < _SETTLED
            and not exact
        ):
            break
    return spent, steps


def polish(chains: Chains, steps: int, wanted: float, rate: float) -> float:
    """Two last rounds of so many steps in the final coordinates. Return the steps that a draw needs."""
    found, sampler = one_round(chains, steps, wanted, rate), chains.sampler
    if found is not None and type(sampler) is MetropolisSampler and sampler.dense:
        fit_bends(chains, found.points, float(found.worth.mean()))
    # The steps are no longer wild guesses, and a short run might not meet this NaN again.
    found = one_round(chains, steps, wanted, rate, strict=True)
    return 1.0 if found is None else found.needed
