"""A second look at a passage that depends on time, for the few paths that a well holds up for very long.

They may be too few for steps in time to notice, or too slow to be told from paths that never arrive.
"""

import contextlib
from dataclasses import replace

import numpy as np

from ergode.laws.arrival import Arrival
from ergode.laws.clocks import Clock
from ergode.laws.domain import PILOT_LEVEL
from ergode.laws.generator import Generator
from ergode.laws.horizons import horizons_of
from ergode.laws.joint_wells import spatial_wells
from ergode.laws.landmarks import Landmarks, landmarks_of
from ergode.laws.mean_drift import is_linear
from ergode.laws.outcomes import TooLargeError
from ergode.laws.passage_figures import Passage
from ergode.laws.passage_problem import Problem
from ergode.laws.periods import period_of
from ergode.laws.request import Request
from ergode.laws.space import Scheme
from ergode.laws.starts import Held

_LATE, _ROUGHNESS, _FEW_STATES = 1e9, 10, 1500


def with_long_waits(request: Request, passage: Passage) -> Passage:
    """The same passage, unless a random clock shows that its chances or its mean are wrong."""
    model = request.model
    # With a residual, the last stretch was solved at once, and what waits there can never leave.
    is_open = not passage.residual if passage.waiting else passage.mean < np.inf
    if not (all(model.noisy) and is_open):
        return passage
    # The passage has been solved, so any fault lies at times that were tried only to be sure.
    with contextlib.suppress(ValueError):
        landmarks = _late_landmarks(request)
        if passage.waiting or _may_linger(request, landmarks, passage):
            # In several variables the clock soon costs far more than the passage did.
            is_long_shot = is_linear(model) and len(model.kept) > 1 and not passage.waiting
            problem = _ClockedProblem(request, landmarks, _FEW_STATES if is_long_shot else np.inf)
            rough = problem.rough_arrival()
            if _is_suspect(rough, passage) and _refutes(clocked := problem.answer(), passage):
                return replace(clocked, survival=passage.survival, densities=passage.densities)
    return passage


def _late_landmarks(request: Request) -> Landmarks:
    """For the formulas as they are in the end, or else at the start, whichever make more wells."""
    model, early = request.model, landmarks_of(request.model, request.start)
    if period_of(model) or any(each.kind == "linear" for each in model.system.parameters.tables.values()):
        return early
    late = Landmarks(model, request.start, model.system.values(_LATE * early.timescale(np.max)))
    return max(early, late, key=lambda each: len(spatial_wells(request, each)))


def _may_linger(request: Request, landmarks: Landmarks, passage: Passage) -> bool:
    """A linear drift has one well at most.

    A period keeps every path in it equally far from the exits, and a residual shows that it has been weighed.
    """
    model = request.model
    if is_linear(model) and (passage.residual or period_of(model)):
        return False
    return bool(model.counted) or len(spatial_wells(request, landmarks)) > 0


def _is_suspect(rough: Arrival, passage: Passage) -> bool:
    """Whether the clock shows waits that the passage has missed. Those in a dead end are no news."""
    if passage.waiting:
        return not (rough.trapped and rough.residual <= _ROUGHNESS * passage.conditional_mean)
    return rough.lingers and rough.residual > _ROUGHNESS * passage.residual


def _refutes(clocked: Passage, passage: Passage) -> bool:
    allowed = 3 * clocked.error + passage.error
    if not passage.mean < np.inf:
        is_likelier = clocked.probability > passage.probability + allowed
        return clocked.error < 1 and (clocked.mean < np.inf or is_likelier)
    return bool(abs(np.log(clocked.conditional_mean / passage.conditional_mean)) > allowed)


class _ClockedProblem(Problem):
    """Its answer has no curves. The rough arrival raises TooLargeError if it needs over `most_states`."""

    def __init__(self, request: Request, landmarks: Landmarks, most_states: float) -> None:
        super().__init__(request, np.empty(0), signed=False, landmarks=landmarks)
        self._level = PILOT_LEVEL if self._domain.dimensions == 1 else self._domain.levels[0]
        horizons = horizons_of(landmarks_of(self._model, request.start), self._times)
        self._clock, self._is_rough = Clock(self._model, horizons, max(request.tolerance, 1e-5)), True
        self._probes, self._most_states = self._clock.probes, most_states

    @property
    def _is_marched(self) -> bool:
        return False

    def rough_arrival(self) -> Arrival:
        self._find_ends()
        return self._arrive(self._domain.axes(self._level), self._level)[1]

    def answer(self) -> Passage:
        self._is_rough = False
        return self._refined()

    def _solution(self, held: Held, scheme: Scheme) -> tuple[Generator, Arrival]:
        if self._is_rough and held.space.size > self._most_states:
            raise TooLargeError
        generator = Generator(held.space, scheme, self._probes, is_lasting=True)
        arrive = self._clock.rough_arrival if self._is_rough else self._clock.arrival
        return generator, arrive(self._solve, generator, held)
