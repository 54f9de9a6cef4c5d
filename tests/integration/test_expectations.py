import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse
from scipy.special import ndtr

import ergode as eg

RATE, VOLATILITY = 0.05, 0.2
PLAIN = {"antithetic": False}
CALL = "exp(-r*t) * max(s - 100, 0)"
STOCK = eg.Process({"s": 100.0}, {"r": RATE, "v": VOLATILITY}, drift={"s": "r*s"}, noise={"s": "v*s"})
BROWNIAN = eg.Process({"x": 0.0}, noise={"x": 1})


def black_scholes(spot=100.0, volatility=VOLATILITY, dividend=0.0):
    upper = (math.log(spot / 100) + RATE - dividend) / volatility + volatility / 2
    return spot * math.exp(-dividend) * ndtr(upper) - 100 * math.exp(-RATE) * ndtr(upper - volatility)


def assert_agrees(estimate, exact, atol):
    assert np.all(abs(estimate.value - np.array(exact)) <= 4.5 * estimate.stderr), repr(estimate)
    assert np.all(estimate.stderr <= atol) and estimate.converged


@pytest.mark.parametrize("options", [{}, {"method": "euler"}, {"method": "milstein", "multilevel": False}])
def test_a_european_call(options):
    assert_agrees(STOCK.expect(CALL, 1, atol=0.02, rng=1, **options), black_scholes(), 0.02)


def test_the_bias_of_coarse_levels_is_removed():
    estimate = STOCK.expect(CALL, 1, atol=0.01, method="euler", rng=2)
    assert_agrees(estimate, black_scholes(), 0.01)
    assert estimate.method == "multilevel euler" and 0 < estimate.bias <= 0.01
    samples, steps = estimate.details["samples"], estimate.details["steps"]
    assert np.dot(samples, steps) < samples[0] * steps[-1] / 5
    coarse = STOCK.expect(CALL, 1, atol=0.01, dt=1, rng=2)
    assert abs(coarse.value - black_scholes()) > 10 * coarse.stderr


def test_a_barrier_option():
    exact = black_scholes() - 0.9 ** (2 * RATE / VOLATILITY**2 - 1) * black_scholes(81.0)
    assert_agrees(
        STOCK.expect(f"0 if stopped else {CALL}", 1, until="s <= 90", atol=0.03, rng=1), exact, 0.03
    )


def test_a_geometric_asian_option():
    averaged = eg.Process(
        {"s": 100.0, "a": 0.0}, STOCK.params, drift={"s": "r*s", "a": "log(s)"}, noise={"s": "v*s"}
    )
    estimate = averaged.expect(lambda a, r: np.exp(-r) * np.maximum(np.exp(a) - 100, 0), 1, atol=0.01, rng=1)
    assert_agrees(
        estimate, black_scholes(100, VOLATILITY / math.sqrt(3), (RATE + VOLATILITY**2 / 6) / 2), 0.01
    )


def test_errors_are_neither_too_small_nor_too_large():
    estimates = [STOCK.expect(CALL, 1, atol=0.08, method="euler", rng=seed) for seed in range(60)]
    scores = np.array([(each.value - black_scholes()) / each.stderr for each in estimates])
    assert abs(np.sqrt(np.mean(scores**2)) - 1) < 4 / math.sqrt(2 * 60)


@pytest.mark.parametrize("method", [None, "weak2"])
@pytest.mark.parametrize(
    ("options", "saving"), [({"antithetic": True}, 1.5), ({"controls": {"s": "100*exp(r)"}}, 4)]
)
def test_variance_reduction_saves_paths(options, saving, method):
    plain, reduced = (
        STOCK.expect(CALL, 1, atol=0.015, method=method, rng=1, **each) for each in (PLAIN, PLAIN | options)
    )
    assert_agrees(reduced, black_scholes(), 0.015)
    assert reduced.evaluations < plain.evaluations / saving


@pytest.mark.parametrize(
    ("formula", "exact", "pays"), [("max(x, 0)", math.tau**-0.5, True), ("cos(x)", math.exp(-0.5), False)]
)
def test_a_long_run_mirrors_its_paths_only_if_that_pays(formula, exact, pays):
    chosen, plain = (BROWNIAN.expect(formula, 1, atol=5e-4, rng=1, **each) for each in ({}, PLAIN))
    assert_agrees(chosen, exact, 5e-4)
    assert chosen.evaluations < 0.8 * plain.evaluations if pays else chosen.value == plain.value


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_event_is_not_lost_among_pairs_that_cancel(seed):
    assert_agrees(
        BROWNIAN.expect("1 + x + 300*(x > 4.2)", 1, atol=1e-3, rng=seed), 1 + 300 * ndtr(-4.2), 1e-3
    )


def test_mirrored_paths_may_cancel_exactly():
    assert_agrees(BROWNIAN.expect("x", 1, antithetic=True, rng=1), 0, 1e-3)


def test_leaving_an_interval():
    walker = eg.Process({"x": 0.0}, drift={"x": 1}, noise={"x": 1})
    estimate = walker.expect(
        lambda x, stop_time, t: [x > 0, stop_time, x - t], 15, until="abs(x) >= 1", rng=1
    )
    assert_agrees(estimate, [0.880797, 0.761594, 0], 0.006)
    chance = BROWNIAN.expect("[stopped, stopped * exp(-stop_time)]", 1, until="x >= 1", atol=0.003, rng=1)
    root = math.sqrt(2)
    assert_agrees(
        chance, [2 * ndtr(-1), math.exp(-root) * ndtr(root - 1) + math.exp(root) * ndtr(-root - 1)], 0.003
    )


