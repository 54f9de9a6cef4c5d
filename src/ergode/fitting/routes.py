"""Choose, from a model's equations, the way to the transition density of each independent part."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression, cast, symbol
from ergode.engine.functions import log1p, total
from ergode.engine.kernel import Kernel
from ergode.filtering.structure import Prepared, linear_forms
from ergode.fitting.bridge_kernel import BridgeKernel
from ergode.fitting.bridges import EulerStep
from ergode.fitting.closed_forms import Arrivals, NormalJumps, SquareRoot
from ergode.fitting.coordinates import exponent_in, flattened
from ergode.fitting.counts import Counts
from ergode.fitting.gaussian import LinearGaussian
from ergode.fitting.recursion import Recursion
from ergode.fitting.square_roots import CorrectedBridges, passenger_of, spans_of
from ergode.fitting.steps import gaussian_moments, step_route
from ergode.fitting.timed import TimedGaussian
from ergode.fitting.transitions import Leap, NoDensityError, Part, Record, Route, Setting, Span
from ergode.fitting.unresolved import Unresolved, touched_edges
from ergode.fitting.vanishing import with_grids
from ergode.formulas.discrete import DiscreteEquations
from ergode.formulas.equations import Equations
from ergode.formulas.examples import has_draws
from ergode.paths.kernels import cached
from ergode.paths.solvable import powers_of

_MOST_BRIDGED_VARIABLES = 12


def formulas_of(equations: Equations, name: str) -> list[Expression]:
    """All that moves one variable."""
    if isinstance(equations, DiscreteEquations):
        return [equations.step[name].expression if name in equations.step else symbol(name)]
    jumps = [jump for jump in equations.jumps if name in jump.change]
    return [
        equations.drift.get(name, cast(0.0)),
        *equations.noise.factors.get(name, {}).values(),
        *(term.expression for jump in jumps for term in (jump.rate, jump.change[name])),
    ]


def absent_inputs(equations: Equations, observed: Collection[str]) -> dict[str, str]:
    """Each other variable on which the observed ones depend, however indirectly, with one that uses it."""
    found: dict[str, str] = {}
    for name in (waiting := list(observed)):
        for other in sorted(
            graph.symbols_in(*formulas_of(equations, name)) & {*equations.names} - {*waiting}
        ):
            found[other] = name
            waiting.append(other)
    return found


def independent_parts(equations: Equations, names: Sequence[str]) -> list[list[str]]:
    """The variables in sets that share no formula, draw, jump or noise."""
    if absent_inputs(equations, names):
        return [list(names)]
    parts: list[tuple[set[object], list[str]]] = []
    for name in names:
        formulas, sources = formulas_of(equations, name), equations.noise.factors.get(name, {})
        ties: set[object] = {name, *graph.symbols_in(*formulas) & {*names}}
        ties |= {each.payload for each in graph.walk(formulas) if each.operation == "draw"}
        ties |= {jump for jump in equations.jumps if name in jump.change}
        ties |= {None if source in equations.noise.mixed else source for source in sources}
        joined = [part for part in parts if part[0] & ties]
        members = [each for part in joined for each in part[1]]
        parts = [part for part in parts if not part[0] & ties]
        parts.append((ties.union(*(part[0] for part in joined)), [*members, name]))
    return [members for _, members in parts]


def routes_for(
    names: list[str], record: Record, setting: Setting, method: str | None, seed: int
) -> list[Route]:
    """Their log densities add up to those of an independent part's moves."""
    equations = setting.equations
    if not isinstance(equations, DiscreteEquations) and method != "euler":
        for edge in touched_edges(part := part_of(equations, names), record, setting):
            under = Unresolved(part, record, edge)
            # The others' moves depend on how near it came, so there they count only if it depends on them.
            own = [names[edge.axis], *absent_inputs(equations, [names[edge.axis]])]
            pieces = [(names, under.record)]
            if len(own) < len(names):
                values = under.record.values[list(map(names.index, own))]
                pieces = [
                    (names, replace(under.record, counted=under.avoids)),
                    (own, replace(under.record, values=values, counted=under.touches)),
                ]
            pieces = [piece for piece in pieces if len(piece[1].moves().rows)]
            return [*chain(*(routes_for(*piece, setting, method, seed) for piece in pieces)), under]
    return [_route(names, record, setting, method, seed)]


