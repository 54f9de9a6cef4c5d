"""Bridges beside a zero of the noise with time, jumps or other variables, against exact likelihoods."""

import functools

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, special, stats

import ergode as eg
from ergode.fitting.coordinates import is_smooth
from ergode.fitting.routes import part_of

PARAMS, GAP = {"k": 1.0, "level": 0.15, "s": 1.0}, 0.25
POSITIVE = {"x": eg.NonNegative()}
PLAIN = eg.Process({"x": 0.15}, PARAMS, {"x": "k*(level - x)"}, {"x": "s*sqrt(x)"}, domain=POSITIVE)
X = PLAIN.simulate(np.arange(200) * GAP, rng=0)["x"][0].to_pandas()


def assert_same(found, exact):
    assert (abs(found.params.estimate - exact.params.estimate) < 0.15 * exact.params.stderr).all()
    np.testing.assert_allclose(found.params.stderr, exact.params.stderr, rtol=0.15)
    assert found.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.5)


def test_a_square_root_on_an_uneven_clock():
    drift, noise = {"x": "k*(level - x)*(1 + cos(t)/2)"}, {"x": "s*sqrt(x*(1 + cos(t)/2))"}
    times = np.linspace(0, 60, 100_000)
    data = X.set_axis(np.interp(X.index, times + np.sin(times) / 2, times))
    model = eg.Process({"x": 0.15}, PARAMS, drift, noise, domain=POSITIVE)
    assert_same(model.fit(data, rng=1), PLAIN.fit(X))


def jumping_log_likelihood(x, k, level, s, rate, size=0.5, nodes=28):
    """With exponential jumps, by Talbot's inversion of the Laplace transform."""
    start, end, angles = x[:-1, None], x[1:, None], np.arange(1, nodes) * np.pi / nodes
    radius, turns = 2 * nodes / 5 / end, angles / np.tan(angles)
    points = radius * np.append(1, turns + 1j * angles)
    weights = np.append(0.5, 1 + 1j * (angles + (turns - 1) / np.tan(angles)))
    kept, spread = np.exp(-k * GAP), -s * s * np.expm1(-k * GAP) / (2 * k)
    logs = -2 * k * level / s**2 * np.log(1 + spread * points) - start * kept * points / (1 + spread * points)
    jumps = np.log(1 + points * (spread + size * kept)) - np.log(1 + points * size)
    logs += rate * size / (k * size - s * s / 2) * jumps
    return np.log((radius / nodes * np.exp(logs + points * end) * weights).real.sum(axis=1)).sum()


def assert_at_the_peak(fit, log_likelihood):
    exact = log_likelihood(**fit.model.params)
    assert fit.log_likelihood == pytest.approx(exact, abs=0.5)
    for name, error in fit.params.stderr.items():
        for step in (-error / 2, error / 2):
            assert log_likelihood(**{**fit.model.params, name: fit.model.params[name] + step}) < exact


@pytest.mark.parametrize("seed", [1, 3])
def test_a_square_root_with_jumps(seed):
    generator, x, kept = np.random.default_rng(0), [0.2], np.exp(-1.5 * GAP / 100)
    for _ in range(15_000):
        moved = (1 - kept) / 6 * generator.noncentral_chisquare(1.2, 6 * x[-1] * kept / (1 - kept))
        x.append(moved + (generator.random() < 0.5 * GAP / 100) * generator.exponential(0.5))
    x, params = np.array(x[::100]), {"k": 1.5, "level": 0.2, "s": 1.0, "rate": 0.5}
    jumps = [eg.Jump("rate", {"x": "Exponential(2)"})]
    model = eg.Process({"x": 0.2}, params, {"x": "k*(level - x)"}, {"x": "s*sqrt(x)"}, jumps=jumps)
    fit = model.fit(pd.Series(x, np.arange(len(x)) * GAP), rng=seed)
    assert_at_the_peak(fit, functools.partial(jumping_log_likelihood, x))


