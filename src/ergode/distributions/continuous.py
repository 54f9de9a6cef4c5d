"""The laws with a density."""

import math
from typing import Any, ClassVar

import numpy as np

from ergode.distributions import variates
from ergode.distributions.base import Distribution
from ergode.distributions.parameters import POSITIVE, REAL, SPREAD, require
from ergode.distributions.special import (
    HUGE_SHAPE,
    LOG_ROOT_TWO_PI,
    SMALLEST,
    beta_tail,
    gamma_tail,
    gammaln,
    log_binomial,
    log_normal_cdf,
    log_poisson,
    normal_cdf,
    scipy,
    stirling_error,
    times,
    traced,
    where,
)
from ergode.engine.expression import Expression, cast
from ergode.engine.functions import multiply_add
from ergode.engine.streams import EarlyNormals, EarlyWaits, Stream


class FromNormal(Distribution):
    """A rising function of one normal variate. Those come in pairs, which two draws can share."""

    early = EarlyNormals

    def draw_from(self, normal: Expression) -> Expression:
        """In a kernel: the draw that a standard normal variate stands for."""
        mean, sd = map(cast, self._in_kernel()._values)
        # Bad parameters become NaN by themselves, which spares a test and a blend in every lane.
        mean, sd = multiply_add(0.0, mean, mean), where(SPREAD.holds(sd), sd, np.nan)
        return self._warp(multiply_add(sd, normal, mean))

    def _warp(self, gaussian: Any) -> Any:
        return gaussian

    def _unwarp(self, x: Any) -> Any:
        return x

    def _transform(self, normal: Any) -> Any:
        mean, sd = self._values
        return self._warp(multiply_add(sd, normal, mean) if traced(normal) else sd * normal + mean)

    def _standardise(self, x: Any) -> Any:
        mean, sd = self._values
        return where((sd == 0) & (self._unwarp(x) == mean), np.inf, (self._unwarp(x) - mean) / sd)

    def _draw(self, stream: Stream) -> Expression:
        return self._transform(stream.normal())

    def _log_density(self, x: Any) -> Any:
        (mean, sd), x = self._values, self._unwarp(x)
        # With a floor under sd, a point mass gives -inf away from its point at no cost for each datum.
        floored = np.maximum(sd, SMALLEST)
        z = (x - mean) * (math.sqrt(0.5) / floored)
        density = (-LOG_ROOT_TWO_PI - np.log(floored)) - z * z
        return density if traced(x) or np.all(sd) else where((sd == 0) & (x == mean), np.inf, density)

    def _tail(self, x: Any, upper: bool) -> Any:
        return normal_cdf(-self._standardise(x) if upper else self._standardise(x))

    def _log_tail(self, x: Any, upper: bool) -> Any:
        return log_normal_cdf(-self._standardise(x) if upper else self._standardise(x))

    def _quantile(self, q: Any) -> Any:
        return self._transform(where(self._values[1] == 0, 0 * q, scipy("ndtri", q)))


class Normal(FromNormal):
    """The Gaussian law. With `sd` 0, every draw is `mean`."""

    _domains: ClassVar = {"mean": REAL, "sd": SPREAD}

    def __init__(self, mean: Any = 0.0, sd: Any = 1.0) -> None:
        super().__init__(mean=mean, sd=sd)

    def _excludes(self, x: Any) -> Any:
        return False

    def _moments(self) -> tuple[Any, Any]:
        mean, sd = self._values
        return mean, sd * sd


class LogNormal(FromNormal):
    """The law of exp(Normal(mu, sigma))."""

    _domains: ClassVar = {"mu": REAL, "sigma": SPREAD}
    _range = (0.0, np.inf)

    def __init__(self, mu: Any = 0.0, sigma: Any = 1.0) -> None:
        super().__init__(mu=mu, sigma=sigma)

    def _warp(self, gaussian: Any) -> Any:
        return np.exp(gaussian)

    def _unwarp(self, x: Any) -> Any:
        return np.log(x)

    def _excludes(self, x: Any) -> Any:
        return x <= 0

    def _log_density(self, x: Any) -> Any:
        return super()._log_density(x) - np.log(x)

    def _moments(self) -> tuple[Any, Any]:
        mu, sigma = self._values
        square = sigma * sigma
        return np.exp(mu + square / 2), np.exp(2 * (mu + square)) * -np.expm1(-square)


