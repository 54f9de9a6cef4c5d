"""What every fit of a state-space model starts from: its likelihood, and the bounds that it implies."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ergode.api.state_space import StateSpace
from ergode.api.state_space_solvers import Options, Solver, solver_for
from ergode.engine import graph
from ergode.engine.expression import symbol
from ergode.engine.runner import Runner
from ergode.filtering.observations import Rows
from ergode.filtering.structure import linear_forms

# Invalid values show in any stretch of data, and with a few particles.
_TRIAL_ROWS, _TRIAL_PARTICLES = 20, 64


@dataclass(frozen=True)
class Request:
    """The arguments of `StateSpace.fit`. `lengths` are those for `sample`."""

    free: Sequence[str] | None
    bounds: Mapping[str, Any] | None
    method: str | None
    priors: Mapping[str, Any] | None
    iterations: int | None
    lengths: Mapping[str, Any]
    level: float


@dataclass(frozen=True)
class Problem:
    """A model and its data."""

    space: StateSpace
    rows: Rows
    options: Options

    @property
    def observations(self) -> int:
        return self.space._observations.count(self.rows)

    @property
    def _flows(self) -> bool:
        """Whether the hidden model is a `Process`."""
        return not (self.space._is_chain or self.space._in_steps)

    @functools.cached_property
    def _solver(self) -> Solver:
        return solver_for(self.space, self.options)

    def log_likelihood(self, values: Mapping[str, Any], **changes: Any) -> float:
        return self._solver.log_likelihood(values, self.rows, **changes)

    def require_possible(self) -> None:
        terms = self._solver.terms(self.rows)
        self.space._observations.require_possible(terms, self.rows, bool(self.options.particles))

    def attempt(self, values: Mapping[str, Any], **changes: Any) -> float:
        """NaN where the model refuses the values."""
        try:
            return self.log_likelihood(values, **changes)
        except ValueError:
            return np.nan

    def estimates(self, points: Sequence[Mapping[str, Any]], generator: np.random.Generator) -> np.ndarray:
        """A filter for each point, several at a time."""
        seeds = generator.integers(2**63, size=len(points))
        runner = Runner(self.options.threads, progress=False)
        return np.array(
            list(runner.map(lambda at, _: self.attempt(points[at], rng=seeds[at], threads=1), len(points), 1))
        )

    def bounds(self, names: Sequence[str], given: Mapping[str, Any] | None) -> dict[str, Any]:
        """The given bounds, and for the other names those at 0, 1 or -1 beyond which the model fails."""
        trial, given = self._trial(), dict(given or {})
        # A rate of 1 in place of a tiny one could keep a simulation busy for ever.
        brief = self._trial(1e-9) if self._flows else trial
        own = trial.attempt({})
        if math.isnan(own) or (brief is not trial and math.isnan(brief.attempt({}))):
            return dict.fromkeys(names, (None, None)) | given

        def implied(name: str) -> tuple[float | None, float | None]:
            value = np.asarray(self.space.params[name])

            def fails(problem: Problem, other: Any) -> bool:
                return math.isnan(problem.attempt({name: other + 0 * value}))

            low = None
            unsigned = (value > 0).all() and (self._scales_noise(name) or trial._is_even(name, own))
            if unsigned or ((value >= 0).all() and fails(trial, np.where(value > 0, -0.01 * value, -1e-9))):
                low = 0.0
            elif (value > -1).all() and fails(brief, -1.001) and not fails(brief, -0.999):
                low = -1.0
            return low, 1.0 if (value < 1).all() and fails(brief, 1.001) and not fails(brief, 0.999) else None

        return {name: implied(name) for name in names if name not in given} | given

    def _trial(self, pace: float = 1.0) -> "Problem":
        count = int(np.isnan(self.rows.columns[self.space.observed[0]]).argmin()) + _TRIAL_ROWS
        rows = self.rows.first(count)
        options = replace(self.options, particles=self.options.particles and _TRIAL_PARTICLES, rng=0)
        return Problem(self.space, replace(rows, times=pace * rows.times), options)

    def _scales_noise(self, name: str) -> bool:
        """Whether the parameter only scales a Wiener process, which hides its sign."""
        if not self._flows:
            return False
        equations = self.space.hidden._system.equations
        factors = [factor for each in equations.noise.factors.values() for factor in each.values()]
        forms = linear_forms(factors, lambda each: each is symbol(name)) or []
        elsewhere = graph.symbols_in(*equations.drift.values(), self.space._observations.log_density)
        alone = all(len(each) == 1 for each in equations.noise.factors.values())
        return (
            alone and name not in elsewhere and {len(form) for form in forms if symbol(name) in form} == {1}
        )

    def _is_even(self, name: str, own: float) -> bool:
        """Whether an exact likelihood ignores the parameter's sign, but not its size."""
        value = self.space.params[name]
        return not self.options.particles and self.attempt({name: -value}) == own != self.attempt(
            {name: 1.001 * value}
        )
