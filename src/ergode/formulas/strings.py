"""Formulas given as strings. They are parsed, never executed, so a model file cannot run code."""

import ast
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ergode import distributions
from ergode.engine import arrays, operations
from ergode.engine.expression import BOOL, FLOAT, Expression, cast
from ergode.engine.functions import gammaln
from ergode.errors import ModelError, choices
from ergode.formulas import failures
from ergode.formulas.branches import merge
from ergode.formulas.stored import StoredArray, for_tracing, spelled_out, take

LONGEST_FORMULA = 100_000
DEEPEST_NESTING = 100

_TOKEN = re.compile(r"(?P<number>(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)|(?P<name>[^\W\d]\w*)|\^|\s+")
_KEYWORDS = frozenset({"and", "or", "not", "if", "else"})
_CONSTANTS = {"pi": math.pi, "inf": math.inf, "True": True, "False": False, "true": True, "false": False}
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Not: "logical_not",
}


def _numbers(value: Any) -> Any:
    """A distribution that takes part in arithmetic is a draw from it."""
    if isinstance(value, list):
        return arrays.wrap(arrays.plain([_numbers(each) for each in value]))
    return value.as_draw() if isinstance(value, distributions.Distribution) else spelled_out(value)


def _entrywise(name: str, *values: Any) -> Any:
    return arrays.elementwise(arrays.ELEMENTWISE[name], *map(_numbers, values))


def _function(name: str) -> Callable[..., Any]:
    count = 2 if name in ("power", "hypot", "fmod", "arctan2", "copysign", "heaviside", "logaddexp") else 1

    def call(*values: Any) -> Any:
        if len(values) != count:
            raise TypeError(f"{name} takes {('one argument', 'two arguments')[count - 1]}, not {len(values)}")
        return _entrywise(name, *values)

    return call


def _reduced(name: str, values: Any) -> Any:
    return getattr(np, name)(_numbers(values))


def _extreme(name: str, first: Any, *others: Any) -> Any:
    if not others:
        return getattr(np, name).reduce(_numbers(first), axis=None)
    return functools.reduce(functools.partial(_entrywise, name), others, first)


def _log_density(law: Any, point: Any) -> Any:
    if not isinstance(law, distributions.Distribution):
        raise TypeError("logpdf takes a distribution and a point, as in logpdf(Normal(mu, sd), y)")
    return law.logpdf(_numbers(point))


_INTERNAL = {*operations.COMPARISONS, *operations.BITWISE, *operations.ARITHMETIC, "divide"}
_INTERNAL |= {"to_bits", "from_bits", "multiply_add", "fused_multiply_add"}
_SAME_NAME = {*operations.NUMPY, *operations.SPECIAL, "sign", "expit", "logit", "heaviside", "logaddexp"}
_OTHER_NAMES = {"abs": "absolute", "ln": "log", "pow": "power", "round": "rint", "lgamma": "gammaln"}
_OTHER_NAMES |= {name.replace("arc", "a"): name for name in operations.NUMPY if name.startswith("arc")}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _function(name) for name in sorted(_SAME_NAME - _INTERNAL)},
    **{name: _function(meant) for name, meant in _OTHER_NAMES.items()},
    **{name: functools.partial(_extreme, name[:3] + "imum") for name in ("min", "max", "minimum", "maximum")},
    **{name: functools.partial(_reduced, name) for name in ("sum", "prod", "mean", "any", "all")},
    "logpdf": _log_density,
    "len": lambda values: cast(len(values), FLOAT),
    "clip": lambda value, low, high: _entrywise("clip", value, low, high),
    "where": lambda *values: arrays.elementwise(arrays.select, *map(_numbers, values)),
    "factorial": lambda n: np.rint(np.exp(arrays.elementwise(gammaln, _numbers(n) + 1))),
}


