"""Elementary and special functions for lanes, built from the primitive operations.

A lane's result depends on neither the width nor the other lanes. Elementary functions are within 2 ulp of
the true value, and follow NumPy at zeros, infinities, NaN and outside their domains. erf, erfc and gammaln
are within 2, 4 and 5 ulp, also far into the tail of erfc and beside the zeros of gammaln at 1 and 2.
gammaln of a negative number comes from the C library, and of -inf is inf, as in C but not in SciPy.
On a processor without fused multiply-add, the functions that rely on it come from the C library too.
"""

import functools
from collections.abc import Callable

from ergode.engine.expression import FLOAT, Expression, node, where
from ergode.engine.functions import rint
from ergode.engine.operations import snap
from ergode.engine.program import Program, record, recorder
from ergode.engine.vector_math import circular, exponentials, logarithms, powers, remainders, special
from ergode.engine.vector_math.parts import library

_FAMILIES = {
    exponentials: "exp exp2 expm1 sinh cosh tanh",
    logarithms: "log log2 log10 log1p",
    powers: "power cbrt hypot",
    circular: "sin cos tan arcsin arccos arctan arctan2",
    remainders: "fmod remainder floor_divide",
    special: "erf erfc gammaln",
}
ROUTINES: dict[str, Callable[..., Expression]] = {
    name: getattr(family, name) for family, names in _FAMILIES.items() for name in names.split()
} | {"snap": functools.partial(snap, where=where, rint=rint)}
_C_NAMES = {"power": "pow", "gamma": "tgamma", "arcsinh": "asinh", "arccosh": "acosh", "arctanh": "atanh"}


@functools.cache
def program(operation: str, arity: int, fuses: Callable[[], bool]) -> Program:
    """The routine behind an operation that no processor has an instruction for.

    `fuses` tells whether the target has fused multiply-add. Imitating one takes longer than all of `sin`.
    """
    inputs = [node("input", (), FLOAT, position, varying=True) for position in range(arity)]
    if operation in ROUTINES:
        own = record(lambda: recorder().statement("return", ROUTINES[operation](*inputs)))
        if all(each.operation != "fused_multiply_add" for each in own) or fuses():
            return own
    return record(
        lambda: recorder().statement("return", library(_C_NAMES.get(operation, operation), *inputs))
    )
