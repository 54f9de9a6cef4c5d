"""What chains in discrete and in continuous time share: the four questions, and their structure."""

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from ergode.api import chain_paths
from ergode.api.chain_states import label_at, mask_of, start_law, values_by_state
from ergode.api.expectation import ChainExpectations
from ergode.api.store import Store
from ergode.chains import evolution, linear, mixing, passage, rewards, stationary, structure
from ergode.chains.matrices import MOST_DENSE, Matrix, as_dense, exit_rates, scaled, transposed
from ergode.chains.sampling import Moves, Simulation, moves_of
from ergode.checks import increasing_times, positive_number, whole_number
from ergode.engine.generator import Seed, resolve_seed
from ergode.engine.runner import Runner, require_memory
from ergode.errors import ModelError
from ergode.results import data_array, dataset

_MOST_STATES_SHOWN = 12
_TO_VARY = (
    "Build a chain from each matrix, and give each the same rng for common random numbers; or describe it by "
    "formulas with params, as a DiscreteProcess or as a Process with jumps."
)


class Chain(ChainExpectations):
    """The base of `MarkovChain` and `ContinuousChain`. In every call, `start` overrides the chain's own."""

    is_discrete: ClassVar[bool]

    def _adopt(self, matrix: Matrix, states: pd.Index, start: Any) -> Self:
        """Take over a checked matrix that nobody else holds."""
        self._matrix, self._states, self._start = matrix, states, start_law(states, start)
        return self

    @property
    def states(self) -> pd.Index:
        """The labels of the states, in the order of the rows."""
        return self._states

    @property
    def start(self) -> xr.DataArray:
        """The law at time 0."""
        return self._by_state(self._start.copy(), "probability")

    @property
    def entries(self) -> Matrix:
        """The `matrix` or the `rates`, in a form through which the chain cannot be changed."""
        if sparse.issparse(self._matrix):
            return self._matrix.copy()
        view = self._matrix.view()
        view.flags.writeable = False
        return view

    @property
    def params(self) -> Mapping[str, Any]:
        """Empty: a chain is a matrix of numbers."""
        return MappingProxyType({})

    def with_params(self, /, **values: Any) -> Self:
        """As for other models, but a chain has no parameters, so naming any is an error."""
        if values:
            raise ModelError(
                f"A chain has no parameters, so {next(iter(values))!r} cannot be set. {_TO_VARY}"
            )
        return self

    def to_frame(self) -> pd.DataFrame:
        """The matrix as a dense, labelled table."""
        require_memory(8 * len(self.states) ** 2, "Use the sparse matrix itself.")
        return pd.DataFrame(
            as_dense(self._matrix), self.states.rename("from"), self.states.rename("to"), copy=True
        )

    def _repr_html_(self) -> str:
        from ergode.api.display_tables import of_chain

        return of_chain(self)

    def __repr__(self) -> str:
        title = f"{type(self).__name__} with {len(self.states):,} state{'s' * (len(self.states) > 1)}"
        return f"{title}\n{self.to_frame()!r}" if len(self.states) <= _MOST_STATES_SHOWN else title

    def simulate(
        self,
        times: Any,
        paths: int = 1,
        rng: Seed = None,
        *,
        start: Any = None,
        until: Any = None,
        keep: str = "paths",
        labels: bool = False,
        sweep: Any = None,
        store: Any = None,
        threads: int | None = None,
        executor: Any = None,
        progress: bool | None = None,
        device: str = "cpu",
    ) -> xr.Dataset:
        """Sample paths, exactly: `state(path, time)` holds positions in `states`, or labels if `labels`.

        `until`, a state or a list of them, stops each path on arrival and adds `stop_time(path)`.
        `keep="summary"` gives `occupancy(time, state)` and the moments of the position instead of paths, and
        `keep="time_spent"` gives `time_spent(path, state)` before the last time. `store` names a folder to
        stream the paths to, as for `Process.simulate`.
        """
        if keep not in ("paths", "summary", "time_spent"):
            raise ValueError(f"keep must be 'paths', 'summary' or 'time_spent', not {keep!r}.")
        if sweep is not None:
            raise ModelError(f"A chain has no parameters to sweep. {_TO_VARY}")
        if labels and store is not None:
            raise ValueError("A store holds positions, with the labels in attrs['states']. Leave out labels.")
        times, paths = self._times(times), whole_number(paths, "paths")
        disk = None if store is None else Store(store, keep)
        seed = resolve_seed(disk.seed if disk and rng is None else rng)
        runner = Runner(threads, executor, progress, device, gpu_ready=True)
        target = None if until is None else mask_of(self.states, until, "until")
        spends, waits = keep == "time_spent", self._moves.waits
        simulation = Simulation(
            self._moves, first_law(self, start), times[-1:] if spends else times, seed, target, spends, device
        )
        moves = times[-1] if waits is None else times[-1] / waits.min() + len(times)
        attrs = {"seed": seed, "paths": paths, "method": "alias"}
        if disk:
            return disk.fill(chain_paths.source(simulation, runner, self.states, times, attrs), runner)
        if spends:
            result = chain_paths.time_spent(simulation, runner, self.states, paths, moves)
        elif keep == "summary":
            result = chain_paths.summary(simulation, runner, self.states, times, paths, moves)
        else:
            result = chain_paths.all_paths(simulation, runner, self.states, times, paths, moves, labels)
        result.attrs.update(attrs)
        return result

    def evolve(self, times: Any, *, start: Any = None) -> xr.DataArray:
        """The probability of each state at each time, `(time, state)`."""
        times = self._times(times)
        require_memory(8 * len(times) * len(self.states), "Ask for fewer times.")
        times = chain_paths.as_array(times)
        errors: list[float] = []
        evolve = evolution.evolve_discrete if self.is_discrete else evolution.evolve_continuous
        laws = evolve(self._matrix, first_law(self, start), times, errors=errors)
        attrs = {"lost_mass": 0.0, "error": float(sum(errors))}
        return data_array(
            "probability", (("time", "state"), laws), {"time": times, "state": self.states}, attrs
        )

    def stationary(self) -> xr.DataArray:
        """The stationary law. If there are several, an error says so: see `stationary_laws`."""
        return self._by_state(self._stationary.copy(), "probability")

    def first_passage(self, until: Any, times: Any = None, *, start: Any = None) -> xr.Dataset:
        """The first arrival in `until`, a state or a list of them; a start within it arrives at time 0.

        Gives `probability` (of ever arriving), `mean` (infinite unless that is 1) and `conditional_mean`.
        `times` adds `survival(time)` and `density(time)`, in discrete time the chance of arriving just then.
        """
        target, law = mask_of(self.states, until, "until"), first_law(self, start)
        found = passage.first_passage(self._matrix, law, target)
        fields: dict[str, Any] = {name: ((), np.array(value)) for name, value in vars(found).items()}
        if times is None:
            return dataset(fields, {}, {})
        times = chain_paths.as_array(self._times(times))
        survival, density = passage.passage_curves(self._matrix, law, target, times, self.is_discrete)
        fields |= {"survival": ("time", survival), "density": ("time", density)}
        return dataset(fields, {"time": times}, {})

    def passage_times(self, until: Any) -> xr.DataArray:
        """From every state, the mean time to arrive in `until`: infinite where it might never."""
        return self._by_state(passage.mean_times(self._matrix, mask_of(self.states, until, "until")), "mean")

    def committor(self, source: Any, target: Any) -> xr.DataArray:
        """From every state, the chance of reaching `target` before `source`."""
        avoid, goal = mask_of(self.states, source, "source"), mask_of(self.states, target, "target")
        if (avoid & goal).any():
            raise ValueError(
                f"{label_at(self.states, (avoid & goal).argmax())!r} is in both source and target."
            )
        return self._by_state(passage.arrival_probability(self._matrix, goal, avoid), "probability")

    def absorption(self) -> xr.Dataset:
        """From every state, `probability(state, end)` of ending in each closed class, and `mean_time` to it.

        A class is named by its first state.
        """
        require_memory(
            8 * len(self.states) * self._classes.closed.sum(), "Ask first_passage about one class."
        )
        chances, times = passage.absorption(self._matrix, self._classes)
        fields = {"probability": (("state", "end"), chances), "mean_time": ("state", times)}
        return dataset(fields, {"state": self.states, "end": self._closed_names()}, {})

    def classes(self) -> list[list]:
        """The communicating classes, in order of their first states."""
        labels = self.states.to_numpy(object)
        return [labels[members].tolist() for members in self._classes.members()]

    def closed_classes(self) -> list[list]:
        """The classes that are never left. Each has its own stationary law."""
        return [each for each, closed in zip(self.classes(), self._classes.closed, strict=True) if closed]

    def recurrent_states(self) -> list:
        return self.states[self._classes.recurrent].tolist()

    def transient_states(self) -> list:
        return self.states[~self._classes.recurrent].tolist()

    def absorbing_states(self) -> list:
        return self.states[exit_rates(self._matrix) == 0].tolist()

    def is_irreducible(self) -> bool:
        return len(self._classes.closed) == 1

    def is_reversible(self) -> bool:
        """Whether a law that is positive on every state satisfies detailed balance."""
        return stationary.is_balanced(self._matrix, self._class_laws)

    def reversed(self) -> Self:
        """The stationary chain run backward in time."""
        law = self._stationary
        if not law.all():
            raise ValueError(
                f"{label_at(self.states, law.argmin())!r} has no stationary mass, and so no past."
            )
        return unchecked(type(self), scaled(transposed(self._matrix), 1 / law, law), self.states, law)

    def stationary_laws(self) -> xr.DataArray:
        """One law for each closed class, `(law, state)`, named by its first state. All others mix these."""
        closed = np.flatnonzero(self._classes.closed)
        require_memory(9 * len(closed) * len(self.states), "Use time_average, with a start.")
        laws = (self._classes.labels == closed[:, None]) * self._class_laws
        return xr.DataArray(laws, {"law": self._closed_names(), "state": self.states}, name="probability")

    def time_average(self, *, start: Any = None) -> xr.DataArray:
        """The expected share of all time spent in each state. Every chain has one."""
        return self._by_state(linear.long_run_law(self._matrix, first_law(self, start)), "probability")

    def long_run(self, reward: Any) -> xr.Dataset:
        """The long-run `mean` of a reward, and its asymptotic `variance`.

        An average over a long time T has the standard error sqrt(variance / T). `reward` is a sequence, a
        dict by state (others earn 0) or a function of the label.
        """
        given = [reward(label) for label in self.states] if callable(reward) else reward
        values, matrix = values_by_state(self.states, given, "reward"), self._matrix
        is_plain = not sparse.issparse(matrix) and 1 < len(matrix) <= MOST_DENSE and self.is_irreducible()
        found = rewards.law_and_solver(matrix) if is_plain else None
        law, solve = found or (self._stationary, rewards.poisson_solver(matrix, self._stationary))
        variance = rewards.asymptotic_variance(law, solve, values, self.is_discrete)
        return dataset({"mean": ((), np.array(law @ values)), "variance": ((), np.array(variance))}, {}, {})

    def spectral_gap(self) -> float:
        """1 - |second eigenvalue| or, in continuous time, the slowest rate of relaxation."""
        from ergode.chains import gap  # Its eigensolvers are slow to import.

        return float(gap.spectral_gap(self._matrix, self.is_discrete))

    def mixing_time(self, distance: float = 0.25, *, start: Any = None) -> float:
        """When the law is first within `distance` of stationary, in total variation, from the worst start.

        Infinite if a periodic chain stays further. Beyond 2,000 states it needs `start`, and is from there.
        """
        if not 1e-9 <= positive_number(distance, "distance") < 1:
            raise ValueError(f"distance must be at least 1e-9 and below 1, not {distance!r}.")
        law, first = self._stationary, None if start is None else first_law(self, start)
        return mixing.mixing_time(self._matrix, self._classes, law, first, distance, self.is_discrete)

    def _times(self, times: Any) -> chain_paths.Times:
        return chain_paths.whole_steps(times) if self.is_discrete else increasing_times(times)

    def _by_state(self, values: np.ndarray, name: str) -> xr.DataArray:
        return data_array(name, ("state", values), {"state": self.states}, {})

    def _closed_names(self) -> pd.Index:
        return self.states[self._classes.leaders[self._classes.closed]]

    @functools.cached_property
    def _classes(self) -> structure.Classes:
        return structure.find_classes(self._matrix)

    @functools.cached_property
    def _class_laws(self) -> np.ndarray:
        return stationary.class_laws(self._matrix, self._classes)

    @functools.cached_property
    def _moves(self) -> Moves:
        return moves_of(self._matrix, continuous=not self.is_discrete)

    @functools.cached_property
    def _stationary(self) -> np.ndarray:
        try:
            return stationary.stationary_law(self._matrix)
        except stationary.SeveralLawsError:
            names = self._closed_names()
            raise ValueError(
                f"The chain has several stationary laws: {len(names)} closed classes, such as those of "
                f"{label_at(names, 0)!r} and {label_at(names, 1)!r}, have one each. stationary_laws() gives "
                "them all, and time_average() the mixture that a start leads to."
            ) from None


SomeChain = TypeVar("SomeChain", bound=Chain)


def unchecked(kind: type[SomeChain], matrix: Matrix, states: pd.Index, start: Any) -> SomeChain:
    """A chain that takes over a matrix which Ergode has made itself, and so need not check or copy."""
    return kind.__new__(kind)._adopt(matrix, states, start)


def first_law(chain: Chain, start: Any = None) -> np.ndarray:
    """The law at time 0: that of `start`, or else the chain's own, which must not be changed."""
    return chain._start if start is None else start_law(chain.states, start)
