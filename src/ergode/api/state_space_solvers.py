"""Choose how a state-space model is solved, and name the results. Each solver answers the same questions."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ergode.api.chain import MarkovChain
from ergode.api.chain_base import Chain
from ergode.checks import whole_number
from ergode.engine.generator import Seed, resolve_seed
from ergode.engine.runner import Runner
from ergode.errors import choices
from ergode.filtering import kalman
from ergode.filtering.chain import HiddenChain, transitions_of
from ergode.filtering.linear import LinearModel, NotLinearError
from ergode.filtering.mixtures import mixture_summary
from ergode.filtering.observations import Rows
from ergode.paths.kernels import cached

if TYPE_CHECKING:
    from ergode.api.state_space import StateSpace

Variables = dict[str, tuple[Any, Any]]
Answer = tuple[np.ndarray, Variables]

_METHODS = ("exact", "kalman", "bootstrap", "guided")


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

    @classmethod
    def of(cls, particles: Any, rng: Seed, others: Mapping[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in others.keys() - known:
            raise TypeError(f"There is no option {name!r}. {choices(name, known)}")
        return cls(None if particles is None else whole_number(particles, "particles"), rng, **others)


def levels_of(quantiles: Any) -> np.ndarray:
    levels = np.atleast_1d(np.asarray([] if quantiles is None else quantiles))
    if levels.ndim != 1 or levels.dtype.kind != "f" or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"quantiles must lie between 0 and 1, as [0.05, 0.5, 0.95] do, not {quantiles!r}.")
    return levels.astype(float)


def summaries(names: Sequence[str], means: Any, sds: Any, quantiles: Any = None) -> Variables:
    """Each argument runs over the names first, and then over time."""
    variables: Variables = {}
    for at, name in enumerate(names):
        variables |= {f"{name}_mean": ("time", means[at]), f"{name}_sd": ("time", sds[at])}
        if quantiles is not None and quantiles.shape[-1]:
            variables[f"{name}_quantile"] = ("time", "quantile"), quantiles[at]
    return variables


def apart(hidden: Sequence[str], observed: Sequence[str]) -> list[str]:
    """The names of both in one result, where a series takes precedence."""
    return [*(f"{name}_hidden" if name in observed else name for name in hidden), *observed]


class Solver(abc.ABC):
    """Each answer begins with the rows' terms of the log-likelihood, which are NaN after one of -inf."""

    def __init__(self, space: "StateSpace", options: Options, method: str) -> None:
        self.space, self.options, self.runner = space, options, Runner(options.threads, progress=False)
        self.attrs: dict[str, Any] = {"method": method}

    @abc.abstractmethod
    def terms(self, rows: Rows) -> np.ndarray: ...

    @abc.abstractmethod
    def filter(self, rows: Rows, levels: np.ndarray, after: xr.Dataset | None) -> Answer: ...

    @abc.abstractmethod
    def smooth(self, rows: Rows, levels: np.ndarray) -> Answer: ...

    @abc.abstractmethod
    def forecast(self, rows: Rows, future: Rows, wanted: np.ndarray, levels: np.ndarray) -> Answer: ...

    def coordinates(self, levels: np.ndarray) -> dict[str, Any]:
        states = {"state": self.space.hidden.states} if isinstance(self.space.hidden, Chain) else {}
        return states | ({"quantile": levels} if len(levels) else {})

    def doubt(self, terms: np.ndarray, rows: Rows) -> str | None:
        """What the user must be told of the latest answer."""
        if np.isfinite(terms[-1]):
            return None
        row = int(np.isfinite(terms).argmin())
        values = ", ".join(f"{name} = {rows.columns[name][row]:g}" for name in self.space.observed)
        return f"The data in {rows.name(row)}, {values}, are impossible {self._under}"

    _under = "under the model, so the log-likelihood is -inf. Check the row, or mark it as a gap with NaN."

    def require_possible(self, terms: np.ndarray, rows: Rows) -> np.ndarray:
        if not np.isfinite(terms[-1]):
            raise ValueError(self.doubt(terms, rows))
        return terms


