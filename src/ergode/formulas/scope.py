"""Turn any formula into expressions, given the names that it may use."""

import contextlib
import functools
import graphlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ergode.distributions import Distribution
from ergode.engine import arrays, graph
from ergode.engine.expression import BOOL, FLOAT, Expression, cast, node, where
from ergode.engine.functions import any_of
from ergode.errors import ModelError, capitalised
from ergode.formulas import failures, functions, strings
from ergode.formulas.branches import entries_in, map_entries, parameters_of
from ergode.formulas.examples import Examples, evaluate_typically
from ergode.formulas.failures import Failure
from ergode.formulas.parameters import brief, check_name, refuse_masked
from ergode.formulas.scipy_laws import converted
from ergode.formulas.stored import StoredArray
from ergode.formulas.survey import Survey
from ergode.formulas.wholeness import is_whole

TIERS = ("lanes", "scalar", "interpreter")
_UNDECIDED = "a condition compares a NaN. Guard it, as in 'x > 0 and log(x) < 1'"


@dataclass(frozen=True, eq=False)
class Term:
    """One formula, read. `value` is an expression, an array of them, or a distribution."""

    label: str
    value: Any
    failures: tuple[Failure, ...] = ()
    # The let values that it could use, which may be where a NaN comes from.
    lets: Mapping[str, "Term"] = field(default_factory=dict)

    @functools.cached_property
    def failed(self) -> Expression:
        """Whether plain Python would have raised, as for an index out of range."""
        return any_of(each.condition for each in self.failures)

    @functools.cached_property
    def expression(self) -> Any:
        """The value as real numbers, a distribution being drawn from; NaN wherever the formula fails."""
        if not self.failures and isinstance(self.value, Expression):
            return cast(self.value, FLOAT)
        return arrays.elementwise(lambda entry: where(self.failed, np.nan, cast(entry, FLOAT)), self.value)

    def complaint(self, values: Mapping[str, Any]) -> str | None:
        """Why the formula is not finite at a point, or None if it is. `values` is as for `graph.evaluate`."""
        parts = [part for each in self.failures for part in (each.condition, each.value)]
        found = evaluate_typically(parts, values)
        holding = (each for each in zip(self.failures, found[::2], found[1::2], strict=True) if each[1])
        failure, _, number = next(holding, (None, 0, 0))
        if failure and failure.message != _UNDECIDED:
            return f"in {self.label}, {failure.message.format(number)}"
        entries = [cast(entry, FLOAT) for entry in entries_in(self.value)]
        nodes = dict.fromkeys(graph.walk(entries))
        broken = [number for number in evaluate_typically(entries, values) if not np.isfinite(number)]
        lets = (let for let in self.lets.values() if (broken or failure) and let is not self)
        used = [let for let in lets if isinstance(let.expression, Expression) and let.expression in nodes]
        for let, number in zip(
            used, evaluate_typically([let.expression for let in used], values), strict=True
        ):
            if not np.isfinite(number):
                return replace(let, lets={}).complaint(values)
        for each in nodes:
            if each.operation in ("call", "draw") and (cause := _cause(each, values)):
                return f"in {self.label}, {cause}"
        if failure:
            return f"in {self.label}, {failure.message}"
        return f"{self.label} is {'NaN' if np.isnan(broken[0]) else 'infinite'}" if broken else None


def _cause(each: Expression, values: Mapping[str, Any]) -> str | None:
    point = evaluate_typically(each.arguments, values)
    if each.operation == "call":
        return each.payload.complaint(point, [values[name] for name in each.payload.buffers])
    try:
        each.payload.recipe.assemble(iter(point)).map(lambda parameter: parameter)
    except ValueError as error:
        return str(error).rstrip(".")
    return None


def tier_of(roots: Iterable[Expression]) -> str:
    """The slowest tier among the formulas in these expressions."""
    tiers = (each.payload.tier for each in graph.walk(roots) if each.operation == "call")
    return max(tiers, key=TIERS.index, default=TIERS[0])


def names_in(formula: Any) -> list[str]:
    """The names that a formula mentions, known or not."""
    if isinstance(formula, str):
        return strings.names_in(formula)
    if isinstance(formula, Distribution):
        return [name for parameter in parameters_of(formula) for name in names_in(parameter)]
    if isinstance(formula, list | tuple):
        return [name for each in formula for name in names_in(each)]
    return functions.names_in(formula) if callable(formula) else []


