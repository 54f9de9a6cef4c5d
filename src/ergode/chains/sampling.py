"""Paths of a chain, in constant time a step, from Walker's alias tables.

A row has a power of two of slots. The low bits of one draw pick a slot, and the others choose between the
slot's own state and its alias. One int64 holds a slot's threshold and alias, so a step reads memory once.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from ergode.chains.matrices import Matrix, as_dense, as_sparse, off_diagonal, row_sums
from ergode.engine.cuda import driver
from ergode.engine.expression import INT, Expression, cast, element, where
from ergode.engine.functions import minimum, pick
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, Variable, across, argument, masked, repeat, span
from ergode.engine.native import native
from ergode.engine.program import Program
from ergode.engine.runner import Arrays
from ergode.engine.streams import Stream, keys

_MOST_IN_REGISTERS = 4
_FEWEST_PACKED_TIMES = 64
# Threads on a GPU count into tables of their own, which the host adds up.
_PARTIAL_COUNTS, _MOST_STATES_COUNTED_ON_GPU = 2**20, 2**12


def position_type(size: int) -> np.dtype:
    """The smallest signed integer that holds the position of a state."""
    return np.min_scalar_type(-size)


@dataclass(frozen=True)
class AliasTable:
    """With `columns` empty, every row has 2**bits slots, one for each state.

    Otherwise `rows` holds each row's first slot << 5 | its bits, and `columns` the state of each slot.
    """

    slots: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    bits: int

    def arguments(self, name: str) -> dict[str, Any]:
        return {f"{name}_{field}": value for field, value in vars(self).items()}


def alias_table(weights: Matrix, allow_full: bool = True) -> AliasTable:
    """The layout depends on the entries and not on their storage. An empty row leads to itself."""
    count, size = weights.shape
    filled = weights.nnz if sparse.issparse(weights) else np.count_nonzero(weights)
    is_full = allow_full and (size <= 64 or 4 * filled > count * size)
    if is_full:
        lengths, values, columns = np.full(count, size), as_dense(weights).ravel(), np.empty(0, np.int32)
    else:
        weights = as_sparse(weights)
        lengths, values, columns = np.diff(weights.indptr), weights.data, weights.indices.astype(np.int32)
    bits = np.frexp(np.maximum(lengths, 1) - 1)[1].astype(np.int64)
    firsts = np.append(0, np.cumsum(1 << bits))
    slots, targets = np.empty(firsts[-1], np.int64), np.empty(0 if is_full else firsts[-1], np.int32)
    scratch = np.empty(1 << bits.max()), np.empty(1 << bits.max(), np.int64)
    pointers = np.append(0, np.cumsum(lengths, dtype=np.int64))
    _fill_aliases(pointers, columns, np.array(values), firsts, slots, targets, *scratch)
    return AliasTable(slots, firsts[:-1] << 5 | bits, targets, int(bits[0]))


@native
def _fill_aliases(
    pointers: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    firsts: np.ndarray,
    slots: np.ndarray,
    targets: np.ndarray,
    shares: np.ndarray,
    stack: np.ndarray,
) -> None:
    """Vose's method: light slots, stacked from the front, are topped up from heavy ones at the back."""
    for row in range(len(pointers) - 1):
        start, length = pointers[row], pointers[row + 1] - pointers[row]
        first, count = firsts[row], firsts[row + 1] - firsts[row]
        total, heaviest = 0.0, 0 if len(targets) else row
        for slot in range(length):
            total += values[start + slot]
            if values[start + slot] > values[start + heaviest]:
                heaviest = slot
        light, heavy = 0, count
        for slot in range(count):
            shares[slot] = values[start + slot] / total * count if slot < length and total else 0.0
            slots[first + slot] = slot if shares[slot] > 0.5 else heaviest  # Stands if only rounding is left.
            if len(targets):
                targets[first + slot] = columns[start + slot] if slot < length else row
            if shares[slot] < 1:
                stack[light] = slot
                light += 1
            else:
                heavy -= 1
                stack[heavy] = slot
        while light and heavy < count:
            light -= 1
            slot, donor = stack[light], stack[heavy]
            slots[first + slot] = np.int64(shares[slot] * 2.0**63) & -count | donor
            shares[donor] -= 1 - shares[slot]
            if shares[donor] < 1:
                stack[light] = donor
                light, heavy = light + 1, heavy + 1


@dataclass(frozen=True)
class Moves:
    """A chain made ready to simulate. `waits`, the mean stay in each state, is None in discrete time."""

    table: AliasTable
    waits: np.ndarray | None