def _exact(count: int) -> Variables:
    return {"ess": ("time", np.broadcast_to(np.inf, count))}


class ChainSolver(Solver):
    def chain(self, rows: Rows, law: np.ndarray | None = None) -> HiddenChain:
        space, hidden = self.space, self.space.hidden
        moves = transitions_of(hidden._matrix, hidden._law(law), rows, isinstance(hidden, MarkovChain))
        return HiddenChain(moves, space._observations, space._parameters, rows, self.runner)

    def terms(self, rows: Rows) -> np.ndarray:
        return self.chain(rows).filter().terms

    def _described(self, laws: np.ndarray, levels: np.ndarray) -> Variables:
        if len(levels):
            raise ValueError("A chain's states have no quantiles. Leave them out, and use probability.")
        return {"probability": (("time", "state"), laws.T), **_exact(laws.shape[1])}

    def filter(self, rows: Rows, levels: np.ndarray, after: xr.Dataset | None) -> Answer:
        found = self.chain(rows, None if after is None else after["probability"].values[-1]).filter()
        return found.terms, self._described(found.laws, levels)

    def smooth(self, rows: Rows, levels: np.ndarray) -> Answer:
        chain = self.chain(rows)
        found = chain.smooth()
        self.require_possible(found.terms, rows)
        return found.terms, self._described(found.laws, levels) | {
            "most_likely": ("time", chain.most_likely())
        }

    def forecast(self, rows: Rows, future: Rows, wanted: np.ndarray, levels: np.ndarray) -> Answer:
        found, space = self.chain(rows).filter(), self.space
        self.require_possible(found.terms, rows)
        laws = space.hidden.evolve(future.times[wanted] - future.origin, start=found.laws[:, -1]).values
        moments = mixture_summary(space._observations, space._parameters, future, wanted, laws, levels)
        return found.terms, {"probability": (("time", "state"), laws), **summaries(space.observed, *moments)}


