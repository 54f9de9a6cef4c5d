"""For how long a passage that depends on time is followed."""

from typing import NamedTuple

import numpy as np

from ergode.engine import graph, operations
from ergode.engine.expression import BOOL, Expression, symbol
from ergode.formulas import timing
from ergode.laws.landmarks import Landmarks
from ergode.laws.marching import March
from ergode.laws.model import Model
from ergode.laws.outcomes import draws_in
from ergode.laws.periods import period_of
from ergode.laws.space import Space
from ergode.laws.timeline import timeline_of
from ergode.laws.windows import courses

BRIEF_EFFORT, _MOST_EFFORT = 5e5, 5e6
_LEAST_TIME_SCALES, _MOST_TIME_SCALES = 300, 1e9
_MANY_CROSSINGS = 2000
_LOOKS, _FEW_TURNS, _FAINT = np.geomspace(1, _MOST_TIME_SCALES, 121), 8, 1e-6
_MANY_LOOKS, _FEW_LOOKS, _SAMPLED_STATES = 1024, 64, 1000
_LAST_LOOK, _UNCHANGED = 1e12, 1e-8
_WAVES = frozenset(
    {"sin", "cos", "tan", "remainder", "floor", "ceil", "rint", "trunc", "floor_divide", "call"}
)


class Horizons(NamedTuple):
    """Arrivals may begin by `soonest`, and take some `unit`s. A lull proves nothing before `certain`.

    While they go on, the law is followed to `patient` at any cost, and further while that is cheap, but never
    past `last`. The model repeats itself after its `period`, if it has one, and is constant once `settled`.
    """

    soonest: float
    unit: float
    certain: float
    patient: float
    last: float
    period: float | None
    settled: float

    def are_passed(self, march: March, quiet: int) -> bool:
        """Arrivals may resume after any number of `quiet` spans, as when old age follows infancy."""
        is_over = quiet >= 3 and march.effort > BRIEF_EFFORT and march.now >= _LEAST_TIME_SCALES * self.unit
        is_costly = march.now >= self.patient and march.effort > _MOST_EFFORT
        is_late = march.now >= min(self.last, _MOST_TIME_SCALES * self.certain)
        return is_over or is_costly or is_late or len(march.crossed) > _MANY_CROSSINGS

    def are_settled(self, space: Space, time: float) -> bool:
        """Whether nothing changes among these states from this time on. What fades may be drowned early."""
        model = space.model
        if time > self.settled + model.is_stepwise:
            return True
        is_scheduled = "t" in graph.symbols_in(*model.landings, *model.cues)
        if self.settled == np.inf or time < self.certain or is_scheduled:
            return False
        times = np.geomspace(time, self.settled + 1, _FEW_LOOKS)
        coefficients = courses(space, model.coefficients, times, _SAMPLED_STATES).T
        return bool(_is_final(coefficients).all() and _is_final(_signs_at(model, times)).all())


def horizons_of(landmarks: Landmarks, times: np.ndarray) -> Horizons:
    model, unit = landmarks.model, landmarks.timescale(np.max)
    tables = model.system.parameters.tables.values()
    known = np.concatenate([[unit], times, *model.system.event_times, *(each.times for each in tables)]).max()
    covered = min((each.times[-1] for each in tables if each.kind == "linear"), default=np.inf)
    patience = (1e4 if model.has_crossings else 1e6) if model.is_steady else _LEAST_TIME_SCALES
    named = _latest_named(model)
    certain = max(known, 2 * named, 2 * _latest_turn(model, unit, covered))
    scheduled = np.concatenate([[named], *model.system.event_times]).max()
    settled = _settling_time(model, unit, scheduled, certain) if covered == np.inf else np.inf
    return Horizons(
        landmarks.timescale(), unit, certain, known * patience, covered, period_of(model), settled
    )


def has_waves(model: Model) -> bool:
    """Whether time passes through a function whose features a scan on a logarithmic clock could miss."""
    nodes = (each for each in graph.walk([*model.formulas, *model.cues]) if each.operation in _WAVES)
    return any("t" in graph.symbols_in(each) for each in nodes)


def signals_at(model: Model, times: np.ndarray) -> np.ndarray:
    """A row for each of the model's signals, after one of zeros in case it has none."""
    return _rows(model, model.signals, times)


def _signs_at(model: Model, times: np.ndarray) -> np.ndarray:
    """Of every part that depends on time alone. One changes within a pulse that falls between two looks."""
    parts = timing.clock_only(model.signals, model.equations.variables)
    return np.copysign(
        1.0, _rows(model, [each - 0.5 if each.kind is BOOL else each for each in parts], times)
    )


def _rows(model: Model, parts: list[Expression], times: np.ndarray) -> np.ndarray:
    found = graph.evaluate(parts, model.system.values(times))
    return np.array([each * np.ones(len(times)) for each in [0, *found]])


def _settling_time(model: Model, unit: float, scheduled: float, certain: float) -> float:
    """After which nothing changes, or infinity. A part that fades must reach 0, since any trace may count."""
    if (last := timeline_of(model).last_change) < np.inf or has_waves(model):
        return last
    times = np.geomspace(unit, _LAST_LOOK * certain, _MANY_LOOKS)
    with np.errstate(all="ignore"):
        table = np.vstack([signals_at(model, times), _signs_at(model, times)])
        first = np.flatnonzero(~_is_final(table).all(axis=0)).max(initial=-1) + 1
    tables = [each.times[-1] for each in model.system.parameters.tables.values()]
    return max(times[first], 2 * scheduled, *tables) if first < 0.9 * _MANY_LOOKS else np.inf


def _is_final(rows: np.ndarray) -> np.ndarray:
    return np.abs(rows - rows[:, -1:]) <= _UNCHANGED * np.abs(rows[:, -1:])


def _latest_named(model: Model) -> float:
    """Of the times that formulas single out, as `t > 1000` and `exp(-(t - 40)^2)` do."""
    clock, values = symbol("t"), model.system.values()
    nodes = graph.walk([*model.formulas, *model.cues])
    pairs = (each for each in nodes if each.operation in {"subtract", *operations.COMPARISONS})
    others = (side for each in pairs if clock in {*each.arguments} for side in each.arguments)
    fixed = [
        each
        for each in others
        if not model.involves_state(each) and "t" not in graph.symbols_in(each) and not draws_in([each])
    ]
    return max((float(each) for each in graph.evaluate(fixed, values) if np.isfinite(each)), default=0.0)


def _latest_turn(model: Model, unit: float, covered: float) -> float:
    """When some part of a formula last changes faster than before and after, on a logarithmic clock.

    A late switch or ramp does so once. A wave, which does so all the time, tells nothing.
    """
    times, latest = unit * _LOOKS[unit * _LOOKS <= covered], 0.0
    signals = timing.clock_only([*model.formulas, *model.cues], model.equations.variables)
    signals = [each for each in signals if each.operation != "call"]
    for signal in graph.evaluate(signals, model.system.values(times)):
        with np.errstate(all="ignore"):
            changes = np.abs(np.diff(signal * np.ones(len(times))))
        changes = changes[np.isfinite(changes)]  # What overflows does so for good.
        inner = changes[1:-1]
        is_turn = (inner > changes[:-2] * (1 + _FAINT)) & (inner > changes[2:])
        turns = np.flatnonzero(is_turn & (inner > _FAINT * changes.max(initial=0.0)))
        if 0 < len(turns) <= _FEW_TURNS:
            latest = max(latest, times[turns[-1] + 2])
    return latest
