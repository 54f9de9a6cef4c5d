"""Variables that no noise reaches, settled covariances, quantiles, synthetic data, and stress."""

import _thread
import contextlib
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import ergode as eg
from ergode.engine.runner import Runner
from ergode.filtering import loop, particles
from ergode.filtering.quantiles import weighted_quantiles

START = {"x": eg.Normal(0, 1), "level": eg.Normal(0, 5), "slope": eg.Normal(0, 5)}
TREND = eg.StateSpace(
    eg.DiscreteProcess(START, {"x": "Normal(x/2, 1)"}), {"y": "Normal(x + level + slope*t/50, 1)"}
)


@pytest.mark.parametrize("question", ["filter", "smooth"])
def test_constants_with_a_random_start_keep_their_spread(question):
    data = TREND.simulate(range(200), rng=1)
    found, exact = getattr(TREND, question)(data, method="bootstrap", rng=1), getattr(TREND, question)(data)
    assert found.attrs["particles"] in (20_000, 80_000)
    for name in START:  # The filter would warn of a standard error above 0.3 sd.
        assert (abs(found[f"{name}_mean"] - exact[f"{name}_mean"]) < 0.75 * exact[f"{name}_sd"]).all()
        np.testing.assert_allclose(found[f"{name}_sd"], exact[f"{name}_sd"], rtol=0.3)
    assert float(found["log_likelihood"]) == pytest.approx(float(exact["log_likelihood"]), abs=1)


def test_a_constant_keeps_its_bounds_and_both_its_modes():
    process = eg.DiscreteProcess({"x": eg.Normal(0, 1), "a": eg.Uniform(-1, 1)}, {"x": "Normal(a^2*x, 1)"})
    truth = eg.models.linear_gaussian(0.9, 1, 1, 1)
    found = eg.StateSpace(process, {"y": "Normal(x, 1)"}).filter(truth.simulate(range(150), rng=1), 8000, 1)
    values, weights = found["a_particles"].values, found["weight"].values
    assert len(np.unique(values)) > 100
    assert 0.7 < abs(values).min() < abs(values).max() < 1
    assert 0.2 < weights[values > 0].sum() < 0.8


def test_what_renewal_cannot_mend_is_flagged():
    with pytest.warns(eg.AccuracyWarning, match="No noise reaches '(level|slope)', so 3,000 particles"):
        TREND.filter(TREND.simulate(range(1000), rng=1), 3000, 1, method="bootstrap")
    with pytest.warns(eg.AccuracyWarning, match="No noise reaches '(level|slope)', so 1,000 particles"):
        TREND.filter(TREND.simulate(range(1000), rng=1), 1000, 1)


@pytest.mark.parametrize(("sd", "step"), [(1.0, "level + slope/50"), (1e-6, "level")])
def test_aimed_starts_against_the_kalman_smoother(sd, step):
    steps = {"x": f"Normal(0.8*x, {sd})", "level": step}
    hidden = eg.DiscreteProcess(START | {"x": eg.Normal(0, sd)}, steps)
    model = eg.StateSpace(hidden, {"y": f"Normal(x + level + slope*t/50, {sd})"})
    data = model.simulate(range(40), rng=1)
    found, exact = model.smooth(data, method="bootstrap", rng=1), model.smooth(data)
    for name in START:  # It would warn of a standard error above 0.3 sd.
        assert (abs(found[f"{name}_mean"] - exact[f"{name}_mean"]) < 0.75 * exact[f"{name}_sd"]).all()
    np.testing.assert_allclose(found["slope_sd"], exact["slope_sd"], rtol=0.3)
    assert float(found["log_likelihood"]) == pytest.approx(float(exact["log_likelihood"]), abs=1)


