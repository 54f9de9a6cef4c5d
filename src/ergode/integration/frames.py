"""Changes of variables that let maps follow a diagonal ridge, or many narrow peaks at once."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import INT, Expression, cast, element, symbol, where
from ergode.engine.functions import all_of, floor, log, minimum, total
from ergode.formulas.scope import Term
from ergode.integration import training
from ergode.integration.integrand import Box, Integrand
from ergode.integration.maps import BINS, Map
from ergode.integration.peaks import Peak
from ergode.integration.sampler import Sampler

MOST_AXES = 24
# A ridge counts if it fills less than this share of the volume that its marginals span. Once one is
# found, even a slight tilt that remains is worth another turn, since it gives the weights a heavy tail.
_THIN, _TILTED = 0.4, 0.97
_MOST_TURNS = 5


def turned(sampler: Sampler, through: Map, count: int) -> Integrand | None:
    """The same integral in the variables that make its weight uncorrelated, or None if it nearly is so."""
    found, current = None, sampler
    # A sample that follows the axes sees only the middle of a ridge, so one turn may not be enough.
    for _ in range(_MOST_TURNS):
        integrand = _turned_once(current, through, count, _THIN if found is None else _TILTED)
        if current is not sampler:
            sampler.spent += current.spent
        if integrand is None:
            break
        found, current = integrand, Sampler(integrand, int(sampler.generator.integers(2**63)), sampler.runner)
        flat = Map.flat(len(integrand.box))
        through = training.train(current, flat, count // 8, 1.0, count)
    else:
        sampler.spent += current.spent
    return found


def _turned_once(sampler: Sampler, through: Map, count: int, share: float) -> Integrand | None:
    axes = len(through.controls)
    _, bins, log_weights = training.weighed(sampler, through, count)
    if len(log_weights) < 16 * axes:
        return None
    weights = np.sqrt(training.capped(log_weights, 16 * axes)[0])
    # An end bin may reach very far, and its weight lies at its inner edge.
    start, slope, bend = through.table.transpose(1, 0, 2)
    middles = start + slope / 2 + bend / 4
    middles[:, 0], middles[:, -1] = start[:, 1], start[:, -1]
    places = sampler.integrand.box.place(middles.T)[0].T
    points = np.take_along_axis(places, bins % BINS, axis=1)
    centre = np.average(points, axis=1, weights=weights)
    try:
        factor = np.linalg.cholesky(np.cov(points, aweights=weights, bias=True))
    except np.linalg.LinAlgError:
        return None
    if not np.prod(np.diag(factor) / np.linalg.norm(factor, axis=1)) < share:
        return None
    return _in_frame(sampler.integrand, centre, factor)


def _in_frame(integrand: Integrand, centre: np.ndarray, factor: np.ndarray) -> Integrand:
    """With x = centre + factor @ z, over all z."""
    box, axes = integrand.box, len(centre)
    name = f"_ergode_frame_{len(integrand.parameters.values)}"  # Frames may nest.
    volume = np.log(np.diag(factor)).sum() if integrand.log else np.diag(factor).prod()
    rows = np.column_stack([factor, centre, np.full(axes, volume)])

    def entry(axis: int, column: int) -> Expression:
        return element(f"{name}[]", axis * rows.shape[1] + column)

    old = [
        total([entry(axis, axes), *(symbol(box.names[each]) * entry(axis, each) for each in range(axis + 1))])
        for axis in range(axes)
    ]
    whole = Box(box.names, np.full(axes, -np.inf), np.full(axes, np.inf))
    return _changed(integrand.with_array(name, rows), whole, old, entry(0, axes + 1))


def stacked(integrand: Integrand, found: list[Peak]) -> Integrand:
    """The same integral with the peaks laid over each other. A new first axis says which one a point is at.

    The other axes count widths from its centre. The peaks share each place as Cauchy's curves around them
    would, along with a broad one that takes what lies far from all.
    """
    box, name, axes = integrand.box, "_ergode_stack", len(integrand.box)
    centres = np.array([peak.centre for peak in found])
    spans = np.where(box.open_ends > 0, 1 + centres.std(axis=0), box.lengths / 2)
    middle = np.where(box.open_ends > 0, centres.mean(axis=0), box.origins + spans)
    widths, spare = np.array([*(peak.widths for peak in found), spans]), 1 + len(found) // 8
    volumes = np.log(widths).sum(axis=1)
    weights = np.exp(volumes.min() - volumes) * np.append(np.ones(len(found)), spare)
    rows = np.column_stack([np.vstack([centres, middle]), widths, 1 / widths, weights, volumes])

    def entry(row: Any, column: int) -> Expression:
        return element(f"{name}[]", row * rows.shape[1] + column)

    def curve(row: Any) -> Expression:
        offsets = ((x - entry(row, axis)) * entry(row, 2 * axes + axis) for axis, x in enumerate(old))
        return entry(row, 3 * axes) / math.prod(1 + each * each for each in offsets)

    names = ("the number of the peak", *(f"widths from its centre along {x}" for x in box.names))
    own = cast(minimum(floor(symbol(names[0])), len(found)), INT)
    old = [entry(own, axis) + symbol(x) * entry(own, axes + axis) for axis, x in enumerate(names[1:])]
    share = curve(own) / (total(map(curve, range(len(rows)))) + 1e-300) / where(own < len(found), 1, spare)
    volume = entry(own, 3 * axes + 1)
    whole = Box(
        names,
        np.array([0, *[-np.inf] * axes]),
        np.array([len(found) + spare, *[np.inf] * axes]),
    )
    scale = volume + log(share) if integrand.log else np.exp(volume) * share
    return _changed(integrand.with_array(name, rows), whole, old, scale)


def _changed(integrand: Integrand, box: Box, old: list[Expression], scale: Expression) -> Integrand:
    """Over a new box, of which the old variables are formulas. The old box becomes part of the region."""
    earlier, name = integrand.box, f"_ergode_box_{len(integrand.parameters.values)}"
    moved = functools.partial(graph.substitute, values=dict(zip(earlier.names, old, strict=True)))
    within = all_of(
        (x > element(f"{name}[]", 2 * axis)) & (x < element(f"{name}[]", 2 * axis + 1))
        for axis, x in enumerate(old)
    )
    values = [each + scale if integrand.log else each * scale for each in moved(integrand.components)]
    return replace(
        integrand.with_components(values).with_array(name, np.column_stack([earlier.lows, earlier.highs])),
        box=box,
        region=Term("`where`", cast(within & moved([integrand.inside])[0])),
    )
