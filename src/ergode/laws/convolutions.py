"""Sums of independent continuous draws as one draw, since each further draw multiplies the outcomes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from ergode.distributions import Mixture, Normal, distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.engine.functions import total
from ergode.engine.opaque import Opaque
from ergode.laws.outcomes import at_scores, draws_in
from ergode.laws.pieces import is_stepped

_SCORES = np.linspace(-7.75, 7.75, 1201)
_WEIGHTS = special.softmax(-(_SCORES**2) / 2)
_TRUSTED_SCORE = 6.8  # Further out, a sum would need the tails that are left out.


class _Quantiles(Opaque):
    """A value for each normal score. Beyond the table it goes straight on, as a sum of normal draws does."""

    tier = "lanes"  # It hides no threshold, as a function that could not be traced may.

    def __init__(self, scores: np.ndarray, values: np.ndarray) -> None:
        super().__init__(1, ())
        ends, inner = [0, -1], [len(scores) // 20, -1 - len(scores) // 20]
        far = values[ends] + 100 * (values[ends] - values[inner])
        far_scores = scores[ends] + 100 * (scores[ends] - scores[inner])
        self._scores = np.concatenate([far_scores[:1], scores, far_scores[1:]])
        self._values = np.concatenate([far[:1], values, far[1:]])

    def compute(self, inputs: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray:
        return np.interp(inputs, self._scores, self._values)


def with_sums_merged(results: Sequence[Expression], constants: Mapping[str, Any]) -> list[Expression]:
    """Terms of a sum become one if each is a rising or falling function of a draw that nothing else reads."""
    nodes = list(graph.walk(results))
    for whole in (each for each in reversed(nodes) if each.operation in ("add", "subtract")):
        terms = _terms(whole)
        loose = [each for each in terms if _is_loose(each, constants)]
        if len(draws_in(loose)) < max(len(loose), 2):
            continue
        rest = [each for each in terms if each not in {*loose}]
        others = graph.rewrite(results, {whole: total(rest)}.get)
        tables = [_tabled(each, constants) for each in loose]
        rises = np.diff(tables)
        if {*draws_in(loose)}.isdisjoint(draws_in(others)) and (rises >= 0).all() and rises.any():
            merged = total([*rest, *_sum_of(tables)(Normal(0.0, 1.0).as_draw())])
            return with_sums_merged(graph.rewrite(results, {whole: merged}.get), constants)
    return list(results)


def _terms(whole: Expression) -> list[Expression]:
    if whole.operation not in ("add", "subtract"):
        return [whole]
    first, second = map(_terms, whole.arguments)
    return [*first, *(second if whole.operation == "add" else [-each for each in second])]


def _is_loose(term: Expression, constants: Mapping[str, Any]) -> bool:
    """Whether it follows one continuous draw smoothly, and neither the state nor the time."""
    draws = draws_in([term])
    is_broken = any(is_stepped(each) or each.operation in ("where", "call") for each in graph.walk([term]))
    if len(draws) != 1 or is_broken or not graph.symbols_in(term) <= constants.keys():
        return False
    law = distribution_of(draws[0])
    return not (law.is_whole or isinstance(law, Mixture))


def _tabled(term: Expression, constants: Mapping[str, Any]) -> np.ndarray:
    """Its values at the scores, turned round if they fall."""
    (draw,) = draws_in([term])
    law = draw.payload.recipe.assemble(iter(graph.evaluate(draw.arguments, constants)))
    (values,) = graph.evaluate([term], {**constants, draw.payload: at_scores(law, _SCORES)})
    return values if values[0] < values[-1] else values[::-1]


def _sum_of(tables: list[np.ndarray]) -> _Quantiles:
    """The widest enters by its cumulative law, which then changes slowly from node to node of the others."""
    middle = len(_SCORES) // 2
    values, *others = sorted(tables, key=lambda each: each[middle - 50] - each[middle + 50])
    scores = _SCORES
    for other in others:
        sums = values + np.interp(scores, _SCORES, other)
        needed = np.interp(sums[:, None] - other, values, scores, -np.inf, np.inf)
        below, above = special.ndtr(needed) @ _WEIGHTS, special.ndtr(-needed) @ _WEIGHTS
        scores = np.where(below < above, special.ndtri(below), -special.ndtri(above))
        is_trusted = np.abs(scores) < _TRUSTED_SCORE
        scores, values = scores[is_trusted], sums[is_trusted]
    return _Quantiles(scores, values)
