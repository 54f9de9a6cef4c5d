"""Passages whose thresholds, jumps or noise change with time."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import ergode as eg
from ergode.laws.model import Model
from ergode.laws.timeline import timeline_of

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("start", [0.01, 0.99])
def test_a_start_beside_a_kink_or_an_exit_is_followed_to_the_end(start):
    odd = np.arange(1, 4001, 2) * np.pi / 2

    def survival(time):  # Of Brownian motion on a clock that speeds up.
        return np.sum(2 / odd * np.sin(odd * (start + 1)) * np.exp(-(odd**2) * (time + time**2 / 2) / 2))

    exact = integrate.quad(survival, 0, 10, points=[1e-4, 1e-2, 1])[0]
    passage = eg.Process({"x": start}, noise={"x": "sqrt(1 + t)"}).first_passage("abs(x) >= 1")
    assert passage["mean"].item() == pytest.approx(exact, rel=1e-3)


def test_an_exit_that_leaps_onto_the_law():
    model, times = eg.Process({"x": 0.0}, drift={"x": 1}, noise={"x": 1}), [0.5, 1, 2]
    leaping = model.first_passage("abs(x) >= (1.5 if t < 1 else 0.7)", times)
    still = model.first_passage("abs(x) >= 1.5", times)
    assert leaping["density"][:2].values == pytest.approx(still["density"][:2].values, rel=2e-3)
    assert leaping["survival"][1] < still["survival"][1] - 0.1


@pytest.mark.parametrize(
    ("size", "until"),
    [("Normal(0, 0.6)", "abs(x) >= 1.2*exp(-t/3)"), (0.6, "abs(x) >= 1.3 - t/2"), ("t/2", "abs(x) >= 1")],
)
def test_jumps_beside_moving_thresholds_against_paths(size, until):
    model = eg.Process({"x": 0.2}, drift={"x": "-x"}, noise={"x": 0.7}, jumps=[eg.Jump(1, {"x": size})])
    mean = model.first_passage(until)["mean"].item()
    times = model.simulate(40, 50_000, rng=1, until=until)["stop_time"].values
    assert abs(times.mean() - mean) < 4 * stats.sem(times) < abs(times.mean() - 1.03 * mean)


def test_a_pulse_in_the_size_of_a_jump_is_not_stepped_over():
    pulse = eg.Jump(20, {"x": "exp(-((t - 3.1)/0.02)^2)"})
    law = eg.Process({"x": 0.0}, noise={"x": 0.5}, jumps=[pulse]).evolve(5)
    assert law.ergode.mean().item() == pytest.approx(20 * 0.02 * np.pi**0.5, abs=2e-3)


def counting(rate):
    return eg.Process({"x": 0}, jumps=[eg.Jump(rate, {"x": 1})])


@pytest.mark.parametrize(("rate", "level", "speed"), [(1, 5.5, 1), (0.01, 2.5, 1), (100, 400, 20)])
def test_a_threshold_that_falls_onto_a_count_takes_it_at_once(rate, level, speed):
    counts = np.arange(np.ceil(level))
    falls = (level - counts) / speed
    # The mean is the time spent at each count before the threshold reaches it.
    exact = stats.gamma.cdf(falls, counts + 1, scale=1 / rate).sum() / rate
    passage = counting(rate).first_passage(f"x >= {level} - {speed}*t", falls[:3][::-1])
    assert passage["mean"].item() == pytest.approx(exact, rel=1e-6)
    survival = stats.poisson.cdf(counts[:3] - 1, rate * falls[:3])[::-1]
    assert passage["survival"].values == pytest.approx(survival, abs=1e-7)


@pytest.mark.parametrize("until", ["x >= 5 + 2*sin(t)", "x >= 5 + 2.01*sin(t)", "x >= 3 + min(t, 4)"])
def test_a_queue_under_a_threshold_that_rises_or_only_touches_a_count(until):
    queue = eg.Process({"x": 0}, jumps=[eg.Jump(3, {"x": 1}), eg.Jump("x/2", {"x": -1})])
    mean = queue.first_passage(until)["mean"].item()
    times = queue.simulate(300, 100_000, rng=1, until=until)["stop_time"].values
    assert abs(times.mean() - mean) < 4 * stats.sem(times) < abs(times.mean() - 1.03 * mean)


@pytest.mark.parametrize(("first", "growth"), [(0.01, 0.1), (1e-4, 0.1), (1e-9, 1)])
def test_the_mean_life_under_a_gompertz_hazard(first, growth):
    passage = counting(f"{first}*exp({growth}*t)").first_passage("x >= 1")
    exact = np.exp(first / growth) * special.exp1(first / growth) / growth
    assert passage["mean"].item() == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("noise", [0.2, 0.05])
def test_arrivals_that_bunch_in_time_keep_their_mean(noise):
    times = np.linspace(0, 3, 601)
    passage = eg.Process({"x": 0.0}, drift={"x": "t"}, noise={"x": noise}).first_passage("x >= 1", times)
    assert passage["mean"].item() == pytest.approx(integrate.trapezoid(passage["survival"], times), rel=1e-4)
    # x - t²/2 is a martingale, so the mean of the squared time is 2.
    assert integrate.trapezoid(2 * times * passage["survival"], times) == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("far", [-15, -40])
def test_an_exit_that_is_never_reached_changes_nothing(far):
    model = eg.Process({"x": 0.0}, drift={"x": "1 + t"}, noise={"x": 1})
    both, near = model.first_passage(f"x >= 1 or x <= {far}"), model.first_passage("x >= 1")
    assert both["mean"].item() == pytest.approx(near["mean"].item(), rel=1e-3)
    assert sorted(both["exit_probability"].values) == pytest.approx([0, 1], abs=1e-9)


def test_the_step_in_time_resolves_a_pulse_in_the_size_of_a_jump():
    pulse = eg.Jump(20, {"x": "exp(-((t - 3.1)/0.02)^2)"})
    model = eg.Process({"x": 0.0}, noise={"x": 0.5}, jumps=[pulse])
    assert timeline_of(Model(model._system, ["x"])).resolving_step(0.0, 5.0) < 0.02
