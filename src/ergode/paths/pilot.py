"""Choose the scheme and the step from small trial runs, so that bias stays under sampling error.

Steps are halved until two coupled runs no longer differ beyond doubt by more than the tolerance. What a
difference could still hide in the trial's own noise is then removed by extrapolation, at the scheme's order.
The trials have a seed of their own, so the choice does not depend on `rng`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ergode.engine import graph
from ergode.engine.runner import Runner
from ergode.formulas import timing
from ergode.formulas.system import System
from ergode.paths import bias
from ergode.paths.ensemble import Ensemble, Run
from ergode.paths.faults import PathError
from ergode.paths.form import Form
from ergode.paths.methods import METHODS, has_kinks
from ergode.paths.schedule import Schedule

FEWEST_PATHS_ASSUMED = 10_000

_SEED = 0x9E3779B97F4A7C15
_MOST_TIME_SCALES = 40
_MOST_TRIAL_VALUES = 2**21
_STEPS_OF_A_CHEAP_TRIAL = 2_000_000
_MOST_STEPS = 2**27
# A fault after this many steps is the model's own: an unstable scheme overflows much sooner.
_STEPS_TO_A_REAL_FAULT = 20_000
_STEPS_SUGGESTING_STIFFNESS = 2048
_LARGEST_MODEL_FOR_WEAK2 = 6000
_COSTS = {"implicit": 6.0, "trapezoidal": 6.0}


@dataclass(frozen=True)
class Choice:
    """Between each two edges, steps are at most the limit. `settled` is false if the bias never got small."""

    method: str
    edges: np.ndarray
    limits: np.ndarray
    settled: bool = True

    def limits_on(self, edges: np.ndarray) -> np.ndarray:
        """The tightest limit within each of some other segments."""
        if len(self.limits) == 1:
            return np.full(len(edges) - 1, self.limits[0])
        grid = np.union1d(self.edges, edges)
        limits = self.limits[np.clip(np.searchsorted(self.edges, grid, "right") - 1, 0, len(self.limits) - 1)]
        return np.minimum.reduceat(limits[: max(len(grid) - 1, 1)], np.searchsorted(grid, edges[:-1]))

    @property
    def cost(self) -> float:
        return float((np.diff(self.edges) / self.limits).sum()) * _COSTS.get(self.method, 1.0)


def tightest(choices: Sequence[Choice]) -> Choice:
    """One choice that satisfies them all: a single step size, unless that would waste most of the work."""
    edges = np.unique(np.concatenate([choice.edges for choice in choices]))
    limits = np.min([choice.limits_on(edges) for choice in choices], axis=0)
    graded = Choice(choices[0].method, edges, limits, all(choice.settled for choice in choices))
    even = Choice(graded.method, edges[[0, -1]], limits.min(keepdims=True), graded.settled)
    return even if even.cost <= 3 * graded.cost else graded


def _trial_schedule(system: System, times: np.ndarray, breaks: np.ndarray) -> Schedule:
    """A few of the output times, early ones too, and others wherever they leave a long gap."""
    positive = times[times > 0]
    scales = min(math.ceil(math.log(positive[-1] / positive[0], 2.5)), _MOST_TIME_SCALES)
    spots = np.append(np.geomspace(positive[0], positive[-1], scales + 1), positive[-1] * np.arange(1, 5) / 4)
    checkpoints = np.union1d(positive[np.searchsorted(positive, spots * (1 - 1e-12))], [0.0])
    stops = np.union1d(checkpoints, breaks)
    pieces = np.ceil(np.diff(stops) / (times[-1] / 4.5))
    between = [
        np.linspace(stops[at], stops[at + 1], int(pieces[at]) + 1)[1:-1] for at in np.flatnonzero(pieces > 1)
    ]
    return Schedule(system, np.unique(np.concatenate([checkpoints, *between])), breaks)


def _may_stall(form: Form) -> bool:
    """Where a drift flips with no noise to blur it, a path can stall at one point for a step and its half.

    The trials then start finer, and compare steps that are no multiples of each other.
    """
    equations = form.equations
    bare = [drift for name, drift in equations.drift.items() if name not in equations.noise.factors]
    return has_kinks(equations, bare)


class _Search:
    """The search for one scheme's step. `steps` are those of the coarse run, in each segment."""

    def __init__(self, form: Form, method: str, run: Run, paths: int, runner: Runner) -> None:
        order = METHODS[method].order
        assert run.steps is not None and order is not None
        self.form, self.method, self.system, self.schedule, self.steps = (
            form,
            method,
            run.system,
            run.schedule,
            run.steps,
        )
        self.paths, self.runner, self.order = paths, runner, order(form)
        self.choice: Choice | None = None
        self.error: PathError | None = None
        self.stiff = False
        self._boost, self._may_stall = 1, _may_stall(form)

    @property
    def cost(self) -> float:
        return self.choice.cost if self.choice else 2 * self.steps.sum() * _COSTS.get(self.method, 1.0)

    def _trial_paths(self) -> int:
        if not self.system.is_random:
            return 1
        cheap = min(512, _STEPS_OF_A_CHEAP_TRIAL / (self.steps.sum() * len(self.form.cells)))
        room = _MOST_TRIAL_VALUES / (
            len(self.schedule.times) * (len(self.form.reals) + len(self.form.counts))
        )
        return int(max(min(max(cheap, self.paths / 128) * self._boost, room), 32))

    def _finer(self) -> np.ndarray:
        return 2 * self.steps + (self.steps > 0) * self._may_stall

    def _observe(self, coarse: bool) -> np.ndarray:
        run = Run(self.system, self.schedule, self.steps if coarse else self._finer())
        rows = Ensemble(self.form, self.method, [run], self._trial_paths(), _SEED, coarse=coarse).record(
            self.runner
        )
        parts = [rows["reals"], rows["counts"]]
        if "stop_times" in rows:
            stop_times, times = rows["stop_times"][:, None, None], self.schedule.times
            parts += [np.fmin(stop_times, times), stop_times <= times]
        return np.concatenate(parts, axis=1, dtype=float)

    def advance(self) -> None:
        """Try one step size, and either settle or refine."""
        try:
            coarse, fine = self._observe(True), self._observe(False)
        except PathError as error:
            self._retreat(error)
            return
        self.error, flowing = None, [self.form.reals.index(name) for name in self.form.equations.flowing]
        with np.errstate(all="ignore"):
            found = bias.estimate(coarse, fine, max(self.paths, FEWEST_PATHS_ASSUMED))
            wild = bias.is_wild(coarse[:, flowing], fine[:, flowing]) or not np.isfinite(found.most).all()
        if self.steps.sum() > _MOST_STEPS:
            self._settle(np.ones_like(self.steps), settled=False)
        elif wild:
            self._retreat(None)
        else:
            self._judge(found)

    def _retreat(self, error: PathError | None) -> None:
        self.error, total = error, self.steps.sum()
        self.stiff = total >= _STEPS_SUGGESTING_STIFFNESS and (error is None or error.unstable)
        if error is not None:
            reached = np.interp(error.time, self.schedule.edges, np.append(0, np.cumsum(self.steps)))
            if reached > _STEPS_TO_A_REAL_FAULT or total > 2.0**38 or not self.form.equations.flowing:
                self.steps = np.full_like(self.steps, np.inf)
        self.steps = self.steps * 4

    def _factors(self, ratios: np.ndarray) -> np.ndarray:
        """For each segment, how much finer it must be for every later checkpoint."""
        needed = np.maximum.accumulate(ratios[::-1])[::-1] ** (1 / self.order)
        return needed[np.searchsorted(self.schedule.times, self.schedule.stops)]

    def _judge(self, found: bias.Bias) -> None:
        if found.least.max() > 1:
            factors = self._factors(found.least)
            self.steps = self.steps * np.where(factors > 1, np.where(factors > 6, 4, 2), 1)
            return
        factors, trial = np.maximum(self._factors(found.most), 0.5), self._trial_paths()
        self._boost *= 4
        # A larger trial has less noise to allow for, and may save more than it costs.
        if factors.max() > 3 and trial < self._trial_paths() < self.paths * factors.max() / 40:
            return
        self._settle(factors, settled=True)

    def _settle(self, factors: np.ndarray, settled: bool) -> None:
        used = self.schedule.lengths > 0
        limits = self.schedule.lengths[used] / np.ceil(2 * self.steps * factors)[used]
        self.choice = Choice(self.method, np.append(0.0, self.schedule.stops[used]), limits, settled)


