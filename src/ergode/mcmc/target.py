"""A log density as samplers see it: on the whole real line, in coordinates where it is roughly a unit ball.

The coordinates z, bent or stretched, give `centre + factor @ z`, which `Unknown.constrain` maps into bounds.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.engine import adjoints
from ergode.engine.expression import INT, Expression, cast, element, where
from ergode.engine.functions import log, minimum, multiply_add
from ergode.engine.lanes import Variable, argument, fail, masked, span, when
from ergode.engine.opaque import Opaque
from ergode.mcmc.driver import Sampler, Trouble
from ergode.mcmc.frame import UNROLLED, Entries, Frame, Rows, each, flag
from ergode.mcmc.unknowns import Unknown

# Beyond this many unknowns, a full covariance takes too long to learn, and only variances are.
MOST_CORRELATED = 200
BLOCK = 4


@dataclass(frozen=True)
class Density:
    """The logarithm of the target is `prior + beta * value`, where only some methods have a prior or a beta.

    A `noisy` function takes the place of `value`. `gradient` is the user's, if there is one.
    """

    label: str
    value: Expression
    prior: Expression | None = None
    noisy: Opaque | None = None
    gradient: tuple[Entries, ...] = ()
    correlated: bool = True


class Place:
    """A point with all that is known of it: values, coordinates, and the two parts of its log density."""

    def __init__(self, rows: Rows, size: int) -> None:
        self.rows = rows.part(0, 2 * size + 2)
        self.values, self.z = rows.part(0, size), rows.part(size, size)

    @classmethod
    def new(cls, size: int) -> "Place":
        return cls(Rows.new(2 * size + 2), size)

    @property
    def base(self) -> Expression:
        """The Jacobian and the prior."""
        return self.rows[self.rows.size - 2]

    @property
    def value(self) -> Expression:
        return self.rows[self.rows.size - 1]

    @property
    def level(self) -> Expression:
        return self.base + self.value


@dataclass(frozen=True)
class Whitened(Sampler):
    """A sampler that moves in the coordinates z. Its state begins with a `Place`."""

    density: Density

    @property
    def watched(self) -> range:
        return range(self.size, 2 * self.size)

    @property
    def after_place(self) -> int:
        return 2 * self.size + 2

    @property
    def dense(self) -> bool:
        return self.density.correlated and self.size <= MOST_CORRELATED

    def evaluate(self, frame: Frame, place: Place, gradient: Rows | None = None) -> None:
        """Fill in the rest of a place from its coordinates."""
        free, slopes, volume = Rows.new(self.size + BLOCK), Rows.new(self.size), Variable(0.0)
        stretched = Rows.new(self.size)
        stretched.copy(place.z)
        if gradient is None:
            with when(flag("bent")):
                volume.value = _bend(stretched)
        elif not self.dense:
            _stretch(stretched)
        self.multiply("factor", stretched, free)
        for unknown in self.layout:

            def constrain(index: Any, unknown: Unknown = unknown) -> None:
                row = unknown.offset + index
                free[row] += element("centre", row)
                place.values[row], slope, own = unknown.constrain(row, free[row])
                volume.value += own
                if gradient is not None:
                    slopes[row] = slope

            each(unknown.size, constrain)
        lowering, base, value = frame.at(place.values), volume, Variable(-np.inf)
        if self.density.prior is not None:
            base.value = where(volume.value > -np.inf, volume.value + lowering(self.density.prior), -np.inf)
        with masked(base.value > -np.inf):  # Users' own code is not called outside the bounds.
            value.value = self._value(frame, place, gradient)
        check_finite(self.density.label, value, place, self.size)
        place.rows[self.after_place - 2], place.rows[self.after_place - 1] = base.value, value.value
        if gradient is not None:
            self._pull_back(gradient, free, slopes)

    def _value(self, frame: Frame, place: Place, gradient: Rows | None) -> Expression:
        if self.density.noisy is not None:
            seed = cast(frame.stream.bits() >> 12) + 0.0
            return self.density.noisy(seed, *(place.values[row] for row in range(self.size)))[0]
        lowering = frame.at(place.values)
        if gradient is not None and self.density.gradient:
            for unknown, entries in zip(self.layout, self.density.gradient, strict=True):
                own = gradient.part(unknown.offset, unknown.size)
                entries.run(lowering, lambda index, values, own=own: own.__setitem__(index, values[0]))  # type: ignore[misc]
        elif gradient is not None:
            offsets = {unknown.key: unknown.offset for unknown in self.layout}

            def deposit(key: str, index: Any, amount: Expression) -> None:
                gradient[offsets[key] + index] += amount

            gradient.assign(lambda _: 0.0)
            adjoints.propagate(lowering, self.density.value, cast(1.0), deposit)
        return lowering(self.density.value)

    def _pull_back(self, gradient: Rows, free: Rows, slopes: Rows) -> None:
        """Turn the gradient in the unknowns into that in z, the Jacobian's included."""
        for unknown in self.layout:

            def chain_rule(index: Any, unknown: Unknown = unknown) -> None:
                row = unknown.offset + index
                slopes[row] = multiply_add(slopes[row], gradient[row], unknown.volume_slope(row, free[row]))

            each(unknown.size, chain_rule)
        self.multiply("transposed", slopes, free)
        gradient.copy(free)
        if not self.dense:
            _stretch(gradient)

    def multiply(self, name: str, vector: Rows, result: Rows, first: Any = 0) -> None:
        """By the triangular matrix at `first` in a buffer. `result` has spare rows for a last block."""
        size, lower = self.size, name != "transposed"
        if not self.dense:
            result.part(0, size).assign(lambda row: element("factor", row) * vector[row])
        elif size <= UNROLLED:
            entries = [vector[column] for column in range(size)]
            for row in range(size):
                total = cast(0.0)
                for column in range(row + 1) if lower else range(row, size):
                    total = multiply_add(element(name, first + row * size + column), entries[column], total)
                result[row] = total
        else:
            with span(0, size, BLOCK) as top:
                totals = [Variable(0.0) for _ in range(BLOCK)]
                with span(0, minimum(top + BLOCK, size)) if lower else span(top, size) as place:
                    entry = vector[place]
                    for below, sum_ in enumerate(totals):
                        sum_.value = multiply_add(
                            element(name, first + (top + below) * size + place), entry, sum_.value
                        )
                for below, sum_ in enumerate(totals):
                    result[top + below] = sum_.value


