"""Each family against SciPy, and against exact arithmetic where SciPy itself loses precision."""

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import ergode as eg

DRAWS = 200_000
LEVEL = 1e-5  # About 100 tests of fit, so that one in a thousand sets of streams would fail by chance.
PROBS = np.random.default_rng(0).dirichlet(np.ones(100))

PAIRS = [
    (eg.Normal(1, 2), stats.norm(1, 2)),
    (eg.Uniform(-1, 3), stats.uniform(-1, 4)),
    (eg.Exponential(4), stats.expon(scale=0.25)),
    (eg.Rayleigh(3), stats.rayleigh(scale=3)),
    (eg.LogNormal(1, 0.5), stats.lognorm(0.5, scale=np.e)),
    *((eg.Gamma(shape, 2), stats.gamma(shape, scale=0.5)) for shape in (0.05, 0.999, 1, 2.5, 1e4)),
    *((eg.Beta(a, b), stats.beta(a, b)) for a, b in [(0.5, 0.5), (2, 5), (0.1, 30), (400, 900)]),
    *((eg.StudentT(df, 1, 2), stats.t(df, 1, 2)) for df in (0.3, 1, 5, 1e9)),
    (eg.Bernoulli(0.3), stats.bernoulli(0.3)),
    *((eg.Geometric(p), stats.geom(p)) for p in (1e-9, 0.2, 0.99)),
    *((eg.Poisson(mean), stats.poisson(mean)) for mean in (1e-3, 4, 23.99, 24, 100.5, 1e4)),
    *(
        (eg.Binomial(n, p), stats.binom(n, p))
        for n, p in [(1, 0.5), (20, 0.8), (47, 0.5), (48, 0.5), (1000, 0.97), (10**4, 0.3)]
    ),
    *(
        (eg.NegativeBinomial(mean, shape), stats.nbinom(shape, shape / (mean + shape)))
        for mean, shape in [(5, 0.1), (6, 2), (500, 1000)]
    ),
    (eg.Categorical([0.2, 0, 0.3, 0.5]), stats.rv_discrete(values=([0, 2, 3], [0.2, 0.3, 0.5]))),
    (eg.Categorical(logits=np.log(PROBS) + 900), stats.rv_discrete(values=(range(100), PROBS))),
]
each_pair = pytest.mark.parametrize(("law", "reference"), PAIRS, ids=[repr(law)[:40] for law, _ in PAIRS])


def fit(draws, cdf, whole):
    """The p-value of a chi-square test on the probability transform, with narrow cells in the tails."""
    levels = cdf(draws)
    if whole:
        levels -= np.random.default_rng(0).random(len(draws)) * (levels - cdf(draws - 1))
    edges = np.r_[0, 1e-4, 1e-3, np.linspace(0.01, 0.99, 50), 1 - 1e-3, 1 - 1e-4, 1]
    return stats.chisquare(np.histogram(levels, edges)[0], np.diff(edges) * len(draws)).pvalue


@each_pair
def test_draws_follow_the_law(law, reference):
    draws = law.sample(DRAWS, rng=1)
    assert draws.dtype == (np.int64 if law.is_whole else np.float64)

    def cdf(x):
        values, places = np.unique(x, return_inverse=True)
        return reference.cdf(values)[places]

    assert fit(draws, cdf, law.is_whole) > LEVEL


def test_the_test_of_fit_notices_a_small_error():
    assert fit(eg.Gamma(2.55).sample(DRAWS, rng=1), stats.gamma(2.5).cdf, False) < LEVEL
    assert fit(eg.Poisson(100.3).sample(DRAWS, rng=1), stats.poisson(100).cdf, True) < LEVEL


@each_pair
def test_formulas_match_scipy(law, reference):
    q = np.array([1e-12, 1e-4, 0.11, 0.45, 0.87, 1 - 1e-4])
    x = np.r_[reference.ppf(q), -2.0, 0.25, 1.0, 3.0]
    logpdf = reference.logpmf if law.is_whole else reference.logpdf
    assert_allclose(law.logpdf(x), logpdf(x), rtol=1e-9, atol=1e-10)
    assert_allclose(law.cdf(x), reference.cdf(x), rtol=1e-9, atol=1e-300)
    assert_allclose(law.ppf(q), reference.ppf(q), rtol=1e-9)
    assert_allclose(law.var(), reference.var(), rtol=1e-9)
    if np.isfinite(law.var()):
        assert_allclose(law.mean(), reference.mean(), rtol=1e-9)
    assert_array_equal(law.logpdf([-np.inf, np.inf, np.nan]), [-np.inf, -np.inf, np.nan])
    assert_array_equal(law.cdf([-np.inf, np.inf, np.nan]), [0, 1, np.nan])


