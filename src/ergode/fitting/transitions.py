"""What the routes to a transition density share: the observed moves, the parameters, and one contract."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import FLOAT, INT, Expression, symbol
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, across, argument
from ergode.filtering.structure import hoist
from ergode.formulas.equations import Equations
from ergode.formulas.parameters import Parameters
from ergode.formulas.walls import Walls
from ergode.paths.kernels import cached

USE_A_FILTER = "Describe how it is observed with StateSpace(model, observe=...), and fit that."


class NoDensityError(ValueError):
    """No route gives this model's transition density."""

    def __init__(self, reason: str, remedy: str = USE_A_FILTER) -> None:
        super().__init__(f"The model cannot be fitted by its transition density, since {reason}. {remedy}")


class Moves(NamedTuple):
    """Pairs of complete rows. `rows` are those at which they end; `start` and `end` have a row a variable."""

    rows: np.ndarray
    time: np.ndarray
    length: np.ndarray
    start: np.ndarray
    end: np.ndarray

    def among(self, positions: np.ndarray) -> "Moves":
        return Moves(*(each.take(positions, axis=-1) for each in self))


@dataclass(frozen=True)
class Record:
    """Several series end to end. `values` has a row for each variable, and `series` numbers the columns.

    Only the moves that end in the `counted` rows are wanted, if that mask is given.
    """

    times: np.ndarray
    values: np.ndarray
    series: np.ndarray
    counted: np.ndarray | None = None

    @functools.cached_property
    def complete(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.values).any(axis=0))

    def moves(self, longest: float = np.inf) -> Moves:
        before, after = self.complete[:-1], self.complete[1:]
        if (
            self.counted is None
            and len(self.complete) == len(self.times)
            and self.series[-1] == self.series[0]
        ):
            start, end = np.ascontiguousarray(self.values[:, :-1]), np.ascontiguousarray(self.values[:, 1:])
            return Moves(after, self.times[:-1], np.diff(self.times), start, end)
        kept = (self.series[before] == self.series[after]) & (after - before <= longest)
        kept &= self.counted is None or self.counted[after]
        before, after = before[kept], after[kept]
        start, end = (self.values.take(rows, axis=1) for rows in (before, after))
        return Moves(after, self.times[before], self.times[after] - self.times[before], start, end)


class Setting:
    """One choice of the parameters. A search makes hundreds, so it skips the checks of a whole `System`."""

    def __init__(self, equations: Equations, parameters: Parameters) -> None:
        self.equations, self.parameters = equations, parameters
        self._changes: dict[str, Any] = {}
        # The parameters that the search will move.
        self.free: Collection[str] = parameters.values
        self._values = parameters.at(0.0) | equations.noise.buffers(parameters.at(0.0))

    def updated(self, changes: Mapping[str, Any]) -> "Setting":
        """`parameters` keeps the first values, and serves only for their layout."""
        other, numbers = object.__new__(Setting), self.parameters.numbers
        other.equations, other.parameters, other.free = self.equations, self.parameters, self.free
        other._changes = dict(self._changes)
        for name, value in changes.items():
            other._changes[name if name in numbers else f"{name}[]"] = (
                value if name in numbers else np.ravel(value)
            )
        if self.equations.noise.mixed:
            other._changes |= self.equations.noise.buffers(self._values | other._changes)
        other._values = self._values | other._changes
        return other

    @functools.cached_property
    def buffers(self) -> dict[str, Any]:
        """For a kernel."""
        numbers = np.array([self._values[name] for name in self.parameters.numbers], float)
        return self._values | {"parameters": numbers}

    def values(self, time: Any = None) -> dict[str, Any]:
        """For `graph.evaluate`: everything but the variables."""
        return self._values if time is None else self._values | self.parameters.at(time) | self._changes

    def at(self, names: Sequence[str], moves: Moves) -> dict[str, Any]:
        """The values at the start of each move, with the symbols "next x" and "the length"."""
        values = self.values(moves.time) | {"the length": moves.length}
        for name, start, end in zip(names, moves.start, moves.end, strict=True):
            values |= {name: start, f"next {name}": end}
        return values

    def numbers(self, constants: Sequence[Expression]) -> np.ndarray:
        return np.array(graph.evaluate(constants, self._values), float)


class Leap(NamedTuple):
    """A kind of jump, with a change for each variable of its `Part`."""

    label: str
    rate: Expression
    changes: list[Expression]


class Span(NamedTuple):
    """A variable lies on one `side` of the `origin`. Its noise vanishes there, and again `top` away."""

    origin: float = 0.0
    side: float = 1.0
    top: float = np.inf


