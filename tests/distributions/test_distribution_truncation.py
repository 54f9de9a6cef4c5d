"""Truncated laws against sums and integrals of SciPy's log densities, which hold far in the tails."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import ergode as eg

DRAWS = 50_000
LEVEL = 2e-5

# The law, its ends, SciPy's log density, and a finite range that holds all but rounding of the result.
CASES = [
    (eg.Normal(1, 2), 0, None, stats.norm(1, 2).logpdf, (0, 20)),
    (eg.Normal(), -1, 3, stats.norm.logpdf, (-1, 3)),
    (eg.Normal(), -1, 1, stats.norm.logpdf, (-1, 1)),
    (eg.Normal(), -np.inf, -200, stats.norm.logpdf, (-200.2, -200)),
    (eg.Normal(), 2, 2 + 1e-6, stats.norm.logpdf, (2, 2 + 1e-6)),
    (eg.LogNormal(), 3, 9, stats.lognorm(1).logpdf, (3, 9)),
    (eg.Uniform(0, 4), 1, 9, stats.uniform(0, 4).logpdf, (1, 4)),
    (eg.Exponential(2), 1e3, None, stats.expon(scale=0.5).logpdf, (1e3, 1020)),
    (eg.Rayleigh(2), 1, 3, stats.rayleigh(scale=2).logpdf, (1, 3)),
    (eg.Gamma(2), 1000, None, stats.gamma(2).logpdf, (1000, 1040)),
    (eg.Gamma(3, 2), 1, None, stats.gamma(3, scale=0.5).logpdf, (1, 25)),
    (eg.Gamma(1e-3), 0.1, None, stats.gamma(1e-3).logpdf, (0.1, 30)),
    (eg.Gamma(500), -1, 10, stats.gamma(500).logpdf, (9, 10)),
    (eg.Beta(0.5, 0.5), 0.2, 0.6, stats.beta(0.5, 0.5).logpdf, (0.2, 0.6)),
    (eg.Beta(1000, 2000), 0.9, None, stats.beta(1000, 2000).logpdf, (0.9, 0.902)),
    (eg.StudentT(1), 100, 400, stats.t(1).logpdf, (100, 400)),
    (eg.StudentT(1e4, 1, 2), None, -99, stats.t(1e4, 1, 2).logpdf, (-101, -99)),
    (eg.Geometric(0.2), 2.5, 9, stats.geom(0.2).logpmf, (3, 9)),
    (eg.Poisson(0.01), 1, None, stats.poisson(0.01).logpmf, (1, 20)),
    (eg.Poisson(300), 2000, None, stats.poisson(300).logpmf, (2000, 2040)),
    (eg.Poisson(1e4), 9990, 10020, stats.poisson(1e4).logpmf, (9990, 10020)),
    (eg.Binomial(5000, 0.5), None, 900, stats.binom(5000, 0.5).logpmf, (850, 900)),
    (eg.NegativeBinomial(5, 0.01), 10, None, stats.nbinom(0.01, 0.01 / 5.01).logpmf, (10, 25_000)),
    (eg.NegativeBinomial(500, 5), 10, 100, stats.nbinom(5, 5 / 505).logpmf, (10, 100)),
    (eg.Categorical([0.2, 0.3, 0.5]), 1, None, lambda k: np.log([0.2, 0.3, 0.5])[k], (1, 2)),
    (eg.Truncated(eg.Normal(), 0), None, 1, stats.norm.logpdf, (0, 1)),
    (
        eg.Mixture([0.3, 0.7], [eg.Normal(0, 28), eg.Gamma(2)]),
        1560,
        1570,
        lambda x: np.logaddexp(
            np.log(0.3) + stats.norm(0, 28).logpdf(x), np.log(0.7) + stats.gamma(2).logpdf(x)
        ),
        (1560, 1570),
    ),
]


@pytest.mark.parametrize(
    ("inner", "low", "high", "log_density", "reach"),
    CASES,
    ids=[f"{c[0]!r:.30}-{c[1]}-{c[2]}" for c in CASES],
)
def test_against_the_renormalised_density(inner, low, high, log_density, reach):
    law = eg.Truncated(inner, low, high)
    x = np.arange(reach[0], reach[1] + 1) if law.is_whole else np.linspace(*reach, 40_001)
    logs = log_density(x) - log_density(x).max()

    def running(values):
        return values.cumsum() if law.is_whole else integrate.cumulative_simpson(values, x=x, initial=0)

    logs -= np.log(running(np.exp(logs))[-1])
    cdf, shift = running(np.exp(logs)), running(np.exp(logs) * (x - x[0]))[-1]
    variance = running(np.exp(logs) * (x - x[0] - shift) ** 2)[-1]
    some = np.unique(np.searchsorted(cdf, [0.001, 0.2, 0.5, 0.9, 0.999]))
    assert_allclose(law.logpdf(x[some]), logs[some], atol=1e-7)
    assert_allclose(law.cdf(x[some]), cdf[some], rtol=1e-6)
    assert_allclose(law.ppf(law.cdf(x[some[:-1]])), x[some[:-1]], rtol=1e-9, atol=1e-12)
    assert_allclose([law.mean() - x[0], law.var()], [shift, variance], rtol=1e-6)

    draws = law.sample(DRAWS, rng=1)
    assert law.support()[0] <= draws.min() and draws.max() <= law.support()[1]
    if law.is_whole:
        levels = cdf[draws - x[0]] - np.random.default_rng(0).random(DRAWS) * np.exp(logs[draws - x[0]])
    else:
        levels = np.interp(draws, x, cdf)
    assert stats.kstest(levels, "uniform").pvalue > LEVEL > stats.kstest(levels**1.06, "uniform").pvalue


def test_outside_the_ends():
    law = eg.Truncated(eg.Poisson(3), 2, 5)
    assert_array_equal(law.logpdf([1, 2.5, 6, np.nan]), [-np.inf, -np.inf, -np.inf, np.nan])
    assert_array_equal(law.cdf([1.9, 5, np.nan]), [0, 1, np.nan])
    assert_array_equal(law.ppf([0, 1]), [2, 5])


def test_arrays_of_laws_and_ends():
    means, low = np.array([-50.0, 0, 3]), np.array([[0.0], [2]])
    law, reference = eg.Truncated(eg.Normal(means), low), stats.truncnorm(low - means, np.inf, means)
    assert law.shape == (2, 3)
    assert_allclose(law.mean(), reference.mean(), rtol=1e-8)
    assert_allclose(law.logpdf(2.5), reference.logpdf(2.5))
    levels = reference.cdf(law.sample((5000, 2, 3), rng=2))
    assert stats.kstest(levels.ravel(), "uniform").pvalue > LEVEL


def test_the_tail_of_a_huge_count():
    law = eg.Truncated(eg.Poisson(1e12), 1e12 + 6e6)
    z = (law.sample(DRAWS, rng=3) - 1e12) / 1e6
    assert stats.kstest(z, stats.truncnorm(6, np.inf).cdf).pvalue > LEVEL
    assert law.logpdf(1e12 + 6e6) == pytest.approx(
        stats.norm(0, 1e6).logpdf(6e6) - special.log_ndtr(-6), abs=1e-4
    )


def test_heavy_tails_keep_their_moments_or_lack_of_them():
    half = eg.Truncated(eg.StudentT([0.5, 1.5, 2.01, 3, 5]), 0)
    df = np.array([1.5, 2.01, 3, 5])
    mean = 2 * df / (df - 1) * stats.t(df).pdf(0)
    assert_allclose(half.mean(), [np.inf, *mean])
    assert_allclose(half.var(), [np.inf, np.inf, *(df / (df - 2) - mean**2)[1:]])


@pytest.mark.parametrize(
    ("inner", "low", "high"),
    [
        (eg.Normal(), 3, 2),
        (eg.Normal(), 1, 1),
        (eg.Normal(), np.nan, 1),
        (eg.Normal(0, 0), 1, None),
        (eg.Gamma(2), None, -1),
        (eg.Poisson(3), 2.2, 2.8),
        (eg.Poisson(0), 1, None),
        (eg.Uniform(0, 1), 1, 2),
        (eg.Categorical([0.5, 0.5, 0]), 2, None),
        (eg.Mixture([0.5, 0.5], [eg.Uniform(0, 1), eg.Uniform(2, 3)]), 1.2, 1.8),
    ],
    ids=repr,
)
def test_an_empty_interval_is_refused(inner, low, high):
    with pytest.raises(ValueError, match="no probability"):
        eg.Truncated(inner, low, high)
