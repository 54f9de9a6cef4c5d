"""What a command shows: tables, JSON, a spinner, and one-line messages."""

import contextlib
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_CONTROLS = r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def busy(doing: str) -> contextlib.AbstractContextManager[Any]:
    if not sys.stderr.isatty():
        return contextlib.nullcontext()
    from rich.console import Console
    from rich.text import Text

    return Console(stderr=True).status(Text(printable(doing)))


def say(kind: str, message: Any) -> None:
    """A warning or an error. If nobody can read it, the work goes on all the same."""
    if isinstance(message, OSError):
        message = f"{message.strerror or message}{f': {message.filename}' if message.filename else ''}"
    with contextlib.suppress(OSError):
        print(f"{kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def printable(text: str) -> str:
    """Control characters in a label would otherwise steer the terminal, or reverse the line."""
    return re.sub(_CONTROLS, lambda match: ascii(match[0])[1:-1], text)


def print_json(fields: Mapping[str, Any]) -> None:
    from ergode.files.json_text import pieces

    sys.stdout.flush()
    sys.stdout.buffer.writelines(pieces(fields))
    sys.stdout.buffer.write(b"\n")


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Numbers are rounded, and text is shown as it is, never as markup. Nothing is cut to fit."""
    from rich.cells import cell_len

    given = [list(row) for row in rows]
    texts = [[printable(_rounded(cell)) for cell in row] for row in (columns, *given)]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]
    left = [not place or any(isinstance(row[place], str) for row in given) for place in range(len(widths))]
    texts.insert(1, ["-" * width for width in widths])
    print(printable(title), end="\n\n")
    for row in texts:
        gaps = (" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
        cells = (
            text + gap if flush else gap + text for text, gap, flush in zip(row, gaps, left, strict=True)
        )
        print("  " + "   ".join(cells).rstrip())
    print()


def _rounded(cell: Any) -> str:
    if cell is None:
        return ""
    if isinstance(cell, float):
        return f"{cell:.0f}" if 1e5 <= abs(cell) < 1e12 else f"{cell:.5g}"
    return str(cell).removesuffix(" 00:00:00") if hasattr(cell, "isoformat") else str(cell)


def print_frame(title: str, frame: Any, corner: str = "", most: int = 40) -> None:
    """A DataFrame. One of more than `most` rows loses its middle."""
    whole, half, levels = len(frame), most // 2, frame.index.nlevels
    frame = frame if whole <= most else frame.iloc[[*range(half), *range(-half, 0)]]
    names = [corner or frame.index.name or ""] if levels == 1 else frame.index.names
    rows = [[*(label if levels > 1 else [label]), *rest] for label, *rest in frame.itertuples(name=None)]
    if whole > most:
        title += f" ({len(rows)} of {whole:,} rows; --json and --out have them all)"
        rows.insert(half, ["...", *[None] * (len(rows[0]) - 1)])
    print_table(title, [*map(str, names), *map(str, frame.columns)], rows)