def test_a_very_diffuse_start_of_a_noisy_variable_against_a_grid():
    walk = eg.DiscreteProcess({"x": eg.Normal(0, 1e4)}, {"x": "Normal(x, 0.01)"})
    model, grid = eg.StateSpace(walk, {"y": "Normal(arcsinh(x), 0.003)"}), np.linspace(2.7, 3.3, 601)
    y = np.arcsinh(3 + 0.01 * np.sin(np.arange(20)))
    found, masses = model.filter(y, rng=1), stats.norm.pdf(grid, 0, 1e4) / 1000
    moves = stats.norm.pdf(grid, grid[:, None], 0.01) / 1000
    for row, value in enumerate(y):
        masses = (masses @ moves if row else masses) * stats.norm.pdf(value, np.arcsinh(grid), 0.003)
        mean = np.average(grid, weights=masses)
        sd, error = np.average((grid - mean) ** 2, weights=masses) ** 0.5, float(found["ess"][row]) ** -0.5
        assert float(found["x_mean"][row]) == pytest.approx(mean, abs=4.5 * error * sd)
        assert float(found["x_sd"][row]) == pytest.approx(sd, rel=4.5 * error)
    assert float(found["log_likelihood"]) == pytest.approx(np.log(masses.sum()), abs=0.5)


def test_data_beyond_the_reach_of_aiming_are_flagged():
    model = eg.StateSpace(eg.DiscreteProcess({"x": eg.Normal(0, 1)}, {"x": "x"}), {"y": "Normal(x, 1)"})
    assert model.log_likelihood([16], method="bootstrap", rng=1) == pytest.approx(
        model.log_likelihood([16]), abs=0.2
    )
    with pytest.warns(eg.AccuracyWarning, match="collapsed in row 0"):
        model.log_likelihood([60], method="bootstrap", rng=1)


def test_a_position_is_not_tied_to_its_velocity_by_one_step():
    hidden = eg.Process({"x": eg.Normal(0, 1), "v": eg.Normal(0, 1)}, drift={"x": "v"}, noise={"v": 1.0})
    model, y = eg.StateSpace(hidden, {"y": "Normal(x, 0.2)"}), pd.Series(np.sin(np.arange(40.0)))
    found, exact = model.filter(y, 10_000, 1), model.filter(y)
    assert float((found["v_sd"] / exact["v_sd"]).mean()) == pytest.approx(1, abs=0.03)


def test_data_count_for_a_slow_variable_long_after_its_ancestors_have_died_out():
    steps = {"x": "Normal(0.4*x + 0.6*slow, 0.4) + Normal(0, 0.5)", "slow": "Normal(slow, 0.03)"}
    hidden = eg.DiscreteProcess({"x": eg.Normal(0, 1), "slow": eg.Normal(0, 0.5)}, steps)
    model = eg.StateSpace(hidden, {"y": "Normal(x, 0.3)"})
    y = np.sin(np.arange(300)) / 2 + np.sin(np.arange(300) / 30) / 2
    found, exact = model.smooth(y, 10_000, 1), model.smooth(y)
    assert found.attrs["smoother"] == "adaptive lag"
    assert float((found["slow_sd"] / exact["slow_sd"]).mean()) == pytest.approx(1, abs=0.08)
    assert (((found["slow_mean"] - exact["slow_mean"]) / exact["slow_sd"]) ** 2).mean() < 0.25**2


@pytest.mark.parametrize("sd", [1e-2, 1e-6])
def test_precise_data_on_nonlinear_dynamics_beside_a_noise(sd):
    state = {"n": 0.05, "r": eg.Uniform(0, 0.3), "x": eg.Normal(0, sd)}
    growth = eg.DiscreteProcess(state, {"n": "n + r*n*(1 - n)", "x": f"Normal(0, {sd})"})
    model, rates = eg.StateSpace(growth, {"y": f"Normal(n + x, {sd})"}), 0.2 + sd * np.linspace(-2, 2, 2001)
    paths = np.full((40, len(rates)), 0.05)
    for row in range(1, 40):
        paths[row] = paths[row - 1] + rates * paths[row - 1] * (1 - paths[row - 1])
    y = np.random.default_rng(0).normal(paths[:, 1000], sd * 2**0.5)
    likelihoods = stats.norm.pdf(y[:, None], paths, sd * 2**0.5).prod(axis=0)
    exact = stats.rv_discrete(values=(np.arange(2001), likelihoods / likelihoods.sum()))
    mean, spread = np.interp(exact.mean(), np.arange(2001), rates), exact.std() * sd / 500
    for found in (model.filter(y, rng=1), model.smooth(y, rng=1)):
        assert float(found["r_mean"][-1]) == pytest.approx(mean, abs=0.3 * spread)
        assert float(found["r_sd"][-1]) == pytest.approx(spread, rel=0.25)
        assert float(found["log_likelihood"]) == pytest.approx(
            np.log(np.trapezoid(likelihoods, rates) / 0.3), abs=0.7
        )
    assert float(found["n_mean"][10]) == pytest.approx(np.interp(mean, rates, paths[10]), abs=spread)


