"""Every value that random formulas can take, with its probability."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from ergode.distributions import Distribution, Mixture, Normal, distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression, cast, where
from ergode.engine.functions import any_of

MOST_OUTCOMES = 30_000_000
NEGLECTED_TAIL, DEEP_TAIL, _MOST_DOUBLINGS = 1e-14, 1e-200, 5
_FARTHEST_SCORE, _MANY_SCORES = 6.0, 2000
_WIDEST_SPACING, _NARROW = 0.8, 50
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

    def at(self, positions: np.ndarray) -> "Outcomes":
        return Outcomes(
            self.origins[positions], self.weights[positions], [each[positions] for each in self.values]
        )


@dataclass(frozen=True)
class Draws:
    """The origins and weights of outcomes, and at each the draws and variables that the formulas read."""

    origins: np.ndarray
    weights: np.ndarray
    known: dict[Any, np.ndarray]

    def outcomes(self, expressions: Sequence[Expression], constants: Mapping[str, Any]) -> Outcomes:
        count = len(self.origins)
        if not count:
            return Outcomes(self.origins, self.weights, [np.empty(0)] * len(expressions))
        results = graph.evaluate(expressions, {**constants, **self.known})
        return Outcomes(self.origins, self.weights, [np.broadcast_to(each, count) for each in results])


def draws_in(expressions: Sequence[Expression]) -> list[Expression]:
    return [each for each in graph.walk(expressions) if each.operation == "draw"]


def is_bounded(law: Distribution) -> bool:
    return not any(isinstance(end, float) and np.isinf(end) for end in law.support())


def at_scores(law: Distribution, scores: np.ndarray) -> np.ndarray:
    """The quantiles at these normal scores."""
    if isinstance(law, Normal):
        return law.parameters["mean"] + law.parameters["sd"] * scores
    some = scores.ravel()[: 4 * _MANY_SCORES]
    if law.shape or scores.size < _MANY_SCORES or 2 * len(np.unique(some)) > len(some):
        return law.ppf(special.ndtr(scores))
    distinct = np.unique(scores)  # Most pieces are the same at every point, and a quantile can be slow.
    return law.ppf(special.ndtr(distinct))[distinct.searchsorted(scores)]


def outcomes(
    expressions: Sequence[Expression],
    constants: Mapping[str, Any],
    points: Mapping[str, np.ndarray],
    count: int,
    resolution: float = 1.0,
) -> Outcomes:
    """Evaluate at each of `count` points, for every value of each draw. Invalid parameters give NaN."""
    return listed_draws(expressions, constants, points, count, resolution).outcomes(expressions, constants)


def listed_draws(
    expressions: Sequence[Expression],
    constants: Mapping[str, Any],
    points: Mapping[str, np.ndarray],
    count: int,
    resolution: float = 1.0,
    rules: Mapping[Expression, Rule] | None = None,
    order: Sequence[Expression] | None = None,
    tail: float = NEGLECTED_TAIL,
) -> Draws:
    """Whole draws are listed in full. Others become a quadrature rule with `resolution` nodes to a standard
    deviation, which several draws share, unless `rules` has one for them. `order` lists the draws.
    """
    known: dict[Any, np.ndarray] = {name: points[name] for name in graph.symbols_in(*expressions) & {*points}}
    origins, weights = np.arange(count), np.ones(count)
    draws, rules = order or draws_in(expressions), rules or {}
    if not (count and draws):
        return Draws(origins, weights, known)
    smooth = {draw for draw in draws if not distribution_of(draw).is_whole} - rules.keys()
    spacing = min(resolution ** (-1 / max(_most_at_once(expressions, smooth), 1)), _WIDEST_SPACING)
    for position, draw in enumerate(draws):
        valid, used, *given = graph.evaluate(
            [_validity(draw), _use(expressions, draw, draws[position:]), *draw.arguments],
            {**constants, **known},
        )
        given = [np.where(valid, each, 1.0)[()] for each in given]
        rule = rules.get(draw) or (lambda draw, given, _, count: _branches(draw, given, count, spacing, tail))
        parents, values, chances = _where_used(rule, draw, given, known, np.broadcast_to(used, origins.shape))
        values = np.where(np.broadcast_to(valid, origins.shape)[parents], values, np.nan)
        chances = weights[parents] * chances
        kept = ~(chances < tail**1.2)
        parents = parents[kept]
        known = {name: each[parents] for name, each in known.items()} | {draw.payload: values[kept]}
        origins, weights = origins[parents], np.nan_to_num(chances[kept], nan=1.0)
    return Draws(origins, weights, known)


@functools.lru_cache(maxsize=32)
def _validity(draw: Expression) -> Expression:
    return distribution_of(draw).valid()


def _most_at_once(expressions: Sequence[Expression], draws: set[Expression]) -> int:
    """How many of these draws one outcome can depend on, since a choice takes only one of its branches."""
    found: dict[Expression, set[Expression]] = {}
    for each in graph.walk(expressions):
        parts = [found[argument] for argument in each.arguments]
        if each.operation == "where":
            parts = [parts[0], max(parts[1:], key=len)]
        found[each] = (draws & {each}).union(*parts)
    return len(set().union(*(found[each] for each in expressions)))


def _use(expressions: Sequence[Expression], draw: Expression, pending: Sequence[Expression]) -> Expression:
    """The condition that a draw lies in a branch that is taken, as far as that is known before it."""
    uses: dict[Expression, Expression | None] = {draw: cast(True)}
    for each in graph.walk(expressions, {draw}):
        parts = [uses[argument] for argument in each.arguments]
        if each.operation == "where" and any(part is not None for part in parts[1:]):
            condition = each.arguments[0]
            if {*pending}.isdisjoint(draws_in([condition])):
                parts = [where(condition, *(False if part is None else part for part in parts[1:]))]
        found = [part for part in parts if part is not None]
        uses[each] = any_of(found) if found else None
    return any_of([use for each in expressions if (use := uses[each]) is not None] or [cast(True)])


def _where_used(
    rule: Rule, draw: Expression, given: list[Any], known: dict[Any, np.ndarray], used: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Apply a rule where the draw matters. Elsewhere any one value will do."""
    if used.all():
        return rule(draw, given, known, len(used))
    chosen, idle = np.flatnonzero(used), np.flatnonzero(used == 0)
    if not len(chosen):
        return idle, np.ones(len(idle)), np.ones(len(idle))
    given = [each[chosen] if np.ndim(each) else each for each in given]
    known = {name: each[chosen] for name, each in known.items()}
    parents, values, chances = rule(draw, given, known, len(chosen))
    ones = np.ones(len(idle))
    return np.append(chosen[parents], idle), np.append(values, ones), np.append(chances, ones)


