"""Numba compilation for scalar algorithms (eliminations, trees, graphs), and their random streams."""

import contextlib
import functools
import hashlib
import pickle
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import caching
from numba.core.runtime import rtsys
from numba.extending import register_jitable

import ergode
from ergode.engine import generator
from ergode.engine.generator import State
from ergode.engine.interrupts import generating_code

Function = TypeVar("Function", bound=Callable[..., Any])

for _function in (generator.rotate, generator.advance, generator.scramble, generator.first_state):
    register_jitable(_function)


def _files_behind(function: types.FunctionType) -> set[str]:
    """The source files of a function, and of all in its package that it calls, directly or not."""
    package = function.__module__.partition(".")[0] + "."
    found: set[types.FunctionType] = set()
    waiting: list[Any] = [function]
    while waiting:
        each = waiting.pop()
        each = getattr(each, "py_func", None) or getattr(each, "_defn", each)  # Compiled, or an intrinsic.
        if isinstance(each, types.FunctionType) and each not in found:
            found.add(each)
            names = each.__code__.co_names
            named = [each.__globals__.get(name) for name in names]
            modules = (vars(value) for value in named if isinstance(value, types.ModuleType))
            named += [module.get(name) for module in modules for name in names]
            waiting += [value for value in named if str(getattr(value, "__module__", "")).startswith(package)]
    return {each.__code__.co_filename for each in found}


@functools.cache
def _digest_of(filename: str) -> bytes:
    return hashlib.sha256(Path(filename).read_bytes()).digest()


class _SealedFiles(caching.IndexDataCacheFile):
    """One file for each signature, with a seal over its contents and the source that it was compiled from.

    Numba's own files fail on damage and miss edits in a callee's file. Through their shared index, two
    processes that save at once can also give each other the code for the wrong types.
    """

    def __init__(self, function: Any, folder: str, name: str) -> None:
        super().__init__(folder, name, None)
        self._function = function

    def _path(self, key: Any) -> str:
        return self._data_path(self._data_name(int(hashlib.sha256(repr(key).encode()).hexdigest()[:12], 16)))

    def _seal(self, contents: bytes) -> bytes:
        sources = sorted(map(_digest_of, _files_behind(self._function)))
        versions = f"{ergode.__version__} {numba.__version__} {np.__version__}".encode()
        return hashlib.sha256(b"".join([versions, *sources, contents])).digest()

    def save(self, key: Any, data: Any) -> None:
        contents = self._dump((key, data))
        with self._open_for_write(self._path(key)) as file:
            file.write(self._seal(contents) + contents)

    def load(self, key: Any) -> Any:
        whole = Path(self._path(key)).read_bytes()
        if whole[:32] != self._seal(whole[32:]):
            return None
        saved_key, data = pickle.loads(whole[32:])
        return data if saved_key == key else None


class _Cache(caching.FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        _digest_of(function.__code__.co_filename)  # Now, while the file is surely what was imported.
        self._cache_file = _SealedFiles(function, self.cache_path, self._impl.filename_base)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # This is all that saved code needs. Numba would also import all that it compiles with.
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def _guard_against_spurious_io_errors(self) -> Any:
        return contextlib.suppress(OSError)  # A missing file or a full disk costs only a compilation.


def native_with(**options: Any) -> Callable[[Function], Function]:
    """`native`, with further Numba options such as `inline` or `fastmath`."""
    options = {"nogil": True, "error_model": "numpy", **options}

    def compile_lazily(function: Function) -> Function:
        compiled: Any = numba.njit(**options)(function)
        compiled.compile = generating_code()(compiled.compile)
        with contextlib.suppress(RuntimeError, OSError):  # There is no folder to write to, or no source file.
            compiled._cache = _Cache(function)
        return compiled

    return compile_lazily


def native(function: Function) -> Function:
    """Compile on first use, release the GIL and cache on disk.

    Only for Ergode's own functions: the cache does not notice a change in captured values.
    """
    return native_with()(function)


@native
def open_stream(key: np.ndarray, index: int) -> State:
    """The same stream that lanes derive from this key and index."""
    return generator.first_state((key[0], key[1], key[2], key[3]), np.uint64(index))


@native
def next_uniform(state: State) -> tuple[float, State]:
    """A uniform number strictly between 0 and 1."""
    bits, state = generator.advance(state)
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52, state
