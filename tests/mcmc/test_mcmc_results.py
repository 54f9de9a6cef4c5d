"""Results, continuation, diagnostics and messages."""

import pickle

import numpy as np
import pytest
import xarray as xr
from arviz_stats.base import array_stats
from scipy import signal

import ergode as eg
from ergode.engine.kernel import compilations

SKEWED = {"log_density": "sum(2*log(x) - x)", "bounds": {"x": (0, None)}, "let": {"total": "sum(x)"}}
PAIR = {"x": "Normal(y/2, 1)", "y": eg.Slice("-(y - x/2)^2/2")}
RUNS = {
    **{
        method: lambda start, method=method, **options: eg.sample(
            start=start, method=method, **SKEWED, **options
        )
        for method in ("metropolis", "nuts", "slice", "tempering")
    },
    "gibbs": lambda start, **options: eg.gibbs(PAIR, start, **options),
}


@pytest.mark.parametrize("method", RUNS)
def test_a_continued_run_is_the_long_run(method):
    start = {"x": 0, "y": 0} if method == "gibbs" else {"x": [1, 2]}
    whole, first = (RUNS[method](start, draws=draws, rng=3) for draws in (1500, 1001))
    joined = RUNS[method](pickle.loads(pickle.dumps(first)), draws=499)
    xr.testing.assert_equal(joined, whole)


def test_one_seed_gives_one_answer_and_compiles_once():
    runs = [RUNS["metropolis"]({"x": [1, 2]}, draws=5000, rng=3, threads=threads) for threads in (1, 2)]
    before = compilations()
    other = RUNS["metropolis"]({"x": [5, 2]}, draws=5000, rng=4, threads=1)
    assert compilations() == before
    xr.testing.assert_equal(*runs)
    assert not other.equals(runs[0])
    assert len(np.unique(runs[0]["posterior"]["total"][:, -1])) == 16


def test_results_have_the_form_and_the_diagnostics_of_arviz():
    result = RUNS["metropolis"]({"x": [1, 2]}, draws=1000, thin=1, rng=1)
    ours, total = eg.diagnostics.summary(result).loc["total"], result["posterior"]["total"].values
    assert set(result.children) == {"posterior", "sample_stats"}
    assert result["posterior"]["x"].dims == ("chain", "draw", "x_dim_0")
    np.testing.assert_allclose(total, result["posterior"]["x"].sum("x_dim_0"))
    assert ours.r_hat == pytest.approx(array_stats.rhat(total), rel=1e-5)
    assert ours.ess_bulk == pytest.approx(array_stats.ess(total), rel=0.02)
    assert ours.ess_tail == pytest.approx(array_stats.ess(total, method="tail", prob=(0.05, 0.95)), rel=0.02)
    assert ours.mcse_mean == pytest.approx(array_stats.mcse(total), rel=0.02)


def test_a_run_cannot_be_continued_with_another_model():
    result = eg.sample("-(x - m)^2", {"x": 0}, data={"m": 0}, rng=1)
    with pytest.raises(ValueError, match="same log density and data"):
        eg.sample("-(x - m)^2", result, data={"m": 1})
    with pytest.raises(ValueError, match="same method"):
        eg.sample("-(x - m)^2", result, data={"m": 0}, method="slice")


def test_the_effective_size_of_an_autoregression():
    draws = signal.lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=(4, 100_000)))
    assert eg.diagnostics.effective_size(draws)["x"] == pytest.approx(draws.size / 19, rel=0.06)
    assert eg.diagnostics.r_hat(draws)["x"] < 1.01 < eg.diagnostics.r_hat(draws * [[1], [1], [1], [2]])["x"]


def test_a_chain_that_never_moves_is_flagged():
    with pytest.warns(eg.AccuracyWarning, match="x never moves"):
        result = eg.gibbs({"x": "x"}, {"x": 1.5}, draws=100)
    assert eg.diagnostics.effective_size(result)["x"] == 1


def test_chains_that_disagree_use_up_the_budget_and_say_so():
    conditionals = {"x": "Normal(y, 1e-4)", "y": "Normal(x, 1e-4)"}
    with pytest.warns(eg.AccuracyWarning, match="budget ended.*R-hat"):
        result = eg.gibbs(conditionals, [{"x": 0, "y": 0}, {"x": 5, "y": 5}], rng=1)
    assert not result.attrs["converged"]


