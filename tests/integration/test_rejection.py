import math

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ergode as eg

UNIT = {"x": (0, 1)}


def assert_rate(draws, exact):
    error = math.sqrt(exact * (1 - exact) / draws.attrs["proposals"])
    assert abs(draws.attrs["acceptance_rate"] - exact) < 4.5 * error


def test_even_draws_from_a_ball():
    draws = eg.rejection_sample(bounds=[(-1, 1)] * 7, where="sum(x^2) < 1", draws=5000, rng=1)
    assert draws["x"].shape == (5000, 7)
    radii = np.linalg.norm(draws["x"].values, axis=1)
    assert stats.kstest(radii**7, "uniform").pvalue > 1e-3 > 1e-6 > stats.kstest(radii**6, "uniform").pvalue
    assert_rate(draws, 16 * math.pi**3 / 105 / 2**7)


@pytest.mark.parametrize(
    ("density", "options", "law", "rate"),
    [
        ("x^a * (1 - x)", {"bounds": UNIT, "envelope": 0.2, "params": {"a": 2}}, stats.beta(3, 2), 5 / 12),
        ("log(x) - 900", {"bounds": UNIT, "envelope": -900, "log": True}, stats.beta(2, 1), 0.5),
        (
            lambda x: np.exp(-x * x / 2),
            {"proposal": {"x": eg.Exponential(1)}, "envelope": math.exp(0.5)},
            stats.halfnorm(),
            math.sqrt(math.pi / 2 / math.e),
        ),
    ],
)
def test_draws_follow_the_density(density, options, law, rate):
    draws = eg.rejection_sample(density, draws=20_001, rng=2, **options)
    assert draws.sizes["draw"] == 20_001
    assert stats.kstest(draws["x"], law.cdf).pvalue > 1e-3
    assert stats.kstest(1.05 * draws["x"], law.cdf).pvalue < 1e-6
    assert_rate(draws, rate)


def test_draws_depend_only_on_the_seed():
    def draw(count, **options):
        return eg.rejection_sample("x", UNIT, envelope=1, draws=count, rng=3, **options)["x"]

    many = draw(200_000, threads=1)
    xr.testing.assert_equal(many, draw(200_000, threads=3))
    xr.testing.assert_equal(many[:10], draw(10))
    assert len(np.unique(many)) == len(many)


@pytest.mark.parametrize(
    ("density", "options", "message"),
    [
        ("x", {"bounds": UNIT, "envelope": 0.99, "draws": 1}, r"violated: at x = 0\.99"),
        ("1/(1 + x^2)", {"proposal": {"x": eg.Normal(0, 1)}, "envelope": 4}, "heavier tails"),
        ("x - 0.5", {"bounds": UNIT, "envelope": 1}, "negative"),
        ("sqrt(x - 0.5)", {"bounds": UNIT, "envelope": 1}, "the density is NaN"),
        ("x", {"bounds": UNIT}, "envelope must be"),
        ("exp(-x)", {"bounds": {"x": (0, math.inf)}, "envelope": 1}, "needs a proposal"),
        (None, {"bounds": UNIT, "where": "x > 2"}, "proposals in a row"),
    ],
)
def test_what_would_bias_the_draws_is_an_error(density, options, message):
    with pytest.raises(ValueError, match=message):
        eg.rejection_sample(density, rng=1, **options)
