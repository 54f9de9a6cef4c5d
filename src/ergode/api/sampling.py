"""`sample`: draws from a log density."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xarray as xr

from ergode.api import sampling_inputs as inputs
from ergode.api import sampling_results as results
from ergode.checks import whole_number
from ergode.distributions import Distribution
from ergode.engine import lazy
from ergode.engine.expression import Expression, cast, where
from ergode.engine.generator import Seed
from ergode.errors import ModelError, choices, warn
from ergode.formulas.cloning import RANDOM_REMEDY
from ergode.formulas.scope import tier_of
from ergode.mcmc import methods, smc, sweeps, updates
from ergode.mcmc.frame import Entries
from ergode.mcmc.hopping import HoppingChains
from ergode.mcmc.methods import Plan
from ergode.mcmc.model import Model, entries_of
from ergode.mcmc.noisy import NoisyFunction
from ergode.mcmc.target import Density

_LABEL = "the log density"


def sample(
    log_density: Any,
    start: Any,
    *,
    data: Any = None,
    bounds: Mapping[str, Any] | None = None,
    let: Mapping[str, Any] | None = None,
    method: str | None = None,
    draws: int | None = None,
    warmup: int | None = None,
    chains: int | None = None,
    thin: int | None = None,
    rng: Seed = None,
    prior: Mapping[str, Distribution] | None = None,
    discrete: Collection[str] = (),
    proposal: Mapping[str, Any] | None = None,
    gradient: Mapping[str, Any] | None = None,
    noisy: bool = False,
    threads: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
) -> xr.DataTree:
    """Draw from the law whose log density, up to a constant, is the formula `log_density`.

    Args:
        start: The first value of each unknown by name, a number or an array. A list gives each chain its own.
            An earlier result continues that run, and `draws` more are added to it.
        data: Numbers and arrays that formulas take by name.
        bounds: `(low, high)` by name, with None for no bound. The Jacobian is added for you.
        let: Named intermediate values, which the result also holds unless they are long.
        method: "metropolis", "jumping", "slice", "nuts", "tempering" or "smc". Left out, it is Metropolis,
            with jumps if scouts find separate modes; or NUTS given a gradient, or for over 50 unknowns
            and a density that can be differentiated.
        draws: For each chain, after warm-up. Left out, the run goes on until every R-hat is under 1.01
            and every effective size is over 2,000, or until a budget ends.
        warmup: Sweeps for tuning. Left out, as many as it takes.
        thin: Steps for each draw. Left out, enough that neighbouring draws are only mildly correlated.
        prior: Distributions by name, whose log densities are added and whose supports are the default bounds.
            "smc" needs one for every unknown.
        discrete: The unknowns that are whole numbers. Their bounds include both ends.
        proposal: For Metropolis-Hastings: each unknown's proposal, as a formula that gives a distribution.
        gradient: For "nuts": the derivative by each unknown, needed only if the density cannot be traced.
        noisy: The function gives the logarithm of an unbiased random estimate. It is called once for each
            proposal. An argument named `rng` implies this, and receives a seeded NumPy Generator.
        threads, executor: Where the chains run. Neither changes the result.

    Returns:
        A tree with the groups `posterior` and `sample_stats`, over `chain` and `draw`, which ArviZ opens.
        An `AccuracyWarning` says if the chains have not converged.
    """
    starts = inputs.starts_of(start)
    plan = inputs.plan_of(starts, chains, warmup, thin, rng, threads, progress, executor)
    draws = None if draws is None else whole_number(draws, "draws")
    noisy = noisy or _takes_a_generator(log_density)
    automatic = method is None
    if method is None:
        method = _default_method(start, gradient)
    _check_method(method, noisy, proposal, gradient)
    prior = _checked_prior(prior or {}, starts, method)
    if prior:
        bounds = {**{name: law.support() for name, law in prior.items()}, **(bounds or {})}
    discrete = {*([discrete] if isinstance(discrete, str) else discrete)}
    discrete |= {name for name, law in prior.items() if law.is_whole}

    def build(whole: Collection[str]) -> Model:
        return inputs.model_of(starts, bounds, whole, data, let)

    def density_of(model: Model) -> Density:
        return _density(model, log_density, prior, method, noisy, gradient)

    if proposal is not None:
        model, steps = inputs.with_whole_unknowns(
            build,
            lambda model: [updates.hastings(model, density_of(model), proposal, list(starts))],
            discrete,
            starts,
        )
        return results.run_sweeps(
            model, sweeps.Sweeps(model.layout, tuple(steps)), start, "hastings", draws, plan
        )
    density = density_of(model := build(discrete))
    if method == "smc":
        return _by_particles(model, density, prior, start, draws, plan)
    if results.is_result(start):
        running = methods.unplaced_chains(model, density, plan)
        running.state = np.zeros((running.sampler.rows, 1))
        methods.switch(running, method)
        earlier = results.restore(running, start, method)
        methods.require_same_density(running, density)
        if "frames" in running.settings:
            running = HoppingChains(**vars(running))
        return results.finish(running, draws, start.attrs, earlier)
    warm = methods.warm_up(methods.started_chains(model, density, plan), method, plan, automatic)
    attrs = {"method": warm.method, "warmup": warm.sweeps, "thin": plan.thin or warm.needed}
    return results.finish(warm.chains, draws, attrs, may_thin=plan.thin is None)


def _default_method(start: Any, gradient: Any) -> str:
    if results.is_result(start) and start.attrs.get("method") in methods.SAMPLERS:
        return start.attrs["method"]
    return "metropolis" if gradient is None else "nuts"


def _takes_a_generator(function: Any) -> bool:
    return inspect.isfunction(function) and "rng" in inspect.signature(function).parameters


def _check_method(method: str, noisy: bool, proposal: Any, gradient: Any) -> None:
    if method not in (known := [*methods.SAMPLERS, "smc"]):
        raise ValueError(f"The method {method!r} is unknown. {choices(method, known)}")
    if method != "metropolis" and (noisy or proposal is not None):
        raise ValueError(f"{'A noisy log density' if noisy else 'A proposal'} needs method='metropolis'.")
    if noisy and proposal is not None:
        raise ValueError("A noisy log density uses the adaptive proposal. Leave proposal out.")
    if gradient is not None and method != "nuts":
        raise ValueError("Only method='nuts' uses a gradient.")


def _checked_prior(prior: Any, starts: inputs.Starts, method: str) -> Mapping[str, Distribution]:
    if not isinstance(prior, Mapping) or not all(isinstance(law, Distribution) for law in prior.values()):
        raise ModelError("prior must map names to distributions, as in {'rate': eg.Exponential(1)}.")
    inputs.require_known(prior, starts, "prior")
    if method == "smc" and (missing := [name for name in starts if name not in prior]):
        raise ModelError(
            f"method='smc' starts from the prior, and {missing[0]!r} has none. Pass the log-likelihood alone "
            f"as the log density, with prior={{{missing[0]!r}: eg.Normal(0, 10), ...}}."
        )
    return prior


def _density(
    model: Model, formula: Any, prior: Mapping[str, Distribution], method: str, noisy: bool, gradient: Any
) -> Density:
    with lazy.looping():
        terms = [cast(np.sum(law.logpdf(model.scope.values[name]))) for name, law in prior.items()]
    log_prior: Expression | None = sum(terms[1:], terms[0]) if terms else None
    if noisy:
        return Density(_LABEL, cast(0.0), log_prior, NoisyFunction(formula, model.layout, model.data))
    try:
        value = model.number(formula, _LABEL)
    except ModelError as error:
        remedy = "If it is the logarithm of an unbiased estimate, pass noisy=True."
        raise ModelError(str(error).replace(RANDOM_REMEDY, remedy)) from None
    if method == "smc":
        return Density(_LABEL, value, log_prior)
    if log_prior is not None:
        if gradient is not None:
            raise ValueError("With a gradient of your own, write the prior into the log density too.")
        value = where(log_prior > -np.inf, value + log_prior, -np.inf)
    return Density(_LABEL, value, gradient=_gradient(model, value, gradient) if method == "nuts" else ())


def _gradient(model: Model, value: Expression, gradient: Any) -> tuple[Entries, ...]:
    if any(unknown.whole for unknown in model.layout):
        raise ValueError("NUTS cannot move discrete unknowns. Use the default method, or eg.gibbs.")
    if gradient is None and tier_of([value]) == "lanes":
        return ()
    names = [unknown.name for unknown in model.layout]
    if not isinstance(gradient, Mapping) and gradient is not None and len(names) == 1:
        gradient = {names[0]: gradient}
    if not isinstance(gradient, Mapping) or set(gradient) != set(names):
        cause = (
            "The log density cannot be traced and differentiated, so NUTS needs"
            if gradient is None
            else "Give"
        )
        raise ModelError(
            f"{cause} gradient={{name: formula}}, with the derivative by each of {', '.join(names)}."
        )
    found = []
    for unknown in model.layout:
        term = model.read(gradient[unknown.name], f"the derivative by {unknown.name!r}")
        if np.shape(term.value) != unknown.shape:
            raise ModelError(
                f"The derivative by {unknown.name!r} has the shape {np.shape(term.value)}, "
                f"not {unknown.shape}."
            )
        found.append(entries_of([term.value], unknown.shape, term.failed))
    return tuple(found)


def _by_particles(
    model: Model,
    density: Density,
    prior: Mapping[str, Distribution],
    start: Any,
    draws: int | None,
    plan: Plan,
) -> xr.DataTree:
    if results.is_result(start) or plan.warmup is not None or plan.thin is not None:
        raise ValueError(
            "method='smc' has no warm-up or thinning, and cannot be continued. Raise draws instead."
        )
    found = smc.sample(model, density, prior, draws or 2000, plan)
    if found.complaint:
        warn(f"The runs of SMC disagree: {found.complaint}. Raise draws.")
    results.check_resolution(found.chains, found.trace)
    attrs = {"method": "smc", "log_evidence": found.evidence, "log_evidence_stderr": found.error}
    return results.labelled(found.chains, found.trace, attrs)
