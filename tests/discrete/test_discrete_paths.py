import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ergode as eg
from ergode.engine.kernel import compilations

AUTOREGRESSION = eg.DiscreteProcess({"x": 2.0}, {"x": "Normal(rho*x, sigma)"}, {"rho": 0.9, "sigma": 0.5})
MIXED = eg.DiscreteProcess(
    state={"x": eg.Normal(0, 1), "n": 0},
    step={"x": "0.5*x + Normal(0, 1) + arrivals", "n": "n + arrivals"},
    let={"arrivals": "Poisson(0.3)", "double": "2*x"},
)


def score(values, exact):
    return abs(np.mean(values) - exact) / stats.sem(values, axis=None)


def test_an_autoregression_has_its_normal_law_and_independent_shocks():
    x = AUTOREGRESSION.simulate(range(12), 50_000, rng=1)["x"].values
    exact = stats.norm(2 * 0.9**11, 0.5 * math.sqrt((1 - 0.81**11) / 0.19))
    assert stats.kstest(x[:, -1], exact.cdf).pvalue > 1e-4
    assert stats.kstest(1.05 * x[:, -1], exact.cdf).pvalue < 1e-6
    shocks = (x[:, 1:] - 0.9 * x[:, :-1]) / 0.5
    for power in (1, 2):  # Steps that share a pair of normals must not share its radius either.
        assert abs(np.corrcoef(shocks.T**power) - np.eye(11)).max() < 4.5 / math.sqrt(len(x))


def test_variables_change_at_once_and_t_is_the_step_that_is_left():
    model = eg.DiscreteProcess(
        {"a": 0, "b": 1, "clock": 0, "idle": 7}, {"a": "b", "b": "a + b", "clock": "t"}
    )
    paths = model.simulate([0, 1, 10, 50]).isel(path=0)
    assert paths["a"].values.tolist() == [0, 1, 55, 12586269025]
    assert paths["clock"].values.tolist() == [0, 0, 9, 49]
    assert (paths["idle"] == 7).all()
    assert paths["a"].dtype == paths["time"].dtype == np.int64


def test_a_random_let_value_is_one_draw_and_other_draws_are_independent():
    model = eg.DiscreteProcess(
        state={"S": 50, "I": 0, "other": 0},
        step={"S": "S - n", "I": "I + n", "other": "Binomial(S, p)"},
        params={"p": 0.2},
        let={"n": "Binomial(S, p)", "total": "S + I"},
    )
    paths = model.simulate([1, 5], 20_000, rng=2)
    assert set(paths) == {"S", "I", "other", "total"}
    assert (paths["total"] == 50).all()
    assert score(paths["S"][:, 1], 50 * 0.8**5) < 4.5
    assert abs(np.corrcoef(paths["I"][:, 0], paths["other"][:, 0])[0, 1]) < 4.5 / math.sqrt(20_000)


@given(st.sets(st.integers(0, 30), min_size=1), st.integers(1, 40), st.sampled_from([None, "x > 1e9"]))
def test_a_path_does_not_depend_on_what_is_recorded_or_watched_or_on_its_company(steps, paths, until):
    whole = MIXED.simulate(range(31), 40, rng=3).isel(path=slice(paths), time=sorted(steps))
    part = MIXED.simulate(sorted(steps), paths, rng=3, until=until)
    xr.testing.assert_equal(part[list(whole)], whole)


def test_threads_and_executors_change_nothing():
    alone = MIXED.simulate(range(9), 1000, rng=4, threads=1)
    xr.testing.assert_equal(MIXED.simulate(range(9), 1000, rng=4, threads=7), alone)
    with ThreadPoolExecutor(2) as pool:
        xr.testing.assert_equal(MIXED.simulate(range(9), 1000, rng=4, executor=pool), alone)
    assert len(np.unique(alone["x"][:, -1])) == 1000
    xr.testing.assert_equal(pickle.loads(pickle.dumps(MIXED)).simulate(range(9), 1000, rng=4), alone)


def test_until_stops_a_path_at_the_first_step_where_it_holds():
    free = MIXED.simulate(range(41), 300, rng=5)
    holds = free["double"].values >= 5
    first = np.where(holds.any(axis=1), holds.argmax(axis=1), np.nan)
    assert 0 < np.isnan(first).sum() < 300
    assert (first == 0).any()
    times = np.array([0, 3, 4, 17, 40])
    stopped = MIXED.simulate(times, 300, rng=5, until="double >= 5")
    np.testing.assert_array_equal(stopped["stop_time"], first)
    kept = np.fmin(times, first[:, None]).astype(int)
    np.testing.assert_array_equal(stopped["x"], np.take_along_axis(free["x"].values, kept, axis=1))


