"""Elementary and special functions for lanes, built from the primitive operations."""

import functools
from collections.abc import Callable

from ergode.engine.expression import FLOAT, Expression, cast, node
from ergode.engine.program import Program, record, recorder


def library(name: str, *values: Expression) -> Expression:
    """The C library's function of that name, called once for each lane: right everywhere, but slow."""
    return node("library", tuple(cast(value, FLOAT) for value in values), FLOAT, name)


_C_NAMES = {"power": "pow", "gamma": "tgamma", "gammaln": "lgamma"}


def _remainder(x: Expression, y: Expression) -> Expression:
    from ergode.engine.expression import where

    rest = library("fmod", x, y)
    return where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _floor_divide(x: Expression, y: Expression) -> Expression:
    from ergode.engine.functions import rint

    return rint((x - _remainder(x, y)) / y)


ROUTINES: dict[str, Callable[..., Expression]] = {"remainder": _remainder, "floor_divide": _floor_divide}


@functools.cache
def program(operation: str, arity: int) -> Program:
    """The routine behind an operation that no processor has an instruction for."""
    name = _C_NAMES.get(operation, operation.replace("arc", "a"))
    routine = ROUTINES.get(operation, functools.partial(library, name))
    inputs = [node("input", (), FLOAT, position, varying=True) for position in range(arity)]
    return record(lambda: recorder().statement("return", routine(*inputs)))
