"""Draw until the chains have converged or a budget ends, and say what is wrong if they have not."""

import math
from typing import NamedTuple

import numpy as np

from ergode.mcmc import convergence, warmup
from ergode.mcmc.driver import Chains
from ergode.mcmc.unknowns import Layout, labels_of, size_of

LARGEST_R_HAT = 1.01
# The least effective size that ends a run, and the least that passes when the user sets its length.
WANTED_SIZE, PASSABLE_SIZE = 2000, 400
# Other programs estimate these figures slightly differently, so a run does not stop right at the line.
_MARGIN = 1.15
_SCREENED_DRAWS, _ALWAYS_JUDGED, _CLEAR = 4000, 4, 0.5
# Budgets count work and not time, so that a seed always gives the same draws. Work is in additions.
_MOST_WORK, _TRIVIAL_WORK = 1e12, 3e8
_MOST_CALLS = {"interpreter": 600_000, "noisy": 200_000}
_MOST_DRAWS, _MOST_NUMBERS = 1_000_000, 60_000_000
_FEWEST_FIRST_DRAWS, _MOST_FIRST_DRAWS = 4000, 80_000


class Verdict(NamedTuple):
    """`shortfall` is the factor by which the run should grow; up to 1, all is well."""

    shortfall: float
    complaint: str
    failing: np.ndarray


def budget(chains: Chains) -> float:
    """The most steps that each chain makes by default, in warm-up and again after it."""
    return (_MOST_CALLS[chains.tier] if chains.in_python else _MOST_WORK / chains.cost) / chains.count


def trivial_steps(chains: Chains) -> float:
    """The steps that each chain can make in about the time that any call takes anyway."""
    return 0.0 if chains.in_python else _TRIVIAL_WORK / (chains.cost * chains.count)


def _judged(layout: Layout, trace: np.ndarray, rows: np.ndarray, wanted: float, largest: float) -> Verdict:
    found = convergence.diagnose(trace[:, rows].transpose(1, 2, 0))
    least, r_hat, still = found.least, np.fmax(found.r_hat, 0.0), np.isnan(found.r_hat)
    for unknown in layout if still.any() else ():  # Among many labels, such as a mixture's, some are certain.
        if unknown.whole and np.ptp(trace[:, unknown.rows], axis=(0, 2)).any():
            least[still & (rows >= unknown.offset) & (rows < unknown.rows.stop)] = np.inf
    shortfalls = np.maximum(wanted / least, (r_hat - 1) / (largest - 1))
    worst = int(shortfalls.argmax())
    label, failing = labels_of(layout)[rows[worst]], rows[shortfalls > 1]
    if still[worst] and len(failing):
        return Verdict(np.inf, f"{label} never moves", failing)
    return Verdict(
        float(shortfalls[worst]),
        f"{label} has an R-hat of {r_hat[worst]:.3f} and an effective size of {least[worst]:,.0f}, "
        f"where under {LARGEST_R_HAT} and over {min(wanted, WANTED_SIZE):,.0f} are wanted",
        failing,
    )


def _doubtful(trace: np.ndarray, wanted: float, largest: float) -> np.ndarray:
    """The worst few entries, and all others but those that a glance shows to pass by a wide margin."""
    if trace.shape[1] <= 2 * _ALWAYS_JUDGED or len(trace) < 100 or trace.shape[2] < 4:
        return np.arange(trace.shape[1])
    r_hat, size = convergence.glance(trace)
    shortfalls = np.maximum(wanted / size, (r_hat - 1) / (largest - 1))
    return np.sort(np.argsort(shortfalls)[min((shortfalls < _CLEAR).sum(), len(size) - _ALWAYS_JUDGED) :])


def judge(
    layout: Layout,
    trace: np.ndarray,
    wanted: float,
    largest: float = LARGEST_R_HAT,
    rows: np.ndarray | None = None,
) -> Verdict:
    """Judge the unknowns in a trace `(draw, column, chain)`, or some of their entries."""
    rows = _doubtful(trace[:, : size_of(layout)], wanted, largest) if rows is None else rows
    if len(trace) < convergence.LEAST_DRAWS:
        return Verdict(np.inf, f"{len(trace)} draws a chain are too few to tell", rows)
    # If every so-manieth draw is enough for an entry, then all are, and most of the work is saved.
    stride = max(min(len(trace) * trace.shape[2] // _SCREENED_DRAWS, len(trace) // 100), 1)
    while (verdict := _judged(layout, trace[::stride], rows, wanted, largest)).shortfall > 1 and stride > 1:
        rows, stride = verdict.failing, max(stride // 4, 1)
    return verdict


def _is_within_reach(chains: Chains, verdict: Verdict, steps: int) -> bool:
    """Whether the budget allows a long enough run. A chain worth under two draws may be stuck for good."""
    return verdict.shortfall < min(budget(chains) / steps, WANTED_SIZE / (2 * chains.count))


def run_until_converged(
    chains: Chains, thin: int, trace: np.ndarray | None, may_thin: bool
) -> tuple[np.ndarray, Verdict, int]:
    """Extend a trace, or begin one. A model that costs next to nothing gets more draws than it needs.

    If it `may_thin`, a full trace drops every other draw to make room. The last result is the final `thin`.
    """
    most_draws = min(_MOST_DRAWS, _MOST_NUMBERS / (chains.sampler.size + 2)) / chains.count
    most = max(int(min(budget(chains) / thin, most_draws)), 100) + (0 if trace is None else len(trace))
    cheap = trivial_steps(chains) * chains.count / thin
    draws = min(
        max(math.ceil(min(max(cheap, _FEWEST_FIRST_DRAWS), _MOST_FIRST_DRAWS) / chains.count), 100), most
    )
    verdict = None
    while True:
        more = chains.advance(draws, thin)
        trace = more if trace is None else np.concatenate([trace, more])
        warmup.check_drift(chains)
        aims = chains.sampler.layout, trace, _MARGIN * WANTED_SIZE, 1 + (LARGEST_R_HAT - 1) / _MARGIN
        # While the entries that failed still do, the others need no look.
        if verdict is None or (verdict := judge(*aims, verdict.failing)).shortfall <= 1:
            verdict = judge(*aims)
        is_full = len(trace) >= most
        may_go_on = may_thin and _is_within_reach(chains, verdict, len(trace) * thin)
        if verdict.shortfall <= 1 or (is_full and not may_go_on):
            return trace, verdict._replace(shortfall=verdict.shortfall / _MARGIN), thin
        if is_full:
            trace, thin = trace[(len(trace) - 1) % 2 :: 2], 2 * thin
        draws = min(math.ceil(len(trace) * (min(1.25 * verdict.shortfall, 4.0) - 1)), most - len(trace))
