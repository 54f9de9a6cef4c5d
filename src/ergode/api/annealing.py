"""`anneal`: the lowest point of an energy, by simulated annealing."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xarray as xr

from ergode.api import sampling_inputs as inputs
from ergode.api.sampling_results import variables_of
from ergode.checks import positive_number, whole_number
from ergode.engine.generator import Seed
from ergode.errors import ModelError, warn
from ergode.mcmc import methods, updates
from ergode.mcmc import sweeps as sweeping
from ergode.mcmc.cooling import Cooling
from ergode.mcmc.model import Model
from ergode.mcmc.target import Density

_LABEL = "the energy"
_DEFAULT_SWEEPS = {"lanes": 10_000, "scalar": 5_000, "interpreter": 500}
_NAMES = ("energy", "chain_energy", "history", "temperature", "stage")
# Chains agree if their energies differ by less than this share of the fall from the start.
_AGREEMENT = 1e-4


def anneal(
    energy: Any,
    start: Any,
    *,
    data: Any = None,
    bounds: Mapping[str, Any] | None = None,
    let: Mapping[str, Any] | None = None,
    discrete: Collection[str] = (),
    proposal: Mapping[str, Any] | None = None,
    temperatures: tuple[float, float] | None = None,
    sweeps: int | None = None,
    chains: int | None = None,
    rng: Seed = None,
    threads: int | None = None,
) -> xr.Dataset:
    """Look for the lowest point of the formula `energy`, with independent chains that cool slowly.

    Args:
        temperatures: The first and the last of a geometric schedule, which a quench follows. Left out, they
            lie around the temperature at which a quick trial freezes the chains.
        sweeps: For each chain, besides that trial. A sweep is a step for each entry, or one `proposal`.

    The other arguments are those of `sample`.

    Returns:
        The best point by name, its `energy`, each chain's best as `chain_energy`, and `history(chain, stage)`
        with the coordinate `temperature`. An `AccuracyWarning` says if only one chain got that low.
    """
    starts = inputs.starts_of(start)
    if taken := [name for name in starts if name in _NAMES]:
        raise ModelError(f"{taken[0]!r} names a part of the result, and cannot name an unknown. Rename it.")
    plan = inputs.plan_of(starts, chains, None, None, rng, threads, False)
    schedule = None if temperatures is None else _checked(temperatures)

    def density_of(model: Model) -> Density:
        return Density(_LABEL, -model.number(energy, _LABEL), correlated=False)

    def build(whole: Collection[str]) -> Model:
        return inputs.model_of(starts, bounds, whole, data, let)

    if proposal is None:
        density = density_of(model := build(discrete))
        running = methods.started_chains(model, density, plan)
    else:
        model, (update,) = inputs.with_whole_unknowns(
            build,
            lambda model: [updates.hastings(model, density_of(model), proposal, list(starts))],
            discrete,
            starts,
        )
        assert isinstance(update, updates.Hastings)
        density, running = (
            update.density,
            sweeping.started_chains(model, sweeping.Sweeps(model.layout, (update,)), plan),
        )
    count = _DEFAULT_SWEEPS[running.tier] if sweeps is None else whole_number(sweeps, "sweeps")
    cooling = Cooling(running, density.value)
    first = cooling.lowest.min()
    levels, history = cooling.run(*(schedule or cooling.default_temperatures(count)), count)
    return _result(cooling, first, levels, history, count)


def _checked(temperatures: Any) -> tuple[float, float]:
    if np.shape(temperatures) != (2,):
        raise ValueError(f"temperatures must be (hottest, coldest), not {temperatures!r}.")
    hottest, coldest = (positive_number(each, "Each temperature") for each in temperatures)
    if coldest > hottest:
        raise ValueError(f"temperatures must fall: (hottest, coldest), not {temperatures!r}.")
    return hottest, coldest


def _result(
    cooling: Cooling, first: float, temperatures: np.ndarray, history: np.ndarray, sweeps: int
) -> xr.Dataset:
    chains, lowest = cooling.chains, cooling.lowest
    best = int(lowest.argmin())
    # The typical fall, since a start with overlapping atoms, say, has an energy that sets no scale.
    fall = min(first, np.median(history[:, history.shape[1] // 2])) - lowest[best]
    agreeing = int((lowest <= lowest[best] + _AGREEMENT * fall + 1e-9 * abs(lowest[best])).sum())
    if agreeing == 1 < chains.count:
        warn(
            f"Only one of {chains.count} chains reached the energy {lowest[best]:.6g}, "
            "so there may be a lower one. Raise sweeps or chains."
        )
    variables = variables_of(chains.sampler.layout, cooling.best[: chains.sampler.size, best], ())
    variables |= {
        "energy": lowest[best],
        "chain_energy": ("chain", lowest),
        "history": (("chain", "stage"), history),
    }
    coordinates = {"chain": np.arange(chains.count), "temperature": ("stage", temperatures)}
    attrs = {"sweeps": sweeps, "agreeing_chains": agreeing, "seed": chains.seed, "tier": chains.tier}
    return xr.Dataset(variables, coordinates, attrs)