def test_the_default_particles_grow_until_the_weights_hold():
    walk = eg.DiscreteProcess({"x": eg.Normal(0, 1)}, {"x": "Normal(x, 1)"})
    model, y = eg.StateSpace(walk, {"y": "Normal(x, 3e-4)"}), [0.3, 1.5, 0.2]
    assert model.log_likelihood(y, rng=1, method="bootstrap") == pytest.approx(model.log_likelihood(y), abs=1)
    for call in (model.filter, model.smooth):
        with pytest.warns(eg.AccuracyWarning, match="collapsed"):
            call(y, 10_000, rng=1)


def test_the_default_particles_grow_for_a_rare_row_but_not_for_a_hopeless_one():
    model = eg.StateSpace(eg.DiscreteProcess({"x": "Bernoulli(p)"}, {"x": "x"}, {"p": 4e-5}), {"y": "x"})
    # 40 of a million particles are expected to count.
    assert model.smooth([1], rng=1)["log_likelihood"] == pytest.approx(np.log(4e-5), abs=4.5 / 40**0.5)
    with pytest.warns(eg.AccuracyWarning, match="impossible"):
        assert model.filter([2], rng=1).attrs["particles"] == 100_000


@pytest.mark.parametrize(("value", "count"), [(-1, 10_000), (2.5, 10_000), (10, 10_000), (9, 100_000)])
def test_no_particles_are_added_for_a_value_that_no_state_can_give(value, count):
    hidden = eg.DiscreteProcess({"x": "Bernoulli(1e-12)"}, {"x": "x"})
    model = eg.StateSpace(hidden, {"y": "Binomial(tested, x/2)"}, covariates="tested")
    with pytest.warns(eg.AccuracyWarning, match="row 1.* impossible"):
        assert model.filter({"y": [0, value], "tested": [20, 9]}, rng=1).attrs["particles"] == count


def test_an_exact_forecast_needs_its_table_too():
    walk = eg.DiscreteProcess({"x": 0.0}, {"x": "Normal(x + u, 1)"}, {"u": eg.Table([0, 5], [0, 1])})
    with pytest.raises(eg.ModelError, match="The table 'u' covers t = 0 to 5"):
        eg.StateSpace(walk, {"y": "Normal(x, 1)"}).forecast([0.1, 0.2], [20])


def test_a_forgotten_start_is_not_flagged():
    process = eg.DiscreteProcess({"x": 0.0, "z": eg.Normal(0, 1)}, {"x": "Normal(x/2, 1)", "z": "(z + 1)/2"})
    model = eg.StateSpace(process, {"y": "Normal(x + z, 1)"})
    assert model.filter(model.simulate(range(100), rng=1), 2000, 1)["z_mean"][-1] == pytest.approx(1)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 3000), st.sampled_from(["normal", "heavy", "whole", "equal"]), st.integers(-12, 12))
def test_quantiles_against_sorting(count, kind, power):
    generator = np.random.default_rng(count)
    normal, levels = generator.normal(size=count), np.array([0.7001, 1e-9, 0.5003, 1 - 1e-9])
    values = (
        10.0**power
        * {"normal": normal, "heavy": normal**-3, "whole": normal.round(), "equal": 0 * normal + 1}[kind]
    )
    weights = generator.exponential(size=count) * np.append(1, generator.random(count - 1) < 0.7)
    found = weighted_quantiles(values[None, None], weights[None] / weights.sum(), levels, Runner())
    assert (
        found[0, 0].tolist() == np.quantile(values, levels, weights=weights, method="inverted_cdf").tolist()
    )