def test_draws_with_their_own_parameters():
    rng, count = np.random.default_rng(2), 50_000
    means, p = 10 ** rng.uniform(-1, 3, count), rng.random(count)
    n = np.ceil(means)
    assert fit(eg.Poisson(means).sample(rng=1), stats.poisson(means).cdf, True) > LEVEL
    assert fit(eg.Binomial(n, p).sample(rng=1), stats.binom(n, p).cdf, True) > LEVEL
    assert fit(eg.Gamma(means, p).sample(rng=1), stats.gamma(means, scale=1 / p).cdf, False) > LEVEL
    table = eg.Categorical(np.stack([1 - p, 0 * p, p], axis=1))
    assert fit(table.sample(rng=1) // 2, stats.bernoulli(p).cdf, True) > LEVEL


@pytest.mark.parametrize(
    "law",
    [
        eg.Poisson(1e16),
        eg.Poisson(1e18),
        eg.Binomial(1e12, 0.3),
        eg.Binomial(2**53, 0.75),
        eg.Gamma(1e20),
        eg.Beta(1e15, 2e15),
        eg.NegativeBinomial(1e12, 1e12),
    ],
    ids=repr,
)
def test_huge_laws_are_normal_with_the_right_variance(law):
    z = (law.sample(DRAWS, rng=3) - law.mean()) / np.sqrt(law.var())
    assert fit(z, special.ndtr, False) > LEVEL
    assert abs(z.var() - 1) < 4.5 * np.sqrt(2 / DRAWS)


def test_rare_successes_in_many_trials():
    assert fit(eg.Binomial(1e12, 3e-12).sample(DRAWS, rng=4), stats.poisson(3).cdf, True) > LEVEL
    assert (
        fit(
            10**12 - eg.Binomial(1e12, 1 - 2**-35).sample(DRAWS, rng=4), stats.poisson(1e12 / 2**35).cdf, True
        )
        > LEVEL
    )


@pytest.mark.parametrize(
    ("law", "reference"),
    [(eg.Gamma(1e-3), stats.gamma(1e-3)), (eg.Beta(1e-3, 1e-3), stats.beta(1e-3, 1e-3))],
    ids=["gamma", "beta"],
)
def test_tiny_shapes(law, reference):
    draws = law.sample(DRAWS, rng=5)
    assert np.isfinite(draws).all()
    for x in (1e-300, 1e-100, 1e-10, 0.1, 0.9):
        assert stats.binomtest(np.sum(draws <= x), DRAWS, reference.cdf(x)).pvalue > LEVEL


def test_densities_keep_their_digits_at_huge_parameters():
    with mpmath.workdps(60):
        big, gap, third = mpmath.mpf(10**12), 3 * 10**6, mpmath.mpf(1 / 3)
        k, j, log, lgamma = big + gap, 333_334_000_000, mpmath.log, mpmath.loggamma
        poisson = k * log(big) - big - lgamma(k + 1)
        ways = lgamma(big + 1) - lgamma(j + 1) - lgamma(big - j + 1)
        cases = [
            (eg.Poisson(1e12), k, poisson),
            (eg.Gamma(1e12), k, (big - 1) * log(k) - k - lgamma(big)),
            (eg.Binomial(1e12, 1 / 3), j, ways + j * log(third) + (big - j) * log(1 - third)),
            (eg.Beta(1e12, 1e12), 0.5, (2 * big - 2) * log(0.5) + lgamma(2 * big) - 2 * lgamma(big)),
            (eg.NegativeBinomial(3, 1e18), 2, log(4.5) - 3),
            (eg.StudentT(1e18), 1, -0.5 - log(2 * mpmath.pi) / 2),
            (eg.StudentT(1), 1e200, -log(mpmath.pi) - 400 * log(10)),
        ]
    for law, x, expected in cases:
        assert law.logpdf(float(x)) == pytest.approx(float(expected), abs=1e-8)


def test_the_lower_tail_of_a_huge_gamma_law():
    # Wilson and Hilferty's cube root is normal to about 1 / shape.
    law, z = eg.Gamma(1e12), np.array([-20, -6, -4.6, -1, 5])
    x = 1e12 * (1 - 1 / 9e12 + z / 3e6) ** 3
    assert_allclose(law.cdf(x), special.ndtr(z), rtol=1e-6)
    assert_allclose(law.ppf(special.ndtr(z)), x, rtol=1e-13)


@pytest.mark.parametrize(
    ("law", "value"),
    [
        (eg.Normal(2, 0), 2),
        (eg.Uniform(2, 2), 2),
        (eg.Poisson(0), 0),
        (eg.Binomial(0, 0.5), 0),
        (eg.Binomial(500, 0), 0),
        (eg.Binomial(500, 1), 500),
        (eg.Bernoulli(1), 1),
        (eg.Geometric(1), 1),
        (eg.NegativeBinomial(0, 2), 0),
    ],
    ids=repr,
)
def test_laws_with_one_value(law, value):
    assert (law.sample(100, rng=1) == value).all()
    assert (law.mean(), law.var(), law.ppf(0.3)) == (value, 0, value)
    assert_array_equal(law.logpdf([value, value + 1]), [0 if law.is_whole else np.inf, -np.inf])
    assert_array_equal(law.cdf([value - 0.5, value]), [0, 1])


@pytest.mark.parametrize("count", [2, 40])
def test_mixtures(count):
    weights = np.arange(1, count + 1) / (count * (count + 1) / 2)
    law = eg.Mixture(weights, [eg.Gamma(3), *(eg.Normal(k, 0.5) for k in range(1, count))])
    parts = [stats.gamma(3), *(stats.norm(k, 0.5) for k in range(1, count))]

    def average(method, *x):
        return weights @ [getattr(part, method)(*x) for part in parts]

    x = np.linspace(-1, count, 9)
    assert fit(law.sample(20_000, rng=6), lambda x: average("cdf", x), False) > LEVEL
    assert_allclose(law.logpdf(x), np.log(average("pdf", x)))
    assert_allclose(law.ppf(average("cdf", x)), x, atol=1e-9)
    assert_allclose([law.mean(), law.var()], [average("mean"), average("moment", 2) - average("mean") ** 2])


def test_a_mixture_of_counts_and_a_density():
    law = eg.Mixture([0.25, 0.75], [eg.Poisson(0), eg.Exponential(2)])
    assert not law.is_whole
    assert_allclose(np.exp(law.logpdf([0, 1])), [0.25, 1.5 * np.exp(-2)])
    assert eg.Mixture([0.25, 0.75], [eg.Poisson(0), eg.Poisson(2)]).sample(3).dtype == np.int64


def test_a_poisson_process_has_mean_and_variance_rate_times_t():
    rate, t, paths = 2.5, 2.0, 50_000
    counts = (eg.Exponential(rate).sample((paths, 40), rng=7).cumsum(axis=1) <= t).sum(axis=1)
    assert abs(counts.mean() - rate * t) < 4.5 * stats.sem(counts)
    assert abs(counts.var() - rate * t) < 4.5 * stats.sem((counts - rate * t) ** 2)
    assert fit(counts, eg.Poisson(rate * t).cdf, True) > LEVEL


def test_the_length_of_two_normals_is_rayleigh():
    lengths = np.hypot(*eg.Normal(0, 1.5).sample((2, DRAWS), rng=8))
    assert eg.Rayleigh(1.5).var() == pytest.approx((2 - np.pi / 2) * 1.5**2)
    assert fit(lengths, eg.Rayleigh(1.5).cdf, False) > LEVEL > fit(lengths, eg.Rayleigh(1.53).cdf, False)


def test_waits_and_trials_add_up_to_their_laws():
    waits = eg.Exponential(2).sample((DRAWS, 3), rng=9).sum(axis=1)
    first_success = eg.Bernoulli(0.5).sample((50_000, 40), rng=9).argmax(axis=1) + 1
    assert fit(waits, eg.Gamma(3, 2).cdf, False) > LEVEL
    assert fit(first_success, eg.Geometric(0.5).cdf, True) > LEVEL


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.floats(1e-3, 1e7), st.floats(1e-2, 1e3), st.floats(1e-9, 1 - 1e-9))
def test_ppf_is_the_least_count_that_reaches_q(mean, shape, q):
    for law in (eg.Poisson(mean), eg.NegativeBinomial(mean, shape), eg.Binomial(int(mean), 1 / (1 + shape))):
        count = law.ppf(q)
        assert law.cdf(count - 1) < q <= law.cdf(count) * (1 + 1e-15)


@pytest.mark.parametrize(
    "law",
    [eg.Poisson(12), eg.Poisson(1e7), eg.Binomial(40, 0.3), eg.NegativeBinomial(12, 0.01), eg.Geometric(0.2)],
    ids=repr,
)
def test_a_quantile_of_counts_is_the_same_alone_and_among_many(law):
    levels = np.concatenate([[0, 1e-300, 1 - 1e-13, 1], np.random.default_rng(1).random(3000)])
    for chosen in (levels, levels[4:]):
        found = law.ppf(chosen)
        np.testing.assert_array_equal(found[:12], [law.ppf(level) for level in chosen[:12]])
    assert (law.cdf(found) >= chosen).all()
    assert (law.cdf(found - 1) < chosen).all()


@pytest.mark.parametrize("odd", [3.5, np.nan, np.inf, 1e300])
def test_the_cdf_of_counts_is_the_same_alone_and_among_many(odd):
    points, law = np.append(odd, np.random.default_rng(1).uniform(-3, 50, 2000)), eg.Binomial(40, 0.3)
    np.testing.assert_array_equal(law.cdf(points)[:60], [law.cdf(point) for point in points[:60]])
