"""The passes over every step of a series that its drift, diffusion and jump rate need."""

from typing import NamedTuple

import numpy as np

from ergode.engine.native import native, native_with

_CELLS = 4096
_inlined = native_with(inline="always")


class Steps(NamedTuple):
    """The observed steps of all paths, end to end. `chained` marks those that the next one continues."""

    start: np.ndarray
    change: np.ndarray
    duration: np.ndarray
    chained: np.ndarray


class Jumps(NamedTuple):
    """Each step's `weight` as a jump, 0 if it is none. Only jumps have a `size`, and a `limit` of the noise.

    Memory that is never touched costs no time.
    """

    size: np.ndarray
    weight: np.ndarray
    limit: np.ndarray


def index_of(knots: np.ndarray) -> tuple:
    """Sorted knots, with how many lie before each of many equal cells. That spares most of a search."""
    inner = knots[abs(knots) < 1e300]
    low, high = (inner[0], inner[-1]) if len(inner) else (0.0, 0.0)
    scale = (_CELLS - 2) / max(high - low, 1e-300)
    with np.errstate(over="ignore"):
        cells = np.clip((knots - low) * scale + 1, 0, _CELLS - 1).astype(int)
    before = np.append(0, np.bincount(cells, minlength=_CELLS).cumsum()).astype(np.uint32)
    return np.array(knots), before, low, scale


@_inlined
def _place(knots: np.ndarray, before: np.ndarray, origin: float, scale: float, value: float) -> int:
    """How many knots are at most `value`."""
    cell = np.uint32(min(max((value - origin) * scale + 1, 0.0), _CELLS - 1.0))
    low, high = np.int64(before[cell]), np.int64(before[cell + np.uint32(1)])
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if knots[middle] <= value else (low, middle)
    return int(low)


@native
def find_places(index: tuple, values: np.ndarray, places: np.ndarray) -> np.ndarray:
    knots, before, origin, scale = index
    counts = np.zeros(len(knots) + 1, np.int64)
    for step in range(len(values)):
        places[step] = place = _place(knots, before, origin, scale, values[step])
        counts[np.uintp(place)] += 1
    return counts


@native
def gather(
    steps: Steps, groups: np.ndarray, strides: np.ndarray, cursors: np.ndarray, out: np.ndarray
) -> None:
    """Copy the start, change and duration of every so many steps of each group to its own columns.

    The others go to a spare last column, which is quicker than a branch that cannot be predicted.
    """
    start, change, duration, _ = steps
    waits = np.zeros_like(strides)
    for step in range(len(groups)):
        group = np.uintp(groups[step])
        wait, cursor, stride = waits[group], cursors[group], strides[group]
        is_due = np.int64(wait == 0)
        at = np.uintp(is_due * (cursor + 1 - out.shape[1]) + out.shape[1] - 1)
        out[0, at], out[1, at], out[2, at] = start[step], change[step], duration[step]
        cursors[group], waits[group] = cursor + is_due, wait - 1 + is_due * stride


@native
def find_jumps(steps: Steps, index: tuple, lines: np.ndarray, jumps: Jumps, first: int, last: int) -> int:
    """Mark the steps that the noise cannot account for, and count them.

    Each row of `lines` has a state, then the speed and the reach of the noise there, each with a slope.
    """
    found = 0
    (start, change, duration, _), (knots, before, origin, scale), (size, weight, limit) = steps, index, jumps
    fastest, least = np.abs(lines[:, 1]).max(), lines[:, 3].min()
    for step in range(np.uintp(first), np.uintp(last)):
        if (abs(change[step]) + fastest * duration[step]) ** 2 < least**2 * duration[step]:
            continue  # It would be no jump from any state, which spares looking its own up.
        here, there = start[step], start[step] + change[step]
        near = np.uintp(_place(knots, before, origin, scale, here))
        far = np.uintp(_place(knots, before, origin, scale, there))
        carried = (lines[near, 1] + lines[near, 2] * (here - lines[near, 0])) * duration[step]
        # Noise that vanishes at a wall makes steps from near it look huge, so the far end has a say too.
        reach = lines[near, 3] + lines[near, 4] * (here - lines[near, 0])
        reach += lines[far, 3] + lines[far, 4] * (there - lines[far, 0])
        # A path without noise needs the second term.
        most = max(reach * np.sqrt(duration[step]), abs(carried)) / 2
        if abs(change[step] - carried) > most:
            size[step], weight[step], limit[step] = change[step] - carried, 1.0, most
            found += 1
    return found


