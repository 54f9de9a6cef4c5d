"""Start and warm up the chains of each method of `sample`."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ergode.engine.runner import Runner
from ergode.errors import ModelError
from ergode.mcmc import metropolis, stopping, warmup
from ergode.mcmc.driver import Chains, Trouble
from ergode.mcmc.metropolis import MetropolisSampler
from ergode.mcmc.model import Model
from ergode.mcmc.nuts import STEP_SIZE, NoUTurnSampler
from ergode.mcmc.slicing import SliceSampler
from ergode.mcmc.target import Density, Whitened
from ergode.mcmc.tempering import TemperingSampler
from ergode.mcmc.unknowns import shown, wholeness

SAMPLERS: dict[str, type[Whitened]] = {
    "metropolis": MetropolisSampler,
    "slice": SliceSampler,
    "nuts": NoUTurnSampler,
    "tempering": TemperingSampler,
}
DEFAULT_CHAINS = {"lanes": 16, "scalar": 8, "interpreter": 8, "noisy": 4}
# With more unknowns than this, following the gradient beats Metropolis even on a normal target.
_MOST_FOR_METROPOLIS = 50


@dataclass(frozen=True)
class Plan:
    """The keywords that say how chains run. None leaves the choice to the method."""

    chains: int | None
    warmup: int | None
    thin: int | None
    seed: int
    runner: Runner

    def starts(self, model: Model, tier: str) -> np.ndarray:
        given = model.starts.shape[1]
        return (
            model.starts.copy()
            if given > 1
            else model.starts.repeat(self.chains or DEFAULT_CHAINS[tier], axis=1)
        )


def unplaced_chains(model: Model, density: Density, plan: Plan) -> Chains:
    """Metropolis chains that have no state yet."""
    sampler = MetropolisSampler(model.layout, density)
    tier, cost = ("noisy", 0) if density.noisy else model.effort([density.value])
    cost += 200 + sampler.size * (60 + sampler.size // 2 * sampler.dense)
    return Chains(
        model, sampler, np.empty((0, 0)), sampler.first_settings(), plan.seed, plan.runner, tier, cost
    )


def started_chains(model: Model, density: Density, plan: Plan) -> Chains:
    """Metropolis chains at the user's start, which must be a possible point."""
    chains = unplaced_chains(model, density, plan)
    starts = plan.starts(model, chains.tier)
    warmup.place_chains(chains, starts)
    size = chains.sampler.size
    impossible = np.flatnonzero(~np.isfinite(chains.state[2 * size : 2 * size + 2].sum(axis=0)))
    if len(impossible) == chains.count or (len(impossible) and not density.noisy):
        refuse_start(chains, density, starts[:, impossible[0]])
    return chains


def refuse_start(chains: Chains, density: Density, point: np.ndarray) -> None:
    model, label = chains.model, density.label
    if not density.noisy and not model.evaluate(density.value, point) < np.inf:
        raise ModelError(f"The start is not valid. {chains.explain(Trouble(label), point)}")
    raise ModelError(
        f"The start is outside the support: {label} is not finite at {shown(model.layout, point)}. "
        "Start from a point that is possible."
    )


def require_same_density(chains: Chains, density: Density) -> None:
    """Restored chains carry their log densities, which another model would make wrong."""
    size = chains.sampler.size
    found = chains.model.evaluate(density.value, chains.state[:size, 0])
    if not density.noisy and not math.isclose(
        found, chains.state[2 * size + 1, 0], rel_tol=1e-8, abs_tol=1e-6
    ):
        raise ValueError(
            "To continue a run, pass the same log density and data as before. These give other values."
        )


