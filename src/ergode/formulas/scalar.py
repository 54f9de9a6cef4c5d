"""The middle tier: compile a user's function with Numba, and call it once for each lane."""

import ctypes
import math
import types
import warnings
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from ergode.engine.interrupts import generating_code
from ergode.formulas.branches import UntraceableError
from ergode.formulas.cloning import Cloner, catches_exceptions
from ergode.formulas.integers import WithIntegers, WithReals, integer, integers_in
from ergode.formulas.interpreter import Argument, PythonFunction

_REALS = numba.types.CPointer(numba.float64)
_SIGNATURE = numba.void(_REALS, numba.int64, numba.types.CPointer(_REALS))

# Only positions, shapes and the names in the function's own signature are filled in.
_WRAPPER = """
def one_lane(table, lane, buffers):
    {target} = {ravel}(function({arguments}))

def all_lanes(pointer, lanes, buffers):
    table = carray(pointer, ({rows}, lanes))
    for lane in range(lanes):
        if table[0, lane] != 0 and table[{first_output} - 1, lane] != 0:
            try:
                one_lane(table, lane, buffers)
            except Exception:
                table[{first_output}:, lane] = np.nan
"""


def _compiled(function: Any, **options: Any) -> Any:
    return numba.njit(function, boundscheck=True, error_model="numpy", **options)


class _Compiling(Cloner):
    def __init__(self, integers: bool) -> None:
        super().__init__()
        self._compiler = WithIntegers if integers else WithReals

    def finish(self, function: types.FunctionType) -> Any:
        if catches_exceptions(function.__code__):
            raise UntraceableError("it catches exceptions")
        return _compiled(function, pipeline_class=self._compiler)

    def replace(self, value: Any) -> Any:
        # Numba cannot capture a list, but a list of numbers reads just like an array.
        if isinstance(value, list) and value and np.asarray(value).dtype.kind in "if":
            return np.asarray(value)
        return value


def _source_of(argument: Argument, integers: bool) -> str:
    _, shape, whole, row, buffer = argument
    if not shape:
        return f"integer(table[{row + 1}, lane])" if whole and integers else f"table[{row + 1}, lane]"
    if buffer is None:
        source = f"table[{row + 1}:{row + 1 + math.prod(shape)}, lane].copy().reshape({shape})"
    else:
        source = f"carray(buffers[{buffer}], {shape})"
    return f"integers({source})" if whole and integers else source


class ScalarFunction(PythonFunction):
    """It takes a last input, which is 0 where the result is not needed."""

    tier = "scalar"
    _code: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_code": None}

    @property
    def address(self) -> int:
        if self._code is None:
            with generating_code():
                self._code = self._compile()
        return self._code.address

    def _compile(self) -> Any:
        if isinstance(self.function, types.MethodType):
            raise UntraceableError("it is a method that could not be traced")
        # Warning filters are shared by all threads. Under Numba's lock, two of these cannot interleave.
        with global_compiler_lock, warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
            try:
                return self._wrap(integers=False)
            except Exception:
                # Integers overflow and have no negative powers, so they are only for code that needs them.
                return self._wrap(integers=True)

    def _wrap(self, integers: bool) -> Any:
        function = _Compiling(integers).clone(self.function)
        sources = [_source_of(argument, integers) for argument in self.arguments]
        named = [f"{each.name}={source}" for each, source in zip(self.arguments, sources, strict=True)]
        first_output = 2 + sum(math.prod(each.shape) for each in self.arguments if each.buffer is None)
        namespace = {
            "function": function,
            "integer": integer,
            "integers": integers_in,
            "carray": numba.carray,
            "np": np,
        }
        source = _WRAPPER.format(
            target=f"table[{first_output}{'' if self.outputs == 1 else ':'}, lane]",
            ravel="" if self.outputs == 1 else "(lambda result: np.asarray(result).ravel())",
            arguments=", ".join(sources[: self.positional] + named[self.positional :]),
            rows=first_output + self.outputs,
            first_output=first_output,
        )
        exec(source, namespace)
        namespace["one_lane"] = _compiled(namespace["one_lane"])
        return numba.cfunc(_SIGNATURE)(namespace["all_lanes"])

    def complaint(self, point: list[float], buffers: Sequence[np.ndarray]) -> str | None:
        if found := super().complaint(point, buffers):
            return found
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(self._at_point(point, buffers)).all()
        if is_finite and np.isnan(self.compute(np.array(point).reshape(-1, 1), buffers)).all():
            return (
                "min or max meets a NaN, or a whole number does not fit a 64-bit integer. Guard the call, or "
                "convert the number with float()"
            )
        return None

    def compute(self, inputs: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray:
        table = np.ones((1 + len(inputs) + self.outputs, inputs.shape[1]))
        table[1 : 1 + len(inputs)] = inputs
        pointers = np.array([buffer.ctypes.data for buffer in buffers], np.uintp)
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(self.address)
        run(table.ctypes.data, table.shape[1], pointers.ctypes.data)
        return table[1 + len(inputs) :]
