"""A process as the equation sees it: counts, continuous variables, moves and the times of events."""

import copy
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.calculus import derivatives
from ergode.engine.expression import Expression, cast, symbol, where
from ergode.engine.functions import floor, rint
from ergode.errors import ModelError, SimulationError
from ergode.formulas import timing
from ergode.formulas.equations import Equations
from ergode.formulas.parts import Discrete
from ergode.formulas.scope import Term
from ergode.formulas.system import System
from ergode.laws.discrete_draws import Pieces
from ergode.laws.discrete_edges import spilling
from ergode.laws.lattices import lattice_of
from ergode.laws.outcomes import Outcomes, certain, draws_in, outcomes

MOST_DIMENSIONS = 3
_FEWEST_NODES = 8.0


@dataclass(frozen=True, eq=False)
class Move:
    """A jump, an event or the start. `results` are the new values, and NaN where they are not allowed."""

    label: str
    results: Mapping[str, Expression]
    terms: Sequence[Term]
    rate: Expression

    @functools.cached_property
    def is_random(self) -> bool:
        return bool(draws_in([*self.results.values()]))


def _influencing(equations: Equations, names: set[str]) -> set[str]:
    """These variables, and all on which their changes depend."""
    causes: dict[str, list[Expression]] = {name: [] for name in equations.variables}
    for name in equations.flowing:
        causes[name] += [
            equations.drift.get(name, cast(0.0)),
            *equations.noise.factors.get(name, {}).values(),
        ]
    for name, term in equations.updates:
        causes[name].append(term.expression)
    for jump in equations.jumps:
        for name in jump.change:
            causes[name].append(jump.rate.expression)
    kept = names & causes.keys() or set(causes)
    waiting = list(kept)
    while waiting:
        found = graph.symbols_in(*causes[waiting.pop()]) & causes.keys() - kept
        kept |= found
        waiting += found
    return kept


