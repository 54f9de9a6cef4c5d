"""What cannot be answered says why, and what to use instead."""

import numpy as np
import pytest
import xarray as xr

import ergode as eg

OU = eg.Process({"x": 0.0}, drift={"x": "-x"}, noise={"x": 1})


@pytest.mark.parametrize(
    "parts",
    [
        {"noise": {"x": 1}},
        {"noise": {"x": 1}, "drift": {"x": "x"}},
        {"noise": {"x": 1}, "drift": {"x": "sin(x)"}},
        {"noise": {"x": "x"}},
        {"noise": {"x": 1}, "drift": {"x": "sin(t) - x"}},
        {"jumps": [eg.Jump(1, {"x": 1})]},
        {"jumps": [eg.Jump(1, {"x": 1}), eg.Jump("x > 0", {"x": -1})]},
        {"jumps": [eg.Jump("2*x", {"x": 1}), eg.Jump("x", {"x": -1})]},
    ],
)
def test_no_stationary_law(parts):
    with pytest.raises(ValueError, match=r"no stationary law.*evolve"):
        eg.Process({"x": 1}, **parts).stationary()


def test_one_variable_of_two_that_spreads():
    with pytest.raises(ValueError, match=r"no stationary law.*'y'"):
        eg.Process({"x": 0, "y": 0}, drift={"x": "-x"}, noise={"x": 1, "y": 1}).stationary()


def test_several_stationary_laws():
    with pytest.raises(ValueError, match="several stationary laws"):
        eg.reactions({"S + I -> 2 I": 0.1, "I -> 0": 1}, state={"S": 20, "I": 1}).stationary()


def test_too_many_dimensions():
    with pytest.raises(ValueError, match=r"at most 3 continuous dimensions.*simulate"):
        eg.Process(dict.fromkeys("wxyz", 0), noise=dict.fromkeys("wxyz", 1)).evolve(1)


def test_mass_that_leaves_a_given_grid():
    with pytest.warns(eg.AccuracyWarning, match="leaves the given grid"):
        law = eg.Process({"x": 0}, noise={"x": 1}).evolve(1, {"x": (-1, 1, 50)})
    assert law.attrs["lost_mass"] == pytest.approx(0.6292, abs=1e-3)
    with pytest.warns(eg.AccuracyWarning, match="leaves the given grid"):
        law = eg.Process({"n": 0}, jumps=[eg.Jump(1, {"n": 1})]).evolve(1, {"n": (0, 1)})
    assert law.attrs["lost_mass"] == pytest.approx(1 - 2 / np.e)
    with pytest.raises(ValueError, match="edge of the given grid"):
        OU.stationary({"x": (-0.5, 0.5, 50)})


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"jumps": [eg.Jump("x^2", {"x": 1})]}, "explodes"),
        ({"drift": {"x": "x^2"}, "noise": {"x": 0.1}}, "explodes"),
        (
            {"jumps": [eg.Jump("2.5 - x", {"x": 1}, name="birth")]},
            "x = 3, where the rate of the jump 'birth' is negative",
        ),
        ({"jumps": [eg.Jump(1, {"x": -1})], "domain": {"x": eg.NonNegative()}}, "outside its domain"),
        ({"drift": {"x": "-sqrt(x)"}, "noise": {"x": 1}}, "the drift of 'x' is NaN"),
        ({"noise": {"x": 1}, "events": [eg.Event({"x": "x + 1"}, when="x > 2")]}, "end its condition"),
        ({"jumps": [eg.Jump(1, {"x": 1})], "events": [eg.Event({"x": 0}, when="x > t")]}, "depends on time"),
    ],
)
def test_models_that_break_down(parts, message):
    with pytest.raises(ValueError, match=message):
        eg.Process({"x": 1}, **parts).evolve(3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"y": (0, 1, 9)}}, "not a variable"),
        ({"grid": {"x": (1, 0, 9)}}, "low below high"),
        ({"grid": {"x": (0, 1)}}, "low, high, cells"),
        ({"grid": {"x": (1, 2, 9)}}, "outside its grid"),
        ({"tolerance": 0}, "above 0"),
        ({"variables": "y"}, "not a variable"),
        ({"since": 2}, "since"),
        ({"start": 3}, "DataArray"),
        ({"start": xr.DataArray([1.0, 1.0], {"x": [0.0, 1.0]})}, "total probability"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        OU.evolve(1, **options)


def test_equality_of_a_continuous_variable():
    with pytest.raises(ValueError, match=">="):
        OU.first_passage("x == 1")


def test_equality_on_a_lattice():
    ticks = eg.Process({"x": 0.0}, jumps=[eg.Jump(1, {"x": 0.1}), eg.Jump(1, {"x": 0.2})])
    assert ticks.first_passage("x == 0.3")["probability"].item() == pytest.approx(5 / 8)
