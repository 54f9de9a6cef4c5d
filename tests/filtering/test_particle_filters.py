"""Particle filters and smoothers against exact ones."""

import math
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import ergode as eg
from ergode.engine.generator import key_from
from ergode.engine.kernel import compilations
from ergode.filtering.resampling import SCHEMES, resample

AUTOREGRESSION = eg.DiscreteProcess({"x": eg.Normal(0, 1)}, {"x": "Normal(rho*x, 1)"}, {"rho": 0.9})
MODEL = eg.StateSpace(AUTOREGRESSION, {"y": "Normal(x, sd)"}, {"sd": 1.0})
Y = MODEL.simulate(range(60), rng=0)["y"].values[0]
Y[[5, 20, 21, 22]] = np.nan


def assert_close(found, exact, names, effective):
    """Means and sds agree as those of so many independent draws would."""
    for name in names:
        for moment in ("mean", "sd"):
            miss = abs(found[f"{name}_{moment}"] - exact[f"{name}_{moment}"])
            assert (miss <= 4.5 * exact[f"{name}_sd"] / np.sqrt(effective) + 1e-9).all(), (name, moment)


def assert_unbiased(logs, exact):
    ratios = np.exp(np.array(logs) - exact)
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios)
    assert stats.sem(ratios) < 0.1


def test_the_filter_converges_to_kalman():
    exact, errors = MODEL.filter(Y, quantiles=[0.1, 0.9]), []
    for count in (300, 30_000):
        found = MODEL.filter(Y, particles=count, rng=1, quantiles=[0.1, 0.9])
        errors.append(float(np.sqrt(((found["x_mean"] - exact["x_mean"]) ** 2).mean())))
    assert 5 < errors[0] / errors[1] < 20
    assert_close(found, exact, ["x"], found["ess"] / 3)
    assert abs(found["x_quantile"] - exact["x_quantile"]).max() < 0.12
    assert found["x_particles"] @ found["weight"] == pytest.approx(float(found["x_mean"][-1]))
    with pytest.raises(AssertionError):
        assert_close(found, MODEL.with_params(sd=1.1).filter(Y), ["x"], found["ess"] / 3)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_offspring_are_as_expected_and_the_likelihood_is_unbiased(scheme):
    weights, key = np.array([0.5, 0.3, 0.2, 0]), key_from(1)
    drawn = (resample(weights, key, at, SCHEMES.index(scheme)) for at in range(4000))
    counts = np.array([np.bincount(each, minlength=4) for each in drawn])
    assert (abs(counts.mean(axis=0) - [2, 1.2, 0.8, 0]) <= 4 * stats.sem(counts)).all()
    assert (counts[:, 0].var() > 0.5) == (scheme == "multinomial")
    with warnings.catch_warnings(action="ignore", category=eg.AccuracyWarning):  # So few may collapse.
        logs = [MODEL.log_likelihood(Y[:8], 20, seed, resampling=scheme) for seed in range(500)]
    assert_unbiased(logs, MODEL.log_likelihood(Y[:8]))
    across_blocks = MODEL.filter(Y, 5000, 1, resampling=scheme, threshold=1)
    assert_close(across_blocks, MODEL.filter(Y), ["x"], across_blocks["ess"] / 3)


def test_known_answers_with_a_gap_and_an_outlier():
    walk = MODEL.with_params(rho=1)
    result = walk.filter({"y": [np.nan, 1]}, particles=200_000, rng=1)
    found = [result["log_likelihood"], result["x_mean"][-1], result["x_sd"][-1] ** 2]
    assert found == pytest.approx([-1.634911, 2 / 3, 2 / 3], abs=0.01)
    with pytest.warns(eg.AccuracyWarning, match="collapsed in row 0"):
        assert -1800 < walk.log_likelihood({"y": [60]}, method="bootstrap", rng=1) < -1400
    best = {"x": "Normal(y/2, sqrt(0.5))"}
    assert walk.log_likelihood({"y": [60]}, start_proposal=best) == pytest.approx(-901.27, abs=5e-3)


def test_a_proposal_cuts_the_noise_and_adds_no_bias():
    sharp, best = MODEL.with_params(sd=0.3), {"x": "Normal((rho*x*sd^2 + y)/(1 + sd^2), sd/sqrt(1 + sd^2))"}
    data = sharp.simulate(range(30), rng=2)["y"].values[0] + np.where(np.arange(30) == 7, np.nan, 0)
    guided = [sharp.log_likelihood(data, 2000, seed, proposal=best) for seed in range(30)]
    assert_unbiased(guided, sharp.log_likelihood(data))
    with warnings.catch_warnings(
        action="ignore", category=eg.AccuracyWarning
    ):  # Unguided, they may collapse.
        assert np.std(guided) < np.std([sharp.log_likelihood(data, 2000, seed) for seed in range(30)]) / 2


