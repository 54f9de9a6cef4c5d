"""Exits that are small, thin, or open only in places or at times."""

import numpy as np
import pytest

import ergode as eg

PLANE = eg.Process({"x": 1.3, "y": 0.4}, noise={"x": 1, "y": 1})
SQUARE = "(x - 0.3)^2 + (y - 0.4)^2"


@pytest.mark.parametrize(
    ("radius", "inner"), [(0.02, f"sqrt({SQUARE}) <= 0.02"), (1e-4, f"{SQUARE} <= 1e-8")]
)
def test_a_small_target_in_a_disc(radius, inner):
    chance = np.log(2) / np.log(2 / radius)
    passage = PLANE.first_passage({"caught": inner, "gone": f"{SQUARE} >= 4"})
    assert passage["exit_probability"].sel(exit="caught").item() == pytest.approx(chance, rel=2e-3)
    assert passage["mean"].item() == pytest.approx((3 - (4 - radius**2) * chance) / 2, rel=1e-3)


def test_a_thin_ring_stops_every_path():
    assert PLANE.first_passage(f"abs({SQUARE} - 4) <= 0.001")["mean"].item() == pytest.approx(
        1.4995, rel=1e-3
    )


def test_two_particles_meet_as_their_gap_closes():
    pair = eg.Process({"x": 0.0, "y": 1.0}, drift={"x": "-x", "y": "-y"}, noise={"x": 1, "y": 1})
    gap = eg.Process({"x": 1.0}, drift={"x": "-x"}, noise={"x": 2**0.5}).first_passage("x <= 0.001")
    assert pair.first_passage("abs(x - y) <= 0.001")["mean"].item() == pytest.approx(gap["mean"].item(), 1e-3)


def test_a_wall_reflects_while_its_gate_is_shut():
    """The mean and the difference of the two times solve equations of their own, joined at the gate."""
    jumps = [eg.Jump("1 - gate", {"gate": 1}), eg.Jump("5*gate", {"gate": -1})]
    model = eg.Process({"x": 0.5, "gate": 0}, noise={"x": 1}, domain={"x": eg.Reflecting(0, 1)}, jumps=jumps)
    decay = np.sqrt(12)
    size = 2 / (decay * np.sinh(decay)) * 6
    exact = 1 - 0.5**2 + size * (5 / 6 * np.cosh(decay) + np.cosh(decay / 2) / 6)
    assert model.first_passage("x >= 1 and gate == 1")["mean"].item() == pytest.approx(exact, rel=1e-3)


def test_a_wall_reflects_until_its_exit_opens():
    model = eg.Process({"x": 0.5}, noise={"x": 1}, domain={"x": eg.Reflecting(0, 1)})
    # By then the law is flat to 1e-17, and the mean of 1 - x^2 is left to wait.
    assert model.first_passage("x >= 1 and t > 2")["mean"].item() == pytest.approx(2 + 2 / 3, rel=1e-3)


def test_narrow_escape_from_a_square():
    """Holcman and Schuss's law: each halving of a small window adds the area times log(2) / (pi D)."""
    walls = dict.fromkeys("xy", eg.Reflecting(0, 1))
    box = eg.Process({"x": 0.5, "y": 0.5}, noise=dict.fromkeys("xy", 2**0.5), domain=walls)
    wide, narrow = (box.first_passage(f"x >= 1 and abs(y - 0.5) < {each}")["mean"] for each in (0.04, 0.01))
    assert (narrow - wide).item() == pytest.approx(np.log(4) / np.pi, rel=0.01)


def test_a_walk_in_space_seldom_finds_a_small_ball():
    model = eg.Process({"radius": 1.0}, drift={"radius": "1/radius"}, noise={"radius": 1})
    assert model.first_passage("radius <= 0.01")["probability"].item() == pytest.approx(0.01, rel=1e-3)
