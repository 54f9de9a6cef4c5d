"""Fits of a process observed directly: known densities, recovered parameters and messages."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, special, stats

import ergode as eg
from ergode.fitting.closed_forms import log_scaled_bessel

STEPS = np.arange(400)
IRREGULAR = np.cumsum(np.random.default_rng(0).exponential(0.5, 400))
OU = eg.models.ornstein_uhlenbeck(kappa=1.0, theta=2.0, sigma=0.5, start=2.0)


def table(model, times, seed=1):
    return model.simulate(times, rng=seed).isel(path=0, drop=True).to_pandas()


def distances(fit, model):
    """From the truth, in standard errors."""
    return (fit.params.estimate - pd.Series(dict(model.params))).dropna() / fit.params.stderr


def assert_alike(fit, exact):
    assert (abs(fit.params.estimate - exact.params.estimate) < 0.2 * exact.params.stderr).all()
    np.testing.assert_allclose(fit.params.stderr, exact.params.stderr, rtol=0.1)
    assert abs(fit.log_likelihood - exact.log_likelihood) < 4 * fit.attrs["log_likelihood_stderr"] + 0.2


def test_intervals_cover_where_one_euler_step_does_not():
    paths = OU.simulate(IRREGULAR, paths=60, rng=1)["x"].values
    paths[:, 5::9] = np.nan
    truth, covered = np.array([1.0, 2.0, 0.5]), {None: [], "euler": []}
    for path in paths:
        for method, found in covered.items():
            params = OU.fit(pd.Series(path, IRREGULAR), method=method).params
            found.append((params.low < truth) & (truth < params.high))
    assert abs(np.mean(covered[None]) - 0.95) < 3 * np.sqrt(0.95 * 0.05 / 180)
    assert np.mean(covered["euler"], axis=0)[[0, 2]].max() < 0.4


def test_the_intervals_of_bridges_cover_where_one_euler_step_does_not():
    model, truth = eg.models.double_well(), np.array([0.25, 0.7])
    paths, distance = model.simulate(STEPS / 2, paths=40, rng=1), {None: [], "euler": []}
    for path in range(40):
        for method, found in distance.items():
            params = model.fit(paths.isel(path=path), method=method, rng=path).params
            found.append((params.estimate - truth) / params.stderr)
    assert (abs(np.mean(distance[None], axis=0)) < 4 / np.sqrt(40)).all()
    assert (abs(np.std(distance[None], axis=0) - 1) < 4 / np.sqrt(80)).all()
    assert (np.mean(distance["euler"], axis=0) < -4).all()


def test_an_even_grid_gives_the_regression_estimates():
    x = table(OU, STEPS)["x"].to_numpy()
    slope, level = np.polyfit(x[:-1], x[1:], 1)
    kappa, variance = -np.log(slope), np.var(x[1:] - slope * x[:-1])
    expected = [kappa, level / (1 - slope), np.sqrt(variance * 2 * kappa / (1 - slope**2))]
    fit = OU.with_params(kappa=0.01, theta=-5, sigma=30).fit({"x": x}, free=["kappa", "theta", "sigma"])
    np.testing.assert_allclose(fit.params.estimate, expected, rtol=1e-4)
    assert fit.aic == pytest.approx(6 + 399 * (np.log(2 * np.pi * variance) + 1))


def test_cir_on_the_monthly_rates_is_the_peak_of_scipys_density(shared_data):
    rates = pd.read_csv(shared_data / "series/us_rate_1m_monthly.csv", index_col="month")["r1"]
    x = rates.to_numpy()

    def direct(kappa, theta, sigma):
        scale = sigma**2 * -np.expm1(-kappa / 12) / (4 * kappa)
        law = stats.ncx2(4 * kappa * theta / sigma**2, x[:-1] * np.exp(-kappa / 12) / scale, scale=scale)
        return law.logpdf(x[1:]).sum()

    fit = eg.models.cir().fit(rates.set_axis(np.arange(len(x)) / 12))
    best = fit.params.estimate.to_numpy()
    assert fit.log_likelihood == pytest.approx(direct(*best), abs=1e-7)
    assert all(
        direct(*best + move) < fit.log_likelihood for move in 1e-3 * np.vstack([np.eye(3), -np.eye(3)])
    )
    dated = eg.models.cir().fit(rates, time_unit="year")
    np.testing.assert_allclose(dated.params.estimate, best, rtol=0.01)


@given(st.floats(-0.99, 300), st.floats(30, 1e6))
def test_the_bessel_function_matches_scipys(order, argument):
    expected = np.log(special.ive(order, argument))
    assert log_scaled_bessel(order, np.array([argument]))[0] == pytest.approx(expected, abs=1e-8)


def test_partly_missing_rows_of_a_linear_process_are_exact():
    drift = {"x": "v", "v": "-k*x - g*v"}
    model = eg.Process({"x": 1.0, "v": 0.0}, {"k": 1, "g": 0.5, "s": 0.5}, drift, noise={"v": "s"})
    times = IRREGULAR[:40] + 0.1 * STEPS[:40]
    data = table(model, times)
    data = data.mask((np.random.default_rng(1).random(data.shape) < 0.3) & (STEPS[:40] > 0)[:, None])
    fit = model.fit(data)
    k, g, s = fit.params.estimate
    (rates, modes), stationary = np.linalg.eig([[0, 1], [-k, -g]]), np.diag([1 / k, 1]) * s**2 / (2 * g)
    lags = (times[:, None] - times)[..., None, None]
    blocks = (modes * np.exp(rates * abs(lags)) @ np.linalg.inv(modes)).real @ stationary
    blocks = np.where(lags >= 0, blocks, blocks.mT).transpose(0, 2, 1, 3).reshape(80, 80)
    values = data.to_numpy().ravel()
    seen = ~np.isnan(values)
    joint = stats.multivariate_normal(cov=blocks[np.ix_(seen, seen)]).logpdf(values[seen])
    first = stats.multivariate_normal(cov=stationary).logpdf(values[:2])
    assert fit.log_likelihood == pytest.approx(joint - first, abs=1e-6)


def correlated_pair():
    drift, noise = {"a": "m*a", "b": "m*b"}, {"a": "s*a", "b": "0.3*b"}
    params = {"m": 0.1, "s": 0.4, "rho": 0.6}
    return eg.Process({"a": 1.0, "b": 2.0}, params, drift, noise, correlation={("a", "b"): "rho"})


@pytest.mark.parametrize(
    ("model", "times"),
    [
        (OU, IRREGULAR),
        (eg.models.cir(), STEPS),
        (correlated_pair(), IRREGULAR / 2),
        (
            eg.Process(
                {"x": 3.0, "y": 0.0}, {"w": 1, "s": 0.05}, {"x": "w*y", "y": "-w*x"}, {"x": "s", "y": "s"}
            ),
            STEPS / 2,
        ),
        (eg.models.merton(rate=3.0, jump_sd=0.2), STEPS / 25),
    ],
    ids=["ou", "cir", "pair", "orbit", "merton"],
)
def test_bridges_agree_with_closed_forms(model, times):
    data = table(model, times)
    exact, bridged = model.fit(data), model.fit(data, method="bridge", rng=1)
    assert (exact.attrs["method"], bridged.attrs["method"]) == ("exact", "bridge")
    assert_alike(bridged, exact)
    assert abs(distances(exact, model)).max() < 4


def test_bridges_between_walls_agree_with_the_series_of_cosines():
    model = eg.Process({"x": 0.5}, {"s": 0.6}, noise={"x": "s"}, domain={"x": eg.Reflecting(0, 1)})
    x, waves = table(model, STEPS / 4)["x"], np.pi * np.arange(1, 40)[:, None]
    fit = model.fit(x, rng=1)
    shapes = np.cos(waves * x.to_numpy())
    decay = np.exp(-((waves * fit.model.params["s"]) ** 2) / 8)
    expected = np.log(1 + 2 * (decay * shapes[:, 1:] * shapes[:, :-1]).sum(axis=0)).sum()
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-3)


def test_the_master_equation_matches_thinning_and_arrivals():
    model = eg.reactions({"0 -> X": "a", "X -> 0": "b"}, state={"X": 5}, params={"a": 10, "b": 1})
    data = table(model, IRREGULAR[:150])
    fit = model.with_params(a=2, b=3).fit(data)
    (a, b), x, survivors = fit.params.estimate, data["X"].to_numpy(), np.arange(60)[:, None]
    kept = np.exp(-b * np.diff(data.index))
    chances = stats.binom.pmf(survivors, x[:-1], kept) * stats.poisson.pmf(
        x[1:] - survivors, a / b * (1 - kept)
    )
    assert fit.log_likelihood == pytest.approx(np.log(chances.sum(axis=0)).sum(), abs=1e-4)
    assert abs(distances(fit, model)).max() < 4


def test_a_counter_gives_events_over_time():
    model = eg.Process({"n": 0}, {"rate": 1.0}, jumps=[eg.Jump("rate", {"n": 1})])
    params = model.fit(pd.Series([0, 1_000_400, 4_000_000], [0, 1, 4])).params
    np.testing.assert_allclose(params.loc["rate", ["estimate", "stderr"]], [1e6, 500], rtol=1e-3)


def jumping(rate, size, **params):
    return eg.Process({"x": 0.0}, params, {"x": "-k*x"}, {"x": "s"}, [eg.Jump(rate, {"x": size})])


def stepping(step, start=1.0, **params):
    return eg.DiscreteProcess({"x": start}, {"x": step}, params)


RECOVERED = {
    "double well": (eg.models.double_well(), STEPS / 2),
    "friction": (eg.Process({"x": 0.0}, {"k": 1, "s": 1}, {"x": "-k*sign(x)"}, {"x": "s"}), STEPS / 4),
    "heston": (eg.models.heston(), STEPS / 52),
    "seasonal": (eg.Process({"x": 0.0}, {"a": 1, "s": 0.4}, {"x": "a*sin(t) - x"}, {"x": "s"}), IRREGULAR),
    "spikes": (jumping("r", "Exponential(e)", k=1, s=0.3, r=0.5, e=1), STEPS[:200] / 5),
    "compound": (
        eg.Process({"x": 0.5}, {"r": 1, "s": 2}, jumps=[eg.Jump("r", {"x": "Normal(0, s)"})]),
        IRREGULAR,
    ),
    "epidemic": (
        eg.reactions(
            {"S + I -> 2 I": "b", "I -> R": "g"}, {"S": 190, "I": 10, "R": 0}, {"b": 0.008, "g": 0.45}
        ),
        STEPS[:14],
    ),
    "bursts": (
        eg.Process(
            {"x": 5},
            {"r": 1, "p": 0.4},
            jumps=[eg.Jump("r", {"x": "Geometric(p)"}), eg.Jump("x/3", {"x": -1})],
        ),
        STEPS[:150] / 2,
    ),
    "timed": (eg.Process({"n": 0}, {"a": 3, "b": 1}, jumps=[eg.Jump("a + b*sin(t)", {"n": 1})]), STEPS),
    "ricker": (stepping("x*exp(r*(1 - x) + Normal(0, s))", r=1.5, s=0.3), STEPS),
    "threshold": (stepping("Normal(a*x, s) if x > 0 else x/2 + Gamma(3, g)", a=0.2, s=1, g=2), STEPS),
    "thinning": (stepping("Binomial(x, p) + Poisson(m)", start=0, p=0.6, m=3), STEPS),
    "coin": (stepping("x + (1 if Uniform(0, 1) < p else -1)", start=0, p=0.6), STEPS),
    "sticky": (stepping("x + Bernoulli(p)*Normal(0, s)", p=0.3, s=0.1), STEPS),
    "chain binomial": (
        eg.DiscreteProcess(
            {"S": 5000, "I": 50},
            {"S": "S - n", "I": "I + n - Binomial(I, g)"},
            {"b": 0.3, "g": 0.1},
            let={"n": "Binomial(S, 1 - exp(-b*I/5000))"},
        ),
        STEPS[:80],
    ),
}


@pytest.mark.parametrize("name", RECOVERED)
def test_parameters_are_recovered_from_a_wrong_start(name):
    model, times = RECOVERED[name]
    wrong = model.with_params(**{key: 0.6 * value for key, value in model.params.items()})
    fit = wrong.fit(table(model, times), rng=1)
    assert len(fit.params) == len(model.params)
    assert (abs(distances(fit, model)) < 4).all()


def test_a_gap_in_discrete_time_is_integrated_over():
    model = stepping("Normal(r*x, s)", r=0.8, s=1.0)
    x = table(model, STEPS)["x"].to_numpy().copy()
    x[1::2] = np.nan
    fit = model.fit({"x": x})
    r, s = fit.params.estimate
    expected = stats.norm.logpdf(x[2::2], r**2 * x[:-2:2], s * np.hypot(1, r)).sum()
    assert fit.log_likelihood == pytest.approx(expected)


def test_lags_and_bystanders_need_no_column():
    step = {"x": "Normal(a[0]*x + a[1]*lag, 1)", "lag": "x", "total": "total + x"}
    model = eg.DiscreteProcess({"x": 0.0, "lag": 0.0, "total": 0.0}, step, {"a": [0.5, 0.3]})
    x = table(model, STEPS)["x"].to_numpy()
    expected = np.linalg.lstsq(np.column_stack([x[1:-1], x[:-2]]), x[2:])[0]
    np.testing.assert_allclose(model.fit({"x": x}).model.params["a"], expected, atol=1e-5)


def test_the_variance_of_garch_is_worked_out_from_the_past():
    step, let = {"x": "Normal(0, sqrt(next_h))", "h": "next_h"}, {"next_h": "w + a*x^2 + b*h"}
    model = eg.DiscreteProcess({"x": 0.0, "h": 1.0}, step, {"w": 0.1, "a": 0.2, "b": 0.7}, let)
    x = table(model, np.arange(2000))["x"].to_numpy()
    fit = model.with_params(a=0.05, b=0.3).fit({"x": x})
    w, a, b = fit.params.estimate
    variances = signal.lfilter([1], [1, -b], w + a * x[:-1] ** 2, zi=[b])[0]
    assert fit.log_likelihood == pytest.approx(stats.norm.logpdf(x[1:], scale=np.sqrt(variances)).sum())
    assert abs(distances(fit, model)).max() < 4


@pytest.mark.parametrize(("kappa", "theta", "sigma"), [(0.01, 1e6, 300), (200, 1e-5, 3e-6)])
def test_the_scale_of_the_data_does_not_matter(kappa, theta, sigma):
    truth = eg.models.ornstein_uhlenbeck(kappa, theta, sigma, start=theta)
    fit = eg.models.ornstein_uhlenbeck().fit(table(truth, STEPS / kappa / 5))
    assert (abs(distances(fit, truth)) < 4).all()


def test_several_paths_are_pooled_without_moves_between_them():
    paths = eg.models.wiener(mu=1.0).simulate(range(5), paths=30, rng=1)
    fit, steps = eg.models.wiener().fit(paths), np.diff(paths["x"].values)
    np.testing.assert_allclose(fit.params.estimate, [steps.mean(), steps.std()], rtol=1e-4)
    assert fit.observations == 120


def test_one_seed_gives_one_fit():
    model = eg.models.double_well()
    first, second = (model.fit(table(model, STEPS / 5), rng=3) for _ in range(2))
    pd.testing.assert_frame_equal(first.params, second.params, check_exact=True)


COUNTER = eg.Process({"n": 0}, {"r": 1}, jumps=[eg.Jump("r*(n + 1)", {"n": 1})])
VALUES = [1.0, 1.2, 0.9, 1.1]


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (OU, {"y": VALUES}, {}, "no column 'x'"),
        (eg.models.heston(), {"s": VALUES}, {}, "no column 'v', on which 's' depends.*StateSpace"),
        (OU, pd.Series(VALUES, [0, 2, 1, 3]), {}, r"row 2 \(at 1\) comes before row 1"),
        (OU, pd.Series(VALUES, [0, 1, 1, 3]), {}, r"row 2 \(at 1\) repeats the time"),
        (OU, [1.0, np.nan], {}, "no move of 'x'"),
        (OU, VALUES, {"free": ["kapa"]}, "Did you mean 'kappa'"),
        (OU, VALUES, {"method": "eular"}, "Did you mean 'euler'"),
        (eg.models.cir(), [1.0, 1.2, -0.1], {}, "'x' is -0.1 in row 2, outside its domain"),
        (eg.models.geometric_brownian(), [1.0, 1.2, -0.1], {}, "row 2, where s = -0.1, is impossible"),
        (COUNTER, [0, 2, 1, 4], {}, "row 2, where n = 1, is impossible"),
        (COUNTER, [0, 2, 2.5, 4], {}, "row 2, where n = 2.5, is impossible"),
        (COUNTER, [10**9, 2 * 10**9], {}, "too many states.*StateSpace"),
        (eg.models.double_well(), VALUES, {"method": "exact"}, "no closed form"),
        (
            eg.Process({"x": 1.0}, {"k": 1}, {"x": "-k*x^2"}),
            VALUES,
            {},
            "nothing random moves 'x'.*StateSpace",
        ),
        (stepping("Gamma(a, 1) + Normal(x, 1)", a=1), VALUES, {}, "cannot be solved.*StateSpace"),
    ],
)
def test_bad_input_is_named(model, data, options, message):
    with pytest.raises(ValueError, match=message):
        model.fit(data, **options)


@pytest.mark.parametrize("drift", ["a + b - x", "1 - (a + b) * x", "1 - a * b * x"])
def test_twins_are_named_whatever_the_data(drift):
    twins = eg.Process({"x": 0.0}, {"a": 1, "b": 1, "s": 1}, {"x": drift}, {"x": "s"})
    for seed in range(25):
        with pytest.warns(eg.AccuracyWarning, match="do not determine 'a', 'b'"):
            fit = twins.fit(table(OU, STEPS[:50] / 2, seed))
        assert fit.params.stderr.isna().tolist() == [True, True, False]


def test_closely_correlated_parameters_are_not_twins():
    trend = " + ".join(f"c{power}*(t/300)^{power}" for power in range(5))
    start = {f"c{power}": 1.0 for power in range(5)} | {"b": 0.5, "s": 1.0}
    model = eg.DiscreteProcess({"x": 0.0}, {"x": f"Normal({trend} + b*x, s)"}, start)
    data = table(model, np.arange(300), seed=0)
    columns = np.column_stack([np.vander(np.arange(299) / 300, 5, increasing=True), data["x"].iloc[:-1]])
    variance = np.linalg.lstsq(columns, data["x"].iloc[1:], rcond=None)[1].item() / 299
    exact = np.sqrt(variance * np.diag(np.linalg.inv(columns.T @ columns)))
    np.testing.assert_allclose(model.fit(data).params.stderr.iloc[:6], exact, rtol=0.03)


def test_doubtful_fits_name_the_parameter():
    data = table(OU, STEPS)
    with pytest.warns(eg.AccuracyWarning, match="'theta' ended at 1, at the edge"):
        OU.with_params(theta=0.5).fit(data, bounds={"theta": (0, 1)})
    twins = eg.Process({"x": 0.0}, {"a": 1, "b": 1, "s": 1}, {"x": "a + b - x"}, {"x": "s"})
    with pytest.warns(eg.AccuracyWarning, match="do not determine 'a', 'b'"):
        assert twins.fit(data).params.stderr.isna().tolist() == [True, True, False]
    with pytest.warns(eg.AccuracyWarning) as doubts:
        eg.models.wiener().fit(np.arange(10.0))
    assert "'sigma'" in str(doubts[0].message)


def test_a_reported_method_can_be_asked_for():
    jumps = [eg.Jump("arrive", {"n": 1}), eg.Jump("n", {"n": -1})]
    model = eg.Process({"n": 3, "x": 0.0}, {"arrive": 3.0, "s": 1.0}, noise={"x": "s"}, jumps=jumps)
    data = model.simulate(range(30), rng=1, dt=0.1)
    for columns in (["n"], ["n", "x"]):
        fit = model.fit(data[columns])
        assert "master equation" in fit.attrs["method"]
        assert model.fit(data[columns], method=fit.attrs["method"]).params.equals(fit.params)