def test_gbp_usd(shared_data):
    rates = pd.read_csv(shared_data / "series" / "gbp_usd.csv").iloc[:, -1]
    model, returns = (
        eg.models.stochastic_volatility(2 * math.log(0.5992), 0.9702, 0.178),
        100 * np.diff(np.log(rates)),
    )
    for rows, exact in ((201, -160.94026), (750, -492.39943)):
        assert_unbiased([model.log_likelihood(returns[:rows], 10_000, seed) for seed in range(12)], exact)


def births():
    process = eg.Process(
        {"n": eg.Poisson(3), "born": 0}, jumps=[eg.Jump(4.0, {"n": 1, "born": 1}), eg.Jump("n", {"n": -1})]
    )
    return eg.StateSpace(process, {"y": "Binomial(n, 0.6)"}), pd.Series(
        [1, 4, np.nan, 2, 5], [0, 0.4, 1, 1.2, 3]
    )


def test_same_bits_on_any_threads_and_in_parts():
    for model, data in ((MODEL, pd.Series(Y)), births()):
        whole = model.filter(data, 5000, 1, threads=1, threshold=0.9)
        for threads in (2, 7):
            xr.testing.assert_identical(model.filter(data, 5000, 1, threads=threads, threshold=0.9), whole)
        earlier = model.filter(data.iloc[:2], 5000, 1, threshold=0.9)
        later = model.filter(data.iloc[2:], rng=1, after=earlier, threshold=0.9)
        xr.testing.assert_equal(
            *(each.drop_vars("log_likelihood") for each in (later, whole.isel(time=slice(2, None))))
        )
        assert later["log_likelihood"] == pytest.approx(float(whole["log_likelihood"]))


def test_jumps_against_their_own_chain():
    model, data = births()
    rates = np.diag([4.0] * 29, 1) + np.diag(np.arange(1.0, 30), -1)
    start = stats.poisson(3).pmf(range(30))
    chain = eg.StateSpace(eg.ContinuousChain(rates, start=start / start.sum()), {"y": "Binomial(state, 0.6)"})
    assert_unbiased(
        [model.log_likelihood(data, 2000, seed) for seed in range(20)], chain.log_likelihood(data)
    )
    laws = chain.smooth(data)["probability"]
    mean = laws @ laws["state"]
    exact = xr.Dataset({"n_mean": mean, "n_sd": np.sqrt(laws @ laws["state"] ** 2 - mean**2)})
    found = model.smooth(data, 40_000, 1)
    assert_close(found, exact, ["n"], found["ess"])


@pytest.mark.parametrize(
    "chain", [eg.MarkovChain([[0.9, 0.1], [0.3, 0.7]]), eg.ContinuousChain([[0, 1], [2, 0]])]
)
def test_a_chain_by_particles(chain):
    model = eg.StateSpace(chain, {"y": "Normal(state, 2)"})
    found, exact = model.filter(Y[:15], 20_000, 1, method="bootstrap"), model.filter(Y[:15], 20_000)
    assert 0 < abs(found["probability"] - exact["probability"]).max() < 0.03


def test_a_diffusion_with_reset_and_a_covariate_against_kalman():
    process = eg.Process(
        {"x": eg.Normal(0, 1), "area": 0.5},
        drift={"x": "-x", "area": "x"},
        noise={"x": 1.0},
        let={"twice": "2*x"},
    )
    observe = {"a": "Normal(area + u, 0.5)", "b": "Normal(x + wave, 1)"}
    model = eg.StateSpace(
        process, observe, {"wave": eg.Table([0, 20], [0, 4])}, reset=["area"], covariates=["u"]
    )
    times, later = np.cumsum(np.random.default_rng(0).exponential(0.5, 16)), {"u": [1.0, 2.0]}
    data = model.simulate(times, rng=1, covariates={"u": np.sin(times)}).isel(path=0).to_dataframe()
    data.iloc[3, data.columns.get_loc("a")] = np.nan
    for question in ("filter", "smooth"):
        found, exact = getattr(model, question)(data, 20_000, 1), getattr(model, question)(data)
        assert_close(found, exact, ["x", "area"], found["ess"] / 3)
    np.testing.assert_allclose(found["twice_mean"], 2 * found["x_mean"])
    found, exact = (model.forecast(data, [14, 16], count, 1, covariates=later) for count in (20_000, None))
    assert_close(found, exact, ["x", "area", "a", "b"], 5000)
    np.testing.assert_allclose(found["a_high"], exact["a_high"], atol=0.1)


