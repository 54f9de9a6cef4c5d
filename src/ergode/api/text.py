"""Generate text from a Markov chain over words or characters."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ergode.chains.backoff import Contexts
from ergode.checks import whole_number
from ergode.engine.generator import Seed, resolve_seed
from ergode.engine.runner import require_memory

if TYPE_CHECKING:
    import pandas as pd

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
        require_memory((12 * self.order + 64) * sum(map(len, documents)), "Use less text, or a lower order.")
        numbers: defaultdict[str, int] = defaultdict(itertools.count().__next__)
        ends = np.cumsum([len(each) for each in documents])
        codes = np.fromiter(map(numbers.__getitem__, itertools.chain(*documents)), np.int32, ends[-1])
        self._contexts = Contexts(np.insert(codes, ends, -1), self.order)
        self._numbers, self._words = dict(numbers), np.fromiter(numbers, object, len(numbers))

    def __repr__(self) -> str:
        return f"TextModel of order {self.order} over {len(self._words):,} {self.unit}s"

    @functools.cached_property
    def vocabulary(self) -> "pd.Index":
        """The distinct words or characters, sorted."""
        import pandas as pd

        return pd.Index(sorted(self._numbers))

    def generate(self, length: int = 100, prompt: str = "", rng: Seed = None) -> str:
        """The prompt, followed by `length` more words or characters."""
        length, generator = whole_number(length, "length", 0), np.random.default_rng(resolve_seed(rng))
        require_memory(32 * length, "Ask for less text.")
        tokens = self._words[self._contexts.sample(*self._find(prompt), length, generator)].tolist()
        if self.unit == "character":
            return prompt + "".join(tokens)
        return prompt + " " * bool(tokens and prompt[-1:].strip()) + " ".join(tokens)

    def probabilities(self, prompt: str = "") -> "pd.Series":
        """The law of what follows the prompt, most likely first."""
        import pandas as pd  # Slow to import, and writing text does not need it.

        codes, counts = np.unique(self._contexts.followers(*self._find(prompt)), return_counts=True)
        order = np.lexsort((self._words[codes], -counts))
        return pd.Series(counts[order] / counts.sum(), self._words[codes[order]].tolist(), name="probability")

    def _tokens(self, text: Any, name: str) -> Sequence[str]:
        if not isinstance(text, str):
            raise ValueError(f"{name} must be made of strings, not {type(text).__name__}. Read a file first.")
        return text.split() if self.unit == "word" else text

    def _find(self, prompt: str) -> tuple[int, int]:
        recent = self._tokens(prompt, "prompt")[-self.order :]
        return self._contexts.find([self._numbers.get(token, -1) for token in recent])
