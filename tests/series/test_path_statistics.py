import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, special, stats

import ergode as eg
from ergode.api import statistics
from ergode.series import stationary


def autoregression(rho, shape, seed):
    """Stationary, with variance 1."""
    noise = np.random.default_rng(seed).standard_normal(shape)
    noise[..., 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise)


def magic_coin(flips, seed):
    """Heads follows heads with probability 0.6, and tails with 0.7."""
    runs = np.random.default_rng(seed).geometric([0.4, 0.7], (flips, 2)).ravel()
    return np.repeat(np.tile([1, 0], flips), runs)[:flips]


def scores(result, field, exact):
    return ((result[field] - exact) / result["stderr"]).values


def assert_calibrated(scores):
    """Errors in units of their error bars should scatter by about 1."""
    assert 0.8 < np.sqrt(np.mean(np.square(scores))) < 1.3


def cases(values):
    return xr.DataArray(values, dims=("case", "time"))


def test_the_magic_coin_settles_at_seven_elevenths_with_the_right_error_bar():
    result = statistics.running_mean(magic_coin(200_000, 1)).isel(time=[999, -1])
    exact = np.sqrt(28 / 121 * 0.9 / 1.1 / np.array([1000, 200_000]))
    np.testing.assert_allclose(result["stderr"], exact, rtol=0.03)
    assert (abs(scores(result, "mean", 7 / 11)) < 4.5).all()


def test_error_bars_of_means_cover_where_naive_ones_do_not():
    values = autoregression(0.9, (150, 4000), 2)
    assert_calibrated(scores(statistics.mean(cases(values)), "mean", 0))
    assert np.std(values.mean(axis=1) / stats.sem(values, axis=1)) > 3
    pooled = statistics.mean(values)
    assert pooled["stderr"] == pytest.approx(stats.sem(values.mean(axis=1)))


def test_an_autoregression_with_coefficient_nine_tenths_takes_nineteen_steps():
    result = statistics.autocorrelation_time(cases(autoregression(0.9, (100, 20_000), 3)))
    assert result["autocorrelation_time"].mean() == pytest.approx(19, rel=0.05)
    assert result["effective_size"].mean() == pytest.approx(20_000 / 19, rel=0.05)
    assert_calibrated(scores(result, "autocorrelation_time", 19))


@pytest.mark.parametrize("shape", [(1, 400_000), (200, 2000)])
def test_ornstein_uhlenbeck_has_an_exponential_autocovariance_and_a_lorentzian_spectrum(shape):
    rate, variance, step = 2.0, 0.25, 0.02
    model = eg.models.ornstein_uhlenbeck(rate, 3, (2 * rate * variance) ** 0.5, eg.Normal(3, variance**0.5))
    paths = model.simulate(step * np.arange(shape[1]), shape[0], rng=4)["x"]

    result = statistics.autocovariance(paths, max_lag=2)
    assert result["lag"][-1] == pytest.approx(2)
    assert abs(scores(result, "autocovariance", variance * np.exp(-rate * result["lag"]))).max() < 4.5
    assert abs(scores(result, "autocovariance", variance * np.exp(-1.3 * rate * result["lag"]))).max() > 4.5

    spectrum = statistics.power_spectrum(paths, segment=2000)
    assert spectrum["power"].integrate("frequency") == pytest.approx(paths.var().item(), rel=0.03)
    low = spectrum.sel(frequency=slice(3))  # Far below the sampling frequency, where aliasing is slight.
    lorentzian = 4 * variance * rate / (rate**2 + (2 * np.pi * low["frequency"]) ** 2)
    assert (
        abs(scores(low, "power", lorentzian)).max() < 4.5 < abs(scores(low, "power", 1.3 * lorentzian)).max()
    )
    assert_calibrated(scores(low, "power", lorentzian))

    time = statistics.autocorrelation_time(paths)
    assert abs(scores(time, "autocorrelation_time", 2 / rate)) < 4.5


def test_error_bars_at_a_lag_are_calibrated_for_one_path():
    values = autoregression(0.8, (150, 4000), 5)
    result = statistics.autocovariance(cases(values)).sel(lag=[0, 5, 200])
    for column in scores(result, "autocovariance", 0.8 ** result["lag"]).T:
        assert_calibrated(column)
    walks = np.random.default_rng(6).choice([-1, 1], (150, 4000)).cumsum(axis=1)
    result = statistics.mean_squared_displacement(cases(walks)).sel(lag=[2, 10, 50])
    for column in scores(result, "msd", result["lag"]).T:
        assert_calibrated(column)


