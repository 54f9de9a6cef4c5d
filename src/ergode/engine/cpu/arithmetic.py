"""Translate the pure instructions of a program to LLVM IR, at a given width."""

import itertools
import struct
from dataclasses import dataclass, field

from ergode.engine.expression import BOOL, FLOAT, INT, Kind
from ergode.engine.program import Instruction

SCALAR_TYPES = {BOOL: "i1", INT: "i64", FLOAT: "double"}
FOLDED_LANES = 4

# No fast-math flags: every width then rounds alike, and formulas round as they do in Python.
_REAL = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "negative": "fneg",
    "less": "fcmp olt",
    "less_equal": "fcmp ole",
    "equal": "fcmp oeq",
    "not_equal": "fcmp une",
}
_WHOLE = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "floor_divide": "udiv",  # Kernels divide only counts and positions.
    "remainder": "urem",
    "and": "and",
    "or": "or",
    "xor": "xor",
    "shift_left": "shl",
    "shift_right": "lshr",
    "less": "icmp slt",
    "less_equal": "icmp sle",
    "equal": "icmp eq",
    "not_equal": "icmp ne",
}
_INTRINSICS = {
    "sqrt": "sqrt",
    "absolute": "fabs",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "rint": "rint",
    "copysign": "copysign",
    "multiply_add": "fmuladd",
    "fused_multiply_add": "fma",
}
_CASTS = {(BOOL, INT): "zext", (INT, FLOAT): "sitofp", (FLOAT, INT): "fptosi"}


@dataclass
class Module:
    """What the functions of one kernel share."""

    width: int
    # What the target puts before the names of the C library's functions.
    library_prefix: str = ""
    has_plain_vectors: bool = False
    declarations: set[str] = field(default_factory=set)
    # (operation, arguments, lanes) of each vector math function, and the number of its uses.
    routines: dict[tuple[str, int, int], int] = field(default_factory=dict)


