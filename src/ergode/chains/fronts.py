"""Kernels of the subtraction-free elimination of Grassmann, Taksar and Heyman (GTH), in blocks.

Eliminating state p reroutes its traffic: rate(i, j) += rate(i, p) * chance(p, j). The pivot, p's total
exit rate, is summed afresh rather than updated by a subtraction, so every number keeps its relative accuracy.

Each block has two row-major panels of one shape, (its states, its front), at `offsets[block]` in two flat
arrays. Row p of `onward` is chance(p, j) and row p of `inward` is rate(j, p), for the states j after p.
"""

import math
from typing import Any

import numpy as np
from llvmlite import binding
from numba import types
from numba.extending import get_cython_function_address

from ergode.engine.native import native, native_with

# Below this a pivot is too near underflow to divide by, and its state counts as never left.
SMALLEST_PIVOT = 1e-280
_STRIP = 8
FEW_LATER = 64

# A named symbol, unlike a function pointer, can go into Numba's cache; np.dot would copy strided panels.
binding.add_symbol("ergode_dgemm", get_cython_function_address("scipy.linalg.cython_blas", "dgemm"))
_dgemm = types.ExternalFunction("ergode_dgemm", types.void(*[types.uintp] * 13))
_unsigned = np.uintp  # Unsigned indices spare Numba's test for negative ones, which blocks vectorising.
_signed: Any = np.int64
_vectorised = native_with(fastmath={"reassoc", "contract"})


def blas_arguments() -> tuple[np.ndarray, np.ndarray]:
    """Memory for the arguments that BLAS takes by reference."""
    return np.frombuffer(bytearray(20) + b"NNNNTTTT", np.int32), np.array([1.0, 0.0])


@native
def _product(
    left: int, right: int, stride: int, shape: tuple, result: int, result_stride: int, add: bool, blas: tuple
) -> None:
    """result (+)= left.T @ right, at these addresses. `shape` is (rows, columns, terms of each sum)."""
    sizes, scalars = blas
    sizes[0], sizes[1], sizes[2] = shape
    sizes[3], sizes[4] = stride, result_stride
    at, one = _signed(sizes.ctypes.data), _signed(scalars.ctypes.data)
    keep = one if add else one + 8
    _dgemm(at + 20, at + 24, at + 4, at, at + 8, one, right, at + 12, left, at + 12, keep, result, at + 16)


@native
def _address(array: np.ndarray, place: int) -> int:
    return _signed(array.ctypes.data) + 8 * place


@native
def _locate(members: np.ndarray, low: int, high: int, state: int) -> int:
    """The place of `state` in the sorted members[low:high]; it is usually the first."""
    if members[_unsigned(low)] == state:
        return low
    count = high - low
    while count > 1:  # Without branches, which would be guessed wrongly half of the time.
        half = count >> 1
        low, count = low + half * (members[_unsigned(low + half)] <= state), count - half
    return low


@native
def assemble(matrix: tuple, rank: np.ndarray, layout: tuple, onward: np.ndarray, inward: np.ndarray) -> None:
    """Copy a CSR matrix into the panels."""
    pointers, columns, values = matrix
    first, spans, members, offsets, owner = layout
    for row in range(len(rank)):
        for link in range(pointers[row], pointers[row + 1]):
            early, late, panels = rank[row], rank[columns[link]], onward
            if early == late:
                continue
            if early > late:
                early, late, panels = late, early, inward
            block = owner[early]
            low, high = spans[block], spans[block + 1]
            column = _locate(members, low, high, late) - low
            panels[offsets[block] + (early - first[block]) * (high - low) + column] += values[link]


@_vectorised
def _factor_panels(
    onward: np.ndarray,
    inward: np.ndarray,
    base: int,
    height: int,
    front: np.ndarray,
    leak: np.ndarray,
    pivots: np.ndarray,
    blas: tuple,
) -> None:
    """Eliminate one block's states among themselves, in strips of rows."""
    width = len(front)
    for row in range(height):
        top, here = row - row % _STRIP, base + row * width
        if row == top and row:
            # Halves of halves: each run of rows is brought up to date by the equally long run before it.
            run = top & -top
            shape, corner = (min(run, height - top), width - top, run), here - run * width + top
            for left, right in ((inward, onward), (onward, inward)):
                factor, other = _address(left, corner), _address(right, corner)
                _product(factor, other, width, shape, _address(right, here + top), width, top > 0, blas)
        count, target = _unsigned(width - row - 1), _unsigned(here + row + 1)
        for earlier in range(top, row):
            source = _unsigned(base + earlier * width + row + 1)
            rate, chance = inward[base + earlier * width + row], onward[base + earlier * width + row]
            for column in range(count):
                onward[target + column] += rate * onward[source + column]
            for column in range(count):
                inward[target + column] += chance * inward[source + column]
        pivot = leak[front[row]]
        for column in range(count):
            pivot += onward[target + column]
        stuck = pivot < SMALLEST_PIVOT
        pivots[front[row]] = 0.0 if stuck else pivot
        scale = 0.0 if stuck else 1 / pivot
        for column in range(count):
            onward[target + column] *= scale
        lost = 1.0 if stuck else leak[front[row]] * scale
        if lost:
            for column in range(row + 1, width):
                leak[front[column]] += lost * inward[here + column]