class Scope:
    """The names that formulas may use: `values` maps each to an expression or an array.

    Functions that cannot be traced get the names in `whole` as integers. A comparison with NaN is a failure,
    unless the formulas are `partial`: then it is false, so that `y < sqrt(x)` marks a region. `fixed` names
    the values that never change during a run.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        examples: Examples,
        whole: Collection[str] = (),
        partial: bool = False,
        fixed: Collection[str] = (),
    ) -> None:
        self.values, self.examples, self.whole, self._partial = values, examples, whole, partial
        self.lets: dict[str, Term] = {}
        self._survey = Survey(root for name in fixed for root in _roots(values[name]))

    def read(self, formula: Any, label: str) -> Term:
        """A formula of any shape. A distribution stays one, with expressions for parameters."""
        with failures.collecting() as found:
            value = self._value(formula, label)
        if not self._partial and not (undecided := self._survey.undecided(_roots(value))).equals(False):
            found.append(Failure(undecided, _UNDECIDED, cast(0.0)))
        return Term(label, value, tuple(found), self.lets)

    def drawn(self, formula: Any, label: str, random: bool = True) -> Term:
        """A formula of any shape, in which a distribution stands for a draw."""
        term = self.read(formula, label)
        if isinstance(term.value, Distribution):
            with _naming(label):
                term = replace(term, value=term.value.as_draw())
        if not random and self._survey.has_draws(_roots(term.value)):
            raise ModelError(
                f"{capitalised(label)} cannot be random, but holds a distribution. "
                "Keep the draw in a state variable, and use that."
            )
        return term

    def scalar(self, formula: Any, label: str, random: bool = False) -> Term:
        """A formula that gives one number."""
        term = self.drawn(formula, label, random)
        if shape := getattr(term.value, "shape", ()):
            raise ModelError(
                f"{capitalised(label)} must be one number, but has the shape {shape}. Index it or sum it."
            )
        return term

    def condition(self, formula: Any, label: str) -> Term:
        """A formula that is true or false."""
        term = self.scalar(formula, label)
        if term.value.kind is BOOL:
            return term
        if term.value.operation not in ("output", "where", "cast", "symbol"):
            raise ModelError(f"{capitalised(label)} must be a condition such as 'x >= 1', not a number.")
        undefined = Failure(term.value != term.value, "the result is NaN", term.value)
        opaque = term.value.operation == "output"
        return replace(term, value=cast(term.value, BOOL), failures=term.failures + (undefined,) * opaque)

    def with_let(
        self, let: Mapping[str, Any] | None, random: bool = False, role: str = "let value"
    ) -> "Scope":
        """A scope with these intermediate values too. They may use one another, in any order."""
        if not let:
            return self
        named: dict[str, Any] = {}
        whole = set(self.whole)
        inner = Scope(ChainMap(named, self.values), self.examples, whole)  # type: ignore[arg-type]
        inner.lets, inner._survey = dict(self.lets), self._survey
        known: dict[Expression, bool] = {}
        for name in in_order_of_use(let):
            if check_name(name, "value") in self.values:
                raise ModelError(
                    f"{name!r} is defined twice among the variables, parameters and let values. Rename one."
                )
            term = inner.lets[name] = inner.drawn(let[name], f"the {role} {name!r}", random)
            named[name] = term.expression if term.failures else term.value
            if term.failures:
                checked = [each for each in _roots(named[name]) if each.operation == "where"]
                self._survey.settle(checked, self._survey.has_draws(_roots(term.value)))
            if isinstance(named[name], Expression) and is_whole(named[name], self.whole, known):
                whole.add(name)
        return inner

    def _value(self, formula: Any, label: str) -> Any:
        with _naming(label):
            formula = converted(formula)
        if isinstance(formula, str):
            value = strings.read(formula, self.values, label)
        elif isinstance(formula, Distribution):
            value = self._with_parameters_read(formula, label)
        elif isinstance(formula, Expression):  # Arithmetic on distributions, outside any function.
            value = map_entries(_redrawn, formula)
        elif callable(formula):
            try:
                value = functions.read(formula, self.values, self.whole, self.examples, label)
            except ModelError as error:
                raise ModelError(f"In {label}: {error}") from None
        else:
            value = _constant(formula, label)
        if not isinstance(value, StoredArray):
            return value
        with _naming(label):
            return value.entries()

    def _with_parameters_read(self, distribution: Distribution, label: str) -> Distribution:
        def read(parameter: Any) -> Any:
            is_formula = isinstance(parameter, str) or (
                callable(parameter) and not isinstance(parameter, Distribution)
            )
            return self._value(parameter, label) if is_formula else parameter

        return distribution.map(read)


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ModelError(f"In {label}: {str(error).rstrip('.')}.") from None


def _roots(value: Any) -> list[Expression]:
    """The expressions in a formula's value, without spelling out long arrays."""
    if isinstance(value, Distribution):
        return [root for parameter in parameters_of(value) for root in _roots(parameter)]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [entry for entry in value.flat if isinstance(entry, Expression)]
    return [value] if isinstance(value, Expression) else []


def _redrawn(value: Expression) -> Expression:
    def anew(each: Expression) -> Expression | None:
        if each.operation != "draw":
            return None
        return node("draw", each.arguments, FLOAT, type(each.payload)(each.payload.recipe), varying=True)

    return graph.rewrite([value], anew)[0]


def _constant(formula: Any, label: str) -> Any:
    if type(formula) in (int, float) and abs(formula) < 1e300:
        return cast(formula, FLOAT)
    refuse_masked(formula, capitalised(label))
    try:
        numbers = np.asarray(formula)
    except ValueError:
        numbers = np.asarray(None)
    if numbers.dtype.kind not in "biuf":
        raise ModelError(
            f"{capitalised(label)} must be a number, a string, a function or a distribution, "
            f"not {brief(formula)}."
        )
    if numbers.size > arrays.MOST_TRACED_ENTRIES:
        raise ModelError(
            f"{capitalised(label)} has {numbers.size:,} entries. Make so large an array a parameter."
        )
    if np.isnan(numbers).any():
        raise ModelError(f"{capitalised(label)} is NaN.")
    kind = BOOL if numbers.dtype.kind == "b" else FLOAT
    if not numbers.ndim:
        return cast(numbers.item(), kind)
    return arrays.elementwise(lambda number: cast(number, kind), numbers)


def in_order_of_use(formulas: Mapping[str, Any]) -> list[str]:
    """The names, each after those that its formula mentions."""
    try:
        needs = {
            name: [each for each in names_in(formula) if each in formulas]
            for name, formula in formulas.items()
        }
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        circle = error.args[1] if len(error.args[1]) < 12 else [*error.args[1][:10], "..."]
        raise ModelError(f"These values depend on each other in a circle: {' -> '.join(circle)}.") from None
