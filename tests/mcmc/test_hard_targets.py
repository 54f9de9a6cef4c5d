"""Textbook targets at demanding parameters, under the default settings, against closed forms."""

import numpy as np
import pytest
from scipy import special, stats

import ergode as eg
from ergode.mcmc import descent


def miss(values, exact):
    """In standard errors."""
    row = eg.diagnostics.summary(np.asarray(values, float)).iloc[0]
    return abs(row["mean"] - exact) / row.mcse_mean


def spike_and_slab(x):
    return np.logaddexp(-x @ x / 2, -x @ x / 2e-4 - len(x) * np.log(0.01))


@pytest.mark.parametrize("start", [0.0, 1.0], ids=["in the spike", "in the slab"])
def test_a_spike_on_its_slab_gets_half_of_the_draws(start):
    def squares(**options):
        return eg.sample(spike_and_slab, {"x": np.full(5, start)}, rng=1, **options)["posterior"]["x"] ** 2

    assert miss(squares().mean("x_dim_0"), 0.50005) < 4.5
    if start:
        assert miss(squares(method="metropolis").mean("x_dim_0"), 0.50005) > 20


def test_a_thin_ring_is_not_taken_for_many_modes():
    x = eg.sample("-(sqrt(x^2 + y^2) - 1)^2/2e-6", {"x": 1, "y": 0}, rng=1)["posterior"]["x"]
    assert miss(x, 0) < 4.5 and miss(x * x, 0.5) < 4.5 < miss(x, 0.5)


def test_a_centred_hierarchy_gets_its_neck():
    def density(tau, a, y):
        return eg.Normal(0, tau).logpdf(a).sum() - np.sum((y - a) ** 2) / 2 - tau

    y, grid = np.random.default_rng(1).normal(0, 2.69**0.5, 25), np.linspace(0, 6, 6001)
    weights = np.exp(-grid - 12.5 * np.log1p(grid**2) - y @ y / 2 / (1 + grid**2))
    result = eg.sample(
        density, {"tau": 1, "a": np.zeros(25)}, data={"y": y}, bounds={"tau": (0, None)}, rng=1
    )
    neck = result["posterior"]["tau"] < 0.2
    assert miss(neck, np.average(grid < 0.2, weights=weights)) < 4.5 < miss(neck, 0)


def test_dozens_of_wells_get_their_weights():
    grid = np.linspace(-2, 2, 4001)
    exact = np.average(grid, weights=np.exp(0.3 * grid - 30 * (grid**2 - 1) ** 2))
    means = eg.sample("sum(0.3*x - 30*(x^2 - 1)^2)", {"x": np.ones(6)}, rng=1)["posterior"]["x"]
    assert miss(means.mean("x_dim_0"), exact) < 4.5 < miss(means.mean("x_dim_0"), 0)


def test_a_cold_magnet_points_both_ways():
    def magnet(coupling):
        options = {"bounds": {"z": (0, 1)}, "discrete": "z", "data": {"coupling": coupling}}
        return eg.sample("coupling*sum(2*z - 1)^2 + 0.1*sum(z)", {"z": np.zeros(6)}, rng=1, **options)

    up = magnet(1.0)["posterior"]["z"][..., 0]
    assert miss(up, special.expit(0.6)) < 4.5 < miss(up, 0.5)
    assert magnet(0.02).attrs["method"] == "metropolis"


def test_each_entry_finds_its_own_spike():
    def prior(x):
        return np.sum(np.logaddexp(-x * x / 2, np.log(300) - (300 * x) ** 2 / 2))

    result = eg.sample(prior, {"x": np.ones(6)}, rng=1)
    squares = (result["posterior"]["x"] ** 2).mean("x_dim_0")
    assert miss(squares, 0.5) < 4.5 < miss(squares, 0.6)
    longer = eg.sample(prior, result, draws=1000)["posterior"]["x"][:, -1000:]
    assert miss((longer**2).mean("x_dim_0"), 0.5) < 4.5


SEPARATED = {"x": [-2, -1, -0.5, 0.5, 1, 2], "y": [0, 0, 0, 1, 1, 1]}


@pytest.mark.parametrize(
    "term",
    ["y*b*x - log(1 + exp(b*x))", "y*log(expit(b*x)) + (1 - y)*log(1 - expit(b*x))"],
    ids=["softplus", "probabilities"],
)
def test_separated_data_leave_the_tail_of_the_prior(term):
    with pytest.raises(eg.SimulationError, match="improper"):
        eg.sample(f"sum({term})", {"b": 0}, data=SEPARATED, rng=1)
    slopes = eg.sample(f"sum({term}) - (b/1000)^2/2", {"b": 0}, data=SEPARATED, rng=1)["posterior"]["b"]
    grid = np.linspace(-20, 8000, 80_001)
    weights = special.expit(np.outer(grid, np.abs(SEPARATED["x"]))).prod(axis=1) * stats.norm.pdf(grid / 1000)
    assert miss(slopes, np.average(grid, weights=weights)) < 4.5 < miss(slopes, 709 / 4)


def test_mass_that_rounds_to_a_bound_is_reported():
    def beta(shape):
        return eg.sample("logpdf(Beta(a, a), x)", {"x": 0.5}, data={"a": shape}, bounds={"x": (0, 1)}, rng=1)

    assert miss(beta(0.3)["posterior"]["x"], 0.5) < 4.5
    with pytest.warns(eg.AccuracyWarning, match="agree with its bound 1"):
        beta(0.05)


