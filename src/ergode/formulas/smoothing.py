"""Replace a model's jumps by the drift and the noise that they give on average."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ergode.distributions import Bernoulli, Binomial, Distribution, distribution_of
from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.expression import FLOAT, Expression, cast, symbol, where
from ergode.engine.functions import floor, isnan, maximum, sqrt, total
from ergode.engine.operations import COMPARISONS
from ergode.errors import ModelError
from ergode.formulas.equations import Description, JumpRule
from ergode.formulas.examples import has_draws
from ergode.formulas.parts import Discrete, Domain, NonNegative, Reflecting
from ergode.formulas.scope import Term
from ergode.formulas.system import System
from ergode.formulas.walls import is_zero
from ergode.formulas.wholeness import is_whole

_PROBED_STATES, _MOST_PROBED_DRAWS = 256, 6
_PROBED_COUNTS = np.append(np.arange(17.0), 4.0 ** np.arange(3, 11))[:, None]
_MOST_JOINED_INDICES = 6

# For each variable, its ends, each with the direction that leads away from it.
Ends = Mapping[str, list[tuple[Expression, float]]]


def smoothed(description: Description, system: System, noisy: bool) -> Description:
    """The Langevin equation if `noisy`, or else the rate equations. New formulas are expressions."""
    equations = system.equations
    changed = {name: None for jump in equations.jumps for name in jump.change}
    domain = {**description.domain, **_inferred_walls(system)}
    domain |= {name: _continuous(domain[name]) for name in changed if name in domain}
    domain = {name: each for name, each in domain.items() if each != Reflecting()}
    # Nothing in the jump model acts at these ends, so its smooth version must not be pushed across them.
    ends = {name: _natural_ends(name, description, system) for name in changed if name in domain}
    for name, top in _table_tops(system).items():
        if name in ends and domain[name] == NonNegative():
            domain[name], ends[name] = Reflecting(0, top), [*ends[name], (cast(top), -1.0)]
    joined = functools.partial(_joined, whole=(system.discrete - changed.keys()) | system.parameters.whole)
    starts = {name: term.expression for name, term in equations.fixed_starts.items()}
    signless = {symbol(name) for name, each in domain.items() if each == NonNegative()}
    drift = {name: [joined(equations.drift.get(name, cast(0.0)))] for name in (*equations.flowing, *changed)}
    noise: dict[str, dict[Any, Expression]] = {
        name: {equations.noise.sources[source]: joined(factor) for source, factor in factors.items()}
        for name, factors in equations.noise.factors.items()
    }
    for number, jump in enumerate(equations.jumps):
        near = {name: ends.get(name, []) for name in jump.change}
        counts = {name: each for name, each in near.items() if name in system.discrete}
        unclipped = joined(_ramped(jump.rate.expression, counts))
        rate = _clipped(unclipped, starts, signless)
        parts = {
            name: {draw: joined(each) for draw, each in amounts.items()}
            for name, amounts in _moments(jump).items()
        }
        root = sqrt(rate * _taper(unclipped, parts, near))
        for name, amounts in parts.items():
            drift[name].append(rate * amounts[0])
            noise.setdefault(name, {}).update(
                {
                    f"jump {number}" + f", draw {draw}" * bool(draw): root * amount
                    for draw, amount in amounts.items()
                }
            )
    lets = {name: term.expression for name, term in equations.lets.items()}
    return replace(
        description,
        drift={name: total(terms) for name, terms in drift.items()},
        noise=noise if noisy else {},
        jumps=(),
        let={
            **description.let,
            **{name: new for name, old in lets.items() if (new := joined(old)) is not old},
        },
        correlation=description.correlation if noisy else None,
        calculus="ito",
        domain=domain,
    )


def _indices(*roots: Expression) -> Iterator[tuple[Expression, float]]:
    """Each index that varies, with its array's length, from the tests that `stored.position_in` makes."""
    for each in graph.walk(roots):
        if each.operation == "and" and (test := each.arguments[1]).operation == "equal":
            index, rounded = test.arguments
            if rounded is floor(index) and each.arguments[0].operation == "and":
                yield index, each.arguments[0].arguments[1].arguments[1].payload


def _joined(value: Expression, whole: Collection[str], depth: int = 0) -> Expression:
    """An array says nothing of what lies between two counts. Join the values there by straight lines."""
    index = next((each for each, _ in _indices(value) if not is_whole(each, whole)), None)
    if index is None:
        return value
    if depth == _MOST_JOINED_INDICES:
        raise ModelError(f"A formula has more than {depth} indices that are counts, too many to make smooth.")
    below, above = (
        _joined(graph.rewrite([value], {index: floor(index) + step}.get)[0], whole, depth + 1)
        for step in (0, 1)
    )
    return where(isnan(above), below, below + (above - below) * (index - floor(index)))