class Uniform(Distribution):
    """Equal density from `low` to `high`."""

    _domains: ClassVar = {"low": REAL, "high": REAL}

    def __init__(self, low: Any = 0.0, high: Any = 1.0) -> None:
        super().__init__(low=low, high=high)

    def support(self) -> tuple[Any, Any]:
        return self._given["low"], self._given["high"]

    def _valid(self, locations: bool = True) -> Any:
        low, high = self._values
        return SPREAD.holds(high - low)

    def _validate_jointly(self) -> None:
        require(
            self._valid(), self._given["high"], self._label("high"), "at or above low, by a finite amount"
        )

    def _draw(self, stream: Stream) -> Expression:
        low, high = self._values
        return multiply_add(high - low, stream.uniform(), low)

    def _log_density(self, x: Any) -> Any:
        low, high = self._values
        return where(np.isnan(x), np.nan, -np.log(high - low))

    def _tail(self, x: Any, upper: bool) -> Any:
        low, high = self._values
        return (high - x if upper else x - low) / (high - low)

    def _quantile(self, q: Any) -> Any:
        low, high = self._values
        return where(q == 1, high, low + q * (high - low))

    def _moments(self) -> tuple[Any, Any]:
        low, high = self._values
        return low / 2 + high / 2, (high - low) ** 2 / 12


class FromExponential(Distribution):
    """A rising function of one exponential variate, whose inverse is the cumulative hazard."""

    early = EarlyWaits
    _range = (0.0, np.inf)

    def _transform(self, exponential: Any) -> Any:
        raise NotImplementedError

    def _hazard(self, x: Any) -> Any:
        raise NotImplementedError

    def _draw(self, stream: Stream) -> Expression:
        return self._transform(stream.exponential())

    def _tail(self, x: Any, upper: bool) -> Any:
        return np.exp(-self._hazard(x)) if upper else -np.expm1(-self._hazard(x))

    def _log_tail(self, x: Any, upper: bool) -> Any:
        return -self._hazard(x) if upper else super()._log_tail(x, upper)

    def _quantile(self, q: Any) -> Any:
        return self._transform(-np.log1p(-q))


class Exponential(FromExponential):
    """The wait for an event that comes at a constant `rate`. Its mean is 1 / rate."""

    _domains: ClassVar = {"rate": POSITIVE}

    def __init__(self, rate: Any = 1.0) -> None:
        super().__init__(rate=rate)

    def _transform(self, exponential: Any) -> Any:
        return exponential * (1 / self._given["rate"])

    def _hazard(self, x: Any) -> Any:
        return self._given["rate"] * x

    def _log_density(self, x: Any) -> Any:
        return np.log(self._given["rate"]) - self._hazard(x)

    def _moments(self) -> tuple[Any, Any]:
        mean = 1 / self._given["rate"]
        return mean, mean * mean


class Rayleigh(FromExponential):
    """The length of a vector of two independent Normal(0, scale)."""

    _domains: ClassVar = {"scale": POSITIVE}

    def __init__(self, scale: Any = 1.0) -> None:
        super().__init__(scale=scale)

    def _transform(self, exponential: Any) -> Any:
        return np.sqrt(exponential) * (math.sqrt(2) * self._given["scale"])

    def _hazard(self, x: Any) -> Any:
        return (x * (math.sqrt(0.5) / self._given["scale"])) ** 2

    def _log_density(self, x: Any) -> Any:
        return np.log(x) - 2 * np.log(self._given["scale"]) - self._hazard(x)

    def _moments(self) -> tuple[Any, Any]:
        scale = self._given["scale"]
        return math.sqrt(math.pi / 2) * scale, (2 - math.pi / 2) * scale * scale


class Gamma(Distribution):
    """The gamma law with mean shape / rate. For a whole `shape`, a sum of that many exponential waits."""

    _domains: ClassVar = {"shape": POSITIVE, "rate": POSITIVE}
    _range = (0.0, np.inf)
    loops = True

    def __init__(self, shape: Any, rate: Any = 1.0) -> None:
        super().__init__(shape=shape, rate=rate)

    def _draw(self, stream: Stream) -> Expression:
        shape, rate = self._values
        return variates.gamma(stream, shape, 1 / rate)

    def _log_density(self, x: Any) -> Any:
        shape, rate = self._values
        return (shape * np.log(rate) - gammaln(shape)) + times(shape - 1, np.log(x)) - rate * x

    def _careful_log_density(self, x: Any) -> Any:
        shape, rate = self._values
        return where(shape < 2, self._log_density(x), np.log(rate) + log_poisson(shape - 1, rate * x))

    def _tail(self, x: Any, upper: bool) -> Any:
        shape, rate = self._values
        return gamma_tail(shape, rate * x, upper)

    def _quantile(self, q: Any) -> Any:
        shape, rate = self._values
        if not traced(q) and np.any(shape >= HUGE_SHAPE):
            return super()._quantile(q)
        return scipy("gammaincinv", shape, q) / rate

    def _moments(self) -> tuple[Any, Any]:
        shape, rate = self._values
        return shape / rate, shape / rate / rate


