"""Fits recover known parameters, with intervals that cover."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import ergode as eg

AUTOREGRESSION = eg.DiscreteProcess(
    {"x": eg.Normal(0, 1)}, {"x": "Normal(rho*x, sigma)"}, {"rho": 0.8, "sigma": 1.0}
)
LINEAR = eg.StateSpace(AUTOREGRESSION, {"y": "Normal(x + mu, 0.7)"}, {"mu": 2.0})
REGIMES = eg.models.gaussian_hmm([[0.9, 0.1], [0.2, 0.8]], [0, 2.5], [1, 0.6])


def assert_recovers(fit, truth):
    assert (abs(fit.params["estimate"] - truth) < 4 * fit.params["stderr"]).all(), fit
    assert fit.attrs.get("converged", True)


@pytest.mark.parametrize(
    ("model", "free", "truth"),
    [(LINEAR, ["rho", "sigma"], [0.8, 1.0]), (REGIMES, None, [0.9, 0.1, 0.2, 0.8, 0, 2.5, 1, 0.6])],
)
def test_intervals_cover(model, free, truth):
    tables = [model.fit(y, free, level=0.8).params for y in model.simulate(range(400), 50, rng=1)["y"].values]
    covered = np.mean([(table["low"] < truth) & (truth < table["high"]) for table in tables])
    assert abs(covered - 0.8) < 3 * (0.16 / (50 * len(truth) * 0.7)) ** 0.5


def test_em_rises_to_the_maximum_of_a_plain_search():
    data = REGIMES.simulate(range(500), rng=2)["y"].values[0]
    data[::9] = np.nan
    start = eg.models.gaussian_hmm([[0.6, 0.4], [0.4, 0.6]], [-1, 1.0], [2, 2.0])
    em, both = start.fit(data, method="em"), start.fit(data)

    def loss(point):
        matrix = [[1 - point[0], point[0]], [point[1], 1 - point[1]]]
        return (
            -start._with(hidden=eg.MarkovChain(matrix, start=[0.5, 0.5]))
            .with_params(mu=point[2:4], sd=point[4:])
            .log_likelihood(data)
        )

    plain = optimize.minimize(
        loss, [0.1, 0.2, 0, 2.5, 1, 0.6], bounds=[(0.01, 0.9)] * 2 + [(-1, 4)] * 2 + [(0.1, 3)] * 2
    )
    assert (np.diff(em.attrs["history"]) > -1e-9).all()
    assert (em.log_likelihood, both.log_likelihood) == pytest.approx((-plain.fun, -plain.fun), abs=1e-4)
    np.testing.assert_allclose(em.params, both.params, atol=1e-3)
    assert em.aic == pytest.approx(12 + 2 * plain.fun, abs=1e-3)
    with pytest.warns(eg.AccuracyWarning, match=r"did not converge in 2 steps: '\w+\["):
        assert not start.fit(data, method="em", iterations=2).attrs["converged"]


@pytest.mark.parametrize("method", ["em", None])
@pytest.mark.parametrize(
    ("law", "truth", "start"),
    [
        ("Poisson(a[state])", [1.0, 6.0], [2.0, 3.0]),
        ("Categorical(a[state])", [[0.8, 0.2, 0], [0.1, 0.2, 0.7]], [[0.5, 0.5, 0], [0.3, 0.3, 0.4]]),
        ("Normal(0, sqrt(a[state]))", [1.0, 16.0], [2.0, 5.0]),
        ("StudentT(4, a[state], 1)", [-2.0, 2.0], [-0.5, 0.5]),
    ],
)
def test_other_laws(law, truth, start, method):
    model = eg.StateSpace(REGIMES.hidden, {"y": law}, {"a": truth})
    fit = model.with_params(a=start).fit(model.simulate(range(1500), rng=3), method=method)
    known = fit.params["estimate"].to_numpy() != 0
    fit.params = fit.params[known]
    assert_recovers(fit, np.append(REGIMES.hidden.matrix, truth)[known])


@pytest.mark.parametrize("method", ["em", None])
def test_rates_at_irregular_times(method):
    def model(rates, mu):
        return eg.StateSpace(
            eg.ContinuousChain(rates, ["on", "off"]), {"y": "Normal(mu[state], 1)"}, {"mu": mu}
        )

    data = model([[0, 0.5], [1, 0]], [0, 3.0]).simulate(np.cumsum(np.resize([0.1, 0.3, 0.7], 900)), rng=4)
    fit = model([[0, 1], [0.3, 0]], [1, 2.0]).fit(data, method=method)
    assert fit.params.index[0] == "rates[on, off]"
    assert_recovers(fit, [0.5, 1, 0, 3])


@pytest.mark.parametrize("method", ["em", None])
def test_too_many_states_for_the_values(method):
    model = eg.models.gaussian_hmm(np.full((4, 4), 0.25), [-0.5, 0.2, 0.7, 1.5], np.ones(4))
    data = np.random.default_rng(0).integers(2, size=200)
    with pytest.raises(ValueError, match=r"no maximum: state \d has shrunk"):
        model.fit(data, method=method)


def test_iterated_filtering_finds_the_exact_maximum():
    data = LINEAR.simulate(range(150), rng=5)
    exact, found = LINEAR.fit(data), LINEAR.with_params(rho=0.2, sigma=3, mu=0).fit(data, method="if2", rng=1)
    assert (abs(found.params["estimate"] - exact.params["estimate"]) < 0.4 * exact.params["stderr"]).all()
    np.testing.assert_allclose(found.params["stderr"], exact.params["stderr"], rtol=0.25)
    assert found.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.6)


def test_an_epidemic_by_iterated_filtering():
    reactions = {"S + I -> 2 I + C": eg.Rate("beta*S*I/400"), "I -> 0": "gamma"}
    epidemic = eg.reactions(reactions, state={"S": 390, "I": 10, "C": 0}, params={"beta": 1.0, "gamma": 0.4})
    model = eg.StateSpace(epidemic, {"y": "Poisson(rho*C + 0.1)"}, {"rho": 0.7}, reset=["C"])
    data = model.simulate(np.arange(1, 21), rng=6)
    fit = model.with_params(beta=1.6, rho=0.4).fit(data, ["beta", "rho"], particles=400, rng=1)
    assert_recovers(fit, [1.0, 0.7])
    assert (fit.params["stderr"] < 0.15).all()


@pytest.mark.parametrize("particles", [None, 200])
def test_the_posterior_against_quadrature(particles):
    data, grid, prior = LINEAR.simulate(range(25), rng=7), np.linspace(0.05, 3, 200), eg.Gamma(6, 10)
    logs = np.array([LINEAR.with_params(sigma=each).log_likelihood(data) for each in grid]) + prior.logpdf(
        grid
    )
    weights = np.exp(logs - logs.max())
    law = stats.rv_discrete(values=(grid, weights / weights.sum()))
    fit = LINEAR.fit(
        data, priors={"sigma": prior}, particles=particles, draws=1000, warmup=200, chains=2, rng=1
    )
    assert fit.posterior["posterior"]["sigma"].shape == (2, 1000)
    assert fit.params.loc["sigma", ["estimate", "stderr"]].tolist() == pytest.approx(
        [law.mean(), law.std()], abs=4 * law.std() / 250**0.5
    )


def test_what_cannot_be_fitted_is_named():
    data = pd.DataFrame({"y": LINEAR.simulate(range(60), rng=8)["y"].values[0]})
    idle = eg.StateSpace(AUTOREGRESSION, {"y": "Normal(x + 2, 0.7)"}, {"idle": 1.0})
    for method in (None, "if2"):
        with pytest.warns(eg.AccuracyWarning, match="do not determine 'idle':"):
            assert idle.fit(data, ["sigma", "idle"], method=method, rng=1).params[
                "stderr"
            ].isna().tolist() == [False, True]
    with pytest.raises(ValueError, match="no parameter 'sigm' to fit. Did you mean 'sigma'"):
        LINEAR.fit(data, ["sigm"])
    with pytest.raises(ValueError, match="'rho' starts at 0.8, outside"):
        LINEAR.fit(data, ["rho"], bounds={"rho": (0, 0.5)})
