"""Answer a state-space model's questions exactly, where the hidden model is a chain."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from ergode.api.chain_base import first_law
from ergode.api.state_space_solvers import Answer, Solver, Variables, endless_size, labelled
from ergode.filtering.chain import ChainModel, HiddenChain
from ergode.filtering.observations import Rows

if TYPE_CHECKING:
    from ergode.api.state_space import StateSpace


def chain_model(space: "StateSpace", law: np.ndarray | None = None) -> ChainModel:
    chain = space.hidden
    return ChainModel(
        chain.entries, first_law(chain, law), space._in_steps, space._observations, space._parameters
    )


class ChainSolver(Solver):
    def chain(self, rows: Rows, law: np.ndarray | None = None) -> HiddenChain:
        return chain_model(self.space, law).given(rows, self.runner)

    def terms(self, rows: Rows) -> np.ndarray:
        return self.chain(rows).filter().terms

    def _described(self, laws: np.ndarray, levels: np.ndarray) -> Variables:
        if len(levels):
            raise ValueError("A chain's states have no quantiles. Leave them out, and use probability.")
        return {"probability": (("time", "state"), laws.T), **endless_size(laws.shape[1])}

    def filter(self, rows: Rows, levels: np.ndarray, after: xr.Dataset | None) -> Answer:
        found = self.chain(rows, None if after is None else after["probability"].values[-1]).filter()
        return found.terms, self._described(found.laws, levels)

    def smooth(self, rows: Rows, levels: np.ndarray) -> Answer:
        chain = self.chain(rows)
        found = chain.smooth()
        self.space._observations.require_possible(found.terms, rows)
        return found.terms, self._described(found.laws, levels) | {
            "most_likely": ("time", chain.most_likely())
        }

    def forecast(self, rows: Rows, future: Rows, wanted: np.ndarray, levels: np.ndarray) -> Answer:
        from ergode.filtering.mixtures import mixture_summary

        found, space = self.chain(rows).filter(), self.space
        self.space._observations.require_possible(found.terms, rows)
        laws = space.hidden.evolve(future.times[wanted] - future.origin, start=found.laws[:, -1]).values
        moments = mixture_summary(space._observations, space._parameters, future, wanted, laws, levels)
        return found.terms, {"probability": (("time", "state"), laws), **labelled(space.observed, *moments)}
