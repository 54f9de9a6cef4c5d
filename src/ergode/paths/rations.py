"""Inside a kernel: random numbers that are made in batches, and handed out step by step.

All lanes run out together, so they must begin their paths a multiple of `PERIOD` steps apart. A lane
that sits a step out has ended its path, so what it has left needs no mask.
"""

from typing import Any

from ergode.engine.cells import Cells
from ergode.engine.expression import Expression, cast
from ergode.engine.functions import floor, small_to_int
from ergode.engine.lanes import Variable, when
from ergode.engine.streams import Stream

PERIOD = 8

_MOST_NORMALS_IN_REGISTERS = 4
_BYTE = 256
# Three rolls leave at least 40 of a uniform number's 52 bits for the fourth.
MOST_FACES, _ROLLS_PER_DRAW = 16, 4


class Normals:
    """A vector of standard normals for each step. They come in pairs, so every other step draws none."""

    def __init__(self, count: int, stream: Stream) -> None:
        self._stream, self._used_up = stream, Variable(True, uniform=True)
        self._present, self._spare = (Cells(count, count > _MOST_NORMALS_IN_REGISTERS) for _ in range(2))

    def restart(self) -> None:
        self._used_up.value = True

    def next(self) -> Cells:
        def draw(index: Any) -> None:
            self._present[index], self._spare[index] = self._stream.normal_pair()

        used_up = self._used_up.value
        with when(~used_up):
            self._present.assign(lambda index: self._spare[index])
        with when(used_up):
            self._present.each(draw)
        self._used_up.value = ~used_up
        return self._present


class Coin:
    """One toss for each step. The first byte of a uniform number nearly always settles it."""

    def __init__(self, stream: Stream, ties: Stream) -> None:
        self._stream, self._ties = stream, ties
        self._bytes, self._tosses = Variable(0), Variable(0, uniform=True)

    def restart(self) -> None:
        self._tosses.value = 0

    def toss(self, chance: Expression) -> Expression:
        with when(self._tosses.value & (PERIOD - 1) == 0, rare=True):
            self._bytes.overwrite(self._stream.bits())
        self._tosses.value += 1
        byte = self._bytes.value & (_BYTE - 1)
        self._bytes.overwrite(self._bytes.value >> 8)
        whole = floor(chance * _BYTE)
        level, rest = small_to_int(whole), chance * _BYTE - whole
        heads = Variable(byte < level)
        if not cast(rest).equals(0):
            with when(byte == level, rare=True):
                heads.value = self._ties.uniform() < rest
        return heads.value


class Die:
    """One roll for each step, from 0 to `faces` - 1. The rolls are the digits of a uniform number."""

    def __init__(self, stream: Stream, faces: float) -> None:
        self._stream, self._faces = stream, faces
        self._fraction, self._rolls = Variable(0.0), Variable(0, uniform=True)

    def restart(self) -> None:
        self._rolls.value = 0

    def roll(self) -> Expression:
        with when(self._rolls.value & (_ROLLS_PER_DRAW - 1) == 0, rare=True):
            self._fraction.overwrite(self._stream.uniform())
        self._rolls.value += 1
        scaled = self._fraction.value * self._faces
        self._fraction.overwrite(scaled - floor(scaled))
        return floor(scaled)
