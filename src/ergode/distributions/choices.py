"""The laws that pick among alternatives: a category, or a component to draw from."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ergode.distributions import parameters as rules
from ergode.distributions import sampling, variates
from ergode.distributions.base import Distribution, Recipe
from ergode.distributions.special import log_sum_exp, traced, where
from ergode.engine import arrays, functions
from ergode.engine.expression import INT, Expression, cast, element
from ergode.engine.generator import Seed, resolve_seed
from ergode.engine.lanes import Variable, span
from ergode.engine.streams import Stream

# Probabilities that were rounded to single precision still pass.
_SUM_TOLERANCE = 1e-6
# Beyond this many alternatives, `sample` looks them up in arrays instead of compiling each.
_MOST_UNROLLED = 16


class Categorical(Distribution):
    """One of 0, 1, 2, ..., with the probabilities along the last axis of `probs`.

    Give `logits` instead for weights that need not sum to 1: they are logarithms of probabilities, up to
    a constant.
    """

    _whole = True

    def __init__(self, probs: Any = None, *, logits: Any = None) -> None:
        if (probs is None) == (logits is None):
            raise ValueError("Categorical takes either probs or logits.")
        super().__init__(**({"probs": probs} if logits is None else {"logits": logits}))

    def support(self) -> tuple[Any, Any]:
        self._require_resolved()
        return 0.0, self._table.shape[-1] - 1.0

    @property
    def _table(self) -> np.ndarray:
        return self._values[0]

    @property
    def _is_symbolic(self) -> bool:
        self._require_resolved()
        return arrays.is_symbolic(self._table)

    def _shapes(self) -> list[tuple[int, ...]]:
        self._require_resolved()
        return [self._table.shape[:-1]]

    def _scatter(self) -> tuple[Hashable, list[Any]]:
        return (*self._given, self._table.shape[-1]), _columns(self._table)

    @classmethod
    def _gather(cls, detail: Any, leaves: Iterator[Any]) -> dict[str, Any]:
        name, count = detail
        return {name: side_by_side(list(itertools.islice(leaves, count)))}

    def _validate(self) -> None:
        if self._is_resolved:
            _check_table(self._table, self._label(*self._given), "logits" in self._given)

    @functools.cached_property
    def _log_weights(self) -> Any:
        """Up to a constant, which for logits is chosen so that none overflows."""
        if "probs" in self._given:
            return np.log(self._table)
        return self._table - np.maximum.reduce(self._table, axis=-1, keepdims=True)

    @functools.cached_property
    def _weights(self) -> Any:
        return self._table if "probs" in self._given else np.exp(self._log_weights)

    @functools.cached_property
    def _cumulative(self) -> Any:
        return np.add.accumulate(self._weights, axis=-1)

    @property
    def _total(self) -> Any:
        return self._cumulative[..., -1][()]

    @property
    def _log_total(self) -> Any:
        return 0.0 if "probs" in self._given else np.log(self._total)

    def _valid(self, locations: bool = True) -> Any:
        if "logits" in self._given:
            return self._total > 0
        return np.logical_and.reduce(self._table >= 0, axis=-1) & (abs(self._total - 1) <= _SUM_TOLERANCE)

    def _draw(self, stream: Stream) -> Expression:
        level = stream.uniform() * self._total
        return functions.total(where(edge <= level, 1.0, 0.0) for edge in self._cumulative[:-1])

    def _sample(self, size: Any, rng: Seed, threads: int | None) -> Any:
        count = self._table.shape[-1]
        if count <= _MOST_UNROLLED and not self.shape:
            return super()._sample(size, rng, threads)
        rows = np.arange(0.0, self._table.size, count).reshape(self.shape)[()]
        search = _Search._unchecked(row=rows, count=np.float64(count))
        return sampling.sample(search, size, rng, threads, cumulative=np.ascontiguousarray(self._cumulative))

    def _log_density(self, x: Any) -> Any:
        return _entry(self._log_weights, x) - self._log_total

    def _tail(self, x: Any, upper: bool) -> Any:
        return _entry(self._cumulative, x) / self._total

    def _moments(self) -> tuple[Any, Any]:
        values = np.arange(float(self._table.shape[-1]))
        mean = np.add.reduce(self._weights * values, axis=-1) / self._total
        gaps = values - side_by_side([mean])
        return mean, np.add.reduce(self._weights * gaps * gaps, axis=-1) / self._total


class _Search(Distribution):
    """Categorical's draw by bisection, in one row of the buffer of cumulative weights."""

    _domains: ClassVar = {"row": rules.SPREAD, "count": rules.POSITIVE}
    _whole = True

    def _draw(self, stream: Stream) -> Expression:
        row, count = (cast(value, INT) for value in self._values)
        level = stream.uniform() * element("cumulative", row + (count - 1))
        first, left = Variable(row), Variable(count, uniform=True)
        with span(0, cast(np.ceil(np.log2(self._given["count"] - 0.25)), INT)):
            half = left.value >> 1
            passed = element("cumulative", first.value + (half - 1)) <= level
            first.value = where(passed, first.value + half, first.value)
            left.value -= half
        return (first.value - row) + 0.0


