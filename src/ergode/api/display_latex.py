"""Expressions, names and numbers as LaTeX."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ergode.distributions import Distribution
from ergode.engine import graph
from ergode.engine.expression import BOOL, Expression

# How tightly a piece holds together.
CHOICE, LOGIC, COMPARISON, SUM, PRODUCT, POWER, ATOM = range(7)
# A graph shares its parts and text cannot, so text can grow exponentially.
_LONGEST = 1500

_GREEK = frozenset(
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi "
    "chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega".split()
)
_SPECIAL = {
    "\\": r"\backslash ",
    "^": r"\hat{\;}",
    "~": r"\sim ",
    **{each: f"\\{each}" for each in "#$%&_{}"},
}
_SPECIAL |= {"<": r"{\lt}", ">": r"{\gt}"}
_INFIX = {
    "less": (r" \lt ", COMPARISON),
    "less_equal": (r" \le ", COMPARISON),
    "equal": (" = ", COMPARISON),
    "not_equal": (r" \ne ", COMPARISON),
    "and": (r" \text{ and } ", LOGIC),
    "or": (r" \text{ or } ", LOGIC),
    "remainder": (r" \bmod ", SUM),
}
_WRAPPED = {
    "sqrt": r"\sqrt{%s}",
    "absolute": r"\left|%s\right|",
    "floor": r"\left\lfloor %s\right\rfloor",
    "ceil": r"\left\lceil %s\right\rceil",
}


class Piece(NamedTuple):
    text: str
    binding: int = ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else rf"\left({self.text}\right)"


def text(label: Any) -> str:
    """Any text, as itself. Renderers disagree on escapes inside `\\text`, so those stand outside it."""
    plain = "".join(letter if letter.isprintable() else " " for letter in str(label))
    parts = re.split(f"([{re.escape(''.join(_SPECIAL))}])", plain)
    return "".join(_SPECIAL.get(part, rf"\text{{{part}}}") for part in parts if part)


def name(label: str) -> str:
    """`sigma` is a Greek letter, and `x1` and `k_on` have subscripts."""
    match = re.fullmatch(r"([A-Za-z]+)(?:_([A-Za-z0-9]+)|([0-9]+))?", label)
    if not match or (len(match[1]) > 1 and match[1] not in _GREEK):
        return text(label)
    stem, below = f"{{\\{match[1]}}}" if match[1] in _GREEK else match[1], match[2] or match[3]
    return stem if below is None else f"{{{stem}_{{{below if below.isdigit() else name(below)}}}}}"


def number(value: float) -> Piece:
    if not math.isfinite(value):
        return Piece({math.inf: r"\infty", -math.inf: r"-\infty"}.get(value, r"\text{NaN}"))
    if value == math.pi:
        return Piece(r"{\pi}")
    digits, _, exponent = (
        f"{value:z.0f}" if value % 1 == 0 and abs(value) < 1e9 else f"{value:.6g}"
    ).partition("e")
    written = rf"{digits} \times 10^{{{int(exponent)}}}" if exponent else digits
    return Piece(written, SUM if value < 0 else PRODUCT if exponent else ATOM)


def product(first: Piece, second: Piece) -> Piece:
    right = second.within(PRODUCT)
    has_word = right.startswith(r"\text") or re.search(r"\\text\{\w+\}$", first.text)
    needs_dot = has_word or right[0].isdigit() or (first.text[-1].isdigit() and right.startswith(r"\frac"))
    return Piece(first.within(PRODUCT) + (r" \cdot " if needs_dot else r"\,") + right, PRODUCT)


def total(first: Piece, second: Piece) -> Piece:
    right = second.within(SUM)
    return Piece(first.within(SUM) + (f" - {right[1:]}" if right[0] == "-" else f" + {right}"), SUM)


def _function(label: str, *arguments: str) -> Piece:
    return Piece(rf"{text(label)}\left({', '.join(arguments)}\right)")


class Printer:
    """`named` has the expressions that are shown by a name, such as let values."""

    def __init__(self, named: Mapping[Expression, str], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._pieces = {each: Piece(name(label)) for each, label in named.items()}
        self._shapes = shapes
        self._powers: dict[Expression, tuple[Expression, int]] = {}

    def __call__(self, value: Any) -> Piece:
        if isinstance(value, Expression):
            for each in graph.walk([value], self._pieces):
                piece = self._spelled(each)
                self._pieces[each] = piece if len(piece.text) <= _LONGEST else Piece(r"(\ldots)")
            return self._pieces[value]
        if isinstance(value, Distribution):
            given = (self(each).text for each in value.parameters.values() if each is not None)
            return _function(type(value).__name__, *given)
        if isinstance(value, int | float) or getattr(value, "shape", None) == ():
            return number(float(value))
        listed = [self(value[place]).text for place in range(min(len(value), 6))]
        return Piece(rf"\left[{', '.join(listed + [r'...'] * (len(value) > 6))}\right]")

    def definition(self, value: Any) -> Piece:
        """A named expression, written out."""
        if not isinstance(value, Expression):
            return self(value)
        for argument in value.arguments:
            self(argument)
        return self._spelled(value)

    def _spelled(self, each: Expression) -> Piece:
        operation, parts = each.operation, [self._pieces[argument] for argument in each.arguments]
        if operation in _INFIX:
            return self._infix(each, parts)
        if operation in _WRAPPED:
            return Piece(_WRAPPED[operation] % parts[0].text)
        if special := getattr(self, f"_{operation}", None):
            return special(each, *parts)
        return _function(operation, *(part.text for part in parts))

    def _infix(self, each: Expression, parts: list[Piece]) -> Piece:
        sign, binding = _INFIX[each.operation]
        if each.operation.startswith("less") and each.arguments[0].is_constant:
            sign, parts = sign.replace(r"\l", r"\g"), parts[::-1]
        joined = sign.join(part.within(binding + 1 + (binding == SUM)) for part in parts)
        return Piece(joined, min(binding, COMPARISON))

    def _constant(self, each: Expression) -> Piece:
        return number(float(each.payload))

    def _symbol(self, each: Expression) -> Piece:
        return Piece(name(each.payload))

    def _cast(self, each: Expression, inner: Piece) -> Piece:
        return Piece(rf"\left[{inner.text}\right]") if each.arguments[0].kind is BOOL else inner

    def _add(self, _each: Expression, first: Piece, second: Piece) -> Piece:
        return total(first, second)

    def _subtract(self, _each: Expression, first: Piece, second: Piece) -> Piece:
        return Piece(f"{first.within(SUM)} - {second.within(PRODUCT)}", SUM)

    def _negative(self, _each: Expression, inner: Piece) -> Piece:
        return Piece(f"-{inner.within(PRODUCT)}", SUM)

    def _not(self, _each: Expression, inner: Piece) -> Piece:
        return Piece(rf"\text{{not }}{inner.within(ATOM)}", COMPARISON)

    def _multiply(self, each: Expression, first: Piece, second: Piece) -> Piece:
        """Whole powers were multiplied out, and halves turned into products, when they were read."""
        left, right = each.arguments
        (base, count), (other, more) = (self._powers.get(side, (side, 1)) for side in (left, right))
        if base is other:
            self._powers[each] = base, count + more
            return Piece(f"{self._pieces[base].within(ATOM)}^{{{count + more}}}", POWER)
        if right.is_constant and 0 < right.payload < 1 and math.frexp(right.payload)[0] == 0.5:
            return self._divide(each, first, number(1 / right.payload))
        if first.text[0] == "-" and left.operation in ("negative", "constant", "multiply"):
            return Piece(f"-{product(Piece(first.text[1:], PRODUCT), second).text}", SUM)
        return product(first, second)

    def _divide(self, _each: Expression, first: Piece, second: Piece) -> Piece:
        return Piece(rf"\frac{{{first.text}}}{{{second.text}}}", POWER)

    def _floor_divide(self, each: Expression, first: Piece, second: Piece) -> Piece:
        return Piece(_WRAPPED["floor"] % self._divide(each, first, second).text)

    def _power(self, _each: Expression, base: Piece, exponent: Piece) -> Piece:
        return Piece(f"{base.within(ATOM)}^{{{exponent.text}}}", POWER)

    def _where(self, each: Expression, condition: Piece, chosen: Piece, otherwise: Piece) -> Piece:
        test, second, first = each.arguments
        if second.operation == "output" and test is (
            first != first
        ):  # The rounds of a loop that were traced.
            return chosen
        if (index := _unguarded(each)) is not None:
            return self._pieces[index]
        for label, beaten in (("max", first < second), ("min", second < first)):
            if test is beaten | (second != second):
                return _function(label, otherwise.text, chosen.text)
        rows = rf"{chosen.text} & \text{{if }} {condition.text} \\ {otherwise.text} & \text{{otherwise}}"
        return Piece(rf"\begin{{cases}} {rows} \end{{cases}}", CHOICE)

    def _element(self, each: Expression, offset: Piece) -> Piece:
        array, place = each.payload.removesuffix("[]"), each.arguments[0]
        shape = self._shapes.get(array, ())
        if len(shape) < 2:
            return Piece(f"{{{name(array)}}}_{{{offset.text}}}")
        if place.is_constant:
            return Piece(f"{{{name(array)}}}_{{{','.join(map(str, _unravelled(place.payload, shape)))}}}")
        return Piece(rf"\text{{flat}}({name(array)})_{{{offset.text}}}")

    def _draw(self, each: Expression, *_parts: Piece) -> Piece:
        return self(each.payload.recipe.assemble(iter(each.arguments)))

    def _call(self, each: Expression, *parts: Piece) -> Piece:
        inputs = parts[: len(getattr(each.payload, "inputs", parts))]
        return _function("Python function", *(part.text for part in inputs))

    def _output(self, each: Expression, call: Piece) -> Piece:
        return call if each.arguments[0].payload.outputs == 1 else Piece(f"{call.text}_{{{each.payload}}}")


def _unravelled(offset: int, shape: tuple[int, ...]) -> Iterator[int]:
    return (offset // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape))


def _unguarded(each: Expression) -> Expression | None:
    """The user's index, if this is the position that `stored.take` makes of it to be safe."""
    test, wrapped, otherwise = each.arguments
    if test.operation != "and" or wrapped.operation != "where" or not otherwise.equals(0):
        return None
    index = wrapped.arguments[2]
    return index if wrapped.arguments[0] is (index < 0) else None
