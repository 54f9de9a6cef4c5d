"""Fit a state-space model: by its exact likelihood, by iterated filtering, or by sampling its posterior."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ergode.api import state_space_rows as reading
from ergode.api.chain_base import unchecked
from ergode.api.fit import Fit
from ergode.api.state_space import StateSpace
from ergode.api.state_space_particles import ParticleSolver
from ergode.api.state_space_problem import Problem, Request
from ergode.api.state_space_solvers import Options, solver_for
from ergode.checks import whole_number
from ergode.distributions import Distribution
from ergode.engine.generator import resolve_seed
from ergode.engine.runner import Runner
from ergode.errors import SimulationError, choices, warn
from ergode.filtering.iterated import iterate
from ergode.fitting import noisy
from ergode.fitting.free import Free
from ergode.fitting.frequencies import angles_in, tuned
from ergode.fitting.likelihood import Function, estimates_table
from ergode.fitting.restarts import searched
from ergode.fitting.reversion import Reversion

_METHODS = ("exact", "em", "if2", "pmmh")
_PASSES, _PARTICLES = 30, 2000
# The sd of the estimated log-likelihood that the number of particles is raised to reach, within limits.
_NOISE_WANTED = {"if2": 0.5, "pmmh": 1.0}
_FEWEST_PARTICLES, _MOST_PARTICLES, _MOST_NOISE = 128, 50_000, 3.0
_REPEATS = 16
# For other starts of an exact fit: their number times the rows, times the square of the free values.
_WORK_OF_RESTARTS = 1e6
# A filter of fewer particles times rows spends its time in Python, where threads only hinder each other.
_STEPS_WORTH_A_THREAD = 100_000


class PosteriorFit(Fit):
    """The estimates are posterior means, and `posterior` has the draws as `sample` returns them."""

    posterior: xr.DataTree


def fit(space: StateSpace, data: Any, request: Request, options: Options) -> Fit:
    method = "if2" if request.method in ("bootstrap", "guided") else request.method
    if method is not None and method not in _METHODS:
        raise ValueError(f"There is no method {method!r}. {choices(method, _METHODS)}")
    if (method == "pmmh") != bool(request.priors) and method is not None:
        raise ValueError("method='pmmh' and priors={name: distribution} go together.")
    if not request.priors and any(value is not None for value in request.lengths.values()):
        raise ValueError("draws, warmup and chains are for sampling a posterior, which needs priors=.")
    if request.iterations is not None:
        request = replace(request, iterations=whole_number(request.iterations, "iterations"))
    rows = reading.data_rows(space, data, options.origin, options.time_unit)[0]
    options = replace(
        options, rng=resolve_seed(options.rng), method="exact" if method in ("exact", "em") else None
    )
    problem = Problem(space, rows, options)
    if not problem.observations:
        raise ValueError("The data hold nothing but gaps, so there is nothing to fit.")
    if method == "if2" and space._is_chain:
        raise ValueError(
            "A hidden chain has an exact likelihood, and needs no iterated filtering. Leave method out."
        )
    if method == "if2" or isinstance(solver_for(space, options), ParticleSolver):
        problem = replace(problem, options=replace(options, particles=options.particles or _PARTICLES))
        return (_sample if request.priors else _iterate)(problem, request, options.particles)
    problem = replace(problem, options=replace(options, particles=None))
    if space._is_chain and not request.priors:
        return _fit_chain(problem, request, alone=method == "em")
    problem.require_possible()
    if request.priors:
        return _sample(problem, request, None)
    if method == "em":
        raise ValueError(
            "EM is for a hidden chain. Leave method out, to maximise the exact likelihood directly."
        )
    free = _free(problem, request)

    def log_likelihood(vector: np.ndarray) -> float:
        return problem.log_likelihood(free.values(vector))

    effort = _WORK_OF_RESTARTS / len(rows) / len(free) ** 2
    free = _tuned(problem, log_likelihood, free)
    optimum, table = searched(log_likelihood, free, _reversion(problem), request.level, effort)
    attrs = {"method": "exact", "converged": optimum.announced().converged, "level": request.level}
    model = space.with_params(**optimum.values)
    return Fit(model, table, optimum.log_likelihood, len(free), problem.observations, attrs)


def _reversion(problem: Problem) -> Reversion:
    space = problem.space
    return Reversion(space.hidden._system.equations, space._parameters.at(0.0), problem.rows.times)


def _tuned(problem: Problem, function: Function, free: Free) -> Free:
    """With a better start for any frequency."""
    space, rows = problem.space, problem.rows
    terms = [
        *space._observations.terms.values(),
        *(term for _, term in space.hidden._system.equations.updates),
    ]
    if not (angles := angles_in([term.expression for term in terms], free)):
        return free
    carriers = {"t": rows.times} | {name: rows.columns[name] for name in space.covariates}
    series = [rows.columns[name] for name in space.observed]
    return tuned(function, free, angles, space._parameters.at(0.0), carriers, series)


def _fit_chain(problem: Problem, request: Request, alone: bool) -> Fit:
    from ergode.api.state_space_chain import chain_model
    from ergode.fitting.chain_layout import ChainProblem
    from ergode.fitting.hidden_chain import fit_chain

    space, chain, runner = (
        problem.space,
        problem.space.hidden,
        Runner(problem.options.threads, progress=False),
    )
    # The intervals are worked out when they are read, and by then the user's array may hold other data.
    rows = replace(problem.rows, columns={name: each.copy() for name, each in problem.rows.columns.items()})
    given = chain.states.tolist(), rows, runner, request.free, request.bounds or {}, problem.bounds
    found = fit_chain(ChainProblem(chain_model(space), *given), alone, request.iterations, request.level)
    hidden = unchecked(type(chain), found.model.matrix, chain.states, chain.start.values)
    model = space._with(hidden=hidden, _parameters=found.model.parameters)
    return Fit(
        model, found.table, found.log_likelihood, found.free_parameters, problem.observations, found.attrs
    )


def _free(problem: Problem, request: Request) -> Free:
    params = problem.space.params
    names = (
        [name for name in params if name not in problem.space._parameters.tables]
        if request.free is None
        else request.free
    )
    return Free(params, names, problem.bounds(Free(params, names, request.bounds).names, request.bounds))


def _settled(problem: Problem, values: Mapping[str, Any]) -> Problem:
    """The problem at these values, with its step chosen once and for all."""
    space = problem.space.with_params(**values)
    plan = ParticleSolver(space, problem.options).start(problem.rows).plan
    return Problem(space, problem.rows, replace(problem.options, plan=plan))


def _noise(estimates: np.ndarray) -> float:
    return float(estimates.std(ddof=1)) if np.isfinite(estimates).all() else np.inf


def _conclusion(problem: Problem, generator: np.random.Generator) -> tuple[float, dict[str, Any]]:
    """The log-likelihood of the problem's own model, and attributes that say how it was found."""
    if not problem.options.particles:
        return problem.log_likelihood({}), {}
    estimates = np.nan_to_num(problem.estimates([{}] * _REPEATS, generator), nan=-np.inf, neginf=-np.inf)
    if estimates.max() == -np.inf:
        problem.require_possible()
    if (noise := _noise(estimates)) > _MOST_NOISE:
        warn(
            f"The fit is unreliable: with {problem.options.particles:,} particles the log-likelihood has an "
            f"sd of {noise:.2g}. Use more, or check that the model can explain the data."
        )
    ratios = np.exp(estimates - estimates.max())
    attrs: dict[str, Any] = {"particles": problem.options.particles, "seed": problem.options.rng}
    attrs["log_likelihood_stderr"] = float(ratios.std(ddof=1) / ratios.mean() / _REPEATS**0.5)
    return float(estimates.max() + np.log(ratios.mean())), attrs