def vector(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def literal(instruction: Instruction) -> str:
    if instruction.kind is FLOAT:
        return "0x" + struct.pack(">d", float(instruction.payload)).hex()
    return str(instruction.payload).lower()


class Arithmetic:
    """The body of one LLVM function. Methods take and return the names of LLVM values."""

    def __init__(self, module: Module, width: int) -> None:
        self.module, self.width = module, width
        self.lines: list[str] = []
        self.instructions: dict[int, Instruction] = {}
        self.values: dict[int, str] = {}
        self._names = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def emit(self, text: str) -> str:
        name = self.fresh("%v")
        self.lines.append(f"{name} = {text}")
        return name

    def lanes_of(self, instruction: Instruction) -> int:
        return self.width if instruction.varying else 1

    def type_of(self, instruction: Instruction) -> str:
        return vector(SCALAR_TYPES[instruction.kind], self.lanes_of(instruction))

    def kind(self, operand: int) -> Kind:
        return self.instructions[operand].kind

    def read(self, operand: int) -> str:
        return self.values[operand]

    def operand(self, operand: int, lanes: int) -> str:
        """An operand, copied to every lane if it is uniform and more are needed."""
        source, value = self.instructions[operand], self.read(operand)
        return (
            value if self.lanes_of(source) == lanes else self.splat(value, SCALAR_TYPES[source.kind], lanes)
        )

    def splat(self, value: str, scalar: str, lanes: int) -> str:
        if lanes == 1:
            return value
        if not value.startswith("%"):
            return f"splat ({scalar} {value})"
        wide = vector(scalar, lanes)
        first = self.emit(f"insertelement {wide} poison, {scalar} {value}, i32 0")
        return self.emit(f"shufflevector {wide} {first}, {wide} poison, <{lanes} x i32> zeroinitializer")

    def lane_numbers(self) -> str:
        return "0" if self.width == 1 else "<" + ", ".join(f"i64 {n}" for n in range(self.width)) + ">"

    def call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        """Call a function from outside the module, with (type, value) pairs."""
        self.module.declarations.add(f"declare {result} @{name}({', '.join(each for each, _ in arguments)})")
        text = f"call {result} @{name}({', '.join(' '.join(pair) for pair in arguments)})"
        if result == "void":
            self.lines.append(text)
            return ""
        return self.emit(text)

    def compute(self, instruction: Instruction) -> str:
        operation, lanes = instruction.operation, self.lanes_of(instruction)
        result = vector(SCALAR_TYPES[instruction.kind], lanes)
        values = [self.operand(operand, lanes) for operand in instruction.operands]
        kind = self.kind(instruction.operands[-1])
        given = vector(SCALAR_TYPES[kind], lanes)
        if opcode := (_REAL if kind is FLOAT else _WHOLE).get(operation):
            if opcode in ("udiv", "urem"):  # A lane that sits out may hold 0, which would trap.
                odd = self.emit(f"icmp eq {given} {values[1]}, zeroinitializer")
                one = self.splat("1", "i64", lanes)
                values[1] = self.emit(
                    f"select {vector('i1', lanes)} {odd}, {given} {one}, {given} {values[1]}"
                )
            return self.emit(f"{opcode} {given} {', '.join(values)}")
        if operation in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[operation]}.{'' if lanes == 1 else f'v{lanes}'}f64"
            return self.call(result, name, *((given, value) for value in values))
        match operation:
            case "where":
                return self.emit(
                    f"select {vector('i1', lanes)} {values[0]}, {given} {values[1]}, {given} {values[2]}"
                )
            case "not":
                return self.emit(f"xor {given} {values[0]}, {self.splat('-1', SCALAR_TYPES[kind], lanes)}")
            case "negative":
                return self.emit(f"sub {given} zeroinitializer, {values[0]}")
            case "to_bits" | "from_bits":
                return self.emit(f"bitcast {given} {values[0]} to {result}")
            case "cast" if kind is BOOL and instruction.kind is FLOAT:  # Cheaper than a conversion.
                one = self.splat("1.0", "double", lanes)
                return self.emit(f"select {given} {values[0]}, {result} {one}, {result} zeroinitializer")
            case "cast":
                converted = self.emit(f"{_CASTS[kind, instruction.kind]} {given} {values[0]} to {result}")
                # Converting NaN gives poison, which would spread to the other lanes through a branch.
                return self.emit(f"freeze {result} {converted}") if kind is FLOAT else converted
            case "library":
                return self._library_call(instruction.payload, values, lanes)
        key = (operation, len(values), lanes)
        self.module.routines[key] = self.module.routines.get(key, 0) + 1
        return self.emit(f"call {result} @{operation}.{lanes}({', '.join(f'{given} {v}' for v in values)})")

    def _library_call(self, name: str, values: list[str], lanes: int) -> str:
        if lanes == 1:
            return self.call(
                "double", self.module.library_prefix + name, *(("double", value) for value in values)
            )
        wide, result = vector("double", lanes), "poison"
        for lane in range(lanes):
            parts = [self.emit(f"extractelement {wide} {value}, i32 {lane}") for value in values]
            answer = self._library_call(name, parts, 1)
            result = self.emit(f"insertelement {wide} {result}, double {answer}, i32 {lane}")
        return result

    def mask_bits(self, mask: str) -> str:
        """A mask as an integer with one bit for each lane."""
        return self.emit(f"bitcast {vector('i1', self.width)} {mask} to i{self.width}")

    def any_lane(self, mask: int) -> str:
        return self.emit(f"icmp ne i{self.width} {self.mask_bits(self.read(mask))}, 0")

    def folded(self, opcode: str, scalar: str, value: str) -> str:
        """Combine one half of the lanes with the other, until `FOLDED_LANES` are left."""
        lanes = self.width
        while lanes > FOLDED_LANES:
            wide, lanes = vector(scalar, lanes), lanes // 2
            orders = (", ".join(f"i32 {start + lane}" for lane in range(lanes)) for start in (0, lanes))
            low, high = (
                self.emit(f"shufflevector {wide} {value}, {wide} poison, <{lanes} x i32> <{order}>")
                for order in orders
            )
            value = self.emit(f"{opcode} {vector(scalar, lanes)} {low}, {high}")
        return value
