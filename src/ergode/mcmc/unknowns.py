"""The unknowns of a model laid out as one flat vector, and the map from the real line into their bounds."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.engine.expression import Expression, cast, element, where
from ergode.engine.functions import exp, floor, log1p

_MOST_ENTRIES_SHOWN = 8


@dataclass(frozen=True)
class Unknown:
    """`below` and `above` say which sides are bounded. The bounds are in the buffers "low" and "high".

    If the entries differ in which sides they have, the unknown is `mixed`, and the buffers tell.
    A whole unknown is the floor of a real one, whose upper bound is therefore one more than its own.
    """

    name: str
    shape: tuple[int, ...]
    offset: int
    below: bool = False
    above: bool = False
    whole: bool = False
    mixed: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    @property
    def key(self) -> str:
        """The name of its symbol or buffer in expressions."""
        return f"{self.name}[]" if self.shape else self.name

    def labels(self) -> Iterator[str]:
        for index in np.ndindex(self.shape):
            yield f"{self.name}[{', '.join(map(str, index))}]" if index else self.name

    def constrain(self, row: Any, free: Expression) -> tuple[Expression, Expression, Expression]:
        """In a kernel: the value for a real number, its slope, and the logarithm of the slope's size.

        The last is -inf where rounding lands on a bound, at which densities are often undefined.
        """
        low, high = element("low", row), element("high", row)

        def mapped(below: bool, above: bool) -> tuple[Expression, ...]:
            if below and above:
                small = exp(-abs(free))
                gap = (high - low) * (small / (1 + small))
                value, slope = where(free < 0, low + gap, high - gap), gap / (1 + small)
                volume = -abs(free) - 2 * log1p(small)
            elif below or above:
                slope = exp(free) if below else -exp(free)
                value, volume = (low if below else high) + slope, free
            else:
                return free, cast(1.0), cast(0.0)
            return value, slope, where((value > low) & (value < high), volume, -np.inf)

        value, slope, volume = self._by_sides(low, high, mapped)
        return floor(value) if self.whole else value, slope, volume

    def volume_slope(self, row: Any, free: Expression) -> Expression:
        """In a kernel: the derivative of the last result of `constrain`."""

        def slope(below: bool, above: bool) -> tuple[Expression]:
            return (-np.tanh(free / 2) if below and above else cast(float(below or above)),)

        return self._by_sides(element("low", row), element("high", row), slope)[0]

    def free(self, row: Any, value: Any, low: Any = None, high: Any = None) -> Any:
        """The inverse of `constrain`, for expressions, or for numbers if their bounds are given."""
        if low is None:
            low, high = element("low", row), element("high", row)
        value = value + 0.5 if self.whole else value

        def inverse(below: bool, above: bool) -> tuple[Any]:
            if below and above:
                return (np.log((value - low) / (high - value)),)
            return (np.log(value - low) if below else np.log(high - value) if above else value,)

        return self._by_sides(low, high, inverse)[0]

    def _by_sides(self, low: Any, high: Any, compute: Callable[[bool, bool], Any]) -> Any:
        """The results of `compute(below, above)` for the sides that an entry has."""
        if not self.mixed:
            return compute(self.below, self.above)
        below, above = low > -np.inf, high < np.inf
        with np.errstate(all="ignore"):
            cases = [compute(first, second) for first in (True, False) for second in (True, False)]
        return [
            np.where(below, np.where(above, both, lower), np.where(above, upper, neither))
            for both, lower, upper, neither in zip(*cases, strict=True)
        ]


Layout = tuple[Unknown, ...]


def size_of(layout: Layout) -> int:
    return sum(unknown.size for unknown in layout)


def wholeness(layout: Layout) -> np.ndarray:
    """For each entry, whether it is a whole number."""
    return np.repeat([unknown.whole for unknown in layout], [unknown.size for unknown in layout])


def is_lattice(layout: Layout) -> bool:
    """Whether every entry is a whole number between two bounds, as a spin or an indicator is."""
    return all(each.whole and each.below and each.above and not each.mixed for each in layout)


def labels_of(layout: Layout) -> list[str]:
    return [label for unknown in layout for label in unknown.labels()]


def values_at(layout: Layout, point: np.ndarray) -> dict[str, Any]:
    """A flat point as `graph.evaluate` takes it."""
    return {each.key: point[each.rows] if each.shape else float(point[each.offset]) for each in layout}


def shown(layout: Layout, point: np.ndarray) -> str:
    def one(unknown: Unknown) -> str:
        numbers = [f"{value:.6g}" for value in point[unknown.rows][:_MOST_ENTRIES_SHOWN]]
        more = ", ..." if unknown.size > _MOST_ENTRIES_SHOWN else ""
        return f"[{', '.join(numbers)}{more}]" if unknown.shape else numbers[0]

    return ", ".join(f"{unknown.name} = {one(unknown)}" for unknown in layout)


def freed(layout: Layout, points: np.ndarray, bounds: Mapping[str, np.ndarray]) -> np.ndarray:
    """Points `(entry, chain)` on the real line."""
    low, high = bounds["low"][:, None], bounds["high"][:, None]
    return np.concatenate(
        [each.free(0, points[each.rows], low[each.rows], high[each.rows]) for each in layout]
    )
