"""Each scheme's measured order, and that it converges to the right answer."""

import numpy as np
import pytest
from scipy import linalg, stats

import ergode as eg
from ergode.engine.runner import Runner
from ergode.paths.ensemble import Ensemble, Run
from ergode.paths.schedule import Schedule


def slope(steps, errors, precisions=None):
    return np.polyfit(np.log(steps), np.log(np.abs(errors)), 1, w=precisions)[0]


@pytest.mark.parametrize(
    ("method", "order"),
    [("euler", 0.5), ("milstein", 1), ("weak2", 1), ("implicit", 0.5), ("trapezoidal", 0.5)],
)
def test_strong_order(method, order):
    """The variable w is the Wiener process itself, which gives each path's exact solution."""
    model = eg.Process({"x": 1.0, "w": 0.0}, drift={"x": "0.2*x"}, noise={"x": {"w": "0.8*x"}, "w": 1})
    steps, errors = 2.0 ** -np.arange(5, 11), []
    for dt in steps:
        result = model.simulate(1, 4000, rng=1, dt=dt, method=method)
        errors.append(float(abs(result.x - np.exp(0.2 - 0.32 + 0.8 * result.w)).mean()))
    assert abs(slope(steps, errors) - order) < 0.1


@pytest.mark.parametrize(
    ("method", "order"), [("euler", 1), ("milstein", 1), ("weak2", 2), ("implicit", 1), ("trapezoidal", 1)]
)
def test_weak_order(method, order):
    """The second moment of geometric Brownian motion, with the exact solution as a control variate."""
    model = eg.Process({"x": 1.0, "w": 0.0}, drift={"x": "-x"}, noise={"x": {"w": "0.6*x"}, "w": 1})
    steps, errors, precisions = 2.0 ** -np.arange(3, 7), [], []
    for dt in steps:
        result = model.simulate(1, 400_000, rng=1, dt=dt, method=method)
        differences = (result.x**2 - np.exp(2 * (-1.18 + 0.6 * result.w))).values.ravel()
        errors.append(differences.mean())
        precisions.append(abs(differences.mean()) / stats.sem(differences))
    assert abs(slope(steps, errors, precisions) - order) < 0.2


@pytest.mark.parametrize(("method", "order"), [("weak2", 2), ("trapezoidal", 2), ("euler", 1)])
def test_weak_order_with_additive_noise_and_a_drift_that_changes_in_time(method, order):
    """Mirrored paths cancel the noise of a linear model's mean exactly."""
    model = eg.Process({"x": 1.0}, drift={"x": "-2*t*x"}, noise={"x": 1})
    steps, errors = 2.0 ** -np.arange(4, 8), []
    for dt in steps:
        run = Run(model._system, Schedule(model._system, np.array([1.5]), np.empty(0)), np.array([1.5 / dt]))
        form = model._form([model._system], None)
        pair = [
            Ensemble(form, method, [run], 1, 1, wiener_sign=sign).record(Runner())["reals"]
            for sign in (1, -1)
        ]
        errors.append(np.mean(pair) - np.exp(-2.25))
    assert abs(slope(steps, errors) - order) < 0.15


@pytest.mark.parametrize("rho", [0.0, 0.5])
def test_weak2_keeps_its_order_when_noises_do_not_commute(rho):
    """dX = A X dW1 + B X dW2 has second moments that follow a linear equation."""
    a, b = np.array([[0.0, 0.8], [0.0, 0.0]]), np.array([[0.0, 0.0], [0.8, 0.0]])
    model = eg.Process(
        {"x": 1.0, "y": 0.5}, noise={"x": "0.8*y", "y": "0.8*x"}, correlation={("x", "y"): rho}
    )
    generator = np.kron(a, a) + np.kron(b, b) + rho * (np.kron(a, b) + np.kron(b, a))
    second_order = np.eye(4) + generator + generator @ generator / 2
    start = np.kron([1, 0.5], [1, 0.5])
    assert abs(linalg.expm(generator) - second_order).max() < 0.05
    for method, agrees in (("weak2", True), ("milstein", False)):
        squares = model.simulate(1, 1_000_000, rng=1, dt=1, method=method).x.values ** 2
        assert (abs(squares.mean() - (second_order @ start)[0]) < 4.5e-3 * squares.std()) == agrees


def test_rk4_has_order_four():
    model, steps = eg.Process({"x": 1.0}, drift={"x": "-2*t*x^2"}), 2.0 ** -np.arange(2, 6)
    assert (
        abs(slope(steps, [model.simulate(2, dt=dt, method="rk4").x.item() - 0.2 for dt in steps]) - 4) < 0.2
    )
