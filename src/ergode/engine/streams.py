"""Random streams inside kernels. A lane's stream advances only while the lane is active."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ergode.engine import generator
from ergode.engine.expression import INT, Expression, cast, element
from ergode.engine.functions import from_bits, horner, multiply_add, sqrt, to_bits
from ergode.engine.lanes import Variable
from ergode.engine.vector_math.parts import flip_sign

_ONE = 0x3FF0000000000000
_ROOT_OF_HALF = 0x3FE6A09E667F3BCD
_FRACTION = 2**52 - 1
_EXPONENT = 0x7FF << 52
_TWO_TO_52 = 0x4330000000000000


@functools.lru_cache(maxsize=16)  # The pilot's trials ask for the same seed again and again.
def _keys(seed: int, purposes: int) -> np.ndarray:
    return np.concatenate([generator.key_from(seed, purpose) for purpose in range(purposes)]).view(np.int64)


def keys(seed: int, purposes: int = 1) -> np.ndarray:
    """The buffer "keys" that kernels with streams take."""
    return _keys(seed, purposes).copy()


class Stream:
    """Stream number `index` of the given purpose, which picks a key from the buffer "keys"."""

    def __init__(self, index: Any = 0, purpose: int = 0) -> None:
        a, b, c, d = (element("keys", 4 * purpose + word, INT) for word in range(4))
        self._key = (a, b, c, d)
        self._words = [Variable(word) for word in generator.first_state(self._key, cast(index, INT))]

    def restart(self, index: Any) -> None:
        self._assign(generator.first_state(self._key, cast(index, INT)))

    def _assign(self, state: generator.State) -> None:
        _exchange(self._words, state)

    def _state(self) -> generator.State:
        a, b, c, d = (variable.value for variable in self._words)
        return a, b, c, d

    def bits(self) -> Expression:
        bits, state = generator.advance(self._state())
        self._assign(state)
        return bits

    def two_words(self) -> tuple[Expression, Expression]:
        """For two reals. These are the outputs of xoshiro256+, which its authors advise for that use.

        They skip the scrambling that only the lowest few bits need, and those end up last in a fraction.
        """
        first = self._state()
        second = generator.advance(first)[1]
        self._assign(generator.advance(second)[1])  # Once, since each assignment pays for the mask.
        return first[0] + first[3], second[0] + second[3]

    def uniform(self) -> Expression:
        """Strictly between 0 and 1, on a grid of 2**52 points."""
        return _open_unit(self.bits() >> 12)

    def uniform_pair(self) -> tuple[Expression, Expression]:
        first, second = map(_open_unit, self.two_words())
        return first, second

    def exponential(self) -> Expression:
        return _exponential(self.uniform())

    def uniform_and_exponential(self) -> tuple[Expression, Expression]:
        first, second = self.uniform_pair()
        return first, _exponential(second)

    def normal_pair(self) -> tuple[Expression, Expression]:
        """Two independent normals by Box and Muller's method, which never rejects and so never branches."""
        radial, angular = self.two_words()
        radius, (across, up) = sqrt(_halvings(*_reduced(_open_unit(radial)))), _direction(angular)
        return radius * across, radius * up

    def normal(self) -> Expression:
        return self.normal_pair()[0]