def test_jumps_that_are_made_of_two_draws():
    jumps = [eg.Jump("rate", {"x": "Exponential(1) - Exponential(2)"})]
    model = eg.Process({"x": 0.0}, {"s": 0.4, "rate": 1.0}, noise={"x": "s"}, jumps=jumps)
    x, waves = model.simulate(np.arange(120) / 2, rng=1)["x"][0].to_pandas(), np.linspace(0, 60, 3000)

    def log_likelihood(s, rate):
        logs = (rate * (1 / (1 - 1j * waves) / (1 + 0.5j * waves) - 1) - (s * waves) ** 2 / 2) / 2
        return np.log(np.trapezoid(np.exp(logs - 1j * waves * np.diff(x)[:, None]).real, waves) / np.pi).sum()

    assert_at_the_peak(model.fit(x, rng=1), log_likelihood)


def test_a_start_far_from_the_data_with_a_free_correlation():
    model = eg.models.heston()
    data = model.simulate(np.arange(200) / 52, rng=1, dt=1e-3)
    found = model.with_params(sigma=1.5, theta=1.0).fit(data, rng=1).params.loc[["sigma", "rho"]]
    assert (abs(found.estimate - [0.3, -0.7]) < 4 * found.stderr).all()


def test_two_zeros_against_the_grid():
    def frequency(drift):
        params, noise = {"a": 0.3, "s": 1.0, "c": 0.0}, {"x": "s*sqrt(x*(1 - x))"}
        return eg.Process({"x": 0.5}, params, {"x": drift}, noise, domain={"x": eg.Reflecting(0, 1)})

    plain = frequency("a*(1 - 2*x)")
    x = plain.simulate(np.arange(200) / 5, rng=0, dt=1e-3)["x"][0].to_pandas().clip(1e-7, 1 - 1e-7)
    assert_same(frequency("a*(1 - 2*x) + c*t").fit(x, ["a", "s"], rng=1), plain.fit(x, rng=1))


def volatile_log_likelihood(x, y, k, level, s):
    """Of dy = sqrt(x) dW, by inverting the Laplace transform of the integral of x between its ends."""
    start, end, waves = x[:-1, None], x[1:, None], 400 * np.linspace(0, 1, 1500) ** 2
    rate, order = np.hypot(k, s * waves), 2 * k * level / s**2 - 1
    scale = rate / (s * s * np.sinh(rate * GAP / 2))
    argument = 2 * scale * np.sqrt(start * end)
    logs = argument - (start + end) * rate / np.tanh(rate * GAP / 2) / s**2 + order / 2 * np.log(end / start)
    transform = (
        scale * special.ive(order, argument) * np.exp(logs + k * (start - end + k * level * GAP) / s**2)
    )
    return np.log(np.trapezoid(transform * np.cos(waves * np.diff(y)[:, None]), waves) / np.pi).sum()


@pytest.mark.parametrize("level", [0.4, 0.1])
def test_a_price_whose_variance_touches_zero(level):
    """The price's noise is in part that of x, which the change of x gives away."""
    drift, noise = {"x": "k*(level - x)", "y": "k*(x - level)/2"}, {"x": "s*sqrt(x)"}
    noise["y"] = "sqrt(x*(1 + s^2/4))"
    ties = {("x", "y"): "-s/sqrt(4 + s^2)"}
    model = eg.Process({"y": 0.0, "x": 0.4}, PARAMS | {"level": level}, drift, noise, correlation=ties)
    fine = PLAIN.with_params(level=level).simulate(np.arange(5001) * GAP / 50, rng=0)["x"].values[0].copy()
    moves = np.random.default_rng(0).normal(0, np.sqrt((fine[1:] + fine[:-1]) * GAP / 100))
    x, y = fine[::50], np.append(0, moves.cumsum())[::50]
    if level < 0.2:
        x[x.argmin()] = 3e-51
    fit = model.fit(pd.DataFrame({"x": x, "y": y - x / 2}, np.arange(101) * GAP), rng=1)
    assert_at_the_peak(fit, functools.partial(volatile_log_likelihood, x, y))


