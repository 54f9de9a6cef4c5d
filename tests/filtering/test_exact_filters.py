"""The Kalman filter against one big normal law, and hidden chains against a sum over every path."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, sparse, special, stats

import ergode as eg

WALK = eg.StateSpace(eg.DiscreteProcess({"x": eg.Normal(0, 1)}, {"x": "Normal(x, 1)"}), {"y": "Normal(x, 1)"})


def test_known_answers_with_a_gap_and_an_outlier():
    result = WALK.filter({"y": [np.nan, 1]})
    assert result.attrs["method"] == "kalman"
    assert result["log_likelihood"] == pytest.approx(-1.634911, abs=1e-6)
    assert (result["x_mean"][-1], result["x_sd"][-1] ** 2) == pytest.approx((2 / 3, 2 / 3))
    assert WALK.log_likelihood({"y": [60]}) == pytest.approx(-901.27, abs=5e-3)


def test_nile(shared_data):
    flow = pd.read_csv(shared_data / "series" / "nile.csv", index_col=0).iloc[:, 0]
    fit = eg.models.local_level().fit(flow)
    np.testing.assert_allclose(fit.params["estimate"], [1469.18, 15098.52], rtol=1e-4)
    assert fit.model.filter(flow)["row_log_likelihood"][1:].sum() == pytest.approx(-632.5456, abs=1e-4)
    xr.testing.assert_allclose(
        fit.model.forecast(flow, [1971, 1980]).drop_vars("time"),
        fit.model.forecast(flow, [100, 109]).drop_vars("time"),
    )


def conditioned(mean, covariance, slopes, noise, y):
    """The law of a normal vector given `slopes @ x + noise`, and the log density of that."""
    known = ~np.isnan(y)
    slopes, y = slopes[known], y[known]
    variance = slopes @ covariance @ slopes.T + noise[np.ix_(known, known)]
    gain = linalg.solve(variance, slopes @ covariance).T
    spread = np.diag(covariance - gain @ slopes @ covariance)
    density = stats.multivariate_normal(slopes @ mean, variance).logpdf(y)
    return mean + gain @ (y - slopes @ mean), np.sqrt(np.maximum(spread, 0)), density


@pytest.mark.parametrize(("size", "series", "rank"), [(1, 1, 1), (3, 2, 3), (3, 3, 1)])
def test_matrices_against_the_joint_law(size, series, rank):
    generator, rows = np.random.default_rng(size + series), 7
    move, slopes, mean = (
        generator.normal(size=shape) * 0.6 for shape in ((size, size), (series, size), size)
    )
    roots = (generator.normal(size=shape) for shape in ((size, rank), (series, series), (size, rank)))
    spread, noise, first = (root @ root.T for root in roots)
    y = generator.normal(size=(rows, series))
    y[2, 0] = y[4] = y[-2:] = np.nan
    powers = np.block(
        [[np.linalg.matrix_power(move, abs(i - j)) * (i >= j) for j in range(rows)] for i in range(rows)]
    )
    joint = powers[:, :size] @ mean, powers @ linalg.block_diag(first, *[spread] * (rows - 1)) @ powers.T
    means, sds, density = conditioned(
        *joint, np.kron(np.eye(rows), slopes), np.kron(np.eye(rows), noise), y.ravel()
    )
    model = eg.models.linear_gaussian(move, slopes, spread, noise, mean, first)
    data, name = pd.DataFrame(y, columns=model.observed), model.hidden.variables[0]
    smooth, ahead = model.smooth(data), model.forecast(data[:-2], rows - 1)
    assert smooth["log_likelihood"] == pytest.approx(density)
    np.testing.assert_allclose(smooth[f"{name}_mean"], means[::size], atol=1e-7)
    np.testing.assert_allclose(smooth[f"{name}_sd"], sds[::size], atol=1e-6)
    assert ahead[f"{name}_sd"] == pytest.approx(sds[-size])
    variance = slopes @ (joint[1][-size:, -size:]) @ slopes.T + noise
    assert model.forecast(data[:1] * np.nan, rows - 1)[f"{model.observed[0]}_sd"] ** 2 == pytest.approx(
        variance[0, 0]
    )


@pytest.mark.parametrize("kappa", [0.7, 4000.0])
def test_a_diffusion_at_irregular_times(kappa):
    times, y = np.array([0.3, 0.35, 2, 2.5, 40]), np.array([1, 0.2, np.nan, -1, 3.0])
    process = eg.models.ornstein_uhlenbeck(kappa, 2.0, (2 * kappa) ** 0.5, start=eg.Normal(2, 1))
    covariance = np.exp(-kappa * abs(times - times[:, None]))
    means, sds, density = conditioned(np.full(5, 2.0), covariance, np.eye(5), np.eye(5) / 4, y)
    result = eg.StateSpace(process, {"y": "x + 0.5*Normal(0, 1)"}).smooth(pd.Series(y, times))
    assert result["log_likelihood"] == pytest.approx(density)
    np.testing.assert_allclose([result["x_mean"], result["x_sd"]], [means, sds])


def test_a_very_wide_start_loses_no_accuracy_in_smoothing():
    y, times = np.array([np.nan, 1.0, 2.5, 2.9, 4.4]), np.arange(5.0)
    line = eg.DiscreteProcess({"x": eg.Normal(0, 1e4), "slope": eg.Normal(0, 1e4)}, {"x": "x + slope"})
    result = eg.StateSpace(line, {"y": "Normal(x, 1)"}).smooth({"y": y})
    np.testing.assert_allclose(
        result["x_mean"], np.polyval(np.polyfit(times[1:], y[1:], 1), times), rtol=1e-5
    )
    np.testing.assert_allclose(result["slope_sd"], 5**-0.5, rtol=1e-5)


@pytest.mark.parametrize(
    ("step", "observe"),
    [
        ("Normal(floor(x), 1)", "Normal(x, 1)"),
        ("Normal(x if x > 0 else 0, 1)", "Normal(x, 1)"),
        ("x + Normal(0, 1)*Normal(0, 1)", "Normal(x, 1)"),
        ("Normal(x, 1)", "Normal(0, 1 + abs(x))"),
        ("Normal(x, 1)", "StudentT(3, x, 1)"),
    ],
)
def test_what_is_not_linear_is_not_taken_for_it(step, observe):
    model = eg.StateSpace(eg.DiscreteProcess({"x": 0.5}, {"x": step}), {"y": observe})
    with pytest.raises(ValueError, match="no exact filter, since"):
        model.filter({"y": [0.0]}, method="exact")


def every_path(start, matrices, densities):
    """The log-likelihood, the smoothed laws and the best path, from log densities `(row, state)`."""
    rows, size = densities.shape
    paths = np.array(list(itertools.product(range(size), repeat=rows)))
    with np.errstate(divide="ignore"):
        moves = sum(np.log(matrices[row][paths[:, row], paths[:, row + 1]]) for row in range(rows - 1))
        scores = np.log(start)[paths[:, 0]] + moves + densities[np.arange(rows), paths].sum(axis=1)
    total = special.logsumexp(scores)
    laws = [np.bincount(column, np.exp(scores - total), size) for column in paths.T]
    return total, np.array(laws), paths[scores.argmax()]


def check_chain(model, data, start, matrices, densities):
    total, laws, best = every_path(start, matrices, np.nan_to_num(densities))
    smooth = model.smooth(data)
    assert (smooth["log_likelihood"], model.log_likelihood(data)) == pytest.approx((total, total))
    np.testing.assert_allclose(smooth["probability"], laws, atol=1e-10)
    np.testing.assert_allclose(model.filter(data)["probability"][-1], laws[-1], atol=1e-10)
    assert smooth["most_likely"].values.tolist() == best.tolist()


@given(st.integers(0, 10_000), st.sampled_from([0.01, 1.0]), st.booleans(), st.booleans())
def test_chains_with_any_zeros_and_odds(seed, sd, has_zeros, is_sparse):
    generator, mu = np.random.default_rng(seed), np.array([-1.0, 0.2, 1.5])
    matrix = generator.random((3, 3)) * (generator.random((3, 3)) > 0.6 * has_zeros) + np.eye(3) / 10
    matrix, y = matrix / matrix.sum(axis=1, keepdims=True), generator.normal(size=6)
    y[3], start = np.nan, np.array([0.7, 0.3, 0.0])
    chain = eg.MarkovChain(sparse.csr_array(matrix) if is_sparse else matrix, start=start)
    model = eg.StateSpace(chain, {"y": "Normal(mu[state], sd)"}, {"mu": mu, "sd": sd})
    check_chain(model, {"y": y}, start, [matrix] * 5, stats.norm(mu, sd).logpdf(y[:, None]))


@pytest.mark.parametrize("times", [[0.4, 0.5, 2.0, 2.1, 9.0], [1, 2, 3, 4, 5]])
def test_a_continuous_chain_with_two_series_and_a_covariate(times):
    rates = np.array([[-1, 0.7, 0.3], [0.2, -0.2, 0], [0, 2, -2.0]])
    observe = {"n": "Poisson(size*(1 + state))", "y": lambda state, t: eg.Normal(state * t, 2)}
    model = eg.StateSpace(eg.ContinuousChain(rates, list("abc")), observe, covariates=["size"])
    data = pd.DataFrame(
        {"n": [0, 3, np.nan, 1, 7], "y": [1, np.nan, 2, 4, 9], "size": [1, 2, 1, 1, 3]}, index=times
    )
    n, y, size, time = (np.array(each)[:, None] for each in (data["n"], data["y"], data["size"], times))
    parts = stats.poisson(size * np.arange(1, 4)).logpmf(n), stats.norm(time * np.arange(3), 2).logpdf(y)
    matrices = [linalg.expm(rates * gap) for gap in np.diff(times)]
    check_chain(model, data, linalg.expm(rates * times[0])[0], matrices, np.nansum(parts, axis=0))


def test_a_chain_of_many_states():
    generator, mu = np.random.default_rng(0), np.linspace(-3, 3, 37)
    matrix, y = generator.dirichlet(np.ones(37), 37), generator.normal(size=3)
    model = eg.models.gaussian_hmm(matrix, mu)
    check_chain(model, y, np.full(37, 1 / 37), [matrix] * 2, stats.norm(mu).logpdf(y[:, None]))


def test_a_state_returns_from_beyond_underflow():
    model = eg.models.gaussian_hmm([[0.99, 0.01], [0, 1]], [0, 5.0], start=0)
    y = np.repeat([5.0, 0.0], [100, 300])
    assert model.log_likelihood(y) == pytest.approx(stats.norm.logpdf(y).sum() + 399 * np.log(0.99), abs=1e-5)


def test_long_series_give_the_same_bits_on_any_threads_and_in_parts():
    model = eg.models.gaussian_hmm([[0.9, 0.1], [0.3, 0.7]], [0, 2.0], [1, 0.5])
    y = model.simulate(range(300_000), rng=1)["y"].values[0]
    xr.testing.assert_identical(model.smooth(y, threads=1), model.smooth(y, threads=3))
    for each in (model, WALK):
        whole, later = each.filter(y[:50]), each.filter(y[20:50], after=each.filter(y[:20]))
        xr.testing.assert_allclose(whole.isel(time=-1, drop=True), later.isel(time=-1, drop=True))


def test_a_chain_forecasts_its_mixture():
    model = eg.models.gaussian_hmm([[0.9, 0.1], [0.3, 0.7]], [0, 4.0], [1, 0.5], states=["calm", "wild"])
    result = model.forecast([4.0], 500, level=0.9, quantiles=[0.5]).isel(time=0)
    law = eg.Mixture([0.75, 0.25], [eg.Normal(0, 1), eg.Normal(4, 0.5)])
    assert result["probability"].sel(state="calm") == pytest.approx(0.75)
    assert (result["y_mean"], result["y_sd"] ** 2) == pytest.approx((law.mean(), law.var()))
    ends = [float(result[name].squeeze()) for name in ("y_low", "y_quantile", "y_high")]
    np.testing.assert_allclose(law.cdf(ends), [0.05, 0.5, 0.95])
    counts = eg.StateSpace(model.hidden, {"n": "Poisson(30 + 0*state)"}).forecast([1], 3)
    assert [counts["n_low"], counts["n_high"]] == stats.poisson(30).ppf([0.025, 0.975]).tolist()


def test_impossible_rows_and_bad_models_are_named():
    chain = eg.MarkovChain([[0.5, 0.5], [0.5, 0.5]])
    model = eg.StateSpace(chain, {"n": "Binomial(3 + state, p)"}, {"p": 0.5})
    with pytest.warns(eg.AccuracyWarning, match="row 2, n = 9, are impossible"):
        assert model.filter({"n": [1, 4, 9, 1]})["log_likelihood"] == -np.inf
    with pytest.raises(ValueError, match="row 0, n = 4"):
        model.smooth({"n": [4]})
    with pytest.raises(eg.SimulationError, match=r"In row 0, where state = 0: .*Binomial's p"):
        model.with_params(p=2).filter({"n": [1]})
    with pytest.raises(eg.SimulationError, match="index 1 is out of range for mu"):
        eg.StateSpace(chain, {"y": "Normal(mu[state], 1)"}, {"mu": [0.0]}).filter([1.0])
    with pytest.raises(eg.ModelError, match="no known density"):
        eg.StateSpace(chain, {"y": "Normal(0, 1)*Gamma(1, 1)"})
    with pytest.raises(eg.ModelError, match="'z'"):
        eg.StateSpace(chain, {"y": "Normal(z, 1)"})
    assert pickle.loads(pickle.dumps(model)).log_likelihood([2]) == pytest.approx(np.log(3 / 8))


def test_a_sparse_move_gives_what_a_dense_one_does():
    move, y = np.eye(20, k=-1), np.random.default_rng(0).normal(size=30)
    move[0], y[[3, 11]] = 0.04, np.nan
    sparse, dense = (
        eg.models.linear_gaussian(each, np.eye(1, 20), np.eye(20), 1).filter(y)
        for each in (move, move + 1e-30)
    )
    np.testing.assert_allclose(sparse["covariance"], dense["covariance"], atol=1e-12)
    np.testing.assert_allclose(sparse["row_log_likelihood"], dense["row_log_likelihood"])
