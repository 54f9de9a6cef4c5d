"""The flag through which a running chunk is told to give up."""

import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np

Result = TypeVar("Result")


class _Worker(threading.local):
    cancel: np.ndarray | None = None


_worker = _Worker()
_NEVER_CANCELLED = np.zeros(1, np.int64)


def cancel_flag() -> np.ndarray:
    """One int64 that turns 1 when the chunk running on this thread should give up.

    Lane kernels watch it by themselves. Other long work should look at it now and then.
    """
    return _NEVER_CANCELLED if _worker.cancel is None else _worker.cancel


def inside_chunk() -> bool:
    return _worker.cancel is not None


def run_cancellably(work: Callable[[int, int], Result], cancel: np.ndarray, start: int, stop: int) -> Result:
    outer, _worker.cancel = _worker.cancel, cancel
    try:
        return work(start, stop)
    finally:
        _worker.cancel = outer