class EarlyNormals:
    """The pairs of `Stream.normal_pair`, for a loop that does little else.

    A pair takes a hundred cycles from first to last, more than a processor can look ahead. So each call
    finishes one pair, and takes the next two a stage further.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._reduced = Variable(0.0), Variable(0.0), Variable(0)
        self._polar = Variable(0.0), Variable(0.0), Variable(0.0)

    def begin(self) -> None:
        """Call this whenever the stream has restarted."""
        for _ in range(2):
            self.normal_pair()

    def normal_pair(self) -> tuple[Expression, Expression]:
        radial, angular = self._stream.two_words()
        ratio, whole, angular = _exchange(self._reduced, (*_reduced(_open_unit(radial)), angular))
        radius, across, up = _exchange(self._polar, (sqrt(_halvings(ratio, whole)), *_direction(angular)))
        return radius * across, radius * up


class EarlyWaits:
    """Likewise the exponentials of a stream, each begun two calls before the one that returns it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._reduced, self._finished = (Variable(0.0), Variable(0.0)), Variable(0.0)

    def begin(self) -> None:
        """Call this whenever the stream has restarted."""
        for _ in range(2):
            self.uniform_and_exponential()

    def _in_exchange_for(self, unit: Expression) -> Expression:
        ratio, whole = _exchange(self._reduced, _reduced(unit))
        return _exchange([self._finished], [_halvings(ratio, whole) * math.log(2)])[0]

    def exponential(self) -> Expression:
        return self._in_exchange_for(self._stream.uniform())

    def uniform_and_exponential(self) -> tuple[Expression, Expression]:
        first, second = self._stream.uniform_pair()
        return first, self._in_exchange_for(second)


def _exchange(variables: Sequence[Variable], values: Sequence[Expression]) -> list[Expression]:
    """Assign the values, and return the old ones."""
    old = [variable.value for variable in variables]
    for variable, value in zip(variables, values, strict=True):
        variable.value = value
    return old


def _from_one_to_two(word: Expression) -> Expression:
    return from_bits((word & _FRACTION) | _ONE)


def _open_unit(word: Expression) -> Expression:
    return _from_one_to_two(word) - (1 - 2.0**-53)


def _reduced(unit: Expression) -> tuple[Expression, Expression]:
    """r and the whole number h, such that a number in (0, 1) is exp(-2 atanh(r)) / 2**h."""
    nearest = (to_bits(unit) + (_ONE - _ROOT_OF_HALF)) & _EXPONENT  # A power of two.
    halvings = (2.0**52 + 1023) - from_bits((nearest >> 52) | _TWO_TO_52)
    return (from_bits(nearest) - unit) / (from_bits(nearest) + unit), halvings


def _halvings(ratio: Expression, whole: Expression) -> Expression:
    """-log2 of that number, which spares the special cases of the general logarithm."""
    return multiply_add(ratio, horner(ratio * ratio, _LOG_SERIES), whole)


def _exponential(unit: Expression) -> Expression:
    return _halvings(*_reduced(unit)) * math.log(2)


def _direction(word: Expression) -> tuple[Expression, Expression]:
    """A point at the distance sqrt(2 log 2). Polynomials cover a quarter turn, and spare bits give signs."""
    turn = _from_one_to_two(word) - 1.5
    sine, cosine = (horner(turn * turn, series) for series in (_SINE_SERIES, _COSINE_SERIES))
    across, up = (multiply_add(each, sine, cosine) for each in (turn, -turn))
    return flip_sign(across, word), flip_sign(up, word + word)


def _economised(taylor: list[float], reach: float, terms: int) -> list[float]:
    """A shorter polynomial that matches a Taylor series on (0, reach) to rounding."""
    tail = np.polynomial.Polynomial([0.0] * terms + taylor[terms:])
    short = tail.convert(kind=np.polynomial.Chebyshev, domain=(0, reach)).truncate(terms)
    return list(np.add(taylor[:terms], short.convert(kind=np.polynomial.Polynomial).coef))


# 2 atanh(r)/r over log(2), and sin(a)/u and cos(a) times its root for a = u pi/2. Each is in the square of
# its argument.
_LOG_SERIES = _economised([2 / (2 * k + 1) / math.log(2) for k in range(14)], (3 - 8**0.5) ** 2, 7)
_TURN = [(-1) ** (k // 2) * (math.pi / 2) ** k / math.factorial(k) * math.log(2) ** 0.5 for k in range(24)]
_SINE_SERIES = _economised(_TURN[1::2], 0.25, 7)
_COSINE_SERIES = _economised(_TURN[::2], 0.25, 7)
