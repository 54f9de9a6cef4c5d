"""A model's equations together with values for its parameters, checked against each other."""

import functools
import math
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.errors import ModelError, capitalised
from ergode.formulas.equations import Equations
from ergode.formulas.examples import has_draws
from ergode.formulas.parameters import Parameters
from ergode.formulas.parts import Discrete, Periodic
from ergode.formulas.wholeness import is_whole

# A start such as 0.3/0.1 is meant to be whole.
_RELATIVE_ROUNDING = 1e-12


class System:
    """What solvers work on.

    `start` holds the starts that are not random, `discrete` names the variables that take whole values, and
    `ends` has the numeric ends of each domain.
    """

    def __init__(self, equations: Equations, parameters: Parameters) -> None:
        self.equations, self.parameters = equations, parameters
        values = parameters.at(0.0)
        self.buffers = {**parameters.buffers, **equations.noise.buffers(values)}
        ends = graph.evaluate(
            (end for walls in equations.walls.values() for end in (walls.low, walls.high)), values
        )
        self.ends = dict(
            zip(equations.walls, zip(map(float, ends[::2]), map(float, ends[1::2]), strict=True), strict=True)
        )
        self.start = self._fixed_starts(values)
        self.discrete = self._whole_variables()
        self.start |= {name: float(round(self.start[name])) for name in self.discrete & self.start.keys()}
        for name in equations.walls:
            self._check_domain(name)
        self.event_times = [
            np.array(graph.evaluate(event.times, values), float) for event in equations.events
        ]
        for number, times in enumerate(self.event_times):
            if len(np.unique(times)) < len(times):
                raise ModelError(f"Event {number} lists a time twice. To act twice, give two events.")
            if not (times >= 0).all():
                raise ModelError(
                    f"Event {number} is at t = {times[~(times >= 0)][0]:g}, but time starts at 0."
                )
        # What solvers derive for these very values, such as a choice of step.
        self.cache: dict[Any, Any] = {}

    def values(self, time: Any = 0.0) -> dict[str, Any]:
        """For `graph.evaluate`: all but the variables. A parameter that events assign is as at first."""
        return {**self.parameters.at(time), **self.buffers}

    def _fixed_starts(self, values: dict[str, Any]) -> dict[str, float]:
        terms = self.equations.fixed_starts
        numbers = graph.evaluate([term.expression for term in terms.values()], values)
        for term, number in zip(terms.values(), numbers, strict=True):
            if not math.isfinite(number):
                complaint = term.complaint(values) or ""
                raise ModelError(f"{capitalised(complaint)}. Check it and the parameters.")
        return dict(zip(terms, map(float, numbers), strict=True))

    def _starts_whole(self, name: str) -> bool:
        if name not in self.start:
            return is_whole(self.equations.start[name].expression, self.parameters.whole)
        start = self.start[name]
        return abs(start - round(start)) <= _RELATIVE_ROUNDING * abs(start) and abs(start) <= 2**53

    def _whole_variables(self) -> frozenset[str]:
        equations = self.equations
        declared = {name for name, walls in equations.walls.items() if walls.kind is Discrete}
        for name in declared:
            if name in equations.flowing:
                raise ModelError(f"{name!r} is declared Discrete, but has a drift or a noise.")
            if abs(self.start.get(name, 0.0)) > 2**53:
                raise ModelError(
                    f"{name!r} is a count, but starts beyond 2**53, where counts are not exact. Rescale it."
                )
            if name in self.start and not self._starts_whole(name):
                raise ModelError(f"{name!r} is a count, but starts at {self.start[name]:.15g}. Round it.")
        fractional = {name for name, ends in self.ends.items() if any(end % 1 > 0 for end in ends)}
        whole = (
            {name for name in equations.variables if self._starts_whole(name)}
            - {*equations.flowing}
            - fractional
        )
        constants = self.parameters.whole - {*equations.variables}
        while True:  # One variable that proves fractional can make others so.
            known = whole | declared | constants
            found: dict[Expression, bool] = {}
            changes = ((name, term.expression) for name, term in equations.updates if name in whole)
            spoilt = {name for name, change in changes if not is_whole(change, known, found)}
            if not spoilt:
                return frozenset((whole | declared) & {*equations.names})
            whole -= spoilt

    def _check_domain(self, name: str) -> None:
        (low, high), walls = self.ends[name], self.equations.walls[name]
        if not low < high:
            raise ModelError(
                f"The domain of {name!r} runs from {low:g} to {high:g}. The low end must come first."
            )
        infinite = [
            math.isinf(end) and not each.is_constant for end, each in ((low, walls.low), (high, walls.high))
        ]
        if (walls.confines and any(infinite)) or (walls.kind is Periodic and math.isinf(high - low)):
            raise ModelError(f"The domain of {name!r} has an infinite end. For a missing wall, write None.")
        if name in self.start and walls.kind is Periodic and not low <= self.start[name] < high:
            self.start[name] = low + (self.start[name] - low) % (high - low)
        if name in self.start and not low <= self.start[name] <= high:
            raise ModelError(
                f"{name!r} starts at {self.start[name]:g}, outside its domain, {low:g} to {high:g}."
            )

    @functools.cached_property
    def starts_huge(self) -> bool:
        """Whether some count starts more than halfway to where counts are no longer exact."""
        return any(abs(self.start.get(name, 0.0)) > 2**52 for name in self.discrete)

    @functools.cached_property
    def is_random(self) -> bool:
        equations = self.equations
        draws = has_draws(term.expression for _, term in equations.updates)
        return bool(
            equations.jumps or len(equations.noise) or draws or len(self.start) < len(equations.variables)
        )
