"""Functions of scipy.special, called from a kernel for each lane, through SciPy's own C interface."""

import ctypes
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ergode.engine.cpu.machine import MachineCode
from ergode.engine.opaque import Opaque

_LOOP = """
define void @run(ptr %table, i64 %lanes, ptr %buffers) {{
entry:
  br label %each
each:
  %lane = phi i64 [0, %entry], [%following, %next]
  %row0 = getelementptr double, ptr %table, i64 %lane
  %flag = load double, ptr %row0
  %matters = fcmp one double %flag, 0.0
  br i1 %matters, label %call, label %next
call:
{rows}
  %result = call double inttoptr (i64 {address} to ptr)({arguments}, i32 0)
  store double %result, ptr %row{output}
  br label %next
next:
  %following = add i64 %lane, 1
  %more = icmp slt i64 %following, %lanes
  br i1 %more, label %each, label %done
done:
  ret void
}}
"""
_ROW = "  %row{0} = getelementptr double, ptr %row{1}, i64 %lanes\n  %value{0} = load double, ptr %row{0}"
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _machine_code(name: str, inputs: int) -> MachineCode:
    from scipy.special import cython_special

    signature = f"double ({'double, ' * inputs}int __pyx_skip_dispatch)".encode()
    for key, capsule in vars(cython_special)["__pyx_capi__"].items():
        if re.sub(r"^__pyx_fuse_[0-9_]+", "", key) == name and _name_of(capsule) == signature:
            text = _LOOP.format(
                rows="\n".join(_ROW.format(row + 1, row) for row in range(inputs + 1)),
                address=_pointer_in(capsule, signature),
                arguments=", ".join(f"double %value{row + 1}" for row in range(inputs)),
                output=inputs + 1,
            )
            return MachineCode(text)
    raise TypeError(f"SciPy has no compiled {name} of real numbers.")


class SpecialFunction(Opaque):
    tier = "scalar"

    def __init__(self, function: np.ufunc) -> None:
        super().__init__(1, ())
        self.function, self._identity = function, function.__name__
        _machine_code(function.__name__, function.nin)

    @property
    def address(self) -> int | None:
        code: Any = _machine_code(self.function.__name__, self.function.nin).run
        return ctypes.cast(code, ctypes.c_void_p).value

    def compute(self, inputs: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray:
        return self.function(*inputs)[None]

    def complaint(self, point: list[float], buffers: Sequence[np.ndarray]) -> None:
        return None
