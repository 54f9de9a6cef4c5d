"""Choose the ancestors of a new generation, so that each particle has its expected number of offspring.

Particles lie in blocks. `weights[i] * scales[block]` is that number for particle i, and `offsets[block]` is
its sum over the earlier blocks.
"""

import math

import numpy as np

from ergode.engine import generator
from ergode.engine.from_numba import without_allocation
from ergode.engine.native import next_uniform, open_stream

SCHEMES = ("systematic", "stratified", "residual", "multinomial")
SYSTEMATIC, STRATIFIED, RESIDUAL, MULTINOMIAL = range(4)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def resample(weights: np.ndarray, key: np.ndarray, index: int, scheme: int = SYSTEMATIC) -> np.ndarray:
    """Ancestors in rising order, from weights in any scale and the random stream of this key and index."""
    count = len(weights)
    scales, offsets = np.array([count / weights.sum()]), np.array([0.0, count])
    ancestors = np.empty(count, np.int32)
    resample_block(scheme, key, index, weights, scales, offsets, 0, count, ancestors, np.empty(count))
    return ancestors


@without_allocation
def resample_block(
    scheme: int,
    key: np.ndarray,
    index: int,
    weights: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    block: int,
    size: int,
    ancestors: np.ndarray,
    points: np.ndarray,
) -> None:
    """One block's share of the work, which may run beside the others. `points` is room for sorted draws."""
    state = open_stream(key, index)
    if scheme >= RESIDUAL:
        if block == 0:
            _draw_freely(scheme == RESIDUAL, state, weights, scales, size, ancestors, points)
        return
    shift, state = next_uniform(state)
    seed, count = state[0] if scheme == STRATIFIED else np.uint64(0), len(weights)
    first, last = block * size, min(block * size + size, count) - 1
    begin = _points_below(offsets[block], shift, seed)
    end = min(_points_below(offsets[block + 1], shift, seed), count)
    while last > first and weights[last] == 0:  # Rounding must not leave one of these any offspring.
        last -= 1
    own, marks = weights[first:last], ancestors[:end]
    for slot in range(np.uint64(begin), np.uint64(end)):
        ancestors[slot] = 0
    if seed:
        _mark_ends(own, scales[block], offsets[block], shift, seed, marks)
    else:  # Written out, so that this loop is compiled without the hash.
        _mark_ends(own, scales[block], offsets[block], shift, np.uint64(0), marks)
    # A slot's parent comes after all whose offspring have ended. A sum needs no branch, as a maximum would.
    for slot in range(np.uint64(begin), np.uint64(end)):
        ancestors[slot] = first = first + ancestors[slot]


@without_allocation
def _mark_ends(
    weights: np.ndarray, scale: float, level: float, shift: float, seed: np.uint64, marks: np.ndarray
) -> None:
    for particle in range(len(weights)):
        level += weights[particle] * scale
        place = np.uint64(_points_below(level, shift, seed))
        if place < np.uint64(len(marks)):
            marks[place] += 1


@without_allocation
def _points_below(level: float, shift: float, seed: np.uint64) -> int:
    """With one point in each unit interval: at `shift`, or if there is a seed, at a place hashed from it."""
    if seed:
        bits = generator.scramble(seed + _GOLDEN * np.uint64(int(level)))
        shift = (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52
    return int(level + (1 - shift))


@without_allocation
def _draw_freely(
    residual: bool,
    state: generator.State,
    weights: np.ndarray,
    scales: np.ndarray,
    size: int,
    ancestors: np.ndarray,
    points: np.ndarray,
) -> None:
    """Independent draws, sorted by being sums of exponentials. If `residual`, whole offspring are certain."""
    count, draws, mass = len(weights), len(weights), 0.0
    for particle in range(count):
        expected = weights[particle] * scales[particle // size]
        certain = int(expected) if residual else 0
        draws, mass = draws - certain, mass + (expected - certain)
    reach = 0.0
    for point in range(draws + 1):
        uniform, state = next_uniform(state)
        reach -= math.log(uniform)
        if point < draws:
            points[point] = reach
    level, drawn, filled, parent = 0.0, 0, 0, 0
    for particle in range(count):
        expected = weights[particle] * scales[particle // size]
        offspring = int(expected) if residual else 0
        level, parent = level + (expected - offspring), particle if expected > 0 else parent
        while drawn < draws and points[drawn] * mass < level * reach:
            drawn, offspring = drawn + 1, offspring + 1
        for _ in range(min(offspring, count - filled)):
            ancestors[filled], filled = particle, filled + 1
    for slot in range(filled, count):  # Only rounding can leave any.
        ancestors[slot] = parent
