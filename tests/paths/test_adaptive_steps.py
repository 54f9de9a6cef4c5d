"""Default steps on models that no single step size serves."""

import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, linalg, special

import ergode as eg
from ergode.engine.kernel import Kernel

PLANE = eg.Process({"x": 0.5, "y": 0.0}, noise={"x": 1, "y": 1})
THREE_HALVES = eg.Process({"v": 1.0}, {"k": 2.0}, {"v": "k*v*(1 - v)"}, {"v": "2*v*sqrt(v)"})
VAN_DER_POL = eg.Process({"x": 2.0, "v": 0.0}, {"mu": 1000}, {"x": "v", "v": "mu*(1 - x^2)*v - x"})
quickly = settings(max_examples=25, deadline=None, derandomize=True)


@pytest.mark.parametrize(
    ("target", "capacity"), [("x^2 + y^2 <= 1e-6", 1e-3), ("abs(x) < 1e-3 and abs(y) < 1e-3", 1.18034e-3)]
)
def test_a_target_far_smaller_than_a_step(near, target, capacity):
    """The chance of meeting it before the unit circle is harmonic, and so a logarithm."""
    result = PLANE.simulate(20, 10_000, rng=1, until=f"({target}) or x^2 + y^2 >= 1")
    met = result.x**2 + result.y**2 < 0.5
    assert near(met, math.log(0.5) / math.log(capacity)) and not near(met, math.log(0.5) / math.log(5e-3))


def test_a_thin_barrier_holds_noisy_paths_back(near):
    model = eg.Process({"x": -0.5}, {"w": 0.03}, {"x": "6*x/w^2*exp(-(x/w)^2)"}, {"x": 1})
    resistance = integrate.quad(lambda x: math.exp(6 * math.exp(-((x / 0.03) ** 2))), -1, 1, points=[0])[0]
    beyond = model.simulate(30, 2000, rng=1, until="abs(x) >= 1").x > 0
    assert near(beyond, 0.5 / resistance) and not near(beyond, 0.25)


def test_a_hazard_within_a_ten_millionth_of_the_run(near):
    pulse = eg.Jump("1e5*exp(-((x - 37)*1e5)^2)", {"n": 1})
    n = eg.Process({"x": 0.0, "n": 0}, drift={"x": 1}, jumps=[pulse]).simulate(100, 2000, rng=1).n
    assert near(n, math.sqrt(math.pi))


@pytest.mark.parametrize(
    ("drift", "area"),
    [
        ("(abs(x - c) < w)/w", 2),
        ("exp(-((x - c)/w)^2)/w", math.sqrt(math.pi)),
        ("w/(w^2 + (x - c)^2)", math.pi),
        ("max(0, 1 - abs(t - c)/w)/w", 1),
    ],
)
def test_no_window_is_too_narrow(drift, area):
    model = eg.Process({"x": 0.0, "y": 0.0}, {"c": 1.0, "w": 1.0}, {"x": 1, "y": drift})

    @quickly
    @given(st.floats(10, 90), st.floats(-7, -4))
    def check(centre, exponent):
        found = model.with_params(c=centre, w=10.0**exponent).simulate(100).y.item()
        assert found == pytest.approx(area, rel=1e-4)

    check()


def test_absorption_of_a_square_root(near):
    """A squared Bessel process of dimension 1/2 has reached 0 by a time that is the inverse of a gamma."""
    model = eg.Process({"x": 0.04}, drift={"x": 0.02}, noise={"x": "0.4*sqrt(x)"})
    stopped = model.simulate(1, 10_000, rng=1, until="x <= 0").stop_time.notnull()
    assert near(stopped, special.gammaincc(0.75, 0.5)) and not near(stopped, 0.53)


def test_the_inverse_of_the_three_halves_model_is_a_square_root_process(near):
    inverse = 1 / THREE_HALVES.simulate(1, 20_000, rng=1).v
    assert near(inverse, 3 - 2 * math.exp(-2)) and not near(inverse, 2.6)


