"""From a process and a table to a `Fit`: which columns and parameters count, and what is wrong with a row."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ergode.api.data import Data, read_data, with_every_step
from ergode.api.fit import Fit
from ergode.api.model import Model
from ergode.engine import graph
from ergode.engine.generator import Seed, resolve_seed
from ergode.errors import ModelError, choices, warn
from ergode.fitting.free import Free
from ergode.fitting.frequencies import angles_in, tuned
from ergode.fitting.guess import Moments, guess
from ergode.fitting.likelihood import checked_level
from ergode.fitting.refinement import estimate, likelihood_of, with_implied_bounds
from ergode.fitting.reversion import Reversion
from ergode.fitting.routes import absent_inputs, formulas_of, independent_parts, part_of, routes_for
from ergode.fitting.thresholds import places_in
from ergode.fitting.transitions import USE_A_FILTER, NoDensityError, Record, Route, Setting
from ergode.formulas.discrete import DiscreteEquations
from ergode.formulas.examples import has_draws
from ergode.formulas.system import System

_METHODS = ("exact", "bridge", "euler")
_MOST_UNUSED = 0.3


class _Observed:
    """The given series, end to end. A variable may be absent if none of the others depends on it."""

    def __init__(self, system: System, data: Any, clock: Mapping[str, Any]) -> None:
        equations = system.equations
        discrete = isinstance(equations, DiscreteEquations)
        required, tables = equations.names * (len(equations.names) == 1), _series_in(data)
        tables = list(map(with_every_step, tables)) if discrete else tables
        self._tables = [
            read_data(each, required, discrete, **clock, optional=equations.names) for each in tables
        ]
        self.times = np.concatenate([table.times for table in self._tables])
        self.series = np.repeat(np.arange(len(tables)), [len(table) for table in self._tables])
        columns = {
            name: np.concatenate([_column(table, name) for table in self._tables]) for name in equations.names
        }
        self.columns = {name: column for name, column in columns.items() if not np.isnan(column).all()}
        if not self.columns:
            raise ValueError(
                f"The data hold no values of {', '.join(map(repr, equations.names))}. Rename the columns."
            )
        if isinstance(equations, DiscreteEquations):
            self._add_lags(equations)
        for absent, name in absent_inputs(equations, self.columns).items():
            if not discrete or has_draws(formulas_of(equations, absent)):
                raise ValueError(
                    f"The data have no column {absent!r}, on which {name!r} depends. {USE_A_FILTER}"
                )
        for name in self.columns:
            self._check(system, name)
        system.parameters.knots(self.times.min(), self.times.max() - discrete)

    def _add_lags(self, equations: DiscreteEquations) -> None:
        """A variable that only remembers another's last value needs no column."""
        follows = np.diff(self.series, prepend=-1) == 0
        for _ in range(len(equations.names) - len(self.columns)):
            for name, term in equations.step.items():
                source = term.expression.payload if term.expression.operation == "symbol" else None
                if name not in self.columns and source in self.columns:
                    self.columns[name] = np.where(follows, np.roll(self.columns[source], 1), np.nan)

    def _check(self, system: System, name: str) -> None:
        column, (low, high) = self.columns[name], system.ends.get(name, (-np.inf, np.inf))
        if (outside := (column < low) | (column > high)).any():
            row = outside.argmax()
            raise ValueError(
                f"{name!r} is {column[row]:g} in {self.row(row)}, outside its domain, {low:g} to {high:g}."
            )

    def row(self, position: Any) -> str:
        number = self.series[position]
        row = self._tables[number].row(int(position - np.searchsorted(self.series, number)))
        return row + f" of series {number}" * (len(self._tables) > 1)

    def record(self, names: Sequence[str]) -> Record:
        record = Record(self.times, np.array([self.columns[name] for name in names]), self.series)
        if not len(record.complete):
            raise ValueError(f"No row has all of {', '.join(map(repr, names))}. {USE_A_FILTER}")
        if not (np.diff(self.series[(~np.isnan(record.values)).any(axis=0)]) == 0).any():
            raise ValueError(f"The data hold no move of {', '.join(map(repr, names))}: it takes two rows.")
        return record


