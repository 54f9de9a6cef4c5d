"""Stationary Gaussian processes."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ergode.api.observed import even_step
from ergode.checks import increasing_times, whole_number
from ergode.engine.generator import Seed, resolve_seed
from ergode.engine.runner import Runner, require_memory
from ergode.errors import ModelError
from ergode.results import dataset
from ergode.series import gaussian


def gaussian_process(
    covariance: Callable[[Any], Any] | ArrayLike | None = None,
    times: ArrayLike | None = None,
    paths: int = 1,
    rng: Seed = None,
    *,
    hurst: float | None = None,
    threads: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
    device: str = "cpu",
) -> xr.Dataset:
    """Exact paths `x(path, time)` of a stationary Gaussian process with mean 0, at evenly spaced `times`.

    `covariance` is a function of the lag, or the covariances at 0, 1, 2, ... spacings. Give `hurst` in its
    place for fractional noise: the increments of fractional Brownian motion over one spacing.
    """
    if (covariance is None) == (hurst is None):
        raise ValueError(
            "Give one of covariance and hurst, as in gaussian_process(lambda lag: np.exp(-lag), times) or "
            "gaussian_process(times=times, hurst=0.7)."
        )
    if times is None:
        raise ValueError("Give the times of the samples, such as times=np.arange(1000).")
    grid, paths = increasing_times(times), whole_number(paths, "paths")
    step = even_step(grid, "Use numpy.linspace or numpy.arange, and select from the result.")
    runner, seed = Runner(threads, executor, progress, device), resolve_seed(rng)
    require_memory(8 * len(grid) * (paths + 10), "Ask for fewer paths or times.")
    covariances = _read(covariance, step, len(grid)) if hurst is None else _fractional(hurst, step)

    amplitudes = gaussian.circulant_amplitudes(covariances, len(grid))
    if amplitudes is None:
        require_memory(24 * len(grid) * paths, "Ask for fewer paths or times.")
        values = gaussian.sample_factorised(covariances(len(grid)), seed, paths)
    else:
        values = np.empty((paths, len(grid)))
        work = functools.partial(gaussian.fill_circulant, amplitudes, seed)
        runner.fill(work, {"x": values}, gaussian.paths_a_chunk(amplitudes))
    attrs = {"seed": seed, "method": "Cholesky" if amplitudes is None else "circulant embedding"}
    return dataset({"x": (("path", "time"), values)}, {"time": grid}, attrs)


def _fractional(hurst: Any, step: float) -> gaussian.Covariances:
    if not isinstance(hurst, numbers.Real) or not 0 < float(hurst) < 1:
        raise ModelError(f"hurst must lie strictly between 0 and 1, not {hurst!r}. White noise has 0.5.")
    exponent = float(hurst)
    return lambda count: step ** (2 * exponent) * gaussian.fractional_covariances(count, exponent)


def _read(covariance: Any, step: float, points: int) -> gaussian.Covariances:
    if callable(covariance):
        return lambda count: _checked(_evaluate(covariance, step * np.arange(count)), step)
    try:
        table = _in_double(np.asarray(covariance))
    except (TypeError, ValueError):
        raise ModelError(
            f"covariance must be a function of the lag or a sequence of numbers, not {covariance!r}."
        ) from None
    if table.ndim != 1 or len(table) < points:
        raise ModelError(
            f"covariance needs a value for each of {points} lags, but has shape {table.shape}. Pad it with "
            "zeros if it ends sooner; of a matrix, give the first row."
        )
    return lambda count: _checked(table[:count], step)


def _evaluate(covariance: Callable[[Any], Any], lags: np.ndarray) -> np.ndarray:
    # Formulas such as sin(lag) / lag are judged by their values, not by NumPy's complaints on the way.
    with np.errstate(all="ignore"):
        try:
            values = np.asarray(covariance(lags.copy()))
        except (TypeError, ValueError):  # It uses `math` or `if`, and so takes one lag at a time.
            values = np.empty(0)
        if values.shape != lags.shape:
            try:
                values = np.array([covariance(lag) for lag in lags])
            except TypeError as error:
                raise ModelError(
                    f"covariance must take one argument, the lag between two times: {error}"
                ) from error
    if values.shape != lags.shape or values.dtype.kind not in "biuf":
        raise ModelError(f"covariance must return one real number for a lag, not {values[0]!r}.")
    return _in_double(values)


def _in_double(row: np.ndarray) -> np.ndarray:
    """Rounding to float32 can spoil a valid covariance, so its variance is raised by that rounding."""
    values = row.astype(float, casting="same_kind")
    if row.dtype == np.float32 and row.ndim == 1 and np.isfinite(row).all():
        values[:1] += 4 * np.finfo(np.float32).eps * np.linalg.norm(values)
    return values


def _checked(row: np.ndarray, step: float) -> np.ndarray:
    if not np.isfinite(row).all():
        at = int(np.isfinite(row).argmin())
        raise ModelError(f"The covariance is {row[at]} at lag {at * step:g}. It must be finite at every lag.")
    at = int(abs(row).argmax())
    if row[0] < 0 or abs(row[at]) > row[0] * (1 + 1e-12):
        raise ModelError(
            f"The covariance is not positive definite: it is {row[at]:g} at lag {at * step:g}, but its value "
            f"at lag 0, {row[0]:g}, is the variance, which must be positive and the largest in size."
        )
    return row