def _columns(table: Any) -> list[Any]:
    if isinstance(table, arrays.Deferred):
        lazy: Any = table
        return [lazy[..., position] for position in range(lazy.shape[-1])]
    return list(np.moveaxis(np.asarray(table), -1, 0))


def side_by_side(columns: Sequence[Any]) -> np.ndarray:
    """Numbers, arrays or single expressions, along a new last axis."""
    if traced(*columns):
        return arrays.wrap(np.array(columns, dtype=object))
    return np.stack(np.broadcast_arrays(*columns), axis=-1)


def _entry(table: np.ndarray, x: Any) -> Any:
    """`table[..., x]`, which is arbitrary if x is no category, and NaN if x is."""
    if traced(x):
        return where(np.isnan(x), np.nan, functions.pick(x, list(table)))
    index = np.clip(np.nan_to_num(x), 0, table.shape[-1] - 1).astype(np.int64)
    rows = np.arange(0, table.size, table.shape[-1]).reshape(table.shape[:-1])
    return np.where(np.isnan(x), np.nan, table.reshape(-1)[rows + index])


def _check_table(table: Any, label: str, logits: bool = False) -> None:
    if not rules.shape_of(table) or not table.shape[-1]:
        raise ValueError(
            f"{label} must be a list with an entry for each alternative, not {rules.shown(table)}."
        )
    if arrays.is_symbolic(table):
        return
    if logits:
        rules.require(table < np.inf, table, label, "finite or -inf")
        rules.require(table.max(axis=-1) > -np.inf, -np.inf, f"The largest of {label}", "finite")
        return
    rules.require(rules.SPREAD.holds(table), table, label, rules.SPREAD.wording)
    sums = table.sum(axis=-1)
    remedy = " Divide by the sum if they are only in proportion."
    rules.require(abs(sums - 1) <= _SUM_TOLERANCE, sums, f"The sum of {label}", "1", remedy)


