"""Imitate a text with chains of rising order: python generate_text.py [BOOK.txt]."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt

import ergode as eg

# Without a book, the language reference that comes with Python will do.
text = Path(sys.argv[1]).read_text(encoding="utf-8") if len(sys.argv) > 1 else " ".join(topics.values())
text = " ".join(text.split())

for order in (1, 3, 6):
    letters = eg.TextModel(text, order, unit="character")
    print(f"Characters, order {order}: {letters.generate(150, prompt='The ', rng=1)}\n")
words = eg.TextModel(text, order=2)
print(f"Words, order 2: {words.generate(50, prompt='The', rng=1)}")

following = words.probabilities("of the").head(12)[::-1]
with plt.rc_context({"text.parse_math": False}):
    figure, axes = plt.subplots(layout="constrained")
    axes.barh(following.index, following)
    axes.set(xlabel="probability", title='The word after "of the"')
    figure.savefig("generate_text.png")
