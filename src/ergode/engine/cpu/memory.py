"""Translate loads and stores to LLVM IR: one entry, neighbouring entries, or an entry for each lane."""

from collections.abc import Callable

from ergode.engine.cpu.arithmetic import SCALAR_TYPES, Module, vector
from ergode.engine.cpu.plain_vectors import PlainVectors
from ergode.engine.expression import Kind

_FILL = """
define internal void @fill.{scalar}(ptr %base, i64 %start, i64 %stop, {scalar} %value) alwaysinline #0 {{
entry:
  br label %test
test:
  %at = phi i64 [%start, %entry], [%next, %write]
  %more = icmp slt i64 %at, %stop
  br i1 %more, label %write, label %done
write:
  %entry.at = getelementptr {scalar}, ptr %base, i64 %at
  store {scalar} %value, ptr %entry.at
  %next = add i64 %at, 1
  br label %test
done:
  ret void
}}
"""


def stored_type(dtype: str) -> str:
    return "double" if dtype == "float64" else "i" + dtype.removeprefix("u").removeprefix("int")


def _suffix(scalar: str, lanes: int) -> str:
    return f"v{lanes}{'f64' if scalar == 'double' else scalar}"


class Memory(PlainVectors):
    def __init__(self, module: Module, width: int) -> None:
        super().__init__(module, width)
        self.stack: list[str] = []

    def entry(self, base: str, scalar: str, index: str) -> str:
        return self.emit(f"getelementptr {scalar}, ptr {base}, i64 {index}")

    def load(self, base: str, scalar: str, index: int, mask: str) -> str:
        """`base[index]`; lanes outside the mask read nothing and get 0."""
        source = self.instructions[index]
        if not source.varying:
            return self.emit(f"load {scalar}, ptr {self.entry(base, scalar, self.read(index))}")
        if source.operation == "ramp" and self.width > 1:
            start = self.entry(base, scalar, self.read(source.operands[0]))
            return self._masked_read(f"load.{_suffix(scalar, self.width)}.p0", "ptr", start, scalar, mask)
        return self.gather(base, scalar, self.read(index), mask)

    def gather(self, base: str, scalar: str, indices: str, mask: str) -> str:
        if self.width == 1:
            safe = self.emit(f"select i1 {mask}, i64 {indices}, i64 0")
            return self.emit(f"load {scalar}, ptr {self.entry(base, scalar, safe)}")
        pointers = self.emit(f"getelementptr {scalar}, ptr {base}, {vector('i64', self.width)} {indices}")
        name = f"gather.{_suffix(scalar, self.width)}.v{self.width}p0"
        return self._masked_read(name, vector("ptr", self.width), pointers, scalar, mask)

    def _masked_read(self, name: str, pointer_type: str, pointer: str, scalar: str, mask: str) -> str:
        wide, masks = vector(scalar, self.width), vector("i1", self.width)
        arguments = (pointer_type, pointer), ("i32", "1"), (masks, mask), (wide, "zeroinitializer")
        return self.call(wide, f"llvm.masked.{name}", *arguments)

    def store(self, base: str, scalar: str, index: int, value: str, mask: str) -> None:
        """`base[index] = value` in the lanes of the mask, in order."""
        source = self.instructions[index]
        if source.operation == "ramp" and self.width > 1:
            start = self.entry(base, scalar, self.read(source.operands[0]))
            wide, masks = vector(scalar, self.width), vector("i1", self.width)
            name = f"llvm.masked.store.{_suffix(scalar, self.width)}.p0"
            self.call("void", name, (wide, value), ("ptr", start), ("i32", "1"), (masks, mask))
        else:
            self.scatter(base, scalar, self.operand(index, self.width), value, mask)

    def scatter(self, base: str, scalar: str, indices: str, values: str, mask: str) -> None:
        # The processor's own scatter costs the same for one active lane as for all, and few are usual.
        index_of, value_of = self._by_lane(indices, "i64"), self._by_lane(values, scalar)

        def store_one(lane: str) -> None:
            place = self.entry(base, scalar, index_of(lane))
            self.lines.append(f"store {scalar} {value_of(lane)}, ptr {place}")
            if self.width > 1:  # Each lane usually fills a row, and the processor cannot follow so many.
                ahead = "ptr", self.entry(place, "i8", "64")
                self.call("void", "llvm.prefetch.p0", ahead, ("i32", "1"), ("i32", "3"), ("i32", "1"))

        self.each_lane(mask, store_one)

    def fill(self, base: str, scalar: str, starts: str, stops: str, values: str, mask: str) -> None:
        start_of, stop_of = self._by_lane(starts, "i64"), self._by_lane(stops, "i64")
        value_of = self._by_lane(values, scalar)
        self.module.declarations.add(_FILL.format(scalar=scalar))

        def fill_one(lane: str) -> None:
            given = f"ptr {base}, i64 {start_of(lane)}, i64 {stop_of(lane)}, {scalar} {value_of(lane)}"
            self.lines.append(f"call void @fill.{scalar}({given})")

        self.each_lane(mask, fill_one)

    def write(self, base: str, scalar: str, starts: str, values: list[str], mask: str) -> None:
        """Transpose in registers, so that each lane stores its values as one vector."""
        count, start_of = len(values), self._by_lane(starts, "i64")
        block, run, flags = (
            vector(scalar, count * self.width),
            vector(scalar, count),
            vector("i8", self.width),
        )
        slot = self.allocate(block)
        for position, value in enumerate(values):
            place = self.entry(slot, scalar, str(position * self.width))
            self.lines.append(f"store {vector(scalar, self.width)} {value}, ptr {place}, align 1")
        if self.width > 1:
            order = ", ".join(
                f"i32 {k * self.width + lane}" for lane in range(self.width) for k in range(count)
            )
            rows = self.emit(f"load {block}, ptr {slot}, align 1")
            columns = self.emit(
                f"shufflevector {block} {rows}, {block} poison, <{count * self.width} x i32> <{order}>"
            )
            slot = self.allocate(block)
            self.lines.append(f"store {block} {columns}, ptr {slot}, align 1")

        is_active = self._by_lane(self.emit(f"zext {vector('i1', self.width)} {mask} to {flags}"), "i8")
        for lane in range(self.width):  # Unrolled, since the mask is usually known to be full.
            after = self.fresh("after")
            self.branch(self.emit(f"icmp ne i8 {is_active(str(lane))}, 0"), self.fresh("lane"), after)
            own = self.emit(f"load {run}, ptr {self.entry(slot, scalar, str(lane * count))}, align 1")
            place = self.entry(base, scalar, start_of(str(lane)))
            self.lines += [f"store {run} {own}, ptr {place}, align 1", f"br label %{after}", f"{after}:"]

    def _by_lane(self, values: str, scalar: str) -> Callable[[str], str]:
        if self.width == 1:
            return lambda _: values
        slot = self.allocate(vector(scalar, self.width))
        self.lines.append(f"store {vector(scalar, self.width)} {values}, ptr {slot}")
        return lambda lane: self.emit(f"load {scalar}, ptr {self.entry(slot, scalar, lane)}")

    def each_lane(self, mask: str, body: Callable[[str], None]) -> None:
        """Run `body(lane number)` for each lane of the mask."""
        if self.width == 1:
            after = self.fresh("after")
            self.branch(mask, self.fresh("lane"), after)
            body("0")
            self.lines += [f"br label %{after}", f"{after}:"]
            return
        bits = self.mask_bits(mask)
        if self.width < 64:
            bits = self.emit(f"zext i{self.width} {bits} to i64")
        before, inside, after, rest = (self.fresh(name) for name in ("before", "lane", "after", "%rest"))
        self.lines += [f"br label %{before}", f"{before}:"]
        self.branch(self.emit(f"icmp ne i64 {bits}, 0"), inside, after)
        left = self.emit(f"phi i64 [{bits}, %{before}], [{rest}, %{inside}]")
        body(self.call("i64", "llvm.cttz.i64", ("i64", left), ("i1", "true")))
        self.lines.append(f"{rest} = and i64 {left}, {self.emit(f'sub i64 {left}, 1')}")
        self.branch(self.emit(f"icmp eq i64 {rest}, 0"), after, inside)

    def branch(self, condition: str, taken: str, otherwise: str, weights: str = "") -> None:
        """Branch, and go on writing in the block that is taken."""
        self.lines += [f"br i1 {condition}, label %{taken}, label %{otherwise}{weights}", f"{taken}:"]

    def allocate(self, llvm_type: str) -> str:
        """Room on the stack, which LLVM turns into a register where it can."""
        name = self.fresh("%slot")
        self.stack.append(f"{name} = alloca {llvm_type}")
        return name

    def widen(self, value: str, dtype: str, kind: Kind, lanes: int) -> str:
        stored, own = stored_type(dtype), SCALAR_TYPES[kind]
        if stored == own:
            return value
        opcode = "zext" if dtype.startswith("u") else "sext"
        return self.emit(f"{opcode} {vector(stored, lanes)} {value} to {vector(own, lanes)}")

    def narrow(self, value: str, dtype: str) -> str:
        stored = stored_type(dtype)
        if stored in ("double", "i64"):
            return value
        return self.emit(f"trunc {vector('i64', self.width)} {value} to {vector(stored, self.width)}")
