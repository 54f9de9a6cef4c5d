"""Direct fits where the noise vanishes, at extreme scales, from several threads, and without a peak."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import special

import ergode as eg


def series(model, times, seed=0, **options):
    return model.simulate(times, rng=seed, **options)["x"][0].to_pandas()


@pytest.mark.parametrize(
    ("theta", "times"),
    [
        (0.15, np.arange(300) / 4),
        (0.3, np.arange(300.0)),
        (0.5, np.cumsum(np.random.default_rng(0).exponential(0.3, 300))),
    ],
    ids=["touches 0", "long gaps", "uneven"],
)
def test_bridges_match_the_exact_fit_beside_a_zero_of_the_noise(theta, times):
    model = eg.models.cir(1.0, theta, 1.0, theta)
    data = series(model, times)
    exact, bridged = model.fit(data), model.fit(data, method="bridge", rng=1)
    assert (abs(bridged.params.estimate - exact.params.estimate) < 0.05 * exact.params.stderr).all()
    np.testing.assert_allclose(bridged.params.stderr, exact.params.stderr, rtol=0.05)
    assert bridged.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.1)


def jacobi_log_likelihood(x, gap, first, second, variance):
    """Of the diffusion on (0, 1) whose stationary law is Beta(first, second), by its eigenfunctions."""
    order, both = np.arange(60)[:, None], first + second - 1
    shapes = special.eval_jacobi(order, second - 1, first - 1, 2 * x - 1)
    norms = special.poch(order + 1, first - 1) / special.poch(order + second, first - 1) / (2 * order + both)
    terms = shapes[:, 1:] * shapes[:, :-1] / norms * np.exp(-variance / 2 * order * (order + both) * gap)
    return np.sum(np.log(terms.sum(axis=0)) + (first - 1) * np.log(x[1:]) + (second - 1) * np.log1p(-x[1:]))


def frequency(drift, **params):
    return eg.Process(
        {"x": 0.5}, params, {"x": drift}, {"x": "s*sqrt(x*(1 - x))"}, domain={"x": eg.Reflecting(0, 1)}
    )


def test_a_noise_that_vanishes_at_both_ends():
    model = frequency("a*(1 - x) - b*x", a=0.4, b=0.6, s=1.0)
    x = series(model, np.arange(300) / 5, dt=1e-3).clip(1e-7, 1 - 1e-7)
    fit = model.fit(x, rng=1)
    a, b, s = fit.params.estimate
    exact = jacobi_log_likelihood(x.to_numpy(), 0.2, 2 * a / s**2, 2 * b / s**2, s**2)
    assert fit.log_likelihood == pytest.approx(exact, abs=0.05)


def test_ends_that_absorb():
    x = series(frequency("1 - 2*x", s=1.0), np.arange(200) / 5, dt=1e-3)
    fit = frequency("0*x", s=1.0).fit(x, rng=1)
    # Given that neither end is reached, genetic drift is the diffusion that made these data.
    variance, spread = fit.model.params["s"] ** 2, (x * (1 - x)).to_numpy()
    conditioned = jacobi_log_likelihood(x.to_numpy(), 0.2, 2, 2, variance)
    exact = conditioned + np.log(spread[0] / spread[-1]) - variance * x.index[-1]
    assert fit.log_likelihood == pytest.approx(exact, abs=4 * fit.attrs["log_likelihood_stderr"])


UNIT = series(eg.models.ornstein_uhlenbeck(1, 0, 1, 0), np.arange(200) / 4)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(-12, 12), st.integers(-9, 9), st.sampled_from([0, 1, -1e3, 1e6]))
@example(-6, 1, 1e6)  # The start's wrong drift is as large as its noise.
def test_units_and_offsets_do_not_matter(size, pace, offset):
    model, scale, time = eg.models.ornstein_uhlenbeck(1, 0, 1), 10.0**size, 10.0**pace
    plain = model.fit(UNIT).params
    found = model.fit(pd.Series(scale * (UNIT.to_numpy() + offset), UNIT.index * time)).params
    units = np.array([1 / time, scale, scale / time**0.5])
    assert (abs(found.estimate / units - [0, offset, 0] - plain.estimate) < 0.01 * plain.stderr).all()
    np.testing.assert_allclose(found.stderr / units, plain.stderr, rtol=0.02)


@pytest.mark.parametrize("level", [1e3, 1e6])
def test_an_intercept_far_from_the_data_is_no_ridge(level):
    model = eg.DiscreteProcess(
        {"x": 2 * level}, {"x": "Normal(c + r*x, s)"}, {"c": level, "r": 0.5, "s": 2.0}
    )
    x = series(model, range(300)).to_numpy()
    (slope, _), covariance = np.polyfit(x[:-1] - x.mean(), x[1:], 1, cov=True)
    found = model.with_params(c=0, r=0, s=1).fit(x).params.loc["r"]
    assert [found.estimate, found.stderr] == pytest.approx([slope, covariance[0, 0] ** 0.5], rel=0.01)


def test_steps_that_a_simulation_skipped_are_gaps():
    model = eg.DiscreteProcess({"x": 0.0}, {"x": "Normal(r*x, 1)"}, {"r": 0.9})
    path = model.simulate(range(0, 1500, 5), rng=1)
    found = model.fit(path).params.loc["r"]
    assert (
        abs(found.estimate - 0.9)
        < 4 * found.stderr
        < abs(model.fit(path["x"].values[0]).model.params["r"] - 0.9)
    )


def test_a_search_that_does_not_converge_says_so():
    with pytest.warns(eg.AccuracyWarning) as doubts:  # Three parameters go exactly through two moves.
        fit = eg.models.ornstein_uhlenbeck().fit(pd.Series([0.0, -0.3, -0.5], [0, 0.25, 0.5]))
    assert any(
        "did not converge: the log-likelihood still rises along '" in str(each.message) for each in doubts
    )
    assert not fit.attrs["converged"]


def test_large_counts_against_binomial_thinning():
    model = eg.Process({"x": 3000}, {"rate": 0.1}, jumps=[eg.Jump("rate*x", {"x": -1})])
    x = series(model, np.arange(30.0)).to_numpy()
    fit = model.with_params(rate=0.3).fit(pd.Series(x))
    rate, exposed = -np.log(x[1:].sum() / x[:-1].sum()), x[:-1].sum()
    assert fit.params.estimate.item() == pytest.approx(rate, rel=1e-3)
    assert fit.params.stderr.item() == pytest.approx((np.expm1(rate) / exposed) ** 0.5, rel=0.02)


def test_fits_on_several_threads_agree_and_leave_the_warning_filters_alone():
    model, filters = eg.models.double_well(), list(warnings.filters)
    data = series(model, np.arange(100) / 2)
    with ThreadPoolExecutor(4) as pool:
        for fit in pool.map(lambda _: model.fit(data, rng=1), range(4)):
            pd.testing.assert_frame_equal(fit.params, model.fit(data, rng=1).params)
    assert warnings.filters == filters


@pytest.mark.parametrize("last", [[0, 0, 0], [0.2, 0, 0]], ids=["absorbing", "recurrent"])
def test_one_endless_gap_in_a_panel(last):
    chain = eg.ContinuousChain([[0, 0.3, 0.05], [0.1, 0, 0.4], last])
    visits = chain.simulate([0, 1, 2.5, 4], paths=400, rng=1).to_dataframe().reset_index()

    def with_gap(length):
        rows = pd.DataFrame({"path": 999, "time": [0, length], "state": [0, 2]})
        return chain.fit(pd.concat([visits, rows]), "path").params

    pd.testing.assert_frame_equal(with_gap(1e9), with_gap(140), rtol=1e-3)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(
    "step",
    [
        "r*x + a*Normal(0, 1) + b*Normal(0, 1)",
        "Normal(r*x + a + b/1000, unit)",
        "Normal(r*x + a + b + 1000*unit, unit)",
        "Normal(r*x + a*b/unit*sin(t), unit/1e5)",
    ],
)
def test_ridges_that_bend_lean_or_lie_beside_a_long_peak_are_named(step, scale):
    model = eg.DiscreteProcess({"x": 0.0}, {"x": step}, {"a": scale, "b": 2 * scale, "r": 0.5, "unit": scale})
    for seed in range(3):
        x = model.simulate(range(300), rng=seed)["x"].values[0].copy()
        x[:50] = np.nan
        with pytest.warns(eg.AccuracyWarning, match="do not determine 'a', 'b':"):
            found = model.fit(x, ["a", "b", "r"])
        assert abs(found.params.estimate["r"] - 0.5) < 4 * found.params.stderr["r"]
        assert found.attrs["converged"]
