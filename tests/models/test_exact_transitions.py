"""Models whose transition laws are known are sampled from them, and no others are."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ergode as eg
from ergode import models
from ergode.engine import graph
from ergode.paths import solvable

PATHS = 40_000


def exactly(model, times, paths=PATHS):
    result = model.simulate(times, paths, rng=1)
    assert result.attrs["method"] == "exact"
    return result


def assert_law(values, law):
    assert stats.kstest(values, law.cdf).pvalue > 1e-4
    assert stats.kstest(values + 0.1 * law.std(), law.cdf).pvalue < 1e-6


def assert_mean(values, exact):
    assert abs(np.mean(values) - exact) < 4.5 * stats.sem(values)


def test_wiener_increments_are_independent_normals():
    x = exactly(models.wiener(0.3, 2, start=1), [0, 0.1, 0.5, 3, 40])["x"].values
    lengths = np.array([0.1, 0.4, 2.5, 37])
    scores = (np.diff(x) - 0.3 * lengths) / (2 * np.sqrt(lengths))
    assert (x[:, 0] == 1).all()
    assert_law(scores.ravel(), stats.norm())
    assert abs(np.corrcoef(scores.T) - np.eye(4)).max() < 4.5 / math.sqrt(PATHS)


@pytest.mark.parametrize("kappa", [3.0, 1e6, -0.7, 1e-13, 1e-320, 0.0])
def test_ornstein_uhlenbeck_at_any_rate_of_reversion(kappa):
    x = exactly(models.ornstein_uhlenbeck(kappa, 2, 0.5, start=-1), [0.3, 2])["x"][:, 1]
    variance = -0.25 * math.expm1(-4 * kappa) / (2 * kappa) if abs(kappa) > 1e-20 else 0.5
    assert_law(x, stats.norm(2 - 3 * math.exp(-2 * kappa), math.sqrt(variance)))


@pytest.mark.parametrize(("calculus", "growth"), [("ito", -0.08), ("stratonovich", 0.1)])
def test_geometric_brownian_motion_written_by_a_user(calculus, growth):
    model = eg.Process({"s": 3}, drift={"s": lambda s: s / 10}, noise={"s": "s*0.6"}, calculus=calculus)
    assert_law(np.log(exactly(model, [1, 5])["s"][:, 1]), stats.norm(math.log(3) + 5 * growth, 0.6 * 5**0.5))


@pytest.mark.parametrize(
    ("kappa", "sigma", "times"),
    [(0.5, 0.1, [1]), (0.5, 0.4, [0.2, 1]), (0.5, 0.4, [1e-4]), (0.5, 0.08**0.5, [1]), (2, 1e-5, [0.5, 1])],
)
def test_cir_is_a_noncentral_chi_square(kappa, sigma, times):
    x = exactly(models.cir(kappa, 0.04, sigma, start=0.09), times)["x"][:, -1]
    scale = -(sigma**2) * math.expm1(-kappa * times[-1]) / (4 * kappa)
    law = stats.ncx2(0.16 * kappa / sigma**2, 0.09 * math.exp(-kappa * times[-1]) / scale, scale=scale)
    assert x.min() >= 0
    assert_law(x, law if sigma > 1e-3 else stats.norm(law.mean(), law.std()))


def test_cir_at_its_limits():
    feller = exactly(models.cir(kappa=0, sigma=1, start=0.5), [0.4, 1])["x"][:, 1]
    assert_mean(feller == 0, math.exp(-1))
    assert_mean(feller, 0.5)
    for sigma in (0, 1e-160, 1e-12):
        still = exactly(models.cir(1, 2, sigma, start=0), 1, 5)["x"]
        np.testing.assert_allclose(still, 2 - 2 / math.e, rtol=1e-10)
    np.testing.assert_allclose(exactly(models.cir(0, sigma=1e-10, start=1), 1, 5)["x"], 1, rtol=1e-8)


def test_a_square_root_that_may_turn_negative_is_stepped_instead():
    model = eg.Process({"x": 50}, {"a": 1}, drift={"x": "a"}, noise={"x": "sqrt(max(x, 0))"})
    exactly(model, 1, 1)
    assert model.with_params(a=-1).simulate(1).attrs["method"] != "exact"
    with pytest.raises(eg.SimulationError, match="no transition law"):
        model.with_params(a=-1).simulate(1, method="exact")


def test_a_brownian_bridge_has_its_covariance_and_ends_where_it_must():
    times = np.array([0.5, 1.2, 1.9, 2])
    x = exactly(models.brownian_bridge(3, 2, 0.5, start=1), times)["x"].values
    assert (x[:, -1] == 3).all()
    covariance = 0.25 * (np.minimum.outer(times, times) - np.outer(times, times) / 2)[:3, :3]
    white = np.linalg.solve(np.linalg.cholesky(covariance), (x - 1 - times)[:, :3].T)
    assert_law(white.ravel(), stats.norm())
    own = eg.Process({"x": 0.0}, drift={"x": lambda x, t: -x / (0.3 - t)}, noise={"x": 1})
    assert exactly(own, 3 * 0.1, 1)["x"] == 0
    with pytest.raises(eg.SimulationError, match="ends before"):
        own.simulate([0.2, 0.4])


def test_merton_is_a_poisson_mixture_of_log_normals():
    s = exactly(models.merton(0.05, 0.2, 3, -0.1, 0.15), [0.5, 2])["s"][:, 1]
    counts = np.arange(40)[:, None]
    centre = 2 * (0.05 - 0.02 - 3 * math.expm1(-0.1 + 0.15**2 / 2))
    parts = stats.norm(centre - 0.1 * counts, np.sqrt(0.08 + 0.15**2 * counts))
    assert (
        stats.kstest(np.log(s), lambda y: (stats.poisson(6).pmf(counts) * parts.cdf(y)).sum(0)).pvalue > 1e-4
    )
    assert_mean(s, math.exp(0.1))
    assert_law(np.log(exactly(models.merton(rate=0), 1)["s"][:, 0]), stats.norm(0.03, 0.2))


def test_jumps_of_a_linear_process_decay_from_when_they_came():
    jump = eg.Jump(3, {"x": eg.Exponential(2), "n": 1})
    paths = exactly(eg.Process({"x": 0.0, "n": 0}, drift={"x": "-1.5*x"}, jumps=[jump]), [1, 30])
    assert_law(paths["x"][:, 1], stats.gamma(2, scale=0.5))
    assert_mean(paths["n"][:, 0] == 0, math.exp(-3))
    assert ((paths["x"][:, 0] == 0) == (paths["n"][:, 0] == 0)).all()


def test_a_basket_has_its_correlations():
    model = eg.Process(
        state={"a": 1, "b": 1, "w": 0},
        drift={"a": "0.1*a"},
        noise={"a": {"u": "0.3*a"}, "b": {"u": "0.1*b", "v": "0.2*b"}, "w": {"v": 2}},
        correlation={("u", "v"): -0.6},
    )
    ends = exactly(model, [1, 4]).isel(time=1)
    factors = np.array([[0.3, 0], [0.1, 0.2], [0, 2]])
    exact = 4 * factors @ [[1, -0.6], [-0.6, 1]] @ factors.T
    found = np.cov([np.log(ends["a"]), np.log(ends["b"]), ends["w"]])
    assert (abs(found - exact) < 4.5 * np.sqrt(2 * np.outer(*[np.diag(exact)] * 2) / PATHS)).all()
    assert_mean(ends["a"], math.exp(0.4))
    assert_mean(ends["b"], 1)


def test_a_coefficient_may_differ_between_paths():
    model = eg.Process({"x": 0.0, "mu": eg.Normal(1, 2)}, drift={"x": "mu"}, noise={"x": 1})
    assert_law(exactly(model, 2)["x"][:, 0], stats.norm(2, 18**0.5))


@pytest.mark.parametrize(
    "parts",
    [
        {"drift": {"x": "-x^3"}},
        {"drift": {"x": "-abs(x)"}},
        {"drift": {"x": "-x if x < 1e9 else 0"}},
        {"drift": {"x": "-t*x"}},
        {"drift": {"x": "u*x"}, "params": {"u": eg.Table([0], [1], "step")}},
        {"drift": {"x": "y"}, "noise": {"y": 1}},
        {"drift": {"x": "2*(1 - x)/(2 - t)"}},
        {"drift": {"x": "(1 - x)/(2 + t)"}},
        {"drift": {"x": "(1 - x)/(2 - t)"}, "noise": {"x": "x"}},
        {"drift": {"x": "1 - x"}, "noise": {"x": "x"}},
        {"noise": {"x": "1 + x"}},
        {"noise": {"x": {"u": 1, "v": "x"}}},
        {"noise": {"x": "sqrt(x + 1)"}},
        {"noise": {"x": "sqrt(x*x)"}},
        {"noise": {"x": "sqrt(x)", "y": 1}, "correlation": {("x", "y"): 0.5}},
        {"drift": {"x": "-x"}, "noise": {"x": {"u": 1}, "y": {"u": 1}}},
        {"noise": {"x": 1}, "jumps": [eg.Jump("x*x", {"x": 1})]},
        {"noise": {"x": 1}, "jumps": [eg.Jump(1, {"x": "x"})]},
        {"noise": {"x": 1}, "jumps": [eg.Jump(1, {"x": "Normal(0, abs(x))"})]},
        {"noise": {"x": "y"}, "jumps": [eg.Jump(1, {"y": 1})]},
        {"noise": {"x": 1}, "events": [eg.Event({"x": 0}, at=0.5)]},
        {"noise": {"x": 1}, "domain": {"x": eg.Reflecting(0, 2)}},
    ],
)
def test_near_misses_are_not_recognised(parts):
    with pytest.raises(ValueError, match="cannot serve this model, since"):
        eg.Process({"x": 1.0, "y": 1.0}, **parts).simulate(1, method="exact")


def test_a_step_or_a_condition_turns_exact_sampling_off():
    assert models.wiener().simulate(1, dt=0.5).attrs["method"] == "euler"
    with pytest.raises(ValueError, match="until must be watched"):
        models.wiener().simulate(1, method="exact", until="x > 1")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (models.geometric_brownian(mu=1000), "overflows"),
        (models.merton(rate=-1), "rate cannot be negative"),
        (models.merton(rate=1e20, jump_mean=0, jump_sd=0), "Lower its rate"),
        (eg.Process({"x": 1}, {"k": -1}, noise={"x": "sqrt(k)"}), "the noise of 'x' is NaN"),
    ],
)
def test_faults_are_named(model, message):
    with pytest.raises(eg.SimulationError, match=message):
        model.simulate(1)


formulas = st.recursive(
    st.sampled_from(["x", "x", "k", "2", "0", "t"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "({}+{})",
                "({}-{})",
                "({}*{})",
                "({}/{})",
                "-{}",
                "sqrt({})",
                "abs({})",
                "({} if k > 1 else {})",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=5,
)


@given(st.lists(formulas, min_size=10, max_size=10))
def test_an_expansion_in_powers_equals_its_formula(texts):
    scope = eg.Process({"x": 1.0}, {"k": 1.0})._system.equations.scope
    values = {"x": np.array([0.3, 1.7, 9.0]), "k": np.array([0.6, 2.5, 1.1]), "t": np.array([0.2, 3.0, 5.0])}
    for text in texts:
        root = scope.scalar(text, "the formula").expression
        powers = solvable.powers_of(root, "x", {"x", "t"})
        (expected,) = graph.evaluate([root], values)
        if powers is not None and np.isfinite(expected).all():
            assert graph.symbols_in(*powers.values()) <= {"k"}
            terms = (
                graph.evaluate([each], values)[0] * values["x"] ** power for power, each in powers.items()
            )
            np.testing.assert_allclose(sum(terms) + 0 * values["x"], expected, atol=1e-12)
