"""Check the start, bounds and data that `sample`, `gibbs` and `anneal` share, and build their model."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ergode.checks import whole_number
from ergode.engine.generator import Seed, resolve_seed
from ergode.engine.runner import Runner
from ergode.errors import ModelError, choices, warn
from ergode.formulas.parameters import check_name
from ergode.mcmc.driver import CHAIN_BITS
from ergode.mcmc.methods import Plan
from ergode.mcmc.model import Model
from ergode.mcmc.sweeps import Update
from ergode.mcmc.unknowns import Unknown, size_of

_RESERVED = ("chain", "draw")
Starts = dict[str, np.ndarray]


def plan_of(
    starts: Starts,
    chains: Any,
    warmup: Any,
    thin: Any,
    rng: Seed,
    threads: int | None,
    progress: bool | None,
    executor: Any = None,
) -> Plan:
    given = len(next(iter(starts.values())))
    chains = None if chains is None else whole_number(chains, "chains")
    if given > 1 and chains not in (None, given):
        raise ValueError(
            f"start has a point for each of {given} chains, but chains is {chains}. Leave it out."
        )
    if (chains or given) > 2**CHAIN_BITS:
        raise ValueError(f"chains must be at most {2**CHAIN_BITS:,}. Make them longer instead.")
    warmup = None if warmup is None else whole_number(warmup, "warmup", least=0)
    thin = None if thin is None else whole_number(thin, "thin")
    return Plan(chains, warmup, thin, resolve_seed(rng), Runner(threads, executor, progress))


def numbers(value: Any, label: str) -> np.ndarray:
    try:
        array = np.array(value, order="C")
        array = array.astype(float) if array.dtype == object and value is not None else array
    except (TypeError, ValueError):
        array = np.array("")
    if array.dtype.kind not in "biuf":
        raise ModelError(f"{label} must be a number or a regular array of numbers, not {str(value)[:60]!r}.")
    return array.astype({"b": bool, "f": float}.get(array.dtype.kind, np.int64))


def starts_of(start: Any) -> Starts:
    """Each unknown's start along a first axis, which has one entry for all chains or one for each."""
    if hasattr(start, "children"):
        if "sample_stats" not in start.children or "unknowns" not in start["sample_stats"].attrs:
            raise ModelError("Only a whole result of sample or gibbs can be continued. Pass a first point.")
        last = start["posterior"].isel(draw=-1)
        return {
            name: last[name].values.astype(float) for name in start["sample_stats"].attrs["unknowns"].split()
        }
    points = [start] if isinstance(start, Mapping) else start
    if (
        not isinstance(points, list | tuple)
        or not points
        or not all(isinstance(p, Mapping) and p for p in points)
    ):
        raise ModelError(
            "start must map the name of each unknown to a number or an array, as in {'mu': 0.0}, "
            "or be a list of such mappings, one for each chain."
        )
    if any(point.keys() != points[0].keys() for point in points):
        raise ModelError("The starts of all chains must name the same unknowns.")
    starts = {}
    for name in points[0]:
        label = f"The start of {check_name(name, 'variable', _RESERVED)!r}"
        starts[name] = numbers([point[name] for point in points], label).astype(float)
        if not starts[name].size or not np.isfinite(starts[name]).all():
            raise ModelError(f"{label} must be finite and not empty, but is {points[0][name]!r}.")
    return starts


def data_of(data: Any, starts: Starts) -> dict[str, Any]:
    if data is not None and not hasattr(data, "items"):
        raise ModelError(
            f"data must map names to numbers or arrays, or be a DataFrame, not {type(data).__name__}."
        )
    found = {}
    for name, value in () if data is None else data.items():
        if name in starts:
            raise ModelError(f"{name!r} is both an unknown and data. Rename one.")
        try:
            array = numbers(value, f"The data {name!r}")
        except ModelError:
            if isinstance(data, Mapping):
                raise
            continue  # A table's columns of text are of no use to formulas, and do no harm.
        found[name] = array if array.ndim else array.item()
    return found


def require_known(names: Collection[str], starts: Starts, keyword: str) -> None:
    for name in names:
        if name not in starts:
            raise ModelError(f"{keyword} names {name!r}, which is not in start. {choices(name, starts)}")


