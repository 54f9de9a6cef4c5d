"""`ergode text`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

import ergode
from ergode.cli import common, printing


def text(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Plain text to learn from.")],
    length: Annotated[int, common.count_option("How many words or characters to write.")] = 100,
    order: Annotated[int, typer.Option(min=1, help="How many of them the next depends on.")] = 2,
    characters: Annotated[bool, typer.Option("--characters", help="Go by characters, not words.")] = False,
    prompt: Annotated[str, typer.Option(help="The beginning, to be continued.")] = "",
    encoding: common.Encoding = None,
    seed: common.SeedOption = None,
    as_json: common.AsJson = False,
) -> None:
    """Write text in the manner of other text."""
    from ergode.engine.generator import resolve_seed

    model = ergode.TextModel(
        [_read(file, encoding) for file in files], order, "character" if characters else "word"
    )
    used = resolve_seed(seed)
    written = model.generate(length, prompt, used)
    if as_json:
        printing.print_json({"text": written, "order": order, "unit": model.unit, "seed": used})
        return
    print(re.sub(r"[^\n\t]+", lambda match: printing.printable(match[0]), written))
    if seed is None:
        print(f"seed {used}", file=sys.stderr)


def _read(file: Path, encoding: str | None) -> str:
    import unicodedata

    from ergode.files.text import read_text

    try:
        return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", read_text(file, encoding)).strip())
    except ValueError as error:
        raise ValueError(f"{file.name}: {error}") from None
