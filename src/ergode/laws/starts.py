"""The law at the start, and just after an event, on given cells."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from ergode.distributions import Normal
from ergode.laws.axes import Axis, Rebinning
from ergode.laws.law import Law
from ergode.laws.model import Model, Move
from ergode.laws.outcomes import draws_in
from ergode.laws.refusals import fault_of
from ergode.laws.sites import Sites
from ergode.laws.space import Scheme, Space

_NOTICED_FAULT = 1e-9
_START_RESOLUTION = 16
_SHARES, _GAUSS = special.ndtr(np.arange(-7, 7.1, 0.25)), 0.5 + np.array([[-1], [1]]) / 12**0.5
_EVENT_POINTS, _MOST_PARTS = 2e6, 48


@dataclass(frozen=True)
class Held:
    """The probability of each state of a space, and of each of the model's sinks."""

    space: Space
    masses: np.ndarray
    sunk: np.ndarray


def starting(model: Model, axes: Sequence[Axis], scheme: Scheme, given: Law | None) -> Held:
    if given is not None:
        edges = {name: axis.edges for name, axis in zip(model.spatial, axes, strict=True)}
        masses = given.reduced(edges, model.counted, smooth=scheme.signed).masses
        for number, axis in enumerate(axes, 1):
            masses = axis.to_cells(masses, number, inverse=True)
        sunk = np.zeros(model.sinks)
        sunk[model.stray] = max(given.masses.sum() - masses.sum(), 0.0)
        return Held(Space(model, axes, given.sites), masses.ravel(), sunk)
    if not axes and not model.exits and not model.opening and model.system.start.keys() >= {*model.counted}:
        site = np.array([[model.system.start[name]] for name in model.counted])
        return Held(Space(model, axes, Sites(site)), np.ones(1), np.zeros(model.sinks))
    factors = {
        name: _cell_masses(model, name, axis, scheme) for name, axis in zip(model.spatial, axes, strict=True)
    }
    joint = {name: each for name, each in model.start.results.items() if factors.get(name) is None}
    nowhere = Space(model, axes, Sites(np.zeros((len(model.counted), 1))))
    held = Held(nowhere, np.eye(1, nowhere.size)[0], np.zeros(model.sinks))
    if joint:
        fine = replace(scheme, resolution=scheme.resolution * _START_RESOLUTION)
        held = _moved(held, replace(model.start, results=joint), 0.0, fine, axes)
    masses = held.masses.reshape(held.space.shape)
    for number, factor in enumerate(factors.values()):
        if factor is not None:
            held.sunk[2 * number : 2 * number + 2] += factor[:: len(factor) - 1] * masses.sum()
            masses = masses.take([0], number) * held.space.along(factor[1:-1], number)
    for number, axis in enumerate(axes):
        if axis.is_smooth and not model.noisy[number]:
            masses = axis.filtered(masses, number)
    held = replace(held, masses=masses.ravel())
    for event in model.opening:
        held = after_event(held, event, 0.0, scheme)
    return held


def _cell_masses(model: Model, name: str, axis: Axis, scheme: Scheme) -> np.ndarray | None:
    """The chance of each cell and of each side beyond, for a start that is one broad draw of its own."""
    if model.exits or len(axis.atoms) or (law := model.lone_starts.get(name)) is None:
        return None
    if not axis.is_smooth:
        masses = np.diff(law.cdf(axis.edges), prepend=0.0, append=1.0)
        return masses if masses.max() < 0.5 or not scheme.signed else None
    if isinstance(law, Normal) and (sampled := _sampled(axis, **law.parameters)) is not None:
        return sampled
    # Sharing each value among nodes keeps the moments, even if the density has edges.
    marks = law.cdf(np.concatenate([axis.edges[:1], axis.nodes, axis.edges[-1:]]))
    cuts = np.union1d(np.clip(_SHARES, marks[0], marks[-1]), marks)
    chances = cuts[1:] - cuts[:-1]
    cells, shares = axis.shares(law.ppf(cuts[:-1] + chances * _GAUSS).ravel(), signed=True)
    masses = np.bincount(
        cells.ravel(), (shares.reshape(-1, len(chances) or 1) * chances / 2).ravel(), len(axis)
    )
    return np.concatenate([marks[:1], masses, 1 - marks[-1:]])


def _sampled(axis: Axis, mean: float, sd: float) -> np.ndarray | None:
    """A normal density at the nodes has all its moments right, unless the cells are wider than it."""
    edges = (axis.edges - mean) / sd
    masses = np.exp(((axis.nodes - mean) / sd) ** 2 / -2) * axis.to_cells(edges[1:] - edges[:-1], 0, True)
    (below, above), total = special.ndtr([edges[0], -edges[-1]]), masses.sum()
    if masses.max() > 1 or not abs(total / math.sqrt(2 * math.pi) + below + above - 1) < 1e-4 * total:
        return None
    return np.concatenate([[below], masses * ((1 - below - above) / total), [above]])


def after_event(held: Held, event: Move, time: float, scheme: Scheme) -> Held:
    """A smooth law is first cut into smaller cells, or it would land on finer ones as a comb."""
    space, masses = held.space, held.masses.reshape(held.space.shape)
    is_smooth = (
        scheme.signed
        and np.count_nonzero(masses) > masses.size / 4
        and not draws_in([*event.results.values()])
        and not any(len(axis.atoms) for axis in space.axes)
    )
    axes, changed = list(space.axes), len(event.results.keys() & {*space.model.spatial})
    parts = int(np.clip((_EVENT_POINTS / space.size) ** (1 / max(changed, 1)), 1, _MOST_PARTS))
    for number, name in enumerate(space.model.spatial):
        if is_smooth and name in event.results:
            axis = axes[number]
            edges = np.interp(np.arange(len(axis) * parts + 1) / parts, np.arange(len(axis) + 1), axis.edges)
            axes[number], masses = (
                Axis.between(edges, axis.ends),
                Rebinning(axis.edges, edges)(masses, number),
            )
    finer = Held(Space(space.model, axes, space.sites), masses.ravel(), held.sunk)
    return _moved(finer, event, time, scheme, space.axes)


def _moved(held: Held, move: Move, time: float, scheme: Scheme, axes: Sequence[Axis]) -> Held:
    """After a move that is certain to happen, on these axes."""
    old, model = held.space, held.space.model
    if not held.masses.any():
        space = Space(model, axes, old.sites)
        return Held(space, np.zeros(space.size), held.sunk)
    landings = old.landings(move, np.flatnonzero(held.masses), time, scheme.resolution)
    faulty = (landings.sinks >= model.faults.start) & (landings.sinks < model.faults.stop)
    harm = np.abs(held.masses[landings.sources]) * landings.weights * faulty
    if harm.sum() > _NOTICED_FAULT:
        point = old.points(landings.sources[harm.argmax()]) if move in model.moves else {}
        raise fault_of(model, move, point, time)
    counts = old.sites_of(landings)
    space = Space(model, axes, Sites.among(counts[:, ~faulty]))
    sources, targets, weights = space.place(move, landings, scheme.signed, Sites(counts[:, :0]), old)
    masses = np.bincount(targets, weights * held.masses[sources], space.size + model.sinks)
    return Held(space, masses[: space.size], held.sunk + masses[space.size :])


def settled(held: Held, fates: np.ndarray) -> Held:
    """With the probability of states that belong to a sink moved there."""
    if not (ended := fates >= 0).any():
        return held
    sunk = held.sunk + np.bincount(fates[ended], held.masses[ended], len(held.sunk))
    return Held(held.space, np.where(ended, 0.0, held.masses), sunk)
