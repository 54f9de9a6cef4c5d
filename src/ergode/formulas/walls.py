"""A variable's domain as expressions. Paths and equations both confine values with this."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ergode.engine import graph
from ergode.engine.expression import Expression, cast, where
from ergode.engine.functions import clip, floor, maximum, minimum
from ergode.errors import ModelError
from ergode.formulas.parts import Discrete, Domain, NonNegative, Periodic, Reflecting
from ergode.formulas.scope import Scope


def _is_nan(each: Expression) -> bool:
    return each.is_constant and math.isnan(each.payload)


def is_zero(root: Expression, surely: bool = False) -> bool:
    """Whether an expression is 0 by its form, wherever it is defined.

    Unless `surely`, an exponent that is a formula is taken to be positive.
    """
    zeros: set[Expression] = set()
    for each in graph.walk([root]):
        parts, operation = [part in zeros for part in each.arguments], each.operation
        if (
            each.equals(0)
            or (operation == "multiply" and any(parts))
            or (operation in ("sqrt", "divide", "absolute", "negative") and parts[0])
            or (operation == "power" and parts[0] and (each.arguments[1].is_constant or not surely))
            or (operation in ("add", "subtract") and all(parts))
            or (operation == "subtract" and each.arguments[0] is each.arguments[1])
            or (operation == "where" and all(part in zeros or _is_nan(part) for part in each.arguments[1:]))
        ):
            zeros.add(each)
    return root in zeros


@dataclass(frozen=True, eq=False)
class Walls:
    """`kind` is the class that the user gave. A missing end is an infinite constant."""

    kind: type[Domain]
    low: Expression
    high: Expression

    @classmethod
    def read(cls, name: str, domain: Any, constants: Scope) -> "Walls":
        if not isinstance(domain, Reflecting | Periodic | NonNegative | Discrete):
            raise ModelError(
                f"The domain of {name!r} must be Reflecting(low, high), Periodic(low, high), NonNegative() "
                f"or Discrete(), not {domain!r}."
            )
        low, high = (
            constants.scalar(missing if end is None else end, f"an end of the domain of {name!r}").expression
            for end, missing in ((domain.low, -math.inf), (domain.high, math.inf))
        )
        return cls(type(domain), low, high)

    @property
    def confines(self) -> bool:
        """Whether values beyond the ends are brought back, as opposed to being errors."""
        return self.kind in (Reflecting, Periodic)

    @property
    def wraps(self) -> bool:
        return self.kind is Periodic

    def bound(self, bind: Callable[[Expression], Expression]) -> "Walls":
        return Walls(self.kind, bind(self.low), bind(self.high))

    def silence(self, name: str, factors: Iterable[Expression]) -> bool:
        """Whether these are reflecting walls at which the variable's noise factors all vanish."""
        ends = [end for end in (self.low, self.high) if not (end.equals(math.inf) or end.equals(-math.inf))]
        at_ends = (
            value for factor in factors for end in ends for value in graph.substitute([factor], {name: end})
        )
        return self.kind is Reflecting and bool(ends) and all(map(is_zero, at_ends))

    def excludes(self, value: Expression) -> Expression:
        below = cast(False) if self.low.equals(-math.inf) else value < self.low
        return below if self.high.equals(math.inf) else below | (value > self.high)

    def confine(self, value: Expression, sticky: bool = False) -> Expression:
        """The point of the domain that a value stands for. It stays at a wall if `sticky`, or is mirrored."""
        if self.kind is Periodic:
            wrapped = value - (self.high - self.low) * floor((value - self.low) / (self.high - self.low))
            return where((wrapped < self.low) | (wrapped >= self.high), self.low, wrapped)  # By rounding.
        if self.kind is NonNegative:
            return maximum(value, 0.0)
        if self.kind is Discrete:
            return value
        if sticky:
            return clip(value, self.low, self.high)
        if self.high.equals(math.inf):
            return where(value < self.low, 2 * self.low - value, value)
        if self.low.equals(-math.inf):
            return where(value > self.high, 2 * self.high - value, value)
        period = 2 * (self.high - self.low)
        phase = (value - self.low) - period * floor((value - self.low) * (1 / period))
        folded = clip(self.low + minimum(phase, period - phase), self.low, self.high)
        return where(self.excludes(value), folded, value)