def test_a_weibull_hazard_that_is_infinite_at_each_renewal(near):
    failure = eg.Jump("0.5/sqrt(age)", {"n": 1, "age": "-age"})
    model = eg.Process({"age": 0.0, "n": 0}, drift={"age": 1}, jumps=[failure])
    assert near(model.simulate(1000, 10_000, rng=1, until="n >= 3").stop_time, 6)


def test_many_jumps_between_outputs_leave_the_flow_accurate(near):
    """Driven by a telegraph signal of the same rate, x is uniform."""
    model = eg.Process({"x": 0.0, "on": 0}, drift={"x": "on - x"}, jumps=[eg.Jump(1, {"on": "1 - 2*on"})])
    x = model.simulate(1000, 1000, rng=1).x
    assert near(x**2, 1 / 3) and x.min() >= 0 and x.max() <= 1


def test_a_far_horizon_leaves_the_way_to_the_boundary_accurate(near):
    model = eg.Process({"x": 0.0, "area": 0.0}, drift={"x": 1, "area": "x^2"}, noise={"x": 1})
    assert near(model.simulate(1e6, 20_000, rng=1, until="x >= 1").area, 1 / 3)


def test_a_relaxation_oscillator():
    """The value is LSODA's at a tolerance of 1e-12."""
    result = VAN_DER_POL.simulate(3000)
    assert result.attrs["method"] == "rosenbrock" and result.attrs["steps"] < 50_000
    assert result.x.item() == pytest.approx(-1.5106069, rel=1e-6)


def test_an_eccentric_orbit_closes():
    drift = {"x": "u", "y": "v", "u": "-x/(x^2 + y^2)^1.5", "v": "-y/(x^2 + y^2)^1.5"}
    result = eg.Process({"x": 0.01, "y": 0.0, "u": 0.0, "v": 199**0.5}, drift=drift).simulate(21 * math.pi)
    assert result.attrs["method"] == "rk45" and result.attrs["steps"] < 50_000
    assert result.x.item() == pytest.approx(-1.99, abs=1e-5) and abs(result.y.item()) < 1e-5


def test_chaos_without_noise_warns():
    drift = {"x": "10*(y - x)", "y": "x*(28 - z) - y", "z": "x*y - 8/3*z"}
    with pytest.warns(eg.AccuracyWarning, match="chaotic"):
        eg.Process({"x": 1.0, "y": 1.0, "z": 1.0}, drift=drift).simulate(60)


def test_an_equality_is_met():
    result = eg.Process({"x": 0.0}, drift={"x": 1.1}).simulate(9, until="x == 3")
    assert result.stop_time.item() == pytest.approx(3 / 1.1)


def test_ten_thousand_events_keep_time():
    model = eg.Process({"x": 0.0}, drift={"x": "2 - x"}, events=[eg.Event({"x": 0}, when="x >= 1")])
    assert model.simulate(10_000.5 * math.log(2)).x.item() == pytest.approx(2 - math.sqrt(2), abs=1e-5)


@pytest.mark.parametrize(("method", "order"), [("rk45", 5), ("rosenbrock", 4)])
def test_the_order_of_equal_steps(method, order, monkeypatch):
    monkeypatch.setattr("ergode.paths.methods.CONTROLLED", ())
    model, steps = eg.Process({"x": 1.0}, drift={"x": "-2*t*x^2"}), 2.0 ** -np.arange(4, 7)
    errors = [model.simulate(2, dt=dt, method=method).x.item() - 0.2 for dt in steps]
    assert np.polyfit(np.log(steps), np.log(np.abs(errors)), 1)[0] == pytest.approx(order, abs=0.3)


@pytest.mark.parametrize("size", [3, 26])
def test_any_stable_linear_flow_is_its_matrix_exponential(size):
    names = [f"x{i}" for i in range(size)]
    drift = {x: f"a[{i}]*({names[i - 1]} - {x}) + b*({names[i - 2]} - {x})" for i, x in enumerate(names)}
    start = np.cos(np.arange(size))
    model = eg.Process(dict(zip(names, start, strict=True)), {"a": np.ones(size), "b": 1.0}, drift)

    @settings(quickly, max_examples=12)
    @given(st.integers(0, 2**32), st.floats(0, 7), st.floats(-12, 12))
    def check(seed, stiffness, unit):
        rates, one = 10 ** np.random.default_rng(seed).uniform(0, stiffness, size), np.eye(size)
        matrix = rates[:, None] * (np.roll(one, -1, axis=1) - one) + np.roll(one, -2, axis=1) - one
        result = model.with_params(a=rates / 10**unit, b=1 / 10**unit).simulate(0.3 * 10**unit)
        np.testing.assert_allclose(
            result.to_dataarray().values.ravel(), linalg.expm(0.3 * matrix) @ start, atol=3e-6
        )

    check()


