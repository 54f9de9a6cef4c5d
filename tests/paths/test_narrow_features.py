"""Models on which long steps of any length agree with each other, and are wrong."""

import math

import numpy as np
import pandas as pd
import pytest

import ergode as eg


def test_a_particle_is_turned_back_by_a_narrow_barrier():
    model = eg.Process({"x": -30.0, "v": 1.0}, drift={"x": "v", "v": "8*x*exp(-x*x)"})
    assert model.simulate(100).v.item() == pytest.approx(-1, abs=1e-4)


def test_a_projectile_grazes_a_height():
    model = eg.Process({"h": 0.0, "v": 10.0}, drift={"h": "v", "v": -10})
    assert model.simulate(100, until="h >= 4.9").stop_time.item() == pytest.approx(1 - 0.02**0.5, rel=1e-4)


def test_a_step_across_a_whole_band_is_seen():
    result = eg.Process({"x": 0.0}, drift={"x": 1}).simulate(100, until="abs(x - 37.3) < 1e-4", dt=20)
    assert result.stop_time.item() == pytest.approx(37.2999)


@pytest.mark.parametrize(
    ("rate", "mean"), [("5*exp(-4*(x - 37)^2)", 2.5 * math.pi**0.5), ("5*(37 < x < 38)", 5)]
)
def test_a_hazard_at_one_age(near, rate, mean):
    model = eg.Process({"x": 0.0, "n": 0}, drift={"x": 1}, jumps=[eg.Jump(rate, {"n": 1})])
    assert near(model.simulate(100, 2000, rng=1).n, mean)


def test_a_phase_variable():
    tick = eg.Event({"n": "n + 1"}, when="sin(2*pi*x) > 0.5")
    result = eg.Process(
        {"x": 0.0, "y": 0.0, "n": 0}, drift={"x": 1, "y": "cos(2*pi*x)"}, events=[tick]
    ).simulate(100)
    assert abs(result.y.item()) < 1e-3 and result.n.item() == 100


def test_a_captured_schedule_that_multiplies_a_count_starting_at_zero(near):
    schedule = np.zeros(366)
    schedule[100] = 0.5
    jumps = [eg.Jump(lambda t, n: schedule[int(t)] * n, {"s": 1}), eg.Jump(1, {"n": 1})]
    assert near(eg.Process({"n": 0, "s": 0}, jumps=jumps).simulate(365, 200, rng=1).s, 50.25)


@pytest.mark.filterwarnings("ignore::ergode.errors.SpeedWarning")
@pytest.mark.parametrize(
    "drift", [lambda t: float(int(4 * t) in {1, 3}), lambda t: {1: 2.0}.get(int(4 * t), 0.0)]
)
def test_a_look_up_in_a_set_or_a_dict(drift):
    assert eg.Process({"x": 0.0}, drift={"x": drift}).simulate(1).x.item() == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("dt", [None, 0.01])
def test_endless_bounces_are_an_error_and_not_a_fall_through_the_floor(dt):
    ball = eg.Process(
        {"h": 1.0, "v": 0.0}, drift={"h": "v", "v": -9.81}, events=[eg.Event({"v": "-0.8*v"}, when="h <= 0")]
    )
    with pytest.raises(eg.SimulationError, match=r"At t = 4\.0.*ever faster"):
        ball.simulate(10, dt=dt, method="weak2")


def test_a_running_maximum(near):
    model = eg.Process({"x": 0.0, "m": 0.0}, noise={"x": 1}, events=[eg.Event({"m": "x"}, when="x > m")])
    assert near(model.simulate(1, 2000, rng=1).m, math.sqrt(2 / math.pi))


def test_labels_that_look_like_positions_are_refused():
    with pytest.raises(eg.ModelError, match="to_numpy"):
        eg.Process({"x": 0.0}, {"a": pd.Series([0.1, 0.2], index=[1, 2])})


def test_a_rare_jump_into_a_much_faster_regime():
    model = eg.Process(
        {"x": 1.0, "k": 0}, drift={"x": "-(1 + 50*k)*(x - 1 - k)"}, jumps=[eg.Jump("1e-4*(k == 0)", {"k": 1})]
    )
    result = model.simulate(1, 50_000, rng=1)
    assert result.k.sum() > 0 and result.x.min() >= 1 and result.x.max() <= 2


def test_a_thin_stiff_layer_before_a_pole():
    model = eg.Process({"c": 10.0}, drift={"c": "-c/(0.01 + c)"}, noise={"c": "0.01*c"})
    assert abs(model.simulate(100, 1000, rng=1).c).max() < 1e-6


def test_walls_at_which_the_noise_vanishes_add_no_push(near):
    walls = {"x": eg.Reflecting(0, 1)}
    model = eg.Process({"x": 0.3}, {"a": 0.1}, {"x": "a*(1 - 4*x)"}, {"x": "sqrt(x*(1 - x))"}, domain=walls)
    x = model.simulate(2, 20_000, rng=1).x
    assert x.min() >= 0 and x.max() <= 1 and near(x, 0.25 + 0.05 * math.exp(-0.8))
    assert near(model.with_params(a=0).simulate(2, 20_000, rng=1).x, 0.3)


