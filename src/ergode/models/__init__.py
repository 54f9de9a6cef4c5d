"""A catalogue of classical processes. Each function returns an ordinary model."""

import importlib
import pkgutil
from typing import Any

# Each module lists its own models in `__all__`.
CATALOGUE: dict[str, Any] = {
    name: getattr(module, name)
    for module in (
        importlib.import_module(each.name) for each in pkgutil.iter_modules(__path__, f"{__name__}.")
    )
    for name in getattr(module, "__all__", ())
}
globals().update(CATALOGUE)
