"""`simulate`, for every model made of formulas: check the arguments, run the ensemble, label the result."""

import os
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import ergode
from ergode.api.model import Model
from ergode.api.store import Source, Store
from ergode.checks import increasing_times, whole_number
from ergode.engine.cuda.translation import UNTRACED
from ergode.engine.generator import Seed, resolve_seed
from ergode.engine.runner import Arrays, Runner, require_memory
from ergode.errors import ModelError
from ergode.formulas.system import System
from ergode.paths.ensemble import Ensemble
from ergode.paths.faults import PathError
from ergode.paths.form import Form
from ergode.paths.kernels import cached
from ergode.paths.planning import Plan, plan
from ergode.paths.summary import Moments
from ergode.results import dataset

Variables = dict[str, tuple[tuple[str, ...], np.ndarray]]

_MOST_REFINEMENTS = 4


class Simulation(Model):
    # Set on the copy that a `StateSpace` simulates.
    _reset: tuple[str, ...] = ()

    def simulate(
        self,
        times: Any,
        paths: int = 1,
        rng: Seed = None,
        *,
        dt: float | None = None,
        method: str | None = None,
        until: Any = None,
        keep: str = "paths",
        sweep: Any = None,
        store: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        device: str = "cpu",
        executor: Any = None,
        progress: bool | None = None,
    ) -> xr.Dataset:
        """Sample paths, with one variable `(path, time)` for each state variable and `let` value.

        Parameters
        ----------
        times
            One time or an increasing sequence, counted from 0.
        paths, rng
            How many paths, and None, an integer or a Generator. Path i depends on nothing else.
        dt, method
            The longest step and the scheme. Left out, they are chosen so that the bias stays under the
            sampling error of max(`paths`, 10,000) paths. `attrs` records both.
        until
            A condition that stops a path, watched between steps too. Adds `stop_time(path)`, NaN where it
            never held; a stopped path keeps its last state.
        keep
            "paths"; "summary" for `x_mean`, `x_sd` and `x_stderr` over time, in bounded memory; or "events"
            for every jump up to the last time, along a dimension `event`.
        sweep
            A table with a column for each parameter to vary. Each row is run on the same random streams,
            along a dimension `set`.
        store
            The name of a folder to stream the paths to, as Zarr. The result is read from there on demand.
            After an interruption, the same call goes on where it stopped.
        threads, device, executor, progress
            Where the work runs, and whether a bar shows. None of them changes the result.
        """
        if keep not in _KEEPERS:
            raise ValueError(f"keep must be 'paths', 'summary' or 'events', not {keep!r}.")
        times, paths = self._times(times), whole_number(paths, "paths")
        disk, table = None if store is None else Store(store, keep), None if sweep is None else _table(sweep)
        seed = resolve_seed(disk.seed if disk and rng is None else rng)
        runner = Runner(threads, executor, progress, device, gpu_ready=True)
        systems = [self._system] if table is None else self._swept(table)
        form = self._form(systems, until, logs=keep == "events")
        _require_free(form, "event" if keep == "events" else "set" if table is not None else None, keep)
        # Both before the pilot, whose work grows with the number of paths.
        if device == "cuda" and form.tier != "lanes":
            raise ValueError(UNTRACED)
        if keep == "paths" and disk is None:
            values = len(systems) * paths * len(times) * (len(form.reals) + len(form.counts))
            require_memory(8.0 * values, "Use keep='summary', store=, fewer paths or fewer times.")
        planned = plan(form, systems, times, paths, dt, method, runner, ample=True)

        def run(planned: Plan, refinements: int) -> xr.Dataset:
            ensemble = Ensemble(form, planned.method, planned.runs, paths, seed)
            attrs = {**planned.settings, "paths": paths, "seed": seed, "tier": form.tier}
            attrs["version"] = ergode.__version__
            if keep == "events":
                attrs["jumps"] = [jump.name for jump in form.equations.jumps]
            if disk is None:
                variables = _KEEPERS[keep](ensemble, runner)
                return _dataset(variables, None if keep == "events" else times, table, attrs)
            return disk.fill(
                _source(ensemble, runner, times, table, attrs | {"refinements": refinements}), runner
            )

        return _refining(run, planned, disk)

    def _times(self, times: Any) -> np.ndarray:
        return increasing_times(times)

    def _form(self, systems: Sequence[System], until: Any, logs: bool = False) -> Form:
        equations = systems[0].equations
        discrete = frozenset.intersection(*(system.discrete for system in systems))
        condition = None if until is None else self._condition(until)
        has_tables, huge = bool(systems[0].parameters.tables), any(each.starts_huge for each in systems)
        form = Form(
            equations, discrete, has_tables, condition, logs=logs, reset=self._reset, starts_huge=huge
        )
        return cached(equations.cache, form, lambda: form)  # The earlier one has its properties worked out.

    def _swept(self, table: pd.DataFrame) -> list[System]:
        columns = [table[name].tolist() for name in table.columns]
        systems = []
        for row, values in enumerate(zip(*columns, strict=True)):
            try:
                systems.append(
                    self.with_params(**dict(zip(map(str, table.columns), values, strict=True)))._system
                )
            except ModelError as error:
                raise ModelError(f"In row {row} of the sweep: {error}") from None
            if systems[-1].equations is not self._system.equations:
                raise ModelError(
                    f"In row {row} of the sweep, a parameter has another shape than in the model."
                )
        return systems


