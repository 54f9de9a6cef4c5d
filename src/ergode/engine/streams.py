"""Random streams inside kernels. A lane's stream advances only while the lane is active."""

import math
from typing import Any

import numpy as np

from ergode.engine import generator
from ergode.engine.expression import INT, Expression, cast, element
from ergode.engine.functions import from_bits, horner, multiply_add, sqrt, to_bits
from ergode.engine.lanes import Variable

_ONE = 0x3FF0000000000000
_ROOT_OF_HALF = 0x3FE6A09E667F3BCD
_FRACTION = 2**52 - 1
_SIGN = -(2**63)
_TWO_TO_52 = 0x4330000000000000


def keys(seed: int, purposes: int = 1) -> np.ndarray:
    """The buffer "keys" that kernels with streams take."""
    return np.concatenate([generator.key_from(seed, purpose) for purpose in range(purposes)]).view(np.int64)


class Stream:
    """Stream number `index` of the given purpose, which picks a key from the buffer "keys"."""

    def __init__(self, index: Any = 0, purpose: int = 0) -> None:
        a, b, c, d = (element("keys", 4 * purpose + word, INT) for word in range(4))
        self._key = (a, b, c, d)
        self._words = [Variable(word) for word in generator.first_state(self._key, cast(index, INT))]

    def restart(self, index: Any) -> None:
        self._assign(generator.first_state(self._key, cast(index, INT)))

    def _assign(self, state: generator.State) -> None:
        for variable, word in zip(self._words, state, strict=True):
            variable.value = word

    def bits(self) -> Expression:
        return self._words_of_bits(1)[0]

    def _words_of_bits(self, count: int) -> list[Expression]:
        a, b, c, d = (variable.value for variable in self._words)
        state, words = (a, b, c, d), []
        for _ in range(count):
            bits, state = generator.advance(state)
            words.append(bits)
        self._assign(state)  # Once, since each assignment pays for the mask.
        return words

    def uniform(self) -> Expression:
        """Strictly between 0 and 1, on a grid of 2**52 points."""
        return _open_unit(self.bits())

    def exponential(self) -> Expression:
        return _negative_log(self.uniform())

    def uniform_and_exponential(self) -> tuple[Expression, Expression]:
        first, second = self._words_of_bits(2)
        return _open_unit(first), _negative_log(_open_unit(second))

    def normal_pair(self) -> tuple[Expression, Expression]:
        """Two independent normals by Box and Muller's method, which never rejects and so never branches."""
        radial, angular = self._words_of_bits(2)
        radius = sqrt(_negative_log(_from_one_to_two(radial) - (1 - 2.0**-53), factor=2))
        # The angle covers a quarter turn, where short polynomials suffice; spare bits give the signs.
        turn = _from_one_to_two(angular) - 1.5
        sine, cosine = (horner(turn * turn, series) for series in (_SINE_SERIES, _COSINE_SERIES))
        first, second = (radius * multiply_add(each, sine, cosine) for each in (turn, -turn))
        return from_bits(to_bits(first) ^ (radial & _SIGN)), from_bits(to_bits(second) ^ (angular & _SIGN))

    def normal(self) -> Expression:
        return self.normal_pair()[0]


def _open_unit(bits: Expression) -> Expression:
    return from_bits((bits >> 12) | _ONE) - (1 - 2.0**-53)


def _from_one_to_two(bits: Expression) -> Expression:
    return from_bits((bits & _FRACTION) | _ONE)


def _negative_log(unit: Expression, factor: float = 1) -> Expression:
    """-log of a number in (0, 1), which spares the special cases of the general logarithm."""
    shifted = to_bits(unit) + (_ONE - _ROOT_OF_HALF)
    halvings = (2.0**52 + 1023) - from_bits((shifted >> 52) | _TWO_TO_52)
    mantissa = from_bits((shifted & _FRACTION) + _ROOT_OF_HALF)
    ratio = (1 - mantissa) / (1 + mantissa)
    series = horner(ratio * ratio, [factor * each for each in _LOG_SERIES])
    return multiply_add(halvings, factor * math.log(2), ratio * series)


def _economised(taylor: list[float], reach: float, terms: int) -> list[float]:
    """A shorter polynomial that matches a Taylor series on (0, reach) to rounding."""
    tail = np.polynomial.Polynomial([0.0] * terms + taylor[terms:])
    short = tail.convert(kind=np.polynomial.Chebyshev, domain=(0, reach)).truncate(terms)
    return list(np.add(taylor[:terms], short.convert(kind=np.polynomial.Polynomial).coef))


# 2 atanh(r)/r, and sin(a)/u and cos(a) over root 2 for a = u pi/2, each in the square of its argument.
_LOG_SERIES = _economised([2 / (2 * k + 1) for k in range(14)], (3 - 8**0.5) ** 2, 7)
_TURN = [(-1) ** (k // 2) * (math.pi / 2) ** k / math.factorial(k) * 0.5**0.5 for k in range(24)]
_SINE_SERIES = _economised(_TURN[1::2], 0.25, 7)
_COSINE_SERIES = _economised(_TURN[::2], 0.25, 7)
