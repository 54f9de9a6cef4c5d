"""`until` and events."""

import math

import numpy as np
import pytest
from scipy import stats

import ergode as eg

PATHS = 100_000
WIENER = eg.Process({"x": 0.0}, noise={"x": 1})


@pytest.mark.parametrize("dt", [None, 0.01])
@pytest.mark.parametrize("until", ["abs(x) >= 1", "not -1 < x < 1", lambda x: x > 1 or x < -1, "x^2 > 1"])
def test_brownian_motion_leaves_an_interval_after_a_mean_time_of_one(near, until, dt):
    result = WIENER.simulate(30, 30_000, rng=1, until=until, dt=dt)
    assert near(result.stop_time, 1) and not near(result.stop_time, 1.12)
    np.testing.assert_allclose(abs(result.x), 1, atol=1e-9)


def test_exit_side_and_time_with_a_drift(near):
    result = eg.Process({"x": 0.0}, drift={"x": 1}, noise={"x": 1}).simulate(
        30, PATHS, rng=1, until="abs(x) >= 1"
    )
    assert near(result.x > 0, 0.880797) and near(result.stop_time, 0.761594)


def test_one_step_gives_the_exact_law_of_the_passage_time_and_of_the_other_variable(near):
    model = eg.Process({"x": 0.0, "y": 0.0}, noise={"x": 1, "y": 1}, correlation={("x", "y"): 0.6})
    result = model.simulate(4, PATHS, rng=1, until="x >= 1", dt=4)
    times = result.stop_time.values
    stopped = ~np.isnan(times)
    assert near(stopped, stats.levy.cdf(4))
    assert stats.kstest(times[stopped], lambda t: stats.levy.cdf(t) / stats.levy.cdf(4)).pvalue > 1e-3
    standard = (result.y.values[stopped, 0] - 0.6) / np.sqrt(0.64 * times[stopped])
    assert stats.kstest(standard, "norm").pvalue > 1e-3
    assert (result.x.values[~stopped] < 1).all()


def test_a_moving_boundary_and_a_disc(near):
    result = WIENER.simulate(40, PATHS, rng=1, until="x >= 1 + t/2")
    assert near(result.stop_time.notnull(), math.exp(-1))
    plane = eg.Process({"x": 0.0, "y": 0.0}, noise={"x": 1, "y": 1})
    assert near(plane.simulate(10, PATHS, rng=1, until="x^2 + y^2 >= 1").stop_time, 0.5)


def test_a_crossing_counts_only_while_the_rest_of_the_condition_holds(near):
    result = WIENER.simulate(2, PATHS, rng=1, until="x >= 0 and t >= 1")
    assert result.stop_time.min() == 1
    assert near(result.stop_time == 1, 0.5) and near(result.stop_time.isnull(), 0.25)  # The arcsine law.


def test_a_stopped_path_keeps_its_state_and_its_let_values():
    model = eg.Process({"x": 0.0}, drift={"x": 2}, let={"both": "x + t"})
    result = model.simulate([0, 0.25, 1, 2], until="x > 1")
    np.testing.assert_allclose(result.x[0], [0, 0.5, 1, 1])
    np.testing.assert_allclose(result.both[0], [0, 0.75, 1.5, 1.5])
    assert float(result.stop_time[0]) == pytest.approx(0.5)
    assert model.simulate([0, 1], until="x >= 0").stop_time.item() == 0
    assert np.isnan(model.simulate([0, 1], until="x < 0").stop_time.item())


def test_jumps_and_crossings_compete_fairly(near):
    """The chance of reaching 1 before an exponential time of rate 2 is exp(-2)."""
    model = eg.Process({"x": 0.0, "n": 0}, noise={"x": 1}, jumps=[eg.Jump(2, {"n": 1})])
    for dt in (None, 1.0):
        result = model.simulate(12, PATHS, rng=1, until="x >= 1 or n >= 1", dt=dt)
        assert near(result.n == 0, math.exp(-2)) and near(result.stop_time, (1 - math.exp(-2)) / 2)


