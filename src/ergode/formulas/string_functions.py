"""The functions that a string may call."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ergode.distributions import Distribution
from ergode.engine import arrays, operations
from ergode.engine.expression import FLOAT, Expression, cast
from ergode.engine.selections import Selection
from ergode.formulas.stored import spelled_out

_MOST_AXES = 16


def numbers(value: Any) -> Any:
    """A distribution that takes part in arithmetic is a draw from it."""
    if isinstance(value, list):
        entries = [numbers(each) for each in value]
        if len({getattr(each, "shape", ()) for each in entries}) > 1:
            raise ValueError("the entries of a list must all have one shape")
        if entries and np.ndim(entries[0]) >= _MOST_AXES:
            raise ValueError(f"an array may have at most {_MOST_AXES} axes")
        if sum(getattr(each, "size", 1) for each in entries) > arrays.MOST_TRACED_ENTRIES:
            raise ValueError(f"an array may have at most {arrays.MOST_TRACED_ENTRIES:,} entries here")
        return arrays.wrap(arrays.plain(entries))
    return value.as_draw() if isinstance(value, Distribution) else spelled_out(value)


def entrywise(name: str, *values: Any) -> Any:
    """Apply the function of this name in `arrays.ELEMENTWISE`."""
    if type(values[0]) is type(values[-1]) is Expression and len(values) <= 2:
        return arrays.ELEMENTWISE[name](*values)
    for part in values:
        if isinstance(part, Selection):
            inside = (_within(each, part) for each in values)
            return Selection(entrywise(name, *inside), part.chosen)
    return arrays.elementwise(arrays.ELEMENTWISE[name], *map(numbers, values))


def _within(value: Any, part: Selection) -> Any:
    if isinstance(value, Selection) and all(map(operator.is_, value.chosen, part.chosen)):
        return value.values
    if isinstance(value, Selection) or np.ndim(value := numbers(value)):
        raise TypeError(
            "a slice whose ends vary combines only with numbers, and with slices of the same ends"
        )
    return value


def _function(name: str, count: int = 1) -> Callable[..., Any]:
    count += name in ("power", "hypot", "fmod", "arctan2", "copysign", "heaviside", "logaddexp")
    applied = functools.partial(entrywise, name)
    forms = (lambda x: applied(x), lambda x, y: applied(x, y), lambda x, low, high: applied(x, low, high))
    return forms[count - 1]


def _reduced(name: str, values: Any) -> Any:
    array = numbers(values)
    if isinstance(array, Selection) or np.size(array):
        result = getattr(np, name)(array)
        return result if isinstance(result, Expression) else cast(result)
    if name in ("min", "max", "mean"):
        raise ValueError(f"an empty array has no {name}")
    return cast(getattr(np, name)([]))


def _extreme(name: str, first: Any, *others: Any) -> Any:
    if not others:
        return _reduced(name, first)
    return functools.reduce(functools.partial(entrywise, f"{name}imum"), others, first)


def _length(values: Any) -> Any:
    if isinstance(values, Expression | Distribution):
        raise TypeError("a single number has no len")
    return cast(values.size if isinstance(values, Selection) else len(values), FLOAT)


def _log_density(law: Any, point: Any) -> Any:
    if not isinstance(law, Distribution):
        raise TypeError("logpdf takes a distribution and a point, as in logpdf(Normal(mu, sd), y)")
    if isinstance(point, Selection) and not law.shape:
        return Selection(law.logpdf(point.values), point.chosen)
    return law.logpdf(numbers(point))


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return arrays.elementwise(arrays.select, *map(numbers, (condition, chosen, otherwise)))


_INTERNAL = {*operations.COMPARISONS, *operations.BITWISE, *operations.ARITHMETIC, "divide"}
_INTERNAL |= {"to_bits", "from_bits", "multiply_add", "fused_multiply_add", "snap"}
_SAME_NAME = {*operations.NUMPY, *operations.SPECIAL, "sign", "expit", "logit", "heaviside", "logaddexp"}
_OTHER_NAMES = {"abs": "absolute", "ln": "log", "pow": "power", "round": "rint", "lgamma": "gammaln"}
_OTHER_NAMES |= {name.replace("arc", "a"): name for name in operations.NUMPY if name.startswith("arc")}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _function(name) for name in sorted(_SAME_NAME - _INTERNAL)},
    **{name: _function(meant) for name, meant in _OTHER_NAMES.items()},
    **{name: functools.partial(_extreme, name[:3]) for name in ("min", "max", "minimum", "maximum")},
    **{name: functools.partial(_reduced, name) for name in ("sum", "prod", "mean", "any", "all")},
    "logpdf": _log_density,
    "len": _length,
    "clip": _function("clip", 3),
    "where": _where,
    "factorial": lambda n: entrywise("gamma", entrywise("add", n, cast(1.0))),
}
