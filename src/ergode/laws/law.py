"""Laws as plain arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from ergode.laws.axes import Rebinning
from ergode.laws.outcomes import TooLargeError
from ergode.laws.sites import Sites

MOST_ENTRIES = 400_000_000


@dataclass(frozen=True)
class Law:
    """`masses` has the shape (times, *cells, sites): probabilities, not densities.

    `edges` holds the cells of each continuous variable, and `counted` names the rows of the sites.
    """

    edges: Mapping[str, np.ndarray]
    counted: Sequence[str]
    sites: Sites
    masses: np.ndarray
    lost: float = 0.0
    error: float = 0.0

    def reduced(self, edges: Mapping[str, np.ndarray], counted: Sequence[str], smooth: bool = True) -> "Law":
        """On other cells, and summed over the variables that are not named."""
        dropped = tuple(1 + number for number, name in enumerate(self.edges) if name not in edges)
        masses, sites = self.masses.sum(axis=dropped) if dropped else self.masses, self.sites
        if list(counted) != list(self.counted):
            values = sites.values[[self.counted.index(name) for name in counted]]
            sites, count = Sites.among(values), values.shape[1]
            merge = sparse.csr_array((np.ones(count), sites.find(values), np.arange(count + 1)))
            masses = (masses.reshape(-1, count) @ merge).reshape(*masses.shape[:-1], -1)
        for number, name in enumerate(edges):
            masses = Rebinning(self.edges[name], edges[name], smooth)(masses, 1 + number)
        return replace(self, edges=edges, counted=counted, sites=sites, masses=masses)

    def marginal(self, name: str) -> np.ndarray:
        """The probability of each cell of a continuous variable, at each time."""
        kept = 1 + list(self.edges).index(name)
        return self.masses.sum(axis=tuple(each for each in range(1, self.masses.ndim) if each != kept))


def aligned(laws: Sequence[Law]) -> tuple[Sites, list[np.ndarray]]:
    """The sites of any of these laws, and the masses of each on them."""
    distinct = {id(law.sites): law.sites for law in laws}
    sites = laws[0].sites if len(distinct) == 1 else Sites.among(*(each.values for each in distinct.values()))
    entries = sum(law.masses[..., 0].size for law in laws) * len(sites)
    if entries > MOST_ENTRIES:
        raise TooLargeError(
            f"The result would hold {entries:.3g} numbers. Ask for fewer times or fewer variables."
        )
    return sites, [law.sites.spread(law.masses, sites) for law in laws]


def stacked(laws: Sequence[Law]) -> Law:
    """One after another in time."""
    sites, masses = aligned(laws)
    return replace(laws[-1], sites=sites, masses=masses[0] if len(masses) == 1 else np.concatenate(masses))
