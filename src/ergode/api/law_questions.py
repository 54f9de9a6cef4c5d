"""The work behind `evolve`, `stationary`, `first_passage` and `check`, in continuous or discrete time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from ergode.api import law_check, law_exits, law_inputs, law_labels
from ergode.checks import positive_number
from ergode.engine.blas import one_blas_thread
from ergode.engine.expression import Expression
from ergode.errors import warn
from ergode.formulas.scope import Term
from ergode.formulas.system import System
from ergode.laws import discrete_passage, evolution, passage, stationary
from ergode.laws.discrete import DiscreteModel
from ergode.laws.discrete_steps import Steps
from ergode.laws.frames import following
from ergode.laws.lattices import keeps_to_points
from ergode.laws.law import Law
from ergode.laws.marching import March
from ergode.laws.model import Model
from ergode.laws.refusals import require_supported
from ergode.laws.request import Request
from ergode.laws.targets import with_bands_filled
from ergode.paths.kernels import cached

_NOTABLE_ERROR = 1e-5


@dataclass(frozen=True)
class Questions:
    """`simulate` samples the process, and `started` gives the same for other starts."""

    system: System
    is_stepwise: bool
    simulate: Callable[..., xr.Dataset]
    started: Callable[[dict[str, Any]], Callable[..., xr.Dataset]]
    grid: Any
    tolerance: Any

    def evolve(self, times: np.ndarray, variables: Any, start: Any, since: float) -> xr.DataArray:
        if not 0 <= since <= times[0]:
            raise ValueError(f"since must lie from 0 to the first time, {times[0]:g}, not at {since!r}.")
        request = replace(self._request(variables, start), since=float(since))
        return law_labels.labelled(_evolved(request, times), request, times)

    def stationary(self, variables: Any) -> xr.DataArray:
        request = self._request(variables)
        if isinstance(request.model, DiscreteModel) and request.model.is_autonomous and not self.grid:
            request.model.refuse_free_counts()
        with one_blas_thread():
            law = stationary.stationary(request)
        _warn_of(law.error, law.lost, request)
        return law_labels.labelled(law, request, None)

    def first_passage(
        self, until: Any, condition: Callable[[Any], Term], times: np.ndarray | None, start: Any
    ) -> xr.Dataset:
        exits = law_exits.read(until, condition)
        request = self._request(None, start, list(exits.values()), until)
        if not isinstance(until, Mapping) and (halves := law_exits.sides(request.model, request.start)):
            exits, request = halves, replace(request, model=request.model.with_exits(list(halves.values())))
        solve = discrete_passage.first_passage if self.is_stepwise else passage.first_passage
        with one_blas_thread():
            found = solve(request, np.empty(0) if times is None else times.astype(float))
        if np.isnan(found.mean):
            warn(
                "The passage lasts too long to follow to its end, so the mean is NaN, and the estimated "
                f"error of the probability is {found.error:.2g}. Use simulate with until."
            )
        _warn_of(0.0 if np.isnan(found.mean) else found.error, found.lost if self.grid else 0.0, request)
        return law_labels.labelled_passage(found, list(exits), times, request)

    def check(self, times: np.ndarray, sample: Callable[[], xr.Dataset]) -> xr.Dataset:
        names, laws = self.system.equations.names, {}
        counts = [name for name in names if name in self.system.discrete]
        for group in filter(None, [counts, *([name] for name in names if name not in counts)]):
            request = self._request(group)
            law = _evolved(request, times)
            for name in group:
                marginal = law.reduced(law.edges, [name] if name in counts else [])
                laws[name] = law_labels.labelled(marginal, replace(request, variables=[name]), times)
        return law_check.compare([laws[name] for name in names], sample())

    def _model(self, wanted: Sequence[str], exits: Sequence[Expression] = ()) -> Model:
        """As if in continuous time. One with exits is not kept, as it remembers the points that it meets."""
        if exits:
            return Model(self.system, wanted, exits)
        return cached(self.system.cache, ("equation", *wanted), lambda: Model(self.system, wanted))

    def _request(
        self, variables: Any, start: Any = None, exits: Sequence[Expression] = (), until: Any = None
    ) -> Request:
        whole = self._model(self.system.equations.names)
        cells, limits = law_inputs.read_grid(self.grid, whole)
        if exits and start is None and not self.is_stepwise:  # A lattice is followed exactly, without cells.
            cells = {name: each for name, each in cells.items() if not keeps_to_points(self.system, name)}
        names = [] if exits else law_inputs.read_variables(variables, whole)
        model = self._model([*names, *cells, *limits] if start is None else whole.equations.names, exits)
        if self.is_stepwise:
            model = DiscreteModel(self.system, model.kept, exits)
        require_supported(model)
        law = None if start is None else law_inputs.read_start(start, model)
        tolerance = None if self.tolerance is None else positive_number(self.tolerance, "tolerance")
        scout = functools.partial(self._scout, model, until, law)
        if exits and start is None:
            model = with_bands_filled(model)
        if exits and not self.grid:
            model = following(model)
        march = Steps if self.is_stepwise else March
        return Request(model, names, scout, cells, limits, tolerance, law, march=march)

    def _scout(self, model: Model, until: Any, start: Law | None, times: np.ndarray) -> dict[str, np.ndarray]:
        simulate = self.simulate if start is None else self.started(law_inputs.starts_near(model, start))
        return law_inputs.scout(simulate, model, until, times)


def _evolved(request: Request, times: np.ndarray) -> Law:
    with one_blas_thread():
        law = evolution.evolve(request, times.astype(float))
    _warn_of(law.error, law.lost, request)
    return law


def _warn_of(error: float, lost: float, request: Request) -> None:
    allowed = request.given_tolerance or max(request.tolerance, _NOTABLE_ERROR)
    if lost > allowed and (request.grid or request.limits):
        warn(
            f"A probability of {lost:.3g} leaves the given grid, and is missing from the result. "
            "Widen the grid, or leave it out to have one chosen."
        )
    elif not error <= 2 * allowed:
        warn(
            f"The estimated error is {error:.2g}, above the tolerance of {allowed:g}, and a better answer "
            "would cost too much. Ask for fewer variables or later times, raise tolerance, or use simulate."
        )
