"""Metropolis steps within separate modes, and jumps between them.

Each mode has coordinates of its own, in which it is roughly a unit ball. A chain holds a mode and a point in
that mode's coordinates, and a jump changes the mode alone. The modes share the target in proportion to their
fitted t laws, so the draws are exact however poor the fits are.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ergode.engine.expression import INT, Expression, element
from ergode.engine.functions import exp, floor, log1p, maximum
from ergode.engine.lanes import Variable, argument, masked, span, when
from ergode.mcmc import scouting, shaping, warmup
from ergode.mcmc.driver import Chains
from ergode.mcmc.frame import Frame, Rows, flag
from ergode.mcmc.metropolis import MetropolisSampler, accept
from ergode.mcmc.target import BLOCK, Place

_CHAINS_FOR_A_MODE, _MOST_ROUNDS, _STEPS_FOR_ONE_MORE = 8, 9, 120
# The logarithm of the share below which a mode is left out.
_NEGLIGIBLE = -16.0
# The logarithm of the ratio of the target to its fit, beyond which a place needs a frame of its own.
_SURPRISING, _STRAYS_ONE_IN = 4.0, 150
# With more unknowns, the noise in a frame's fit alone makes such surprises.
_MOST_FOR_ROAMING = 50
# Once a place has needed a frame, more are likely to, and one party of scouts often misses them.
_TRIES = 3


@dataclass(frozen=True)
class JumpingSampler(MetropolisSampler):
    """Two more rows hold the chain's mode, and the mode that is being tried."""

    statistics: ClassVar = ("lp", "acceptance_rate", "mode")

    @property
    def rows(self) -> int:
        return super().rows + 2

    def step(self, frame: Frame, count: Expression) -> None:
        here, there = Place(frame.state, self.size), Place.new(self.size)
        modes = frame.state.part(self.rows - 2, 2)
        modes[1] = modes[0]
        super().step(frame, count)
        with when(flag("jumping")):
            modes[1] = floor(frame.stream.uniform() * argument("modes", INT))
            there.z.copy(here.z)
            self.evaluate(frame, there)
            with masked(accept(frame, there.level - here.level)):
                here.rows.copy(there.rows)
                modes[0] = modes[1]

    def evaluate(self, frame: Frame, place: Place, gradient: Rows | None = None) -> None:
        size, tried = self.size, frame.state[self.rows - 1]
        own, gap, moved = Rows.new(size), Rows.new(size), Rows.new(size + BLOCK)
        own.copy(place.z)
        with span(0, argument("modes", INT)) as mode, when(tried == mode):
            self.multiply("roots", own, moved, mode * size * size)
            place.z.assign(lambda row: moved[row] + element("means", mode * size + row))
        total, whitened = Variable(-np.inf), moved.part(0, size)
        with span(0, argument("modes", INT)) as mode:
            gap.assign(lambda row: place.z[row] - element("means", mode * size + row))
            self.multiply("inverses", gap, moved, mode * size * size)
            share = self._fitted(whitened) - element("log volumes", mode)
            total.value = maximum(total.value, share) + log1p(exp(-abs(total.value - share)))
        super().evaluate(frame, place)
        place.z.copy(own)
        # The mode's own volume cancels, between its share and the Jacobian of its coordinates.
        place.rows[2 * size] += self._fitted(own) - total.value

    def _fitted(self, z: Rows) -> Expression:
        return -(argument("degrees") + self.size) / 2 * log1p(z.dot(z) / argument("core"))

    def report(self, frame: Frame) -> list[Expression]:
        return [*super().report(frame), frame.state[self.rows - 2]]


def _log_fitted(chains: Chains, z: np.ndarray) -> np.ndarray:
    degrees, core = chains.settings["degrees"], chains.settings["core"]
    return -(degrees + chains.sampler.size) / 2 * np.log1p((z * z).sum(axis=-2) / core)


