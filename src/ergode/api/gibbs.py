"""`gibbs`, and the steps that stand in for a conditional that is no known distribution."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import xarray as xr

from ergode.api import sampling_inputs as inputs
from ergode.api import sampling_results as results
from ergode.checks import whole_number
from ergode.engine.generator import Seed
from ergode.errors import ModelError
from ergode.mcmc import updates
from ergode.mcmc.conditionals import SliceUpdate, TableUpdate, WalkUpdate
from ergode.mcmc.model import Model
from ergode.mcmc.sweeps import Sweeps, Update
from ergode.mcmc.target import Density
from ergode.mcmc.unknowns import Unknown

_MOST_TABULATED = 1_000_000


@dataclass(frozen=True, eq=False)
class _Step:
    log_density: Any
    bounds: tuple[Any, Any] | None = None


@dataclass(frozen=True, eq=False)
class Slice(_Step):
    """Update by slice sampling. `log_density` is one number: the conditional's, up to a constant.

    With `discrete`, the unknown is a whole number, and `bounds` include both ends.
    """

    _: KW_ONLY
    discrete: bool = False


@dataclass(frozen=True, eq=False)
class Metropolis(_Step):
    """Update by a random walk that is tuned in warm-up, or by `proposal`, which gives a distribution."""

    _: KW_ONLY
    discrete: bool = False
    proposal: Any = None


@dataclass(frozen=True, eq=False)
class Tabulated(_Step):
    """Draw from a table of the conditional: over all possible `values`, or `cells` between `bounds`.

    A draw from cells is accepted by Metropolis's rule, which removes the error of the grid.
    """

    _: KW_ONLY
    cells: int = 128
    values: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "cells", whole_number(self.cells, "cells"))
        if self.values is not None:
            values = inputs.numbers(self.values, "values").astype(float)
            if (
                values.ndim != 1
                or not 0 < len(values) == len(np.unique(values))
                or not np.isfinite(values).all()
            ):
                raise ModelError("values must be a sequence of different finite numbers.")
            object.__setattr__(self, "values", values)
        if (self.values is None) == (self.bounds is None):
            raise ModelError("Tabulated takes either bounds=(low, high), or the possible values=[...].")
        if self.count > _MOST_TABULATED:
            raise ModelError(f"A table may have {_MOST_TABULATED:,} entries. For more, use eg.Slice.")

    @property
    def count(self) -> int:
        return self.cells if self.values is None else len(self.values)


def gibbs(
    conditionals: Mapping[str, Any],
    start: Any,
    *,
    data: Any = None,
    let: Mapping[str, Any] | None = None,
    scan: str = "fixed",
    draws: int | None = None,
    warmup: int | None = None,
    chains: int | None = None,
    thin: int | None = None,
    rng: Seed = None,
    threads: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
) -> xr.DataTree:
    """Draw from a joint law by updating each unknown in turn, given the newest values of the others.

    Args:
        conditionals: For each unknown, a formula that gives its full conditional; or a `Slice`,
            `Metropolis` or `Tabulated` step. The entries of an array are drawn independently, or in
            turn if its conditional depends on the array itself.
        let: Named intermediate values. One that is random is drawn afresh in each update that uses it.
        scan: "fixed" goes through the conditionals in order. "random" picks as many at random.

    The other arguments and the result are those of `sample`. A draw is one sweep, unless `thin` is given
    or the run needs more sweeps than it can keep.
    """
    starts = inputs.starts_of(start)
    plan = inputs.plan_of(starts, chains, warmup, thin, rng, threads, progress, executor)
    draws = None if draws is None else whole_number(draws, "draws")
    if scan not in ("fixed", "random"):
        raise ValueError(f"scan must be 'fixed' or 'random', not {scan!r}.")
    if not isinstance(conditionals, Mapping):
        raise ModelError("conditionals must map the name of each unknown to a formula or a step.")
    inputs.require_known(conditionals, starts, "conditionals")
    if missing := [name for name in starts if name not in conditionals]:
        raise ModelError(
            f"{missing[0]!r} has no conditional. Give it one, or move it to data if it is fixed."
        )
    bounds = {
        name: step.bounds for name, step in conditionals.items() if isinstance(step, _Step) and step.bounds
    }
    model, steps = inputs.with_whole_unknowns(
        lambda discrete: inputs.model_of(starts, bounds, discrete, data, let, random_let=True),
        lambda model: [_update(model, name, step) for name, step in conditionals.items()],
        _declared_whole(conditionals),
        starts,
    )
    return results.run_sweeps(
        model, Sweeps(model.layout, tuple(steps), scan == "random"), start, "gibbs", draws, plan
    )


def _declared_whole(conditionals: Mapping[str, Any]) -> Collection[str]:
    def whole(step: Any) -> bool:
        if isinstance(step, Tabulated):
            return step.values is not None and bool((step.values == np.floor(step.values)).all())
        return isinstance(step, Slice | Metropolis) and step.discrete

    return {name for name, step in conditionals.items() if whole(step)}


def _update(model: Model, name: str, step: Any) -> Update:
    unknown: Unknown = next(each for each in model.layout if each.name == name)
    if not isinstance(step, _Step):
        return updates.Exact(updates.read_law(model, unknown, step, f"the conditional of {name!r}"))
    label = f"the log density of {name!r}"
    density = Density(label, model.number(step.log_density, label))
    if isinstance(step, Tabulated):
        if step.values is None and not (unknown.below and unknown.above):
            raise ModelError(
                f"The grid for {name!r} needs two finite bounds. For an open range, use eg.Slice."
            )
        buffer = None if step.values is None else f"values of {name}"
        model.buffers |= {buffer: step.values} if buffer else {}
        return TableUpdate(unknown, density, step.count, buffer)
    if isinstance(step, Metropolis) and step.proposal is not None:
        return updates.hastings(model, density, {name: step.proposal}, [name])
    return (SliceUpdate if isinstance(step, Slice) else WalkUpdate)(unknown, density)
