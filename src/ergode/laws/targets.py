"""Small regions in several variables where paths end or behave otherwise, which cells could miss."""

import itertools

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import FLOAT, Expression, cast
from ergode.laws.landmarks import Landmarks, landmarks_of
from ergode.laws.model import SMOOTH, Model

_STRIDES, _MOST_MOVES = np.geomspace(1e-7, 10, 48), 60


def targets_of(landmarks: Landmarks) -> list[np.ndarray]:
    """For each, a row for each variable of its two ends along that. Either may be infinite."""
    model = landmarks.model
    formulas = [*model.borders, *model.coefficients]
    comparisons = (each for each in graph.walk(formulas) if each.operation in ("less", "less_equal"))
    joint = (each for each in comparisons if len(graph.symbols_in(each) & {*model.spatial}) > 1)
    found = (_extent(landmarks, each) for each in joint)
    return [each for each in found if np.isfinite(each).all(axis=1).any()]


def with_bands_filled(model: Model) -> Model:
    """With each exit such as `abs(x - y) <= 0.001` extended to all that lies beyond it, seen from the start.

    A continuous path cannot tell the difference, and a slanting band could slip between the cells.
    """
    exits = [_filled(model, each) if _is_band(model, each) else each for each in model.exits]
    return model if {*exits} == {*model.exits} else model.with_exits(exits)


def _is_band(model: Model, condition: Expression) -> bool:
    if condition.operation not in ("less", "less_equal") or condition.arguments[0].operation != "absolute":
        return False
    (size, width), walls = condition.arguments, model.equations.walls
    names = graph.symbols_in(condition) & {"t", *model.equations.variables}
    leaping = {name for move in model.moves for name in move.results}
    leaping |= {name for name in walls if walls[name].wraps}
    used = {each.operation for each in graph.walk(size.arguments) if model.involves_state(each)}
    is_continuous = used <= SMOOTH - {"divide"} and names <= {*model.spatial} - leaping
    is_known = names <= model.system.start.keys() and not model.involves_state(width)
    return len(names) > 1 and is_continuous and is_known


def _filled(model: Model, band: Expression) -> Expression:
    (gap,), width = band.arguments[0].arguments, band.arguments[1]
    return (gap if landmarks_of(model, None).evaluate([gap], {})[0] > 0 else -gap) <= width


def _extent(landmarks: Landmarks, comparison: Expression) -> np.ndarray:
    """Of the region in which it differs from the centre, through the point where it does so most."""
    model, (first, second) = landmarks.model, comparison.arguments
    holds = landmarks.evaluate([comparison], {})[0]
    point = _lowest(landmarks, (cast(first, FLOAT) - second) * (-1 if holds else 1))
    there = Landmarks(model, None, point)
    extent = np.tile([-np.inf, np.inf], (len(point), 1))
    if there.evaluate([comparison], {})[0] != holds:
        for ends, (name, place) in zip(extent, point.items(), strict=True):
            edges = there.switches(name, comparison, [place])[0]
            ends[:] = edges[edges <= place].max(initial=-np.inf), edges[edges > place].min(initial=np.inf)
    return extent


def _lowest(landmarks: Landmarks, formula: Expression) -> dict[str, float]:
    """Downhill from the centre, by the best of many strides at once, which needs no slope."""
    names = landmarks.model.spatial
    point = np.array([landmarks.centre[name] for name in names])
    directions = np.array([*itertools.product((0, -1, 1), repeat=len(names))])
    strides = (directions[:, None] * _STRIDES[:, None]).reshape(-1, len(names))
    for _ in range(_MOST_MOVES):
        trials = point + strides * (np.abs(point).max() or 1.0)
        (heights,) = landmarks.evaluate([formula], dict(zip(names, trials.T, strict=True)))
        best = np.nan_to_num(heights, nan=np.inf).argmin()
        if not best or np.abs(trials[best]).max() > min(landmarks.horizon, 1e12):
            break
        point = trials[best]
    return dict(zip(names, point.tolist(), strict=True))
