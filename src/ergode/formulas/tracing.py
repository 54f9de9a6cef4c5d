"""The first tier: call a user's function on expressions, which yields its formula."""

import bisect
import builtins
import functools
import math
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval

from ergode.distributions import Distribution
from ergode.distributions.base import one_call, settled
from ergode.engine import arrays, captures, functions, lazy
from ergode.engine.cpu.scalar_calls import SpecialFunction
from ergode.engine.expression import BOOL, FLOAT, Expression, cast
from ergode.engine.graph import walk
from ergode.engine.selections import Selection
from ergode.formulas import failures, scipy_laws
from ergode.formulas.branches import UntraceableError, explore
from ergode.formulas.cloning import Cloner, catches_exceptions, is_library, is_users_object
from ergode.formulas.lookups import indexable, interpolate, is_spline, search_sorted, spline_at
from ergode.formulas.stored import StoredArray, for_tracing, spelled_out

_MOST_NODES = 20_000


def _symbolic(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_symbolic, value))
    return isinstance(value, Distribution | StoredArray) or arrays.is_symbolic(value)


def _drawn(value: Any) -> Any:
    return value.as_draw() if isinstance(value, Distribution) else spelled_out(value)


def _either(
    original: Callable[..., Any], symbolic: Callable[..., Any], spelled: bool = True
) -> Callable[..., Any]:
    def call(*values: Any, **options: Any) -> Any:
        if _symbolic(values):
            return symbolic(*(map(_drawn, values) if spelled else values), **options)
        return original(*values, **options)

    call.__wrapped__ = original  # type: ignore[attr-defined]
    return call


def _extreme(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*values: Any, **options: Any) -> Any:
        items = list(values[0] if len(values) == 1 else values)
        if options or not _symbolic(items):
            return original(items, **options)
        return functools.reduce(arrays.ELEMENTWISE[name], map(_drawn, items))

    return call


def _logarithm(value: Any, base: Any = None) -> Any:
    return np.log(value) if base is None else np.log(value) / np.log(base)


def _hypotenuse(*sides: Any) -> Any:
    return functools.reduce(np.hypot, sides, 0.0) if len(sides) != 2 else np.hypot(*sides)


_MATH_NAMES = {name: name.replace("a", "arc", 1) for name in "asin acos atan atan2 asinh acosh atanh".split()}
_MATH_NAMES |= {"pow": "power", "lgamma": "gammaln"}
_SYMBOLIC: dict[Any, Callable[..., Any]] = {
    **{
        function: arrays.ELEMENTWISE[_MATH_NAMES.get(name, name)]
        for name, function in vars(math).items()
        if _MATH_NAMES.get(name, name) in arrays.ELEMENTWISE and name != "remainder"
    },
    math.log: _logarithm,
    math.hypot: _hypotenuse,
    math.factorial: lambda n: arrays.ELEMENTWISE["gamma"](n + 1),
    math.fsum: functions.total,
    builtins.float: lambda value: cast(value, FLOAT),
    builtins.bool: lambda value: cast(value, BOOL),
    builtins.int: arrays.ELEMENTWISE["trunc"],
    builtins.round: np.round,
    np.float64: lambda value: cast(value, FLOAT),
}
_STAND_INS = {original: _either(original, symbolic) for original, symbolic in _SYMBOLIC.items()}
_STAND_INS |= {builtins.min: _extreme(min, "minimum"), builtins.max: _extreme(max, "maximum")}
_STAND_INS |= {
    function: _either(function, functools.partial(search_sorted, side=side), spelled=False)
    for function, side in ((bisect.bisect_left, "left"), (bisect.bisect_right, "right"))
}
_STAND_INS[builtins.sum] = lambda values, *start, **named: sum(
    [values.sum()] if isinstance(values, Selection) else values, *start, **named
)
_STAND_INS |= {builtins.range: lambda *ends: lazy.unrollable(range(*ends))}
_ORIGINALS = {stand_in: original for original, stand_in in _STAND_INS.items()}
_BLANK_ARRAYS = (np.zeros, np.ones, np.empty, np.full, np.zeros_like, np.ones_like, np.empty_like)


