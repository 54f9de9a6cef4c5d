"""Keep machine code between processes, in the folder that ERGODE_CACHE_DIR names."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable
from pathlib import Path

# Each recipe has one place among a fixed number, so the folder is bounded and never needs clearing.
_PLACES, _MOST_BYTES = 1024, 1 << 18
_SEAL_BYTES = hashlib.sha256().digest_size


def saved_or_made(recipe: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, which must follow from `recipe` alone. Any fault on disk costs only that call."""
    if (folder := _private_folder()) is None:
        return make()
    key = hashlib.sha256(recipe.encode()).digest()
    path = folder / f"{int.from_bytes(key) % _PLACES}.kernel"
    with contextlib.suppress(OSError):
        saved = path.read_bytes()
        if saved == _sealed(key, code := saved[_SEAL_BYTES:]):
            return code
    if len(code := make()) <= _MOST_BYTES:
        with contextlib.suppress(OSError):  # A write that is cut short, or meets another, breaks the seal.
            path.write_bytes(_sealed(key, code))
    return code


def _sealed(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest() + code


def _private_folder() -> Path | None:
    """None if another user could write there, and so choose the code that this process runs."""
    if not (name := os.environ.get("ERGODE_CACHE_DIR")):
        return None
    try:
        (folder := Path(name).expanduser()).mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # The second says that there is no home folder.
        return None
    if not hasattr(os, "geteuid"):  # On Windows, a user's own folders are private already.
        return folder
    is_shared = status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return None if is_shared else folder
