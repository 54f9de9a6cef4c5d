import math

import mpmath
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

import ergode as eg
from ergode.series import gaussian

TIMES = np.linspace(0, 3, 14)


def worst_score(values, row):
    """The largest error in the sample covariance matrix, in standard errors."""
    exact = linalg.toeplitz(row)
    return (
        abs(values.T @ values / len(values) - exact) / np.sqrt((row[0] ** 2 + exact**2) / len(values))
    ).max()


@pytest.mark.parametrize(
    ("covariance", "method"),
    [
        (lambda lag: 2 * np.exp(-lag), "circulant embedding"),
        (lambda lag: math.exp(-((lag / 3) ** 2)), "circulant embedding"),
        (lambda lag: 1 - lag if lag < 1 else 0, "circulant embedding"),
        (lambda lag: 4, "circulant embedding"),
        (lambda lag: np.cos(2 * lag), "Cholesky"),
        (lambda lag: np.cos(2 * lag) + np.exp(-lag), "Cholesky"),
        (lambda lag: np.exp(-((lag / 100) ** 2)), "Cholesky"),
    ],
)
def test_paths_have_the_covariance_asked_for(covariance, method):
    result = eg.gaussian_process(covariance, TIMES, paths=20_000, rng=1)
    values, row = result["x"].values, np.array([covariance(lag) for lag in TIMES], float)
    assert result.attrs["method"] == method
    assert worst_score(values, row) < 4.5 < worst_score(values, 1.1 * row)
    assert stats.kstest(values[:, -1], stats.norm(0, row[0] ** 0.5).cdf).pvalue > 1e-4


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=12))
def test_the_covariances_of_any_moving_average_are_accepted(weights):
    weights = np.array([1.0, *weights])
    row = np.correlate(weights, weights, "full")[len(weights) - 1 :][:6]
    assert worst_score(eg.gaussian_process(row, np.arange(len(row)), 4000, rng=2)["x"].values, row) < 5


@pytest.mark.parametrize("hurst", [0.05, 0.5, 0.8, 0.99])
def test_fractional_noise_sums_to_fractional_brownian_motion(hurst):
    times = np.arange(1, 201) / 50
    result = eg.gaussian_process(times=times, hurst=hurst, paths=5000, rng=3)
    ratio = (result["x"].cumsum("time") ** 2).mean("path") / times ** (2 * hurst)
    assert result.attrs["method"] == "circulant embedding"
    assert abs(ratio - 1).max() < 4.5 * np.sqrt(2 / 5000)


@pytest.mark.parametrize("hurst", [0.1, 0.51, 0.95])
def test_fractional_covariances_keep_their_digits_at_long_lags(hurst):
    row = gaussian.fractional_covariances(10**6 + 1, hurst)
    with mpmath.workdps(40):
        power = 2 * mpmath.mpf(hurst)
        for lag in (0, 1, 15, 16, 17, 10**6):
            exact = ((lag + 1) ** power + abs(lag - 1) ** power) / 2 - lag**power
            assert row[lag] == pytest.approx(float(exact), rel=1e-10, abs=0)


def test_float32_rounding_is_not_taken_for_an_invalid_covariance():
    row = np.exp(-((np.arange(60) / 10) ** 2))
    values = eg.gaussian_process(row.astype(np.float32), np.arange(60), 4000, rng=7)["x"].values
    assert worst_score(values, row) < 4.5


def test_a_long_cosine_is_a_pure_tone():
    x = eg.gaussian_process(np.cos, np.arange(3000) / 10, paths=2, rng=4)["x"].values
    assert abs(x[:, 2:] + x[:, :-2] - 2 * np.cos(0.1) * x[:, 1:-1]).max() < 1e-3 < x.std()


def test_a_path_depends_only_on_the_seed_and_its_number():
    times = np.arange(1000)
    many = eg.gaussian_process(times=times, hurst=0.7, paths=300, rng=5, threads=1)
    xr.testing.assert_identical(
        many[{"path": slice(170)}], eg.gaussian_process(times=times, hurst=0.7, paths=170, rng=5, threads=3)
    )
    assert len(np.unique(many["x"][:, 0])) == 300


@pytest.mark.parametrize("covariance", [lambda lag: 9 * np.exp(-lag), [9.0]])
def test_one_time_gives_one_normal(covariance):
    assert worst_score(eg.gaussian_process(covariance, 2.0, 10_000, rng=6)["x"].values, [9.0]) < 4.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"covariance": lambda lag: lag < 1}, "not positive definite"),
        ({"covariance": lambda lag: lag < 50, "times": np.arange(200_000)}, "not positive definite"),
        ({"covariance": lambda lag: np.exp(-(lag**3))}, "not positive definite"),
        ({"covariance": lambda lag: lag}, "not positive definite"),
        ({"covariance": [1, 0.9, 0], "times": [0, 1, 2]}, "not positive definite.* 3 consecutive"),
        ({"covariance": np.cos, "times": np.arange(100_001)}, "at most 100,000"),
        ({"covariance": lambda lag: np.sin(lag) / lag}, "nan at lag 0"),
        ({"covariance": lambda lag: 1j * lag}, "real number"),
        ({"covariance": [1, 0.5]}, "each of 14 lags"),
        ({"covariance": "white"}, "function of the lag"),
        ({"hurst": 1.0}, "between 0 and 1"),
        ({"hurst": 0.7, "times": [0, 1, 3]}, "evenly spaced"),
        ({"hurst": 0.7, "paths": 1.5}, "whole number"),
        ({}, "one of covariance and hurst"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        eg.gaussian_process(**{"times": TIMES, **arguments})