def test_gibbs_updates_run_in_order_on_the_newest_values():
    with pytest.warns(eg.AccuracyWarning):
        result = eg.gibbs({"b": "a + 1", "a": "2*b"}, {"a": 0, "b": 0}, draws=3, warmup=1, chains=1)
    assert result["posterior"]["a"].values.tolist() == [[6, 14, 30]]


@pytest.mark.parametrize(
    ("density", "start", "options", "message"),
    [
        ("-x", {"x": -1}, {"bounds": {"x": (0, None)}}, "outside the support: x = -1"),
        ("-x if x > 0 else -inf", {"x": -1}, {}, "outside the support.*x = -1"),
        ("log(x) - x", {"x": -2}, {}, "NaN.*x = -2"),
        ("log(x) - x", {"x": 2}, {}, "NaN.*x = -.*bounds"),
        (lambda x: eg.Normal(0, x).logpdf(1.0) - x, {"x": 2}, {"method": "slice"}, "NaN.*x = -"),
        ("-y^2 + 0*x", {"x": 0, "y": 0}, {}, "drift away: x.*improper"),
        ("x^2", {"x": 0}, {}, "drift away"),
        (lambda x: -np.sum(np.diff(x) ** 2), {"x": np.zeros(60)}, {}, "drift away"),
        ("-log(1 + exp(-x))", {"x": 0}, {}, "drift away"),
        ("-log(x) - x", {"x": 1}, {"bounds": {"x": (0, None)}}, "drift away"),
        ("-x^2", {"x": [0, 0]}, {}, r"one number, but has the shape \(2,\)"),
        ("-x^2", {"x": 0}, {"bounds": {"z": (0, 1)}}, "'z', which is not in start"),
        ("-x^2", {"x": 0}, {"method": "nut"}, "Did you mean 'nuts'"),
        ("-x^2", {"x": 0}, {"method": "smc"}, "prior"),
        ("-x^2", {"x": 0}, {"draws": 0}, "draws"),
        ("-x^2", {"x": 1}, {"proposal": {"x": "x*LogNormal(0, 1)"}}, "must give a distribution"),
        ("-x^2", [0.0], {}, "start must map"),
        (lambda x: np.random.default_rng().normal() - x, {"x": 1}, {}, "noisy=True"),
    ],
)
def test_mistakes_get_a_clear_message(density, start, options, message):
    with pytest.raises(ValueError, match=message):
        eg.sample(density, start, rng=1, **options)


@pytest.mark.parametrize(
    ("conditionals", "message"),
    [
        ({"x": "Normal(v, 1)", "v": "Normal(x, 1)"}, r"conditional of 'x' has the shape \(3,\).*shape \(\)"),
        ({"x": "Normal(0, 1)", "v": "Normal([0, 0], 1)"}, r"conditional of 'v' has the shape \(2,\)"),
        ({"x": "Normal(0, 1)"}, "'v' has no conditional"),
        ({"x": "Normal(0, 1)", "v": "Gamma(x, 1)"}, "conditional of 'v'.*x = -.*shape"),
        ({"x": eg.Slice("0*x"), "v": "Normal(0, 1)"}, "drift away: x"),
        ({"x": eg.Tabulated("-inf", (0, 2)), "v": "Normal(0, 1)"}, "-inf all over its grid"),
    ],
)
def test_mistakes_in_conditionals_get_a_clear_message(conditionals, message):
    with pytest.raises(ValueError, match=message):
        eg.gibbs(conditionals, {"x": 1, "v": np.zeros(3)}, rng=1)


def test_a_string_is_read_again_for_other_data():
    y = np.array([1.0, 3.0])
    for shift in (0, 10):
        y += shift
        result = eg.gibbs({"m": "Normal(y[0] + c, 1e-3)"}, {"m": 0}, data={"y": y, "c": shift}, rng=1)
        assert result["posterior"]["m"].mean() == pytest.approx(1 + 2 * shift, abs=1e-3)
