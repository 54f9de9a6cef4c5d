"""Quadrature for the continuous draws of a step, in pieces that end wherever its outcome changes abruptly.

A plain rule would give `Uniform(0, 1) < p` the wrong chance, and a density on fine cells the look of a comb.
Draws are measured by their normal score.
"""

import functools
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from ergode.distributions import Distribution, Normal, distribution_of
from ergode.engine import graph, operations
from ergode.engine.expression import FLOAT, Expression
from ergode.formulas.scope import tier_of
from ergode.laws.outcomes import NEGLECTED_TAIL, at_scores, draws_in, members, require_room
from ergode.laws.sites import keys_of

_FARTHEST_SCORE = 7.75
_HELD_SCORES = np.array([-_FARTHEST_SCORE, -5.5, *range(-4, 5), 5.5, _FARTHEST_SCORE])
_BESIDE = np.array([-0.01, 0.01])
_SECTIONS, _ROUNDS, _ROUNDS_AMONG_CELLS = np.linspace(0, 1, 17), 11, 5
_SCAN_SPACING = 0.125
_FINEST_SPACING, _FINE = 0.125, 32
_ROUNDINGS = frozenset({"floor", "ceil", "trunc", "rint", "floor_divide", "cast"})
_gauss_rule = functools.cache(special.roots_legendre)

# Scores, and the points that they belong to.
Cuts = tuple[np.ndarray, np.ndarray]


def is_stepped(each: Expression) -> bool:
    is_rounding = each.operation in _ROUNDINGS and each.arguments[0].kind is FLOAT
    return is_rounding or each.operation in operations.COMPARISONS


def is_fault(branch: Expression) -> bool:
    return branch.is_constant and math.isnan(branch.payload)


def has_density(root: Expression) -> bool:
    """Whether, along every branch, it follows some continuous draw gradually."""
    found: dict[Expression, bool] = {}
    for each in graph.walk([root]):
        if each.operation == "draw":
            found[each] = not distribution_of(each).is_whole
        elif each.operation == "where":
            found[each] = all(found[side] or is_fault(side) for side in each.arguments[1:])
        else:
            found[each] = not is_stepped(each) and any(found[argument] for argument in each.arguments)
    return found[root]


def _turns(signs: Sequence[Expression], draw: Expression, stepped: Container[Expression]) -> list[Expression]:
    """Conditions that change where a sign's argument turns back, as `abs(u - c)` does at c.

    A narrow range around such a point would otherwise fall between two places of the scan.
    """
    turns = []
    for each in graph.walk([part for sign in signs for part in sign.arguments], stepped):
        is_square = each.operation == "multiply" and each.arguments[0] is each.arguments[1]
        if (is_square or each.operation in ("absolute", "power")) and draw in {*draws_in(each.arguments[:1])}:
            turns.append(each.arguments[0] < 0)
    return turns