def _series_in(data: Any) -> list[Any]:
    if isinstance(data, xr.Dataset | xr.DataArray) and data.sizes.get("path", 0) > 1:
        return [data.isel(path=path) for path in range(data.sizes["path"])]
    tables = (Mapping, pd.DataFrame, pd.Series, xr.DataArray, np.ndarray, list)
    is_several = isinstance(data, list | tuple) and data and all(isinstance(each, tables) for each in data)
    return list(data) if is_several else [data]


def _column(table: Data, name: str) -> np.ndarray:
    return table.columns[name] if name in table.columns else np.full(len(table), np.nan)


def _used_parameters(setting: Setting, names: Sequence[str]) -> list[str]:
    equations, parameters = setting.equations, setting.parameters
    formulas = [
        formula
        for name in (*names, *absent_inputs(equations, names))
        for formula in formulas_of(equations, name)
    ]
    used = {each.payload.removesuffix("[]") for each in graph.walk(formulas) if isinstance(each.payload, str)}

    def correlates(name: str) -> bool:
        try:
            other = setting.updated({name: 0.9 * parameters.values[name] + 1e-3})
        except ValueError:
            return True
        return not np.array_equal(other.buffers["correlation"], setting.buffers["correlation"])

    numeric = [name for name in parameters.values if name not in parameters.tables]
    return [name for name in numeric if name in used or (equations.noise.mixed and correlates(name))]


def _check_start(
    routes: list[Route], names: Sequence[str], observed: _Observed, setting: Setting, free: Free
) -> None:
    if not len(routes[0].rows):
        raise ValueError(
            f"The data hold no move of {', '.join(map(repr, names))} from one complete row to the next. "
            + USE_A_FILTER
        )
    for route in routes:
        if not np.isfinite(logs := route.log_densities(setting)).all():
            row, found = route.rows[np.isfinite(logs).argmin()], logs[np.isfinite(logs).argmin()]
            values = ", ".join(f"{name} = {observed.columns[name][row]:g}" for name in names)
            problem = "is impossible" if found < 0 else "has no finite density"
            raise ValueError(
                f"The move to {observed.row(row)}, where {values}, {problem} with {free.shown(free.start)}. "
                "Check that row and the one before, mark a value as a gap with NaN, or start elsewhere with "
                "with_params."
            )


def _unused_values(routes: list[Route], record: Record) -> int:
    """How many values are in no term of the likelihood, apart from the rows that series begin with."""
    counts = (~np.isnan(record.values)).sum(axis=0)
    for route in routes:
        counts[route.rows] = 0
    counts[record.complete[np.diff(record.series[record.complete], prepend=-1) > 0]] = 0
    return int(counts.sum())


def _accepts(model: Model, values: Mapping[str, Any]) -> bool:
    try:
        model.with_params(**values)
    except ModelError:  # As for a negative mean that is also the start of a positive variable.
        return False
    return True


def _starts(
    model: Model, parts: list[list[str]], records: list[Record], setting: Setting, free: Free, bounds: Any
) -> list[Free]:
    """The model's own values and, if they are far from the data, a guess."""
    if isinstance(setting.equations, DiscreteEquations) or setting.equations.events:
        return [free]
    pairs = zip(parts, records, strict=True)
    vector = guess(
        [Moments(part_of(setting.equations, names), each.moves()) for names, each in pairs], setting, free
    )
    if vector is None or not np.isfinite(vector).all() or not _accepts(model, free.values(vector)):
        return [free]
    return [free, Free({**setting.parameters.values, **free.values(vector)}, free.names, bounds)]


def _best_start(
    starts: list[Free], routes_near: Callable[[Free], list[list[Route]]], setting: Setting
) -> tuple[Free, list[list[Route]]]:
    found, refusals = [], []
    for start in starts:
        try:
            found.append((start, routes_near(start)))
        except NoDensityError as error:  # Wild rates can ask for too much work.
            refusals.append(error)
    if len(found) < 2:
        if not found:
            raise refusals[0]
        return found[0]
    own, guessed = (likelihood_of([*chain(*routes)], setting, start)(start.start) for start, routes in found)
    return found[int(np.isfinite(guessed) and not own >= guessed)]