class Model:
    """`counted` are the discrete variables and the parameters that events set; `spatial` are the others.

    Only the `wanted` variables, those in `exits` and those that affect them are kept. Probability leaves for
    good where one of the `exits` holds. Sinks are numbered in this order: two ends for each spatial variable,
    `stray`, a fault for the flow and for each move, and the exits.
    """

    def __init__(self, system: System, wanted: Collection[str], exits: Sequence[Expression] = ()) -> None:
        self.system, self.equations, self.exits = system, system.equations, list(exits)
        equations, noise = system.equations, system.equations.noise
        self.kept = _influencing(equations, {*wanted, *graph.symbols_in(*exits)})
        continuous = [name for name in equations.names if name in self.kept and name not in system.discrete]
        # Cells would smear a lattice over a threshold that lies on it. Its law, if asked for, is a density.
        self.lattices = {
            name: parts for name in continuous if name not in wanted and (parts := lattice_of(system, name))
        }
        self.spatial = [name for name in continuous if name not in self.lattices]
        self.counted = [name for name in equations.variables if name in self.kept - {*self.spatial}]
        self.rules = [jump for jump in equations.jumps if jump.change.keys() & self.kept]
        self.drift = [equations.drift.get(name, cast(0.0)) for name in self.spatial]
        factors = [noise.factors.get(name, {}) for name in self.spatial]
        self.noisy = [bool(each) for each in factors]
        pairs = ((first, second) for second in range(len(factors)) for first in range(second + 1))
        entries = {pair: cast(noise.covariance(factors[pair[0]], factors[pair[1]])) for pair in pairs}
        self.covariance = {
            pair: each for pair, each in entries.items() if pair[0] == pair[1] or not each.equals(0)
        }
        self.jumps = [self._move(jump.label, jump.change, added=True, rate=jump.rate) for jump in self.rules]
        self.events = [
            self._move(f"event {number}", each.values) for number, each in enumerate(equations.events)
        ]
        self.moves = [*self.jumps, *self.events]
        self.is_carried = False  # In a moving frame, where no wall stands still.
        self.landmarks: Any = None  # Kept by `landmarks_of`.
        self.stray = 2 * len(self.spatial)
        self.faults = slice(self.stray + 1, self.stray + 2 + len(self.moves))

    @property
    def sinks(self) -> int:
        return self.faults.stop + len(self.exits)

    def with_exits(self, exits: Sequence[Expression]) -> "Model":
        """A copy, which has yet to work out anything that follows from its formulas."""
        changed = copy.copy(self)
        for name in ("is_steady", "is_autonomous", "is_flowing"):
            vars(changed).pop(name, None)
        changed.exits, changed.landmarks = list(exits), None
        return changed

    def require_supported(self) -> None:
        if len(self.spatial) > MOST_DIMENSIONS:
            raise ModelError(
                f"The equation is solved in at most {MOST_DIMENSIONS} continuous dimensions, and this needs "
                f"{len(self.spatial)} ({', '.join(self.spatial[:8])}): too many for a grid. Use simulate."
            )
        for number, event in enumerate(self.equations.events):
            if event.condition is not None and self.involves_state(event.condition.value):
                raise ModelError(
                    f"Event {number} is triggered by the state, and the equation follows only timed events. "
                    "Use simulate, or write the event as a Jump."
                )
            for name in event.values.keys() - {*self.equations.names}:
                value = event.values[name].expression
                smooth = any(not distribution_of(draw).is_whole for draw in draws_in([value]))
                if smooth or graph.symbols_in(value) & {*self.spatial}:
                    raise ModelError(
                        f"Event {number} gives the parameter {name!r} a continuum of values. "
                        "Make it a variable of the state, or use simulate."
                    )

    def involves_state(self, *expressions: Expression) -> bool:
        return bool(graph.symbols_in(*expressions) & {*self.equations.variables})

    def _move(
        self, label: str, terms: Mapping[str, Term], added: bool = False, rate: Term | None = None
    ) -> Move:
        results = {}
        for name, term in terms.items():
            if name not in self.kept:
                continue
            value = symbol(name) + term.expression if added else term.expression
            if name in self.lattices:
                value = rint(value * self.lattices[name]) / self.lattices[name]
            results[name] = self._admitted(name, value, mirrored=True)
        if rate is None:
            return Move(label, results, list(terms.values()), cast(1.0))
        return Move(label, results, [rate, *terms.values()], rate.expression)

    def _admitted(self, name: str, value: Expression, mirrored: bool) -> Expression:
        walls = self.equations.walls.get(name)
        if walls is None:
            return value
        if walls.wraps or (walls.confines and mirrored):
            return walls.confine(value, sticky=name in self.counted)
        barred = walls.excludes(value)
        return where(barred | (floor(value) != value) if walls.kind is Discrete else barred, np.nan, value)

    @functools.cached_property
    def start(self) -> Move:
        fixed, terms = self.system.start, self.equations.start
        results = {
            name: cast(fixed[name])
            if name in fixed
            else self._admitted(name, term.expression, mirrored=False)
            for name, term in terms.items()
            if name in self.kept
        }
        return Move("the start", results, list(terms.values()), cast(1.0))

    def outcomes_of(
        self, move: Move, time: float, points: Any, count: int, resolution: float, axes: Sequence[Any]
    ) -> Outcomes:
        """Where a move leads from each point. A subclass may suit its rule for draws to the `axes`."""
        results, values = [*move.results.values()], self.system.values(time)
        if not move.is_random:
            found = certain(results, {**values, **points}, count)
        else:
            pieces = Pieces(move.results, [], self.spatial)
            resolution = min(resolution, self._enough_resolution(move, values, axes))
            rule = functools.partial(pieces.branches, values, None, resolution)
            rules = dict.fromkeys(pieces.flat if self.spatial else pieces.continuous, rule)
            found = outcomes(results, values, points, count, resolution, rules, pieces.order)
        if move in self.jumps:
            for name, axis in zip(self.spatial, axes, strict=True):
                if name in move.results:
                    found = spilling(found, list(move.results).index(name), points[name], axis)
        return found

    def _enough_resolution(self, move: Move, values: Mapping[str, Any], axes: Sequence[Any]) -> float:
        """A jump much shorter than the cells needs few nodes, however fine the cells are beside the law."""
        changes = [term.expression for term in move.terms[1:]]
        is_simple = move in self.jumps and len(axes) == len(changes) == len(draws_in(changes)) == 1
        if not is_simple or self.spatial[0] not in move.results or self.involves_state(*changes):
            return np.inf
        reach = np.ptp(outcomes(changes, values, {}, 1).values[0]) / np.diff(axes[0].edges).min()
        return max(_FEWEST_NODES, reach) if np.isfinite(reach) else np.inf

    def changes(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The sizes of a lone variable's jumps from 0, and the rate of each."""
        found = [self.outcomes_of(jump, 0.0, {name: np.zeros(1)}, 1, 1.0, ()) for jump in self.jumps]
        rates = graph.evaluate([jump.rate for jump in self.jumps], {**self.system.values(), name: 0.0})
        weights = [each.weights * rate for each, rate in zip(found, rates, strict=True)]
        return np.concatenate([each.values[0] for each in found]), np.concatenate(weights)

    def snapped(self, sites: np.ndarray) -> np.ndarray:
        """Sites without the rounding that adding fractions leaves."""
        for name, parts in self.lattices.items():
            row = self.counted.index(name)
            sites[row] = np.rint(sites[row] * parts) / parts
        return sites

    def varies(self, *expressions: Expression) -> bool:
        """Whether these change with time between the breaks."""
        if "t" not in graph.symbols_in(*expressions):
            return False
        tables = self.system.parameters.tables
        level = {f"{name}.slope": 0.0 for name, table in tables.items() if table.kind != "linear"}
        roots = graph.substitute(expressions, level)
        nodes, timed = list(graph.walk(roots)), {*timing.clock_only(roots, self.equations.variables)}
        # A step such as `x > t` is flat in time almost everywhere, and yet it moves: so look at its parts.
        signals = timed & {*roots, *(part for each in nodes if each not in timed for part in each.arguments)}
        if any(each.operation == "call" and "t" in graph.symbols_in(each) for each in nodes):
            return True
        return not all(rate.equals(0) for rate in derivatives(signals, {"t": 1.0}))

    @functools.cached_property
    def is_flowing(self) -> bool:
        return any(self.noisy) or not all(each.equals(0) for each in self.drift)

    @property
    def _formulas(self) -> list[Expression]:
        moves = (each for jump in self.jumps for each in (jump.rate, *jump.results.values()))
        return [*self.drift, *self.covariance.values(), *moves, *self.exits]

    @functools.cached_property
    def is_steady(self) -> bool:
        """Whether the generator is constant between the breaks."""
        return not self.varies(*self._formulas)

    @functools.cached_property
    def is_autonomous(self) -> bool:
        return not self.events and "t" not in graph.symbols_in(*self._formulas)

    def breaks(self, start: float, end: float) -> np.ndarray:
        """The times in [start, end] at which an event may fire or a formula switches."""
        return (
            np.empty(0) if self.is_autonomous else timing.break_times(self.system, start, end, self._formulas)
        )

    def due(self, time: float) -> list[Move]:
        """The events that fire at a break, in order."""
        timed, triggered = [], []
        for move, event, times in zip(
            self.events, self.equations.events, self.system.event_times, strict=True
        ):
            if event.condition is None:
                timed += [move] * bool((times == time).any())
                continue
            moments = np.array([max(np.nextafter(time, -1), 0.0), time])
            holds = np.broadcast_to(
                graph.evaluate([event.condition.value], self.system.values(moments))[0], 2
            )
            triggered += [move] * bool(holds[1] and (event.at_start if time == 0 else not holds[0]))
        return timed + triggered

    def fault(self, move: Move | None, point: Mapping[str, Any], time: float) -> SimulationError:
        """The error for probability that reaches a point where the flow, or a move, is not defined."""
        values = {**self.equations.scope.examples.values, **self.system.values(time), **point}
        terms = self.equations.flow_terms if move is None else move.terms
        cause = next(filter(None, (term.complaint(values) for term in terms)), None)
        remedy = (
            "Check the formula, or give the variable a domain such as NonNegative() or Reflecting(low, high)."
        )
        if cause is None and move is not None and graph.evaluate([move.rate], values)[0] < 0:
            cause, remedy = f"the rate of {move.label} is negative", "A rate must be at least 0."
        elif cause is None:
            cause = f"{move.label if move else 'the flow'} takes a variable outside its domain"
            remedy = "Make the rate 0 there, or change the domain."
        place = ", ".join(f"{name} = {float(value):.6g}" for name, value in point.items())
        moment = f"By t = {time:g}, the" if np.isfinite(time) and time else "The"
        return SimulationError(f"{moment} process can reach {place or 'its start'}, where {cause}. {remedy}")
