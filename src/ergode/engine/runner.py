"""Run an ensemble in fixed chunks, on threads or an executor, with progress and Ctrl-C.

Results arrive in chunk order, so an answer depends on the chunk size but never on the workers.
"""

import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import psutil

from ergode.checks import whole_number

Result = TypeVar("Result")
Arrays = Mapping[str, np.ndarray]

_SECONDS_BEFORE_PROGRESS = 1.0
_SECONDS_BETWEEN_LOOKS = 0.1
_CHUNKS_AHEAD_PER_WORKER = 4
_BYTES_ALWAYS_AVAILABLE = 2**27


class _Worker(threading.local):
    cancel: np.ndarray | None = None


_worker = _Worker()
_NEVER_CANCELLED = np.zeros(1, np.int64)


def cancel_flag() -> np.ndarray:
    """One int64 that turns 1 when the chunk running on this thread should give up.

    Lane kernels watch it by themselves. Other long work should look at it now and then.
    """
    return _NEVER_CANCELLED if _worker.cancel is None else _worker.cancel


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="ergode")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child inherits the pools but no threads.


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require_memory(size: float, remedy: str) -> None:
    """Refuse a result of `size` bytes at once, rather than be killed while filling it."""
    if size > _BYTES_ALWAYS_AVAILABLE and size > (free := psutil.virtual_memory().available):
        raise ValueError(
            f"The result would take {size / 1e9:,.1f} GB of memory and {free / 1e9:,.1f} GB is free. {remedy}"
        )


@dataclass(frozen=True)
class Runner:
    """Where and how visibly chunks run. The fields are the keywords of every ensemble call."""

    threads: int | None = None
    executor: Any = None
    progress: bool | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.threads is not None:
            object.__setattr__(self, "threads", whole_number(self.threads, "threads"))
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise ValueError(f"executor must be a concurrent.futures executor, not {self.executor!r}.")
        if self.device == "cuda":
            raise ValueError("This version of Ergode has no GPU target. Use device='cpu'.")
        if self.device != "cpu":
            raise ValueError(f"device must be 'cpu' or 'cuda', not {self.device!r}.")

    @property
    def workers(self) -> int:
        return self.threads or available_cores()

    def map(self, work: Callable[[int, int], Result], total: int, chunk: int) -> Iterator[Result]:
        """Yield `work(start, stop)` for each chunk of `range(total)`, in order."""
        bounds = ((start, min(start + chunk, total)) for start in range(0, total, chunk))
        if _worker.cancel is not None:  # Waiting for the pool from inside it could wait for ever.
            yield from itertools.starmap(work, bounds)
            return
        cancel = np.zeros(1, np.int64)
        submit = self._submitter(work, cancel)
        jobs = ((stop, submit(start, stop)) for start, stop in bounds)
        ahead = _CHUNKS_AHEAD_PER_WORKER * self.workers if self.executor is None else 256
        pending = deque(itertools.islice(jobs, ahead))
        try:
            with contextlib.closing(_Progress(total, self.progress)) as progress:
                while pending:
                    stop, future = pending[0]
                    result = _wait(future, progress)
                    pending.popleft()
                    pending.extend(itertools.islice(jobs, 1))
                    progress.show(stop)
                    yield result
        finally:
            cancel[0] = 1
            for _, future in pending:
                future.cancel()

    def fill(self, work: Callable[[int, int, Arrays], object], outputs: Arrays, chunk: int) -> None:
        """Call `work(start, stop, rows)` for each chunk, where `rows` are its rows of `outputs`."""
        total = len(next(iter(outputs.values())))
        if self.executor is None:
            deque(self.map(functools.partial(_fill_in_place, work, outputs), total, chunk), maxlen=0)
            return
        layout = {name: (array.shape[1:], array.dtype) for name, array in outputs.items()}
        copies = self.map(functools.partial(_fill_a_copy, work, layout), total, chunk)
        for index, rows in enumerate(copies):
            for name, array in outputs.items():
                array[index * chunk : (index + 1) * chunk] = rows[name]

    def _submitter(self, work: Callable[[int, int], Any], cancel: np.ndarray) -> Callable[[int, int], Any]:
        if self.executor is None or isinstance(self.executor, ThreadPoolExecutor):
            pool: Any = self.executor or _pool(self.workers)
            return functools.partial(pool.submit, _run_cancellably, work, cancel)
        # Plain pickle, which executors use, cannot carry lambdas.
        return functools.partial(self.executor.submit, _run_pickled, cloudpickle.dumps(work))


def _run_cancellably(work: Callable[[int, int], Result], cancel: np.ndarray, start: int, stop: int) -> Result:
    _worker.cancel = cancel
    try:
        return work(start, stop)
    finally:
        _worker.cancel = None


_unpickle = functools.lru_cache(maxsize=4)(cloudpickle.loads)


def _run_pickled(work: bytes, start: int, stop: int) -> Any:
    return _unpickle(work)(start, stop)


def _fill_in_place(work: Callable[..., object], outputs: Arrays, start: int, stop: int) -> None:
    work(start, stop, {name: array[start:stop] for name, array in outputs.items()})


def _fill_a_copy(work: Callable[..., object], layout: Mapping[str, Any], start: int, stop: int) -> Arrays:
    rows = {name: np.empty((stop - start, *shape), dtype) for name, (shape, dtype) in layout.items()}
    work(start, stop, rows)
    return rows


def _wait(future: Any, progress: "_Progress") -> Any:
    # Short waits keep the bar moving, and let Ctrl-C through on every platform.
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(_SECONDS_BETWEEN_LOOKS)
        progress.show()
    return future.result()


class _Progress:
    """A bar on stderr: at once if asked for, otherwise once the work proves long and someone is looking."""

    def __init__(self, total: int, wanted: bool | None) -> None:
        self._total, self._done = total, 0
        self._bar: Any = None
        self._due = 0.0 if wanted else np.inf
        if wanted is None and ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
            self._due = time.monotonic() + _SECONDS_BEFORE_PROGRESS
        self._transient = not wanted

    def show(self, done: int = 0) -> None:
        self._done = max(self._done, done)
        if self._bar is None and time.monotonic() >= self._due:
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(console=Console(stderr=True), transient=self._transient)
            self._bar.add_task("Running", total=self._total)
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=self._done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
