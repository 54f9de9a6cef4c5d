"""Passages that depend on time, in which some paths wait far longer than the rest."""

import numpy as np
import pytest
from scipy import integrate, special

import ergode as eg
from ergode.laws import clocks

TOP = 16


def trap(rise, **others):
    """Most paths fall to 0 at once. One in 1e10 climbs to 6, and is then held against the top."""
    jumps = [
        eg.Jump(f"(({rise}) if n < 6 else 30) * (n < {TOP})", {"n": 1}),
        eg.Jump("8 if n < 6 else 1", {"n": -1}),
    ]
    return eg.Process({"n": 1}, jumps=jumps, **others)


def trap_rates(rise):
    counts = np.arange(1, TOP + 1)
    return np.where(counts < 6, rise, 30.0) * (counts < TOP), np.where(counts < 6, 8.0, 1.0)


def trap_means(rise):
    """From each count, as sums of the mean times to step down."""
    falls = [0.0]
    for up, down in reversed([*zip(*trap_rates(rise), strict=True)]):
        falls.append((1 + up * falls[-1]) / down)
    return np.cumsum(falls[:0:-1])


def trap_switched(first, until, then):
    """Uniformisation keeps the digits of the few paths that have climbed by the switch."""
    ups, downs = trap_rates(first)
    step = (np.diag(ups[:-1], 1) + np.diag(downs[1:], -1) + np.diag(40 - ups - downs)) / 40
    laws = np.array([np.linalg.matrix_power(step, each)[0] for each in range(80)])
    chances = np.exp(
        special.xlogy(np.arange(80), 40 * until) - 40 * until - special.gammaln(np.arange(1, 81))
    )
    return chances @ laws @ trap_means(then)


@pytest.mark.parametrize(
    "model",
    [
        trap("0.1 if t < 0.3 else 0.02"),
        trap("a", params={"a": 0.1}, events=[eg.Event({"a": 0.02}, at=0.3)]),
    ],
)
def test_a_few_paths_climb_into_a_trap_before_a_switch(model):
    exact = trap_switched(0.1, 0.3, 0.02)
    assert model.first_passage("n == 0")["mean"].item() == pytest.approx(exact, rel=1e-4)
    assert trap_means(0.02)[0] != pytest.approx(exact, rel=0.5)


@pytest.mark.parametrize("pace", ["1 + 0.8*sin(3*t)", "1 + 3*exp(-t)", "0.5 + (t % 2 < 1)"])
def test_a_deep_well_behind_the_start_while_the_pace_varies(pace):
    """A pace that averages 1 only relabels time, so a wait of 1e17 stays as it is."""
    places = np.linspace(-1, 2, 300_001)
    exponent = 200 * (places**2 / 2 - places**4 / 4 + 0.1 * places)
    beyond = -integrate.cumulative_trapezoid(np.exp(exponent)[::-1], places[::-1], initial=0)[::-1]
    exact = integrate.trapezoid((200 * beyond * np.exp(-exponent))[:10_001], places[:10_001])
    model = eg.Process(
        {"x": -0.9}, drift={"x": f"({pace}) * (x - x^3 + 0.1)"}, noise={"x": f"0.1*sqrt({pace})"}
    )
    assert model.first_passage("x <= -1")["mean"].item() == pytest.approx(exact, rel=3e-3)


def test_survivors_of_a_fading_hazard_meet_a_faint_one():
    def passage(floor):
        return eg.Process({"n": 0}, jumps=[eg.Jump(f"exp(-t) + {floor}", {"n": 1})]).first_passage("n >= 1")

    assert passage(1e-15)["probability"] == 1
    assert passage(1e-15)["mean"].item() == pytest.approx(1e15 / np.e, rel=1e-6)
    assert passage(0)["probability"].item() == pytest.approx(1 - 1 / np.e, rel=1e-6)


def test_an_epidemic_that_turns_endemic_ends_at_last():
    counts, people = np.arange(1, 101), 100
    births = lambda time: 0.03 * (1 - np.exp(-time)) * counts * (people - counts)  # noqa: E731

    def rise(time, law):
        ups, downs = births(time) * law, counts * law
        return np.append(0, ups[:-1]) + np.append(downs[1:], 0) - ups - downs

    law = integrate.solve_ivp(rise, (0, 25), 1.0 * (counts == 2), "LSODA", rtol=1e-9, atol=1e-13).y[:, -1]
    falls = [0.0]
    for up, down in zip(births(np.inf)[::-1], counts[::-1], strict=True):
        falls.append((1 + up * falls[-1]) / down)
    model = eg.reactions({"S + I -> 2 I": "0.03*(1 - exp(-t))", "I -> S": 1}, state={"S": 98, "I": 2})
    passage = model.first_passage("I == 0")
    assert passage["probability"] == 1 and law.sum() < 0.6
    assert passage["mean"].item() == pytest.approx(law @ np.cumsum(falls[:0:-1]), rel=1e-5)


