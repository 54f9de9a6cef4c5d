"""Every value that random formulas can take, with its probability."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from ergode.distributions import Distribution, Mixture, distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression

MOST_OUTCOMES = 30_000_000
_NEGLECTED_TAIL = 1e-14
_FARTHEST_SCORE = 6.0
_WIDEST_SPACING = 0.8
_COMBS, _GOLDEN = 16, (5**0.5 - 1) / 2

# From a draw, its parameters, what is known at each point and their number, to the result of `_branches`.
Rule = Callable[[Expression, list[Any], dict[Any, np.ndarray], int], tuple[np.ndarray, ...]]


class TooLargeError(ValueError):
    """The equation needs more states or transitions than fit in memory."""


@dataclass(frozen=True)
class Outcomes:
    """Outcome k arises from point `origins[k]` with chance `weights[k]`; `values` has one array a formula."""

    origins: np.ndarray
    weights: np.ndarray
    values: list[np.ndarray]


def draws_in(expressions: Sequence[Expression]) -> list[Expression]:
    return [each for each in graph.walk(expressions) if each.operation == "draw"]


def outcomes(
    expressions: Sequence[Expression],
    constants: Mapping[str, Any],
    points: Mapping[str, np.ndarray],
    count: int,
    resolution: float = 1.0,
    rule: Rule | None = None,
) -> Outcomes:
    """Evaluate at each of `count` points, for every value of each draw. Invalid parameters give NaN.

    Whole draws are listed in full. Others become a quadrature rule with `resolution` nodes to a standard
    deviation, which several draws share, or else go to `rule`.
    """
    if not count:
        return Outcomes(np.empty(0, int), np.empty(0), [np.empty(0) for _ in expressions])
    draws = draws_in(expressions)
    smooth = sum(not distribution_of(draw).is_whole for draw in draws)
    spacing = min(resolution ** (-1 / max(smooth, 1)), _WIDEST_SPACING)
    known: dict[Any, np.ndarray] = {name: points[name] for name in graph.symbols_in(*expressions) & {*points}}
    origins, weights = np.arange(count), np.ones(count)
    for draw in draws:
        valid, *given = graph.evaluate(
            [distribution_of(draw).valid(), *draw.arguments], {**constants, **known}
        )
        given = [np.where(valid, each, 1.0)[()] for each in given]
        if rule is None or distribution_of(draw).is_whole:
            parents, values, chances = _branches(draw, given, len(origins), spacing)
        else:
            parents, values, chances = rule(draw, given, known, len(origins))
        values = np.where(np.broadcast_to(valid, origins.shape)[parents], values, np.nan)
        chances = weights[parents] * chances
        kept = ~(chances < _NEGLECTED_TAIL**1.2)
        parents = parents[kept]
        known = {name: each[parents] for name, each in known.items()} | {draw.payload: values[kept]}
        origins, weights = origins[parents], np.nan_to_num(chances[kept], nan=1.0)
    results = graph.evaluate(expressions, {**constants, **known})
    return Outcomes(origins, weights, [np.broadcast_to(each, origins.shape) for each in results])


def _branches(draw: Expression, given: list[Any], count: int, spacing: float) -> tuple[np.ndarray, ...]:
    """For each value of a draw at each point: that point, the value and its chance."""
    law = draw.payload.recipe.assemble(iter(given))
    if not law.is_whole:
        # Each point takes every so many nodes of a finer rule, so that together they leave no gaps.
        combs = _COMBS if count > _COMBS and not law.shape else 1
        values, chances = _quadrature(law, spacing, combs)
        _require_room(count * len(values) // combs)
        if combs > 1:
            chosen = (np.arange(count) * _GOLDEN % 1 * combs).astype(int)
            values, chances = (each.reshape(-1, combs)[:, chosen] for each in (values, chances))
        rule = (values, chances / chances.sum(axis=0))
        flat = (np.broadcast_to(each, (len(values), count)).T.ravel() for each in rule)
        return np.repeat(np.arange(count), len(values)), *flat
    low, high = (np.broadcast_to(law.ppf(share), count) for share in (_NEGLECTED_TAIL, 1 - _NEGLECTED_TAIL))
    lengths = np.nan_to_num(high - low) + 1
    _require_room(lengths.sum())
    parents = np.repeat(np.arange(count), lengths.astype(int))
    values = low[parents] + np.arange(len(parents)) - (np.cumsum(lengths) - lengths)[parents]
    law = draw.payload.recipe.assemble(each[parents] if np.ndim(each) else each for each in given)
    return parents, values, np.exp(law.logpdf(values))


def _quadrature(law: Distribution, spacing: float, combs: int) -> tuple[np.ndarray, np.ndarray]:
    """The trapezoid rule in the normal score, which converges exponentially for smooth quantiles."""
    if isinstance(law, Mixture):  # Its quantile function leaps between components.
        shares = np.moveaxis(np.asarray(law.parameters["weights"], float), -1, 0)
        rules = [_quadrature(component, spacing, combs) for component in law.parameters["components"]]
        width = int(np.prod(law.shape))
        values = [np.broadcast_to(nodes, (len(nodes), width)) for nodes, _ in rules]
        chances = [
            np.broadcast_to(weights * share / shares.sum(axis=0), (len(weights), width))
            for (_, weights), share in zip(rules, shares, strict=True)
        ]
        return np.concatenate(values), np.concatenate(chances)
    half = int(_FARTHEST_SCORE / spacing) * combs
    scores = (np.arange(-half, half) + 0.5)[:, None] * (spacing / combs)
    weights = np.exp(-(scores**2) / 2)
    return law.ppf(special.ndtr(scores)), weights / weights.sum()


def _require_room(count: float) -> None:
    if count > MOST_OUTCOMES:
        raise TooLargeError(
            f"The random changes have {count:.3g} outcomes over all states, and the limit is "
            f"{MOST_OUTCOMES:,}. Use fewer draws in one change, or use simulate."
        )
