"""Finish a run of chains: draw, judge, label; and take up a run again from its result."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ergode.checks import whole_number
from ergode.errors import warn
from ergode.mcmc import stopping, sweeps, warmup
from ergode.mcmc.driver import Chains
from ergode.mcmc.methods import Plan
from ergode.mcmc.model import Model
from ergode.mcmc.sweeps import Sweeps
from ergode.mcmc.unknowns import Layout, labels_of, wholeness

_SETTING = "setting_"
_WHOLE_STATISTICS = {"diverging": bool, "n_steps": np.int64, "mode": np.int64}
# A file may hand back an array of one entry as a number.
_ARRAY_SETTINGS = ("centre", "factor", "bends", "means", "log volumes", "frame of chain")
_MOST_DIVERGENT_SHARE = 0.005
_UNRESOLVED, _MOST_UNRESOLVED_SHARE = 1e-12, 0.005


def variables_of(layout: Layout, columns: np.ndarray, dimensions: tuple[str, ...]) -> dict[str, Any]:
    """The unknowns in an array whose last axis has their entries, as xarray takes them."""
    variables = {}
    for unknown in layout:
        values = columns[..., unknown.rows].reshape(columns.shape[:-1] + unknown.shape)
        own = tuple(f"{unknown.name}_dim_{axis}" for axis in range(len(unknown.shape)))
        variables[unknown.name] = ((*dimensions, *own), values.astype(np.int64) if unknown.whole else values)
    return variables


def labelled(chains: Chains, trace: np.ndarray, attrs: Mapping[str, Any]) -> xr.DataTree:
    """A trace `(draw, column, chain)` in the form that ArviZ reads."""
    columns, dimensions, names = trace.transpose(2, 0, 1), ("chain", "draw"), chains.sampler.statistics
    attrs = {**attrs, "seed": chains.seed, "tier": chains.tier, "inference_library": "ergode"}
    layout = (*chains.sampler.layout, *chains.derived[0])
    variables = variables_of(layout, columns, dimensions)
    statistics = {
        name: (dimensions, columns[..., place].astype(_WHOLE_STATISTICS.get(name, float), copy=False))
        for place, name in enumerate(names, -len(names))
    }
    # Numbers and flat arrays, so that a result can be continued after a trip through a file.
    saved = {f"{_SETTING}{name.replace(' ', '_')}": value for name, value in chains.settings.items()}
    state = chains.state[: chains.sampler.lasting].ravel()
    saved |= {"state": state, "drawn": chains.drawn, "limits": _limits(chains)}
    saved["unknowns"] = " ".join(unknown.name for unknown in chains.sampler.layout)
    tree = xr.DataTree(
        children={"posterior": _group(variables, attrs), "sample_stats": _group(statistics, saved)}
    )
    tree.attrs = attrs
    return tree


def _group(variables: Mapping[str, Any], attrs: Mapping[str, Any]) -> xr.DataTree:
    axes = {name: n for own, values in variables.values() for name, n in zip(own, values.shape, strict=True)}
    return xr.DataTree(xr.Dataset(variables, {name: pd.RangeIndex(n) for name, n in axes.items()}, attrs))


def _limits(chains: Chains) -> np.ndarray:
    return np.concatenate([chains.model.buffers["low"], chains.model.buffers["high"]])


def is_result(start: Any) -> bool:
    return isinstance(start, xr.DataTree)


def restore(chains: Chains, result: xr.DataTree, method: str) -> np.ndarray:
    """Put the chains where an earlier run left them, and return its trace."""
    saved, posterior, statistics = result["sample_stats"].attrs, result["posterior"], result["sample_stats"]
    layout, shape = (
        (*chains.sampler.layout, *chains.derived[0]),
        (posterior.sizes["chain"], posterior.sizes["draw"]),
    )
    if (
        method != result.attrs["method"]
        or np.size(saved["state"]) != chains.sampler.lasting * shape[0]
        or not np.array_equal(saved["limits"], _limits(chains))
        or {unknown.name for unknown in layout} != set(posterior.data_vars)
    ):
        raise ValueError(
            f"To continue a run, keep all its chains, and pass the same method ({result.attrs['method']!r}), "
            "bounds and let as before."
        )
    chains.state = np.zeros((chains.sampler.rows, shape[0]))
    chains.state[: chains.sampler.lasting] = np.reshape(saved["state"], (-1, shape[0]))
    for name, value in saved.items():
        if str(name).startswith(_SETTING):
            own = str(name).removeprefix(_SETTING).replace("_", " ")
            is_array = own in _ARRAY_SETTINGS or np.ndim(value)
            chains.settings[own] = np.array(value, ndmin=1) if is_array else value
    chains.drawn = int(saved["drawn"])
    chains.seed = int(result.attrs["seed"])
    parts: list[Any] = [posterior[unknown.name] for unknown in layout] + [
        statistics[name] for name in chains.sampler.statistics
    ]
    return np.concatenate([part.values.reshape(*shape, -1) for part in parts], axis=2, dtype=float).transpose(
        1, 2, 0
    )


def check_resolution(chains: Chains, trace: np.ndarray) -> None:
    """Warn of draws that crowd against a bound, since the mass that would round to it is left out."""
    layout, few = chains.sampler.layout, trace[:: max(len(trace) // 200, 1)]
    for bounds in (chains.model.buffers["low"], chains.model.buffers["high"]):
        rows = np.flatnonzero(np.isfinite(bounds) & (bounds != 0) & ~wholeness(layout))
        ends = bounds[rows, None]
        shares = (abs(few[:, rows] - ends) < _UNRESOLVED * abs(ends)).mean(axis=(0, 2))
        if shares.max(initial=0.0) > _MOST_UNRESOLVED_SHARE:
            row = rows[shares.argmax()]
            warn(
                f"{shares.max():.1%} of the draws of {labels_of(layout)[row]} agree with its bound "
                f"{bounds[row]:g} to 12 digits, and floating point cannot hold the mass that lies nearer. "
                "Sample the logarithm of its distance from the bound, or its logit, instead."
            )


def finish(
    chains: Chains,
    draws: Any,
    attrs: Mapping[str, Any],
    earlier: np.ndarray | None = None,
    may_thin: bool = False,
) -> xr.DataTree:
    """Draw from chains that are warm, and warn if the result cannot be trusted."""
    thin = int(attrs["thin"])
    if draws is None:
        trace, verdict, thin = stopping.run_until_converged(chains, thin, earlier, may_thin)
        opening = f"The budget ended after {len(trace):,} draws a chain, and the chains have not converged"
    else:
        trace = chains.advance(whole_number(draws, "draws"), thin)
        trace = trace if earlier is None else np.concatenate([earlier, trace])
        warmup.check_drift(chains)
        verdict = stopping.judge(chains.sampler.layout, trace, stopping.PASSABLE_SIZE)
        opening = "The chains have not converged"
    if verdict.shortfall > 1:
        warn(
            f"{opening}: {verdict.complaint}. To go on, pass this result as start. If that does not help, "
            "the target may have several modes (try method='tempering'), a funnel, or no finite integral."
        )
    if "diverging" in chains.sampler.statistics and (share := trace[:, -1].mean()) > _MOST_DIVERGENT_SHARE:
        warn(
            f"{share:.1%} of the paths diverged, so part of the target may have been missed. Declare hard "
            "limits in bounds, and write hierarchical models in their non-centred form."
        )
    check_resolution(chains, trace)
    return labelled(chains, trace, {**attrs, "thin": thin, "converged": int(verdict.shortfall <= 1)})


def run_sweeps(model: Model, sampler: Sweeps, start: Any, method: str, draws: Any, plan: Plan) -> xr.DataTree:
    """Run or continue Gibbs sweeps, or Metropolis-Hastings, which is a sweep of one update."""
    chains = sweeps.started_chains(model, sampler, plan)
    if is_result(start):
        return finish(chains, draws, start.attrs, restore(chains, start, method))
    attrs = {"method": method, "warmup": sweeps.warm_up(chains, plan), "thin": plan.thin or 1}
    return finish(chains, draws, attrs, may_thin=plan.thin is None)