@pytest.mark.parametrize(
    ("step", "method"),
    [
        ("Normal(0.9*x, 1)", "backward sampling"),
        ("0.9*x + 0.6*Normal(0, 1) + 0.8*Normal(0, 1)", "adaptive lag"),
    ],
)
def test_smoothers_do_not_collapse(step, method):
    model = eg.StateSpace(eg.DiscreteProcess({"x": eg.Normal(0, 1)}, {"x": step}), {"y": "Normal(x, 1)"})
    data, errors = np.tile(Y, 10), []
    for count in (500, 8000):
        found, exact = model.smooth(data, count, 1, quantiles=0.5), model.smooth(data)
        errors.append(float(np.sqrt(((found["x_mean"] - exact["x_mean"]) ** 2).mean())))
    assert found.attrs["smoother"] == method
    assert errors[1] < errors[0] / 2
    assert found["ess"][:50].median() > 400
    assert_close(found, exact, ["x"], found["ess"] / 3)
    assert abs(found["x_quantile"] - exact["x_mean"]).mean() < 0.05
    with pytest.raises(AssertionError):
        assert_close(model.filter(data), exact, ["x"], found["ess"] / 3)


def test_events_tables_and_resets_between_rows():
    process = eg.Process(
        state={"n": 0},
        params={"rate": eg.Table([0, 1.5], [10, 40], "step")},
        jumps=[eg.Jump("rate", {"n": 1})],
        events=[eg.Event(set={"n": "n + 100"}, at=[0, 2, 2.5])],
    )
    paths = eg.StateSpace(process, {"n": "Binomial(n, 0.5)"}, reset="n").simulate([0, 1, 2, 4], 4000, rng=1)
    assert abs(paths["n_hidden"].mean("path") - [100, 10, 125, 180]).max() < 4.5 * (80 / 4000) ** 0.5
    assert abs(paths["n"].mean("path") - [50, 5, 62.5, 90]).max() < 4.5 * (65 / 4000) ** 0.5
    counter = eg.DiscreteProcess({"c": 5}, {"c": "c + push"}, {"push": eg.Table([0, 3], [1, 10], "step")})
    assert eg.StateSpace(counter, {"y": "c"}, reset="c").simulate([0, 2, 5])["y"].values.tolist() == [
        [5, 2, 21]
    ]


def test_a_simulated_path_does_not_depend_on_the_others():
    for model in (MODEL, births()[0]):
        xr.testing.assert_equal(
            model.simulate([1, 4], 3000, rng=1).isel(path=slice(40)), model.simulate([1, 4], 40, rng=1)
        )


def test_formulas_that_only_python_can_run():
    def link(x):
        return stats.norm.ppf(stats.norm.cdf(x / 4)) * 4

    with pytest.warns(eg.SpeedWarning):
        process = eg.DiscreteProcess({"x": eg.Normal(0, 1)}, {"x": "Normal(0.9*z, 1)"}, let={"z": link})
    model = eg.StateSpace(process, {"y": "Normal(z, 1)"})
    found = model.filter(Y[:10], 9000, 1)
    assert_close(found, MODEL.filter(Y[:10]), ["x"], found["ess"] / 3)


def test_memory_and_compiling_do_not_grow():
    MODEL.filter(Y, 20_000, 1)
    before = compilations()
    tracemalloc.start()
    MODEL.with_params(rho=0.8).filter(np.tile(Y, 20), 20_000, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 8 * 20_000
    assert compilations() == before


def test_trouble_names_its_row():
    model, data = births()
    data.iloc[3] = 1000
    with pytest.warns(eg.AccuracyWarning, match=r"row 3 \(at 1.2\), y = 1000, are impossible"):
        result = model.filter(data, quantiles=0.5)
    assert result["log_likelihood"] == -np.inf
    assert result["n_mean"].isnull().values.tolist() == [False] * 3 + [True] * 2
    with pytest.raises(ValueError, match="row 3"):
        model.forecast(data, 5)
    with pytest.raises(eg.SimulationError, match=r"In row 1, where x = -.*Poisson's mean"):
        eg.StateSpace(AUTOREGRESSION, {"y": "Poisson(x)"}).filter([np.nan, 1])
    broken = eg.DiscreteProcess({"x": 1.5}, {"x": "log(x)"})
    with pytest.raises(eg.SimulationError, match=r"row 3.*the step of 'x' is NaN"):
        eg.StateSpace(broken, {"y": "Normal(x, 1)"}).filter(np.zeros(5))
    with pytest.raises(ValueError, match="after the last row"):
        MODEL.forecast(Y, [1, 2])
    with pytest.raises(TypeError, match="Did you mean 'resampling'"):
        MODEL.filter(Y, resample="residual")
