"""A Markov process in continuous time: a drift, a noise and jumps."""

from collections.abc import Iterable, Mapping
from typing import Any

from ergode.api.approximations import Approximations
from ergode.api.expectation import Expectations
from ergode.api.laws import Laws
from ergode.api.process_fit import Fitting
from ergode.api.simulation import Simulation
from ergode.errors import ModelError
from ergode.formulas.equations import Description
from ergode.formulas.parts import Domain, Event, Jump, named


def _listed(given: Any, kind: type, label: str) -> tuple[Any, ...]:
    items = tuple(given) if isinstance(given, Iterable) else () if given is None else (given,)
    for item in items:
        if not isinstance(item, kind):
            raise ModelError(f"{label} must be a list of eg.{kind.__name__}(...), but holds {item!r}.")
    return items


class Process(Laws, Fitting, Approximations, Expectations, Simulation):
    """A process described once, to be asked anything.

    Wherever a quantity is needed, give a formula: a number, a string such as "kappa*(theta - v)", a function
    whose arguments are named after variables, parameters or `t`, or, for starts and changes, a distribution.

    Parameters
    ----------
    state
        Each variable's value at time 0.
    params
        Numbers, arrays and `Table`s, by name.
    drift
        Each variable's rate of change.
    noise
        The factor of each variable's own Wiener process, or a dict of factors by the names of Wiener
        processes, which variables may share.
    jumps, events
        Lists of `Jump` and of `Event`.
    let
        Named intermediate values. They appear in results too.
    correlation
        Between Wiener processes: a dict by pairs of names, or a labelled DataFrame.
    calculus
        "ito" or "stratonovich".
    domain
        `Reflecting`, `Periodic`, `NonNegative` or `Discrete`, by variable.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        params: Mapping[str, Any] | None = None,
        drift: Mapping[str, Any] | None = None,
        noise: Mapping[str, Any] | None = None,
        jumps: Iterable[Jump] | None = None,
        events: Iterable[Event] | None = None,
        let: Mapping[str, Any] | None = None,
        correlation: Any = None,
        calculus: str = "ito",
        domain: Mapping[str, Domain] | None = None,
    ) -> None:
        description = Description(
            state=named(state, "state"),
            drift=named(drift, "drift"),
            noise=named(noise, "noise"),
            jumps=_listed(jumps, Jump, "jumps"),
            events=_listed(events, Event, "events"),
            let=named(let, "let"),
            correlation=correlation.copy() if hasattr(correlation, "copy") else correlation,
            calculus=calculus.lower() if isinstance(calculus, str) else calculus,
            domain=named(domain, "domain"),
        )
        super().__init__(description, named(params, "params"))

    def __repr__(self) -> str:
        equations = self._system.equations
        shown = ", ".join(self.variables[:8]) + (", ..." if len(self.variables) > 8 else "")
        counts = {
            "drift": len(equations.drift),
            "noise": len(equations.noise),
            "jump": len(equations.jumps),
            "event": len(equations.events),
        }
        parts = [f"{count} {part}{'s' * (count > 1)}" for part, count in counts.items() if count]
        return f"<Process of {shown}: {', '.join(parts) or 'constant'}>"
