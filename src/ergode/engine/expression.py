"""Symbolic values: the common form of users' formulas and of the arithmetic in kernels.

An expression is an immutable node in a graph. Equal nodes are one object, so shared work is shared
and `is` compares structure. The operators build new nodes, which makes plain Python arithmetic a
description that can be differentiated, evaluated by NumPy or compiled for any number of lanes.
"""

from __future__ import annotations

import contextlib
import enum
import math
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

import numpy as np

from ergode.engine import operations


class Kind(enum.IntEnum):
    """The type of a value, in order of promotion. INT wraps at 64 bits, and its `>>` is logical."""

    BOOL = 0
    INT = 1
    FLOAT = 2


BOOL, INT, FLOAT = Kind
DTYPES = {BOOL: np.bool_, INT: np.int64, FLOAT: np.float64}

# Whole powers up to here are multiplied out, which rounds at most a few times.
_LARGEST_MULTIPLIED_POWER = 16

_NUMBERS = (int, float, np.number, np.bool_)
_PACKAGE = str(Path(__file__).parents[1])


class Decider(Protocol):
    """While a user's function is traced, this picks one way through it."""

    def decide(self, condition: Expression) -> bool: ...

    def index(self, value: Expression) -> int: ...


branch_decider: ContextVar[Decider | None] = ContextVar("branch_decider", default=None)


def _operator(function: Callable[[Any, Any], Expression], reflected: bool = False) -> Any:
    def method(self: Expression, other: Any) -> Any:
        if type(other) is Expression or isinstance(other, _NUMBERS):
            return function(other, self) if reflected else function(self, other)
        return NotImplemented

    return method


class Expression:
    """One node. `varying` says whether lanes may differ; `payload` is a constant's value or a name."""

    __slots__ = ("__weakref__", "arguments", "kind", "operation", "payload", "varying")
    operation: str
    arguments: tuple[Expression, ...]
    kind: Kind
    payload: Any
    varying: bool

    # Set by the layer that knows arrays of expressions, so that NumPy's functions accept them.
    __array_ufunc__: Any = None

    @property
    def is_constant(self) -> bool:
        return self.operation == "constant"

    def equals(self, number: float) -> bool:
        """Whether this is that very constant."""
        return self.operation == "constant" and self.payload == number

    __hash__ = object.__hash__
    __add__ = _operator(lambda a, b: apply("add", a, b))
    __radd__ = _operator(lambda a, b: apply("add", a, b), reflected=True)
    __sub__ = _operator(lambda a, b: apply("subtract", a, b))
    __rsub__ = _operator(lambda a, b: apply("subtract", a, b), reflected=True)
    __mul__ = _operator(lambda a, b: apply("multiply", a, b))
    __rmul__ = _operator(lambda a, b: apply("multiply", a, b), reflected=True)
    __truediv__ = _operator(lambda a, b: apply("divide", a, b))
    __rtruediv__ = _operator(lambda a, b: apply("divide", a, b), reflected=True)
    __floordiv__ = _operator(lambda a, b: apply("floor_divide", a, b))
    __rfloordiv__ = _operator(lambda a, b: apply("floor_divide", a, b), reflected=True)
    __mod__ = _operator(lambda a, b: apply("remainder", a, b))
    __rmod__ = _operator(lambda a, b: apply("remainder", a, b), reflected=True)
    __pow__ = _operator(lambda a, b: power(a, b))
    __rpow__ = _operator(lambda a, b: power(a, b), reflected=True)
    __and__ = __rand__ = _operator(lambda a, b: apply("and", a, b))
    __or__ = __ror__ = _operator(lambda a, b: apply("or", a, b))
    __xor__ = __rxor__ = _operator(lambda a, b: apply("xor", a, b))
    __lshift__ = _operator(lambda a, b: apply("shift_left", a, b))
    __rlshift__ = _operator(lambda a, b: apply("shift_left", a, b), reflected=True)
    __rshift__ = _operator(lambda a, b: apply("shift_right", a, b))
    __rrshift__ = _operator(lambda a, b: apply("shift_right", a, b), reflected=True)
    __lt__ = _operator(lambda a, b: apply("less", a, b))
    __gt__ = _operator(lambda a, b: apply("less", a, b), reflected=True)
    __le__ = _operator(lambda a, b: apply("less_equal", a, b))
    __ge__ = _operator(lambda a, b: apply("less_equal", a, b), reflected=True)
    __eq__ = _operator(lambda a, b: apply("equal", a, b))
    __ne__ = _operator(lambda a, b: apply("not_equal", a, b))

    def __neg__(self) -> Expression:
        return apply("negative", self)

    def __pos__(self) -> Expression:
        return self

    def __abs__(self) -> Expression:
        return where(self < 0, -self, self) if self.kind is INT else apply("absolute", self)

    def __invert__(self) -> Expression:
        return apply("not", self)

    def __bool__(self) -> bool:
        if self.is_constant:
            return bool(self.payload)
        if (decider := branch_decider.get()) is None:
            # From Python 3.13, dataclasses ask `==` even of fields that are one and the same object.
            if self.operation == "equal" and self.arguments[0] is self.arguments[1]:
                return True
            raise TypeError("A symbolic value is neither true nor false yet. Use where() or when().")
        return decider.decide(cast(self, BOOL))

    def __index__(self) -> int:
        if (decider := branch_decider.get()) is None or _is_ours(sys._getframe(1)):
            raise TypeError("A symbolic value is no number yet.")
        return decider.index(self)

    def __repr__(self) -> str:
        return f"<{self.operation}{'' if self.payload is None else f' {self.payload!r}'}>"


