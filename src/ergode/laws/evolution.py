"""The law at given times."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ergode.errors import SimulationError
from ergode.laws.axes import Axis
from ergode.laws.domain import Domain, sample_times
from ergode.laws.law import Law, stacked
from ergode.laws.marching import Accuracy
from ergode.laws.refinement import OutgrownError, refine_law
from ergode.laws.request import Request
from ergode.laws.space import Scheme, Space
from ergode.laws.starts import starting
from ergode.laws.sums import summed
from ergode.laws.travel import followed

_PILOT = Accuracy(step=1e-7, loss=1e-7)
_PILOT_LOSS = 1e-7
_ENTRIES_AT_ONCE = 4_000_000


def evolve(request: Request, times: np.ndarray) -> Law:
    return (
        summed(request, times) or followed(request, times, _on_fixed_cells) or _on_fixed_cells(request, times)
    )


def _on_fixed_cells(request: Request, times: np.ndarray) -> Law:
    domain = Domain(request)
    domain.require_start()
    domain.survey(times)
    if domain.closes_in:
        _close_in(domain, times)
    domain.expect_atoms()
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
    edges = {name: axis.edges for name, axis in zip(space.model.spatial, space.axes, strict=True)}
    return Law(edges, space.model.counted, space.sites, masses.reshape(-1, *space.shape))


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
        space = generator.space
        for weights in np.array_split(
            stretch.weights, 1 + len(stretch.times) * space.size // _ENTRIES_AT_ONCE
        ):
            if len(weights):
                laws.append(reduce(law_on(space, weights @ stretch.basis[:, : space.size])))
    lost = max(float(march.held.sunk.sum()), 0.0)
    return replace(stacked(laws), lost=lost, error=march.error), march.held.sunk


def _close_in(domain: Domain, times: np.ndarray) -> None:
    request, name = domain.request, domain.model.spatial[0]
    samples = sample_times(times, request.since)
    samples = samples[
        ~np.isin(samples, domain.model.breaks(request.since, times[-1])) | (samples == samples[0])
    ]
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

        return _solve(request, axes, Scheme(signed=False, resolution=4), _PILOT, samples, marginal)

    if not domain.close_in(pilot, _PILOT_LOSS):
        _require_bounded(domain)


def _refined(domain: Domain, times: np.ndarray) -> Law:
    request, model = domain.request, domain.model
    edges = domain.result_edges(len(times))
    threshold = request.tolerance / (300 if domain.dimensions == 1 else 20)

    def reduce(law: Law) -> Law:
        return law.reduced(edges, request.counted)

    # A point start is drawn on the result's own cells, since interpolating it would ring.
    opening = []
    if times[0] == request.since and len(times) > 1 and model.spatial:
        coarse = zip(model.spatial, domain.axes(domain.levels[0]), strict=True)
        axes = [Axis.between(edges.get(name, axis.edges), axis.ends) for name, axis in coarse]
        opening = [_solve(request, axes, Scheme(False, 32), request.accuracy, times[:1], reduce)[0]]

    def solve(level: int) -> Law:
        scheme = Scheme(signed=bool(model.spatial), resolution=level)
        law, sunk = _solve(
            request, domain.axes(level), scheme, request.accuracy, times[len(opening) :], reduce
        )
        if domain.widen(sunk, threshold) or domain.tighten(law, threshold):
            raise OutgrownError
        return stacked([*opening, law])

    return refine_law(domain, solve, None if domain.rough else 2, domain.rough)
