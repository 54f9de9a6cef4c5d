"""Answer a state-space model's questions with particles."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ergode.api.chain import MarkovChain
from ergode.api.chain_base import Chain
from ergode.api.discrete import DiscreteProcess
from ergode.api.process import Process
from ergode.api.state_space import StateSpace
from ergode.api.state_space_solvers import Answer, Options, Solver, Variables, apart, summaries
from ergode.chains.matrices import as_dense
from ergode.distributions import Categorical
from ergode.engine.generator import resolve_seed
from ergode.errors import ModelError, choices
from ergode.filtering.observations import Rows, seen
from ergode.filtering.particles import Hidden, ParticleFilter, Settings
from ergode.filtering.quantiles import quantiles_by_row, weighted_quantiles
from ergode.filtering.resampling import SCHEMES
from ergode.filtering.smoothing import smoother
from ergode.formulas.discrete import DiscreteEquations
from ergode.formulas.examples import has_draws
from ergode.formulas.parts import Jump, named
from ergode.formulas.scope import Scope, Term

PARTICLES = 10_000
_MOST_PARTICLES = 2**31 - 1
_MOST_CHAIN_STATES = 200
# Weights have collapsed if fewer than this many particles count, and they are under a tenth of all.
_FEWEST_EFFECTIVE = 10
# The same for the different values of a variable without noise, whose errors no later row mends.
_FEWEST_VALUES = 30


def _guide(
    space: StateSpace, proposal: Mapping[str, Any] | None, label: str, starting: bool
) -> dict[str, Term]:
    formulas, known = named(proposal, label), space._observations.scope
    if not formulas:
        return {}
    if not isinstance(space.hidden, DiscreteProcess):
        raise ValueError("A proposal needs a DiscreteProcess, whose steps have densities. Leave it out.")
    for name in formulas.keys() - space.hidden.variables:
        raise ModelError(
            f"The {label} names {name!r}, which is not a variable. {choices(name, space.hidden.variables)}"
        )
    hidden = {*space.hidden.variables, *known.lets} if starting else set()
    usable = {name: value for name, value in known.values.items() if name not in hidden}
    scope = Scope({name: seen(name) for name in space.observed} | usable, known.examples, known.whole)
    return {
        name: scope.scalar(each, f"the {label} of {name!r}", random=True) for name, each in formulas.items()
    }


class ParticleSolver(Solver):
    settings: Settings
    hidden: Hidden
    ess: np.ndarray
    _names: list[str]
    _first_run: ParticleFilter
    _under = (
        "for every particle, so the log-likelihood is -inf. Check the row and the parameters; "
        "if the row is only unlikely, use more particles."
    )

    def __init__(self, space: StateSpace, options: Options, after: xr.Dataset | None = None) -> None:
        guide = (
            _guide(space, options.start_proposal, "start_proposal", starting=True),
            _guide(space, options.proposal, "proposal", starting=False),
        )
        super().__init__(space, options, "guided" if any(guide) else "bootstrap")
        count = options.particles or (PARTICLES if after is None else after.sizes["particle"])
        if after is not None and count != after.sizes["particle"]:
            raise ValueError(
                f"The earlier filter has {after.sizes['particle']:,} particles. Leave particles out."
            )
        if count > _MOST_PARTICLES:
            raise ValueError(f"At most {_MOST_PARTICLES:,} particles or paths are possible, not {count:,}.")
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
        self.settings = Settings(count, seed, self.runner, *rule, options.dt, options.scheme, guide)
        self.hidden = Hidden(space.hidden._system, space._observations, space._parameters, space.reset)
        self.attrs |= {"particles": count, "seed": seed, "resampling": rule[0], "threshold": rule[1]}
        self._names = [*space.hidden.variables, *self.hidden.system.equations.lets]
        self.ess = np.empty(0)

    def start(self, rows: Rows, *given: Any, **changes: Any) -> ParticleFilter:
        run = ParticleFilter(self.hidden, rows, replace(self.settings, **changes), *given)
        if not len(self.ess):
            self.ess, self._first_run = run.ess, run
            planned = {} if run.plan is None else run.plan.settings
            self.attrs |= {"scheme" if name == "method" else name: value for name, value in planned.items()}
        return run

    def _places(self, run: ParticleFilter) -> list[int]:
        return [run.stages.quantities.index(name) for name in self._names]

    def doubt(self, terms: np.ndarray, rows: Rows) -> str | None:
        few = self.ess < min(_FEWEST_EFFECTIVE, self.settings.particles / 10)
        if not np.isfinite(terms[-1]):
            return super().doubt(terms, rows)
        if not few.any():
            return self._depletion()
        row, others = int(self.ess.argmin()), int(few.sum()) - 1
        return (
            f"The weights collapsed in {rows.name(row)}{f' and {others} more' * (others > 0)}: of "
            f"{self.settings.particles:,} particles, effectively {self.ess[row]:.1f} are left, so the "
            "result is unreliable. Check the row and the parameters, or use more particles or a proposal."
        )

    def _depletion(self) -> str | None:
        """Resampling only copies values, which `ess` cannot see, so a variable without noise runs out."""
        run = self._first_run
        for name in _random_only_at_first(self.hidden):
            weights = np.exp(run.swarm.log_weights - run.swarm.log_weights.max())
            shares = np.bincount(np.unique(run.particles[name], return_inverse=True)[1], weights)
            left = shares.sum() ** 2 / np.square(shares).sum()
            if left < min(_FEWEST_VALUES, self.settings.particles / 10):
                return (
                    f"Effectively {left:.1f} different values of {name!r} are left among "
                    f"{self.settings.particles:,} particles, so the result is unreliable: it has no noise to "
                    "renew them. Use more particles, or make it a parameter and fit it with priors=."
                )
        return None

    def terms(self, rows: Rows) -> np.ndarray:
        return self.start(rows).run().terms

    def filter(self, rows: Rows, levels: np.ndarray, after: xr.Dataset | None) -> Answer:
        if after is None:
            run = self.start(rows)
        else:
            given = {
                name: after[f"{name}_particles"].values for name in self.hidden.system.equations.variables
            }
            run = self.start(rows, given, after["log_weight"].values)
        places = self._places(run)
        quantiles = np.full((len(places), len(rows), len(levels)), np.nan)
        for first, values, log_weights in run.batches() if len(levels) else ():
            quantiles[:, first : first + len(values)] = quantiles_by_row(
                values, log_weights, levels, self.runner
            )[places]
        if not len(levels):
            run.run()
        variables = summaries(self._names, run.moments[0, places], run.moments[1, places], quantiles) | {
            "ess": ("time", run.ess)
        }
        variables |= {f"{name}_particles": ("particle", values) for name, values in run.particles.items()}
        with np.errstate(invalid="ignore"):
            weights = np.exp(run.swarm.log_weights - run.swarm.log_weights.max())
        variables |= {
            "weight": ("particle", weights / weights.sum()),
            "log_weight": ("particle", run.swarm.log_weights),
        }
        return run.terms, variables

    def smooth(self, rows: Rows, levels: np.ndarray) -> Answer:
        run = self.start(rows)
        record, places = run.run(keep=True), self._places(run)
        self.require_possible(run.terms, rows)
        self.attrs["smoother"], weightings = smoother(run, record)
        moments, self.ess = np.empty(run.moments.shape), np.empty(len(rows))
        quantiles = np.empty((len(run.stages.quantities), len(rows), len(levels)))
        for row, weights in zip(range(len(rows) - 1, -1, -1), weightings, strict=True):
            moments[..., row], self.ess[row] = (
                _moments(record.values[row], weights),
                1 / np.square(weights).sum(),
            )
            if len(levels):
                quantiles[:, row] = weighted_quantiles(record.values[row], weights, levels)
        variables = summaries(self._names, moments[0, places], moments[1, places], quantiles[places])
        return run.terms, variables | {"ess": ("time", self.ess)}

    def forecast(self, rows: Rows, future: Rows, wanted: np.ndarray, levels: np.ndarray) -> Answer:
        run, hidden, parts = self.start(rows), self.hidden, []
        self.require_possible(run.run().terms, rows)
        ahead = self.start(future, run.particles, run.swarm.log_weights, threshold=1.0, guide=({}, {}))
        for first, values, log_weights in ahead.batches():
            here = wanted[(wanted >= first) & (wanted < first + len(values))]
            values, log_weights = values[here - first], log_weights[here - first]
            drawn = hidden.observations.draw(
                hidden.parameters, future, ahead.stages.quantities, values, self.settings.seed, here
            )
            both = np.concatenate([values[:, self._places(ahead)], drawn], axis=1)
            parts.append(
                (
                    both.mean(axis=2).T,
                    both.std(axis=2).T,
                    quantiles_by_row(both, log_weights, levels, self.runner),
                )
            )
        found = (np.concatenate(each, axis=1) for each in zip(*parts, strict=True))
        return run.terms, summaries(apart(self._names, self.space.observed), *found)


def _random_only_at_first(hidden: Hidden) -> list[str]:
    """The continuous variables with a random start, and no randomness of their own after it."""
    system, equations = hidden.system, hidden.system.equations
    stepped = isinstance(equations, DiscreteEquations)
    renewed = {name for name, term in equations.updates if not stepped or has_draws([term.expression])}
    others = {*renewed, *equations.noise.factors, *system.start, *system.discrete, *hidden.reset}
    return [name for name in equations.names if name not in others]


def _moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # einsum keeps to one thread, so its sums do not depend on how many there are.
    means = np.einsum("qp,p->q", values, weights)
    return means, np.sqrt(np.einsum("qp,p->q", (values - means[:, None]) ** 2, weights))


class ChainParticleSolver(ParticleSolver):
    """Writes the chain as a process, with a let value for the chance of each state."""

    def __init__(self, space: StateSpace, options: Options, after: xr.Dataset | None) -> None:
        chain, self._states = space.hidden, space.hidden.states
        if len(self._states) > _MOST_CHAIN_STATES:
            raise ValueError(
                f"Particles serve chains of up to {_MOST_CHAIN_STATES} states. Leave method out."
            )
        start, let = (
            {"state": Categorical(chain._start)},
            {f"_in_{at}": f"1.0*(state == {at})" for at in range(len(self._states))},
        )
        process: DiscreteProcess | Process
        if isinstance(chain, MarkovChain):
            process = DiscreteProcess(
                start, {"state": "Categorical(_moves[state])"}, {"_moves": as_dense(chain.matrix)}, let
            )
        else:
            params = {"_moves": as_dense(chain.jump_chain().matrix), "_exits": chain._exit_rates()}
            process = Process(
                start,
                params,
                jumps=[Jump("_exits[state]", {"state": "Categorical(_moves[state]) - state"})],
                let=let,
            )
        super().__init__(StateSpace(process, *space.__reduce__()[1][1:]), options, after)

    def coordinates(self, levels: np.ndarray) -> dict[str, Any]:
        return super().coordinates(levels) | {"state": self._states}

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


def particle_solver(space: StateSpace, options: Options, after: xr.Dataset | None) -> ParticleSolver:
    return (ChainParticleSolver if isinstance(space.hidden, Chain) else ParticleSolver)(space, options, after)


def hidden_paths(
    space: StateSpace, rows: Rows, options: Options
) -> tuple[list[str], np.ndarray, dict[str, Any]]:
    """Names, values `(time, name, path)` and attributes. These are particles that meet no data."""
    solver = ParticleSolver(space, options)
    run = solver.start(rows, threshold=0.0)
    states = run.run(keep=True, weighted=False).values
    attrs: dict[str, Any] = {"method": "iteration"} if run.plan is None else run.plan.settings
    return (
        run.stages.quantities,
        states,
        attrs | {"paths": solver.settings.particles, "seed": solver.settings.seed},
    )