def test_a_formula_may_be_undefined_beyond_the_boundary(near):
    """Feller's diffusion is absorbed by time t with probability exp(-2 x/t)."""
    result = eg.Process({"x": 1.0}, noise={"x": "sqrt(x)"}).simulate(1, 20_000, rng=1, until="x <= 0")
    assert near(result.stop_time.notnull(), math.exp(-2))


def test_a_condition_that_cannot_be_traced_is_still_unbiased(near):
    def outside(x):
        while abs(x) > 1:
            return True
        count = 0
        while x > 2:
            x, count = x / 2, count + 1
        return count > 0

    result = WIENER.simulate(10, 4000, rng=1, until=outside)
    assert result.attrs["tier"] == "scalar"
    assert near(result.stop_time.fillna(10), 1)


def test_timed_events_act_exactly_at_their_times():
    events = [eg.Event({"x": "x + dose"}, at=[0, "gap", "2*gap"]), eg.Event({"k": "2*k"}, at=2)]
    model = eg.Process({"x": 0.0}, {"k": 1.0, "dose": 5, "gap": 0.7}, {"x": "-k*x"}, events=events)
    result = model.simulate([0, 0.7, 3])
    doses = sum(5 * math.exp(-(2 - at) - 2) for at in (0, 0.7, 1.4))
    np.testing.assert_allclose(result.x[0], [5, 5 + 5 * math.exp(-0.7), doses], rtol=1e-4)
    np.testing.assert_array_equal(result.k[0], [1, 1, 2])
    assert model.with_params(gap=5).simulate(1).x.item() == pytest.approx(5 / math.e, rel=1e-5)


def test_an_event_assigns_all_at_once_and_can_bring_on_another():
    events = [eg.Event({"a": "b", "b": "a"}, at=1), eg.Event({"n": "n + 1"}, when="a > b")]
    result = eg.Process({"a": 1, "b": 2, "n": 0}, events=events).simulate([0.5, 1, 9])
    assert result.to_dataarray().values[:, 0].tolist() == [[1, 2, 2], [2, 1, 1], [0, 1, 1]]


def test_a_bouncing_ball():
    bounce = eg.Event({"v": "-0.8*v", "n": "n + 1"}, when="h <= 0")
    result = eg.Process({"h": 1.0, "v": 0.0, "n": 0}, drift={"h": "v", "v": -2}, events=[bounce]).simulate(3)
    assert result.n.item() == 2
    assert result.h.item() == pytest.approx(1.28 * 0.4 - 0.4**2, rel=1e-4)


@pytest.mark.parametrize("when", ["x > 0.3", "x >= 0.3", "t > 0.1", "x > t + 0.2"])
def test_an_event_fires_once_while_its_condition_stays_true(when):
    model = eg.Process(
        {"x": 0.0, "n": 0, "at": 0.0}, drift={"x": 3}, events=[eg.Event({"n": "n + 1", "at": "t"}, when=when)]
    )
    result = model.simulate(1, dt=0.07)
    assert result.n.item() == 1 and result["at"].item() == pytest.approx(0.1)


@pytest.mark.parametrize(("at_start", "count"), [(True, 1), (False, 0)])
def test_a_condition_that_holds_at_the_start(at_start, count):
    event = eg.Event({"n": "n + 1"}, when="t < 5", at_start=at_start)
    assert eg.Process({"n": 0}, events=[event]).simulate(1).n.item() == count


def test_a_neuron_that_resets_fires_as_often_as_its_input_allows(near):
    """x + n is Brownian motion with drift, whatever the resets do; n is the floor of its maximum."""
    reset = eg.Event({"x": 0, "n": "n + 1"}, when="x >= 1")
    model = eg.Process({"x": 0.0, "n": 0}, drift={"x": 1}, noise={"x": 1}, events=[reset])
    expected = sum(stats.invgauss(1 / level, scale=level**2).cdf(5) for level in range(1, 40))
    for dt in (None, 2.5):
        result = model.simulate(5, PATHS, rng=1, dt=dt)
        assert near(result.n, expected) and near((result.x + result.n - 5) ** 2, 5)


def test_absorption_where_the_noise_vanishes(near):
    """Wright and Fisher's diffusion converges slowly, and coarse steps agree on a wrong answer."""
    result = eg.Process({"x": 0.3}, noise={"x": "sqrt(x*(1 - x))"}).simulate(
        20, 10_000, rng=1, until="x <= 0 or x >= 1"
    )
    assert near(result.stop_time, -2 * (0.3 * math.log(0.3) + 0.7 * math.log(0.7))) and near(result.x, 0.3)


