"""Plausible values of a model's names, at which functions are tried before they are trusted."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ergode.distributions.base import Occurrence
from ergode.engine import graph
from ergode.engine.expression import FLOAT, Expression, cast


def has_draws(roots: Iterable[Expression]) -> bool:
    return any(each.operation == "draw" for each in graph.walk(roots))


def evaluate_typically(roots: Iterable[Any], values: Mapping[Any, Any]) -> list[float]:
    """Evaluate at one point, with a typical value in place of each draw."""
    expressions = [cast(root, FLOAT) for root in roots]
    draws = [each for each in graph.walk(expressions) if each.operation == "draw"]
    known = {**values} if draws else values
    for draw in draws:
        occurrence: Occurrence = draw.payload
        law = occurrence.recipe.assemble(iter(graph.evaluate(draw.arguments, known)))
        typical = np.nan_to_num(law.mean(), posinf=1.0, neginf=-1.0)
        known[occurrence] = np.rint(typical) if law.is_whole else typical  # type: ignore[index]
    return [float(value) for value in graph.evaluate(expressions, known)]


class Examples:
    """`values` holds every symbol and buffer. A second variant moves the symbols in `movable`.

    One point is too few, since a start at 0 hides most mistakes.
    """

    VARIANTS = 2

    def __init__(self, values: Mapping[str, Any], movable: Iterable[str] = ()) -> None:
        self.values = dict(values)
        self._moved = dict(values)
        for position, name in enumerate(movable):
            self._moved[name] = self.values[name] * 1.03 + 0.17 + 0.01 * (position % 7)

    def of(self, roots: Iterable[Any], variant: int = 0) -> list[float]:
        return evaluate_typically(roots, self._moved if variant else self.values)
