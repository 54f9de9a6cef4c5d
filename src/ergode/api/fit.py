"""The result of fitting any model to data."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd


class Fit:
    """A fitted model, with its estimates and how well it explains the data.

    `params` has one row for each estimate, and the columns `estimate`, `stderr`, `low` and `high`.
    `free_parameters` counts the independent ones, `observations` the terms of the likelihood, and `attrs`
    holds the settings used. `params` and `log_likelihood` may be given as functions, to be called when they
    are first read.
    """

    def __init__(
        self,
        model: Any,
        params: pd.DataFrame | Callable[[], pd.DataFrame],
        log_likelihood: float | Callable[[], float],
        free_parameters: int,
        observations: int,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.free_parameters = free_parameters
        self.observations = observations
        self.attrs = dict(attrs or {})
        self._params, self._log_likelihood = params, log_likelihood

    @functools.cached_property
    def params(self) -> pd.DataFrame:
        return self._params() if callable(self._params) else self._params

    @functools.cached_property
    def log_likelihood(self) -> float:
        return float(self._log_likelihood() if callable(self._log_likelihood) else self._log_likelihood)

    @property
    def aic(self) -> float:
        """Akaike's information criterion: of models fitted to the same observations, lower is better."""
        return 2 * self.free_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, which charges more than `aic` for each parameter."""
        return math.log(self.observations) * self.free_parameters - 2 * self.log_likelihood

    def _repr_html_(self) -> str:
        from ergode.api.display_tables import of_fit

        return of_fit(self)

    def __repr__(self) -> str:
        return (
            f"Fit of a {type(self.model).__name__} to {self.observations:,} observations: "
            f"log-likelihood {self.log_likelihood:.7g}, AIC {self.aic:.7g}\n{self.params!r}"
        )
