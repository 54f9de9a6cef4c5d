"""The places in a text, sorted by what precedes them, so that to sample is to pick one of a run of places."""

import bisect
import functools
from typing import Any

import numpy as np

_COMPILED_FROM = 500_000  # Tokens. Fewer take less time in Python than importing Numba does.
_PIECE = 1 << 20


class Contexts:
    """The places of `codes`, in which -1 ends a text, by their contexts of each length from 0 to `order`.

    For each length, `places` lists them so that those with one context form a run, `runs` gives where each
    place's run begins, and `counts` gives at each such beginning how many of its places hold a token.
    """

    def __init__(self, codes: np.ndarray, order: int) -> None:
        self.codes, size = codes, len(codes)
        self.places, self.runs, self.counts = np.zeros((3, order + 1, size), np.int32)
        ends, symbols = codes < 0, int(codes.max()) + 2
        self.counts[0, 0] = size - np.count_nonzero(ends)
        self.places[0, : self.counts[0, 0]] = np.flatnonzero(~ends)
        for length in range(1, order + 1):
            # Places wrap round, which is harmless: the codes end in -1, and no context in use spans one.
            keys = self.runs[length - 1] * np.int64(symbols) + np.roll(codes + 1, length)
            self.places[length], keys = _sorted(2 * keys + ends)
            firsts = np.flatnonzero(np.append(True, keys[1:] >> 1 != keys[:-1] >> 1))
            self.runs[length, self.places[length]] = np.repeat(firsts, np.diff(firsts, append=size))
            self.counts[length, firsts] = np.add.reduceat(~keys & 1, firsts)

    def find(self, recent: list[int]) -> tuple[int, int]:
        """The length of the longest ending of `recent` that the text continues, and a place where it does."""
        length, place = 0, self.places[0, 0]
        while length < len(recent) and recent[-1 - length] >= 0:
            wanted, places = (self.runs[length, place], recent[-1 - length]), self.places[length + 1]
            context = functools.partial(self._context, length)
            run = min(bisect.bisect_left(places, wanted, key=context), len(places) - 1)
            if context(places[run]) != wanted or not self.counts[length + 1, run]:
                break
            length, place = length + 1, places[run]
        return length, int(place)

    def _context(self, length: int, place: int) -> tuple[int, int]:
        return self.runs[length, place], self.codes[place - length - 1]

    def followers(self, length: int, place: int) -> np.ndarray:
        """The token at each place that shares this one's context."""
        run = self.runs[length, place]
        return self.codes[self.places[length, run : run + self.counts[length, run]]]

    def sample(self, length: int, place: int, count: int, rng: np.random.Generator) -> np.ndarray:
        chosen, walk = np.empty(count, np.int32), _walk if count < _COMPILED_FROM else _compiled_walk()
        view: Any = memoryview if count < _COMPILED_FROM else np.asarray
        for part in np.split(chosen, range(_PIECE, count, _PIECE)):
            arrays = self.places, self.runs, self.counts, rng.random(len(part)), part
            length, place = walk(length, place, *map(view, arrays))
        return self.codes[chosen]


def _sorted(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stable order and the sorted keys. Where a key and its place fit in a word, one sort gives both."""
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        order = keys.argsort(kind="stable")
        return order, keys[order]
    packed = np.sort(keys << bits | np.arange(len(keys)))
    return packed & (1 << bits) - 1, packed >> bits


def _walk(
    length: int, place: int, places: Any, runs: Any, counts: Any, uniforms: Any, chosen: Any
) -> tuple[int, int]:
    """A context grows by each token drawn, up to full length, and shrinks while nothing follows it."""
    order = len(places) - 1
    for step in range(len(chosen)):
        while not counts[length, runs[length, place]]:
            length -= 1
        run = runs[length, place]
        chosen[step] = place = places[length, run + int(uniforms[step] * counts[length, run])]
        length, place = length + 1 if length < order else order, place + 1
    return length, place


@functools.cache
def _compiled_walk() -> Any:
    from ergode.engine.native import native

    return native(_walk)
