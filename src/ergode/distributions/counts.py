"""The laws of counts."""

from typing import Any, ClassVar

import numpy as np

from ergode.distributions import variates
from ergode.distributions.base import Distribution
from ergode.distributions.continuous import FromExponential
from ergode.distributions.parameters import CHANCE, MEAN_COUNT, POSITIVE, PROBABILITY, TRIALS
from ergode.distributions.special import (
    QUANTILE_SLACK,
    beta_tail,
    gamma_tail,
    gammaln,
    invert_cdf,
    log_binomial,
    log_poisson,
    stirling_series,
    times,
    traced,
    where,
)
from ergode.engine.expression import Expression
from ergode.engine.streams import Stream

# So many values of a cdf take no longer than a search does.
_CHEAP_TABLE = 500


class Count(Distribution):
    """A law on whole numbers with cheap moments. Many points in a short range share one table of the cdf."""

    _whole = True
    _range = (0.0, np.inf)

    def _cdf(self, x: Any) -> Any:
        if traced(x) or self.shape or np.size(x) <= _CHEAP_TABLE:
            return super()._cdf(x)
        whole = np.floor(x)
        first, last = whole.min(), whole.max()
        if not last - first < whole.size / 2:
            return super()._cdf(x)
        return super()._cdf(first + np.arange(last - first + 1))[(whole - first).astype(np.int64)]

    def _quantile(self, q: Any) -> Any:
        if traced(q):
            return super()._quantile(q)
        (mean, variance), (low, high) = self._moments(), self.support()
        # Cantelli's inequality, with room for rounding.
        spread, odds = 1.01 * np.sqrt(variance) + 1 + 1e-12 * mean, np.sqrt(q / (1 - q))
        first, last = (
            np.fmax(np.floor(mean - spread / odds), low),
            np.fmin(np.ceil(mean + spread * odds), high),
        )
        inner = (q > 0) & (q < 1)
        start, stop = np.min(first, initial=2.0**53, where=inner), np.max(last, initial=0, where=inner)
        if self.shape or not 0 <= stop - start < 4 * q.size + _CHEAP_TABLE or stop >= 2.0**53:
            return where(q == 1, high, invert_cdf(self._cdf, q, first, last, whole=True))
        table = np.maximum.accumulate(self._cdf(np.arange(start, stop)))
        found = start + np.searchsorted(table, q * QUANTILE_SLACK)
        return where(inner, found, where(q == 1, high, low + q))


class Bernoulli(Distribution):
    """1 with probability `p`, otherwise 0."""

    _domains: ClassVar = {"p": PROBABILITY}
    _whole = True
    _range = (0.0, 1.0)

    def __init__(self, p: Any) -> None:
        super().__init__(p=p)

    def _draw(self, stream: Stream) -> Expression:
        return where(stream.uniform() < self._given["p"], 1.0, 0.0)

    def _log_density(self, x: Any) -> Any:
        p = self._given["p"]
        return where(x == 1, np.log(p), np.log1p(-p)) + 0 * x

    def _tail(self, x: Any, upper: bool) -> Any:
        return (self._given["p"] if upper else 1 - self._given["p"]) + 0 * x

    def _quantile(self, q: Any) -> Any:
        return where(q > 1 - self._given["p"], 1.0, 0 * q)

    def _moments(self) -> tuple[Any, Any]:
        p = self._given["p"]
        return p, p * (1 - p)


class Geometric(Count, FromExponential):
    """The number of trials up to and including the first success: 1, 2, 3, ..."""

    _domains: ClassVar = {"p": CHANCE}
    _range = (1.0, np.inf)

    def __init__(self, p: Any) -> None:
        super().__init__(p=p)

    def _transform(self, exponential: Any) -> Any:
        return np.floor(exponential * (-1 / np.log1p(-self._given["p"]))) + 1

    def _hazard(self, x: Any) -> Any:
        return times(x, -np.log1p(-self._given["p"]))

    def _log_density(self, x: Any) -> Any:
        return np.log(self._given["p"]) - self._hazard(x - 1)

    def _quantile(self, q: Any) -> Any:
        return where(self._given["p"] == 1, 1 + 0 * q, super()._quantile(q))

    def _moments(self) -> tuple[Any, Any]:
        p = self._given["p"]
        return 1 / p, (1 - p) / p / p