@pytest.mark.parametrize("size", [1, 3, 14])
def test_settled_covariances_against_a_plain_filter_and_smoother(size):
    generator = np.random.default_rng(size)
    move, slopes = (
        0.7 * np.linalg.qr(generator.normal(size=(size, size)))[0],
        generator.normal(size=(2, size)),
    )
    model, y = (
        eg.models.linear_gaussian(move, slopes, np.eye(size), np.eye(2)),
        generator.normal(size=(500, 2)),
    )
    y[150:260, 0], y[400] = np.nan, np.nan
    ahead, now = [(np.zeros(size), np.eye(size))], []
    for row in y:
        (mean, covariance), seen = ahead[-1], slopes[~np.isnan(row)]
        gain = covariance @ seen.T @ np.linalg.inv(seen @ covariance @ seen.T + np.eye(len(seen)))
        now.append((mean + gain @ (row[~np.isnan(row)] - seen @ mean), covariance - gain @ seen @ covariance))
        ahead.append((move @ now[-1][0], move @ (now[-1][1] + now[-1][1].T) @ move.T / 2 + np.eye(size)))
    later = [now[-1]]
    for (mean, covariance), (next_mean, spread) in zip(now[-2::-1], ahead[-2::-1], strict=False):
        gain = covariance @ move.T @ np.linalg.inv(spread)
        later.append(
            (mean + gain @ (later[-1][0] - next_mean), covariance + gain @ (later[-1][1] - spread) @ gain.T)
        )
    data, name = dict(zip(model.observed, y.T, strict=True)), model.hidden.variables[-1]
    for found, expected in ((model.filter(data), now), (model.smooth(data), later[::-1])):
        np.testing.assert_allclose(found[f"{name}_mean"], [mean[-1] for mean, _ in expected], atol=1e-11)
        np.testing.assert_allclose(
            found[f"{name}_sd"] ** 2, [each[-1, -1] for _, each in expected], atol=1e-11
        )


ARRIVALS = eg.Process({"n": 0, "left": 6}, jumps=[eg.Jump("left/2", {"n": 1, "left": -1})])
COUNTED = eg.StateSpace(ARRIVALS, {"n": "Binomial(n, p)"}, {"p": 0.5}, reset="n")
REGIMES = eg.StateSpace(
    eg.MarkovChain([[0.9, 0.1], [0.3, 0.7]]), {"y": "Normal(state + u, 1)"}, covariates="u"
)


def test_a_reset_holds_after_the_last_jump():
    paths = COUNTED.simulate([1, 2, 200, 300], 50, rng=1)
    assert (paths["n_hidden"].sum("time") == 6).all()
    assert (paths["n_hidden"][:, -1] == 0).all()


@pytest.mark.parametrize(("model", "options"), [(COUNTED, {}), (REGIMES, {"covariates": {"u": [1, 2, 3]}})])
def test_synthetic_data_are_the_same_in_a_store_and_on_an_executor(model, options, tmp_path):
    plain = model.simulate([1, 2, 4], 700, rng=1, **options)
    stored = model.simulate([1, 2, 4], 700, rng=1, store=tmp_path / "data.zarr", **options)
    xr.testing.assert_equal(stored.load(), plain)
    assert dict(stored.dtypes) == dict(plain.dtypes)
    with ThreadPoolExecutor(3) as pool:
        xr.testing.assert_identical(model.simulate([1, 2, 4], 700, rng=1, executor=pool, **options), plain)
    xr.testing.assert_equal(
        model.simulate([1, 2, 4], 700, store=tmp_path / "data.zarr", **options).load(), plain
    )


def test_a_store_of_other_observations_is_refused(tmp_path):
    COUNTED.simulate([1, 2], 10, rng=1, store=tmp_path / "data.zarr")
    with pytest.raises(ValueError, match="holds another run"):
        COUNTED.with_params(p=0.6).simulate([1, 2], 10, rng=1, store=tmp_path / "data.zarr")


def test_a_filter_never_holds_the_path_that_its_own_seed_simulated():
    walk = eg.StateSpace(eg.Process({"x": eg.Normal(0, 1)}, noise={"x": 1}), {"y": "Normal(x, 1)"})
    data = walk.simulate([1], rng=1)
    assert data["x"].item() not in walk.filter(data, 100, 1)["x_particles"].values