def _refining(run: Callable[[Plan, int], xr.Dataset], planned: Plan, disk: Store | None) -> xr.Dataset:
    """One path in a million can reach where the pilot's step is unstable, or overshoots. Then start again."""
    refinements = disk.refinements if disk else 0
    for _ in range(refinements):
        planned = planned.refined()
    while True:
        try:
            return run(planned, refinements)
        except PathError as error:
            curable = error.unstable or (error.kind == "step" and not refinements)
            if not (planned.automatic and curable) or refinements == _MOST_REFINEMENTS:
                raise
        planned, refinements = planned.refined(), refinements + 1
        if disk:
            disk.discard()


def _require_free(form: Form, dimension: str | None, keep: str) -> None:
    if keep != "summary" and dimension in (*form.equations.variables, *form.equations.lets):
        raise ModelError(
            f"The name {dimension!r} is needed for a dimension of this result. Rename the model's own."
        )


def _table(sweep: Any) -> pd.DataFrame:
    try:
        table = pd.DataFrame(sweep)
    except (TypeError, ValueError):
        table = pd.DataFrame()
    if table.empty or table.columns.has_duplicates:
        raise ValueError(
            "sweep must be a DataFrame, or a dict of equal lists, with one column for each parameter."
        )
    return table


def _rows(form: Form) -> dict[str, tuple[str, int]]:
    """Where each result is in a kernel's outputs, in the order of the user's description."""
    places = {name: ("reals", row) for row, name in enumerate(form.reals)}
    places |= {name: ("counts", row) for row, name in enumerate(form.counts)}
    if form.until is not None and "stop_time" in places:
        raise ModelError("With until, the name 'stop_time' is needed for the result. Rename the model's own.")
    return {name: places[name] for name in (*form.equations.variables, *form.equations.lets)}


def _source(
    ensemble: Ensemble, runner: Runner, times: np.ndarray, table: pd.DataFrame | None, attrs: dict[str, Any]
) -> Source:
    rows, stops = _rows(ensemble.form), ensemble.form.until is not None

    def blocks(block: int, skipped: int) -> Generator[Arrays, None, None]:
        for outputs in ensemble.blocks(runner, block, skipped):
            variables = {name: outputs[output][:, row] for name, (output, row) in rows.items()}
            yield variables | ({"stop_time": outputs["stop_times"]} if stops else {})

    dtypes = {name: ensemble.layout[output][1] for name, (output, _) in rows.items()}
    return Source(
        xr.Dataset({}, _coordinates(times, table, rows), attrs), dtypes, stops, ensemble.inputs, blocks
    )


def _paths(ensemble: Ensemble, runner: Runner) -> Variables:
    rows, shape = _rows(ensemble.form), (len(ensemble.runs), ensemble.paths)
    outputs = {
        name: array.reshape(*shape, *array.shape[1:]) for name, array in ensemble.record(runner).items()
    }
    variables: Variables = {
        name: (("set", "path", "time"), outputs[output][:, :, row]) for name, (output, row) in rows.items()
    }
    if "stop_times" in outputs:
        variables["stop_time"] = (("set", "path"), outputs["stop_times"])
    return variables


def _summary(ensemble: Ensemble, runner: Runner) -> Variables:
    rows, summaries = _rows(ensemble.form), ensemble.summarise(runner)
    found = {}
    for output in {output for output, _ in rows.values()}:
        _, means, squares = zip(*(each.moments[output] for each in summaries), strict=True)
        found[output] = Moments(ensemble.paths, np.array(means), np.array(squares)).statistics()
    variables: Variables = {
        f"{name}_{statistic}": (("set", "time"), values[:, row])
        for name, (output, row) in rows.items()
        for statistic, values in found[output].items()
    }
    if ensemble.form.until is not None:
        stops = [each.moments["stop_times"].statistics() for each in summaries]
        variables["stopped"] = (
            ("set", "time"),
            np.array([each.stopped for each in summaries]) / ensemble.paths,
        )
        variables |= {
            f"stop_time_{name}": (("set",), np.array([each[name] for each in stops])) for name in stops[0]
        }
    return variables


def _events(ensemble: Ensemble, runner: Runner) -> Variables:
    form = ensemble.form
    if len(ensemble.runs) > 1 or not form.equations.jumps or "jump" in form.logged:
        raise ValueError(
            "keep='events' needs a model with jumps and no variable named 'jump', and takes no sweep."
        )
    return {name: (("set", "event"), values[None]) for name, values in ensemble.log(runner).items()}


_KEEPERS: Mapping[str, Callable[[Ensemble, Runner], Variables]] = {
    "paths": _paths,
    "summary": _summary,
    "events": _events,
}


def _coordinates(
    times: np.ndarray | None, table: pd.DataFrame | None, taken: Collection[str]
) -> dict[str, Any]:
    coordinates: dict[str, Any] = {} if times is None else {"time": times}
    if table is not None:
        coordinates["set"] = np.asarray(table.index) if table.index.nlevels == 1 else np.arange(len(table))
        plain = (name for name in table.columns if name not in taken and table[name].dtype != object)
        coordinates |= {name: ("set", table[name].to_numpy(copy=True)) for name in plain}
    return coordinates


def _dataset(
    variables: Variables, times: np.ndarray | None, table: pd.DataFrame | None, attrs: dict[str, Any]
) -> xr.Dataset:
    if table is None:
        variables = {name: (dims[1:], values[0]) for name, (dims, values) in variables.items()}
    return dataset(variables, _coordinates(times, table, variables), attrs)
