"""Answer a state-space model's questions with particles."""

import contextlib
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import xarray as xr

import ergode
from ergode.api.state_space import StateSpace
from ergode.api.state_space_solvers import Answer, Options, Solver, Variables, apart, labelled
from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.engine.generator import resolve_seed
from ergode.errors import ModelError, SimulationError, choices
from ergode.filtering import grid, lagging, summaries
from ergode.filtering.aiming import aimed_filter, can_aim
from ergode.filtering.conditioning import conditioned
from ergode.filtering.observations import Hidden, Rows, seen
from ergode.filtering.particles import ParticleFilter, Settings
from ergode.filtering.renewal import noisy, unreached
from ergode.filtering.resampling import SCHEMES
from ergode.filtering.steering import can_steer
from ergode.formulas.parts import Jump, named
from ergode.formulas.scope import Scope
from ergode.paths.kernels import cached

_PARTICLES, _MOST_PARTICLES = 10_000, 2**31 - 1
_MOST_CHAIN_STATES = 200
# Errors in a variable that no noise reaches add up from row to row, so the default grows with the rows.
_PARTICLES_A_ROW, _MOST_AT_FIRST = 100, 100_000
# A doubtful answer is found again with more: at most so many, and so many times the steps, or the rows kept.
_MOST_BY_DEFAULT, _MOST_WORK, _MOST_KEPT = 1_000_000, 2e8, 1e7
# If more particles still leave effectively one in some row, the model cannot explain that row.
_HOPELESS = 1.5
# A steered filter that wastes more particles than this is compared with a blind one.
_MOST_WASTE = 4.0

Found = TypeVar("Found")


def _guide(
    space: StateSpace, proposal: Mapping[str, Any] | None, label: str, starting: bool
) -> dict[str, Expression]:
    formulas, known = named(proposal, label), space._observations.scope
    if not formulas:
        return {}
    if not space._in_steps:
        raise ValueError("A proposal needs a DiscreteProcess, whose steps have densities. Leave it out.")
    for name in formulas.keys() - space.hidden.variables:
        raise ModelError(
            f"The {label} names {name!r}, which is not a variable. {choices(name, space.hidden.variables)}"
        )
    hidden = {*space.hidden.variables, *known.lets} if starting else set()
    usable = {name: value for name, value in known.values.items() if name not in hidden}
    scope = Scope({name: seen(name) for name in space.observed} | usable, known.examples, known.whole)
    return {
        name: scope.scalar(each, f"the {label} of {name!r}", random=True).expression
        for name, each in formulas.items()
    }


def _can_condition(hidden: Hidden, in_steps: bool) -> bool:
    equations, observations = hidden.system.equations, hidden.observations
    if not in_steps:
        return cached(observations.cache, can_steer, lambda: can_steer(equations, observations))
    return cached(
        observations.cache, conditioned, lambda: conditioned(equations, observations, {}) is not None
    )


def _conditions(hidden: Hidden, in_steps: bool, options: Options, after: xr.Dataset | None) -> bool:
    """Whether noises are drawn given the data, where there is no proposal.

    That costs more a particle, and pays where errors add up: in a variable that no noise reaches.
    """
    if options.method == "guided" and not _can_condition(hidden, in_steps):
        needs = (
            "a normal series that sees a normal noise with no wall, or else proposal={variable: distribution}"
            if in_steps
            else "a normal or Poisson series that sees a noise with no wall, and no jumps or events"
        )
        raise ValueError(f"method='guided' needs {needs}. Leave method out.")
    if options.method is not None:
        return options.method == "guided"
    # A diffusion may be foreseen badly, which only the search for enough particles finds out.
    is_checked = options.particles is None if after is None else after.attrs.get("method") == "guided"
    return (in_steps or is_checked) and bool(unreached(hidden)) and _can_condition(hidden, in_steps)


def _expected_jumps(hidden: Hidden, rows: Rows) -> float | None:
    """On one path. None if the rates change, when there may be thousands to a row."""
    equations = hidden.system.equations
    rates = [jump.rate.expression for jump in equations.jumps]
    if graph.symbols_in(*rates) & {"t", *equations.variables}:
        return None
    return float(sum(graph.evaluate(rates, hidden.parameters.at(0.0))) * rows.times[-1])


