"""Read the formula, bounds, region and proposal that `integrate` and `rejection_sample` share."""

import contextlib
import dataclasses
import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ergode.distributions import Distribution
from ergode.engine import arrays
from ergode.engine.expression import FLOAT, cast, symbol
from ergode.errors import ModelError, choices
from ergode.formulas.examples import Examples
from ergode.formulas.parameters import Parameters, check_name
from ergode.formulas.scope import Scope, Term, names_in
from ergode.integration.integrand import Box, Integrand
from ergode.integration.sobol import MOST_DIMENSIONS

# For each variable, its axis, or its axes if it is a vector.
Layout = dict[str, Any]

_BOUNDS_FORMS = "Give {'x': (0, 1), 'y': (0, 2)}, or a list of (low, high) pairs for a vector."


def read(
    formula: Any, label: str, bounds: Any, where: Any, params: Any, proposal: Any, log: bool
) -> tuple[Integrand, Layout]:
    try:
        return _read(formula, label, bounds, where, params, proposal, log)
    except ModelError:
        # Over [(0, 1)], a function such as math.exp wants a number and not a vector of one.
        if isinstance(bounds, list | tuple | np.ndarray) and len(bounds) == 1 and np.iterable(bounds[0]):
            with contextlib.suppress(ValueError):
                return _read(formula, label, bounds[0], where, params, proposal, log)
        raise


def _read(
    formula: Any, label: str, bounds: Any, where: Any, params: Any, proposal: Any, log: bool
) -> tuple[Integrand, Layout]:
    if params is not None and not isinstance(params, Mapping):
        raise ValueError(f"params must map names to numbers or arrays, not {params!r}.")
    parameters = Parameters(params or {}, reserved=())
    for name in parameters.tables:
        raise ModelError(f"The parameter {name!r} is a Table, which needs a model's time. Use numpy.interp.")
    constants = Scope(parameters.symbols(), Examples(parameters.at()), parameters.integers)
    named = isinstance(bounds, Mapping)
    box, layout = _box(bounds if named else _with_names(bounds, [formula, where], parameters), constants)
    middle = box.example
    examples = Examples(parameters.at() | dict(zip(box.names, middle.tolist(), strict=True)), box.names)
    symbols = arrays.plain([symbol(name) for name in box.names])

    def term_of(given: Any, role: str) -> Term:
        axes = layout if named else _positional(given, layout, parameters)
        as_rows = _takes_rows(given, {name: middle[each] for name, each in axes.items()}, parameters)
        values = {
            name: arrays.wrap(symbols[None, each] if as_rows else symbols[each])
            for name, each in axes.items()
        }
        scope = Scope(parameters.symbols() | values, examples, parameters.integers, partial=True)
        if not as_rows:
            is_region = role == "`where`"
            return scope.condition(given, role) if is_region else scope.drawn(given, role, random=False)
        term = scope.drawn(given, role, random=False)
        row = arrays.wrap(arrays.plain(term.value)[0, ...])
        return Term(role, row != 0 if role == "`where`" else row, term.failures)

    term = term_of(formula, label)
    if len(box) == 1 and getattr(term.value, "shape", ()) == (1,):  # As `x**2` is, over [(0, 1)].
        term = dataclasses.replace(term, value=term.value[0])
    if not arrays.plain(term.value).size:
        raise ModelError(f"{label.capitalize()} is an empty array.")
    region = None if where is None else term_of(where, "`where`")
    return Integrand(
        box, term, region, parameters, bool(log), _proposals(proposal, box, layout, constants)
    ), layout


def _free_arguments(formula: Any, parameters: Parameters) -> list[str]:
    if not callable(formula):
        return []
    try:
        listed = inspect.signature(getattr(formula, "py_func", formula)).parameters.values()
    except (TypeError, ValueError):
        return []
    required = [each.name for each in listed if each.default is each.empty and "VAR" not in each.kind.name]
    return [name for name in required if name not in parameters.values]


def _with_names(bounds: Any, formulas: list[Any], parameters: Parameters) -> dict[str, Any]:
    """Unnamed bounds take the names of a function's arguments, or else `x`."""
    names = next(filter(None, (_free_arguments(each, parameters) for each in formulas)), ["x"])
    if len(names) > 1 and np.iterable(bounds) and len(bounds := list(bounds)) == len(names):
        return dict(zip(names, bounds, strict=True))
    return {names[0]: bounds}


def _positional(formula: Any, layout: Layout, parameters: Parameters) -> Layout:
    """With unnamed bounds, a second function may call the variables by other names."""
    names = _free_arguments(formula, parameters)
    renames = len(names) == len(layout) and not set(names) & set(layout)
    return dict(zip(names, layout.values(), strict=True)) if renames else layout


