"""Published posteriors, with default settings."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import ergode as eg


def schools(mu, tau, z, theta, y, sigma):
    return eg.Normal(theta, sigma).logpdf(y).sum() - z @ z / 2 - mu**2 / 50 - np.log1p((tau / 5) ** 2)


def kidiq(beta, sigma, kid_score, mom_iq):
    return eg.Normal(beta[0] + beta[1] * mom_iq, sigma).logpdf(kid_score).sum() - np.log1p((sigma / 2.5) ** 2)


def autoregression(alpha, beta, sigma, y, K, T):
    mean = alpha + sum(beta[k] * y[K - k - 1 : T - k - 1] for k in range(K))
    prior = -(alpha**2 + beta @ beta) / 200 - np.log1p((sigma / 2.5) ** 2)
    return prior + eg.Normal(mean, sigma).logpdf(y[K:]).sum()


def garch(mu, alpha0, alpha1, beta1, y, sigma1):
    if alpha1 + beta1 >= 1:
        return -np.inf
    variance, total = sigma1**2, 0.0
    for value in y:
        total -= (np.log(variance) + (value - mu) ** 2 / variance) / 2
        variance = alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance
    return total


POSITIVE = (0, None)
MODELS = {
    "eight_schools": (
        schools,
        {"mu": 0, "tau": 1, "z": np.zeros(8)},
        {"tau": POSITIVE},
        {"theta": "mu + tau*z"},
    ),
    "kidiq": (kidiq, {"beta": [0, 0], "sigma": 1}, {"sigma": POSITIVE}, None),
    "arK": (autoregression, {"alpha": 0, "beta": np.zeros(5), "sigma": 1}, {"sigma": POSITIVE}, None),
    "garch": (
        garch,
        {"mu": 0, "alpha0": 1, "alpha1": 0.3, "beta1": 0.3},
        {"alpha0": POSITIVE, "alpha1": (0, 1), "beta1": (0, 1)},
        None,
    ),
}


def reference_for(shared_data, name):
    table = pd.read_csv(shared_data / "posteriors" / f"{name}.reference.csv", index_col="parameter")
    return table.set_axis(table.index.str.replace(r"\[(\d+)\]", lambda m: f"[{int(m[1]) - 1}]", regex=True))


@pytest.mark.parametrize(
    ("name", "method"), [*((name, "metropolis") for name in MODELS), ("eight_schools", "nuts")]
)
def test_posteriordb(shared_data, name, method):
    density, start, bounds, let = MODELS[name]
    data = json.loads((shared_data / "posteriors" / f"{name}.data.json").read_text())
    result = eg.sample(density, start, data=data, bounds=bounds, let=let, method=method, rng=1)
    reference = reference_for(shared_data, name)
    found = eg.diagnostics.summary(result).loc[reference.index]
    assert result.attrs["tier"] == "lanes"
    assert (
        abs(found["mean"] - reference["mean"]) < 4.5 * np.hypot(found.mcse_mean, reference.mcse_mean)
    ).all()
    np.testing.assert_allclose(found.sd, reference.sd, rtol=0.07)
    assert found.r_hat.max() < 1.01
    assert found[["ess_bulk", "ess_tail"]].min(axis=None) > 2000


@pytest.mark.parametrize("step", [eg.Slice, eg.Metropolis])
def test_pumps(shared_data, step):
    conditionals = {
        "theta": "Gamma(alpha + failures, beta + time)",
        "beta": lambda alpha, theta: eg.Gamma(0.1 + 10 * alpha, 1 + theta.sum()),
        "alpha": step(
            lambda alpha, beta, theta: eg.Gamma(alpha, beta).logpdf(theta).sum() - alpha, bounds=POSITIVE
        ),
    }
    data = pd.read_csv(shared_data / "posteriors" / "pumps.csv")
    result = eg.gibbs(conditionals, {"theta": np.ones(10), "alpha": 1, "beta": 1}, data=data, rng=1)
    reference = reference_for(shared_data, "pumps")
    found = eg.diagnostics.summary(result).loc[reference.index]
    assert (abs(found["mean"] - reference.quadrature_mean) < 4.5 * found.mcse_mean).all()
    np.testing.assert_allclose(found.sd, reference.quadrature_sd, rtol=0.06)


def change_point(k, early, late, y):
    return eg.Poisson(np.where(np.arange(len(y)) < k, early, late)).logpdf(y).sum() - early - late


def coal_by_gibbs(step, start, y):
    conditionals = {
        "early": lambda k, y: eg.Gamma(1 + y[:k].sum(), 1 + k),
        "late": "Gamma(1 + sum(y) - before[k], 1 + len(y) - k)",
        "k": step,
    }
    return eg.gibbs(conditionals, start, data={"y": y, "before": np.append(0, y.cumsum())}, rng=1)


def logits(early, late, before):
    return eg.Categorical(logits=before * np.log(early / late) - np.arange(len(before)) * (early - late))


@pytest.mark.parametrize(
    "step",
    [
        logits,
        eg.Tabulated(change_point, values=range(113)),
        eg.Slice(change_point, (0, 112), discrete=True),
        None,
    ],
)
def test_coal_mining_change_point(shared_data, step):
    y = pd.read_csv(shared_data / "series" / "coal_yearly.csv")["disasters"].to_numpy()
    start, bounds = {"early": 1, "late": 1, "k": 56}, {"early": POSITIVE, "late": POSITIVE, "k": (0, 112)}
    if step is None:
        result = eg.sample(change_point, start, data={"y": y}, bounds=bounds, discrete=["k"], rng=1)
    else:
        result = coal_by_gibbs(step, start, y)
    k, before = np.arange(113), np.append(0, y.cumsum())
    sides = ((1 + before, 1 + k), (1 + y.sum() - before, 113 - k))
    exact = special.softmax(sum(special.gammaln(shape) - shape * np.log(rate) for shape, rate in sides))
    found = eg.diagnostics.summary(result)
    for name, mean in (("k", exact @ k), ("early", exact @ ((1 + before) / (1 + k)))):
        assert abs(found["mean"][name] - mean) < 4.5 * found.mcse_mean[name]
    drawn = result["posterior"]["k"].values.ravel()
    gap = abs(np.bincount(drawn, minlength=113).cumsum() / len(drawn) - exact.cumsum()).max()
    assert gap < stats.kstwobign.isf(1e-4) / found.ess_bulk["k"] ** 0.5
