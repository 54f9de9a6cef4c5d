"""Copy a user's function, and its helpers, with other values for the names that it captures.

The copy keeps the values that those names had, so a model never changes behind its user's back.
"""

import builtins
import contextlib
import copy
import dis
import enum
import functools
import os
import random
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from ergode.errors import ModelError

_LIBRARIES = frozenset({"ergode", "numba", "numpy", "pandas", "scipy", "xarray", *sys.stdlib_module_names})
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# These start from fresh entropy or keep a hidden state, so no generator in sight shows their use.
_RANDOM_NAMES = frozenset({"default_rng", "RandomState", "SystemRandom", "urandom"})
_RANDOM_MAKERS = (np.random, random, np.random.default_rng, os.urandom, random.SystemRandom, *GENERATORS)

_PLAIN = (float, int, str, np.generic)
_DEEPEST_COPY = 4

RANDOM_REMEDY = (
    "Return a distribution such as eg.Normal(0, 1), or use one in arithmetic, and Ergode draws it."
)
OWN_RANDOMNESS = f"it draws random numbers of its own. {RANDOM_REMEDY}"


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=1024)
def _steps(code: types.CodeType) -> list[dis.Instruction]:
    """Those that load a name or handle an exception, in the code and the functions defined in it."""
    steps = (step for each in _codes(code) for step in dis.get_instructions(each))
    return [step for step in steps if step.opcode in dis.hasname or "_EXC" in step.opname]


