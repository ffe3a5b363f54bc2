"""A stand-in for cuda-bindings. All memory is numpy arrays, and their addresses are real."""

import ctypes
import threading
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from stand_ins.modules import new_module

SUCCESS = 0
ATTRIBUTES = ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")


class DeviceTensor(NamedTuple):
    address: int
    shape: tuple
    dtype: np.dtype

    def as_array(self):
        size = int(np.prod(self.shape)) * self.dtype.itemsize
        memory = (ctypes.c_char * size).from_address(self.address)
        return np.frombuffer(memory, self.dtype).reshape(self.shape)


class Cuda:
    """Queued work runs only when the stream is synchronized, and only a thread with a context may queue any."""

    def __init__(self):
        self.multiprocessors = 8
        self.live = {}  # The memory that has not been freed, by its address.
        self.pinned = set()  # The addresses in `live` that are on the host.
        self.allocations = 0
        self.uploaded_from = []
        self.launches = 0  # How often TensorRT has enqueued an engine's work, into a capture or not.
        self.replays = 0
        self._local = threading.local()
        self._queue = []
        self._captured = None  # During a capture, work goes into this list and not into the queue.
        driver = new_module(
            "cuda.bindings.driver",
            CUdevice_attribute=SimpleNamespace(
                **{f"CU_DEVICE_ATTRIBUTE_{name}": index for index, name in enumerate(ATTRIBUTES)}
            ),
            cuInit=lambda flags: (SUCCESS,),
            cuDeviceGet=lambda index: (SUCCESS, index),
            cuDeviceGetName=lambda length, device: (SUCCESS, b"Orin\0".ljust(length)),
            cuDeviceGetAttribute=lambda index, device: (SUCCESS, (8, 7, self.multiprocessors)[index]),
            cuDevicePrimaryCtxRetain=lambda device: (SUCCESS, 1),
            cuCtxPushCurrent=lambda context: self._add_contexts(1),
            cuCtxPopCurrent=lambda: self._add_contexts(-1),
            cuStreamCreate=lambda flags: (SUCCESS, 7),
            cuStreamDestroy=lambda stream: (SUCCESS,),
            cuStreamSynchronize=self._synchronize,
            cuMemAlloc=self._allocate,
            cuMemHostAlloc=self._allocate_pinned,
            cuMemFree=self._free,
            cuMemFreeHost=self._free,
            cuMemcpyHtoDAsync=self._upload,
            cuMemcpyDtoHAsync=lambda host, device, size, stream: self._copy(host, device, size, host),
            CUstreamCaptureMode=SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1),
            cuStreamBeginCapture=self._begin_capture,
            cuStreamEndCapture=self._end_capture,
            cuGraphInstantiate=lambda graph, _: (SUCCESS, graph),
            cuGraphDestroy=lambda _: (SUCCESS,),
            cuGraphExecDestroy=lambda _: (SUCCESS,),
            cuGraphLaunch=self._replay,
        )
        self.modules = {
            "cuda.bindings.driver": driver,
            **{name: new_module(name) for name in ("cuda", "cuda.bindings")},
        }

    def launch(self, stream, inputs, outputs, compute):
        """Queues `compute`, which maps arrays by name to arrays by name. `inputs` and `outputs` are `DeviceTensor`s."""

        def work():
            feeds = {name: tensor.as_array() for name, tensor in inputs.items()}
            for name, values in compute(feeds).items():
                outputs[name].as_array()[...] = values

        self.launches += 1
        self._enqueue(work)
        return True

    def _add_contexts(self, count):
        self._local.contexts = getattr(self._local, "contexts", 0) + count
        return (SUCCESS,)

    def _require_context(self):
        assert getattr(self._local, "contexts", 0) > 0, "No context is current."

    def _enqueue(self, work):
        self._require_context()
        destination = self._queue if self._captured is None else self._captured
        destination.append(work)

    def _synchronize(self, stream):
        assert self._captured is None, "A stream cannot be synchronized during a capture."
        while self._queue:
            work = self._queue.pop(0)
            work()
        return (SUCCESS,)

    def _allocate(self, size):
        self._require_context()
        self.allocations += 1
        memory = np.zeros(size, np.uint8)
        self.live[memory.ctypes.data] = memory
        return SUCCESS, memory.ctypes.data

    def _allocate_pinned(self, size, flags):
        status, address = self._allocate(size)
        self.pinned.add(address)
        return status, address

    def _free(self, address):
        self._require_context()
        self.pinned.discard(address)
        del self.live[address]
        return (SUCCESS,)

    def _upload(self, device, host, size, stream):
        self.uploaded_from.append(host)
        return self._copy(device, host, size, host)

    def _copy(self, destination, source, size, host):
        assert host in self.pinned, "A copy is asynchronous only from pinned memory."
        self._enqueue(lambda: np.copyto(self.live[destination][:size], self.live[source][:size]))
        return (SUCCESS,)

    def _begin_capture(self, stream, mode):
        self._captured = []
        return (SUCCESS,)

    def _end_capture(self, stream):
        graph = self._captured
        self._captured = None
        return SUCCESS, graph

    def _replay(self, graph, stream):
        self.replays += 1
        for work in graph:
            self._enqueue(work)
        return (SUCCESS,)
