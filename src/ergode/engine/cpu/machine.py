"""Optimise LLVM modules for this processor and load them."""

import ctypes
import functools
import os
import re
import threading
from collections.abc import Callable

import llvmlite
from llvmlite import binding

import ergode
from ergode.engine.cpu.saved_code import saved_or_made
from ergode.engine.interrupts import generating_code

SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
compiling = threading.Lock()
# Value numbering can take quadratic time, and gains nothing in long kernels.
_MOST_LINES_TO_NUMBER = 8000

_FUSED = """
declare double @llvm.fma.f64(double, double, double)
define double @probe(double %a, double %b, double %c) {
  %result = call double @llvm.fma.f64(double %a, double %b, double %c)
  ret double %result
}
"""


@functools.cache
def _processor() -> tuple[str, str]:
    """Name and features. Numba's variables override them, so that one setting covers all compiled code."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME", binding.get_host_cpu_name())
    own_features = "" if name == "generic" else binding.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", own_features)


@functools.cache
def has_avx512() -> bool:
    return "+avx512f" in _processor()[1].split(",")


def register_lanes() -> int:
    """How many float64 numbers the widest register holds, counting narrower ones as 4."""
    return 8 if has_avx512() else 4


def _target_machine(draft: bool = False) -> binding.TargetMachine:
    name, features = _processor()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(name, features, opt=0 if draft else 2, jit=True)


@functools.cache
def fuses() -> bool:
    """Whether this processor has an instruction for fused multiply-add."""
    if "+fma" in _processor()[1].split(","):
        return True
    with compiling:  # A name alone may imply it, so see whether LLVM calls the C library.
        return not re.search(r"[\s$]_?fma\b", _target_machine().emit_assembly(binding.parse_assembly(_FUSED)))


def _optimise(module: binding.ModuleRef, machine: binding.TargetMachine, lines: int) -> None:
    # Kernels arrive vectorised and without repeated work. The full pipeline takes several times as long.
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    passes = binding.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    if lines <= _MOST_LINES_TO_NUMBER:
        passes.add_new_gvn_pass()
    passes.add_instruction_combine_pass()
    passes.add_aggressive_dce_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, builder)


def _object_code(text: str, machine: binding.TargetMachine) -> bytes:
    module = _module(text, machine)
    module.verify()
    _optimise(module, machine, text.count("\n"))
    return machine.emit_object(module)


def _module(text: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


class MachineCode:
    """The function `run` of a module. It releases the GIL, and lives as long as this object.

    A `draft` gives the same bits at about half the speed. It skips scheduling and the search for a good use
    of registers, whose time grows faster than the code.
    """

    def __init__(self, text: str, draft: bool = False) -> None:
        with generating_code(), compiling:
            machine = _target_machine(draft)
            maker = ergode.__version__, llvmlite.__version__, machine.triple, _processor(), draft
            code = saved_or_made(f"{maker}\n{text}", lambda: _object_code(text, machine))
            self._engine = binding.create_mcjit_compiler(_module("", machine), machine)
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.run: Callable[[int, int, int], None] = SIGNATURE(self._engine.get_function_address("run"))