def moves_of(matrix: Matrix, continuous: bool) -> Moves:
    if not continuous:
        return Moves(alias_table(matrix), None)
    rates = off_diagonal(matrix)
    with np.errstate(divide="ignore", over="ignore"):
        return Moves(alias_table(rates), 1 / row_sums(rates))


@dataclass(frozen=True)
class _Form:
    """All that a kernel's code depends on."""

    full: bool
    in_registers: int  # The number of states, if their table is small enough to select from.
    continuous: bool
    stops: bool
    output: str  # The type of a word of the paths; empty to add up the time spent in each state instead.
    packed: int  # States in a word.


def _draw(name: str, row: Any, stream: Stream, full: bool, in_registers: int = 0) -> Expression:
    random = stream.bits() >> 1
    if full:
        bits = (in_registers - 1).bit_length() if in_registers else argument(f"{name}_bits", INT)
        first = row << bits
    else:
        header = element(f"{name}_rows", row, INT)
        first, bits = header >> 5, header & 31
    mask = (cast(1) << bits) - 1
    slot = random & mask
    if in_registers:
        count = 1 << (in_registers - 1).bit_length()
        entries = [element(f"{name}_slots", place, INT) for place in range(in_registers * count)]
        entry = pick(row, [pick(slot, entries[at : at + count]) for at in range(0, len(entries), count)])
    else:
        entry = Buffer(f"{name}_slots", np.int64)[first + slot]
    chosen = where((random | mask) < entry, slot, entry & mask)
    return chosen if full else Buffer(f"{name}_columns", np.int32)[first + chosen]


class _Walker:
    """One lane's path. It has been in `state` since `since`, and next moves at `due`."""

    def __init__(self, form: _Form, path: Expression) -> None:
        self._form, self._path = form, path
        self._stream = Stream(argument("first_path", INT) + path)
        self.state = Variable(_draw("start", 0, self._stream, full=False))
        self._is_timed = form.continuous or form.stops or not form.output
        if self._is_timed:
            self.since = Variable(0.0)
            self._due = Variable(self._stay())

    def _stay(self) -> Any:
        if self._form.continuous:
            return self._stream.exponential() * Buffer("waits")[self.state.value]
        return Buffer("waits")[self.state.value] if self._form.stops else 1.0

    def _move(self) -> None:
        self.state.value = _draw(
            "move", self.state.value, self._stream, self._form.full, self._form.in_registers
        )

    def advance(self, index: Expression) -> None:
        """Go on to the output time of this index."""
        if not self._is_timed:
            with span(0, element("gaps", minimum(index, argument("last_gap", INT)), INT), interruptible=True):
                self._move()
            return
        time = element("times", minimum(index, argument("last_time", INT)))
        with repeat(lambda: self._due.value <= time):
            if not self._form.output:
                self.spend(self._due.value)
            self._move()
            self.since.value = self._due.value
            self._due.value += self._stay()

    def spend(self, until: Expression) -> None:
        place = self._path * argument("states", INT) + self.state.value
        Buffer("time_spent")[place] += until - self.since.value


@functools.cache
def _kernel(form: _Form) -> Kernel:
    def describe() -> None:
        with across(0, argument("paths", INT)) as path:
            walker, words = _Walker(form, path), argument("words", INT)
            if form.output:
                width = 8 * np.dtype(form.output).itemsize // form.packed
                with span(0, words) as word:
                    packed = Variable(0)
                    with span(0, form.packed) as place:
                        walker.advance(word * form.packed + place)
                        packed.value |= walker.state.value << (place * width)
                    Buffer("state", form.output)[path * words + word] = packed.value
            else:
                walker.advance(argument("last_time", INT))
                walker.spend(element("times", argument("last_time", INT)))
            if form.stops:
                with masked(Buffer("target", np.uint8)[walker.state.value] != 0):
                    Buffer("stop_time")[path] = walker.since.value

    return Kernel(describe)


