"""Where a move leads from given points, by the rule for its draws that suits the model and the cells."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.engine.functions import any_of
from ergode.laws.axes import Axis
from ergode.laws.borders import parts_of_cells, short_of_exits, spilling
from ergode.laws.model import Model, Move
from ergode.laws.outcomes import Outcomes, certain, draws_in, listed_draws, outcomes
from ergode.laws.pieces import Pieces
from ergode.laws.triggers import on_boundary

_FEWEST_NODES, _GAPLESS = 8.0, 64

Points = Mapping[str, np.ndarray]


def outcomes_of(
    model: Model, move: Move, time: float, points: Points, resolution: float, axes: Sequence[Axis]
) -> Outcomes:
    values, named = model.system.values(model.moment(time)), dict(zip(model.spatial, axes, strict=False))
    if move.is_instant:
        crossed = {name: axis for name, axis in named.items() if name in graph.symbols_in(move.rate)}
        points = on_boundary(points, crossed, lambda at: graph.evaluate([move.rate], {**values, **at})[0])
    if axes and _crosses_abruptly(model, move):
        found = _from_parts(model, move, values, points, axes[0])
    elif move.is_random:
        found = _drawn(model, move, values, points, resolution, axes)
    else:
        found = certain([*move.results.values()], {**values, **points}, _count(points))
    for row, name in enumerate(move.results):
        if name in model.lattices:
            found.values[row] = model.lattices[name].snapped(found.values[row])
        elif name in named and model.exits and _is_sharp(model, resolution):
            ends = functools.partial(_ends, model, move, found, points, time)
            found = short_of_exits(found, row, named[name], ends, model.is_flowing or move not in model.jumps)
        if name in named and move in model.jumps:
            found = spilling(found, row, points[name], named[name])
    return found


def _count(points: Points) -> int:
    return len(next(iter(points.values())))


def _is_sharp(model: Model, resolution: float) -> bool:
    """Whether draws must be cut at each cell or exit, as no noise would blur the gaps between nodes."""
    return model.is_stepwise or (model.noisy == [False] and (bool(model.exits) or resolution < _GAPLESS))


def _crosses_abruptly(model: Model, move: Move) -> bool:
    """Whether a jump that falls just short of an exit may leave a long wait, as no noise carries it over."""
    is_timed = move in model.jumps and not move.is_instant
    is_plain_flow = model.is_flowing and model.noisy == [False]
    if not (is_timed and is_plain_flow and model.exits and model.spatial[0] in move.results):
        return False
    return all(distribution_of(draw).is_whole for draw in draws_in([*move.results.values()]))


def _from_parts(model: Model, move: Move, values: dict[str, Any], points: Points, axis: Axis) -> Outcomes:
    """Each value of the draws makes a fixed jump, which may reach an exit from only part of a cell."""
    name, results = model.spatial[0], [*move.results.values()]
    origins, weights, known = listed_draws(results, values, points, _count(points))
    known |= {each: column[origins] for each, column in points.items() if each not in known}

    def at(formula: Expression, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        state = {each: column[rows, None] for each, column in known.items()} | {name: places}
        return np.broadcast_to(graph.evaluate([formula], values | state)[0], places.shape)

    edges = axis.edges[axis.edges[1:-1].searchsorted(known[name])[:, None] + np.arange(2)]
    # Where the flow comes to rest, a cell's probability sits at one point.
    is_passed = np.sign(at(model.drift[0], np.arange(len(edges)), edges)).prod(axis=1) > 0
    (exits,) = graph.substitute([any_of(model.exits)], move.results)
    parts = parts_of_cells(edges, known[name], is_passed, functools.partial(at, exits))
    landed = [at(each, parts.origins, parts.values[0][:, None])[:, 0] for each in results]
    return Outcomes(origins[parts.origins], weights[parts.origins] * parts.weights, landed)


def _drawn(
    model: Model, move: Move, values: dict[str, Any], points: Points, resolution: float, axes: Sequence[Axis]
) -> Outcomes:
    is_sharp = _is_sharp(model, resolution)
    pieces = Pieces(move.results, graph.substitute(model.exits * is_sharp, move.results), model.spatial)
    # A passage in continuous time needs only sums over the cells, and not the exact share of each.
    fills_cells = axes and is_sharp and (model.is_stepwise or not model.exits)
    if fills_cells or not is_sharp:
        resolution = min(resolution, _enough_resolution(model, move, values, axes))
    rule = functools.partial(pieces.branches, values, axes[0].nodes if fills_cells else None, resolution)
    rules = dict.fromkeys(pieces.flat if model.spatial and not is_sharp else pieces.continuous, rule)
    return outcomes([*move.results.values()], values, points, _count(points), resolution, rules, pieces.order)


def _ends(
    model: Model, move: Move, found: Outcomes, points: Points, time: float, trials: np.ndarray
) -> np.ndarray:
    """Whether an exit holds after each outcome, with these values for the one continuous variable."""
    state = {name: each[found.origins] for name, each in points.items()}
    state |= dict(zip(move.results, found.values, strict=True)) | {model.spatial[0]: trials}
    (holds,) = graph.evaluate([any_of(model.exits)], model.system.values(time) | state)
    return np.broadcast_to(holds, trials.shape)


def _enough_resolution(model: Model, move: Move, values: Mapping[str, Any], axes: Sequence[Axis]) -> float:
    """A jump much shorter than the cells needs few nodes, however fine the cells are beside the law."""
    changes = [term.expression for term in move.terms[1:]]
    is_simple = move in model.jumps and len(axes) == len(changes) == len(draws_in(changes)) == 1
    if not is_simple or model.spatial[0] not in move.results or model.involves_state(*changes):
        return np.inf
    reach = np.ptp(outcomes(changes, values, {}, 1).values[0]) / np.diff(axes[0].edges).min()
    return max(_FEWEST_NODES, reach) if np.isfinite(reach) else np.inf
