"""Events that the state sets off.

If only moves can turn the condition true, the event becomes part of each move. If a flow can, the states just
beyond the boundary are also left at once, by a move of their own.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression, cast, symbol, where
from ergode.engine.functions import any_of, isnan
from ergode.laws.axes import Axis, narrowed

Results = Mapping[str, Expression]


@dataclass(frozen=True)
class Trigger:
    condition: Expression
    results: Results
    at_start: bool


def after(results: Results, expression: Expression) -> Expression:
    return graph.substitute([expression], results)[0]


def followed_by(
    results: Results, triggers: Sequence[Trigger], exits: Sequence[Expression], is_start: bool = False
) -> Results:
    """The values after a move and the events that it brings on, or NaN if those do not come to an end."""
    held = [cast(not each.at_start) if is_start else each.condition for each in triggers]
    for remaining in reversed(range(len(triggers) + 2)):
        holds = [after(results, each.condition) for each in triggers]
        is_going = ~after(results, any_of(exits))
        due = [now & ~before & is_going for now, before in zip(holds, held, strict=True)]
        for trigger, fires in zip(triggers, due, strict=True) if remaining else ():
            results = {**results} | {
                name: where(fires, after(results, value), results.get(name, symbol(name)))
                for name, value in trigger.results.items()
            }
        if len(triggers) == 1:  # It cannot set itself off.
            return results
        held = holds
    return {name: where(any_of(due), np.nan, value) for name, value in results.items()}


def ending_with(results: Results, events: Sequence[tuple[Expression, Results]]) -> Results:
    """The values after a move and the one event that is due there. A faulty one is left to report itself."""
    ended = dict(results)
    for is_due, values in events:
        values = {name: after(results, value) for name, value in values.items()}
        fires = after(results, is_due) & ~any_of(map(isnan, values.values()))
        ended |= {name: where(fires, value, ended.get(name, symbol(name))) for name, value in values.items()}
    return ended


def on_boundary(
    points: Mapping[str, np.ndarray], axes: Mapping[str, Axis], is_beyond: Callable[[Mapping], np.ndarray]
) -> dict[str, np.ndarray]:
    """Move each node whose neighbour is short of the boundary to just beyond it, where paths cross."""
    moved = dict(points)
    is_moved = np.zeros((), bool)
    for (name, axis), step in itertools.product(axes.items(), (-1, 1)):
        neighbours = axis.nodes.take(np.searchsorted(axis.nodes, points[name]) + step, mode="clip")
        is_first = ~is_beyond({**points, name: neighbours}) & ~is_moved
        if not is_first.any():
            continue
        near = {other: values[is_first, None] for other, values in points.items()}
        holds = functools.partial(_along, is_beyond, near, name)
        _, inside = narrowed(holds, neighbours[is_first], near[name][:, 0])
        moved[name] = moved[name].copy()
        moved[name][is_first], is_moved = inside, is_moved | is_first
    return moved


def _along(
    holds: Callable[[Mapping], np.ndarray], points: Mapping, name: str, probes: np.ndarray
) -> np.ndarray:
    return holds({**points, name: probes})
