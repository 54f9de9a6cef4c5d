"""Run chunks in other processes: on a Dask cluster, or on any `concurrent.futures` executor.

Neighbouring chunks travel together, as many as make a task worth sending. Each still gives its own result,
so the answer does not depend on how they were grouped.
"""

import contextlib
import functools
import pickle
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ergode.engine.cancellation import run_cancellably

# Sending a task to Dask and fetching its result takes a few milliseconds of processor time.
_SECONDS_PER_TASK, _SHORTEST_TASK, _BYTES_PER_TASK = 0.5, 0.06, 2**24
_TASKS_AHEAD_PER_WORKER = 3
_LARGEST_REPEATED_PARCEL = 2**20
_SECONDS_BETWEEN_COUNTS = 2.0


class _Batch(NamedTuple):
    """The results of neighbouring chunks, up to the first that raised an `error`."""

    results: list[Any]
    error: Exception | None
    seconds: float
    size: int


def _is_dask(executor: Any) -> bool:
    return hasattr(executor, "scheduler_info")


def worker_count(executor: Any) -> int | None:
    """How many tasks the executor runs at once, if that can be told."""
    if not _is_dask(executor):
        return getattr(executor, "_max_workers", None)
    if executor.status in ("closing", "closed") or executor.asynchronous:
        raise ValueError(
            "executor is a Dask client that is closed or asynchronous. Make a new, ordinary one."
        )
    return sum(executor.nthreads().values())


_unpickling = threading.Lock()
# A worker's threads share one copy of the work, and so compile its kernel once.
_unpickle = functools.lru_cache(maxsize=4)(cloudpickle.loads)


@functools.lru_cache(maxsize=256)
def _flag_named(_name: str) -> np.ndarray:
    return np.zeros(1, np.int64)


def _raise_flag(name: str) -> None:
    _flag_named(name)[0] = 1


def _run_batch(parcel: bytes, flag: str | Path, starts: range) -> _Batch:
    cancel = np.memmap(flag, np.int64, "r") if isinstance(flag, Path) else _flag_named(flag)
    with _unpickling:
        work = _unpickle(parcel)
    results, error, began = [], None, time.perf_counter()
    try:
        for start in starts:
            if not cancel[0]:
                results.append(run_cancellably(work, cancel, start, min(start + starts.step, starts.stop)))
    except Exception as raised:  # Dask would log it as a failure, though the caller may well recover.
        error = raised
    return _Batch(results, error, time.perf_counter() - began, _size(results[:1]))


def _size(result: Any) -> int:
    arrays: list[pickle.PickleBuffer] = []
    rest = cloudpickle.dumps(result, protocol=5, buffer_callback=arrays.append)
    return len(rest) + sum(memoryview(array).nbytes for array in arrays)


@contextlib.contextmanager
def _sender(executor: Any, parcel: bytes, pending: deque) -> Iterator[Callable[[range], Any]]:
    """A function that submits a batch. Those still `pending` at the end are stopped, if they can be."""
    name = uuid.uuid4().hex
    if _is_dask(executor):
        # Dask starts a task where its input is, so a small parcel spreads the work sooner by going with each.
        # A large one is a task's result, which unlike scattered data is made again if its worker dies.
        shared = parcel
        if len(parcel) > _LARGEST_REPEATED_PARCEL:
            shared = executor.submit(bytes, parcel, key=f"ergode_work-{name}")
        try:
            yield lambda starts: executor.submit(
                _run_batch, shared, name, starts, key=(f"ergode-{name}", starts.start), priority=-starts.start
            )
        finally:
            if pending and executor.status == "running":
                executor.cancel(list(pending))
                executor.run(_raise_flag, name, on_error="ignore")
        return
    with contextlib.ExitStack() as stack:
        flag: str | Path = name
        if isinstance(executor, ProcessPoolExecutor):  # Its processes are here, and can map the same file.
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            flag = Path(folder, name)
            cancel = np.memmap(flag, np.int64, "w+", shape=1)
            stack.callback(cancel.fill, 1)
        stack.callback(lambda: [future.cancel() for future in pending])
        yield functools.partial(executor.submit, _run_batch, parcel, flag)


def _batch_length(last: _Batch | None, left: int, workers: int) -> int:
    if last is None:
        return 1
    seconds = max(last.seconds / len(last.results), 1e-6)
    # Tasks shorten towards the end, so that the workers finish together.
    length = min(_SECONDS_PER_TASK / seconds, max(left / (2 * workers), _SHORTEST_TASK / seconds))
    return max(int(min(length, _BYTES_PER_TASK / last.size)), 1)


def results(
    executor: Any, work: Callable[[int, int], Any], starts: range, workers: int, wait: Callable[[Any], Any]
) -> Generator[Any, None, None]:
    """The result of each chunk, in order. `wait` gives a future's result."""
    try:  # Plain pickle, which executors use, cannot carry lambdas.
        parcel = cloudpickle.dumps(work)
    except (TypeError, pickle.PicklingError) as error:
        raise ValueError(
            f"A formula holds something that cannot be sent to another process ({error}). "
            "Pass plain data instead, or use threads."
        ) from None
    pending: deque = deque()
    position, last, counted = 0, None, time.monotonic()
    with _sender(executor, parcel, pending) as send:
        while pending or position < starts.stop:
            if time.monotonic() > counted + _SECONDS_BETWEEN_COUNTS:  # A cluster may grow.
                workers, counted = max(workers, worker_count(executor) or 1), time.monotonic()
            ahead = workers if last is None else _TASKS_AHEAD_PER_WORKER * workers
            while position < starts.stop and len(pending) < ahead:
                length = _batch_length(last, (starts.stop - position) // starts.step, workers)
                first, position = position, min(position + length * starts.step, starts.stop)
                pending.append(send(range(first, position, starts.step)))
            last = wait(pending[0])
            pending.popleft()
            yield from last.results
            if last.error is not None:
                raise last.error