def _places(
    parts: list[list[str]], records: list[Record], setting: Setting, free: Free
) -> dict[int, np.ndarray]:
    found: dict[int, np.ndarray] = {}
    for names, record in zip(parts, records, strict=True):
        formulas = [each for name in names for each in formulas_of(setting.equations, name)]
        found |= places_in(formulas, names, record, setting, free)
    return found


def _tuned(routes: list[Route], observed: _Observed, setting: Setting, free: Free) -> Free:
    """With a better start for any frequency."""
    formulas = [each for name in observed.columns for each in formulas_of(setting.equations, name)]
    if not (angles := angles_in(formulas, free)):
        return free
    function = likelihood_of([route.sketch or route for route in routes], setting, free)
    carriers = {"t": observed.times} | observed.columns
    return tuned(function, free, angles, setting.values(), carriers, [*observed.columns.values()])


def _method_named(method: Any) -> str | None:
    """A fit reports the methods of all its parts, and such a list asks for the same again."""
    given = method.split(", ") if isinstance(method, str) else [None]
    names = {"exact" if name in ("master equation", "quadrature") else name for name in given}
    if method is not None and not names <= {*_METHODS}:
        raise ValueError(f"There is no method {method!r}. {choices(method, _METHODS)}")
    return "euler" if "euler" in names else names.pop() if len(names) == 1 else None


def fit_process(
    model: Model,
    data: Any,
    free: Any,
    bounds: Any,
    method: Any,
    rng: Seed,
    clock: Mapping[str, Any],
    level: float,
) -> Fit:
    method = _method_named(method)
    system, seed, level = model._system, resolve_seed(rng), checked_level(level)
    observed, setting = _Observed(system, data, clock), Setting(system.equations, system.parameters)
    chosen = Free(
        model.params, _used_parameters(setting, list(observed.columns)) if free is None else free, bounds
    )
    setting.free = chosen.names
    parts = independent_parts(system.equations, list(observed.columns))
    records = [observed.record(names) for names in parts]

    def routes_near(start: Free) -> list[list[Route]]:
        near = setting.updated(start.values(start.start))
        return [
            routes_for(names, record, near, method, seed)
            for names, record in zip(parts, records, strict=True)
        ]

    with np.errstate(all="ignore"):
        starts = _starts(model, parts, records, setting, chosen, bounds)
        chosen, by_part = _best_start(starts, routes_near, setting)
        for own, names in zip(by_part, parts, strict=True):
            _check_start(own, names, observed, setting.updated(chosen.values(chosen.start)), chosen)
        routes = [*chain(*by_part)]
        chosen = _tuned(routes, observed, setting, with_implied_bounds(routes, setting, chosen))
        places = _places(parts, records, setting, chosen)
        reversion = Reversion(system.equations, setting.values(), observed.times, observed.series)
        optimum, table, errors = estimate(routes, setting, chosen, places, reversion, level)
    unused = sum(map(_unused_values, by_part, records))
    if unused > _MOST_UNUSED * len(observed.times):
        warn(f"Gaps kept {unused:,} values out of the likelihood, which widens the intervals. {USE_A_FILTER}")
    optimum.announced()
    methods = list(dict.fromkeys(route.name for route in routes))
    attrs = {
        "method": ", ".join(methods),
        "level": level,
        "converged": optimum.converged,
        "unused": unused,
        **errors,
    }
    attrs |= {"seed": seed} if "bridge" in methods else {}
    attrs["covariance"] = pd.DataFrame(optimum.covariance, *[table.index.rename(None)] * 2)
    moves = int(np.count_nonzero(np.bincount(np.concatenate([route.rows for route in routes]))))
    fitted = model.with_params(**optimum.values)
    return Fit(fitted, table, optimum.log_likelihood, len(chosen), moves, attrs)
