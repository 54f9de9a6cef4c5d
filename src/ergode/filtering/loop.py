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
OVER = 2**62
# Sums are taken in this many interleaved parts, whatever the width of the kernel.
SLOTS = 16
_SPINS_BEFORE_YIELDING = 2000


class Swarm(NamedTuple):
    """`values` is `(side, quantity, particle)`; resampling copies the first `carried` quantities across.

    `weights` are relative to the heaviest of their block. `level` holds the logarithm of their true sum.
    """

    values: np.ndarray
    log_weights: np.ndarray
    weights: np.ndarray
    ancestors: np.ndarray
    level: np.ndarray
    carried: int
    reset: np.ndarray
    block: int


class Rule(NamedTuple):
    """Resample by `scheme` when the effective size falls below `least`. `earlier` rows came before these."""

    scheme: int
    least: float
    key: np.ndarray
    earlier: int


class Record(NamedTuple):
    """Results by row. The last three keep the particles of as many rows as they have room for."""

    terms: np.ndarray
    ess: np.ndarray
    moments: np.ndarray
    values: np.ndarray
    log_weights: np.ndarray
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
    """Take part until the row `control[UNTIL]`, an impossible row, or a call noted in `failures`."""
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
        elif resampled:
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
        for particle in range(begin, end):
            record.values[row, quantity, particle] = swarm.values[side, quantity, particle]
    for particle in range(begin, end if len(record.log_weights) else begin):
        record.log_weights[row, particle] = swarm.log_weights[particle]
        record.ancestors[row, particle] = swarm.ancestors[particle] if resampled else np.int32(particle)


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
    """Close a phase and set the next task. Whether there is one."""
    control, sums, scales, count = room.control, room.sums, room.scales, len(swarm.weights)
    if control[TASK] == RESAMPLE:
        control[TASK], control[RESAMPLED], control[SIDE] = ADVANCE, 1, 1 - control[SIDE]
        swarm.level[0] = math.log(count)
        return True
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
    if control[TASK] == ADVANCE:
        record.terms[row], record.ess[row], control[NOW] = swarm.level[0], ess, row + 1
        for quantity in range(record.moments.shape[1]):
            at, mean, deviations = 3 + 2 * quantity, 0.0, 0.0
            for block in range(len(sums)):
                mean += scales[block] * sums[block, 1] * sums[block, at]
            mean /= weight
            for block in range(len(sums)):
                deviations += scales[block] * (
                    sums[block, at + 1] + sums[block, 1] * (sums[block, at] - mean) ** 2
                )
            record.moments[0, quantity, row], record.moments[1, quantity, row] = (
                mean,
                math.sqrt(deviations / weight),
            )
    for block in range(len(sums)):
        scales[block] *= count / weight
        room.offsets[block + 1] = room.offsets[block + 1] / weight * count
    control[TASK], control[RESAMPLED] = RESAMPLE if ess < rule.least else ADVANCE, 0
    return control[NOW] < control[UNTIL]
