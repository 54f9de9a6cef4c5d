"""Generate text from a Markov chain over words or characters."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from ergode.api.chain import MarkovChain
from ergode.api.chain_sequences import characters, read_sequences
from ergode.chains.backoff import backoff_chain
from ergode.chains.matrices import row_sums, scaled
from ergode.checks import whole_number
from ergode.engine.generator import Seed

_HIGHEST_ORDER = 32


class TextModel:
    """The next word, or character, given the last `order` of them, as counted in `text`.

    `text` is a string or a list of them, and no transition is counted from one to the next. `unit` is "word"
    (split at white space, so that punctuation stays with its word) or "character". A context that the text
    never continues backs off: its oldest token is dropped until the rest is known.
    """

    def __init__(self, text: str | Iterable[str], order: int = 2, unit: str = "word") -> None:
        if unit not in ("word", "character"):
            raise ValueError(f"unit must be 'word' or 'character', not {unit!r}.")
        self.order, self.unit = whole_number(order, "order"), unit
        if self.order > _HIGHEST_ORDER:
            raise ValueError(
                f"order must be at most {_HIGHEST_ORDER}: beyond that a model only repeats its text."
            )
        texts = list(text) if isinstance(text, Iterable) and not isinstance(text, str | bytes) else [text]
        documents = [self._tokens(each, "text") for each in texts]
        if not any(map(len, documents)):
            raise ValueError(f"The text has no {unit}s to learn from.")
        data = read_sequences(documents, None, None, None, None)
        self.vocabulary = data.labels
        self._contexts = backoff_chain(data.codes, len(data.labels), self.order)
        matrix = scaled(self._contexts.counts, 1 / row_sums(self._contexts.counts))
        self._chain = MarkovChain._from_checked(matrix, pd.RangeIndex(matrix.shape[0]), None)
        self._words = self.vocabulary.to_numpy(object)

    def __repr__(self) -> str:
        return f"TextModel of order {self.order} over {len(self.vocabulary):,} {self.unit}s"

    def generate(self, length: int = 100, prompt: str = "", rng: Seed = None) -> str:
        """The prompt, followed by `length` more words or characters."""
        steps = range(whole_number(length, "length", 0) + 1)
        path = self._chain.simulate(steps, rng=rng, start=self._state_after(prompt))["state"].values[0, 1:]
        tokens = self._words[self._contexts.last[path]].tolist()
        if self.unit == "character":
            return prompt + "".join(tokens)
        return prompt + " " * bool(tokens and prompt[-1:].strip()) + " ".join(tokens)

    def probabilities(self, prompt: str = "") -> pd.Series:
        """The law of what follows the prompt, most likely first."""
        row = self._chain._matrix[[self._state_after(prompt)]]
        law = pd.Series(row.data, self.vocabulary[self._contexts.last[row.indices]], name="probability")
        return law.sort_values(ascending=False, kind="stable")

    def _tokens(self, text: Any, name: str) -> Any:
        if not isinstance(text, str):
            raise ValueError(f"{name} must be made of strings, not {type(text).__name__}. Read a file first.")
        return text.split() if self.unit == "word" else characters(text)

    def _state_after(self, prompt: str) -> int:
        recent = np.array(self._tokens(prompt, "prompt")[-self.order :], object)
        return self._contexts.state_after(self.vocabulary.get_indexer(recent).tolist())