@native
def eliminate(
    start: int,
    stop: int,
    layout: tuple,
    onward: np.ndarray,
    inward: np.ndarray,
    leak: np.ndarray,
    pivots: np.ndarray,
    places: np.ndarray,
    scratch: np.ndarray,
    blas: tuple,
) -> None:
    """Eliminate the blocks start:stop, adding the traffic that each reroutes to the panels of later ones."""
    first, spans, members, offsets, owner = layout
    for block in range(start, stop):
        front, base = members[spans[block] : spans[block + 1]], offsets[block]
        height, width = first[block + 1] - first[block], len(front)
        _factor_panels(onward, inward, base, height, front, leak, pivots, blas)
        # Among a few later states, one product holds the traffic both ways, and spares many small ones.
        rest, top = width - height, height
        if 1 < rest <= FEW_LATER:
            factor, other = _address(inward, base + top), _address(onward, base + top)
            _product(factor, other, width, (rest, rest, height), _address(scratch, 0), rest, False, blas)
        while top < width - 1:
            later = owner[front[top]]
            low, high = spans[later], spans[later + 1]
            rows, columns, place = 0, width - top, low
            for column in range(columns):
                place = _locate(members, place, high, front[top + column]) + 1
                places[column] = place - 1 - low
                rows += front[top + column] < first[later + 1]
            stride, shape = high - low, (rows, columns, height)
            in_one_piece = places[columns - 1] - places[0] == columns - 1
            for left, right, down, across in ((inward, onward, rest, 1), (onward, inward, 1, rest)):
                origin = (top - height) * (rest + 1)
                if rest > FEW_LATER:
                    corner = _address(right, offsets[later] + places[0] * (stride + 1))
                    result, step = (corner, stride) if in_one_piece else (_address(scratch, 0), columns)
                    factor, other = _address(left, base + top), _address(right, base + top)
                    _product(factor, other, width, shape, result, step, in_one_piece, blas)
                    if in_one_piece:
                        continue
                    origin, down, across = 0, columns, 1
                for row in range(rows):
                    target, source = (
                        _unsigned(offsets[later] + places[row] * stride),
                        _unsigned(origin + row * down),
                    )
                    for column in range(_unsigned(row + 1), _unsigned(columns)):
                        right[target + _unsigned(places[column])] += scratch[
                            source + column * _unsigned(across)
                        ]
            top += rows


@_vectorised
def substitute(
    layout: tuple,
    down: np.ndarray,
    up: np.ndarray,
    pivots: np.ndarray,
    from_left: bool,
    values: np.ndarray,
    local: np.ndarray,
) -> None:
    """Solve in place: forward through the panels `down`, then backward through `up`."""
    first, spans, members, offsets, _ = layout
    for block in range(len(first) - 1):
        low, width = _unsigned(spans[block]), _unsigned(spans[block + 1] - spans[block])
        for column in range(width):
            local[column] = values[_unsigned(members[low + column])]
        for row in range(first[block + 1] - first[block]):
            if not from_left:
                local[row] /= pivots[first[block] + row]
            value, here = local[row], _unsigned(offsets[block] + row * _signed(width))
            for column in range(_unsigned(row + 1), width):
                local[column] += value * down[here + column]
        for column in range(width):
            values[_unsigned(members[low + column])] = local[column]
    for block in range(len(first) - 2, -1, -1):
        low, width = _unsigned(spans[block]), _unsigned(spans[block + 1] - spans[block])
        for column in range(width):
            local[column] = values[_unsigned(members[low + column])]
        for row in range(first[block + 1] - first[block] - 1, -1, -1):
            value, here = local[row], _unsigned(offsets[block] + row * _signed(width))
            for column in range(_unsigned(row + 1), width):
                value += up[here + column] * local[column]
            if from_left:
                value /= pivots[first[block] + row]
            local[row] = values[first[block] + row] = value


@_vectorised
def balance(
    layout: tuple,
    inward: np.ndarray,
    pivots: np.ndarray,
    values: np.ndarray,
    exponents: np.ndarray,
    local: np.ndarray,
) -> None:
    """Back-substitute for the stationary law, as values * 2**exponents: its range can exceed a float's."""
    first, spans, members, offsets, _ = layout
    for block in range(len(first) - 2, -1, -1):
        front = members[spans[block] : spans[block + 1]]
        height, width = first[block + 1] - first[block], len(front)
        exponent, found = 0, False
        for state in front[height:]:
            if values[state] and (not found or exponents[state] > exponent):
                exponent, found = exponents[state], True
        for column in range(height, width):
            local[column] = math.ldexp(values[front[column]], exponents[front[column]] - exponent)
        for row in range(height - 1, -1, -1):
            state, here, value = front[row], _unsigned(offsets[block] + row * width), 0.0
            for column in range(_unsigned(row + 1), _unsigned(width)):
                value += inward[here + column] * local[column]
            local[row] = value = value / pivots[state] if pivots[state] else 1.0
            values[state], power = math.frexp(value)
            exponents[state] = exponent + power
            if power > 30:
                exponent += power
                for column in range(row, width):
                    local[column] /= math.ldexp(1.0, power)
