"""Run a chain's simulation and label the result."""

import functools
from collections.abc import Generator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ergode.api.store import Source
from ergode.chains.sampling import Simulation, tally
from ergode.checks import increasing_times
from ergode.engine.runner import Arrays, Runner, require_memory
from ergode.results import dataset

Times = np.ndarray | range

_MOVES_A_CHUNK = 2**21
_LANES = 16
_BYTES_A_GPU_CHUNK, _LARGEST_GPU_CHUNK = 2**30, 2**22


def whole_steps(times: Any) -> Times:
    """Times in discrete time. Evenly spaced ones become a range, which takes no memory."""
    if isinstance(times, range) and len(times) and times.start >= 0 and times.step > 0:
        return times
    if isinstance(times, np.ndarray) and times.dtype.kind == "i" and times.ndim == 1 and len(times) > 1:
        gap = int(times[1] - times[0])
        if times[0] >= 0 and gap > 0 and (np.diff(times) == gap).all():
            return range(int(times[0]), int(times[-1]) + 1, gap)
    values = increasing_times(times)
    wrong = (values % 1 != 0) | (values >= 2**63)
    if wrong.any():
        raise ValueError(
            f"times[{wrong.argmax()}] is {values[wrong.argmax()]:g}, but a MarkovChain takes whole steps, "
            "fewer than 2**63. For continuous time, use ContinuousChain."
        )
    given = np.atleast_1d(times)
    return (given if given.dtype.kind in "iu" else values).astype(np.int64)


def as_array(times: Times) -> np.ndarray:
    return np.arange(times.start, times.stop, times.step) if isinstance(times, range) else times


def _chunk(moves: float, runner: Runner, bytes_a_path: int) -> int:
    if runner.device == "cuda":
        return min(max(_BYTES_A_GPU_CHUNK // bytes_a_path, 1), _LARGEST_GPU_CHUNK)
    return _LANES * int(np.clip(_MOVES_A_CHUNK // (_LANES * (moves + 20)), 1, None))


def _time_index(times: Times) -> pd.Index:
    return pd.RangeIndex(times) if isinstance(times, range) else pd.Index(times)


def _run(simulation: Simulation, runner: Runner, outputs: dict, moves: float) -> dict[str, Any]:
    """Fill the outputs, and return `stop_time` as a variable if paths can stop."""
    paths = len(next(iter(outputs.values())))
    if simulation.stops:
        outputs = {**outputs, "stop_time": np.empty(paths)}
    bytes_a_path = sum(each.nbytes for each in outputs.values()) // paths
    runner.fill(simulation.fill, outputs, _chunk(moves, runner, bytes_a_path))
    return {"stop_time": ("path", outputs["stop_time"])} if simulation.stops else {}


def all_paths(
    simulation: Simulation,
    runner: Runner,
    states: pd.Index,
    times: Times,
    paths: int,
    moves: float,
    labels: bool,
) -> xr.Dataset:
    size = paths * simulation.columns * (simulation.dtype.itemsize + 8 * labels)
    require_memory(size, "Ask for fewer paths or times, or for keep='summary' or keep='time_spent'.")
    positions = np.empty((paths, simulation.columns), simulation.dtype)
    extra = _run(simulation, runner, {"state": positions}, moves)
    positions = positions[:, : len(times)]
    state = states.to_numpy()[positions] if labels else positions
    attrs = {} if labels or states.equals(pd.RangeIndex(len(states))) else {"states": states.tolist()}
    return dataset({"state": (("path", "time"), state), **extra}, {"time": _time_index(times)}, attrs)


def source(
    simulation: Simulation, runner: Runner, states: pd.Index, times: Times, attrs: dict[str, Any]
) -> Source:
    def blocks(block: int, skipped: int) -> Generator[Arrays, None, None]:
        first = block * skipped
        found = runner.map(
            lambda start, stop: simulation.block(first + start, first + stop), attrs["paths"] - first, block
        )
        for rows in found:
            yield rows | {"state": rows["state"][:, : len(times)]}

    if not states.equals(pd.RangeIndex(len(states))):  # A store's attrs are JSON.
        attrs = attrs | {"states": [each if isinstance(each, int | float) else str(each) for each in states]}
    labels = xr.Dataset({}, {"time": as_array(times)}, attrs)
    return Source(labels, {"state": simulation.dtype}, simulation.stops, simulation.inputs, blocks)


def time_spent(
    simulation: Simulation, runner: Runner, states: pd.Index, paths: int, moves: float
) -> xr.Dataset:
    require_memory(8 * paths * len(states), "Ask for fewer paths, or for keep='summary'.")
    spent = np.empty((paths, len(states)))
    extra = _run(simulation, runner, {"time_spent": spent}, moves)
    return dataset({"time_spent": (("path", "state"), spent), **extra}, {"state": states}, {})


def summary(
    simulation: Simulation, runner: Runner, states: pd.Index, times: Times, paths: int, moves: float
) -> xr.Dataset:
    require_memory(24 * len(times) * len(states), "Ask for fewer times, or for keep='time_spent'.")
    chunk = _chunk(moves, runner, simulation.columns * simulation.dtype.itemsize)
    if 8 * len(states) <= chunk:  # Whichever is smaller, counts or paths, comes back from the workers.
        counts = sum(runner.map(functools.partial(simulation.counts, len(times)), paths, chunk))
    else:
        counts = tally(runner.map(simulation.positions, paths, chunk), len(times), len(states))
    occupancy, positions = np.divide(counts, paths), np.arange(len(states))
    mean = occupancy @ positions
    squares = np.einsum("ts,ts->t", occupancy, (positions - mean[:, None]) ** 2)
    sd = np.sqrt(squares * (paths / (paths - 1) if paths > 1 else np.nan))
    fields = {"state_mean": mean, "state_sd": sd, "state_stderr": sd / np.sqrt(paths)}
    variables: dict[str, Any] = {name: ("time", values) for name, values in fields.items()}
    variables["occupancy"] = (("time", "state"), occupancy)
    return dataset(variables, {"time": _time_index(times), "state": states}, {})
