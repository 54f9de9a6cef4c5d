"""Save results, with what is needed to repeat them, and load them again."""

import importlib
import os
from pathlib import Path
from typing import Any

from ergode.api.store import open_store
from ergode.files import stored

_FORMATS = {".nc": "netcdf", ".csv": "csv", ".json": "json"}


def _format(path: Path) -> Any:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"The name of a result's file must end in .nc, .csv or .json, unlike {path.name!r}.")
    return importlib.import_module(f"ergode.files.results_{_FORMATS[path.suffix.lower()]}")


def save(result: Any, path: str | os.PathLike[str], model: Any = None) -> None:
    """Write a result as netCDF (.nc), CSV or JSON, whole or not at all.

    The file holds the result's `attrs`, such as its seed, the version of Ergode and, if given, the `model` as
    the text of a model file. A `Fit` brings its own model. A CSV file is a plain table, and keeps all that in
    a second file beside it, such as paths.csv.json.
    """
    path = Path(path).expanduser()
    _format(path).write(stored.take_apart(result, model), path)


def load(path: str | os.PathLike[str]) -> Any:
    """The result that `save` wrote. The text of its model is in `attrs["model"]`.

    A folder is opened as the store of a `simulate` call, by any version of Ergode, finished or not.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        return open_store(path)
    return stored.put_together(_format(path).read(path))