@functools.cache
def _counting_kernel(dtype: np.dtype) -> Kernel:
    """Each lane counts the states at one time, over every so many paths."""

    def describe() -> None:
        times, groups, states = (argument(name, INT) for name in ("times", "groups", "states"))
        counts = Buffer("counts", np.int64)
        with across(0, groups * times) as lane:
            counts.fill(lane * states, (lane + 1) * states, 0)
            with span(lane // times, argument("paths", INT), groups) as path:
                state = Buffer("state", dtype)[path * argument("columns", INT) + lane % times]
                counts[lane * states + state] += 1

    return Kernel(describe).on("cuda")


class Simulation:
    """Fills rows of results for any range of paths. `times` is an array, or a range of whole steps."""

    def __init__(
        self,
        moves: Moves,
        start: np.ndarray,
        times: np.ndarray | range,
        seed: int,
        target: np.ndarray | None = None,
        time_spent: bool = False,
        device: str = "cpu",
    ) -> None:
        self._device = device
        size, continuous = len(start), moves.waits is not None
        self.dtype, self.stops = position_type(size), target is not None
        # Storing eight bytes at once is what makes long paths quick; their rows are padded to whole words.
        packed = 8 // self.dtype.itemsize if len(times) >= _FEWEST_PACKED_TIMES else 1
        self.columns = -(-len(times) // packed) * packed
        self._form = _Form(
            full=not len(moves.table.columns),
            in_registers=size if size <= _MOST_IN_REGISTERS else 0,
            continuous=continuous,
            stops=self.stops,
            output="" if time_spent else "int64" if packed > 1 else self.dtype.name,
            packed=packed,
        )
        self._arguments = {
            **moves.table.arguments("move"),
            **alias_table(start[None], allow_full=False).arguments("start"),
            "keys": keys(seed),
            "states": size,
            "words": self.columns // packed,
            "waits": moves.waits,
        }
        if target is not None:
            waits = np.where(target, np.inf, 1.0 if moves.waits is None else moves.waits)
            self._arguments |= {"waits": waits, "target": target.astype(np.uint8)}
        if continuous or target is not None or time_spent:
            self._arguments |= {"times": np.array(times, float), "last_time": len(times) - 1}
        else:
            gaps = np.diff(times[:2] if isinstance(times, range) else times, prepend=0).astype(np.int64)
            gaps = gaps if isinstance(times, range) and len(times) > 1 else np.append(gaps, 0)
            self._arguments |= {"gaps": gaps, "last_gap": len(gaps) - 1}

    def fill(self, start: int, stop: int, rows: Arrays) -> None:
        """Write `state(path, columns)` or `time_spent(path, state)`, and `stop_time(path)` with a target."""
        outputs = dict(rows)
        if not self._form.output:
            rows["time_spent"][:] = 0
        elif self._device == "cpu":
            outputs["state"] = rows["state"].view(self._form.output)
        else:
            with driver.gpu().session() as gpu:
                gpu.download(self._on_gpu(gpu, start, stop, outputs), rows["state"])
            return
        self._launch(start, stop, outputs)

    def _launch(self, start: int, stop: int, outputs: dict[str, Any]) -> None:
        if self._form.stops:
            outputs.setdefault("stop_time", np.empty(stop - start))[:] = np.nan
        arguments = {**self._arguments, **outputs, "first_path": start, "paths": stop - start}
        _kernel(self._form).on(self._device).launch(arguments, stop - start)

    def _on_gpu(self, gpu: driver.Gpu, start: int, stop: int, outputs: dict[str, Any]) -> driver.DeviceArray:
        words = gpu.empty((stop - start, self._arguments["words"]), self._form.output)
        self._launch(start, stop, outputs | {"state": words})
        return replace(words, shape=(stop - start, self.columns), dtype=self.dtype)

    def inputs(self, _block: int) -> tuple[Program, list[dict[str, Any]]]:
        """All that the paths depend on."""
        return _kernel(self._form).program, [self._arguments]

    def block(self, start: int, stop: int) -> dict[str, np.ndarray]:
        rows = {"state": np.empty((stop - start, self.columns), self.dtype)}
        rows |= {"stop_time": np.empty(stop - start)} if self.stops else {}
        self.fill(start, stop, rows)
        return rows

    def positions(self, start: int, stop: int) -> np.ndarray:
        return self.block(start, stop)["state"]

    def counts(self, times: int, start: int, stop: int) -> np.ndarray:
        """How many of these paths are in each state at each time."""
        states = self._arguments["states"]
        if self._device == "cpu" or states > _MOST_STATES_COUNTED_ON_GPU:
            return tally([self.positions(start, stop)], times, states)
        groups = min(max(_PARTIAL_COUNTS // (times * states), 1), -(-(stop - start) // (8 * states)))
        sizes = {"times": times, "groups": groups, "states": states, "paths": stop - start}
        with driver.gpu().session() as gpu:
            counts = gpu.empty((groups, times, states), np.int64)
            arrays = {"state": self._on_gpu(gpu, start, stop, {}), "counts": counts}
            _counting_kernel(self.dtype).launch({**sizes, **arrays, "columns": self.columns}, groups * times)
            return gpu.download(counts).sum(axis=0)


def tally(batches: Iterable[np.ndarray], times: int, size: int) -> np.ndarray:
    counts = np.zeros((times, size), np.int64)
    for positions in batches:
        _tally(positions, counts)
    return counts


@native
def _tally(positions: np.ndarray, counts: np.ndarray) -> None:
    for path in range(len(positions)):
        for time in range(len(counts)):
            counts[time, np.uintp(positions[path, time])] += 1