def test_leaps_in_a_filter():
    model = eg.StateSpace(
        eg.models.birth_death(birth=0.0, death=1.0, immigration=2000.0), {"y": "Normal(n, 30)"}
    )
    data = model.simulate([1, 2], rng=1)
    exact, leaping = (model.filter(data, 500, 1, scheme=scheme) for scheme in (None, "tau-leap"))
    assert (abs(leaping["n_mean"] - exact["n_mean"]) < 0.5 * exact["n_sd"]).all()


def test_a_step_that_proves_unstable_is_shortened(monkeypatch):
    from dataclasses import replace

    from ergode.paths import planning

    cubic = eg.StateSpace(eg.Process({"x": 6.0}, drift={"x": "-x^3"}, noise={"x": 1}), {"y": "Normal(x, 1)"})
    data, plan = pd.Series([0.5, -0.3], [1.0, 2.0]), planning.plan
    careful = cubic.filter(data, 3000, 1)
    monkeypatch.setattr(
        planning, "plan", lambda *given: replace(plan(*given[:4], 0.1, "euler", given[6]), automatic=True)
    )
    with pytest.raises(eg.SimulationError, match="overflows"):
        cubic.hidden.simulate(1, dt=0.1)
    assert (abs(cubic.filter(data, 3000, 1)["x_mean"] - careful["x_mean"]) < 0.15).all()


def test_filters_on_several_threads_at_once():
    data = TREND.simulate(range(30), rng=1)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: TREND.filter(data, 20_000, 1, quantiles=0.5), range(4)):
            xr.testing.assert_identical(found, TREND.filter(data, 20_000, 1, quantiles=0.5, threads=1))


def test_chains_of_a_posterior_do_not_depend_on_the_threads():
    model, data = COUNTED.with_params(p=0.6), pd.Series([1, 1, 0], [1.0, 2.0, 3.0])
    options = {
        "priors": {"p": eg.Beta(2, 2)},
        "particles": 128,
        "draws": 20,
        "warmup": 20,
        "chains": 2,
        "rng": 1,
    }
    with pytest.warns(eg.AccuracyWarning):  # They are far too short.
        alone, shared = (model.fit(data, threads=threads, **options).params for threads in (1, 2))
    pd.testing.assert_frame_equal(alone, shared)


def test_ctrl_c_stops_a_long_filter():
    model = eg.models.stochastic_volatility()
    model.filter(np.ones(2), 5000)
    timer = threading.Timer(0.3, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):  # It would take hours.
        timer.start()
        model.filter(np.ones(2_000_000), 1_000_000)
    spent = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - spent < 0.15


def test_a_thread_that_outlasts_ctrl_c_keeps_the_memory_it_works_on(monkeypatch):
    owners, released, make_calls = weakref.WeakSet(), threading.Event(), particles.Calls

    def watched(*arguments):
        owners.add(calls := make_calls(*arguments))
        return calls

    def lingering(*_arguments):
        time.sleep(0.05)
        _thread.interrupt_main()
        released.wait(30)

    monkeypatch.setattr(particles, "Calls", watched)
    monkeypatch.setattr(loop, "work", lingering)
    with contextlib.suppress(KeyboardInterrupt):
        eg.models.stochastic_volatility().filter(np.ones(10_000), 100_000, threads=1)
    gc.collect()
    alive = len(owners)
    released.set()
    assert alive == 1


