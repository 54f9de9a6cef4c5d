"""Give spikes and narrow peaks integrations of their own, and add them up."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ergode.engine.expression import Expression, cast, element, symbol
from ergode.engine.functions import all_of, log1p, total
from ergode.engine.runner import Runner
from ergode.formulas.scope import Term
from ergode.integration import frames, peaks, spikes
from ergode.integration.goal import Goal, shortfall
from ergode.integration.integrand import Box, Integrand
from ergode.integration.maps import CONTROLS
from ergode.integration.peaks import Peak
from ergode.integration.sobol import MOST_DIMENSIONS
from ergode.integration.solve import Integration
from ergode.integration.tally import FEWEST_HITS
from ergode.results import Estimate, shaped

# Integrates to a goal, from a seed.
Part = Callable[[Goal, int], Estimate]

_FEWEST_EVALUATIONS_A_PART = 2**15
# A map that covers k peaks also covers k^axes places between them, which matters only on more axes than this.
_FEW_AXES = 3
# The logarithm of the share of one part's error that is harmless in another. It is small, since a part that
# has not yet found its weight looks far lighter than it is.
_HARMLESS = -7.0
_SHARE_WORTH_A_WARNING = 0.01
# As the inverse hyperbolic sine of the distance in widths.
_FARTHEST_TAIL = 25
_TOO_MANY = (
    "The integrand has too many separate peaks, and the points missed some, such as the one at {place}. "
    "Split the bounds, or integrate one of several symmetric copies and multiply."
)


def integrate(integrand: Integrand, goal: Goal, method: str, seed: int, runner: Runner) -> Estimate:
    """By one of the methods that adapt."""
    if goal.budget < 2 * _FEWEST_EVALUATIONS_A_PART:
        return _over_peaks(integrand, [], method, runner, goal, seed)
    layers = spikes.layers(integrand)
    if not 0 < len(layers) <= goal.budget / _FEWEST_EVALUATIONS_A_PART:
        return _over_peaks(integrand, peaks.find(integrand), method, runner, goal, seed)
    parts: list[Part] = []
    for layer in layers:
        if layer.is_listed:
            parts += _parts_around(layer.integrand, layer.peaks, runner)
        else:
            found = layer.peaks or peaks.find(layer.integrand)
            parts.append(functools.partial(_over_peaks, layer.integrand, found, method, runner))
    return _by_parts(integrand, parts, goal, seed, 0)


def _over_peaks(
    integrand: Integrand, found: list[Peak], method: str, runner: Runner, goal: Goal, seed: int
) -> Estimate:
    """With one map if that covers the peaks, and otherwise by parts."""
    box = integrand.box
    narrow = [peak for peak in found if peaks.is_narrow(box, peak)]
    may_split = narrow and len(found) <= min(peaks.FEW_PEAKS, goal.budget / _FEWEST_EVALUATIONS_A_PART)
    if may_split and (len(box) > _FEW_AXES or not goal.has_tolerance):
        return _by_parts(integrand, _parts_around(integrand, found, runner), goal, seed, 0)
    first = replace(goal, budget=goal.budget * 3 // 4) if may_split else goal
    whole = Integration(integrand, first, method, seed, runner, keep=False)
    estimate = whole.solve()
    for peak in narrow:
        hits = peaks.chance(whole.map, box, peak) * whole.run.count
        share = np.exp(peak.log_mass - found[0].log_mass)
        if hits < FEWEST_HITS and may_split and share > 0.1 * whole.run.tally.merit:
            return _by_parts(
                integrand, _parts_around(integrand, found, runner), goal, seed, estimate.evaluations
            )
        if hits < 1 and share > _SHARE_WORTH_A_WARNING and estimate.converged:
            has_room = goal.budget - estimate.evaluations >= _FEWEST_EVALUATIONS_A_PART
            if has_room and len(found := peaks.find(integrand, peaks.MOST_PEAKS)) <= peaks.MOST_PEAKS:
                return _by_parts(
                    integrand, _parts_around(integrand, found, runner), goal, seed, estimate.evaluations
                )
            return _in_doubt(estimate, _TOO_MANY.format(place=box.show(peak.centre)))
    return estimate


def _parts_around(integrand: Integrand, found: list[Peak], runner: Runner) -> list[Part]:
    def solve(peak: Peak, goal: Goal, seed: int) -> Estimate:
        part = _nearest(integrand, peak, found) if found[1:] else integrand
        estimate = Integration(
            part, goal, "vegas", seed, runner, keep=False, controls=_around(integrand.box, peak)
        ).solve()
        return replace(estimate, details={**estimate.details, "peaks": 1})

    if len(found) > peaks.FEW_PEAKS and len(integrand.box) < MOST_DIMENSIONS:
        return [functools.partial(_all_at_once, integrand, found, runner)]
    return [functools.partial(solve, peak) for peak in found]


def _all_at_once(integrand: Integrand, found: list[Peak], runner: Runner, goal: Goal, seed: int) -> Estimate:
    """In order of mass, so that the map of the axis that picks a peak can follow their weights."""
    stack = frames.stacked(integrand, sorted(found, key=lambda peak: -peak.log_mass))
    axes = len(stack.box)
    controls = _around(stack.box, Peak(np.zeros(axes), np.ones(axes), 0.0, peaks.NORMAL_POWER))
    controls[0] = CONTROLS
    estimate = Integration(stack, goal, "auto", seed, runner, keep=False, turns=0, controls=controls).solve()
    return replace(estimate, details={**estimate.details, "peaks": len(found)})


def _in_doubt(estimate: Estimate, reason: str, stopped: str = "doubt") -> Estimate:
    return replace(estimate, converged=False, stopped=stopped, notes=(reason, *estimate.notes))


def _around(box: Box, peak: Peak) -> np.ndarray:
    """The controls of a map that follows the peak, and whose bins widen steadily far beyond it."""
    ends = np.arcsinh((np.array([box.lows, box.highs]) - peak.centre) / peak.widths)
    first, last = np.clip(ends, -_FARTHEST_TAIL, _FARTHEST_TAIL)
    grid = np.linspace(first, last, 2000, axis=1)
    # Points in the tails are wasted on every axis, so many axes get fewer.
    totals = np.cumsum(np.exp(-grid * grid / 2) + 0.5 / (len(box) + 1) / (1 + grid * grid / 9), axis=1)
    inner = [np.interp(CONTROLS[1:-1] * own[-1], own, row) for own, row in zip(totals, grid, strict=True)]
    places = peak.centre + peak.widths * np.sinh(np.transpose(inner))
    return np.sort(np.vstack([np.zeros(len(box)), box.shares(places), np.ones(len(box))]), axis=0).T.copy()


def _nearest(integrand: Integrand, own: Peak, found: list[Peak]) -> Integrand:
    """The integrand where the curve fitted to `own` is above the others'. All parts share one kernel."""
    name, axes = "_ergode_peaks", len(integrand.box)
    rows = np.array(
        [
            [*peak.centre, *((0.5 / peak.power) ** 0.5 / peak.widths), peak.power, peak.height]
            for peak in (own, *(peak for peak in found if peak is not own))
        ]
    )
    # Heavy tails reach along the axes, far into the other peaks' side of space.
    is_heavy = any(peak.power < peaks.NORMAL_POWER for peak in found)

    def depth(row: int) -> Expression:
        entries = [element(f"{name}[]", row * rows.shape[1] + column) for column in range(rows.shape[1])]
        offsets = [
            (symbol(x) - entries[axis]) * entries[axes + axis] for axis, x in enumerate(integrand.box.names)
        ]
        return entries[-2] * total(log1p(x * x) if is_heavy else x * x for x in offsets) - entries[-1]

    within = all_of(depth(0) < depth(row) for row in range(1, len(rows)))
    return replace(
        integrand.with_array(name, rows),
        region=(
            Term("`where`", cast(within))
            if integrand.region is None
            else replace(integrand.region, value=cast(within & integrand.region.value))
        ),
    )


