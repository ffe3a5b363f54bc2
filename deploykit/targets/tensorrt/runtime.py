"""Runs an engine. Buffers are allocated once, and from the second call at a shape, a CUDA graph does the work."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.core.runtime import LayerTime, Runtime
from deploykit.targets.device import CannotRunError
from deploykit.targets.tensorrt import cuda
from deploykit.targets.tensorrt.engine import LoadedEngine, Shape
from deploykit.targets.tensorrt.log import listening

# A caller that keeps more inputs alive than this gets ordinary memory, since pinned memory cannot be swapped out. It is
# set by judgement, and covers a few threads that each read some frames ahead.
_MOST_PINNED_INPUTS = 16


class EngineRuntime(Runtime):
    """Runs an engine on the GPU. Threads take turns on one execution context, since a Jetson has little memory."""

    product = "TensorRT"

    def __init__(self, trt: ModuleType, content: bytes, dla: int | None = None) -> None:
        self._execution = _Execution(trt, content, dla)
        self.engine = self._execution.engine
        self.name = f"{self.engine.product_version}, {cuda.gpu_name()}"
        # A finalizer also runs at exit, while CUDA is still there.
        self._finalizer = weakref.finalize(self, self._execution.close)

    def __call__(self, feeds: Tensors, /) -> Tensors:
        return self._execution.run(feeds)

    def empty_input(self, shape: tuple[int, ...], dtype: Any) -> Array:
        pinned = self._execution.pinned_inputs
        return pinned.empty(shape, dtype) if len(pinned) < _MOST_PINNED_INPUTS else np.empty(shape, dtype)

    def layer_times(self, feeds: Tensors, runs: int) -> list[LayerTime]:
        layers = {layer.name: layer for layer in self.engine.layers()}
        times = []
        for name, milliseconds in self._execution.profile(feeds, runs).items():
            layer = layers.get(name)
            is_reformat = layer is not None and layer.is_reformat
            times.append(LayerTime(layer.nodes if layer else (name,), milliseconds, is_reformat))
        return times

    def close(self) -> None:
        self._finalizer()


class _Buffer(NamedTuple):
    """The memory for an input or an output, at its largest shape."""

    host: Array  # It is flat, and pinned.
    device: int

    def view(self, shape: Shape) -> Array:
        return self.host[: math.prod(shape)].reshape(shape)


class _Execution:
    """Holds the GPU's resources. It is apart from `EngineRuntime`, since a finalizer must not refer to its owner."""

    def __init__(self, trt: ModuleType, content: bytes, dla: int | None) -> None:
        self._trt = trt
        self._lock = threading.Lock()
        self._cuda = cuda.Context()
        self._pinned_buffers = cuda.PinnedMemory(self._cuda)
        self.pinned_inputs = cuda.PinnedMemory(self._cuda)
        self._can_capture = dla is None  # A CUDA graph cannot hold the DLA's work: NVIDIA/TensorRT#3524.
        self._shapes: dict[str, Shape] = {}  # The current shape of each input and output.
        self._runs_at_these_shapes = 0
        with self._cuda.current():
            self._stream = cuda.Stream(self._cuda)
            self.engine = LoadedEngine(trt, content, dla)
            self._context = self.engine.new_context()
            self._bounds = {name: self.engine.bounds(name) for name in self.engine.inputs}
            # Buffers for the largest shapes serve all the others too.
            self._reshape({name: bounds.largest for name, bounds in self._bounds.items()})
            self._buffers = {}
            for name, shape in self._shapes.items():
                host = self._pinned_buffers.empty((math.prod(shape),), self.engine.dtype(name))
                self._buffers[name] = _Buffer(host, self._stream.allocate(host.nbytes))
                self._context.set_tensor_address(name, self._buffers[name].device)

    def run(self, feeds: Tensors) -> Tensors:
        with self._turn(feeds):
            # TensorRT's first run at a shape does work that cannot be captured.
            if self._runs_at_these_shapes == 1 and self._can_capture:
                self._stream.capture(self._enqueue)
            if self._stream.has_graph:
                self._stream.replay()
            else:
                self._enqueue()
            self._stream.synchronize()
            self._runs_at_these_shapes += 1
            return {name: self._buffers[name].view(self._shapes[name]).copy() for name in self.engine.outputs}

    def profile(self, feeds: Tensors, runs: int) -> dict[str, float]:
        """Returns the median milliseconds of each layer. A profiler cannot be taken off, so it gets its own context."""
        times = defaultdict(list)

        class Profiler(self._trt.IProfiler):  # type: ignore[name-defined, misc]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                times[layer_name].append(ms)

        with self._turn(feeds):
            profiler = Profiler()  # This variable keeps it alive.
            context = self.engine.new_context()
            context.profiler = profiler
            for name, buffer in self._buffers.items():
                context.set_tensor_address(name, buffer.device)
            for name in self.engine.inputs:
                context.set_input_shape(name, self._shapes[name])
            for _ in range(runs):
                self._execute(context)
                self._stream.synchronize()
            del context
        return {name: float(np.median(own)) for name, own in times.items()}

    @contextmanager
    def _turn(self, feeds: Tensors) -> Iterator[None]:
        """Gives this thread the engine, with the inputs on their way to the GPU."""
        with self._lock:
            if self._context is None:
                raise DeploykitError("The engine has been closed.", "Load it again.")
            if feeds.keys() != self._bounds.keys():
                cause = f"The engine reads {', '.join(self._bounds)}, and was given {', '.join(feeds)}."
                raise DeploykitError(cause, "Use an engine that was built from this bundle.")
            with self._cuda.current():
                if any(values.shape != self._shapes.get(name) for name, values in feeds.items()):
                    self._reshape({name: values.shape for name, values in feeds.items()})
                # The uploads stay out of the CUDA graph, which would fix the addresses that they read.
                for name, values in feeds.items():
                    self._stream.upload(self._pinned(name, values), self._buffers[name].device)
                yield

    def _pinned(self, name: str, values: Array) -> Array:
        """Returns the input itself if it lies in pinned memory, and otherwise a copy that does."""
        own = self._buffers[name].view(values.shape)
        if values.dtype == own.dtype and self.pinned_inputs.holds(values):
            return values
        own[...] = values
        return own

    def _reshape(self, inputs: dict[str, Shape]) -> None:
        self._stream.drop_graph()
        self._shapes = {}
        self._runs_at_these_shapes = 0
        for name, shape in inputs.items():
            bounds = self._bounds[name]
            is_accepted = bounds.allows(shape) and self._context.set_input_shape(name, shape)
            if not is_accepted:
                allowed = f"from {list(bounds.smallest)} to {list(bounds.largest)}"
                raise DeploykitError(
                    f"The engine takes {name} {allowed}, and not {list(shape)}.",
                    "Export with a larger --batch or --imgsz, and build again.",
                )
        outputs = {name: tuple(self._context.get_tensor_shape(name)) for name in self.engine.outputs}
        if unknown := [name for name, shape in outputs.items() if -1 in shape]:
            raise CannotRunError(
                f"The shape of {unknown[0]} depends on the data, so no buffer can be made for it.",
                "Export the model without its NMS, and use --top-k.",
            )
        self._shapes = inputs | outputs

    def _enqueue(self) -> None:
        self._execute(self._context)
        for name in self.engine.outputs:
            buffer = self._buffers[name]
            self._stream.download(buffer.device, buffer.view(self._shapes[name]))

    def _execute(self, context: Any) -> None:
        with listening(self._trt) as log:
            if not context.execute_async_v3(self._stream.handle):
                raise log.failure("failed to run the engine", "Build it again on this device.")

    def close(self) -> None:
        with self._lock, self._cuda.current():
            self._stream.close()
            self._context = None  # A context must be destroyed before its engine.
            self.engine.close()
            self._buffers.clear()
            self._pinned_buffers.close()
            self.pinned_inputs.close()
