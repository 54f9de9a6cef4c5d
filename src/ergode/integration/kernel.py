"""The kernel that sums an integrand over points.

Each lane takes one block of consecutive points of one replicate. Replicates share their directions and
differ by a random digital shift, so each is unbiased and their spread gives the error.
"""

import functools
from typing import Any

import numpy as np

from ergode.engine.cells import Cells
from ergode.engine.expression import FLOAT, INT, Expression, cast, element, where
from ergode.engine.functions import exp, to_bits
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, Scratch, Variable, across, argument, masked, span, when
from ergode.engine.streams import Stream
from ergode.integration.maps import BIN_BITS
from ergode.integration.points import Design, Point
from ergode.integration.sobol import BITS

REPLICATE_BITS = 5
REPLICATES = 2**REPLICATE_BITS
# The rows of the buffer "sums", for each component.
SUM, MAGNITUDE, PEAK, HITS = ROWS = range(4)
# The values of the argument "keep".
NOTHING, BINS_KEPT, POINTS_KEPT = range(3)


@functools.lru_cache(maxsize=64)
def summing_kernel(design: Design, random: bool, bare: bool) -> Kernel:
    """With `random`, the digits that the buffer "loose" marks are drawn afresh for each point.

    A `bare` kernel has no map and keeps nothing, which spares it a branch on every axis.
    """
    return Kernel(functools.partial(_describe, design, random, bare))


class _Words:
    """The lane's point, as a 64-bit fraction for each axis. It visits its block in Gray's order."""

    def __init__(self, axes: Cells, first: Expression, replicate: Expression) -> None:
        self._words: Any = Scratch(axes.size, INT) if axes.scratch else [None] * axes.size
        self._variables = [] if axes.scratch else [Variable(0) for _ in range(axes.size)]

        def start(axis: Any) -> None:
            word = Variable(element("shifts", replicate + axis * REPLICATES, INT))
            with span(argument("block_bits", INT), argument("index_bits", INT)) as bit:
                word.value ^= element("directions", axis * BITS + bit, INT) & -((first >> bit) & 1)
            self._store(axis, word.value)

        axes.each(start)

    def _store(self, axis: Any, word: Expression) -> None:
        if self._variables:
            self._variables[axis].value = word
        else:
            self._words[axis] = word

    def take(self, axis: Any, bit: Expression) -> Expression:
        """The present word. The next differs from it by the direction of this bit."""
        word = self._variables[axis].value if self._variables else self._words[axis]
        self._store(axis, word ^ element("directions", axis * BITS + bit, INT))
        return word


class _Sums:
    """One component's totals. On the log scale they are in units of the exponential of the peak."""

    def __init__(self, on_log_scale: bool) -> None:
        self._log = on_log_scale
        self.rows = [Variable(-np.inf if on_log_scale and row == PEAK else 0.0) for row in ROWS]

    def add(self, weight: Expression) -> None:
        running, magnitude, peak, hits = self.rows
        if self._log:
            rises, hit = weight > peak.value, weight > -np.inf
            ratio = where(hit, exp(-abs(weight - peak.value)), 0.0)
            running.value = magnitude.value = where(rises, running.value * ratio + 1, running.value + ratio)
            peak.value = where(rises, weight, peak.value)
        else:
            size, hit = abs(weight), weight != 0
            running.value += weight
            magnitude.value += size
            peak.value = where(size > peak.value, size, peak.value)
        hits.value += where(hit, 1.0, 0.0)


def _lowest_bit(number: Expression) -> Expression:
    return (to_bits(cast(number & -number, FLOAT)) >> 52) - 1023


def _describe(design: Design, random: bool, bare: bool) -> None:
    lanes, block_bits, keep = (argument(name, INT) for name in ("lanes", "block_bits", "keep"))
    length, keep = 1 << block_bits, cast(NOTHING) if bare else keep
    with across(0, lanes) as lane:
        first, replicate = (
            argument("first", INT) + ((lane >> REPLICATE_BITS) << block_bits),
            lane & (REPLICATES - 1),
        )
        point = Point(design, adaptive=not (random or bare))
        words = _Words(point.coordinates, first, replicate)
        stream = Stream((first << REPLICATE_BITS) + replicate) if random else None
        sums = [_Sums(design.integrand.log) for _ in design.integrand.components]
        with span(0, length, interruptible=True) as step:
            bit, slot, stride = _lowest_bit(step + 1), lane + step * lanes, lanes * length

            def word_on(axis: Any) -> Expression:
                word = words.take(axis, bit)
                if stream is not None:
                    return word ^ (stream.bits() & element("loose", axis, INT))
                with when(keep == BINS_KEPT):
                    Buffer("bins", np.uint8)[slot + axis * stride] = word >> (64 - BIN_BITS)
                return word

            # Independent points may come in any number, so the last round can be ragged.
            with masked(
                ((first + step) << REPLICATE_BITS) + replicate < argument("limit", INT) if random else True
            ):
                point.move(word_on, stream)
                inside, values = point.values()
                weights = point.weights(values)
                for each, weight in zip(sums, weights, strict=True):
                    each.add(weight)
                with when(keep != NOTHING):
                    _keep(point, inside, values, weights, slot, stride)
        for component, each in enumerate(sums):
            for row, variable in enumerate(each.rows):
                Buffer("sums")[lane + (row * len(sums) + component) * lanes] = variable.value


def _keep(
    point: Point,
    inside: Expression,
    values: list[Expression],
    weights: list[Expression],
    slot: Expression,
    stride: Expression,
) -> None:
    wants_points = argument("keep", INT) == POINTS_KEPT
    for component, (value, weight) in enumerate(zip(values, weights, strict=True)):
        Buffer("kept")[slot + component * stride] = where(wants_points, value, weight)
    with when(wants_points):
        Buffer("inside", np.uint8)[slot] = inside
        point.coordinates.each(
            lambda axis: Buffer("points").__setitem__(slot + axis * stride, point.coordinates[axis])
        )
