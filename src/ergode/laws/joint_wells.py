"""Wells that counts make with each other or with continuous variables, as in a genetic toggle switch.

The tail of the law in one well can be negligible long before it reaches another that is just as likely.
"""

import itertools

import numpy as np
from scipy import linalg

from ergode.engine.functions import any_of
from ergode.errors import warn
from ergode.laws.arrival import Arrival
from ergode.laws.exploration import Explorer
from ergode.laws.landmarks import Landmarks
from ergode.laws.law import Law
from ergode.laws.mean_drift import is_linear, jacobian, mean_drift
from ergode.laws.model import Model
from ergode.laws.request import Request
from ergode.laws.rest_points import STARTS, rest_points, scattered
from ergode.laws.space import Space

_FARTHEST_START, _FARTHEST = 1e4, 1e7
_SELDOM = 1e-4
_FEW_VALUES, _FLAT, _SLIGHT = 4, 1e-9, 1e-6


def unweighed_wells(request: Request, landmarks: Landmarks, law: Law) -> np.ndarray | None:
    """All the wells, as rows of the spatial variables and the counts, unless this law is sure to be whole."""
    model = request.model
    lost = law.lost + model.tail * any(jump.is_random for jump in model.jumps)
    if not (model.counted and (lost or model.spatial)):
        return None
    masses = law.masses.reshape(-1, len(law.sites)).sum(axis=0)
    sites = law.sites.values[:, masses > 0]
    wells, passes = wells_and_passes(request, landmarks, sites)
    if not len(wells) + len(passes):
        return None
    if not model.spatial:
        _warn_of_extinction(model, passes, law.sites.values @ masses)
        lowest = np.append(masses, 0.0)[law.sites.find(np.rint(np.vstack([wells, passes])).T)].min(
            initial=1.0
        )
        if len(passes) >= len(wells) - 1 and lowest * request.tolerance > lost:
            return None  # Far more probability crosses between the wells than is cut off.
    covered = np.vstack([*(each[[0, -1]] for each in law.edges.values()), np.sort(sites)[:, [0, -1]]])
    is_missed = ((wells < covered[:, 0] - _SLIGHT) | (wells > covered[:, 1] + _SLIGHT)).any()
    return wells if is_missed or (len(wells) > 1 and lost) else None


def hidden_wells(request: Request, landmarks: Landmarks, space: Space, arrival: Arrival) -> np.ndarray:
    """Those in which a passage is seen to spend hardly any time, or no more than the paths that it loses."""
    model, times = request.model, np.abs(arrival.occupancy).reshape(space.shape)
    if model.counted:
        visited = times.reshape(-1, len(space.sites)).any(axis=0)
        wells = wells_and_passes(request, landmarks, space.sites.values[:, visited])[0]
    else:
        wells = spatial_wells(request, landmarks)
    spent, distances = times_at(wells, space, times)
    lost = np.abs(np.delete(arrival.moments, model.exit_sinks)).sum()
    return wells[(spent < max(_SELDOM * times.max(), lost)) & ((spent > 0) | (distances > 1))]


def spatial_wells(request: Request, landmarks: Landmarks) -> np.ndarray:
    """Those of the continuous variables, with any counts at their centre."""
    if not request.model.spatial:
        return np.empty((0, 0))
    wells = landmarks.wells(mean_drift(request.model).spatial)
    return wells[_are_allowed(request, landmarks, wells)]


def times_at(wells: np.ndarray, space: Space, occupancy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The time spent in the state nearest to each well, and how far its site is from the well's counts."""
    places, counts = np.hsplit(wells, [len(space.axes)])
    columns = zip(space.axes, places.T, strict=True)
    cells = [np.abs(axis.nodes - column[:, None]).argmin(axis=1) for axis, column in columns]
    distances = np.abs(space.sites.values.T - counts[:, None]).max(axis=2, initial=0.0)
    return occupancy.reshape(space.shape)[(*cells, distances.argmin(axis=1))], distances.min(axis=1)


def wells_and_passes(
    request: Request, landmarks: Landmarks, sites: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The stable rest points of the mean drift, and the others. A linear drift hides none, and gives none."""
    model = request.model
    if sites.shape[1] < 2 or is_linear(model):
        return (np.empty((0, len(model.kept))),) * 2
    points, is_stable = _rest_points(landmarks, sites)
    is_allowed = _are_allowed(request, landmarks, points)
    return points[is_allowed & is_stable], points[is_allowed & ~is_stable]


def _rest_points(landmarks: Landmarks, sites: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of the mean drift that keep the sums which these sites conserve, and which are stable."""
    model, random = landmarks.model, np.random.default_rng(0)
    is_driven = np.array([not each.equals(0) for each in mean_drift(model).counted])
    directions = _directions(sites * is_driven[:, None])  # A parameter that events set is no unknown.
    names = [*model.spatial, *model.counted]
    formulas = [*itertools.chain(*mean_drift(model)), *jacobian(model)]
    places, grain = scattered(np.array([landmarks.centre[name] for name in model.spatial]), random)
    counts, ranges = sites.T[random.integers(sites.shape[1], size=STARTS)], np.ptp(sites, axis=1)
    # A count with few values, such as the state of a gene, is most likely kept to them.
    away = (_FARTHEST_START ** random.random(counts.shape) - counts) * (ranges >= _FEW_VALUES)
    return rest_points(
        np.hstack([places, counts + away @ directions.T @ directions]),
        lambda rows: landmarks.evaluate(formulas, dict(zip(names, rows, strict=True))),
        linalg.block_diag(np.eye(len(grain)), directions),
        np.append(np.full(len(grain), landmarks.horizon), np.full(len(ranges), _FARTHEST)),
        np.append(grain, np.ones(len(ranges))),
    )


def _directions(sites: np.ndarray) -> np.ndarray:
    """Orthonormal rows that span the differences between these columns."""
    offsets = sites - sites[:, :1]
    sizes, vectors = np.linalg.eigh(offsets @ offsets.T)
    return vectors.T[sizes > _FLAT * sizes[-1]]


def _are_allowed(request: Request, landmarks: Landmarks, wells: np.ndarray) -> np.ndarray:
    """Whether each lies within the walls and the grid, and no rate is negative there and no exit holds."""
    model = request.model
    values = dict(zip([*model.spatial, *model.counted], wells.round(6).T, strict=False))
    is_unsound = landmarks.evaluate(
        [any_of([*model.exits, *(jump.rate < -_SLIGHT for jump in model.jumps)])], values
    )[0]
    kept = ~np.broadcast_to(is_unsound, len(wells))
    for bounds in (model.system.ends, request.limits, request.grid):
        for name in bounds.keys() & values.keys():
            kept &= (bounds[name][0] - _SLIGHT <= values[name]) & (values[name] <= bounds[name][1])
    return kept


def _warn_of_extinction(model: Model, points: np.ndarray, means: np.ndarray) -> None:
    """Of a rest point at which a count is 0 although its mean is not, if it can die out for good."""
    for point, number in np.argwhere((np.abs(points) < _SLIGHT) & (means > 1)):
        last, toward = np.rint(points[point]), np.eye(len(means))[number]
        explorer = Explorer(model, (), [0.0], {})
        if explorer.continues(last + toward, -toward) and not explorer.continues(last, toward):
            warn(
                f"{model.counted[number]!r} dies out in the end, but so rarely that this is its law until "
                "then. To ask for that law without this warning, give the count a grid that starts at 1."
            )
            return