def test_an_ode_with_unknown_rates_against_a_grid():
    drift, times = {"x": "r*x*(1 - x/k)"}, np.arange(1, 31.0)
    starts = {"x": 10.0, "r": "exp(Uniform(-3, 1))", "k": eg.Uniform(100, 5000)}
    model = eg.StateSpace(eg.Process(starts, drift=drift), {"y": "Poisson(x)"})

    def curve(rate, size):
        return size / (1 + (size / 10 - 1) * np.exp(-rate * times))

    y = np.random.default_rng(0).poisson(curve(0.4, 1000))
    logs, sizes = np.meshgrid(np.log(0.4) + np.linspace(-0.06, 0.06, 61), np.linspace(940, 1060, 61))
    paths = curve(np.exp(logs).reshape(-1, 1), sizes.reshape(-1, 1))
    weights = np.exp(eg.Poisson(paths).logpdf(y).sum(axis=1))
    total, weights = np.log(weights.sum() * 0.002 / 4 * 2 / 4900), weights / weights.sum()
    means = weights @ paths
    sds = np.sqrt(weights @ (paths - means) ** 2)
    data = {"time": times, "y": y}
    for found, rows in ((model.filter(data, rng=1), [-1]), (model.smooth(data, rng=1), slice(None))):
        error = found["ess"].values[-1] ** -0.5
        assert error < 0.07
        assert found["log_likelihood"] == pytest.approx(total, abs=4 * error)
        assert (abs(found["x_mean"].values - means) < 4 * error * sds)[rows].all()
        np.testing.assert_allclose(found["x_sd"].values[rows], sds[rows], rtol=4 * error)


@pytest.mark.filterwarnings("ignore::ergode.AccuracyWarning")
@pytest.mark.parametrize(
    ("start", "is_possible"),
    [("Poisson(3)/2", lambda z: z % 0.5 == 0), ("exp(Uniform(-2, 0))", lambda z: z <= 1)],
)
def test_a_constant_keeps_to_the_values_of_its_start(start, is_possible):
    hidden = eg.DiscreteProcess({"x": 0.0, "z": start}, {"x": "Normal(z, 1)"})
    y = np.random.default_rng(0).normal(1.25, 1, 300)
    assert is_possible(eg.StateSpace(hidden, {"y": "Normal(x, 0.5)"}).filter(y, 2000, 1)["z_particles"]).all()


def test_steps_before_the_first_row_of_a_simulated_path_are_gaps():
    clock = eg.DiscreteProcess({"x": 0, "ticks": 0}, {"x": "x + 1", "ticks": "ticks + 1"})
    model = eg.StateSpace(clock, {"y": "Normal(x + ticks, 1)"})
    assert model.filter(model.simulate([20, 21, 25], rng=1))["x_mean"].values.tolist() == [20, 21, 25]
    counting = eg.StateSpace(clock, {"y": "Normal(x + ticks, 1)"}, reset=["ticks"])
    assert counting.filter(counting.simulate([1, 2, 3], rng=1))["x_mean"].values.tolist() == [1, 2, 3]


def test_a_path_that_skips_steps_keeps_its_rows_and_can_be_continued():
    hidden = eg.DiscreteProcess({"x": 0.0}, {"x": "Normal(0.9*x + 1, 1)"})
    model = eg.StateSpace(hidden, {"y": "Normal(x, 1)"})
    path = model.simulate(range(0, 40, 2), rng=1)
    whole = model.filter(np.column_stack([path["y"].values[0], np.full(20, np.nan)]).ravel())
    later = model.filter(path.isel(time=slice(10, None)), after=model.filter(path.isel(time=slice(10))))
    np.testing.assert_allclose(later["x_mean"], whole["x_mean"].values[20::2])
    assert model.smooth(path)["time"].equals(path["time"])
    with pytest.raises(ValueError, match="skip steps"):
        eg.StateSpace(hidden, {"y": "Normal(x, 1)"}, reset="x").filter(path)


@pytest.mark.parametrize("rate", [2.0, "Uniform(0.1, 3)"])
def test_steps_follow_a_noiseless_variable_as_closely_as_the_data_do(rate):
    """On a logarithmic scale, a decay is seen long after it has become negligible beside its start."""
    times, sd = np.arange(1, 21) / 2, 0.02
    state, drift = {"n": 1.0, "r": rate, "x": eg.Normal(0, sd)}, {"n": "-r*n*(1 + n)", "x": "-x/2"}
    hidden = eg.Process(state, drift=drift, noise={"x": sd})
    model = eg.StateSpace(hidden, {"y": f"Normal(log(abs(n)) + x, {sd})"})
    errors = stats.multivariate_normal(cov=sd**2 * (np.exp(-abs(times - times[:, None]) / 2) + np.eye(20)))
    y = pd.Series(errors.rvs(random_state=0) - np.log(2 * np.exp(2 * times) - 1), times)
    rates = np.full((1, 1), rate) if rate == 2 else np.linspace(0.1, 3, 10_000)[:, None]
    exact = np.log(np.mean(errors.pdf(y.values + np.log(2 * np.exp(rates * times) - 1))))
    assert model.log_likelihood(y, rng=1) == pytest.approx(exact, abs=1)
    if rate == 2:
        with pytest.warns(eg.AccuracyWarning, match="collapsed"):
            assert model.log_likelihood(y, 500, rng=1, dt=0.1, scheme="euler") < exact - 5
        with pytest.warns(eg.AccuracyWarning, match="No step that was tried follows 'n'"):
            assert model.filter(y, 8, rng=1, scheme="euler").attrs["steps"] < 2**21