def test_the_evidence_includes_a_spike_that_the_particles_miss():
    prior = {"x": eg.Uniform(-8, 12)}
    result = eg.sample(spike_and_slab, {"x": np.ones(5)}, prior=prior, method="smc", rng=1)
    exact, error = np.log(2 * (2 * np.pi) ** 2.5 / 20**5), result.attrs["log_evidence_stderr"]
    assert abs(result.attrs["log_evidence"] - exact) < 4.5 * error < np.log(2) / 5
    assert result["posterior"]["x"].shape == (4, 2000, 5)
    assert miss((result["posterior"]["x"] ** 2).mean("x_dim_0"), 0.50005) < 4.5


def test_the_evidence_for_a_datum_far_in_the_tail_of_the_prior():
    prior = {"x": eg.StudentT(1, 0, 1)}
    attrs = eg.sample("logpdf(Normal(x, 1), 1000)", {"x": 0}, prior=prior, method="smc", rng=1).attrs
    assert abs(attrs["log_evidence"] - stats.cauchy.logpdf(1000)) < 4.5 * attrs["log_evidence_stderr"] < 0.05


@pytest.mark.parametrize("step", [eg.Slice, eg.Metropolis])
def test_gibbs_steps_leap_between_the_modes_of_a_conditional(step):
    wells = step("log(0.3*exp(-(x - 10)^2) + 0.7*exp(-(x + 10)^2))", (-30, 30))
    right = eg.gibbs({"x": wells}, {"x": 10}, rng=1)["posterior"]["x"] > 0
    assert miss(right, 0.3) < 4.5 < miss(right, 0.5)


@pytest.mark.parametrize("step", [eg.Slice, eg.Metropolis])
def test_a_gibbs_step_keeps_to_one_copy_of_an_angle(step):
    angle = eg.gibbs({"x": step("100*cos(x - 1)")}, {"x": 1}, rng=1)["posterior"]["x"]
    assert miss(angle, 1) < 4.5 and abs(angle - 1).max() < np.pi


@pytest.mark.parametrize(("size", "high"), [("x", np.inf), ("(1/x)", 1.0)])
def test_a_gibbs_step_keeps_away_from_a_dispersion_that_is_all_rounding(size, high):
    counts = np.random.default_rng(0).negative_binomial(2, 0.4, 100)
    level = "sum(lgamma(k + r) - lgamma(r) + r*log(r/(r + 3)) - k*log(r + 3)) - 2*log(1 + x)"
    step = eg.Metropolis(level.replace("r", size), (0, high))
    draws = eg.gibbs({"x": step}, {"x": 0.5}, data={"k": counts}, rng=1)["posterior"]["x"]
    grid = np.linspace(0.01, min(high, 40), 4000)
    sizes = grid if size == "x" else 1 / grid
    logs = stats.nbinom.logpmf(counts[:, None], sizes, sizes / (sizes + 3)).sum(axis=0) - 2 * np.log1p(grid)
    assert miss(draws, np.average(grid, weights=np.exp(logs - logs.max()))) < 4.5


def test_a_slow_gibbs_sampler_thins_and_goes_on():
    pair = {"x": "Normal(0.999*y, sqrt(1 - 0.999^2))", "y": "Normal(0.999*x, sqrt(1 - 0.999^2))"}
    result = eg.gibbs(pair, {"x": 0, "y": 0}, rng=1)
    assert result.attrs["thin"] > 1 and miss(result["posterior"]["x"] ** 2, 1) < 4.5
    assert miss(result["posterior"]["x"] ** 2, 1.25) > 4.5


@pytest.mark.parametrize(
    ("energy", "best"),
    [
        ("100*(y - x^2)^2 + (1 - x)^2", (1, 1)),
        ("sum((x + y*year - (year/2 - 997))^2)", (-997, 0.5)),
        ("(1e8*x - 3)^2 + (y/1e8 - 3)^2", (3e-8, 3e8)),
    ],
    ids=["Rosenbrock", "a line through years", "unlike scales"],
)
def test_annealing_reaches_the_bottom_of_a_valley(energy, best, monkeypatch):
    def found():
        result = eg.anneal(energy, {"x": -1, "y": -1}, data={"year": np.arange(1990, 2021)}, rng=1)
        return result["x"].item(), result["y"].item()

    assert found() == pytest.approx(best, rel=1e-6, abs=0)
    monkeypatch.setattr(descent, "descended", lambda _chains, state, _temperature: state)
    monkeypatch.setattr("ergode.api.annealing.warn", lambda _: None)
    assert found() != pytest.approx(best, rel=1e-4, abs=0)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_summary_holds_on_any_scale(scale):
    draws = np.random.default_rng(0).normal(size=(4, 100))
    scaled, plain = (eg.diagnostics.summary(each)[["sd", "mcse_mean"]] for each in (scale * draws, draws))
    assert scaled.values / scale == pytest.approx(plain.values)


def test_annealing_may_end_on_a_bound():
    result = eg.anneal("x + (y - 1)^2", {"x": 1, "y": 3}, bounds={"x": (0, None)}, rng=1)
    assert 0 <= result["energy"] < 1e-9
