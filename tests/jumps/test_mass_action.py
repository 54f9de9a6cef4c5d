"""Checks are left out of a kernel only where the form of the rates proves them idle."""

import numpy as np
import pytest

import ergode as eg
from ergode.engine import graph
from ergode.engine.expression import symbol
from ergode.engine.functions import sin
from ergode.paths.mass_action import total_by_time_course

STATE = {"X": 3, "Y": 2, "Z": 0}


@pytest.mark.parametrize("paths", [1, 40])
@pytest.mark.parametrize(
    ("reaction", "rate", "message"),
    [
        ("2 X -> Z", eg.Rate("X"), "takes 'X' to -1"),
        ("2 X -> Z", eg.Rate("X*X"), "takes 'X' to -1"),
        ("X -> Z", eg.Rate("Y/(1 + X)"), "takes 'X' to -1"),
        ("X -> Z", eg.Rate("X*(X - 1.5)"), "is -0.5"),
        ("X -> Z", eg.Rate("X/(Y - 3)"), "is -3"),
        ("X + Y -> Z", "k", "is -6"),
        ("X -> Z", eg.Rate("X/k"), "is -3"),
        ("X -> Z", eg.Rate("X/Z"), "is infinite"),
    ],
)
def test_rates_that_only_resemble_mass_action_are_still_checked(reaction, rate, message, paths):
    model = eg.reactions({"Y -> Y": 10, reaction: rate}, STATE, {"k": -1})
    with pytest.raises(eg.SimulationError, match=message):
        model.simulate(100, paths, rng=1)


def test_a_ceiling_on_a_count_is_still_checked():
    model = eg.reactions({"X -> 2 X": 1}, STATE, domain={"X": eg.Discrete(low=0, high=9)})
    with pytest.raises(eg.SimulationError, match="takes 'X' to 10"):
        model.simulate(100, 40, rng=1)


def test_mass_action_stops_at_the_last_whole_reaction():
    result = eg.reactions({"2 X -> Z": 1, "3 Y -> Z": 1}, {"X": 7, "Y": 8, "Z": 0}).simulate(1e3, 40, rng=1)
    assert (result.to_dataarray().values.reshape(3, -1).T == [1, 2, 5]).all()


def test_rates_that_share_a_time_course_share_its_bound():
    t, x, y = map(symbol, "txy")
    season = 1 + sin(t)
    rates = [2 * season * x, y * season / 3, season / (x + t), x * y, season * season * y, x / season]
    collected = total_by_time_course(rates)
    point = dict(zip("txy", np.random.default_rng(0).uniform(0.1, 3, (3, 50)), strict=True))
    np.testing.assert_allclose(*graph.evaluate([collected, sum(rates)], point), rtol=1e-14)
    many = total_by_time_course([number * season * x for number in range(2, 100)])
    assert any(each is season for each in many.arguments)
