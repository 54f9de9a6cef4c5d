"""The ways to simulate a model."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.errors import choices
from ergode.formulas.equations import Equations
from ergode.formulas.timing import clock_only
from ergode.paths import flows, gillespie, implicit, iteration, roots, schemes, tau_leap, transitions
from ergode.paths.controlled import ControlledStepping, Embedded, may_interpolate
from ergode.paths.crossings import boundaries
from ergode.paths.driver import Driver
from ergode.paths.form import Form
from ergode.paths.interrupted import InterruptedStepping, PacedStepping
from ergode.paths.path import Path, State
from ergode.paths.stepping import Scheme, Stepping

_KINKS = frozenset({"where", "floor", "ceil", "trunc", "rint", "cast", "absolute", "remainder", "call"})


class Method(NamedTuple):
    """`order` gives the least weak order on a model; a method without one needs no steps from the pilot.

    `obstacle` says why the method cannot serve a model, or gives None if it can. `arguments` gives the
    kernel's own settings, from the number of paths and the user's dt. `adaptive` is the driver whose steps
    adapt along a path, and `cost` the work of a step beside an explicit one.
    """

    driver: Callable[[Path], Driver]
    order: Callable[[Form], float] | None = None
    obstacle: Callable[[Form], str | None] = lambda _: None
    arguments: Callable[[int, float | None], dict[str, float]] = lambda _paths, _dt: {}
    adaptive: Callable[[Path], Driver] | None = None
    cost: float = 1.0
    # Whether steps beside the walls of `Form.roots` are drawn from their law.
    draws_roots: bool = False


def _scheme(scheme: Scheme, order: Callable[[Form], float] = lambda _: 1, implicit: bool = False) -> Method:
    """`order` is the scheme's on a smooth model. Implicit steps count as dear, to be a last resort."""

    def driver(path: Path) -> Driver:
        interrupted = path.equations.jumps or path.form.conditions
        return (InterruptedStepping if interrupted else Stepping)(path, scheme)

    return Method(
        driver,
        functools.partial(_order, order),
        adaptive=lambda path: PacedStepping(path, scheme, implicit),
        cost=8.0 if implicit else 1.0,
    )


def _controlled(scheme: Embedded, cost: float) -> Method:
    def plain(step: schemes.Step) -> State:
        return scheme(step).state

    def adaptive(path: Path) -> Driver:
        return PacedStepping(path, plain, cost > 1) if _lands(path.form) else ControlledStepping(path, scheme)

    return _scheme(plain, lambda _: 4)._replace(
        obstacle=lambda form: None if is_flow(form) else "it has a noise or jumps",
        adaptive=adaptive,
        cost=cost,
    )


def _weak2(step: schemes.Step) -> State:
    """Variables without spread are held to a far smaller error than the rest, so they get a higher order."""
    precise = flows.rk4(step) if step.path.form.calm else {}
    reached = roots.mended_near_walls(step, schemes.weak2(step))
    return {**reached, **{name: precise[name] for name in step.path.form.calm}}


def _lands(form: Form) -> bool:
    """An equality holds only if the path is put right on its level."""
    return any(each.comparison.operation in ("equal", "not_equal") for each in boundaries(form)[0])


def interpolates(form: Form, method: str) -> bool:
    """Whether adaptive steps may pass output times."""
    return method == "rk45" and may_interpolate(form) and not (form.conditions and _lands(form))


def is_flow(form: Form) -> bool:
    return not (len(form.equations.noise) or form.equations.jumps)


def has_kinks(equations: Equations, formulas: list[Expression]) -> bool:
    """Whether some formula may fail to be smooth in the state."""
    clock = set(clock_only(formulas, equations.variables))
    return any(each.operation in _KINKS and each not in clock for each in graph.walk(formulas))


def _defeats_the_bridge(form: Form) -> bool:
    """Whether some condition is in effect looked at only after each step."""
    equations = form.equations
    # A boundary that is dragged along, as by a running maximum, leaves no room for a bridge.
    dragged = (
        graph.symbols_in(term.expression) & names & equations.noise.factors.keys() - {name}
        for names in map(graph.symbols_in, form.watched)
        for event in equations.events
        for name, term in event.values.items()
        if name in names
    )
    return not boundaries(form)[1] or any(dragged)


def _order(smooth_order: Callable[[Form], float], form: Form) -> float:
    equations, noisy = form.equations, len(form.equations.noise) > 0
    if noisy and _defeats_the_bridge(form):
        return 0.5
    kinked = has_kinks(equations, equations.dynamics)
    walled = any(name in equations.flowing and not walls.wraps for name, walls in equations.walls.items())
    return 1.0 if kinked or walled or (noisy and form.conditions) else smooth_order(form)


def _has_additive_noise(form: Form) -> bool:
    return graph.symbols_in(*(term.expression for term in form.equations.noise.terms)).isdisjoint(
        form.equations.flowing
    )


METHODS = {
    "iteration": Method(iteration.driver, obstacle=iteration.obstacle),
    "gillespie": Method(gillespie.direct_method, obstacle=gillespie.obstacle),
    "exact": Method(transitions.ExactTransitions, obstacle=transitions.obstacle),
    "tau-leap": Method(tau_leap.TauLeap, obstacle=tau_leap.obstacle, arguments=tau_leap.arguments),
    "euler": _scheme(schemes.euler),
    "milstein": _scheme(schemes.milstein),
    "weak2": _scheme(_weak2, lambda _: 2)._replace(draws_roots=True),
    "rk4": _scheme(flows.rk4, lambda _: 2)._replace(
        obstacle=lambda form: "it has a noise" if len(form.equations.noise) else None
    ),
    "implicit": _scheme(implicit.implicit, implicit=True),
    "trapezoidal": _scheme(implicit.trapezoidal, lambda form: 1 + _has_additive_noise(form), implicit=True),
    "rk45": _controlled(flows.rk45, cost=1.0),
    "rosenbrock": _controlled(flows.rosenbrock, cost=3.0),
}
# The methods that estimate each step's error.
CONTROLLED = ("rk45", "rosenbrock")


def resolve(form: Form, method: str | None, fixed_step: bool) -> str | None:
    """Check the user's method; without one, find an exact one. None leaves the choice to the pilot."""
    if method is not None and method not in METHODS:
        raise ValueError(f"There is no method {method!r}. {choices(method, METHODS)}")
    if iteration.obstacle(form) is None:
        if fixed_step or method not in (None, "exact", "iteration"):
            raise ValueError("A process in discrete time is simulated exactly. Leave dt and method out.")
        return "iteration"
    if method in (None, "exact") and gillespie.obstacle(form) is None:
        return "gillespie"
    if method is None:
        return "euler" if fixed_step else "exact" if transitions.obstacle(form) is None else None
    if obstacle := METHODS[method].obstacle(form):
        raise ValueError(
            f"The method {method!r} cannot serve this model, since {obstacle}. Leave method out."
        )
    return method