def test_summaries_and_sweeps_agree_with_paths_and_compile_nothing():
    paths = AUTOREGRESSION.simulate(range(7), 3000, rng=6)
    AUTOREGRESSION.simulate(range(7), 3000, keep="summary")
    before = compilations()
    swept = AUTOREGRESSION.simulate(range(7), 3000, rng=6, keep="summary", sweep={"rho": [0.9, 0.0]})
    assert compilations() == before
    np.testing.assert_allclose(swept["x_mean"][0], paths["x"].mean("path"))
    np.testing.assert_allclose(swept["x_sd"][0], paths["x"].std("path", ddof=1))
    assert abs(swept["x_mean"][1, -1]) < 4.5 * swept["x_stderr"][1, -1]


@pytest.mark.parametrize("until", [None, "t >= 100"])
def test_tables_are_read_at_the_step_that_is_left(until):
    tables = {"u": eg.Table([0, 2.2, 2.5, 4], [1, -1, 10, 100], "step"), "v": eg.Table([0, 3, 6], [0, 3, 0])}
    model = eg.DiscreteProcess({"x": 0, "y": 0}, {"x": "x + u", "y": "y + v"}, tables, let={"now": "u"})
    paths = model.simulate([0, 3, 4, 6], 3, until=until).isel(path=2)
    assert paths["x"].values.tolist() == [0, 3, 13, 213]
    assert paths["y"].values.tolist() == [0, 3, 6, 9]
    assert paths["now"].values.tolist() == [1, 10, 100, 100]


def test_domains_stop_wrap_and_mirror():
    model = eg.DiscreteProcess(
        state={"wall": 0, "ring": 0, "mirror": 0.25},
        step={"wall": "wall + 2", "ring": "ring - 1", "mirror": "mirror + 0.5"},
        domain={"wall": eg.Reflecting(0, 3), "ring": eg.Periodic(0, 3), "mirror": eg.Reflecting(0, 1)},
    )
    paths = model.simulate(range(4)).isel(path=0)
    assert paths["wall"].values.tolist() == [0, 2, 3, 3]
    assert paths["ring"].values.tolist() == [0, 2, 1, 0]
    assert paths["mirror"].values.tolist() == [0.25, 0.75, 0.75, 0.75]


def test_functions_of_every_tier_give_the_same_paths():
    def by_string(x):
        return float(f"{x!r}") * 0.9

    def traced(x, rho, sigma):
        return eg.Normal(rho * x, sigma)

    expected = AUTOREGRESSION.simulate(range(6), 21, rng=7)["x"]
    model = eg.DiscreteProcess({"x": 2.0}, {"x": traced}, AUTOREGRESSION.params)
    xr.testing.assert_equal(model.simulate(range(6), 21, rng=7)["x"], expected)
    with pytest.warns(eg.SpeedWarning):
        slow = eg.DiscreteProcess({"x": 2.0}, {"x": "Normal(mean, 0.5)"}, let={"mean": by_string})
    for until in (None, "x > 100"):
        xr.testing.assert_equal(slow.simulate(range(6), 21, rng=7, until=until)["x"], expected)


