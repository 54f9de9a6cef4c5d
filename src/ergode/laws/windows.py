"""A generator that changes with time, as a polynomial in time over a window.

Building the rates costs far more than a step with them, so they are built at a few times only.
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from ergode.engine import graph
from ergode.laws.generator import Generator
from ergode.laws.operator import Operator

_DEGREES = np.arange(16)
_NODES = chebyshev.chebpts1(len(_DEGREES))
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, _DEGREES[-1]))
_MOST_SAMPLED, _MOST_LINKS = 4000, 2_000_000
_ROUNDING = 1e-12


def window(
    generator: Generator, now: float, shortest: float, longest: float, tolerance: float
) -> tuple[Callable[[float], Operator], float]:
    """The operator at each time from now on, and for how long it serves."""
    length = longest
    while length >= shortest and generator.keeps_its_links and len(generator.at(now).rates) < _MOST_LINKS:
        times = now + length * (_NODES + 1) / 2
        series = _TO_SERIES @ _formulas(generator, times)
        if np.abs(series[-2:]).max() < tolerance:
            return _interpolated(generator, times, series, now, length) or generator.at, length
        length /= 2
    return generator.at, min(8 * shortest, longest)


def _formulas(generator: Generator, times: np.ndarray) -> np.ndarray:
    """A row for each time, of the formulas at many states, each relative to its greatest value."""
    space, model = generator.space, generator.space.model
    points = space.points(np.linspace(0, space.size - 1, min(space.size, _MOST_SAMPLED)).astype(int))
    formulas = [*model.drift, *model.covariance.values(), *(jump.rate for jump in model.jumps)]
    values = {**model.system.values(times), **{name: each[:, None] for name, each in points.items()}}
    found = [np.atleast_2d(each * np.ones(len(times))) for each in graph.evaluate(formulas, values)]
    table = np.nan_to_num(np.concatenate(found).T, posinf=0.0, neginf=0.0)
    return table / np.maximum(np.abs(table).max(axis=0), 1e-300)


def _interpolated(
    generator: Generator, times: np.ndarray, series: np.ndarray, now: float, length: float
) -> Callable[[float], Operator] | None:
    """None if the links prove to differ between the times."""
    first, *others = (generator.assembled(time, keeps_zeros=True) for time in times)
    if not all(np.array_equal(first.targets, each.targets) for each in others):
        return None
    table = _TO_SERIES @ np.array([np.append(each.rates, each.exits) for each in (first, *others)])
    shapes = np.eye(len(_DEGREES))
    if not generator.space.model.is_flowing:  # Rates of jumps mostly share one or two courses in time.
        shapes, sizes, _ = np.linalg.svd(series, full_matrices=False)
        shapes = shapes[:, sizes > _ROUNDING * sizes[0]]
        if np.abs(shapes @ (shapes.T @ table) - table).max() > 100 * _ROUNDING * np.abs(table).max():
            shapes = np.eye(len(_DEGREES))
    table, count = shapes.T @ table, len(first.rates)

    def at(time: float) -> Operator:
        angle = np.arccos(min(max(2 * (time - now) / length - 1, -1.0), 1.0))
        blend = np.cos(angle * _DEGREES) @ shapes @ table
        return first.with_rates(blend[:count], blend[count:])

    return at
