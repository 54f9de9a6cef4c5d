"""The particle filter's loop over rows, which all threads run together without returning to Python.

Work goes in phases. In each, every block of particles is claimed by one thread, and whoever finishes the last
block adds up the blocks in order and opens the next phase. So the bits do not depend on the threads, and no
thread is ever waited for unless it holds a block.
"""

import math
from typing import NamedTuple

import numpy as np

from ergode.engine.from_numba import (
    atomic_add,
    atomic_max,
    atomic_read,
    call_address,
    run_call,
    without_allocation,
)
from ergode.filtering.resampling import resample_block

# The kernels that a block goes through, in order.
JITTER, START, MOVE, WEIGH, SUM = range(5)
# What a kernel's arguments may move with: PLACE is the block's offset in `values`, and SEGMENT and STOPS
# locate the row's part of a schedule.
ENTRIES = 8
ROW, FIRST, COUNT, PLACE, WORKER, STREAM, SEGMENT, STOPS = range(ENTRIES)
# The entries of `control`. Those that threads contend for have cache lines to themselves.
LINE = 8
PHASE, DONE, TASK, NOW, UNTIL, SIDE, RESAMPLED, KEPT_FROM = 0, LINE, *range(2 * LINE, 2 * LINE + 6)
ADVANCE, RESAMPLE, REVIEW = range(3)
# RESAMPLED says whether the particles have new ancestors, and whether they have taken their values yet.
KEPT, CHOSEN, INHERITED = range(3)
OVER = 2**62
# Sums are taken in this many interleaved parts, whatever the width of the kernel.
SLOTS = 16
# Arrays of particles are padded to a multiple of this, with weights of 0.
PADDING = 2 * SLOTS
_SPINS_BEFORE_YIELDING = 2000


class Swarm(NamedTuple):
    """`values` is `(side, quantity, particle)`; resampling copies the first `carried` quantities across.

    `weights` are relative to the heaviest of their block. `level` holds the logarithm of their true sum, and
    `thinning` roughly how many more copies of each value there are than when it was last set to 0.
    """

    values: np.ndarray
    log_weights: np.ndarray
    weights: np.ndarray
    ancestors: np.ndarray
    level: np.ndarray
    thinning: np.ndarray
    carried: int
    reset: np.ndarray
    block: int


class Rule(NamedTuple):
    """Resample by `scheme` when the effective size falls below `least`. `earlier` rows came before these.

    The loop pauses once ancestors have been chosen with a thinning of `most_thinning`.
    """

    scheme: int
    least: float
    key: np.ndarray
    earlier: int
    most_thinning: float


class Record(NamedTuple):
    """Results by row. The last three keep the particles of as many rows as they have room for."""

    terms: np.ndarray
    ess: np.ndarray
    moments: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    ancestors: np.ndarray


class Handover(NamedTuple):
    """A path kernel's input and outputs, `(worker, particle, variable)`, and where each row's stops begin."""

    starts: np.ndarray
    counts: np.ndarray
    reals: np.ndarray
    segments: np.ndarray


class Room(NamedTuple):
    """`parts` has each worker's sums by slot and `sums` each block's: peak, weight, square, then moments."""

    control: np.ndarray
    claims: np.ndarray
    failures: np.ndarray
    positions: np.ndarray
    frames: np.ndarray
    parts: np.ndarray
    sums: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray
    points: np.ndarray