def _blank_array(create: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """An array of reals may be about to receive expressions."""

    def call(*values: Any, **options: Any) -> Any:
        made = _numpy_call(np.zeros if create is np.empty else create, *values, **options)
        if made.dtype == object and create is np.empty_like:
            made[...] = 0.0
        return arrays.wrap(arrays.plain(made)) if made.dtype == np.float64 else made

    return call


def _numpy_call(function: Callable[..., Any], *values: Any, **options: Any) -> Any:
    if "dtype" in options:
        options["dtype"] = _ORIGINALS.get(options["dtype"], options["dtype"])
    if not _symbolic(values):
        return function(*values, **options)
    if options.get("dtype") in (float, np.float64):
        del options["dtype"]
    # NumPy would make a plain object array of a list, whose comparisons would then branch.
    flat = [
        isinstance(each, list | tuple) and any(isinstance(item, Expression) for item in each)
        for each in values
    ]
    given = [
        arrays.wrap(arrays.plain(each)) if is_flat else each
        for each, is_flat in zip(values, flat, strict=True)
    ]
    return arrays.wrap(function(*given, **options))


def _piecewise(x: Any, condlist: Any, funclist: Any, *extra: Any, **options: Any) -> Any:
    several = isinstance(condlist, list | tuple) or np.ndim(condlist) > np.ndim(x)
    conditions = list(condlist) if several else [condlist]
    if len(funclist) == len(conditions) + 1:
        conditions.append(np.logical_not(functools.reduce(np.logical_or, conditions)))
    result = 0.0
    for condition, piece in zip(conditions, funclist, strict=True):
        with failures.collecting() as found:
            value = piece(x, *extra, **options) if callable(piece) else piece
        if np.ndim(x) and callable(piece) and np.shape(value) != np.shape(x):
            raise UntraceableError("a piece depends on which entries it is given")
        failures.report(found, functions.any_of(arrays.plain(condition).flat))
        result = arrays.elementwise(arrays.select, condition, _drawn(value), result)
    return result


def _select(condlist: Any, choicelist: Any, default: Any = 0.0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = arrays.elementwise(arrays.select, condition, choice, default)
    return default


def _polynomial(x: Any, coefficients: Any) -> Any:
    """The constant term comes last."""
    if np.ndim(coefficients) != 1:
        raise UntraceableError("it evaluates several polynomials at once")
    x = arrays.wrap(arrays.plain(x))
    first, *rest = coefficients
    return functools.reduce(lambda total, each: total * x + each, rest, first if rest else first + 0 * x)


# NumPy's own code for these needs numbers.
_NUMPY_STAND_INS = {
    np.piecewise: _either(np.piecewise, _piecewise),
    np.interp: _either(np.interp, lambda x, *table, **ends: interpolate(_drawn(x), *table, **ends), False),
    np.searchsorted: _either(np.searchsorted, search_sorted, spelled=False),
    np.select: _either(np.select, _select),
    np.polyval: _either(np.polyval, lambda p, x: _polynomial(x, list(p))),
    polyval: _either(polyval, lambda x, c: _polynomial(x, list(c)[::-1])),
}


def _special(function: np.ufunc, *values: Any) -> Any:
    compiled = SpecialFunction(function)
    return arrays.elementwise(lambda *inputs: compiled(*inputs)[0], *values)


def _is_special(value: Any) -> bool:
    """Whether this is a function of scipy.special that lanes do not have."""
    if not isinstance(value, np.ufunc) or value.__name__ in arrays.ELEMENTWISE or value.nout != 1:
        return False
    return getattr(sys.modules.get("scipy.special"), value.__name__, None) is value


class _Polynomial(np.poly1d):
    def __call__(self, x: Any) -> Any:
        return _NUMPY_STAND_INS[np.polyval](self.coeffs, x)


def unvectorized(function: Any) -> Any:
    """The function inside `np.vectorize`, if that does no more than apply it to each entry."""
    if not isinstance(function, np.vectorize) or function.signature or function.excluded:
        return function
    return function.pyfunc if function.otypes in (None, "d") else function


class _Module:
    """A module whose attributes are replaced as they are looked up."""

    def __init__(self, module: types.ModuleType, cloner: Cloner) -> None:
        self.__module, self.__cloner = module, cloner

    def __getattr__(self, name: str) -> Any:
        return self.__cloner.clone(getattr(self.__module, name))


class _Symbolic(Cloner):
    def finish(self, function: types.FunctionType) -> Any:
        if catches_exceptions(function.__code__):
            raise UntraceableError("it catches exceptions")
        return function

    def replace(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return _Module(value, self)
        if hasattr(value, "py_func"):  # Compiled by the user with Numba.
            return self.clone(value.py_func)
        if isinstance(value, types.BuiltinFunctionType | type) and value in _STAND_INS:
            return _STAND_INS[value]
        if (inner := unvectorized(value)) is not value:
            return _either(value, functools.partial(arrays.elementwise, self.clone(inner)))
        if _is_special(value) and not arrays.deferring.get():
            return _either(value, functools.partial(_special, value))
        if is_spline(value):
            return _either(value, functools.partial(spline_at, value))
        if isinstance(value, np.poly1d):
            return _Polynomial(value)
        for original, stand_in in _NUMPY_STAND_INS.items():
            if value is original:
                return stand_in
        if any(value is create for create in _BLANK_ARRAYS):
            return _blank_array(value)
        owner = getattr(value, "__module__", None) or ""
        if (
            callable(value)
            and is_library(owner)
            and owner.startswith("numpy")
            and not isinstance(value, type | np.ufunc)
        ):
            return functools.partial(_numpy_call, value)
        if is_users_object(value):
            return self.copy_of(value)
        return indexable(captures.stand_in(scipy_laws.stand_in(value)))

    def held(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType | types.MethodType):
            # Copied only if it is called: another method may well draw numbers or catch exceptions.
            return lambda *values, **options: self.clone(value)(*values, **options)
        return self.replace(value)

    def attributes_of(self, original: Any, copy: Any) -> dict[str, Any]:
        shared = {
            name: each for kind in reversed(type(original).__mro__) for name, each in vars(kind).items()
        }
        methods = {
            name: types.MethodType(each, copy) if isinstance(each, types.FunctionType) else each
            for name, each in shared.items()
            if type(each) in (types.FunctionType, np.ndarray, list, tuple, dict) and not name.startswith("__")
        }
        return methods | vars(original)


def as_value(result: Any) -> Any:
    """What a function returned, as an expression, an array of them or a distribution."""
    if isinstance(result := settled(scipy_laws.converted(result)), Distribution):
        return result.map(_drawn)
    if isinstance(result, list | tuple):
        result = [_drawn(each) for each in result]
    return arrays.elementwise(
        lambda entry: cast(entry) if isinstance(entry, Expression | bool | np.bool_) else cast(entry, FLOAT),
        spelled_out(result),
    )


def trace(
    function: Callable[..., Any], arguments: Mapping[str, Any], positional: int, cut: int | None = None
) -> Any:
    """The function's value on symbolic arguments. It raises, in any way, if that cannot be had."""
    cloner = _Symbolic()
    copy = cloner.clone(function)
    if not isinstance(copy, types.FunctionType) and isinstance(type(copy).__call__, types.FunctionType):
        copy = cloner.clone(function.__call__)  # type: ignore[operator]

    def call() -> Any:
        fresh = {name: for_tracing(value) for name, value in arguments.items()}
        with one_call():
            return as_value(call_by_name(copy, fresh, positional))

    value = explore(call, cut)
    if (
        isinstance(value, Expression)
        and arrays.deferring.get()
        and sum(1 for _ in walk([value])) > _MOST_NODES
    ):
        raise UntraceableError("it unrolls into more code than compiles quickly")
    return value


def call_by_name(function: Callable[..., Any], arguments: Mapping[str, Any], positional: int) -> Any:
    """Pass the first few arguments by position, as compiled functions and ufuncs insist."""
    items = list(arguments.items())
    return function(*(value for _, value in items[:positional]), **dict(items[positional:]))
