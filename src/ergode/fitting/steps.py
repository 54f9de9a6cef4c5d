"""The density of one step of a discrete-time process, worked out from the form of its formulas.

Each observed value is solved for the draw behind it. What is left must be a sum of normal draws, or have
whole draws, which are summed over.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.distributions import Bernoulli, Normal, distribution_of
from ergode.engine import graph
from ergode.engine.expression import BOOL, Expression, cast, symbol, where
from ergode.engine.functions import exp, expm1, isnan, log, log1p, rint, total
from ergode.filtering.structure import linear_forms
from ergode.fitting.recursion import Recursion
from ergode.fitting.transitions import Formula, Moves, NoDensityError, Route, Setting
from ergode.fitting.triangles import cholesky, determinant, dot, solve_lower
from ergode.paths.kernels import cached

# A formula and the value that it took.
Equation = tuple[Expression, Expression]
# From values to the log density and, to rank an atom above any density, the number of continuous draws.
Density = Callable[[Mapping[str, Any]], tuple[Any, Any]]

_ROUNDING = 1e-9
_MOST_TERMS = 3e7
_MOST_DEPTH = 8
# For each function: its inverse, and the log of that one's slope.
_INVERSES: dict[str, Callable[[Expression], tuple[Any, Any]]] = {
    "exp": lambda y: (log(y), -log(y)),
    "log": lambda y: (exp(y), y),
    "expm1": lambda y: (log1p(y), -log1p(y)),
    "log1p": lambda y: (expm1(y), y),
    "negative": lambda y: (-y, 0.0),
    "sqrt": lambda y: (y * y, log(abs(2 * y))),
}


def _draws(*roots: Expression) -> list[Expression]:
    return [each for each in graph.walk(roots) if each.operation == "draw"]


def _replaced(equations: Sequence[Equation], old: Expression, new: Any) -> list[Equation]:
    formulas = graph.rewrite([formula for formula, _ in equations], {old: cast(new, old.kind)}.get)
    return [(formula, value) for formula, (_, value) in zip(formulas, equations, strict=True)]


def _inverse(formula: Expression, value: Expression) -> tuple[Expression, Expression] | None:
    """The value of the formula's one draw, and the log of its slope.

    That is a sum, most of whose terms depend only on the data or only on the parameters.
    """
    logs = []
    while formula.operation != "draw":
        random = [bool(_draws(each)) for each in formula.arguments]
        if sum(random) > 1:
            return None
        first, other, slope = random[0], formula.arguments[-random[0]], cast(0.0)
        match formula.operation:
            case "add":
                value = value - other
            case "subtract":
                value = value + other if first else other - value
            case "multiply":
                value, slope = value * (1 / other), -log(abs(other))
            case "divide" if first:
                value, slope = value * other, log(abs(other))
            case "divide":
                value, slope = other / value, log(abs(other)) - 2 * log(abs(value))
            case operation if operation in _INVERSES:
                value, slope = _INVERSES[operation](value)
            case _:
                return None
        formula = formula.arguments[random.index(True)]
        logs.append(slope)
    return value, total(logs)


def _as_coins(equations: list[Equation]) -> list[Equation]:
    """A draw that is only compared with a level becomes a Bernoulli draw."""
    nodes = list(graph.walk(formula for formula, _ in equations))
    for each in nodes:
        if each.operation in ("less", "less_equal") and len(draws := _draws(each)) == 1:
            (draw,), (left, right) = draws, each.arguments
            alone = sum(argument is draw for node in nodes for argument in node.arguments) == 1
            if alone and (left is draw or right is draw) and not (law := distribution_of(draw)).is_whole:
                chance = law.cdf(right) if left is draw else 1 - law.cdf(left)
                return _as_coins(_replaced(equations, each, Bernoulli(chance).as_draw() > 0.5))
    return equations


def _groups(equations: Sequence[Equation]) -> list[list[Equation]]:
    """Sets of equations that share no draw."""
    groups: list[tuple[set[Expression], list[Equation]]] = []
    for equation in equations:
        draws, members = set(_draws(equation[0])), [equation]
        for others, those in [group for group in groups if group[0] & draws]:
            draws, members = draws | others, those + members
        groups = [group for group in groups if not group[0] & draws] + [(draws, members)]
    return [members for _, members in groups]


@dataclass(frozen=True, eq=False)
class _Plain:
    """A `Density` that is one expression."""

    log_density: Expression
    continuous: int = 0

    def __call__(self, values: Mapping[str, Any]) -> tuple[Any, Any]:
        return graph.evaluate([self.log_density], values)[0], self.continuous


def _product(factors: Sequence[Density]) -> Density:
    def density(values: Mapping[str, Any]) -> tuple[Any, Any]:
        logs, continuous = factors[0](values)
        for factor in factors[1:]:
            more, count = factor(values)
            # Once a draw is impossible, the laws that depend on it need not make sense.
            logs, continuous = np.where(logs == -np.inf, logs, logs + more), continuous + count
        return logs, continuous

    plain = [each for each in factors if isinstance(each, _Plain)]
    if len(plain) < len(factors):
        return density
    joint = functools.reduce(
        lambda logs, more: where(logs == -math.inf, logs, logs + more), (each.log_density for each in plain)
    )
    return _Plain(joint, sum(each.continuous for each in plain))


def _density(equations: Sequence[Equation], depth: int = 0) -> Density:
    return _product([_group(group, depth) for group in _groups(equations)] or [_Plain(cast(0.0))])


def _group(equations: list[Equation], depth: int) -> Density:
    formulas = [formula for formula, _ in equations]
    draws = _draws(*formulas)
    if not draws:
        ((formula, value),) = equations
        matches = abs(formula - value) <= _ROUNDING * (abs(value) + 1e-3)
        return _Plain(where(matches, 0.0, where(isnan(formula), math.nan, -math.inf)))
    for position, (formula, value) in enumerate(equations):
        if len(own := _draws(formula)) == 1 and (found := _inverse(formula, value)) is not None:
            return _solved(own[0], *found, equations[:position] + equations[position + 1 :], depth)
    if (joint := _gaussian(equations, draws)) is not None:
        return joint
    choices = (each for each in graph.walk(formulas) if each.operation == "where" and _draws(each))
    conditions = [each.arguments[0] for each in choices if not _draws(each.arguments[0])]
    if conditions and depth < _MOST_DEPTH:
        return _branched(equations, conditions[-1], depth + 1)
    counts = [each for each in draws if distribution_of(each).is_whole and not _draws(*each.arguments)]
    if counts and depth < _MOST_DEPTH:
        bounded = [each for each in counts if not cast(distribution_of(each).support()[1]).equals(math.inf)]
        return _summed(equations, (bounded or counts)[0], depth + 1)
    raise NoDensityError("its step cannot be solved for the draws in it")


def _solved(
    draw: Expression, drawn: Expression, log_slope: Expression, rest: list[Equation], depth: int
) -> Density:
    law = distribution_of(draw)
    if law.is_whole:
        drawn = where(abs(drawn - rint(drawn)) <= 1e-6, rint(drawn), drawn)
    log_density = law.logpdf(drawn) + (0.0 if law.is_whole else log_slope)
    own = _Plain(where(isnan(drawn), -math.inf, log_density), 1 - law.is_whole)
    return _product([own, _density(_replaced(rest, draw, drawn), depth)]) if rest else own


def _gaussian(equations: list[Equation], draws: list[Expression]) -> Density | None:
    moments = gaussian_moments([formula for formula, _ in equations])
    if moments is None or len(draws) < len(equations):
        return None
    root = cholesky(moments[1])
    noise = solve_lower(root, [value - mean for (_, value), mean in zip(equations, moments[0], strict=True)])
    size = len(equations)
    return _Plain(-dot(noise, noise) / 2 - log(determinant(root)) - size * math.log(2 * math.pi) / 2, size)


def _branched(equations: list[Equation], condition: Expression, depth: int) -> Density:
    sides = [_density(_replaced(equations, condition, cast(side, BOOL)), depth) for side in (True, False)]

    def density(values: Mapping[str, Any]) -> tuple[Any, Any]:
        holds, (chosen, otherwise) = (
            graph.evaluate([condition], values)[0],
            (side(values) for side in sides),
        )
        return np.where(holds, chosen[0], otherwise[0]), np.where(holds, chosen[1], otherwise[1])

    return density


def _summed(equations: list[Equation], draw: Expression, depth: int) -> Density:
    law, name = distribution_of(draw), f"count {depth}"
    if isinstance(law, Bernoulli):  # With numbers in its place, a branch or a term can drop out.
        sides = [
            _product([_Plain(law.logpdf(cast(side))), _density(_switched(equations, draw, side), depth)])
            for side in (0.0, 1.0)
        ]
        return lambda values: _sum(*map(np.stack, _aligned(*(side(values) for side in sides))))
    term = _product(
        [_Plain(law.logpdf(symbol(name))), _density(_replaced(equations, draw, symbol(name)), depth)]
    )
    reach = [cast(each) for each in (law.support()[1], law.mean() + 12 * law.var() ** 0.5 + 20)]

    def density(values: Mapping[str, Any]) -> tuple[Any, Any]:
        highest, typical = (np.nanmax(each, initial=0) for each in graph.evaluate(reach, values))
        count = min(highest, max(typical, values["the largest"])) + 1
        shape = values["the shape"]
        if count * math.prod(shape) > _MOST_TERMS:
            raise NoDensityError("its step has too many ways to reach each row")
        counts = np.arange(count).reshape(-1, *[1] * len(shape))
        logs, continuous = term({**values, name: counts, "the shape": (len(counts), *shape)})
        return _sum(np.broadcast_to(logs, (len(counts), *shape)), continuous)

    return density


def _aligned(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any]:
    arrays = np.broadcast_arrays(first[0], second[0], first[1], second[1])
    return arrays[:2], arrays[2:]


def _switched(equations: list[Equation], draw: Expression, side: float) -> list[Equation]:
    def dropped(each: Expression) -> Expression | None:
        is_zero = each.operation == "multiply" and any(argument.equals(0) for argument in each.arguments)
        return cast(0.0) if is_zero else None

    return [
        (graph.rewrite([formula], dropped)[0], value) for formula, value in _replaced(equations, draw, side)
    ]


def _sum(logs: np.ndarray, continuous: Any) -> tuple[Any, Any]:
    """Over the first axis. Where an atom is possible, densities beside it count for nothing."""
    fewest = np.where(logs == -np.inf, np.inf, continuous).min(axis=0)
    logs = np.where(continuous == fewest, logs, -np.inf)
    peak = np.maximum(logs.max(axis=0), -1e300)
    return peak + np.log(np.exp(logs - peak).sum(axis=0)), fewest


def gaussian_moments(
    formulas: Sequence[Expression],
) -> tuple[list[Expression], list[list[Expression]]] | None:
    """The means and the covariances of formulas that are linear in normal draws, or None."""
    draws = _draws(*formulas)
    laws = [distribution_of(draw) for draw in draws]
    if not all(isinstance(law, Normal) for law in laws) or any(_draws(*draw.arguments) for draw in draws):
        return None
    if (forms := linear_forms(formulas, lambda each: each.operation == "draw")) is None:
        return None
    weights = [[form.get(draw, 0.0) for draw in draws] for form in forms]
    centres, scales = ([draw.arguments[position] for draw in draws] for position in (0, 1))
    means = [form.get(None, 0.0) + dot(row, centres) for form, row in zip(forms, weights, strict=True)]
    factors = [[dot([weight], [scale]) for weight, scale in zip(row, scales, strict=True)] for row in weights]
    return means, [[dot(first, second) for second in factors] for first in factors]


def step_route(
    formulas: Mapping[str, Expression], moves: Moves, setting: Setting, recursion: Recursion | None
) -> Route:
    """`formulas` gives the next value of each named variable, and `recursion` those that have no column."""
    equations = [(formula, symbol(f"next {name}")) for name, formula in formulas.items()]
    density = cached(setting.equations.cache, (step_route, *formulas), lambda: _density(_as_coins(equations)))

    def unseen(setting: Setting) -> dict[str, np.ndarray]:
        return (
            {}
            if recursion is None
            else {name: each[moves.rows - 1] for name, each in recursion(setting).items()}
        )

    if isinstance(density, _Plain):
        return Formula(density.log_density, list(formulas), moves, setting, unseen)
    return _Sums(density, list(formulas), moves, unseen)


class _Sums(Route):
    """A density that sums over whole draws, or has branches."""

    def __init__(
        self,
        density: Density,
        names: list[str],
        moves: Moves,
        unseen: Callable[[Setting], dict[str, np.ndarray]],
    ) -> None:
        self.rows, self._moves, self._names, self._density, self._unseen = (
            moves.rows,
            moves,
            names,
            density,
            unseen,
        )
        largest = abs(moves.end).max(initial=0) + abs(moves.start).max(initial=0)
        self._extent = {"the largest": largest, "the shape": moves.rows.shape}

    def log_densities(self, setting: Setting) -> np.ndarray:
        logs, _ = self._density(setting.at(self._names, self._moves) | self._extent | self._unseen(setting))
        return np.broadcast_to(logs, self.rows.shape)
