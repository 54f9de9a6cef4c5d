"""What the families of functions share: the layout of a float64, pairs, and the way to rare cases."""

from collections.abc import Callable, Sequence
from typing import Any

from ergode.engine.expression import FLOAT, Expression, cast, node
from ergode.engine.functions import from_bits, fused_multiply_add, multiply_add, to_bits
from ergode.engine.lanes import Variable, when

SMALLEST_NORMAL = 2.0**-1022
FRACTION_BITS = 52
EXPONENT_BIAS = 1023
SIGN_BIT = 1 << 63

# A number held as an unevaluated sum, head first, for more than 53 bits.
Pair = tuple[Expression, Expression]


def library(name: str, *values: Expression) -> Expression:
    """The C library's function of that name, called once for each lane: right everywhere, but slow."""
    return node("library", tuple(cast(value, FLOAT) for value in values), FLOAT, name)


def unless(rare: Expression, usual: Expression, otherwise: Callable[[], Any]) -> Expression:
    """`where(rare, otherwise(), usual)`, which skips `otherwise` if no lane needs it."""
    result = Variable(usual)
    with when(rare, rare=True):
        result.value = otherwise()
    return result.value


def shallow_polynomial(x: Expression, coefficients: Sequence[float]) -> Expression:
    """Estrin's scheme: the shortest wait for a result, but it rounds more, so use it for corrections."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        pairs = [multiply_add(odd, x, even) for even, odd in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def power_of_two(rounded: Expression, offset: int = 0) -> Expression:
    """2**(k + offset), from ROUNDER + k. The result must be a normal number."""
    return from_bits((to_bits(rounded) + (EXPONENT_BIAS + offset)) << FRACTION_BITS)


def flip_sign(value: Expression, word: Expression) -> Expression:
    """Negate where the word's highest bit is set."""
    return from_bits(to_bits(value) ^ (word & SIGN_BIT))


def exact_product(first: Expression, second: Any) -> Pair:
    head = first * second
    return head, fused_multiply_add(first, second, -head)


def add_product(larger: Any, first: Expression, second: Any) -> Pair:
    """`larger + first*second` and its rounding error. The product must be the smaller, unless beside 0."""
    head = fused_multiply_add(first, second, larger)
    return head, fused_multiply_add(first, second, larger - head)


def quotient(numerator: Pair, denominator: Pair) -> Expression:
    """One division, corrected by its residual so that the result is rounded about once."""
    inverse = 1 / (denominator[0] + denominator[1])
    rough = (numerator[0] + numerator[1]) * inverse
    residual = fused_multiply_add(-rough, denominator[0], numerator[0])
    return multiply_add(residual + multiply_add(-rough, denominator[1], numerator[1]), inverse, rough)
