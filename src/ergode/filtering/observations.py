"""The formulas that tie data to a hidden state, and the rows of data that they are applied to."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ergode.distributions import distribution_of, realize
from ergode.engine import graph
from ergode.engine.expression import INT, Expression, cast, element, symbol, where
from ergode.engine.functions import isnan, total
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, across, argument
from ergode.engine.runner import Runner
from ergode.engine.streams import Stream
from ergode.errors import ModelError, SimulationError
from ergode.filtering import structure
from ergode.formulas.examples import Examples
from ergode.formulas.parameters import Parameters, check_name
from ergode.formulas.scope import Scope, tier_of
from ergode.formulas.system import System
from ergode.paths.kernels import cached
from ergode.paths.path import STREAMS

# The purposes of random streams, after those of the path kernels.
START, STEP, JITTER, RESAMPLE, OBSERVE, BACKWARD, RENEW = range(STREAMS, STREAMS + 7)
_DRAWS_A_CHUNK = 2**15
_MOST_VALUES_SHOWN = 6


def all_keys(seed: int) -> np.ndarray:
    """Not those of `simulate`, lest a filter with the same seed have the true path among its particles."""
    sequence = np.random.SeedSequence(seed, spawn_key=(STREAMS,))
    return sequence.generate_state(4 * (RENEW + 1), np.uint64).view(np.int64)


def key_for(keys: np.ndarray, purpose: int) -> np.ndarray:
    """One of `all_keys`, as Numba's streams take it."""
    return keys.view(np.uint64)[4 * purpose : 4 * purpose + 4]


@dataclass(frozen=True)
class Rows:
    """`columns` holds each observed series and covariate. `name` says how a message refers to a row.

    `earlier` rows have been filtered already, the last of them at the time `origin`.
    """

    times: np.ndarray
    columns: Mapping[str, np.ndarray]
    name: Callable[[int], str]
    origin: float = 0.0
    earlier: int = 0

    def __len__(self) -> int:
        return len(self.times)

    def first(self, count: int) -> "Rows":
        columns = {name: each[:count] for name, each in self.columns.items()}
        return replace(self, times=self.times[:count], columns=columns)

    @functools.cached_property
    def buffers(self) -> dict[str, np.ndarray]:
        return {"column t": self.times} | {f"column {name}": each for name, each in self.columns.items()}

    @functools.cached_property
    def edges(self) -> np.ndarray:
        return np.concatenate([[self.origin], self.times])

    @functools.cached_property
    def gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """`distinct_gaps` of the times that lead up to each row."""
        return distinct_gaps(np.diff(self.edges), self.times[-1])


def distinct_gaps(gaps: np.ndarray, latest: float) -> tuple[np.ndarray, np.ndarray]:
    """The gaps that differ by more than the rounding of times up to `latest`, and which of them each is."""
    rounding = np.minimum(4 * np.spacing(latest), 1e-9 * gaps)
    if len(gaps) and np.ptp(gaps) <= rounding[0]:
        return gaps.mean(keepdims=True), np.zeros(len(gaps), np.int64)
    order, which = np.argsort(gaps), np.empty(len(gaps), np.int64)
    which[order] = np.cumsum(np.diff(gaps[order], prepend=-np.inf) > rounding[order]) - 1
    return np.bincount(which, gaps) / np.bincount(which), which


def total_of(terms: np.ndarray) -> float:
    """The log-likelihood, from the rows' terms, which are NaN after one of -inf."""
    return float(terms.sum()) if np.isfinite(terms[-1]) else -np.inf


def seen(name: str) -> Expression:
    """The value of an observed series, which may be named like a hidden variable."""
    return symbol(f"seen {name}")