def _branches(
    draw: Expression, given: list[Any], count: int, spacing: float, tail: float
) -> tuple[np.ndarray, ...]:
    """For each value of a draw at each point: that point, the value and its chance."""
    law = draw.payload.recipe.assemble(iter(given))
    if not law.is_whole:
        # Each point takes every so many nodes of a finer rule, so that together they leave no gaps.
        combs = _COMBS if count > _COMBS and not law.shape else 1
        values, chances = _quadrature(law, spacing, combs)
        require_room(count * len(values) // combs)
        if combs > 1:
            chosen = (np.arange(count) * _GOLDEN % 1 * combs).astype(int)
            values, chances = (each.reshape(-1, combs)[:, chosen] for each in (values, chances))
        rule = (values, chances / chances.sum(axis=0))
        flat = (np.broadcast_to(each, (len(values), count)).T.ravel() for each in rule)
        return np.repeat(np.arange(count), len(values)), *flat
    low, high = np.broadcast_to(_deepened(law, _extremes(law), tail), (2, count))
    lengths = np.nan_to_num(high - low) + 1
    require_room(lengths.sum())
    parents, offsets = members(lengths.astype(int))
    values = low[parents] + offsets
    law = draw.payload.recipe.assemble(each[parents] if np.ndim(each) else each for each in given)
    return parents, values, np.exp(law.logpdf(values))


def members(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each member of runs of these lengths, its run and its place in that."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (np.cumsum(lengths) - lengths)[runs]


def _extremes(law: Distribution) -> np.ndarray:
    """Two rows of whole values beyond which the tails may be neglected."""
    tails, deviation = np.array([[NEGLECTED_TAIL], [1 - NEGLECTED_TAIL]]), np.sqrt(law.var())
    if np.max(deviation) < _NARROW:  # Then listing a few values too many is quicker than a search.
        guess = np.rint(law.mean() + np.array([[-1], [1]]) * (8 * deviation + 12))
        least, greatest = law.support()
        guess = np.minimum(np.maximum(guess, least), greatest)
        below, within = law.cdf(guess - [[1], [0]])
        if ((below <= tails[0]) & (within >= tails[1])).all():
            return guess
    return law.ppf(tails)


def _deepened(law: Distribution, ends: np.ndarray, tail: float) -> np.ndarray:
    """These two rows of whole values, moved out until they are as unlikely as a smaller `tail`."""
    for _ in range(_MOST_DOUBLINGS if tail < NEGLECTED_TAIL else 0):
        steps = (np.ceil((ends[1] - ends[0]) / 2) + 1) * (law.logpdf(ends) > np.log(tail))
        ends = np.clip(ends + [[-1], [1]] * steps, *law.support())
    return ends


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


def require_room(count: float) -> None:
    if count > MOST_OUTCOMES:
        raise TooLargeError(
            f"The random changes have {count:.3g} outcomes over all states, and the limit is "
            f"{MOST_OUTCOMES:,}. Use fewer draws in one change, or use simulate."
        )
