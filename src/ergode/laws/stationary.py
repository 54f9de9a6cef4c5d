"""The law that a process settles into."""

from dataclasses import replace

import numpy as np
from scipy import special

from ergode.errors import ModelError
from ergode.laws.axes import Axis, End
from ergode.laws.balance import NO_LAW, SlowMixingError, balance
from ergode.laws.basins import NO_BASINS, Basins, basins_of, with_joint_wells, with_more_wells
from ergode.laws.domain import Domain
from ergode.laws.evolution import law_on
from ergode.laws.generator import Generator
from ergode.laws.joint_wells import unweighed_wells
from ergode.laws.landmarks import landmarks_of
from ergode.laws.law import Law
from ergode.laws.outcomes import DEEP_TAIL, is_bounded
from ergode.laws.refinement import OutgrownError, refine_law
from ergode.laws.request import Request
from ergode.laws.sites import Sites
from ergode.laws.space import Scheme
from ergode.laws.starts import starting

_EDGE_MASS = 1e-5
_TAIL_TO_EDGE_MASS = 0.1  # Of a normal law cut off at three standard deviations.
_MOST_DOUBT = 0.1
_UNLISTED = 1e-30
_MANY_LINKS, _MANY_STATES = 200_000, 3000


def stationary(request: Request) -> Law:
    if not request.model.is_autonomous:
        raise ModelError(
            f"{NO_LAW}: it depends on time, or has events. Use evolve for the law at given times."
        )
    landmarks, joint = landmarks_of(request.model, request.start), None
    is_free = request.grid.keys() < {*request.model.spatial}
    while True:
        if request.model.is_stepwise and (joint is not None or (is_free and len(landmarks.wells()) > 1)):
            # One great step may be the likeliest way between wells.
            request = replace(request, model=request.model.with_tail(DEEP_TAIL))
        try:
            return _on(Domain(request, landmarks), joint)
        except _MoreWellsError as found:
            landmarks, joint = found.args


class _MoreWellsError(Exception):
    """Holds landmarks for the counts that make the most wells, and any wells of all the variables jointly."""


def _on(domain: Domain, joint: np.ndarray | None) -> Law:
    basins = basins_of(domain.landmarks)
    basins = basins if joint is None else with_joint_wells(basins, joint, domain.dimensions)
    for number, span in enumerate(domain.spans):
        span.release_walls()
        if len(basins.wells) and span.given is None:
            span.require_basins(basins.wells[:, number], basins.divides)
    domain.survey(None)
    if domain.closes_in:
        _close_in(domain, replace(NO_BASINS, counts=basins.counts))
    # Without noise the positive scheme is of first order, and random jumps make its many cells costly.
    is_seamless = all(len(span.anchors) == len(span.goals) for span in domain.spans)
    signed = domain.dimensions > 1 or (
        domain.model.is_dense and bool(domain.rough or len(basins.wells)) and is_seamless
    )
    while True:
        try:
            return _refined(domain, signed, basins)
        except OutgrownError:
            _require_bounded(domain, 1e15 if domain.dimensions == 1 else 1e3)
        except SlowMixingError:
            if not signed or (domain.dimensions > 1 and not all(domain.model.noisy)):
                raise
            signed = False


def _solve(
    domain: Domain, axes: list[Axis], scheme: Scheme, guess: Law | None, basins: Basins
) -> tuple[Law, np.ndarray]:
    """The law, and a measure of what each end cuts off. At a wall, that is what can jump across it."""
    request = domain.request
    start = starting(request.model, axes, replace(scheme, signed=False), guess)
    loss = request.accuracy.loss / (1 if request.model.spatial else 20)
    generator, masses, spilt = balance(start, scheme, request.limits, loss, basins)
    if axes and request.model.tail == DEEP_TAIL:
        _require_joined(domain, generator, masses)
    # Steps and spikes in a density sharpen slowly, so they are followed only while that is cheap.
    is_costly = len(axes) == 1 and (generator.links > _MANY_LINKS or generator.space.size > _MANY_STATES)
    lost, rough = float(spilt[request.model.sinks :].sum()), domain.rough if is_costly else ()
    law = replace(law_on(generator.space, masses), lost=lost, rough=rough)
    if not axes:
        return law, np.empty(0)
    is_open = [end is End.OPEN for axis in axes for end in axis.ends]
    cut_off = np.maximum(
        domain.edge_masses(law), _leaps_out(generator, masses) * domain.landmarks.timescale()
    )
    return law, np.where(is_open, cut_off, spilt[: 2 * len(axes)])


def _require_joined(domain: Domain, generator: Generator, masses: np.ndarray) -> None:
    """A draw without bounds leads from any well to any other, but maybe only by a tail that is left out."""
    from ergode.chains import structure  # It brings in Numba.

    space, wells = generator.space, domain.landmarks.wells()[:, 0]
    if all(is_bounded(law) or law.is_whole for law in domain.model.jumps[0].laws):
        return
    returns = structure.reachable(generator.at(0.0).closed().chain, masses > 0, backward=True)
    cells = np.abs(space.axes[0].nodes - wells[:, None]).argmin(axis=1)
    if not returns.reshape(space.shape)[cells].any(axis=1).all():
        raise _too_rare(domain.model.spatial[0], wells)


def _too_rare(name: str, wells: np.ndarray) -> SlowMixingError:
    return SlowMixingError(
        f"The jumps carry {name!r} between its wells, at {', '.join(f'{each:.3g}' for each in wells)}, too "
        "rarely for the solver to weigh them. Use evolve for the law at given times, or give a grid around "
        "one well for the law within it."
    )