_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Expression] = weakref.WeakValueDictionary()
_nodes_lock = threading.RLock()
_traces: list[None] = []


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def _guarded_hash(self: Expression) -> int:
    if branch_decider.get() is not None and not _is_ours(sys._getframe(1)):
        raise TypeError("A symbolic value cannot be looked up in a set or a dict.")
    return object.__hash__(self)


@contextlib.contextmanager
def refusing_look_ups() -> Iterator[None]:
    """Around the trace of a user's function, where `day in {5, 6}` would look the node itself up, and miss.

    A hash written in Python halves the speed of all work on graphs, so it is in place only meanwhile.
    """
    with _nodes_lock:
        _traces.append(None)
        Expression.__hash__ = _guarded_hash  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        with _nodes_lock:
            _traces.pop()
            if not _traces:
                Expression.__hash__ = object.__hash__  # type: ignore[method-assign, assignment]


def node(
    operation: str,
    arguments: tuple[Expression, ...],
    kind: Kind,
    payload: Any = None,
    varying: bool | None = None,
) -> Expression:
    """The one node with these parts, unsimplified. It varies if an argument does, unless told."""
    if varying is None:
        varying = False
        for argument in arguments:
            varying = varying or argument.varying
    # As text, 0.0 differs from -0.0 and NaN equals itself.
    identity = repr(payload) if operation == "constant" and (not payload or payload != payload) else payload
    key = (operation, kind, identity, varying, *map(id, arguments))
    if (found := _nodes.get(key)) is not None:
        return found
    new = Expression()
    new.operation, new.arguments, new.kind = operation, arguments, kind
    new.payload, new.varying = payload, varying
    with _nodes_lock:
        return _nodes.setdefault(key, new)


def constant(value: Any, kind: Kind) -> Expression:
    if kind is INT:
        value = (int(value) + 2**63) % 2**64 - 2**63
    else:
        value = float(value) if kind is FLOAT else bool(value)
    return node("constant", (), kind, value)


def symbol(name: str, kind: Kind = FLOAT) -> Expression:
    """A named unknown, to be substituted or given a value later."""
    return node("symbol", (), kind, name, varying=True)


def element(buffer: str, index: Any, kind: Kind = FLOAT) -> Expression:
    """An entry of a read-only float64 or int64 array. The index must be in range in every lane."""
    return node("element", (cast(index, INT),), kind, buffer)


def kind_of(value: Any) -> Kind:
    if isinstance(value, Expression):
        return value.kind
    if isinstance(value, (float, np.floating)):
        return FLOAT
    if isinstance(value, (bool, np.bool_)):
        return BOOL
    if isinstance(value, (int, np.integer)):
        return INT
    raise TypeError(f"Expected a number, not {type(value).__name__}.")


def cast(value: Any, kind: Kind | None = None) -> Expression:
    """A number or an expression as an expression of that kind. FLOAT to INT rounds toward zero."""
    if not isinstance(value, Expression):
        own = kind_of(value)
        return constant(value, own if kind is None else kind)
    if kind is None or value.kind is kind:
        return value
    if value.is_constant and math.isfinite(value.payload):
        return constant(value.payload, kind)
    if kind is BOOL:
        inner = value.arguments[0] if value.operation == "cast" else value
        return inner if inner.kind is BOOL else apply("not_equal", value, 0)
    return node("cast", (value,), kind)


