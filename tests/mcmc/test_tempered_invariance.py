"""Tempering and SMC keep each power of a skewed target, from exact draws of all of them."""

import numpy as np
import pytest
from scipy import stats

from ergode.api import sampling_inputs as inputs
from ergode.mcmc import methods, smc, tempering
from ergode.mcmc.target import Density

COUNT = 20_000
GRID = np.sinh(np.linspace(-9, 9, 40_001))


def chains_at(points, formula, prior=None):
    """The first chain's start is 0, so that the samplers' coordinate is x itself."""
    starts = {"x": np.append(0.0, points)}
    model = inputs.model_of(starts, None, (), None, None)
    density = Density("f", model.number(formula, "f"), prior and model.number(prior, "prior"))
    return methods.started_chains(model, density, inputs.plan_of(starts, None, None, None, 1, None, False))


def rung_cdf(beta):
    levels = (
        beta * (3 * GRID - np.exp(np.minimum(GRID, 50))) - (1 - beta) * (GRID / tempering._REACH) ** 2 / 2
    )
    weights = np.exp(levels) * np.gradient(GRID)
    return (np.cumsum(weights) - weights / 2) / weights.sum()


@pytest.mark.parametrize("distortion", [1, 2], ids=["right", "wrong powers"])
def test_every_rung_of_a_ladder_stays_exact(distortion):
    rng, formula = np.random.default_rng(0), "3*x - exp(x)"
    chains = chains_at(np.zeros(COUNT), formula)
    methods.switch(chains, "tempering")
    betas, height = chains.settings["betas"], chains.sampler.after_place + 1
    for rung, beta in enumerate(betas):
        exact = np.interp(rng.random(COUNT), rung_cdf(beta), GRID)
        chains.state[rung * height : (rung + 1) * height - 1] = chains_at(exact, formula).state[: height - 1]
    before = chains.state[0].copy()
    chains.advance(1, 2, betas=betas**distortion)
    fits = [
        stats.kstest(np.interp(chains.state[rung * height], GRID, rung_cdf(beta)), "uniform").pvalue
        for rung, beta in enumerate(betas)
    ]
    assert np.mean(chains.state[0] != before) > 0.5
    assert (min(fits) > 1e-4) == (distortion == 1)


@pytest.mark.parametrize("beta", [0.4, 0.5], ids=["right", "wrong power"])
def test_the_moves_of_smc_keep_the_prior_times_a_power_of_the_likelihood(beta):
    law = stats.loggamma(1 + 0.4 * 5, loc=-np.log(1 + 0.4))
    chains = chains_at(law.rvs(COUNT, random_state=0), "5*x - exp(x)", prior="x - exp(x)")
    before = chains.state[0].copy()
    smc._move(chains, beta)
    assert np.mean(chains.state[0] != before) > 0.5
    assert (stats.kstest(chains.state[0], law.cdf).pvalue > 1e-4) == (beta == 0.4)
