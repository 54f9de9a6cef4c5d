"""Masks and conversions for processors that have vectors, but not AVX-512's instructions for those two.

Left to itself, LLVM packs a mask into bytes whenever it is combined or outlives a branch, and unpacks it for
each use, which can take a third of a kernel's time. So a mask is held as the comparison made it, with 64
equal bits for each lane. LLVM would also convert between reals and integers lane by lane.
"""

from ergode.engine.cpu.arithmetic import FOLDED_LANES, Arithmetic, Module, vector
from ergode.engine.expression import BOOL, INT
from ergode.engine.functions import ROUNDER, to_bits
from ergode.engine.program import Instruction

_LOGIC = ("and", "or", "xor")
_TWO_TO_52, _TWO_TO_84 = 0x433 << 52, 0x453 << 52
_ROUNDER_BITS = to_bits(ROUNDER).payload


def _is_zero(instruction: Instruction) -> bool:
    return instruction.operation == "constant" and instruction.payload in ("0", "0.0")


class PlainVectors(Arithmetic):
    # Whether the function returns midway and is resumed, which a value survives only through `read`.
    suspends = False

    def __init__(self, module: Module, width: int) -> None:
        super().__init__(module, width)
        self._applies = module.has_plain_vectors and width > 1
        self._words, self._reals = vector("i64", width), vector("double", width)
        self._comparisons: dict[int, str] = {}

    def _is_wide(self, instruction: Instruction) -> bool:
        return self._applies and instruction.kind is BOOL and instruction.varying

    def type_of(self, instruction: Instruction) -> str:
        return self._words if self._is_wide(instruction) else super().type_of(instruction)

    def held(self, operand: int, lanes: int) -> str:
        """`operand`, in the form in which a variable holds it."""
        source = self.instructions[operand]
        if self._is_wide(source):
            return self.read(operand)
        if self._applies and source.kind is BOOL and lanes > 1:
            return self.splat(self.emit(f"sext i1 {self.read(operand)} to i64"), "i64", lanes)
        return self.operand(operand, lanes)

    def operand(self, operand: int, lanes: int) -> str:
        if not self._is_wide(self.instructions[operand]):
            return super().operand(operand, lanes)
        # LLVM can make a minimum or maximum only of the comparison itself.
        return self._comparisons.get(operand) or self._whole("icmp slt", self.read(operand), 0)

    def any_lane(self, mask: int) -> str:
        if not self._is_wide(self.instructions[mask]):
            return super().any_lane(mask)
        value, lanes = self.folded("or", "i64", self.read(mask)), min(self.width, FOLDED_LANES)
        signs = self.emit(f"icmp slt {vector('i64', lanes)} {value}, zeroinitializer")
        return self.emit(f"icmp ne i{lanes} {self.emit(f'bitcast <{lanes} x i1> {signs} to i{lanes}')}, 0")

    def compute(self, instruction: Instruction) -> str:
        if not (self._applies and instruction.varying):
            return super().compute(instruction)
        operation, operands = instruction.operation, instruction.operands
        if instruction.kind is BOOL:
            return self._mask_of(instruction)
        if operation == "cast" and self.kind(operands[0]) is not BOOL:
            return (self._to_whole if instruction.kind is INT else self._to_real)(self.read(operands[0]))
        if operation == "where" and self._is_wide(self.instructions[operands[0]]):
            return self._kept_or_zero(instruction) or super().compute(instruction)
        return super().compute(instruction)

    def _mask_of(self, instruction: Instruction) -> str:
        operation = instruction.operation
        if operation not in (*_LOGIC, "not", "where"):
            flags = super().compute(instruction)
            if not self.suspends:
                self._comparisons[instruction.target] = flags
            return self._hidden(self.emit(f"sext {vector('i1', self.width)} {flags} to {self._words}"))
        values = [self.held(operand, self.width) for operand in instruction.operands]
        if operation == "where":
            condition, chosen, other = values
            return self._whole("xor", other, self._whole("and", condition, self._whole("xor", chosen, other)))
        return self._whole("xor", values[0], -1) if operation == "not" else self._whole(operation, *values)

    def _hidden(self, mask: str) -> str:
        """The fence costs nothing, and keeps LLVM from seeing that one bit of each word would do."""
        name = f"llvm.arithmetic.fence.v{self.width}f64"
        return self._as_words(self.call(self._reals, name, (self._reals, self._as_reals(mask))))

    def _kept_or_zero(self, choice: Instruction) -> str | None:
        """A choice between a value and zero needs no blend."""
        condition, *options = choice.operands
        zeros = [_is_zero(self.instructions[each]) for each in options]
        if not any(zeros) or condition in self._comparisons:
            return None
        mask, value = self.read(condition), self.operand(options[zeros[0]], self.width)
        mask = self._whole("xor", mask, -1) if zeros[0] else mask
        if choice.kind is INT:
            return self._whole("and", mask, value)
        return self._as_reals(self._whole("and", mask, self._as_words(value)))

    def _to_whole(self, real: str) -> str:
        """The upper and lower 32 bits are each rounded into the end of a float."""
        whole = self.call(self._reals, f"llvm.trunc.v{self.width}f64", (self._reals, real))
        upper = self._real("fadd", whole, ROUNDER * 2.0**32)
        lower = self._real("fsub", whole, self._real("fsub", upper, ROUNDER * 2.0**32))
        lower = self._whole("sub", self._as_words(self._real("fadd", lower, ROUNDER)), _ROUNDER_BITS)
        return self._whole("add", self._whole("shl", self._as_words(upper), 32), lower)

    def _to_real(self, whole: str) -> str:
        """Each half becomes a float exactly, so only their sum is rounded."""
        lower = self._whole("or", self._whole("and", whole, 2**32 - 1), _TWO_TO_52)
        upper = self._whole("xor", self._whole("lshr", whole, 32), _TWO_TO_84 | 2**31)
        upper = self._real("fsub", self._as_reals(upper), 2.0**84 + 2.0**63 + 2.0**52)
        return self._real("fadd", upper, self._as_reals(lower))

    def _whole(self, opcode: str, first: str, second: str | int) -> str:
        second = second if isinstance(second, str) else f"splat (i64 {second})"
        return self.emit(f"{opcode} {self._words} {first}, {second}")

    def _real(self, opcode: str, first: str, second: str | float) -> str:
        second = second if isinstance(second, str) else f"splat (double {second:.1f})"
        return self.emit(f"{opcode} {self._reals} {first}, {second}")

    def _as_words(self, reals: str) -> str:
        return self.emit(f"bitcast {self._reals} {reals} to {self._words}")

    def _as_reals(self, words: str) -> str:
        return self.emit(f"bitcast {self._words} {words} to {self._reals}")
