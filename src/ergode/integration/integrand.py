"""What is integrated, and where: formulas over a box whose sides may be infinite."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ergode.distributions import Distribution
from ergode.engine import arrays, graph
from ergode.engine.expression import BOOL, FLOAT, Expression, cast, where
from ergode.engine.functions import maximum, minimum
from ergode.engine.vector_math import ROUTINES
from ergode.formulas.parameters import Parameters
from ergode.formulas.scope import Term, tier_of

_MOST_COORDINATES_SHOWN = 12
_STEPPING_OPERATIONS = {"floor", "ceil", "trunc", "rint", "remainder", "fmod", "floor_divide", "copysign"}
# The share of the work that a formula gets by default, since the lower tiers take longer.
_EFFORT = {"lanes": 1.0, "scalar": 1 / 8, "interpreter": 1 / 64}
_ROUTINE_COST = 25
_CALL_COST = {"lanes": 0, "scalar": 1000, "interpreter": 5000}


@dataclass(frozen=True, eq=False)
class Box:
    """One entry for each axis. A name such as "x[0]" is the symbol that formulas have for it."""

    names: tuple[str, ...]
    lows: np.ndarray
    highs: np.ndarray

    @classmethod
    @functools.lru_cache(maxsize=16)
    def shared(cls, names: tuple[str, ...], ranges: tuple[tuple[float, float], ...]) -> "Box":
        """One object for equal bounds, so that a series of calls works out their geometry once."""
        return cls(names, *np.array(ranges).T.copy())

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def open_ends(self) -> np.ndarray:
        """How many ends of each axis are infinite."""
        return np.isinf(self.lows).astype(np.int64) + np.isinf(self.highs)

    @functools.cached_property
    def is_bounded(self) -> bool:
        return not self.open_ends.any()

    @functools.cached_property
    def example(self) -> np.ndarray:
        """A point of no special kind, at which formulas are tried."""
        return self.place(0.43 + 0.1 * np.sin(np.arange(len(self))))[0]

    @functools.cached_property
    def origins(self) -> np.ndarray:
        """Where each axis is measured from: its first finite end, or 0."""
        return np.where(np.isfinite(self.lows), self.lows, np.where(np.isfinite(self.highs), self.highs, 0.0))

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The width of a finite axis. For an infinite one, the direction in which it leaves its origin."""
        directions = np.where(np.isinf(self.lows) & np.isfinite(self.highs), -1.0, 1.0)
        return np.where(self.open_ends > 0, directions, self.highs - self.lows)

    @functools.cached_property
    def buffers(self) -> dict[str, np.ndarray]:
        return {
            "origins": self.origins,
            "lengths": self.lengths,
            "open_ends": self.open_ends,
            "least": np.nextafter(self.lows, np.inf),
            "greatest": np.nextafter(self.highs, -np.inf),
        }

    def place(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points at these shares of each axis, (point, axis), and the logarithm of the stretch there."""
        if self.is_bounded:
            return self.origins + self.lengths * shares, np.zeros(shares.shape[:-1])
        opened = unfold(shares, self.open_ends == 2, np.where)
        offsets, slopes = np.where(self.open_ends > 0, opened, (shares, np.ones_like(shares)))
        return self.origins + self.lengths * offsets, np.log(slopes).sum(axis=-1)

    def shares(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `place`, for finite points."""
        offsets = (points - self.origins) / self.lengths
        folded = offsets / (1 + abs(offsets)), 0.5 + offsets / (2 + 2 * np.hypot(1, offsets))
        return np.choose(self.open_ends, (offsets, *folded))

    def show(self, point: np.ndarray) -> str:
        pairs = [f"{name} = {value:.8g}" for name, value in zip(self.names, point, strict=True)]
        rest = len(pairs) - _MOST_COORDINATES_SHOWN
        return ", ".join(pairs[:_MOST_COORDINATES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def unfold(share: Any, both_ways: Any, choose: Any) -> tuple[Any, Any]:
    """Map (0, 1) onto the half line or the whole line. Return the position and its derivative."""
    up, down = 1 / (1 - share), choose(both_ways, 1 / share, 0.0)
    return choose(both_ways, (share - 0.5) * up * down, share * up), choose(both_ways, 0.5, 1.0) * (
        up * up + down * down
    )


@dataclass(frozen=True, eq=False)
class Integrand:
    """With `log`, `term` is the logarithm of the integrand. `proposals` holds a law for some axes.

    `blank` marks the components that are expected to be 0 everywhere.
    """

    box: Box
    term: Term
    region: Term | None
    parameters: Parameters
    log: bool = False
    proposals: Mapping[int, Distribution] = field(default_factory=dict)
    blank: np.ndarray | bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.term.value, "shape", ())

    @functools.cached_property
    def inside(self) -> Expression:
        return cast(True) if self.region is None else self.region.value | self.region.failed

    @functools.cached_property
    def components(self) -> tuple[Expression, ...]:
        """The values inside the region; NaN where the region's own formula fails."""
        broken = cast(False) if self.region is None else self.region.failed
        return tuple(where(broken, np.nan, each) for each in arrays.plain(self.term.expression).flat)

    @functools.cached_property
    def tier(self) -> str:
        return tier_of([self.inside, *self.components])

    @property
    def effort(self) -> float:
        return _EFFORT[self.tier]

    @functools.cached_property
    def cost(self) -> float:
        """Roughly, the instructions for one point. Plans rest on this and not on a clock, so seeds repeat."""
        nodes = graph.walk([self.inside, *self.components])
        formulas = sum(_ROUTINE_COST if each.operation in ROUTINES else 1 for each in nodes)
        return formulas + 8 * (len(self.box) + len(self.components)) + _CALL_COST[self.tier]

    @functools.cached_property
    def has_steps(self) -> bool:
        """Whether the formulas visibly jump somewhere. A mere kink, as in `max`, does not count."""
        return not self.inside.is_constant or any(map(_steps, graph.walk(self.components)))

    @functools.cached_property
    def vanishes(self) -> np.ndarray:
        """The components that are 0 by their very form, and so need no sample to show it."""
        known: set[Expression] = set()
        empty: set[Expression] = set()  # Their exponential is 0.
        components = graph.substitute(self.components, self.parameters.numbers)
        for each in graph.walk(components):
            zeros = [argument in known for argument in each.arguments]
            factors = {"multiply": zeros, "divide": zeros[:1], "negative": zeros}.get(each.operation, [])
            if each.equals(0) or any(factors) or (each.operation in ("add", "subtract") and all(zeros)):
                known.add(each)
            terms = {"add": each.arguments, "subtract": each.arguments[:1]}.get(each.operation, ())
            if each.equals(-np.inf) or (each.operation == "log" and zeros[0]) or not empty.isdisjoint(terms):
                empty.add(each)
        return np.array([each in (empty if self.log else known) for each in components]) | self.blank

    def _values(self, points: np.ndarray) -> dict[str, Any]:
        return self.parameters.at() | dict(zip(self.box.names, points.T, strict=True))

    def evaluate(self, roots: Iterable[Expression], points: np.ndarray, **more: np.ndarray) -> np.ndarray:
        """(root, point), for a few points, by NumPy. `more` has the values of further symbols."""
        values = graph.evaluate(roots, self._values(points) | more)
        table = np.empty((len(values), len(points)))
        for row, each in enumerate(values):
            table[row] = each
        return table

    def log_sizes(self, points: np.ndarray, **more: np.ndarray) -> np.ndarray:
        """The logarithms of the magnitudes, (component, point)."""
        table = self.evaluate([self.inside, *self.components], points, **more)
        with np.errstate(all="ignore"):
            return np.where(table[0], table[1:] if self.log else np.log(abs(table[1:])), -np.inf)

    def log_size(self, points: np.ndarray) -> np.ndarray:
        """That of the largest component."""
        return functools.reduce(np.maximum, self.log_sizes(points))

    def with_components(self, components: Iterable[Expression]) -> "Integrand":
        values = arrays.wrap(arrays.plain(list(components)).reshape(self.shape))
        return replace(self, term=Term(self.term.label, values))

    def with_array(self, name: str, array: Any) -> "Integrand":
        """With one more parameter, which expressions read as `element(f"{name}[]", index)`."""
        return replace(self, parameters=Parameters({**self.parameters.values, name: array}, reserved=()))

    def complaint(self, point: np.ndarray) -> str:
        """A sentence on why the integrand is of no use at this point."""
        values = self._values(point)
        cause = (self.region and self.region.complaint(values)) or self.term.complaint(values)
        cause = cause or f"{self.term.label}, times the volume that the point stands for, overflows"
        return f"At {self.box.show(point)}, {cause}."


def _steps(each: Expression) -> bool:
    if each.operation == "where" and each.kind is FLOAT:
        _, second, first = each.arguments
        return not (second.is_constant and np.isnan(second.payload)) and not any(
            extreme(first, second) is each for extreme in (maximum, minimum)
        )
    from_condition = each.operation == "cast" and each.arguments[0].kind is BOOL
    return from_condition or each.operation in _STEPPING_OPERATIONS
