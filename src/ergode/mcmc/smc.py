"""Tempered sequential Monte Carlo: carry particles from the prior to the posterior, for the evidence."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ergode.distributions import Distribution
from ergode.errors import SimulationError
from ergode.mcmc import jumping, methods, shaping, stopping, warmup
from ergode.mcmc.driver import Chains
from ergode.mcmc.methods import Plan
from ergode.mcmc.metropolis import CYCLE, SCALE
from ergode.mcmc.model import Model
from ergode.mcmc.target import Density
from ergode.mcmc.unknowns import wholeness

# Each stage goes as far as leaves this share of the particles effective.
_EFFECTIVE_SHARE = 0.6
_CORRELATION_LEFT = 0.1
_MOST_MOVES = 40
_RUNS, _BATCHES = 4, 20
_LARGEST_ERROR = 0.5
# Particles are nearly independent, and so should be the draws that take their place.
_LONGER_DRAWS = 4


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


def _run(chains: Chains, prior: Mapping[str, Distribution], count: int) -> tuple[np.ndarray, float, float]:
    """The particles `(particle, column)`, the log evidence, and its variance if they were independent."""
    rng = np.random.default_rng([chains.seed, chains.drawn])
    likelihoods, beta, evidence, variance = _from_prior(chains, prior, count, rng), 0.0, 0.0, 0.0
    if likelihoods.max() == -np.inf:
        raise SimulationError(
            f"None of {count:,} draws from the prior is possible. Narrow it, or raise draws."
        )
    while beta < 1:
        power = _increment(likelihoods, 1 - beta)
        weights = np.exp(power * (likelihoods - likelihoods.max()))
        evidence += power * likelihoods.max() + math.log(weights.mean())
        variance += weights.var() / weights.mean() ** 2 / count
        beta = 1.0 if power == 1 - beta else beta + power
        edges = np.cumsum(weights)
        parents = np.searchsorted(edges, (np.arange(count) + 1 - rng.random()) / count * edges[-1])
        chains.state = chains.state[:, rng.permutation(parents)]
        _move(chains, beta)
        likelihoods = chains.state[2 * chains.sampler.size + 1]
    return chains.advance(1, 8)[0].T, evidence, variance


class Outcome(NamedTuple):
    """`trace` is `(draw, column, run)`. `evidence` is a logarithm, and `error` its standard error."""

    chains: Chains
    trace: np.ndarray
    evidence: float
    error: float
    complaint: str | None

    @property
    def assured(self) -> float:
        """Mass that is missed lowers the evidence, so of two outcomes the one that assures more is better."""
        return self.evidence - 4 * (_LARGEST_ERROR if math.isnan(self.error) else self.error)


def _outcome(chains: Chains, trace: np.ndarray, logs: np.ndarray, least_error: float = 0.0) -> Outcome:
    """From the logarithms of independent, unbiased estimates."""
    ratios = np.exp(logs - logs.max())
    error = ratios.std(ddof=1) / ratios.mean() / len(logs) ** 0.5 if len(logs) > 1 else np.nan
    verdict = stopping.judge(chains.sampler.layout, trace, stopping.PASSABLE_SIZE)
    complaint = f"their log evidences span {np.ptp(logs):.2g}; {verdict.complaint}"
    is_doubtful = verdict.shortfall > 1 or np.ptp(logs) > 2 * _LARGEST_ERROR
    evidence = logs.max() + math.log(ratios.mean())
    return Outcome(
        chains, trace, evidence, np.maximum(error, least_error), complaint if is_doubtful else None
    )


def _by_jumps(warm: methods.Warm, count: int, runs: int) -> Outcome:
    """The draws from jumping chains, and the evidence from importance sampling in their frames."""
    chains = replace(warm.chains, state=warm.chains.state[:, np.arange(runs) % warm.chains.count])
    trace, logs = chains.advance(count, _LONGER_DRAWS * warm.needed), np.empty(_BATCHES)
    for batch in range(_BATCHES):
        chains.drawn += 1
        logs[batch] = np.logaddexp.reduce(jumping.log_weights(chains, count)) - math.log(count)
    return _outcome(chains, trace, logs)


def sample(
    model: Model, density: Density, prior: Mapping[str, Distribution], count: int, plan: Plan
) -> Outcome:
    """Several runs, and then a search for the modes that they lost.

    A narrow mode weighs next to nothing until the last stages, when no particle is left in it.
    """
    chains, runs = methods.unplaced_chains(model, density, plan), plan.chains or _RUNS
    traces, logs, variances = zip(*(_run(chains, prior, count) for _ in range(runs)), strict=True)
    # The spread of a few runs is often too small by chance.
    found = _outcome(chains, np.stack(traces, axis=-1), np.array(logs), sum(variances) ** 0.5 / runs)
    few = np.arange(methods.DEFAULT_CHAINS[chains.tier])
    points = found.trace[few % count, : chains.sampler.size, few % runs].T
    fresh = replace(methods.unplaced_chains(model, density, plan), drawn=chains.drawn)
    _from_prior(fresh, prior, 4 * len(few), np.random.default_rng([fresh.seed, fresh.drawn]))
    if warm := methods.around_particles(
        fresh, points, fresh.state[: len(points)], plan, found.complaint is not None
    ):
        return max(found, _by_jumps(warm, count, runs), key=lambda each: each.assured)
    return found
