"""The lane kernels that a block of particles goes through at each row.

They take "values", a block of `(quantity, particle)` with rows "stride" apart, its "count" and "log_weights".
"""

import copy
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ergode.distributions import distribution_of, realize
from ergode.distributions.continuous import FromNormal
from ergode.engine import graph
from ergode.engine.expression import FLOAT, INT, Expression, cast, element, symbol, where
from ergode.engine.functions import (
    ROUNDER,
    any_of,
    exp,
    from_bits,
    horner,
    isfinite,
    isnan,
    minimum,
    multiply_add,
    rint,
    sqrt,
    to_bits,
    total,
)
from ergode.engine.kernel import INTERPRETED_LANES, Kernel
from ergode.engine.lanes import Buffer, Variable, across, argument, fail, masked, span, when
from ergode.engine.streams import EarlyNormals, Stream
from ergode.engine.vector_math.parts import FRACTION_BITS
from ergode.errors import ModelError
from ergode.filtering import structure
from ergode.filtering.conditioning import conditioned
from ergode.filtering.loop import PADDING, SLOTS
from ergode.filtering.observations import JITTER, START, STEP, Observations, seen
from ergode.filtering.steering import Steering
from ergode.formulas.discrete import DiscreteEquations
from ergode.formulas.equations import Equations
from ergode.formulas.examples import has_draws
from ergode.formulas.parameters import Parameters
from ergode.formulas.scope import tier_of
from ergode.formulas.system import System
from ergode.paths.form import Form
from ergode.paths.path import Path

# Two particles share each pair of normals, unless writing the step out twice would cost too much to compile.
_MOST_NODES_PAIRED, _MOST_NODES_REPEATED = 200, 60
_WIDE_LANES = 32
_EXP_SLOPE = np.polynomial.Chebyshev.interpolate(lambda x: np.expm1(x) / x, 7, (-0.347, 0.347))
_EXP_SERIES = [1.0, *_EXP_SLOPE.convert(kind=np.polynomial.Polynomial).coef]

Formulas = Mapping[str, Expression]
# Formulas for the first row and for the others, by variable.
Guide = tuple[Formulas, Formulas]


def _load(quantity: Any, particle: Expression) -> Expression:
    return Buffer("values")[particle + quantity * argument("stride", INT)]


def _store(quantity: Any, particle: Expression, value: Any) -> None:
    Buffer("values")[particle + quantity * argument("stride", INT)] = value


def _without(point: Formulas, cells: Mapping[str, int]) -> dict[str, Expression]:
    """A parameter that particles carry is one of the cells."""
    return {name: value for name, value in point.items() if name not in cells}


def _larger(first: Expression, second: Expression) -> Expression:
    return where(first > second, first, second)


def _weight(logarithm: Expression) -> Expression:
    """`exp` of a number up to 0, right to 1e-11 and 0 below 1e-130, in half the operations."""
    rounded = multiply_add(logarithm, 1 / math.log(2), ROUNDER)
    rest = multiply_add(rounded - ROUNDER, -math.log(2), logarithm)
    series = horner(rest, _EXP_SERIES)
    return where(logarithm > -300, from_bits(to_bits(series) + (to_bits(rounded) << FRACTION_BITS)), 0.0)


def _reduced(slot: Expression, join: Callable[..., Any], start: float, term: Callable[..., Any]) -> Any:
    """Fold `term(so far, particle)` over a slot, in several runs that do not wait for one another."""
    runs = [Variable(start) for _ in range(0, PADDING, SLOTS)]
    with span(0, argument("count", INT), PADDING) as base:
        for number, run in enumerate(runs):
            run.value = term(run.value, slot + (base + number * SLOTS))
    return functools.reduce(join, (run.value for run in runs))


