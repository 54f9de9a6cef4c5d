"""Settle a simulation's method and steps, from what the user fixed and what the pilot finds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ergode.checks import positive_number
from ergode.engine.runner import Runner
from ergode.errors import warn
from ergode.formulas import timing
from ergode.formulas.system import System
from ergode.paths import methods, pilot, transitions
from ergode.paths.choice import Choice, tightest
from ergode.paths.ensemble import Run
from ergode.paths.form import Form
from ergode.paths.kernels import cached
from ergode.paths.schedule import Schedule
from ergode.paths.search import FEWEST_PATHS_ASSUMED
from ergode.paths.trials import sensitivities

_SETS_TRIED, _SETS_SCREENED_IN, _TIMES_SCREENED = 24, 3, 6
_FEW_PATHS, _AMPLE_STEPS = 2048, 47
# A few paths do not pay for a large trial, and a small one on chaos shows nothing but its noise. So does one
# beside a root's wall, where runs are loosely coupled and steps are dear: levels find their own bias there.
_MOST_DOUBT_FOR_FEW_PATHS, _MOST_DOUBT_FOR_LEVELS_OF_ROOTS = 12.0, 1.0


@dataclass(frozen=True)
class Plan:
    """`automatic` says that the steps are the pilot's choice, and may be refined if they prove unstable."""

    method: str
    runs: Sequence[Run]
    dt: float | None = None
    automatic: bool = False
    extra_steps: float = 0.0

    @property
    def settings(self) -> dict[str, Any]:
        steps = self.runs[0].steps
        if steps is None:
            return {"method": self.method}
        return {"method": self.method, "dt": self.dt, "steps": int(steps.sum() + self.extra_steps)}

    def refined(self) -> "Plan":
        """With steps a quarter as long, which adapt along each path even if they did not."""
        runs = [
            replace(run, steps=4 * run.steps, adaptation=run.adaptation or 1 / max(run.steps.sum(), 1))
            if run.steps is not None
            else run
            for run in self.runs
        ]
        return replace(self, runs=runs, dt=self.dt and self.dt / 4, extra_steps=4 * self.extra_steps)


def plan(
    form: Form,
    systems: Sequence[System],
    times: np.ndarray,
    paths: int,
    dt: Any,
    method: str | None,
    runner: Runner,
    ample: bool = False,
    for_levels: bool = False,
) -> Plan:
    """With `ample`, the runs are used just as they are. Their schedules may then gain marks, errors are
    controlled under a `dt` too, and few paths take spare steps where that saves the pilot more than it costs.
    With `for_levels`, the steps are only a start for a multilevel estimate, which bounds its own bias.
    """
    dt = None if dt is None else positive_number(dt, "dt")
    request = (form, method, dt is not None)
    method = cached(form.equations.cache, request, lambda: methods.resolve(*request))
    if method == "exact" and request[1] is None and not transitions.suits(form, systems):
        method = None
    schedules = _schedules(form, systems, times)
    if method is not None and methods.METHODS[method].order is None:
        own = methods.METHODS[method].arguments(paths, dt)
        return Plan(method, [Run(*pair, arguments=own) for pair in zip(systems, schedules, strict=True)])
    if times[-1] == 0 or (dt is not None and not (ample and method in methods.CONTROLLED)):
        choice = Choice(method or "euler", np.array([0.0, times[-1]]), np.array([dt or 1.0]))
    elif dt is not None:
        # The dt that such a run reports is far too long for equal steps, and users do pass it back.
        choice = _piloted(form, systems, times, _request(form, method, 1, ample, for_levels), runner)
        choice = replace(choice, limits=np.minimum(choice.limits, dt))
    else:
        choice = _piloted(form, systems, times, _request(form, method, paths, ample, for_levels), runner)
    if ample:
        schedules = _marked(form, systems, schedules, choice)
    return Plan(choice.method, *_runs(systems, schedules, choice), dt is None, choice.extra)


def _runs(systems: Sequence[System], schedules: list[Schedule], choice: Choice) -> tuple[list[Run], float]:
    """The runs, and their longest step."""
    limits = {each: choice.limits_on(each.edges) for each in dict.fromkeys(schedules)}
    steps = {each: each.steps_within(limit) for each, limit in limits.items()}
    runs = [
        Run(system, each, steps[each], adaptation=choice.density and choice.density / steps[each].sum())
        for system, each in zip(systems, schedules, strict=True)
    ]
    return runs, max(float(limit.max()) for limit in limits.values())