def test_event_times_meet_output_times_that_differ_by_rounding():
    model = eg.Process({"x": 0.0}, events=[eg.Event({"x": "x + 1"}, at=np.arange(1, 8) * 0.1)])
    assert model.simulate(np.arange(1, 8) / 10).x.values.tolist() == [list(range(1, 8))]


def test_a_decay_keeps_its_late_digits():
    model = eg.Process({"c": 1e6}, drift={"c": "-c - 1e-30*c^2"})
    assert model.simulate(30).c.item() == pytest.approx(1e6 * math.exp(-30), rel=0.01)


def test_a_far_horizon_costs_nothing_once_all_have_stopped(near):
    assert near(
        eg.Process({"x": 0.0}, noise={"x": 1}).simulate(1e9, 10_000, rng=1, until="abs(x) >= 1").stop_time, 1
    )


def test_a_level_that_leaps():
    tick = eg.Event({"n": "n + 1"}, when="x % 1 < 0.1")
    assert eg.Process({"x": 0.0, "n": 0}, drift={"x": 1}, events=[tick]).simulate(9.5).n.item() == 10


def test_a_rate_looked_up_by_the_day_is_exact(near):
    daily = [0.0, 5.0, 0.0, 0.0, 2.0, 0.0]
    for rate in ("r[floor(t)]*(1 + sin(2*pi*t))", lambda t: daily[int(t)] * (1 + math.sin(2 * math.pi * t))):
        result = eg.Process({"n": 0}, {"r": daily}, jumps=[eg.Jump(rate, {"n": 1})]).simulate(
            [1, 5], 50_000, rng=1
        )
        assert result.attrs["method"] == "gillespie"
        assert not result.n[:, 0].any() and near(result.n[:, 1], 7)


def test_a_few_huge_paths_do_not_hide_the_error_in_the_others(near):
    model = eg.Process({"x": 1.0, "total": 0.0}, drift={"total": "x"}, noise={"x": "3*x"})
    x = model.simulate(5, 10_000, rng=1)["x"]
    assert x.min() > 0 and near(np.log(x), -22.5) and not near(np.log(x), -23.2)


def test_rare_far_jumps_do_not_hide_the_error_in_the_other_paths(near):
    jumps = [eg.Jump(0.02, {"x": 1e4, "n": 1})]
    model = eg.Process({"x": 0.0, "n": 0}, {}, {"x": "-x^3*(n == 0)"}, {"x": 1}, jumps=jumps)
    ends = model.simulate(5, 10_000, rng=1)
    fourth = ends.x.values[ends.n.values == 0] ** 4
    assert near(fourth, 0.5) and not near(fourth, 0.6)


def test_paths_stop_where_their_noise_does(near):
    x = eg.Process({"x": 1.0}, noise={"x": "x > 0"}).simulate(1, 10_000, rng=1)["x"]
    exact = math.erfc(0.5**0.5)
    assert x.quantile(0.01) > -0.01 and near(x <= 0, exact) and not near(x <= 0, 0.85 * exact)


def test_a_watched_variable_is_pushed_off_its_wall(near):
    model = eg.Process({"x": 0.0}, {}, {"x": -20}, {"x": 1}, domain={"x": eg.Reflecting(0, None)})
    ends = model.simulate(1, 10_000, rng=1, until="x >= 5", dt=0.1)
    assert near(ends.x, 1 / 40) and not near(ends.x, 1 / 36)


def test_a_hazard_that_is_0_for_long_and_then_huge(near):
    model = eg.Process({"age": 0.0, "n": 0}, drift={"age": 1}, jumps=[eg.Jump("50*age^49", {"n": 1})])
    lives = model.simulate(20, 1000, rng=1, until="n > 0").stop_time
    assert near(lives, math.gamma(1.02)) and not near(lives, 1)


def test_a_noise_that_another_variable_switches_keeps_long_steps(near):
    noise = {"x": "1 if y > 0 else 3", "y": 1}
    ends = eg.Process({"x": 0.0, "y": 0.0}, drift={"x": "-x", "y": "-y"}, noise=noise).simulate(
        2, 10_000, rng=1
    )
    assert ends.attrs["dt"] > 0.02 and near(ends.x**2, 2.5 * (1 - math.exp(-4)))


@pytest.mark.parametrize(
    "noise", ["sqrt(x) if x > 0 else 0", "sqrt(x) if x > 1e-12 else 0", "(x > 0) + 1.2*(x <= 0)"]
)
def test_a_switch_at_which_a_noise_hardly_leaps_keeps_long_steps(near, noise):
    ends = eg.Process({"x": 0.1}, drift={"x": "0.1 - x"}, noise={"x": noise}).simulate(2, 10_000, rng=1)
    assert ends.attrs["dt"] > 0.01 and near(ends.x, 0.1)
