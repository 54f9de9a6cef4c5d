"""Aim random starts at the data, where no noise reaches the variables that follow from them.

There a path is a function of its start, and resampling only copies it. So starts come from a mixture of their
own law and of Student's laws, which pilots fit to the rows where fewest count. Weights make up for it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ergode.distributions import Distribution, distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.filtering import loop
from ergode.filtering.ends import closed, log_slope, opened
from ergode.filtering.observations import RENEW, RESAMPLE, Hidden, Rows, all_keys, key_for
from ergode.filtering.particles import ParticleFilter, Settings
from ergode.filtering.renewal import noisy
from ergode.filtering.resampling import SCHEMES, resample
from ergode.filtering.structure import draws_in

_PILOT, _FEWEST_PARTICLES, _MOST_ROUNDS = 4000, 500, 12
# Pilots go on until this share of their particles counts in every row.
_THIN = 0.03
# In log density under the usual: a start that no number of plain draws would reach.
_IDLE = 100.0
# Data that pull the starts this far would pile them up against that limit.
_STRAINED = 0.8 * _IDLE
_FREEDOM, _FITTED_TO_EACH, _TRACE = 4, 10, 1e-200


def _random_starts(hidden: Hidden) -> dict[str, Expression]:
    starts = hidden.system.equations.start
    return {name: term.expression for name, term in starts.items() if draws_in(term.expression)}


def can_aim(hidden: Hidden, rows: Rows, settings: Settings) -> bool:
    """Whether the start is drawn here, from plain laws."""
    if rows.earlier or any(settings.guide):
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
        self._latest = self._depths = np.empty(0)
        self.is_strained = False

    def add(self, weights: np.ndarray) -> None:
        """Fit a law to the latest points. The heaviest count alike, lest it shrink onto one of them."""
        points, possible = self._latest, np.sort(weights[weights > 0])
        least = possible[-min(_FITTED_TO_EACH * len(points), len(possible))]
        weights = np.minimum(weights, least) / least
        self.is_strained = bool(np.average(self._depths, weights=weights) > _STRAINED)
        mean = np.einsum("ip,p->i", points, weights)[:, None] / weights.sum()
        covariance = np.einsum("ip,jp,p->ij", points - mean, points - mean, weights) / weights.sum()
        # If hardly any are possible, the gap between the points is the only scale to go by.
        blur = points.var(axis=1) / len(weights) ** (2 / len(points)) * (len(possible) <= 2 * len(points))
        self._others.append(
            (mean, np.linalg.cholesky(covariance + np.diag(blur + 1e-10 * covariance.diagonal())))
        )

    def draw(self, count: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Starts and their log weights."""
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
        own += sum(log_slope(each, *ends) for each, ends in zip(points, self._ends, strict=True))
        logs = [own, *(_log_student(points - mean, root) for mean, root in self._others)]
        with np.errstate(all="ignore"):
            shares = np.bincount(np.arange(count) % parts)[:, None] / count
            log_weights = own - np.logaddexp.reduce(logs + np.log(shares))
        # Heavy tails reach starts that count for nothing, and at which the dynamics might overflow.
        self._depths = np.fmin(np.nanmedian(own[::parts]) - own, _IDLE).clip(0)
        is_idle = (self._depths == _IDLE) | np.isnan(log_weights)
        draws = dict(zip(self._laws, np.where(is_idle, plain, drawn), strict=True))
        starts = graph.evaluate(self.starts.values(), self._values | draws)
        return dict(zip(self.starts, starts, strict=True)), np.where(is_idle, -np.inf, log_weights)


def _log_student(offsets: np.ndarray, root: np.ndarray) -> np.ndarray:
    size, squares = len(root), np.square(np.einsum("ij,jp->ip", np.linalg.inv(root), offsets)).sum(axis=0)
    scale = (
        math.lgamma((_FREEDOM + size) / 2) - math.lgamma(_FREEDOM / 2) - size / 2 * np.log(_FREEDOM * np.pi)
    )
    return scale - np.log(root.diagonal()).sum() - (_FREEDOM + size) / 2 * np.log1p(squares / _FREEDOM)


class _AimedFilter(ParticleFilter):
    """Resamples as if the mixture were the starts' own law, lest it drop those aimed at later rows.

    `origins` says from which start each particle descends.
    """

    def __init__(self, hidden: Hidden, rows: Rows, settings: Settings, mixture: _Mixture) -> None:
        starts, self._tilts = mixture.draw(settings.particles)
        own = replace(settings, threshold=0.0, known=tuple(starts), renews=False)
        super().__init__(hidden, rows, own, starts, self._tilts)
        self._least = settings.threshold * settings.particles * bool(noisy(hidden.system.equations))
        self.origins, self._parents = np.arange(settings.particles), np.arange(settings.particles)

    def _advance(self, record: loop.Record, kept_from: int, last: int, reset: bool) -> None:
        row = int(self._room.control[loop.NOW])
        if row and self._least and not self._room.control[loop.DONE]:
            self._resample(row)
        super()._advance(record, kept_from, row + 1 if self._least else last, reset)
        if self._least and len(record.ancestors):
            record.ancestors[row - kept_from] = self._parents

    def _resample(self, row: int) -> None:
        tilts, logs, count = self._tilts[self.origins], self.swarm.log_weights, self.settings.particles
        plain = logs - np.where(tilts > -np.inf, tilts, 0.0)
        weights, self._parents = np.exp(plain - plain.max()), np.arange(count)
        if weights.sum() ** 2 < self._least * np.square(weights).sum():
            scheme = SCHEMES.index(self.settings.resampling)
            self._parents = parents = resample(weights, key_for(self.keys, RESAMPLE), row, scheme)
            for values in (self.origins, *self.particles.values()):
                values[:] = values[parents]
            logs[:] = tilts[parents] + plain.max() + np.log(weights.mean())

    def weights_of_starts(self) -> Iterator[np.ndarray]:
        """Filter all rows, and yield after each."""
        record = self._record(0)
        for row in range(len(self.rows)):
            self._filter(record, row, row + 1)
            if not np.isfinite(self.terms[row]):
                return
            # Weights that would underflow keep their order, which is all that shows the way to precise data.
            floor = _TRACE * (1 + self.swarm.log_weights.max() - self.swarm.log_weights) ** -4
            yield np.bincount(self.origins, np.maximum(self.weights, floor), len(self.origins))


def aimed_filter(hidden: Hidden, rows: Rows, settings: Settings) -> ParticleFilter:
    """A filter that is ready to run. Its likelihood is unbiased, since it shares no draws with the pilots."""
    mixture = _Mixture(hidden, np.random.default_rng(key_for(all_keys(settings.seed), RENEW)))
    count, plan = min(settings.particles, _PILOT), settings.plan
    for number in range(1, _MOST_ROUNDS + 1):
        pilot = replace(settings, particles=count, seed=settings.seed + number, moments=False, plan=plan)
        run, fewest, thinnest = _AimedFilter(hidden, rows, pilot, mixture), _THIN * count, None
        for weights in run.weights_of_starts():
            size = 1 / np.square(weights).sum()
            # Once nearly all weights have underflowed, a row has too little to show the way.
            if thinnest is not None and (weights > _TRACE).sum() <= _FITTED_TO_EACH**2:
                break
            if size < fewest:
                fewest, thinnest = size, weights
        if thinnest is None:
            break
        mixture.add(thinnest)
        plan = run.plan
    if mixture.is_strained:  # The plain filter then collapses, and says so.
        return ParticleFilter(hidden, rows, settings)
    return _AimedFilter(hidden, rows, settings, mixture)