class ParticleSolver(Solver):
    settings: Settings
    hidden: Hidden
    _names: list[str]
    _run: ParticleFilter
    _aims: bool
    _lag: str | None = None
    _grid: grid.Solution | None = None

    def __init__(self, space: StateSpace, options: Options, after: xr.Dataset | None = None) -> None:
        guide = (
            _guide(space, options.start_proposal, "start_proposal", starting=True),
            _guide(space, options.proposal, "proposal", starting=False),
        )
        self.hidden = Hidden(space.hidden._system, space._observations, space._parameters, space.reset)
        conditions = not any(guide) and _conditions(self.hidden, space._in_steps, options, after)
        super().__init__(space, options, "guided" if conditions or any(guide) else "bootstrap")
        count = options.particles or (_PARTICLES if after is None else after.sizes["particle"])
        if after is not None and count != after.sizes["particle"]:
            raise ValueError(
                f"The earlier filter has {after.sizes['particle']:,} particles. Leave particles out."
            )
        if count > _MOST_PARTICLES:
            raise ValueError(f"At most {_MOST_PARTICLES:,} particles are possible, not {count:,}.")
        if options.resampling not in SCHEMES:
            raise ValueError(
                f"There is no resampling {options.resampling!r}. {choices(options.resampling, SCHEMES)}"
            )
        if not isinstance(options.threshold, numbers.Real) or not 0 <= options.threshold <= 1:
            raise ValueError(
                f"threshold is a share of the particles, from 0 to 1, not {options.threshold!r}."
            )
        seed = resolve_seed(options.rng)
        rule = options.resampling, float(options.threshold)
        self.settings = Settings(
            count, seed, self.runner, *rule, options.dt, options.scheme, guide, conditions, plan=options.plan
        )
        self.attrs |= {"particles": count, "seed": seed, "resampling": rule[0], "threshold": rule[1]}
        self._aims = not noisy(self.hidden.system.equations)
        self._names = [*space.hidden.variables, *self.hidden.system.equations.lets]

    def start(self, rows: Rows, *given: Any, **changes: Any) -> ParticleFilter:
        settings = replace(self.settings, **changes)
        if self._aims and can_aim(self.hidden, rows, settings):
            self._run = run = aimed_filter(self.hidden, rows, settings)
            self.attrs["threshold"] = settings.threshold * bool(noisy(self.hidden.system.equations))
        else:
            self._run = run = ParticleFilter(self.hidden, rows, settings, *given)
        planned = {} if run.plan is None else run.plan.settings
        self.attrs |= {"scheme" if name == "method" else name: value for name, value in planned.items()}
        return run

    def _steered_or_blind(self, answer: Callable[[], Found]) -> Found:
        """Steering misleads where the dynamics or the series bend strongly within a row."""
        own, waste = self.settings, np.inf
        with contextlib.suppress(SimulationError):  # It may lead where a formula fails, and no path goes.
            found, steered = answer(), self._run
            waste = summaries.waste(steered)
        if waste < _MOST_WASTE:
            return found
        self.settings = replace(own, conditions=False)
        blind = answer()
        if summaries.waste(self._run) < waste:
            self.attrs["method"] = "bootstrap"
            return blind
        self.settings, self._run = own, steered
        return found

    def _on_a_grid(self, rows: Rows) -> bool:
        """Whether one serves. The run then holds its terms, and particles from its last law."""
        if not grid.has_grid(self.hidden, rows):
            return False
        rough = lagging.smaller(self._run, moments=True).moments
        if (found := grid.solved(self.hidden, rows, rough[0, 0], rough[1, 0])) is None:
            return False
        last = {self._names[0]: found.draws(self.settings.particles)}
        self._run = ParticleFilter(self.hidden, rows, replace(self.settings, plan=self._run.plan), last)
        self._run.terms[:], self._run.ess[:], self._grid, self._lag = found.terms, np.inf, found, None
        self.attrs |= {"method": "grid", "cells": len(found.points)}
        return True

    def _enough(self, rows: Rows, answer: Callable[[], Found], work: float = _MOST_WORK) -> Found | None:
        """Unless the particles were given: aim their starts, add more, and try a grid, while there is doubt.

        None if a grid has the answer.
        """
        if self.options.method == "grid" and not rows.earlier:
            self.start(rows)
            if not self._on_a_grid(rows):
                raise ValueError(
                    "No grid serves: it needs one continuous variable, whose steps have a density and are "
                    "not tiny beside its range. Leave method out."
                )
            return None
        if self.options.particles is not None or rows.earlier:
            return answer()
        wanted = _PARTICLES_A_ROW * len(rows) * bool(unreached(self.hidden))
        count = first = min(max(wanted, _PARTICLES), _MOST_AT_FIRST)
        is_in_doubt = self.settings.conditions and not (self.space._in_steps or self.options.method)
        may_try_a_grid = not self.options.method
        while True:
            self.settings, self.attrs["particles"] = replace(self.settings, particles=count), count
            found = self._steered_or_blind(answer) if is_in_doubt else answer()
            run, is_in_doubt = self._run, False
            lost = np.flatnonzero(run.terms == -np.inf)
            if len(lost) and self.hidden.observations.rules_out(self.hidden.parameters, rows, lost[0]):
                return found
            if not self._aims and can_aim(self.hidden, rows, self.settings) and summaries.needs_aim(run):
                self._aims = True
                continue
            self._lag = lagging.lag_of(run)
            doubt, most = self.doubt(run.terms, rows), self._most_particles(rows, work)
            is_hopeless = count > first and summaries.fewest(run) < _HOPELESS
            growth = 10 if doubt else 4 if summaries.is_rough(run) else 0
            is_last = is_hopeless or most < 3 * count or not growth
            # More particles often mend a collapse, for less than a grid may cost. They hardly mend a lag.
            if may_try_a_grid and (self._lag or (doubt and is_last)):
                if self._on_a_grid(rows):
                    return None
                may_try_a_grid = False
            if is_last:
                return found
            count = int(min(growth * count, most))

    def _most_particles(self, rows: Rows, work: float) -> float:
        steps = self.attrs.get("steps") or _expected_jumps(self.hidden, rows)
        return min(work / max(steps or 0, len(rows)), _MOST_AT_FIRST if steps is None else _MOST_BY_DEFAULT)

    def doubt(self, terms: np.ndarray, rows: Rows) -> str | None:
        impossible = self.hidden.observations.impossible(terms, rows, by_particles=True)
        return impossible or summaries.doubt(self._run) or self._lag

    def _gridded(self, rows: Rows, levels: np.ndarray, smoothed: bool) -> summaries.Summary:
        assert self._grid is not None
        return grid.summary(self.hidden, rows, self._grid.points, self._grid.laws[int(smoothed)], levels)

    def _labelled(self, summary: summaries.Summary, series: tuple[str, ...] = ()) -> Variables:
        quantities = self._run.stages.quantities
        places = [*map(quantities.index, self._names), *range(len(quantities), len(summary.means))]
        return labelled(apart(self._names, series), *summary.of(places))

    def terms(self, rows: Rows) -> np.ndarray:
        self._enough(rows, lambda: self.start(rows, moments=False).run())
        return self._run.terms

    def filter(self, rows: Rows, levels: np.ndarray, after: xr.Dataset | None) -> Answer:
        given: tuple[Any, ...] = ()
        if after is not None:
            carried = self.hidden.system.equations.variables
            given = {name: after[f"{name}_particles"].values for name in carried}, after["log_weight"].values
        found = self._enough(rows, lambda: summaries.filtered(self.start(rows, *given), levels))
        summary, run = found or self._gridded(rows, levels, smoothed=False), self._run
        variables = self._labelled(summary) | {"ess": ("time", run.ess)}
        last = {f"{name}_particles": values for name, values in run.particles.items()}
        last |= {"weight": run.weights, "log_weight": run.swarm.log_weights}
        return run.terms, variables | {name: ("particle", values) for name, values in last.items()}

    def smooth(self, rows: Rows, levels: np.ndarray) -> Answer:
        found = self._enough(
            rows, lambda: summaries.smoothed(self.start(rows, moments=False), levels), _MOST_KEPT
        )
        if self._grid is not None:
            found = "grid", self._gridded(rows, levels, smoothed=True)
        if found is None:
            raise ValueError(self.doubt(self._run.terms, rows))
        self.attrs["smoother"], summary = found
        return self._run.terms, self._labelled(summary) | {"ess": ("time", self._run.ess)}

    def forecast(self, rows: Rows, future: Rows, wanted: np.ndarray, levels: np.ndarray) -> Answer:
        terms = self.terms(rows)
        self.hidden.observations.require_possible(terms, rows, by_particles=True)
        summary = summaries.forecast(self._run, future, wanted, levels)
        return terms, self._labelled(summary, self.space.observed)


