"""Stationary laws with wells that counts make, between which the tail of the law is negligible."""

import numpy as np
import pytest

import ergode as eg


def toggle(level, repression=lambda level, other: f"{level} / (1 + ({other} / {level / 4})^3)"):
    jumps = [eg.Jump(repression(level, other), {name: 1}) for name, other in ("uv", "vu")]
    return eg.Process({"u": level, "v": 0}, jumps=[*jumps, *(eg.Jump(name, {name: -1}) for name in "uv")])


@pytest.mark.parametrize(
    "model", [toggle(80), toggle(150), toggle(160, lambda level, other: f"2 + {level} * ({other} < 70)")]
)
def test_a_symmetric_toggle_switch_is_either_way_half_the_time(model):
    law = model.stationary()
    assert law.ergode.expect(lambda u, v: u > v) == pytest.approx(0.5, abs=1e-6)


def test_a_grid_around_one_well_gives_the_law_within_it():
    law = toggle(150).stationary(grid={"u": (60, 300), "v": (0, 60)})
    assert law.ergode.mean("u") == pytest.approx(150, abs=0.5)


def test_genes_whose_promoters_are_conserved():
    reactions = {"A -> A + a": 100, "B -> B + b": 100, "a -> 0": 1, "b -> 0": 1}
    reactions |= {"A + 2 b -> X": 20, "X -> A + 2 b": 3000, "B + 2 a -> Y": 20, "Y -> B + 2 a": 3000}
    model = eg.reactions(reactions, state={"A": 1, "B": 0, "X": 0, "Y": 1, "a": 98, "b": 0})
    law = model.stationary(variables=["a", "b"])
    assert law.ergode.mean("a") == pytest.approx(law.ergode.mean("b").item(), rel=1e-5)


def self_activating(messengers, proteins):
    jumps = [eg.Jump("6 + 200 * p^4 / (p^4 + 80^4)", {"m": 1}), eg.Jump("m", {"m": -1})]
    jumps += [eg.Jump("m", {"p": 1}), eg.Jump("p", {"p": -1})]
    return eg.Process({"m": messengers, "p": proteins}, jumps=jumps)


def test_unequal_wells_weigh_the_same_from_either():
    low, high = (self_activating(each, each).stationary().ergode.mean("p").item() for each in (0, 200))
    assert 20 < low < 180 and low == pytest.approx(high, rel=1e-6)


def test_a_well_that_a_fast_switch_and_a_flow_make_together():
    """Without noise, the density of such a two-state flow is a known integral."""
    jumps = [eg.Jump("(1 - s) * 100 * (x / 0.4)^4", {"s": 1}), eg.Jump("s * 100", {"s": -1})]
    model = eg.Process({"x": 0.05, "s": 0}, drift={"x": "0.15 + s - x"}, noise={"x": 0.004}, jumps=jumps)
    places = np.linspace(0.15, 1.15, 200_001)[1:-1]
    off, on = 0.15 - places, 1.15 - places
    exponent = -np.cumsum(100 * (places / 0.4) ** 4 / off + 100 / on) * (places[1] - places[0])
    density = np.exp(exponent - exponent.max()) * (1 / on - 1 / off)
    assert model.stationary().ergode.mean("x") == pytest.approx(places @ density / density.sum(), abs=2e-3)


@pytest.mark.parametrize(
    "model", [toggle(3000), eg.DiscreteProcess({"n": 5}, {"n": "Poisson(5 + 9000 * n^4 / (n^4 + 3000^4))"})]
)
def test_wells_that_are_too_far_apart_are_named(model):
    with pytest.raises(ValueError, match=r"wells at \{.*\} and \{.*too far apart"):
        model.stationary()


def crowded(deaths):
    return eg.Process({"n": 3000}, jumps=[eg.Jump("2 * n", {"n": 1}), eg.Jump(deaths, {"n": -1})])


def test_a_remote_extinction_is_pointed_out():
    with pytest.warns(eg.AccuracyWarning, match="'n' dies out in the end"):
        until_then = crowded("n + n^2 / 3000").stationary()
    asked = crowded("n + n^2 / 3000").stationary(grid={"n": (1, 4000)})
    assert until_then.ergode.mean() == pytest.approx(asked.ergode.mean().item(), rel=1e-9)


def test_the_rarest_immigrant_keeps_a_population_from_dying_out():
    jumps = [eg.Jump("1e-7 + 2 * n", {"n": 1}), eg.Jump("n + n^2 / 200", {"n": -1})]
    assert eg.Process({"n": 100}, jumps=jumps).stationary().ergode.mean() == pytest.approx(198, abs=0.1)


def test_a_population_whose_last_member_cannot_die_is_not_doomed():
    assert crowded("n * (n - 1) / 1500").stationary().ergode.mean() == pytest.approx(3000, abs=0.01)