def switch(chains: Chains, method: str) -> None:
    """Hand Metropolis chains to another method, keeping their places and coordinates."""
    first = chains.sampler
    assert isinstance(first, MetropolisSampler)
    sampler = chains.sampler = SAMPLERS[method](first.layout, first.density)
    places = chains.state[: first.after_place]
    if isinstance(sampler, TemperingSampler):
        chains.state, chains.settings["betas"] = sampler.first_state(places)
        chains.cost *= sampler.rungs
    elif isinstance(sampler, NoUTurnSampler):
        chains.state = np.concatenate([places, np.zeros((4, chains.count))])
        chains.state[first.after_place] = sampler.size**-0.25
        chains.cost *= 30
    elif isinstance(sampler, SliceSampler):
        chains.state = places
        chains.cost *= 8


def _suits_nuts(chains: Chains) -> bool:
    """Whether chains that know their scales have many unknowns, a gradient, and no wall nearby."""
    size = chains.sampler.size
    if size <= _MOST_FOR_METROPOLIS or chains.tier != "lanes" or wholeness(chains.sampler.layout).any():
        return False
    probe = replace(chains, state=chains.state.repeat(4, axis=1))
    probe.state[size : 2 * size] += np.random.default_rng(chains.seed).normal(0, 2, (size, probe.count))
    probe.advance(1, warming=True, single=1, still=1, strict=0)
    if not np.isfinite(probe.state[2 * size + 1]).all():
        return False
    probe = replace(chains, state=chains.state.copy())
    switch(probe, "nuts")
    probe.state[2 * size + 2 + STEP_SIZE] = 0.01  # So short that only a broken gradient can diverge.
    return probe.advance(1, warming=True, strict=0)[:, -1].mean() < 0.5


def warm_up(chains: Chains, method: str, plan: Plan, may_change: bool) -> tuple[str, int, int]:
    """Return the method, the sweeps that warm-up took, and the steps in each draw.

    A sweep is as many steps as there are unknowns, or one step of NUTS or on a noisy density.
    """
    sampler, exact = chains.sampler, plan.warmup is not None
    assert isinstance(sampler, MetropolisSampler)
    size, noisy = sampler.size, sampler.density.noisy is not None
    allowed = math.inf if plan.warmup is None else plan.warmup
    scaling = size if noisy else 1
    spent = warmup.find_scales(chains, allowed / 3 / scaling) * scaling
    method = "nuts" if may_change and _suits_nuts(chains) else method
    sweep = 1 if noisy or method == "nuts" else size
    # Pulls need the covariance to within about 1/size, or their errors add up to a rejection.
    exacting = method == "metropolis" and sampler.dense and not chains.in_python
    wanted = 600 + 2 * size * size if exacting else 100 + 10 * size if sampler.dense else 200
    if noisy:
        sampler.own(chains.state)[metropolis.SCALE + 1] = 1.0
    if method == "tempering" and allowed >= 30:
        spent += (
            warmup.settle(chains, 5 * size, min(allowed / 3, 100) * size, wanted, 0.15, True, True)[0] // size
        )
    switch(chains, method)
    limit = min(
        stopping.budget(chains) / 2, 2000 * sweep * (size + 25), 3000 if method == "nuts" else math.inf
    )
    most, rate = (allowed - spent) * sweep if exact else limit, 0.0 if noisy else 0.15
    first = {"nuts": 20, "tempering": 500 * size}.get(method, 20 + 4 * size)
    reserved = int(most // 8) if exact else 0
    steps, last = warmup.settle(
        chains, first, most - 2 * reserved, wanted, rate, method != "tempering", exact
    )
    last = (
        reserved if exact else math.ceil(max(last / 2, min(stopping.trivial_steps(chains) / 20, 50 * sweep)))
    )
    if method == "nuts" and not exact:  # Only its step size is left to tune.
        last = min(last, 30)
    needed, steps = warmup.polish(chains, last, max(wanted, 2000), rate) if last else 1.0, steps + 2 * last
    least = size if method == "slice" else 1
    longest = 1 if noisy or method == "nuts" else 30 + 5 * size
    return method, spent + steps // sweep, plan.thin or min(max(round(needed), least), longest)