def _route(names: list[str], record: Record, setting: Setting, method: str | None, seed: int) -> Route:
    equations = setting.equations
    if isinstance(equations, DiscreteEquations):
        if method not in (None, "exact"):
            raise ValueError(f"A DiscreteProcess has only method='exact', not {method!r}.")
        return _discrete_route(equations, names, record, setting)
    if equations.events:
        remedy = "Write a change at a known time as a formula of t or a Table, or fit a StateSpace."
        raise NoDensityError("it has events", remedy)
    part = part_of(equations, names)
    still = [name for name in names if name not in equations.noise.factors]
    random = {*equations.noise.factors, *(name for name, _ in equations.updates)}
    for name in still if {*names} & {*equations.flowing} else ():
        if random.isdisjoint({name, *absent_inputs(equations, [name])}):
            remedy = "Make it a parameter, a formula of t or a Table, or fit a StateSpace."
            raise NoDensityError(f"nothing random moves {name!r}", remedy)
    known = cached(equations.cache, (_closed_form, part), lambda: _closed_form(equations, part))
    if method in (None, "exact") and known is not None:
        return known(record)
    if method in (None, "exact") and part.jumps and not {*names} & {*equations.flowing}:
        return Counts(part, record.moves(), setting)
    if method == "exact":
        raise NoDensityError("its law has no closed form", "Leave out method, to have it computed.")
    if still:
        raise NoDensityError(f"{still[0]!r} has no noise of its own")
    if method == "euler":
        if part.jumps or any(walls.confines for walls in part.walls.values()):
            raise NoDensityError("an Euler step has no jumps and no walls", "Leave out method.")
        return EulerStep(part, record.moves(), setting)
    return _bridged_route(part, record, setting, seed)


def _bridged_route(part: Part, record: Record, setting: Setting, seed: int) -> Route:
    _require_bridgeable(part)
    equations, order = setting.equations, list(range(len(part.names)))
    powers = _noise_exponents(equations, part, record)
    spans = spans_of(part, record.values[:, record.complete], setting)
    spans = {name: span for name, span in spans.items() if name not in powers or span != Span()}
    powers |= dict.fromkeys(spans, cast(0.5))
    key = (flattened, *part.names, None, *powers, *spans.items())
    even = cached(equations.cache, key, lambda: flattened(part, powers, spans))
    if (axis := passenger_of(even, record.moves(), setting)) is not None:
        order.append(order.pop(axis))
        even = cached(equations.cache, (*key, axis), lambda: replace(even.among(order), has_passenger=True))
        record = replace(record, values=record.values[order])
    kernel = cached(equations.cache, even, lambda: Kernel(BridgeKernel(even, setting.parameters)))
    return with_grids(
        part, record.moves(), setting, lambda moves: CorrectedBridges(even, moves, kernel, setting, seed)
    )


def _noise_exponents(equations: Equations, part: Part, record: Record) -> dict[str, Expression]:
    """For each variable that stays positive and whose noise is a power of it, that power."""
    found, moving = {}, {*part.names, "t"}
    for axis, name in enumerate(part.names):
        power, *others = {exponent_in(each, name, moving) for each in equations.noise.factors[name].values()}
        leaps = (
            exponent_in(leap.changes[axis], name, moving)
            for leap in part.jumps
            if not leap.changes[axis].equals(0)
        )
        if power is None or others or power.equals(0) or (name in part.walls and part.walls[name].confines):
            continue
        suits_jumps = power.equals(0.5) or all(each is cast(1.0) for each in leaps)
        if suits_jumps and np.nanmin(record.values[axis]) > 0:
            found[name] = power
    return found


def part_of(equations: Equations, names: list[str]) -> Part:
    return cached(equations.cache, (Part, *names), lambda: _part(equations, names))


def _part(equations: Equations, names: list[str]) -> Part:
    factors = [equations.noise.factors.get(name, {}) for name in names]
    jumps = [
        Leap(
            jump.label,
            jump.rate.expression,
            [jump.change[name].expression if name in jump.change else cast(0.0) for name in names],
        )
        for jump in equations.jumps
        if jump.change.keys() & names
    ]
    return Part(
        names,
        [equations.drift.get(name, cast(0.0)) for name in names],
        [[equations.noise.covariance(first, second) for second in factors] for first in factors],
        jumps,
        {name: walls for name, walls in equations.walls.items() if name in names},
    )


def _require_bridgeable(part: Part) -> None:
    if len(part.names) > _MOST_BRIDGED_VARIABLES:
        raise NoDensityError(
            f"more than {_MOST_BRIDGED_VARIABLES} of its variables move together, not linearly"
        )
    for leap in part.jumps:
        for draw in (each for each in graph.walk(leap.changes) if each.operation == "draw"):
            tested = any(
                each.operation == "where" and has_draws(each.arguments[:1])
                for each in graph.walk(leap.changes)
            )
            if distribution_of(draw).is_whole or has_draws(draw.arguments) or tested:
                remedy = "Give each case a Jump of its own, or fit a StateSpace."
                raise NoDensityError(
                    f"the size of {leap.label} is not a smooth function of continuous draws", remedy
                )


def _affine(formulas: Sequence[Expression], names: Sequence[str]) -> list[list[Expression]] | None:
    """For each formula its slopes and then its level, if those are constants."""
    variables = [symbol(name) for name in names]
    forms = linear_forms(formulas, set(variables).__contains__)
    if forms is None or "t" in graph.symbols_in(*formulas):
        return None
    return [[form.get(key, cast(0.0)) for key in (*variables, None)] for form in forms]