def log_weights(chains: Chains, count: int) -> np.ndarray:
    """Of independent draws from the frames' t laws. The mean weight is the integral of the target."""
    size, settings, bounds = chains.sampler.size, chains.settings, chains.model.buffers
    generator, degrees = np.random.default_rng([chains.seed, chains.drawn]), settings["degrees"]
    z = generator.normal(size=(size, count)) * np.sqrt(settings["core"] / generator.chisquare(degrees, count))
    state = chains.state[:, :1].repeat(count, axis=1)
    state[size : 2 * size], state[-2] = z, generator.integers(settings["modes"], size=count)
    state = scouting.evaluated(replace(chains, settings=settings | {"jumping": 0}), state)
    volume = size / 2 * math.log(math.pi * settings["core"]) + scouting.log_volume(chains)
    volume += math.lgamma(degrees / 2) - math.lgamma((degrees + size) / 2) + math.log(settings["modes"])
    ranges = bounds["high"] - bounds["low"]  # The kernels' Jacobian leaves out these constant factors.
    volume += np.log(ranges[ranges < np.inf]).sum()
    return scouting.levels(chains, state) - _log_fitted(chains, z) + volume


class _Atlas:
    """Each mode's mean and root, and the chains that learn them: a few for each, which do not jump."""

    def __init__(self, chains: Chains, scouts: np.ndarray) -> None:
        size, sampler = chains.sampler.size, chains.sampler
        assert isinstance(sampler, MetropolisSampler)
        self._plain, self._size = chains, size
        jumping = JumpingSampler(sampler.layout, sampler.density)
        settings = chains.settings | {"jumping": 0}
        self.chains = replace(chains, sampler=jumping, state=np.empty((jumping.rows, 0)), settings=settings)
        self.means, self.roots = np.empty((0, size)), np.empty((0, size, size))
        self.add(scouts)

    def add(self, scouts: np.ndarray) -> None:
        size, count = self._size, scouts.shape[1]
        state = np.vstack([scouts, len(self.means) + np.arange(count), np.zeros(count)])
        state[size : 2 * size] = 0.0
        self.chains.state = np.hstack([self.chains.state, state.repeat(_CHAINS_FOR_A_MODE, axis=1)])
        self.means = np.vstack([self.means, scouts[size : 2 * size].T])
        roots = scouting.step_lengths(self._plain, scouts).T[:, None] * np.eye(size) / 2.4
        self.roots = np.vstack([self.roots, roots])
        self.publish()

    def publish(self) -> None:
        """Hand the frames to the kernel, and evaluate the chains in them."""
        spare, size = np.zeros(BLOCK * self._size), self._size
        self.chains.cost = 2 * (self._plain.cost + len(self.means) * (100 + size * size))
        self.chains.settings |= {
            "modes": len(self.means),
            "means": self.means.flatten(),
            "roots": np.append(self.roots, spare),
            "inverses": np.append(np.linalg.inv(self.roots), spare),
            "log volumes": np.log(self.roots.diagonal(axis1=1, axis2=2)).sum(axis=1),
        }
        self.chains.advance(1, warming=True, single=1, still=1, strict=0, jumping=0)

    def learn(self, most: float) -> int:
        """Refit the frames in rounds of growing length. Return the steps that it took, at `most`."""
        size, spent = self._size, 0
        wanted = len(self.means) * (100 + 10 * size if self.chains.in_python else 600 + 2 * size * size)
        for steps in ((20 + 4 * size) * 1.6 ** np.arange(_MOST_ROUNDS)).astype(int).tolist():
            if spent + steps > most or (found := warmup.one_round(self.chains, steps, wanted, 0.15)) is None:
                break
            spent += steps
            if self._refit(found) < 2.5 and found.worth.min() > wanted / 4:
                break
        return spent

    def _refit(self, found: warmup.Round) -> float:
        """Whiten each mode by the points of its own chains. Return the greatest change."""
        size, chains, changes, whitened = self._size, self.chains, [], []
        points, z = found.points.reshape(size, -1, chains.count), chains.state[size : 2 * size]
        worth = max(1.5 * found.worth.mean() / len(self.means), _CHAINS_FOR_A_MODE)
        for mode in range(len(self.means)):
            own = chains.state[-2] == mode
            cloud = points[..., own].reshape(size, -1)
            mean, root, change = shaping.shape_of(cloud, worth, dense=True)
            z[:, own] = np.linalg.solve(root, z[:, own] - mean[:, None])
            self.means[mode] += self.roots[mode] @ mean
            self.roots[mode] = self.roots[mode] @ root
            changes.append(change)
            whitened.append(np.linalg.solve(root, cloud - mean[:, None]))
        shaping.fit_tails(chains, np.hstack(whitened), size / 2 + 4)
        self.publish()
        return max(changes)

    def log_masses(self) -> np.ndarray:
        state = self.chains.state
        ratios = scouting.levels(self.chains, state) - _log_fitted(
            self.chains, state[self._size : 2 * self._size]
        )
        return np.median(ratios.reshape(-1, _CHAINS_FOR_A_MODE), axis=1)

    def worst_covered(self, scouts: np.ndarray) -> np.ndarray:
        """A few of the scouts that the fitted laws explain least, unless they explain them well."""
        gaps = scouts[self._size : 2 * self._size] - self.means[..., None]
        weights = self.log_masses() - self.chains.settings["log volumes"]
        expected = np.logaddexp.reduce(
            _log_fitted(self.chains, np.linalg.solve(self.roots, gaps)) + weights[:, None]
        )
        surprises = scouting.levels(self._plain, scouts) - expected
        skipped, count = len(surprises) // _STRAYS_ONE_IN, len(self.means)
        worst = np.argsort(-surprises)[skipped :: skipped + 1][
            : min(1 + count // 3, scouting.MOST_MODES - count)
        ]
        return scouts[:, worst[surprises[worst] > _SURPRISING]]

    def deal(self, count: int) -> None:
        """Keep so many chains, and the modes that matter. They start apart, and so disagree if jumps fail."""
        masses = self.log_masses()
        kept = np.argsort(-masses)[: np.count_nonzero(masses > masses.max() + _NEGLIGIBLE)]
        turns, places = np.divmod(np.arange(count), len(kept))
        self.chains.state = self.chains.state[
            :, kept[places] * _CHAINS_FOR_A_MODE + turns % _CHAINS_FOR_A_MODE
        ]
        self.chains.state[-2], self.chains.settings["jumping"] = places, int(len(kept) > 1)
        self.means, self.roots = self.means[kept], self.roots[kept]
        self.publish()


def warmed_up(chains: Chains, modes: np.ndarray, most: float) -> tuple[Chains, int]:
    """Jumping chains, from Metropolis's and a scout's state in each mode; and the steps taken, at `most`.

    A funnel or a curved ridge is covered by adding frames wherever roaming scouts find the fit poor.
    """
    atlas = _Atlas(chains, modes)
    spent = atlas.learn(most)
    tries = int(chains.sampler.size <= _MOST_FOR_ROAMING)
    while tries and len(atlas.means) < scouting.MOST_MODES and 2 * spent < most:
        # Scouts set out by the root of a frame's mass. By the mass they would miss the end of a neck,
        # and evenly they would be led ever further, to places that do not matter.
        shares = np.cumsum(np.exp(((masses := atlas.log_masses()) - masses.max()) / 2))
        bases = np.searchsorted(shares, (np.arange(16) + 0.5) / 16 * shares[-1])
        if not (added := atlas.worst_covered(scouting.roamed(chains, modes[:, bases]))).size:
            tries -= 1
            continue
        modes, tries = np.hstack([modes, added]), _TRIES
        atlas.add(added)
        spent += atlas.learn(min(most - spent, _STEPS_FOR_ONE_MORE * (5 + chains.sampler.size)))
    atlas.deal(chains.count)
    return atlas.chains, spent
