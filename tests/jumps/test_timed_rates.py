import math

import numpy as np
import pytest
from scipy import stats

import ergode as eg


def looping(t):
    rate = 0.0
    while rate < t:
        rate += 1.0
    return rate


# Each rate, and its integral from 0 to 3.
RATES = {
    "ramp": ("2*t", 9),
    "late start": ("max(t - 2, 0)*8", 4),
    "switch": ("5 if t > 2.2 else 0", 4),
    "window": ("4000*(1.234 < t < 1.235)", 4),
    "narrow bell": ("4e6*exp(-pi*((t - 1.7)*1e6)^2)", 4),
    "square wave": ("4*(t % 0.1 < 0.05)", 6),
    "half waves": ("pi*max(sin(20*pi*t), 0)", 3),
    "stairs": ("floor(t)^2", 5),
    "singular start": ("1/sqrt(t)", 2 * math.sqrt(3)),
    "fast decay": ("5e4*exp(-1e4*t)", 5),
    "function": (lambda t: 3.0 if 1 < t < 2 else 0.0, 3),
    "function with a loop": (looping, 6),
    "linear table": (eg.Table([0, 1, 1.001, 1.002, 3], [0, 0, 4000, 0, 0]), 4),
    "step table": (eg.Table([0, 1, 1.5, 2.9], [0, 6, 0, 10], kind="step"), 4),
}


@pytest.mark.parametrize("name", RATES)
def test_counts_are_poisson_whatever_the_output_times(name, follows):
    rate, mean = RATES[name]
    model = eg.models.inhomogeneous_poisson(rate)
    for seed, times in enumerate([3, [0, 1, 3], np.linspace(0, 3, 41)]):
        ends = model.simulate(times, 10_000, rng=seed).n[:, -1]
        assert follows(ends, stats.poisson(mean))
    assert not follows(ends, stats.poisson(1.06 * mean))


def test_arrival_times_follow_the_rate():
    events = eg.models.inhomogeneous_poisson("2*t").simulate(3, 1000, rng=1, keep="events")
    assert stats.kstest(events.time**2 / 9, "uniform").pvalue > 1e-4


def test_a_rate_of_both_time_and_state(follows):
    model = eg.reactions({"X -> 0": "(t > 1)*(1 + sin(pi*t))", "0 -> Y": 2}, {"X": 20, "Y": 0})
    result = model.simulate([1, 2], 10_000, rng=1)
    assert (result.X[:, 0] == 20).all()
    assert follows(result.X[:, 1], stats.binom(20, math.exp(2 / math.pi - 1)))
    assert follows(result.Y[:, 1], stats.poisson(4))


def test_a_rate_may_wait_for_a_time_held_in_the_state():
    model = eg.Process({"last": 0.0}, jumps=[eg.Jump("3*(t > last + 1)", {"last": "t - last"})])
    gaps = np.diff(model.simulate(5000, rng=1, keep="events").time)
    assert stats.kstest(3 * (gaps - 1), "expon").pvalue > 1e-4


def test_a_pulse_is_found_in_a_very_long_run(follows):
    model = eg.models.inhomogeneous_poisson("400*exp(-pi*((t - 54321)*100)^2)")
    assert follows(model.simulate(1e6, 4000, rng=1).n, stats.poisson(4))


@pytest.mark.parametrize(
    "rate", ["1 - t", "sin(t)", "-1e-3*t", "-1 if t > 1 else 1", "sqrt(1 - t)", eg.Table([0, 9], [1, -8])]
)
def test_a_rate_that_turns_negative_or_nan_is_an_error(rate):
    with pytest.raises(eg.SimulationError, match=r"At t = .*'arrival' is (-|NaN)"):
        eg.models.inhomogeneous_poisson(rate).simulate(5, rng=1)


def test_a_rate_with_no_integral_is_an_error():
    with pytest.raises(eg.SimulationError, match="At t = 1"):
        eg.models.inhomogeneous_poisson("1/(1 - t)^2").simulate(2, rng=1)


@pytest.mark.parametrize(("rate", "end", "mean"), [("abs(t - 1)^-0.5", 2, 4), ("(1 - t)^-0.5", 1, 2)])
def test_a_rate_may_be_infinite_at_a_later_instant(rate, end, mean, follows):
    result = eg.models.inhomogeneous_poisson(rate).simulate(end, 4000, rng=1)
    assert follows(result.n, stats.poisson(mean))


@pytest.mark.parametrize("end", [1, 2])
def test_a_rate_whose_integral_is_infinite_is_refused(end):
    with pytest.raises(eg.SimulationError, match="explodes"):
        eg.models.inhomogeneous_poisson("1/abs(1 - t)").simulate(end, 20, rng=1)
