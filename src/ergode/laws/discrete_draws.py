"""Quadrature for the continuous draws of a step, in pieces that end wherever its outcome changes abruptly.

A plain rule would give `Uniform(0, 1) < p` the wrong chance, and a density on fine cells the look of a comb.
Draws are measured by their normal score.
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from ergode.distributions import distribution_of
from ergode.engine import graph, operations
from ergode.engine.expression import FLOAT, Expression
from ergode.formulas.scope import tier_of
from ergode.laws.outcomes import MOST_OUTCOMES, TooLargeError, draws_in

_FARTHEST_SCORE = 7.75
_BISECTIONS = 50
_SCAN_SPACING = 0.125
_FINEST_SPACING = 0.0625
_ROUNDINGS = frozenset({"floor", "ceil", "trunc", "rint", "floor_divide", "cast"})

# Scores, and the points that they belong to.
Cuts = tuple[np.ndarray, np.ndarray]


def _is_stepped(each: Expression) -> bool:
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
            found[each] = not _is_stepped(each) and any(found[argument] for argument in each.arguments)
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
        results = [*values.values(), *conditions]
        draws = draws_in(results)
        self.order = draws_in([*(each for each in draws if distribution_of(each).is_whole), *draws])
        # A function that could not be traced hides its thresholds, but they show in the count that it gives.
        counts = (each for name, each in values.items() if name not in spatial)
        hiding = {each for each in counts if tier_of([each]) != "lanes"}
        stepped = {
            each: {*draws_in([each])} for each in graph.walk(results) if _is_stepped(each) or each in hiding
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
    def flat(self) -> list[Expression]:
        """The continuous draws that matter only through the side of a threshold on which they fall."""
        return [draw for draw in self.continuous if self._is_flat[draw]]

    def branches(
        self,
        constants: Mapping[str, Any],
        nodes: np.ndarray | None,
        resolution: float,
        draw: Expression,
        given: list[Any],
        known: dict[Any, np.ndarray],
        count: int,
    ) -> tuple[np.ndarray, ...]:
        """For each value of a continuous draw at each point: that point, the value and its chance."""
        view = _View(constants, known, draw, given, self._later[draw])
        cuts = [_evenly(count, 2 * _FARTHEST_SCORE), _thresholds(view, self._signs[draw], count)]
        if self._is_flat[draw]:
            return _quadrature(view, cuts, 1)
        if nodes is None or self._placed is None:
            return _quadrature(view, [*cuts, _evenly(count, 0.5)], 4)
        spacing = float(np.clip((4 / resolution) ** (0.5 if view.later else 1), _FINEST_SPACING, 1.0))
        return _quadrature(view, [*cuts, _at_nodes(view, self._placed, nodes, count, spacing)], 2)


class _View:
    """Formulas as functions of one draw's score, with the later draws held at a score of their own."""

    def __init__(
        self, constants: Any, known: Any, draw: Expression, given: list[Any], later: Sequence[Expression]
    ) -> None:
        self._constants, self._known, self._draw, self._given, self.later = (
            constants,
            known,
            draw,
            given,
            later,
        )

    def is_shared(self, roots: Sequence[Expression]) -> bool:
        """Whether these are the same at every point."""
        return self._known.keys().isdisjoint(each.payload for each in graph.walk(roots) if each.varying)

    def drawn(self, points: np.ndarray, scores: np.ndarray) -> np.ndarray:
        law = self._draw.payload.recipe.assemble(
            each[points] if np.ndim(each) else each for each in self._given
        )
        return law.ppf(special.ndtr(scores))

    def at(
        self, roots: Sequence[Expression], points: np.ndarray, scores: np.ndarray, held: float = 0.0
    ) -> Any:
        """With a first axis over the roots. Points and scores broadcast."""
        values = {**self._constants, **{name: each[points] for name, each in self._known.items()}}
        values[self._draw.payload] = self.drawn(points, scores)
        for draw in self.later:
            law = draw.payload.recipe.assemble(iter(graph.evaluate(draw.arguments, values)))
            values[draw.payload] = law.ppf(special.ndtr(held))
        shape = np.broadcast_shapes(points.shape, scores.shape)
        return np.array([np.broadcast_to(each, shape) for each in graph.evaluate(roots, values)], float)


def _knots(spacing: float, count: int) -> np.ndarray:
    knots = np.linspace(-_FARTHEST_SCORE, _FARTHEST_SCORE, math.ceil(2 * _FARTHEST_SCORE / spacing) + 1)
    _require_room(count * len(knots))
    return knots


