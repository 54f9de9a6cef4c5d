"""Answer a state-space model's questions exactly, where it is linear and Gaussian."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ergode.api.state_space_solvers import Answer, Options, Solver, Variables, apart, endless_size, labelled
from ergode.filtering import kalman
from ergode.filtering.linear import LinearModel, Matrices
from ergode.filtering.observations import Rows
from ergode.formulas.parameters import Parameters

if TYPE_CHECKING:
    from ergode.api.state_space import StateSpace


class KalmanSolver(Solver):
    def __init__(self, space: "StateSpace", options: Options, model: LinearModel) -> None:
        super().__init__(space, options, "kalman")
        self._model = model
        self._roots: list[np.ndarray] = []

    def _beliefs(
        self, parameters: Parameters, rows: Rows, start: Any = None, keep: bool = False
    ) -> tuple[Matrices, kalman.Beliefs]:
        with np.errstate(all="ignore"):
            matrices = self._model.matrices(parameters, rows)
            mean, covariance = start or self._model.start(parameters)
        observed = np.column_stack([rows.columns[name] for name in self.space.observed])
        beliefs, self._roots = kalman.run_filter(matrices, observed, mean, covariance, keep)
        return matrices, beliefs

    def _run(self, rows: Rows, start: Any = None, keep: bool = False) -> tuple[Matrices, kalman.Beliefs]:
        space, (matrices, beliefs) = self.space, self._beliefs(self.space._parameters, rows, start, keep)
        if not np.isfinite(beliefs.means[-1] + beliefs.variances[-1]).all():
            with np.errstate(all="ignore"):
                self._model.require_finite(space._parameters, rows)
            if math.isnan(beliefs.terms[row := int(np.isfinite(beliefs.terms).argmin())]):
                state = dict.fromkeys(space.hidden.variables, 0.0)
                raise space._observations.error(space._parameters, rows, row, state)
        return matrices, beliefs

    def log_likelihood(self, values: Mapping[str, Any], rows: Rows, **changes: Any) -> float:
        """Without a model for the values, or the reason for a NaN. Either costs more than a short filter."""
        beliefs = self._beliefs(self.space._parameters.updated(values), rows)[1]
        if math.isfinite(total := float(beliefs.terms.sum())):
            return total if math.isfinite(beliefs.variances[-1].sum()) else math.nan
        return float(beliefs.terms[np.isfinite(beliefs.terms).argmin()])

    def terms(self, rows: Rows) -> np.ndarray:
        return self._run(rows)[1].terms

    def _described(
        self, names: Sequence[str], means: np.ndarray, variances: np.ndarray, levels: np.ndarray
    ) -> Variables:
        sds = np.sqrt(np.maximum(variances, 0.0)).T
        scores = np.array([NormalDist().inv_cdf(level) for level in levels])
        return labelled(names, means.T, sds, means.T[..., None] + sds[..., None] * scores)

    def filter(self, rows: Rows, levels: np.ndarray, after: xr.Dataset | None) -> Answer:
        names, start = self.space.hidden.variables, None
        if after is not None:
            start = np.array([after[f"{name}_mean"].values[-1] for name in names]), after["covariance"].values
        beliefs = self._run(rows, start)[1]
        variables = self._described(names, beliefs.means, beliefs.variances, levels) | endless_size(len(rows))
        self.axes = dict.fromkeys(("variable", "other"), np.array(names))
        return beliefs.terms, variables | {"covariance": (("variable", "other"), beliefs.covariances[-1])}

    def smooth(self, rows: Rows, levels: np.ndarray) -> Answer:
        matrices, beliefs = self._run(rows, keep=True)
        self.space._observations.require_possible(beliefs.terms, rows)
        kalman.smooth(matrices, beliefs, self._roots)
        names = self.space.hidden.variables
        return beliefs.terms, self._described(names, beliefs.means, beliefs.variances, levels) | endless_size(
            len(rows)
        )

    def forecast(self, rows: Rows, future: Rows, wanted: np.ndarray, levels: np.ndarray) -> Answer:
        now, space = self._run(rows)[1], self.space
        self.space._observations.require_possible(now.terms, rows)
        matrices, ahead = self._run(future, (now.means[-1], now.covariances[-1]), keep=True)
        slopes, offsets, noises = (each[np.minimum(wanted, len(each) - 1)] for each in matrices[-3:])
        means = np.einsum("tsi,ti->ts", slopes, ahead.means[wanted]) + offsets
        variances = np.einsum("tsi,tij,tsj->ts", slopes, ahead.covariances[wanted], slopes) + noises
        if len(broken := np.flatnonzero(np.isnan(means + variances).any(axis=1))):
            state = dict.fromkeys(space.hidden.variables, 0.0)
            raise space._observations.error(space._parameters, future, wanted[broken[0]], state)
        both = np.hstack([ahead.means[wanted], means]), np.hstack([ahead.variances[wanted], variances])
        return now.terms, self._described(apart(space.hidden.variables, space.observed), *both, levels)
