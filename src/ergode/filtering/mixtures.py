"""The exact law of what a hidden chain will show: a mixture over its states."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ergode.distributions import Distribution, Normal
from ergode.distributions.special import invert_cdf
from ergode.engine import graph
from ergode.filtering.observations import Observations, Rows
from ergode.filtering.structure import Case
from ergode.formulas.parameters import Parameters


class _Part(NamedTuple):
    """Where `holds`, over `(state, time)`, the value is `offset + scale*law`."""

    holds: np.ndarray
    offset: np.ndarray
    scale: np.ndarray
    law: Distribution

    def cdf(self, point: np.ndarray) -> np.ndarray:
        below = self.law.cdf((point - self.offset) / self.scale)
        return np.where(self.scale > 0, below, 1 - below)


def _part(case: Case, values: dict[str, Any]) -> _Part:
    holds, offset, scale = graph.evaluate(case[:3], values)
    if case.draw is None:
        return _Part(holds, offset, np.ones(()), Normal(0.0, 0.0))
    leaves = np.broadcast_arrays(*graph.evaluate(case.draw.arguments, values))
    return _Part(holds, offset, scale, case.draw.payload.recipe.assemble(iter(leaves)))


def mixture_summary(
    observations: Observations,
    parameters: Parameters,
    rows: Rows,
    at: np.ndarray,
    laws: np.ndarray,
    levels: np.ndarray,
) -> list[np.ndarray]:
    """Means, sds and quantiles by series and time, from the chain's `laws`, `(time, state)`, at some rows."""
    values = {**observations.values(parameters, rows, at), "state": np.arange(laws.shape[1])[:, None]}

    def summary(name: str) -> tuple[np.ndarray, ...]:
        parts = [_part(case, values) for case in observations.cases[name]]

        def mixed(function: Callable[[_Part], np.ndarray]) -> np.ndarray:
            shares = (np.where(part.holds & (laws.T > 0), laws.T * function(part), 0.0) for part in parts)
            return np.sum([share.sum(axis=-2) for share in shares], axis=0)

        if len(broken := np.flatnonzero(np.isnan(mixed(lambda part: part.cdf(np.zeros(())))))):
            raise observations.error(
                parameters, rows, at[broken[0]], {"state": float(laws[broken[0]].argmax())}
            )
        mean = mixed(lambda part: part.offset + part.scale * part.law.mean())
        variance = mixed(
            lambda part: (
                part.scale**2 * part.law.var() + (part.offset + part.scale * part.law.mean() - mean) ** 2
            )
        )
        wanted, whole = np.broadcast_to(levels[:, None], (len(levels), len(at))), observations.is_whole(name)
        ends = np.full(wanted.shape, 0.0 if whole else -np.inf), np.full(wanted.shape, np.inf)
        quantiles = invert_cdf(lambda x: mixed(lambda part: part.cdf(x[:, None])), wanted, *ends, whole)
        return mean, np.sqrt(variance), quantiles.T

    with np.errstate(all="ignore"):
        return [np.array(each) for each in zip(*map(summary, observations.names), strict=True)]