def _table_tops(system: System) -> dict[str, float]:
    """For each count that indexes the rates, the last entry, if no jump leads beyond it."""
    jumps, tops = system.equations.jumps, {}
    for index, length in _indices(*(jump.rate.expression for jump in jumps)):
        if index.operation == "symbol" and len(system.start) == len(system.equations.variables):
            name, point = index.payload, system.values() | system.start
            rates = graph.evaluate(
                (jump.rate.expression for jump in jumps), point | {name: np.array([length - 1, length])}
            )
            rates = [np.broadcast_to(rate, 2) for rate in rates]
            rising = (rate[0] for jump, rate in zip(jumps, rates, strict=True) if _may_rise(jump, name))
            if not any(rising) and any(np.isnan(rate[1]) for rate in rates):
                tops[name] = length - 1
    return tops


def _may_rise(jump: JumpRule, name: str) -> bool:
    change = jump.change[name].expression if name in jump.change else cast(0.0)
    return not change.is_constant or change.payload > 0


def _continuous(domain: Domain) -> Domain:
    if not isinstance(domain, Discrete):
        return domain
    return NonNegative() if domain == Discrete(low=0) else Reflecting(domain.low, domain.high)


def _natural_ends(name: str, description: Description, system: System) -> list[tuple[Expression, float]]:
    if name not in description.domain:
        return [(cast(0.0), 1.0)]
    walls = system.equations.walls[name]
    ends = [] if walls.confines else [(walls.low, 1.0), (walls.high, -1.0)]
    return [(end, inward) for end, inward in ends if not end.equals(-inward * np.inf)]


def _inferred_walls(system: System) -> dict[str, Domain]:
    """A wall at 0 for each count without a domain that its own jumps can never take below 0."""
    equations = system.equations
    assigned = {name for event in equations.events for name in event.values}
    changes = [term.expression for jump in equations.jumps for term in jump.change.values()]
    # A mere counter is better left free: a Poisson process then becomes exactly a Wiener process.
    felt = graph.symbols_in(*equations.dynamics) & system.discrete
    linked = {name for jump in equations.jumps if not felt.isdisjoint(jump.change) for name in jump.change}
    linked |= graph.symbols_in(*changes) & {name for name, _ in equations.updates}
    safe = {name for name in system.discrete if system.start.get(name, -1) >= 0} - {
        *assigned,
        *equations.walls,
    }
    while True:  # A count that may fall below 0 can take those that it feeds with it.
        states = _probed_states(system, safe)
        pairs = ((jump, name) for jump in equations.jumps for name in safe & jump.change.keys())
        falling = {name for jump, name in pairs if _may_fall(jump, name, system, states)}
        safe -= falling
        if not falling:
            return {name: NonNegative() for name in equations.names if name in safe & linked}


def _probed_states(system: System, signless: Collection[str]) -> dict[str, Any]:
    """Times and states of every size and, unless a variable is known to have none, of either sign."""
    generator, equations = np.random.default_rng(0), system.equations
    states = {"t": 10 ** generator.uniform(-2, 4, _PROBED_STATES)}
    for name in equations.names:
        low, high = (0, np.inf) if name in signless else system.ends.get(name, (-np.inf, np.inf))
        sizes = 10 ** generator.exponential(1.0, _PROBED_STATES) - 1
        values = np.where(generator.random(_PROBED_STATES) < 0.5 * (low < 0), -sizes, sizes).clip(low, high)
        states[name] = np.rint(values) if name in system.discrete else values
    indexing = graph.symbols_in(*(index for index, _ in _indices(*equations.dynamics)))
    return states | {name: system.start[name] for name in indexing & system.start.keys()}


def _may_fall(jump: JumpRule, name: str, system: System, states: Mapping[str, Any]) -> bool:
    """Whether the jump might take a count below 0. A change is linear in its draws, so their ends decide."""
    change = jump.change[name].expression
    draws = [each for each in graph.walk([change]) if each.operation == "draw"]
    if len(draws) > _MOST_PROBED_DRAWS:
        return True
    corners = itertools.product(*(map(cast, distribution_of(each).support()) for each in draws))
    extremes = [graph.rewrite([change], dict(zip(draws, ends, strict=True)).get)[0] for ends in corners]
    if has_draws(extremes):
        return True
    values = {**system.values(), **states, name: _PROBED_COUNTS}
    too_few = ~(_PROBED_COUNTS + functools.reduce(np.minimum, graph.evaluate(extremes, values)) >= 0)
    if not too_few.any():
        return False
    # The rate must vanish there for other values of the parameters and tables too.
    used = sorted(graph.symbols_in(jump.rate.expression) - states.keys())
    values |= dict(
        zip(used, np.random.default_rng(1).uniform(2, 50, (len(used), _PROBED_STATES)), strict=True)
    )
    return bool((too_few & (graph.evaluate([jump.rate.expression], values)[0] != 0)).any())


