"""Give each of several narrow peaks an integration of its own, over the part of space that is nearest it."""

from dataclasses import replace

import numpy as np

from ergode.engine.expression import Expression, cast, element, symbol
from ergode.engine.functions import all_of, total
from ergode.engine.runner import Runner
from ergode.formulas.parameters import Parameters
from ergode.formulas.scope import Term
from ergode.integration import peaks
from ergode.integration.goal import Goal, shortfall
from ergode.integration.integrand import Box, Integrand
from ergode.integration.maps import CONTROLS, Map
from ergode.integration.peaks import Peak
from ergode.integration.solve import Integration
from ergode.integration.tally import FEWEST_HITS
from ergode.results import Estimate, shaped

_FEWEST_EVALUATIONS_A_PART = 2**15
# Even points find a peak that fills this share of the box.
_BROAD = 1e-3
# A map that covers k peaks also covers k^axes places between them, which matters only on more axes than this.
_FEW_AXES = 3
_SHARE_WORTH_A_WARNING = 0.01
_TOO_MANY = (
    "The integrand has too many separate peaks, and the points missed some, such as the one at {place}. "
    "Split the bounds, or integrate one of several symmetric copies and multiply."
)


def integrate(integrand: Integrand, goal: Goal, method: str, seed: int, runner: Runner) -> Estimate:
    """By one of the methods that adapt."""
    box = integrand.box
    found = peaks.find(integrand) if goal.budget >= 2 * _FEWEST_EVALUATIONS_A_PART else []
    even = Map.against(np.zeros((len(box), 2)))
    narrow = [peak for peak in found if _chance(even, box, peak) < _BROAD]
    may_split = narrow and len(found) <= min(peaks.MOST_PEAKS, goal.budget / _FEWEST_EVALUATIONS_A_PART)
    if may_split and (len(box) > _FEW_AXES or not goal.has_tolerance):
        return _by_parts(integrand, found, goal, seed, runner, 0)
    first = replace(goal, budget=goal.budget * 3 // 4) if may_split else goal
    whole = Integration(integrand, first, method, seed, runner, keep=False)
    estimate = whole.solve()
    for peak in narrow:
        hits, share = (
            _chance(whole.map, box, peak) * whole.run.count,
            np.exp(peak.log_mass - found[0].log_mass),
        )
        if hits < FEWEST_HITS and may_split and share > 0.1 * whole.run.tally.merit:
            return _by_parts(integrand, found, goal, seed, runner, estimate.evaluations)
        if hits < 1 and share > _SHARE_WORTH_A_WARNING and estimate.converged:
            return _in_doubt(estimate, _TOO_MANY.format(place=box.show(peak.centre)))
    return estimate


def _in_doubt(estimate: Estimate, reason: str, stopped: str = "doubt") -> Estimate:
    return replace(estimate, converged=False, stopped=stopped, notes=(reason, *estimate.notes))


def _chance(through: Map, box: Box, peak: Peak) -> float:
    """That a point drawn through the map lies within two widths of the peak, on every axis."""
    ends = box.shares(np.clip(peak.centre + np.outer([-2, 2], peak.widths), box.lows, box.highs))
    spans = [
        np.ptp(np.interp(pair, row, CONTROLS)) for pair, row in zip(ends.T, through.controls, strict=True)
    ]
    return float(np.prod(spans))


def _around(box: Box, peak: Peak) -> np.ndarray:
    """The controls of a map that follows the peak, with heavier tails than a normal law's."""
    from scipy import special  # Slow to import.

    first, last = special.ndtr(np.arcsinh((np.array([box.lows, box.highs]) - peak.centre) / peak.widths))
    places = peak.centre + peak.widths * np.sinh(special.ndtri(first + CONTROLS[1:-1, None] * (last - first)))
    return np.sort(np.vstack([np.zeros(len(box)), box.shares(places), np.ones(len(box))]), axis=0).T.copy()


def _nearest(integrand: Integrand, own: Peak, found: list[Peak]) -> Integrand:
    """The integrand where a normal curve fitted to `own` is above the others'. All parts share one kernel."""
    name, axes = "_ergode_peaks", len(integrand.box)
    ordered = [own, *(peak for peak in found if peak is not own)]
    rows = np.array([[*peak.centre, *(0.5**0.5 / peak.widths), peak.height] for peak in ordered])

    def depth(row: int) -> Expression:
        entries = [element(f"{name}[]", row * rows.shape[1] + column) for column in range(rows.shape[1])]
        offsets = [
            (symbol(x) - entries[axis]) * entries[axes + axis] for axis, x in enumerate(integrand.box.names)
        ]
        return total([each * each for each in offsets]) - entries[-1]

    within = all_of(depth(0) < depth(row) for row in range(1, len(rows)))
    return replace(
        integrand,
        region=(
            Term("`where`", cast(within))
            if integrand.region is None
            else replace(integrand.region, value=cast(within & integrand.region.value))
        ),
        parameters=Parameters({**integrand.parameters.values, name: rows}, reserved=()),
    )


def _by_parts(
    integrand: Integrand, found: list[Peak], goal: Goal, seed: int, runner: Runner, spent: int
) -> Estimate:
    """Relative errors that suit each part suit their sum, unless parts cancel. Then they are run again."""
    generator, rounds = np.random.default_rng(seed), []
    asked = goal if integrand.log else replace(goal, atol=goal.atol / len(found) ** 0.5)
    while True:
        parts = []
        for index, peak in enumerate(found):
            share = replace(asked, budget=(goal.budget - spent) // (len(found) - index))
            part, controls = _nearest(integrand, peak, found), _around(integrand.box, peak)
            own_seed = int(generator.integers(2**63))
            parts.append(
                Integration(part, share, "vegas", own_seed, runner, False, controls=controls).solve()
            )
            spent += parts[-1].evaluations
        estimate, missed = _summed(parts, integrand, goal)
        rounds.append((spent, estimate.value, estimate.stderr))
        estimate = replace(estimate, evaluations=spent, seed=seed, rounds=rounds)
        if missed <= 1 or estimate.stopped == "doubt":
            return estimate
        if len(rounds) > 2 or 4 * spent > goal.budget or not estimate.converged:
            looks_zero = not integrand.log and bool(np.any(abs(estimate.value) < 3 * estimate.stderr))
            return _in_doubt(replace(estimate, notes=()), goal.missed(spent, missed, looks_zero), "budget")
        asked = replace(asked, rtol=asked.rtol / (2 * missed), atol=asked.atol / 2)


def _summed(parts: list[Estimate], integrand: Integrand, goal: Goal) -> tuple[Estimate, float]:
    """The sum, and the worst ratio of its error to the tolerance."""
    values, errors, biases = (
        np.array([np.ravel(getattr(part, name)) for part in parts]) for name in ("value", "stderr", "bias")
    )
    value, shares = values.sum(axis=0), np.ones_like(values)
    allowed = goal.allowed(value, abs(values).sum(axis=0))
    if integrand.log:
        value, allowed = np.logaddexp.reduce(values), np.full_like(value, max(goal.atol, goal.rtol))
        shares = np.exp(values - value)
    # A component that lives on one peak is 0 all over the others.
    empty = (shares * values == 0) & np.isinf(errors) & np.isfinite(errors).any(axis=0)
    errors = np.where(empty, 0.0, errors) * np.where(empty, 1.0, shares)
    error = np.hypot.reduce(errors)
    missed = shortfall(error, allowed) if goal.has_tolerance else 0.0
    # A part that fell short does no harm if the whole is within the tolerance, with room for its doubt.
    doubtful = [
        part
        for part, own, blank in zip(parts, errors, empty, strict=True)
        if not (part.converged or blank.any())
        and (
            missed > 1 or (part.stopped != "budget" and (10 * own > allowed).any()) or not goal.has_tolerance
        )
    ]
    return replace(
        parts[0],
        value=shaped(value, integrand.shape),
        stderr=shaped(error, integrand.shape),
        bias=shaped((shares * biases).sum(axis=0), integrand.shape),
        stopped=doubtful[0].stopped if doubtful else goal.met_by(error) if goal.has_tolerance else "budget",
        converged=not doubtful,
        notes=doubtful[0].notes if doubtful else (),
        details={
            **parts[0].details,
            "training": sum(part.details["training"] for part in parts),
            "peaks": len(parts),
        },
    ), missed