def _discrete_route(
    equations: DiscreteEquations, names: list[str], record: Record, setting: Setting
) -> Route:
    absent = {name: formulas_of(equations, name)[0] for name in absent_inputs(equations, names)}
    for name in (*names, *absent):
        if name in equations.walls and equations.walls[name].confines:
            raise NoDensityError(f"the steps of {name!r} are folded into its domain")
    formulas = {name: formulas_of(equations, name)[0] for name in names}
    recursion = Recursion(absent, names, record, setting) if absent else None
    moments = None if absent else gaussian_moments(list(formulas.values()))
    if moments is not None and (drift := _affine(moments[0], names)) is not None:
        noise = [entry for row in moments[1] for entry in row]
        has_noise = all(has_draws([formula]) for formula in formulas.values())
        if has_noise and not graph.symbols_in(*noise) & {*names, "t"}:
            return LinearGaussian(
                record, Prepared([*chain(*drift), *noise]), [False] * len(names), discrete=True
            )
    return step_route(formulas, record.moves(longest=1), setting, recursion)


def _closed_form(equations: Equations, part: Part) -> Callable[[Record], Route] | None:
    names, moving = part.names, {*part.names, "t"}
    if any(walls.confines for walls in part.walls.values()):
        return None
    if "t" in graph.symbols_in(*part.drift, *chain(*part.covariance)):
        return _timed(equations, part)
    powers = [_noise_power(equations, name, moving) for name in names]
    if None in powers:
        return None
    orders, factors = zip(*filter(None, powers), strict=True)
    covariance = [[equations.noise.covariance(first, second) for second in factors] for first in factors]
    if (drift := _affine(part.drift, names)) is None:
        return None
    if 0.5 in orders:
        is_alone = len(names) == 1 and not part.jumps and not drift[0][1].equals(0)
        coefficients = Prepared([drift[0][1], drift[0][0], covariance[0][0]])
        return (lambda record: SquareRoot(record.moves(), coefficients)) if is_alone else None
    logged = [order == 1 for order in orders]
    for axis in np.flatnonzero(logged):
        others = [
            *drift[axis][:axis],
            *drift[axis][axis + 1 :],
            *(row[axis] for row in drift if row is not drift[axis]),
        ]
        if not all(each.equals(0) for each in others):
            return None
        drift[axis] = [*[cast(0.0)] * len(names), drift[axis][axis] - covariance[axis][axis] / 2]
    if part.jumps:
        is_steady = len(names) == len(part.jumps) == 1 and drift[0][0].equals(0)
        return _with_jumps(part, drift[0][1], covariance[0][0], logged[0]) if is_steady else None
    entries = Prepared([entry for row in (*drift, *covariance) for entry in row])
    return (lambda record: LinearGaussian(record, entries, logged, discrete=False)) if any(factors) else None


def _timed(equations: Equations, part: Part) -> Callable[[Record], Route] | None:
    name, *others = part.names
    forms = linear_forms(part.drift, {symbol(name)}.__contains__)
    if others or part.jumps or forms is None or (power := _noise_power(equations, name, {name})) is None:
        return None
    slope, level = (forms[0].get(key, cast(0.0)) for key in (symbol(name), None))
    order, variance = power[0], equations.noise.covariance(power[1], power[1])
    if variance.equals(0) or not (order == 0 or (order == 1 and level.equals(0))):
        return None
    coefficients = [cast(0.0), slope - variance / 2, variance] if order else [slope, level, variance]
    return lambda record: TimedGaussian(record.moves(), coefficients, bool(order))


def _noise_power(
    equations: Equations, name: str, moving: Collection[str]
) -> tuple[float, dict[int, Expression]] | None:
    """The one power of a variable that all its noises have, and their coefficients."""
    found = {
        source: powers_of(each, name, moving)
        for source, each in equations.noise.factors.get(name, {}).items()
    }
    orders = {order for powers in found.values() for order in powers or ()}
    if None in found.values() or len(orders) > 1:
        return None
    return max(orders, default=0), {
        source: total(powers.values()) for source, powers in found.items() if powers
    }


def _with_jumps(
    part: Part, drift: Expression, variance: Expression, logged: bool
) -> Callable[[Record], Route] | None:
    (name,), (leap,) = part.names, part.jumps
    size, moving = leap.changes[0], {name, "t"}
    powers = powers_of(size, name, moving)
    if graph.symbols_in(leap.rate) & moving or not powers or powers.keys() != {int(logged)}:
        return None
    if variance.equals(0) and not drift.equals(0):
        return None
    if variance.equals(0) and not has_draws([size]):
        return lambda record: Arrivals(record.moves(), Prepared([leap.rate, leap.changes[0]]))
    size = _log_of_one_plus(powers[1]) if logged else size
    if (moments := gaussian_moments([size])) is None:
        return None
    coefficients = Prepared([drift, variance, leap.rate, moments[0][0], moments[1][0][0]])
    return lambda record: NormalJumps(record.moves(), coefficients, logged)


def _log_of_one_plus(share: Expression) -> Expression:
    if share.operation == "expm1":
        return share.arguments[0]
    if (
        share.operation == "subtract"
        and share.arguments[1].equals(1)
        and share.arguments[0].operation == "exp"
    ):
        return share.arguments[0].arguments[0]
    return log1p(share)