@pytest.mark.parametrize(("zero", "side"), [(1, 1), (-2, -1)])
def test_a_square_root_that_vanishes_at_any_number(zero, side):
    x, distance = X.clip(1e-9), f"{side}*(x - zero)"
    drift, noise = {"x": f"{side}*k*(level - {distance}) + t/1e9"}, {"x": f"s*sqrt({distance})"}
    model = eg.Process({"x": zero + side / 10}, PARAMS | {"zero": zero}, drift, noise)
    assert_same(model.fit(zero + side * x, PARAMS, rng=1), PLAIN.fit(x))


def test_a_zero_that_no_coordinate_removes_is_reported():
    model = eg.Process(
        {"x": 1.15}, PARAMS, {"x": "k*(1 + level - x)"}, {"x": "s*sqrt((x - 0.4)/0.6 - 1.0001)"}
    )
    with pytest.warns(eg.AccuracyWarning) as doubts:
        model.fit(1.001 + X.iloc[X.argmin() - 6 : X.argmin() + 6], "s", rng=1)
    assert any("nearly vanishes" in str(each.message) for each in doubts)


@pytest.mark.parametrize(
    ("drift", "potential"),
    [
        ("-k if x > 0 else k", abs),
        ("2*k*(x - x^3)", lambda x: (x * x - 1) ** 2 / 2),
        ("-k*x/4 if x > 0 else -k*x/2", lambda x: x * x / np.where(x > 0, 8, 4)),
    ],
)
def test_long_moves_of_a_lone_variable_against_fine_differences(drift, potential):
    model = eg.Process({"x": 0.0}, {"k": 2.0, "s": 1.0}, {"x": drift}, {"x": "s"})
    x = model.simulate(np.arange(2000) / 2, rng=1, dt=1e-3)["x"][0].to_pandas()

    def log_likelihood(k, s):
        grid, width = np.linspace(-1.6 * abs(x).max(), 1.6 * abs(x).max(), 1201, retstep=True)
        half, rate = k * potential(grid) / s**2, s * s / (2 * width**2)
        rises = np.exp(np.diff(half))
        exits = rate * (np.append(1 / rises, 0) + np.append(0, rises))
        roots, modes = linalg.eigh_tridiagonal(-exits, np.full(1200, rate), False, "i", (1150, 1200))
        shapes = np.array([np.interp(x, grid, mode) for mode in modes.T])
        ends = k * potential(x.to_numpy()[[0, -1]]) / s**2
        return np.log(np.exp(roots / 2) @ (shapes[:, 1:] * shapes[:, :-1]) / width).sum() + ends[0] - ends[1]

    assert_at_the_peak(model.fit(x, rng=1), log_likelihood)


def test_a_ridge_from_values_nearer_to_zero_than_the_coordinate_resolves():
    model = PLAIN.with_params(level=0.02)
    x = model.simulate(np.arange(100) / 12, rng=4)["x"][0].to_pandas()
    assert x.min() < 1e-40
    found, exact = model.fit(x, method="bridge", rng=1), model.fit(x)
    assert_same(found, exact)
    np.testing.assert_allclose(found.params.stderr, exact.params.stderr, rtol=0.05)


def test_values_too_small_to_show_count_as_under_the_least_that_shows():
    x = PLAIN.with_params(level=0.05).simulate(np.arange(400) * GAP, rng=2)["x"][0].to_pandas()
    rounded = x.where(x > 1e-7, 0.0)
    limit, start, end = rounded[rounded > 0].min(), rounded.to_numpy()[:-1], rounded.to_numpy()[1:]

    def log_likelihood(k, level, s):
        scale = -s * s * np.expm1(-k * GAP) / (4 * k)
        law = stats.ncx2(4 * k * level / s**2, start * np.exp(-k * GAP) / scale + 1e-12, scale=scale)
        return np.where(end == 0, law.logcdf(limit), law.logpdf(end)).sum()

    assert (rounded == 0).sum() > 30
    assert_at_the_peak(PLAIN.fit(rounded), log_likelihood)


def test_heston_fits_its_own_paths_whose_variance_is_0():
    model = eg.models.heston(sigma=1.0)
    data = model.simulate(np.arange(300) / 52, rng=1, dt=1e-3)
    assert (data["v"] == 0).sum() > 30
    found = model.fit(data, ["theta", "sigma", "rho"], rng=1)
    assert (abs(found.params.estimate - [0.04, 1.0, -0.7]) < 4 * found.params.stderr).all()
    assert found.attrs["unused"] == 0


