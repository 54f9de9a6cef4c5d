"""Keeping BLAS to one thread during small calls."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from scipy import linalg  # noqa: F401  Its BLAS must be loaded before the controller looks for libraries.
from threadpoolctl import ThreadpoolController

_controller = functools.cache(lambda: ThreadpoolController().select(user_api="blas"))
_lock = threading.Lock()
_limits: list[Any] = []


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """In small calls threads gain nothing, and stall if cores are busy.

    The limit is the whole process's, so of calls that overlap, the first sets it and the last lifts it.
    """
    with _lock:
        _limits.append(None if _limits else _controller().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            if limit := _limits.pop():
                limit.restore_original_limits()
