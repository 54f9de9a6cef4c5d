"""Answers that rest on a well which few paths reach, or on the far tail of one draw."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import ergode as eg


def stepping(step, start):
    return eg.DiscreteProcess({"x": start}, {"x": step})


@pytest.mark.parametrize("tilt", [0, 0.1])
def test_a_deep_well_behind_the_start_of_a_diffusion(tilt):
    places = np.linspace(-1, 2, 300_001)
    exponent = 200 * (places**2 / 2 - places**4 / 4 + tilt * places)
    beyond = -integrate.cumulative_trapezoid(np.exp(exponent)[::-1], places[::-1], initial=0)[::-1]
    exact = integrate.trapezoid((200 * beyond * np.exp(-exponent))[:10_001], places[:10_001])
    model = eg.Process({"x": -0.9}, drift={"x": f"x - x^3 + {tilt}"}, noise={"x": 0.1})
    assert model.first_passage("x <= -1")["mean"].item() == pytest.approx(exact, rel=2e-3)


@pytest.mark.parametrize("until", ["n == 0", "n == 0 and k >= 0"])
def test_a_gene_that_may_switch_itself_on_before_it_falls_silent(until):
    falls = [0.0]
    for count in range(3000, 0, -1):
        falls.append((1 + (5 + 1000 * count**2 / (count**2 + 400**2)) * falls[-1]) / count)
    jumps = [eg.Jump("5 + 1000 * n^2 / (n^2 + 400^2)", {"n": 1}), eg.Jump("n", {"n": -1})]
    model = eg.Process({"n": 5, "k": 0}, jumps=[*jumps, eg.Jump(1, {"k": 1}), eg.Jump("k", {"k": -1})])
    assert model.first_passage(until)["mean"].item() == pytest.approx(sum(falls[-5:]), rel=1e-6)


@pytest.mark.parametrize(
    ("model", "until", "chance"),
    [
        (stepping("Normal(0, 1)", 0.0), "x >= 7", special.ndtr(-7)),
        (stepping("Normal(0, 1)", 0.0), "x >= 12", special.ndtr(-12)),
        (stepping("Poisson(5)", 0), "x >= 35", stats.poisson(5).sf(34)),
    ],
)
def test_waiting_for_one_great_draw(model, until, chance):
    assert model.first_passage(until)["mean"].item() == pytest.approx(1 / chance, rel=1e-4)


def test_a_tail_that_cannot_be_followed_is_counted_as_error():
    with pytest.warns(eg.AccuracyWarning, match="estimated error is 1,"):
        stepping("Exponential(1)", 0.0).first_passage("x >= 40")


def test_the_extinction_of_a_large_stock():
    counts = np.arange(601)
    moves = stats.poisson.pmf(counts, (counts * np.exp(1 - counts / 100))[1:, None])
    lasting = np.linalg.matrix_power(moves[:, 1:], 200)[99]
    passage = stepping("Poisson(x * exp(1 - x / 100))", 100).first_passage("x == 0")
    assert passage["mean"].item() == pytest.approx(lasting.sum() / (lasting @ moves[:, 0]), rel=1e-6)


def test_wells_that_only_one_great_step_joins():
    assert stepping("Normal(tanh(3 * x) - 0.02, 0.05)", 1.0).stationary().ergode.mean() < -1
    law = stepping("Binomial(200, expit(4 * (x / 100 - 1)))", 190).stationary()
    assert law.ergode.mean().item() == pytest.approx(100, rel=1e-6)
    with pytest.raises(ValueError, match="too rarely"):
        stepping("Normal(tanh(3 * x), 0.01)", 1.0).stationary()


@pytest.mark.parametrize("sd", [0.25, 0.7])
def test_a_step_that_changes_at_a_threshold_keeps_its_symmetry(sd):
    model = stepping(f"0.5 * x + (1 if x > 0 else -1) + Normal(0, {sd})", 2.0)
    assert model.stationary().ergode.mean().item() == pytest.approx(0, abs=1e-3)


def ruin(reserve):
    claims = eg.Jump(1, {"x": "-Exponential(1)"})
    return eg.Process({"x": reserve}, drift={"x": 1.2}, jumps=[claims]).first_passage("x < 0")


def test_the_time_to_a_very_unlikely_ruin():
    passage = ruin(130.0)
    assert passage["probability"].item() == pytest.approx(np.exp(-130 / 6) / 1.2, rel=1e-3, abs=0)
    assert passage["conditional_mean"].item() == pytest.approx((1.2 + 130) / 0.24, rel=1e-3)


def test_a_ruin_too_unlikely_to_compute_is_not_taken_for_none():
    with pytest.warns(eg.AccuracyWarning, match="estimated error"):
        assert ruin(500.0)["probability"] > 0


def test_endless_wells_make_the_mean_infinite():
    model = eg.Process({"x": 0.0}, drift={"x": "-sin(x)"}, noise={"x": 0.4})
    assert model.first_passage("x < -0.5")["mean"] == np.inf
