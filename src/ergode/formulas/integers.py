"""Numba goes on where Python would raise or differ: its integers wrap at 64 bits, 2**-1 and 1 // 0 are 0,
math.sqrt(-1) is NaN, and a NaN passes through `max` and `int`. These compilers keep all that from a result.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import compiler, compiler_machinery, ir, ir_utils, types, untyped_passes
from numba.extending import overload

_PRODUCTS = (operator.mul, operator.imul)
_POWERS = (operator.pow, operator.ipow)
_SHIFTS = (operator.lshift, operator.ilshift)
_DIVISIONS = (operator.floordiv, operator.ifloordiv, operator.mod, operator.imod)
_LIMIT = 2.0**63


@numba.njit
def integer(value: float) -> int:
    if value != math.floor(value) or abs(value) >= _LIMIT:
        raise ValueError
    return int(value)


@numba.njit
def integers_in(values: np.ndarray) -> np.ndarray:
    if (values != np.floor(values)).any():
        raise ValueError
    return values.astype(np.int64)


def _by_type(choose: Callable[..., Any]) -> Callable[..., Any]:
    """A function for compiled code, whose body `choose` picks from the types of the arguments."""

    def stub(*values: Any) -> Any:
        raise NotImplementedError

    overload(stub, strict=False)(choose)
    return stub


def _are_integers(*kinds: Any) -> bool:
    return all(isinstance(kind, types.Integer) for kind in kinds)


@_by_type
def _real(value: Any) -> Any:
    return (lambda value: float(value)) if _are_integers(value) else lambda value: value


@_by_type
def _whole(value: Any) -> Any:
    if isinstance(value, types.BaseTuple) and any(isinstance(each, types.Float) for each in value):
        return lambda value: (_whole(value[0]),) + _whole(value[1:])  # noqa: RUF005
    return (lambda value: integer(value)) if isinstance(value, types.Float) else lambda value: value


@_by_type
def _index(key: Any, values: Any) -> Any:
    return (
        (lambda key, values: key) if isinstance(values, types.DictType) else lambda key, values: _whole(key)
    )


def _real_guard(passes: Callable[[float], bool]) -> Callable[..., Any]:
    """A function that returns its argument, but raises for a real number that does not pass."""
    compiled = numba.njit(passes)

    def checked(value: Any) -> Any:
        if not compiled(value):
            raise ValueError
        return value

    return _by_type(lambda value: checked if isinstance(value, types.Float) else lambda value: value)


def _guard(fits: Callable[[float, int], bool]) -> Callable[..., Any]:
    """A function of two operands that returns the left one, but raises for integers that do not fit."""
    compiled = numba.njit(fits)

    def checked(left: Any, right: Any) -> Any:
        if not compiled(float(left), right):
            raise OverflowError
        return left

    return _by_type(lambda left, right: checked if _are_integers(left, right) else lambda left, right: left)


_defined = _real_guard(lambda value: value == value)
_roundable = _real_guard(lambda value: abs(value) < _LIMIT)
_not_negative = _real_guard(lambda value: value >= 0 or value != value)
_ARGUMENT_GUARDS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((min, max), _defined),
    **dict.fromkeys((int, round, math.floor, math.ceil, math.trunc), _roundable),
    **dict.fromkeys((math.sqrt, math.log, math.log2, math.log10), _not_negative),
}
_GUARDS = {
    **dict.fromkeys((operator.add, operator.iadd), _guard(lambda left, right: abs(left + right) < _LIMIT)),
    **dict.fromkeys((operator.sub, operator.isub), _guard(lambda left, right: abs(left - right) < _LIMIT)),
    **dict.fromkeys(_PRODUCTS, _guard(lambda left, right: abs(left * right) < _LIMIT)),
    **dict.fromkeys(
        _POWERS, _guard(lambda left, right: abs(left) == 1 or (right >= 0 and abs(left) ** right < _LIMIT))
    ),
    **dict.fromkeys(_SHIFTS, _guard(lambda left, right: abs(left) * 2.0**right < _LIMIT)),
    **dict.fromkeys(_DIVISIONS, _guard(lambda left, right: right != 0)),
}


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _Check(compiler_machinery.FunctionPass):
    """Passes some operands through the functions above."""

    _name = "ergode_check"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        self._code = state.func_ir
        for block in self._code.blocks.values():
            statements, block.body, self._block = block.body, [], block
            for statement in statements:
                part = statement.value if isinstance(statement, ir.Assign) else statement
                operation = part.op if isinstance(part, ir.Expr) else type(part).__name__.lower()
                self.rewrite(part, operation)
                block.body.append(statement)
        self._code._definitions = ir_utils.build_definitions(self._code.blocks)
        return True

    def rewrite(self, part: Any, operation: str) -> None:
        if operation in ("binop", "inplace_binop") and part.fn in _GUARDS:
            part.lhs = self.through(_GUARDS[part.fn], part.lhs, part.rhs)
        elif operation == "call" and any(self.callee(part) is each for each in _ARGUMENT_GUARDS):
            guard = _ARGUMENT_GUARDS[self.callee(part)] if len(part.args) == 1 else _defined
            part.args = [self.through(guard, each) for each in part.args]

    def callee(self, call: Any) -> Any:
        return ir_utils.guard(self._constant, call.func)

    def _constant(self, variable: Any) -> Any:
        found = ir_utils.get_definition(self._code, variable)
        if isinstance(found, ir.Expr) and found.op == "getattr":
            return getattr(self._constant(found.value), found.attr, None)
        return found.value if isinstance(found, ir.Global | ir.FreeVar) else None

    def through(self, function: Any, *operands: Any) -> Any:
        place = operands[0].loc
        callee, result = (self._block.scope.make_temp(place) for _ in range(2))
        self._block.body.append(ir.Assign(ir.Global("integers", function, place), callee, place))
        self._block.body.append(ir.Assign(ir.Expr.call(callee, list(operands), (), place), result, place))
        return result


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _Widen(_Check):
    _name = "ergode_widen"

    def rewrite(self, part: Any, operation: str) -> None:
        if operation in ("binop", "inplace_binop") and part.fn in (*_PRODUCTS, *_POWERS):
            part.lhs = self.through(_real, part.lhs)
        elif operation in ("getitem", "setitem"):
            values = part.value if operation == "getitem" else part.target
            part.index = self.through(_index, part.index, values)
        elif operation == "call" and (self.callee(part) is range or self.callee(part) is slice):
            part.args = [self.through(_whole, each) for each in part.args]
        else:
            super().rewrite(part, operation)


class WithReals(compiler.CompilerBase):
    """Products and powers are real, and a whole real serves as an index or as the end of a range."""

    rewriting: type = _Widen

    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(self.rewriting, untyped_passes.GenericRewrites)
        passes.finalize()
        return [passes]


class WithIntegers(WithReals):
    """For code that needs true integers. A result that they cannot hold raises."""

    rewriting = _Check
