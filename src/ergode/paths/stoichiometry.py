"""Inside a kernel: look up what a jump changes in a table, where choosing among all would take longer."""

from collections.abc import Mapping, Sequence

import numpy as np

from ergode.engine.expression import INT, Expression, cast, node
from ergode.engine.functions import from_bits, to_bits, total
from ergode.engine.sums import Captured

_FEWEST_AMOUNTS = 60
_BITS = 4
_BIAS = 2 ** (_BITS - 1)
# Amounts fill the fraction of a float, which a mask then turns into any one of them.
_PER_WORD = 52 // _BITS

Changes = Sequence[Mapping[str, Expression]]


def _suits_a_table(changes: Changes) -> bool:
    amounts = [amount for change in changes for amount in change.values()]
    return len(amounts) >= _FEWEST_AMOUNTS and all(
        amount.is_constant and amount.payload in range(-_BIAS, _BIAS) for amount in amounts
    )


def looked_up(changes: Changes, below: Sequence[Expression]) -> dict[str, Expression]:
    """Each variable's amount in the first change for which `below` holds. It holds for all after that.

    There are none if a table cannot hold the changes, or would not pay.
    """
    if not _suits_a_table(changes):
        return {}
    names = list({name: None for change in changes for name in change})
    row, amounts = cast(total(below), INT), {}
    for first in range(0, len(names), _PER_WORD):
        shifts = dict(zip(names[first:], range(0, 52, _BITS), strict=False))
        unchanged = sum(_BIAS << shift for shift in shifts.values())
        words = [
            unchanged + sum(int(change[name].payload) << shifts[name] for name in change if name in shifts)
            for change in ({}, *reversed(changes))
        ]
        word = node("captured", (row,), INT, Captured(np.array(words, np.int64).tobytes(), INT))
        for name, shift in shifts.items():
            unit = 2.0 ** (52 - shift)
            amounts[name] = from_bits((word & ((2**_BITS - 1) << shift)) | to_bits(unit)) - (unit + _BIAS)
    return amounts
