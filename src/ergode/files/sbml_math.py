"""SBML's subset of MathML, written out as Ergode's formula strings."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import libsbml

from ergode.errors import ModelError
from ergode.formulas.strings import LONGEST_FORMULA

_MOST_CALLS = 20_000


@dataclass(frozen=True)
class Formula:
    """`text` is safe as an operand, and mentions the model's `names`. Arithmetic remembers its `parts`."""

    text: str
    names: frozenset[str] = frozenset()
    operator: str = ""
    parts: tuple["Formula", ...] = ()
    value: float | None = None


def name(text: str) -> Formula:
    return Formula(text, frozenset([text]))


def number(value: float) -> Formula:
    # The words inf and nan could be a model's own names.
    text = repr(float(value)).replace("inf", "1e999").replace("nan", "(0/0)")
    return Formula(f"({text})" if text[0] == "-" else text, value=float(value))


def filled(pattern: str, parts: Sequence[Formula], operator: str = "") -> Formula:
    text = pattern.format(*(part.text for part in parts))
    if len(text) > LONGEST_FORMULA:
        raise ModelError(f"it expands to more than {LONGEST_FORMULA:,} characters")
    return Formula(text, frozenset().union(*(part.names for part in parts)), operator, tuple(parts))


def joined(operator: str, parts: Sequence[Formula]) -> Formula:
    if len(parts) == 1:
        return parts[0]
    pattern = f" {operator} ".join(["{}"] * len(parts))
    if any({operator, parts[0].operator} <= rank for rank in ({"+", "-"}, {"*", "/"})):
        # As a - b - c. With its brackets, a long difference would pass for deep nesting.
        whole = filled(f"({pattern})", [replace(parts[0], text=parts[0].text[1:-1]), *parts[1:]], operator)
        return replace(whole, parts=tuple(parts))
    return filled(f"({pattern})", parts, operator)


def _by_type(prefix: str, table: Mapping[str, Any]) -> dict[int, Any]:
    return {getattr(libsbml, f"AST_{prefix}{key.upper()}"): value for key, value in table.items()}


_TRUE, _FALSE = Formula("(1 > 0)"), Formula("(1 < 0)")
_CONSTANTS = {
    **_by_type("CONSTANT_", {"e": number(math.e), "pi": number(math.pi), "true": _TRUE, "false": _FALSE}),
    libsbml.AST_NAME_AVOGADRO: number(6.02214179e23),  # The value that the specification fixes.
}
# Each operator, and its result when it has no operands.
_CHAINS = {
    **_by_type("", {"plus": ("+", number(0)), "times": ("*", number(1))}),
    **_by_type("LOGICAL_", {"and": ("and", _TRUE), "or": ("or", _FALSE)}),
}
_RELATIONS = _by_type(
    "RELATIONAL_", {"eq": "==", "neq": "!=", "geq": ">=", "gt": ">", "leq": "<=", "lt": "<"}
)
_BINARY = {
    **_by_type("", {"minus": "-", "divide": "/", "power": "^"}),
    libsbml.AST_FUNCTION_POWER: "^",
}
_RECIPROCALS = {"sec": "cos", "csc": "sin", "cot": "tan", "sech": "cosh", "csch": "sinh", "coth": "tanh"}
_SAME_NAME = ["abs", "exp", "ln", "floor", "factorial", *_RECIPROCALS.values()]
_SAME_NAME += [f"arc{each}" for each in _RECIPROCALS.values()]
_ONE_ARGUMENT = {
    **_by_type("FUNCTION_", {each: f"{each}({{}})" for each in _SAME_NAME}),
    **_by_type("FUNCTION_", {each: f"(1/{base}({{}}))" for each, base in _RECIPROCALS.items()}),
    **_by_type("FUNCTION_", {f"arc{each}": f"arc{base}(1/{{}})" for each, base in _RECIPROCALS.items()}),
    **_by_type("FUNCTION_", {"ceiling": "ceil({})", "root": "({}^0.5)", "log": "log10({})"}),
    **_by_type("", {"minus": "(-{})", "logical_not": "(not {})"}),
}
_TWO_ARGUMENTS = {
    **_by_type("FUNCTION_", {"root": "({1}^(1/{0}))", "log": "(log10({1})/log10({0}))"}),
    **_by_type("FUNCTION_", {"quotient": "trunc({}/{})", "rem": "fmod({}, {})"}),
    libsbml.AST_LOGICAL_IMPLIES: "(not {} or {})",
}
_EXTREMES = _by_type("FUNCTION_", {"min": "min", "max": "max"})
_SYMBOLS = _by_type("FUNCTION_", {"delay": "delay", "rate_of": "rateOf"})

# A model's own name would shadow these.
FUNCTIONS_USED = frozenset({*_SAME_NAME, "ceil", "log10", "trunc", "fmod", "min", "max", "round"})


def _operands(node: Any) -> list[Any]:
    """A long sum or product arrives leaning left, and would otherwise nest too deeply."""
    later: list[Any] = []
    while True:
        children = [node.getChild(position) for position in range(node.getNumChildren())]
        if not (children and node.getType() in _CHAINS and children[0].getType() == node.getType()):
            return children + later[::-1]
        node = children[0]
        later += children[:0:-1]


