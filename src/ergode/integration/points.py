"""Inside a kernel: carry a point of the unit cube into the box, and weigh the integrand there."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ergode.distributions import Distribution, realize
from ergode.engine import graph
from ergode.engine.cells import Cells
from ergode.engine.expression import INT, Expression, cast, element, where
from ergode.engine.functions import all_of, exp, from_bits, log, multiply_add, total
from ergode.engine.lanes import Variable, argument, fail, masked, when
from ergode.engine.streams import Stream
from ergode.integration.integrand import Integrand, unfold
from ergode.integration.maps import BIN_BITS, BINS, COLUMNS

_MOST_AXES_IN_REGISTERS = 6
_ONE = 0x3FF0000000000000
_HAIR = 2.0**-53


@dataclass(frozen=True)
class Design:
    """Everything that a kernel's code depends on. Bounds and parameters are data, and compile nothing."""

    integrand: Integrand = field(compare=False)
    tapered: bool = False
    # Equal expressions are one object, which `integrand` keeps alive.
    _identity: tuple[Any, ...] = field(init=False)

    def __post_init__(self) -> None:
        given = self.integrand
        formulas = tuple(map(id, (given.inside, *given.components)))
        laws = tuple(
            (axis, law._parts[0], *map(_leaf_identity, law._parts[1]))
            for axis, law in given.proposals.items()
        )
        box = given.box.names, given.box.is_bounded
        object.__setattr__(self, "_identity", (formulas, laws, box, given.parameters.layout, given.log))


def _leaf_identity(leaf: Any) -> Any:
    return id(leaf) if isinstance(leaf, Expression) else np.asarray(leaf).tobytes()


def _unit(word: Expression) -> Expression:
    """The word as a binary fraction, strictly between 0 and 1."""
    return from_bits((word >> 12) | _ONE) - (1 - _HAIR)


def _between(value: Expression, least: Any, greatest: Any) -> Expression:
    value = where(value > least, value, least)
    return where(value < greatest, value, greatest)


def _tapered(along: Expression, low: Expression, high: Expression) -> tuple[Expression, Expression]:
    """Crowd the points of a first or last bin toward its end, as the fourth power of the distance."""
    distance = where(high, 1 - along, along)
    cube = distance * distance * distance
    crowded = cube * distance * (4 - 3 * distance)
    return where(low, crowded, where(high, 1 - crowded, along)), where(
        low | high, cube * (16 - 15 * distance), 1.0
    )