@native
def add_up(
    steps: Steps, jumps: Jumps, bins: np.ndarray, stage: int, known: np.ndarray, first: int, last: int
) -> np.ndarray:
    """Sums in each bin, of shape (bins, 3, 6), for the drift, the diffusion and the jump rate.

    Stage 0 sums each amount, its time and time x span, over one step and then over two, but
    the state in place of the diffusion. Stage 1 sums the diffusion's two amounts, given the drift. Stage 2
    sums the squared errors of the limit and of the one-step rate. `known` holds each limit, then each rate
    and its weight in the error of the limit.
    """
    (start, change, duration, chained), (size, weight, limit) = steps, jumps
    sums, one, previous = np.zeros((len(known), 3, 6)), np.uintp(1), (0.0, 0.0, 0.0)
    # An error is correlated with the one before it, which may lie in the last piece.
    for step in range(np.uintp(first - (stage == 2 and first > 0)), np.uintp(last)):
        at, linked = np.uintp(bins[step]), chained[step]
        after = step + one if linked else step
        time, move, jump = duration[step], change[step], np.float64(weight[step])
        times, moves = (time + duration[after], move + change[after]) if linked else (0.0, 0.0)
        calm, calms, either = time, times, 0.0
        if jump or weight[after]:
            calm, move = (0.0, 0.0) if jump else (calm, move)
            calms = moves = 0.0
            # Two jumps in one step look like one jump or none, and must look so over two steps as well.
            is_alone = jump == 0 or weight[after] == 0
            if linked and (is_alone or abs(size[step] + size[after]) > min(limit[step], limit[after])):
                either = jump if jump else weight[after]
        if stage == 0:
            for column, term in enumerate((move, calm, calm * time, moves, calms, calms * times)):
                sums[at, 0, column] += term
            for column, term in enumerate((jump, time, time * time, either, times, times * times)):
                sums[at, 2, column] += term
            sums[at, 1, 0] += start[step]
            continue
        square, squares = (move - known[at, 0, 1] * calm) ** 2, (moves - known[at, 0, 3] * calms) ** 2
        if stage == 1:
            sums[at, 1, 0] += square
            sums[at, 1, 3] += squares
            continue
        short = move - known[at, 0, 1] * calm, square - known[at, 1, 1] * calm, jump - known[at, 2, 1] * time
        errors = (
            known[at, 0, 2] * short[0] - known[at, 0, 4] * (moves - known[at, 0, 3] * calms),
            known[at, 1, 2] * short[1] - known[at, 1, 4] * (squares - known[at, 1, 3] * calms),
            known[at, 2, 2] * short[2] - known[at, 2, 4] * (either - known[at, 2, 3] * times),
        )
        if step >= np.uintp(first):
            for kind in range(3):
                sums[at, kind, 0] += errors[kind] * (errors[kind] + previous[kind])
                sums[at, kind, 1] += short[kind] ** 2
        overlap = 2.0 * (linked & (bins[after] == bins[step]))
        previous = overlap * errors[0], overlap * errors[1], overlap * errors[2]
    return sums


@native
def add_up_by_node(
    steps: Steps,
    is_calm: np.ndarray,
    bins: np.ndarray,
    length: int,
    index: tuple,
    nodes: np.ndarray,
    unit: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Sums of powers, over the calm steps that start nearest to each node.

    First of the distance from the node, up to the second, in each bin. Then of the change, up to the fourth.
    """
    (start, change, _, _), (knots, before, origin, scale) = steps, index
    starts, changes = np.zeros((length, len(nodes), 3)), np.zeros((len(nodes), 4))
    for step in range(len(bins)):
        if is_calm[step]:
            at = np.uintp(min(bins[step], length - 1))
            node = np.uintp(_place(knots, before, origin, scale, start[step]))
            distance, move = (start[step] - nodes[node]) * unit, change[step] * unit
            square = move * move
            for power, term in enumerate((1.0, distance, distance * distance)):
                starts[at, node, power] += term
            for power, term in enumerate((move, square, square * move, square * square)):
                changes[node, power] += term
    return starts, changes