@functools.cache
def summing() -> Kernel:
    """Turn log weights into weights, and write each slot's sums to "parts" for `loop._merge_slots`."""
    parts, logs, weights = Buffer("parts"), Buffer("log_weights"), Buffer("weights")

    def summed(slot: Expression, term: Callable[[Expression], Any]) -> Expression:
        def add(so_far: Expression, particle: Expression) -> Expression:
            return multiply_add(weights[particle], term(particle), so_far)

        return _reduced(slot, operator.add, 0.0, add)

    def describe() -> None:
        with across(0, SLOTS) as slot:
            parts[slot] = _reduced(slot, _larger, -np.inf, lambda most, at: _larger(most, logs[at]))
        peak = functools.reduce(_larger, (parts[slot] for slot in range(SLOTS)))
        shift = Variable(where(isfinite(peak), peak, 0.0), uniform=True).value

        with across(0, SLOTS) as slot:
            masses, squares = Variable(0.0), Variable(0.0)
            with span(0, argument("count", INT), SLOTS) as base:
                weights[slot + base] = weight = _weight(logs[slot + base] - shift)
                masses.value, squares.value = (
                    masses.value + weight,
                    multiply_add(weight, weight, squares.value),
                )
            mass = masses.value
            parts[slot], parts[slot + SLOTS], parts[slot + 2 * SLOTS] = peak, mass, squares.value
            with span(0, argument("quantities", INT)) as row:
                mean = Variable(where(mass > 0, summed(slot, lambda at: _load(row, at)) / mass, 0.0)).value
                spread = summed(slot, lambda at: (_load(row, at) - mean) ** 2)
                parts[slot + (3 + 2 * row) * SLOTS], parts[slot + (4 + 2 * row) * SLOTS] = mean, spread

    return Kernel(describe)


def steps_of(equations: Equations) -> dict[str, Expression]:
    """Of a process in discrete time."""
    return {name: term.expression for name, term in equations.updates}


def starts_given(equations: Equations, known: Sequence[str]) -> dict[str, Expression]:
    """The formula of each start, with the symbols of the `known` variables in place of their own."""
    starts = {name: term.expression for name, term in equations.start.items()}
    # A start that is drawn given another holds that one's formula, and so is the longer.
    for name in sorted(known, key=lambda name: -len(list(graph.walk([starts[name]])))):
        rewritten = graph.rewrite(starts.values(), {starts[name]: symbol(name)}.get)
        starts = dict(zip(starts, rewritten, strict=True))
    return starts


def transition_density(formulas: Formulas, names: Sequence[str]) -> Expression | None:
    """The log density with which the named formulas give the symbols "next NAME", if there is one."""
    draws = {name: structure.draws_in(formula) for name, formula in formulas.items()}
    densities = []
    for name in names:
        alternatives = structure.cases(formulas[name]) if draws.get(name) else None
        if alternatives is None or any(draws[name] & own for other, own in draws.items() if other != name):
            return None
        densities.append(structure.log_density(alternatives, symbol(f"next {name}")))
    return total(densities)