class _Reader:
    def __init__(self, text: str) -> None:
        if len(text) > LONGEST_FORMULA:
            raise ValueError(f"it is longer than {LONGEST_FORMULA:,} characters; split it with let")
        if "#" in text:
            raise ValueError("'#' has no meaning in a formula")
        self.names: list[str] = []
        self._values: Mapping[str, Any] = {}
        try:
            self._tree = ast.parse(_TOKEN.sub(self._disguise, text).strip(), mode="eval").body
        except (RecursionError, MemoryError):
            raise ValueError("it is nested too deeply; split it with let") from None
        except SyntaxError as error:
            if "nested" in error.msg:
                raise ValueError("it is nested too deeply; split it with let") from None
            raise ValueError(
                "it is not an arithmetic expression. Write every * (2*x), and check the brackets"
            ) from None

    def _disguise(self, match: re.Match[str]) -> str:
        """Number the names, so that `lambda` is as good as any other and Python alters none."""
        token = match.group()
        if match.lastgroup == "name" and token not in _KEYWORDS:
            self.names.append(token)
            return f" _{len(self.names) - 1}"
        return {"^": "**"}.get(token, " " if token.isspace() else token)

    def _name(self, identifier: str | None) -> str:
        if identifier is None or not identifier[1:].isdigit():
            raise ValueError("it is not an arithmetic expression")
        return self.names[int(identifier[1:])]

    def read(self, values: Mapping[str, Any]) -> Any:
        self._values = values
        result = self._value(self._tree, 0)
        return _numbers(result) if isinstance(result, list) else result

    def _value(self, tree: ast.expr, depth: int) -> Any:
        if depth > DEEPEST_NESTING:
            raise ValueError(f"it is nested more than {DEEPEST_NESTING} deep; split it with let")
        read = functools.partial(self._value, depth=depth + 1)
        match tree:
            case ast.Constant(value=int() | float() as number):
                return cast(number, FLOAT)
            case ast.Name(id=identifier):
                return self._look_up(self._name(identifier))
            case ast.BinOp():
                return self._chain(tree, read)
            case ast.UnaryOp(op=operator, operand=operand) if type(operator) in _OPERATORS:
                return _entrywise(_OPERATORS[type(operator)], read(operand))
            case ast.Compare(left=left, ops=operators, comparators=others):
                sides = [_numbers(read(side)) for side in (left, *others)]
                tests = map(_entrywise, (_OPERATORS[type(each)] for each in operators), sides, sides[1:])
                return functools.reduce(functools.partial(_entrywise, "logical_and"), tests)
            case ast.BoolOp(op=operator, values=parts):
                return self._connect(isinstance(operator, ast.And), parts, read)
            case ast.IfExp(test=test, body=chosen, orelse=otherwise):
                condition = _entrywise("logical_and", read(test), True)
                sides = [_guarded(read, chosen, condition), _guarded(read, otherwise, ~condition)]
                return merge(condition, *(_numbers(s) if isinstance(s, list) else s for s in sides))
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [read(item) for item in items]
            case ast.Subscript(value=indexed, slice=key):
                values = read(indexed)
                return take(values if isinstance(values, StoredArray) else _numbers(values), _key(key, read))
            case ast.Call(func=ast.Name(id=identifier), args=given, keywords=named):
                options = {self._name(each.arg): read(each.value) for each in named}
                return self._call(self._name(identifier), [read(each) for each in given], options)
        raise ValueError(
            "a formula may hold only numbers, names, arithmetic, comparisons, indexing, elementary functions "
            "and distributions (exp(x), not np.exp(x)). For more, pass a Python function"
        )

    def _look_up(self, name: str) -> Any:
        if name in self._values:
            return for_tracing(self._values[name])
        if name in _CONSTANTS:
            return cast(_CONSTANTS[name])
        raise ModelError(f"the name {name!r} is unknown. {choices(name, self._values)}")

    def _chain(self, tree: ast.expr, read: Callable[[ast.expr], Any]) -> Any:
        """A long sum leans left, and is not nesting to whoever wrote it."""
        steps = []
        while isinstance(tree, ast.BinOp):
            steps.append((type(tree.op), tree.right))
            tree = tree.left
        result = read(tree)
        for operator, right in reversed(steps):
            if operator is ast.MatMult:
                result = np.matmul(_numbers(result), _numbers(read(right)))
            elif operator in _OPERATORS:
                result = _entrywise(_OPERATORS[operator], result, read(right))
            else:
                raise ValueError("write 'and' and 'or' in place of bit operators")
        return result

    def _connect(self, both: bool, parts: list[ast.expr], read: Callable[[ast.expr], Any]) -> Any:
        result: Any = cast(both)
        for part in parts:
            value = _guarded(read, part, result if both else ~result)
            result = _entrywise("logical_and" if both else "logical_or", result, value)
        return result

    def _call(self, name: str, given: list[Any], named: dict[str, Any]) -> Any:
        if name in self._values:
            raise ValueError(f"{name} is one of the model's names, not a function. Is a * missing?")
        if name in distributions.BY_NAME:
            options = {key: _parameter(value) for key, value in named.items()}
            return distributions.BY_NAME[name](*map(_parameter, given), **options)
        if name not in FUNCTIONS:
            known = [*FUNCTIONS, *distributions.BY_NAME]
            raise ModelError(f"the function {name!r} is unknown. {choices(name, known)}")
        return FUNCTIONS[name](*given, **named)


def _parameter(value: Any) -> Any:
    """Constants as plain numbers, which a distribution can check at once."""
    if isinstance(value, list):
        return [_parameter(each) for each in value]
    return value.payload if isinstance(value, Expression) and value.is_constant else spelled_out(value)


def _guarded(read: Callable[[ast.expr], Any], tree: ast.expr, reached: Any) -> Any:
    with failures.collecting() as found:
        value = read(tree)
    failures.report(found, cast(np.any(reached), BOOL))
    return value


def _key(tree: ast.expr, read: Callable[[ast.expr], Any]) -> Any:
    if isinstance(tree, ast.Tuple):
        return tuple(_key(each, read) for each in tree.elts)
    if not isinstance(tree, ast.Slice):
        return _numbers(read(tree))
    ends = [None if end is None else _parameter(read(end)) for end in (tree.lower, tree.upper, tree.step)]
    if not all(end is None or (isinstance(end, float) and end.is_integer()) for end in ends):
        raise ValueError("the ends of a slice must be fixed whole numbers")
    return slice(*(None if end is None else int(end) for end in ends))


def names_in(text: str) -> list[str]:
    """Every name that a string mentions, functions included."""
    return [match.group() for match in _TOKEN.finditer(text) if match.lastgroup == "name"]


def read(text: str, values: Mapping[str, Any], label: str) -> Any:
    """The string's value: an expression, an array of them or a distribution."""
    try:
        return _Reader(text).read(values)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        shown = text if len(text) <= 80 else text[:77] + "..."

        raise ModelError(f"In {label}, {shown!r}: {str(error).rstrip('.')}.") from None
