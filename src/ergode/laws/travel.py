"""Following a narrow law that its drift carries far, where a fixed grid would have to resolve the whole way.

The equation is solved in a frame that moves along the course of the start, and each law is then moved back.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg, special

from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.expression import Expression, symbol
from ergode.errors import SimulationError
from ergode.formulas import timing
from ergode.laws.domain import RESULT_ENTRIES, rough_variables
from ergode.laws.landmarks import Landmarks, landmarks_of
from ergode.laws.law import SPIKE, Law, stacked
from ergode.laws.meshes import SCORES, quantiles_of
from ergode.laws.model import ARITHMETIC, SMOOTH, Model
from ergode.laws.request import Request
from ergode.laws.timeline import timeline_of

_NEAR, _FAR, _CLEAR = 5, 20, 10  # Standard deviations.
_LONGEST = 200  # Relaxation times. Later, slow escapes matter more than the journey.
_SAMPLES = 37
_SHARES = np.geomspace(1 / 64, 1, 7)
_FEWEST_CELLS, _CELLS_TO_CORE, _FEWEST_TO_CORE = 100, 80, 10
_NEGLECTED = 1e-5  # Of the tolerance, in each tail.

# The model in a frame, and how far the frame has moved at given times, as (times, variables).
Frame = tuple[Model, Callable[[np.ndarray], np.ndarray]]


def followed(request: Request, times: np.ndarray, solve: Callable[[Request, np.ndarray], Law]) -> Law | None:
    """None unless the law travels far in this way, and within any grid that was given."""
    model = request.model
    if request.since or not times[-1] or not model.spatial:
        return None
    landmarks = landmarks_of(model, request.start)
    if _is_slow(landmarks, times[-1]) or not _is_movable(model, times[-1]):
        return None
    frame = (_linear_frame if _is_linear(model) else _curved_frame)(landmarks, times)
    if frame is None:
        return None
    still, course = frame

    def scout(asked: np.ndarray) -> dict[str, np.ndarray]:
        paths = request.scout(asked)
        return {name: paths[name] - shift for name, shift in zip(model.spatial, course(asked).T, strict=True)}

    try:
        law = solve(replace(request, model=still, scout=scout, grid={}), times)
    except (
        SimulationError
    ):  # On fixed cells a wall may prevent it, or else it is reported in the right place.
        return None
    moved = _moved(law, dict(zip(model.spatial, course(times).T, strict=True)), request)
    return moved if (_totals(law) - _totals(moved)).max() < request.tolerance / 100 else None


def _totals(law: Law) -> np.ndarray:
    return law.masses.reshape(len(law.masses), -1).sum(axis=1)


def _is_slow(landmarks: Landmarks, end: float) -> bool:
    """A quick test, which spares most models the rest."""
    duration, model = min(end, landmarks.relaxation), landmarks.model
    motions = map(landmarks.motion, range(len(model.spatial)))
    return model.is_autonomous and all(speed**2 * duration <= _NEAR**2 * noise for speed, noise in motions)


def _is_movable(model: Model, end: float) -> bool:
    """Whether it is a diffusion without breaks, whose jumps are the same everywhere and meet no wall."""
    if model.counted or model.events or model.is_triggered or rough_variables(model):
        return False
    terms = [term.expression for jump in model.jumps for term in jump.terms]
    is_walled = bool(model.system.ends.keys() & {*model.spatial})
    is_local = model.involves_state(*terms) or (terms and is_walled)
    return not (is_local or len(timeline_of(model).breaks(0.0, end)))


def _operations(model: Model, formulas: list[Expression]) -> set[str]:
    return {each.operation for each in graph.walk(formulas) if model.involves_state(each)}


def _is_linear(model: Model) -> bool:
    if not _operations(model, model.drift) <= ARITHMETIC or model.system.ends.keys() & {*model.spatial}:
        return False
    slopes = [derivative(drift, name) for drift in model.drift for name in model.spatial]
    return model.is_autonomous and not model.involves_state(*slopes, *model.covariance.values())


def _start_width(landmarks: Landmarks, name: str) -> float:
    return float(np.ptp(landmarks.spread[name]) / np.ptp(SCORES))


def _linear_frame(landmarks: Landmarks, times: np.ndarray) -> Frame | None:
    """With a linear drift and constant noise, the equation in the frame does not depend on time."""
    model, count = landmarks.model, len(landmarks.model.spatial)
    speeds = landmarks.evaluate(model.drift, {})
    matrix = np.zeros((count + 1, count + 1))
    matrix[:count] = np.column_stack([landmarks.slopes, speeds])
    if not np.isfinite(matrix).all():
        return None

    def course(times: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return linalg.expm(times[:, None, None] * matrix)[:, :count, count]

    reach, duration = np.abs(course(times[-1] * _SHARES)).max(axis=0), min(times[-1], landmarks.relaxation)
    widths = np.array(
        [
            max(np.sqrt(landmarks.motion(number)[1] * duration), _start_width(landmarks, name))
            for number, name in enumerate(model.spatial)
        ]
    )
    if not np.isfinite(reach).all() or not ((widths > 0) & (reach > _FAR * widths)).any():
        return None
    still = model.with_exits([])
    still.drift = [drift - float(speed) for drift, speed in zip(model.drift, speeds, strict=True)]
    return still, course


def _curved_frame(landmarks: Landmarks, times: np.ndarray) -> Frame | None:
    """For one variable with smooth formulas, whose law keeps clear of its walls."""
    model, name, end = landmarks.model, landmarks.model.spatial[0], times[-1]
    if len(model.spatial) > 1 or not _operations(model, [*model.drift, *model.covariance.values()]) <= SMOOTH:
        return None
    formulas, centre = (
        [model.drift[0], derivative(model.drift[0], name), model.covariance[0, 0]],
        landmarks.centre[name],
    )

    def at(time: Any, shift: float) -> list[Any]:
        return graph.evaluate(formulas, {**model.system.values(time), name: centre + shift})

    speeds, _, spreads = at(end * np.arange(_SAMPLES) / _SAMPLES, 0.0)
    jumping = max(landmarks.motion(0)[1] - np.ravel(spreads)[0], 0.0)
    duration, first = min(end, landmarks.relaxation), _start_width(landmarks, name) ** 2
    speed, variance = np.abs(speeds).mean(), first + (np.mean(spreads) + jumping) * duration
    if not 0 < _FAR * np.sqrt(variance) < 2 * speed * duration or end > _LONGEST * duration:
        return None

    def rates(time: float, state: np.ndarray) -> list[float]:
        """Of the shift, the variance of a narrow law about it, the widths passed and the relaxation times."""
        drift, slope, spread = at(time, state[0])
        width = np.sqrt(abs(state[1]) + variance / 100)
        return [drift, 2 * slope * state[1] + spread + jumping, abs(drift) / width, abs(slope)]

    path = _integrated(rates, first, variance, end, timing.resolving_step(model.system, np.empty(0), end))
    if path is None:
        return None
    low, high = model.system.ends.get(name, (-np.inf, np.inf))
    room = np.minimum(centre + path.y[0] - low, high - centre - path.y[0])
    if not (path.y[2, -1] > 2 * _FAR and (room > _CLEAR * np.sqrt(np.abs(path.y[1]))).all()):
        return None
    return _carried(model, centre, lambda time: path.sol(time)[0]), lambda times: path.sol(times)[:1].T


def _integrated(rates: Callable, first: float, variance: float, end: float, longest: float) -> Any:
    """The solution, or None if it is undefined, explodes or lasts too many relaxation times."""
    from scipy.integrate import solve_ivp  # Slow to import.

    def is_stale(_: float, state: np.ndarray) -> float:
        return state[3] - _LONGEST

    vars(is_stale)["terminal"] = True
    start, scales = np.array([0, first, 0, 0]), np.array([np.sqrt(variance), variance, 1e6, 1e6])
    control = {"rtol": 1e-10, "atol": 1e-8 * scales, "max_step": longest, "events": is_stale}
    with np.errstate(all="ignore"):
        if not np.isfinite(rates(0.0, start)).all():
            return None
        path = solve_ivp(rates, (0, end), start, "DOP853", dense_output=True, **control)
    return path if path.status == 0 else None


def _carried(model: Model, centre: float, shift: Callable[[Any], Any]) -> Model:
    """The model for the variable less the shift, which formulas see as a parameter that changes with time."""
    name, offset, still = model.spatial[0], symbol(" shift"), model.with_exits([])
    drift, variance = graph.substitute([*model.drift, model.covariance[0, 0]], {name: symbol(name) + offset})
    still.drift, still.covariance = [drift - graph.substitute([drift], {name: centre})[0]], {(0, 0): variance}
    still.system, still.is_carried = copy.copy(model.system), True
    vars(still).update(is_steady=False, is_autonomous=False)
    vars(still.system).update(
        ends={}, values=lambda time=0.0: {**model.system.values(time), offset.payload: shift(time)}
    )
    return still


def _edges(law: Law, name: str, shifts: np.ndarray, tolerance: float) -> np.ndarray:
    """Even cells along the whole way, unless so many would be needed that each law gets cells of its own."""
    own, masses, tail = law.edges[name], law.marginal(name), tolerance * _NEGLECTED
    most = max(int((RESULT_ENTRIES / len(masses)) ** (1 / len(law.edges))), _FEWEST_CELLS)
    marks = quantiles_of(own, masses, np.array([tail, 0.16, 0.84, 1 - tail]))
    low, high = (marks[:, 0] + shifts).min(), (marks[:, -1] + shifts).max()
    cores = (marks[:, 2] - marks[:, 1])[(masses.max(axis=1) < SPIKE) | (masses.max(axis=1).min() >= SPIKE)]
    wanted = (high - low) / max(np.diff(own).min(), cores.min() / _CELLS_TO_CORE)
    if len(law.edges) > 1 or (high - low) / most < cores.min() / _FEWEST_TO_CORE:
        return np.linspace(low, high, int(np.clip(wanted, 2, most)) + 1)
    scores = np.linspace(-1, 1, np.clip(most // len(masses), 20, 400)) * special.ndtri(1 - tail)
    inner = quantiles_of(own, masses, special.ndtr(scores)) + shifts[:, None]
    # Or else a law's last traces would lie in the vast cell that leads to the next, and swell its variance.
    margins = np.ptp(inner, axis=1)[:, None] * np.array([0.1, 0.3, 1.0])
    return np.unique(np.hstack([inner[:, :1] - margins, inner, inner[:, -1:] + margins]))


def _moved(law: Law, shifts: dict[str, np.ndarray], request: Request) -> Law:
    given = {name: np.linspace(low, high, cells + 1) for name, (low, high, cells) in request.grid.items()}
    edges = {
        name: given[name] if name in given else _edges(law, name, shifts[name], request.tolerance)
        for name in law.edges
    }
    rows = []
    for row, masses in enumerate(law.masses):
        shifted = {name: own + shifts[name][row] for name, own in law.edges.items()}
        rows.append(replace(law, edges=shifted, masses=masses[None]).redrawn(edges))
    return stacked(rows)
