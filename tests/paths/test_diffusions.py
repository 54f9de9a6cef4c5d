"""Paths under default settings against closed forms."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import ergode as eg

PATHS = 100_000
SCHEMES = ["euler", "milstein", "weak2", "implicit", "trapezoidal"]


def ends(model, time=1.0, name="x", paths=PATHS, **options):
    return model.simulate(time, paths, rng=1, **options)[name].values[:, -1]


@pytest.mark.parametrize("method", [None, "euler", "milstein", "weak2"])
def test_cir_stays_nonnegative_with_the_right_moments(near, method):
    model = eg.Process(
        {"x": 0.04}, {}, {"x": "0.5*(0.04 - x)"}, {"x": "0.4*sqrt(x)"}, domain={"x": eg.NonNegative()}
    )
    x = ends(model, method=method)
    assert x.min() >= 0
    assert near(x, 0.04) and near((x - 0.04) ** 2, 0.00404557)
    assert not near(x, 0.042)


def test_each_variable_has_its_own_noise(near):
    result = eg.Process({"x": 0, "y": 0}, noise={"x": 1, "y": 2}).simulate(1, PATHS, rng=1)
    assert near(result.x**2, 1) and near(result.y**2, 4) and near(result.x * result.y, 0)
    assert stats.kstest(result.y[:, 0], stats.norm(0, 2).cdf).pvalue > 1e-3
    assert stats.kstest(result.y[:, 0], stats.norm(0, 2.1).cdf).pvalue < 1e-6


@pytest.mark.parametrize("method", [None, *SCHEMES])
@pytest.mark.parametrize(("calculus", "mean", "other"), [("ito", 1, 1.648721), ("stratonovich", 1.648721, 1)])
def test_every_scheme_honours_the_calculus(near, method, calculus, mean, other):
    x = ends(eg.Process({"x": 1.0}, noise={"x": "x"}, calculus=calculus), method=method, paths=30_000)
    assert near(x, mean) and not near(x, other)


def test_stratonovich_noise_shared_between_variables_keeps_a_rotation_on_its_circle():
    model = eg.Process(
        {"x": 1.0, "y": 0.0}, noise={"x": {"w": "-y"}, "y": {"w": "x"}}, calculus="stratonovich"
    )
    result = model.simulate(1, 1000, rng=1, dt=1e-4, method="milstein")
    np.testing.assert_allclose(result.x**2 + result.y**2, 1, atol=2e-3)


@pytest.mark.parametrize("method", [None, "weak2"])
def test_a_long_run_has_the_stationary_variance(near, method):
    x = ends(eg.Process({"x": 0.0}, drift={"x": "-x"}, noise={"x": 1}), 1000, paths=10_000, method=method)
    assert near(x**2, 0.5) and not near(x**2, 0.56)


@pytest.mark.parametrize("size", [3, 14])
@pytest.mark.parametrize("rho", [0.6, 1.0])
def test_correlations_from_a_table(size, rho):
    names = [f"x{i}" for i in range(size)]
    matrix = rho ** abs(np.subtract.outer(range(size), range(size)))
    table = pd.DataFrame(matrix, names, names).iloc[::-1]
    model = eg.Process(
        dict.fromkeys(["free", *names], 0.0), noise=dict.fromkeys(["free", *names], 1), correlation=table
    )
    found = np.cov(model.simulate(1, PATHS, rng=1, dt=0.25).to_dataarray().values[..., 0])
    np.testing.assert_allclose(found[1:, 1:], matrix, atol=5 * math.sqrt(2 / PATHS))
    np.testing.assert_allclose(found[0], np.eye(size + 1)[0], atol=5 * math.sqrt(2 / PATHS))


def test_heston_is_a_martingale_with_leverage(near):
    model = eg.Process(
        {"s": 1.0, "v": 0.04},
        {"rho": -0.7},
        {"v": "2*(0.04 - v)"},
        {"s": "sqrt(v)*s", "v": "0.3*sqrt(v)"},
        correlation={("s", "v"): "rho"},
        domain={"v": eg.NonNegative()},
    )
    result = model.simulate(1, PATHS, rng=1)
    assert near(result.s, 1) and near(np.log(result.s), -0.02)
    assert np.corrcoef(result.s[:, 0], result.v[:, 0])[0, 1] < -0.4
    opposite = model.with_params(rho=0.7).simulate(1, 1000, rng=1)
    assert np.corrcoef(opposite.s[:, 0], opposite.v[:, 0])[0, 1] > 0.4


def test_a_thin_layer_at_a_reflecting_wall(near):
    model = eg.Process({"x": 0.5}, {}, {"x": -1}, {"x": "sqrt(0.02)"}, domain={"x": eg.Reflecting(0, 1)})
    x = ends(model, 1.5, paths=10_000)
    assert x.min() >= 0
    assert near(x < 0.05, 0.993262) and near(x, 0.01) and not near(x, 0.011)


@pytest.mark.parametrize(
    ("calculus", "mean", "other"), [("ito", 0.442695, 0.471405), ("stratonovich", 0.471405, 0.442695)]
)
def test_noise_that_varies_between_two_walls(near, calculus, mean, other):
    model = eg.Process(
        {"x": 0.5}, noise={"x": "sqrt(1 + x)"}, domain={"x": eg.Reflecting(0, 1)}, calculus=calculus
    )
    x = ends(model, 2.0, paths=30_000)
    assert x.min() >= 0 and x.max() <= 1
    assert near(x, mean) and not near(x, other)


def test_a_wall_holds_a_variable_without_noise():
    model = eg.Process({"x": 1.0}, drift={"x": -1}, domain={"x": eg.Reflecting(0, None)})
    np.testing.assert_allclose(model.simulate([0.5, 3]).x[0], [0.5, 0], atol=1e-12)


def test_a_periodic_variable_has_the_von_mises_law():
    model = eg.Process({"x": 7.0}, {}, {"x": "-sin(x)"}, {"x": 1}, domain={"x": eg.Periodic("-pi", "pi")})
    x = ends(model, 20, paths=10_000)
    assert -math.pi <= x.min() and x.max() < math.pi
    assert stats.kstest(x, stats.vonmises(2).cdf).pvalue > 1e-3
    assert stats.kstest(x, stats.vonmises(1.5).cdf).pvalue < 1e-6


def test_a_symmetric_well_with_a_high_barrier_keeps_half_in_each(near):
    x = ends(eg.Process({"x": 0.0}, drift={"x": "x - x^3"}, noise={"x": "sqrt(1/80)"}), 20, paths=10_000)
    weight = lambda x: np.exp(160 * (x**2 / 2 - x**4 / 4))  # noqa: E731
    square = integrate.quad(lambda x: x**2 * weight(x), 0, 2)[0] / integrate.quad(weight, 0, 2)[0]
    assert near(x > 0, 0.5) and near(x**2, square)


def test_a_weakly_damped_oscillator(near):
    model = eg.Process({"x": 0.0, "v": 0.0}, drift={"x": "v", "v": "-x - 0.1*v"}, noise={"v": "sqrt(0.2)"})
    result = model.simulate(100, 20_000, rng=1)
    assert near(result.x**2, 1) and near(result.v**2, 1) and not near(result.x**2, 1.1)


def test_every_output_is_accurate_however_early(near):
    times = np.geomspace(1e-6, 100, 9)
    result = eg.Process({"x": 0.0, "v": 0.0}, drift={"x": "v"}, noise={"v": 1}).simulate(times, PATHS, rng=1)
    assert all(near(result.x[:, at] ** 2, time**3 / 3) for at, time in enumerate(times))
    assert result.attrs["steps"] < 5000


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0.0), (1e12, 0.0), (1.0, 1e8)])
def test_the_pilot_is_indifferent_to_units(near, scale, offset):
    model = eg.Process({"x": "c + s"}, {"s": scale, "c": offset}, {"x": "-(x - c)"}, {"x": "s"})
    x = (ends(model, 3, method="weak2") - offset) / scale
    assert near(x, math.exp(-3)) and near((x - math.exp(-3)) ** 2, (1 - math.exp(-6)) / 2)


def test_random_starts_may_use_each_other(near):
    result = eg.Process(
        {"y": "2*x + Uniform(0, 1)", "x": eg.Normal("m", 2)}, {"m": 1}, drift={"x": 1}
    ).simulate([0, 1], PATHS, rng=1)
    assert near(result.x[:, 1], 2) and near((result.x[:, 0] - 1) ** 2, 4)
    assert near((result.y - 2 * result.x)[:, 0] ** 2, 1 / 3)


@pytest.mark.parametrize(
    ("drift", "params", "expected"),
    [
        ("1000 if 3.2 < t < 3.201 else 0", {}, 1.0),
        ("exp(-((t - 6.123)/0.01)^2)", {}, 0.01 * math.sqrt(math.pi)),
        ("t % 1 < 0.001", {}, 0.01),
        ("u", {"u": eg.Table([0, 4, 4.001, 4.002, 10], [0, 0, 1000, 0, 0])}, 1.0),
        (lambda u: u, {"u": eg.Table([0, 2.5, 7], [1, 0, 2], kind="step")}, 8.5),
    ],
)
def test_no_feature_in_time_is_stepped_over(drift, params, expected):
    assert ends(eg.Process({"x": 0.0}, params, {"x": drift}), 10, paths=1) == pytest.approx(
        expected, rel=1e-5
    )


def test_a_stiff_system_gets_an_implicit_scheme():
    drift = {"a": "-0.04*a + 1e4*b*c", "b": "0.04*a - 1e4*b*c - 3e7*b^2", "c": "3e7*b^2"}
    result = eg.Process({"a": 1.0, "b": 0.0, "c": 0.0}, drift=drift).simulate([40, 1e5])

    def rates(_, y):
        a, b, c = y
        return [-0.04 * a + 1e4 * b * c, 0.04 * a - 1e4 * b * c - 3e7 * b**2, 3e7 * b**2]

    reference = integrate.solve_ivp(rates, (0, 1e5), [1, 0, 0], "Radau", [40, 1e5], rtol=1e-9, atol=1e-14).y
    assert result.attrs["method"] == "rosenbrock"
    np.testing.assert_allclose(result.to_dataarray().values[:, 0], reference, rtol=1e-6)


def test_implicit_schemes_are_stable_at_any_step(near):
    model = eg.Process({"x": 0.0}, drift={"x": "-1000*x"}, noise={"x": 1})
    assert near(ends(model, 200, paths=10_000, dt=0.1, method="trapezoidal") ** 2, 1 / 2000)
    assert abs(ends(model, 200, paths=100, dt=0.1, method="implicit")).max() < 0.1
    with pytest.raises(eg.SimulationError, match="overflows.*implicit"):
        ends(model, 200, dt=0.1, method="euler")


def test_an_implicit_step_solves_a_ring_that_needs_pivots():
    size = 30
    names = [f"x{i}" for i in range(size)]
    drift = {name: f"{name} + 5*{names[i - 1]} - 3*{names[(i + 2) % size]}" for i, name in enumerate(names)}
    start = np.sin(np.arange(size)) + 0.1
    result = eg.Process(dict(zip(names, start, strict=True)), drift=drift).simulate(
        1, dt=1, method="implicit"
    )
    matrix = -5 * np.roll(np.eye(size), -1, axis=1) + 3 * np.roll(np.eye(size), 2, axis=1)
    np.testing.assert_allclose(
        result.to_dataarray().values.ravel(), np.linalg.solve(matrix, start), rtol=1e-9
    )


def test_jumps_within_a_diffusion(near):
    model = eg.Process({"x": 0.0}, noise={"x": 1}, jumps=[eg.Jump(2, {"x": 1})])
    x = ends(model, dt=0.5)
    assert near(x, 2) and near((x - 2) ** 2, 3)
    events = model.simulate(20, 5000, rng=1, keep="events").to_dataframe()
    assert stats.kstest(events.groupby("path").time.min(), stats.expon(scale=0.5).cdf).pvalue > 1e-3


def test_a_rate_that_follows_the_diffusion(near):
    """Cameron and Martin: E exp(-integral of W²) is 1/sqrt(cosh(t sqrt 2))."""
    model = eg.Process({"x": 0.0, "n": 0}, noise={"x": 1}, jumps=[eg.Jump("x^2", {"n": 1})])
    n = ends(model, 1.5, "n")
    assert n.dtype == np.int64
    assert near(n == 0, math.cosh(1.5 * math.sqrt(2)) ** -0.5) and near(n, 1.5**2 / 2)


def test_jump_sizes_that_depend_on_state_and_time(near):
    jump = eg.Jump(
        "2*t", {"x": lambda x, size: x * size, "y": "size"}, let={"size": "exp(Normal(0, 0.2)) - 1"}
    )
    result = eg.Process({"x": 1.0, "y": 0.0}, noise={"x": "0.1*x"}, jumps=[jump]).simulate(2, PATHS, rng=1)
    assert near(result.x, math.exp(4 * math.expm1(0.02))) and near(result.y, 4 * math.expm1(0.02))
    assert np.corrcoef(result.x[:, 0], result.y[:, 0])[0, 1] > 0.8


def test_a_branch_on_a_draw_sees_the_same_draw(near):
    def folded():
        draw = 1 * eg.Normal(0, 1)
        return draw if draw > 0 else -draw

    x = ends(eg.Process({"x": folded}))
    assert x.min() > 0 and near(x, math.sqrt(2 / math.pi))


def test_a_drift_that_flips_holds_a_path_on_the_switch():
    result = eg.Process({"x": 3.0}, drift={"x": "0.5 - (x > 0)"}).simulate([1, 20])
    np.testing.assert_allclose(result.x[0], [2.5, 0], atol=1e-4)


def test_one_step_against_a_wall_is_exact_for_a_constant_drift():
    model = eg.Process({"x": 0.0}, {}, {"x": 1}, {"x": 1}, domain={"x": eg.Reflecting(None, 0)})
    assert stats.kstest(-ends(model, 30, dt=30), stats.expon(scale=0.5).cdf).pvalue > 1e-3


def test_a_wall_that_is_also_watched(near):
    model = eg.Process({"x": 0.0}, noise={"x": 1}, domain={"x": eg.Reflecting(0, 1)})
    assert near(model.simulate(20, PATHS, rng=1, until="x >= 1").stop_time, 1)


def test_a_conserved_let_value_does_not_drive_the_step_to_nothing(near):
    noise, let = {"x": {"w": "-y"}, "y": {"w": "x"}}, {"excess": "x^2 + y^2 - 1"}
    result = eg.Process({"x": 1.0, "y": 0.0}, noise=noise, let=let, calculus="stratonovich").simulate(
        1, 10_000, rng=1
    )
    assert near(result.x, math.exp(-0.5)) and result.attrs["steps"] < 1000


def test_a_variable_that_is_pinned_at_the_end(near):
    model = eg.Process({"x": 0.0}, drift={"x": "(1 - x)/(1 - t)"}, noise={"x": 1})
    x = model.simulate([0.5, 1], 10_000, rng=1, method="weak2").x
    assert near((x[:, 0] - 0.5) ** 2, 0.25) and abs(x[:, 1] - 1).max() < 0.1


def test_one_long_path(near):
    model = eg.Process({"x": 0.0}, drift={"x": "-x^3"}, noise={"x": 1})
    assert near(model.simulate(np.arange(1, 2001) * 20.0, rng=1).x ** 4, 0.5)


def test_branches_may_return_different_families(near):
    change = {"x": lambda side: eg.Normal(1, 1) if side > 0 else eg.Exponential(0.5)}
    model = eg.Process({"x": 0.0}, {"side": 1}, jumps=[eg.Jump(1, change)])
    assert near(ends(model), 1) and near(ends(model.with_params(side=-1)), 2)
