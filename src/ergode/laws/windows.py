"""A generator that changes with time, as a polynomial in time over a window.

Building the rates costs far more than a step with them, so they are built at a few times only.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.formulas import timing
from ergode.laws.generator import Generator
from ergode.laws.operator import MANY_LINKS, Operator
from ergode.laws.space import Space

_DEGREES = np.arange(16.0)
_NODES = chebyshev.chebpts1(len(_DEGREES))
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, len(_DEGREES) - 1))
_MOST_SAMPLED, _FEW_SAMPLED, _MOST_PROBES = 1000, 32, 2048
_MOST_LINKS = 2_000_000
_ROUNDING = 1e-12


class Window(NamedTuple):
    """The operator `at` a time, and the `rise` of a law then, which is its rate of change."""

    at: Callable[[float], Operator]
    rise: Callable[[float, np.ndarray], np.ndarray]


def window(
    generator: Generator, now: float, lengths: tuple[float, float], resolving: float, tolerance: float
) -> tuple[Window, float, float]:
    """A window from now on, for how long it serves, and the longest step that it allows.

    `lengths` are the least that is worth building and the most. No feature is shorter than `resolving`.
    """
    shortest, longest = lengths
    length = min(longest, _MOST_PROBES * resolving)
    while length >= shortest and _is_gradual(generator) and generator.links < _MOST_LINKS:
        times = now + length * (_NODES + 1) / 2
        series = _TO_SERIES @ _formulas(generator, times, _MOST_SAMPLED)
        if np.abs(series[-2:]).max() < tolerance and _fits(generator, now, length, resolving, tolerance):
            operators = [generator.assembled(time, keeps_zeros=True) for time in times]
            if generator.moving:
                operators = _on_common_links(operators)
            if not all(np.array_equal(operators[0].targets, each.targets) for each in operators):
                break
            found = _interpolated(
                operators, None if generator.space.model.is_flowing else series, now, length
            )
            generator.interpolated = now, now + length, found.at
            return found, length, length / 2
        length /= 2
    direct = Window(generator.at, lambda time, law: generator.at(time).rise(law))
    return direct, min(4 * shortest, longest), resolving


def _is_gradual(generator: Generator) -> bool:
    """Whether the links' effect on a law is smooth in time. Shares of cells keep a moving jump's moments."""
    model = generator.space.model
    is_shared = (jump.results.keys() <= {*model.spatial} and not jump.is_instant for jump in generator.moving)
    return generator.keeps_its_exits and all(is_shared) and (not generator.moving or all(model.noisy))


def _fits(generator: Generator, now: float, length: float, resolving: float, tolerance: float) -> bool:
    """Whether no short pulse hides between the nodes."""
    probes = np.linspace(-1, 1, int(length / resolving) + 2)[1:-1]
    table = _formulas(generator, now + length * (np.append(_NODES, probes) + 1) / 2, _FEW_SAMPLED)
    fitted = chebyshev.chebvander(probes, len(_DEGREES) - 1) @ (_TO_SERIES @ table[: len(_NODES)])
    return bool(np.abs(fitted - table[len(_NODES) :]).max(initial=0.0) < 10 * tolerance)


def _formulas(generator: Generator, times: np.ndarray, states: int) -> np.ndarray:
    model = generator.space.model
    sizes = [each for jump in generator.moving for each in jump.results.values()]
    signals = timing.clock_only(sizes, model.equations.variables)
    return courses(generator.space, [*model.coefficients, *signals], times, states)


def _on_common_links(operators: list[Operator]) -> list[Operator]:
    first, width = operators[0], operators[0].size + operators[0].sinks
    sources, targets = sum((abs(each.chain) for each in operators[1:]), abs(first.chain)).nonzero()
    keys, changed = sources.astype(int) * width + targets, []
    for each in operators:
        kept = each.rates != 0
        places = keys.searchsorted(each.sources[kept].astype(int) * width + each.targets[kept])
        rates = np.bincount(places.clip(0, len(keys) - 1), each.rates[kept], len(keys))
        changed.append(Operator(first.size, first.sinks, (sources, targets, rates), first.fates))
    return changed


def courses(space: Space, formulas: list[Expression], times: np.ndarray, states: int) -> np.ndarray:
    """A row for each time, of the formulas at some of the states, each relative to its greatest value."""
    points = space.points(np.linspace(0, space.size - 1, min(space.size, states)).astype(int))
    values = {**space.model.system.values(times), **{name: each[:, None] for name, each in points.items()}}
    found = [np.atleast_2d(each * np.ones(len(times))) for each in graph.evaluate(formulas, values)]
    table = np.nan_to_num(np.concatenate(found).T, posinf=0.0, neginf=0.0)
    return table / np.maximum(np.abs(table).max(axis=0), 1e-300)


def _interpolated(operators: list[Operator], series: np.ndarray | None, now: float, length: float) -> Window:
    """`series` are those of the formulas, if the rates are linear in them."""
    table = _TO_SERIES @ np.array([np.append(each.rates, -each.exits) for each in operators])
    first, shapes = operators[0], np.eye(len(_DEGREES))
    if series is not None:  # Rates of jumps mostly share one or two courses in time.
        shapes, sizes, _ = np.linalg.svd(series, full_matrices=False)
        shapes = shapes[:, sizes > _ROUNDING * sizes[0]]
        if np.abs(shapes @ (shapes.T @ table) - table).max() > 100 * _ROUNDING * np.abs(table).max():
            shapes = np.eye(len(_DEGREES))
    table, count = shapes.T @ table, len(first.rates)

    sources, targets = (np.append(each, np.arange(first.size)) for each in (first.sources, first.targets))

    @functools.lru_cache(1)  # A step corrects its prediction at the same time.
    def blend(time: float) -> np.ndarray:
        place = 2 * (time - now) / length - 1
        angle = math.acos(place if -1 < place < 1 else math.copysign(1, place))
        return np.cos(angle * _DEGREES).dot(shapes).dot(table)

    def at(time: float) -> Operator:
        found = blend(time)
        return first.with_rates(found[:count], -found[count:])

    def rise(time: float, law: np.ndarray) -> np.ndarray:
        return np.bincount(targets, blend(time) * law[sources], len(law))

    return Window(at, rise if count < MANY_LINKS else lambda time, law: at(time).rise(law))
