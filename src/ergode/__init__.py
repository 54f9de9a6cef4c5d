"""Markov processes and Monte Carlo: describe a process once, then ask it anything."""

import lazy_loader

# Names load on first use, from the list in __init__.pyi, so that the command line starts at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

__version__ = "0.5.0"