def _marked(
    form: Form, systems: Sequence[System], schedules: list[Schedule], choice: Choice
) -> list[Schedule]:
    """Let steps grow between outputs that are far apart, and controlled ones pass those that are close."""
    first, passing = schedules[0], choice.method in methods.CONTROLLED
    if passing:
        pays = choice.density > 0 and 2 * len(first.times) > choice.cost
        pays = pays and methods.interpolates(form, choice.method)
    else:
        pays = len(choice.limits) > 1 and first.steps_within(choice.limits_on(first.edges)).mean() >= 2
    if not pays:
        return schedules
    marked = {
        each: Schedule(system, each.times, each.breaks, marks=choice.edges[1:-1], passing=passing)
        for each, system in dict(zip(schedules, systems, strict=True)).items()
    }
    return [marked[each] for each in schedules]


def _schedules(form: Form, systems: Sequence[System], times: np.ndarray) -> list[Schedule]:
    if form.has_breaks:
        return [_with_breaks(form, system, times) for system in systems]
    return [Schedule(systems[0], times, np.empty(0))] * len(systems)


def _with_breaks(form: Form, system: System, times: np.ndarray) -> Schedule:
    end = float(times[-1])
    breaks = cached(system.cache, (form, end), lambda: timing.break_times(system, 0.0, end, form.watched))
    return Schedule(system, times, breaks)


def _request(form: Form, method: str | None, paths: int, ample: bool, for_levels: bool) -> pilot.Request:
    if paths > _FEW_PATHS:
        return pilot.Request(method, max(paths, FEWEST_PATHS_ASSUMED), 1)
    # Runs of few paths all share one choice.
    cheap = ample and form.tier == "lanes"
    doubt = _MOST_DOUBT_FOR_LEVELS_OF_ROOTS if for_levels and form.roots else _MOST_DOUBT_FOR_FEW_PATHS
    return pilot.Request(method, 0, max(_AMPLE_STEPS // len(form.cells), 1) if cheap else 1, doubt)


def _piloted(
    form: Form, systems: Sequence[System], times: np.ndarray, request: pilot.Request, runner: Runner
) -> Choice:
    form, quiet = replace(form, logs=False) if form.logs else form, Runner(runner.threads, progress=False)

    def choose(system: System, method: str | None) -> Choice:
        own = request._replace(method=method)
        return cached(
            system.cache,
            (form, own, hash(times.tobytes())),
            lambda: tightest([pilot.choose(form, system, times, own, quiet)]),
        )

    tried = _telling_sets(systems)
    found = [choose(system, request.method) for system in tried]
    # An implicit scheme costs an easy row a few times more. An explicit one may cost a stiff row any amount.
    hardest = max(found, key=lambda choice: (methods.METHODS[choice.method].cost, choice.cost)).method
    found = [
        each if each.method == hardest else choose(system, hardest)
        for each, system in zip(found, tried, strict=True)
    ]
    choice = found[0] if len(found) == 1 else tightest(found)
    if len(tried) < len(systems):  # The hardest row may lie anywhere, as at a resonance.
        spread = times[np.unique(np.linspace(0, len(times) - 1, _TIMES_SCREENED).astype(int))]
        schedules = _marked(form, systems, _schedules(form, systems, spread), choice)
        runs = _runs(systems, schedules, choice)[0]
        rows = np.argsort(sensitivities(form, hardest, runs, quiet))[-_SETS_SCREENED_IN:]
        choice = tightest([choice, *(choose(systems[row], hardest) for row in rows)])
    if not choice.settled:
        warn(
            "The result still changed with the shortest steps that were tried, as it does for chaotic "
            "dynamics without noise. Late times may be inaccurate. Shorten the run, or set dt yourself."
        )
    return choice


def _telling_sets(systems: Sequence[System]) -> Sequence[System]:
    """Of a long sweep, the rows with each parameter's extremes, and others spread evenly."""
    if len(systems) <= _SETS_TRIED:
        return systems
    table = np.array([system.buffers["parameters"] for system in systems])
    spread = np.linspace(0, len(systems) - 1, _SETS_TRIED).astype(int)
    return [systems[row] for row in np.unique([*table.argmin(axis=0), *table.argmax(axis=0), *spread])]