def test_the_same_bits_at_any_width_and_from_several_threads(monkeypatch):
    def call(k):
        return THREE_HALVES.with_params(k=k).simulate([0.5, 1], 300, rng=2, until="v > 5")

    values = [1.0, 2.0, 3.0] * 2
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(call, values))
    monkeypatch.setattr(Kernel, "width_for", lambda *_: 1)
    for k, result in zip(values, together, strict=True):
        xr.testing.assert_identical(result, call(k))


@pytest.mark.skipif(os.name != "posix", reason="sends itself a signal")
def test_ctrl_c_ends_an_endless_pilot():
    VAN_DER_POL.simulate(1)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        VAN_DER_POL.with_params(mu=1).simulate(1e9)
        time.sleep(1)


def test_a_run_that_would_never_end_is_refused():
    with pytest.raises(eg.SimulationError, match=r"over 1e\+12 steps"):
        VAN_DER_POL.with_params(mu=1).simulate(1e13)


def test_long_steps_do_not_glide_over_a_washboard(near):
    """The late speed is the period over the mean time to cross one, which is a double integral."""
    period, x = 2 * math.pi / 3, np.linspace(0, 2 * math.pi / 3, 401)

    def potential(x):
        return np.cos(3 * x) / 3 - 0.5 * x

    inner = integrate.simpson(np.exp(2 * (potential(x[:, None]) - potential(x[:, None] - x))), x=x)
    speed = period * -math.expm1(-period) / (2 * integrate.simpson(inner, x=x))
    ends = (
        eg.Process({"x": 0.0}, drift={"x": "0.5 + sin(3*x)"}, noise={"x": 1})
        .simulate([20, 100], 4000, rng=1)
        .x
    )
    assert near(ends[:, 1] - ends[:, 0], 80 * speed) and not near(ends[:, 1] - ends[:, 0], 83 * speed)


@pytest.mark.parametrize("dt", [None, 0.05])
def test_a_condition_that_turns_true_across_the_seam_of_a_circle(near, dt):
    circle = {"x": eg.Periodic(-2, 2)}
    noisy = eg.Process({"x": 0.0}, noise={"x": 1}, domain=circle)
    assert near(noisy.simulate(100, 20_000, rng=1, dt=dt, until="x >= 1").stop_time, 2)
    steady = eg.Process({"x": 0.0}, drift={"x": -1}, domain=circle)
    assert steady.simulate(9, dt=dt, until="x >= 1.9999").stop_time.item() == pytest.approx(2)


def test_long_steps_do_not_escape_a_bounded_drift(near):
    """The stationary law is Laplace's."""
    x = eg.Process({"x": 0.0}, drift={"x": "-sign(x)"}, noise={"x": 1}).simulate(1000, 1000, rng=1).x
    assert near(abs(x), 0.5) and not near(abs(x), 0.65)


def test_long_steps_do_not_spread_paths_evenly_round_a_circle(near):
    model = eg.Process({"x": 0.5}, drift={"x": "-x"}, noise={"x": 1}, domain={"x": eg.Periodic(-1, 1)})
    squares = model.simulate(300, 1000, rng=1).x ** 2
    assert near(squares, 0.5 - math.exp(-1) / (math.sqrt(math.pi) * math.erf(1))) and not near(squares, 1 / 3)


