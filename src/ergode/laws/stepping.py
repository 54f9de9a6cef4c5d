"""The law under a generator that changes, by Hairer and Wanner's L-stable SDIRK method of order 4."""

from collections.abc import Iterator

import numpy as np

from ergode.laws.exponential import Stretch
from ergode.laws.generator import Generator

_DIAGONAL = 1 / 4
_STAGES = (
    (),
    (1 / 2,),
    (17 / 50, -1 / 25),
    (371 / 1360, -137 / 2720, 15 / 544),
    (25 / 24, -49 / 48, 125 / 16, -85 / 12),
)
_ERROR = np.array([*_STAGES[-1], _DIAGONAL]) - np.array([59 / 48, -17 / 96, 225 / 32, -85 / 12, 0])


def step_through(
    generator: Generator, law: np.ndarray, now: float, times: np.ndarray, tolerance: float, longest: float
) -> Iterator[Stretch]:
    """Advance through each of the later `times`, in steps of at most `longest`. The last may be a break."""
    step, last = min(longest, (times[-1] - now) / 16), np.nextafter(times[-1], 0)
    for goal in times:
        while now < goal:
            is_final = 1.05 * step >= goal - now
            length = goal - now if is_final else step
            if step < 1e-15 * now:
                raise ValueError(
                    f"The law changes too abruptly to follow at t = {now:g}. Use simulate instead."
                )
            moments = np.minimum([now + length * (sum(row) + _DIAGONAL) for row in _STAGES], last)
            advanced, error = _step(generator, law, moments, length, tolerance)
            factor = float(np.clip(0.85 * (tolerance / (error + 1e-300)) ** 0.25, 0.1, 5.0))
            step = min(max(step, length * factor) if is_final and factor > 1 else length * factor, longest)
            if error <= tolerance:
                law, now = advanced, goal if is_final else now + length
                yield Stretch.of(now, law)


def _step(
    generator: Generator, law: np.ndarray, moments: np.ndarray, length: float, tolerance: float
) -> tuple[np.ndarray, float]:
    rises = np.empty((len(_STAGES), len(law)))
    for stage, (row, moment) in enumerate(zip(_STAGES, moments, strict=True)):
        operator, shift = generator.at(moment), _DIAGONAL * length
        iterations = 30 + 10 * np.sqrt(operator.fastest * shift)
        iterates = operator.factoring_cost > 2 * iterations * operator.product_cost
        solve = operator.resolvent(shift, tolerance / 300 if iterates else None)
        known = law + np.array(row) @ rises[:stage]
        advanced = solve(known)
        rises[stage] = (advanced - known) / _DIAGONAL
    # The embedded method does not damp stiff modes, so its estimate is filtered.
    return advanced, float(np.nan_to_num(np.abs(solve(_ERROR @ rises)).sum(), nan=np.inf))