def _aligned(*shape: int) -> np.ndarray:
    memory = np.zeros(math.prod(shape) + LINE)
    return memory[-memory.ctypes.data % 64 // 8 :][: len(memory) - LINE].reshape(shape)


def new_swarm(count: int, quantities: int, reset: np.ndarray, block: int) -> Swarm:
    """`reset` has an entry for each carried quantity."""
    padded = -(-count // PADDING) * PADDING
    values, log_weights, weights = _aligned(2, quantities, padded), _aligned(padded), _aligned(padded)
    log_weights[count:] = -np.inf
    tallies = np.empty(count, np.int32), np.array([math.log(count)]), np.zeros(1)
    return Swarm(values, log_weights[:count], weights[:count], *tallies, len(reset), reset, block)


def new_room(count: int, blocks: int, moments: int, workers: int) -> Room:
    """For the moments of so many quantities. The caller adds the `frames`."""
    return Room(
        control=np.zeros(3 * LINE, np.int64),
        claims=np.zeros(LINE * blocks, np.int64),
        failures=np.full(workers, -1),
        positions=np.zeros((workers, 2 * LINE), np.int64),
        frames=np.empty((0, 0), np.int64),
        parts=_aligned(workers, 3 + 2 * moments, SLOTS),
        sums=np.empty((blocks, 3 + 2 * moments)),
        scales=np.empty(blocks),
        offsets=np.zeros(blocks + 1),
        points=np.empty(count),
    )


@without_allocation
def work(
    worker: int,
    table: np.ndarray,
    swarm: Swarm,
    rule: Rule,
    record: Record,
    handover: Handover,
    room: Room,
    cancel: np.ndarray,
    give_way: int,
) -> None:
    """Take part until the row `control[UNTIL]`, an impossible row, a pause or a call noted in `failures`."""
    control, blocks, seen, spins = room.control, len(room.sums), 0, 0
    while not atomic_read(cancel, 0, 0):
        phase = atomic_read(control, PHASE, 0)
        if phase == OVER:
            return
        if phase == seen:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                call_address(give_way, (spins,))
            continue
        seen, spins, finished = phase, 0, 0
        for turn in range(blocks):  # Starting from its own stretch, whose particles are still in its cache.
            block = (turn + worker * blocks // len(room.frames)) % blocks
            if room.claims[LINE * block] >= phase or atomic_max(room.claims, LINE * block, phase) >= phase:
                continue
            finished += 1
            if control[TASK] == RESAMPLE:
                resample_block(
                    rule.scheme,
                    rule.key,
                    rule.earlier + control[NOW],
                    swarm.weights,
                    room.scales,
                    room.offsets,
                    block,
                    swarm.block,
                    swarm.ancestors,
                    room.points,
                )
            elif not _advance(worker, block, table, swarm, rule, record, handover, room, cancel.ctypes.data):
                atomic_max(control, PHASE, OVER)
                atomic_add(control, DONE, finished - 1)
                room.claims[LINE * block] = 0
                return
        if finished and atomic_add(control, DONE, finished) + finished == blocks:
            control[DONE] = 0
            atomic_max(control, PHASE, phase + 1 if _conclude(swarm, rule, record, room) else OVER)


@without_allocation
def _advance(
    worker: int,
    block: int,
    table: np.ndarray,
    swarm: Swarm,
    rule: Rule,
    record: Record,
    handover: Handover,
    room: Room,
    cancel: int,
) -> bool:
    control, position = room.control, room.positions[worker]
    row, side, first = control[NOW], control[SIDE], block * swarm.block
    values, begin, end = (
        swarm.values[side],
        np.uint64(first),
        np.uint64(min(first + swarm.block, len(swarm.weights))),
    )
    position[ROW], position[FIRST], position[COUNT], position[WORKER] = row, first, end - begin, worker
    position[PLACE], position[STREAM] = side * values.size + first, ((rule.earlier + row) << 32) + first
    advancing, is_first, paths = control[TASK] == ADVANCE, rule.earlier + row == 0, len(handover.segments) > 0
    if advancing:
        _inherit(swarm, side, control[RESAMPLED], begin, end)
    for call in range(JITTER if advancing else SUM, SUM + 1):
        if call == MOVE and paths:
            position[SEGMENT] = handover.segments[row]
            position[STOPS] = handover.segments[row + 1] - handover.segments[row]
            for cell in range(handover.starts.shape[2]):
                for particle in range(begin, end):
                    handover.starts[worker, particle - begin, cell] = values[cell, particle]
        if (is_first or call != START) and not run_call(
            table, call, position, room.frames[worker], int(cancel)
        ):
            room.failures[worker] = call
            return False
        if call == MOVE and paths:
            counts = handover.counts.shape[2]
            for cell in range(handover.starts.shape[2]):
                for particle in range(begin, end):
                    at = particle - begin
                    values[cell, particle] = (
                        handover.counts[worker, at, cell]
                        if cell < counts
                        else handover.reals[worker, at, cell - counts]
                    )
    _merge_slots(room.parts[worker], room.sums[block])
    if advancing and len(record.values):
        _keep(swarm, record, row - control[KEPT_FROM], side, control[RESAMPLED], begin, end)
    return True


@without_allocation
def _inherit(swarm: Swarm, side: int, resampled: int, begin: np.uint64, end: np.uint64) -> None:
    for quantity in range(swarm.carried):
        own, parents = swarm.values[side, quantity], swarm.values[1 - side, quantity]
        if swarm.reset[quantity]:
            for particle in range(begin, end):
                own[particle] = 0.0
        elif resampled == CHOSEN:
            for particle in range(begin, end):
                own[particle] = parents[np.uint32(swarm.ancestors[particle])]
    if resampled:
        for particle in range(begin, end):
            swarm.log_weights[particle] = 0.0


@without_allocation
def _keep(
    swarm: Swarm, record: Record, row: int, side: int, resampled: int, begin: np.uint64, end: np.uint64
) -> None:
    for quantity in range(swarm.values.shape[1]):
        kept, own = record.values[row, quantity], swarm.values[side, quantity]
        for particle in range(begin, end):
            kept[particle] = own[particle]
    weights, ancestors = record.weights[row], record.ancestors[row]
    for particle in range(begin, end):
        weights[particle] = swarm.weights[particle]
    for particle in range(begin, end):
        ancestors[particle] = swarm.ancestors[particle] if resampled else np.int32(particle)


@without_allocation
def _merge_slots(parts: np.ndarray, sums: np.ndarray) -> None:
    """A slot gives each quantity's mean and squared deviations from it, and so does the block."""
    weight, square = 0.0, 0.0
    for slot in range(SLOTS):
        weight, square = weight + parts[1, slot], square + parts[2, slot]
    sums[0], sums[1], sums[2] = parts[0, 0], weight, square
    for at in range(3, len(parts), 2):
        mean, deviations = 0.0, 0.0
        for slot in range(SLOTS):
            mean += parts[1, slot] * parts[at, slot]
        mean = mean / weight if weight > 0 else 0.0
        for slot in range(SLOTS):
            deviations += parts[at + 1, slot] + parts[1, slot] * (parts[at, slot] - mean) ** 2
        sums[at], sums[at + 1] = mean, deviations


@without_allocation
def _conclude(swarm: Swarm, rule: Rule, record: Record, room: Room) -> bool:
    """Close a phase and set the next task. Whether to go on with it."""
    control, sums, scales, count = room.control, room.sums, room.scales, len(swarm.weights)
    if control[TASK] == RESAMPLE:
        control[TASK], control[RESAMPLED], control[SIDE] = ADVANCE, CHOSEN, 1 - control[SIDE]
        swarm.level[0] = math.log(count)
        return swarm.thinning[0] < rule.most_thinning
    row, peak, weight, square = control[NOW], -math.inf, 0.0, 0.0
    for block in range(len(sums)):
        peak = max(peak, sums[block, 0])
    if peak == -math.inf:
        record.terms[row] = peak
        return False
    for block in range(len(sums)):
        scales[block] = math.exp(sums[block, 0] - peak)
        weight, square = weight + scales[block] * sums[block, 1], square + scales[block] ** 2 * sums[block, 2]
        room.offsets[block + 1] = weight
    swarm.level[0], ess = peak + math.log(weight), weight * weight / square
    for block in range(len(sums)):
        scales[block] /= weight
    if control[TASK] == ADVANCE:
        record.terms[row], record.ess[row], control[NOW] = swarm.level[0], ess, row + 1
        _merge_blocks(sums, scales, record.moments, row)
        if len(record.weights):
            _normalise(record.weights[row - control[KEPT_FROM]], scales, swarm.block)
    for block in range(len(sums)):
        scales[block] *= count
        room.offsets[block + 1] = room.offsets[block + 1] / weight * count
    control[TASK], control[RESAMPLED] = RESAMPLE if ess < rule.least else ADVANCE, KEPT
    swarm.thinning[0] += count / ess - 1 if ess < rule.least else 0.0
    return control[NOW] < control[UNTIL]


@without_allocation
def _merge_blocks(sums: np.ndarray, scales: np.ndarray, moments: np.ndarray, row: int) -> None:
    for quantity in range(moments.shape[1]):
        at, mean, variance = 3 + 2 * quantity, 0.0, 0.0
        for block in range(len(sums)):
            mean += scales[block] * sums[block, 1] * sums[block, at]
        for block in range(len(sums)):
            variance += scales[block] * (sums[block, at + 1] + sums[block, 1] * (sums[block, at] - mean) ** 2)
        moments[0, quantity, row], moments[1, quantity, row] = mean, math.sqrt(variance)


@without_allocation
def _normalise(weights: np.ndarray, scales: np.ndarray, size: int) -> None:
    for block in range(len(scales)):
        own, scale = weights[block * size : block * size + size], scales[block]
        for particle in range(len(own)):
            own[particle] *= scale
