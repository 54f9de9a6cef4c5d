"""The parts that a process is described with: jumps, events and domains."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import Any

from ergode.errors import ModelError
from ergode.formulas.parameters import brief


def named(given: Any, label: str) -> dict[Any, Any]:
    """A private copy of a mapping, so that later changes to the original do not reach the model."""
    if given is None:
        return {}
    if not isinstance(given, Mapping | MappingProxyType) and not hasattr(given, "items"):
        raise ModelError(
            f"{label} must be a dict from names to formulas, such as {{'x': ...}}, not {brief(given)}."
        )
    return dict(given.items())


@dataclass(frozen=True)
class Jump:
    """At the given rate, add `change[name]` to each named variable.

    Rates and changes are formulas of `t` and of the state just before the jump. `let` names values, random
    ones too, that the changes share. `name` labels the jump in messages and in lists of events.
    """

    rate: Any
    change: Mapping[str, Any]
    let: Mapping[str, Any] | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "change", named(self.change, "A Jump's change"))
        object.__setattr__(self, "let", named(self.let, "A Jump's let"))


@dataclass(frozen=True)
class Event:
    """Assign variables or parameters, all at once, `at` a time (or several) or `when` a condition turns true.

    A condition that already holds at time 0 fires then, unless `at_start` is false.
    """

    set: Mapping[str, Any]
    at: Any = None
    when: Any = None
    _: KW_ONLY
    let: Mapping[str, Any] | None = None
    at_start: bool = True

    def __post_init__(self) -> None:
        if (self.at is None) == (self.when is None):
            raise ModelError("An Event takes either at=time or when=condition.")
        object.__setattr__(self, "set", named(self.set, "An Event's set"))
        object.__setattr__(self, "let", named(self.let, "An Event's let"))


@dataclass(frozen=True)
class Domain:
    """Where a variable lives. The ends are numbers, formulas of the parameters, or None."""

    low: Any = None
    high: Any = None


@dataclass(frozen=True)
class Reflecting(Domain):
    """Walls that no probability flows through. A discrete variable stops at a wall; others are mirrored."""


@dataclass(frozen=True)
class Periodic(Domain):
    """A circle: `high` is the same point as `low`."""

    def __post_init__(self) -> None:
        if self.low is None or self.high is None:
            raise ModelError("Periodic needs both ends, as in Periodic(0, '2*pi').")


@dataclass(frozen=True, init=False, repr=False)
class NonNegative(Domain):
    """A variable that the exact dynamics keep at or above 0. The schemes then do so too."""

    def __init__(self) -> None:
        super().__init__(low=0)

    def __repr__(self) -> str:
        return "NonNegative()"


@dataclass(frozen=True)
class Discrete(Domain):
    """A variable that takes whole values. It is an error for it to pass `low` or `high`."""