def _takes_rows(formula: Any, point: dict[str, Any], parameters: Parameters) -> bool:
    """Whether a function is written for a table of points, as `x[:, 0]` and `axis=1` are, and only so."""
    if not callable(formula) or not any(map(np.ndim, point.values())):
        return False

    def shape_of_result(index: Any) -> tuple[int, ...] | None:
        values = parameters.values | {name: np.array(value)[index] for name, value in point.items()}
        try:
            with np.errstate(all="ignore"):
                return np.shape(
                    formula(**{name: values[name] for name in names_in(formula) if name in values})
                )
        except Exception:  # Reading the formula reports whatever is really wrong with it.
            return None

    return shape_of_result(()) is None and (shape_of_result(None) or ())[:1] == (1,)


def _box(bounds: Mapping[str, Any], constants: Scope) -> tuple[Box, Layout]:
    ranges: dict[str, tuple[float, float]] = {}
    layout: Layout = {}
    for name, given in bounds.items():
        if check_name(name, "variable", reserved=()) in constants.values:
            raise ModelError(f"{name!r} is both a variable and a parameter. Rename one.")
        entries = list(given) if np.iterable(given) and not isinstance(given, str) else []
        if entries and np.iterable(entries[0]) and not isinstance(entries[0], str):
            layout[name] = slice(len(ranges), len(ranges) + len(entries))
            ranges |= {
                f"{name}[{at}]": _range(pair, f"{name}[{at}]", constants) for at, pair in enumerate(entries)
            }
        else:
            layout[name] = len(ranges)
            ranges[name] = _range(entries or given, name, constants)
    if not 1 <= len(ranges) <= MOST_DIMENSIONS:
        raise ValueError(
            f"bounds has {len(ranges)} dimensions, and must have 1 to {MOST_DIMENSIONS}. {_BOUNDS_FORMS}"
        )
    return Box.shared(tuple(ranges), tuple(ranges.values())), layout


def _range(pair: Any, name: str, constants: Scope) -> tuple[float, float]:
    if isinstance(pair, str) or not np.iterable(pair) or len(pair := tuple(pair)) != 2:
        raise ValueError(f"The bounds of {name} must be a pair (low, high), not {pair!r}. {_BOUNDS_FORMS}")
    low, high = (
        _end(each, default, name, constants) for each, default in zip(pair, (-np.inf, np.inf), strict=True)
    )
    if not low < high:
        raise ValueError(
            f"The bounds of {name} are ({low:g}, {high:g}). The lower must come first, and be less."
        )
    if np.isfinite(low) and np.isfinite(high) and high - low == np.inf:
        raise ValueError(f"The range of {name} is too wide for floating point. Use infinite bounds.")
    return low, high


def _end(given: Any, default: float, name: str, constants: Scope) -> float:
    if given is None or isinstance(given, numbers.Real):
        return default if given is None else float(given)
    try:
        return constants.examples.of([constants.scalar(given, f"a bound of {name}").expression])[0]
    except ModelError as error:
        raise ModelError(
            f"{error} A bound may use parameters; for one that depends on a variable, use `where`."
        ) from None


def _proposals(proposal: Any, box: Box, layout: Layout, constants: Scope) -> dict[int, Distribution]:
    if proposal is None:
        return {}
    laws: dict[int, Distribution] = {}
    for name, given in (
        proposal if isinstance(proposal, Mapping) else dict.fromkeys(layout, proposal)
    ).items():
        if name not in layout:
            raise ValueError(f"proposal names {name!r}, which is not a variable. {choices(name, layout)}")
        axes = np.atleast_1d(np.arange(len(box))[layout[name]]).tolist()
        laws |= zip(axes, _laws(given, name, len(axes), constants), strict=False)
    for axis, law in laws.items():
        low, high = constants.examples.of(law.support())
        if low > box.lows[axis] or high < box.highs[axis]:
            raise ValueError(
                f"The proposal for {box.names[axis]} covers only ({low:g}, {high:g}), so it would miss "
                f"part of ({box.lows[axis]:g}, {box.highs[axis]:g}). Narrow the bounds, or use a wider law."
            )
    return laws


def _laws(given: Any, name: str, count: int, constants: Scope) -> list[Distribution]:
    """One law for each entry of a variable, from one law, one with array parameters, or a list."""
    if isinstance(given, list | tuple) and len(given) == count:
        return [_laws(each, name, 1, constants)[0] for each in given]
    is_formula = isinstance(given, str | Distribution)
    law = constants.read(given, f"the proposal for {name}").value if is_formula else None
    if not isinstance(law, Distribution) or law.is_whole or law.shape not in ((), (count,)):
        raise ValueError(
            f"The proposal for {name} must be a continuous distribution such as eg.Normal(0, 1)"
            f"{f', or {count} of them' * (count > 1)}, not {given!r}."
        )
    recipe, leaves = law._parts
    columns = [np.broadcast_to(arrays.plain(leaf), count) for leaf in leaves]
    return [recipe.assemble(cast(column[at], FLOAT) for column in columns) for at in range(count)]


def labelled(points: np.ndarray, layout: Layout, dimension: str) -> dict[str, Any]:
    """The variables of a Dataset, from points given as (point, axis)."""
    return {
        name: ((dimension, f"{name}_dim_0") if isinstance(axes, slice) else (dimension,), points[:, axes])
        for name, axes in layout.items()
    }