@given(st.integers(1, 40), st.integers(6, 70), st.booleans())
def test_lagged_averages_equal_their_definitions(paths, points, gaps):
    generator = np.random.default_rng(points)
    values = generator.normal(1, 1, (paths, points, 2)).cumsum(axis=1)
    if gaps:
        values[:, 1:-1][generator.random((paths, points - 2)) < 0.2] = np.nan
        values[0, :, :] = np.nan_to_num(values[0])
    x = values[..., 0] - np.nanmean(values[..., 0])
    lags = range(points)
    covariance = [np.nanmean(x[:, lag:] * x[:, : points - lag]) for lag in lags]
    msd = [np.nanmean(((values[:, lag:] - values[:, : points - lag]) ** 2).sum(axis=2)) for lag in lags]
    np.testing.assert_allclose(
        statistics.autocovariance(x, points - 1)["autocovariance"], covariance, atol=1e-8
    )
    np.testing.assert_allclose(
        statistics.mean_squared_displacement(values, points - 1)["msd"], msd, atol=1e-8
    )


def test_displacement_keeps_its_digits_far_from_the_origin():
    path = 1e9 + (1000 + np.random.default_rng(7).standard_normal(200_000)).cumsum()
    assert statistics.mean_squared_displacement(path)["msd"][1] == pytest.approx(
        np.mean(np.diff(path) ** 2), rel=1e-12
    )


def test_a_self_avoiding_walk_outruns_a_random_one():
    free = eg.models.lattice_walk(2).simulate(range(13), 5000, rng=8).to_dataarray("axis")
    result = statistics.mean_squared_displacement(free, from_start=True).isel(lag=slice(2, None))
    assert abs(scores(result, "msd", result["lag"])).max() < 4.5
    walks = eg.self_avoiding_walk(12, paths=5000, rng=9)["position"]
    end = statistics.mean_squared_displacement(walks, from_start=True).sel(lag=12)
    assert abs(scores(end, "msd", 11108448 / 324932)) < 4.5


def test_every_kind_of_input_gives_the_same_answer():
    values = autoregression(0.5, (2, 500), 10)
    dataset = xr.Dataset(
        {"x": (("path", "time"), values), "stop_time": ("path", [1, 2])}, {"time": np.arange(500)}
    )
    tree = xr.DataTree.from_dict({"posterior": xr.Dataset({"x": (("chain", "draw"), values)})})
    table = dataset[["x"]].to_dataframe()
    expected = statistics.mean(values)["stderr"].item()
    for data in (dataset, dataset.transpose(), tree, table, table.reset_index(), {"x": values}):
        assert statistics.mean(data)["x_stderr"] == pytest.approx(expected)
    for data in (dataset["x"], table["x"], values.tolist(), values * 1e-30):
        scale = np.ravel(data)[0] / values[0, 0]
        assert statistics.mean(data)["stderr"] / scale == pytest.approx(expected)


def test_clocks_come_from_the_index():
    values = autoregression(0.5, 600, 11)
    dated = pd.Series(values, pd.date_range("2020-01-01", periods=600, freq="6h", tz="UTC"))
    assert statistics.autocovariance(dated)["lag"][1] == 0.25
    assert statistics.running_mean(dated).indexes["time"].equals(dated.index)
    monthly = pd.DataFrame({"y": values, "note": "a"}, pd.date_range("1970-01-01", periods=600, freq="MS"))
    with pytest.raises(ValueError, match="evenly spaced"):
        statistics.power_spectrum(monthly)
    assert statistics.power_spectrum(monthly, 24, dt=1 / 12)["frequency"][-1] == pytest.approx(6)


def test_gaps_are_skipped_in_a_mean():
    values = autoregression(0.5, 2000, 12)
    values[::7] = np.nan
    last = statistics.running_mean(values).isel(time=-1)
    assert last["mean"] == pytest.approx(np.nanmean(values))
    assert last["stderr"] == pytest.approx(statistics.mean(np.ma.masked_invalid(values))["stderr"].item())


