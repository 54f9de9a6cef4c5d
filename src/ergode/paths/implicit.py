"""Schemes that are implicit in the drift, and so stable at any step however stiff it is."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.functions import all_of, multiply_add
from ergode.engine.lanes import Variable, repeat
from ergode.formulas.equations import Equations
from ergode.paths.linearised import Linearised, jacobian
from ergode.paths.path import State
from ergode.paths.schemes import Step, shaken

_MOST_ITERATIONS = 100
_RELATIVE_TOLERANCE = 1e-10


def implicit(step: Step) -> State:
    """Backward Euler in the drift: weak order 1. It damps fast transients at once, and fast noise too."""
    return _solve(step, 1.0)


def damps_growth(equations: Equations, values: Mapping[str, Any], length: float, span: float) -> bool:
    """Whether, at most of these states, backward Euler shrinks a disturbance that grows within `span`.

    Long steps then come to rest at an unstable point, and steps half as long agree with them.
    """
    slopes, position = jacobian(equations), {name: at for at, name in enumerate(equations.drift)}
    matrices = np.zeros((len(values[equations.names[0]]), len(position), len(position)))
    for (name, other), slope in zip(slopes, graph.evaluate(slopes.values(), values), strict=True):
        matrices[:, position[name], position[other]] = np.where(np.isfinite(slope), slope, 0.0)
    rates = np.linalg.eigvals(matrices)
    growing = rates.real > np.maximum(1 / span, 1e-9 * abs(rates).max(axis=1, keepdims=True, initial=0))
    return bool((growing & (abs(1 - length * rates) > 1)).any(axis=1).mean() > 0.5)


def trapezoidal(step: Step) -> State:
    """Weak order 2 for additive noise, and the exact stationary variance of a linear model at any step."""
    return _solve(step, 0.5)


def _solve(step: Step, weight: float) -> State:
    """Newton's method on y = known + weight * length * drift(y)."""
    step.move_in_time(0.5)
    system, names = Linearised(step.path.equations), step.path.equations.drift
    start = step.state if weight == 1 else step.drifted(step.state, step.drift(), 1 - weight)
    known, reach = shaken(start, step.factors(), step.increments), weight * step.length
    fixed = {name: Variable(value) for name, value in known.items()}
    guess = {name: Variable(step.state[name] if name in names else value) for name, value in known.items()}
    settled, iterations = Variable(not names), Variable(0)
    with repeat(lambda: ~settled.value & (iterations.value < _MOST_ITERATIONS), interruptible=False):
        point = {name: variable.value for name, variable in guess.items()}
        drift = step.drift(point)
        system.factorise(step, point, reach)
        changes = system.solve(
            {name: multiply_add(reach, drift[name], fixed[name].value - point[name]) for name in names}
        )
        for name, change in changes.items():
            guess[name].value += change
        scales = {name: abs(point[name]) + abs(fixed[name].value) for name in names}
        settled.value = all_of(
            abs(changes[name]) <= _RELATIVE_TOLERANCE * scales[name] + 1e-300 for name in names
        )
        iterations.value += 1
    step.path.fail(~settled.value, "newton", step.length)
    return {name: variable.value for name, variable in guess.items()}