def _first_method(form: Form) -> str:
    equations = form.equations
    size = sum(1 for _ in graph.walk(equations.dynamics)) + 40 * sum(
        map(len, equations.noise.feedback.values())
    )
    return "weak2" if size <= _LARGEST_MODEL_FOR_WEAK2 else "euler"


def choose(
    form: Form, system: System, times: np.ndarray, paths: int, method: str | None, runner: Runner
) -> Choice:
    """The cheapest scheme that is accurate enough, or the step for the given one."""
    end = float(times[-1])
    breaks = timing.break_times(system, 0.0, end, form.watched)
    schedule = _trial_schedule(system, times, breaks)
    longest = min(timing.resolving_step(system, breaks, end), end / 1024 if _may_stall(form) else end)
    first = Run(system, schedule, schedule.steps_within(longest))
    searches = [_Search(form, method or _first_method(form), first, paths, runner)]
    while True:
        # Always the one that is cheapest so far, so that a hopeless scheme costs no more than the best.
        search = min(searches, key=lambda each: each.cost)
        if search.choice is not None:
            return search.choice
        if search.cost == math.inf:
            assert searches[0].error is not None
            raise searches[0].error
        search.advance()
        if method is None and len(searches) == 1 and search.stiff:
            searches += [_Search(form, other, first, paths, runner) for other in _COSTS]
