"""A change of variable that holds moving thresholds still.

A boundary that sweeps across a grid disturbs the solution at every node it passes. In a frame that moves with
it, the boundary is fixed and the motion becomes a smooth drift. The frame is the identity at time 0.
"""

from dataclasses import replace

import numpy as np

from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.expression import Expression, apply, cast, symbol
from ergode.engine.functions import maximum
from ergode.formulas import timing
from ergode.laws.model import Model, Move
from ergode.laws.outcomes import draws_in

_EARLY_STEPS = 1000
_STEPS = np.append(np.arange(_EARLY_STEPS), np.geomspace(_EARLY_STEPS, 1e6, 100).round())
_NARROWEST = 1e-4  # Boundaries that meet leave this share of their gap, from which everything exits at once.


def following(model: Model) -> Model:
    """The same passage problem, with the one or two moving thresholds of each variable held still."""
    for name in model.spatial:
        bounds = _bounds(model, name)
        levels = list(dict.fromkeys(bounds.values()))
        is_moving = (
            name not in model.system.ends
            and not model.stops
            and 0 < len(levels) <= 2
            and model.varies(*levels)
        )
        if is_moving and (_stay_apart if model.is_stepwise else _are_continuous)(model, levels):
            model = _in_frame(model, name, bounds, levels)
    return model


def _bounds(model: Model, name: str) -> dict[tuple[Expression, bool], Expression]:
    """The level in each comparison with the variable or its size, and for a size the negative too."""
    bounds, variable = {}, symbol(name)
    for each in graph.walk(model.exits):
        if each.operation in ("less", "less_equal"):
            for side, other in (each.arguments, each.arguments[::-1]):
                if (side is variable or side is abs(variable)) and not model.involves_state(other):
                    bounds[each, False] = other
                    bounds |= {} if side is variable else {(each, True): -other}
    return bounds


def _stay_apart(model: Model, levels: list[Expression]) -> bool:
    """Whether steps can carry a frame along with these. One that reads a table cannot look a step ahead."""
    if model.system.parameters.tables or draws_in(levels):
        return False
    found = np.array([each + 0 * _STEPS for each in graph.evaluate(levels, model.system.values(_STEPS))])
    if not np.isfinite(found[:, :_EARLY_STEPS]).all():
        return False
    return not ((found[-1] - found[0]) * np.sign(found[-1, 0] - found[0, 0]) < 0).any()


def _are_continuous(model: Model, levels: list[Expression]) -> bool:
    """Whether their only switches are those of a maximum or a minimum."""
    kinks = {frozenset(each.arguments[1:]) for each in graph.walk(levels) if each.operation == "where"}
    switches = timing.switches_in(levels, model.equations.variables)
    steps = {
        f"{name}.level" for name, each in model.system.parameters.tables.items() if each.kind != "linear"
    }
    is_kinked = all(frozenset(each.arguments) in kinks for each in switches)
    return is_kinked and steps.isdisjoint(graph.symbols_in(*levels))


def _in_frame(model: Model, name: str, bounds: dict, levels: list[Expression]) -> Model:
    firsts = dict(zip(levels, map(float, graph.evaluate(levels, model.system.values())), strict=True))
    gap = firsts[levels[-1]] - firsts[levels[0]]
    if len(levels) > 1 and not gap:
        return model
    stretch = maximum((levels[-1] - levels[0]) / gap, _NARROWEST) if gap else cast(1.0)
    origin, first = (levels[0] + levels[-1]) / 2, (firsts[levels[0]] + firsts[levels[-1]]) / 2
    original = origin + (symbol(name) - first) * stretch
    number = model.spatial.index(name)

    def seen(expression: Expression) -> Expression:
        return graph.substitute([expression], {name: original})[0]

    def moved(move: Move) -> Move:
        results = {each: seen(value) for each, value in move.results.items()}
        if model.is_stepwise:  # It lands in the frame of the next step.
            later_origin, later_stretch = graph.substitute([origin, stretch], {"t": symbol("t") + 1})
            results[name] = first + (results[name] - later_origin) / later_stretch
        elif name in results:
            result = move.results[name]
            # A change that is added does not feel where the frame is, and mostly stays free of the time.
            if result.operation == "add" and symbol(name) in {*result.arguments}:
                change = result.arguments[result.arguments[0] is symbol(name)]
                results[name] = symbol(name) + seen(change) / stretch
            else:
                results[name] = first + (results[name] - origin) / stretch
        return replace(move, results=results, rate=seen(move.rate))

    # Comparisons that are held still use a stand-in, so that the substitution passes them by.
    still = {
        comparison: apply(
            comparison.operation,
            *(
                cast(firsts[level]) if part is level else graph.substitute([part], {name: symbol(" ")})[0]
                for part in comparison.arguments
            ),
        )
        for (comparison, is_mirrored), level in bounds.items()
        if not is_mirrored
    }
    exits = graph.rewrite(model.exits, still.get)
    framed = model.with_exits(graph.substitute(exits, {name: original, " ": symbol(name)}))
    framed.jumps, framed.crossing = list(map(moved, model.jumps)), seen(model.crossing)
    if model.is_stepwise:  # Its drift and noise only guide the choice of the grid.
        return framed
    framed.drift = [seen(each) for each in model.drift]
    framed.drift[number] = (framed.drift[number] - derivative(original, "t")) / stretch
    framed.covariance = {
        pair: seen(each) / stretch ** pair.count(number) for pair, each in model.covariance.items()
    }
    framed.events = {number: moved(move) for number, move in model.events.items()}
    return framed
