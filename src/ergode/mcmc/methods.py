"""Start and warm up the chains of each method of `sample`."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ergode.engine.runner import Runner
from ergode.errors import ModelError, warn
from ergode.mcmc import entrywise, hopping, jumping, labels, metropolis, scouting, shaping, stopping, warmup
from ergode.mcmc.curvature import stretching
from ergode.mcmc.driver import Chains, Trouble
from ergode.mcmc.jumping import JumpingSampler
from ergode.mcmc.metropolis import MetropolisSampler
from ergode.mcmc.model import Model
from ergode.mcmc.nuts import DEEPEST, FIRST_DEPTH, STEP_SIZE, NoUTurnSampler
from ergode.mcmc.slicing import SliceSampler
from ergode.mcmc.target import MOST_CORRELATED, Density, Whitened
from ergode.mcmc.tempering import TemperingSampler
from ergode.mcmc.unknowns import is_lattice, shown, wholeness

SAMPLERS: dict[str, type[Whitened]] = {
    "metropolis": MetropolisSampler,
    "slice": SliceSampler,
    "nuts": NoUTurnSampler,
    "tempering": TemperingSampler,
    "jumping": JumpingSampler,
}
DEFAULT_CHAINS = {"lanes": 16, "scalar": 8, "interpreter": 8, "noisy": 4}
# With more unknowns than this, following the gradient beats Metropolis even on a normal target.
_MOST_FOR_METROPOLIS = 50
# Fitting a frame costs the fourth power of the size. Up to this, jumps are worth having in any case.
_MOST_FOR_CHEAP_JUMPS = 6
# Beyond this, they take minutes to tune, and each of a few modes gets a plain warm-up instead.
_MOST_FOR_JUMPS, _MOST_WARM_UPS = 100, 8
# A shorter warm-up does not even find the scales on which scouts set out.
_FEWEST_SWEEPS_TO_SCOUT = 30
_FEW_WHOLE, _BRIEF = 4, 0.01
# A draw that needs this many steps more than a sweep is slow.
_SLOW = 15
# The variance of the log density, for each unknown: 1/2 for a normal law, at most 1 for a log-concave one.
_UNEVEN, _GLIMPSES = 0.85, 16
# Of the modes that tempering is trusted with, in steps of 2.4 standard deviations.
_WIDEST_SPAN = 100
_RATE, _NUTS_RATE = 0.15, 0.6
_TOO_MANY_MODES = (
    "The target has over {} separate modes, and the draws cover only {}. "
    "If they are copies, as an angle's are, keep one with bounds. Otherwise try method='tempering' or 'smc'."
)
_ANOTHER_MODE = (
    "The target has another mode that may matter, at {}, and so unlike this one that chains cannot jump "
    "between them. The draws do not weigh the two. To sample either alone, start in it with method={!r}."
)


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
        chains.state = np.concatenate([places, np.zeros((sampler.rows - len(places), chains.count))])
        chains.settings = chains.settings | stretching(np.empty(0), np.empty(0)) | {"deepest": DEEPEST}
        chains.state[first.after_place] = sampler.size**-0.25
        chains.cost *= 30
    elif isinstance(sampler, SliceSampler):
        chains.state = places
        chains.cost *= 8


def _suits_nuts(chains: Chains) -> bool:
    """Whether the chains have many unknowns, a gradient, and no wall nearby."""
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
    return probe.advance(1, warming=True, strict=0, deepest=1)[:, -1].mean() < 0.5


def _may_scout(chains: Chains, sweeps: float) -> bool:
    """Among many whole numbers, or under noise, valleys are everywhere and mean nothing."""
    is_smooth = chains.tier != "noisy" and wholeness(chains.sampler.layout).sum() <= _FEW_WHOLE
    return is_smooth and sweeps >= _FEWEST_SWEEPS_TO_SCOUT


def _needs_tempering(chains: Chains, sweeps: float) -> bool:
    """For a target on many bounded whole numbers, whose modes no frames can describe."""
    may_look = chains.tier in ("lanes", "scalar") and sweeps >= _FEWEST_SWEEPS_TO_SCOUT
    return is_lattice(chains.sampler.layout) and may_look and scouting.trap_chains(chains)


class Warm(NamedTuple):
    """`sweeps` is the length of warm-up, and `needed` the steps that a draw needs."""

    chains: Chains
    method: str
    sweeps: int
    needed: int


def warm_up(chains: Chains, method: str, plan: Plan, may_change: bool) -> Warm:
    """A sweep is as many steps as there are unknowns, or one step of NUTS or on a noisy density."""
    size, allowed = chains.sampler.size, math.inf if plan.warmup is None else plan.warmup
    # Finding each scale in turn costs the square of the size. NUTS finds them together, if it can start.
    if size > MOST_CORRELATED and (may_change or method == "nuts") and _suits_nuts(chains):
        method, spent = "nuts", 0
    else:
        scaling = size if chains.tier == "noisy" else 1
        spent = warmup.find_scales(chains, allowed / 3 / scaling) * scaling
    if may_change and not _may_scout(chains, allowed) and _needs_tempering(chains, allowed):
        return _in_one_frame(chains, "tempering", plan, spent)
    if not may_change or plan.warmup is not None or chains.in_python:
        return _after_scouting(chains, method, plan, spent, may_change)
    scaled = _copy(chains)
    if wholeness(chains.sampler.layout).sum() > _FEW_WHOLE:
        # Joint steps over many labels or indicators either settle soon, or take minutes not to.
        brief = _in_one_frame(_copy(chains), method, plan, spent, _BRIEF)
        return _if_quick(brief, scaled) or _in_one_frame(chains, method, plan, spent)
    warm = _after_scouting(chains, method, plan, spent, may_change)
    if warm.method == "metropolis" and size <= _MOST_FOR_METROPOLIS and _fits_badly(warm):
        framed = _among_modes(_copy(scaled), _home_of(warm.chains, scaled), plan, spent)
        warm = framed if framed.chains.settings["modes"] > 1 and framed.needed <= warm.needed else warm
    return _if_quick(warm, scaled) or warm


def _fits_badly(warm: Warm) -> bool:
    """Whether one frame is too few, as in a funnel whose neck no scout happened to enter."""
    probe, size, levels = _copy(warm.chains), warm.chains.sampler.size, []
    if warm.needed > _SLOW + size or size <= _MOST_FOR_CHEAP_JUMPS:
        return warm.needed > _SLOW + size
    for _ in range(_GLIMPSES):
        probe.advance(1, 2 * warm.needed, warming=True, strict=0)
        levels.append(scouting.levels(probe, probe.state))
    return bool(np.var(levels) > _UNEVEN * size)


def _home_of(warm: Chains, scaled: Chains) -> np.ndarray:
    """As a scout of the `scaled` chains, which may have been in a mode that warm-up has left."""
    return scouting.placed(scaled, scouting.home_of(scaled), warm.state[: warm.sampler.size, :1])


def _if_quick(warm: Warm, scaled: Chains) -> Warm | None:
    """These chains if they mix well, or else entrywise ones if they do better."""
    is_joint = warm.method in ("metropolis", "jumping") and not isinstance(warm.chains, hopping.HoppingChains)
    if not is_joint or warm.needed < _longest_draw(scaled.sampler.size):
        return warm
    won = entrywise.winner_over(warm.chains, scaled)
    return None if won is None else Warm(won[0], "metropolis", warm.sweeps, won[1])


def _after_scouting(chains: Chains, method: str, plan: Plan, spent: int, may_change: bool) -> Warm:
    size, allowed = chains.sampler.size, math.inf if plan.warmup is None else plan.warmup
    scouts, rivals = may_change and _may_scout(chains, allowed), None
    # Gradients make far cheaper scouts, so the others are sent only if these find something.
    if scouts and not chains.in_python and (method == "nuts" or _suits_nuts(chains)):
        found = _in_each_mode(chains, plan, spent)
        if len(found) == 1 or size > _MOST_FOR_JUMPS:
            return _hopping(found)
        rivals = np.hstack([each.chains.state[:size, :1] for each in found])
    if method == "jumping" or (scouts and method == "metropolis") or rivals is not None:
        modes, method = scouting.find_modes(chains, rivals), "metropolis" if method == "jumping" else method
        if rivals is not None and (modes is None or modes.shape[1] < 2):
            return _hopping(found)
        if modes is not None:
            return _given_modes(chains, modes, plan, spent, may_change)
    return _in_one_frame(chains, "nuts" if may_change and _suits_nuts(chains) else method, plan, spent)


def _given_modes(chains: Chains, modes: np.ndarray, plan: Plan, spent: int, may_change: bool) -> Warm:
    """From Metropolis chains, and a scout's state in each mode."""
    size, allowed = chains.sampler.size, math.inf if plan.warmup is None else plan.warmup
    if may_change:
        modes = labels.one_labelling(chains, modes)
        if warm := _without_jumps(chains, modes, plan, spent):
            return warm
    if size <= _MOST_FOR_METROPOLIS and modes.shape[1] > scouting.MOST_MODES:
        if scouting.lie_on_a_ridge(chains, modes):  # Half of the frames are left for the other stretches.
            modes = modes[:, : scouting.MOST_MODES // 2]
        elif may_change and _suit_tempering(chains, modes):
            return _in_one_frame(_at(chains, modes[:, 0]), "tempering", plan, spent)
    if modes.shape[1] > (most := scouting.MOST_MODES if size <= _MOST_FOR_JUMPS else _MOST_WARM_UPS):
        warn(_TOO_MANY_MODES.format(most, "one" if may_change else "that many"))
        # One of an angle's copies tells more than a chance few.
        modes = scouting.best_for_staying(chains, modes) if may_change else modes[:, :most]
    if modes.shape[1] > 1 and size > _MOST_FOR_JUMPS:
        return _hopping([_in_one_frame(_at(chains, mode), "metropolis", plan, spent) for mode in modes.T])
    if modes.shape[1] > 1:
        return _among_modes(chains, modes, plan, spent)
    if not scouting.holds_all(chains, modes):
        warmup.place_chains(chains, modes[:size].repeat(chains.count, axis=1))
        spent += warmup.find_scales(chains, allowed / 3)
    return _in_one_frame(chains, "nuts" if may_change and _suits_nuts(chains) else "metropolis", plan, spent)


def _suit_tempering(chains: Chains, modes: np.ndarray) -> bool:
    """Whether a ladder spans them all. It would blur a mixture's labels, and never span an angle's copies."""
    size = chains.sampler.size
    spans = np.ptp(modes[size : 2 * size], axis=1) / np.median(scouting.step_lengths(chains, modes), axis=1)
    return spans.max() < _WIDEST_SPAN and not labels.sums_over_data(chains)


def _copy(chains: Chains) -> Chains:
    return replace(chains, state=chains.state.copy(), settings=dict(chains.settings))


def _at(chains: Chains, scout: np.ndarray) -> Chains:
    """Metropolis chains in a scout's place, on the scales of its steps."""
    size, moved = chains.sampler.size, _copy(chains)
    moved.state[: 2 * size + 2] = scout[: 2 * size + 2, None]
    shaping.rescale(moved, scout[size : 2 * size], scouting.step_lengths(chains, scout) / 2.4)
    return moved


def _in_each_mode(chains: Chains, plan: Plan, spent: int) -> list[Warm]:
    """NUTS chains in the start's mode and in those that scouts find, leaving out the negligible ones."""
    size, first = chains.sampler.size, _in_one_frame(_copy(chains), "nuts", plan, spent)

    def warm_at(point: np.ndarray) -> Warm:
        state = scouting.placed(chains, chains.state.copy(), point[:, None].repeat(chains.count, axis=1))
        return _in_one_frame(replace(_copy(chains), state=state), "nuts", plan, spent)

    tops, is_split = scouting.summits_from(first.chains)
    if is_split:  # Finding the scales may fling chains across.
        first = warm_at(tops[:, 0])
    found, visited, queue = [first], [(first.chains, tops[:, 0])], [*tops.T[1:]]
    while queue and len(visited) <= _MOST_WARM_UPS:
        top = queue.pop(0)
        if not all(scouting.lie_apart(*each, top) for each in visited):
            continue
        other = warm_at(top)
        middle = other.chains.state[:size].mean(axis=1)
        if not all(scouting.lie_apart(each, each.state[:size].mean(axis=1), middle) for each, _ in visited):
            break  # The scout had only stopped far along a funnel or a ridge.
        visited.append((other.chains, top))
        if size > _MOST_FOR_JUMPS and any(labels.are_relabelled(each, other.chains) for each, *_ in found):
            continue
        found = _weighty([*found, other])
        if size <= _MOST_FOR_JUMPS and found[1:]:  # Metropolis's scouts will find the rest.
            break
        queue += [*scouting.summits_from(other.chains)[0].T[1:]]
    return found


def _weighty(found: list[Warm]) -> list[Warm]:
    masses = [scouting.levels(each, each.state).mean() + scouting.log_volume(each) for each, *_ in found]
    return [
        each for each, mass in zip(found, masses, strict=True) if mass > max(masses) - scouting.NEGLIGIBLE
    ]


def _hopping(found: list[Warm]) -> Warm:
    """Chains that jump between the modes of these, or else the first."""
    first, needed = found[0], max(each.needed for each in found)
    if len(found) > _MOST_WARM_UPS:
        warn(_TOO_MANY_MODES.format(_MOST_WARM_UPS, "one"))
    elif found[1:]:
        if chains := hopping.among([each.chains for each in found], needed):
            return first._replace(chains=chains, needed=needed)
        other = found[1].chains
        warn(_ANOTHER_MODE.format(shown(other.sampler.layout, other.state[:, 0]), first.method))
    return first


def _without_jumps(chains: Chains, modes: np.ndarray, plan: Plan, spent: int) -> Warm | None:
    """Plain chains, if no mode can hold them, as the arms of a curved ridge or every other number may not."""
    size = chains.sampler.size
    cheap = 0 if wholeness(chains.sampler.layout).any() else _MOST_FOR_CHEAP_JUMPS
    if modes.shape[1] < 2 or not cheap < size <= _MOST_FOR_METROPOLIS or chains.in_python:
        return None
    plain = _at(chains, modes[:, 0])  # Chains that began in several modes might never settle.
    warm = _in_one_frame(plain, "metropolis", plan, spent)
    return warm if scouting.are_left_quickly(plain, modes[:size], warm.needed) else None


def around_particles(
    chains: Chains, points: np.ndarray, others: np.ndarray, plan: Plan, in_any_case: bool
) -> Warm | None:
    """Jumping chains, if scouts from SMC's last `points`, or from `others`, find more modes than one."""
    if chains.sampler.size > _MOST_FOR_JUMPS or not _may_scout(chains, math.inf):
        return None
    warmup.place_chains(chains, points)
    spent = warmup.find_scales(chains, math.inf)
    modes = scouting.find_modes(chains, np.hstack([points, others]))
    if modes is None or (modes.shape[1] == 1 and scouting.holds_all(chains, modes)):
        modes = scouting.home_of(chains) if in_any_case else None
    if modes is None or modes.shape[1] > scouting.MOST_MODES:
        return None
    return _among_modes(chains, modes, plan, spent)


def _longest_draw(size: int) -> int:
    return 30 + 5 * size


def _among_modes(chains: Chains, modes: np.ndarray, plan: Plan, spent: int) -> Warm:
    size = chains.sampler.size
    most = stopping.budget(chains) / 8 if plan.warmup is None else (plan.warmup - spent) * size
    chains, steps = jumping.warmed_up(chains, modes, most / 2)
    last = 100 + 20 * size if plan.warmup is None else int(most - steps) // 2
    needed = min(max(round(warmup.polish(chains, last, 2000, _RATE)), 1), _longest_draw(size))
    return Warm(chains, "jumping", spent + (steps + 2 * last) // size, needed)


def _in_one_frame(chains: Chains, method: str, plan: Plan, spent: int, patience: float = 1.0) -> Warm:
    sampler, exact, noisy = chains.sampler, plan.warmup is not None, chains.tier == "noisy"
    assert isinstance(sampler, MetropolisSampler)
    size, allowed = sampler.size, math.inf if plan.warmup is None else plan.warmup
    sweep, rate = (
        1 if noisy or method == "nuts" else size,
        0.0 if noisy else _NUTS_RATE if method == "nuts" else _RATE,
    )
    # Pulls need the covariance to within about 1/size, or their errors add up to a rejection.
    exacting = method == "metropolis" and sampler.dense and not chains.in_python
    wanted = 600 + 2 * size * size if exacting else 100 + 10 * size if sampler.dense else 200
    wanted = 200 + 2 * size * sampler.dense if method == "nuts" else wanted
    if noisy:
        sampler.own(chains.state)[metropolis.SCALE + 1] = 1.0
    if method == "tempering" and allowed >= 30 and not is_lattice(sampler.layout):
        spent += (
            warmup.settle(chains, 5 * size, min(allowed / 3, 100) * size, wanted, rate, True, True)[0] // size
        )
    switch(chains, method)
    if method == "nuts":
        chains.settings["deepest"] = FIRST_DEPTH
    limit = min(
        stopping.budget(chains) / 2, 3000 if method == "nuts" else patience * 2000 * sweep * (size + 25)
    )
    most = (allowed - spent) * sweep if exact else limit
    first = {"nuts": 20, "tempering": 500 * size}.get(method, 20 + 4 * size)
    reserved = int(most // 8) if exact else 0
    steps, last = warmup.settle(
        chains, first, most - 2 * reserved, wanted, rate, method != "tempering", exact
    )
    last = math.ceil(max(last / 2, min(stopping.trivial_steps(chains) / 20, 50 * sweep)))
    last = (
        reserved if exact else min(last, 15) if method == "nuts" else last
    )  # NUTS has only its step to tune.
    if method == "nuts":
        chains.settings["deepest"] = DEEPEST
    needed = round(warmup.polish(chains, last, max(wanted, 2000), rate)) if last else 1
    least, longest = size if method == "slice" else 1, 1 if noisy or method == "nuts" else _longest_draw(size)
    return Warm(chains, method, spent + (steps + 2 * last) // sweep, min(max(needed, least), longest))
