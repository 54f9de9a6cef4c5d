"""Synthetic data: the hidden model simulates itself, and observations are drawn from its paths."""

import contextlib
import copy
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

import ergode
from ergode.api.state_space_rows import unseen_rows
from ergode.api.state_space_solvers import apart
from ergode.api.store import Extended, Source
from ergode.checks import whole_number
from ergode.engine.generator import Seed
from ergode.engine.runner import Arrays, Runner, require_memory

if TYPE_CHECKING:
    from ergode.api.state_space import StateSpace


class Observer:
    def __init__(self, space: "StateSpace", times: Any, covariates: Any, threads: int | None) -> None:
        self._space, self._observations, self._times = space, space._observations, space.hidden._times(times)
        self._rows = unseen_rows(self._observations, np.asarray(self._times, float), covariates)
        self._runner = Runner(threads, progress=False)
        self._dtypes = {
            name: np.int64 if self._observations.is_whole(name) else np.float64 for name in space.observed
        }
        space._parameters.knots(0.0, float(self._rows.times[-1]))

    def simulate(self, paths: int, rng: Seed, store: Any, **options: Any) -> xr.Dataset:
        hidden = self._space.hidden
        if self._space.reset:
            vars(hidden := copy.copy(hidden))["_reset"] = self._space.reset
        if store is not None:
            return hidden.simulate(self._times, paths, rng, store=Extended(store, self._source), **options)
        values = whole_number(paths, "paths") * len(self._rows) * (len(self._dtypes) + 1)
        require_memory(8.0 * values, "Use store=, fewer paths or fewer times.")
        found = hidden.simulate(self._times, paths, rng, **options)
        states = {str(name): each.values for name, each in found.variables.items() if each.ndim == 2}
        variables = {
            name: (("path", "time"), each)
            for name, each in self._seen(states, 0, found.attrs["seed"]).items()
        }
        return xr.Dataset(variables | self._covariates(), found.coords, self._attrs(found))

    def _covariates(self) -> dict[str, Any]:
        return {name: ("time", self._rows.columns[name]) for name in self._observations.covariates}

    def _attrs(self, found: xr.Dataset) -> dict[str, Any]:
        return {**found.attrs, "version": ergode.__version__}

    def _joined(self, hidden: Mapping[str, Any], observed: Mapping[str, Any]) -> dict[str, Any]:
        return dict(
            zip(apart(list(hidden), list(observed)), [*hidden.values(), *observed.values()], strict=True)
        )

    def _seen(self, states: Arrays, first: int, seed: int) -> dict[str, np.ndarray]:
        """A block of paths, from number `first` on, with its observations."""
        places = np.arange(len(self._rows)), first + np.arange(len(next(iter(states.values()))))[:, None]
        drawn = self._observations.draw(
            self._space._parameters, self._rows, states, places, seed, self._runner
        )
        if self._space._is_chain:
            states = {"state": states["state"].astype(np.int64)}
        return self._joined(
            states, {name: drawn[name].astype(dtype, copy=False) for name, dtype in self._dtypes.items()}
        )

    def _source(self, hidden: Source) -> Source:
        parameters, seed = self._space._parameters, hidden.labels.attrs["seed"]

        def inputs(block: int) -> tuple[Any, list[Mapping[str, Any]]]:
            program, arguments = hidden.inputs(block)
            drawing = self._observations.drawing(parameters).program
            return (*program, *drawing), [*arguments, parameters.buffers, self._rows.buffers]

        def blocks(block: int, skipped: int) -> Generator[Arrays, None, None]:
            with contextlib.closing(hidden.blocks(block, skipped)) as found:
                for number, states in enumerate(found, start=skipped):
                    yield self._seen(states, number * block, seed)

        labels = hidden.labels.assign(self._covariates()).assign_attrs(self._attrs(hidden.labels))
        dtypes = self._joined({"state": np.int64} if self._space._is_chain else hidden.dtypes, self._dtypes)
        return replace(hidden, labels=labels, dtypes=dtypes, inputs=inputs, blocks=blocks)