def _signature(operation: str, values: tuple[Any, ...]) -> tuple[Kind, Kind]:
    """The kind that an operation's arguments are promoted to, and the kind of its result."""
    widest = max(map(kind_of, values))
    if operation in operations.COMPARISONS:
        return max(widest, INT), BOOL
    if operation in operations.BITWISE:
        if widest is FLOAT:
            raise TypeError(f"'{operation}' needs conditions or integers, not real numbers.")
        return widest, widest
    if operation in operations.ARITHMETIC and widest is not FLOAT:
        # In `(x > 0) * 3`, the 3 is a real number that happens to be written without a point.
        kinds = {value.kind for value in values if isinstance(value, Expression)}
        common = FLOAT if kinds == {BOOL} else max(widest, INT)
        return common, common
    return (INT if operation == "from_bits" else FLOAT), (INT if operation == "to_bits" else FLOAT)


def apply(operation: str, *values: Any) -> Expression:
    """Apply an operation named in `operations.NUMPY`, folding whatever needs no computing."""
    common, kind = _signature(operation, values)
    arguments = tuple([cast(value, common) for value in values])
    for argument in arguments:
        if argument.operation != "constant":
            simpler = _simplify(operation, arguments)
            return node(operation, arguments, kind) if simpler is None else simpler
    with np.errstate(all="ignore"):
        numbers = (DTYPES[common](argument.payload) for argument in arguments)
        return constant(operations.numpy_function(operation)(*numbers), kind)


def _simplify(operation: str, arguments: tuple[Expression, ...]) -> Expression | None:
    """Only identities that also hold for NaN and infinity: `0*x` stays."""
    first, last = arguments[0], arguments[-1]
    if (
        first.kind is FLOAT
        and operation != "negative"
        and "constant" not in (first.operation, last.operation)
    ):
        return None
    if operation in ("add", "multiply", "and", "or"):
        for this, other in ((first, last), (last, first)):
            if operation == "add" and this.operation == "ramp" and not other.varying:
                return node("ramp", (this.arguments[0] + other,), INT, varying=True)
            if (operation == "add" and this.equals(0)) or (operation == "multiply" and this.equals(1)):
                return other
            if operation in ("and", "or") and this.kind is BOOL and (this.is_constant or this is other):
                return other if this is other or this.payload == (operation == "and") else this
    if (operation == "subtract" and last.equals(0)) or (operation == "divide" and last.equals(1)):
        return first
    if operation == "divide" and last.is_constant and abs(math.frexp(last.payload)[0]) == 0.5:
        return first * (1 / last.payload) if 1e-300 < abs(last.payload) < 1e300 else None
    if operation in ("not", "negative") and first.operation == operation:
        return first.arguments[0]
    return None


def where(condition: Any, chosen: Any, otherwise: Any) -> Expression:
    """Both sides are computed, so a NaN on the side not chosen does no harm."""
    kind = max(kind_of(chosen), kind_of(otherwise))
    condition, chosen, otherwise = cast(condition, BOOL), cast(chosen, kind), cast(otherwise, kind)
    if condition.is_constant or chosen is otherwise:
        return otherwise if condition.equals(False) else chosen
    if kind is BOOL and chosen.is_constant:
        return condition | otherwise if chosen.payload else ~condition & otherwise
    if kind is BOOL and otherwise.is_constant:
        return ~condition | chosen if otherwise.payload else condition & chosen
    return node("where", (condition, chosen, otherwise), kind)


def power(base: Any, exponent: Any) -> Expression:
    base, exponent = cast(base, FLOAT), cast(exponent, FLOAT)
    if exponent.is_constant and not base.is_constant:
        number = exponent.payload
        if number == 0.5:
            return apply("sqrt", base)
        if number.is_integer() and abs(number) <= _LARGEST_MULTIPLIED_POWER:
            product = _multiply_out(base, int(abs(number)))
            return product if number >= 0 else 1 / product
    return apply("power", base, exponent)


def _multiply_out(base: Expression, count: int) -> Expression:
    if count < 2:
        return base if count else constant(1, FLOAT)
    half = _multiply_out(base, count // 2)
    return half * half * base if count % 2 else half * half


def rebuild(original: Expression, arguments: tuple[Expression, ...]) -> Expression:
    """The same operation on other arguments."""
    operation = original.operation
    if all(map(operator.is_, arguments, original.arguments)):
        return original
    if operation == "where":
        return where(*arguments)
    if operation == "cast":
        return cast(arguments[0], original.kind)
    if operation == "power":
        return power(*arguments)
    if operation in operations.NUMPY or operation in operations.SPECIAL:
        return apply(operation, *arguments)
    always_varies = operation in ("call", "draw", "ramp")
    return node(operation, arguments, original.kind, original.payload, True if always_varies else None)