def _sides(name: str, bounds: Any, shape: tuple[int, ...]) -> Any:
    """Bounds as (low, high). A vector's may also be given as SciPy takes them, with a pair for each entry."""
    table = np.array(bounds if isinstance(bounds, list | tuple | np.ndarray) else None, object)
    if table.shape != (*shape, 2) or len(shape) != 1:
        return bounds
    if shape != (2,) or (isinstance(bounds, list) and all(isinstance(row, tuple) for row in bounds)):
        return table.T
    if table[0, 1] == table[1, 0] or (isinstance(bounds, tuple) and not isinstance(bounds[0], tuple)):
        return bounds
    raise ModelError(
        f"The bounds of {name!r} can be read in two ways. Write a list of pairs, [(low, high), (low, high)], "
        "or a pair of lists, ([low, low], [high, high])."
    )


def _limits(name: str, pair: Any, start: np.ndarray, whole: bool) -> tuple[np.ndarray, np.ndarray]:
    sides = _sides(name, pair, start.shape[1:])
    try:
        low, high = (
            np.broadcast_to(np.where(np.equal(end, None), open_end, end).astype(float), start.shape[1:])  # type: ignore[call-overload]
            for open_end, end in zip((-np.inf, np.inf), sides, strict=True)
        )
    except (TypeError, ValueError):
        raise ModelError(
            f"The bounds of {name!r} must be (low, high), each None, a number or an array of its shape, "
            f"or a pair for each entry of a vector, not {pair!r}."
        ) from None
    if not (low < high).all():
        raise ModelError(f"The bounds of {name!r} must have low below high, but they are {pair!r}.")
    if whole and (start != np.floor(start)).any():
        raise ModelError(f"{name!r} is discrete, so its start must be whole, not {start[0]}.")
    inside = (start >= low) & (start <= high) if whole else (start > low) & (start < high)
    if not inside.all():
        raise ModelError(
            f"The start is outside the support: {name} = {start[~inside].flat[0]:g} is not "
            f"{'' if whole else 'strictly '}inside its bounds {pair!r}. Start inside them."
        )
    return (np.ceil(low), np.floor(high) + 1) if whole else (low, high)


def model_of(
    starts: Starts,
    bounds: Mapping[str, Any] | None,
    discrete: Collection[str],
    data: Any,
    let: Mapping[str, Any] | None,
    random_let: bool = False,
) -> Model:
    if not isinstance(bounds := bounds or {}, Mapping):
        raise ModelError(f"bounds must map names to (low, high), as in {{'tau': (0, None)}}, not {bounds!r}.")
    discrete = [discrete] if isinstance(discrete, str) else discrete
    require_known(bounds, starts, "bounds")
    require_known(discrete, starts, "discrete")
    layout: tuple[Unknown, ...] = ()
    lows, highs = [], []
    for name, start in starts.items():
        low, high = _limits(name, bounds.get(name, (None, None)), start, name in discrete)
        below, above = bool(np.isfinite(low).all()), bool(np.isfinite(high).all())
        mixed = (below, above) != (np.isfinite(low).any(), np.isfinite(high).any())
        layout += (Unknown(name, start.shape[1:], size_of(layout), below, above, name in discrete, mixed),)
        lows.append(low.ravel())
        highs.append(high.ravel())
    points = np.concatenate([start.reshape(len(start), -1).T for start in starts.values()])
    limits = {"low": np.concatenate(lows), "high": np.concatenate(highs)}
    return Model(layout, points, limits, data_of(data, starts), let, random_let)


def with_whole_unknowns(
    build: Callable[[Collection[str]], Model],
    read: Callable[[Model], list[Update]],
    declared: Collection[str],
    starts: Starts,
) -> tuple[Model, list[Update]]:
    """A model and its updates. Only reading them shows which unknowns are whole, so it may read twice."""
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        try:
            assumed = set(declared)
            found = read(model := build(assumed))
        except ModelError as error:  # A formula may need a count or an index as an integer.
            assumed |= {name for name, start in starts.items() if (start == np.floor(start)).all()}
            try:
                found = read(model := build(assumed))
            except ModelError:
                raise error from None
    whole = {*declared, *(name for update in found for name in update.whole)}
    if whole == assumed:
        for notice in notices:
            warn(str(notice.message), notice.category)
        return model, found
    return (model := build(whole)), read(model)