class Pieces:
    """A rule for `outcomes`. `order` lists the draws as it must meet them: whole ones first if possible.

    `values` are the variables after a move, and `conditions` the exits in terms of them.
    """

    def __init__(
        self, values: Mapping[str, Expression], conditions: Sequence[Expression], spatial: Sequence[str]
    ) -> None:
        self._placed = values.get(spatial[0]) if spatial else None
        self._values = [*values.values()]
        results = [*self._values, *conditions]
        draws = draws_in(results)
        self.order = draws_in([*(each for each in draws if distribution_of(each).is_whole), *draws])
        # A function that could not be traced hides its thresholds, but they show in the count that it gives.
        counts = (each for name, each in values.items() if name not in spatial)
        hiding = {each for each in counts if tier_of([each]) != "lanes"}
        stepped = {
            each: {*draws_in([each])} for each in graph.walk(results) if is_stepped(each) or each in hiding
        }
        self._later, self._signs, self._is_flat = {}, {}, {}
        for position, draw in enumerate(self.order):
            later = self._later[draw] = self.order[position + 1 :]
            settled = {each for each, drawn in stepped.items() if drawn.isdisjoint(later)}
            self._is_flat[draw] = draw not in {*graph.walk(results, settled)}
            # Only the innermost matter, since the others change when they do.
            signs = [each for each in stepped if draw in {*graph.walk(each.arguments, stepped)}]
            self._signs[draw] = [*signs, *_turns(signs, draw, stepped)]

    @property
    def continuous(self) -> list[Expression]:
        return [draw for draw in self.order if not distribution_of(draw).is_whole]

    @property
    def has_continuum(self) -> bool:
        return len(self.flat) < len(self.continuous)

    @property
    def flat(self) -> list[Expression]:
        """The continuous draws that matter only through the side of a threshold on which they fall."""
        return [draw for draw in self.continuous if self._is_flat[draw]]

    def branches(
        self,
        constants: Mapping[str, Any],
        nodes: np.ndarray | None,
        resolution: float,
        tail: float,
        draw: Expression,
        given: list[Any],
        known: dict[Any, np.ndarray],
        count: int,
    ) -> tuple[np.ndarray, ...]:
        """For each value of a continuous draw at each point: that point, the value and its chance."""
        rounds = _ROUNDS if self._placed is None else _ROUNDS_AMONG_CELLS
        # Only a normal draw's quantiles can be had far out in the upper tail.
        is_deep = tail < NEGLECTED_TAIL and draw.payload.recipe.family is Normal
        reach = -special.ndtri(tail) if is_deep else _FARTHEST_SCORE
        view = _View(constants, known, draw, given, self._later[draw], rounds, reach)
        # The chance that a later draw crosses a shared threshold is smooth between the cuts for these scores.
        shared = [sign for sign in self._signs[draw] if not {*draws_in([sign])}.isdisjoint(view.later)]
        held = _HELD_SCORES if shared and nodes is None else np.zeros(1)
        watched = [*self._values, *(part for each in [*shared, *view.later] for part in each.arguments)]
        cuts = [_evenly(count, 2 * reach, reach), _thresholds(view, self._signs[draw], count, held)]
        if self._is_flat[draw]:
            return _quadrature(view, cuts, 1)
        if nodes is None or self._placed is None:
            is_coarse = self._placed is not None and resolution < _FINE
            even = _where_it_matters(view, watched, _evenly(count, 1.0 if is_coarse else 0.5, reach))
            return _quadrature(view, [*cuts, even], 4)
        spacing = float(np.clip((4 / resolution) ** (0.5 if view.later else 1), _FINEST_SPACING, 1.0))
        cuts.append(_where_it_matters(view, watched, _evenly(count, spacing, reach)))
        return _quadrature(view, [*cuts, _at_nodes(view, self._placed, nodes, cuts)], 2)


