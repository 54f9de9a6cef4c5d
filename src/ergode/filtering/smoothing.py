"""Reweight a particle filter's history by later data, without collapsing onto one ancestor."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import INT, Expression, cast, element, where
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, Variable, across, argument, span
from ergode.engine.streams import Stream
from ergode.filtering.loop import Record
from ergode.filtering.observations import BACKWARD, key_for
from ergode.filtering.particles import ParticleFilter
from ergode.filtering.renewal import noisy, representatives, whitened
from ergode.filtering.resampling import resample
from ergode.filtering.stages import steps_of, transition_density
from ergode.paths.kernels import cached

_TRIES = 4
# A shorter lag must still span enough data to thin the filter's effective size this many times over.
_THINNING = 3
# A shorter lag is refused if it moves a mean by more than this many standard errors.
_SIGNIFICANT = 3.5
_FEWEST_IN_A_PART, _MOST_NEWTON_STEPS = 500, 30


class History(NamedTuple):
    """Particles `(row, quantity, particle)`, and their weights given all the data."""

    method: str
    values: np.ndarray
    weights: np.ndarray


def smooth(run: ParticleFilter, record: Record, shared: Collection[str] = ()) -> History:
    """By the best method for the model. Each yields the weights of one row, from the last back.

    The `shared` variables have one value in all particles.
    """
    equations, weights = run.hidden.system.equations, np.empty_like(record.weights)
    if run.settings.threshold == 0 and not noisy(equations):  # Each particle is a whole path.
        return History("adaptive lag", record.values, np.broadcast_to(record.weights[-1], weights.shape))
    walled = any(walls.confines for walls in equations.walls.values())
    names = [name for name in equations.names if name not in shared]
    density = (
        transition_density(steps_of(equations), names) if run.stages.is_discrete and not walled else None
    )
    method, weightings = (
        ("adaptive lag", _follow_ancestors(record, len(run.stages.form.cells), weights))
        if density is None
        else ("backward sampling", _sample_backward(run, record, density))
    )
    for row, weighting in zip(weights[::-1], weightings, strict=True):
        row[:] = weighting
    return History(method, record.values, weights)


def smooth_given_constants(finished: ParticleFilter) -> History:
    """A constant has its last filtered law at every row. Smooth given a few values that stand for that law.

    Renewal, which found the law, broke the line from each particle to its ancestors.
    """
    names, settings, key = finished.renewal.names, finished.settings, key_for(finished.keys, BACKWARD)
    cloud = np.array([finished.particles[name] for name in names])
    points, shares = representatives(cloud.take(resample(finished.weights, key, 0), axis=1))
    parts = []
    for number, (point, share) in enumerate(zip(points.T, shares, strict=True), start=1):
        count = max(round(share * settings.particles), min(_FEWEST_IN_A_PART, settings.particles))
        own = replace(
            settings, particles=count, seed=settings.seed + number, known=tuple(names), renews=False
        )
        run = ParticleFilter(finished.hidden, finished.rows, own, dict(zip(names, point, strict=True)))
        record = run.run(keep=True)
        if np.isfinite(run.terms[-1]):
            parts.append(smooth(run, record, names))
            parts[-1].weights[:] *= share
    if not parts:
        raise ValueError(f"Given {', '.join(names)}, no particle explains all the data. Use more particles.")
    methods, values, weights = zip(*parts, strict=True)
    joined = np.concatenate(weights, axis=1)
    return History(methods[0], np.concatenate(values, axis=2), joined / joined.sum(axis=1, keepdims=True))


def _describe_backward(run: ParticleFilter, density: Expression) -> None:
    """Each path tries a few other parents from "pool" by Metropolis's rule, starting from its own."""
    count, parameters, time = argument("count", INT), run.hidden.parameters, argument("time")
    point = {**parameters.loads(), **parameters.load_pieces(time), "t": time}
    with across(0, count) as path:
        stream, child = Stream(path + argument("stream", INT), BACKWARD), Buffer("chosen", np.int32)[path]
        for name, cell in run.stages.form.cells.items():
            point[f"next {name}"] = Buffer("later")[child + cell * count]

        def score(parent: Expression) -> Expression:
            state = {
                name: 0.0 if name in run.hidden.reset else element("earlier", parent + cell * count)
                for name, cell in run.stages.form.cells.items()
            }
            return graph.substitute([density], point | state)[0]

        parent = Variable(Buffer("ancestors", np.int32)[child])
        best = Variable(score(parent.value))
        with span(0, _TRIES):
            place, slack = stream.uniform_and_exponential()
            other = Buffer("pool", np.int32)[cast(place * count, INT)]
            rival = score(other)
            accepted = rival + slack > best.value
            parent.value, best.value = (
                where(accepted, other, parent.value),
                where(accepted, rival, best.value),
            )
        Buffer("chosen", np.int32)[path] = parent.value


