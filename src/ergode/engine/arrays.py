"""Arrays of expressions, so that NumPy code can be traced unchanged.

Importing this module also teaches single expressions to answer NumPy's functions. Whatever is not
supported raises TypeError, and the formula is then compiled another way.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np

from ergode.engine import functions, operations
from ergode.engine.expression import BOOL, FLOAT, Expression, apply, cast, kind_of, power, where

# Tracing unrolls array code, which beyond this size is slower to compile than a loop is to run.
MOST_TRACED_ENTRIES = 50_000
MOST_COMPARED_KNOTS = 64
# Up to this size, code for each entry is quick to compile and runs faster than a loop.
SHORT = 32
_SINGLE = (Expression, int, float, np.generic)


class Deferred:
    """An array whose entries are made on demand, so that work on it can become a loop. See `engine.lazy`."""

    shape: tuple[int, ...]

    @classmethod
    def mapped(cls, function: Callable[..., Any], *values: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def product(cls, left: Any, right: Any) -> Any:
        raise NotImplementedError


# While this is set, work on long arrays of numbers is deferred too, for `engine.sums` to compile.
deferring: ContextVar[type[Deferred] | None] = ContextVar("deferring", default=None)


def holds_expressions(array: np.ndarray) -> bool:
    return array.dtype == object and any(isinstance(entry, Expression) for entry in array.flat)


def _deferrer(values: tuple[Any, ...]) -> type[Deferred] | None:
    """The class that takes over an operation on these values, if one does."""
    chosen = None
    for value in values:
        if isinstance(value, Deferred):
            chosen = type(value)
        elif isinstance(value, np.ndarray) and value.size > SHORT:
            if holds_expressions(value):  # They exist already, and a loop could not index them cheaply.
                return None
            chosen = chosen or deferring.get()
    return chosen


def _real(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: function(*[cast(value, FLOAT) for value in values])


def _logical(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: function(*(cast(value, BOOL) for value in values))


def select(condition: Any, chosen: Any, otherwise: Any) -> Expression:
    """`where` for formulas, whose numbers are all real."""
    if kind_of(chosen) is BOOL and kind_of(otherwise) is BOOL:
        return where(condition, chosen, otherwise)
    return where(condition, cast(chosen, FLOAT), otherwise)


def _log_add_exp(first: Expression, second: Expression) -> Expression:
    gap = where(first == second, 0.0, -abs(first - second))  # Equal infinities have no difference.
    return functions.maximum(first, second) + functions.log1p(functions.exp(gap))


def _times_log(logarithm: Callable[[Expression], Expression]) -> Callable[..., Expression]:
    return lambda x, y: where((x == 0) & ~functions.isnan(y), 0.0, x * logarithm(y))


_OPERATIONS = {*operations.NUMPY, *operations.SPECIAL} - {*operations.BITWISE, "snap"}

# By the name of the ufunc, in NumPy or in scipy.special.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: _real(functools.partial(apply, name)) for name in _OPERATIONS},
    **{f"logical_{name}": _logical(functools.partial(apply, name)) for name in ("and", "or", "xor", "not")},
    **{f"bitwise_{name}": functools.partial(apply, name) for name in ("and", "or", "xor")},
    **{
        name: _real(function)  # type: ignore[arg-type]
        for name, function in {
            "power": power,
            "float_power": power,
            "positive": operator.pos,
            "conjugate": operator.pos,
            "fabs": abs,
            "greater": operator.gt,
            "greater_equal": operator.ge,
            "maximum": functions.maximum,
            "minimum": functions.minimum,
            "fmax": lambda a, b: where(functions.isnan(a) | ((b == b) & (a < b)), b, a),
            "fmin": lambda a, b: where(functions.isnan(a) | ((b == b) & (b < a)), b, a),
            "clip": functions.clip,
            "sign": functions.sign,
            "isnan": functions.isnan,
            "isfinite": functions.isfinite,
            "isinf": lambda x: abs(x) == np.inf,
            "square": lambda x: x * x,
            "reciprocal": lambda x: 1 / x,
            "heaviside": lambda x, middle: where(x == 0, middle, (functions.sign(x) + 1) / 2),
            "deg2rad": lambda x: x * (math.pi / 180),
            "radians": lambda x: x * (math.pi / 180),
            "rad2deg": lambda x: x * (180 / math.pi),
            "degrees": lambda x: x * (180 / math.pi),
            "logaddexp": _log_add_exp,
            "expit": lambda x: 1 / (1 + functions.exp(-x)),
            "log_expit": lambda x: -_log_add_exp(cast(0.0), -x),
            "logit": lambda p: functions.log(p / (1 - p)),
            "ndtr": lambda x: functions.erfc(x * -math.sqrt(0.5)) / 2,
            "xlogy": _times_log(functions.log),
            "xlog1py": _times_log(functions.log1p),
        }.items()
    },
    "invert": operator.invert,
}

_REDUCTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "add": functions.total,
    "logical_or": functions.any_of,
    "logical_and": functions.all_of,
}


def is_symbolic(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object
    return isinstance(value, Expression | Deferred)


def plain(value: Any) -> np.ndarray:
    """Numbers, expressions or nested sequences of them, as an ordinary object array."""
    if isinstance(value, np.ndarray) and value.size > MOST_TRACED_ENTRIES:
        raise TypeError(f"An array of {value.size} entries is too long to trace.")
    return np.asarray(value, dtype=object)


def wrap(value: Any) -> Any:
    """An object array as a `SymbolicArray`, or its one entry if it has no axes."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.view(SymbolicArray) if value.ndim else value[()]
    return value


