"""The operations that expressions are made of, each defined by the NumPy function it must match."""

from collections.abc import Callable
from typing import Any

import numpy as np

COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
BITWISE = frozenset({"and", "or", "xor", "not", "shift_left", "shift_right"})
ARITHMETIC = frozenset({"add", "subtract", "multiply", "negative", "floor_divide", "remainder"})

# One machine instruction each.
_PRIMITIVE = "divide sqrt absolute floor ceil trunc rint copysign"
# Built from those, in engine.vector_math.
_ELEMENTARY = (
    "exp exp2 expm1 log log2 log10 log1p power cbrt hypot fmod sin cos tan arcsin arccos arctan arctan2 "
    "sinh cosh tanh arcsinh arccosh arctanh"
)


def snap(value: Any, size: Any, where: Any = np.where, rint: Any = np.rint) -> Any:
    """The short decimal from which a value differs only by the rounding of terms of this size, or the value.

    Large values keep fewer places, so that the candidates stay far more than a rounding error apart.
    """
    scale = where(size < 1e3, 1e9, 1e4)
    nearest = rint(value * scale) / scale + 0.0 * size  # The sum turns -0 into 0.
    return where((abs(nearest - value) <= 2.0**-51 * size) & (size < 1e10), nearest, value)


NUMPY: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in (*COMPARISONS, *ARITHMETIC, *f"{_PRIMITIVE} {_ELEMENTARY}".split())
    },
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": lambda word, places: (np.uint64(word) >> np.uint64(places)).astype(np.int64),
    "to_bits": lambda number: np.float64(number).view(np.int64),
    "from_bits": lambda word: np.int64(word).view(np.float64),
    "snap": lambda value, size: snap(value, size)[()],
    "multiply_add": lambda a, b, c: a * b + c,
    "fused_multiply_add": lambda a, b, c: np.float64(np.longdouble(a) * b + c),
}

# Also built in engine.vector_math; the names are those of scipy.special.
SPECIAL = frozenset({"erf", "erfc", "gamma", "gammaln"})


def numpy_function(operation: str) -> Callable[..., Any]:
    if operation in SPECIAL:
        from scipy import special  # Slow to import, and seldom needed.

        return getattr(special, operation)
    return NUMPY[operation]
