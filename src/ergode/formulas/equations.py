"""A process's description, read into expressions. They hold for any values of the parameters."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression, symbol
from ergode.engine.functions import maximum
from ergode.errors import ModelError, capitalised, choices
from ergode.formulas.examples import Examples, evaluate_typically, has_draws
from ergode.formulas.noise import Noise
from ergode.formulas.parameters import Parameters, check_name
from ergode.formulas.parts import Domain, Event, Jump, NonNegative
from ergode.formulas.scope import Scope, Term, tier_of
from ergode.formulas.walls import Walls

# Where a noise is a square root, its product with its own slope has a limit at 0 but no value.
_BESIDE_ZERO = 1e-200


@dataclass(frozen=True)
class Description:
    """The arguments of a `Process` other than its parameters, as the user gave them."""

    state: Mapping[str, Any]
    drift: Mapping[str, Any] = field(default_factory=dict)
    noise: Mapping[str, Any] = field(default_factory=dict)
    jumps: Sequence[Jump] = ()
    events: Sequence[Event] = ()
    let: Mapping[str, Any] = field(default_factory=dict)
    correlation: Any = None
    calculus: str = "ito"
    domain: Mapping[str, Domain] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class JumpRule:
    name: str
    label: str
    rate: Term
    change: Mapping[str, Term]


@dataclass(frozen=True, eq=False)
class EventRule:
    """It has either `times`, formulas of the parameters, or a `condition`."""

    values: Mapping[str, Term]
    times: Sequence[Expression]
    condition: Term | None
    at_start: bool


class Equations:
    """Each variable and parameter appears as the symbol of its name, and time as `t`.

    `names` are the user's variables. `variables` adds the parameters that events assign, which thereby
    belong to the state. `drift` is in Ito's sense. Draws appear only in starts, changes and events.
    """

    def __init__(self, description: Description, parameters: Parameters) -> None:
        if not description.state:
            raise ModelError("A process needs at least one variable, as in state={'x': 0.0}.")
        self.names = [check_name(name, "variable") for name in description.state]
        self._known = dict.fromkeys(self.names)
        assigned = {
            name: None for event in description.events for name in event.set if name not in self._known
        }
        self._require(assigned, "An event sets", {**self._known, **parameters.numbers})
        self.variables = [*self.names, *assigned]
        self._read_start(description, parameters)
        fixed = {
            name: each
            for name, each in parameters.symbols().items()
            if name not in {*assigned, *parameters.tables}
        }
        self.scope = self._scope(description, parameters, fixed).with_let(description.let)
        self.lets = {
            name: term for name, term in self.scope.lets.items() if isinstance(term.value, Expression)
        }
        self._constants = Scope(fixed, self.scope.examples, parameters.integers)
        self._require(description.domain, "The domain names")
        self.walls = {
            name: Walls.read(name, each, self._constants) for name, each in description.domain.items()
        }
        self._read_flow(description)
        self.jumps = [self._read_jump(jump, number) for number, jump in enumerate(description.jumps)]
        self.events = [self._read_event(event, number) for number, event in enumerate(description.events)]
        # What solvers derive from the equations alone, such as compiled kernels.
        self.cache: dict[Any, Any] = {}

    def _require(self, names: Iterable[str], subject: str, known: Mapping[str, Any] | None = None) -> None:
        known = self._known if known is None else known
        for name in names:
            if name not in known:
                raise ModelError(f"{subject} {name!r}, which is not a variable. {choices(name, known)}")

    def _read_start(self, description: Description, parameters: Parameters) -> None:
        before = Scope(
            {**parameters.symbols(), "t": symbol("t")}, Examples(parameters.at(0.0)), parameters.integers
        )
        starts = before.with_let(description.state, random=True, role="start of").lets
        self.start = {
            name: starts[name] if name in starts else before.read(name, name) for name in self.variables
        }
        for name, term in self.start.items():
            if not isinstance(term.value, Expression):
                raise ModelError(
                    f"The start of {name!r} has the shape {term.value.shape}, but a variable is one number. "
                    "Give each entry a name of its own."
                )

    def _scope(self, description: Description, parameters: Parameters, fixed: Collection[str]) -> Scope:
        values = parameters.at(0.0)
        starts = evaluate_typically([self.start[name].expression for name in self.names], values)
        flowing = {*description.drift, *description.noise}
        whole = {name for name, start in zip(self.names, starts, strict=True) if start.is_integer()} - flowing
        examples = Examples(
            {**values, **dict(zip(self.names, starts, strict=True))},
            movable=["t", *(name for name in self.names if name not in whole)],
        )
        names = {**{name: symbol(name) for name in self.names}, **parameters.symbols(), "t": symbol("t")}
        return Scope(names, examples, whole | parameters.integers, fixed=fixed)

    def _read_flow(self, description: Description) -> None:
        self._require(description.drift, "The drift names")
        self._require(description.noise, "The noise names")
        if description.calculus not in ("ito", "stratonovich"):
            raise ModelError(f"calculus must be 'ito' or 'stratonovich', not {description.calculus!r}.")
        drifts = {
            name: self.scope.scalar(each, f"the drift of {name!r}")
            for name, each in description.drift.items()
        }
        self.noise = Noise(description.noise, description.correlation, self.scope, self._constants)
        self.flow_terms = [*drifts.values(), *self.noise.terms]
        drift = {name: term.expression for name, term in drifts.items()}
        if description.calculus == "stratonovich":
            positive = [name for name, walls in self.walls.items() if walls.kind is NonNegative]
            lifted = {name: maximum(symbol(name), _BESIDE_ZERO) for name in positive}
            for name in self.noise.factors:
                drift[name] = (
                    drift.get(name, 0.0) + graph.substitute([self.noise.stratonovich_drift(name)], lifted)[0]
                )
        self.drift = {name: drift[name] for name in self.names if name in drift and not drift[name].equals(0)}
        # The variables that move between jumps.
        self.flowing = [name for name in self.names if name in self.drift or name in self.noise.factors]

    def _read_jump(self, jump: Jump, number: int) -> JumpRule:
        label = f"jump {number}" if jump.name is None else f"the jump {jump.name!r}"
        if jump.name is None and 0 < len(jump.change) <= 3:
            label += f" (of {', '.join(map(str, jump.change))})"
        self._require(jump.change, f"{capitalised(label)} changes")
        scope = self.scope.with_let(jump.let, random=True)
        change = {
            name: scope.scalar(formula, f"the change of {name!r} in {label}", random=True)
            for name, formula in jump.change.items()
        }
        name = f"jump {number}" if jump.name is None else str(jump.name)
        return JumpRule(name, label, scope.scalar(jump.rate, f"the rate of {label}"), change)

    def _read_event(self, event: Event, number: int) -> EventRule:
        scope = self.scope.with_let(event.let, random=True)
        values = {
            name: scope.scalar(formula, f"the value that event {number} gives {name!r}", random=True)
            for name, formula in event.set.items()
        }
        if event.at is None:
            condition = scope.condition(event.when, f"the condition of event {number}")
            tests = (each for each in graph.walk([condition.value]) if each.operation == "equal")
            if any(
                side.operation == "remainder" and side.arguments[0] is symbol("t")
                for each in tests
                for side in each.arguments
            ):
                raise ModelError(
                    f"Rounding would make event {number} miss some of its times. List them in at=[...]."
                )
            return EventRule(values, (), condition, event.at_start)
        listed = event.at if isinstance(event.at, list | tuple) else [event.at]
        times = [
            self._constants.drawn(each, f"the time of event {number}", random=False).expression
            for each in listed
        ]
        return EventRule(
            values, [entry for each in times for entry in np.asarray(each, object).flat], None, True
        )

    @functools.cached_property
    def fixed_starts(self) -> dict[str, Term]:
        return {name: term for name, term in self.start.items() if not has_draws([term.expression])}

    @functools.cached_property
    def dynamics(self) -> list[Expression]:
        """Every drift, noise factor and jump rate."""
        factors = (factor for each in self.noise.factors.values() for factor in each.values())
        return [*self.drift.values(), *factors, *(jump.rate.expression for jump in self.jumps)]

    @functools.cached_property
    def updates(self) -> list[tuple[str, Term]]:
        """Every change by a jump and value from an event, with the variable that it goes to."""
        changes = [pair for jump in self.jumps for pair in jump.change.items()]
        return changes + [pair for event in self.events for pair in event.values.items()]

    @functools.cached_property
    def conditions(self) -> list[Term]:
        return [event.condition for event in self.events if event.condition is not None]

    @functools.cached_property
    def tier(self) -> str:
        terms = [
            *self.start.values(),
            *self.lets.values(),
            *self.conditions,
            *(term for _, term in self.updates),
        ]
        return tier_of([*self.dynamics, *(term.expression for term in terms)])
