"""A comparison with NaN is false, so a branch on one would quietly go the wrong way."""

import math

import numpy as np
import pytest

import ergode as eg
from ergode.engine import graph
from ergode.engine.expression import symbol
from ergode.formulas.examples import Examples
from ergode.formulas.scope import Scope


def falling(drift, **others):
    """x passes 0 at t = 0.5."""
    model = eg.Process({"x": 0.5, "y": 0.0}, drift={"x": -1, "y": drift}, **others)
    return model.simulate(1, dt=0.01)


def looping(x):
    steps = 0.0
    while math.sqrt(x) > steps:
        steps += 1
    return steps


def counting(x):
    root, steps = np.sqrt(x), 0
    while steps < 40 * x + 30:
        steps += 1
    return 1.0 if root >= 0 else 0.0


@pytest.mark.parametrize(
    "drift",
    [
        "1 if sqrt(x) > 2 else 0",
        "3*(log(x) > 1)",
        "where(x^0.3 < 2, 1, 0)",
        "x < 5 and sqrt(x)",
        lambda x: 1 if math.sqrt(x) > 2 else 0,
        lambda x: np.where(np.sqrt(x) > 2, 1, 0),
        lambda x: 1 if np.sqrt(x) > 2 and np.sqrt(x) < 3 else 0,
        looping,
    ],
)
def test_a_run_stops_where_a_condition_compares_a_nan(drift):
    with pytest.raises(
        eg.SimulationError, match=r"t = 0\.5.*drift of 'y'.*(compares a NaN|math domain error)"
    ):
        falling(drift)


def test_a_nan_from_a_let_value_is_not_swallowed():
    with pytest.raises(eg.SimulationError, match="let value 'root' is NaN"):
        falling("1 if root > 2 else 0", let={"root": "sqrt(x)"})


@pytest.mark.parametrize(
    "drift",
    [
        "1 if x > 0 and sqrt(x) < 2 else 0",
        "0 if x <= 0 or sqrt(x) > 2 else 1",
        "0 < x < 1 + sqrt(x)",
        "(x > 0)*(sqrt(x) < 2)",
        "where(x > 0, sqrt(x) < 2, 0)",
        lambda x: (x > 0) & (np.sqrt(x) < 2),
        lambda x: 1 if np.isfinite(np.sqrt(x)) else 0,
        lambda x: 0 if np.isnan(root := np.sqrt(x)) else root < 2,
        lambda x: np.fmin(np.sqrt(x), -1) + 1 + (x > 0),
        lambda x: np.nan_to_num(np.sqrt(x) * 0 + 1),
        lambda x: 1 if np.log(x) < 1 and x > 0 else 0,
        "sqrt(x)*0 + 1 if sqrt(x) >= 0 else 0",
        counting,
    ],
)
def test_a_guarded_condition_does_no_harm(drift):
    assert falling(drift)["y"].item() == pytest.approx(0.5, abs=0.011)


def test_an_invalid_distribution_in_a_condition_is_reported():
    walk = eg.DiscreteProcess({"x": 0}, {"x": "x + (1 if Bernoulli(p) else -1)"}, {"p": 1.0})
    assert walk.simulate(5)["x"].item() == 5
    with pytest.raises(eg.SimulationError, match="p must be from 0 to 1"):
        walk.with_params(p=1.5).simulate(5)


def test_a_region_holds_only_the_points_where_it_is_defined():
    area = eg.integrate(1, {"x": (-2, 2), "y": (0, 1)}, where="y < sqrt(1 - x^2)", rtol=1e-2, rng=1)
    assert abs(area.value - math.pi / 2) < 4.5 * area.stderr


def test_an_integrand_is_false_where_it_is_undefined():
    area = eg.integrate("y < sqrt(1 - x^2)", {"x": (-2, 2), "y": (0, 1)}, rtol=1e-2, rng=1)
    assert abs(area.value - math.pi / 2) < 4.5 * area.stderr


def test_a_log_density_may_turn_nan_into_impossible():
    def gamma_of_shape_two(x):
        value = np.log(x) - x
        return -np.inf if not value > -1e300 else value

    result = eg.sample(gamma_of_shape_two, {"x": 1.0}, rng=1)
    found = eg.diagnostics.summary(result).loc["x"]
    assert abs(found["mean"] - 2) < 4.5 * found["mcse_mean"]


def read(formula, **let):
    names = {name: symbol(name) for name in ("x", "K")}
    scope = Scope(names, Examples({"x": 1.0, "K": 1.0}), fixed=["K"])
    return scope.with_let(let).read(formula, "it")


def test_ordinary_conditions_need_no_check():
    for formula in ("abs(x) >= 30", "-x if x/(2*K) > 1 else x", "max(sqrt(x), 1)"):
        assert not read(formula).failures
    assert read("-x if K/x > 1 else x").failures


def test_the_checks_along_a_chain_of_lets_grow_in_step_with_it():
    def size(length):
        let = {f"a{i + 1}": f"a{i} if sqrt(a{i}) > {i} else x + {i}" for i in range(length)}
        return sum(1 for _ in graph.walk([read(f"a{length}", a0="x", **let).expression]))

    assert size(40) < 2.2 * size(20)


def test_the_first_broken_let_of_a_chain_is_named():
    let = {"a": "x + 1", "b": "sqrt(a - 1)", "c": "2*b"}
    with pytest.raises(eg.SimulationError, match="let value 'b' is NaN"):
        falling("c", let=let)