def _only_spares_a_product(each: Expression) -> bool:
    """Whether this is `0 if n == 0 else k*n`, which differs from the product only where k is not finite."""
    if each.operation != "where":
        return False
    test, zero, product = each.arguments
    return (
        (test.operation, product.operation) == ("equal", "multiply")
        and test.arguments[0] is product.arguments[1]
        and test.arguments[1].equals(0)
        and zero.equals(0)
    )


def _ramped(rate: Expression, ends: Ends) -> Expression:
    """A rate such as k (n > 0) says nothing of what lies between two counts. Beside an end, join them."""
    nodes = list(graph.walk([rate]))
    seamless = {each.arguments[0] for each in nodes if _only_spares_a_product(each)}
    compared = graph.symbols_in(
        *(each for each in nodes if each.operation in COMPARISONS and each not in seamless)
    )
    for name in sorted(compared & ends.keys()):
        for end, inward in ends[name]:
            there, inside = (graph.substitute([rate], {name: each})[0] for each in (end, end + inward))
            distance = (symbol(name) - end) * inward
            rate = where(distance < 1, there + (inside - there) * distance, rate)
    return rate


def _without_factors(product: Expression, factors: set[Expression]) -> Expression:
    rest: dict[Expression, Expression] = {}
    for each in graph.walk([product]):
        if each.operation == "multiply":
            rest[each] = rest[each.arguments[0]] * rest[each.arguments[1]]
        else:
            rest[each] = cast(1.0) if each in factors else each
    return rest[product]


def _clipped(rate: Expression, starts: Mapping[str, Expression], signless: set[Expression]) -> Expression:
    """A rate such as x (x - 1) dips below 0 between whole counts, and then counts as 0.

    One that is negative at the starting counts too is at fault, and gives NaN for the solver to report.
    Factors that are `signless` stay out of the test, or steps would take it for a switch to watch.
    """
    (at_start,) = graph.substitute([rate], starts)
    return where(_without_factors(rate, signless) < 0, where(at_start < 0, np.nan, 0.0), rate)


def _moments(jump: JumpRule) -> dict[str, dict[int, Expression]]:
    """For each variable, its mean change under the key 0, and under others its spread from each draw."""
    nodes = graph.walk(term.expression for term in jump.change.values())
    draws = {each: symbol(f"draw {n}") for n, each in enumerate(e for e in nodes if e.operation == "draw")}
    return {name: _linear_parts(term, draws) for name, term in jump.change.items()}


def _linear_parts(term: Term, draws: Mapping[Expression, Expression]) -> dict[int, Expression]:
    (change,) = graph.rewrite([term.expression], draws.get)
    names = {each.payload for each in draws.values()}
    slopes = {each: derivative(change, each.payload) for each in draws.values()}
    random = (each for each in graph.walk([change]) if each.arguments and graph.symbols_in(each) & names)
    linear = all(each.operation in ("add", "subtract", "negative", "multiply", "divide") for each in random)
    if (
        not linear
        or graph.symbols_in(*slopes.values()) & names
        or has_draws(a for d in draws for a in d.arguments)
    ):
        raise ModelError(
            f"The mean and variance of {term.label} are not known, since it is not linear in its draws. "
            "Give it as one distribution, such as LogNormal(m, s) - 1 for exp(Normal(m, s)) - 1."
        )
    moments = {each: _mean_and_variance(distribution_of(draw)) for draw, each in draws.items()}
    parts = {0: graph.substitute([change], {each.payload: mean for each, (mean, _) in moments.items()})[0]}
    for position, (each, (_, variance)) in enumerate(moments.items(), start=1):
        if not slopes[each].equals(0):
            parts[position] = slopes[each] * sqrt(cast(variance, FLOAT))
    return parts


def _mean_and_variance(law: Distribution) -> tuple[Any, Any]:
    if not isinstance(law, Binomial):
        return law.mean(), law.var()
    # The number of trials is now a smooth amount, no longer whole, which noise may take below 0.
    trials, trial = law.parameters["n"], Bernoulli(law.parameters["p"])
    return trials * trial.mean(), maximum(trials, 0.0) * trial.var()


def _taper(rate: Expression, parts: Mapping[str, Mapping[int, Expression]], ends: Ends) -> Expression:
    """The share of a jump's variance that is kept. Unless the rate vanishes at an end, this does.

    Fading the whole jump, and never its drift, preserves both the means and whatever the jump conserves.
    It takes half a jump, the least distance over which the drift still keeps a path off the end.
    """
    share = cast(1.0)
    for name, amounts in parts.items():
        reach = sqrt(total(amount * amount for amount in amounts.values())) / 2
        for end, inward in ends[name]:
            distance, (there,) = (symbol(name) - end) * inward, graph.substitute([rate], {name: end})
            # Each test is a switch that steps must watch, so those that the form decides are left out.
            if is_zero(there, surely=True):
                continue
            fades = distance < share * reach
            if there is not rate:  # Fading on the end itself lets the form show that the noise stops there.
                fades &= ~(there <= 0) | (distance == 0)
            share = where(fades, distance / reach, share)
    return share
