"""Formulas given as strings. They are parsed, never executed, so a model file cannot run code.

Python's own parser fails on a sum of a few thousand terms. This one recurses only into brackets.
"""

import inspect
import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ergode import distributions
from ergode.engine import arrays
from ergode.engine.expression import BOOL, Expression, cast
from ergode.engine.selections import Selection
from ergode.errors import ModelError, choices
from ergode.formulas import failures
from ergode.formulas.branches import merge
from ergode.formulas.stored import StoredArray, for_tracing, spelled_out, take
from ergode.formulas.string_functions import FUNCTIONS, entrywise, numbers

LONGEST_FORMULA = 1_000_000
DEEPEST_NESTING = 100
DEEPEST_DISTRIBUTIONS = 10
MOST_ENTRIES_COMPUTED = 300_000

_NUMBER = r"(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*(?:_[0-9]+)*|\.[0-9]+(?:_[0-9]+)*)(?:[eE][+-]?[0-9]+)?"
# Beyond ASCII, a name may hold marks that \w leaves out, such as the bar over an x.
_NAME = r"[^\s\x00-@\[-^`{-\x7f][^\s\x00-/:-@\[-^`{-\x7f]*"
_TOKEN = re.compile(rf"{_NUMBER}|{_NAME}|\*\*|//|[<>=!]=|\S")
_TYPESET = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{MULTIPLICATION SIGN}": "*", "≤": "<=", "≥": ">=", "≠": "!="}
)
_KEYWORDS = frozenset({"and", "or", "not", "if", "else"})
_CONSTANTS = {"pi": math.pi, "inf": math.inf, "True": True, "False": False, "true": True, "false": False}
_END = ""

_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER = range(8)
_PREFIX = {"not": (_NOT, "logical_not"), "-": (_SIGN, "negative"), "+": (_SIGN, "positive")}
_INFIX = {
    "or": (_OR, "logical_or"),
    "and": (_AND, "logical_and"),
    "<": (_COMPARISON, "less"),
    "<=": (_COMPARISON, "less_equal"),
    ">": (_COMPARISON, "greater"),
    ">=": (_COMPARISON, "greater_equal"),
    "==": (_COMPARISON, "equal"),
    "!=": (_COMPARISON, "not_equal"),
    "+": (_SUM, "add"),
    "-": (_SUM, "subtract"),
    "*": (_PRODUCT, "multiply"),
    "/": (_PRODUCT, "divide"),
    "//": (_PRODUCT, "floor_divide"),
    "%": (_PRODUCT, "remainder"),
    "@": (_PRODUCT, "matmul"),
    "^": (_POWER, "power"),
    "**": (_POWER, "power"),
}
_ADVICE = {
    **dict.fromkeys("&|~", "write 'and', 'or' and 'not' in place of bit operators"),
    "#": "'#' has no meaning in a formula",
    "=": "write == to compare",
    **dict.fromkeys(
        ".'\"{",
        "a formula may hold only numbers, names, arithmetic, comparisons, indexing, elementary functions "
        "and distributions (exp(x), not np.exp(x)). For more, pass a Python function",
    ),
}


class _Operand(NamedTuple):
    """Its failures are those from `first_failure` on. A comparison that may go on keeps its `right_side`."""

    value: Any
    first_failure: int
    right_side: Any = None


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(text if text.isascii() else text.translate(_TYPESET))


def _is_name(token: str) -> bool:
    return (token[:1].isidentifier() or not token.isascii()) and token not in _KEYWORDS


