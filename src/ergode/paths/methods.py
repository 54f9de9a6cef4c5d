"""The ways to simulate a model."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ergode.engine import graph
from ergode.engine.expression import Expression, symbol
from ergode.errors import choices
from ergode.formulas.equations import Equations
from ergode.formulas.timing import clock_only
from ergode.formulas.walls import is_zero
from ergode.paths import gillespie, implicit, iteration, schemes, tau_leap, transitions
from ergode.paths.crossings import Boundary, boundaries
from ergode.paths.driver import Driver
from ergode.paths.form import Form
from ergode.paths.path import Path, State
from ergode.paths.stepping import InterruptedStepping, Stepping

_KINKS = frozenset({"where", "floor", "ceil", "trunc", "rint", "cast", "absolute", "remainder", "call"})


class Method(NamedTuple):
    """`order` gives the least weak order on a model; a method without one needs no steps from the pilot.

    `obstacle` says why the method cannot serve a model, or gives None if it can. `arguments` gives the
    kernel's own settings, from the number of paths and the user's dt.
    """

    driver: Callable[[Path], Driver]
    order: Callable[[Form], float] | None = None
    obstacle: Callable[[Form], str | None] = lambda _: None
    arguments: Callable[[int, float | None], dict[str, float]] = lambda _paths, _dt: {}


def _scheme(
    scheme: Callable[[schemes.Step], State], second_order: Callable[[Form], bool] = lambda _: False
) -> Method:
    def driver(path: Path) -> Driver:
        return (InterruptedStepping if path.equations.jumps or path.form.conditions else Stepping)(
            path, scheme
        )

    return Method(driver, functools.partial(_order, second_order))


def has_kinks(equations: Equations, formulas: list[Expression]) -> bool:
    """Whether some formula may fail to be smooth in the state."""
    clock = set(clock_only(formulas, equations.variables))
    return any(each.operation in _KINKS and each not in clock for each in graph.walk(formulas))


def _defeats_the_bridge(form: Form) -> bool:
    """Whether some condition is in effect looked at only after each step."""
    equations, (edges, smooth) = form.equations, boundaries(form)
    watched = graph.symbols_in(*form.watched) & equations.noise.factors.keys()
    # A boundary that is dragged along, as by a running maximum, leaves no room for a bridge.
    moved = (
        term
        for event in equations.events
        for name, term in event.values.items()
        if name in graph.symbols_in(*form.watched)
    )
    dragged = watched & graph.symbols_in(*(term.expression for term in moved))
    return not smooth or bool(dragged) or any(_noise_fades_at(edge, equations) for edge in edges)


def _noise_fades_at(edge: Boundary, equations: Equations) -> bool:
    """Whether a noise like sqrt(x) may vanish on the boundary, or just beyond it."""
    for name in edge.slopes.keys() & equations.noise.factors.keys():
        factors = equations.noise.factors[name].values()
        roots = [
            each
            for each in graph.walk(factors)
            if each.operation in ("sqrt", "power", "output") and name in graph.symbols_in(each)
        ]
        left, right = edge.comparison.arguments
        places = [right, 0.0] if left is symbol(name) else [left] if right is symbol(name) else [0.0]
        values = (value for place in places for value in graph.substitute(roots, {name: place}))
        if any(value.operation == "output" or is_zero(value) for value in values):
            return True
    return False


def _order(second_order: Callable[[Form], bool], form: Form) -> float:
    equations, noisy = form.equations, len(form.equations.noise) > 0
    if noisy and _defeats_the_bridge(form):
        return 0.5
    kinked = has_kinks(equations, equations.dynamics)
    walled = any(name in equations.flowing and not walls.wraps for name, walls in equations.walls.items())
    return 2.0 if second_order(form) and not (kinked or walled or (noisy and form.conditions)) else 1.0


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
    "weak2": _scheme(schemes.weak2, lambda _: True),
    "rk4": _scheme(schemes.rk4, lambda _: True)._replace(
        obstacle=lambda form: "it has a noise" if len(form.equations.noise) else None
    ),
    "implicit": _scheme(implicit.implicit),
    "trapezoidal": _scheme(implicit.trapezoidal, _has_additive_noise),
}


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
