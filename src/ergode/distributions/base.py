"""What all distributions share. A family supplies its formulas once, for numbers and expressions alike."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np

from ergode.distributions import parameters as rules
from ergode.distributions import sampling
from ergode.distributions.special import LARGEST, invert_cdf, traced, where
from ergode.engine import arrays
from ergode.engine.expression import BOOL, FLOAT, Expression, branch_decider, cast, node
from ergode.engine.generator import Seed
from ergode.engine.streams import Stream
from ergode.errors import ModelError

# Beyond this, the quick formula for a density can lose more than four digits.
_LARGE_PARAMETER = 2000.0

# By identity, the distributions made in the present call of a user's function, each with its draw if any.
_made: ContextVar[dict[int, tuple[Distribution, Any]] | None] = ContextVar("made", default=None)


@contextlib.contextmanager
def one_call() -> Iterator[None]:
    """Around a call of a user's function: a distribution made in it is one draw, however often it is used."""
    token = _made.set({})
    try:
        yield
    finally:
        _made.reset(token)


def settled(value: Any) -> Any:
    """A distribution that this call has already drawn from as that draw, and anything else as it is."""
    _, draw = (_made.get() or {}).get(id(value), (None, None))
    return value if draw is None else draw


@dataclass(frozen=True)
class Recipe:
    """A distribution without its numbers. With a flat list of them, its leaves, it can be rebuilt."""

    family: type[Distribution]
    detail: Any = None

    def assemble(self, leaves: Iterator[Any]) -> Distribution:
        return self.family._unchecked(**self.family._gather(self.detail, leaves))


