"""Inside a kernel: the state of one path, and the checks on every change to it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ergode.distributions import distribution_of, realize
from ergode.engine import graph
from ergode.engine.cells import Cells
from ergode.engine.expression import BOOL, Expression, cast
from ergode.engine.functions import all_of, any_of, floor, isfinite
from ergode.engine.lanes import Variable, fail, when
from ergode.engine.streams import Stream
from ergode.formulas.parameters import Parameters
from ergode.formulas.parts import Discrete
from ergode.formulas.wholeness import is_whole
from ergode.paths.form import FIRST_INEXACT_COUNT, Form

State = Mapping[str, Expression]

# Each kind of randomness has its own stream, so that runs with different steps stay coupled.
WIENER, CHANCE, DETAIL = range(3)
STREAMS = 3

_MOST_VARIABLES_IN_REGISTERS = 24


def _largest(formula: Expression) -> float:
    """A bound on its size, from the form alone."""
    sizes: dict[Expression, float] = {}
    for each in graph.walk([formula]):
        given = [sizes[argument] for argument in each.arguments]
        if each.kind is BOOL:
            size = 1.0
        elif each.is_constant:
            size = abs(each.payload)
        elif each.operation == "draw" and all(argument.is_constant for argument in each.arguments):
            law = distribution_of(each)
            ends = [cast(end) for end in law.support()] if law.valid().equals(True) else [each]
            size = sum(abs(end.payload) if end.is_constant else math.inf for end in ends)
        elif each.operation in ("add", "subtract", "negative", "floor", "where", "cast"):
            size = sum(given) + 1
        else:
            size = math.prod(given) if each.operation == "multiply" else math.inf
        sizes[each] = size
    return sizes[formula]


class Path:
    """`running` is false while the path waits at a stop of the schedule; `stopped` once `until` has held."""

    def __init__(self, form: Form, parameters: Parameters, stored: bool = False) -> None:
        self.form, self.equations, self.parameters = form, form.equations, parameters
        self.cells = Cells(len(form.cells), stored or len(form.cells) > _MOST_VARIABLES_IN_REGISTERS)
        self.number, self.time = Variable(0), Variable(0.0)
        self.running, self.stopped = Variable(False), Variable(False)
        self.streams = [Stream(0, purpose) for purpose in range(STREAMS)]
        # The log weight that makes up for steering.
        self.tilt = Variable(0.0)
        self._loads = parameters.loads()
        self._pieces = {name: Variable(value) for name, value in parameters.load_pieces(0.0).items()}

    def read(self, names: Iterable[str]) -> dict[str, Expression]:
        """The variables as the scheme holds them, which for a clipped one may be below 0."""
        return {name: self.cells[self.form.cells[name]] for name in names}

    def write(self, state: State) -> None:
        for name, value in state.items():
            self.cells[self.form.cells[name]] = value

    def visible(self, state: State) -> dict[str, Expression]:
        return {**state, **self.confined({name: state[name] for name in self.form.clipped if name in state})}

    def point(self, names: Iterable[str] | None = None, time: Any = None) -> dict[str, Any]:
        """The present value of every symbol, or of these. Formulas bound to one point share their work."""
        names = [*self.form.cells, *self._pieces] if names is None else list(names)
        pieces = {name: self._pieces[name].value for name in names if name in self._pieces}
        state = self.visible(self.read(name for name in names if name in self.form.cells))
        return {**self._loads, **pieces, **state, "t": self.time.value if time is None else time}

    def bind(self, expressions: Iterable[Expression]) -> list[Expression]:
        """Formulas at the present state, with their draws made."""
        expressions = list(expressions)
        point = self.point(sorted(graph.symbols_in(*expressions)))
        return realize(graph.substitute(expressions, point), self.streams[CHANCE])

    def constant(self, expression: Expression) -> Expression:
        """An expression whose only symbols are parameters that never change."""
        return graph.substitute([expression], self._loads)[0]

    def steered(self, normals: Cells, length: Expression) -> Cells:
        """The independent normals of a step from here, changed in place if the form has a steering."""
        if self.form.steering:
            self.form.steering(self, normals, length)
        return normals

    def look_up_tables(self) -> None:
        for name, value in self.parameters.load_pieces(self.time.value).items():
            self._pieces[name].value = value

    def confined(self, state: State, by_jump: bool = False) -> dict[str, Expression]:
        """The point of the domain that a state stands for."""
        result = dict(state)
        for name, walls in self.form.decimals.walls.items():
            if name in state:
                sticky = name in self.form.discrete if by_jump else name not in self.equations.noise.factors
                sticky |= not by_jump and name in self.form.clipped
                result[name] = walls.bound(self.constant).confine(state[name], sticky)
        return result

    def snapped(self, state: State) -> dict[str, Expression]:
        return {name: self.form.decimals.snapped(name, each) for name, each in state.items()}

    def _check_sizes(
        self, state: State, sources: Mapping[str, list[Expression]], kind: str, detail: Any
    ) -> None:
        """Small changes need no check, since no run has enough of them to add up to too much."""
        counts, harmless = self.form.discrete, self.form.harmless_change
        watched = {
            name: value
            for name, value in state.items()
            if not max(map(_largest, sources[name])) < (harmless if name in counts else 1e100)
        }
        fits = all_of(
            abs(value) < FIRST_INEXACT_COUNT if name in counts else isfinite(value)
            for name, value in watched.items()
        )
        if watched:
            with when(~fits, rare=True):
                self.fail(~all_of(map(isfinite, watched.values())), kind, detail)
                self.fail(~fits, "huge count")

    def assign(self, state: State, sources: Mapping[str, list[Expression]], kind: str, detail: Any) -> None:
        """Take the state that a start, jump or event gives. `sources` are the formulas behind each value."""
        decimals = self.form.decimals
        walls = {name: decimals.walls[name].bound(self.constant) for name in state if name in decimals.walls}
        self._check_sizes(state, sources, kind, detail)
        state = self.snapped(state)
        for name, each in walls.items():
            if each.kind is Discrete and not all(
                is_whole(source, self.form.discrete) for source in sources[name]
            ):
                self.fail(
                    floor(state[name]) != state[name], f"fraction from {kind}", detail, {name: state[name]}
                )
        strict = {
            name: each
            for name, each in walls.items()
            if not each.confines or (kind == "start" and not each.wraps)
        }
        outside = any_of(each.excludes(state[name]) for name, each in strict.items())
        self.fail(outside, f"outside after {kind}", detail, {name: state[name] for name in strict})
        folded = self.confined({name: state[name] for name in walls if name not in strict}, by_jump=True)
        self.write(state | {name: decimals.snapped(name, each, state[name]) for name, each in folded.items()})

    def fail(self, condition: Any, kind: str, detail: Any = 0.0, shown: State | None = None) -> None:
        """Stop with the time, a detail, the values in `shown` and the state; `paths.faults` reads them."""
        if not cast(condition).equals(False):
            shown = shown or {}
            state = [self.cells.scratch] if self.cells.scratch else self.read(self.form.cells).values()
            fail(condition, (kind, tuple(shown)), self.time.value, detail, *shown.values(), *state)
