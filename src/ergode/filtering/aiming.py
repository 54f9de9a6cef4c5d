"""Aim the random starts of a model without any noise, such as an ODE with unknown rates, at the data.

There a path is a function of its start, and resampling gains nothing. So starts come from a mixture of their
own law and of Student's laws, which pilots fit to the rows where fewest count. Weights make up for it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ergode.distributions import Distribution, distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.filtering.observations import RENEW, Hidden, Rows, all_keys, key_for
from ergode.filtering.particles import ParticleFilter, Settings
from ergode.filtering.renewal import closed, noisy, opened
from ergode.filtering.structure import draws_in

_PILOT, _FEWEST_PARTICLES, _MOST_ROUNDS = 4000, 500, 12
# Pilots go on until this share of their particles counts in every row.
_THIN = 0.03
# In log density under the usual: a start that no number of plain draws would reach.
_IDLE = 100.0
_FREEDOM, _FITTED_TO_EACH = 4, 10


def _random_starts(hidden: Hidden) -> dict[str, Expression]:
    starts = hidden.system.equations.start
    return {name: term.expression for name, term in starts.items() if draws_in(term.expression)}


def can_aim(hidden: Hidden, rows: Rows, settings: Settings) -> bool:
    """Whether only the start is random, and its draws are continuous and independent."""
    if noisy(hidden.system.equations) or rows.earlier or any(settings.guide):
        return False
    draws = draws_in(*_random_starts(hidden).values())
    is_plain = not any(distribution_of(each).is_whole or draws_in(*each.arguments) for each in draws)
    return bool(draws) and is_plain and settings.particles >= _FEWEST_PARTICLES


class _Mixture:
    """Of the draws' own law and others, in equal shares. Points are `(draw, particle)`, without ends."""

    def __init__(self, hidden: Hidden, generator: np.random.Generator) -> None:
        self.starts, self._values, self._generator = _random_starts(hidden), hidden.system.values(), generator
        self._laws: dict[Any, Distribution] = {
            each.payload: each.payload.recipe.assemble(iter(graph.evaluate(each.arguments, self._values)))
            for each in graph.walk(self.starts.values())
            if each.operation == "draw"
        }
        self._ends = [[float(end) for end in law.support()] for law in self._laws.values()]
        self._others: list[tuple[np.ndarray, np.ndarray]] = []
        self._latest = np.empty(0)

    def add(self, weights: np.ndarray) -> None:
        """Fit a law to the latest points. The heaviest count alike, lest it shrink onto one of them."""
        points, possible = self._latest, np.sort(weights[weights > 0])
        least = possible[-min(_FITTED_TO_EACH * len(points), len(possible))]
        weights = np.minimum(weights, least) / least
        mean = np.einsum("ip,p->i", points, weights)[:, None] / weights.sum()
        covariance = np.einsum("ip,jp,p->ij", points - mean, points - mean, weights) / weights.sum()
        # If hardly any are possible, the gap between the points is the only scale to go by.
        blur = points.var(axis=1) / len(weights) ** (2 / len(points)) * (len(possible) <= 2 * len(points))
        self._others.append(
            (mean, np.linalg.cholesky(covariance + np.diag(blur + 1e-10 * covariance.diagonal())))
        )

    def draw(self, count: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Starts and their log weights."""
        from scipy import special  # Slow to import, and most filters never aim.

        laws, parts = self._laws.values(), len(self._others) + 1
        plain = [law.sample(count, self._generator, threads=1) for law in laws]
        self._latest = points = np.array(
            [opened(each, *ends) for each, ends in zip(plain, self._ends, strict=True)]
        )
        for number, (mean, root) in enumerate(self._others, start=1):
            normals = self._generator.standard_normal(points[:, number::parts].shape)
            scales = np.sqrt(_FREEDOM / self._generator.chisquare(_FREEDOM, normals.shape[1]))
            points[:, number::parts] = mean + np.einsum("ij,jp->ip", root, normals * scales)
        drawn = np.array([closed(each, *ends) for each, ends in zip(points, self._ends, strict=True)])
        own = np.sum([law.logpdf(each) for law, each in zip(laws, drawn, strict=True)], axis=0)
        own += sum(map(_log_slope, points, self._ends))
        logs = [own, *(_log_student(points - mean, root) for mean, root in self._others)]
        with np.errstate(all="ignore"):
            shares = np.bincount(np.arange(count) % parts)[:, None] / count
            log_weights = own - special.logsumexp(logs, axis=0, b=shares)
        # Heavy tails reach starts that count for nothing, and at which the dynamics might overflow.
        is_idle = ~(own > np.nanmedian(own[::parts]) - _IDLE) | np.isnan(log_weights)
        draws = dict(zip(self._laws, np.where(is_idle, plain, drawn), strict=True))
        starts = graph.evaluate(self.starts.values(), self._values | draws)
        return dict(zip(self.starts, starts, strict=True)), np.where(is_idle, -np.inf, log_weights)


def _log_slope(points: np.ndarray, ends: list[float]) -> np.ndarray:
    """Of `closed`."""
    from scipy import special

    low, high = ends
    if np.isfinite(ends).all():
        return np.log(high - low) + special.log_expit(points) + special.log_expit(-points)
    return points * (int(low > -np.inf) - int(high < np.inf))


def _log_student(offsets: np.ndarray, root: np.ndarray) -> np.ndarray:
    from scipy import special

    size, squares = len(root), np.square(np.einsum("ij,jp->ip", np.linalg.inv(root), offsets)).sum(axis=0)
    scale = np.log(special.poch(_FREEDOM / 2, size / 2)) - size / 2 * np.log(_FREEDOM * np.pi)
    return scale - np.log(root.diagonal()).sum() - (_FREEDOM + size) / 2 * np.log1p(squares / _FREEDOM)


def aimed_filter(hidden: Hidden, rows: Rows, settings: Settings) -> ParticleFilter:
    """A filter that is ready to run. Its likelihood is unbiased, since it shares no draws with the pilots."""
    mixture = _Mixture(hidden, np.random.default_rng(key_for(all_keys(settings.seed), RENEW)))
    settings = replace(settings, threshold=0.0, known=tuple(mixture.starts))
    pilot = replace(settings, particles=min(settings.particles, _PILOT), moments=False)
    for _ in range(_MOST_ROUNDS):
        run = ParticleFilter(hidden, rows, pilot, *mixture.draw(pilot.particles))
        fewest, thinnest = _THIN * pilot.particles, None
        for first, _, batch in run.batches():
            for size, weights in zip(run.ess[first:], batch, strict=False):
                # Once nearly all weights have underflowed, a row has too little to show the way.
                if size < fewest and (thinnest is None or np.count_nonzero(weights) > _FITTED_TO_EACH**2):
                    fewest, thinnest = size, weights.copy()
        if thinnest is None:
            break
        mixture.add(thinnest)
        pilot = replace(pilot, plan=run.plan)
    return ParticleFilter(hidden, rows, settings, *mixture.draw(settings.particles))