class Observations:
    """`hidden` is the scope of the hidden model, and `parameters` has its own and the observations'."""

    def __init__(
        self,
        observe: Mapping[str, Any],
        hidden: Scope,
        variables: Sequence[str],
        parameters: Parameters,
        covariates: Sequence[str],
    ) -> None:
        self.names, self.covariates = [check_name(name, "series") for name in observe], list(covariates)
        values = {**parameters.symbols(), **{name: symbol(name) for name in covariates}, **hidden.values}
        examples = {**hidden.examples.values, **parameters.at(0.0), **dict.fromkeys(covariates, 1.0)}
        examples |= {seen(name).payload: 1.0 for name in self.names}
        movable = [
            name for name in hidden.values if name not in {*parameters.values, *hidden.whole, *hidden.lets}
        ]
        self.scope = Scope(values, Examples(examples, movable), {*hidden.whole, *parameters.integers})
        self.scope.lets, self._hidden = hidden.lets, list(variables)
        self.terms = {
            name: self.scope.scalar(formula, f"the law of {name!r}", random=True)
            for name, formula in observe.items()
        }
        self.cases = {name: self._cases(name) for name in self.names}
        # Compiled kernels, and whatever else holds for any values of the parameters.
        self.cache: dict[Any, Any] = {}

    def _cases(self, name: str) -> list[structure.Case]:
        found = structure.cases(self.terms[name].expression)
        lets = (entry for term in self.scope.lets.values() for entry in _entries(term.expression))
        if found is None or structure.draws_in(*lets) & structure.draws_in(self.terms[name].expression):
            raise ModelError(
                f"The law of {name!r} has no known density. Give one distribution, such as 'Normal(x, sd)', "
                "and move any other draw into the hidden state."
            )
        return found

    @functools.cached_property
    def log_density(self) -> Expression:
        """Of one row, in which a gap counts for nothing."""
        return total(
            where(isnan(seen(name)), 0.0, structure.log_density(self.cases[name], seen(name)))
            for name in self.names
        )

    @functools.cached_property
    def tier(self) -> str:
        return tier_of(term.expression for term in self.terms.values())

    def is_whole(self, name: str) -> bool:
        return all(
            distribution_of(case.draw).is_whole and case.offset.equals(0) and case.scale.equals(1)
            for case in self.cases[name]
            if case.draw is not None
        ) and any(case.draw is not None for case in self.cases[name])

    def load(self, parameters: Parameters, row: Expression) -> dict[str, Expression]:
        """In a kernel: every symbol but the hidden variables, at a row."""
        time = element("column t", row)
        point = {**parameters.loads(), **parameters.load_pieces(time), "t": time}
        point |= {name: element(f"column {name}", row) for name in self.covariates}
        return point | {seen(name).payload: element(f"column {name}", row) for name in self.names}

    def values(self, parameters: Parameters, rows: Rows, at: Any = slice(None)) -> dict[str, Any]:
        """The same but for the series, for `graph.evaluate` at some rows."""
        point = {name: rows.columns[name][at] for name in self.covariates}
        return parameters.at(rows.times[at]) | point

    def impossible(self, terms: np.ndarray, rows: Rows, by_particles: bool = False) -> str | None:
        """What to say of the first row whose term of the log-likelihood is -inf, if there is one."""
        if np.isfinite(terms[-1]):
            return None
        row = int(np.isfinite(terms).argmin())
        values = ", ".join(f"{name} = {rows.columns[name][row]:g}" for name in self.names)
        return f"The data in {rows.name(row)}, {values}, are impossible " + (
            "for every particle, so the log-likelihood is -inf. Check the row and the parameters; if the row "
            "is only unlikely, use more particles."
            if by_particles
            else "under the model, so the log-likelihood is -inf. Check the row, or make it a gap with NaN."
        )

    def rules_out(self, parameters: Parameters, rows: Rows, row: int) -> bool:
        """Whether a value in the row is one that its law gives in no state, as a count of -1 or 2.5."""
        point = self.values(parameters, rows, row)

        def excludes(case: structure.Case, value: float) -> bool:
            if case.draw is None or not (case.offset.equals(0) and case.scale.equals(1)):
                return False
            law = distribution_of(case.draw)
            low, high = (
                np.nan if graph.symbols_in(end) & {*self._hidden} else graph.evaluate([end], point)[0]
                for end in map(cast, law.support())
            )
            return bool(value < low or value > high or (law.is_whole and value % 1 > 0))

        return any(
            all(excludes(case, rows.columns[name][row]) for case in self.cases[name]) for name in self.names
        )

    def require_possible(self, terms: np.ndarray, rows: Rows, by_particles: bool = False) -> None:
        if message := self.impossible(terms, rows, by_particles):
            raise ValueError(message)

    def count(self, rows: Rows) -> int:
        """How many values were seen."""
        return sum(int(np.count_nonzero(~np.isnan(rows.columns[name]))) for name in self.names)

    def error(
        self, parameters: Parameters, rows: Rows, row: int, state: Mapping[str, float]
    ) -> SimulationError:
        """Why a row's density or draw is not a number."""
        values = {**self.values(parameters, rows, row), **state}
        causes = [f"the covariate {name!r} is missing" for name in self.covariates if np.isnan(values[name])]
        causes += filter(None, (term.complaint(values) for term in self.terms.values()))
        shown = ", ".join(f"{name} = {value:.6g}" for name, value in list(state.items())[:_MOST_VALUES_SHOWN])
        cause = causes[0] if causes else f"the density of {' or '.join(map(repr, self.names))} is not finite"
        return SimulationError(
            f"In {rows.name(row)}{f', where {shown}' if shown else ''}: {cause}. "
            "Check the formula, the parameters and the data."
        )

    @functools.cached_property
    def inputs(self) -> list[str]:
        """The hidden variables that the laws use."""
        used = graph.symbols_in(*(term.expression for term in self.terms.values()))
        return [name for name in self._hidden if name in used]

    def drawing(self, parameters: Parameters) -> Kernel:
        """For each of "count" entries: a draw from the laws at a "row", on a stream for that and a "path"."""

        def describe() -> None:
            with across(0, argument("count", INT)) as entry:
                row, path = (Buffer(name, np.int64)[entry] for name in ("row", "path"))
                point = self.load(parameters, row) | {
                    name: Buffer(f"state {name}")[entry] for name in self.inputs
                }
                stream = Stream(path + ((row + argument("earlier", INT)) << 32), OBSERVE)
                formulas = graph.substitute((term.expression for term in self.terms.values()), point)
                for name, value in zip(self.names, realize(formulas, stream), strict=True):
                    Buffer(f"drawn {name}")[entry] = value

        return cached(self.cache, "drawing", lambda: Kernel(describe))

    def draw(
        self,
        parameters: Parameters,
        rows: Rows,
        states: Mapping[str, np.ndarray],
        places: tuple[np.ndarray, np.ndarray],
        seed: int,
        runner: Runner,
    ) -> dict[str, np.ndarray]:
        """Observations of tables of states. `places` are their rows and paths, which broadcast to a table."""
        kernel, (row, path) = self.drawing(parameters), np.broadcast_arrays(*places)
        shared = {"earlier": rows.earlier, "keys": all_keys(seed), **parameters.buffers, **rows.buffers}
        drawn = {name: np.empty(row.shape) for name in self.names}

        def fill(first: int, last: int) -> None:
            part, count = slice(first, last), (last - first) * row.shape[1]
            own: dict[str, Any] = {f"drawn {name}": each[part] for name, each in drawn.items()}
            own |= {f"state {name}": np.ascontiguousarray(states[name][part], float) for name in self.inputs}
            own |= {"row": np.ascontiguousarray(row[part]), "path": np.ascontiguousarray(path[part])}
            kernel.launch(shared | own | {"count": count}, count)

        if row.size > _DRAWS_A_CHUNK:
            list(runner.map(fill, len(row), max(_DRAWS_A_CHUNK // row.shape[1], 1)))
        else:
            fill(0, len(row))
        for values in drawn.values():
            if np.isnan(values).any():
                at = tuple(np.argwhere(np.isnan(values))[0])
                raise self.error(parameters, rows, row[at], {name: states[name][at] for name in self.inputs})
        return drawn


@dataclass(frozen=True)
class Hidden:
    """A process and how it is seen. `parameters` has those of both."""

    system: System
    observations: Observations
    parameters: Parameters
    reset: Sequence[str]


def _entries(value: Any) -> Any:
    return [value] if isinstance(value, Expression) else np.asarray(value, object).flat
