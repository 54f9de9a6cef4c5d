"""Simulated annealing: the samplers' own steps on exp(-energy / temperature), as the temperature falls."""

import math

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.mcmc import descent, warmup
from ergode.mcmc.driver import Chains
from ergode.mcmc.metropolis import MetropolisSampler

_STAGES = 100
# The last fall in temperature, in which each chain settles into its minimum.
_QUENCH = 1e-10
_TRIAL_COOLING = 0.7
_ABOVE_FREEZING = 30
_QUENCHED_STAGES = 25
_PROBES = 8
# On the real line that bounds are mapped to, longer steps would only land beside a bound.
_LONGEST_BOUNDED_STEP = 3.0


class Cooling:
    """Chains on the density -energy, and the best state that each has been seen in."""

    def __init__(self, chains: Chains, density: Expression) -> None:
        self.chains, self._density = chains, density
        self._adaptive = isinstance(chains.sampler, MetropolisSampler)
        self._sweep = chains.sampler.size if self._adaptive else 1
        self.best, self.lowest = chains.state.copy(), self.energies()
        if self._adaptive:
            bounded = all(each.below and each.above for each in chains.sampler.layout)
            reach = _LONGEST_BOUNDED_STEP if bounded else 10 * max(abs(chains.settings["centre"]).max(), 1.0)
            chains.settings |= {"single": 1, "leaping": 1, "longest single": reach}

    def energies(self) -> np.ndarray:
        chains, size = self.chains, self.chains.sampler.size
        if self._adaptive:
            return -chains.state[2 * size + 1]
        points = (chains.model.values_at(point) for point in chains.state[:size].T)
        return -np.array([graph.evaluate([self._density], point)[0] for point in points], float)

    def stage(self, temperature: float, sweeps: int, rate: float = 0.3) -> np.ndarray:
        self.chains.advance(1, sweeps * self._sweep, warming=True, beta=1 / temperature, rate=rate, strict=0)
        energies = self.energies()
        better = energies <= self.lowest
        self.best[:, better], self.lowest[better] = self.chains.state[:, better], energies[better]
        return energies

    def _hot_enough(self) -> float:
        """The size of the changes in energy when every step is accepted, near the start."""
        start, first, changes = self.chains.state.copy(), self.energies(), []
        for _ in range(_PROBES):
            changes.append(abs(self.stage(1e300, 1, rate=0.0) - first))
            self.chains.state = start.copy()
        seen = np.concatenate(changes)
        return float(np.median(seen[seen > 0])) if seen.any() else 1.0

    def default_temperatures(self, sweeps: int) -> tuple[float, float]:
        """Around the one at which a quick trial freezes the chains, which decides the outcome."""
        hottest = temperature = fluid = self._hot_enough()
        # In balance around one minimum, energies spread by the temperature times the root of half the size.
        usual = 2 * (1 + self.chains.sampler.size / 2) ** 0.5
        for _ in range(_STAGES):
            if self.stage(temperature, math.ceil(sweeps / 2 / _STAGES)).std() < usual * temperature:
                fluid = temperature
            elif temperature < fluid / _ABOVE_FREEZING:
                return min(_ABOVE_FREEZING * fluid, hottest), fluid / 2
            temperature *= _TRIAL_COOLING
        return hottest, temperature

    def run(self, hottest: float, coldest: float, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the temperature of each stage and the energies `(chain, stage)` at its end."""
        each = math.ceil(sweeps / (_STAGES + _QUENCHED_STAGES))
        cooling = np.geomspace(hottest, coldest, _STAGES)
        energies = [self.stage(temperature, each) for temperature in cooling]
        self.chains.state = self.best.copy()
        quenching = np.geomspace(coldest, coldest * _QUENCH, _QUENCHED_STAGES + 1)[1:]
        energies += [self.stage(temperature, each) for temperature in quenching]
        warmup.check_drift(self.chains)
        if self._adaptive:
            self.chains.state = self.best = descent.descended(self.chains, self.best, quenching[-1])
            self.lowest = energies[-1] = self.energies()
            warmup.check_drift(self.chains, may_touch=True)
        return np.concatenate([cooling, quenching]), np.stack(energies, axis=1)
