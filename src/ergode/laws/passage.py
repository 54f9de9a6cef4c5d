"""Whether, when and through which exit a process first arrives: the choice of a method."""

import contextlib
from dataclasses import replace

import numpy as np

from ergode.laws.balance import SlowMixingError
from ergode.laws.landmarks import landmarks_of
from ergode.laws.long_waits import with_long_waits
from ergode.laws.model import Model
from ergode.laws.outcomes import TooLargeError
from ergode.laws.passage_figures import Passage
from ergode.laws.passage_problem import Problem
from ergode.laws.periods import Cycle, smooth_period_of
from ergode.laws.refusals import require_supported
from ergode.laws.request import Request


def first_passage(request: Request, times: np.ndarray) -> Passage:
    model = request.model
    if model.lattices:
        try:
            return _on_lattices(request, times)
        except TooLargeError:  # So many points are as good as a continuum.
            on_cells = Model(model.system, [*model.kept], model.exits)
            require_supported(on_cells)
            return first_passage(replace(request, model=on_cells), times)
    return _solved(request, times)


def _on_lattices(request: Request, times: np.ndarray) -> Passage:
    landmarks = landmarks_of(request.model, None)
    for name, lattice in request.model.lattices.items():
        lattice.snapped(landmarks.thresholds(name, request.model.exits))
        lattice.snapped(np.array([landmarks.centre[name]]))
    return _solved(request, times)


def _solved(request: Request, times: np.ndarray) -> Passage:
    passage = _by_best_scheme(request, times)
    return passage if request.model.is_autonomous else with_long_waits(request, passage)


def _by_best_scheme(request: Request, times: np.ndarray) -> Passage:
    model = request.model
    if not model.is_autonomous and model.noisy in ([], [True]) and (period := smooth_period_of(model)):
        with contextlib.suppress(SlowMixingError):
            return Problem(request, times, False, Cycle(period, request.tolerance)).answer()
    # Without noise the positive scheme is only of first order, so it is kept for where nothing else will do.
    is_smoothed = len(model.spatial) > 1 or any(jump.is_random for jump in model.jumps)
    # It also lengthens the short jumps of a diffusion.
    if (is_smoothed and not all(model.noisy)) or (model.noisy == [True] and model.is_dense):
        try:
            return Problem(request, times, signed=True).answer()
        except SlowMixingError:
            if len(model.spatial) > 1:
                raise
    return Problem(request, times, signed=False).answer()
