"""How this package compiles its loops, and the random integers that they draw."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from ergode.engine.generator import State, advance
from ergode.engine.native import native_with

# Nothing here allocates, so references to arrays need not be counted. A helper is called only from
# compiled code, and compiles faster for having no entry from Python.
kernel = native_with(_nrt=False)
helper = register_jitable(_nrt=False, error_model="numpy", no_cfunc_wrapper=True)


@helper
def below(count: int, stream: State) -> tuple[Any, State]:
    """A uniform integer in range(count), for a count up to 2^31."""
    bits, stream = advance(stream)
    high, low, size = bits >> np.uint64(32), bits & np.uint64(0xFFFFFFFF), np.uint64(count)
    return np.int64((high * size + (low * size >> np.uint64(32))) >> np.uint64(32)), stream
