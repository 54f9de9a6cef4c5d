"""The model classes and top-level calls: they validate, delegate and label."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["diagnostics", "statistics"])
