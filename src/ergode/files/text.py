"""The text of a file. Kept apart from tables, whose libraries are slow to import."""

import re
import sys
from pathlib import Path

import chardet

from ergode.engine.runner import require_memory
from ergode.errors import warn

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Further code pages of one byte a letter are too alike: with cp1251 allowed, one short Western table in 20 is
# taken for Russian, and with cp1250 one in five for Polish or Czech.
_ENCODINGS = (*_UNICODE, "cp1252", "cp932", "gb18030", "cp949")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_REMEDY = "Save it as UTF-8, or name its code page with encoding=, such as cp1250, cp1251, cp932 or gbk."


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file, which may be compressed, or of standard input for "-"."""
    data = _read_bytes(path)
    require_memory(5 * len(data), "Split the file, or save it as Parquet.")
    name = (
        encoding
        or chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)[
            "encoding"
        ]
    )
    try:
        text = data.decode(name or "utf-8").removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"It cannot be read as text: {error}. {_REMEDY}") from None
    if (
        not encoding
        and name not in _UNICODE
        and (word := re.search(r"[^\0-@]{0,20}[^\0-~][^\0-@]{0,20}", text))
    ):
        guess = f"{path.name} is not in Unicode, and was read as {name}, which gives {word[0]!r}"
        warn(f"{guess}. If that is wrong, name its code page with encoding=.", UnicodeWarning)
    return text


def _read_bytes(path: Path) -> bytes:
    data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    if (codec := _COMPRESSIONS.get(path.suffix.lower())) is None:
        return data
    import pyarrow as pa

    try:
        return pa.input_stream(pa.py_buffer(data), compression=codec).read()
    except OSError:
        raise ValueError(f"It is damaged, or is not compressed by {codec}.") from None
