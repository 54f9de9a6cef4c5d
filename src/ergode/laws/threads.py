"""Keeping BLAS to one thread while an equation is solved."""

import functools
from contextlib import AbstractContextManager
from typing import Any

from scipy import linalg  # noqa: F401  Its BLAS must be loaded before the controller looks for libraries.
from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)


def one_blas_thread() -> AbstractContextManager[Any]:
    """The solvers make thousands of small calls. Threads gain nothing there, and stall if cores are busy."""
    return _controller().limit(limits=1, user_api="blas")
