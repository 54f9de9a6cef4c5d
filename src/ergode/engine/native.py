"""Numba compilation for scalar algorithms (eliminations, trees, graphs), and their random streams."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from numba.extending import register_jitable

from ergode.engine import generator
from ergode.engine.generator import State

Function = TypeVar("Function", bound=Callable[..., Any])

for _function in (generator.rotate, generator.advance, generator.scramble, generator.first_state):
    register_jitable(_function)


def native_with(**options: Any) -> Callable[[Function], Function]:
    """`native`, with further Numba options such as `inline` or `fastmath`."""
    options = {"nogil": True, "error_model": "numpy", **options}

    def compile_lazily(function: Function) -> Function:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # Numba found no folder that it may write its cache to.
            return numba.njit(**options)(function)

    return compile_lazily


def native(function: Function) -> Function:
    """Compile on first use, release the GIL and cache on disk.

    Only for Ergode's own functions: the cache does not notice a change in captured values.
    """
    return native_with()(function)


@native
def open_stream(key: np.ndarray, index: int) -> State:
    """The same stream that lanes derive from this key and index."""
    return generator.first_state((key[0], key[1], key[2], key[3]), np.uint64(index))


@native
def next_bits(state: State) -> tuple[np.uint64, State]:
    return generator.advance(state)


@native
def next_uniform(state: State) -> tuple[float, State]:
    """A uniform number strictly between 0 and 1."""
    bits, state = generator.advance(state)
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52, state