def _bend(z: Rows) -> Expression:
    """Give each coordinate its own skew and tails, in place. Return the logarithm of the Jacobian.

    The buffer "bends" has for each its median, then for each side a slope and a curvature.
    """
    slopes = Variable(1.0)

    def one(row: Any) -> None:
        old = z[row]
        middle, *sides = (element("bends", 5 * row + place) for place in range(5))
        slope, curvature = where(old < 0, sides[0], sides[2]), where(old < 0, sides[1], sides[3]) * abs(old)
        z[row] = multiply_add(old, slope + curvature, middle)
        slopes.value *= slope + 2 * curvature

    each(z.size, one)
    return log(slopes.value)


def _stretch(z: Rows) -> None:
    """In place, along each of a few orthogonal directions."""
    with span(0, argument("rank", INT)) as which:
        along = Variable(0.0)

        def add(row: Any) -> None:
            along.value = multiply_add(element("directions", which * z.size + row), z[row], along.value)

        each(z.size, add)
        gain = Variable(along.value * (element("stretches", which) - 1)).value
        z.assign(lambda row: multiply_add(gain, element("directions", which * z.size + row), z[row]))


def check_finite(label: str, value: Variable, place: Place, size: int) -> None:
    """Stop at a NaN, except where it is overflow at a wild guess: in warm-up, or far out in the tails."""
    broken = ~(value.value < np.inf)
    with when(broken):
        fail(flag("strict") & (place.z.dot(place.z) < 2 * size + 50), Trouble(label), place.rows.scratch)
        value.value = -np.inf


def whitening(centre: np.ndarray, factor: np.ndarray) -> dict[str, np.ndarray]:
    """The settings for a lower triangular factor, or for a vector of scales."""
    if factor.ndim == 1:
        return {"centre": centre, "factor": factor}
    spare = np.zeros(BLOCK * len(factor))
    return {"centre": centre, "factor": np.append(factor, spare), "transposed": np.append(factor.T, spare)}


def factor_of(settings: dict[str, Any]) -> np.ndarray:
    size = len(settings["centre"])
    return (
        settings["factor"][: size * size].reshape(size, size)
        if "transposed" in settings
        else settings["factor"]
    )