def _approached(
    problem: Problem, free: Free, request: Request, wanted: float | None
) -> tuple[Problem, dict[str, Any]]:
    """Values near the peak, by iterated filtering, and the problem there with enough particles."""
    # Off the whole numbers, so that a variable which these parameters change is not taken for a count.
    values = free.values(free.natural(free.unbounded(free.start) + 1e-9))
    limits = dict(zip(free.labels, zip(free.low, free.high, free.scale, strict=True), strict=True))
    solver = ParticleSolver(problem.space.with_params(**values), problem.options)
    ranges = {name: limits[name] for name in free.names if name in limits}
    try:
        values |= iterate(solver.hidden, problem.rows, solver.settings, ranges, request.iterations or _PASSES)
    except SimulationError as error:
        raise SimulationError(
            f"Iterated filtering broke down, perhaps for want of bounds=. {error}"
        ) from None
    problem = _settled(problem, values)
    if wanted is not None:
        noise = _noise(problem.estimates([{}] * _REPEATS, np.random.default_rng(problem.options.rng)))
        count = np.clip(_PARTICLES * (noise / wanted) ** 2, _FEWEST_PARTICLES, _MOST_PARTICLES)
        problem = replace(problem, options=replace(problem.options, particles=32 * math.ceil(count / 32)))
    if not np.isfinite(problem.estimates([{}] * 4, np.random.default_rng(problem.options.rng))).any():
        problem.require_possible()
    return problem, values


