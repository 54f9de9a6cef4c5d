"""Widen the intervals of a linear drift whose data span only a few relaxation times.

A short series seems to revert faster than it does, to a mean near its own. So the root of a likelihood ratio
is not a standard normal's size. Without any reversion it has Dickey and Fuller's law, whose quantiles are
greater by about 0.9 at every level. That excess fades as the reversion becomes significant.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression, cast, symbol
from ergode.filtering.structure import Prepared, linear_forms
from ergode.fitting.likelihood import Optimum, depth_of
from ergode.fitting.steps import gaussian_moments
from ergode.formulas.discrete import DiscreteEquations
from ergode.formulas.equations import Equations
from ergode.paths.kernels import cached

# The second was chosen so that simulated intervals cover at their level over any span.
_EXCESS, _FADING = 0.9, 2.5
_STEP, _ROWS_FOR_THE_GAP = 1e-4, 1000


def _drift(equations: Equations, name: str) -> Expression | None:
    if not isinstance(equations, DiscreteEquations):
        return equations.drift.get(name)
    moments = gaussian_moments([equations.step[name].expression]) if name in equations.step else None
    return None if moments is None else cast(moments[0][0])


def _linear_drifts(equations: Equations) -> list[tuple[Prepared, set[str], set[str]]]:
    """Each slope, with its symbols and the level's, where a variable's drift depends only on itself."""
    found = []
    for name in equations.names:
        drift = _drift(equations, name)
        if drift is None or graph.symbols_in(drift) & {*equations.names} != {name}:
            continue
        if (forms := linear_forms([drift], {symbol(name)}.__contains__)) is not None:
            slope, level = forms[0][symbol(name)], forms[0].get(None, cast(0.0))
            if "t" not in graph.symbols_in(slope):
                found.append((Prepared([slope]), graph.symbols_in(slope), graph.symbols_in(level)))
    return found


class Reversion:
    """`values` are the parameters as formulas read them. `series` has a number for each of the `times`."""

    def __init__(
        self, equations: Equations, values: Mapping[str, Any], times: np.ndarray, series: Any = 0
    ) -> None:
        self._drifts = cached(equations.cache, _linear_drifts, lambda: _linear_drifts(equations))
        self._values, self._series = values, np.max(series) + 1
        gaps = abs(np.diff(times[:_ROWS_FOR_THE_GAP]))
        self._gap = np.sort(gaps)[len(gaps) // 2] if len(gaps) else 0.0
        self._is_discrete = isinstance(equations, DiscreteEquations)

    def _changes(self, slope: Prepared, optimum: Optimum, axes: list[int]) -> tuple[float, np.ndarray]:
        """The share of a deviation that one gap removes, and the derivatives of that along some axes."""
        names = [optimum.free.labels[axis] for axis in axes]
        values = {**self._values, **dict(zip(names, optimum.estimate[axes].tolist(), strict=True))}

        def removed(**changes: float) -> float:
            (value,) = slope(values | changes)
            return float(1 - value if self._is_discrete else -np.expm1(value * self._gap))

        share, steps = removed(), _STEP * np.sqrt(optimum.covariance.diagonal()[axes])
        moved = [removed(**{name: values[name] + step}) for name, step in zip(names, steps, strict=True)]
        return share, (np.array(moved) - share) / steps

    def allowed_for(self, optimum: Optimum, level: float) -> Optimum:
        labels = optimum.free.labels
        found = np.zeros((2, len(labels)))
        for slope, in_slope, in_level in self._drifts:
            rates = [axis for axis, label in enumerate(labels) if label in in_slope]
            means = [axis for axis, label in enumerate(labels) if label in in_level - in_slope]
            if not (rates and means):  # If either is known, the usual intervals are about right.
                continue
            share, changes = self._changes(slope, optimum, rates)
            if (variance := changes @ optimum.covariance[rates][:, rates] @ changes) > 0:
                beyond = max(share * share / variance - (depth_of(level) + _EXCESS) ** 2, 0.0)
                excess = _EXCESS * _FADING / (_FADING + beyond) / math.sqrt(self._series)
                # A rate is overestimated, so only its slow end moves.
                found[:, means], found[(changes < 0).astype(int), rates] = excess, excess
        return replace(optimum, allowances=found)
