"""The single points at which a variable that only jumps can rest, such as the multiples of a fixed jump.

They are states of their own beside the cells. Shared among cells, one would lie on both sides of a threshold
that it meets, however fine they were.
"""

import numpy as np

from ergode.laws.axes import ROUNDING, Axis
from ergode.laws.landing import exact_landings
from ergode.laws.landmarks import Landmarks
from ergode.laws.model import Move
from ergode.laws.outcomes import Outcomes

_MOST_ATOMS = 1000
_NEGLIGIBLE = 1e-7


def atoms_on(axis: Axis, landmarks: Landmarks, thresholds: np.ndarray) -> np.ndarray:
    """Those that the fewest moves lead to. The many beyond them are as good as a density."""
    model, (name,) = landmarks.model, landmarks.model.spatial
    moves = [each for each in [*model.moves, *model.opening] if name in each.results]

    def landings(moves: list[Move], places: np.ndarray, is_spread: bool = False) -> list[Outcomes]:
        points = {each: np.full(len(places), value) for each, value in landmarks.centre.items()}
        return [exact_landings(model, move, points | {name: places}, is_spread) for move in moves]

    slack, found = ROUNDING * np.ptp(axis.edges), dict[float, float]()
    # A reset makes an atom out of a density.
    landed = landings([model.start], np.zeros(1)) + landings(moves, axis.nodes, is_spread=True)
    chances = np.ones(len(axis))
    while landed and len(found) < _MOST_ATOMS:
        places = np.concatenate([each.values[0] for each in landed])
        chances = np.concatenate([chances[each.origins] * each.weights for each in landed])
        # Two ways to one point differ by rounding, which matters only where a threshold lies between them.
        is_critical = (np.abs(places[:, None] - thresholds) <= slack).any(axis=1)
        keys, new = np.where(is_critical, places, np.rint(places / slack) * slack), []
        is_kept = (axis.edges[0] <= places) & (places <= axis.edges[-1]) & (chances > _NEGLIGIBLE)
        for row in sorted(np.flatnonzero(is_kept), key=lambda row: -chances[row]):
            if keys[row] not in found and len(found) < _MOST_ATOMS:
                found[keys[row]] = places[row]
                new.append(row)
        landed, chances = landings(moves, places[new]) if new else [], chances[new]
    return np.sort([*found.values()])
