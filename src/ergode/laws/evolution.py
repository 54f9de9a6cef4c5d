"""The law at given times."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ergode.errors import SimulationError
from ergode.laws.axes import Axis, End
from ergode.laws.domain import PILOT_LEVEL, Domain, most_result_cells, sample_times
from ergode.laws.law import Law, stacked
from ergode.laws.marching import Accuracy
from ergode.laws.meshes import covering
from ergode.laws.refinement import OutgrownError, refine_law
from ergode.laws.request import Request
from ergode.laws.space import Scheme, Space
from ergode.laws.starts import starting
from ergode.laws.sums import summed
from ergode.laws.timeline import timeline_of
from ergode.laws.travel import followed

_PILOT = Accuracy(step=1e-7, loss=1e-7)
# A step's error is in proportion to the density, unlike that of Arnoldi's method, so it spares the tails.
_STEPPING_PILOT = Accuracy(step=1e-4, loss=1e-7)
_PILOT_LOSS = 1e-7
_FEW_WAITS = 5
_STAGE_GROWTH = np.log(4)
_ENTRIES_AT_ONCE = 4_000_000


def evolve(request: Request, times: np.ndarray) -> Law:
    return summed(request, times) or followed(request, times, _in_stages) or _in_stages(request, times)


def _in_stages(request: Request, times: np.ndarray) -> Law:
    """In several dimensions, cells that suit both a narrow early law and a broad late one are too many."""
    if len(request.model.spatial) < 2 or request.grid or len(times[times > request.since]) < 2:
        return _on_fixed_cells(Domain(request), times)
    stages = [(Domain(request), group) for group in _stages(request, times)]
    laws = [_on_fixed_cells(domain, group) for domain, group in stages]
    if len(laws) == 1:
        return laws[0]
    most = most_result_cells(len(laws[0].edges), len(times)) if laws[0].edges else 0
    edges = {name: covering([law.edges[name] for law in laws], most) for name in laws[0].edges}
    opening = _opening(stages[0][0], edges, times)
    laws[0] = replace(laws[0], masses=laws[0].masses[len(opening) :])
    law = stacked([*opening, *(law.redrawn(edges) for law in laws)])
    lost, error, sharp = np.max([(each.lost, each.error, each.sharp) for each in laws], axis=0)
    return replace(law, lost=lost, error=error, sharp=sharp)


def _stages(request: Request, times: np.ndarray) -> list[np.ndarray]:
    """Runs of times over which the law's volume does not grow much."""
    waits = times - request.since
    samples = sample_times(waits, 0.0)
    spreads = [
        np.subtract(*np.quantile(each, [0.84, 0.16], axis=0)) for each in request.scout(samples).values()
    ]
    sizes = np.log(np.array(spreads)[(np.array(spreads) > 0).all(axis=1)]).sum(axis=0)
    waits = np.maximum(waits, waits[waits > 0][0])  # A point start alone would be refined without end.
    growth = np.interp(np.log(waits), np.log(samples), np.maximum.accumulate(sizes))
    stages = ((growth[-1] - growth) // _STAGE_GROWTH).astype(int)
    return np.split(times, np.flatnonzero(np.diff(stages)) + 1)


def _on_fixed_cells(domain: Domain, times: np.ndarray) -> Law:
    domain.require_start()
    domain.survey(times)
    if domain.closes_in:
        if law := _on_first_guess(domain, times):
            return law
        _close_in(domain, times)
    domain.expect_atoms(times[-1] - domain.request.since)
    while True:
        try:
            return _refined(domain, times)
        except OutgrownError:
            _require_bounded(domain)


def _require_bounded(domain: Domain) -> None:
    if domain.has_spread(1e15 if domain.dimensions == 1 else 1e8):
        raise SimulationError(
            "Probability leaves every grid: the process explodes, or spreads over too many orders of "
            "magnitude. Ask for earlier times, solve for the variable's logarithm, or use simulate."
        )


def law_on(space: Space, masses: np.ndarray) -> Law:
    model, edges, atoms, masses = space.model, {}, [], masses.reshape(-1, *space.shape)
    for name, axis, noisy in zip(model.spatial, space.axes, model.noisy, strict=True):
        edges[name] = axis.edges.copy()
        masses = axis.to_cells(masses, len(edges))
        for side in (each for each in (0, -1) if axis.ends[each] is End.STILL and (model.stops or not noisy)):
            edges[name][1 + 3 * side] = (axis.nodes[side] + axis.nodes[1 + 3 * side]) / 2
            atoms.append((name, side))
    law = Law(edges, model.counted, space.sites, masses, atoms=atoms)
    if not (space.axes and len(places := space.axes[0].atoms)):
        return law
    return replace(law, masses=masses[:, : -len(places)]).with_points(places, masses[:, -len(places) :])


def _solve(
    request: Request,
    axes: Sequence[Axis],
    scheme: Scheme,
    accuracy: Accuracy,
    times: np.ndarray,
    reduce: Callable,
) -> tuple[Law, np.ndarray]:
    """The laws, each reduced as soon as it is known, and what has gone to each sink by the last time."""
    march = request.march(
        starting(request.model, axes, scheme, request.start), request.since, scheme, accuracy, request.limits
    )
    laws = []
    for generator, stretch in march.through(times):
        space, basis = generator.space, stretch.basis[:, : generator.space.size]
        if len(basis) < min(len(stretch.times), _ENTRIES_AT_ONCE // space.size):
            law = reduce(law_on(space, basis))  # That is linear, and the basis has fewer rows than the laws.
            laws.append(replace(law, masses=np.tensordot(stretch.weights, law.masses, 1)))
            continue
        count = _ENTRIES_AT_ONCE // space.size + 1
        for first in range(0, len(stretch.times), count):
            laws.append(reduce(law_on(space, stretch.weights[first : first + count] @ basis)))
    lost = max(float(march.held.sunk.sum()), 0.0)
    return replace(stacked(laws), lost=lost, error=march.error), march.held.sunk


def _on_first_guess(domain: Domain, times: np.ndarray) -> Law | None:
    """A smooth law near its start often needs no search for its cells. None if this one does."""
    request = domain.request
    waits, is_broad = times - request.since, np.ptp(domain.landmarks.spread[domain.spans[0].name]) > 0
    is_alike = waits[0] > 0 and (is_broad or waits[-1] < _FEW_WAITS * waits[0])
    if not (is_alike and domain.model.is_autonomous and domain.is_smooth):
        return None
    axes, scheme = domain.axes(PILOT_LEVEL, smooth=True), Scheme(True, PILOT_LEVEL)
    coarse, sunk = _solve(request, axes, scheme, request.accuracy, times, lambda law: law)
    if np.abs(sunk[:2]).max() > _PILOT_LOSS or not domain.accepts(coarse):
        return None
    levels, domain.levels = (
        domain.levels,
        tuple(PILOT_LEVEL * each // domain.levels[0] for each in domain.levels),
    )
    try:
        return _refined(domain, times, coarse)
    except OutgrownError:
        domain.levels = levels
        return None


def _close_in(domain: Domain, times: np.ndarray) -> None:
    request, name = domain.request, domain.model.spatial[0]
    samples = sample_times(times, request.since)
    breaks = timeline_of(domain.model).breaks(request.since, times[-1])
    samples = samples[~np.isin(samples, breaks) | (samples == samples[0])]
    spread = domain.landmarks.spread[name]
    if np.ptp(spread):
        samples = np.union1d(samples, [request.since])
    domain.spans[0].needed = np.append(domain.spans[0].needed, spread[[0, -1]])
    if samples[-1] == request.since and not np.ptp(spread):
        return
    samples = np.union1d(samples, [np.nextafter(times[-1], 0)] if samples[-1] < times[-1] else [])

    def pilot(axes: list[Axis]) -> tuple[Law, np.ndarray]:
        def marginal(law: Law) -> Law:
            return law.reduced(law.edges, [])

        accuracy = _PILOT if domain.model.is_steady else _STEPPING_PILOT
        return _solve(request, axes, Scheme(signed=False, resolution=4), accuracy, samples, marginal)

    if not domain.close_in(pilot, _PILOT_LOSS):
        _require_bounded(domain)


def _opening(domain: Domain, edges: dict[str, np.ndarray], times: np.ndarray) -> list[Law]:
    """The start, if it is asked for, drawn on the result's own cells, since interpolating it would ring."""
    request, names = domain.request, domain.model.spatial
    if times[0] != request.since or len(times) == 1 or not names:
        return []
    coarse = zip(names, domain.axes(domain.levels[0]), strict=True)
    axes = [Axis.between(edges.get(name, axis.edges), axis.ends) for name, axis in coarse]
    law, _ = _solve(request, axes, Scheme(False, 32), request.accuracy, times[:1], lambda law: law)
    return [law.reduced(edges, request.counted)]


def _refined(domain: Domain, times: np.ndarray, coarsest: Law | None = None) -> Law:
    request, model = domain.request, domain.model
    edges, order = domain.result_edges(len(times)), 4 if domain.is_smooth else 2
    threshold = request.tolerance / (300 if domain.dimensions == 1 else 20)

    def reduce(law: Law) -> Law:
        return law.reduced(edges, request.counted)

    opening = _opening(domain, edges, times)

    def solve(level: int) -> Law:
        if coarsest and level == domain.levels[0]:
            return reduce(coarsest)
        scheme = Scheme(signed=bool(model.spatial), resolution=level)
        law, sunk = _solve(
            request,
            domain.axes(level, smooth=order > 2),
            scheme,
            request.accuracy,
            times[len(opening) :],
            reduce,
        )
        if domain.widen(sunk, threshold) or domain.tighten(law, threshold):
            raise OutgrownError
        return replace(stacked([*opening, law]), rough=domain.rough)

    # Beside an atom that moves, extrapolation would only add ripples.
    return refine_law(domain, solve, order, extrapolates=not domain.rough)