class Stages:
    """The kernels of one model. The `moving` parameters are carried by each particle, as variables are.

    The `known` variables are given their starts, which other starts may depend on. If it `conditions`, the
    step's noises are drawn given the row's data.
    """

    def __init__(
        self,
        system: System,
        observations: Observations,
        parameters: Parameters,
        moving: Sequence[str],
        known: Sequence[str],
        conditions: bool,
        guide: Guide,
    ) -> None:
        self._observations, self._parameters, self._guide = observations, parameters, guide
        self._equations = equations = system.equations
        self.moving, self.known, self._conditions = list(moving), list(known), conditions
        tiers = equations.tier, observations.tier, tier_of([*guide[0].values(), *guide[1].values()])
        self.is_interpreted = "interpreter" in tiers
        # The particles of a block share this many random streams.
        self.slots = INTERPRETED_LANES if self.is_interpreted else SLOTS
        if self.moving:
            equations = copy.copy(equations)
            equations.variables, equations.cache = list(dict.fromkeys([*equations.variables, *moving])), {}
        self.own_form = Form(system.equations, system.discrete, bool(system.parameters.tables))
        self.is_discrete, steering = isinstance(equations, DiscreteEquations), None
        if conditions and not self.is_discrete:
            steering = Steering(equations, observations, parameters, {*equations.variables})
        self.form = replace(self.own_form, equations=equations, resumes=True, steering=steering)
        self.quantities = [*self.form.cells, *equations.lets]

    @functools.cached_property
    def start(self) -> Kernel | None:
        """Draws the starts that are not the same for all."""
        given = {*self.moving, *self.known}
        formulas = {
            name: formula
            for name, formula in starts_given(self._equations, self.known).items()
            if name not in given
            and (has_draws([formula]) or graph.symbols_in(formula) & given or name in self._guide[0])
        }
        if not formulas:
            return None
        return Kernel(lambda: self._assign(formulas, self._guide[0], cast(0), "start", START))

    @functools.cached_property
    def step(self) -> Kernel:
        """In discrete time: from the time of the row before to that of this one."""

        def describe() -> None:
            row = argument("row", INT)
            with span(element("edges", row), element("edges", row + 1), interruptible=True) as time:
                self._assign(steps_of(self._equations), self._guide[1], time, "iteration", STEP)

        return Kernel(describe)

    def _assign(
        self,
        formulas: Formulas,
        proposal: Formulas,
        time: Expression,
        kind: str,
        purpose: int,
    ) -> None:
        parameters, now = self._parameters, cast(time, FLOAT)
        point = self._observations.load(parameters, argument("row", INT)) if proposal else parameters.loads()
        point |= {**parameters.load_pieces(now), "t": now}
        if kind == "start" and self.moving:
            formulas = {
                name: rint(each) if name in self.form.discrete else each for name, each in formulas.items()
            }
        stream = (time << 32) + argument("first", INT), purpose
        if not proposal:
            found = self._conditioned() if self._conditions and kind != "start" else None
            formulas, ratio = found or (formulas, None)
            self._sweep(formulas, ratio, point, stream, kind)
            return
        densities = transition_density(formulas, list(proposal)), transition_density(proposal, list(proposal))
        if (
            densities[0] is None
            or densities[1] is None
            or any(self._equations.walls[name].confines for name in self._equations.walls.keys() & proposal)
        ):
            raise ModelError(
                f"A proposal for {', '.join(map(repr, proposal))} needs densities: there and in the model, "
                "each must be one distribution of its own, such as 'Normal(rho*x, sigma)', with no wall."
            )
        (ratio,) = graph.substitute(
            [densities[0] - densities[1]], {f"next {name}": each for name, each in proposal.items()}
        )
        needed = graph.symbols_in(*proposal.values()) & {
            seen(name).payload for name in self._observations.names
        }
        gap = any_of(isnan(point[name]) for name in sorted(needed))
        with when(gap):
            self._sweep(formulas, None, point, stream, kind)
        with when(~gap):
            self._sweep({**formulas, **proposal}, ratio, point, stream, kind)

    def _conditioned(self) -> tuple[Formulas, Expression] | None:
        row = self._observations.load(self._parameters, argument("row", INT))
        return conditioned(self._equations, self._observations, _without(row, self.form.cells))

    def _sweep(
        self,
        formulas: Formulas,
        ratio: Expression | None,
        point: Formulas,
        source: tuple[Any, int],
        kind: str,
    ) -> None:
        """Give every particle the formulas' values, and add `ratio` to its log weight."""
        count, slots, cells = argument("count", INT), self.slots, self.form.cells
        roots = [*formulas.values(), *([] if ratio is None else [ratio])]
        nodes = list(graph.walk(roots))
        shared = sum(map(_is_normal, nodes)) * (len(nodes) < _MOST_NODES_PAIRED)
        copies = 1 + shared % 2

        def assign(particle: Expression, stream: Stream, normals: list[Expression]) -> None:
            state = {name: _load(cell, particle) for name, cell in cells.items()}
            values = realize(graph.substitute(roots, {**point, **state}), stream, normals)
            path = Path(self.form, Parameters(self._parameters.numbers))
            path.time.value = point["t"]
            path.write(state)
            sources = {name: [formula] for name, formula in formulas.items()}
            path.assign(dict(zip(formulas, values, strict=False)), sources, kind, 0)
            for name, value in path.read(formulas).items():
                _store(cells[name], particle, value)
            if ratio is not None:
                fail(~(values[-1] < np.inf), "proposal")
                Buffer("log_weights")[particle] += values[-1]

        structure.hoist(*graph.substitute(roots, _without(point, cells)))
        stride, is_short = slots * copies, self._is_short(roots)
        whole = count - count % stride if is_short else 0
        with across(0, slots if is_short else minimum(count, slots)) as slot:
            stream = Stream(slot + source[0], source[1])
            pairs = EarlyNormals(stream) if is_short and shared else stream
            if isinstance(pairs, EarlyNormals):
                pairs.begin()

            def turn(base: Expression, is_whole: bool) -> None:
                normals = [each for _ in range(shared * copies // 2) for each in pairs.normal_pair()]
                for particle in (slot + (base + number * slots) for number in range(copies)):
                    with masked(is_whole or particle < count):
                        assign(particle, stream, normals)

            if is_short:
                with span(0, whole, stride) as base:
                    turn(base, True)
            with span(whole, count, stride) as base:
                turn(base, False)

    def _is_short(self, formulas: Sequence[Expression]) -> bool:
        """Masks are dear without AVX-512, so short formulas are written out again for the last particles."""
        return self.slots == SLOTS and len(list(graph.walk(formulas))) < _MOST_NODES_REPEATED

    @functools.cached_property
    def _weighed(self) -> list[Expression]:
        lets = (term.expression for term in self._equations.lets.values())
        return [self._observations.log_density, *lets]

    @functools.cached_property
    def weigh_width(self) -> int | None:
        """A short chain of dependent steps takes many lanes at once to hide."""
        return _WIDE_LANES if self._is_short(self._weighed) else None

    @functools.cached_property
    def weigh(self) -> Kernel:
        """Adds the row's log density to the normalised log weights, and works out the let values."""

        def describe() -> None:
            point, cells = self._observations.load(self._parameters, argument("row", INT)), self.form.cells
            level, formulas = Buffer("level")[0], graph.substitute(self._weighed, _without(point, cells))
            structure.hoist(*formulas)

            def weigh(particle: Expression) -> None:
                state = {name: _load(cell, particle) for name, cell in cells.items()}
                density, *lets = graph.substitute(formulas, state)
                fail(~(density < np.inf), "density", *state.values())
                tilt = Buffer("tilts")[particle] if self.form.steering else 0.0
                Buffer("log_weights")[particle] += density + tilt - level
                for quantity, value in enumerate(lets, start=len(cells)):
                    _store(quantity, particle, value)

            count, width = argument("count", INT), self.weigh_width
            whole = count - count % width if width else 0
            if width:
                with span(0, whole, width) as base, across(0, width) as lane:
                    weigh(lane + base)
            with across(whole, count) as particle:
                weigh(particle)

        return Kernel(describe)

    @functools.cached_property
    def jitter(self) -> Kernel | None:
        """Moves each parameter by a normal step of "spreads"[row], on a scale that respects "ranges"."""

        def describe() -> None:
            spread = element("spreads", argument("row", INT))
            with across(0, SLOTS) as slot:
                stream = Stream(slot + argument("stream", INT), JITTER)
                with span(0, argument("count", INT), SLOTS) as base:
                    normals = [each for _ in self.moving[::2] for each in stream.normal_pair()]
                    for at, name in enumerate(self.moving):
                        limits = (element("ranges", 3 * at + part) for part in range(3))
                        place = self.form.cells[name], slot + base
                        _store(*place, _jittered(_load(*place), spread * normals[at], *limits))

        return Kernel(describe) if self.moving else None


def _jittered(value: Expression, step: Expression, *limits: Expression) -> Expression:
    low, high, scale = limits
    above, below = (value - low) * exp(step), high - value
    between = low + (high - low) * (above / (above + below))
    beside = where(isfinite(low), low + above, high - below * exp(step))
    unbounded = value + step * sqrt(scale * scale + value * value)
    return where(
        isfinite(low) & isfinite(high), between, where(isfinite(low) | isfinite(high), beside, unbounded)
    )


def _is_normal(each: Expression) -> bool:
    return each.operation == "draw" and isinstance(distribution_of(each), FromNormal)