def test_steps_after_a_burst_of_arrivals():
    model = eg.DiscreteProcess({"n": 0}, {"n": "Poisson(10 if t < 3 else 2)"})
    early, late = special.pdtrc(14, 10), special.pdtrc(14, 2)
    exact = sum((1 - early) ** each for each in range(3)) + (1 - early) ** 3 / late
    assert model.first_passage("n >= 15")["mean"].item() == pytest.approx(exact, rel=1e-6)


def test_a_well_that_signed_rates_cannot_weigh_counts_as_error():
    drift = {"x": "x - x^3 + 0.1 + 0.001*y", "y": "x + 1 - y"}
    with pytest.warns(eg.AccuracyWarning):
        passage = eg.Process({"x": -0.9, "y": 0.0}, drift=drift, noise={"x": 0.1}).first_passage("x <= -1")
    assert passage.attrs["error"] > 0.5


@pytest.mark.parametrize("cue", ["t > 300", "t*t > 90000"])
@pytest.mark.parametrize("burst", [0, 1])
def test_an_event_on_a_late_cue_is_awaited(cue, burst):
    jumps = [eg.Jump("rate + exp(-t)" if burst else "rate", {"n": 1})]
    model = eg.Process({"n": 0}, {"rate": 0.001}, jumps=jumps, events=[eg.Event({"rate": 1}, when=cue)])

    def survival(time):
        return np.exp(-0.001 * time + burst * np.expm1(-time))

    exact = integrate.quad(survival, 0, 300, points=[10])[0] + survival(300)
    assert model.first_passage("n >= 1")["mean"].item() == pytest.approx(exact, rel=1e-5)


def test_an_event_on_a_wave_never_settles():
    events = [eg.Event({"n": 0}, when="sin(t) > 0.9")]

    def mean(rate):
        model = eg.Process({"n": 0}, jumps=[eg.Jump(rate, {"n": 1})], events=events)
        return model.first_passage("n >= 2")["mean"].item()

    # Each span between two resets is survived with at most one jump.
    spans = np.array([np.arcsin(0.9), 2 * np.pi]) * 0.3
    survivals, waits = np.exp(-spans) * (1 + spans), (2 - np.exp(-spans) * (2 + spans)) / 0.3
    exact = waits[0] + survivals[0] * waits[1] / (1 - survivals[1])
    assert [mean(0.3), mean("0.3 + 1e-7*exp(-t)")] == pytest.approx([exact, exact], rel=1e-5)


@pytest.mark.parametrize("rate", ["0.03 if t < 2 else 0.01", "0.03/(1 + 0.1*t)"])
def test_an_outbreak_that_dies_out_needs_no_fine_clock(rate, monkeypatch):
    monkeypatch.setattr(clocks.Clock, "arrival", None)
    model = eg.reactions({"S + I -> 2 I": rate, "I -> R": 1}, {"S": 100, "I": 2, "R": 0})
    passage, either = model.first_passage("I >= 30"), model.first_passage({"up": "I >= 30", "out": "I == 0"})
    assert passage["mean"] == np.inf
    chance = either["exit_probability"].sel(exit="up").item()
    assert passage["probability"].item() == pytest.approx(chance, rel=1e-5)


@pytest.mark.parametrize("day", [30, 41, 55])
def test_a_brief_late_spell_is_awaited(day):
    jumps = [eg.Jump(f"0.001 + exp(-t) + (abs(t/24 - {day}) < 0.05)", {"n": 1})]
    early = integrate.quad(
        lambda time: np.exp(-0.001 * time + np.expm1(-time)), 0, 24 * day - 1.2, points=[20]
    )
    late = np.exp(-1 - 0.001 * (24 * day - 1.2)) * (-np.expm1(-2.4024) / 1.001 + 1000 * np.exp(-2.4024))
    passage = eg.Process({"n": 0}, jumps=jumps).first_passage("n >= 1")
    assert passage["mean"].item() == pytest.approx(early[0] + late, rel=1e-5)
