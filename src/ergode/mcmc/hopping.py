"""Jumps between modes among too many unknowns to fit the frames of `jumping`.

Plain chains warm up in each mode, and so find coordinates in which it is roughly a unit ball. Before each
draw, a chain tries the same coordinates in another mode. Metropolis's rule keeps the draws exact.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from ergode.mcmc import scouting
from ergode.mcmc.driver import Chains

_TRIAL_DRAWS = 40
# In additions, the Python around a chain's share of the launches for one draw.
_COST_OF_A_HOP = 1e5


class HoppingChains(Chains):
    """The settings hold those of every mode, and each chain's mode, so that a result can be continued."""

    @functools.cached_property
    def _frames(self) -> list[Chains]:
        """For each mode, chains whose state is one column, with that mode's lengths of steps."""
        runner, frames = replace(self.runner, executor=None, progress=False), []
        for mode in range(self.settings["frames"]):
            start = f"frame {mode} "
            own = {key.removeprefix(start): value for key, value in self.settings.items() if start in key}
            state = np.reshape(own.pop("state"), (-1, 1))
            plain = Chains(self.model, self.sampler, state, own, self.seed, runner, self.tier, self.cost)
            frames.append(replace(plain, fewest_lanes=scouting.FEWEST_LANES))
        return frames

    def advance(self, draws: int, thin: int = 1, warming: bool = False, **changes: Any) -> np.ndarray:
        frames, modes, rows = self._frames, self.settings["frame of chain"], []
        for start, stop in self.stretches(draws, thin * self.count * (self.cost + _COST_OF_A_HOP)):
            for _ in range(start, stop):
                self._hop(modes)
                parts = []
                for mode in np.unique(modes).tolist():
                    # Each mode has streams of its own. An even stride would skip some kinds of step.
                    drawn, own = self.drawn * (len(frames) | 1) + mode, modes == mode
                    inside = replace(frames[mode], state=self.state[:, own], drawn=drawn)
                    parts.append(inside.advance(1, thin, **changes)[0])
                    self.state[:, own] = inside.state
                rows.append(np.hstack(parts)[:, np.argsort(np.argsort(modes, kind="stable"))])
                self.drawn += 1
        return np.array(rows)

    def _hop(self, modes: np.ndarray) -> None:
        frames, size = self._frames, self.sampler.size
        generator = np.random.default_rng([self.seed, self.drawn])
        aims = (modes + generator.integers(1, len(frames), self.count)) % len(frames)
        # A mode that is another's mirror image is skewed the other way.
        sides = np.array([np.where(each.settings["centre"] < 0, -1, 1) for each in frames]).T
        signs = np.where(generator.random(self.count) < 0.5, sides[:, modes] * sides[:, aims], 1)
        tried = np.hstack([frames[aim].state for aim in aims])
        tried[size : 2 * size] = signs * self.state[size : 2 * size]
        for aim in np.unique(aims).tolist():
            tried[:, aims == aim] = scouting.evaluated(frames[aim], tried[:, aims == aim])
        volumes = np.array([scouting.log_volume(each) for each in frames])
        gains = (
            scouting.levels(self, tried) + volumes[aims] - scouting.levels(self, self.state) - volumes[modes]
        )
        taken = gains + generator.exponential(size=self.count) > 0
        self.state[:, taken], modes[taken] = tried[:, taken], aims[taken]


def among(frames: list[Chains], thin: int) -> Chains | None:
    """From warm chains in each mode. None if the modes differ too much in shape for chains to get across."""
    first, modes = frames[0], np.arange(frames[0].count) % len(frames)
    settings = first.settings | {"frames": len(frames), "frame of chain": modes.copy()}
    for mode, frame in enumerate(frames):
        own = frame.settings | {"state": frame.state[:, 0]}
        settings |= {f"frame {mode} {name}": value for name, value in own.items()}
    state = np.column_stack([frames[mode].state[:, chain] for chain, mode in enumerate(modes)])
    drawn = max(each.drawn for each in frames)
    chains = HoppingChains(**vars(replace(first, state=state, settings=settings, drawn=drawn)))
    moved = np.zeros(first.count, bool)
    for _ in range(_TRIAL_DRAWS * len(frames)):
        chains.advance(1, thin)
        moved |= settings["frame of chain"] != modes
    # Chains may all stay in one mode, if it is far the heaviest.
    return chains if len(set(modes[~moved])) < 2 else None