def _piecewise(parts: Sequence[Formula]) -> Formula:
    otherwise = [] if len(parts) % 2 else [number(math.nan)]
    return filled(f"({'{} if {} else ' * (len(parts) // 2)}{{}})", [*parts, *otherwise], "if")


def _applied(node: Any, parts: Sequence[Formula]) -> Formula:
    kind, count = node.getType(), len(parts)
    if kind in _CHAINS:
        operator, empty = _CHAINS[kind]
        return joined(operator, parts or [empty])
    if kind in _RELATIONS and count >= 2:
        return joined(_RELATIONS[kind], parts)
    if kind in _BINARY and count == 2:
        return joined(_BINARY[kind], parts)
    if kind in _ONE_ARGUMENT and count == 1:
        return filled(_ONE_ARGUMENT[kind], parts, "negative" if kind == libsbml.AST_MINUS else "")
    if kind in _TWO_ARGUMENTS and count == 2:
        return filled(_TWO_ARGUMENTS[kind], parts)
    if kind in _EXTREMES and count:
        return parts[0] if count == 1 else filled(f"{_EXTREMES[kind]}({', '.join(['{}'] * count)})", parts)
    if kind == libsbml.AST_LOGICAL_XOR:
        return functools.reduce(lambda *pair: filled("((not {}) != (not {}))", pair), parts, _FALSE)
    if kind == libsbml.AST_FUNCTION_PIECEWISE:
        return _piecewise(parts)
    called = _SYMBOLS.get(kind) or node.getName() or node.getOperatorName()
    raise ModelError(f"the function {called!r} with {count} argument{'s' * (count != 1)} is not supported")


class Translator:
    """Expands the model's function definitions, and asks `look_up` what each identifier stands for."""

    def __init__(
        self, functions: Mapping[str, Any], look_up: Callable[[str], Formula], time: Formula
    ) -> None:
        self._functions, self._look_up, self._time = functions, look_up, time
        self._calls = 0

    def read(self, node: Any, bound: Mapping[str, Formula]) -> Formula:
        """`bound` holds the names that hide the model's: local parameters, or a function's arguments."""
        kind = node.getType()
        if kind in _CONSTANTS:
            return _CONSTANTS[kind]
        if kind == libsbml.AST_NAME_TIME:
            return self._time
        if kind == libsbml.AST_NAME:
            return bound.get(node.getName()) or self._look_up(node.getName())
        if kind == libsbml.AST_REAL_E:  # Multiplying by a power of ten would round twice.
            return number(float(f"{node.getMantissa():.17f}e{node.getExponent()}"))
        if node.isNumber():
            return number(node.getValue())
        parts = [self.read(child, bound) for child in _operands(node)]
        return (
            self._expanded(node.getName(), parts) if kind == libsbml.AST_FUNCTION else _applied(node, parts)
        )

    def _expanded(self, called: str, given: Sequence[Formula]) -> Formula:
        definition = self._functions.get(called)
        if definition is None or definition.getBody() is None:
            raise ModelError(f"the function {called!r} is not defined")
        if "sbml.org/annotations/distribution" in definition.getAnnotationString():
            raise ModelError(
                f"the function {called!r} is annotated as a distribution, which is not supported"
            )
        if definition.getNumArguments() != len(given):
            raise ModelError(f"{called!r} takes {definition.getNumArguments()} arguments, not {len(given)}")
        self._calls += 1
        if self._calls > _MOST_CALLS:
            raise ModelError(f"it expands to more than {_MOST_CALLS:,} function calls")
        names = (definition.getArgument(position).getName() for position in range(len(given)))
        return self.read(definition.getBody(), dict(zip(names, given, strict=True)))


def _factors(formula: Formula) -> tuple[list[Formula], list[Formula]]:
    """The factors above and below the line."""
    if formula.operator not in ("*", "/"):
        return [formula], []
    multiplied, below = formula.parts[: 1 if formula.operator == "/" else None], []
    above = []
    for part in multiplied:
        more_above, more_below = _factors(part)
        above += more_above
        below += more_below
    return above, below + [formula.parts[1]] * (formula.operator == "/")


def has_difference(formula: Formula) -> bool:
    """Whether a rate law may be one rate less another. The X - 1 that counts pairs is no sign of that."""
    if formula.operator == "negative" or (formula.value or 0) < 0:
        return True
    if formula.operator == "-":
        return formula.parts[1].value is None or has_difference(formula.parts[0])
    signed = {"+": slice(None), "*": slice(None), "/": slice(1), "if": slice(0, None, 2)}
    return any(map(has_difference, formula.parts[signed.get(formula.operator, slice(0))]))


def two_way(net: Formula, used: Iterable[str], made: Iterable[str]) -> tuple[Formula, Formula] | None:
    """The forward and backward rates, if a law reads c (f - b) / d, with f of reactants and b of products."""
    above, below = _factors(net)
    used, made = {*used}, {*made}
    differences = [each for each in above if each.operator == "-"]
    common = [each for each in above if each.operator != "-"]
    if len(differences) != 1 or any(each.names & (used | made) for each in common):
        return None
    forward, backward = differences[0].parts
    if not (used <= forward.names and made <= backward.names):
        return None
    if any(map(has_difference, [*common, forward, backward])):
        return None
    first, second = (joined("/", [joined("*", [*common, side]), *below]) for side in (forward, backward))
    return first, second