def _require_room(count: float) -> None:
    if count > MOST_OUTCOMES / 3:
        raise TooLargeError(
            "The step's continuous draws have too many outcomes to list. Use simulate instead."
        )


def _evenly(count: int, spacing: float) -> Cuts:
    knots = _knots(spacing, count)
    return np.tile(knots, count), np.repeat(np.arange(count), len(knots))


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (np.abs(first - second) > 0).any(axis=0)


def _thresholds(view: _View, signs: Sequence[Expression], count: int) -> Cuts:
    """Where any of the signs changes, by bisection. A bracket that holds several changes splits in two."""
    if not signs:
        return np.empty(0), np.empty(0, int)
    if count > 1 and view.is_shared(signs):
        scores = _thresholds(view, signs, 1)[0]
        return np.tile(scores, count), np.repeat(np.arange(count), len(scores))
    knots = _knots(_SCAN_SPACING, count)
    scan = view.at(signs, np.arange(count)[:, None], knots)
    points, places = np.nonzero(_differ(scan[..., :-1], scan[..., 1:]))
    lows, below, above, width = (
        knots[places],
        scan[:, points, places],
        scan[:, points, places + 1],
        knots[1] - knots[0],
    )
    for _ in range(_BISECTIONS if len(points) else 0):
        width /= 2
        middle = view.at(signs, points, lows + width)
        below, above = np.hstack([below, middle]), np.hstack([middle, above])
        kept = _differ(below, above)
        points, lows = np.tile(points, 2)[kept], np.append(lows, lows + width)[kept]
        below, above = below[:, kept], above[:, kept]
        _require_room(len(points))
    return lows + width / 2, points


def _at_nodes(view: _View, placed: Expression, nodes: np.ndarray, count: int, spacing: float) -> Cuts:
    """Even cuts, and more where the result passes a node, unless later draws will blur it anyway."""
    knots, everywhere = _knots(spacing, count), np.arange(count)[:, None]
    values = view.at([placed], everywhere, knots)[0]
    ranks = np.searchsorted(nodes, values)
    passed = np.abs(np.diff(ranks)) * np.isfinite(values[:, 1:] + values[:, :-1])
    if view.later:
        passed *= (values == view.at([placed], everywhere, knots, held=1.0)[0]).all(axis=1, keepdims=True)
    _require_room(passed.sum())
    lengths = passed.ravel()
    strata = np.repeat(np.arange(passed.size), lengths)
    offsets = np.arange(len(strata)) - (np.cumsum(lengths) - lengths)[strata]
    points, places = np.divmod(strata, len(knots) - 1)
    first, last = values[points, places], values[points, places + 1]
    met = nodes[np.minimum(ranks[:, 1:], ranks[:, :-1]).ravel()[strata] + offsets]
    scores = knots[places] + (met - first) / (last - first) * (knots[1] - knots[0])
    # The last draw needs no cuts where it has no effect, as in a branch that is not taken.
    matters = np.flatnonzero((values != values[:, :1]).any(axis=1) | bool(view.later))
    return np.append(scores, np.tile(knots, len(matters))), np.append(points, np.repeat(matters, len(knots)))


def _quadrature(view: _View, cuts: Sequence[Cuts], size: int) -> tuple[np.ndarray, ...]:
    """Each piece between two cuts gets its exact chance, shared among the nodes of a Gauss rule."""
    scores, points = map(np.concatenate, zip(*cuts, strict=True))
    order = np.argsort(scores)
    order = order[np.argsort(points[order], kind="stable")]
    scores, points = scores[order], points[order]
    inside = np.flatnonzero((points[1:] == points[:-1]) & (scores[1:] > scores[:-1]))
    lows, highs, points = scores[inside], scores[inside + 1], points[inside]
    side = np.where(lows > 0, -1.0, 1.0)  # A small chance in the upper tail keeps its digits.
    chances = np.abs(special.ndtr(side * highs) - special.ndtr(side * lows))
    places, shares = special.roots_legendre(size)
    inner = lows + (places[:, None] + 1) / 2 * (highs - lows)
    weights = shares[:, None] * np.exp(-(inner**2) / 2)
    weights *= chances / weights.sum(axis=0)
    return np.tile(points, size), view.drawn(points, inner).ravel(), weights.ravel()