@pytest.mark.parametrize(
    ("model", "formula", "time", "atol", "exact"),
    [
        (eg.Process({"x": 0.1}, drift={"x": "x*(1 - x)"}), "x", 3, 1e-8, 1 / (1 + 9 * math.exp(-3))),
        (
            eg.Process({"n": 0}, jumps=[eg.Jump(4, {"n": 1}), eg.Jump("n", {"n": -1})]),
            "n",
            2,
            0.01,
            4 - 4 * math.exp(-2),
        ),
        (
            eg.Process({"x": 0.0}, drift={"x": "-x"}, noise={"x": 1}, jumps=[eg.Jump(2, {"x": 1})]),
            "x",
            1,
            0.004,
            2 - 2 / math.e,
        ),
        (
            eg.Process({"x": eg.Uniform(0, 1)}, drift={"x": "-x^2"}, let={"y": "1/x"}),
            "x*y + x",
            1,
            5e-4,
            2 - math.log(2),
        ),
        (eg.DiscreteProcess({"x": 0}, {"x": "x + 2*Bernoulli(0.5) - 1"}), "x^2", 50, 0.3, 50),
        (BROWNIAN, "x > 4", 1, 5e-6, ndtr(-4)),
        (BROWNIAN, "x + 3", 0, 1e-3, 3),
    ],
)
def test_other_kinds_of_process(model, formula, time, atol, exact):
    assert_agrees(model.expect(formula, time, atol=atol, rng=1), exact, atol)


def test_levels_that_leave_the_formulas_domain_are_dropped():
    estimate = STOCK.with_params(v=0.6).expect("log(s/100)", 1, atol=0.002, method="euler", rng=1)
    assert_agrees(estimate, RATE - 0.18, 0.002)
    assert estimate.details["steps"][0] > 2


def test_one_seed_gives_one_answer():
    def value(**options):
        return STOCK.expect(CALL, 1, atol=0.03, method="euler", **{"rng": 5, **options}).value

    with ThreadPoolExecutor(2) as pool:
        assert value(threads=1) == value(threads=3) == value(executor=pool) != value(rng=6)


def test_a_number_of_paths():
    estimate = eg.DiscreteProcess({"x": 0.0}, {"x": "Normal(x, 1)"}).expect("x", 4, paths=50_001, rng=1)
    assert (estimate.evaluations, estimate.stopped, estimate.converged) == (50_001, "budget", True)
    assert estimate.stderr == pytest.approx(2 / math.sqrt(50_001), rel=0.02)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("x > 9", {"paths": 1e5, "rtol": 0.1}, "was 0 on all"),
        ("max(x - 9, 0)", {"paths": 1e5}, "was 0 on all"),
        ("exp(0.4*x^2)", {"rtol": 0.1}, "variance seems infinite"),
        ("x^2", {"paths": 1e4, "atol": 1e-5}, "budget ran out"),
    ],
)
def test_doubtful_results_are_reported(formula, options, message):
    with pytest.warns(eg.AccuracyWarning, match=message):
        assert not BROWNIAN.expect(formula, 1, rng=1, **options).converged


@pytest.mark.parametrize(
    ("formula", "time", "options", "message"),
    [
        ("log(x)", 1, {}, "ends with x = -.*NaN"),
        ("log(x)", 1, {"method": "euler"}, "ends with x = -.*NaN"),
        ("1e200*x", 1, {}, "Rescale"),
        ("stopped", 1, {}, "'stopped'"),
        ("x", [1, 2], {}, "one time"),
        ("x", 1, {"controls": {"x": "x"}}, "must be a constant"),
    ],
)
def test_bad_input_is_refused(formula, time, options, message):
    with pytest.raises(ValueError, match=message):
        BROWNIAN.expect(formula, time, rng=1, **options)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_chains(form):
    coin = eg.MarkovChain(form([[0.6, 0.4], [0.7, 0.3]]), states=["H", "T"])
    assert coin.expect({"H": 1}, 2).value == pytest.approx(0.64)
    assert coin.expect("pay[state]", 1, start="T", params={"pay": [10, 0]}).value == pytest.approx(7)
    assert coin.expect("stopped", 3, until="T").value == pytest.approx(1 - 0.6**3)
    assert_agrees(coin.expect("stop_time", 200, until="T", atol=0.01, rng=1), 2.5, 0.01)
    switch = eg.ContinuousChain(form([[-2.0, 2.0], [1.0, -1.0]]))
    assert switch.expect(lambda state: state, 1).value == pytest.approx(2 / 3 * (1 - math.exp(-3)))
    assert switch.expect("state", 1, until=1).value == pytest.approx(1 - math.exp(-2))
    assert_agrees(switch.expect("exp(-stop_time)", 50, until=1, rng=1), 2 / 3, 0.004)


def test_a_late_horizon_costs_nothing_when_paths_stop_early():
    walker = eg.Process({"x": 0.0}, noise={"x": 1})
    found = walker.expect("stop_time", 1000, until="abs(x) >= 1", atol=4e-3, rng=1)
    assert found.converged and abs(found.value - 1) < 4 * found.stderr


def test_a_state_space_model_answers_for_its_hidden_state():
    hidden = eg.DiscreteProcess({"x": 0.0}, {"x": "Normal(x, 1)"})
    estimate = eg.StateSpace(hidden, {"y": "Normal(x, 5)"}).expect("x^2", 4, rng=1)
    assert abs(estimate.value - 4) < 4.5 * estimate.stderr