def _stepper(step, rate=1, **parts):
    return eg.Process({"x": 0.0}, jumps=[eg.Jump(rate, {"x": step})], params={"h": 0.1}, **parts)


@pytest.mark.parametrize(
    ("step", "until", "jumps"),
    [
        (0.1, "x >= 1", 10),
        (0.1, "x > 0.3", 4),
        (0.01, "x == 25", 2500),
        ("h", "x >= 3*h", 3),
        (0.1, "abs(x - 100) <= 0.1", 999),
        (-0.1, "x + 0.8 <= 0", 8),
        (1 / 3, "x >= 2", 6),
        (math.pi, "x >= 4*pi", 4),
        (1e-12, "x > 2.5e-12", 3),
    ],
)
def test_decimal_steps_meet_a_threshold_exactly(step, until, jumps):
    assert _stepper(step).simulate(1e4, rng=1, until=until, keep="events").sizes["event"] == jumps


def test_rates_events_and_walls_see_decimal_steps_exactly():
    def end(model, **options):
        return np.unique(model.simulate(500, 20, rng=1, **options).x).tolist()

    assert end(_stepper(0.1, "x < 1")) == [1.0]
    assert end(_stepper("h", "x < 3*h")) == [0.3]
    assert end(_stepper(0.1, "x < 1", events=[eg.Event({"x": 7}, when="x > 0.3 and x < 0.4")])) == [1.0]
    assert end(_stepper(0.1, domain={"x": eg.Periodic(0, 0.7)}), until="x == 0.1 and t > 50") == [0.1]
    falling = eg.Process({"x": 0.3}, jumps=[eg.Jump("x", {"x": -0.1})], domain={"x": eg.NonNegative()})
    assert end(falling) == [0.0]
    ticks = eg.Process({"x": 0.0}, events=[eg.Event({"x": "x + 0.1"}, at=list(range(1, 20)))])
    assert ticks.simulate(30, until="x >= 1").stop_time == 10


def test_a_large_network_takes_decimal_steps_exactly():
    names = [f"x{number}" for number in range(200)]
    jumps = [eg.Jump(f"{name} < 1", {name: 0.1}) for name in names]
    paths = eg.Process(dict.fromkeys(names, 0.0), jumps=jumps).simulate(100, rng=1)
    assert (paths.to_dataarray() == 1).all()


@pytest.mark.parametrize(
    ("model", "until", "mean"),
    [
        (_stepper(0.1, "1 if x < 0.8 else 0.1"), "x >= 1", 28),
        (_stepper(0.1, "1 if x <= 0.3 else 0.1"), "x >= 5*h", 14),
        (_stepper(0.1, events=[eg.Event({"x": 5}, when="x > 0.3")]), "x >= 1", 4),
        (_stepper(-0.1, "3 + 10*x", domain={"x": eg.Reflecting(-0.3, None)}), "x <= -0.3", 11 / 6),
        (_stepper("h", domain={"x": eg.Periodic("-h", "3*h")}), "x < 0", 3),
    ],
)
def test_a_passage_by_decimal_steps_is_the_same_from_paths_and_the_equation(near, model, until, mean):
    assert float(model.first_passage(until)["mean"]) == pytest.approx(mean, rel=1e-6)
    assert near(model.simulate(1000, 2000, rng=1, until=until).stop_time, mean)


def test_laws_see_decimal_steps_exactly():
    model = _stepper(0.1, events=[eg.Event({"x": 0}, when="x >= 0.8")])
    assert float(model.stationary().ergode.mean()) == pytest.approx(0.35, abs=1e-3)
    assert model.check([5, 40], rng=1).agree


def test_a_step_in_discrete_time_is_what_python_computes():
    def tent(x):
        return 2 * x if x < 0.5 else 2 - 2 * x

    expected = [0.1]
    while len(expected) < 50:
        expected.append(tent(expected[-1]))
    assert eg.DiscreteProcess({"x": 0.1}, {"x": tent}).simulate(range(50)).x[0].values.tolist() == expected
