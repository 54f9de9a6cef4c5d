"""Every value that random formulas can take, with its probability."""

from collections.abc import Mapping, Sequence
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
) -> Outcomes:
    """Evaluate at each of `count` points, for every value of each draw. Invalid parameters give NaN.

    Whole draws are listed in full. Others become a quadrature rule with `resolution` nodes to a standard
    deviation, which several draws share.
    """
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
        parents, values, chances = _branches(draw, given, len(origins), spacing)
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
        values, chances = _quadrature(law, spacing)
        _require_room(count * len(values))
        flat = (np.broadcast_to(each, (len(values), count)).T.ravel() for each in (values, chances))
        return np.repeat(np.arange(count), len(values)), *flat
    low, high = (np.broadcast_to(law.ppf(share), count) for share in (_NEGLECTED_TAIL, 1 - _NEGLECTED_TAIL))
    lengths = np.nan_to_num(high - low) + 1
    _require_room(lengths.sum())
    parents = np.repeat(np.arange(count), lengths.astype(int))
    values = low[parents] + np.arange(len(parents)) - (np.cumsum(lengths) - lengths)[parents]
    law = draw.payload.recipe.assemble(each[parents] if np.ndim(each) else each for each in given)
    return parents, values, np.exp(law.logpdf(values))


def _quadrature(law: Distribution, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """The trapezoid rule in the normal score, which converges exponentially for a smooth quantile function."""
    if isinstance(law, Mixture):  # Its quantile function leaps between components.
        shares = np.moveaxis(np.asarray(law.parameters["weights"], float), -1, 0)
        rules = [_quadrature(component, spacing) for component in law.parameters["components"]]
        width = int(np.prod(law.shape))
        values = [np.broadcast_to(nodes, (len(nodes), width)) for nodes, _ in rules]
        chances = [
            np.broadcast_to(weights * share / shares.sum(axis=0), (len(weights), width))
            for (_, weights), share in zip(rules, shares, strict=True)
        ]
        return np.concatenate(values), np.concatenate(chances)
    half = int(_FARTHEST_SCORE / spacing)
    scores = (np.arange(-half, half) + 0.5)[:, None] * spacing
    weights = np.exp(-(scores**2) / 2)
    return law.ppf(special.ndtr(scores)), weights / weights.sum()


def _require_room(count: float) -> None:
    if count > MOST_OUTCOMES:
        raise TooLargeError(
            f"The random changes have {count:.3g} outcomes over all states, and the limit is "
            f"{MOST_OUTCOMES:,}. Use fewer draws in one change, or use simulate."
        )
