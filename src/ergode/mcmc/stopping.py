"""Draw until the chains have converged or a budget ends, and say what is wrong if they have not."""

import math
from typing import NamedTuple

import numpy as np

from ergode.mcmc import convergence, warmup
from ergode.mcmc.driver import Chains
from ergode.mcmc.unknowns import Layout, labels_of

LARGEST_R_HAT = 1.01
# The least effective size that ends a run, and the least that passes when the user sets its length.
WANTED_SIZE, PASSABLE_SIZE = 2000, 400
# Other programs estimate these figures slightly differently, so a run does not stop right at the line.
_MARGIN = 1.15
_SCREENED_DRAWS = 4000
# Budgets count work and not time, so that a seed always gives the same draws. Work is in additions.
_MOST_WORK, _TRIVIAL_WORK = 1e12, 3e8
_MOST_CALLS = {"interpreter": 600_000, "noisy": 200_000}
_MOST_DRAWS, _MOST_NUMBERS = 1_000_000, 60_000_000
_FEWEST_FIRST_DRAWS, _MOST_FIRST_DRAWS = 4000, 80_000


class Verdict(NamedTuple):
    """`shortfall` is the factor by which the run should grow; up to 1, all is well."""

    shortfall: float
    complaint: str


def budget(chains: Chains) -> float:
    """The most steps that each chain makes by default, in warm-up and again after it."""
    return (_MOST_CALLS[chains.tier] if chains.in_python else _MOST_WORK / chains.cost) / chains.count


def trivial_steps(chains: Chains) -> float:
    """The steps that each chain can make in about the time that any call takes anyway."""
    return 0.0 if chains.in_python else _TRIVIAL_WORK / (chains.cost * chains.count)


def _judged(layout: Layout, draws: np.ndarray, wanted: float, largest: float) -> Verdict:
    found = convergence.diagnose(draws)
    least, r_hat = found.least, np.nan_to_num(found.r_hat, nan=1.0, posinf=np.inf)
    for unknown in layout:  # Among many labels, such as a mixture's, some are certain.
        still = np.isnan(found.r_hat[unknown.rows])
        if unknown.whole and not still.all():
            least[unknown.rows][still] = np.inf
    shortfalls = np.maximum(wanted / least, (r_hat - 1) / (largest - 1))
    row = int(shortfalls.argmax())
    label = labels_of(layout)[row]
    if np.isnan(found.r_hat[row]):
        return Verdict(np.inf, f"{label} never moves")
    return Verdict(
        float(shortfalls[row]),
        f"{label} has an R-hat of {r_hat[row]:.3f} and an effective size of {least[row]:,.0f}, "
        f"where under {LARGEST_R_HAT} and over {min(wanted, WANTED_SIZE):,.0f} are wanted",
    )


def judge(layout: Layout, trace: np.ndarray, wanted: float, largest: float = LARGEST_R_HAT) -> Verdict:
    """Judge the unknowns in a trace `(draw, column, chain)`."""
    if len(trace) < convergence.LEAST_DRAWS:
        return Verdict(np.inf, f"{len(trace)} draws a chain are too few to tell")
    draws = trace[:, : layout[-1].rows.stop].transpose(1, 2, 0)
    # If every so-manieth draw is enough, then all are, and most of the work is saved.
    stride = min(len(trace) * trace.shape[2] // _SCREENED_DRAWS, len(trace) // 100)
    while stride > 1:
        if (verdict := _judged(layout, draws[..., ::stride], wanted, largest)).shortfall <= 1:
            return verdict
        stride //= 4
    return _judged(layout, draws, wanted, largest)


def run_until_converged(chains: Chains, thin: int, trace: np.ndarray | None) -> tuple[np.ndarray, Verdict]:
    """Extend a trace, or begin one. A model that costs next to nothing gets more draws than it needs."""
    most_draws = min(_MOST_DRAWS, _MOST_NUMBERS / (chains.sampler.size + 2)) / chains.count
    most = max(int(min(budget(chains) / thin, most_draws)), 100) + (0 if trace is None else len(trace))
    cheap = trivial_steps(chains) * chains.count / thin
    draws = min(
        max(math.ceil(min(max(cheap, _FEWEST_FIRST_DRAWS), _MOST_FIRST_DRAWS) / chains.count), 100), most
    )
    while True:
        more = chains.advance(draws, thin)
        trace = more if trace is None else np.concatenate([trace, more])
        warmup.check_drift(chains)
        verdict = judge(
            chains.sampler.layout, trace, _MARGIN * WANTED_SIZE, 1 + (LARGEST_R_HAT - 1) / _MARGIN
        )
        if verdict.shortfall <= 1 or len(trace) >= most:
            return trace, verdict._replace(shortfall=verdict.shortfall / _MARGIN)
        draws = min(math.ceil(len(trace) * (min(1.25 * verdict.shortfall, 4.0) - 1)), most - len(trace))