class ChainParticleSolver(ParticleSolver):
    """Writes the chain as a process, with a let value for the chance of each state."""

    def __init__(self, space: StateSpace, options: Options, after: xr.Dataset | None) -> None:
        chain, self._states = space.hidden, space.hidden.states
        if len(self._states) > _MOST_CHAIN_STATES:
            raise ValueError(
                f"Particles serve chains of up to {_MOST_CHAIN_STATES} states. Leave method out."
            )
        start, leap = {"state": ergode.Categorical(chain.start.values)}, "Categorical(_moves[state])"
        let = {f"_in_{at}": f"1.0*(state == {at})" for at in range(len(self._states))}
        moves = (chain if space._in_steps else chain.jump_chain()).matrix
        params = {"_moves": moves if isinstance(moves, np.ndarray) else moves.toarray()}
        process: Any
        if space._in_steps:
            process = ergode.DiscreteProcess(start, {"state": leap}, params, let)
        else:
            jumps = [Jump("_exits[state]", {"state": f"{leap} - state"})]
            process = ergode.Process(
                start, params | {"_exits": -chain.entries.diagonal()}, jumps=jumps, let=let
            )
        super().__init__(StateSpace(process, *space.__reduce__()[1][1:]), options, after)
        self.axes["state"] = self._states

    def _gathered(self, terms: np.ndarray, variables: Variables) -> Answer:
        chances = np.column_stack([variables[f"_in_{at}_mean"][1] for at in range(len(self._states))])
        kept = {name: each for name, each in variables.items() if not name.startswith("_in_")}
        return terms, kept | {"probability": (("time", "state"), chances)}

    def filter(self, rows: Rows, levels: np.ndarray, after: xr.Dataset | None) -> Answer:
        return self._gathered(*super().filter(rows, levels, after))

    def smooth(self, rows: Rows, levels: np.ndarray) -> Answer:
        return self._gathered(*super().smooth(rows, levels))

    def forecast(self, rows: Rows, future: Rows, wanted: np.ndarray, levels: np.ndarray) -> Answer:
        return self._gathered(*super().forecast(rows, future, wanted, levels))