def _by_parts(integrand: Integrand, parts: list[Part], goal: Goal, seed: int, spent: int) -> Estimate:
    """Relative errors that suit each part suit their sum, unless parts cancel. Then they are run again."""
    generator, rounds = np.random.default_rng(seed), []
    asked = goal if integrand.log else replace(goal, atol=goal.atol / len(parts) ** 0.5)
    while True:
        found, harmless = [], goal.harmless
        for index, part in enumerate(parts):
            share = replace(asked, budget=(goal.budget - spent) // (len(parts) - index), harmless=harmless)
            found.append(part(share, int(generator.integers(2**63))))
            spent += found[-1].evaluations
            if found[-1].converged:
                with np.errstate(divide="ignore"):
                    error = np.log(found[-1].stderr) + (found[-1].value if integrand.log else 0)
                harmless = max(harmless, np.min(error) + _HARMLESS)
        estimate, missed = _summed(found, integrand, goal)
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
    if integrand.log:
        value = np.logaddexp.reduce(values)
        allowed, shares = goal.allowed_in_logarithm(value), np.exp(values - value)
    else:
        value, shares = values.sum(axis=0), np.ones_like(values)
        allowed = goal.allowed(value, abs(values).sum(axis=0))
    # A component that lives on one peak is 0 all over the others.
    empty = (values == (-np.inf if integrand.log else 0)) & np.isinf(errors) & np.isfinite(errors).any(axis=0)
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
            "peaks": sum(part.details.get("peaks", 0) for part in parts),
        },
    ), missed
