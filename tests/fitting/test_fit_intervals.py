"""Intervals against closed forms, and their coverage where the curvature at the peak misleads."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import ergode as eg

DEPTH = stats.norm.ppf(0.975)


@pytest.mark.parametrize("level", [0.5, 0.95, 0.999])
def test_a_few_events_give_the_likelihood_ratio_interval(level):
    model = eg.Process({"n": 0}, {"rate": 1.0}, jumps=[eg.Jump("rate", {"n": 1})])
    found = model.fit(pd.Series([0, 2], [0, 1]), level=level).params.loc["rate"]
    falls = stats.poisson.logpmf(2, 2) - stats.poisson.logpmf(2, [found.low, found.high])
    assert found.low < 2 < found.high
    np.testing.assert_allclose(np.sqrt(2 * falls), stats.norm.ppf((1 + level) / 2), atol=0.03)


@pytest.mark.parametrize(("kappa", "is_endless"), [(0.2, False), (0.002, True)])
def test_the_mean_of_a_slow_process_gets_fiellers_interval(kappa, is_endless):
    model = eg.models.ornstein_uhlenbeck(kappa, 2.0, 0.5, start=2.0)
    x = model.simulate(np.arange(60), rng=1)["x"].values[0]
    found = model.fit({"x": x}).params.loc["theta"]
    (slope, _), (least,), *_ = np.polyfit(x[:-1], x[1:], 1, full=True)
    significance = (1 - slope) ** 2 * 59**2 * x[:-1].var() / least
    depth = DEPTH + 0.9 * 2.5 / (2.5 + max(significance - (DEPTH + 0.9) ** 2, 0))

    def excess(theta):
        held = np.linalg.lstsq(x[:-1, None] - theta, x[1:] - theta)[1][0]
        return 59 * np.log(held / least) - depth**2

    assert (excess(1e6) < 0) == is_endless
    for end, far in ((found.low, -1e6), (found.high, 1e6)):
        exact = far * np.inf if is_endless else optimize.brentq(excess, found.estimate, far)
        assert end == pytest.approx(exact, abs=0.1 * found.stderr)


def test_intervals_cover_over_two_relaxation_times():
    model, count = eg.models.autoregressive(phi=0.96, mu=2.0), 300
    paths = model.simulate(range(50), count, rng=1)["x"].values
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", eg.AccuracyWarning)  # A few series show no reversion at all.
        fits = [model.fit(x, ["phi", "mu"]).params for x in paths]
    error = 3 * np.sqrt(0.95 * 0.05 / count)
    for name in ("phi", "mu"):
        found, truth = pd.DataFrame([fit.loc[name] for fit in fits]).dropna(), model.params[name]
        assert ((found.low < truth) & (found.high > truth)).mean() == pytest.approx(0.95, abs=error)
        assert (abs(found.estimate - truth) < DEPTH * found.stderr).mean() < 0.95 - error


def test_the_mean_of_a_variance_that_lingers_near_0_is_covered():
    model, count = eg.models.cir(kappa=2.0, theta=0.04, sigma=1.5), 60
    generator, kept, x = np.random.default_rng(0), np.exp(-2 / 12), [np.full(count, 0.04)]
    scale = 1.5**2 * (1 - kept) / 8
    for _ in range(70):
        x.append(scale * generator.noncentral_chisquare(0.32 / 1.5**2, x[-1] * kept / scale))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", eg.AccuracyWarning)  # A few series show no reversion at all.
        fits = [model.fit(pd.Series(each, np.arange(71) / 12), ["kappa", "theta"]) for each in np.array(x).T]
    found = pd.DataFrame([fit.params.loc["theta"] for fit in fits]).dropna()
    least = 0.95 - 3 * np.sqrt(0.95 * 0.05 / len(found))
    assert ((found.low < 0.04) & (found.high > 0.04)).mean() > least
    assert (abs(np.log(found.estimate / 0.04)) < DEPTH * found.stderr / found.estimate).mean() < least


def test_twins_do_not_narrow_the_intervals_of_the_others():
    x = eg.models.ornstein_uhlenbeck(0.5, 4.0, 0.5, start=4.0).simulate(range(100), rng=1)
    params, noise = {"a": 1.0, "b": 1.0, "k": 1.0, "s": 1.0}, {"x": "s"}
    model = eg.Process({"x": 4.0}, params, {"x": "a + b - k*x"}, noise)
    with pytest.warns(eg.AccuracyWarning, match="do not determine 'a', 'b'"):
        found = model.fit(x).params
    plain = model.fit(x, ["a", "k", "s"]).params.loc["k"]
    assert found.loc[["a", "b"], ["low", "high"]].isna().all(axis=None)
    np.testing.assert_allclose(found.loc["k"], plain, atol=0.05 * plain.stderr)


def test_a_state_space_has_a_fall_of_the_likelihood_at_each_end():
    model = eg.models.ornstein_uhlenbeck(0.3, 2.0, 0.5, start=2.0)
    x = model.simulate(range(60), rng=1)["x"].values[0]
    space = eg.StateSpace(model, observe={"y": "Normal(x, 0.1)"})
    data = {"y": x + np.random.default_rng(0).normal(0, 0.1, 60)}
    fit = space.fit(data, ["kappa", "sigma"])
    found = fit.params.loc["kappa"]

    def depth(kappa):
        held = fit.model.with_params(kappa=kappa).fit(data, "sigma")
        return np.sqrt(2 * (fit.log_likelihood - held.log_likelihood))

    np.testing.assert_allclose([depth(found.low), depth(found.high)], DEPTH, atol=0.03)
    assert abs(depth(found.estimate + DEPTH * found.stderr) - DEPTH) > 0.03


def test_a_chain_that_is_all_but_seen_gets_binomial_likelihood_ratio_intervals():
    matrix = [[0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.3, 0.3, 0.4]]
    model = eg.models.gaussian_hmm(matrix, mu=[0, 20, 40], sd=[1, 1, 1])
    y = model.simulate(range(80), rng=1)["y"].values[0]
    states, counts = np.rint(y / 20).astype(int), np.zeros((3, 3))
    np.add.at(counts, (states[:-1], states[1:]), 1)
    fit = model.fit(y, ["matrix"])
    y[:] = 0  # As when a buffer is used again.
    found = fit.params
    uses, visits = counts.ravel(), counts.sum(axis=1).repeat(3)

    def depths(ends):
        logs = [stats.binom.logpmf(uses, visits, each) for each in (uses / visits, ends)]
        return np.sqrt(2 * (logs[0] - logs[1]))

    np.testing.assert_allclose([depths(found.low), depths(found.high)], DEPTH, atol=0.04)
    by_curvature = special.expit(
        special.logit(found.estimate) - DEPTH * found.stderr / (found.estimate * (1 - found.estimate))
    )
    assert abs(depths(by_curvature) - DEPTH).max() > 0.1