class Occurrence:
    """The payload of a draw node. It equals only itself, which keeps like draws independent."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def __repr__(self) -> str:
        return self.recipe.family.__name__


def _drawn(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_drawn, value))
    return value.as_draw() if isinstance(value, Distribution) else value


def _on_a_draw(function: Callable[..., Any], reflected: bool = False) -> Any:
    def method(*operands: Any) -> Any:
        drawn = _drawn(operands)
        return function(*(reversed(drawn) if reflected else drawn))

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Any, Any]:
    return _on_a_draw(function), _on_a_draw(function, reflected=True)


class Distribution(rules.Random):
    """A probability law, whose parameters may be numbers, arrays that broadcast, or formulas."""

    # The parameters in order, and where each may lie.
    _domains: ClassVar[dict[str, rules.Domain]] = {}
    _whole: ClassVar[bool] = False
    _range: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    # Whether drawing loops, and so must be kept from invalid parameters.
    loops: ClassVar[bool] = False
    # What a long run of draws can take in place of a stream, if the family needs only one kind of variate.
    early: ClassVar[type | None] = None
    _given: dict[str, Any]

    def __init__(self, **given: Any) -> None:
        vars(self)["_given"] = {name: rules.stored(value, self._label(name)) for name, value in given.items()}
        self._validate()
        if (made := _made.get()) is not None:
            made[id(self)] = self, None

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The parameters by name, as given."""
        return MappingProxyType(self._given)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape that the parameters broadcast to: () for a single law."""
        shapes = self._shapes()
        try:
            return np.broadcast_shapes(*set(shapes)) if any(shapes) else ()
        except ValueError:
            listed = " and ".join(map(str, dict.fromkeys(filter(None, shapes))))
            raise ValueError(
                f"The parameters of {type(self).__name__} have the shapes {listed}, which do not broadcast."
            ) from None

    @property
    def is_whole(self) -> bool:
        """Whether every draw is a whole number."""
        return self._whole

    def map(self, function: Callable[[Any], Any]) -> Self:
        """The same family with `function` applied to each parameter, in components and lists too."""
        return type(self)(**{name: rules.mapped(function, value) for name, value in self._given.items()})

    def sample(self, size: Any = None, rng: Seed = None, *, threads: int | None = None) -> Any:
        """Independent draws: int64 for a whole law, otherwise float64.

        `size` is the shape of the result, which the parameters must broadcast to. Left out, there is one
        draw for each entry of the parameters. The draws do not depend on `threads`.
        """
        if _made.get() is not None and not isinstance(rng, int | np.integer):
            raise ModelError(
                "it draws random numbers of its own. Leave out .sample(): a distribution stands for a draw."
            )
        if self._is_symbolic:
            raise TypeError("Inside a formula, use the distribution itself: it stands for a draw.")
        with np.errstate(all="ignore"):
            return self._sample(size, rng, threads)

    def logpdf(self, x: Any) -> Any:
        """The logarithm of the density at `x`, or of the probability for a whole law."""
        return self._answer("_logpdf", x)

    def cdf(self, x: Any) -> Any:
        """The probability of a draw at or below `x`."""
        return self._answer("_cdf", x)

    def ppf(self, q: Any) -> Any:
        """The least value at which `cdf` reaches `q`, as a float."""
        q = rules.stored(q, "q")
        if not (arrays.is_symbolic(q) or rules.is_formula(q)):
            rules.require(~((q < 0) | (q > 1)), q, "q", "a probability from 0 to 1")
        return self._answer("_ppf", q)

    def mean(self) -> Any:
        """The expected value, or NaN if there is none."""
        return self._answer("_mean")

    def var(self) -> Any:
        """The variance, which may be infinite, or NaN if there is no mean."""
        return self._answer("_var")

    def draw(self, stream: Stream) -> Expression:
        """In a kernel: one draw for each active lane, or NaN where the parameters are invalid."""
        law, valid = self._in_kernel(), self.valid()
        if self.loops:  # All ones are valid in every family that loops.
            law = self._parts[0].assemble(where(valid, leaf, 1.0) for leaf in law._parts[1])
        return where(valid, law._draw(stream), np.nan)

    def valid(self) -> Expression:
        """In a kernel: whether the parameters are in range."""
        return cast(self._in_kernel()._valid(), BOOL)

    def support(self) -> tuple[Any, Any]:
        """The least and the greatest value of a draw, as numbers or expressions."""
        return self._range

    def as_draw(self) -> Any:
        """A symbolic draw, or an array of them. It is a new, independent one, except within `one_call`."""
        if (earlier := settled(self)) is not self:
            return earlier
        recipe, leaves = (self if self._is_resolved else self.map(_drawn))._parts

        def one(*entries: Any) -> Expression:
            arguments = tuple(cast(entry, FLOAT) for entry in entries)
            return node("draw", arguments, FLOAT, Occurrence(recipe), varying=True)

        draw = arrays.elementwise(one, *leaves)
        if (made := _made.get()) and id(self) in made:
            made[id(self)] = self, draw
        return draw

    # A family's formulas. They see either numbers and arrays, or single expressions.

    def _draw(self, stream: Stream) -> Expression:
        raise NotImplementedError

    def _log_density(self, x: Any) -> Any:
        """Within the support, in the form that is quickest to trace and to run."""
        raise NotImplementedError

    def _careful_log_density(self, x: Any) -> Any:
        """The same without cancellation at huge parameters."""
        return self._log_density(x)

    def _tail(self, x: Any, upper: bool) -> Any:
        """P(X > x) or P(X <= x) for x within the support, each to full relative precision."""
        raise NotImplementedError

    def _log_tail(self, x: Any, upper: bool) -> Any:
        return np.log(self._tail(x, upper))

    def _sample(self, size: Any, rng: Seed, threads: int | None) -> Any:
        return sampling.sample(self, size, rng, threads)

    def _quantile(self, q: Any) -> Any:
        return invert_cdf(self._cdf, q, *self.support(), self.is_whole)

    def _moments(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def _valid(self, locations: bool = True) -> Any:
        checks = [
            domain.holds(self._given[name])
            for name, domain in self._domains.items()
            if locations or domain is not rules.REAL
        ]
        return functools.reduce(operator.and_, checks)

    # The formulas made total: right outside the support too.

    def _logpdf(self, x: Any) -> Any:
        careful = not traced(x) and any((value > _LARGE_PARAMETER).any() for value in self._values)
        inside = self._careful_log_density(x) if careful else self._log_density(x)
        return where(self._excludes(x), -np.inf, inside)

    def _excludes(self, x: Any) -> Any:
        low, high = self.support()
        outside = (x < np.maximum(low, -LARGEST)) | (x > np.minimum(high, LARGEST))
        return outside | (np.floor(x) < x) if self.is_whole else outside

    def _cdf(self, x: Any) -> Any:
        low, high = self.support()
        inside = self._tail(np.floor(x) if self.is_whole else x, upper=False)
        return where(x >= high, 1.0, where((x < low) | (x == -np.inf), 0.0, inside))

    def _ppf(self, q: Any) -> Any:
        return self._quantile(q)

    def _mean(self) -> Any:
        return self._moments()[0]

    def _var(self) -> Any:
        return self._moments()[1]

    def _answer(self, formula: str, *points: Any) -> Any:
        points = tuple(rules.stored(point, "The argument") for point in points)
        if any(map(rules.is_formula, points)):
            raise ValueError(f"Expected numbers to evaluate {type(self).__name__} at, not {points[0]!r}.")
        if self._is_symbolic or any(map(arrays.is_symbolic, points)):
            return arrays.elementwise(
                functools.partial(self._trace, formula, len(points)), *points, *self._parts[1]
            )
        shape = np.broadcast_shapes(self.shape, *map(rules.shape_of, points))
        with np.errstate(all="ignore"):
            result = getattr(self, formula)(*points)
        return (result if np.shape(result) == shape else np.full(shape, result)) + np.float64(0)

    def _trace(self, formula: str, points: int, *entries: Any) -> Expression:
        values = [cast(entry, FLOAT) for entry in entries]
        law = self._parts[0].assemble(iter(values[points:]))
        # A term of its own is computed once for all the data. A location's NaN spreads unaided.
        guard = where(law._valid(locations=False), 0.0, np.nan)
        return cast(getattr(law, formula)(*values[:points]), FLOAT) + guard

    # Taking apart and putting together.

    @classmethod
    def _unchecked(cls, **given: Any) -> Self:
        law = object.__new__(cls)
        vars(law)["_given"] = given
        return law

    @property
    def _values(self) -> tuple[Any, ...]:
        return tuple(self._given.values())

    @functools.cached_property
    def _parts(self) -> tuple[Recipe, list[Any]]:
        """The recipe and the leaves, each of which broadcasts to `shape`."""
        self._require_resolved()
        detail, leaves = self._scatter()
        return Recipe(type(self), detail), leaves

    def _require_resolved(self) -> None:
        if not self._is_resolved:
            raise ValueError(
                f"{self!r} has a formula for a parameter, which only a model can evaluate. "
                "To use the distribution alone, give it numbers."
            )

    def _shapes(self) -> list[tuple[int, ...]]:
        return [rules.shape_of(leaf) for leaf in self._parts[1]]

    def _scatter(self) -> tuple[Hashable, list[Any]]:
        return None, list(self._values)

    @classmethod
    def _gather(cls, detail: Any, leaves: Iterator[Any]) -> dict[str, Any]:
        return {name: next(leaves) for name in cls._domains}

    @property
    def _is_resolved(self) -> bool:
        return not any(map(rules.is_formula, self._values))

    @functools.cached_property
    def _is_symbolic(self) -> bool:
        return any(map(arrays.is_symbolic, self._parts[1]))

    def _in_kernel(self) -> Distribution:
        if self.shape:
            raise ValueError(f"Expected a single distribution, not an array of the shape {self.shape}.")
        recipe, leaves = self._parts
        return recipe.assemble(cast(leaf, FLOAT) for leaf in leaves)

    def _label(self, name: str) -> str:
        return f"{type(self).__name__}'s {name}"

    def _validate(self) -> None:
        for name, domain in self._domains.items():
            if not (rules.is_formula(value := self._given[name]) or arrays.is_symbolic(value)):
                rules.require(domain.holds(value), value, self._label(name), domain.wording)
        if self._is_resolved:
            _ = self.shape
            if not self._is_symbolic:
                with np.errstate(all="ignore"):
                    self._validate_jointly()

    def _validate_jointly(self) -> None:
        """Check what no single parameter shows. All are numbers."""

    # A value: frozen, comparable, printable and picklable.

    def __setattr__(self, name: str, value: Any = None) -> None:
        raise AttributeError(f"A distribution cannot be changed. Make a new {type(self).__name__}.")

    __delattr__ = __setattr__

    def __getstate__(self) -> dict[str, Any]:
        return {"_given": self._given}

    def _fingerprint(self) -> tuple[Any, ...]:
        return type(self), tuple(self._given), rules.fingerprint(self._values)

    def __hash__(self) -> int:
        return hash(self._fingerprint())

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, Distribution):
            return self._fingerprint() == other._fingerprint()
        return self.as_draw() == other if _compares_draws(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return self.as_draw() != other if _compares_draws(other) else not self == other

    def __bool__(self) -> bool:
        return branch_decider.get() is None or bool(self.as_draw())

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={rules.shown(value)}" for name, value in self._given.items())
        return f"{type(self).__name__}({listed})"

    # In arithmetic, each occurrence is a new draw.

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __neg__ = _on_a_draw(operator.neg)
    __pos__ = _on_a_draw(operator.pos)
    __abs__ = _on_a_draw(operator.abs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*_drawn(inputs), **options)

    def __array_function__(self, function: Any, _types: Any, arguments: Any, options: Any) -> Any:
        if function in (np.shape, np.ndim, np.size):
            return function(np.empty(self.shape if self._is_resolved else ()))
        return function(*_drawn(arguments), **{name: _drawn(value) for name, value in options.items()})


def _compares_draws(other: Any) -> bool:
    """Whether `==` is a formula's test of a draw, and not a comparison of two Python objects."""
    tracing = branch_decider.get() is not None
    return isinstance(other, Expression) or (tracing and isinstance(other, int | float | np.number))
