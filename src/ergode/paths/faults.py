"""Turn a kernel's fault into a sentence that names the variable, the time and the remedy."""

from collections.abc import Iterable

import numpy as np

from ergode.engine.graph import symbols_in
from ergode.engine.kernel import Fault
from ergode.errors import SimulationError
from ergode.formulas.examples import evaluate_typically
from ergode.formulas.scope import Term
from ergode.formulas.system import System
from ergode.paths.form import Form
from ergode.paths.schedule import MOST_STEPS
from ergode.paths.triggers import MOST_CASCADING_ROUNDS

_MOST_VALUES_SHOWN = 6
_HUGE = 1e30


class PathError(SimulationError):
    """`time` is when the path broke down, and `unstable` whether shorter or implicit steps might help."""

    kind: str = ""
    time: float = 0.0
    unstable: bool = False
    row: int = 0  # Of a sweep.


class _Report:
    def __init__(self, fault: Fault, form: Form, system: System) -> None:
        self.form, self.system, self.equations = form, system, system.equations
        self.kind, shown = fault.reason
        self.time, self.detail, *numbers = fault.values.tolist()
        self.shown = dict(zip(shown, numbers, strict=False))
        self.state = dict(zip(form.cells, numbers[len(shown) :], strict=False))
        self.state |= {name: sorted([self.state[name], *system.ends[name]])[1] for name in form.clipped}
        self.values = {**system.values(self.time + (self.detail if self.kind == "rate" else 0)), **self.state}
        self.unstable = self.kind == "newton" or any(abs(value) > _HUGE for value in self.state.values())

    def place(self, names: Iterable[str] = ()) -> str:
        """The time and the state; of a long state, the named variables and then the largest."""
        order = self.equations.names
        if len(order) > _MOST_VALUES_SHOWN:
            order = list(dict.fromkeys([*names, *sorted(order, key=lambda name: -abs(self.state[name]))]))
        listed = ", ".join(f"{name} = {self.state[name]:.6g}" for name in order[:_MOST_VALUES_SHOWN])
        return f"At t = {self.time:.6g}, where {listed}{', ...' if len(order) > _MOST_VALUES_SHOWN else ''}"

    def blame(self, terms: Iterable[Term], remedy: str = "Check the formula and the parameters.") -> str:
        terms = list(terms)
        for term in terms:
            if complaint := term.complaint(self.values):
                return f"{self.place(self.used_by(term))}: {complaint}. {remedy}"
        labels = " or ".join(term.label for term in terms[:3])
        return f"{self.place()}: {labels} is not finite. {remedy}"

    def used_by(self, term: Term) -> list[str]:
        return sorted(symbols_in(term.expression) & {*self.equations.names})

    def sentence(self) -> str:
        if self.kind.endswith("."):  # A method may give its own sentence as the kind.
            return f"{self.place()}: {self.kind}"
        problem, _, source = self.kind.replace(" after ", ":").replace(" from ", ":").partition(":")
        if source:
            return self.outside(problem, source)
        return getattr(self, self.kind.replace(" ", "_"))()

    def step(self) -> str:
        for share in (0, 0.5, 1):  # Schemes take formulas at these times within a step.
            self.values = {**self.system.values(self.time + share * self.detail), **self.state}
            if broken := [term for term in self.equations.flow_terms if term.complaint(self.values)]:
                break
        if self.unstable or not broken:
            self.unstable = True
            return (
                f"{self.place()}: the next step, of {self.detail:.3g}, overflows. Either the model explodes, "
                "or the step is too long for it: lower dt, or use method='implicit' for a stiff drift."
            )
        negative = [name for name in self.used_by(broken[0]) if self.state[name] < 0]
        if negative and "NaN" in (broken[0].complaint(self.values) or ""):
            return self.blame(
                broken, f"If {negative[0]!r} should stay at or above 0, give it the domain NonNegative()."
            )
        return self.blame(broken)

    def newton(self) -> str:
        if any(term.complaint(self.values) for term in self.equations.flow_terms):
            return self.blame(self.equations.flow_terms)
        return (
            f"{self.place()}: the implicit step of {self.detail:.3g} has no solution nearby. Lower dt, or "
            "check whether the model explodes."
        )

    def rate(self) -> str:
        terms = [jump.rate for jump in self.equations.jumps]
        rates = np.array(evaluate_typically([term.expression for term in terms], self.values))
        worst = int(np.argmin(np.where(np.isfinite(rates), rates, -np.inf)))
        if rates[worst] == np.inf and self.unstable:
            return self.explosion()
        if not np.isfinite(rates[worst]):
            return self.blame([terms[worst]])
        return (
            f"{self.place(self.used_by(terms[worst]))}: {terms[worst].label} is {rates[worst]:.6g}. "
            "A rate cannot be negative; if it should stop at 0, write max(rate, 0)."
        )

    def explosion(self) -> str:
        return (
            f"{self.place()}: the process explodes, or grows too fast to be followed jump by jump. "
            "Stop it with until=, end the run earlier, limit the rates, or try method='tau-leap'."
        )

    def jump(self) -> str:
        return self.blame(self.equations.jumps[int(self.detail)].change.values())

    def event(self) -> str:
        return self.blame(self.equations.events[int(self.detail)].values.values())

    def iteration(self) -> str:
        return self.blame(term for _, term in self.equations.updates)

    def start(self) -> str:
        return "At the start: " + self.blame(self.form.random_starts.values()).partition(": ")[2]

    def let(self) -> str:
        return self.blame(self.equations.lets.values())

    def condition(self) -> str:
        term = self.form.conditions[int(self.detail)]
        return (
            f"{self.place()}: {term.complaint(self.values) or term.label + ' compares a NaN'}. Check the "
            "formula."
        )

    def rebound(self) -> str:
        return (
            f"{self.place()}: {self.form.conditions[int(self.detail)].label} turns true again within one "
            "step. If the event comes ever faster, as a ball's bounces do, end them with until= or in the "
            "event. Otherwise lower dt."
        )

    def effort(self) -> str:
        return (
            f"{self.place()}: at this pace, a path would take over {MOST_STEPS:.0e} steps. Shorten the run."
        )

    def cascade(self) -> str:
        return (
            f"{self.place()}: events set each other off more than {MOST_CASCADING_ROUNDS} times. Check their "
            "conditions."
        )

    def huge_count(self) -> str:
        return (
            f"{self.place()}: a count has passed 2**53, beyond which it is not exact. Make it continuous, or "
            "rescale it."
        )

    def falls(self) -> str:
        name = next(iter(self.shown))
        return (
            f"{self.place([name])}: {name!r} is declared NonNegative, but at 0 its drift is negative or its "
            "noise does not vanish. For a wall at 0, use Reflecting(0, None)."
        )

    def outside(self, problem: str, source: str) -> str:
        cause = {"start": "the start", "iteration": "the step", "event": f"event {int(self.detail)}"}.get(
            source
        )
        cause = cause or self.equations.jumps[int(self.detail)].label
        values = self.shown or self.state
        if problem == "fraction":
            name = next(iter(values))
            return (
                f"{self.place([name])}: {cause} makes the count {name!r} {values[name]:.15g}, which is not "
                "whole."
            )
        outside = [
            (name, ends)
            for name, ends in self.system.ends.items()
            if name in values and not ends[0] <= values[name] <= ends[1]
        ]
        if not outside:  # A large network checks for both at once.
            return self.huge_count()
        name, (low, high) = outside[0]
        limit = f"below {low:g}" if values[name] < low else f"above {high:g}"
        if source == "start":
            return (
                f"At the start, {name!r} is drawn as {values[name]:.6g}, {limit}. Use a Truncated "
                "distribution."
            )
        remedy = (
            "Make its rate 0 where that would happen." if source == "jump" else "Change it, or the domain."
        )
        return f"{self.place([name])}: {cause} takes {name!r} to {values[name]:.6g}, {limit}. {remedy}"


def explain(fault: Fault, form: Form, system: System) -> PathError:
    report = _Report(fault, form, system)
    error = PathError(report.sentence())
    error.kind, error.time, error.unstable = report.kind, report.time, report.unstable
    return error