def global_names(code: types.CodeType) -> set[str]:
    return {step.argval for step in _steps(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def catches_exceptions(code: types.CodeType) -> bool:
    """Whether the code has an `except` or `finally` clause, as opposed to only `with` blocks."""
    names = [step.opname for step in _steps(code)]
    return names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")


def _mentions_randomness(code: types.CodeType) -> bool:
    return any(
        (step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and step.argval in _RANDOM_NAMES)
        or (step.opname.startswith("IMPORT_") and step.argval in ("random", "numpy.random"))
        for step in _steps(code)
    )


def _calls_sample(code: types.CodeType) -> bool:
    return any(
        step.argval == "sample" and (step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr)
        for step in _steps(code)
    )


def is_library(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _LIBRARIES


def _is_of_scipy(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    name = value.__name__ if is_module else (value if isinstance(value, type) else type(value)).__module__
    return name == "scipy" or name.startswith("scipy.stats")


def refuse_randomness(value: Any) -> None:
    """A generator of the user's own would be frozen by tracing, and would ignore the seed."""
    if id(value) in map(id, _RANDOM_MAKERS) or isinstance(getattr(value, "__self__", value), GENERATORS):
        raise ModelError(OWN_RANDOMNESS)


def is_users_object(value: Any) -> bool:
    """Whether this is a plain holder of attributes, as opposed to a library's object or a resource."""
    kind = type(value)
    if kind is types.SimpleNamespace:
        return True
    if is_library(kind.__module__) or isinstance(value, type | enum.Enum) or hasattr(kind, "__del__"):
        return False
    place = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return hasattr(value, "__dict__") and "-packages" not in place


class Cloner:
    """Subclasses say what stands in for captured values, and how a copied function is finished."""

    def __init__(self) -> None:
        self._copies: dict[types.FunctionType, Any] = {}
        # By identity. The original is kept too, so that no other value can take its place.
        self._objects: dict[int, tuple[Any, Any]] = {}
        self._depth = 0

    def replace(self, value: Any) -> Any:
        return value

    def finish(self, function: types.FunctionType) -> Any:
        return function

    def held(self, value: Any) -> Any:
        """What stands in for a part of a captured object, which the function may never use."""
        return self.replace(value)

    def attributes_of(self, original: Any, copy: Any) -> dict[str, Any]:
        return vars(original)

    def copy_of(self, original: Any) -> Any:
        """An array, a container or one of the user's objects, with stand-ins for what it holds."""
        if id(original) in self._objects or self._depth == _DEEPEST_COPY:
            return self._objects.get(id(original), (None, original))[1]
        try:
            made = copy.copy(original)
        except Exception:  # The class may refuse in any way.
            return original
        self._objects[id(original)] = original, made
        self._depth += 1
        if type(original) is list:
            made[:] = [each if isinstance(each, _PLAIN) else self.held(each) for each in original]
        elif type(original) is dict:
            made.clear()
            made.update({self.held(key): self.held(each) for key, each in original.items()})
        elif is_users_object(original) and made is not original:
            vars(made).update(
                {name: self.held(each) for name, each in self.attributes_of(original, made).items()}
            )
        self._depth -= 1
        return made

    def clone(self, value: Any) -> Any:
        refuse_randomness(value)
        if isinstance(value, functools.partial):
            keywords = {name: self.clone(each) for name, each in value.keywords.items()}
            return functools.partial(self.clone(value.func), *map(self.clone, value.args), **keywords)
        if isinstance(value, types.MethodType) and not is_library(value.__module__):
            is_copy = any(made is value.__self__ for _, made in self._objects.values())
            return types.MethodType(
                self.clone(value.__func__), value.__self__ if is_copy else self.held(value.__self__)
            )
        if isinstance(value, types.FunctionType) and not is_library(value.__globals__.get("__name__")):
            return self._copies.get(value) or self._copy(value)
        return self.replace(value)

    def _copy(self, original: types.FunctionType) -> Any:
        if _mentions_randomness(original.__code__):
            raise ModelError(OWN_RANDOMNESS)
        namespace = {"__builtins__": builtins, "__name__": original.__globals__.get("__name__")}
        cells = tuple(types.CellType() for _ in original.__closure__ or ())
        made = types.FunctionType(original.__code__, namespace, original.__name__, None, cells)
        self._copies[original] = finished = self.finish(made)  # Before the helpers, which may call it.
        if original.__defaults__:
            made.__defaults__ = tuple(map(self.clone, original.__defaults__))
        made.__kwdefaults__ = original.__kwdefaults__
        if hasattr(original, "__wrapped__"):
            made.__wrapped__ = original.__wrapped__  # type: ignore[attr-defined]
        for name in global_names(original.__code__):
            if name in original.__globals__ or hasattr(builtins, name):
                namespace[name] = self.clone(original.__globals__.get(name, getattr(builtins, name, None)))
        if _calls_sample(original.__code__) and any(map(_is_of_scipy, namespace.values())):
            raise ModelError(OWN_RANDOMNESS)  # SciPy's newer distributions start from fresh entropy.
        for cell, captured in zip(cells, original.__closure__ or (), strict=True):
            contents = []
            with contextlib.suppress(ValueError):  # A name that has not been assigned yet.
                contents.append(captured.cell_contents)
            for value in contents:
                cell.cell_contents = self.clone(value)
        return finished


class Snapshot(Cloner):
    """Copies of functions as they behave now, whatever later happens to the values that they capture."""

    def __init__(self) -> None:
        super().__init__()
        self._taken: dict[int, tuple[Any, Any]] = {}

    def replace(self, value: Any) -> Any:
        kind = type(value)
        if kind in (tuple, set, frozenset):
            return kind(each if isinstance(each, _PLAIN) else self.held(each) for each in value)
        is_table = kind.__name__ in ("Series", "DataFrame") and kind.__module__.startswith("pandas")
        is_data = kind in (np.ndarray, list, dict) or is_table or is_users_object(value)
        return self.copy_of(value) if is_data else value

    def of(self, function: Any, is_faithful: Callable[[Any], bool]) -> Any:
        """The copy, or the function itself if copying alters it, as it may one that tests identity."""
        if id(function) not in self._taken:
            made = self.clone(function)
            self._taken[id(function)] = function, made if is_faithful(made) else function
        return self._taken[id(function)][1]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Meanwhile a function that was copied before keeps that copy, and functions share their arrays."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)


_in_use: ContextVar[Snapshot | None] = ContextVar("snapshot", default=None)


def current_snapshot() -> Snapshot:
    return _in_use.get() or Snapshot()
