"""One step of drift and noise, by each explicit scheme.

See Kloeden and Platen, Numerical Solution of Stochastic Differential Equations (1992), chapters 11 and 15.
"""

import copy
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ergode.engine import graph
from ergode.engine.expression import Expression, cast, where
from ergode.engine.functions import clip, isnan, multiply_add, sqrt
from ergode.paths.path import DETAIL, Path, State
from ergode.paths.wiener import Wiener

Factors = Mapping[str, Mapping[int, Expression]]

# Formulas are taken this share of a step inside its ends, at which a break may have changed them.
INSET = 1e-9


class Step:
    """A step from the path's present state. `increments` are those of the Wiener processes."""

    def __init__(self, path: Path, length: Expression, increments: Sequence[Expression]) -> None:
        self.path, self.length, self.increments = path, length, increments
        self.noise = path.equations.noise
        self.state = path.read(path.equations.flowing)
        self.point = path.point() | path.visible(self.state)
        self._start = self.point["t"]

    def seen_from(self, moved: State) -> "Step":
        """The same step, with its formulas taken at another state."""
        other = copy.copy(self)
        other.state, other.point = {**self.state, **moved}, self.point | self.path.confined(moved)
        return other

    def move_in_time(self, share: Any) -> None:
        """Take formulas this share of the way through the step, but never on a break at either end."""
        self.point["t"] = multiply_add(self.length, clip(share, INSET, 1 - INSET), self._start)

    def evaluate(self, formulas: Iterable[Expression], moved: State | None = None) -> list[Expression]:
        """Formulas at the start, or with some variables moved and then brought back into their domain."""
        return graph.substitute(formulas, self.point | self.path.confined(moved) if moved else self.point)

    def drift(self, moved: State | None = None) -> dict[str, Expression]:
        formulas = self.path.equations.drift
        return dict(zip(formulas, self.evaluate(formulas.values(), moved), strict=True))

    def factors(self, moved: State | None = None) -> Factors:
        formulas = self.noise.factors
        values = iter(self.evaluate((each for row in formulas.values() for each in row.values()), moved))
        return {name: {source: next(values) for source in row} for name, row in formulas.items()}

    def drifted(self, state: State, drift: State, share: Any = 1.0) -> dict[str, Expression]:
        moved = {name: multiply_add(rate, self.length * share, state[name]) for name, rate in drift.items()}
        return {**state, **moved}


def shaken(state: State, factors: Factors, increments: Sequence[Expression]) -> dict[str, Expression]:
    """The state plus the noise that these increments cause."""
    result = dict(state)
    for name, row in factors.items():
        for source, factor in row.items():
            start = cast(result.get(name, 0.0))
            kick = increments[source]
            result[name] = factor * kick if start.equals(0) else multiply_add(factor, kick, start)
    return result


def euler(step: Step) -> State:
    """Euler-Maruyama: weak order 1, strong order 1/2."""
    return step.drifted(shaken(step.state, step.factors(), step.increments), step.drift())


def milstein(step: Step) -> State:
    """Milstein's scheme without derivatives: strong order 1 unless the noises fail to commute."""
    return or_euler(plus(euler(step), _feedback(step, None)), euler(step))


def weak2(step: Step) -> State:
    """Weak order 2 without derivatives, for any noise. With additive noise it is Heun's method."""
    step.move_in_time(0.5)
    first, predicted = step.drift(), euler(step)
    second, factors = step.drift(predicted), step.factors()
    drift = {
        name: rate if rate is second[name] else (rate + second[name]) * 0.5 for name, rate in first.items()
    }
    # Two more increments with the right covariance stand in for curvature and for Levy's areas.
    probe = functools.cache(lambda _: _two_point_increments(step))
    result = step.drifted(shaken(step.state, _averaged_factors(step, factors, probe), step.increments), drift)
    return or_euler(plus(result, _feedback(step, probe)), predicted)


def _two_point_increments(step: Step) -> list[Expression]:
    wiener, noise = Wiener(step.noise), step.noise
    alone = all(
        len({source for name in names for source in noise.factors[name]} | {k}) == 1
        for (_, k), names in noise.feedback.items()
    )
    if alone:  # Each factor then sees one of them, at both signs, so chance adds nothing.
        return [sqrt(step.length)] * len(noise)
    return wiener.correlated(wiener.signs(step.path.streams[DETAIL]), sqrt(step.length))


def _averaged_factors(step: Step, factors: Factors, probe: Any) -> Factors:
    """Each factor's expected value over the step."""
    centre = step.drifted(step.state, step.drift())
    offsets = shaken({}, factors, probe(0)) if step.noise.feedback else {}
    above, below = (
        step.factors(plus(centre, {name: side * each for name, each in offsets.items()})) for side in (1, -1)
    )
    return {
        name: {
            source: factor
            if factor is above[name][source]
            else multiply_add(above[name][source] + below[name][source], 0.25, factor * 0.5)
            for source, factor in row.items()
        }
        for name, row in factors.items()
    }


def _feedback(step: Step, probe: Any) -> dict[str, Expression]:
    """What each noise does, within the step, through the factors that depend on the variables it moves."""
    noise, factors = step.noise, step.factors()
    result: dict[str, Expression] = {}
    kicks = shaken({}, factors, step.increments)
    for (name, source), movers in noise.feedback.items():
        for mover in movers:
            row = factors[mover]
            integral = kicks[mover] * step.increments[source] - step.length * noise.covariation(row, source)
            if probe is not None and row.keys() != {source}:
                first, second = (shaken({}, {mover: row}, probe(which))[mover] for which in (0, 1))
                integral += (first * probe(1)[source] - second * probe(0)[source]) * math.sqrt(0.5)
            slope = secant(step, noise.factors[name][source], mover, row)
            result[name] = multiply_add(slope * 0.5, integral, result.get(name, 0.0))
    return result


def secant(step: Step, factor: Expression, mover: str, row: Mapping[int, Expression]) -> Expression:
    """The slope over one standard deviation of the step, which is finite even for a square root at 0."""
    if len(row) == 1:
        reach = next(iter(row.values())) * sqrt(step.length)
    else:
        reach = sqrt(step.noise.covariance(row, row) * step.length)
    above, below = (step.evaluate([factor], {mover: step.state[mover] + side * reach})[0] for side in (1, -1))
    return (above - below) * where(reach == 0, 0.0, 0.5 / reach)  # One division serves all factors.


def plus(state: State, amounts: State) -> dict[str, Expression]:
    return {name: value + amounts.get(name, 0.0) for name, value in state.items()}


def or_euler(result: State, plain: State) -> State:
    """A trial point may lie where a formula is undefined though no path goes there, as beyond `until`."""
    return {name: where(isnan(value), plain[name], value) for name, value in result.items()}