def _leaps_out(generator: Generator, masses: np.ndarray) -> np.ndarray:
    """The rate of jumps over each end from well inside, which need leave no trace in the density there."""
    space, operator, rates = generator.space, generator.at(0.0), []
    for number, axis in enumerate(space.axes):
        for side, is_inner in enumerate((axis.nodes[:3][-1] < axis.places, axis.places < axis.nodes[-3:][0])):
            inner = np.abs(masses) * space.flat(space.along(is_inner, number))
            rates.append(operator.outflow(inner)[2 * number + side])
    return np.abs(rates)


def _require_bounded(domain: Domain, spread: float) -> None:
    if domain.has_spread(spread):
        name = max(domain.free, key=lambda span: span.spread).name
        raise ValueError(
            f"{NO_LAW}: however wide the grid, {name!r} spreads or drifts to its edge. Use evolve for the "
            "law at given times, or confine the variable with a domain."
        )


def _close_in(domain: Domain, basins: Basins) -> None:
    def pilot(axes: list[Axis]) -> tuple[Law, np.ndarray]:
        law, at_edges = _solve(domain, axes, Scheme(signed=False, resolution=4), None, basins)
        laws.append(law)
        return law, at_edges

    laws: list[Law] = []
    try:
        is_found = domain.close_in(pilot, _EDGE_MASS)
    except ValueError:  # On a grid that has grown without end, the solver may give up first.
        _require_bounded(domain, 10)
        raise
    _require_bounded(domain, 1e15)
    span = domain.spans[0]
    masses = laws[-1].marginal(span.name)[0]
    is_heaped = masses.max() > 0.999 or (not is_found and np.sort(masses)[-6:].sum() > 0.9)
    point = laws[-1].edges[span.name][masses.argmax()]
    # Beside some walls, only finer cells can tell a steep law from extinction.
    if is_heaped and not any(abs(point - each.wall) <= each.length for each in span.learned_layers.values()):
        if domain.spans[0].ripples.reach_far():  # Cells that are too wide for them make false wells.
            _require_bounded(domain, 10)
        raise _collapse(span.name, round(point, 9) + 0.0)


def _collapse(name: str, point: float) -> ValueError:
    return ValueError(
        f"{NO_LAW} with a density: all its probability ends at {name} = {point:.6g}. "
        "Use evolve for the law at given times, or first_passage."
    )


def _follow_to_walls(domain: Domain, law: Law) -> None:
    for span in domain.spans:
        if span.thin_layers(law.edges[span.name], law.marginal(span.name)[0]):
            raise OutgrownError
        for layer in span.layers.values():
            if layer.takes_all and span.name in domain.request.variables:
                raise _collapse(span.name, layer.wall)


def _require_every_well(domain: Domain, law: Law) -> None:
    if domain.free and (landmarks := with_more_wells(domain.landmarks, law)):
        raise _MoreWellsError(landmarks, None)
    if (joint := unweighed_wells(domain.request, domain.landmarks, law)) is not None:
        raise _MoreWellsError(domain.landmarks, joint)


def _refined(domain: Domain, signed: bool, basins: Basins) -> Law:
    request, edges = domain.request, domain.result_edges(1)
    coarser: list[Law] = []
    weights: list[np.ndarray] = []
    order = 2 if signed or all(domain.model.noisy) or not domain.model.is_flowing else 1
    order = 4 if signed and domain.is_smooth else order

    def solve(level: int) -> Law:
        guess = coarser.pop() if coarser else None
        axes = domain.axes(level, smooth=order > 2)
        law, at_edges = _solve(domain, axes, Scheme(signed, level), guess, basins)
        if domain.widen(at_edges, request.tolerance / (10 if domain.dimensions == 1 else 2)):
            raise OutgrownError
        _follow_to_walls(domain, law)
        if level == domain.levels[0] and basins.counts is None:
            _require_every_well(domain, law)
        coarser.extend([law] if signed else [])
        if len(basins.wells):
            weights.append(np.bincount(basins.of(axes).ravel(), law.masses[0].sum(axis=-1).ravel()))
        cut_off = law.lost + _TAIL_TO_EDGE_MASS * at_edges.sum()
        if cut_off > 0.02:
            raise ValueError(
                "Probability piles up at the edge of the given grid: either the grid is too narrow, or the "
                "process has no stationary law. Widen the grid, or leave it out to have one chosen."
            )
        return _trimmed(replace(law, lost=cut_off).reduced(edges, request.counted))

    law = refine_law(domain, solve, order)
    layers = (
        each for span in domain.spans if span.name in request.variables for each in span.layers.values()
    )
    law = replace(law, error=law.error + sum(each.unresolved for each in layers))
    return _weighed(law, domain.model.spatial, basins, *weights[-2:]) if weights else law


def _weighed(law: Law, names: list[str], basins: Basins, coarse: np.ndarray, fine: np.ndarray) -> Law:
    """With the doubt about the wells' probabilities, given those on the last two grids, in its error.

    Their logarithms are what converges, so a well that is all but empty on both grids may still fill.
    """
    before, after = np.log(np.maximum([coarse, fine], 1e-300))
    doubt = np.abs(special.softmax(after + 2 * (after - before)) - fine).sum()
    if doubt > _MOST_DOUBT:
        number = np.ptp(basins.wells, axis=0).argmax()
        raise _too_rare(names[number], basins.wells[:, number])
    seen = 2 * np.abs(fine - coarse).sum()  # Refinement has allowed for this part.
    return replace(law, error=law.error + max(doubt - seen, 0.0))


def _trimmed(law: Law) -> Law:
    """Without the far sites that were explored only to be sure."""
    matters = law.masses.reshape(-1, len(law.sites)).sum(axis=0) > _UNLISTED
    if law.edges or len(matters) < 1000 or matters.all():
        return law
    return replace(law, sites=Sites(law.sites.values[:, matters]), masses=law.masses[..., matters])
