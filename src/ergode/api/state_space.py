"""A hidden Markov model together with the way in which it is observed."""

import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import xarray as xr

import ergode
from ergode.api import state_space_rows as reading
from ergode.api.fit import Fit
from ergode.api.model import Model
from ergode.api.state_space_solvers import Options, Solver, Variables, levels_of, solver_for
from ergode.engine.expression import symbol
from ergode.engine.generator import Seed
from ergode.errors import ModelError, choices, warn
from ergode.filtering.observations import Observations, Rows, total_of
from ergode.fitting.likelihood import checked_level
from ergode.formulas.discrete import DiscreteEquations
from ergode.formulas.examples import Examples
from ergode.formulas.parameters import Parameters, check_name
from ergode.formulas.parts import named
from ergode.formulas.scope import Scope
from ergode.results import Estimate, dataset

if TYPE_CHECKING:
    from ergode.api.chain_base import Chain


def _names(given: Iterable[str] | str | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


class StateSpace:
    """A model for data: a hidden process, and the law of what is seen of it.

    Parameters
    ----------
    hidden
        A `DiscreteProcess`, `Process`, `MarkovChain` or `ContinuousChain`.
    observe
        For each column of the data, a formula that gives its distribution, such as "Normal(x, sd)". Given the
        state, the series are independent.
    params
        Parameters that only the observations use. They may use those of `hidden` too.
    reset
        Variables that return to 0 after each observation time, for counts of new cases.
    covariates
        Further columns of the data, which `observe` may use by name.

    Options
    -------
    `filter`, `smooth`, `forecast`, `log_likelihood` and `fit` share these keywords.

    particles, method
        A hidden chain or a linear Gaussian model is solved exactly, and anything else by 10,000 particles, or
        more if needed. `method` is "exact", "bootstrap", "guided" or "grid". For a linear model,
        `particles` alone asks for them.
    origin, time_unit
        In continuous time: the index value at time 0 and, for dates, the length of a unit of model time.
    resampling, threshold
        "systematic", "stratified", "residual" or "multinomial", whenever the effective size falls under this
        share of the particles, by default a half.
    proposal, start_proposal
        In discrete time: by variable, a law to draw from in place of the step or the start. It may use the
        previous state and the row's data.
    dt, scheme, threads
        As `dt`, `method` and `threads` of `Process.simulate`.
    """

    hidden: Any
    reset: tuple[str, ...]
    _observe: dict[str, Any]
    _own: tuple[str, ...]
    _parameters: Parameters
    _observations: Observations

    def __init__(
        self,
        hidden: "Model | Chain",
        observe: Mapping[str, Any],
        params: Mapping[str, Any] | None = None,
        reset: Iterable[str] | None = None,
        covariates: Iterable[str] | None = None,
    ) -> None:
        if not isinstance(hidden, Model) and not isinstance(hidden, _chain_class()):
            raise ModelError(
                f"hidden must be a DiscreteProcess, a Process or a chain, not {type(hidden).__name__}."
            )
        observe, own, reset = named(observe, "observe"), named(params, "params"), _names(reset)
        if not observe:
            raise ModelError("observe must name at least one series, as in {'y': 'Normal(x, 1)'}.")
        scope, variables, inherited = _scope_of(hidden)
        for name in reset:
            if not isinstance(hidden, Model) or name not in hidden.variables:
                known = choices(name, getattr(hidden, "variables", ()))
                raise ModelError(f"reset names {name!r}, which is not a variable of a process. {known}")
        covariates = [check_name(name, "covariate") for name in _names(covariates)]
        for name in (*own, *covariates):
            if name in scope.values or (name in covariates and name in {*own, *observe}):
                raise ModelError(
                    f"{name!r} is defined twice among the variables, parameters and series. Rename one."
                )
        parameters = Parameters({**inherited.values, **own})
        parameters.integers |= inherited.integers
        vars(self).update(
            hidden=hidden, reset=reset, _observe=observe, _own=tuple(own), _parameters=parameters
        )
        vars(self)["_observations"] = Observations(observe, scope, variables, parameters, covariates)

    @property
    def params(self) -> Mapping[str, Any]:
        """The parameters of the hidden model and of the observations."""
        return MappingProxyType(self._parameters.values)

    @property
    def observed(self) -> tuple[str, ...]:
        return tuple(self._observe)

    @property
    def covariates(self) -> tuple[str, ...]:
        return tuple(self._observations.covariates)

    @property
    def _is_chain(self) -> bool:
        return not isinstance(self.hidden, Model)

    @property
    def _in_steps(self) -> bool:
        """Whether time is discrete."""
        if self._is_chain:
            return isinstance(self.hidden, ergode.MarkovChain)
        return isinstance(self.hidden._system.equations, DiscreteEquations)

    def with_params(self, /, **values: Any) -> Self:
        """The same model with other values for some parameters. It shares the compiled code."""
        parameters = self._parameters.updated(values)
        inherited = {name: value for name, value in values.items() if name not in self._own}
        changed = self._with(
            hidden=self.hidden.with_params(**inherited) if inherited else self.hidden, _parameters=parameters
        )
        if parameters.layout == self._parameters.layout:
            return changed
        return type(self)(*changed.__reduce__()[1])

    def _with(self, **attributes: Any) -> Self:
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **attributes)
        return changed

    def simulate(
        self,
        times: Any,
        paths: int = 1,
        rng: Seed = None,
        *,
        covariates: Any = None,
        dt: float | None = None,
        method: str | None = None,
        store: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        device: str = "cpu",
        executor: Any = None,
        progress: bool | None = None,
    ) -> xr.Dataset:
        """Hidden paths and synthetic observations of them, each `(path, time)`. One path can serve as data.

        `covariates` has a row for each time. The other arguments are those of the hidden model's `simulate`.
        """
        from ergode.api.state_space_paths import Observer

        if self._is_chain and (dt is not None or method is not None):
            raise ValueError("A chain is simulated exactly. Leave dt and method out.")
        steps = {} if self._is_chain else {"dt": dt, "method": method}
        where = {"threads": threads, "device": device, "executor": executor, "progress": progress}
        return Observer(self, times, covariates, threads).simulate(paths, rng, store, **steps, **where)

    def expect(self, formula: Any, time: float, **options: Any) -> Estimate:
        """The mean of a formula of the hidden state, before any data: the hidden model's own `expect`."""
        if self.reset:
            raise ValueError(
                "With reset, the state depends on the observation times. Ask model.hidden instead."
            )
        hidden: Any = self.hidden
        return hidden.expect(formula, time, **options)

    def log_likelihood(
        self, data: Any, particles: int | None = None, rng: Seed = None, **options: Any
    ) -> float:
        """Exact, or the logarithm of a particle filter's unbiased estimate."""
        solver, rows, _ = self._prepare(data, Options.of(particles, rng, options))
        return _total(solver.terms(rows), rows, solver)

    def filter(
        self,
        data: Any,
        particles: int | None = None,
        rng: Seed = None,
        *,
        quantiles: Any = None,
        after: xr.Dataset | None = None,
        **options: Any,
    ) -> xr.Dataset:
        """The hidden state at each row, given the data up to it. The class lists the `options`.

        Gives `log_likelihood` and, over `time`, `row_log_likelihood`, `x_mean`, `x_sd`, `ess`, and for any
        `quantiles`, `x_quantile`. A hidden chain gives `probability(time, state)`; a particle filter adds the
        last `x_particles` and their `weight`. With `after`, an earlier result, the data continue it.
        """
        solver, rows, labels = self._prepare(data, Options.of(particles, rng, options), after)
        levels = levels_of(quantiles)
        terms, variables = solver.filter(rows, levels, after)
        total = _total(terms, rows, solver, 0.0 if after is None else float(after["log_likelihood"]))
        variables |= {"log_likelihood": ((), np.array(total)), "row_log_likelihood": ("time", terms)}
        attrs = solver.attrs | reading.progress(labels, rows)
        return reading.at_given_rows(
            _dataset(variables, labels.index, attrs, solver.coordinates(levels)), data
        )

    def smooth(
        self,
        data: Any,
        particles: int | None = None,
        rng: Seed = None,
        *,
        quantiles: Any = None,
        **options: Any,
    ) -> xr.Dataset:
        """As `filter`, but given all the data. A hidden chain adds `most_likely(time)`, Viterbi's path."""
        solver, rows, labels = self._prepare(data, Options.of(particles, rng, options))
        levels = levels_of(quantiles)
        terms, variables = solver.smooth(rows, levels)
        variables["log_likelihood"] = (), np.array(_total(terms, rows, solver))
        result = _dataset(variables, labels.index, solver.attrs, solver.coordinates(levels))
        return reading.at_given_rows(result, data)

    def forecast(
        self,
        data: Any,
        times: Any,
        particles: int | None = None,
        rng: Seed = None,
        *,
        level: float = 0.95,
        quantiles: Any = None,
        covariates: Any = None,
        **options: Any,
    ) -> xr.Dataset:
        """The state and the observations at `times` after the data: `y_mean`, `y_sd`, `y_low`, `y_high`.

        `times` count from the model's time 0, or are dates or years that continue the data's index. The
        interval holds the share `level`. `covariates` has a row for each time.
        """
        solver, rows, labels = self._prepare(data, Options.of(particles, rng, options))
        levels, tail = levels_of(quantiles), (1 - checked_level(level)) / 2
        future, wanted, index = reading.future_rows(self._observations, labels, times, covariates)
        self._parameters.knots(future.origin, float(future.times[-1]))
        terms, found = solver.forecast(rows, future, wanted, np.append([tail, 1 - tail], levels))
        variables: Variables = {"log_likelihood": ((), np.array(_total(terms, rows, solver)))}
        for name, (dims, values) in found.items():
            if "quantile" in dims:
                stem = name.removesuffix("quantile")
                variables |= {f"{stem}low": ("time", values[:, 0]), f"{stem}high": ("time", values[:, 1])}
            if "quantile" not in dims or len(levels):
                variables[name] = dims, values[:, 2:] if "quantile" in dims else values
        return _dataset(variables, index, solver.attrs | {"level": level}, solver.coordinates(levels))

    def fit(
        self,
        data: Any,
        free: Iterable[str] | None = None,
        bounds: Mapping[str, Any] | None = None,
        method: str | None = None,
        rng: Seed = None,
        *,
        priors: Mapping[str, Any] | None = None,
        particles: int | None = None,
        iterations: int | None = None,
        draws: int | None = None,
        warmup: int | None = None,
        chains: int | None = None,
        level: float = 0.95,
        **options: Any,
    ) -> Fit:
        """Estimate the `free` parameters, by default all, starting from their present values.

        Parameters
        ----------
        free
            Names. A hidden chain's own "matrix" or "rates" may be among them; its zeros stay zero.
        bounds
            `(low, high)` by name. Left out, a bound at 0, 1 or -1 is assumed if the model fails beyond it.
        method
            "exact" maximises an exact likelihood and "em" does so by EM alone, for a hidden chain. "if2" is
            iterated filtering, as is "bootstrap". "pmmh" samples the posterior, the default given `priors`.
        priors, draws, warmup, chains
            A law for each free parameter, and the settings of `sample`. The fit's `posterior` has the draws.
        iterations
            The most steps of EM, or the passes of iterated filtering.
        level
            That of the intervals.
        """
        from ergode.api.state_space_fit import fit
        from ergode.api.state_space_problem import Request

        lengths = {"draws": draws, "warmup": warmup, "chains": chains}
        request = Request(
            None if free is None else _names(free),
            bounds,
            method,
            priors,
            iterations,
            lengths,
            checked_level(level),
        )
        return fit(self, data, request, Options.of(particles, rng, options))

    def _prepare(
        self, data: Any, options: Options, after: xr.Dataset | None = None
    ) -> tuple[Solver, Rows, Any]:
        rows, labels = reading.data_rows(self, data, options.origin, options.time_unit, after)
        return solver_for(self, options, after), rows, labels

    def __repr__(self) -> str:
        return (
            f"<StateSpace: {', '.join(self.observed)} from {repr(self.hidden).splitlines()[0].strip('<>')}>"
        )

    def _repr_latex_(self) -> str:
        from ergode.api.display_equations import of_state_space

        return of_state_space(self)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A model cannot be changed. Use with_params, or describe a new one.")

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        own = {name: self.params[name] for name in self._own}
        return type(self), (self.hidden, self._observe, own, self.reset, self.covariates)


def _chain_class() -> type:
    from ergode.api.chain_base import Chain  # It loads Numba and SciPy, which a process does not need.

    return Chain


def _scope_of(hidden: Any) -> tuple[Scope, list[str], Parameters]:
    if isinstance(hidden, Model):
        equations = hidden._system.equations
        return equations.scope, equations.variables, hidden._system.parameters
    names = {"state": symbol("state"), "t": symbol("t")}
    return Scope(names, Examples({"state": 0.0, "t": 0.0}), {"state"}), ["state"], Parameters({})


def _total(terms: np.ndarray, rows: Rows, solver: Solver, earlier: float = 0.0) -> float:
    """The log-likelihood, with a warning if it is in doubt."""
    if doubt := solver.doubt(terms, rows):
        warn(doubt)
    return earlier + total_of(terms)


def _dataset(variables: Variables, times: pd.Index, attrs: Mapping[str, Any], others: Any) -> xr.Dataset:
    is_plain = isinstance(times.dtype, np.dtype) and times.dtype.kind in "if"
    coordinates = {"time": times.to_numpy() if is_plain else times.to_flat_index().rename("time"), **others}
    return dataset(variables, coordinates, {**attrs, "version": ergode.__version__})
