"""How often error bars cover closed forms, for series that are far from short, normal and monotone."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ergode as eg
from ergode.api import statistics
from ergode.series.gaussian import fractional_covariances

pytestmark = pytest.mark.filterwarnings("ignore::ergode.AccuracyWarning")

RUNS = 150
LAGS = np.arange(4000)
OSCILLATING = 0.99**LAGS * np.cos(LAGS / 2)


def normal(covariance, seed):
    paths = eg.gaussian_process(covariance, np.arange(len(covariance)), paths=RUNS, rng=seed)["x"]
    return xr.DataArray(paths.values, dims=("case", "time"))


def rare_events(points, seed):
    """A Markov chain that starts an event with chance 0.002 and ends it with 0.2. Then its covariances."""
    lengths = np.random.default_rng(seed).geometric([0.002, 0.2], (RUNS, points // 100, 2))
    rows = [np.repeat(np.tile([0.0, 1.0], len(each)), each.ravel())[:points] for each in lengths]
    return xr.DataArray(np.array(rows), dims=("case", "time")), 100 / 101**2 * 0.798**LAGS


def assert_covers(result, field, exact, share=0.9):
    """As often as chance allows for that share, which error bars of a fifth the size do not."""
    errors = abs(result[field] - exact) / result["stderr"]
    for reach, is_enough in ((1.96, True), (0.4, False)):
        assert (stats.binom.cdf((errors < reach).sum(), errors.size, share) > 1e-3) == is_enough


def test_a_mean_with_long_memory_beneath_a_decay():
    series = normal(fractional_covariances(4000, 0.8) + 0.8**LAGS, 1)
    assert_covers(statistics.running_mean(series).isel(time=-1), "mean", 0)


def test_the_autocorrelation_time_of_short_fractional_noise():
    result = statistics.autocorrelation_time(normal(fractional_covariances(1000, 0.8), 2))
    assert_covers(result, "autocorrelation_time", 1000**0.6)
    assert stats.binom.cdf((result["autocorrelation_time"] > 1000**0.6 / 2).sum(), RUNS, 0.65) > 1e-3


def test_the_mean_and_autocorrelation_time_of_rare_events():
    series, _ = rare_events(20_000, 3)
    assert_covers(statistics.autocorrelation_time(series), "autocorrelation_time", 1.798 / 0.202)
    assert_covers(statistics.mean(series), "mean", 1 / 101, 0.95)


@pytest.mark.parametrize("covariance", [OSCILLATING, (-0.9) ** LAGS], ids=["oscillating", "alternating"])
def test_a_running_mean_before_its_oscillations_cancel(covariance):
    result = statistics.running_mean(normal(covariance, 4))
    for time in (0, 4):
        assert_covers(result.isel(time=time), "mean", 0)


@pytest.mark.parametrize(
    "covariance", [OSCILLATING, fractional_covariances(4000, 0.9)], ids=["oscillating", "long"]
)
def test_averages_over_pairs_that_outlast_a_batch(covariance):
    series = normal(covariance, 5)
    found = statistics.autocovariance(series)
    for lag in (0, 10, 400):
        assert_covers(found.sel(lag=lag), "autocovariance", covariance[lag])
    found = statistics.mean_squared_displacement(series.cumsum("time"))
    for lag in (1, 10, 400):
        assert_covers(
            found.sel(lag=lag), "msd", 2 * covariance[:lag] @ (lag - LAGS[:lag]) - lag * covariance[0]
        )


def exact_power(covariance, frequency):
    return 4 * np.cos(2 * np.pi * frequency * LAGS) @ covariance - 2 * covariance[0]


def test_a_spectrum_at_a_peak_that_the_window_blurs():
    found = statistics.power_spectrum(normal(OSCILLATING, 6)).sel(frequency=1 / (4 * np.pi), method="nearest")
    assert_covers(found, "power", exact_power(OSCILLATING, found["frequency"].item()))


def test_a_spectrum_of_rare_events():
    series, covariance = rare_events(10_000, 7)
    found = statistics.power_spectrum(series).sel(frequency=0.1, method="nearest")
    assert_covers(found, "power", exact_power(covariance, found["frequency"].item()))


def test_a_few_paths_that_disagree():
    generator = np.random.default_rng(8)
    values = generator.standard_normal((RUNS, 4, 1000)) + 0.15 * generator.standard_normal((RUNS, 4, 1))
    assert_covers(statistics.mean(xr.DataArray(values, dims=("case", "path", "time"))), "mean", 0, 0.93)


def test_errors_of_measurement_are_not_taken_for_long_memory():
    errors = statistics.mean(normal(0.7**LAGS + 0.1 * (LAGS == 0), 9))["stderr"]
    ratios = errors / np.sqrt((1.7 / 0.3 + 0.1) / len(LAGS))
    assert stats.binom.sf((ratios > 1.3).sum() - 1, RUNS, 0.1) > 1e-3
    assert stats.binom.sf((ratios > 0.9).sum() - 1, RUNS, 0.1) < 1e-3


def test_a_line_spills_no_more_than_its_neighbours_hold():
    found = eg.statistics.power_spectrum(np.sin(0.3 * np.arange(1000)))
    beside = found.drop_isel(frequency=int(found["power"].argmax("frequency")))
    assert (beside["stderr"] < 1.5 * beside["power"]).all()
