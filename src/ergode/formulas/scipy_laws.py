"""SciPy's common distributions as Ergode's, so that models written with them are traced."""

import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ergode import distributions as laws
from ergode.engine import arrays
from ergode.engine.lazy import as_lazy
from ergode.errors import ModelError

_LOG_TWO = math.log(2)

# With SciPy's names for the arguments. A law that takes no `loc` or `scale` here is shifted or stretched.
_LAWS: dict[str, Callable[..., laws.Distribution]] = {
    "norm": lambda loc, scale: laws.Normal(loc, scale),
    "halfnorm": lambda loc, scale: laws.Truncated(laws.Normal(loc, scale), loc, None),
    "truncnorm": lambda a, b, loc, scale: laws.Truncated(
        laws.Normal(loc, scale), loc + a * scale, loc + b * scale
    ),
    "t": lambda df, loc, scale: laws.StudentT(df, loc, scale),
    "cauchy": lambda loc, scale: laws.StudentT(1, loc, scale),
    "uniform": lambda loc, scale: laws.Uniform(loc, loc + scale),
    "expon": lambda scale: laws.Exponential(1 / scale),
    "gamma": lambda a, scale: laws.Gamma(a, 1 / scale),
    "chi2": lambda df, scale: laws.Gamma(df / 2, 0.5 / scale),
    "rayleigh": lambda scale: laws.Rayleigh(scale),
    "lognorm": lambda s, scale: laws.LogNormal(np.log(scale), s),
    "beta": lambda a, b: laws.Beta(a, b),
    "poisson": lambda mu: laws.Poisson(mu),
    "bernoulli": lambda p: laws.Bernoulli(p),
    "binom": lambda n, p: laws.Binomial(n, p),
    "nbinom": lambda n, p: laws.NegativeBinomial(n * (1 - p) / p, n),
    "geom": lambda p: laws.Geometric(p),
}


def _half(density: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda z: np.where(z < 0, -np.inf, _LOG_TWO + density(z))


def _cauchy(z: Any) -> Any:
    return -math.log(math.pi) - np.log1p(z * z)


# At location 0 and scale 1: the log densities that Ergode lacks, or that are quicker in this form.
_DENSITIES: dict[str, Callable[..., Any]] = {
    "halfnorm": _half(laws.Normal().logpdf),
    "cauchy": _cauchy,
    "halfcauchy": _half(_cauchy),
    "laplace": lambda z: -_LOG_TWO - abs(z),
    "invgamma": lambda z, a: np.where(z > 0, laws.Gamma(a, 1).logpdf(1 / z) - 2 * np.log(z), -np.inf),
}


def _made(name: str, **values: Any) -> laws.Distribution:
    if name not in _LAWS:
        raise ModelError(
            f"scipy.stats.{name} has no counterpart among Ergode's distributions. Use one of those, or of "
            f"SciPy's {', '.join(_LAWS)}."
        )
    return _LAWS[name](**{key: values[key] for key in inspect.signature(_LAWS[name]).parameters})


class _Family:
    """Called with parameters, it is frozen at them, as SciPy's is. What cannot be traced is left to SciPy."""

    def __init__(self, dist: Any, *args: Any, **kwds: Any) -> None:
        self.dist, self.args, self.kwds = dist, args, kwds

    def __call__(self, *given: Any, **named: Any) -> "_Family":
        return _Family(self.dist, *given, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dist(*self.args, **self.kwds) if self.args or self.kwds else self.dist, name)

    def values(self, *given: Any, **named: Any) -> dict[str, Any]:
        names = [*(self.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
        return {"loc": 0.0, "scale": 1.0, **dict(zip(names, (*self.args, *given), strict=False))} | (
            self.kwds | named
        )

    def _standardised(self, x: Any, *given: Any, **named: Any) -> tuple[Any, Any, dict[str, Any]]:
        shapes = self.values(*given, **named)
        location, scale = shapes.pop("loc"), shapes.pop("scale")
        return np.subtract(x, location) * np.divide(1.0, scale), scale, shapes

    def _standard(self, shapes: dict[str, Any]) -> laws.Distribution:
        if self.dist.name not in _LAWS:
            raise TypeError("only its density can be traced")
        return _made(self.dist.name, loc=0.0, scale=1.0, **shapes)

    def logpdf(self, x: Any, *given: Any, **named: Any) -> Any:
        z, scale, shapes = self._standardised(x, *given, **named)
        if self.dist.name in _DENSITIES:
            return _DENSITIES[self.dist.name](z, **shapes) - np.log(scale)
        return self._standard(shapes).logpdf(z) - np.log(scale)

    def pdf(self, x: Any, *given: Any, **named: Any) -> Any:
        return np.exp(self.logpdf(x, *given, **named))

    def cdf(self, x: Any, *given: Any, **named: Any) -> Any:
        z, scale, shapes = self._standardised(x, *given, **named)
        return arrays.elementwise(arrays.select, scale > 0, self._standard(shapes).cdf(z), np.nan)

    logpmf, pmf = logpdf, pdf


def converted(value: Any) -> Any:
    """One of SciPy's frozen distributions as Ergode's, or as a draw; anything else as it is."""
    if not isinstance(value, _Family) and not type(value).__name__.endswith(("uous_frozen", "crete_frozen")):
        return value
    values = _Family(value.dist, *value.args, **value.kwds).values()
    law: Any = _made(value.dist.name, **values)
    taken = inspect.signature(_LAWS[value.dist.name]).parameters
    for key, neutral, move in (("scale", 1.0, np.multiply), ("loc", 0.0, np.add)):
        if key not in taken and (arrays.is_symbolic(values[key]) or np.any(values[key] != neutral)):
            law = move(law, values[key])
    return law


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
    """What replaces one of SciPy's objects while a function is traced: itself, if nothing does."""
    if not (getattr(value, "__module__", None) or "").startswith("scipy."):
        return value
    family = getattr(value, "dist", value)
    if type(family).__name__.removesuffix("_gen") in _LAWS | _DENSITIES:
        return _Family(value) if family is value else _Family(family, *value.args, **value.kwds)
    if arrays.deferring.get() is None:
        return value
    if getattr(value, "__name__", None) in _FUNCTIONS:
        return _FUNCTIONS[value.__name__]
    if type(value).__name__ == "multivariate_normal_gen":
        return types.SimpleNamespace(logpdf=_multivariate_normal)
    if type(value).__name__ == "multivariate_normal_frozen":
        return types.SimpleNamespace(logpdf=lambda x: _multivariate_normal(x, value.mean, value.cov))
    return value
