"""The CUDA layer under an engine: a context, a stream, memory and a CUDA graph, through NVIDIA's cuda-bindings.

That package comes as a wheel for every JetPack, so a board needs no compiler.
"""

import ctypes
import importlib.util
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.optional import imported
from deploykit.core.record import Array

_INSTALL = "On a Jetson, run `sh install-jetson.sh`. Elsewhere, install the cuda-bindings of this CUDA's major version."
_CHECK_THE_GPU = "Close programs that hold GPU memory, and check the driver. In a container, add --runtime nvidia."
_LONGEST_NAME = 256
# This is CU_STREAM_NON_BLOCKING. Without it, work on the default stream, such as PyTorch's, would wait for this stream
# and fail during a capture.
_NON_BLOCKING = 1


def is_installed() -> bool:
    return importlib.util.find_spec("cuda") is not None and importlib.util.find_spec("cuda.bindings") is not None


def _checked(result: tuple[Any, ...]) -> Any:
    """Returns the value that a call of the driver gives after its status. It raises unless that status is 0."""
    status, *values = result
    if status:
        raise DeploykitError(f"CUDA failed: {status.name}.", _CHECK_THE_GPU)
    return values[0] if values else None


def _first_gpu() -> tuple[ModuleType, Any]:
    """Returns the module of the driver's API, and device 0."""
    driver = imported("cuda.bindings.driver", _INSTALL)
    try:
        _checked(driver.cuInit(0))
    except (RuntimeError, OSError) as error:  # The first call loads the driver's library.
        raise DeploykitError(f"CUDA's driver cannot be loaded: {error}", _CHECK_THE_GPU) from error
    return driver, _checked(driver.cuDeviceGet(0))


def gpu_name() -> str:
    """Returns a name that tells GPUs apart. Every Orin has the same name, so it also counts the multiprocessors."""
    driver, gpu = _first_gpu()

    def attribute(name: str) -> Any:
        member = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _checked(driver.cuDeviceGetAttribute(member, gpu))

    name = _checked(driver.cuDeviceGetName(_LONGEST_NAME, gpu)).partition(b"\0")[0].decode()
    capability = f"{attribute('COMPUTE_CAPABILITY_MAJOR')}.{attribute('COMPUTE_CAPABILITY_MINOR')}"
    return f"{name} (SM {capability}, {attribute('MULTIPROCESSOR_COUNT')} multiprocessors)"


class Context:
    """The primary context, which TensorRT and PyTorch use too. It lasts as long as the process."""

    def __init__(self) -> None:
        self.driver, gpu = _first_gpu()
        self._handle = _checked(self.driver.cuDevicePrimaryCtxRetain(gpu))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current in the calling thread, for the length of the block."""
        _checked(self.driver.cuCtxPushCurrent(self._handle))
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()


class PinnedMemory:
    """Hands out arrays in page-locked memory, which the GPU reads with no copy on the CPU.

    An array's memory is used again only once nothing refers to it, so its owner may keep it for as long as it likes.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._in_use: set[int] = set()  # The addresses of the arrays that are alive.
        self._spare: dict[int, list[int]] = defaultdict(list)  # The other addresses, by their size in bytes.
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._in_use)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        count = math.prod(shape)
        size = max(count, 1) * np.dtype(dtype).itemsize
        try:
            address = self._spare[size].pop()
        except IndexError:
            with self._context.current():
                address = int(_checked(self._context.driver.cuMemHostAlloc(size, 0)))
        self._in_use.add(address)
        memory = (ctypes.c_char * size).from_address(address)
        # At exit, a thread may still be writing to it.
        weakref.finalize(memory, self._take_back, address, size).atexit = False
        return np.frombuffer(memory, dtype, count).reshape(shape)

    def holds(self, values: Array) -> bool:
        """Returns whether the array is one of these, or a view of its start."""
        return values.flags.c_contiguous and values.ctypes.data in self._in_use

    def _take_back(self, address: int, size: int) -> None:
        self._in_use.remove(address)
        self._spare[size].append(address)
        if self._is_closed:
            self.close()

    def close(self) -> None:
        """Frees the spare memory now, and that of each living array when it is dropped."""
        self._is_closed = True
        with self._context.current():
            for addresses in list(self._spare.values()):
                while addresses:
                    self._context.driver.cuMemFreeHost(addresses.pop())


class Stream:
    """A stream with its memory on the GPU. Call its methods while the context is current."""

    def __init__(self, context: Context) -> None:
        self._driver = context.driver
        self._allocations: list[int] = []
        self._graph: Any = None
        self.handle = int(_checked(self._driver.cuStreamCreate(_NON_BLOCKING)))

    def allocate(self, size: int) -> int:
        """Returns the address of this many new bytes on the GPU, which `close` frees."""
        self._allocations.append(int(_checked(self._driver.cuMemAlloc(max(size, 1)))))
        return self._allocations[-1]

    def upload(self, values: Array, address: int) -> None:
        _checked(self._driver.cuMemcpyHtoDAsync(address, values.ctypes.data, values.nbytes, self.handle))

    def download(self, address: int, values: Array) -> None:
        _checked(self._driver.cuMemcpyDtoHAsync(values.ctypes.data, address, values.nbytes, self.handle))

    def synchronize(self) -> None:
        _checked(self._driver.cuStreamSynchronize(self.handle))

    def capture(self, enqueue: Callable[[], None]) -> None:
        """Records the work for `replay`, without running it. Work that cannot be recorded leaves no graph."""
        api = self._driver
        self.drop_graph()
        # The capture is local to this thread, so that the CUDA calls of other threads do not spoil it.
        (status,) = api.cuStreamBeginCapture(self.handle, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        if status:
            return
        try:
            enqueue()
            is_complete = True
        except DeploykitError:
            is_complete = False
        finally:
            status, recorded = api.cuStreamEndCapture(self.handle)
        if status:
            return
        if is_complete:
            status, executable = api.cuGraphInstantiate(recorded, 0)
            if not status:
                self._graph = executable
        api.cuGraphDestroy(recorded)

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    def replay(self) -> None:
        """Launches the graph that `capture` recorded."""
        _checked(self._driver.cuGraphLaunch(self._graph, self.handle))

    def drop_graph(self) -> None:
        if self._graph is not None:
            self._driver.cuGraphExecDestroy(self._graph)
            self._graph = None

    def close(self) -> None:
        self.drop_graph()
        while self._allocations:
            self._driver.cuMemFree(self._allocations.pop())
        self._driver.cuStreamDestroy(self.handle)
