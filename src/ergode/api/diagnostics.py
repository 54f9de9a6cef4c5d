"""Summaries and convergence diagnostics of draws.

Each function takes a result of `sample` or `gibbs`, a Dataset or DataArray over `chain` and `draw`, or an
array `(chain, draw, ...)`. A flat array is one chain.
"""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ergode.mcmc import convergence
from ergode.mcmc.unknowns import Unknown

__all__ = ["effective_size", "r_hat", "summary"]


def _named_arrays(draws: Any) -> dict[Any, np.ndarray]:
    if isinstance(draws, xr.DataTree):
        draws = (draws["posterior"] if "posterior" in draws.children else draws).to_dataset()
    if isinstance(draws, xr.DataArray):
        draws = draws.to_dataset(name=draws.name or "x")
    if not isinstance(draws, xr.Dataset):
        return {"x": np.atleast_2d(np.asarray(draws, float))}
    found = {name: values for name, values in draws.items() if "draw" in values.dims}
    if not found:
        raise ValueError("The draws need a dimension named 'draw', and 'chain' if there are several.")
    found = {
        name: values if "chain" in values.dims else values.expand_dims("chain")
        for name, values in found.items()
    }
    return {name: values.transpose("chain", "draw", ...).values for name, values in found.items()}


def _flattened(draws: Any) -> tuple[list[str], np.ndarray]:
    """The label of each entry, and the draws as `(entry, chain, draw)`."""
    named = _named_arrays(draws)
    for name, values in named.items():
        if not values.size or not np.isfinite(values).all():
            raise ValueError(f"The draws of {name} are empty, or hold NaN or infinity. Leave them out.")
    labels = [
        label for name, values in named.items() for label in Unknown(name, values.shape[2:], 0).labels()
    ]
    columns = [values.reshape(*values.shape[:2], -1).transpose(2, 0, 1) for values in named.values()]
    return labels, np.concatenate(columns, dtype=float)


def summary(draws: Any) -> pd.DataFrame:
    """A row for each entry: mean, sd, quantiles, the mean's Monte Carlo error, effective sizes and R-hat."""
    labels, values = _flattened(draws)
    found, pooled = convergence.diagnose(values), values.reshape(len(values), -1)
    units = np.ldexp(0.5, np.frexp(abs(pooled).max(axis=1))[1])  # Squares might overflow or vanish.
    sd = units * (pooled / units[:, None]).std(axis=1, ddof=1) if pooled.shape[1] > 1 else np.nan
    table = {"mean": pooled.mean(axis=1), "sd": sd}
    table |= dict(zip(("q05", "q50", "q95"), np.quantile(pooled, [0.05, 0.5, 0.95], axis=1), strict=True))
    table["mcse_mean"] = sd / np.sqrt(convergence.size_for_mean(values / units[:, None, None]))
    table |= {"ess_bulk": found.bulk, "ess_tail": found.tail, "r_hat": found.r_hat}
    return pd.DataFrame(table, labels)


def effective_size(draws: Any) -> pd.Series:
    """How many independent draws each entry's are worth, in the bulk of its law. 1 if it never moves."""
    labels, values = _flattened(draws)
    return pd.Series(convergence.diagnose(values).bulk, labels, name="ess_bulk")


def r_hat(draws: Any) -> pd.Series:
    """Rank-normalised split R-hat, which is under 1.01 when the chains agree. NaN if an entry never moves."""
    labels, values = _flattened(draws)
    return pd.Series(convergence.diagnose(values).r_hat, labels, name="r_hat")
