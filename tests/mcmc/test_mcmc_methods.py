"""Every step leaves a skewed target unchanged, and each method finds known answers."""

import math

import numpy as np
import pytest
from scipy import integrate, stats

import ergode as eg

POSITIVE = (0, None)
MIXTURE = eg.Mixture([0.1, 0.6, 0.3], [eg.Normal(-1, 0.4), eg.Normal(2, 8), eg.Normal(-4, 3)])
EXACT = stats.gamma(3).rvs(20_000, random_state=0)
STARTS = [{"x": value} for value in EXACT]
ONE_STEP = {"draws": 1, "warmup": 0, "rng": 1}


def gamma(x):
    return 2 * np.log(x) - x


def assert_mean(result, name, exact):
    row = eg.diagnostics.summary(result).loc[name]
    assert abs(row["mean"] - exact) < 4.5 * row.mcse_mean


def assert_law(result, name, cdf):
    gap = stats.kstest(result["posterior"][name].values.ravel(), cdf).statistic
    assert gap < stats.kstwobign.isf(1e-4) / eg.diagnostics.effective_size(result)[name] ** 0.5


def by_sample(**options):
    return lambda density: eg.sample(density, STARTS, bounds={"x": POSITIVE}, **options, **ONE_STEP)


def by_gibbs(step, bounds=POSITIVE, **options):
    return lambda density: eg.gibbs({"x": step(density, bounds, **options)}, STARTS, **ONE_STEP)


STEPS = {
    "walks and pulls": by_sample(thin=8),
    "slice": by_sample(method="slice"),
    "nuts": by_sample(method="nuts"),
    "hastings": by_sample(proposal={"x": "LogNormal(log(x), 1)"}),
    "gibbs slice": by_gibbs(eg.Slice),
    "gibbs walk": by_gibbs(eg.Metropolis),
    "gibbs hastings": by_gibbs(eg.Metropolis, proposal=lambda x: eg.Exponential(1 / x)),
    "coarse table": by_gibbs(eg.Tabulated, (0, 40), cells=10),
}


@pytest.mark.filterwarnings("ignore::ergode.errors.AccuracyWarning")
@pytest.mark.parametrize("name", STEPS)
def test_exact_draws_stay_exact(name):
    moved = STEPS[name](gamma)["posterior"]["x"].values.ravel()
    assert np.mean(~np.isclose(moved, EXACT)) > 0.3
    assert stats.kstest(moved, stats.gamma(3).cdf).pvalue > 1e-4


@pytest.mark.filterwarnings("ignore::ergode.errors.AccuracyWarning")
def test_the_invariance_test_notices_a_missing_hastings_term():
    moved = STEPS["hastings"](lambda x: np.log(x) - x)["posterior"]["x"].values.ravel()
    assert stats.kstest(moved, stats.gamma(3).cdf).pvalue < 1e-9


@pytest.mark.parametrize(
    "options", [{}, {"method": "tempering"}, {"proposal": {"x": "LogNormal(log(x), 1)"}}], ids=str
)
def test_tuned_chains_keep_a_skewed_law(options):
    result = eg.sample(gamma, {"x": 1}, bounds={"x": POSITIVE}, draws=20_000, rng=1, **options)
    assert_mean(result, "x", 3)
    assert_law(result, "x", stats.gamma(3).cdf)


@pytest.mark.parametrize("method", ["metropolis", "nuts"])
def test_each_kind_of_bound_gets_its_jacobian(method):
    def density(p, x):
        return eg.Beta(2, 5).logpdf((p - 1) / 2).sum() + gamma(4 - x)

    result = eg.sample(
        density, {"p": [2, 2], "x": 0}, bounds={"p": (1, 3), "x": (None, 4)}, method=method, rng=1
    )
    assert_mean(result, "p[1]", 1 + 4 / 7)
    assert_mean(result, "x", 1)


def test_poor_starts_wild_scales_and_a_thin_ridge():
    def density(a, b, c):
        return -(((a - 1e6) / 1e-3) ** 2 + ((b / 1e5 - c * 1e4) / 1e-3) ** 2 + (b / 1e5) ** 2) / 2

    result = eg.sample(density, {"a": 0, "b": 5, "c": 5}, rng=1)
    np.testing.assert_allclose(eg.diagnostics.summary(result).sd, [1e-3, 1e5, 1e-4], rtol=0.03)
    assert_mean(result, "a", 1e6)


def test_tempering_weighs_modes_that_are_far_apart():
    def density(x):
        return np.logaddexp(-np.sum((x - 10) ** 2) / 0.02, math.log(3) - np.sum((x + 10) ** 2) / 0.02)

    assert_mean(eg.sample(density, {"x": [10, 10]}, method="tempering", rng=1), "x[0]", -5)


def test_smc_gives_the_posterior_and_the_evidence():
    prior = {"x": eg.Exponential(1)}
    result = eg.sample("logpdf(Poisson(x), 5)", {"x": 1}, prior=prior, method="smc", chains=12, rng=1)
    assert abs(result.attrs["log_evidence"] + math.log(64)) < 5 * result.attrs["log_evidence_stderr"] < 0.1
    assert_law(result, "x", stats.gamma(6, scale=1 / 2).cdf)
    assert_mean(eg.sample("logpdf(Poisson(x), 5)", {"x": 1}, prior=prior, rng=1), "x", 3)


