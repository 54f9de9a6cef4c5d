"""`ergode text`."""

import re
import sys
from pathlib import Path

import click

import ergode
from ergode.cli import common, printing


@click.command()
@click.argument("files", metavar="FILE...", type=Path, nargs=-1, required=True)
@common.count("--length", default=100, help="How many words or characters to write.")
@common.positive("--order", default=2, help="How many of them the next depends on.")
@common.flag("--characters", help="Go by characters, not words.")
@click.option("--prompt", default="", help="The beginning, to be continued.")
@common.encoding
@common.seed
@common.as_json
def text(
    files: tuple[Path, ...],
    length: int,
    order: int,
    characters: bool,
    prompt: str,
    encoding: str | None,
    rng: int | None,
    as_json: bool,
) -> None:
    """Write text in the manner of other text."""
    from ergode.engine.generator import resolve_seed

    model = ergode.TextModel(
        [_read(file, encoding) for file in files], order, "character" if characters else "word"
    )
    used = resolve_seed(rng)
    written = model.generate(length, prompt, used)
    if as_json:
        printing.print_json({"text": written, "order": order, "unit": model.unit, "seed": used})
        return
    print(re.sub(r"[^\n\t]+", lambda match: printing.printable(match[0]), written))
    if rng is None:
        print(f"seed {used}", file=sys.stderr)


def _read(file: Path, encoding: str | None) -> str:
    import unicodedata

    from ergode.files.text import read_text

    try:
        return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", read_text(file, encoding)).strip())
    except ValueError as error:
        raise ValueError(f"{file.name}: {error}") from None
