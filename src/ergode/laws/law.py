"""Laws as plain arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from ergode.laws.axes import Axis, End, Rebinning
from ergode.laws.outcomes import TooLargeError
from ergode.laws.sites import Sites

MOST_ENTRIES = 400_000_000
SPIKE = 0.1


@dataclass(frozen=True)
class Law:
    """`masses` has the shape (times, *cells, sites): probabilities, not densities.

    `edges` holds the cells of each continuous variable, and `counted` names the rows of the sites. `atoms`
    lists each variable and side (0 or -1) whose last cell also holds an atom, against a wall. `points` are
    the places and the probabilities of any other atoms that the cells of a single variable hold. Along
    `rough` variables it may converge only when blurred: `error` is then measured so, and `sharp` is the rest.
    """

    edges: Mapping[str, np.ndarray]
    counted: Sequence[str]
    sites: Sites
    masses: np.ndarray
    lost: float = 0.0
    error: float = 0.0
    sharp: float = 0.0
    atoms: Sequence[tuple[str, int]] = ()
    points: tuple[np.ndarray, np.ndarray] | None = None
    rough: Sequence[str] = ()

    def with_points(self, places: np.ndarray, masses: np.ndarray) -> "Law":
        (edges,) = self.edges.values()
        binned = Axis.between(edges, (End.OPEN, End.OPEN)).binned(places, masses)
        return replace(self, masses=self.masses + binned, points=(places, masses))

    def reduced(self, edges: Mapping[str, np.ndarray], counted: Sequence[str], smooth: bool = True) -> "Law":
        """On other cells, and summed over the variables that are not named."""
        if self.points is not None and edges:  # Interpolation would only spread them, and ring.
            places, masses = self.points
            smooth_part = replace(self.with_points(places, -masses), points=None)
            law = smooth_part.reduced(edges, self.counted, smooth).with_points(places, masses)
            return replace(law, points=None).reduced(edges, counted)
        dropped = tuple(1 + number for number, name in enumerate(self.edges) if name not in edges)
        masses, sites = self.masses.sum(axis=dropped) if dropped else self.masses, self.sites
        if list(counted) != list(self.counted):
            values = sites.values[[self.counted.index(name) for name in counted]]
            sites, count = Sites.among(values), values.shape[1]
            merge = sparse.csr_array((np.ones(count), sites.find(values), np.arange(count + 1)))
            masses = (masses.reshape(-1, count) @ merge).reshape(*masses.shape[:-1], -1)
        for number, name in enumerate(edges):
            masses = self._rebinned(masses, 1 + number, name, edges[name], smooth)
        return replace(self, edges=edges, counted=counted, sites=sites, masses=masses, atoms=(), points=None)

    def redrawn(self, edges: Mapping[str, np.ndarray]) -> "Law":
        """A finished law on other cells. A point start would ring if it were interpolated."""
        law = self.reduced(edges, self.counted)
        is_spiked = self.masses.reshape(len(self.masses), -1).max(axis=1) >= SPIKE
        if is_spiked.any():
            spiked = replace(self, masses=self.masses[is_spiked])
            law.masses[is_spiked] = spiked.reduced(edges, self.counted, smooth=False).masses
        return replace(law, masses=np.maximum(law.masses, 0.0))

    def _rebinned(
        self, masses: np.ndarray, axis: int, name: str, edges: np.ndarray, smooth: bool
    ) -> np.ndarray:
        own, atoms = self.edges[name], {}
        for side in (side for other, side in self.atoms if other == name):
            masses, widths, inner = masses.copy(), np.diff(own), 1 + 3 * side
            rows = np.moveaxis(masses, axis, 0)
            atoms[side] = rows[side] - rows[inner] * (widths[side] / widths[inner])
            rows[side] -= atoms[side]
        masses = Rebinning(own, edges, smooth)(masses, axis)
        for side, atom in atoms.items():
            np.moveaxis(masses, axis, 0)[
                np.searchsorted(edges[1:-1], own[side], "left" if side else "right")
            ] += atom
        return masses

    def marginal(self, name: str) -> np.ndarray:
        """The probability of each cell of a continuous variable, at each time."""
        kept = 1 + list(self.edges).index(name)
        return self.masses.sum(axis=tuple(each for each in range(1, self.masses.ndim) if each != kept))


def aligned(laws: Sequence[Law]) -> tuple[Sites, list[np.ndarray]]:
    """The sites of any of these laws, and the masses of each on them."""
    distinct = {id(law.sites): law.sites for law in (laws if laws[0].counted else laws[:1])}
    sites = laws[0].sites if len(distinct) == 1 else Sites.among(*(each.values for each in distinct.values()))
    entries = sum(law.masses[..., 0].size for law in laws) * len(sites)
    if entries > MOST_ENTRIES:
        raise TooLargeError(
            f"The result would hold {entries:.3g} numbers. Ask for fewer times or fewer variables."
        )
    return sites, [law.sites.spread(law.masses, sites) for law in laws]


def stacked(laws: Sequence[Law]) -> Law:
    """One after another in time."""
    if len(laws) == 1:
        return laws[0]
    sites, masses = aligned(laws)
    return replace(laws[-1], sites=sites, masses=np.concatenate(masses))
