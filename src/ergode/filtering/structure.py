"""What can be read from the form of a random formula: whether it is linear, and its density."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ergode.distributions import Normal, distribution_of
from ergode.distributions.special import LOG_ROOT_TWO_PI
from ergode.engine import graph
from ergode.engine.expression import INT, Expression, cast, where
from ergode.engine.functions import exp, isnan, log, multiply_add, total
from ergode.engine.lanes import Variable
from ergode.formulas.examples import has_draws

# The coefficient of each unknown, and under None the rest.
Linear = dict[Expression | None, Expression]


_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "less": operator.lt,
    "less_equal": operator.le,
    "cast": np.float64,
    "where": lambda *given: np.where(*given)[()],
}


class Prepared:
    """`graph.evaluate` with the order of work settled once, which is most of the cost of a small formula."""

    def __init__(self, formulas: Sequence[Expression]) -> None:
        self._formulas, nodes = formulas, list(graph.walk(formulas))
        places = {each: place for place, each in enumerate(nodes)}
        self._known = [np.float64(each.payload) if each.is_constant else None for each in nodes]
        self._symbols = [(places[each], each.payload) for each in nodes if each.operation == "symbol"]
        computed = [each for each in nodes if each.arguments]
        self._is_plain = all(each.operation in _OPERATORS and each.kind is not INT for each in computed)
        self._steps = [
            (places[each], _OPERATORS[each.operation], [places[argument] for argument in each.arguments])
            for each in computed * self._is_plain
        ]
        self._results = [places[each] for each in formulas]

    def __call__(self, values: Mapping[str, Any]) -> list[Any]:
        if not self._is_plain:
            return graph.evaluate(self._formulas, values)
        known = self._known.copy()
        for place, name in self._symbols:
            known[place] = np.float64(values[name])
        for place, function, arguments in self._steps:
            known[place] = function(*map(known.__getitem__, arguments))
        return [known[place] for place in self._results]


def draws_in(*roots: Expression) -> set[Expression]:
    return {each for each in graph.walk(roots) if each.operation == "draw"}


def hoist(*roots: Expression) -> None:
    """In a kernel: compute here, once, the parts that are alike in all lanes and have no symbol left."""
    for each in graph.walk(roots):
        if each.arguments and not each.varying and each.operation not in ("call", "output"):
            Variable(each, uniform=True)


def linear_forms(roots: Iterable[Expression], unknown: Callable[[Expression], bool]) -> list[Linear] | None:
    """Each root as a linear function of the unknown nodes, or None if one is not."""
    roots = list(roots)
    forms: dict[Expression, Linear | None] = {}
    for each in graph.walk(roots):
        if unknown(each):
            forms[each] = {each: cast(1.0)}
        elif any(argument in forms for argument in each.arguments):
            parts = [forms.get(argument, {None: argument}) for argument in each.arguments]
            known = [part for part in parts if part is not None]
            forms[each] = _combined(each.operation, known) if len(known) == len(parts) else None
    found = [form for root in roots if (form := forms.get(root, {None: root})) is not None]
    return found if len(found) == len(roots) else None


def _combined(operation: str, parts: list[Linear]) -> Linear | None:
    first, last = parts[0], parts[-1]
    fixed = [part[None] if part.keys() == {None} else None for part in parts]

    def paired(join: Callable[[Any, Any], Any], left: Linear, right: Linear) -> Linear:
        return {key: join(left.get(key, 0.0), right.get(key, 0.0)) for key in {**left, **right}}

    match operation:
        case "add":
            return paired(lambda a, b: a + b, first, last)
        case "subtract":
            return paired(lambda a, b: a - b, first, last)
        case "negative":
            return {key: -value for key, value in first.items()}
        case "multiply" if fixed[0] is not None:
            return {key: fixed[0] * value for key, value in last.items()}
        case "multiply" if fixed[1] is not None:
            return {key: value * fixed[1] for key, value in first.items()}
        case "divide" if fixed[1] is not None:
            return {key: value / fixed[1] for key, value in first.items()}
        case "multiply_add" if (product := _combined("multiply", parts[:2])) is not None:
            return _combined("add", [product, last])
        case "where" if fixed[0] is not None:
            return paired(lambda a, b: where(fixed[0], a, b), parts[1], last)
    return None


class Case(NamedTuple):
    """Where `condition` holds, the value is `offset + scale*draw`, or just `offset` if there is no draw."""

    condition: Expression
    offset: Expression
    scale: Expression
    draw: Expression | None


def cases(value: Expression) -> list[Case] | None:
    """The alternatives of a formula that has a known law, or None if it has none."""
    if value.operation == "where" and has_draws([value]) and not has_draws(value.arguments[:1]):
        condition, *branches = value.arguments
        chosen, otherwise = map(cases, branches)
        if chosen is None or otherwise is None:
            return None
        return [
            case._replace(condition=side & case.condition)
            for side, branch in ((condition, chosen), (~condition, otherwise))
            for case in branch
        ]
    draws = list(draws_in(value))
    forms = linear_forms([value], lambda each: each.operation == "draw")
    if forms is None or len(draws) > 1:
        return None
    draw = draws[0] if draws else None
    return [
        Case(
            cast(True), forms[0].get(None, cast(0.0)), forms[0][draw] if draw is not None else cast(0.0), draw
        )
    ]


def log_density(alternatives: list[Case], point: Expression) -> Expression:
    """The log density at a point; for a whole law or a fixed value, the log probability."""
    result = _log_density(alternatives[-1], point)
    for case in alternatives[:-1]:
        result = where(case.condition, _log_density(case, point), result)
    return result


def _log_density(case: Case, point: Expression) -> Expression:
    if case.draw is None:
        return where(point == case.offset, 0.0, where(isnan(case.offset), np.nan, -np.inf))
    law = distribution_of(case.draw)
    value = (point - case.offset) / case.scale
    log_sd = _logarithm(case.draw.arguments[1]) if isinstance(law, Normal) else None
    if log_sd is None:
        density = law.logpdf(value)
    else:  # As in volatility models, which this spares a logarithm and a division for every particle.
        score = (value - case.draw.arguments[0]) * math.sqrt(0.5) * exp(-log_sd)
        density = multiply_add(-score, score, -LOG_ROOT_TWO_PI - log_sd)
    return density if law.is_whole else density - log(abs(case.scale))


def _logarithm(value: Expression) -> Expression | None:
    """The logarithm of an exponential, or of a root or a multiple of one."""
    if value.operation == "exp":
        return value.arguments[0]
    inner = [_logarithm(each) for each in value.arguments if value.operation in ("sqrt", "multiply")]
    if all(each is None for each in inner):
        return None
    logs = total(
        log(plain) if each is None else each for plain, each in zip(value.arguments, inner, strict=True)
    )
    return logs / 2 if value.operation == "sqrt" else logs