class Mixture(Distribution):
    """A draw from one of `components`, chosen with the probabilities along the last axis of `weights`."""

    def __init__(self, weights: Any, components: Sequence[Distribution]) -> None:
        laws = tuple(components) if np.iterable(components) else ()
        if not laws or not all(isinstance(law, Distribution) for law in laws):
            raise ValueError(f"Mixture's components must be a list of distributions, not {components!r}.")
        super().__init__(weights=weights, components=laws)

    @property
    def is_whole(self) -> bool:
        return all(law.is_whole for law in self._components)

    def map(self, function: Callable[[Any], Any]) -> Self:
        weights = rules.mapped(function, self._given["weights"])
        return type(self)(weights, [law.map(function) for law in self._components])

    def support(self) -> tuple[Any, Any]:
        lows, highs = zip(*(law.support() for law in self._components), strict=True)
        return functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs)

    @property
    def _components(self) -> tuple[Distribution, ...]:
        return self._given["components"]

    @functools.cached_property
    def _choice(self) -> Categorical:
        return Categorical._unchecked(probs=self._given["weights"])

    def _weighted(self) -> Iterator[tuple[Any, Distribution]]:
        return zip(_columns(self._given["weights"]), self._components, strict=True)

    @property
    def _is_resolved(self) -> bool:
        return all(law._is_resolved for law in (self._choice, *self._components))

    def _scatter(self) -> tuple[Hashable, list[Any]]:
        recipes, leaves = zip(*(law._parts for law in (self._choice, *self._components)), strict=True)
        return recipes, list(itertools.chain(*leaves))

    @classmethod
    def _gather(cls, detail: Any, leaves: Iterator[Any]) -> dict[str, Any]:
        choice, *components = (recipe.assemble(leaves) for recipe in detail)
        return {"weights": choice._table, "components": tuple(components)}

    def _validate(self) -> None:
        if self._choice._is_resolved:
            _check_table(weights := self._given["weights"], self._label("weights"))
            if weights.shape[-1] != len(self._components):
                raise ValueError(
                    f"Mixture has {weights.shape[-1]} weights for {len(self._components)} components."
                )
        super()._validate()

    def _valid(self, locations: bool = True) -> Any:
        checks = ((weight == 0) | law._valid(locations) for weight, law in self._weighted())
        return functools.reduce(operator.and_, checks, self._choice._valid())

    def _families(self) -> dict[Recipe, dict[int, list[Any]]]:
        """The leaves of each component by its position, grouped so that one draw can serve a group."""
        groups: dict[Recipe, dict[int, list[Any]]] = {}
        for position, law in enumerate(self._components):
            groups.setdefault(law._parts[0], {})[position] = law._parts[1]
        return groups

    def _draw(self, stream: Stream) -> Expression:
        chosen, groups = self._choice._draw(stream), self._families()

        def draw_from(recipe: Recipe) -> Expression:
            leaves = next(iter(groups[recipe].values()))
            for position, own in groups[recipe].items():
                leaves = [where(chosen == position, *pair) for pair in zip(own, leaves, strict=True)]
            return recipe.assemble(iter(leaves)).draw(stream)

        if len(groups) == 1:
            return draw_from(*groups)
        return variates.one_of(
            [
                (functions.any_of(chosen == place for place in group), functools.partial(draw_from, recipe))
                for recipe, group in groups.items()
            ]
        )

    def _sample(self, size: Any, rng: Seed, threads: int | None) -> Any:
        if len(self._components) <= _MOST_UNROLLED:
            return super()._sample(size, rng, threads)
        shape, seeds = sampling.result_shape(self.shape, size), np.random.default_rng(resolve_seed(rng))
        chosen = np.asarray(self._choice.sample(shape, seeds, threads=threads))
        result = np.empty(shape, np.int64 if self.is_whole else np.float64)
        for recipe, group in self._families().items():
            places = np.full(len(self._components), -1)
            places[list(group)] = range(len(group))
            own = places[chosen]
            leaves = (_entry(side_by_side(leaf), own)[own >= 0] for leaf in zip(*group.values(), strict=True))
            result[own >= 0] = recipe.assemble(leaves).sample(None, seeds, threads=threads)
        return result if shape or size is not None else result.item()

    def _logpdf(self, x: Any) -> Any:
        terms: dict[bool, list[Any]] = {}
        for weight, law in self._weighted():
            term = where(weight == 0, -np.inf, np.log(weight) + law._logpdf(x))
            terms.setdefault(law.is_whole, []).append(term)
        sums = {whole: log_sum_exp(each) for whole, each in terms.items()}
        # Where a whole component has probability, it outweighs any density.
        return where(sums[True] > -np.inf, sums[True], sums[False]) if len(sums) > 1 else sums[self.is_whole]

    def _average(self, quantity: Callable[[Distribution], Any]) -> Any:
        terms = (where(weight == 0, 0.0, weight * quantity(law)) for weight, law in self._weighted())
        return sum(terms) / self._choice._total

    def _cdf(self, x: Any) -> Any:
        return self._average(lambda law: law._cdf(x))

    def _moments(self) -> tuple[Any, Any]:
        mean = self._average(lambda law: law._mean())
        return mean, self._average(lambda law: law._var() + (law._mean() - mean) ** 2)