@dataclass(frozen=True, eq=False)
class Part:
    """Variables of a `Process` that move independently of all others."""

    names: list[str]
    drift: list[Expression]
    covariance: list[list[Expression]]
    jumps: list[Leap]
    walls: Mapping[str, Walls]
    # For variables that stand for a Box-Cox coordinate of the data, the power of their noise.
    powers: Mapping[str, Expression] = field(default_factory=dict)
    # For square roots that vanish elsewhere than just at 0.
    spans: Mapping[str, Span] = field(default_factory=dict)
    # Whether no formula depends on the last variable, whose change is then normal given the others' paths.
    has_passenger: bool = False
    # The drifts away from the zeros of square roots that have a domain. None may be negative.
    inflows: Sequence[Expression] = ()

    def among(self, axes: Sequence[int]) -> "Part":
        """These variables, in this order, of a part without jumps."""
        names, drift = [self.names[axis] for axis in axes], [self.drift[axis] for axis in axes]
        covariance = [[self.covariance[i][j] for j in axes] for i in axes]
        return replace(self, names=names, drift=drift, covariance=covariance, has_passenger=False)

    @functools.cached_property
    def steered(self) -> "Part":
        """Without the passenger."""
        return self.among(range(len(self.names) - 1)) if self.has_passenger else self


class Route:
    """A way to the log density of each observed move. `rows` are the rows at which those end."""

    name = "exact"
    # Whether there is nothing to refine.
    is_final = True
    # In standard errors: over how long a step the ripples of the approximation do not count.
    ripple = 0.3
    # Whether they come from paths that graze an edge, and lie on a likelihood that is smooth but skew.
    grazes = False
    # If the density is dear: a cheap one, whose peak is a good start.
    sketch: "Route | None" = None
    rows: np.ndarray

    def log_densities(self, setting: Setting) -> np.ndarray:
        raise NotImplementedError

    def log_likelihood(self, setting: Setting) -> float:
        return float(self.log_densities(setting).sum())

    def refined(self, setting: Setting) -> Self | None:
        """A closer approximation near these parameters; None if that would cost too much."""
        return self

    def measured(self, setting: Setting) -> tuple[float, float]:
        """The log-likelihood as precisely as one call can afford, and its Monte Carlo variance."""
        return self.log_likelihood(setting), 0.0

    def doubts(self, setting: Setting) -> list[str]:
        """What refining cannot show to be wrong."""
        return []


def _of_data_alone(density: Expression, data: Collection[str]) -> list[Expression]:
    """The largest parts of a formula that no parameter changes, and that are worth working out just once."""
    fixed: set[Expression] = set()
    for each in graph.walk([density]):
        is_plain = each.operation not in ("element", "call", "output") and fixed.issuperset(each.arguments)
        if each.payload in data if each.operation == "symbol" else is_plain:
            fixed.add(each)
    used = {part for each in graph.walk([density]) if each not in fixed for part in each.arguments} & fixed
    return [each for each in graph.walk([density]) if each in used and each.arguments and each.kind is FLOAT]


def _kernel(
    density: Expression, data: Sequence[str], extras: Sequence[str], parameters: Parameters
) -> tuple[Kernel, dict[str, Expression]]:
    """With the formulas of the rows of its buffer "moves". Each buffer adds to the cost of a launch."""
    known = {f"known {number}": each for number, each in enumerate(_of_data_alone(density, data))}
    # Parts come after their own parts, and a rewrite works from the leaves up.
    for name, part in reversed(known.items()):
        (density,) = graph.rewrite([density], {part: symbol(name)}.get)

    columns = [name for name in (*data, *known) if name in graph.symbols_in(density) | {"t"}]

    def describe() -> None:
        (formula,) = graph.substitute([density], parameters.loads())
        hoist(formula)
        with across(0, argument("count", INT)) as move:
            used = graph.symbols_in(formula) | {"t"}
            point = {name: Buffer(f"value {name}")[move] for name in extras if name in used}
            for row, name in enumerate(columns):
                point[name] = Buffer("moves")[move + row * argument("count", INT)]
            Buffer("logs")[move] = graph.substitute([formula], point | parameters.load_pieces(point["t"]))[0]

    return Kernel(describe), {name: known.get(name, symbol(name)) for name in columns}


class Formula(Route):
    """A log density that is one expression, of the symbols of `Setting.at` and any that `extras` gives."""

    def __init__(
        self,
        density: Expression,
        names: Sequence[str],
        moves: Moves,
        setting: Setting,
        extras: Callable[[Setting], Mapping[str, np.ndarray]] = lambda _: {},
    ) -> None:
        self.rows, self._extras = moves.rows, extras
        values = {"the length": moves.length, "t": moves.time}
        for name, start, end in zip(names, moves.start, moves.end, strict=True):
            values |= {name: start, f"next {name}": end}
        given = density, tuple(values), tuple(extras(setting))
        # Expressions cannot be compared as keys are, and the entry keeps this one's address in use.
        (self._kernel, columns), _ = cached(
            setting.equations.cache,
            (Formula, id(density), *given[1:]),
            lambda: (_kernel(*given, setting.parameters), density),
        )
        self._moves = np.array(graph.evaluate(columns.values(), values), float)

    def log_densities(self, setting: Setting) -> np.ndarray:
        logs = np.empty(len(self.rows))
        extras = {f"value {name}": each for name, each in self._extras(setting).items()}
        arguments = {**setting.buffers, **extras, "moves": self._moves, "logs": logs, "count": len(logs)}
        self._kernel.launch(arguments, len(logs))
        return logs
