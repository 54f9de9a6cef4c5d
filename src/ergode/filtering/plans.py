"""Choose the steps by which particles follow a `Process` from row to row.

The pilot keeps the bias small beside the spread of the paths. But data can pin a variable that no noise
reaches far more tightly, so there the steps are halved until the observations cannot tell the difference.
"""

import contextlib
from dataclasses import replace

import numpy as np

from ergode.engine import graph
from ergode.engine.runner import Runner
from ergode.errors import SimulationError, warn
from ergode.filtering.observations import Hidden, Rows, seen
from ergode.filtering.renewal import noiseless, noisy
from ergode.paths.ensemble import Ensemble
from ergode.paths.form import Form
from ergode.paths.planning import Plan

_MOST_PATHS, _MOST_VALUES = 32, 2**20
# Halving ends once the steps exceed both of these.
_MOST_STEPS, _MOST_STEPS_A_ROW = 2**20, 256
# Beyond so many halvings, each must cut the shift by this factor.
_HALVINGS, _STEADY_GAIN = 8, 1.5
# In sds of the observations, over all rows together: how far halving may move this share of the paths.
_MOST_SHIFT, _SHARE_OF_PATHS = 0.1, 0.9
# Halving that falls short of that aim is still kept if it helps. In chaos it only costs.
_GAIN_WORTH_THE_STEPS = 10
# With n steps, the integral of a noise lacks 1/n^2 of the variance that it has given that noise's ends.
_STEPS_OF_AN_INTEGRAL = 4


def _halved(plan: Plan) -> Plan:
    runs = [replace(run, steps=None if run.steps is None else 2 * run.steps) for run in plan.runs]
    return replace(plan, runs=runs, dt=plan.dt and plan.dt / 2, extra_steps=2 * plan.extra_steps)


def _with_integrals_resolved(plan: Plan, hidden: Hidden) -> Plan:
    """One step ties a position to its velocity, which no single path shows, but data on the position do."""
    equations, run = hidden.system.equations, plan.runs[0]
    smooth = {name for name, drift in equations.drift.items() if not drift.equals(0)}
    smooth -= {*noisy(equations), *noiseless(hidden)}
    if run.steps is None or not (equations.noise.factors and smooth & {*hidden.observations.inputs}):
        return plan
    steps = np.maximum(run.steps, _STEPS_OF_AN_INTEGRAL * (run.steps > 0))
    longest = float(run.schedule.lengths.max()) / _STEPS_OF_AN_INTEGRAL
    return replace(plan, runs=[replace(run, steps=steps)], dt=plan.dt and min(plan.dt, longest or plan.dt))


def _trial(plan: Plan, form: Form, hidden: Hidden, rows: Rows, runner: Runner) -> dict[str, np.ndarray]:
    """The variables of a few paths, `(row, path)`. The seed is fixed, as the pilot's is."""
    count = min(_MOST_VALUES // len(rows) + 1, _MOST_PATHS)
    found = Ensemble(form, plan.method, plan.runs, count, 0).record(runner)
    paths = np.concatenate([found["counts"], found["reals"]], axis=1).transpose(1, 2, 0)
    return {
        name: (np.diff(each, axis=0, prepend=0) if name in hidden.reset else each)[-len(rows) :]
        for name, each in zip((*form.counts, *form.reals), paths, strict=True)
    }


def _shift(hidden: Hidden, rows: Rows, runner: Runner, *states: dict[str, np.ndarray]) -> float:
    """How differently two tables of states explain data that are drawn from the first."""
    observations, row = hidden.observations, np.arange(len(rows))[:, None]
    path = np.arange(states[0][observations.inputs[0]].shape[1])
    drawn = observations.draw(hidden.parameters, rows, states[0], (row, path), 0, runner)
    point = observations.values(hidden.parameters, rows, row)
    point |= {seen(name).payload: values for name, values in drawn.items()}
    first, second = (graph.evaluate([observations.log_density], point | each)[0] for each in states)
    changes = np.nan_to_num(first - second, posinf=0, neginf=0)  # An exact observation has no scale.
    return float(np.quantile(np.linalg.norm(changes, axis=0), _SHARE_OF_PATHS))


def _goes_on(shifts: list[float], steps: int, rows: int) -> bool:
    is_gaining = len(shifts) < _HALVINGS or _STEADY_GAIN * shifts[-1] < shifts[-2]
    return not shifts or (is_gaining and steps < max(_MOST_STEPS, _MOST_STEPS_A_ROW * rows))


def sharpened(plan: Plan, form: Form, hidden: Hidden, rows: Rows, runner: Runner) -> Plan:
    plan = _with_integrals_resolved(plan, hidden) if plan.automatic else plan
    names = noiseless(hidden) & {*hidden.observations.inputs}
    if not (names and plan.automatic):
        return plan
    tried, shifts = plan, list[float]()
    # A path may fail in a trial, at a row or a state that the filter never weighs.
    with contextlib.suppress(SimulationError), np.errstate(all="ignore"):
        coarse = _trial(plan, form, hidden, rows, runner)
        while _goes_on(shifts, tried.settings.get("steps", 0), len(rows)):
            fine = _trial(_halved(tried), form, hidden, rows, runner)
            shifts.append(_shift(hidden, rows, runner, fine, fine | {name: coarse[name] for name in names}))
            if shifts[-1] < _MOST_SHIFT:
                return tried
            tried, coarse = _halved(tried), fine
        warn(
            f"No step that was tried follows {', '.join(map(repr, sorted(names)))} as closely as the data "
            "can tell, as with chaotic dynamics. Give it some noise, or set dt yourself."
        )
    return tried if shifts and shifts[-1] * _GAIN_WORTH_THE_STEPS < shifts[0] else plan
