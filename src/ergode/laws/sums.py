"""The law of one count whose jumps do not depend on it, as in a Poisson process, after very many of them.

Marching would take a step for each jump. The law of their sum is known by its Fourier transform.
"""

import math
from dataclasses import replace

import numpy as np

from ergode.engine import graph
from ergode.laws.exploration import MOST_STATES
from ergode.laws.landing import outcomes_of
from ergode.laws.law import Law, stacked
from ergode.laws.outcomes import TooLargeError
from ergode.laws.request import Request
from ergode.laws.sites import Sites

# With fewer jumps marching is quick, and keeps more digits in the tails.
_MANY_JUMPS = 10_000
_TAIL_EXPONENT = 32.0
_ROUNDING = 1e-15


def summed(request: Request, times: np.ndarray) -> Law | None:
    """None for any other process."""
    kernel = _kernel(request)
    waits = times - request.since
    if kernel is None or kernel[1].sum() * waits[-1] < _MANY_JUMPS:
        return None
    law = stacked([_after(request, *kernel, wait) for wait in waits])
    return replace(law, error=_ROUNDING * (len(law.sites) + kernel[1].sum() * waits[-1]))


def _kernel(request: Request) -> tuple[np.ndarray, np.ndarray] | None:
    """The sizes of the jumps and the rate of each."""
    model = request.model
    if (
        model.spatial
        or len(model.counted) != 1
        or model.is_triggered
        or not (model.rules and model.is_autonomous)
    ):
        return None
    name = model.counted[0]
    terms = [term.expression for rule in model.rules for term in (rule.rate, rule.change[name])]
    is_free = name not in model.equations.walls and not request.limits and not model.involves_state(*terms)
    if not is_free or request.start is not None or name not in model.system.start:
        return None
    found = [outcomes_of(model, jump, 0.0, {name: np.zeros(1)}, 1.0, ()) for jump in model.jumps]
    totals = graph.evaluate([jump.rate for jump in model.jumps], model.system.values())
    sizes = np.concatenate([each.values[0] for each in found])
    rates = np.concatenate([each.weights * total for each, total in zip(found, totals, strict=True)])
    is_valid = np.isfinite(sizes + rates).all() and (rates >= 0).all() and sizes[rates > 0].any()
    return (sizes[rates > 0].astype(np.int64), rates[rates > 0]) if is_valid else None


def _after(request: Request, sizes: np.ndarray, rates: np.ndarray, wait: float) -> Law:
    unit = int(np.gcd.reduce(sizes))
    sizes, means = sizes // unit, rates * wait
    # Bernstein's inequality bounds what lies outside the window, and so wraps round into it.
    half = math.sqrt(2 * _TAIL_EXPONENT * (means @ sizes**2.0)) + _TAIL_EXPONENT * np.abs(sizes).max()
    low = math.floor(means @ sizes - half)
    count = 2 ** math.ceil(math.log2(2 * half + 2))
    if count > 4 * MOST_STATES:
        raise TooLargeError(f"The law spreads over more than {MOST_STATES:,} states. Use simulate instead.")
    # Summing by parts keeps the digits of exp(i angle size) - 1 at the small angles that matter.
    angles = 2 * np.pi * np.arange(count // 2 + 1) / count
    beyond = np.bincount(sizes % count, means, count)
    tails = np.append(np.cumsum(beyond[count // 2 : 0 : -1])[::-1], -np.cumsum(beyond[count // 2 + 1 :]))
    tails = np.insert(tails, count // 2, 0.0)
    exponent = np.expm1(-1j * angles) * np.fft.rfft(tails)
    masses = np.roll(np.fft.irfft(np.exp(exponent), count), -(low % count))
    kept = np.flatnonzero(masses > 10 * max(-masses.min(), _ROUNDING * masses.max()))
    model = request.model
    values = model.system.start[model.counted[0]] + unit * (low + kept.astype(float))
    return Law({}, model.counted, Sites(values[None]), masses[None, kept])
