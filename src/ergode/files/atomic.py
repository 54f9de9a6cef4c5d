"""Write a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot write {path}: it exists, and is not an ordinary file.")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise ValueError(f"Cannot write {path}: it or its folder is read-only.")


def flush(path: Path) -> None:
    """Some disks report only now that they are full."""
    with path.open("r+b") as written:
        os.fsync(written.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path beside `path`, which takes its place if the block ends well."""
    check_destination(path)
    target = path.resolve()  # A link stays a link.
    temporary = target.with_name(f".ergode-{secrets.token_hex(8)}{path.suffix}")
    try:
        yield temporary
        flush(temporary)
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from None  # Not the temporary name.
    finally:
        temporary.unlink(missing_ok=True)
