"""Where a move leads from given points, by the rule for its draws that suits the model and the cells."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ergode.distributions import distribution_of
from ergode.engine import graph, operations
from ergode.engine.expression import Expression
from ergode.engine.functions import any_of
from ergode.laws.axes import Axis
from ergode.laws.borders import parts_of_cells, short_of_borders, spilling
from ergode.laws.model import Model, Move
from ergode.laws.outcomes import Draws, Outcomes, draws_in, listed_draws, outcomes
from ergode.laws.pieces import has_density
from ergode.laws.triggers import on_boundary

_FEWEST_NODES, _GAPLESS = 8.0, 64
_NUDGE = 1e-6

Points = Mapping[str, np.ndarray]


def outcomes_of(
    model: Model, move: Move, time: float, points: Points, resolution: float, axes: Sequence[Axis]
) -> Outcomes:
    values, named = model.system.values(model.moment(time)), dict(zip(model.spatial, axes, strict=False))
    if move.is_instant:
        crossed = {name: axis for name, axis in named.items() if name in graph.symbols_in(move.rate)}
        points = on_boundary(points, crossed, lambda at: graph.evaluate([move.rate], {**values, **at})[0])
    if axes and model.is_stepwise and move in model.jumps:
        draws = _drawn_in_parts(model, move, values, points, resolution, axes[0])
    else:
        draws = _drawn(model, move, values, points, resolution, axes)
    if axes and (switches := _switches(model, move)):
        draws = _from_parts(model, move, values, points, draws, axes[0], switches)
    found = draws.outcomes([*move.results.values()], values)
    for row, name in enumerate(move.results):
        if name in model.lattices:
            found.values[row] = model.lattices[name].snapped(found.values[row])
        elif name in named and _has_sharp_borders(model, name, resolution):
            suspects = _near_borders(model, name, named[name], time, found.values[row])
            crosses = functools.partial(_crosses, model, move, found.at(suspects), points, time, name)
            is_signed = bool(model.exits) and (model.is_flowing or move not in model.jumps)
            found = short_of_borders(found, row, suspects, named[name], crosses, is_signed)
        if name in named and move in model.jumps:
            found = spilling(found, row, points[name], named[name])
    return found


def exact_landings(model: Model, move: Move, points: Points, is_spread: bool = False) -> Outcomes:
    """Where the one continuous variable lands with a chance of its own, and not merely a density.

    If the probability at the points `is_spread` around them, that must also be the same from nearby.
    """
    values, result = model.system.values(), move.results[model.spatial[0]]
    draws = _drawn(model, move, values, points, 1.0, ())
    exact = np.flatnonzero(_is_exact([result], values, draws, model.spatial * is_spread))
    (landed,) = draws.outcomes([result], values).values
    return Outcomes(draws.origins[exact], draws.weights[exact], [landed[exact]])


def _count(points: Points) -> int:
    return len(next(iter(points.values())))


def _is_sharp(model: Model, resolution: float) -> bool:
    """Whether draws must be cut at each cell or exit, as no noise would blur the gaps between nodes."""
    return model.is_stepwise or (model.noisy == [False] and (bool(model.exits) or resolution < _GAPLESS))


def _has_sharp_borders(model: Model, name: str, resolution: float) -> bool:
    """Whether a landing must keep to its own side of exits and events, as no noise would carry it over."""
    is_plain = not model.noisy[model.spatial.index(name)] and name in graph.symbols_in(*model.borders)
    return (is_plain and model.is_triggered) or (bool(model.exits) and _is_sharp(model, resolution))


def _switches(model: Model, move: Move) -> list[Expression]:
    """The conditions on which a jump's fate turns abruptly, where no noise blurs the difference."""
    is_timed = move in model.jumps and not move.is_instant
    if not (is_timed and model.noisy == [False] and model.spatial[0] in move.results):
        return []
    parts = list(graph.walk([*move.results.values(), *graph.substitute(model.exits, move.results)]))
    moving = [
        each for each in parts if each.arguments and model.spatial[0] in graph.symbols_in(each.arguments[0])
    ]
    choices = (each for each in moving if each.operation == "where")
    if any({*draws_in([each])} - {*draws_in(each.arguments[:1])} for each in choices):
        return []  # The other part of a cell would need other draws.
    comparisons = (each for each in parts if each.operation in operations.COMPARISONS)
    return [each for each in comparisons if model.spatial[0] in graph.symbols_in(each)]


def _from_parts(
    model: Model,
    move: Move,
    values: dict[str, Any],
    points: Points,
    draws: Draws,
    axis: Axis,
    switches: Sequence[Expression],
) -> Draws:
    """A jump of one exact size may reach an exit or set off an event from only part of a cell."""
    name, sides = model.spatial[0], [side for each in switches for side in each.arguments]
    if not (is_exact := _is_exact(sides, values, draws)).any():
        return draws
    known = {each: column[draws.origins] for each, column in points.items()} | draws.known
    at = functools.partial(_along, name, values, known)
    exact = np.flatnonzero(is_exact & (axis.atom_at(known[name]) < 0))
    edges = _edges_around(axis, known[name][exact])
    # Where the flow comes to rest, a cell's probability sits at one point.
    is_passed = (np.sign(at(model.drift, exact, edges)[0]).prod(axis=1) > 0) | (not model.is_flowing)
    parts = parts_of_cells(known[name], exact[is_passed], edges[is_passed], functools.partial(at, switches))
    known = {each: column[parts.origins] for each, column in known.items()} | {name: parts.values[0]}
    return Draws(draws.origins[parts.origins], draws.weights[parts.origins] * parts.weights, known)