def test_a_noisy_density_is_called_once_for_each_point():
    seen = []

    def estimate(x, rng):
        seen.append(x)
        return 2 * math.log(x) - x + rng.normal() * (0.5 + x / 10) - (0.5 + x / 10) ** 2 / 2

    result = eg.sample(estimate, {"x": 1}, bounds={"x": POSITIVE}, draws=3000, rng=1)
    assert_mean(result, "x", 3)
    assert len(set(seen)) == len(seen) - 3  # The four chains share their start.


def test_a_discrete_proposal_that_is_not_symmetric():
    result = eg.sample("logpdf(Poisson(4), k)", {"k": 0}, proposal={"k": "Poisson(k/2 + 3)"}, rng=1)
    assert result["posterior"]["k"].dtype == np.int64
    assert_mean(result, "k", 4)


@pytest.mark.filterwarnings("ignore::ergode.errors.SpeedWarning")
def test_a_density_in_the_interpreter_and_nuts_with_its_gradient():
    def density(x):
        return stats.gumbel_r.logpdf(x)

    assert_mean(eg.sample(density, {"x": 0}, draws=400, rng=1), "x", np.euler_gamma)
    with pytest.raises(eg.ModelError, match="needs gradient"):
        eg.sample(density, {"x": 0}, method="nuts")
    result = eg.sample("-x - exp(-x)", {"x": 0}, method="nuts", gradient={"x": "exp(-x) - 1"}, rng=1)
    assert_mean(result, "x", np.euler_gamma)
    assert result["sample_stats"]["acceptance_rate"].mean() > 0.75


def test_the_truncated_mixture_by_gibbs_and_by_hastings():
    cdf = eg.Truncated(MIXTURE, -10, 10).cdf
    conditionals = {
        "x": eg.Tabulated(lambda x: MIXTURE.logpdf(x), (-10, 10)),
        "y": eg.Truncated(eg.Normal(0, 5), -10, 10),
    }
    result = eg.gibbs(conditionals, {"x": 0, "y": 0}, rng=1)
    assert_law(result, "x", cdf)
    assert_law(result, "y", stats.truncnorm(-2, 2, scale=5).cdf)
    options = {"bounds": {"x": (-10, 10)}, "proposal": {"x": "Normal(x/2, 5)"}}
    assert_law(eg.sample(lambda x: MIXTURE.logpdf(x), {"x": 0}, rng=1, **options), "x", cdf)


@pytest.mark.parametrize("scan", ["fixed", "random"])
def test_gibbs_keeps_a_correlation(scan):
    conditionals = {"x": "Normal(0.9*y, sqrt(0.19))", "y": "0.9*x + Normal(0, sqrt(0.19))"}
    result = eg.gibbs(conditionals, {"x": 50, "y": -50}, let={"xy": "x*y"}, scan=scan, rng=1)
    assert_mean(result, "xy", 0.9)


def test_two_fair_bits():
    result = eg.gibbs({"a": eg.Bernoulli(0.5), "b": "Bernoulli(0.5)"}, {"a": 0, "b": 0}, rng=1)["posterior"]
    assert stats.chisquare(np.bincount((2 * result["a"] + result["b"]).values.ravel())).pvalue > 1e-4


def test_gibbs_with_a_label_for_each_datum():
    y = np.random.default_rng(0).normal(np.repeat([0, 2.5], [120, 80]))

    def labels(mu):
        return eg.Categorical(logits=np.stack([-(y**2) / 2, -((y - mu) ** 2) / 2], axis=-1))

    conditionals = {"z": labels, "mu": lambda z: eg.Normal(z @ y / (1 + z.sum()), (1 + z.sum()) ** -0.5)}
    result = eg.gibbs(conditionals, {"z": np.zeros(200), "mu": 1}, rng=1)
    grid = np.linspace(1, 4, 601)
    weights = np.exp(np.logaddexp(-(y**2) / 2, -((y - grid[:, None]) ** 2) / 2).sum(axis=1) - grid**2 / 2)
    assert_mean(
        result["posterior"]["mu"], "mu", integrate.trapezoid(weights * grid) / integrate.trapezoid(weights)
    )


def test_annealing_finds_the_icosahedron_of_thirteen_atoms():
    first, second = np.triu_indices(13, 1)

    def energy(atoms):
        inverse = np.sum((atoms[first] - atoms[second]) ** 2, axis=1) ** -3
        return 4 * np.sum(inverse * inverse - inverse)

    start = {"atoms": np.random.default_rng(0).uniform(-1.5, 1.5, (13, 3))}
    result = eg.anneal(energy, start, bounds={"atoms": (-2, 2)}, rng=1)
    assert result["energy"] == pytest.approx(-44.326801, abs=1e-6)
    assert energy(result["atoms"].values) == pytest.approx(result["energy"].item())


@pytest.mark.parametrize("options", [{"discrete": ["k"]}, {"proposal": {"k": "Poisson(k + 1)"}}], ids=str)
def test_annealing_on_whole_numbers_climbs_out_of_local_minima(options):
    result = eg.anneal("(k - 70)^2/100 + 5*(k % 7 > 0)", {"k": 7}, bounds={"k": (0, 200)}, rng=1, **options)
    assert (result["k"], result["energy"]) == (70, 0)