@dataclass(frozen=True)
class _View:
    """Formulas as functions of one draw, with the later draws held at a score of their own."""

    constants: Mapping[str, Any]
    known: dict[Any, np.ndarray]
    draw: Expression
    given: list[Any]
    later: Sequence[Expression]
    rounds: int
    reach: float

    def alike(self, roots: Sequence[Expression], count: int) -> tuple[np.ndarray, np.ndarray]:
        """One point for each kind at which these differ, and the kind of every point."""
        used = self.known.keys() & {each.payload for each in graph.walk(roots) if each.varying}
        rows = np.array([self.known[name] for name in used], float).reshape(len(used), count)
        return np.unique(keys_of(rows), return_index=True, return_inverse=True)[1:]

    def law(self, points: np.ndarray) -> Distribution:
        return self.draw.payload.recipe.assemble(
            each[points] if np.ndim(each) else each for each in self.given
        )

    def drawn(self, points: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return at_scores(self.law(points), scores)

    def scores(self, points: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        law = self.law(points)
        if isinstance(law, Normal):
            return (drawn - law.parameters["mean"]) / law.parameters["sd"]
        return special.ndtri(law.cdf(drawn))

    def at(self, roots: Sequence[Expression], points: np.ndarray, drawn: np.ndarray, held: Any = 0.0) -> Any:
        """With a first axis over the roots. The points and the values of the draw broadcast."""
        values = {**self.constants, **{name: each[points] for name, each in self.known.items()}}
        values[self.draw.payload] = drawn
        for draw in self.later:
            law = draw.payload.recipe.assemble(iter(graph.evaluate(draw.arguments, values)))
            values[draw.payload] = law.ppf(special.ndtr(held))
        shape = np.broadcast_shapes(points.shape, drawn.shape, np.shape(held))
        return np.array([np.broadcast_to(each, shape) for each in graph.evaluate(roots, values)], float)


def _knots(spacing: float, count: int, reach: float) -> np.ndarray:
    knots = np.linspace(-reach, reach, math.ceil(2 * reach / spacing) + 1)
    require_room(3 * count * len(knots))
    return knots


def _evenly(count: int, spacing: float, reach: float) -> Cuts:
    knots = _knots(spacing, count, reach)
    return np.tile(knots, count), np.repeat(np.arange(count), len(knots))


def _where_it_matters(view: _View, results: Sequence[Expression], cuts: Cuts) -> Cuts:
    """Without the cuts at which the draw changes nothing, each of which the later draws would multiply.

    That is so where a jump sets off a random reset.
    """
    if not view.later:
        return cuts
    scores, points = cuts
    drawn = view.drawn(points[:, None], scores[:, None] + _BESIDE)
    found = view.at(results, points[:, None, None], drawn[..., None], _HELD_SCORES[::3] + _BESIDE[1])
    matters = _differ(found[:, :, 0], found[:, :, 1]).any(axis=1)
    return scores[matters], points[matters]


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (np.abs(first - second) > 0).any(axis=0)


def _thresholds(view: _View, signs: Sequence[Expression], count: int, held: np.ndarray) -> Cuts:
    """Where any of the signs changes, with the later draws `held` at each of these scores."""
    if not signs:
        return np.empty(0), np.empty(0, int)
    firsts, kinds = view.alike(signs, count)
    scores, found = _changes(view, signs, np.repeat(firsts, len(held)), np.tile(held, len(firsts)))
    starts = found.searchsorted(np.arange(len(firsts) + 1) * len(held))
    points, offsets = members(np.diff(starts)[kinds])
    return scores[starts[kinds[points]] + offsets], points


def _changes(view: _View, signs: Sequence[Expression], points: np.ndarray, held: np.ndarray) -> Cuts:
    """Their scores, and the position of each one's point. A bracket that holds several splits up."""
    rows, knots = np.arange(len(points)), _knots(_SCAN_SPACING, len(points), view.reach)
    probes = np.broadcast_to(view.drawn(points[:, None], knots), (len(points), len(knots)))
    for _ in range(1 + view.rounds):
        scan = view.at(signs, points[rows, None], probes, held[rows, None])
        found, places = np.nonzero(_differ(scan[..., :-1], scan[..., 1:]))
        if not len(found):
            return np.empty(0), found
        require_room(3 * len(found))
        rows, lows, highs = rows[found], probes[found, places], probes[found, places + 1]
        probes = lows[:, None] * (1 - _SECTIONS) + highs[:, None] * _SECTIONS
    return np.clip(view.scores(points[rows], (lows + highs) / 2), -view.reach, view.reach), rows


def _at_nodes(view: _View, placed: Expression, nodes: np.ndarray, cuts: Sequence[Cuts]) -> Cuts:
    """Where, between these cuts, the result passes a node, unless later draws will blur it anyway."""
    lows, highs, points = _pieces(cuts)
    ends = lows + np.array([[1e-9], [1 - 1e-9]]) * (highs - lows)
    drawn = view.drawn(points, ends)
    values = view.at([placed], points, drawn)[0]
    ranks = np.searchsorted(nodes, values)
    passed = np.abs(ranks[1] - ranks[0]) * np.isfinite(values[0] + values[1])
    if view.later:
        passed *= (values == view.at([placed], points, drawn, held=1.0)[0]).all(axis=0)
    require_room(3 * passed.sum())
    pieces, offsets = members(passed)
    first, last = values[:, pieces]
    shares = (nodes[ranks.min(axis=0)[pieces] + offsets] - first) / (last - first)
    return lows[pieces] + shares * (highs - lows)[pieces], points[pieces]


def _pieces(cuts: Sequence[Cuts]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The two ends of each stretch between neighbouring cuts, and its point."""
    scores, points = map(np.concatenate, zip(*cuts, strict=True))
    order = np.argsort(scores + 4 * np.abs(scores).max(initial=0.0) * points, kind="stable")
    scores, points = scores[order], points[order]
    inside = np.flatnonzero((points[1:] == points[:-1]) & (scores[1:] > scores[:-1]))
    return scores[inside], scores[inside + 1], points[inside]


def _quadrature(view: _View, cuts: Sequence[Cuts], size: int) -> tuple[np.ndarray, ...]:
    """Each piece between two cuts gets its exact chance, shared among the nodes of a Gauss rule."""
    lows, highs, points = _pieces(cuts)
    side = np.where(lows > 0, -1.0, 1.0)  # A small chance in the upper tail keeps its digits.
    chances = np.abs(special.ndtr(side * highs) - special.ndtr(side * lows))
    places, shares = _gauss_rule(size)
    inner = lows + (places[:, None] + 1) / 2 * (highs - lows)
    weights = shares[:, None] * np.exp(-(inner**2) / 2)
    weights *= chances / weights.sum(axis=0)
    return np.tile(points, size), view.drawn(points, inner).ravel(), weights.ravel()
