"""The text of a file. Kept apart from tables, whose libraries are slow to import."""

import codecs
import sys
from pathlib import Path

from ergode.engine.runner import require_memory
from ergode.errors import warn

# With more allowed, a few accents in a table of numbers are often taken for Thai, Chinese or Cyrillic.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_REMEDY = "Save it as UTF-8, or name its code page with encoding=, such as cp1250, cp1251, cp932 or gbk."


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file, which may be compressed, or of standard input for "-"."""
    return _decoded(_read_bytes(path), path, encoding)[0]


def read_utf8(path: Path, encoding: str | None = None) -> bytes:
    """The same text as UTF-8, which most files are already."""
    text, name = _decoded(data := _read_bytes(path), path, encoding)
    return data.removeprefix(codecs.BOM_UTF8) if name in ("ascii", "utf-8") else text.encode()


def _decoded(data: bytes, path: Path, encoding: str | None) -> tuple[str, str | None]:
    require_memory(5 * len(data), "Split the file, or save it as Parquet.")
    name = encoding or _encoding_of(data)
    try:
        text = data.decode(name or "utf-8").removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"It cannot be read as text: {error}. {_REMEDY}") from None
    if name == "cp1252" and not encoding and not text.isascii():
        doubt = f"{path.name} is not in Unicode, and was read as Western European (cp1252)"
        warn(f"{doubt}. If its letters come out wrong, name its code page with encoding=.", UnicodeWarning)
    return text, name


def _encoding_of(data: bytes) -> str | None:
    import chardet  # Slow to import, and slower still in its first call.

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"]


def _read_bytes(path: Path) -> bytes:
    data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    if (codec := _COMPRESSIONS.get(path.suffix.lower())) is None:
        return data
    import pyarrow as pa

    try:
        return pa.input_stream(pa.py_buffer(data), compression=codec).read()
    except OSError:
        raise ValueError(f"It is damaged, or is not compressed by {codec}.") from None
