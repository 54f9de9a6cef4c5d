"""Translate a whole program to an LLVM module: its function, the routines that it calls, and an entry."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ergode.engine import vector_math
from ergode.engine.cpu import machine
from ergode.engine.cpu.arithmetic import Module, literal, vector
from ergode.engine.cpu.function import CANCELLED, FINISHED, Function, Site
from ergode.engine.expression import FLOAT
from ergode.engine.program import Program

_MOST_INLINED_USES = 24
_MOST_POOLED_CONSTANTS = 4000


@dataclass(frozen=True)
class Translation:
    text: str
    # Name, and the dtype of a buffer or the kind of a number.
    arguments: tuple[tuple[str, object], ...]
    sites: dict[int, Site]
    frame_words: int
    suspends: bool

    @functools.cached_property
    def packing(self) -> str:
        """The arguments as a format for `struct`."""
        return "".join("d" if description is FLOAT else "q" for _, description in self.arguments)


class _Advance(Function):
    """LLVM searches its pool of constants for each one, so beyond some thousands they go in a table."""

    def __init__(self, module: Module, width: int, program: Program) -> None:
        reals = [each for each in program if each.operation == "constant" and each.kind is FLOAT]
        tabled = reals[_MOST_POOLED_CONSTANTS:]
        self._rows = {each.target: row for row, each in enumerate(tabled)}
        if tabled:  # Were it declared constant, LLVM would fold the loads.
            entries = ", ".join(f"double {literal(each)}" for each in tabled)
            module.declarations.add(f"@numbers = internal global [{len(tabled)} x double] [{entries}]")
        super().__init__(module, width, program)

    def read(self, operand: int) -> str:
        if operand in self._rows:
            return self.emit(
                f"load double, ptr getelementptr (double, ptr @numbers, i64 {self._rows[operand]})"
            )
        return super().read(operand)


def routines(module: Module, fuses: Callable[[], bool] = lambda: True) -> list[str]:
    """The vector math that the module uses, and whatever that uses in turn."""
    written: dict[tuple[str, int, int], str] = {}
    while missing := [key for key in module.routines if key not in written]:
        operation, arity, lanes = missing[0]
        body = Function(module, lanes, vector_math.program(operation, arity, fuses))
        wide = vector("double", lanes)
        inputs = ", ".join(f"{wide} %input{position}" for position in range(arity))
        # Inlining every use in a large model would gain little and compile slowly.
        inlining = "alwaysinline" if module.routines[missing[0]] <= _MOST_INLINED_USES else "noinline"
        lines = [line for line in body.stack if "%frame" not in line] + body.lines
        head = f"define internal {wide} @{operation}.{lanes}({inputs}) {inlining} #0 {{"
        written[missing[0]] = "\n".join([head, *lines, "}"])
    return list(written.values())


def translate(program: Program, width: int) -> Translation:
    """A module whose function `run(arguments, frames, instances)` advances every instance."""
    module = Module(width, has_plain_vectors=not machine.has_avx512())
    body = _Advance(module, width, program)
    resumable = " ".join(
        f"i64 {number}, label %site{number}" for number, site in body.sites.items() if site.function
    )
    lines = [
        "define internal i64 @advance(ptr noalias %arguments, ptr noalias align 64 %frame, i64 %instance,"
        " i64 %instances) noinline #0 {",
        *body.stack,
        "%cancel = load ptr, ptr %arguments",
        "%state = load i64, ptr %frame",
        f"switch i64 %state, label %start [{resumable}]",
        f"cancelled:\nret i64 {CANCELLED}\nstart:",
        *body.lines,
        f"ret i64 {FINISHED}\n}}",
        _RUN.format(frame_words=body.frame_words),
        *routines(module, machine.fuses),
        *sorted(module.declarations),
        # Without this, LLVM would split 512-bit vectors in two on some processors that have them.
        # With a frame pointer, it can align the vectors that it spills.
        'attributes #0 = { nounwind "min-legal-vector-width"="512" "frame-pointer"="all" }',
    ]
    return Translation(
        "\n".join(lines), tuple(body.arguments.items()), body.sites, body.frame_words, body.suspends
    )


_RUN = """
define void @run(ptr %arguments, ptr %frames, i64 %instances) #0 {{
entry:
  br label %each
each:
  %instance = phi i64 [0, %entry], [%following, %next]
  %offset = mul i64 %instance, {frame_words}
  %frame = getelementptr i64, ptr %frames, i64 %offset
  %state = load i64, ptr %frame
  %over = icmp slt i64 %state, 0
  br i1 %over, label %next, label %resume
resume:
  %reached = call i64 @advance(ptr %arguments, ptr %frame, i64 %instance, i64 %instances)
  store i64 %reached, ptr %frame
  br label %next
next:
  %following = add i64 %instance, 1
  %more = icmp slt i64 %following, %instances
  br i1 %more, label %each, label %done
done:
  ret void
}}
"""
