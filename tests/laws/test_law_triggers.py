"""Events that the state sets off, against closed forms."""

import numpy as np
import pytest
from scipy import integrate, special

import ergode as eg

# Siegert's mean time between the spikes of a leaky neuron with input 1.2 and noise 0.4.
INTERVAL = np.pi**0.5 * integrate.quad(lambda u: special.erfcx(-u), -3, -0.5)[0]


def neuron(reset):
    spike = eg.Event({"v": reset, "n": "n + 1"}, when="v >= 1")
    return eg.Process({"v": 0.0, "n": 0}, drift={"v": "1.2 - v"}, noise={"v": 0.4}, events=[spike])


@pytest.mark.parametrize("reset", [0, "v - 1"])
def test_a_neuron_fires_at_siegerts_rate(reset):
    model = neuron(reset)
    for law in (model.stationary(variables="v"), model.evolve(20, variables="v")):
        assert law.ergode.mean().item() == pytest.approx(1.2 - 1 / INTERVAL, abs=3e-4)
    assert model.first_passage("n >= 3")["mean"].item() == pytest.approx(3 * INTERVAL, rel=1e-3)


def test_a_passage_ends_before_the_event_fires():
    assert neuron(0).first_passage("v >= 1")["mean"].item() == pytest.approx(INTERVAL, rel=1e-3)


def test_a_thermostat_is_on_for_half_the_time():
    events = [eg.Event({"on": 0}, when="x > 1"), eg.Event({"on": 1}, when="x < -1")]
    law = eg.Process({"x": 0.0, "on": 1}, drift={"x": "2*on - 1"}, noise={"x": 1}, events=events).stationary()
    assert law.ergode.mean("on").item() == pytest.approx(0.5, abs=1e-4)
    assert law.ergode.var("x").item() == pytest.approx(1 / 3 + 1 / 2, rel=2e-3)


def test_a_stock_that_is_refilled_is_uniform():
    refill = eg.Event({"n": 20}, when="n <= 2")
    law = eg.Process({"n": 0}, jumps=[eg.Jump(3, {"n": -1})], events=[refill]).stationary()
    np.testing.assert_allclose(law.sel(n=range(3, 21)), 1 / 18)


@pytest.mark.parametrize(("at_start", "first"), [(True, 1), (False, 0)])
def test_an_event_fires_only_as_its_condition_turns_true(at_start, first):
    tally = eg.Event({"n": "n + 1"}, when="s == 1", at_start=at_start)
    law = eg.Process({"s": 1, "n": 0}, jumps=[eg.Jump(1, {"s": "1 - 2*s"})], events=[tally]).evolve([0, 2])
    assert law.ergode.mean("n").values == pytest.approx([first, first + 1 - (1 - np.exp(-4)) / 4])
