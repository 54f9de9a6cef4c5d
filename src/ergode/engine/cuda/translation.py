"""Translate a program to an LLVM module for a GPU, on which each thread is one lane.

Arithmetic, control flow and vector math are those of the CPU at width 1. Only what lanes share differs: they
claim work, report a fault and learn of Ctrl-C through a block of status words in the GPU's memory.
"""

from dataclasses import dataclass

from ergode.engine.cpu.arithmetic import Module
from ergode.engine.cpu.function import FIRST_ARGUMENT, Function, Site
from ergode.engine.cpu.translation import routines
from ergode.engine.program import WRITES, Instruction, Program

# The status words. The values that a fault reports come last.
STOP, CLAIMED, FAULT_SITE, REPORT = range(4)
# The driver takes 4,096 bytes of arguments, and sets aside private memory for every thread that could run.
_MOST_WORDS, _MOST_PRIVATE_WORDS = 512, 2**14
# All threads read the same word to learn of a stop, so each looks only once in this many turns of its loops.
_TURNS_BETWEEN_LOOKS = 256
_REGISTERS = {"thread": "tid", "block": "ctaid", "threads": "ntid", "blocks": "nctaid"}

UNTRACED = (
    "device='cuda' needs formulas that Ergode can trace, and a Python function here runs only through Numba "
    "or the interpreter. Write it as a string, or with arithmetic, `if` and the functions of math and NumPy; "
    "or use device='cpu'."
)


@dataclass(frozen=True)
class Translation:
    text: str
    arguments: tuple[tuple[str, object], ...]
    written: frozenset[str]
    sites: dict[int, Site]


def require_traced(program: Program) -> None:
    if any(instruction.operation == "call" for instruction in program):
        raise ValueError(UNTRACED)


class _Thread(Function):
    def __init__(self, module: Module, program: Program) -> None:
        self.private_words = 0
        self._scratch_sizes = {each.target: each.payload for each in program if each.operation == "scratch"}
        super().__init__(module, 1, program)

    def _reserve(self, words: int) -> str:
        # Apart from each other, arrays that are indexed only by constants can live in registers.
        self.private_words += words
        return self.allocate(f"[{words} x i64]")

    def _fetch(self, name: str, description: object, llvm_type: str) -> str:
        if llvm_type != "ptr":
            return super()._fetch(name, description, llvm_type)
        is_new, pointer = name not in self._fetched, super()._fetch(name, description, "ptr addrspace(1)")
        if is_new:  # Knowing that it points to global memory, LLVM picks the quicker loads and stores.
            self.stack.append(f"{pointer}.any = addrspacecast ptr addrspace(1) {pointer} to ptr")
        return f"{pointer}.any"

    def _first_lane(self, _: Instruction) -> str:
        return self.emit(f"add i64 {self.emit('mul i64 %block, %threads')}, %thread")

    def _lane_count(self, _: Instruction) -> str:
        return self.emit("mul i64 %blocks, %threads")

    def _status(self, word: int) -> str:
        return self.entry("%status", "i64", str(word))

    def _claim(self, instruction: Instruction) -> str:
        wanted = self.emit(f"zext i1 {self._mask(instruction)} to i64")
        return self.emit(f"atomicrmw add ptr {self._status(CLAIMED)}, i64 {wanted} monotonic")

    def write(self, base: str, scalar: str, starts: str, values: list[str], mask: str) -> None:
        # A GPU would split the CPU's unaligned vector into single bytes.
        for position, value in enumerate(values):
            self.scatter(base, scalar, self.emit(f"add i64 {starts}, {position}"), value, mask)

    def _look_for_cancellation(self) -> None:
        turns = self.emit(f"add i32 {self.emit('load i32, ptr %turns')}, 1")
        self.lines.append(f"store i32 {turns}, ptr %turns")
        rest, after = self.emit(f"urem i32 {turns}, {_TURNS_BETWEEN_LOOKS}"), self.fresh("after")
        self.branch(self.emit(f"icmp eq i32 {rest}, 0"), self.fresh("look"), after)
        super()._look_for_cancellation()
        self.lines += [f"br label %{after}", f"{after}:"]

    def _fail(self, instruction: Instruction) -> None:
        """The first thread to fail reports its values, and stops the others."""
        _, *values = instruction.operands
        size = self._scratch_sizes.get(instruction.operands[-1], 0)
        scratch, number = values.pop() if size else None, len(self.sites) + 1
        self.sites[number] = Site(len(values) + size, reason=instruction.payload)
        swap = self.emit(f"cmpxchg ptr {self._status(FAULT_SITE)}, i64 0, i64 {number} monotonic monotonic")
        self.branch(self.emit(f"extractvalue {{ i64, i1 }} {swap}, 1"), self.fresh("report"), "cancelled")
        for word, value in enumerate(values, start=REPORT):
            self.lines.append(f"store double {self.read(value)}, ptr {self._status(word)}")
        if scratch is not None:
            ends = ("ptr", self._status(REPORT + len(values))), ("ptr", self.read(scratch))
            self.call("void", "llvm.memcpy.p0.p0.i64", *ends, ("i64", str(8 * size)), ("i1", "false"))
        self.lines += ["store volatile i64 1, ptr %cancel", "ret void", f"site{number}:"]


def translate(program: Program) -> Translation:
    """A module with the kernel `run`. Its one parameter is an array of words: the status, then arguments."""
    require_traced(program)
    module = Module(1, library_prefix="__nv_")
    body = _Thread(module, program)
    words = FIRST_ARGUMENT + len(body.arguments)
    if words > _MOST_WORDS or body.private_words > _MOST_PRIVATE_WORDS:
        raise ValueError(
            f"This model is too large for device='cuda', which allows {_MOST_PRIVATE_WORDS:,} numbers "
            f"for each path and {_MOST_WORDS} arguments; it has {body.private_words:,} and {words}. "
            "Use device='cpu'."
        )
    lines = [f"define ptx_kernel void @run(ptr byval([{words} x i64]) align 8 %arguments) #0 {{"]
    for name, register in _REGISTERS.items():
        module.declarations.add(f"declare i32 @llvm.nvvm.read.ptx.sreg.{register}.x()")
        lines.append(f"%{register} = call i32 @llvm.nvvm.read.ptx.sreg.{register}.x()")
        lines.append(f"%{name} = zext i32 %{register} to i64")
    lines += [
        *body.stack,
        "%turns = alloca i32\nstore i32 0, ptr %turns",
        "%status.global = load ptr addrspace(1), ptr %arguments",
        "%status = addrspacecast ptr addrspace(1) %status.global to ptr",
        f"%cancel = getelementptr i64, ptr %status, i64 {STOP}",
        *body.lines,
        "ret void\ncancelled:\nret void\n}",
        *routines(module),
        *sorted(module.declarations),
        "attributes #0 = { nounwind }",
    ]
    written = frozenset(each.payload[0] for each in program if each.operation in WRITES)
    return Translation("\n".join(lines), tuple(body.arguments.items()), written, body.sites)
