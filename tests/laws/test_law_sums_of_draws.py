"""Steps and jumps that add up several continuous draws."""

import numpy as np
import pytest

import ergode as eg


@pytest.mark.parametrize(
    ("service", "mean", "square"),
    [
        ("Exponential(1)", 1, 2),
        ("Uniform(0, 2)", 1, 4 / 3),
        ("LogNormal(0, 0.5)", np.exp(1 / 8), np.exp(1 / 2)),
    ],
)
def test_lindleys_waiting_times_follow_pollaczek_and_khinchine(service, mean, square):
    law = eg.DiscreteProcess(
        {"wait": 0.0}, {"wait": f"max(wait + {service} - Exponential(0.7), 0)"}
    ).stationary()
    assert law.ergode.mean().item() == pytest.approx(0.7 * square / (2 * (1 - 0.7 * mean)), rel=1e-3)


def test_three_draws_keep_their_moments():
    step = "0.5*x + Normal(0, 1) + Uniform(-1, 1) - 2*Exponential(rate)"
    law = eg.DiscreteProcess({"x": 0.0}, {"x": step}, params={"rate": 1}).stationary()
    assert law.ergode.mean().item() == pytest.approx(-4, rel=1e-3)
    assert law.ergode.var().item() == pytest.approx((1 + 1 / 3 + 4) / 0.75, rel=1e-3)


def test_a_draw_that_is_read_twice_stays_itself():
    def size():
        shock = eg.Normal(0, 1)
        return shock + eg.Uniform(-1, 1) + abs(shock)

    law = eg.Process({"x": 0.0}, noise={"x": 1}, jumps=[eg.Jump(1, {"x": size})]).evolve(1)
    assert law.ergode.var().item() == pytest.approx(1 + 2 + 1 / 3, rel=5e-3)


def test_a_threshold_on_a_draw_keeps_its_chance():
    law = eg.DiscreteProcess({"x": 0.0}, {"x": "0.5*x + (Uniform(0, 1) < 0.3) + Normal(0, 0.1)"}).stationary()
    assert law.ergode.mean().item() == pytest.approx(0.6, rel=1e-3)
    assert law.ergode.var().item() == pytest.approx(0.22 / 0.75, rel=1e-3)


@pytest.mark.parametrize(
    ("size", "mean"),
    [("floor(Uniform(0, 1) + Uniform(0, 1))", 0.5), ("(Uniform(0, 1) < 0.2) + (Uniform(0, 1) < 0.5)", 0.7)],
)
def test_a_count_that_jumps_by_several_draws(size, mean):
    jumps = [eg.Jump(1, {"n": size})]
    model = eg.Process({"x": 0.0, "n": 0}, drift={"x": "n - x"}, noise={"x": 1}, jumps=jumps)
    assert model.evolve(1, variables="x").ergode.mean().item() == pytest.approx(mean / np.e, rel=1e-3)


def test_draws_that_are_all_switched_off():
    jumps = [eg.Jump(1, {"x": "size*Normal(0, 1) + size*Uniform(0, 1)"})]
    law = eg.Process({"x": 0.0}, {"size": 0}, noise={"x": 1}, jumps=jumps).evolve(1)
    assert law.ergode.var().item() == pytest.approx(1, rel=1e-3)
