"""A discrete-time process's description, read into expressions."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ergode.engine.expression import Expression
from ergode.formulas.equations import Description, Equations
from ergode.formulas.examples import has_draws
from ergode.formulas.parameters import Parameters
from ergode.formulas.scope import Scope, Term


@dataclass(frozen=True)
class DiscreteDescription(Description):
    """The arguments of a `DiscreteProcess` other than its parameters, as the user gave them."""

    step: Mapping[str, Any] = field(default_factory=dict)


class DiscreteEquations(Equations):
    """`step` gives variables at `t + 1` from the state at `t`. The others keep their values.

    A random let value is one draw node, wherever it is used. `lets` holds only those that are not random.
    """

    def __init__(self, description: DiscreteDescription, parameters: Parameters) -> None:
        self._let = description.let
        super().__init__(replace(description, let={}), parameters)
        self.lets = {
            name: term
            for name, term in self.scope.lets.items()
            if isinstance(term.value, Expression) and not has_draws([term.expression])
        }
        self._require(description.step, "The step names")
        self.step = {
            name: self.scope.scalar(description.step[name], f"the step of {name!r}", random=True)
            for name in self.names
            if name in description.step
        }

    def _scope(self, description: Description, parameters: Parameters, fixed: Collection[str]) -> Scope:
        return super()._scope(description, parameters, fixed).with_let(self._let, random=True)

    @functools.cached_property
    def updates(self) -> list[tuple[str, Term]]:
        return list(self.step.items())
