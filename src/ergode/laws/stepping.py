"""The law under a generator that changes.

| Where | Method |
|---|---|
| The links lie in a narrow band, as in one variable, and the law is on the move | LSODA |
| Factoring costs more than the short steps that stiffness asks for | Dormand and Prince's, of order 8 |
| Elsewhere | Hairer and Wanner's L-stable SDIRK method, of order 4 |
"""

import threading
import warnings
from collections import abc
from collections.abc import Callable, Iterator

import numpy as np

from ergode.laws.exponential import Stretch
from ergode.laws.generator import Generator
from ergode.laws.operator import Operator
from ergode.laws.windows import Window, window

_DIAGONAL = 1 / 4
_STAGES = (
    (),
    (1 / 2,),
    (17 / 50, -1 / 25),
    (371 / 1360, -137 / 2720, 15 / 544),
    (25 / 24, -49 / 48, 125 / 16, -85 / 12),
)
_ERROR = np.array([*_STAGES[-1], _DIAGONAL]) - np.array([59 / 48, -17 / 96, 225 / 32, -85 / 12, 0])
_ROWS = [np.array(row) for row in _STAGES]
_FRACTIONS = np.array([sum(row) + _DIAGONAL for row in _STAGES])
_LEGS = np.array([1 / 8, 1 / 2])
_STEPS_TO_WINDOW, _MOST_GOALS = 3, 256
_ONE_AT_A_TIME = threading.Lock()
_PRODUCTS_TO_JUMP, _USUAL_STEPS, _VERY_STIFF = 4, 30, 1e5
ABRUPT = "The law changes too abruptly to follow at t = {:g}. Use simulate instead."

Operators = Callable[[float], Operator]


def step_through(
    generator: Generator, law: np.ndarray, now: float, times: np.ndarray, tolerance: float, resolving: float
) -> Iterator[Stretch]:
    """Advance through the later `times`, the last maybe a break. A `resolving` step misses no feature."""
    step, length = min(resolving, (times[-1] - now) / 16), np.inf
    while now < times[-1]:
        room = times[-1] - now
        most = min(room, 2 * length)
        lengths = min(_STEPS_TO_WINDOW * min(step, resolving), most), most
        rates, length, longest = window(generator, now, lengths, resolving, tolerance / 10)
        # The way to a switch such as `t > 20` may be one rounding long.
        end = times[-1] if length >= room else max(now + length, np.nextafter(now, np.inf))
        goals, first = np.append(times[(times > now) & (times < end)], end), rates.at(now + length / 2)
        products = _PRODUCTS_TO_JUMP * first.fastest * length
        is_brief = products * first.product_cost < len(_STAGES) * _USUAL_STEPS * first.pattern.cost
        is_narrow = first.pattern.is_narrow and (rates.at != generator.at or not generator.moving)
        # LSODA may never notice that an equation is stiff if the law starts all but at rest.
        held = np.abs(law[: first.size]).sum()
        is_resting = products > _VERY_STIFF and np.abs(rates.rise(now, law)).sum() * length < held
        if (is_narrow and not is_resting) or is_brief:
            # Where the sites may prove too few, short legs waste little beyond that moment.
            legs = now + (end - now) * _LEGS if len(generator.rim) else np.empty(0)
            for leg in np.append(legs[(legs > now) & (legs < end)], end):
                stops = np.append(goals[(goals > now) & (goals < leg)], leg)
                for stretch in (_banded if is_narrow else _explicit)(
                    rates, law, now, stops, tolerance, longest
                ):
                    yield stretch
                law, now = stretch.last, leg
        else:
            law, step = yield from _implicit(
                rates.at, law, now, goals, tolerance, longest, min(step, longest)
            )
        now = end


def _banded(
    rates: Window, law: np.ndarray, now: float, goals: np.ndarray, tolerance: float, longest: float
) -> Iterator[Stretch]:
    from scipy.integrate import ODEintWarning, odeint  # Slow to import.

    last, first = np.nextafter(goals[-1], 0), rates.at(now)
    band = first.pattern.band

    def rise(law: np.ndarray, wait: float) -> np.ndarray:
        return rates.rise(now + wait if now + wait < last else last, law)

    def slopes(_: np.ndarray, wait: float) -> np.ndarray:
        """Nothing depends on the sinks, so Newton's method settles without their rows."""
        operator = rates.at(min(now + wait, last))
        operator = operator if operator.pattern.band == band else first  # A rough Jacobian will do.
        return np.hstack(
            [
                operator.pattern.bands(operator.rates, -operator.exits)[band:],
                np.zeros((2 * band + 1, operator.sinks)),
            ]
        )

    for part in np.array_split(goals, 1 + len(goals) // _MOST_GOALS):
        stops = np.union1d(part, now + (part[-1] - now) * np.arange(1, 4) / 4)
        control = {
            "rtol": tolerance / 100,
            "atol": tolerance / (30 * len(law)),
            "hmax": min(longest, 1e300),
            "mxstep": 10**6,
        }
        # In older versions of SciPy, LSODA keeps its state in one place.
        with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore", category=ODEintWarning):
            laws, report = odeint(
                rise,
                law,
                np.append(0, stops - now),
                Dfun=slopes,
                ml=band,
                mu=band,
                full_output=True,
                **control,
            )
        if "successful" not in report["message"]:
            raise ValueError(ABRUPT.format(now))
        yield Stretch(stops, np.eye(len(stops)), laws[1:], int(report["nfe"][-1]))
        law, now = laws[-1], part[-1]


def _explicit(
    rates: Window, law: np.ndarray, now: float, goals: np.ndarray, tolerance: float, longest: float
) -> Iterator[Stretch]:
    from scipy.integrate import DOP853  # Slow to import.

    last = np.nextafter(goals[-1], 0)

    def rise(time: float, law: np.ndarray) -> np.ndarray:
        return rates.rise(min(time, last), law)

    for goal in goals:
        solver = DOP853(
            rise, now, law, goal, longest, rtol=tolerance / 100, atol=tolerance / (100 * len(law))
        )
        while solver.status == "running":
            steps = 0
            while solver.status == "running" and steps < _USUAL_STEPS:
                steps += 1
                if solver.step():
                    raise ValueError(ABRUPT.format(solver.t))
            law, now = solver.y, solver.t
            yield Stretch.of(now, law, solver.n_stages * steps)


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
                raise ValueError(ABRUPT.format(now))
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
    for stage, (row, moment) in enumerate(zip(_ROWS, moments.tolist(), strict=True)):
        operator, shift = at(moment), _DIAGONAL * length
        budget = operator.pattern.cost / (2 * operator.product_cost)
        iterates = budget > 30 and budget > 30 + 10 * np.sqrt(operator.fastest * shift)
        solve = operator.resolvent(shift, tolerance / 300 if iterates else None)
        known = law + row @ rises[:stage]
        advanced = solve(known)
        rises[stage] = (advanced - known) / _DIAGONAL
    # The embedded method does not damp stiff modes, so its estimate is filtered.
    error = float(np.abs(solve(_ERROR @ rises)).sum())
    return advanced, error if error < np.inf else np.inf
