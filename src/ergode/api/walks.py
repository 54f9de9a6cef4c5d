"""Self-avoiding walks on the square and cubic lattices."""

import functools
import math
from typing import Any

import numpy as np
import xarray as xr

from ergode.checks import whole_number
from ergode.engine.generator import Seed, key_from, resolve_seed
from ergode.engine.runner import Runner, require_memory
from ergode.results import dataset
from ergode.walks import ensemble, enumeration

_MOST_STEPS = 100_000_000
_MOST_COUNTED_STEPS = {2: 30, 3: 20}
_MOST_LISTED_STEPS = {2: 8, 3: 6}
_STEPS_A_CHUNK = 1 << 16
_WALKS_A_CHUNK = 5e7


def self_avoiding_walk(
    steps: int,
    dim: int = 2,
    paths: int = 1,
    rng: Seed = None,
    *,
    draws: int = 0,
    thin: int | None = None,
    threads: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
    device: str = "cpu",
) -> xr.Dataset:
    """Independent walks from the origin, uniform over all self-avoiding walks of `steps` steps.

    Returns `position(path, time, axis)`, with `time` from 0 to `steps`. `dim` is 2 or 3.

    With `draws`, each walk also starts a chain of pivot moves, which is far cheaper than as many new walks.
    That adds `squared_distance(path, draw)` from end to end, noted every `thin` moves, and
    `acceptance(path)`. The default `thin` leaves successive draws only weakly correlated.
    """
    steps, dim = whole_number(steps, "steps", 0), _dimension(dim)
    paths, draws = whole_number(paths, "paths"), whole_number(draws, "draws", 0)
    if steps > _MOST_STEPS:
        raise ValueError(f"steps must be at most {_MOST_STEPS:,}, not {steps:,}.")
    if draws and not steps:
        raise ValueError("A walk of 0 steps has nowhere to pivot. Leave out draws, or take a step.")
    if thin is not None and not draws:
        raise ValueError(
            "thin is the number of moves between draws, so it needs draws. Paths are independent."
        )
    thin = _default_thin(steps) if thin is None else whole_number(thin, "thin")
    runner, seed = Runner(threads, executor, progress, device), resolve_seed(rng)
    trees = min(paths, runner.workers) * ensemble.TREE_BYTES_PER_SITE * steps
    require_memory(8 * paths * ((steps + 1) * dim + draws) + trees, "Ask for fewer paths, steps or draws.")

    outputs = {
        "position": np.empty((paths, steps + 1, dim), np.int64),
        "squared_distance": np.empty((paths, draws), np.int64),
        "accepted": np.empty(paths, np.int64),
    }
    blocks = ensemble.blocks_for(steps + 1, dim)
    work = functools.partial(ensemble.fill_walks, key_from(seed), blocks, thin)
    runner.fill(work, outputs, max(1, _STEPS_A_CHUNK // (steps + 1 + draws * thin)))

    fields: dict[str, Any] = {"position": (("path", "time", "axis"), outputs["position"])}
    attrs = {"steps": steps, "dim": dim, "seed": seed, "method": "pivot" if blocks > 1 else "dimerization"}
    if draws:
        fields["squared_distance"] = ("path", "draw"), outputs["squared_distance"]
        fields["acceptance"] = "path", outputs["accepted"] / (draws * thin)
        attrs["thin"] = thin
    return dataset(fields, {"time": np.arange(steps + 1)}, attrs)


def count_self_avoiding_walks(
    steps: int,
    dim: int = 2,
    *,
    threads: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Count every self-avoiding walk of up to `steps` steps, exactly.

    Returns `walks`, `sum_squared_distance` and `mean_squared_distance`, along `steps` from 0. Each further
    step takes 2.6 times as long in two dimensions, and 4.7 times in three.
    """
    steps, dim = whole_number(steps, "steps", 0), _dimension(dim)
    if steps > _MOST_COUNTED_STEPS[dim]:
        raise ValueError(
            f"Walks in {dim} dimensions can be counted up to {_MOST_COUNTED_STEPS[dim]} steps, not {steps}. "
            "Sample longer ones with self_avoiding_walk."
        )
    runner = Runner(threads, executor, progress)
    if steps <= _MOST_LISTED_STEPS[dim]:
        totals = enumeration.totals_by_listing(steps, dim)
    else:
        listed = max(steps - enumeration.MOST_SEARCHED_STEPS[dim], 4)
        starts, weights = enumeration.prefixes(listed, dim)
        chunk = max(1, int(_WALKS_A_CHUNK / (2 * dim - 1) ** (steps - listed)))

        def search(start: int, stop: int) -> np.ndarray:
            return enumeration.totals_from(starts[start:stop], weights[start:stop], steps)

        totals = np.sum(list(runner.map(search, len(starts), chunk)), axis=0)
        totals[: listed + 1] = enumeration.totals_by_listing(listed, dim)
    walks, squares = totals.T
    fields = {"walks": walks, "sum_squared_distance": squares, "mean_squared_distance": squares / walks}
    return dataset(
        {name: (("steps",), values) for name, values in fields.items()},
        {"steps": np.arange(steps + 1)},
        {"dim": dim},
    )


def _dimension(dim: Any) -> int:
    if dim not in (2, 3):
        raise ValueError(f"dim must be 2 (the square lattice) or 3 (the cubic lattice), not {dim!r}.")
    return int(dim)


def _default_thin(steps: int) -> int:
    """About the autocorrelation time of the squared distance, which grows as acceptance falls."""
    return math.ceil(10 * steps**0.2)