def _sample_backward(run: ParticleFilter, record: Record, density: Expression) -> Iterator[np.ndarray]:
    """Backward simulation in time linear in the particles: see Bunch and Godsill (2013)."""
    rows, count = record.weights.shape
    kernel = cached(
        run.hidden.observations.cache,
        (run.stages, "backward"),
        lambda: Kernel(lambda: _describe_backward(run, density)),
    )
    key = key_for(run.keys, BACKWARD)
    yield record.weights[-1]
    chosen = resample(record.weights[-1], key, -rows)
    arguments = {**run.hidden.parameters.buffers, "keys": run.keys, "count": count, "chosen": chosen}
    for row in range(rows - 2, -1, -1):
        arguments |= {"earlier": record.values[row], "later": record.values[row + 1], "stream": row << 32}
        arguments |= {"ancestors": record.ancestors[row + 1], "time": run.rows.times[row]}
        kernel.launch(arguments | {"pool": resample(record.weights[row], key, -row - 1)}, count)
        yield np.bincount(chosen, minlength=count) / count


def _follow_ancestors(record: Record, carried: int, found: np.ndarray) -> Iterator[np.ndarray]:
    """Weigh particles by their descendants at a later row, the anchor, which moves nearer as they die out.

    The data beyond a new anchor still count, by what they did to the moments of its `carried` variables.
    That is exact for a Gaussian law. For others, the anchor stays if a mean would change beyond the noise.
    `found` holds the weights that were yielded so far, by row.
    """
    rows, count = record.weights.shape

    def passed_back(weights: np.ndarray, start: int, stop: int) -> np.ndarray:
        for row in range(start, stop, -1):
            weights = np.bincount(record.ancestors[row], weights, count)
        return weights

    anchor, weights, next_try = rows - 1, record.weights[-1], rows
    for row in range(rows - 1, -1, -1):
        if row < min(next_try, anchor) and _size(weights) < count ** (2 / 3):
            nearer = (row + anchor + 1) // 2
            tilted = _tilted(record.values[nearer, :carried], record.weights[nearer], found[nearer])
            other = passed_back(tilted, nearer, row)
            if _size(other) < record.ess[row] / _THINNING and _agree(record.values[row], weights, other):
                anchor, weights = nearer, other
            next_try = row - (anchor - row) // 8
        yield weights
        weights = passed_back(weights, row, row - 1)


def _tilted(values: np.ndarray, weights: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The weights of least relative entropy from these that give the means and variances of the `wanted`."""
    scores = whitened(values, weights)
    scores -= np.einsum("ip,p->i", scores, wanted)[:, None]
    # Along these axes both covariances are diagonal.
    scores = np.einsum(
        "ij,ip->jp", np.linalg.eigh(np.einsum("ip,jp->ij", scores * wanted, scores))[1], scores
    )
    features = np.vstack([scores, scores**2 - np.einsum("ip,p->i", scores**2, wanted)[:, None]])
    for _ in range(_MOST_NEWTON_STEPS):
        gaps, products = (
            np.einsum("ip,p->i", features, weights),
            np.einsum("ip,jp->ij", features * weights, features),
        )
        step = np.linalg.lstsq(products - np.outer(gaps, gaps), gaps, 1e-10)[0]
        if not gaps @ step > 0.1 / _size(wanted):
            break
        with np.errstate(over="ignore", invalid="ignore"):
            logs = -np.einsum("i,ip->p", step, features)
            trials = (weights * np.exp(logs / 2**halvings) for halvings in range(20))
            weights = next((each / each.sum() for each in trials if each.sum() < 1), weights)
    return weights


def _size(weights: np.ndarray) -> float:
    return 1 / np.square(weights).sum()


def _agree(values: np.ndarray, rough: np.ndarray, fine: np.ndarray) -> bool:
    """Whether two weightings give the same means, within the noise of the rougher."""
    offsets = values - values[:, :1]  # Exactly 0 for a variable in which all particles agree.
    offsets -= np.einsum("qp,p->q", offsets, fine)[:, None]
    shifts, variances = np.einsum("qp,p->q", offsets, rough), np.einsum("qp,p->q", offsets**2, fine)
    return bool((shifts**2 * _size(rough) <= _SIGNIFICANT**2 * variances + 1e-20 * offsets.var(axis=1)).all())