class Point:
    """`stretch` is the volume that the point stands for, or its logarithm for an integrand on that scale."""

    def __init__(self, design: Design, adaptive: bool = False) -> None:
        self._design, self._integrand, self._adaptive = design, design.integrand, adaptive
        self.coordinates = self.vector()
        self._infinite = not self._integrand.box.is_bounded
        self.stretch, self._distance, self._in_box = Variable(0.0), Variable(0.0), Variable(True)

    def vector(self) -> Cells:
        size = len(self._integrand.box)
        return Cells(size, stored=size > _MOST_AXES_IN_REGISTERS and not self._integrand.proposals)

    def move(self, word: Callable[[Any], Expression], stream: Stream | None = None) -> None:
        """Go to the point whose place on each axis is `word(axis)`, or a draw from that axis's proposal."""
        self.stretch.value, self._distance.value = 0.0 if self._integrand.log else 1.0, 0.0
        self._in_box.value = True
        proposals = self._integrand.proposals

        def along(axis: Any) -> None:
            if stream is not None and proposals and axis in proposals:
                self._draw(axis, proposals[axis], stream)
            else:
                self._place(axis, word(axis))

        self.coordinates.each(along)

    def _draw(self, axis: int, law: Distribution, stream: Stream) -> None:
        loads = self._integrand.parameters.loads()
        [value] = realize(graph.substitute([law.as_draw()], loads), stream)
        [log_density] = graph.substitute([cast(law.logpdf(value))], loads)
        self.coordinates[axis] = value
        self._in_box.value &= ~((value < element("least", axis)) | (value > element("greatest", axis)))
        if self._integrand.log:
            self.stretch.value -= log_density
        else:
            self.stretch.value *= exp(-log_density)

    def _place(self, axis: Any, word: Expression) -> None:
        share, slope = Variable(_unit(word)), Variable(1.0)
        if self._adaptive:
            with when(element("mapped", axis, INT) != 0):
                share.value, slope.value = self._through_map(axis, word)
        if self._infinite:
            with when(element("open_ends", axis, INT) != 0):
                inner = _between(share.value, _HAIR, 1 - _HAIR)
                share.value, widening = unfold(inner, element("open_ends", axis, INT) == 2, where)
                slope.value *= widening
                self._distance.value = _between(abs(share.value), self._distance.value, np.inf)
        # Rounding must not put a point on a face of the box, where integrands are often singular.
        position = multiply_add(share.value, element("lengths", axis), element("origins", axis))
        self.coordinates[axis] = _between(position, element("least", axis), element("greatest", axis))
        factor = slope.value * abs(element("lengths", axis))
        if self._integrand.log:
            self.stretch.value += log(factor)
        else:
            self.stretch.value *= factor

    def _through_map(self, axis: Any, word: Expression) -> tuple[Expression, Expression]:
        cell, along, crowding = word >> (64 - BIN_BITS), _unit(word << BIN_BITS), cast(1.0)
        if self._design.tapered:
            low = (cell == 0) & (element("tapered", 2 * axis, INT) != 0)
            high = (cell == BINS - 1) & (element("tapered", 2 * axis + 1, INT) != 0)
            along, crowding = _tapered(along, low, high)
        start, slope, bend = (
            element("map", cell + (axis * COLUMNS + column) * BINS) for column in range(COLUMNS)
        )
        middle = multiply_add(bend, along, slope)
        return multiply_add(middle, along, start), multiply_add(bend, along, middle) * BINS * crowding

    def values(self) -> tuple[Expression, list[Expression]]:
        """Whether the point is in the region, and the integrand's components, which are nothing outside."""
        integrand = self._integrand
        known = {name: self.coordinates[axis] for axis, name in enumerate(integrand.box.names)}
        inside, *components = graph.substitute(
            [integrand.inside, *integrand.components], known | integrand.parameters.loads()
        )
        if integrand.proposals:
            inside &= self._in_box.value
        if integrand.tier == "lanes":
            return inside, [where(inside, each, self.nothing) for each in components]
        results = [Variable(self.nothing) for _ in components]
        with masked(inside):  # A function that is called is spared the points outside.
            for result, component in zip(results, components, strict=True):
                result.value = component
        return inside, [result.value for result in results]

    @property
    def nothing(self) -> float:
        return -np.inf if self._integrand.log else 0.0

    def weights(self, values: list[Expression]) -> list[Expression]:
        """The values times the stretch. The kernel stops at one that is NaN or infinite."""
        stretch, on_log_scale = self.stretch.value, self._integrand.log
        weights = [each + stretch if on_log_scale else each * stretch for each in values]
        if self._infinite or self._integrand.proposals:
            excused = self._distance.value > argument("horizon")
            weights = [
                where((value == self.nothing) | (excused & ~(abs(value) < np.inf)), self.nothing, weight)
                for value, weight in zip(values, weights, strict=True)
            ]
        sound = all_of(each < np.inf for each in weights) if on_log_scale else abs(total(weights)) < np.inf
        self.fail(~sound, "not finite")
        return weights

    def fail(self, condition: Expression, reason: str, *values: Any) -> None:
        """Stop with these values, and then the coordinates."""
        cells = self.coordinates
        fail(
            condition,
            reason,
            *values,
            *([cells.scratch] if cells.scratch else [cells[axis] for axis in range(cells.size)]),
        )
