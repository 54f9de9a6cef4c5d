"""Run an ensemble in fixed chunks, on threads or an executor, with progress and Ctrl-C.

Results arrive in chunk order, so an answer depends on the chunk size but never on the workers.
"""

import contextlib
import functools
import itertools
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ergode.checks import whole_number
from ergode.engine.cancellation import cancel_flag as cancel_flag
from ergode.engine.cancellation import inside_chunk, run_cancellably

Result = TypeVar("Result")
Arrays = Mapping[str, np.ndarray]

_SECONDS_BEFORE_PROGRESS = 1.0
_SECONDS_BETWEEN_LOOKS = 0.1
_CHUNKS_AHEAD_PER_WORKER = 4
# One launches while the other works on the last results.
_THREADS_PER_GPU = 2
_BYTES_ALWAYS_AVAILABLE = 2**27


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="ergode")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child inherits the pools but no threads.


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require_memory(size: float, remedy: str) -> None:
    """Refuse a result of `size` bytes at once, rather than be killed while filling it."""
    if size <= _BYTES_ALWAYS_AVAILABLE:
        return
    import psutil  # Slow to import.

    if size > (free := psutil.virtual_memory().available):
        raise ValueError(
            f"The result would take {size / 1e9:,.1f} GB of memory and {free / 1e9:,.1f} GB is free. {remedy}"
        )


@dataclass(frozen=True)
class Runner:
    """Where and how visibly chunks run. The first four fields are the keywords of every ensemble call.

    Only a caller that launches its kernels `on(runner.device)` may say `gpu_ready`. Others refuse a GPU.
    """

    threads: int | None = None
    executor: Any = None
    progress: bool | None = None
    device: str = "cpu"
    gpu_ready: bool = False

    def __post_init__(self) -> None:
        if self.threads is not None:
            object.__setattr__(self, "threads", whole_number(self.threads, "threads"))
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise ValueError(
                f"executor must be a concurrent.futures executor or a Dask client, not {self.executor!r}."
            )
        if self.device not in ("cpu", "cuda"):
            raise ValueError(f"device must be 'cpu' or 'cuda', not {self.device!r}.")
        if self.device == "cuda" and not self.gpu_ready:
            raise ValueError("This call does not run on a GPU. Use device='cpu'.")
        if self.device == "cuda" and not self.is_remote:
            from ergode.engine.cuda.driver import gpu

            gpu()

    @property
    def is_remote(self) -> bool:
        """Whether chunks run in other processes, which share no memory with this one."""
        return self.executor is not None and not isinstance(self.executor, ThreadPoolExecutor)

    @functools.cached_property
    def workers(self) -> int:
        if self.executor is None:
            return self.threads or available_cores()
        from ergode.engine.workers import worker_count  # It brings in multiprocessing, which few calls need.

        return worker_count(self.executor) or self.threads or available_cores()

    def map(
        self, work: Callable[[int, int], Result], total: int, chunk: int, is_brief: bool = False
    ) -> Iterator[Result]:
        """Yield `work(start, stop)` for each chunk of `range(total)`, in order.

        A single chunk that `is_brief` stays on this thread, where Ctrl-C has to wait for it.
        """
        starts = range(0, total, chunk)
        bounds = ((start, min(start + chunk, total)) for start in starts)
        stays = is_brief and total <= chunk and self.executor is None and not self.progress
        if stays or inside_chunk():  # Waiting for the pool from inside it could wait for ever.
            yield from itertools.starmap(work, bounds)
            return
        progress = _Progress(total, self.progress)
        wait = functools.partial(_wait, progress)
        if self.is_remote:
            from ergode.engine import workers

            results = workers.results(self.executor, work, starts, self.workers, wait)
        else:
            results = self._on_threads(work, bounds, wait)
        with contextlib.closing(progress), contextlib.closing(results):
            for number, result in enumerate(results, start=1):
                progress.show(min(number * chunk, total))
                yield result

    def _on_threads(
        self,
        work: Callable[[int, int], Result],
        bounds: Iterator[tuple[int, int]],
        wait: Callable[[Any], Any],
    ) -> Generator[Result, None, None]:
        threads = self.workers if self.device == "cpu" else _THREADS_PER_GPU
        pool: Any = self.executor or _pool(threads)
        cancel = np.zeros(1, np.int64)
        jobs = (pool.submit(run_cancellably, work, cancel, *pair) for pair in bounds)
        pending: deque = deque()
        try:
            pending.extend(itertools.islice(jobs, _CHUNKS_AHEAD_PER_WORKER * threads))
            while pending:
                result = wait(pending[0])
                pending.popleft()
                pending.extend(itertools.islice(jobs, 1))
                yield result
        finally:
            cancel[0] = 1
            for future in pending:
                future.cancel()

    def fill(
        self, work: Callable[[int, int, Arrays], object], outputs: Arrays, chunk: int, is_brief: bool = False
    ) -> None:
        """Call `work(start, stop, rows)` for each chunk, where `rows` are its rows of `outputs`."""
        total = len(next(iter(outputs.values())))
        if not self.is_remote:
            deque(
                self.map(functools.partial(_fill_in_place, work, outputs), total, chunk, is_brief), maxlen=0
            )
            return
        layout = {name: (array.shape[1:], array.dtype) for name, array in outputs.items()}
        copies = self.map(functools.partial(_fill_a_copy, work, layout), total, chunk)
        for index, rows in enumerate(copies):
            for name, array in outputs.items():
                array[index * chunk : (index + 1) * chunk] = rows[name]


def _fill_in_place(work: Callable[..., object], outputs: Arrays, start: int, stop: int) -> None:
    work(start, stop, {name: array[start:stop] for name, array in outputs.items()})


def _fill_a_copy(work: Callable[..., object], layout: Mapping[str, Any], start: int, stop: int) -> Arrays:
    rows = {name: np.empty((stop - start, *shape), dtype) for name, (shape, dtype) in layout.items()}
    work(start, stop, rows)
    return rows


def _wait(progress: "_Progress", future: Any) -> Any:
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
