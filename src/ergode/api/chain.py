"""Finite Markov chains, in discrete and in continuous time."""

from typing import Any

import numpy as np
import xarray as xr

from ergode.api import chain_fit, chain_hypotheses
from ergode.api.chain_base import Chain, unchecked
from ergode.api.chain_matrix import generator_matrix, stochastic_matrix
from ergode.api.chain_sequences import read_sequences
from ergode.api.fit import Fit
from ergode.chains import evolution, structure
from ergode.chains.matrices import Matrix, exit_rates, off_diagonal, plus_diagonal, scaled
from ergode.checks import positive_number, whole_number


class MarkovChain(Chain):
    """A chain in discrete time. Row i of `matrix` is the law of the next state from state i.

    `matrix` is nested lists, an array, a DataFrame, a dict of dicts or a SciPy sparse matrix. `states` labels
    the rows. `start` is a state or a law, by default the first state. `absorbing` lists states that are never
    left, whose rows may be absent, and `normalize=True` rescales rows of counts or percentages.
    """

    is_discrete = True

    def __init__(
        self,
        matrix: Any,
        states: Any = None,
        start: Any = None,
        absorbing: Any = None,
        normalize: bool = False,
    ) -> None:
        self._adopt(*stochastic_matrix(matrix, states, absorbing, normalize), start)

    @property
    def matrix(self) -> Matrix:
        """The transition probabilities: a NumPy array or, for a sparse chain, a SciPy CSR array."""
        return self.entries

    def period(self) -> int:
        """The period; with several closed classes, the least common multiple of theirs."""
        return structure.period(self._matrix, self._classes)

    @classmethod
    def fit(
        cls,
        sequences: Any,
        order: int = 1,
        prior: Any = 0.0,
        *,
        states: Any = None,
        absorbing: Any = None,
        level: float = 0.95,
        subject: Any = None,
        time: Any = None,
        state: Any = None,
    ) -> chain_fit.ChainFit:
        """Estimate a chain from one sequence, a list of them, or a long table with the named columns.

        None and NaN are gaps; no transition is counted across a gap or between sequences. With `order` k > 1
        the states are tuples of k labels. `prior` adds that many imaginary counts to every transition (a
        Dirichlet prior), and the estimate is then the posterior mean. `level` is that of the intervals.
        A state that is never seen to be left stays put, with a warning unless it is in `absorbing`.
        """
        data = read_sequences(sequences, states, subject, time, state)
        return chain_fit.fit_sequences(cls, data, whole_number(order, "order"), prior, absorbing, level)

    @staticmethod
    def order_test(
        sequences: Any, order: int = 1, *, subject: Any = None, time: Any = None, state: Any = None
    ) -> xr.Dataset:
        """Test that the last `order` states suffice, against one more. Order 0 is independence.

        Gives Pearson's `statistic`, `degrees_of_freedom` and `p_value`.
        """
        data = read_sequences(sequences, None, subject, time, state)
        return chain_hypotheses.order_test(data, whole_number(order, "order", 0))

    @staticmethod
    def homogeneity_test(
        sequences: Any,
        order: int = 1,
        parts: int | None = None,
        *,
        subject: Any = None,
        time: Any = None,
        state: Any = None,
    ) -> xr.Dataset:
        """Test that the sequences share one matrix or, with `parts`, that so many periods of time do.

        A single sequence is cut in two by default. The result is as for `order_test`.
        """
        data = read_sequences(sequences, None, subject, time, state)
        parts = None if parts is None else whole_number(parts, "parts", 2)
        return chain_hypotheses.homogeneity_test(data, whole_number(order, "order", 0), parts)


class ContinuousChain(Chain):
    """A chain in continuous time. `rates[i, j]` is the rate of jumps from state i to state j.

    `rates` is a generator, whose rows sum to 0, or has a diagonal of zeros that is then filled in. It takes
    the forms of `MarkovChain`'s matrix, and `states` and `start` are as there.
    """

    is_discrete = False

    def __init__(self, rates: Any, states: Any = None, start: Any = None) -> None:
        self._adopt(*generator_matrix(rates, states), start)

    @property
    def rates(self) -> Matrix:
        """The generator: a NumPy array or, for a sparse chain, a SciPy CSR array."""
        return self.entries

    def jump_chain(self) -> MarkovChain:
        """The sequence of states visited, without their times."""
        exits = exit_rates(self._matrix)
        moves = scaled(off_diagonal(self._matrix), 1 / np.where(exits > 0, exits, 1.0))
        return unchecked(MarkovChain, plus_diagonal(moves, 1.0 * (exits == 0)), self.states, self._start)

    def sampled(self, interval: float) -> MarkovChain:
        """The chain as seen once every `interval`, whose matrix is exp(interval * rates)."""
        matrix = evolution.transition_matrix(self._matrix, positive_number(interval, "interval"))
        return unchecked(MarkovChain, matrix, self.states, self._start)

    def fit(
        self,
        panel: Any,
        subject: Any = None,
        time: Any = "time",
        state: Any = "state",
        exact: Any = None,
        *,
        level: float = 0.95,
    ) -> Fit:
        """Estimate this chain's nonzero rates from a long table with a row for each visit to a subject.

        `subject`, `time` and `state` name its columns. What happened between visits is unknown, but `exact`
        lists states, such as death, whose rows give the very time at which they were entered. With dates,
        rates are per day. `params` is indexed by `from` and `to`, with intervals at `level`.
        """
        from ergode.api.chain_panel import fit_panel  # Other uses of a chain need none of this.

        return fit_panel(self, panel, subject, time, state, exact, level)

    @classmethod
    def fit_paths(
        cls,
        table: Any,
        *,
        subject: Any = None,
        time: Any = "time",
        state: Any = "state",
        states: Any = None,
        level: float = 0.95,
    ) -> Fit:
        """Estimate rates from fully observed paths: a row for each start and each jump, at its exact time.

        A last row that repeats the state marks the end of watching. Each rate is jumps over time at risk.
        """
        return chain_fit.fit_jumps(cls, table, subject, time, state, states, level)