class KalmanSolver(Solver):
    def __init__(self, space: "StateSpace", options: Options, model: LinearModel) -> None:
        super().__init__(space, options, "kalman")
        self._model = model

    def _run(
        self, rows: Rows, start: Any = None, keep: bool = False
    ) -> tuple[kalman.Matrices, kalman.Beliefs]:
        space = self.space
        matrices = self._model.matrices(space._parameters, space.hidden._system.buffers, rows)
        observed = np.column_stack([rows.columns[name] for name in space.observed])
        mean, covariance = start or self._model.start(space._parameters)
        beliefs = kalman.run_filter(matrices, observed, mean, covariance, keep)
        if np.isnan(beliefs.terms[row := int(np.isfinite(beliefs.terms).argmin())]):
            raise space._observations.error(
                space._parameters, rows, row, dict.fromkeys(space.hidden.variables, 0.0)
            )
        return matrices, beliefs

    def terms(self, rows: Rows) -> np.ndarray:
        return self._run(rows)[1].terms

    def _described(
        self, names: Sequence[str], means: np.ndarray, variances: np.ndarray, levels: np.ndarray
    ) -> Variables:
        sds = np.sqrt(np.maximum(variances, 0.0)).T
        scores = np.array([NormalDist().inv_cdf(level) for level in levels])
        return summaries(names, means.T, sds, means.T[..., None] + sds[..., None] * scores)

    def filter(self, rows: Rows, levels: np.ndarray, after: xr.Dataset | None) -> Answer:
        names, start = self.space.hidden.variables, None
        if after is not None:
            start = np.array([after[f"{name}_mean"].values[-1] for name in names]), after["covariance"].values
        beliefs = self._run(rows, start)[1]
        variables = self._described(names, beliefs.means, beliefs.variances, levels) | _exact(len(rows))
        variables |= {axis: (axis, list(names)) for axis in ("variable", "other")}
        return beliefs.terms, variables | {"covariance": (("variable", "other"), beliefs.covariances[-1])}

    def smooth(self, rows: Rows, levels: np.ndarray) -> Answer:
        matrices, beliefs = self._run(rows, keep=True)
        self.require_possible(beliefs.terms, rows)
        kalman.smooth(matrices, beliefs)
        names = self.space.hidden.variables
        return beliefs.terms, self._described(names, beliefs.means, beliefs.variances, levels) | _exact(
            len(rows)
        )

    def forecast(self, rows: Rows, future: Rows, wanted: np.ndarray, levels: np.ndarray) -> Answer:
        now, space = self._run(rows)[1], self.space
        self.require_possible(now.terms, rows)
        matrices, ahead = self._run(future, (now.means[-1], now.covariances[-1]), keep=True)
        slopes, offsets, noises = (each[np.minimum(wanted, len(each) - 1)] for each in matrices[-3:])
        means = np.einsum("tsi,ti->ts", slopes, ahead.means[wanted]) + offsets
        variances = np.einsum("tsi,tij,tsj->ts", slopes, ahead.covariances[wanted], slopes) + noises
        if len(broken := np.flatnonzero(np.isnan(means + variances).any(axis=1))):
            state = dict.fromkeys(space.hidden.variables, 0.0)
            raise space._observations.error(space._parameters, future, wanted[broken[0]], state)
        both = np.hstack([ahead.means[wanted], means]), np.hstack([ahead.variances[wanted], variances])
        return now.terms, self._described(apart(space.hidden.variables, space.observed), *both, levels)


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
    if method is not None and guided != (method == "guided"):
        raise ValueError("method='guided' and proposal={variable: distribution} go together.")
    exact = method in ("exact", "kalman")
    wants_particles = guided or method == "bootstrap" or (after is not None and "log_weight" in after)
    if after is not None and (wants_particles and not exact) != ("log_weight" in after):
        raise ValueError(
            f"The earlier filter used the method {after.attrs['method']!r}, and so must this one."
        )
    if isinstance(space.hidden, Chain) and not wants_particles:
        return ChainSolver(space, options, "exact")
    if exact or not (wants_particles or (options.particles and after is None)):
        model = _linear_model(space)
        if isinstance(model, LinearModel):
            return KalmanSolver(space, options, model)
        if exact:
            raise ValueError(
                f"The model has no exact filter, since {model}. Leave method out, to use particles."
            )
    from ergode.api.state_space_particles import particle_solver

    return particle_solver(space, options, after)


def simulated(space: "StateSpace", rows: Rows, options: Options) -> tuple[Variables, dict[str, Any]]:
    """The variables and the attributes of `StateSpace.simulate`."""
    hidden, observations, seed = space.hidden, space._observations, resolve_seed(options.rng)
    space._parameters.knots(0.0, float(rows.times[-1]))
    if isinstance(hidden, Chain):
        if options.dt is not None or options.scheme is not None:
            raise ValueError("A chain is simulated exactly. Leave dt and method out.")
        paths = hidden.simulate(rows.times, options.particles or 1, seed, threads=options.threads)
        names, whole, attrs = ["state"], {"state"}, paths.attrs
        states = np.ascontiguousarray(paths["state"].values.T[:, None], float)
    else:
        from ergode.api.state_space_particles import hidden_paths

        names, states, attrs = hidden_paths(space, rows, replace(options, rng=seed))
        whole = set(hidden.discrete)
    drawn = observations.draw(space._parameters, rows, names, states, seed, np.arange(len(rows)))
    arrays = [(states[:, at], name in whole) for at, name in enumerate(names)]
    arrays += [(drawn[:, at], observations.is_whole(name)) for at, name in enumerate(observations.names)]
    variables: Variables = {
        name: (("path", "time"), (values.astype(np.int64) if counts else values).T)
        for name, (values, counts) in zip(apart(names, space.observed), arrays, strict=True)
    }
    return variables | {name: ("time", rows.columns[name]) for name in observations.covariates}, attrs
