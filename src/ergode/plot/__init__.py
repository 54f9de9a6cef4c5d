"""Figures. The package itself can be called, so `eg.plot(result)` works however it was first imported."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ergode.plot.choice import plot


class _CallableModule(ModuleType):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__wrapped__(*arguments, **options)


if not TYPE_CHECKING:  # Type checkers see the function. `help` and `inspect` follow `__wrapped__` to it.
    __wrapped__, __doc__ = plot, plot.__doc__
    plot = sys.modules[__name__]
    plot.__class__ = _CallableModule