def test_a_state_too_long_for_registers():
    names = [f"x{number}" for number in range(30)]
    steps = {name: f"{name} + Normal({number}, 1)" for number, name in enumerate(names)}
    paths = eg.DiscreteProcess(dict.fromkeys(names, 0.0), steps).simulate(range(6), 2000, rng=8)
    shocks = np.array([paths[name].diff("time").values.ravel() - number for number, name in enumerate(names)])
    assert abs(shocks.mean(axis=1)).max() < 4.5 / 100
    assert abs(np.cov(shocks) - np.eye(30)).max() < 6 / 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": [0, 2.5]}, r"times\[1\] is 2.5.*whole number of steps"),
        ({"times": 1e15}, "up to 1e"),
        ({"times": 3, "dt": 0.5}, "Leave dt and method out"),
        ({"times": 3, "method": "euler"}, "Leave dt and method out"),
        ({"times": 3, "until": "arrivals > 0"}, "cannot be random"),
        ({"times": 3, "keep": "events"}, "needs a model with jumps"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        MIXED.simulate(**arguments)


@pytest.mark.parametrize(
    ("step", "domain", "message"),
    [
        ({"y": "x"}, None, "The step names 'y'"),
        ({"x": "x + z"}, None, "'z'"),
        ({"x": "Poisson(x - 3)"}, None, "At t = 0.*the step of 'x'.*Poisson's mean"),
        ({"x": "x*x + 0.01"}, None, "At t = 9.*the step of 'x' is infinite"),
        ({"x": "x - 1"}, eg.NonNegative(), "At t = 2.*the step takes 'x' to -1, below 0"),
        ({"x": "x/2"}, eg.Discrete(), "At t = 1.*the step makes the count 'x' 0.5"),
    ],
)
def test_a_faulty_step_is_named(step, domain, message):
    with pytest.raises(ValueError, match=message):
        eg.DiscreteProcess({"x": 2}, step, domain=domain and {"x": domain}).simulate(20)


@pytest.mark.parametrize("chance", [0.0, 0.001, 1 / 256, 0.3, 0.5, 0.999, 1.0])
def test_a_coin_has_its_chance_to_well_within_a_byte(chance):
    model = eg.DiscreteProcess({"n": 0}, {"n": "n + Bernoulli(p)"}, {"p": chance})
    heads = model.simulate(1000, 20_000, rng=3)["n"].values
    stderr = np.sqrt(chance * (1 - chance) * 1000 / 20_000)
    assert abs(heads.mean() - 1000 * chance) <= 4.5 * stderr
    assert heads.var() == pytest.approx(1000 * chance * (1 - chance), rel=0.07)
    if chance * 256 % 1:  # A toss that looked at one byte alone would fail.
        assert abs(heads.mean() - 1000 * np.floor(256 * chance) / 256) > 4.5 * stderr


def test_coins_are_independent_of_each_other_and_of_earlier_tosses():
    names = "abcdef"
    model = eg.DiscreteProcess(dict.fromkeys(names, 0), dict.fromkeys(names, "Bernoulli(0.3)"))
    paths = model.simulate(range(1, 19), 20_000, rng=4)
    correlations = np.corrcoef(np.hstack([paths[name].values for name in names]), rowvar=False)
    np.fill_diagonal(correlations, 0)
    assert np.abs(correlations).max() < 5.5 / np.sqrt(20_000)


@pytest.mark.parametrize("faces", [2, 3, 6, 16, 17])
def test_any_run_of_three_rolls_is_as_likely_as_another(faces):
    model = eg.DiscreteProcess({"n": 0}, {"n": f"floor(Uniform(0, {faces}))"})
    rolls = model.simulate(range(1, 10), 60_000, rng=5)["n"].values
    for first in range(7):
        counts = np.bincount(rolls[:, first : first + 3] @ faces ** np.arange(3), minlength=faces**3)
        assert len(counts) == faces**3
        assert stats.chisquare(counts).pvalue > 1e-5
    repeating = np.bincount(rolls[:, [0, 1, 0]] @ faces ** np.arange(3), minlength=faces**3)
    assert stats.chisquare(repeating).pvalue < 1e-5


def test_a_uniform_number_that_is_also_used_unrounded_keeps_its_fraction():
    model = eg.DiscreteProcess({"n": 0, "x": 0.0}, {"n": "floor(u)", "x": "u"}, let={"u": "Uniform(0, 6)"})
    paths = model.simulate(3, 5000, rng=6)
    np.testing.assert_array_equal(paths["n"], np.floor(paths["x"]))
    assert stats.kstest(paths["x"].values.ravel(), stats.uniform(0, 6).cdf).pvalue > 1e-4


@pytest.mark.parametrize("until", [None, "n == 1"])
def test_counts_are_exact_as_far_as_a_float_holds_them(until):
    model = eg.DiscreteProcess({"n": 0, "m": 0}, {"n": "2*n - 1", "m": "2*m + 1"})
    paths, expected = model.simulate(range(54), 70, until=until), 2 ** np.arange(54) - 1
    assert (paths["m"] == expected).all() and (paths["n"] == -expected).all()
    with pytest.raises(ValueError, match="a count has passed"):
        model.simulate(55, 70, until=until)
    with pytest.raises(ValueError, match="a count has passed"):
        model.simulate(range(55), 50_000, until=until, keep="summary")


@pytest.mark.parametrize("columns", [1, 3, 4, 15, 16, 17, 37])
def test_tossed_paths_do_not_depend_on_what_is_recorded_or_watched(columns):
    step = {"x": "x + Bernoulli(1/(2.1 + abs(x)/9)) - Bernoulli(0.41)", "y": "Normal(y/2, 1)"}
    step["y"] += " + floor(Uniform(0, 3))"
    model = eg.DiscreteProcess({"x": 0, "y": 0.0}, step)
    whole = model.simulate(range(3 * columns + 1), 70, rng=5)
    watched = model.simulate(range(3, 3 * columns + 1, 3), 70, rng=5, until="x >= 3")
    some = model.simulate(watched["time"].values, 70, rng=5)
    assert some.equals(whole.sel(time=some["time"]))
    arrived = (whole["x"] >= 3).values
    np.testing.assert_array_equal(watched["stop_time"], np.where(arrived.any(1), arrived.argmax(1), np.nan))
    never = ~arrived.any(1)
    np.testing.assert_array_equal(watched["y"][never], some["y"][never])


@pytest.mark.parametrize("move", ["Bernoulli(x - 1)", "1e308*Bernoulli(0.5)", "Uniform(x, 1)"])
def test_a_move_that_can_go_wrong_is_still_checked(move):
    model = eg.DiscreteProcess({"x": 1.5}, {"x": f"x + {move}"})
    with pytest.raises(ValueError, match="step of 'x'"):
        model.simulate(100, 10, rng=1)


@pytest.mark.parametrize(
    ("model", "sweep"),
    [
        (eg.models.lattice_walk(2), None),
        (eg.models.autoregressive(0.9, mu=1e9), {"phi": [0.9, 0.2]}),
        (eg.models.merton(), None),
        (
            eg.DiscreteProcess({"x": 0.1, "n": 0}, {"n": "n + (u > 1)"}, {"u": eg.Table([0, 72], [0, 2])}),
            None,
        ),
    ],
)
def test_large_summaries_are_the_moments_of_the_same_paths(monkeypatch, model, sweep):
    monkeypatch.setattr("ergode.paths.ensemble._VALUES_WORTH_A_KERNEL", 0)
    options = {"times": range(0, 74, 2), "paths": 12_003, "rng": 7, "sweep": sweep}
    paths, summary = model.simulate(**options), model.simulate(**options, keep="summary")
    assert summary.identical(model.simulate(**options, keep="summary", threads=1))
    for name in model.variables:
        np.testing.assert_allclose(summary[f"{name}_mean"], paths[name].mean("path"), rtol=1e-12, atol=1e-12)
        spread = paths[name].std("path", ddof=1)
        np.testing.assert_allclose(summary[f"{name}_sd"], spread, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("until", [None, "n < 0"])
def test_a_count_does_not_stick_where_floats_stop_counting(until):
    model = eg.DiscreteProcess({"n": 2**53 - 3}, {"n": "n + 1"})
    assert model.simulate(2, until=until)["n"].item() == 2**53 - 1
    with pytest.raises(ValueError, match="a count has passed"):
        model.simulate(10, until=until)


@pytest.mark.parametrize("until", [None, "n < 0"])
def test_a_congruential_generator_is_exact_or_refused(until):
    model = eg.DiscreteProcess({"n": 1}, {"n": "(a*n) % 2147483647 if t < 9 else n"}, {"a": 48271})
    expected = [pow(48271, step, 2147483647) for step in range(10)]
    assert model.simulate(range(10), until=until)["n"].values[0].tolist() == expected
    with pytest.raises(ValueError, match=r"At t = 1, .* last digits are lost"):
        model.with_params(a=1103515245).simulate(9, until=until)
    untaken = eg.DiscreteProcess({"n": 2**40}, {"n": "(n*n + 1) % 7 if n < 100 else n + 1"})
    assert untaken.simulate(3, until=until)["n"].item() == 2**40 + 3


@pytest.mark.parametrize(
    ("start", "step"), [(2**53 - 2, "n + (1 if t < 40 else -1)"), (1, "3*n if t < 40 else n // 3")]
)
def test_a_count_may_not_pass_the_limit_between_records(start, step):
    with pytest.raises(ValueError, match="a count has passed"):
        eg.DiscreteProcess({"n": start}, {"n": step}).simulate(80)
