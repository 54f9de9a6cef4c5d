"""`expect`, for models made of formulas and for chains."""

import dataclasses
from typing import Any

import numpy as np

from ergode.api import payoffs
from ergode.api.chain_states import mask_of, values_by_state
from ergode.api.levels import BatchLevels, PathLevels, form_for_levels
from ergode.api.simulation import Simulation
from ergode.engine.expression import symbol
from ergode.engine.generator import Seed, resolve_seed
from ergode.engine.runner import Runner
from ergode.errors import warn
from ergode.formulas.examples import Examples
from ergode.formulas.parameters import Parameters
from ergode.formulas.scope import Scope
from ergode.integration.goal import Goal
from ergode.integration.multilevel import Expectation, Levels
from ergode.paths.planning import plan
from ergode.results import Estimate, shaped

_DEFAULT_RTOL = 5e-3
_MOST_PATHS, _MOST_PATHS_WITH_JUMPS = 2**30, 2**26
_FEWEST_PATHS = 32
_CUT_OFF = "A path that has not stopped by `time` counts with stop_time = time."


def _goal(atol: Any, rtol: Any, paths: Any, has_jumps: bool) -> Goal:
    budget = _MOST_PATHS_WITH_JUMPS if has_jumps else _MOST_PATHS
    return Goal.of(
        atol, rtol, paths, Goal(0.0, _DEFAULT_RTOL, budget, near_zero=1.0, unit="paths"), _FEWEST_PATHS
    )


def _one_time(times: Any) -> Any:
    if len(times) != 1:
        raise ValueError(
            f"expect takes one time, not {len(times)}. For many, use simulate with keep='summary'."
        )
    return times


def _solved(
    levels: Levels, goal: Goal, payoff: payoffs.Payoff, seed: int, multilevel: bool = True
) -> Estimate:
    estimate = Expectation(levels, goal, multilevel).solve(seed)
    if not estimate.converged:
        warn(estimate.notes[0])
    if "stop_time" in payoff.names and "stopped" not in payoff.names:
        return dataclasses.replace(estimate, notes=(*estimate.notes, _CUT_OFF))
    return estimate


class Expectations(Simulation):
    def expect(
        self,
        formula: Any,
        time: float,
        *,
        until: Any = None,
        atol: float | None = None,
        rtol: float | None = None,
        paths: int | None = None,
        controls: Any = None,
        antithetic: bool | None = None,
        multilevel: bool = True,
        dt: float | None = None,
        method: str | None = None,
        rng: Seed = None,
        threads: int | None = None,
        executor: Any = None,
        progress: bool | None = None,
        device: str = "cpu",
    ) -> Estimate:
        """The mean of a formula of the state at `time`, with an error that includes the step size's bias.

        Parameters
        ----------
        until
            A condition that stops a path. The formula then sees the path's last state, and may take
            `stopped` and `stop_time`. On a path that never stops, `stop_time` is `time`.
        atol, rtol
            The work stops when `stderr <= max(atol, rtol * abs(value))`. By default, `stderr` comes to 0.5%
            of the formula's mean magnitude.
        paths
            With a tolerance, the most paths to spend. Alone, it asks for the accuracy of so many exact paths.
        controls
            Control variates: a dict from formulas to their known means.
        antithetic
            Pair each path with the one that has the opposite Wiener increments. Left out, a long run does so
            if a trial shows that it pays.
        multilevel
            Whether coarser steps may carry most of the sampling, where that pays.
        dt, method
            As for `simulate`. With `dt`, the result is that step's own mean, and its bias is not counted.
        """
        times, seed = _one_time(self._times(time)).astype(float), resolve_seed(rng)
        runner = Runner(threads, executor, progress, device, gpu_ready=True)
        equations = self._system.equations
        goal, form = _goal(atol, rtol, paths, bool(equations.jumps)), self._form([self._system], until)
        if antithetic and not len(equations.noise):
            raise ValueError(
                "Antithetic paths mirror a model's noise, and this one has none. Leave antithetic out."
            )
        scope = equations.scope if until is None else payoffs.with_stopping(equations.scope)
        payoff = payoffs.Payoff(formula, controls, scope, equations.variables)
        if dt is None:
            form = form_for_levels(form, payoff)
        planned = plan(form, [self._system], times, 1, dt, method, runner, for_levels=True)
        return _solved(
            PathLevels(form, planned, payoff, antithetic, seed, runner), goal, payoff, seed, multilevel
        )


class ChainExpectations:
    """For subclasses of `Chain`."""

    def expect(
        self: Any,
        formula: Any,
        time: float,
        *,
        until: Any = None,
        start: Any = None,
        params: Any = None,
        atol: float | None = None,
        rtol: float | None = None,
        paths: int | None = None,
        rng: Seed = None,
        **options: Any,
    ) -> Estimate:
        """The mean at `time` of a formula of `state`, the position in `states`, or of a value for each state.

        `until`, a state or a list of them, stops the chain, and lets the formula take `stopped` and
        `stop_time`. The answer is exact unless it depends on when the chain stopped. Paths are then sampled
        as for `Process.expect`, and `options` are those of `simulate`: `threads`, `executor` and so on.
        """
        times, goal = _one_time(self._times(time)), _goal(atol, rtol, paths, has_jumps=True)
        Runner(**options, gpu_ready=True)
        if not (isinstance(formula, str) or callable(formula) or np.isscalar(formula)):
            formula, params = (
                "values[state]",
                {"values": values_by_state(self.states, formula, "The formula")},
            )
        parameters = Parameters(params or {})
        constants = parameters.at(float(times[0]))
        names = parameters.symbols() | {"state": symbol("state"), "t": symbol("t")}
        scope = Scope(names, Examples(constants | {"state": 0.0}), parameters.integers | {"state"})
        payoff = payoffs.Payoff(
            formula, None, scope if until is None else payoffs.with_stopping(scope), ["state"]
        )
        if until is None or payoff.names.isdisjoint({"t", "stop_time"}):
            return _exact_mean(self, payoff, constants, times, until, start)

        def simulate(count: int, seed: int) -> payoffs.Ends:
            result = self.simulate(times, count, seed, start=start, until=until, **options)
            stops = payoffs.stopping(result["stop_time"].values, float(times[0]))
            return parameters.at(stops["t"]) | stops | {"state": result["state"].values[:, 0]}

        seed = resolve_seed(rng)
        return _solved(BatchLevels(simulate, payoff, "alias", seed), goal, payoff, seed)


def _exact_mean(
    chain: Any, payoff: payoffs.Payoff, constants: payoffs.Ends, times: Any, until: Any, start: Any
) -> Estimate:
    from scipy import sparse  # Slow to import, and only chains need it.

    stopped = np.zeros(len(chain.states), bool)
    if until is not None:
        stopped = mask_of(chain.states, until, "until")
        matrix = sparse.diags_array((~stopped).astype(float)) @ chain.entries
        if chain.is_discrete:
            matrix = matrix + sparse.diags_array(stopped.astype(float))
        matrix = sparse.csr_array(matrix) if sparse.issparse(matrix) else np.asarray(matrix)
        chain = type(chain)(matrix, chain.states, chain.start)
    law = chain.evolve(times, start=start)
    reached = np.flatnonzero(law.values[0])  # The formula may have no value where the chain cannot be.
    values = payoff(constants | {"state": reached, "stopped": stopped[reached]}, len(reached))
    mean, error = values @ law.values[0, reached], law.attrs["error"] * abs(values).max(axis=1)
    return Estimate(shaped(mean, payoff.shape), shaped(error, payoff.shape), 0, "the evolved law", "exact")