def _iterate(problem: Problem, request: Request, particles: int | None) -> Fit:
    free, generator = _free(problem, request), np.random.default_rng(problem.options.rng)
    problem, values = _approached(problem, free, request, None if particles else _NOISE_WANTED["if2"])
    start = np.concatenate([np.ravel(values[name]) for name in free.names])
    optimum = noisy.refine(
        lambda points: problem.estimates(list(map(free.values, points)), generator), free, start, generator
    ).announced()
    problem = replace(problem, space=problem.space.with_params(**optimum.values))
    log_likelihood, attrs = _conclusion(problem, generator)
    attrs |= {"method": "if2", "converged": optimum.converged, "level": request.level}
    table = _reversion(problem).allowed_for(optimum, request.level).table(request.level)
    return Fit(problem.space, table, log_likelihood, len(free), problem.observations, attrs)


def _sample(problem: Problem, request: Request, particles: int | None) -> Fit:
    from ergode.api.sampling import sample

    priors, generator = request.priors or {}, np.random.default_rng(problem.options.rng)
    free = Free(problem.space.params, list(priors) if request.free is None else request.free, request.bounds)
    for name in set(free.names) ^ set(priors):
        raise ValueError(
            f"Each free parameter needs a prior, and only those, but {name!r} is in just one of the two."
        )
    if not all(isinstance(law, Distribution) for law in priors.values()):
        raise ValueError("priors must map names to distributions, as in {'rate': eg.Exponential(1)}.")
    supports = {name: (np.max(law.support()[0]), np.min(law.support()[1])) for name, law in priors.items()}
    bounds = {name: ends for name, ends in supports.items() if np.isfinite(ends).any()} | dict(
        request.bounds or {}
    )
    start = free.values(Free(problem.space.params, free.names, bounds).start)
    if problem.options.particles:
        # Far from the peak a filter's estimate is so noisy that a chain would stick.
        free = _free(problem, replace(request, free=free.names, bounds=bounds))
        problem, start = _approached(problem, free, request, None if particles else _NOISE_WANTED["pmmh"])

    steps, runner = (problem.options.particles or 0) * len(problem.rows), Runner(problem.options.threads)
    is_shared = steps >= _STEPS_WORTH_A_THREAD or (steps > 0 and not problem.space._in_steps)

    def estimate(rng: np.random.Generator, **values: Any) -> float:
        return -np.inf if math.isnan(found := problem.attempt(values, rng=rng, threads=1)) else found

    settings = {"bounds": request.bounds, "prior": priors, "rng": problem.options.rng, **request.lengths}
    tree = sample(estimate, start, threads=runner.workers if is_shared else None, **settings)
    posterior = tree["posterior"].to_dataset()
    draws = np.hstack(
        [posterior[name].values.reshape(-1, math.prod(free.shapes[name])) for name in free.names]
    )
    low, high = np.quantile(draws, [(1 - request.level) / 2, (1 + request.level) / 2], axis=0)
    problem = replace(problem, space=problem.space.with_params(**free.values(draws.mean(axis=0))))
    log_likelihood, attrs = _conclusion(problem, generator)
    table = estimates_table(free.labels, draws.mean(axis=0), draws.std(axis=0, ddof=1), low, high)
    attrs |= {"method": "pmmh", "level": request.level}
    result = PosteriorFit(problem.space, table, log_likelihood, len(free), problem.observations, attrs)
    result.posterior = tree
    return result
