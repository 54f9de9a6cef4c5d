"""Samplers that update the unknowns themselves, in turn: Gibbs and Metropolis-Hastings."""

import abc
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ergode.engine.expression import Expression, where
from ergode.engine.functions import floor
from ergode.engine.lanes import Variable, span, when
from ergode.mcmc import stopping, warmup
from ergode.mcmc.driver import Chains, Sampler, middle
from ergode.mcmc.frame import Frame, flag
from ergode.mcmc.methods import Plan
from ergode.mcmc.model import Model

_SWEEPS_A_LEAP = 8


class Update(abc.ABC):
    """Changes some unknowns in a way that leaves the target as it is."""

    @property
    @abc.abstractmethod
    def formulas(self) -> list[Expression]:
        """What it computes, for its tier."""

    @property
    def whole(self) -> list[str]:
        """The unknowns that it draws from laws on the whole numbers."""
        return []

    @abc.abstractmethod
    def cost(self, model: Model) -> float: ...

    @abc.abstractmethod
    def apply(self, frame: Frame) -> Expression | None:
        """In a kernel: update the state. Return the share of proposals accepted, if it makes any."""

    def check(self, chains: Chains) -> None:  # noqa: B027
        """Refuse a start from which it cannot run."""


@dataclass(frozen=True)
class Sweeps(Sampler):
    """The state has the unknowns, a step width for each, and counts of acceptances and of proposals."""

    updates: tuple[Update, ...]
    shuffled: bool = False
    statistics: ClassVar = ("acceptance_rate",)

    @property
    def rows(self) -> int:
        return 2 * self.size + 2

    def step(self, frame: Frame, count: Expression) -> None:
        frame = replace(frame, leaping=((count + 1) % _SWEEPS_A_LEAP == 0) & flag("leaping"))
        if not self.shuffled:
            for update in self.updates:
                self._apply(update, frame)
            return
        with span(0, len(self.updates)):
            chosen = Variable(floor(frame.stream.uniform() * len(self.updates))).value
            for place, update in enumerate(self.updates):
                with when(chosen == place):
                    self._apply(update, frame)

    def _apply(self, update: Update, frame: Frame) -> None:
        accepted = update.apply(frame)
        if accepted is not None:
            frame.state[self.rows - 2] += accepted
            frame.state[self.rows - 1] += 1.0

    def report(self, frame: Frame) -> list[Expression]:
        accepted, proposed = frame.state[self.rows - 2], frame.state[self.rows - 1]
        frame.state[self.rows - 2] = frame.state[self.rows - 1] = 0.0
        return [where(proposed > 0, accepted / proposed, 1.0)]

    def tune(self, chains: Chains) -> None:
        widths = chains.state[self.size : 2 * self.size]
        widths[:] = middle(widths)


def started_chains(model: Model, sampler: Sweeps, plan: Plan) -> Chains:
    tier = model.effort([formula for update in sampler.updates for formula in update.formulas])[0]
    starts = plan.starts(model, tier)
    state = np.concatenate([starts, np.ones_like(starts), np.zeros((2, starts.shape[1]))])
    cost = 200 + sum(update.cost(model) for update in sampler.updates)
    # An interpreted function may call a solver, which might never end at a wild point.
    settings = {"rate": 0.0, "strict": 1, "beta": 1.0, "leaping": int(tier != "interpreter")}
    chains = Chains(model, sampler, state, settings, plan.seed, plan.runner, tier, cost)
    for update in sampler.updates:
        update.check(chains)
    return chains


def warm_up(chains: Chains, plan: Plan) -> int:
    """Return the number of sweeps. The first ones adapt boldly, to find widths of any order."""
    most = min(stopping.budget(chains) / 2, 50_000) if plan.warmup is None else plan.warmup
    bold = int(min(most / 4, 50))
    if bold:
        chains.advance(1, bold, warming=True, rate=1.5, strict=0)
        chains.sampler.tune(chains)
    return bold + warmup.settle(chains, 200, most - bold, 200, 0.1, False, plan.warmup is not None)[0]
