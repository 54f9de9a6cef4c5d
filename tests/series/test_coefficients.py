"""A, B and W recovered from paths, as the short-time limits that define them."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ergode as eg
from ergode.api import statistics
from ergode.series import relaxation

RELAXING = eg.models.ornstein_uhlenbeck(sigma=0.7)


def simulate(model, paths, times, seed, **options):
    return model.simulate(times, paths, rng=seed, **options)[model.variables[0]]


def scores(result, name, exact):
    return ((result[name] - exact) / result[f"{name}_stderr"]).values


def assert_recovered(result, **exact):
    for name, value in exact.items():
        assert abs(scores(result, name, value)).max() < 4.5, name
        if np.any(value):
            assert abs(scores(result, name, 1.5 * value)).max() > 4.5, name


@pytest.mark.parametrize("uneven", [False, True])
def test_coarse_sampling_leaves_no_bias_of_first_order(uneven):
    spacings = np.random.default_rng(1).uniform(0.01, 0.05, 500) if uneven else np.full(500, 0.03)
    paths = simulate(RELAXING, 2000, spacings.cumsum(), 2)
    result = statistics.coefficients(paths)
    assert_recovered(result, drift=-result["x"], diffusion=0.49, jump_rate=0)
    for name, exact in [("drift", -result["x"]), ("diffusion", 0.49)]:
        assert 0.7 < np.sqrt(np.mean(scores(result, name, exact) ** 2)) < 1.4
        assert abs(scores(result, name, exact).mean()) < 4.5 / np.sqrt(result.sizes["x"])


def test_a_double_well_with_jumps_that_partly_hide_in_the_noise():
    jumps = [eg.Jump(2, {"x": eg.Normal(0, 0.5)})]
    model = eg.Process({"x": eg.Uniform(-1.5, 1.5)}, drift={"x": "x - x^3"}, noise={"x": 0.7}, jumps=jumps)
    paths = simulate(model, 2000, np.arange(1000) / 1000, 3, dt=0.001)
    result = statistics.coefficients(paths, bins=20)
    assert_recovered(result, drift=result["x"] - result["x"] ** 3, diffusion=0.49, jump_rate=2)
    overall = statistics.coefficients(paths, bins=1)
    assert_recovered(overall, jump_rate=2)
    assert (
        abs(scores(overall, "jump_rate", overall.sizes["jump"] / 1998)) > 4.5
    )  # Counting alone falls short.

    large = statistics.coefficients(paths, bins=1, threshold=0.25)
    assert_recovered(large, jump_rate=2 * 2 * stats.norm.sf(0.5))
    assert stats.kstest(abs(large["jump_size"]), stats.truncnorm(0.5, np.inf, scale=0.5).cdf).pvalue > 1e-4


def test_brownian_motion_with_unit_jumps():
    model = eg.Process({"x": 0}, noise={"x": 1}, jumps=[eg.Jump(2, {"x": 1})])
    result = statistics.coefficients(simulate(model, 1000, np.arange(1000) / 100, 4), bins=1)
    assert_recovered(result, drift=0, diffusion=1, jump_rate=2)


def test_noise_that_grows_with_the_state_is_not_taken_for_jumps():
    paths = simulate(eg.models.geometric_brownian(0.5, 0.5), 2000, np.arange(500) / 250, 5).rename("x")
    result = statistics.coefficients(paths, np.geomspace(0.5, 8, 50))
    assert_recovered(result, diffusion=0.25 * result["x"] ** 2, jump_rate=0)
    assert result.sizes["jump"] < 10


def test_a_square_root_diffusion_that_touches_zero_has_no_jumps():
    result = statistics.coefficients(
        simulate(eg.models.cir(sigma=0.4), 2000, np.arange(1000) / 250, 9), bins=8
    )
    assert_recovered(result, drift=0.5 * (0.04 - result["x"]), diffusion=0.16 * result["x"], jump_rate=0)


def test_shot_noise_is_drift_and_jumps_alone():
    model = eg.Process({"x": 1}, drift={"x": "-x"}, jumps=[eg.Jump(1, {"x": eg.Exponential(1)})])
    result = statistics.coefficients(simulate(model, 500, np.arange(1000) / 100, 10), bins=5)
    assert_recovered(result, drift=-result["x"], jump_rate=1)
    assert result["diffusion"].max() < 0.01**2  # What is left is of second order in the spacing.


def test_counts_have_a_jump_rate_for_each_state_and_nothing_else():
    model = eg.Process({"n": 4}, jumps=[eg.Jump(4, {"n": 1}), eg.Jump("n", {"n": -1})])
    paths = model.simulate(np.arange(500) / 100, 2000, rng=6)
    result = statistics.coefficients(paths).sel(n=slice(10))
    np.testing.assert_array_equal(result["n"], np.arange(11))
    assert abs(scores(result, "n_jump_rate", 4 + result["n"])).max() < 4.5
    assert not result["n_drift"].any()
    assert not result["n_diffusion"].any()


def test_a_stopped_path_adds_nothing_after_it_stops():
    paths = simulate(RELAXING, 500, np.arange(400) / 100, 7)
    stop_time = xr.DataArray(np.tile([1.0, np.nan], 250), dims="path")
    frozen = paths.where(~(paths["time"] > stop_time), paths.sel(time=1.0, drop=True))
    result = statistics.coefficients(xr.Dataset({"x": frozen, "y": paths, "stop_time": stop_time}), bins=1)
    assert result["x_count"] == 250 * (100 + 399)
    assert_recovered(result, x_diffusion=0.49, y_diffusion=0.49)


def test_jumps_lost_in_the_noise_are_flagged():
    generator = np.random.default_rng(8)
    path = generator.normal(0, np.where(generator.random(50_000) < 0.05, 4, 1)).cumsum()
    with pytest.warns(eg.AccuracyWarning, match="hard to tell from its noise"):
        rough = statistics.coefficients(path, 1)
    assert abs(scores(rough, "jump_rate", 0.05)) < 3
    assert abs(scores(rough, "diffusion", 1)) < 3
    assert_recovered(statistics.coefficients(path, 1, threshold=np.inf), diffusion=1.75)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bins": [100, 200]}, "none holds 20 steps"),
        ({"bins": [1, 0]}, "increasing edges"),
        ({"bins": 2.5}, "whole number"),
        ({"threshold": -1}, "threshold must be"),
        ({"dt": 0}, "dt must be"),
        ({"data": np.zeros((2, 50, 2))}, r"isel\(axis=0\)"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        statistics.coefficients(**{"data": np.sin(np.arange(100)), **arguments})


@pytest.mark.parametrize(
    "edges", [[-np.inf, -1, 0, 1e-9, 2, np.inf], [-1, 0.5, 1], [-np.inf, np.inf], [-1e308, 0, 1e308]]
)
def test_each_bin_extrapolates_its_own_steps(edges, monkeypatch):
    monkeypatch.setattr(relaxation, "is_needed", lambda found: False)
    noise = np.random.default_rng(30).standard_normal(100_001).round(1)
    values = noise[1:] + noise[:-1]
    values.flags.writeable = False
    found = eg.statistics.coefficients(values, edges, threshold=np.inf)
    assert found["count"].values.tolist() == [n for n in np.histogram(values[:-1], edges)[0] if n >= 20]
    once, twice = np.diff(values), values[2:] - values[:-2]
    short, long = (
        np.histogram(start, edges, weights=change)[0] / np.histogram(start, edges)[0]
        for start, change in ((values[:-1], once), (values[:-2], twice / 2))
    )
    np.testing.assert_allclose(found["drift"], 2 * short - long, atol=1e-9)


def test_errors_of_measurement_do_not_read_as_diffusion():
    """They would raise it from 0.49 to 1.24."""
    paths = simulate(RELAXING, 200, 5 + np.arange(2000) / 100, 11)
    assert statistics.coefficients(paths)["measurement_sd"] == 0
    result = statistics.coefficients(paths + np.random.default_rng(0).normal(0, 0.05, paths.shape))
    assert_recovered(result, drift=-result["x"], diffusion=0.49)
    assert result["measurement_sd"].item() == pytest.approx(0.05, rel=0.1)


def test_several_jumps_in_one_step_are_counted():
    counts = np.random.default_rng(0).poisson(0.6, 20_000).cumsum()
    assert_recovered(statistics.coefficients(counts, bins=1), jump_rate=0.6)


def test_sampling_as_slow_as_the_relaxation_warns():
    with pytest.warns(eg.AccuracyWarning, match="too seldom"):
        result = statistics.coefficients(simulate(RELAXING, 20, np.arange(1000.0), 12))
    assert result["measurement_sd"] == 0


@pytest.mark.parametrize(("births", "deaths"), [(0.6, 0.6), (1.2, 0.3)])
def test_jumps_that_cancel_within_a_step_are_counted(births, deaths):
    generator = np.random.default_rng(1)
    counts = (generator.poisson(births, 100_000) - generator.poisson(deaths, 100_000)).cumsum()
    result = statistics.coefficients(counts, bins=1)
    assert_recovered(result, jump_rate=births + deaths)
    assert result["jump_rate_stderr"] < 0.02


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize(
    ("rate", "sum_of"),
    [
        (5, lambda generator, count: count),
        (4, lambda generator, count: 2 * generator.binomial(count, 0.5) - count),
        (3, lambda generator, count: 0.01 * (2 * generator.binomial(count, 0.8) - count)),
        (2, lambda generator, count: generator.normal(0, np.sqrt(count))),
        (4, lambda generator, count: generator.gamma(count)),
    ],
    ids=["arrivals", "births and deaths", "ticks", "normal sizes", "exponential sizes"],
)
def test_many_jumps_in_a_step_are_counted(rate, sum_of, uneven):
    generator = np.random.default_rng(5)
    spacings = generator.uniform(0.5, 1.5, 100_000) if uneven else np.ones(100_000)
    path = sum_of(generator, generator.poisson(rate * spacings)).cumsum()
    result = statistics.coefficients(xr.DataArray(path, {"time": spacings.cumsum()}), bins=1)
    assert_recovered(result, jump_rate=rate)


def test_a_count_that_relaxes_while_it_makes_five_jumps_a_step():
    generator, counts = np.random.default_rng(6), [np.full(1000, 20)]
    for _ in range(300):
        counts.append(generator.binomial(counts[-1], np.exp(-0.125)) + generator.poisson(2.35, 1000))
    result = statistics.coefficients(np.transpose(counts), dt=0.125).sel(x=slice(12, 28))
    assert_recovered(result, jump_rate=2.35 / -np.expm1(-0.125) + result["x"])


def test_a_switch_that_forgets_its_state_within_a_step_has_no_highest_rate():
    def seen(rate):
        flips = np.random.default_rng(7).poisson(rate, 100_000)
        return statistics.coefficients(flips.cumsum() % 2)

    assert np.isinf(seen(5)["jump_rate_stderr"]).all()
    slower = seen(1)
    assert (slower["jump_rate_stderr"] < 0.5).all()
    assert abs(scores(slower, "jump_rate", 1)).max() < 2


@pytest.mark.filterwarnings("ignore:.*hard to tell from its noise")
@pytest.mark.parametrize("kind", ["rounded", "paused", "absorbed"])
def test_a_diffusion_that_often_stands_still_keeps_its_noise(kind):
    noise = np.random.default_rng(8).normal(0, 3, (200, 700))
    free = 40 + noise.cumsum(axis=1)
    paths, diffusion = {
        "rounded": (free.round(), 9 + 1 / 12),
        "paused": ((noise * (np.arange(700) % 14 < 12)).cumsum(axis=1), 9 * 6 / 7),
        "absorbed": (np.where(np.minimum.accumulate(free, axis=1) > 0, free, 0), 9),
    }[kind]
    result = statistics.coefficients(paths, [30, 60])
    assert_recovered(result, diffusion=diffusion, jump_rate=0)
    # Small jumps could have made the first two.
    assert (result["jump_rate_stderr"].item() > 1) == (kind != "absorbed")


def filled(path, is_missing):
    return path[np.maximum.accumulate(np.arange(len(path)) * ~is_missing)]


@pytest.mark.filterwarnings("ignore:.*hard to tell from its noise")
@pytest.mark.parametrize("gaps", [0.06, 0.15, "holidays", "repeats"])
def test_a_diffusion_with_filled_gaps_keeps_its_drift_and_noise(gaps):
    path, rows = simulate(RELAXING, 1, np.arange(100_000) / 100, 1).values[0], np.arange(100_000)
    if gaps == "repeats":
        path, pace = np.repeat(path, 1 + (rows % 9 == 0)), 0.9
    else:
        is_missing = rows % 10 == 9 if gaps == "holidays" else np.random.default_rng(0).random(100_000) < gaps
        path, pace = filled(path, is_missing), 1
    result = statistics.coefficients(path, bins=5, dt=0.01)
    assert abs(scores(result, "drift", -pace * result["x"])).max() < 4.5
    assert_recovered(result, diffusion=pace * 0.49)


@pytest.mark.filterwarnings("ignore:.*hard to tell from its noise")
@pytest.mark.parametrize("kind", ["filled", "repeated"])
def test_prices_with_heavy_tails_and_a_hidden_volatility_are_not_all_jumps(kind):
    generator = np.random.default_rng(9)
    volatility = 0.01 * np.exp(simulate(RELAXING, 10, np.arange(5000) / 50, 9).values)
    for prices in np.exp((volatility * generator.standard_t(5, volatility.shape)).cumsum(axis=1)):
        if kind == "filled":
            seen = filled(prices, generator.random(5000) < 0.07)
        else:
            seen = np.repeat(prices, 1 + (np.arange(5000) % 12 == 0))
        assert statistics.coefficients(seen, bins=1)["diffusion"] > 0


@pytest.mark.parametrize("unit", [0.02, 0.03])
def test_rounding_leaves_the_error_of_a_jump_rate_as_it_was(unit):
    jumps = [eg.Jump(0.5, {"x": eg.Normal(0, 1)})]
    model = eg.Process({"x": 0.0}, drift={"x": "-x"}, noise={"x": 1}, jumps=jumps)
    path = simulate(model, 1, np.arange(100_000) / 100, 1)
    assert_recovered(statistics.coefficients((path / unit).round() * unit, bins=1), jump_rate=0.5)


@pytest.mark.parametrize("wall", ["reflecting", "periodic", "absorbing"])
def test_a_wall_is_not_taken_for_drift(wall):
    generator = np.random.default_rng(2)
    free = generator.random((1000, 1)) + generator.normal(0, 0.03, (1000, 300)).cumsum(axis=1)
    paths = {
        "reflecting": abs((free + 1) % 2 - 1),
        "periodic": free % 1,
        "absorbing": np.where(np.minimum.accumulate(free, axis=1) > 0, free, np.nan),
    }
    result = statistics.coefficients(paths[wall], np.linspace(0, 1, 31))
    assert_recovered(result, drift=0, diffusion=0.03**2, jump_rate=0)
    assert result.sizes["x"] > 20


def test_walls_within_reach_of_every_step_are_refused():
    with pytest.raises(ValueError, match="out of reach of its walls"):
        statistics.coefficients(abs(np.random.default_rng(3).normal(0, 0.3, 20_000).cumsum() % 2 - 1))


def test_noise_that_dies_away_is_no_wall():
    prices = np.exp(np.random.default_rng(4).normal(0, 0.1, (200, 2000)).cumsum(axis=1))
    assert statistics.coefficients(prices, bins=1, threshold=np.inf)["count"] == 200 * 1999


def counts_of(jumps, spacing, points, seed):
    model = eg.Process({"x": 0}, jumps=[eg.Jump(rate, change) for rate, change in jumps])
    return simulate(model, 1, spacing.cumsum() if np.ndim(spacing) else spacing * np.arange(points), seed)


QUEUE = [(1, {"x": 1}), ("1.25 * (x > 0)", {"x": -1})]


@pytest.mark.parametrize("spacing", [0.9, 1.8, np.random.default_rng(0).uniform(0.5, 2, 50_000)])
def test_the_rates_beside_an_empty_queue_are_not_blurred(spacing):
    """At two and four jumps a step, the chance of standing still reads them 30% and 45% low."""
    result = statistics.coefficients(counts_of(QUEUE, spacing, 50_000, 1))
    assert_recovered(result, jump_rate=1 + 1.25 * (result["x"] > 0))
    assert (abs(scores(result, "jump_rate", 0.7 * 2.25)[1:3]) > 4.5).all()


def test_a_cliff_in_the_rates_stays_a_cliff():
    jumps = [("1 + 2 * (x >= 4)", {"x": 1}), ("(1.1 + 2.6 * (x > 4)) * (x > 0)", {"x": -1})]
    result = statistics.coefficients(counts_of(jumps, 0.6, 50_000, 2))
    x = result["x"]
    assert_recovered(result, jump_rate=1 + 2 * (x >= 4) + (1.1 + 2.6 * (x > 4)) * (x > 0))


def test_a_pair_that_leaves_together_is_one_jump():
    result = statistics.coefficients(
        counts_of([(10, {"x": 1}), ("x * (x - 1) / 20", {"x": -2})], 0.15, 30_000, 3)
    )
    assert_recovered(result, jump_rate=10 + result["x"] * (result["x"] - 1) / 20)


def test_a_queue_that_is_not_markov_has_error_bars_that_cover_the_blur():
    """Service takes exactly one unit of time. In all there are 0.8 arrivals and as many departures."""
    arrivals, times = np.random.default_rng(4).exponential(1.25, 30_000).cumsum(), 1.3 * np.arange(20_000)
    departures = np.maximum.accumulate(arrivals - np.arange(30_000)) + np.arange(30_000) + 1
    queue = np.searchsorted(arrivals, times) - np.searchsorted(departures, times)
    result = statistics.coefficients(queue, [-0.5, 0.5, 1.5], dt=1.3)
    assert abs(scores(result, "jump_rate", 0.8)[0]) < 3


@pytest.mark.parametrize(("births", "deaths", "unit"), [(20, 0, 1), (1000, 0, 1 / 7), (12, 1, 1)])
def test_a_count_that_never_rests_is_read_as_jumps_if_its_cumulants_show_them(births, deaths, unit):
    generator = np.random.default_rng(10)
    counts = (generator.poisson(births, 100_000) - generator.poisson(deaths, 100_000)).cumsum()
    result = statistics.coefficients(unit * counts, bins=1)
    assert abs(scores(result, "jump_rate", births + deaths)) < 4.5 < scores(result, "jump_rate", 0)
    assert result["drift"] == result["diffusion"] == 0


@pytest.mark.parametrize("kind", ["count", "rounded", "rounded ramp"])
def test_whole_numbers_that_may_be_counts_keep_their_diffusion_and_leave_room_for_jumps(kind):
    """A hundred births and deaths a step differ from rounded noise by a kurtosis of 0.01."""
    generator, drift = np.random.default_rng(11), 70 * (kind == "rounded ramp")
    path = generator.normal(drift, 10, 20_000).cumsum().round()
    if kind == "count":
        path = (generator.poisson(50, 20_000) - generator.poisson(50, 20_000)).cumsum()
    result = statistics.coefficients(path, bins=1)
    assert_recovered(result, drift=drift, diffusion=100)
    assert result["jump_rate_stderr"].item() == pytest.approx(100, rel=0.1)
    for other in (statistics.coefficients(path / 100, 1), statistics.coefficients(path, 1, threshold=200)):
        assert other["jump_rate_stderr"] < 0.01


@pytest.mark.filterwarnings("ignore:.*hard to tell from its noise")
def test_heavy_tails_with_pauses_have_error_bars_that_span_both_readings():
    """Laplace noise that pauses with chance p is also a Poisson sum of -log(p) jumps, exactly."""
    generator = np.random.default_rng(12)
    path = (generator.laplace(0, 1, 50_000) * (generator.random(50_000) > 0.1)).cumsum()
    result = statistics.coefficients(path, bins=1)
    assert result["diffusion"] > 1.8 / 2
    for name, either in [("diffusion", (0, 1.8)), ("jump_rate", (0, -np.log(0.1)))]:
        assert all(abs(scores(result, name, each)) < 1.5 for each in either)
    assert_recovered(statistics.coefficients(path, 1, threshold=np.inf), diffusion=1.8)
    assert_recovered(statistics.coefficients(path, 1, threshold=0), jump_rate=-np.log(0.1))


def test_long_filled_gaps_are_not_jumps():
    path = simulate(RELAXING, 1, np.arange(100_000) / 100, 13).values[0]
    result = statistics.coefficients(filled(path, np.arange(100_000) % 7 > 4), bins=5, dt=0.01)
    assert_recovered(result, diffusion=0.49, jump_rate=0)
    assert result.sizes["jump"] < 3


@pytest.mark.parametrize("bins", [1, 10])
@pytest.mark.parametrize("spacing", [0.4, 0.8])
def test_a_linear_drift_is_recovered_from_steps_near_its_relaxation_time(spacing, bins):
    """Extrapolation alone reads the diffusion 15% and 40% low."""
    paths = simulate(RELAXING, 100, 5 + spacing * np.arange(1000), 14)
    with pytest.warns(eg.AccuracyWarning, match="too seldom"):
        result = statistics.coefficients(paths, bins)
    assert abs(scores(result, "drift", -result["x"])).max() < 4.5
    assert_recovered(result, diffusion=0.49)


def assert_calibrated(result, **exact):
    """The squared scores of the bins, which are correlated, average no more than chance allows."""
    assert_recovered(result, **exact)
    for name, value in exact.items():
        assert np.mean(scores(result, name, value) ** 2) < 1 + 4.5 * np.sqrt(2 / result.sizes["x"]), name


@pytest.mark.filterwarnings("ignore::ergode.AccuracyWarning")
@pytest.mark.parametrize("spacing", [0.1, 0.25, 0.5, 1.0, "uneven"])
def test_a_double_well_is_recovered_from_long_steps(spacing, monkeypatch):
    model = eg.Process({"x": 1.0}, drift={"x": "x - x^3"}, noise={"x": 0.8})
    spacings = (
        np.random.default_rng(15).exponential(0.3, 2000) if spacing == "uneven" else np.full(2000, spacing)
    )
    paths = simulate(model, 50, spacings.cumsum(), 15, dt=0.005)
    result = statistics.coefficients(paths)
    assert_calibrated(result, drift=result["x"] - result["x"] ** 3, diffusion=0.64, jump_rate=0)
    assert result["diffusion_stderr"].median() < 0.1 * 0.64
    assert result["measurement_sd"] == 0
    monkeypatch.setattr(relaxation, "is_needed", lambda found: False)
    assert abs(scores(statistics.coefficients(paths, threshold=np.inf), "diffusion", 0.64)).max() > 4.5


@pytest.mark.filterwarnings("ignore:.*too seldom")
@pytest.mark.parametrize(
    ("spacings", "paths"),
    [
        (np.tile([16] + [0.01] * 399, 10), 60),
        (0.02 * np.random.default_rng(20).lognormal(0, 1.5, 4000), 20),
        (np.tile([0.001, 0.5], 2000), 20),
        (np.array([10, 0.3]), 30_000),
    ],
    ids=["nights", "bursts", "pairs", "two points"],
)
def test_a_few_long_steps_do_not_swamp_the_rest(spacings, paths):
    values = simulate(RELAXING, paths, spacings.cumsum(), 21)
    result = statistics.coefficients(values)
    assert_calibrated(result, drift=-result["x"], diffusion=0.49)


def test_paths_that_settle_from_afar_with_little_noise():
    """Their steps follow each other closely, and extrapolation alone reads the drift 2% low."""
    model = eg.Process({"x": eg.Uniform(1, 20)}, drift={"x": "-x"}, noise={"x": 0.05})
    result = statistics.coefficients(simulate(model, 3000, 0.3 * np.arange(10), 22))
    assert_calibrated(result, drift=-result["x"])
    assert abs(scores(result, "drift", -0.98 * result["x"])).max() > 4.5


@pytest.mark.filterwarnings("ignore:.*too seldom")
def test_a_diffusion_that_forgets_its_state_within_a_step_has_no_highest_rate():
    result = statistics.coefficients(simulate(RELAXING, 10, 8.0 * np.arange(1, 1000), 23))
    assert np.isinf(result[["drift_stderr", "diffusion_stderr"]].to_dataarray()).all()


@pytest.mark.filterwarnings("ignore:.*hard to tell from its noise")
@pytest.mark.parametrize(("freedom", "pauses"), [(3, 0), (5, 0.03), (8, 0.3), (12, 0.1)])
def test_students_noise_has_its_variance_within_the_error_bars(freedom, pauses):
    """Its tail passes for jumps, and with pauses all of it does."""
    generator = np.random.default_rng(24)
    for moves in generator.standard_t(freedom, (3, 50_000)) * (generator.random((3, 50_000)) >= pauses):
        result = statistics.coefficients(moves.cumsum(), bins=1)
        assert abs(scores(result, "diffusion", freedom / (freedom - 2) * (1 - pauses))) < 3
        assert abs(scores(result, "jump_rate", 0)) < 3
        assert scores(result, "diffusion", 5 * freedom / (freedom - 2)) < -3


def test_the_bias_from_errors_of_measurement_is_in_the_error_bars():
    paths = simulate(RELAXING, 100, 5 + np.arange(1000) / 10, 16)
    result = statistics.coefficients(paths + np.random.default_rng(0).normal(0, 0.15, paths.shape), bins=5)
    assert abs(scores(result, "drift", -result["x"])).max() < 3
    assert abs(scores(result, "diffusion", 0.49)).max() < 3


def test_a_wall_that_errors_of_measurement_blur_is_not_taken_for_drift():
    generator = np.random.default_rng(17)
    path = abs((generator.normal(0, 0.02, 100_000).cumsum() + 1) % 2 - 1)
    result = statistics.coefficients(path + generator.normal(0, 0.01, 100_000))
    assert_recovered(result, drift=0, diffusion=0.02**2)
    assert result.sizes["x"] > 15


def test_a_ring_of_few_states_may_have_jumps_of_any_size():
    jumps = [(1, {"x": "1 - 6 * (x == 5)"}), (0.5, {"x": "-1 + 6 * (x == 0)"})]
    assert_recovered(statistics.coefficients(counts_of(jumps, 1.0, 20_000, 18)), jump_rate=1.5)
