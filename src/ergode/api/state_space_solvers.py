"""Choose how a state-space model is solved, and name the results. Each solver answers the same questions."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ergode.checks import whole_number
from ergode.engine.generator import Seed
from ergode.engine.runner import Runner
from ergode.errors import choices
from ergode.filtering.linear import LinearModel, NotLinearError
from ergode.filtering.observations import Rows, total_of
from ergode.paths.kernels import cached

if TYPE_CHECKING:
    from ergode.api.state_space import StateSpace

Variables = dict[str, tuple[Any, Any]]
Answer = tuple[np.ndarray, Variables]

_METHODS = ("exact", "kalman", "bootstrap", "guided", "grid")


@dataclass(frozen=True)
class Options:
    """The keywords that `StateSpace` describes."""

    particles: int | None = None
    rng: Seed = None
    method: str | None = None
    origin: Any = None
    time_unit: Any = None
    resampling: str = "systematic"
    threshold: float = 0.5
    proposal: Mapping[str, Any] | None = None
    start_proposal: Mapping[str, Any] | None = None
    dt: float | None = None
    scheme: str | None = None
    threads: int | None = None
    # Not a keyword: within a fit, all filters take the same steps.
    plan: Any = None

    @classmethod
    def of(cls, particles: Any, rng: Seed, others: Mapping[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(cls) if field.name != "plan"]
        for name in others.keys() - known:
            raise TypeError(f"There is no option {name!r}. {choices(name, known)}")
        return cls(None if particles is None else whole_number(particles, "particles"), rng, **others)


def levels_of(quantiles: Any) -> np.ndarray:
    levels = np.atleast_1d(np.asarray([] if quantiles is None else quantiles))
    if levels.ndim != 1 or levels.dtype.kind != "f" or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"quantiles must lie between 0 and 1, as [0.05, 0.5, 0.95] do, not {quantiles!r}.")
    return levels.astype(float)


def labelled(names: Sequence[str], means: Any, sds: Any, quantiles: Any) -> Variables:
    """Each argument runs over the names first, and then over time."""
    variables: Variables = {}
    for at, name in enumerate(names):
        variables |= {f"{name}_mean": ("time", means[at]), f"{name}_sd": ("time", sds[at])}
        if quantiles.shape[-1]:
            variables[f"{name}_quantile"] = ("time", "quantile"), quantiles[at]
    return variables


def endless_size(rows: int) -> Variables:
    """The effective size of an exact method."""
    return {"ess": ("time", np.broadcast_to(np.inf, rows))}


def apart(hidden: Sequence[str], observed: Sequence[str]) -> list[str]:
    """The names of both in one result, where a series takes precedence."""
    return [*(f"{name}_hidden" if name in observed else name for name in hidden), *observed]


class Solver(abc.ABC):
    """Each answer begins with the rows' terms of the log-likelihood, which are NaN after one of -inf."""

    def __init__(self, space: "StateSpace", options: Options, method: str) -> None:
        self.space, self.options, self.runner = space, options, Runner(options.threads, progress=False)
        self.attrs: dict[str, Any] = {"method": method}
        # The labels of the latest answer's dimensions, apart from time and quantile.
        self.axes: dict[str, Any] = {"state": space.hidden.states} if space._is_chain else {}

    @abc.abstractmethod
    def terms(self, rows: Rows) -> np.ndarray: ...

    @abc.abstractmethod
    def filter(self, rows: Rows, levels: np.ndarray, after: xr.Dataset | None) -> Answer: ...

    @abc.abstractmethod
    def smooth(self, rows: Rows, levels: np.ndarray) -> Answer: ...

    @abc.abstractmethod
    def forecast(self, rows: Rows, future: Rows, wanted: np.ndarray, levels: np.ndarray) -> Answer: ...

    def log_likelihood(self, values: Mapping[str, Any], rows: Rows, **changes: Any) -> float:
        """With other values for some parameters, and for some options."""
        options = dataclasses.replace(self.options, **changes)
        return total_of(solver_for(self.space.with_params(**values), options).terms(rows))

    def coordinates(self, levels: np.ndarray) -> dict[str, Any]:
        return self.axes | ({"quantile": levels} if len(levels) else {})

    def doubt(self, terms: np.ndarray, rows: Rows) -> str | None:
        """What the user must be told of the latest answer."""
        return self.space._observations.impossible(terms, rows)


def _linear_model(space: "StateSpace") -> LinearModel | str:
    """Or the reason why there is none."""

    def recognise() -> LinearModel | str:
        try:
            return LinearModel(space.hidden._system.equations, space._observations, space.reset)
        except NotLinearError as error:
            return str(error)

    return cached(space._observations.cache, LinearModel, recognise)


def solver_for(space: "StateSpace", options: Options, after: xr.Dataset | None = None) -> Solver:
    method, guided = options.method, bool(options.proposal or options.start_proposal)
    if method is not None and method not in _METHODS:
        raise ValueError(f"There is no method {method!r}. {choices(method, _METHODS)}")
    if guided and method not in (None, "guided"):
        raise ValueError(f"A proposal needs method='guided', not {method!r}. Leave method out.")
    exact = method in ("exact", "kalman")
    wants_particles = (
        guided or method in ("bootstrap", "guided", "grid") or (after is not None and "log_weight" in after)
    )
    if after is not None and (wants_particles and not exact) != ("log_weight" in after):
        raise ValueError(
            f"The earlier filter used the method {after.attrs['method']!r}, and so must this one."
        )
    # Each solver is imported only if it is needed, since they load Numba and SciPy.
    if space._is_chain and not wants_particles:
        from ergode.api.state_space_chain import ChainSolver

        return ChainSolver(space, options, "exact")
    if exact or not (wants_particles or (options.particles and after is None)):
        if isinstance(model := _linear_model(space), LinearModel):
            from ergode.api.state_space_kalman import KalmanSolver

            return KalmanSolver(space, options, model)
        if exact:
            raise ValueError(
                f"The model has no exact filter, since {model}. Leave method out, to use particles."
            )
    from ergode.api.state_space_particles import ChainParticleSolver, ParticleSolver

    return (ChainParticleSolver if space._is_chain else ParticleSolver)(space, options, after)
