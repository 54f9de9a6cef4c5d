"""What every model made of formulas shares: its parameters, and immutability."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

from ergode.formulas.cloning import Snapshot
from ergode.formulas.equations import Description, Equations
from ergode.formulas.parameters import Parameters
from ergode.formulas.scope import Term
from ergode.formulas.system import System
from ergode.paths.kernels import cached


class Model:
    """`_description` is what the user gave, and `_system` what solvers work on."""

    _equations_type: type[Equations] = Equations
    _description: Description
    _system: System
    _snapshot: Snapshot

    def __init__(self, description: Description, params: Mapping[str, Any]) -> None:
        parameters = Parameters(params)
        vars(self).update(_description=description, _snapshot=Snapshot())
        vars(self)["_system"] = System(self._equations_for(parameters), parameters)

    def _equations_for(self, parameters: Parameters) -> Equations:
        with self._snapshot.in_use():
            return self._equations_type(self._description, parameters)

    @property
    def params(self) -> Mapping[str, Any]:
        """The parameters by name. To change some, use `with_params`."""
        return MappingProxyType(self._system.parameters.values)

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(self._system.equations.names)

    @property
    def discrete(self) -> tuple[str, ...]:
        """The variables that take only whole values."""
        return tuple(name for name in self.variables if name in self._system.discrete)

    def with_params(self, /, **values: Any) -> Self:
        """The same model with other values for some parameters. It shares the compiled code."""
        parameters, equations = self._system.parameters.updated(values), self._system.equations
        if parameters.layout != self._system.parameters.layout:
            equations = self._equations_for(parameters)
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), _system=System(equations, parameters))
        return changed

    def _condition(self, until: Any) -> Term:
        equations = self._system.equations
        if isinstance(until, str):
            return cached(
                equations.cache, ("until", until), lambda: equations.scope.condition(until, "until")
            )
        return equations.scope.condition(until, "until")  # A function may capture other values by now.

    def _repr_latex_(self) -> str:
        from ergode.api.display_equations import of_process

        return of_process(self)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A model cannot be changed. Use with_params, or describe a new one.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_system": dict(self.params), "_snapshot": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Model.__init__(self, state["_description"], state["_system"])
