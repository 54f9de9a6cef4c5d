"""Launch a kernel's program on the GPU."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ergode.engine.cancellation import cancel_flag
from ergode.engine.cpu.function import FIRST_ARGUMENT
from ergode.engine.cuda import assembly, driver
from ergode.engine.cuda.translation import FAULT_SITE, REPORT, STOP, Translation, require_traced, translate
from ergode.engine.expression import DTYPES, Kind
from ergode.engine.kernel import Fault, Kernel
from ergode.engine.program import Program


@functools.cache  # The driver holds a module for good, so forgetting one would free little.
def _compile(program: Program, gpu: driver.Gpu) -> tuple[Translation, Any]:
    translation = translate(program)
    return translation, gpu.load(assembly.ptx(translation.text))


class GpuKernel(Kernel):
    """A kernel whose work is shared by `across` or `claim`, with a thread for each lane.

    NumPy arrays are copied to the GPU, and back if the kernel writes to them. A `DeviceArray` stays there.
    """

    def __init__(self, program: Program) -> None:
        require_traced(program)
        self.__setstate__({"program": program})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._loaded: dict[driver.Gpu, tuple[Translation, Any]] = {}

    def launch(self, arguments: Mapping[str, Any], count: int, width: int | None = None) -> None:
        with driver.gpu().session() as gpu:
            if gpu not in self._loaded:
                self._loaded[gpu] = _compile(self.program, gpu)
            translation, function = self._loaded[gpu]
            status = np.zeros(
                REPORT + max((site.values for site in translation.sites.values()), default=0), "i8"
            )
            shared = gpu.upload(status)
            words, copies = _pack(gpu, translation, arguments)
            words[0] = shared.address
            gpu.run(function, words, count, cancel_flag(), shared[STOP:].address)
            if site := translation.sites.get(gpu.download(shared, status)[FAULT_SITE]):
                raise Fault(site.reason, status[REPORT : REPORT + site.values].view(float))
            for name in translation.written & copies.keys():
                gpu.download(copies[name], arguments[name])


def _pack(
    gpu: driver.Gpu, translation: Translation, arguments: Mapping[str, Any]
) -> tuple[np.ndarray, dict[str, driver.DeviceArray]]:
    words, copies = np.zeros(FIRST_ARGUMENT + len(translation.arguments), np.int64), {}
    for position, (name, description) in enumerate(translation.arguments, start=FIRST_ARGUMENT):
        value = arguments[name]
        if isinstance(description, Kind):
            words.view(DTYPES[description])[position] = value
            continue
        if value.dtype != description:
            raise TypeError(f"The buffer {name!r} must be an array of {description}.")
        if isinstance(value, np.ndarray):
            value = copies[name] = gpu.upload(value)
        words[position] = value.address
    return words, copies
