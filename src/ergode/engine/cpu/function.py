"""Translate a program's statements to the body of an LLVM function.

A kernel works in a frame of memory: a header, a table through which it exchanges values with the
outside, and its scratch arrays. A kernel that calls interpreted formulas keeps its variables there too,
and returns at each call. The caller runs many such instances, calls the formula once on all their lanes,
and resumes them.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from ergode.engine.cpu.arithmetic import FOLDED_LANES, SCALAR_TYPES, Module, literal, vector
from ergode.engine.cpu.memory import Memory, stored_type
from ergode.engine.expression import FLOAT
from ergode.engine.opaque import Opaque
from ergode.engine.program import Instruction, Program

# The first word of a frame is 0 before the start, then one of these or the number of a site.
FINISHED, CANCELLED = -1, -2
HEADER_WORDS = 8
# The words that precede a kernel's own arguments.
CANCEL_FLAG, NEXT_CLAIM, FIRST_ARGUMENT = range(3)

_LIKELY = ', !prof !{!"branch_weights", i32 2000, i32 1}'
_RARE = ', !prof !{!"branch_weights", i32 1, i32 30}'


@dataclass(frozen=True)
class Site:
    """A place where the kernel returns early: to call `function`, or else to fail for `reason`."""

    values: int
    function: Opaque | None = None
    reason: Hashable = None
    # The words of the frame that are reported after the values.
    scratch: slice | None = None


def _interpreted(instruction: Instruction) -> bool:
    return instruction.operation == "call" and instruction.payload.address is None


def _outliving_a_suspension(program: Program) -> set[int]:
    """The values that are used after a return to the caller, or a loop head that may follow one."""
    period, kept = 0, set()
    born: dict[int, int] = {}
    starts = {each.target: each.operands[0] for each in program if each.operation == "ramp"}
    for instruction in program:
        kept |= {operand for operand in instruction.operands if born[operand] != period}
        period += _interpreted(instruction) or instruction.operation == "loop"
        born[instruction.target] = period
    # Loads and stores at a ramp read its start.
    return kept | {start for ramp, start in starts.items() if ramp in kept}


class Function(Memory):
    def __init__(self, module: Module, width: int, program: Program) -> None:
        super().__init__(module, width)
        self.arguments: dict[str, object] = {}
        self.sites: dict[int, Site] = {}
        self.suspends = any(map(_interpreted, program))
        self._kept = _outliving_a_suspension(program) if self.suspends else set()
        self._homes: dict[int, str] = {}
        self._scratch_words: dict[int, slice] = {}
        self._fetched: dict[str, str] = {}
        self._outputs: dict[int, list[str]] = {}
        self._blocks: list[tuple[str, str]] = []
        exchanges = [each for each in program if each.operation in ("call", "fail")]
        rows = [len(each.operands) + getattr(each.payload, "outputs", 0) for each in exchanges]
        self.frame_words = HEADER_WORDS
        self._reserve(max(rows, default=0) * width)
        for instruction in program:
            self._translate(instruction)

    def _reserve(self, words: int) -> str:
        name = self.fresh("%place")
        self.stack.append(f"{name} = getelementptr i64, ptr %frame, i64 {self.frame_words}")
        self.frame_words += -(-words // 8) * 8
        return name

    def _translate(self, instruction: Instruction) -> None:
        target = instruction.target
        self.instructions[target] = instruction
        method = getattr(self, f"_{instruction.operation}", self.compute)
        self.values[target] = value = method(instruction)
        if target in self._kept and instruction.operation not in ("constant", "declare", "scratch", "call"):
            self._homes[target] = home = self._reserve(self.lanes_of(instruction))
            self.lines.append(f"store {self.type_of(instruction)} {value}, ptr {home}, align 8")

    def read(self, operand: int) -> str:
        if operand in self._homes:
            return self.emit(
                f"load {self.type_of(self.instructions[operand])}, ptr {self._homes[operand]}, align 8"
            )
        return self.values[operand]

    def _fetch(self, name: str, description: object, llvm_type: str) -> str:
        """An argument of the kernel, loaded on entry."""
        if self.arguments.setdefault(name, description) != description:
            raise TypeError(f"The kernel uses its argument {name!r} with two different types.")
        if name not in self._fetched:
            value = self._fetched[name] = self.fresh("%argument")
            position = FIRST_ARGUMENT + len(self._fetched) - 1
            self.stack += [
                f"{value}.at = getelementptr i64, ptr %arguments, i64 {position}",
                f"{value} = load {llvm_type}, ptr {value}.at",
            ]
        return self._fetched[name]

    def _constant(self, instruction: Instruction) -> str:
        return literal(instruction)

    def _argument(self, instruction: Instruction) -> str:
        return self._fetch(instruction.payload, instruction.kind, SCALAR_TYPES[instruction.kind])

    def _input(self, instruction: Instruction) -> str:
        return f"%input{instruction.payload}"

    def _return(self, instruction: Instruction) -> None:
        result = self.operand(instruction.operands[0], self.width)
        self.lines.append(f"ret {vector('double', self.width)} {result}")

    def _first_lane(self, _: Instruction) -> str:
        return self.emit(f"mul i64 %instance, {self.width}") if self.suspends else "0"

    def _lane_count(self, _: Instruction) -> str:
        return self.emit(f"mul i64 %instances, {self.width}" if self.suspends else f"add i64 0, {self.width}")

    def _ramp(self, instruction: Instruction) -> str:
        start = self.operand(instruction.operands[0], self.width)
        return self.emit(f"add {vector('i64', self.width)} {start}, {self.lane_numbers()}")

    def _any(self, instruction: Instruction) -> str:
        return self.any_lane(instruction.operands[0])

    def _declare(self, instruction: Instruction) -> str:
        if self.suspends:
            return self._reserve(self.lanes_of(instruction))
        return self.allocate(self.type_of(instruction))

    def _get(self, instruction: Instruction) -> str:
        return self.emit(
            f"load {self.type_of(instruction)}, ptr {self.read(instruction.operands[0])}, align 8"
        )

    def _set(self, instruction: Instruction) -> None:
        slot, value = instruction.operands
        variable = self.instructions[slot]
        new = self.held(value, self.lanes_of(variable))
        self.lines.append(f"store {self.type_of(variable)} {new}, ptr {self.read(slot)}, align 8")

    def _mask(self, instruction: Instruction) -> str:
        return self.operand(instruction.operands[0], self.width)

    def _element(self, instruction: Instruction) -> str:
        dtype = "float64" if instruction.kind is FLOAT else "int64"
        base, everyone = self._fetch(instruction.payload, dtype, "ptr"), self.splat("true", "i1", self.width)
        return self.load(base, stored_type(dtype), instruction.operands[0], everyone)

    def _captured(self, instruction: Instruction) -> str:
        contents, name = instruction.payload.contents, f"@captured.{instruction.payload.digest}"
        text = "\\" + contents.hex("\\")
        self.module.declarations.add(f'{name} = private constant [{len(contents)} x i8] c"{text}", align 8')
        everyone = self.splat("true", "i1", self.width)
        return self.load(name, SCALAR_TYPES[instruction.kind], instruction.operands[0], everyone)

    def _load(self, instruction: Instruction) -> str:
        name, dtype = instruction.payload
        base = self._fetch(name, dtype, "ptr")
        value = self.load(base, stored_type(dtype), instruction.operands[1], self._mask(instruction))
        return self.widen(value, dtype, instruction.kind, self.lanes_of(instruction))

    def _store(self, instruction: Instruction) -> None:
        (name, dtype), (_, index, value) = instruction.payload, instruction.operands
        stored = self.narrow(self.operand(value, self.width), dtype)
        self.store(
            self._fetch(name, dtype, "ptr"), stored_type(dtype), index, stored, self._mask(instruction)
        )

    def _fill(self, instruction: Instruction) -> None:
        name, dtype = instruction.payload
        mask, starts, stops, values = (self.operand(each, self.width) for each in instruction.operands)
        base = self._fetch(name, dtype, "ptr")
        self.fill(base, stored_type(dtype), starts, stops, self.narrow(values, dtype), mask)

    def _write(self, instruction: Instruction) -> None:
        name, dtype = instruction.payload
        mask, starts, *values = (self.operand(each, self.width) for each in instruction.operands)
        stored = [self.narrow(value, dtype) for value in values]
        self.write(self._fetch(name, dtype, "ptr"), stored_type(dtype), starts, stored, mask)

    def _accumulate(self, instruction: Instruction) -> None:
        _, start, value = instruction.operands
        place = self.entry(self._fetch(instruction.payload[0], "float64", "ptr"), "double", self.read(start))
        four = vector("double", FOLDED_LANES)
        new = self.folded("fadd", "double", self.operand(value, self.width))
        total = self.emit(f"fadd {four} {self.emit(f'load {four}, ptr {place}, align 8')}, {new}")
        self.lines.append(f"store {four} {total}, ptr {place}, align 8")

    def _scratch(self, instruction: Instruction) -> str:
        end = self.frame_words + instruction.payload * self.width
        self._scratch_words[instruction.target] = slice(self.frame_words, end)
        return self._reserve(instruction.payload * self.width)

    def _scratch_positions(self, index: int) -> str:
        wide, width = vector("i64", self.width), self.splat(str(self.width), "i64", self.width)
        rows = self.emit(f"mul {wide} {self.read(index)}, {width}")
        return self.emit(f"add {wide} {rows}, {self.lane_numbers()}")

    def _scratch_load(self, instruction: Instruction) -> str:
        _, slot, index = instruction.operands
        scalar, wide = SCALAR_TYPES[instruction.kind], self.type_of(instruction)
        if self.instructions[index].varying:
            return self.gather(
                self.read(slot), scalar, self._scratch_positions(index), self._mask(instruction)
            )
        return self.emit(f"load {wide}, ptr {self.entry(self.read(slot), wide, self.read(index))}, align 8")

    def _scratch_store(self, instruction: Instruction) -> None:
        _, slot, index, value = instruction.operands
        scalar, new = SCALAR_TYPES[self.kind(slot)], self.operand(value, self.width)
        if self.instructions[index].varying:
            self.scatter(
                self.read(slot), scalar, self._scratch_positions(index), new, self._mask(instruction)
            )
        else:
            wide = vector(scalar, self.width)
            self.lines.append(
                f"store {wide} {new}, ptr {self.entry(self.read(slot), wide, self.read(index))}, align 8"
            )

    def _claim(self, instruction: Instruction) -> str:
        counter, wide = self.entry("%arguments", "i64", str(NEXT_CLAIM)), vector("i64", self.width)
        claimed = self.allocate(wide)
        self.lines.append(f"store {wide} zeroinitializer, ptr {claimed}")

        def claim_one(lane: str) -> None:
            number = self.emit(f"load i64, ptr {counter}")
            self.lines.append(f"store i64 {number}, ptr {self.entry(claimed, 'i64', lane)}")
            self.lines.append(f"store i64 {self.emit(f'add i64 {number}, 1')}, ptr {counter}")

        self.each_lane(self._mask(instruction), claim_one)
        return self.emit(f"load {wide}, ptr {claimed}")

    def _if(self, instruction: Instruction) -> None:
        inside, after = self.fresh("then"), self.fresh("after")
        self._blocks.append((inside, after))
        self.branch(self.read(instruction.operands[0]), inside, after, _RARE if instruction.payload else "")

    def _end_if(self, _: Instruction) -> None:
        _inside, after = self._blocks.pop()
        self.lines += [f"br label %{after}", f"{after}:"]

    def _loop(self, _: Instruction) -> None:
        head = self.fresh("loop")
        self._blocks.append((head, self.fresh("after")))
        self.lines += [f"br label %{head}", f"{head}:"]

    def _break_unless(self, instruction: Instruction) -> None:
        self.branch(self.read(instruction.operands[0]), self.fresh("body"), self._blocks[-1][1])

    def _end_loop(self, instruction: Instruction) -> None:
        head, after = self._blocks.pop()
        if instruction.payload:
            self._look_for_cancellation()
        self.lines += [f"br label %{head}", f"{after}:"]

    def _look_for_cancellation(self) -> None:
        flag = self.emit("load volatile i64, ptr %cancel")
        self.branch(self.emit(f"icmp eq i64 {flag}, 0"), self.fresh("onward"), "cancelled", _LIKELY)

    def _table_row(self, row: int) -> str:
        return self.entry("%frame", "double", str(HEADER_WORDS + row * self.width))

    def _fill_table(self, instruction: Instruction) -> None:
        wide = vector("double", self.width)
        flags = self.emit(f"uitofp {vector('i1', self.width)} {self._mask(instruction)} to {wide}")
        inputs = [self.operand(operand, self.width) for operand in instruction.operands[1:]]
        for row, value in enumerate([flags, *inputs]):
            self.lines.append(f"store {wide} {value}, ptr {self._table_row(row)}, align 8")

    def _leave_at(self, site: Site) -> None:
        number = len(self.sites) + 1
        self.sites[number] = site
        self.lines += [f"ret i64 {number}", f"site{number}:"]

    def _fail(self, instruction: Instruction) -> None:
        scratch = self._scratch_words.get(instruction.operands[-1])
        operands = instruction.operands[:-1] if scratch else instruction.operands
        self._fill_table(instruction._replace(operands=operands))
        self._leave_at(Site(len(operands) - 1, reason=instruction.payload, scratch=scratch or slice(0)))

    def _call(self, instruction: Instruction) -> None:
        function, inputs = instruction.payload, len(instruction.operands) - 1
        self._fill_table(instruction)
        buffers = [self._fetch(name, "float64", "ptr") for name in function.buffers]
        if _interpreted(instruction):
            self._leave_at(Site(inputs, function))
        else:
            pointers = self.allocate(f"[{len(buffers)} x ptr]")
            for position, buffer in enumerate(buffers):
                self.lines.append(f"store ptr {buffer}, ptr {self.entry(pointers, 'ptr', str(position))}")
            callee = f"inttoptr (i64 {function.address} to ptr)"
            self.lines.append(
                f"call void {callee}(ptr {self._table_row(0)}, i64 {self.width}, ptr {pointers})"
            )
        wide = vector("double", self.width)
        self._outputs[instruction.target] = []
        for row in range(1 + inputs, 1 + inputs + function.outputs):
            home = self._reserve(self.width)  # The next call overwrites the table.
            value = self.emit(f"load {wide}, ptr {self._table_row(row)}, align 8")
            self.lines.append(f"store {wide} {value}, ptr {home}, align 8")
            self._outputs[instruction.target].append(home)

    def _output(self, instruction: Instruction) -> str:
        home = self._outputs[instruction.operands[0]][instruction.payload]
        return self.emit(f"load {self.type_of(instruction)}, ptr {home}, align 8")
