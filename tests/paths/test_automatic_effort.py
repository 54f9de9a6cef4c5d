"""Ordinary models get no more automatic steps than they need, and keep what equal steps promise."""

import math

import numpy as np
import pytest

import ergode as eg

BOX = {"x": eg.Reflecting(0, 1)}


def test_free_motion_between_walls_is_exact_with_long_steps(near):
    model, times = eg.Process({"x": 0.3}, noise={"x": 1}, domain=BOX), [0.1, 1000]
    result = model.simulate(times, 20_000, rng=1)
    wave = np.cos(np.pi * result.x)
    assert near(wave[:, 0], math.cos(0.3 * math.pi) * math.exp(-(math.pi**2) * 0.05)) and near(wave[:, 1], 0)
    assert near(result.x[:, 1] ** 2, 1 / 3) and result.attrs["steps"] < 2000


def test_a_drift_between_walls_reaches_its_exponential_law(near):
    result = eg.Process({"x": 0.3}, drift={"x": 1}, noise={"x": 1}, domain=BOX).simulate(20, 10_000, rng=1)
    mean = 1 / (1 - math.exp(-2)) - 0.5
    assert near(result.x, mean) and near((result.x - mean) ** 2, 0.25 - 0.25 / math.sinh(1) ** 2)
    assert not near(result.x, 0.5) and result.attrs["steps"] < 10_000


@pytest.mark.parametrize("jumps", [[], [eg.Jump(0.01, {"n": 1})]])
def test_steps_grow_after_a_transient_even_with_one_output(near, jumps):
    model = eg.Process({"x": 30.0, "n": 0}, drift={"x": "-x^3"}, noise={"x": 2**0.5}, jumps=jumps)
    result = model.simulate(20, 10_000, rng=1)
    assert near(result.x**4, 1) and not near(result.x**4, 1.2) and result.x.shape == (10_000, 1)
    assert result.attrs["steps"] < 10_000  # Equal steps are unstable at the start unless there are 20,000.


def test_dry_friction_comes_to_rest():
    """Each half swing loses twice the friction: 3, -2.2, 1.4, -0.6, -0.2."""
    result = eg.Process({"x": 3.0, "v": 0.0}, drift={"x": "v", "v": "-x - 0.4*sign(v)"}).simulate(30)
    assert result.x.item() == pytest.approx(-0.2, abs=3e-4)


def test_the_settings_of_a_flow_can_be_passed_back():
    events = [eg.Event({"on": 0}, when="x >= 21"), eg.Event({"on": 1}, when="x <= 19")]
    model = eg.Process({"x": 18.0, "on": 1}, drift={"x": "2*on - 0.1*(x - 10)"}, events=events)
    first = model.simulate(200)
    for dt in (first.attrs["dt"], 0.01):
        again = model.simulate(200, dt=dt, method=first.attrs["method"])
        assert again.x.item() == pytest.approx(first.x.item(), abs=1e-5)
        assert again.attrs["dt"] <= dt and again.attrs["steps"] >= 200 / dt


def test_close_rows_of_a_sweep_have_close_paths_though_steps_adapt():
    model = eg.Process({"x": 1.0}, {"s": 1}, {"x": "2/(1 + x^2) - x"}, {"x": "s"})
    x = model.simulate(5, 3000, rng=1, sweep={"s": [0.7, 0.70001]}).x.values
    assert (x[1] - x[0]).std() < 2e-5


def test_close_outputs_add_no_steps_on_a_switch():
    times = np.linspace(0, 10, 100_001)  # With thousands of steps between each two, this would take minutes.
    result = eg.Process({"x": 1.0}, drift={"x": "0.5 - 1.5*(x > 0)"}).simulate(times)
    np.testing.assert_allclose(result.x[0], np.maximum(1 - times, 0), atol=2e-4)


def test_a_root_noise_is_not_followed_to_its_wall_if_the_boundary_is_elsewhere(near):
    """x - 0.02*t is a martingale, so the mean time to rise by 0.06 is 3."""
    model = eg.Process({"x": 0.04}, {}, {"x": 0.02}, {"x": "0.4*sqrt(x)"}, domain={"x": eg.NonNegative()})
    stop_time = model.simulate(100, 10_000, rng=1, until="x >= 0.1").stop_time
    assert near(stop_time, 3) and not near(stop_time, 3.3)


def test_a_long_sweep_is_summarised_as_its_paths_are():
    model = eg.Process({"x": 0.0}, {"a": 1}, {"x": "a - x"}, {"x": 1})
    options = {"rng": 1, "dt": 0.1, "sweep": {"a": np.linspace(0, 1, 101)}, "threads": 2}
    paths, summary = (model.simulate([1, 2], 50, keep=keep, **options) for keep in ("paths", "summary"))
    np.testing.assert_allclose(summary.x_mean, paths.x.mean("path"), atol=1e-12)
    np.testing.assert_allclose(summary.x_sd, paths.x.std("path", ddof=1))


def test_a_long_sweep_finds_its_resonant_row():
    swing = eg.Process(
        {"x": 0.0, "v": 0.0}, {"w": 1.0}, {"x": "v", "v": "-x - 0.02*v + cos(w*t)"}, {"v": 0.05}
    )
    frequencies = np.linspace(0.2, 0.4, 70)
    frequencies[[10, 30]] = 1.0, 3.0
    swept = swing.simulate(100, rng=1, sweep={"w": frequencies})
    assert swept.attrs["dt"] <= swing.simulate(100, rng=1).attrs["dt"]


def test_a_swept_event_may_fall_on_a_switch():
    reset = eg.Event({"x": 0}, at="k")
    model = eg.Process({"x": 0.0}, {"k": 0.2}, {"x": "1 + (t > 0.5)"}, events=[reset])
    ends = model.simulate(1, sweep={"k": [0.2, 0.5]}).x
    np.testing.assert_allclose(ends.values.ravel(), [1.3, 1.0])