class Beta(Distribution):
    """The law on (0, 1) with density proportional to x**(a - 1) (1 - x)**(b - 1)."""

    _domains: ClassVar = {"a": POSITIVE, "b": POSITIVE}
    _range = (0.0, 1.0)
    loops = True

    def __init__(self, a: Any, b: Any) -> None:
        super().__init__(a=a, b=b)

    def _draw(self, stream: Stream) -> Expression:
        a, b = self._values
        (first, first_exponent), (second, second_exponent) = (variates.gamma_parts(stream, s) for s in (a, b))

        def with_exponents() -> Expression:
            # Both gamma variates may underflow, but only the ratio of the smaller to the larger matters.
            lead = first_exponent - second_exponent
            shrunk = np.exp(-abs(lead))
            own, other = where(lead < 0, first * shrunk, first), where(lead < 0, second, second * shrunk)
            return own / (own + other)

        return variates.either((a < 1) | (b < 1), with_exponents, lambda: first / (first + second))

    def _log_density(self, x: Any) -> Any:
        a, b = self._values
        log_beta = gammaln(a) + gammaln(b) - gammaln(a + b) if traced(x) else scipy("betaln", a, b)
        return times(a - 1, np.log(x)) + times(b - 1, np.log1p(-x)) - log_beta

    def _careful_log_density(self, x: Any) -> Any:
        a, b = self._values
        scale = np.log(a / (a + b) * b) - np.log(x) - np.log1p(-x)
        return where((x == 0) | (x == 1), self._log_density(x), log_binomial(a, b, x, 1 - x) + scale)

    def _tail(self, x: Any, upper: bool) -> Any:
        a, b = self._values
        return beta_tail(a, b, x, 1 - x, upper)

    def _quantile(self, q: Any) -> Any:
        return scipy("betaincinv", *self._values, q)

    def _moments(self) -> tuple[Any, Any]:
        a, b = self._values
        return a / (a + b), a / (a + b) * (b / (a + b)) / (a + b + 1)


class StudentT(Distribution):
    """Student's law with `df` degrees of freedom, shifted by `loc` and stretched by `scale`."""

    _domains: ClassVar = {"df": POSITIVE, "loc": REAL, "scale": POSITIVE}

    def __init__(self, df: Any, loc: Any = 0.0, scale: Any = 1.0) -> None:
        super().__init__(df=df, loc=loc, scale=scale)

    def _draw(self, stream: Stream) -> Expression:
        # Bailey's polar method: keep the direction of two normals and stretch their radius.
        df, loc, scale = self._values
        first, second = stream.normal_pair()
        square = first * first + second * second
        growth = square * (1 / df)
        stretch = np.exp(growth / 2) * np.sqrt(-np.expm1(-growth) / growth)
        return multiply_add(scale, first * stretch, loc)

    def _log_peak(self) -> Any:
        df, _, scale = self._values
        half = df / 2
        correction = half * np.log1p(1 / df) - 0.5 + stirling_error(half + 0.5) - stirling_error(half)
        return correction - LOG_ROOT_TWO_PI - np.log(scale)

    def _logpdf(self, x: Any) -> Any:
        df, loc, scale = self._values
        z = (x - loc) * (1 / (scale * np.sqrt(df)))
        growth = np.log1p(z * z)
        if not traced(x):
            growth = where(abs(z) > 1e100, 2 * np.log(abs(z)), growth)
        return self._log_peak() - (df + 1) / 2 * growth

    def _tail(self, x: Any, upper: bool) -> Any:
        df, loc, scale = self._values
        if x is loc:  # The half-t law, a common prior, can then be traced whatever its scale.
            return cast(0.5) if traced(x) else 0.5
        return scipy("stdtr", df, (loc - x if upper else x - loc) / scale)

    def _quantile(self, q: Any) -> Any:
        df, loc, scale = self._values
        return where(q == 0, -np.inf, where(q == 1, np.inf, loc + scale * scipy("stdtrit", df, q)))

    def _moments(self) -> tuple[Any, Any]:
        df, loc, scale = self._values
        variance = where(df > 2, scale * scale * df / (df - 2), np.inf)
        return where(df > 1, loc, np.nan), where(df > 1, variance, np.nan)