def _assert_guiding_is_needed_and_enough(model, y, name, grid, logs, runs, most, blind_particles):
    """Against the log-likelihoods `logs` on a grid over a constant's uniform law. Gives a guided run."""
    weights = np.exp(logs - logs.max())
    mean = np.average(grid, weights=weights)
    total, sd = logs.max() + np.log(weights.mean()), np.average((grid - mean) ** 2, weights=weights) ** 0.5

    def errors(found):
        last = found.isel(time=-1)
        return [
            last["log_likelihood"] - total,
            (last[f"{name}_mean"] - mean) / sd,
            last[f"{name}_sd"] / sd - 1,
        ]

    found = [model.filter(y, rng=seed) for seed in range(runs)]
    # Each row's luck adds 1/ess to the variance of these errors, at most until later rows dilute it.
    limit = 2 * np.sqrt(float((1 / found[0]["ess"]).sum()))
    assert found[0].attrs["method"] == "guided" and limit < most
    assert (np.square(list(map(errors, found))).mean(axis=0) < limit**2).all()
    with pytest.warns(eg.AccuracyWarning):
        blind = [model.filter(y, blind_particles, seed, method="bootstrap") for seed in range(4)]
    assert np.square(list(map(errors, blind))).mean() > limit**2
    return found[0]


def test_an_unknown_coefficient_after_hundreds_of_precise_rows():
    hidden = eg.DiscreteProcess({"x": eg.Normal(0, 1), "c": eg.Uniform(-1, 1)}, {"x": "Normal(c*x, 1)"})
    model, sd = eg.StateSpace(hidden, {"y": "Normal(x, 0.05)"}), 0.05
    y = eg.models.linear_gaussian(0.5, 1, 1, sd**2).simulate(range(300), rng=1)["y"].values.ravel()
    grid, mean, variance, logs = np.linspace(-1, 1, 2001), 0.0, 1.0, 0.0
    for value in y:  # One Kalman filter for each coefficient.
        logs += stats.norm.logpdf(value, mean, np.sqrt(variance + sd**2))
        gain = variance / (variance + sd**2)
        mean, variance = grid * (mean + gain * (value - mean)), grid**2 * gain * sd**2 + 1
    _assert_guiding_is_needed_and_enough(model, y, "c", grid, logs, runs=8, most=0.25, blind_particles=30_000)


def test_noises_drawn_given_several_series_with_gaps_against_the_kalman_filter():
    state = {"x": eg.Normal(0, 0.1), "z": eg.Normal(0, 0.1), "level": eg.Normal(0, 0.2)}
    steps = {"x": "Normal(x/2 + level + u, 1) + shock", "z": "Normal(0.8*z, 0.5) - shock"}
    ramp = eg.Table([0, 50], [0, 25])
    hidden = eg.DiscreteProcess(state, steps, {"u": ramp}, {"shock": "Normal(0, 0.7)"})
    model = eg.StateSpace(hidden, {"a": "Normal(x + z + t + u, 0.1)", "b": "1 - 2*Normal(x, 0.1)"})
    data = model.simulate(range(30), rng=1).isel(path=0)[["a", "b"]].to_dataframe()[["a", "b"]]
    data.loc[[5, 9], "a"], data.loc[[9, 14], "b"] = np.nan, np.nan
    luck = float((1 / model.filter(data, 20_000, 1)["ess"]).sum())
    assert luck < 0.15**2
    for question in (model.filter, model.smooth):
        found, exact = question(data, 20_000, 1), question(data)
        error = np.sqrt(luck + 1 / found["ess"])
        assert found["log_likelihood"] == pytest.approx(float(exact["log_likelihood"]), abs=4.5 * luck**0.5)
        for name in state:
            assert (
                abs(found[f"{name}_mean"] - exact[f"{name}_mean"]) < 4.5 * error * exact[f"{name}_sd"]
            ).all()
            assert (abs(found[f"{name}_sd"] / exact[f"{name}_sd"] - 1) < 4.5 * error).all()


