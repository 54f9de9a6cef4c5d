"""A GPU for the tests: the real one, and one simulated on the CPU.

The simulation stands in for NVIDIA's driver alone. It runs the very LLVM module that is compiled to PTX,
thread by thread on several host threads, in poisoned memory with guards at the ends.
"""

import ctypes
import enum
import functools
import importlib.util
import re
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ergode.engine.cpu.machine import MachineCode
from ergode.engine.cuda import assembly, driver

Status = enum.Enum("Status", "CUDA_SUCCESS CUDA_ERROR_NOT_READY CUDA_ERROR_OUT_OF_MEMORY")
OK = (Status.CUDA_SUCCESS,)
POISON, GUARD = 0xF5, 256

# MachineCode calls run(pointer, pointer, integer): here the words, the launch's shape and a block's number.
BLOCK = """
define void @run(ptr %words, ptr %shape, i64 %number) #0 {
entry:
  %block = trunc i64 %number to i32
  %blocks = load i32, ptr %shape
  %second = getelementptr i32, ptr %shape, i64 1
  %threads = load i32, ptr %second
  br label %each
each:
  %left = phi i32 [%threads, %entry], [%thread, %each]
  %thread = sub i32 %left, 1
  call void @thread(i32 %thread, i32 %block, i32 %threads, i32 %blocks, ptr PARAMETER %words)
  %more = icmp ne i32 %thread, 0
  br i1 %more, label %each, label %done
done:
  ret void
}
"""


def for_the_host(text):
    parameter = re.search(r"@run\(ptr (.*) %arguments\)", text)[1]
    text = text.replace(
        "ptx_kernel void @run(", "void @thread(i32 %tid, i32 %ctaid, i32 %ntid, i32 %nctaid, "
    )
    text = re.sub(r".*@llvm\.nvvm\.read\.ptx\.sreg.*\n", "", text)
    return text.replace("@__nv_", "@") + BLOCK.replace("PARAMETER", parameter)


class SimulatedDriver:
    CUstream_flags = types.SimpleNamespace(CU_STREAM_NON_BLOCKING=1)

    def __init__(self):
        self.memory, self.capacity, self.modules = {}, 2**32, []
        self.launches = self.downloaded = 0
        self._pool, self._running = ThreadPoolExecutor(3), []

    def cuInit(self, *_):
        return (*OK, 1)

    cuDeviceGet = cuDevicePrimaryCtxRetain = cuStreamCreate = cuCtxPushCurrent = cuCtxPopCurrent = cuInit

    def cuMemAlloc(self, size):
        if size > self.capacity:
            return Status.CUDA_ERROR_OUT_OF_MEMORY, None
        block = np.full(size + 2 * GUARD, POISON, np.uint8)
        self.memory[block.ctypes.data + GUARD] = block
        return *OK, block.ctypes.data + GUARD

    def cuMemFree(self, address):
        del self.memory[address]
        return OK

    def _copy(self, target, source, size, on_device):
        ends = ((start, start + len(block) - 2 * GUARD) for start, block in self.memory.items())
        assert any(start <= on_device and on_device + size <= stop for start, stop in ends)
        ctypes.memmove(target, source, size)
        return OK

    def cuMemcpyHtoDAsync(self, target, source, size, _stream):
        return self._copy(target, source, size, target)

    def cuMemcpyHtoD(self, target, source, size):
        assert not self._running
        return self._copy(target, source, size, target)

    def cuMemcpyDtoH(self, target, source, size):
        assert not self._running
        self.downloaded += size
        return self._copy(target, source, size, source)

    def cuModuleLoadData(self, image):
        self.modules.append(image.decode().removesuffix("\0"))
        return *OK, MachineCode(for_the_host(self.modules[-1]))

    def cuModuleGetFunction(self, module, _name):
        return *OK, module

    def cuLaunchKernel(self, code, blocks, _y, _z, threads, _ty, _tz, _shared, _stream, parameters, _extra):
        words, shape = ctypes.c_uint64.from_address(parameters).value, np.array([blocks, threads], np.int32)
        self.launches += 1
        self._running = [
            self._pool.submit(lambda block: code.run(words, shape.ctypes.data, block), block)
            for block in reversed(range(blocks))
        ]
        return OK

    def cuStreamQuery(self, _stream):
        return OK if all(each.done() for each in self._running) else (Status.CUDA_ERROR_NOT_READY,)

    def cuStreamSynchronize(self, stream):
        if stream == 0:
            while self._running:
                self._running.pop().result()
            for block in self.memory.values():
                assert (block[:GUARD] == POISON).all() and (block[-GUARD:] == POISON).all()
        return OK


def compiled_too(to_ptx, text):
    """Every module must also compile to PTX that lacks nothing. libdevice comes with the extra 'cuda'."""
    if "@__nv_" not in text or (
        importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.pathfinder")
    ):
        ptx = to_ptx(text)
        assert ".entry run(" in ptx and ".extern" not in ptx
    return text


@pytest.fixture(scope="session")
def _simulation():
    bindings = SimulatedDriver()
    return bindings, driver.Gpu(bindings)


@pytest.fixture
def simulated(_simulation, monkeypatch):
    """The simulated driver, put in place of the real one. Its `modules` are LLVM, not PTX."""
    bindings, gpu = _simulation
    monkeypatch.setattr(driver, "_opened", lambda: gpu)
    monkeypatch.setattr(assembly, "ptx", functools.partial(compiled_too, assembly.ptx))
    monkeypatch.setattr(driver, "_MOST_BLOCKS", 5)  # So that threads must loop over the work.
    bindings.launches = bindings.downloaded = 0
    return bindings


@pytest.fixture(params=["simulated", "real"])
def gpu(request):
    if request.param == "simulated":
        bindings = request.getfixturevalue("simulated")
        yield
        assert bindings.launches, "nothing ran on the GPU"
        return
    try:
        driver.gpu()
    except ValueError as error:
        pytest.skip(f"no GPU to test on: {str(error).partition('. ')[0]}")
    yield


@pytest.fixture(scope="package")
def client():
    """Two Dask workers in processes of their own, on loopback."""
    distributed = pytest.importorskip("distributed", reason="it needs the extra 'dask'")
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster, set_as_default=False) as connected,
    ):
        yield connected
