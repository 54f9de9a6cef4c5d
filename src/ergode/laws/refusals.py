"""The errors for a process that the equation cannot follow, or that reaches a point where it is undefined."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression, symbol
from ergode.errors import ModelError, SimulationError
from ergode.laws.model import Model, Move
from ergode.laws.outcomes import draws_in

_MOST_DIMENSIONS = 3


def require_supported(model: Model) -> None:
    if len(model.spatial) > _MOST_DIMENSIONS:
        raise ModelError(
            f"The equation is solved in at most {_MOST_DIMENSIONS} continuous dimensions, and this needs "
            f"{len(model.spatial)} ({', '.join(model.spatial[:8])}): too many for a grid. Use simulate."
        )
    for test in (each for each in graph.walk(model.given_exits) if each.operation == "equal"):
        if len(sides := {*test.arguments}) > 1 and sides & {*map(symbol, model.spatial)}:
            raise ModelError("until tests a continuous variable for equality. Use >= or <= instead.")
    for number, event in enumerate(model.equations.events):
        if event.condition is not None and number not in model.events and event.values.keys() & model.kept:
            _require_steady(model, number, event.condition.value, event.at_start)
        for name in event.values.keys() - {*model.equations.names}:
            value = event.values[name].expression
            smooth = any(not distribution_of(draw).is_whole for draw in draws_in([value]))
            if smooth or graph.symbols_in(value) & {*model.spatial}:
                raise ModelError(
                    f"Event {number} gives the parameter {name!r} a continuum of values. "
                    "Make it a variable of the state, or use simulate."
                )


def _require_steady(model: Model, number: int, condition: Expression, at_start: bool) -> None:
    names, start = graph.symbols_in(condition), model.system.start
    if names.isdisjoint(model.equations.flowing):
        problem = "depends on time as well as on counts" if "t" in names else None
    else:
        is_known = names & {*model.equations.variables} <= start.keys()
        is_clear = is_known and not graph.evaluate([condition], {**model.system.values(), **start})[0]
        problem = None if at_start or is_clear else "may hold at the start, with at_start=False"
    if problem:
        raise ModelError(
            f"The condition of event {number} {problem}, which the equation cannot follow. Use simulate."
        )


def fault_of(model: Model, move: Move | None, point: Mapping[str, Any], time: float) -> SimulationError:
    """The error for probability that reaches a point where the flow, or a move, is not defined."""
    time = model.moment(time)
    values = {**model.equations.scope.examples.values, **model.system.values(time), **point}
    terms = model.equations.flow_terms if move is None else move.terms
    cause = next(filter(None, (term.complaint(values) for term in terms)), None)
    remedy = (
        "Check the formula, or give the variable a domain such as NonNegative() or Reflecting(low, high)."
    )
    if cause is None and move is not None and move.is_instant:
        cause = f"{move.label} leaves its own condition or another's holding, or leads outside the domain"
        remedy = "The equation needs such an event to end its condition. Use simulate."
    elif cause is None and move is not None and graph.evaluate([move.rate], values)[0] < 0:
        cause, remedy = f"the rate of {move.label} is negative", "A rate must be at least 0."
    elif cause is None:
        cause = f"{move.label if move else 'the flow'} takes a variable outside its domain"
        remedy = "Make the rate 0 there, or change the domain."
    place = ", ".join(f"{name} = {float(value):.6g}" for name, value in point.items())
    moment = f"By t = {time:g}, the" if np.isfinite(time) and time else "The"
    return SimulationError(f"{moment} process can reach {place or 'its start'}, where {cause}. {remedy}")
