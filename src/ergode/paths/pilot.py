"""Choose the scheme and the step from small trial runs, so that bias stays under sampling error."""

import math
from typing import NamedTuple

import numpy as np

from ergode.engine import graph
from ergode.engine.runner import Runner
from ergode.formulas import timing
from ergode.formulas.system import System
from ergode.paths.choice import Choice
from ergode.paths.form import Form
from ergode.paths.kernels import cached
from ergode.paths.methods import CONTROLLED, is_flow
from ergode.paths.pace import pace_of
from ergode.paths.schedule import Schedule
from ergode.paths.search import Search
from ergode.paths.trials import Trials

_MOST_TIME_SCALES = 40
_FEWEST_CONTROLLED_STEPS = 13
_LARGEST_MODEL_FOR_WEAK2 = 6000


class Request(NamedTuple):
    """`paths` is as for `Trials`, and `most_doubt` as for `Search`. No `method` leaves the scheme open."""

    method: str | None
    paths: int
    fewest_steps: int
    most_doubt: float = math.inf


def _checkpoints(times: np.ndarray, breaks: np.ndarray) -> np.ndarray:
    """A few of the output times, early ones too, and others wherever they leave a long gap."""
    positive = times[times > 0]
    scales = min(math.ceil(math.log(positive[-1] / positive[0], 2.5)), _MOST_TIME_SCALES)
    spots = np.append(np.geomspace(positive[0], positive[-1], scales + 1), positive[-1] * np.arange(1, 5) / 4)
    checkpoints = np.union1d(positive[np.searchsorted(positive, spots * (1 - 1e-12))], [0.0])
    stops = np.union1d(checkpoints, breaks)
    gaps = np.diff(stops)
    pieces = np.maximum(np.ceil(gaps / (times[-1] / 4.5)), 1 + (np.arange(len(gaps)) == gaps.argmax()))
    # Off the round numbers, at which something periodic might always be at rest.
    between = [
        stops[at] + gaps[at] * (np.arange(1, pieces[at]) + math.sqrt(2) / 77) / pieces[at]
        for at in np.flatnonzero(pieces > 1)
    ]
    return np.unique(np.concatenate([checkpoints, *between]))


def _first_steps(form: Form, system: System, times: np.ndarray, fewest: int) -> tuple[Schedule, np.ndarray]:
    end = float(times[-1])
    breaks = timing.break_times(system, 0.0, end, form.watched) if form.has_breaks else np.empty(0)
    key = (_checkpoints, hash(times.tobytes()), hash(breaks.tobytes()))
    schedule = Schedule(
        system, cached(form.equations.cache, key, lambda: _checkpoints(times, breaks)), breaks
    )
    resolving = timing.resolving_step(system, breaks, end) if pace_of(form).hides_in_time else end
    return schedule, schedule.steps_within(min(resolving, end / fewest))


def _first_method(form: Form) -> str:
    equations = form.equations
    size = sum(1 for _ in graph.walk(equations.dynamics)) + 40 * sum(
        map(len, equations.noise.feedback.values())
    )
    if is_flow(form):
        return "rk45"
    return "weak2" if size <= _LARGEST_MODEL_FOR_WEAK2 or not equations.noise.feedback else "euler"


def _teams(form: Form, method: str | None) -> list[list[tuple[str, bool]]]:
    """Schemes, and whether their steps adapt. Each team joins the search once the one before it struggles."""
    first = method or _first_method(form)
    if first in CONTROLLED:
        return [[(first, True)], [] if method else [("rosenbrock", True)]]
    teams = [[(first, False)], [(first, True)], [] if method else [("implicit", True), ("trapezoidal", True)]]
    return teams[pace_of(form).is_needed :]


def _plainest(best: Search) -> Choice:
    """Steps that adapt less are quicker, and win unless it takes too many more of them."""
    for _ in range(2):
        other = best.plainer()
        while other is not None and other.choice is None and other.cost <= 2 * best.cost:
            other.advance()
        if other is None or other.cost >= best.cost:
            break
        best = other
    assert best.choice is not None
    return best.choice


def choose(form: Form, system: System, times: np.ndarray, request: Request, runner: Runner) -> Choice:
    """The cheapest scheme that is accurate enough, or the step for the given one."""
    teams = cached(form.equations.cache, (form, request.method, _teams), lambda: _teams(form, request.method))
    schedule, steps = _first_steps(
        form,
        system,
        times,
        _FEWEST_CONTROLLED_STEPS if teams[0][0][0] in CONTROLLED else request.fewest_steps,
    )
    wanted = times[np.searchsorted(times, schedule.times)] == schedule.times
    searches: list[Search] = []
    waiting = iter(teams)
    while True:
        if not searches or searches[-1].struggles:
            for method, adapts in next(waiting, []):
                trials = Trials(form, method, adapts, system, schedule, wanted, request.paths, runner)
                searches.append(Search(trials, steps, request.most_doubt))
        # Always the one that is cheapest so far, so that a hopeless scheme costs no more than the best.
        search = min(searches, key=lambda each: each.cost)
        if search.choice is not None:
            return _plainest(search)
        if search.error is not None:
            raise search.error
        search.advance()