def test_an_unknown_rate_of_a_diffusion_after_hundreds_of_precise_rows():
    hidden = eg.Process({"x": eg.Normal(0, 1), "k": eg.Uniform(0.1, 3)}, {}, {"x": "-k*x"}, {"x": 1})
    model = eg.StateSpace(hidden, {"y": "Normal(x, 0.05)"})
    known = eg.StateSpace(
        eg.Process({"x": eg.Normal(0, 1)}, {"k": 1}, {"x": "-k*x"}, {"x": 1}), {"y": "Normal(x, 0.05)"}
    )
    data = known.simulate(range(200), rng=1).isel(path=0)[["y"]].to_dataframe()[["y"]]
    grid = np.linspace(0.1, 3, 200)
    logs = np.array([known.with_params(k=k).log_likelihood(data) for k in grid])
    found = _assert_guiding_is_needed_and_enough(
        model, data, "k", grid, logs, runs=4, most=0.4, blind_particles=5000
    )
    assert model.filter(data, rng=0, method="guided")["k_mean"].equals(found["k_mean"])


def test_steered_steps_with_correlated_noises_and_gaps_against_the_kalman_filter():
    hidden = eg.Process(
        {"x": eg.Normal(0, 0.1), "z": eg.Normal(0, 0.1)},
        drift={"x": "z - x", "z": "-z/2"},
        noise={"x": 1, "z": 0.7},
        correlation={("x", "z"): -0.5},
    )
    model = eg.StateSpace(hidden, {"a": "Normal(x + z + t, 0.1)", "b": "1 - 2*Normal(x, 0.1)"})
    data = model.simulate(np.arange(25) / 2, rng=1).isel(path=0)[["a", "b"]].to_dataframe()[["a", "b"]]
    data.iloc[[5, 9], 0], data.iloc[[9, 14], 1] = np.nan, np.nan
    found, exact = model.filter(data, 10_000, 1, method="guided"), model.filter(data)
    luck = float((1 / found["ess"]).sum())
    assert luck < 0.2**2 < 10 * float((1 / model.filter(data, 100_000, 1)["ess"]).sum()) / 4
    assert found["log_likelihood"] == pytest.approx(float(exact["log_likelihood"]), abs=4.5 * luck**0.5)
    for name in "xz":
        error = 4.5 / np.sqrt(found["ess"].min()) * exact[f"{name}_sd"]
        assert (abs(found[f"{name}_mean"] - exact[f"{name}_mean"]) < error).all()


def test_steering_that_misleads_gives_way_to_the_blind_filter():
    hidden = eg.Process({"x": 0.0, "k": eg.Uniform(0.3, 2)}, {}, {"x": "-k*x"}, {"x": 1})
    model = eg.StateSpace(hidden, {"y": "Normal(exp(x), 0.2)"})
    data = pd.Series([3.5, 0.4, 4.2, 0.3, 3.1, 1.0], np.arange(1.0, 7))
    found = model.filter(data, rng=1)
    assert found.attrs["method"] == "bootstrap"
    assert found["k_mean"].equals(model.filter(data, rng=1, method="bootstrap")["k_mean"])


def test_guiding_is_refused_where_nothing_can_guide():
    counts = eg.StateSpace(eg.Process({"x": 0.0}, noise={"x": 1}), {"y": "Bernoulli(1/(1 + exp(x)))"})
    with pytest.raises(ValueError, match="needs a normal or Poisson series"):
        counts.filter([1, 0], method="guided")