class _Reader:
    """Computes the value as it goes, from left to right."""

    def __init__(self, text: str, values: Mapping[str, Any], found: list[failures.Failure]) -> None:
        if len(text) > LONGEST_FORMULA:
            raise ValueError(f"it is longer than {LONGEST_FORMULA:,} characters; split it with let")
        self._tokens, self._values, self._failures = [*_tokens(text), _END, _END], values, found
        self._place = self._depth = self._open_laws = self._entries = 0
        if "." in self._tokens:  # Before the np of np.exp(x) is met as an unknown name.
            self._refuse(self._tokens.index("."))

    def read(self) -> Any:
        items, listed = self._items(_END, self._choice)
        value = numbers(items) if listed else numbers(items[0]) if isinstance(items[0], list) else items[0]
        if isinstance(value, Selection):
            raise TypeError("a slice whose ends vary must end in sum, mean or len")
        return value

    def _refuse(self, place: int) -> NoReturn:
        token = self._tokens[place]
        after = f" after {self._tokens[place - 1][:20]!r}" if place else ""
        problem = f"{token[:20]!r} is out of place{after}" if token else "it ends too soon"
        advice = f"it is not an arithmetic expression: {problem}. Write every * (2*x), and check the brackets"
        raise ValueError(_ADVICE.get(token, advice))

    def _accept(self, token: str) -> bool:
        if found := self._tokens[self._place] == token:
            self._place += 1
        return found

    def _items(self, closing: str, read: Callable[[], Any]) -> tuple[list[Any], bool]:
        """What stands between commas, and whether that is anything but one bare item."""
        if self._depth > DEEPEST_NESTING:
            raise ValueError(f"it is nested more than {DEEPEST_NESTING} deep; split it with let")
        self._depth += 1
        items: list[Any] = []
        listed = True
        while not ((closing or items) and self._accept(closing)):
            if not listed:
                self._refuse(self._place)
            items.append(read())
            listed = self._accept(",")
        self._depth -= 1
        return items, listed or len(items) > 1

    def _only_if(self, reached: Any, start: int, stop: int | None = None) -> None:
        """These failures lie in a part that Python would reach only sometimes."""
        if part := self._failures[start:stop]:
            anywhere = cast(np.any(numbers(reached)), BOOL)
            self._failures[start:stop] = [each._replace(condition=each.condition & anywhere) for each in part]

    def _choice(self) -> Any:
        """a if b else c if d else e"""
        cases: list[tuple[Any, Any]] = []
        reached: Any = True
        while True:
            start, value, middle = len(self._failures), self._arithmetic(), len(self._failures)
            value = numbers(value) if isinstance(value, list) and cases else value
            if not self._accept("if"):
                break
            condition = entrywise("logical_and", self._arithmetic(), True)
            self._only_if(condition, start, middle)
            self._only_if(reached, start)
            cases.append((condition, numbers(value) if isinstance(value, list) else value))
            reached = entrywise("logical_and", reached, ~condition)
            if not self._accept("else"):
                self._refuse(self._place)
        if cases:
            self._only_if(reached, start)
        if (
            len(cases) > 2 * DEEPEST_DISTRIBUTIONS
            and len({type(each) for _, each in cases} | {type(value)}) > 1
        ):
            # Each change of family would nest one mixture in another.
            cases, value = [(condition, numbers(each)) for condition, each in cases], numbers(value)
        for condition, chosen in reversed(cases):
            value = self._counted(merge(condition, chosen, value))
        return value

    def _arithmetic(self) -> Any:
        operands: list[_Operand] = []
        waiting: list[tuple[int, str]] = []
        while True:
            while (token := self._tokens[self._place]) in _PREFIX:
                waiting.append(_PREFIX[token])
                self._place += 1
            start = len(self._failures)
            operands.append(_Operand(self._operand(), start))
            operator = _INFIX.get(self._tokens[self._place])
            # Powers group from the right, and all others from the left.
            while waiting and (operator is None or _POWER > operator[0] <= waiting[-1][0]):
                operands.append(self._applied(*waiting.pop(), operands))
            if operator is None:
                return operands[0].value
            waiting.append(operator)
            self._place += 1

    def _applied(self, rank: int, name: str, operands: list[_Operand]) -> _Operand:
        right, middle, _ = operands.pop()
        if rank in (_NOT, _SIGN):
            return _Operand(self._counted(entrywise(name, right)), middle)
        left, start, compared = operands.pop()
        if rank == _COMPARISON:
            right = numbers(right)  # One draw, though it may stand in two comparisons.
            test = self._counted(entrywise(name, left if compared is None else compared, right))
            if compared is None:
                return _Operand(test, start, right)
            self._only_if(left, middle)
            return _Operand(entrywise("logical_and", left, test), start, right)
        if rank in (_OR, _AND):
            left = entrywise("logical_and", left, True)
            self._only_if(left if rank == _AND else ~left, middle)
        if name == "matmul":
            left, right = self._counted(numbers(left)), self._counted(numbers(right))
            return _Operand(np.matmul(left, right), start)
        return _Operand(self._counted(entrywise(name, left, right)), start)

    def _counted(self, value: Any, times: int = 1) -> Any:
        """A few characters of array arithmetic can ask for any amount of work."""
        if isinstance(value, (arrays.SymbolicArray, StoredArray)):
            self._entries += value.size * times
            if self._entries > MOST_ENTRIES_COMPUTED:
                raise ValueError(
                    f"it works on more than {MOST_ENTRIES_COMPUTED:,} entries of arrays. Pass a function"
                )
        return value

    def _operand(self) -> Any:
        token = self._tokens[self._place]
        self._place += 1
        value: Any
        if token in ("(", "["):
            items, listed = self._items(")" if token == "(" else "]", self._choice)
            value = list(map(self._counted, items)) if listed or token == "[" else items[0]
        elif _is_name(token):
            value = self._call(token) if self._accept("(") else self._look_up(token)
        elif token[-1:].isdigit() or token[:1].isdigit():
            value = cast(float(token))
        else:
            self._refuse(self._place - 1)
        while self._accept("["):
            value = self._indexed(value if isinstance(value, StoredArray) else numbers(value))
        return value

    def _indexed(self, values: Any) -> Any:
        keys, listed = self._items("]", self._key)
        if not keys:
            self._refuse(self._place - 1)
        varying = sum(np.size(key) for key in keys if not isinstance(key, slice) and not _is_fixed(key))
        if varying and isinstance(values, arrays.SymbolicArray):  # Such an index tests every entry.
            self._counted(values, 3 * varying)
        picked = take(values, tuple(keys) if listed else keys[0])
        return picked if isinstance(picked, StoredArray) else self._counted(picked)

    def _look_up(self, name: str) -> Any:
        if name in self._values:
            return for_tracing(self._values[name])
        if name in _CONSTANTS:
            return cast(_CONSTANTS[name])
        raise ModelError(f"the name {name[:80]!r} is unknown. {choices(name[:80], self._values)}")

    def _key(self) -> Any:
        ends = [None if self._tokens[self._place] == ":" else numbers(self._choice())]
        while len(ends) < 3 and self._accept(":"):
            ends.append(None if self._tokens[self._place] in (":", ",", "]") else numbers(self._choice()))
        return ends[0] if len(ends) == 1 else slice(*map(_slice_end, ends))

    def _argument(self) -> tuple[str | None, Any]:
        name, following = self._tokens[self._place : self._place + 2]
        is_named = following == "=" and _is_name(name)
        self._place += 2 * is_named
        return name if is_named else None, self._choice()

    def _function(self, name: str) -> Any:
        if name in self._values:
            raise ValueError(f"{name} is one of the model's names, not a function. Is a * missing?")
        if (found := distributions.BY_NAME.get(name) or FUNCTIONS.get(name)) is None:
            known = [*FUNCTIONS, *distributions.BY_NAME]
            raise ModelError(f"the function {name[:80]!r} is unknown. {choices(name[:80], known)}")
        return found

    def _call(self, name: str) -> Any:
        is_law = isinstance(function := self._function(name), type)
        self._open_laws += is_law
        if self._open_laws > DEEPEST_DISTRIBUTIONS:
            raise ValueError(f"its distributions are nested more than {DEEPEST_DISTRIBUTIONS} deep")
        arguments, _ = self._items(")", self._argument)
        self._open_laws -= is_law
        given = [value for key, value in arguments if key is None]
        named = {key: value for key, value in arguments if key is not None}
        if len(given) + len(named) < len(arguments) or any(key for key, _ in arguments[: len(given)]):
            raise ValueError("named arguments come last, and each only once")
        for _, value in arguments if name != "len" else ():
            self._counted(value)
        if is_law:
            given, named = _parameter(given), {key: _parameter(value) for key, value in named.items()}
        try:
            return function(*given, **named)
        except TypeError:
            _check_arguments(name, inspect.signature(function), given, named)
            raise


