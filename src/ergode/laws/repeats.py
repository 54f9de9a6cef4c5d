"""A random jump that leaves some continuous variables alone is the same in each of their cells."""

from collections.abc import Sequence

import numpy as np

from ergode.engine import graph
from ergode.laws.axes import Axis
from ergode.laws.model import Move
from ergode.laws.operator import Operator, Product
from ergode.laws.outcomes import require_room
from ergode.laws.space import Links, Space

_MOST_THIN = 1500


def thinned(space: Space, jump: Move) -> Space | None:
    """With one cell for each of those variables, if there are any."""
    model = space.model
    if len(space.axes) < 2 or not jump.is_random or model.exits or jump.results.keys() & {*model.counted}:
        return None
    used = graph.symbols_in(jump.rate, *jump.results.values()) | jump.results.keys()
    axes = [
        axis if name in used else Axis.between(axis.edges[[0, -1]], axis.ends)
        for name, axis in zip(model.spatial, space.axes, strict=True)
    ]
    return None if used >= {*model.spatial} else Space(model, axes, space.sites)


class Repeat:
    """`states` has a row for each state of the thin space, of those that it stands for. `links` join them."""

    def __init__(self, space: Space, thin: Space, links: Links, sinks: int) -> None:
        numbers = np.arange(space.size).reshape(space.shape)
        shifts = numbers[tuple(slice(None if cells == 1 else 1) for cells in thin.shape)].ravel()
        self.states = numbers[tuple(map(slice, thin.shape))].reshape(-1, 1) + shifts
        self._thin_links, (sources, targets, weights) = links, links
        require_room(len(sources) * len(shifts))
        ends = np.vstack([self.states, space.size + np.arange(sinks)[:, None] + 0 * shifts])
        self.links = self.states[sources].ravel(), ends[targets].ravel(), np.repeat(weights, len(shifts))

    @property
    def is_small(self) -> bool:
        return len(self.states) <= _MOST_THIN

    def matrix(self, rates: np.ndarray, sinks: int) -> np.ndarray:
        """The rate of change of the thin states and of the sinks, given the jump's rate in every state."""
        (sources, targets, weights), size = self._thin_links, len(self.states)
        flux = weights * rates[self.states[sources, 0]]
        matrix = np.bincount(targets * size + sources, flux, (size + sinks) * size).reshape(-1, size)
        return matrix - np.eye(size + sinks, size) * matrix.sum(axis=0)


class RepeatingOperator(Operator):
    """Its products take each repeated jump as a small dense matrix, many times faster than link by link."""

    def __init__(self, whole: Operator, rest: Operator, repeats: Sequence[tuple[Repeat, np.ndarray]]) -> None:
        vars(self).update(vars(whole))
        self._rest = rest
        self._blocks = [(each.states, each.matrix(rates, self.sinks)) for each, rates in repeats]

    def product(self, scale: float, identity: float) -> Product:
        rest = self._rest.product(scale, identity)
        blocks = [(states, scale * matrix) for states, matrix in self._blocks]

        def multiply(law: np.ndarray, out: np.ndarray) -> None:
            rest(law, out)
            for states, matrix in blocks:
                moved = matrix @ law[states]
                out[states] += moved[: len(states)]
                out[self.size :] += moved[len(states) :].sum(axis=1)

        return multiply

    @property
    def product_cost(self) -> float:
        return self._rest.product_cost + sum(5e-11 * len(states) * states.size for states, _ in self._blocks)
