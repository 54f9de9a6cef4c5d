"""The first visible GPU, through NVIDIA's bindings of its driver: memory, copies and launches."""

import contextlib
import functools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

_THREADS_PER_BLOCK = 128
# More than any GPU runs at once. Threads loop over the work beyond that.
_MOST_BLOCKS = 4096
# Allocating takes longer than a short kernel, so blocks up to this size are kept for the next launch.
_LARGEST_KEPT_BYTES = 2**25
_SPARE_BYTES = 256
_SECONDS_OF_SPINNING, _SECONDS_OF_SLEEP = 0.02, 0.001
_DEFAULT_STREAM = 0


@dataclass(frozen=True)
class DeviceArray:
    """A contiguous array in the GPU's memory, valid until the session that made it ends."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, _ = rows.indices(self.shape[0])
        skipped = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, address=self.address + skipped, shape=(stop - start, *self.shape[1:]))


class Gpu:
    """All methods but `session` must be called inside a session."""

    def __init__(self, bindings: Any) -> None:
        self._bindings, self._lock = bindings, threading.RLock()
        self._idle: dict[int, list[int]] = defaultdict(list)
        self._taken: list[tuple[int, int]] = []
        self._call("cuInit", 0)
        self._context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", 0))
        with self.session():
            # Copies on such a stream do not wait for the running kernel, so they can tell it to stop.
            self._side_stream = self._call("cuStreamCreate", bindings.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._bindings, name)(*arguments)
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise ValueError("The GPU has run out of memory. Free some, or ask for fewer times.")
        if status.name != "CUDA_SUCCESS":
            raise RuntimeError(f"NVIDIA's driver answered {name} with {status.name}.")
        return results[0] if results else None

    @contextlib.contextmanager
    def session(self) -> Iterator["Gpu"]:
        """Have the GPU alone, on this thread. Arrays made inside are released at the end. Sessions nest."""
        with self._lock:
            self._call("cuCtxPushCurrent", self._context)
            earlier = len(self._taken)
            try:
                yield self
            finally:
                # Failures are not checked here, since they would hide the error that caused them.
                while len(self._taken) > earlier:
                    address, size = self._taken.pop()
                    if size > _LARGEST_KEPT_BYTES:
                        self._bindings.cuMemFree(address)
                    else:
                        self._idle[size].append(address)
                self._bindings.cuCtxPopCurrent()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        array = DeviceArray(0, shape, np.dtype(dtype))
        # With room to spare, since a lane that sits out reads an entry even of an empty array.
        size = array.nbytes + _SPARE_BYTES
        if size <= _LARGEST_KEPT_BYTES:
            size = 1 << (size - 1).bit_length()
        address = self._idle[size].pop() if self._idle.get(size) else int(self._call("cuMemAlloc", size))
        self._taken.append((address, size))
        return replace(array, address=address)

    def upload(self, values: np.ndarray) -> DeviceArray:
        array = self.empty(values.shape, values.dtype)
        if array.nbytes:
            self._call("cuMemcpyHtoD", array.address, _address(values), array.nbytes)
        return array

    def download(self, array: DeviceArray, into: np.ndarray | None = None) -> np.ndarray:
        values = np.empty(array.shape, array.dtype) if into is None else into
        if array.nbytes:
            self._call("cuMemcpyDtoH", _address(values), array.address, array.nbytes)
        return values

    def load(self, ptx: str) -> Any:
        """The kernel `run` of this module."""
        module = self._call("cuModuleLoadData", ptx.encode() + b"\0")
        return self._call("cuModuleGetFunction", module, b"run")

    def run(self, function: Any, words: np.ndarray, threads: int, cancel: np.ndarray, stop: int) -> None:
        """Launch with `words` as the one parameter, and wait. To give up, write 1 to the address `stop`."""
        blocks = min(max(-(-threads // _THREADS_PER_BLOCK), 1), _MOST_BLOCKS)
        parameters = np.array([_address(words)], np.uint64)
        grid, block = (blocks, 1, 1), (_THREADS_PER_BLOCK, 1, 1)
        try:
            self._call("cuLaunchKernel", function, *grid, *block, 0, _DEFAULT_STREAM, _address(parameters), 0)
            self._wait(cancel)
        except (CancelledError, KeyboardInterrupt):
            self._stop(stop)
            raise
        finally:
            self._call("cuStreamSynchronize", _DEFAULT_STREAM)

    def _is_busy(self) -> bool:
        return self._bindings.cuStreamQuery(_DEFAULT_STREAM)[0].name == "CUDA_ERROR_NOT_READY"

    def _wait(self, cancel: np.ndarray) -> None:
        patience = time.perf_counter() + _SECONDS_OF_SPINNING
        while self._is_busy():
            if cancel[0]:
                raise CancelledError
            time.sleep(0 if time.perf_counter() < patience else _SECONDS_OF_SLEEP)

    def _stop(self, address: int) -> None:
        one = np.ones(1, np.int64)
        while self._is_busy():  # Again and again, since one copy could overtake that which clears the word.
            self._call("cuMemcpyHtoDAsync", address, _address(one), one.nbytes, self._side_stream)
            self._call("cuStreamSynchronize", self._side_stream)
            time.sleep(_SECONDS_OF_SLEEP)


def _address(values: np.ndarray) -> int:
    if not values.flags.c_contiguous:
        raise TypeError("Only contiguous arrays can be copied to or from a GPU.")
    return values.ctypes.data


_opening = threading.Lock()


def gpu() -> Gpu:
    """The GPU, or a ValueError that says why there is none."""
    with _opening:
        return _opened()


@functools.cache
def _opened() -> Gpu:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise ValueError("device='cuda' needs the extra 'cuda': pip install 'ergode[cuda]'.") from None
    try:
        return Gpu(driver)
    except (RuntimeError, OSError) as error:  # The bindings raise these if there is no driver to load.
        cause = str(error).splitlines()[0]
        raise ValueError(
            f"device='cuda' needs an NVIDIA GPU and its driver, and found none. Use device='cpu'. ({cause})"
        ) from None