def _check_arguments(
    name: str, signature: inspect.Signature, given: list[Any], named: dict[str, Any]
) -> None:
    try:
        signature.bind(*given, **named)
    except TypeError as error:
        raise TypeError(f"{error}. Write {name}({', '.join(signature.parameters)})") from None


def _is_fixed(value: Any) -> bool:
    return isinstance(value, Expression) and value.is_constant


def _parameter(value: Any) -> Any:
    """Constants as plain numbers, which a distribution can check at once."""
    if isinstance(value, list):
        return [_parameter(each) for each in value]
    return value.payload if _is_fixed(value) else spelled_out(value)


def _slice_end(end: Any) -> Any:
    if end is None or (isinstance(end, Expression) and not end.is_constant):
        return end
    if not (isinstance(end, Expression) and float(end.payload).is_integer()):
        raise ValueError("the ends of a slice must be whole numbers")
    return int(end.payload)


def names_in(text: str) -> list[str]:
    """Every name that a string mentions, functions included, but not the names of their arguments."""
    tokens = _tokens(text)
    return [token for token, after in itertools.pairwise([*tokens, _END]) if after != "=" and _is_name(token)]


def read(text: str, values: Mapping[str, Any], label: str) -> Any:
    """The string's value: an expression, an array of them or a distribution."""
    try:
        with failures.collecting() as found:
            value = _Reader(text, values, found).read()
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        shown = text if len(text) <= 80 else text[:77] + "..."
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise ModelError(f"In {label}, {shown!r}: {problem}{'' if problem[-1:] in '.?' else '.'}") from None
    failures.report(found)
    return value
