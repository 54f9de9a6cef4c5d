"""The law under a generator that changes.

It is advanced by Hairer and Wanner's L-stable SDIRK method of order 4, or, where factoring would cost more
than the short steps that stiffness asks for, by Dormand and Prince's explicit method of order 8.
"""

from collections import abc
from collections.abc import Callable, Iterator

import numpy as np

from ergode.laws.exponential import Stretch
from ergode.laws.generator import Generator
from ergode.laws.operator import Operator
from ergode.laws.windows import window

_DIAGONAL = 1 / 4
_STAGES = (
    (),
    (1 / 2,),
    (17 / 50, -1 / 25),
    (371 / 1360, -137 / 2720, 15 / 544),
    (25 / 24, -49 / 48, 125 / 16, -85 / 12),
)
_ERROR = np.array([*_STAGES[-1], _DIAGONAL]) - np.array([59 / 48, -17 / 96, 225 / 32, -85 / 12, 0])
_FRACTIONS = np.array([sum(row) + _DIAGONAL for row in _STAGES])
_STEPS_TO_WINDOW, _RESOLVING_STEPS = 3, 32
_PRODUCTS_TO_JUMP, _USUAL_STEPS = 4, 30
_ABRUPT = "The law changes too abruptly to follow at t = {:g}. Use simulate instead."

Operators = Callable[[float], Operator]


def step_through(
    generator: Generator, law: np.ndarray, now: float, times: np.ndarray, tolerance: float, longest: float
) -> Iterator[Stretch]:
    """Advance through each of the later `times`, in steps of at most `longest`. The last may be a break."""
    step, length = min(longest, (times[-1] - now) / 16), np.inf
    while now < times[-1]:
        room = times[-1] - now
        most = min(room, 2 * length, _RESOLVING_STEPS * longest)
        at, length = window(generator, now, min(_STEPS_TO_WINDOW * step, most), most, tolerance / 10)
        end = times[-1] if length >= room else now + length
        goals, first = np.append(times[(times > now) & (times < end)], end), at(now + length / 2)
        products = _PRODUCTS_TO_JUMP * first.fastest * length
        if products * first.product_cost < len(_STAGES) * _USUAL_STEPS * first.factoring_cost:
            for stretch in _explicit(at, law, now, goals, tolerance, longest):
                yield stretch
            law = stretch.last
        else:
            law, step = yield from _implicit(at, law, now, goals, tolerance, longest, step)
        now = end


def _explicit(
    at: Operators, law: np.ndarray, now: float, goals: np.ndarray, tolerance: float, longest: float
) -> Iterator[Stretch]:
    from scipy.integrate import DOP853  # Slow to import.

    last = np.nextafter(goals[-1], 0)

    def rise(time: float, law: np.ndarray) -> np.ndarray:
        result = np.empty(len(law))
        at(min(time, last)).product(1.0, 0.0)(law, result)
        return result

    for goal in goals:
        solver = DOP853(
            rise, now, law, goal, longest, rtol=tolerance / 100, atol=tolerance / (100 * len(law))
        )
        while solver.status == "running":
            for _ in range(_USUAL_STEPS):
                if solver.status == "running" and solver.step():
                    raise ValueError(_ABRUPT.format(solver.t))
            law, now = solver.y, solver.t
            yield Stretch.of(now, law)


def _implicit(
    at: Operators,
    law: np.ndarray,
    now: float,
    goals: np.ndarray,
    tolerance: float,
    longest: float,
    step: float,
) -> abc.Generator[Stretch, None, tuple[np.ndarray, float]]:
    """It returns the last law, and the step to go on with."""
    last = np.nextafter(goals[-1], 0)
    for goal in goals:
        while now < goal:
            is_final = 1.05 * step >= goal - now
            length = goal - now if is_final else step
            if step < 1e-15 * now:
                raise ValueError(_ABRUPT.format(now))
            advanced, error = _step(at, law, np.minimum(now + length * _FRACTIONS, last), length, tolerance)
            factor = min(max(0.85 * (tolerance / (error + 1e-300)) ** 0.25, 0.1), 5.0)
            step = min(max(step, length * factor) if is_final and factor > 1 else length * factor, longest)
            if error <= tolerance:
                law, now = advanced, goal if is_final else now + length
                yield Stretch.of(now, law)
    return law, step


def _step(
    at: Operators, law: np.ndarray, moments: np.ndarray, length: float, tolerance: float
) -> tuple[np.ndarray, float]:
    rises = np.empty((len(_STAGES), len(law)))
    for stage, (row, moment) in enumerate(zip(_STAGES, moments, strict=True)):
        operator, shift = at(moment), _DIAGONAL * length
        budget = operator.factoring_cost / (2 * operator.product_cost)
        iterates = budget > 30 and budget > 30 + 10 * np.sqrt(operator.fastest * shift)
        solve = operator.resolvent(shift, tolerance / 300 if iterates else None)
        known = law + np.array(row) @ rises[:stage]
        advanced = solve(known)
        rises[stage] = (advanced - known) / _DIAGONAL
    # The embedded method does not damp stiff modes, so its estimate is filtered.
    error = float(np.abs(solve(_ERROR @ rises)).sum())
    return advanced, error if error < np.inf else np.inf
