"""Any law, restricted to an interval."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import numpy as np

from ergode.distributions import intervals
from ergode.distributions import parameters as rules
from ergode.distributions.base import Distribution
from ergode.distributions.choices import Categorical, Mixture, side_by_side
from ergode.distributions.continuous import Uniform
from ergode.distributions.special import invert_cdf, log_sum_exp, traced, where
from ergode.distributions.variates import either
from ergode.engine.expression import Expression, cast
from ergode.engine.generator import Seed
from ergode.engine.streams import Stream

_OPEN_ENDS = {"low": -np.inf, "high": np.inf}
# With this much of the law left, its own quantiles are precise enough to use.
_LEAST_PLAIN_MASS = 1e-3


class Truncated(Distribution):
    """`distribution`, given that the draw is from `low` to `high`. Both ends count, and `None` is no end."""

    def __init__(self, distribution: Distribution, low: Any = None, high: Any = None) -> None:
        if not isinstance(distribution, Distribution):
            raise ValueError(f"Truncated takes a distribution first, not {distribution!r}.")
        ends = {name: end for name, end in (("low", low), ("high", high)) if end is not None}
        super().__init__(distribution=distribution, **ends)

    @property
    def is_whole(self) -> bool:
        return self._inner.is_whole

    def map(self, function: Callable[[Any], Any]) -> Self:
        ends = {name: rules.mapped(function, end) for name, end in self._given_ends.items()}
        return type(self)(self._inner.map(function), **ends)

    def support(self) -> tuple[Any, Any]:
        self._require_resolved()
        low, high = ({**_OPEN_ENDS, **self._given_ends}[name] for name in _OPEN_ENDS)
        ends = intervals.within_support(self._inner, low, high)
        return (cast(ends[0]), cast(ends[1])) if self._is_traced else ends

    @property
    def _inner(self) -> Distribution:
        return self._given["distribution"]

    @property
    def _given_ends(self) -> dict[str, Any]:
        return {name: self._given[name] for name in _OPEN_ENDS if name in self._given}

    @property
    def _is_traced(self) -> bool:
        return not self.shape and traced(*self._parts[1])

    @property
    def _is_resolved(self) -> bool:
        return self._inner._is_resolved and not any(map(rules.is_formula, self._given_ends.values()))

    def _scatter(self) -> tuple[Hashable, list[Any]]:
        recipe, leaves = self._inner._parts
        return (recipe, *self._given_ends), [*leaves, *self._given_ends.values()]

    @classmethod
    def _gather(cls, detail: Any, leaves: Iterator[Any]) -> dict[str, Any]:
        recipe, *ends = detail
        return {"distribution": recipe.assemble(leaves), **{name: next(leaves) for name in ends}}

    @functools.cached_property
    def _simpler(self) -> Distribution | None:
        """The same law without this truncation around it, if there is such a one."""
        law, (low, high) = self._inner, self.support()
        match law:
            case Uniform():
                return Uniform._unchecked(low=low, high=high)
            case Truncated():
                return Truncated._unchecked(distribution=law._inner, low=low, high=high)
            case Categorical():
                return _restrict(law, low, high)
            case Mixture():
                parts = [
                    Truncated._unchecked(distribution=each, low=low, high=high) for each in law._components
                ]
                weights = [np.exp(share - self._log_mass) for share in _shares(law, low, high)]
                return Mixture._unchecked(weights=side_by_side(weights), components=tuple(parts))
        return None

    @functools.cached_property
    def _log_mass(self) -> Any:
        return _log_mass(self._inner, *self.support())

    def _valid(self, locations: bool = True) -> Any:
        if self._simpler is None:
            return self._inner._valid(locations) & intervals.has_mass(self._inner, *self.support())
        return self._inner._valid(locations) & (self._log_mass > -np.inf)

    def _validate_jointly(self) -> None:
        if not (valid := np.asarray(self._valid())).all():
            position = np.unravel_index(np.argmin(valid), valid.shape)
            ends = {**_OPEN_ENDS, **self._given_ends}.values()
            low, high = (rules.shown(np.broadcast_to(end, valid.shape)[position]) for end in ends)
            raise ValueError(
                f"{self._inner!r} has no probability from {low} to {high}, so it cannot be truncated there."
            )

    def _draw(self, stream: Stream) -> Expression:
        if self._simpler is not None:
            return self._simpler.draw(stream)
        return either(
            self.valid(), lambda: intervals.draw(self._inner, stream, *self.support()), lambda: cast(np.nan)
        )

    def _sample(self, size: Any, rng: Seed, threads: int | None) -> Any:
        if self._simpler is None:
            return super()._sample(size, rng, threads)
        return self._simpler._sample(size, rng, threads)

    def _logpdf(self, x: Any) -> Any:
        low, high = self.support()
        return where((x < low) | (x > high), -np.inf, self._inner._logpdf(x) - self._log_mass)

    def _tail(self, x: Any, upper: bool) -> Any:
        low, high = self.support()
        share = np.exp(_log_mass(self._inner, low, np.minimum(x, high)) - self._log_mass)
        return where(np.isnan(x), np.nan, np.minimum(share, 1.0))

    def _quantile(self, q: Any) -> Any:
        if self._simpler is not None:
            return self._simpler._quantile(q)
        (low, high), mass = self.support(), np.exp(self._log_mass)
        if self.is_whole or traced(q) or np.any(mass < _LEAST_PLAIN_MASS):
            return invert_cdf(self._cdf, q, low, high, self.is_whole)
        inside = self._inner._quantile(np.minimum(self._inner._cdf(low) + q * mass, 1.0))
        return where(q == 0, low, where(q == 1, high, np.clip(inside, low, high)))

    def _moments(self) -> tuple[Any, Any]:
        if self._simpler is not None:
            return self._simpler._moments()
        return intervals.moments(self._inner, *self.support())


def _restrict(law: Categorical, low: Any, high: Any) -> Categorical:
    values = np.arange(float(law._table.shape[-1]))
    inside = (values >= side_by_side([low])) & (values <= side_by_side([high]))
    return Categorical._unchecked(logits=np.where(inside, law._log_weights, -np.inf))


def _shares(law: Mixture, low: Any, high: Any) -> list[Any]:
    """The log probability that the draw is of each component and in the interval."""
    return [
        where(weight == 0, -np.inf, np.log(weight) + _log_mass(each, low, high))
        for weight, each in law._weighted()
    ]


def _log_mass(law: Distribution, low: Any, high: Any) -> Any:
    """log P(low <= X <= high)."""
    low, high = intervals.within_support(law, low, high)
    match law:
        case Uniform():
            width = law._values[1] - law._values[0]
            return where(low <= high, where(width == 0, 0.0, np.log((high - low) / width)), -np.inf)
        case Truncated():
            return _log_mass(law._inner, low, high) - law._log_mass
        case Categorical():
            kept = _restrict(law, low, high)
            top = np.maximum.reduce(kept._table, axis=-1)
            return where(top == -np.inf, top, top + kept._log_total - law._log_total)
        case Mixture():
            return log_sum_exp(_shares(law, low, high))
    return intervals.log_mass(law, low, high)