@pytest.mark.parametrize("size", [1, 30], ids=["in registers", "in memory"])
def test_steps_pass_close_outputs(size):
    times, rates = np.linspace(0, 10, 5001), np.linspace(1, 2, size)
    drift = {f"x{at}": f"{rate}*x{at}*(1 - x{at})" for at, rate in enumerate(rates)}
    result = eg.Process(dict.fromkeys(drift, 0.01), drift=drift, let={"clock": "t"}).simulate(times, 3)
    assert result.attrs["method"] == "rk45" and result.attrs["steps"] < 500
    assert (result["clock"] == times).all()
    for name, rate in zip(drift, rates, strict=True):
        assert abs(result[name] - 1 / (1 + 99 * np.exp(-rate * times))).max() < 1e-6


def test_a_passed_output_sees_an_event_that_rounding_puts_just_after_it():
    times, events = np.arange(1001) / 100, [eg.Event(at=3 * 0.1, set={"x": 1})]
    result = eg.Process({"x": 1.0}, drift={"x": "-x^2"}, events=events).simulate(times)
    assert result.attrs["steps"] < 500
    assert abs(result["x"] - 1 / (1 + times - 0.3 * (times >= 0.3))).max() < 1e-5


def test_passed_outputs_see_events_and_walls():
    times = np.arange(1, 3001) / 1000
    events = [eg.Event(at=1.5, set={"x": 1}), eg.Event(when="y >= 1.23456", set={"y": 0})]
    drift, domain = {"x": "-x^2", "y": 1, "angle": 3}, {"angle": eg.Periodic(0, 1.0001)}
    model = eg.Process({"x": 1.0, "y": 0.0, "angle": 0.0}, drift=drift, events=events, domain=domain)
    result = model.simulate(times)
    assert result.attrs["steps"] < 1000
    exact = {"x": 1 / (1 + times - 1.5 * (times >= 1.5)), "y": times % 1.23456, "angle": 3 * times % 1.0001}
    for name, values in exact.items():
        assert abs(result[name] - values).max() < 1e-5


def test_no_step_leaps_from_the_crest_of_a_hazard(near):
    pulse = eg.Jump("1e5*exp(-((x - 37)*1e5)^2)", {"n": 1})
    n = eg.Process({"x": 0.0, "n": 0}, drift={"x": 1}, jumps=[pulse]).simulate(100, 40_000, rng=1).n
    assert near(n, math.sqrt(math.pi)) and not near(n, 1.82)


def beside_noise(start, drift):
    return eg.Process({**start, "w": 0.0}, drift={**drift, "w": "-w"}, noise={"w": 1})


def test_chaos_beside_noise_is_followed_while_it_can_be():
    start, drift = dict.fromkeys("xyz", 1.0), {"x": "10*(y - x)", "y": "x*(28 - z) - y", "z": "x*y - 8/3*z"}
    early = beside_noise(start, drift).simulate(10, 2, rng=1)
    assert abs(early.x + 4.9026875).max() < 4e-5 and early.attrs["steps"] < 20_000
    with pytest.warns(eg.AccuracyWarning, match="chaotic"):
        late = beside_noise(start, drift).simulate([299, 300], 2, rng=1)
    # Long implicit steps come to rest at an unstable point.
    assert abs(late.x.diff("time")).min() > 1e-3 and late.attrs["steps"] < 10**6


@pytest.mark.filterwarnings("error")
def test_kicks_at_random_times_are_not_taken_for_chaos():
    spike = eg.Event({"v": 0, "w": "w + 0.3"}, when="v >= 1")
    drift = {"v": "1.5 - v - w", "w": "-2*w"}
    neuron = eg.Process({"v": 0.0, "w": 0.0}, drift=drift, noise={"v": 0.5}, events=[spike])
    assert neuron.simulate(np.linspace(0, 3000, 50), rng=1).attrs["steps"] > 200_000


def test_ringing_in_a_variable_without_spread_counts_as_bias():
    start, drift = {"a": 2.0, "b": 0.0}, {"a": "-1e5*(a - b)", "b": "a - 2*b + 1"}
    exact = 1 + linalg.expm(10 * np.array([[-1e5, 1e5], [1, -2]]))[0] @ [1, -1]
    assert abs(beside_noise(start, drift).simulate(10, 2, rng=1).a - exact).max() < 1e-5
