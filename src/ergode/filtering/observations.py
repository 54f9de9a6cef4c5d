"""The formulas that tie data to a hidden state, and the rows of data that they are applied to."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.distributions import distribution_of, realize
from ergode.engine import graph
from ergode.engine.expression import INT, Expression, element, symbol, where
from ergode.engine.functions import isnan, total
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, across, argument, span
from ergode.engine.streams import Stream, keys
from ergode.errors import ModelError, SimulationError
from ergode.filtering import structure
from ergode.formulas.examples import Examples
from ergode.formulas.parameters import Parameters, check_name
from ergode.formulas.scope import Scope, tier_of
from ergode.paths.kernels import cached
from ergode.paths.path import STREAMS

# The purposes of random streams, after those of the path kernels.
START, STEP, JITTER, RESAMPLE, OBSERVE, BACKWARD = range(STREAMS, STREAMS + 6)
_MOST_VALUES_SHOWN = 6


@functools.lru_cache(maxsize=4)
def all_keys(seed: int) -> np.ndarray:
    return keys(seed, BACKWARD + 1)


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

    @functools.cached_property
    def buffers(self) -> dict[str, np.ndarray]:
        return {"column t": self.times} | {f"column {name}": each for name, each in self.columns.items()}

    @functools.cached_property
    def edges(self) -> np.ndarray:
        return np.concatenate([[self.origin], self.times])


def seen(name: str) -> Expression:
    """The value of an observed series, which may be named like a hidden variable."""
    return symbol(f"seen {name}")


class Observations:
    """`hidden` is the scope of the hidden model, and `parameters` has its own and the observations'."""

    def __init__(
        self, observe: Mapping[str, Any], hidden: Scope, parameters: Parameters, covariates: Sequence[str]
    ) -> None:
        self.names, self.covariates = [check_name(name, "series") for name in observe], list(covariates)
        values = {**parameters.symbols(), **{name: symbol(name) for name in covariates}, **hidden.values}
        examples = {**hidden.examples.values, **parameters.at(0.0), **dict.fromkeys(covariates, 1.0)}
        examples |= {seen(name).payload: 1.0 for name in self.names}
        movable = [
            name for name in hidden.values if name not in {*parameters.values, *hidden.whole, *hidden.lets}
        ]
        self.scope = Scope(values, Examples(examples, movable), {*hidden.whole, *parameters.integers})
        self.scope.lets = hidden.lets
        self.terms = {
            name: self.scope.scalar(formula, f"the law of {name!r}", random=True)
            for name, formula in observe.items()
        }
        self.cases = {name: self._cases(name) for name in self.names}
        # Compiled kernels, and whatever else holds for any values of the parameters.
        self.cache: dict[Any, Any] = {}

    def _cases(self, name: str) -> list[structure.Case]:
        found = structure.cases(self.terms[name].expression)
        shared = {each for term in self.scope.lets.values() for each in _draws(term.expression)}
        if found is None or shared & _draws(self.terms[name].expression):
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
        """The same for `graph.evaluate`, at some rows."""
        point = {name: rows.columns[name][at] for name in self.covariates}
        point |= {seen(name).payload: rows.columns[name][at] for name in self.names}
        return parameters.at(rows.times[at]) | point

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

    def draw(
        self,
        parameters: Parameters,
        rows: Rows,
        names: Sequence[str],
        states: np.ndarray,
        seed: int,
        at: np.ndarray,
    ) -> np.ndarray:
        """Observations `(row, series, path)` of states `(row, variable, path)`, at some rows."""
        count, variables, paths = states.shape

        def describe() -> None:
            width = argument("paths", INT)
            with span(0, argument("rows", INT)) as step:
                row = element("at", step, INT)
                point = self.load(parameters, row)
                with across(0, width) as path:
                    stream = Stream(path + ((row + argument("earlier", INT)) << 32), OBSERVE)
                    for cell, name in enumerate(names):
                        point[name] = element("states", path + (step * variables + cell) * width)
                    formulas = graph.substitute((term.expression for term in self.terms.values()), point)
                    for series, value in enumerate(realize(formulas, stream)):
                        Buffer("drawn")[path + (step * len(self.names) + series) * width] = value

        drawn = np.empty((count, len(self.names), paths))
        arguments = {"states": states, "drawn": drawn, "paths": paths, "rows": count, "at": at}
        arguments |= {"earlier": rows.earlier, "keys": all_keys(seed), **parameters.buffers, **rows.buffers}
        cached(self.cache, ("draw", *names, variables), lambda: Kernel(describe)).launch(arguments, paths)
        if np.isnan(drawn).any():
            row, _, path = np.argwhere(np.isnan(drawn))[0]
            raise self.error(parameters, rows, at[row], dict(zip(names, states[row, :, path], strict=False)))
        return drawn


def _draws(value: Any) -> set[Expression]:
    entries = [value] if isinstance(value, Expression) else np.asarray(value, object).flat
    return {each for each in graph.walk(entries) if each.operation == "draw"}
