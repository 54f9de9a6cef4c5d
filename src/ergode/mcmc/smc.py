"""Tempered sequential Monte Carlo: carry particles from the prior to the posterior, for the evidence."""

import math
from collections.abc import Mapping

import numpy as np

from ergode.distributions import Distribution
from ergode.errors import SimulationError
from ergode.mcmc import shaping, warmup
from ergode.mcmc.driver import Chains
from ergode.mcmc.metropolis import CYCLE, SCALE
from ergode.mcmc.unknowns import wholeness

# Each stage goes as far as leaves this share of the particles effective.
_EFFECTIVE_SHARE = 0.6
_CORRELATION_LEFT = 0.1
_MOST_MOVES = 40


def _increment(likelihoods: np.ndarray, most: float) -> float:
    """How much more of the likelihood the particles can bear. Impossible ones are lost in any case."""
    gaps = likelihoods[likelihoods > -np.inf] - likelihoods.max()

    def bearable(power: float) -> bool:
        weights = np.exp(power * gaps)
        return weights.sum() ** 2 >= _EFFECTIVE_SHARE * len(gaps) * (weights @ weights)

    if bearable(most):
        return most
    low, high = -math.log(-gaps.min()), math.log(most)  # Weights within a factor of e are always bearable.
    while high - low > 0.02:
        middle = (low + high) / 2
        low, high = (middle, high) if bearable(math.exp(middle)) else (low, middle)
    return math.exp(low)


def _from_prior(
    chains: Chains, prior: Mapping[str, Distribution], count: int, rng: np.random.Generator
) -> np.ndarray:
    """Place the particles, and return their log-likelihoods. Any outside the bounds are impossible."""
    layout, buffers = chains.sampler.layout, chains.model.buffers
    points = np.concatenate(
        [prior[each.name].sample((count, *each.shape), rng).reshape(count, -1).T for each in layout]
    )
    middles = points + wholeness(layout)[:, None] / 2
    inside = ((middles > buffers["low"][:, None]) & (middles < buffers["high"][:, None])).all(axis=0)
    warmup.place_chains(chains, np.where(inside, points, chains.model.starts[:, :1]))
    return np.where(inside, chains.state[2 * len(points) + 1], -np.inf)


def _move(chains: Chains, beta: float) -> None:
    """Metropolis steps, until the particles have forgotten which one they were copied from."""
    size = chains.sampler.size
    scale_row = 2 * size + 2 + SCALE
    shaping.fit_shape(chains, chains.state[size : 2 * size].copy(), 1e3 * chains.count)
    before = chains.state[size : 2 * size].copy()
    for _ in range(_MOST_MOVES):
        # Scales are set from all particles together. Each tuning its own would bias the evidence.
        for walks, row in ((CYCLE, scale_row), (0, scale_row + 1)):
            trace = chains.advance(
                1, 2 + size // 2, warming=True, beta=beta, walks=walks, strict=int(beta == 1)
            )
            scale = chains.state[row, 0] * math.exp(2 * (trace[0, -1].mean() - chains.settings["joint aim"]))
            chains.state[row] = scale if walks else min(scale, 1.0)
        if (before * chains.state[size : 2 * size]).mean(
            axis=1
        ).max() < _CORRELATION_LEFT + 3 / chains.count**0.5:
            return


def run(chains: Chains, prior: Mapping[str, Distribution], count: int) -> tuple[np.ndarray, float]:
    """One run: its particles as `(particle, column)`, and the logarithm of the evidence."""
    rng = np.random.default_rng([chains.seed, chains.drawn])
    likelihoods, beta, evidence = _from_prior(chains, prior, count, rng), 0.0, 0.0
    if likelihoods.max() == -np.inf:
        raise SimulationError(
            f"None of {count:,} draws from the prior is possible. Narrow it, or raise draws."
        )
    while beta < 1:
        power = _increment(likelihoods, 1 - beta)
        weights = np.exp(power * (likelihoods - likelihoods.max()))
        evidence += power * likelihoods.max() + math.log(weights.mean())
        beta = 1.0 if power == 1 - beta else beta + power
        edges = np.cumsum(weights)
        parents = np.searchsorted(edges, (np.arange(count) + 1 - rng.random()) / count * edges[-1])
        chains.state = chains.state[:, rng.permutation(parents)]
        _move(chains, beta)
        likelihoods = chains.state[2 * chains.sampler.size + 1]
    return chains.advance(1, 8)[0].T, evidence