def elementwise(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function of expressions to each entry, broadcasting."""
    if all(isinstance(value, _SINGLE) for value in values):
        return function(*values)
    if deferrer := _deferrer(values):
        return deferrer.mapped(function, *values)
    return each_entry(function, *values)


def each_entry(function: Callable[..., Any], *values: Any) -> Any:
    """`elementwise`, at once."""
    entries = np.broadcast(*map(plain, values))
    if entries.size > MOST_TRACED_ENTRIES:
        raise TypeError(f"An array of {entries.size} entries is too long to trace.")
    result = np.empty(entries.size, dtype=object)
    for position, entry in enumerate(entries):
        result[position] = function(*entry)
    return wrap(result.reshape(entries.shape))


def combine(name: str, entries: list[Any]) -> Any:
    """Reduce a list by the ufunc of this name."""
    return _REDUCTIONS[name](entries) if name in _REDUCTIONS else functools.reduce(ELEMENTWISE[name], entries)


def _reduce(name: str, values: Any, axis: Any = 0, keepdims: bool = False, dtype: Any = None) -> Any:
    values = plain(values)
    axes = np.lib.array_utils.normalize_axis_tuple(range(values.ndim) if axis is None else axis, values.ndim)
    moved = np.moveaxis(values, axes, range(values.ndim - len(axes), values.ndim))
    result = np.empty(moved.shape[: values.ndim - len(axes)], dtype=object)
    for position in np.ndindex(result.shape):
        result[position] = combine(name, list(moved[(*position, ...)].flat))
    return wrap(np.expand_dims(result, axes) if keepdims else result)


def inner(row: Iterable[Any], column: Iterable[Any]) -> Expression:
    pairs = [(cast(a, FLOAT), cast(b, FLOAT)) for a, b in zip(row, column, strict=True)]
    result = cast(0.0)
    for a, b in pairs:
        # Dropping the known zeros lets a sparse matrix cost what its entries do.
        if not (a.equals(0) or b.equals(0)):
            result = a * b if result.equals(0) else functions.multiply_add(a, b, result)
    return result


def _matrix_product(left: Any, right: Any) -> Any:
    if deferrer := _deferrer((left, right)):
        return deferrer.product(left, right)
    left, right = plain(left), plain(right)
    if not (1 <= left.ndim <= 2 and 1 <= right.ndim <= 2):
        raise TypeError("Only products of vectors and matrices can be traced.")
    if left.shape[-1] != len(right):
        raise ValueError(f"The shapes {left.shape} and {right.shape} do not fit for a matrix product.")
    result = np.empty(left.shape[:-1] + right.shape[1:], dtype=object)
    if result.size * len(right) > MOST_TRACED_ENTRIES:
        raise TypeError("The matrix product is too large to trace.")
    for position in np.ndindex(result.shape):
        result[position] = inner(left[position[: left.ndim - 1]], right.T[position[left.ndim - 1 :]])
    return wrap(result)


def _answer_ufunc(
    _self: Any, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any
) -> Any:
    name = ufunc.__name__
    if any(
        not isinstance(each, Expression | np.ndarray | np.generic | int | float | list | tuple)
        for each in inputs
    ):
        return NotImplemented
    if options.pop("where", True) is not True or (name not in ELEMENTWISE and name != "matmul"):
        raise TypeError(f"{name} cannot be traced.")
    if method == "__call__" and not options:
        result = _matrix_product(*inputs) if name == "matmul" else elementwise(ELEMENTWISE[name], *inputs)
    elif method == "reduce":
        result = _reduce(name, *inputs, **options)
    elif method in ("accumulate", "outer"):
        options.pop("dtype", None)
        result = wrap(getattr(np.frompyfunc(ELEMENTWISE[name], 2, 1), method)(*map(plain, inputs), **options))
    else:
        raise TypeError(f"{name}.{method} cannot be traced with these options.")
    if out is None:
        return result
    out[0][...] = result
    return out[0]


def _norm(values: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and (ord != 2 or (axis is None and np.ndim(values) != 1)):
        raise TypeError("Only the Euclidean norm can be traced.")
    return np.sqrt(_reduce("add", values * values, axis, keepdims))


def _mean(values: Any, axis: Any = None, keepdims: bool = False) -> Any:
    sums = _reduce("add", values, axis, keepdims)
    return sums / (np.size(values) // np.size(sums))


def _variance(values: Any, axis: Any = None, ddof: int = 0) -> Any:
    sums = _reduce("add", (values - _mean(values, axis, keepdims=True)) ** 2, axis)
    return sums / (np.size(values) // np.size(sums) - ddof)


def _interpolate(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    knots, levels = plain(xp), plain(fp)
    if not 0 < len(knots) == len(levels) <= MOST_COMPARED_KNOTS:
        raise TypeError("The table is too long to trace.")

    def at(point: Expression) -> Expression:
        slope: Any
        knot, level, slope = knots[0], levels[0] if left is None else left, 0.0
        for start, end, low, high in zip(knots, knots[1:], levels, levels[1:], strict=False):
            past, rise = point >= start, cast(high - low, FLOAT) / (end - start)
            knot, level, slope = (
                select(past, start, knot),
                select(past, low, level),
                select(past, rise, slope),
            )
        beyond = select(point == knots[-1], levels[-1], levels[-1] if right is None else right)
        inside = level + slope * select(point < knot, 0.0, point - knot)  # Not 0 * -inf.
        return select(point >= knots[-1], beyond, inside)

    return elementwise(at, x)


def _without_nan(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    largest = np.finfo(float).max
    x = np.where(x == np.inf, largest if posinf is None else posinf, x)
    x = np.where(x == -np.inf, -largest if neginf is None else neginf, x)
    return np.where(np.isnan(x), nan, x)


ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: lambda condition, chosen, otherwise: elementwise(select, condition, chosen, otherwise),
    np.clip: lambda values, a_min, a_max: np.minimum(
        np.maximum(values, -np.inf if a_min is None else a_min), np.inf if a_max is None else a_max
    ),
    np.dot: _matrix_product,
    np.linalg.norm: _norm,
    np.mean: _mean,
    np.var: _variance,
    np.std: lambda *arguments, **options: np.sqrt(_variance(*arguments, **options)),
    np.interp: _interpolate,
    np.nan_to_num: _without_nan,
    np.ndim: lambda values: plain(values).ndim,
    np.round: lambda values, decimals=0: np.rint(values * 10.0**decimals) / 10.0**decimals,
}


def _answer_function(_self: Any, function: Any, types: Any, arguments: Any, options: Any) -> Any:
    if not all(issubclass(each, Expression | np.ndarray) for each in types):
        return NotImplemented
    if function in ARRAY_FUNCTIONS:
        return ARRAY_FUNCTIONS[function](*arguments, **options)
    arguments = [
        plain(each).view(SymbolicArray) if isinstance(each, Expression) else each for each in arguments
    ]
    return wrap(
        np.ndarray.__array_function__(np.empty(0), function, (np.ndarray,), tuple(arguments), options)
    )


class SymbolicArray(np.ndarray):
    """An object array of expressions and numbers, whose comparisons and functions stay symbolic."""

    __array_ufunc__ = _answer_ufunc
    __array_function__: Any = _answer_function

    def dot(self, other: Any) -> Any:  # type: ignore[override]
        return _matrix_product(self, other)

    def mean(self, axis: Any = None, keepdims: bool = False) -> Any:  # type: ignore[override]
        return _mean(self, axis, keepdims)

    def var(self, axis: Any = None, ddof: int = 0) -> Any:  # type: ignore[override]
        return _variance(self, axis, ddof)

    def astype(self, dtype: Any, casting: str = "unsafe", **_: Any) -> Any:  # type: ignore[override]
        if casting != "unsafe":  # That is how a caller asks whether these are plain numbers.
            raise TypeError("Expressions cannot be cast to numbers.")
        # While a function is traced, `float` and `int` are stand-ins that carry the type they replace.
        dtype = np.dtype(getattr(dtype, "__wrapped__", dtype))
        if dtype.kind == "b":
            return elementwise(lambda value: cast(value, BOOL), self)
        if dtype not in (np.float64, np.int64):
            raise TypeError("Only conversions to float, int and bool can be traced.")
        return elementwise(ELEMENTWISE["trunc" if dtype.kind == "i" else "positive"], self)


Expression.astype = SymbolicArray.astype  # type: ignore[attr-defined]
Expression.__array_ufunc__ = _answer_ufunc
Expression.__array_function__ = _answer_function  # type: ignore[attr-defined]
