"""The classical state-space models. Each is seen through a column "y", unless it has several series."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import ergode as eg
from ergode.errors import ModelError

__all__ = ["gaussian_hmm", "linear_gaussian", "local_level", "stochastic_volatility"]


def local_level(
    level_variance: float = 1.0,
    noise_variance: float = 1.0,
    start_mean: float = 0.0,
    start_variance: float = 1e14,
) -> eg.StateSpace:
    """A random walk x, seen in noise. By default its start is so wide that only the data speak.

    Particles need a start of about the data's own scale.
    """
    walk = eg.DiscreteProcess(
        state={"x": f"Normal({float(start_mean)!r}, sqrt({float(start_variance)!r}))"},
        step={"x": "Normal(x, sqrt(level_variance))"},
        params={"level_variance": level_variance},
    )
    return eg.StateSpace(walk, {"y": "Normal(x, sqrt(noise_variance))"}, {"noise_variance": noise_variance})


def stochastic_volatility(mu: float = -1.0, rho: float = 0.95, sigma: float = 0.2) -> eg.StateSpace:
    """Returns with the variance exp(x), where x is a stationary autoregression about `mu`."""
    log_variance = eg.DiscreteProcess(
        state={"x": "Normal(mu, sigma/sqrt(1 - rho^2))"},
        step={"x": "Normal(mu + rho*(x - mu), sigma)"},
        params={"mu": mu, "rho": rho, "sigma": sigma},
    )
    return eg.StateSpace(log_variance, {"y": "Normal(0, exp(x/2))"})


def gaussian_hmm(matrix: Any, mu: Any, sd: Any = 1.0, start: Any = None, states: Any = None) -> eg.StateSpace:
    """A chain seen as Normal(mu[state], sd[state]), or one `sd` for all. The default start is uniform."""
    size = len(eg.MarkovChain(matrix, states).states)
    if np.shape(mu) != (size,) or np.shape(sd) not in ((), (size,)):
        raise ModelError(f"mu needs a value for each of the {size} states, and sd that or a single one.")
    chain = eg.MarkovChain(matrix, states, np.full(size, 1 / size) if start is None else start)
    law = "Normal(mu[state], sd[state])" if np.ndim(sd) else "Normal(mu[state], sd)"
    return eg.StateSpace(chain, {"y": law}, {"mu": mu, "sd": sd})


def linear_gaussian(
    transition: Any,
    observation: Any,
    transition_covariance: Any,
    observation_covariance: Any,
    start_mean: Any = None,
    start_covariance: Any = None,
    variables: Sequence[str] | None = None,
    observed: Sequence[str] | None = None,
) -> eg.StateSpace:
    """x' = `transition` @ x + noise, seen as `observation` @ x + noise, by default from N(0, I).

    The names are x and y, or x0, x1, ... and y0, y1, ... Among the parameters are the first two matrices,
    the triangular `transition_root` and the vector `observation_sd`. Errors that are
    correlated between series become further hidden variables, error0, error1, ...
    """
    size, series = len(np.atleast_2d(transition)), len(np.atleast_2d(observation))
    xs, ys = _names(variables, "x", size), _names(observed, "y", series)
    params = {
        "transition": _matrix(transition, "transition", size, size),
        "transition_root": np.multiply(*_factors(transition_covariance, "transition_covariance", size)),
        "start_mean": _matrix(
            np.zeros(size) if start_mean is None else np.ravel(start_mean), "start_mean", 1, size
        )[0],
    }
    shocks = {f"shock{at}": "Normal(0, 1)" for at in range(size)}
    step = {
        x: _sum("transition", at, xs) + _sum("transition_root", at, list(shocks)[: at + 1])
        for at, x in enumerate(xs)
    }
    lower, params["start_sd"] = _factors(
        np.eye(size) if start_covariance is None else start_covariance, "start_covariance", size
    )
    # Each start is drawn given those before it.
    params["start_slopes"] = np.eye(size) - np.linalg.inv(lower)
    offsets = [f"({x} - start_mean[{at}])" for at, x in enumerate(xs) if (lower != np.eye(size)).any()]
    state = {
        x: f"Normal(start_mean[{at}]{_sum('start_slopes', at, offsets[:at])}, start_sd[{at}])"
        for at, x in enumerate(xs)
    }
    own = {"observation": _matrix(observation, "observation", series, size)}
    own["observation_sd"], shared = _split(observation_covariance, series)
    errors = {f"error{at}": "Normal(0, 1)" for at in range(shared.shape[1])}
    own |= {"error_loadings": shared} if errors else {}
    observe = {
        y: f"Normal({_sum('observation', at, xs)}{_sum('error_loadings', at, errors)}, observation_sd[{at}])"
        for at, y in enumerate(ys)
    }
    return eg.StateSpace(eg.DiscreteProcess(state | errors, step | errors, params, shocks), observe, own)


def _names(given: Sequence[str] | None, stem: str, count: int) -> list[str]:
    if given is not None and len(set(given)) != count:
        raise ModelError(f"The matrices call for {count} different names, not {list(given)}.")
    return list(given or ([stem] if count == 1 else [f"{stem}{at}" for at in range(count)]))


def _sum(matrix: str, row: int, names: Any) -> str:
    return "".join(f"+{matrix}[{row}, {column}]*{name}" for column, name in enumerate(names))


def _matrix(given: Any, name: str, *shape: int) -> np.ndarray:
    matrix = np.atleast_2d(np.asarray(given, float))
    if matrix.shape != shape or not np.isfinite(matrix).all():
        raise ModelError(
            f"{name} must hold {shape[0]} x {shape[1]} finite numbers, but has the shape {matrix.shape}."
        )
    return matrix


def _factors(given: Any, name: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A covariance as `lower @ diag(sds**2) @ lower.T`, with ones on the diagonal of `lower`."""
    covariance = _matrix(given, name, size, size)
    rest, lower, sds = covariance.copy(), np.eye(size), np.zeros(size)
    for at in range(size):
        if rest[at, at] > 1e-13 * abs(covariance[at, at]):
            lower[at:, at], sds[at] = rest[at:, at] / rest[at, at], rest[at, at] ** 0.5
            rest -= np.outer(lower[:, at], lower[:, at]) * rest[at, at]
    if (np.abs(rest) > 1e-6 * np.sqrt(np.abs(np.outer(covariance.diagonal(), covariance.diagonal())))).any():
        raise ModelError(f"{name} must be symmetric, with no negative variance in any direction.")
    return lower, sds


def _split(given: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The sd of each series' own error, and its loadings on errors that it shares."""
    lower, _ = _factors(given, "observation_covariance", size)
    covariance = _matrix(given, "observation_covariance", size, size)
    sds = np.sqrt(covariance.diagonal())
    if (lower == np.eye(size)).all():
        return sds, np.empty((size, 0))
    units = np.where(sds > 0, sds, 1.0)
    sizes, directions = np.linalg.eigh(covariance / np.outer(units, units))
    sizes = np.maximum(sizes, 0.0)
    return units * sizes[0] ** 0.5, units[:, None] * (directions * (sizes - sizes[0]) ** 0.5)[:, 1:]
