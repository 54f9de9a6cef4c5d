"""Schemes that are implicit in the drift, and so stable at any step however stiff it is."""

from ergode.engine.calculus import derivatives
from ergode.engine.functions import all_of, multiply_add
from ergode.engine.lanes import Variable, repeat
from ergode.paths.linearised import Linearised, finite
from ergode.paths.path import State
from ergode.paths.schemes import Step, shaken, weighted

_MOST_ITERATIONS = 100
_RELATIVE_TOLERANCE = 1e-10

# RODAS, from Hairer and Wanner, Solving Ordinary Differential Equations II (1996). For each stage: its share
# of the step, the weight of the drift's slope in time, and those of earlier stages in its point and its side.
_DIAGONAL = 0.25
_FIFTH_POINT = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950)
_RODAS = (
    (0.0, 0.25, (), ()),
    (0.386, -0.1043, (1.544,), (-5.6688,)),
    (0.21, 0.1035, (0.9466785280815826, 0.2557011698983284), (-2.430093356833875, -0.2063599157091915)),
    (
        0.63,
        -0.0362,
        (3.314825187068521, 2.896124015972201, 0.9986419139977817),
        (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    ),
    (1.0, 0.0, _FIFTH_POINT, (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160)),
    (
        1.0,
        0.0,
        (*_FIFTH_POINT, 1.0),
        (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054),
    ),
)


def implicit(step: Step) -> State:
    """Backward Euler in the drift: weak order 1. It damps fast transients at once, and fast noise too."""
    return _solve(step, 1.0)


def trapezoidal(step: Step) -> State:
    """Weak order 2 for additive noise, and the exact stationary variance of a linear model at any step."""
    return _solve(step, 0.5)


def rosenbrock(step: Step) -> tuple[State, State]:
    """A linearly implicit method of order 4 for models without noise, and its difference from order 3."""
    step.move_in_time(0.0)
    system, reach, drifts = (
        Linearised(step.path.equations),
        _DIAGONAL * step.length,
        step.path.equations.drift,
    )
    system.factorise(step, None, reach)
    trends = dict(
        zip(drifts, map(finite, step.evaluate(derivatives(drifts.values(), {"t": 1.0}))), strict=True)
    )
    stages: list[State] = []
    for share, trend, in_point, in_side in _RODAS:
        step.move_in_time(share)
        point = weighted((1.0, *in_point), [step.state, *stages])
        rates = step.drifted(step.drift(point if stages else None), trends, trend)
        carried = weighted([_DIAGONAL * each for each in in_side], stages)
        stages.append(
            system.solve({name: multiply_add(reach, rates[name], carried.get(name, 0.0)) for name in rates})
        )
    return weighted((1.0, 1.0), [point, stages[-1]]), stages[-1]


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
