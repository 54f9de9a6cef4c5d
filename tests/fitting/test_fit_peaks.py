"""Fits whose likelihood has several peaks, a plateau, or coefficients that change with time."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ergode as eg


@pytest.mark.parametrize(("angle", "start"), [("w*t + f", 0.5), ("2*pi*t/w + f", 20.0)])
def test_a_frequency_is_found_far_from_its_start(angle, start):
    params = {"a": 1.0, "w": start, "f": 0.0}
    model = eg.DiscreteProcess({"x": 0.0}, {"x": f"Normal(a*sin({angle}), 1)"}, params)
    times = np.arange(300)
    x = np.append(0, np.random.default_rng(0).normal(np.sin(0.9 * times + 2)))

    def greatest(frequency):
        waves = np.column_stack([np.sin(frequency * times), np.cos(frequency * times)])
        return stats.norm.logpdf(x[1:], waves @ np.linalg.lstsq(waves, x[1:])[0]).sum()

    best = max(map(greatest, np.linspace(0.89, 0.91, 401)))
    assert model.fit(x).log_likelihood == pytest.approx(best, abs=0.01)
    assert max(map(greatest, np.linspace(0.3, 0.6, 300))) < best - 30
    hidden = eg.DiscreteProcess({"x": 0.0}, {"x": "0*x"})
    seen = eg.StateSpace(hidden, {"y": f"Normal(x + a*sin({angle}), 1)"}, params)
    assert seen.fit(x[1:]).log_likelihood == pytest.approx(best, abs=0.01)


@pytest.mark.parametrize("means", [[100, 110, 120], [0, 30, 40], [-40, -30, 5]])
def test_hidden_states_find_their_clusters(means):
    matrix = 0.85 * np.eye(3) + 0.05
    path = eg.models.gaussian_hmm(matrix, mu=means, sd=[1, 1, 1]).simulate(range(200), rng=1)
    y, states = path["y"].values[0], path["state"].values[0]
    fit = eg.models.gaussian_hmm(matrix, mu=[-1, 0, 1], sd=[1, 1, 1]).fit(y)
    # The clusters lie so far apart that the states are as good as seen.
    np.testing.assert_allclose(
        np.sort(fit.model.params["mu"]), [y[states == each].mean() for each in range(3)], atol=1e-3
    )


def test_states_keep_their_order_where_em_alone_gives_one_all_the_rows():
    model = eg.StateSpace(
        eg.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), {"y": "Poisson(m[state])"}, {"m": [2.0, 1.0]}
    )
    y = model.with_params(m=[1300, 1000]).simulate(range(100), rng=1)["y"].values[0]
    fit = model.fit(y)
    np.testing.assert_allclose(fit.model.params["m"], [y[y > 1150].mean(), y[y <= 1150].mean()], rtol=1e-3)
    assert model.fit(y, method="em").log_likelihood < fit.log_likelihood - 100


def test_a_start_on_the_plateau_of_instant_reversion():
    start = eg.StateSpace(eg.models.ornstein_uhlenbeck(), {"y": "Normal(x, s)"}, {"s": 1.0})
    truth = start.with_params(kappa=0.002, sigma=0.01, s=0.1)
    y = truth.simulate(50.0 * np.arange(300), rng=1)["y"][0].to_pandas()
    fit = start.fit(y)
    assert fit.log_likelihood > truth.log_likelihood(y) > stats.norm.logpdf(y, y.mean(), y.std()).sum() + 30
    assert abs(fit.params.estimate["kappa"] - 0.002) < 4 * fit.params.stderr["kappa"]


def test_a_profile_leaves_the_bound_at_which_the_peak_lies():
    model = eg.DiscreteProcess({"x": 0.0}, {"x": "Normal(m, sqrt(1 + v))"}, {"m": 0.0, "v": 1.0})
    x = np.array([0, -0.95, 0.95, -0.95, 0.95])
    with pytest.warns(eg.AccuracyWarning, match="'v' ended at"):
        high = model.fit(x, bounds={"v": (0, None)}).params.high["m"]

    def depth(sd):
        return np.sqrt(2 * (stats.norm.logpdf(x[1:]) - stats.norm.logpdf(x[1:], high, sd)).sum())

    assert depth(np.hypot(0.95, high)) == pytest.approx(1.96, abs=0.04)
    assert depth(1.0) > 2.3


@pytest.mark.parametrize("rate", [0.5, 30.0])
def test_a_seasonal_mean_against_its_closed_form(rate):
    model = eg.Process({"x": 0.0}, {"k": rate, "a": 2.0, "s": 0.5}, {"x": "k*(a*sin(t) - x)"}, {"x": "s"})
    times = np.cumsum(np.random.default_rng(0).exponential(1, 100))
    cycle, kept = (
        rate * (rate * np.sin(times) - np.cos(times)) / (1 + rate**2),
        np.exp(-rate * np.diff(times)),
    )
    x = pd.Series(np.random.default_rng(1).normal(2 * cycle, 0.1), times)
    weights = np.sqrt(2 * rate / (1 - kept**2))
    shape, news = (weights * (each[1:] - kept * each[:-1]) for each in (cycle, x.to_numpy()))
    (a,), (squares,), *_ = np.linalg.lstsq(shape[:, None], news)
    stderr = np.sqrt(squares / 99 / (shape @ shape))
    fit = model.fit(x, ["a", "s"])
    assert fit.params.loc["a"][:2].tolist() == pytest.approx([a, stderr], abs=0.02 * stderr)
    assert model.fit(x, ["a", "s"], method=fit.attrs["method"]).params.equals(fit.params)
    assert abs(model.fit(x, ["a", "s"], method="euler").params.estimate["a"] - a) > 2 * stderr


def test_a_price_whose_volatility_switches_between_two_rows():
    noise = {"x": "s*x*(1 if t < 10.37 else 3)"}
    model, times = eg.Process({"x": 1.0}, {"s": 0.1}, {"x": "0.05*x"}, noise), np.arange(30.0)
    x = pd.Series(np.exp(np.random.default_rng(0).normal(0, 0.2, 30).cumsum()), times)
    fit = model.fit(x)

    def exact(switch):
        variances = fit.model.params["s"] ** 2 * np.diff(times + 8 * np.maximum(times - switch, 0))
        return stats.lognorm.logpdf(x[1:], variances**0.5, 0, x[:-1] * np.exp(0.05 - variances / 2)).sum()

    assert abs(fit.log_likelihood - exact(10.37)) < 0.01 < abs(fit.log_likelihood - exact(10.5))


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_doses_that_end_between_two_rows(is_cut_short, monkeypatch):
    model = eg.Process({"x": 0.0}, {"a": 10.0}, {"x": "-x + (a if t % 5 < 0.3 else 0)"}, {"x": 0.3})
    doses, sd = (np.arange(99) % 5 == 0) * np.expm1(0.3) / np.e, 0.3 * np.sqrt(-np.expm1(-2) / 2)
    news, x = np.random.default_rng(0).normal(10 * doses, sd), [0.0]
    for each in news:
        x.append(x[-1] / np.e + each)
    if is_cut_short:
        monkeypatch.setattr("ergode.fitting.timed._MOST_VALUES", 1e4)
    with pytest.warns(eg.AccuracyWarning, match="did not settle") if is_cut_short else nullcontext():
        found = model.fit(pd.Series(x, np.arange(100.0))).params.loc["a"]
    assert found.stderr == pytest.approx(sd / np.linalg.norm(doses), rel=0.02)
    assert abs(found.estimate - doses @ news / (doses @ doses)) < 0.1 * found.stderr