@pytest.mark.parametrize(
    ("kappa", "sigma", "least", "free"),
    [(2.0, 1.0, 1e-10, ["sigma", "rho"]), (0.002, 0.3, 1e-300, ["sigma"])],
)
def test_heston_fits_its_default_paths_whose_variance_clings_to_0(kappa, sigma, least, free):
    model = eg.models.heston(kappa=kappa, sigma=sigma)
    data = model.simulate(np.arange(200) / 52, rng=1)
    assert data["v"].min() < least
    found = model.fit(data, free, rng=1).params
    assert (abs(found.estimate - [model.params[name] for name in free]) < 4 * found.stderr).all()


def test_coarse_steps_beside_a_variance_of_0_do_not_pin_the_price():
    model = eg.models.heston(kappa=0.01)
    data = model.simulate(np.arange(300) / 52, rng=7, dt=1 / 52, method="milstein")
    assert (data["v"] == 0).sum() > 150
    found = model.fit(data, rng=1).params.loc[["mu", "rho"]]
    assert (abs(found.estimate - [0.05, -0.7]) < 4 * found.stderr).all()


def test_no_value_is_more_than_certain_to_be_too_small_to_show():
    """A search otherwise runs off to a noise of 0, at which the zeros of coarse steps explain everything."""
    x = pd.Series([0.0] * 8 + [0.04, 0.0, 0.0, 0.03], np.arange(12) * GAP)
    fit = PLAIN.with_params(level=0.02, s=0.01).fit(x, ["s"])
    assert fit.attrs["converged"] and fit.params.estimate["s"] > 0.05


def test_a_variance_that_is_nearly_always_0_says_nothing_of_the_price():
    model = eg.models.heston(kappa=0.5, sigma=1.5)
    data = model.simulate(np.arange(300) / 52, rng=2, dt=1e-3)
    with pytest.warns(eg.AccuracyWarning, match="do not determine 'mu', 'rho'"):
        found = model.fit(data, ["mu", "sigma", "rho"], rng=1).params.loc["sigma"]
    assert abs(found.estimate - 1.5) < 4 * found.stderr


def test_frequencies_that_round_to_both_ends():
    params, noise = {"a": 0.05, "s": 1.0}, {"x": "s*sqrt(x*(1 - x))"}
    model = eg.Process({"x": 0.5}, params, {"x": "a*(1 - 2*x)"}, noise, domain={"x": eg.Reflecting(0, 1)})
    x = model.simulate(np.arange(500) / 5, rng=0, dt=1e-4)["x"][0].to_pandas()
    assert (x.min(), x.max()) == (0, 1)
    found = model.fit(x, rng=1).params
    assert (abs(found.estimate - [0.05, 1.0]) < 4 * found.stderr).all()


def test_bridges_that_cannot_follow_a_switching_drift_say_so():
    drift = {"x": "-k if x + y > 0 else k", "y": "-y"}
    model = eg.Process({"x": 0.0, "y": 0.0}, {"k": 5.0}, drift, {"x": 0.3, "y": 0.3})
    data = model.simulate(np.arange(15) / 2, rng=1, dt=1e-4)
    with pytest.warns(eg.AccuracyWarning) as doubts:
        model.fit(data, rng=1)
    assert any("too uneven" in str(each.message) for each in doubts)


@pytest.mark.parametrize(
    ("drift", "is_continuous"),
    [
        ("-k*(x - c) if x > c else -2*k*(x - c)", True),
        ("1 if x < -1 else -x if x <= 1 else -1", True),
        ("-k*x if x > c else -2*k*x", False),
        ("max(t - 50, 0) if x > 0 else 0", False),
        ("-k*sign(x)", False),
    ],
)
def test_branches_that_meet_are_told_from_a_jump(drift, is_continuous):
    model = eg.Process({"x": 0.0}, {"k": 1.0, "c": 0.0}, {"x": drift}, {"x": 1})
    part = part_of(model._system.equations, ["x"])
    assert is_smooth(part.drift, part, compares_branches=True) == is_continuous
