"""A linear change of variables that lines a diagonal ridge up with the axes, where maps can follow it."""

import functools
from dataclasses import replace

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression, cast, element, symbol
from ergode.engine.functions import all_of, total
from ergode.formulas.scope import Term
from ergode.integration import training
from ergode.integration.integrand import Box, Integrand
from ergode.integration.maps import BINS, Map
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
        flat = Map.against(np.zeros((len(integrand.box), 2)))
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
    """With x = centre + factor @ z, over all z. The box becomes part of the region."""
    box, axes = integrand.box, len(centre)
    name = f"_ergode_frame_{len(integrand.parameters.values)}"  # Frames may nest.
    volume = np.log(np.diag(factor)).sum() if integrand.log else np.diag(factor).prod()
    rows = np.column_stack([factor, centre, box.lows, box.highs, np.full(axes, volume)])

    def entry(axis: int, column: int) -> Expression:
        return element(f"{name}[]", axis * rows.shape[1] + column)

    old = [
        total([entry(axis, axes), *(symbol(box.names[each]) * entry(axis, each) for each in range(axis + 1))])
        for axis in range(axes)
    ]
    moved = functools.partial(graph.substitute, values=dict(zip(box.names, old, strict=True)))
    within = all_of((x > entry(axis, axes + 1)) & (x < entry(axis, axes + 2)) for axis, x in enumerate(old))
    scale = entry(0, axes + 3)
    values = [each + scale if integrand.log else each * scale for each in moved(integrand.components)]
    return replace(
        integrand.with_components(values).with_array(name, rows),
        box=Box(box.names, np.full(axes, -np.inf), np.full(axes, np.inf)),
        region=Term("`where`", cast(within & moved([integrand.inside])[0])),
    )
