"""A process as the equation sees it: counts, continuous variables, moves, and the form of its formulas."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ergode.distributions import Distribution, distribution_of
from ergode.engine import graph
from ergode.engine.calculus import derivatives
from ergode.engine.expression import Expression, cast, symbol, where
from ergode.engine.functions import any_of, floor, total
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

_REMEMBERED_MOVES = 32
ARITHMETIC = frozenset({"symbol", "add", "subtract", "negative", "multiply", "divide"})
SMOOTH = ARITHMETIC | {"power", "sqrt", "exp", "log", "sin", "cos", "tanh"}

Derived = TypeVar("Derived")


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
        equations, noise, self.given_exits = system.equations, system.equations.noise, exits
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
        self._derived: dict[Callable, Any] = {}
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
        changed.exits, changed._derived = list(exits), {}
        return changed

    def with_tail(self, tail: float) -> "Model":
        changed = copy.copy(self)
        changed.tail = tail
        return changed

    def derived(self, make: Callable[["Model"], Derived]) -> Derived:
        """What a function of the model gives, worked out once."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return self._derived[make]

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

    @property
    def cues(self) -> list[Expression]:
        """The conditions on time alone that set off events."""
        conditions = (self.equations.events[number].condition for number in self.events)
        return [each.value for each in conditions if each is not None]

    @functools.cached_property
    def signals(self) -> list[Expression]:
        """The largest parts of the formulas and the cues that depend on time alone."""
        formulas = [*self.formulas, *self.cues]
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

    def rise_of_count(self, name: str) -> Expression:
        """From the formulas as given, since the checks on a move would refuse a count that is not whole."""
        rules = (rule for rule in self.rules if name in rule.change)
        return total(rule.rate.expression * rule.change[name].expression for rule in rules)