def test_doubtful_series_are_flagged():
    with pytest.warns(eg.AccuracyWarning, match="never changes"):
        assert np.isnan(statistics.mean(np.full(100, 0.1))["stderr"])
    with pytest.warns(eg.AccuracyWarning, match="independent points"):
        statistics.mean(autoregression(0.9, 500, 13))
    with pytest.warns(eg.AccuracyWarning, match="independent points"):
        trend = statistics.running_mean(np.arange(100))
    np.testing.assert_allclose(trend["mean"], np.arange(100) / 2)
    assert trend["stderr"].isnull().all()


@pytest.mark.parametrize("name", statistics.__all__)
@pytest.mark.parametrize("data", [[], [1.0], [np.nan] * 50, np.full((40, 50), np.nan)])
def test_every_statistic_refuses_a_series_that_is_too_short(name, data):
    with pytest.raises(ValueError, match="too short"):
        getattr(statistics, name)(data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: statistics.mean(np.arange(1000)), "too short.*trend"),
        (
            lambda: statistics.autocorrelation_time(autoregression(0.99, (500, 100), 14)),
            "too short.*longer paths",
        ),
        (lambda: statistics.autocovariance(np.arange(10), max_lag=10), "too short for a lag of 10"),
        (lambda: statistics.power_spectrum(np.arange(100), segment=200), "too short"),
        (lambda: statistics.power_spectrum(np.arange(100), segment=20.5), "whole number"),
        (lambda: statistics.power_spectrum([np.nan, *range(50)]), "gaps"),
        (lambda: statistics.mean(list("HTHHTHTHHT")), "real numbers"),
        (lambda: statistics.mean([np.inf, *range(50)]), "infinite"),
        (lambda: statistics.mean([[1, 2], [3]]), "differ in length"),
        (lambda: statistics.autocovariance(pd.Series(range(9), range(9, 0, -1))), "must increase"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("fast", ["season", "noise"])
def test_error_bars_see_a_slow_part_beneath_a_fast_one(fast):
    """Geyer's rule alone makes these 2.7 and 1.7 times too small."""
    shape = (100, 24_000)
    season = 3 * np.sin(np.arange(shape[1]) * np.pi / 6)
    values = autoregression(0.99, shape, 15) + (
        season if fast == "season" else 7 * autoregression(0, shape, 16)
    )
    assert_calibrated(scores(statistics.mean(cases(values)), "mean", 0))


def test_an_oscillation_cancels_in_the_autocorrelation_time():
    poles = [1, -2 * 0.98 * np.cos(0.3), 0.98**2]
    values = signal.lfilter([1], poles, np.random.default_rng(17).standard_normal(200_000))
    result = statistics.autocorrelation_time(values)
    assert abs(scores(result, "autocorrelation_time", 1 / sum(poles) ** 2 / values.var())) < 4.5
    assert result["stderr"] < 0.25


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_units_do_not_matter(scale):
    values = autoregression(0.5, 1000, 18)
    assert statistics.mean(scale * values)["stderr"] / scale == pytest.approx(
        statistics.mean(values)["stderr"].item()
    )


@pytest.mark.parametrize("points", [1, 5])
def test_paths_in_any_order_are_paths_but_a_tall_array_is_questioned(points):
    values = autoregression(0.9, (3000, points), 19)
    with pytest.warns(eg.AccuracyWarning, match="If time runs down it"):
        ordered = statistics.mean(values[values[:, -1].argsort()])
    xr.testing.assert_allclose(ordered, statistics.mean(values))
    assert statistics.running_mean(values)["mean"].shape == values.shape


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("gaps", [0, 0.1])
@pytest.mark.parametrize(
    ("paths", "points", "max_lag"), [(1, 997, 996), (3, 640, 70), (40, 1000, 9), (1, 5, 4)]
)
def test_lagged_averages_match_sums_over_all_pairs(paths, points, max_lag, gaps):
    rng = np.random.default_rng(points)
    tracks = 1e6 + (rng.standard_normal((paths, points, 2)) + 3).cumsum(axis=1)
    tracks[:, 1:-1][rng.random((paths, points - 2, 2)) < gaps] = np.nan
    centred, lags = tracks[..., 0] - np.nanmean(tracks[..., 0]), range(max_lag + 1)
    squares = [np.nanmean(((tracks[:, lag:] - tracks[:, : points - lag]) ** 2).sum(axis=2)) for lag in lags]
    products = [np.nanmean(centred[:, lag:] * centred[:, : points - lag]) for lag in lags]
    np.testing.assert_allclose(statistics.mean_squared_displacement(tracks, max_lag)["msd"], squares, 1e-10)
    found = statistics.autocovariance(tracks[..., 0], max_lag)["autocovariance"]
    np.testing.assert_allclose(found, products, 0, 1e-10 * products[0])


def test_columns_and_gaps_as_people_write_them():
    values = autoregression(0.5, 1000, 20)
    table = pd.DataFrame({"Time": 0.5 * np.arange(1000), "y": values})
    assert statistics.autocovariance(table)["lag"][1] == 0.5
    xr.testing.assert_allclose(statistics.mean([*values, None]), statistics.mean(values))


@pytest.mark.parametrize(("shape", "segment"), [((1, 200_000), 100), ((700, 333), 51)])
def test_the_spectrum_is_welchs(shape, segment):
    values = autoregression(0.5, shape, 21)
    theirs = signal.welch(values - values.mean(), 4, nperseg=segment, detrend=False)[1].mean(axis=0)
    np.testing.assert_allclose(
        statistics.power_spectrum(values, segment, dt=0.25)["power"][1:-1], theirs[1:-1]
    )


def test_a_short_series_is_not_trusted_for_alternating_by_chance():
    rows = np.random.default_rng(22).standard_normal((400, 12))
    sizes = np.array([stationary.worth_of_mean(stationary.standardised(row[None])[0]).likely for row in rows])
    errors = (rows.mean(axis=1) / rows.std(axis=1, ddof=1) * np.sqrt(sizes))[sizes >= 10]
    assert errors.std() < 1.3  # Student's t gives 1.11, give or take 0.05.


@pytest.mark.filterwarnings("ignore::ergode.AccuracyWarning")
@pytest.mark.parametrize(("hurst", "paths"), [(0.7, 1), (0.75, 4)])
def test_the_error_of_a_mean_with_long_memory(hurst, paths):
    """The mean of n points of fractional noise has the deviation n^(H - 1). Geyer's sum gives half."""
    noise = eg.gaussian_process(times=np.arange(20_000), hurst=hurst, paths=30 * paths, rng=1)["x"].values
    errors = [statistics.mean(each)["stderr"].item() for each in noise.reshape(30, paths, -1)]
    assert np.median(errors) * paths**0.5 / 20_000 ** (hurst - 1) == pytest.approx(1, abs=0.2)


@pytest.mark.filterwarnings("ignore::ergode.AccuracyWarning")
def test_a_slow_decay_beneath_a_fast_one_is_not_taken_for_long_memory():
    def covariance(lag):
        return 0.5**lag + 0.09 * 0.99**lag

    series = eg.gaussian_process(covariance, np.arange(20_000), paths=30, rng=1)["x"].values
    exact = ((1.5 / 0.5 + 0.09 * 1.99 / 0.01) / 20_000) ** 0.5
    errors = [statistics.mean(each)["stderr"].item() for each in series]
    assert np.median(errors) == pytest.approx(exact, rel=0.15)


def assert_covers(result, share):
    """No fewer true means of 0 lie within 1.96 error bars than chance allows for that share."""
    hits = abs(scores(result, "mean", 0)) < 1.96
    assert stats.binom.cdf(hits.sum(), len(hits), share) > 1e-3


@pytest.mark.filterwarnings("ignore::ergode.AccuracyWarning")
@pytest.mark.parametrize(
    ("hurst", "fast", "points"), [(0.7, 0, 4000), (0.8, 0, 4000), (0.9, 0, 4000), (0.8, 1, 20_000)]
)
def test_error_bars_cover_the_mean_of_fractional_noise(hurst, fast, points):
    noise = eg.gaussian_process(times=np.arange(points), hurst=hurst, paths=150, rng=2)["x"].values
    series = noise + fast * autoregression(0.8, noise.shape, 3)
    # A few are worth so little that `mean` would refuse them all.
    result = statistics.running_mean(cases(series)).isel(time=-1).dropna("case")
    assert result.sizes["case"] > 145
    assert_covers(result, 0.92)
    exact = np.sqrt(points ** (2 * hurst - 2) + fast * 9 / points)
    assert result["stderr"].median() == pytest.approx(exact, rel=0.25)
    with pytest.raises(AssertionError):
        assert_covers(result.assign(stderr=result["stderr"] / 2), 0.92)


@pytest.mark.filterwarnings("ignore::ergode.AccuracyWarning")
@pytest.mark.parametrize(("fast", "slow"), [(0, 0), (0.9, 0), (0.5, 0.5)])
def test_short_memory_keeps_its_narrow_error_bars(fast, slow):
    series = autoregression(fast, (150, 4000), 1) + slow * autoregression(0.95, (150, 4000), 2)
    exact = np.sqrt(((1 + fast) / (1 - fast) + slow**2 * 1.95 / 0.05) / 4000)
    assert statistics.mean(cases(series))["stderr"].median() == pytest.approx(exact, rel=0.1)


def assert_median_is_one(ratios, bias):
    """By a sign test, give or take the `bias` of a sum that is cut off."""
    for count in ((ratios < 1 + bias).sum(), (ratios > 1 - bias).sum()):
        assert stats.binom.cdf(count, len(ratios), 0.5) > 1e-3


@pytest.mark.parametrize(("rho", "points"), [(0.9, 10_000), (0.98, 20_000)])
def test_an_indicator_of_a_markov_chain_has_no_long_memory(rho, points):
    """Its correlations are a sum of closely spaced decays, which Owen's T function adds up."""
    kept, variance = rho ** np.arange(1, 2000), stats.norm.cdf(1) * stats.norm.sf(1)
    exact = 1 + 2 * (1 - 2 * special.owens_t(1, np.sqrt((1 - kept) / (1 + kept))) / variance).sum()
    series = cases(1.0 * (autoregression(rho, (100, points), 23) > 1))
    assert_median_is_one(statistics.autocorrelation_time(series)["autocorrelation_time"].values / exact, 0.03)
    errors = statistics.mean(series)["stderr"].values / np.sqrt(variance * exact / points)
    assert_median_is_one(errors, 0.03)
    assert stats.binom.sf((errors > 2).sum() - 1, len(errors), 0.03) > 1e-3


@pytest.mark.filterwarnings("ignore::ergode.AccuracyWarning")
@pytest.mark.parametrize(
    ("sizes", "rhos", "points"), [((1, 0.6), (0.3, 0.9), 1500), ((1, 0.7, 0.4), (0.2, 0.8, 0.97), 10_000)]
)
def test_decays_that_resemble_a_power_law_are_read_as_decays(sizes, rhos, points):
    parts = np.stack([autoregression(rho, (150, points), 24 + part) for part, rho in enumerate(rhos)], -1)
    series, variances, rhos = cases(parts @ sizes), np.square(sizes), np.array(rhos)
    steps = variances @ ((1 + rhos) / (1 - rhos))
    times = statistics.autocorrelation_time(series)["autocorrelation_time"].values
    assert_median_is_one(times * variances.sum() / steps, 0.1)
    assert_median_is_one(statistics.mean(series)["stderr"].values / np.sqrt(steps / points), 0.1)


@pytest.mark.parametrize("gaps", [0, 1001])
def test_a_fitted_exponent_warns_and_does_not_refuse_a_mean(gaps):
    """With H = 0.9 these are worth about seven points each, though a sum of correlations says far more."""
    noise = eg.gaussian_process(times=np.arange(20_003), hurst=0.9, paths=10, rng=1)["x"].values.copy()
    noise[:, 5000 : 5000 + gaps] = np.nan
    with pytest.warns(eg.AccuracyWarning, match="independent points"):
        sizes = statistics.mean(cases(noise))["effective_size"]
    assert sizes.median() == pytest.approx(20_003**0.2, rel=0.25)


@pytest.mark.parametrize("paths", [1, 4])
def test_an_autocorrelation_time_may_be_most_of_a_path_with_long_memory(paths):
    noise = eg.gaussian_process(times=np.arange(20_003), hurst=0.95, paths=paths, rng=1)["x"]
    with pytest.warns(eg.AccuracyWarning, match="independent points"):
        result = statistics.autocorrelation_time(noise)
    assert abs(scores(result, "autocorrelation_time", 20_003**0.9)) < 3
    assert result["autocorrelation_time"] > 20_003 / 5
