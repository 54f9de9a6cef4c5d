"""One chain over contexts of every length up to k, so that sampling backs off where the data run out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ergode.chains.counting import delayed, number_pairs, sparse_counts
from ergode.chains.matrices import Matrix, row_sums


@dataclass(frozen=True)
class BackoffChain:
    """State 0 is the empty context. Those of length j + 1 begin at `firsts[j]` and have the sorted `keys[j]`.

    `counts` holds the transitions, and `last` the symbol that ends each context.
    """

    counts: Matrix
    last: np.ndarray
    firsts: list[int]
    keys: list[np.ndarray]
    symbols: int

    def state_after(self, codes: Sequence[int]) -> int:
        """The longest ending of `codes` that has been seen. An unknown symbol has the code -1."""
        for start in range(max(len(codes) - len(self.keys), 0), len(codes)):
            number = 0
            for keys, code in zip(self.keys, codes[start:], strict=False):
                key = number * self.symbols + code
                number = int(np.searchsorted(keys, key))
                if code < 0 or number == len(keys) or keys[number] != key:
                    break
            else:
                return self.firsts[len(codes) - start - 1] + number
        return 0


def backoff_chain(codes: np.ndarray, symbols: int, order: int) -> BackoffChain:
    """A context shorter than `order` grows by each symbol drawn, and one of full length slides along."""
    numbers = states = np.zeros(len(codes), np.int64)
    firsts, all_keys, shorter, sources, targets = [1], [], [np.zeros(1, np.int64)], [], []
    for length in range(order):
        numbers, keys = number_pairs(delayed(numbers) if length else numbers, codes, symbols)
        longer, seen = np.where(numbers < 0, -1, firsts[-1] + numbers), numbers >= 0
        sources.append(delayed(states) if length else states)
        targets.append(longer)
        shorter.append(np.empty(len(keys), np.int64))
        shorter[-1][numbers[seen]] = states[seen]
        states = longer
        firsts.append(firsts[-1] + len(keys))
        all_keys.append(keys)
    pairs = np.concatenate([*sources, delayed(states)]), np.concatenate([*targets, states])
    counts = sparse_counts(*pairs, firsts[-1])
    rows, is_empty, suffix = np.arange(firsts[-1]), row_sums(counts) == 0, np.concatenate(shorter)
    for _ in range(order):
        rows = np.where(is_empty[rows], suffix[rows], rows)
    return BackoffChain(counts[rows], np.concatenate([[-1], *all_keys]) % symbols, firsts, all_keys, symbols)