class Poisson(Count):
    """The number of independent events when `mean` are expected."""

    _domains: ClassVar = {"mean": MEAN_COUNT}
    loops = True

    def __init__(self, mean: Any) -> None:
        super().__init__(mean=mean)

    def _draw(self, stream: Stream) -> Expression:
        return variates.poisson(stream, self._given["mean"])

    def _log_density(self, x: Any) -> Any:
        mean = self._given["mean"]
        return times(x, np.log(mean)) - mean - gammaln(x + 1)

    def _careful_log_density(self, x: Any) -> Any:
        return log_poisson(x, self._given["mean"])

    def _tail(self, x: Any, upper: bool) -> Any:
        return gamma_tail(x + 1, self._given["mean"], not upper)

    def _moments(self) -> tuple[Any, Any]:
        return self._given["mean"], self._given["mean"]


class Binomial(Count):
    """The number of successes in `n` independent trials, each with probability `p`."""

    _domains: ClassVar = {"n": TRIALS, "p": PROBABILITY}
    loops = True

    def __init__(self, n: Any, p: Any) -> None:
        super().__init__(n=n, p=p)

    def support(self) -> tuple[Any, Any]:
        return 0.0, self._given["n"]

    def _draw(self, stream: Stream) -> Expression:
        return variates.binomial(stream, *self._values)

    def _log_density(self, x: Any) -> Any:
        n, p = self._values
        ways = gammaln(n + 1) - gammaln(x + 1) - gammaln(n - x + 1)
        return ways + times(x, np.log(p)) + times(n - x, np.log1p(-p))

    def _careful_log_density(self, x: Any) -> Any:
        n, p = self._values
        return where(x == 0, times(n, np.log1p(-p)), log_binomial(x, n - x, p, 1 - p))

    def _tail(self, x: Any, upper: bool) -> Any:
        n, p = self._values
        return beta_tail(x + 1, n - x, p, 1 - p, not upper)

    def _moments(self) -> tuple[Any, Any]:
        n, p = self._values
        return n * p, n * p * (1 - p)


class NegativeBinomial(Count):
    """A Poisson count whose mean is gamma distributed. The variance is mean + mean**2 / shape."""

    _domains: ClassVar = {"mean": MEAN_COUNT, "shape": POSITIVE}
    loops = True

    def __init__(self, mean: Any, shape: Any) -> None:
        super().__init__(mean=mean, shape=shape)

    def _draw(self, stream: Stream) -> Expression:
        mean, shape = self._values
        intensity = variates.gamma(stream, shape, 1 / shape) * mean
        return Poisson._unchecked(mean=intensity).draw(stream)

    def _log_density(self, x: Any) -> Any:
        mean, shape = self._values
        # A sampler may well wander to a huge shape, the Poisson limit, where the two gammaln cancel.
        nearly_poisson = (shape + x - 0.5) * np.log1p(x / shape) - x
        nearly_poisson += stirling_series(shape + x) - stirling_series(shape)
        rising = where(shape < 1e4, gammaln(shape + x) - gammaln(shape) - x * np.log(shape), nearly_poisson)
        return (rising - gammaln(x + 1)) + times(x, np.log(mean)) - (shape + x) * np.log1p(mean / shape)

    def _careful_log_density(self, x: Any) -> Any:
        mean, shape = self._values
        total = mean + shape
        positive = log_binomial(shape, x, shape / total, mean / total) - np.log1p(x / shape)
        return where(x == 0, -shape * np.log1p(mean / shape), positive)

    def _tail(self, x: Any, upper: bool) -> Any:
        mean, shape = self._values
        return beta_tail(shape, x + 1, shape / (mean + shape), mean / (mean + shape), upper)

    def _moments(self) -> tuple[Any, Any]:
        mean, shape = self._values
        return mean, mean + mean * mean / shape