def _drawn_in_parts(
    model: Model, move: Move, values: dict[str, Any], points: Points, resolution: float, axis: Axis
) -> Draws:
    """A step that changes at a threshold, as `1 if x > 0 else -1` does, is taken from both sides."""
    name, nodes = model.spatial[0], graph.walk(move.results.values())
    tests = (each for each in nodes if each.operation in ("less", "less_equal", "floor", "ceil", "rint"))
    switches = [each for each in tests if name in graph.symbols_in(each) and not draws_in([each])]
    if not switches:
        return _drawn(model, move, values, points, resolution, [axis])
    at = functools.partial(_along, name, values, points, switches)
    rows = np.flatnonzero(~np.isin(points[name], [*model.stops.values()]))
    parts = parts_of_cells(points[name], rows, _edges_around(axis, points[name][rows]), at)
    points = {each: column[parts.origins] for each, column in points.items()} | {name: parts.values[0]}
    draws = _drawn(model, move, values, points, resolution, [axis])
    return Draws(parts.origins[draws.origins], parts.weights[draws.origins] * draws.weights, draws.known)


def _along(
    name: str,
    values: dict[str, Any],
    points: Points,
    formulas: Sequence[Expression],
    rows: np.ndarray,
    places: np.ndarray,
) -> np.ndarray:
    """The formulas at some of the points, each with one variable moved to a row of other places."""
    state = {each: column[rows, None] for each, column in points.items()} | {name: places}
    return np.array([each + 0 * places for each in graph.evaluate(formulas, values | state)])


def _edges_around(axis: Axis, places: np.ndarray) -> np.ndarray:
    return axis.edges[axis.edges[1:-1].searchsorted(places)[:, None] + np.arange(2)]


def _is_exact(
    formulas: Sequence[Expression], values: dict[str, Any], draws: Draws, spread: Sequence[str] = ()
) -> np.ndarray:
    """Where no continuous draw or `spread` variable would shift these. Other outcomes stand for a density."""
    drawn = [draw.payload for draw in draws_in(formulas) if not distribution_of(draw).is_whole]
    count, known = len(draws.origins), draws.known
    nudged = {each: known[each] * (1 + _NUDGE) for each in [*drawn, *spread] if each in known}
    if not nudged or any(map(has_density, formulas)):
        return np.full(count, not nudged)
    before, after = (graph.evaluate(formulas, values | known | each) for each in ({}, nudged))
    return np.all([np.broadcast_to(one == other, count) for one, other in zip(before, after, strict=True)], 0)


def _drawn(
    model: Model, move: Move, values: dict[str, Any], points: Points, resolution: float, axes: Sequence[Axis]
) -> Draws:
    results, count = [*move.results.values()], _count(points)
    if not (move.is_random and count):
        return listed_draws(results, values, points, count)
    # Many sources fill each other's gaps, but an atom is alone.
    has_atoms = len(axes) == 1 and (axes[0].atom_at(points[model.spatial[0]]) >= 0).any()
    is_sharp = _is_sharp(model, resolution) or bool(has_atoms)
    pieces = model.pieces(move, is_sharp)
    # A passage needs only sums over the cells, and if they are smooth no exact shares. The positive weights
    # of a step that is solved for at once would still err unevenly.
    needs_sums = model.exits and model.has_smooth_fates and not (model.is_stepwise and model.is_autonomous)
    fills_cells = axes and is_sharp and not needs_sums
    if fills_cells or not is_sharp:
        resolution = min(resolution, _enough_resolution(model, move, values, axes))
    rule = functools.partial(
        pieces.branches, values, axes[0].nodes if fills_cells else None, resolution, model.tail
    )
    rules = dict.fromkeys(pieces.flat if model.spatial and not is_sharp else pieces.continuous, rule)
    return listed_draws(results, values, points, count, resolution, rules, pieces.order, model.tail)


def _near_borders(model: Model, name: str, axis: Axis, time: float, landed: np.ndarray) -> np.ndarray:
    """The positions of the values that may lie within two nodes of a border."""
    if graph.symbols_in(*model.borders) & {*model.equations.variables} != {name}:
        return np.arange(len(landed))
    sides = graph.evaluate(model.borders, model.system.values(time) | {name: axis.nodes})
    before = np.flatnonzero(np.diff([each + 0 * axis.nodes for each in sides]).any(axis=0))
    lows, highs = np.concatenate([[-np.inf], axis.nodes, [np.inf]])[before + np.array([[0], [3]])]
    return np.flatnonzero(lows.searchsorted(landed, "right") > highs.searchsorted(landed))


def _crosses(
    model: Model, move: Move, found: Outcomes, points: Points, time: float, name: str, trials: np.ndarray
) -> np.ndarray:
    """Whether these values of a variable lie across a border from each outcome, unless that has left."""
    state = {each: column[found.origins] for each, column in points.items()}
    state |= model.system.values(time) | dict(zip(move.results, found.values, strict=True))
    has_left, *sides = graph.evaluate([any_of(model.exits), *model.borders], state)
    crosses = np.zeros(trials.shape, bool)
    for side, other in zip(sides, graph.evaluate(model.borders, state | {name: trials}), strict=True):
        crosses |= side != other
    return crosses & ~has_left


def _enough_resolution(model: Model, move: Move, values: Mapping[str, Any], axes: Sequence[Axis]) -> float:
    """A jump much shorter than the cells needs few nodes, however fine the cells are beside the law."""
    changes = [term.expression for term in move.terms[1:]]
    is_simple = move in model.jumps and len(axes) == len(changes) == len(draws_in(changes)) == 1
    if not is_simple or model.spatial[0] not in move.results or model.involves_state(*changes):
        return np.inf
    reach = np.ptp(outcomes(changes, values, {}, 1).values[0]) / np.diff(axes[0].edges).min()
    return max(_FEWEST_NODES, reach) if np.isfinite(reach) else np.inf
