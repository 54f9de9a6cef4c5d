"""Products with a large generator, whose links mostly come in runs: next state to next state, and so on.

A run needs no indices and fills the processor's vectors, which makes it about three times as fast as a
general sparse product.
"""

import numpy as np

from ergode.engine.native import native_with

# Runs end at multiples of this, and are done block by block, while those states are in the nearest cache.
_BLOCK = 1024


def runs_of(sources: np.ndarray, targets: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of first link, first source, first target and length, and where each block's rows begin."""
    is_first = np.ones(len(sources), bool)
    is_first[1:] = (np.diff(sources) != 1) | (np.diff(targets) != 1) | (targets[1:] & (_BLOCK - 1) == 0)
    firsts = np.flatnonzero(is_first)
    runs = np.column_stack([firsts, sources[firsts], targets[firsts], np.diff(firsts, append=len(sources))])
    blocks = runs[:, 2] // _BLOCK
    order = np.argsort(blocks, kind="stable")
    return runs[order].astype(np.uint64), np.searchsorted(blocks[order], np.arange(size // _BLOCK + 2))


@native_with(fastmath={"contract"})
def multiply(
    runs: np.ndarray,
    pointers: np.ndarray,
    rates: np.ndarray,
    diagonal: np.ndarray,
    scale: float,
    law: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out` = `diagonal` * `law` + `scale` * what the links carry in."""
    for block in range(len(pointers) - 1):
        part = slice(block * _BLOCK, (block + 1) * _BLOCK)
        own, factors, result = law[part], diagonal[part], out[part]
        for place in range(len(own)):
            result[place] = factors[place] * own[place]
        for run in range(pointers[block], pointers[block + 1]):
            link, source, target = runs[run, 0], runs[run, 1], runs[run, 2]
            for step in range(runs[run, 3]):
                out[target + step] += scale * rates[link + step] * law[source + step]
