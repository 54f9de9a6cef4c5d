"""Stand-ins for SciPy's common log densities, so that models written with them are traced."""

import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ergode import distributions as laws
from ergode.engine import arrays
from ergode.engine.lazy import as_lazy

_LOG_TWO = math.log(2)


def _half(density: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda z: np.where(z < 0, -np.inf, _LOG_TWO + density(z))


def _cauchy(z: Any) -> Any:
    return -math.log(math.pi) - np.log1p(z * z)


# At location 0 and scale 1. The further arguments have SciPy's names.
_STANDARD: dict[str, Callable[..., Any]] = {
    "norm": lambda z: laws.Normal().logpdf(z),
    "halfnorm": _half(laws.Normal().logpdf),
    "cauchy": _cauchy,
    "halfcauchy": _half(_cauchy),
    "laplace": lambda z: -_LOG_TWO - abs(z),
    "expon": lambda z: laws.Exponential(1).logpdf(z),
    "uniform": lambda z: laws.Uniform(0, 1).logpdf(z),
    "t": lambda z, df: laws.StudentT(df).logpdf(z),
    "gamma": lambda z, a: laws.Gamma(a, 1).logpdf(z),
    "invgamma": lambda z, a: np.where(z > 0, laws.Gamma(a, 1).logpdf(1 / z) - 2 * np.log(z), -np.inf),
    "beta": lambda z, a, b: laws.Beta(a, b).logpdf(z),
    "lognorm": lambda z, s: laws.LogNormal(0, s).logpdf(z),
    "poisson": lambda z, mu: laws.Poisson(mu).logpdf(z),
    "bernoulli": lambda z, p: laws.Bernoulli(p).logpdf(z),
    "binom": lambda z, n, p: laws.Binomial(n, p).logpdf(z),
    "geom": lambda z, p: laws.Geometric(p).logpdf(z),
}


class _Family:
    """Called with parameters, it is frozen at them, as SciPy's is."""

    def __init__(self, name: str, *given: Any, **named: Any) -> None:
        self._name, self._given, self._named = name, given, named

    def __call__(self, *given: Any, **named: Any) -> "_Family":
        return _Family(self._name, *given, **named)

    def logpdf(self, x: Any, *given: Any, **named: Any) -> Any:
        standard = _STANDARD[self._name]
        names = [*list(inspect.signature(standard).parameters)[1:], "loc", "scale"]
        values = {**dict(zip(names, (*self._given, *given), strict=False)), **self._named, **named}
        location, scale = values.pop("loc", 0.0), values.pop("scale", 1.0)
        return standard(np.subtract(x, location) * np.divide(1.0, scale), **values) - np.log(scale)

    logpmf = logpdf


def _log_sum_exp(values: Any, axis: Any = None) -> Any:
    if isinstance(values, list | tuple):
        values = np.stack([as_lazy(each) for each in values])
    return np.logaddexp.reduce(values, axis=axis)


def _softmax(values: Any, axis: Any = None) -> Any:
    weights = np.exp(values - np.max(values, axis=axis, keepdims=True))
    return weights / np.sum(weights, axis=axis, keepdims=True)


def _multivariate_normal(x: Any, mean: Any = None, cov: Any = 1) -> Any:
    """For one point or a row of them, and a covariance matrix of known numbers."""
    root = np.linalg.cholesky(np.asarray(cov, float))
    z = np.subtract(as_lazy(x), 0.0 if mean is None else as_lazy(mean)) @ np.linalg.inv(root).T
    return np.sum(laws.Normal().logpdf(z), axis=-1) - np.log(np.diag(root)).sum()


_FUNCTIONS: dict[str, Any] = {"logsumexp": _log_sum_exp, "softmax": _softmax}


def stand_in(value: Any) -> Any:
    """What replaces one of SciPy's objects while a log density is traced: itself, if nothing does."""
    if arrays.deferring.get() is None or not (getattr(value, "__module__", None) or "").startswith("scipy."):
        return value
    if getattr(value, "__name__", None) in _FUNCTIONS:
        return _FUNCTIONS[value.__name__]
    if type(value).__name__ == "multivariate_normal_gen":
        return types.SimpleNamespace(logpdf=_multivariate_normal)
    if type(value).__name__ == "multivariate_normal_frozen":
        return types.SimpleNamespace(logpdf=lambda x: _multivariate_normal(x, value.mean, value.cov))
    family = getattr(value, "dist", value)
    if type(family).__name__.removesuffix("_gen") not in _STANDARD:
        return value
    make = functools.partial(_Family, family.name)
    return make() if family is value else make(*value.args, **value.kwds)
