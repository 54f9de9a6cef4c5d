"""A process as the equation sees it: counts, continuous variables, moves and the times of events."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ergode.distributions import Distribution, distribution_of
from ergode.engine import graph
from ergode.engine.calculus import derivatives
from ergode.engine.expression import Expression, cast, symbol, where
from ergode.engine.functions import any_of, floor, total
from ergode.errors import ModelError, SimulationError
from ergode.formulas import timing
from ergode.formulas.decimals import Decimals
from ergode.formulas.equations import Equations, EventRule
from ergode.formulas.parts import Discrete
from ergode.formulas.scope import Term
from ergode.formulas.system import System
from ergode.laws import triggers
from ergode.laws.convolutions import with_sums_merged
from ergode.laws.lattices import Lattice, keeps_to_points
from ergode.laws.outcomes import NEGLECTED_TAIL, draws_in, outcomes
from ergode.laws.pieces import Pieces, has_density

MOST_DIMENSIONS, _REMEMBERED_MOVES = 3, 32
ARITHMETIC = frozenset({"symbol", "add", "subtract", "negative", "multiply", "divide"})
SMOOTH = ARITHMETIC | {"power", "sqrt", "exp", "log", "sin", "cos", "tanh"}


@dataclass(frozen=True, eq=False)
class Move:
    """A jump, an event or the start. `results` are the new values, and NaN where they are not allowed.

    A move that `is_instant` is made at once wherever its rate is not 0.
    """

    label: str
    results: Mapping[str, Expression]
    terms: Sequence[Term]
    rate: Expression
    is_instant: bool = False

    @functools.cached_property
    def is_random(self) -> bool:
        return bool(draws_in([*self.results.values()]))

    @property
    def laws(self) -> list[Distribution]:
        return list(map(distribution_of, draws_in([term.expression for term in self.terms])))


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
    for event in equations.events:
        for name in event.values:
            causes[name] += [event.condition.value] if event.condition else []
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

    is_stepwise = False

    def __init__(self, system: System, wanted: Collection[str], exits: Sequence[Expression] = ()) -> None:
        self._decimals = Decimals(system.equations, system.discrete, exits)
        self.system, self.equations, self.exits = system, system.equations, self._decimals.comparable(exits)
        equations, noise, self._given_exits = system.equations, system.equations.noise, exits
        self.kept = _influencing(equations, {*wanted, *graph.symbols_in(*exits)})
        continuous = [name for name in equations.names if name in self.kept and name not in system.discrete]
        self.lattices = {
            name: self._lattice(name)
            for name in continuous
            if exits and name not in wanted and keeps_to_points(system, name)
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
        self._read_moves()
        self.is_carried = False  # In a moving frame, where no wall stands still.
        self.tail = NEGLECTED_TAIL  # Of each draw.
        self.stops: dict[int, float] = {}  # By side, the floor and the ceiling to which a step is cut.
        self.landmarks: Any = None  # Kept by `landmarks_of`.
        self.stray = 2 * len(self.spatial)

    def _lattice(self, name: str) -> Lattice:
        changes = [jump.change[name].expression for jump in self.equations.jumps if name in jump.change]
        fixed = [each for each in changes if name not in graph.symbols_in(each)]
        values = {**dict.fromkeys(self.equations.variables, 1.0), **self.system.values()}
        sizes = np.abs(np.concatenate([[], *(outcomes([each], values, {}, 1).values[0] for each in fixed)]))
        return Lattice(float(sizes[sizes > 0].min()) if (sizes > 0).any() else 0.0)

    def _read_moves(self) -> None:
        """`events` are those that come at known times. The others are in the `jumps`, one way or another."""
        self.events: dict[int, Move] = {}
        self._triggers: list[triggers.Trigger] = []
        crossed = []
        for number, event in enumerate(self.equations.events):
            move = self._move(f"event {number}", event.values)
            if event.condition is None or not self.involves_state(event.condition.value):
                self.events[number] = move
                continue
            (condition,) = self._decimals.comparable([event.condition.value])
            if move.results and graph.symbols_in(condition).isdisjoint(self.equations.flowing):
                self._triggers.append(triggers.Trigger(condition, move.results, event.at_start))
            elif move.results:
                crossed.append(replace(move, rate=self._region(event, condition), is_instant=True))
        self.crossing = any_of([move.rate for move in crossed])
        for position, move in enumerate(crossed):
            is_stuck = triggers.after(move.results, self.crossing)
            results = {name: where(is_stuck, np.nan, value) for name, value in move.results.items()}
            is_first = move.rate & ~any_of([*(each.rate for each in crossed[:position]), *self.exits])
            crossed[position] = replace(move, results=results, rate=is_first)
        jumps = [self._move(jump.label, jump.change, added=True, rate=jump.rate) for jump in self.rules]
        crossed = [self._triggering(move) for move in crossed]
        self.jumps = [*(self._setting_off(self._triggering(move), crossed) for move in jumps), *crossed]
        self.events = {number: self._triggering(move) for number, move in self.events.items()}

    def _region(self, event: EventRule, condition: Expression) -> Expression:
        """Where a flow's event is due. One that only throws switches is not due once they are thrown."""
        equations = self.equations
        values = {name: term.expression for name, term in event.values.items() if name in self.kept}
        others = [
            *(each.change for each in equations.jumps),
            *(each.values for each in equations.events if each.times),
        ]
        is_moved = not values.keys().isdisjoint({*self.spatial}.union(*others))
        if is_moved or self.involves_state(*values.values()) or draws_in([*values.values()]):
            return condition
        return condition & any_of(
            symbol(name) != self._decimals.snapped(name, values[name]) for name in values
        )

    def _triggering(self, move: Move, is_start: bool = False) -> Move:
        if not self._triggers:
            return move
        return replace(move, results=triggers.followed_by(move.results, self._triggers, self.exits, is_start))

    def _setting_off(self, jump: Move, crossed: Sequence[Move]) -> Move:
        """With the event that is due where it lands, so that no cells are needed far beyond the boundary."""
        # Noise makes the law vanish at the boundary, so that the instant move is accurate. It also spares
        # multiplying the draws of a jump by those of the event.
        events = [(each.rate, each.results) for each in crossed if not (each.is_random or any(self.noisy))]
        is_relevant = jump.results.keys() & graph.symbols_in(self.crossing)
        return replace(jump, results=triggers.ending_with(jump.results, events)) if is_relevant else jump

    @property
    def is_triggered(self) -> bool:
        return bool(self._triggers) or any(jump.is_instant for jump in self.jumps)

    @property
    def borders(self) -> list[Expression]:
        """The conditions that end a path or set off an event."""
        crossed = [jump.rate for jump in self.jumps if jump.is_instant]
        return [*self.exits, *crossed, *(each.condition for each in self._triggers)]

    @property
    def opening(self) -> list[Move]:
        """The events whose conditions may hold at the start."""
        nothing = Move("an event at the start", {}, [], cast(1.0))
        return [self._triggering(nothing, is_start=True)] if self._triggers else []

    @property
    def moves(self) -> list[Move]:
        return [*self.jumps, *self.events.values()]

    @property
    def faults(self) -> slice:
        return slice(self.stray + 1, self.stray + 2 + len(self.jumps) + len(self.events))

    @property
    def sinks(self) -> int:
        return self.faults.stop + len(self.exits)

    @property
    def exit_sinks(self) -> slice:
        return slice(self.faults.stop, self.sinks)

    def with_exits(self, exits: Sequence[Expression]) -> "Model":
        """A copy, which has yet to work out anything that follows from its formulas."""
        changed = copy.copy(self)
        for name, member in vars(Model).items():
            if isinstance(member, functools.cached_property):
                vars(changed).pop(name, None)
        changed.exits, changed.landmarks = list(exits), None
        return changed

    def require_supported(self) -> None:
        if len(self.spatial) > MOST_DIMENSIONS:
            raise ModelError(
                f"The equation is solved in at most {MOST_DIMENSIONS} continuous dimensions, and this needs "
                f"{len(self.spatial)} ({', '.join(self.spatial[:8])}): too many for a grid. Use simulate."
            )
        for test in (each for each in graph.walk(self._given_exits) if each.operation == "equal"):
            if len(sides := {*test.arguments}) > 1 and sides & {*map(symbol, self.spatial)}:
                raise ModelError("until tests a continuous variable for equality. Use >= or <= instead.")
        for number, event in enumerate(self.equations.events):
            if event.condition is not None and number not in self.events and event.values.keys() & self.kept:
                self._require_steady(number, event.condition.value, event.at_start)
            for name in event.values.keys() - {*self.equations.names}:
                value = event.values[name].expression
                smooth = any(not distribution_of(draw).is_whole for draw in draws_in([value]))
                if smooth or graph.symbols_in(value) & {*self.spatial}:
                    raise ModelError(
                        f"Event {number} gives the parameter {name!r} a continuum of values. "
                        "Make it a variable of the state, or use simulate."
                    )

    def _require_steady(self, number: int, condition: Expression, at_start: bool) -> None:
        names, start = graph.symbols_in(condition), self.system.start
        if names.isdisjoint(self.equations.flowing):
            problem = "depends on time as well as on counts" if "t" in names else None
        else:
            is_known = names & {*self.equations.variables} <= start.keys()
            is_clear = is_known and not graph.evaluate([condition], {**self.system.values(), **start})[0]
            problem = None if at_start or is_clear else "may hold at the start, with at_start=False"
        if problem:
            raise ModelError(
                f"The condition of event {number} {problem}, which the equation cannot follow. Use simulate."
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
            (given,) = self._decimals.comparable([term.expression])
            value = self._decimals.snapped(name, symbol(name) + given if added else given)
            results[name] = self._admitted(name, value, mirrored=True)
        results = dict(zip(results, self._merged([*results.values()]), strict=True))
        if rate is None:
            return Move(label, results, list(terms.values()), cast(1.0))
        return Move(label, results, [rate, *terms.values()], self._decimals.comparable([rate.expression])[0])

    def _merged(self, results: list[Expression]) -> list[Expression]:
        if len(draws_in(results)) < 2 or not self.spatial:
            return results
        parameters = self.system.parameters
        known = {**parameters.numbers, **parameters.buffers}
        return with_sums_merged(results, {name: known[name] for name in known.keys() - {*self.counted}})

    def _admitted(self, name: str, value: Expression, mirrored: bool) -> Expression:
        walls = self._decimals.walls.get(name)
        if walls is None:
            return value
        if walls.wraps or (walls.confines and mirrored):
            return self._decimals.snapped(name, walls.confine(value, name in self.system.discrete), value)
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

    @functools.cached_property
    def lone_starts(self) -> dict[str, Distribution]:
        """The law of each variable that starts at a continuous draw of its own, within its walls."""
        starts, ends, laws = self.equations.start, self.system.ends, {}
        for name in self.spatial:
            draw = starts[name].expression
            others = [term.expression for other, term in starts.items() if other != name]
            if draw.operation != "draw" or draws_in(draw.arguments) or draw in {*draws_in(others)}:
                continue
            law = draw.payload.recipe.assemble(iter(graph.evaluate(draw.arguments, self.system.values())))
            if not law.is_whole and not (name in ends and np.ptp(law.cdf(ends[name])) < 1 - 1e-12):
                laws[name] = law
        return laws

    def moment(self, time: float) -> float:
        """The time that formulas see in a move that is made at this time."""
        return time

    def snapped(self, sites: np.ndarray) -> np.ndarray:
        """Sites without the rounding that arithmetic leaves."""
        for name, lattice in self.lattices.items():
            row = self.counted.index(name)
            sites[row] = lattice.guessed(sites[row])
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

    @functools.cached_property
    def is_smooth(self) -> bool:
        """Whether the formulas change gradually with the continuous variables, and no event moves those."""
        names = {*self.spatial}
        used = {each.operation for each in graph.walk(self.coefficients) if graph.symbols_in(each) & names}
        is_moved = any(event.results.keys() & names for event in [*self.events.values(), *self.opening])
        return used <= SMOOTH and not is_moved

    @property
    def has_leaps(self) -> bool:
        """Whether a continuous variable jumps, in continuous time."""
        moved = (jump.results.keys() for jump in self.jumps if not jump.is_instant)
        return not self.is_stepwise and any(names & {*self.spatial} for names in moved)

    @functools.cached_property
    def has_smooth_fates(self) -> bool:
        """Whether a path's future changes gradually with its place: no rate or jump has a sharp edge."""
        sizes = (jump.results[name] for jump in self.jumps for name in self.spatial if name in jump.results)
        return self.is_smooth and all(map(has_density, sizes))

    @functools.cached_property
    def pieces(self) -> Callable[[Move, bool], Pieces]:
        """The quadrature for a move's draws, given whether it is cut at the exits too."""
        exits, spatial = self.exits, self.spatial

        @functools.lru_cache(_REMEMBERED_MOVES)
        def pieces_of(move: Move, is_cut: bool) -> Pieces:
            return Pieces(move.results, graph.substitute(exits * is_cut, move.results), spatial)

        return pieces_of

    @functools.cached_property
    def is_dense(self) -> bool:
        """Whether jumps of continuous size link each cell of a flow to many others."""
        drawn = (self.pieces(jump, False) for jump in self.jumps if jump.is_random)
        return self.is_flowing and any(each.has_continuum for each in drawn)

    @functools.cached_property
    def mean_drift(self) -> tuple[Expression, ...]:
        """Of the spatial variables and then the counts, jumps included, if each draw took its mean."""

        def averaged(each: Expression) -> Expression | None:
            return cast(distribution_of(each).mean()) if each.operation == "draw" else None

        def pushed(name: str) -> Expression:
            jumps = (jump for jump in self.jumps if name in jump.results)
            return total(jump.rate * (jump.results[name] - symbol(name)) for jump in jumps)

        flowing = [drift + pushed(name) for name, drift in zip(self.spatial, self.drift, strict=True)]
        return tuple(graph.rewrite([*flowing, *map(self._rise_of_count, self.counted)], averaged))

    def _rise_of_count(self, name: str) -> Expression:
        """From the formulas as given, since the checks on a move would refuse a count that is not whole."""
        rules = (rule for rule in self.rules if name in rule.change)
        return total(rule.rate.expression * rule.change[name].expression for rule in rules)

    @property
    def coefficients(self) -> list[Expression]:
        return [*self.drift, *self.covariance.values(), *(jump.rate for jump in self.jumps)]

    @property
    def landings(self) -> list[Expression]:
        """Where the jumps lead, and the exits."""
        return [*(each for jump in self.jumps for each in jump.results.values()), *self.exits]

    @property
    def formulas(self) -> list[Expression]:
        return [*self.coefficients, *self.landings]

    @functools.cached_property
    def signals(self) -> list[Expression]:
        """The largest parts of the formulas that depend on time alone."""
        formulas = self.formulas
        timed = dict.fromkeys(timing.clock_only(formulas, self.equations.variables))
        used = {part for each in graph.walk(formulas) if each not in timed for part in each.arguments}
        return [each for each in timed if each in used or each in {*formulas}]

    @functools.cached_property
    def has_crossings(self) -> bool:
        """Whether the exits move, but only over counts, so that they change at separate moments."""
        is_counted = graph.symbols_in(*self.exits).isdisjoint(self.spatial)
        return is_counted and bool(self.counted) and not self.is_stepwise and self.varies(*self.exits)

    @property
    def sliding_exits(self) -> list[Expression]:
        return [] if self.has_crossings else self.exits

    @functools.cached_property
    def is_steady(self) -> bool:
        """Whether the generator is constant between the breaks and the crossings."""
        results = (each for jump in self.jumps for each in jump.results.values())
        return not self.varies(*self.coefficients, *results, *self.sliding_exits)

    @functools.cached_property
    def is_autonomous(self) -> bool:
        return not self.events and "t" not in graph.symbols_in(*self.formulas)

    @functools.cached_property
    def last_change(self) -> float:
        """The time of the last event, or infinity if anything else depends on time."""
        conditions = [each.value for each in self.equations.conditions]
        is_timed = "t" in graph.symbols_in(*self.formulas, *conditions)
        return np.inf if is_timed else float(np.concatenate([[0.0], *self.system.event_times]).max())

    def breaks(self, start: float, end: float) -> np.ndarray:
        """The times in [start, end] at which an event may fire or a formula switches."""
        return np.empty(0) if self.is_autonomous else self._breaks(start, end)

    def resolving_step(self, start: float, end: float) -> float:
        """One that misses no feature in time, also of a jump's size or a threshold."""
        return np.inf if self.is_steady or self.is_stepwise else self._resolving_step(start, end)

    @functools.cached_property
    def _breaks(self) -> Callable[[float, float], np.ndarray]:
        """Remembered, like the resolving step, since each finer grid asks again."""
        return functools.lru_cache(functools.partial(timing.break_times, self.system, also=self.formulas))

    @functools.cached_property
    def _resolving_step(self) -> Callable[[float, float], float]:
        system, breaks = self.system, self._breaks
        also = [*(term.expression for _, term in self.equations.updates), *self._given_exits]
        return functools.lru_cache(
            lambda start, end: timing.resolving_step(system, breaks(start, end), end, also, start)
        )

    def due(self, time: float) -> list[Move]:
        """The events that fire at a break, in order."""
        timed, triggered = [], []
        for number, move in self.events.items():
            event, times = self.equations.events[number], self.system.event_times[number]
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
        if cause is None and move is not None and move.is_instant:
            cause = f"{move.label} leaves its own condition or another's holding, or leads outside the domain"
            remedy = "The equation needs such an event to end its condition. Use simulate."
        elif cause is None and move is not None and graph.evaluate([move.rate], values)[0] < 0:
            cause, remedy = f"the rate of {move.label} is negative", "A rate must be at least 0."
        elif cause is None:
            cause = f"{move.label if move else 'the flow'} takes a variable outside its domain"
            remedy = "Make the rate 0 there, or change the domain."
        place = ", ".join(f"{name} = {float(value):.6g}" for name, value in point.items())
        moment = f"By t = {time:g}, the" if np.isfinite(time) and time else "The"
        return SimulationError(f"{moment} process can reach {place or 'its start'}, where {cause}. {remedy}")
