"""Deserializes an engine, and describes its inputs, outputs and layers."""

from types import ModuleType
from typing import Any, NamedTuple

from deploykit.targets.results import EngineLayer
from deploykit.targets.tensorrt.inspector import read_layers
from deploykit.targets.tensorrt.library import product_version
from deploykit.targets.tensorrt.log import listening

Shape = tuple[int, ...]
# These are the types that numpy names differently. `trt.nptype` is broken in the versions that predate numpy 1.24.
_NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16"}


class ShapeBounds(NamedTuple):
    """The range of shapes that an engine takes for one input."""

    smallest: Shape
    largest: Shape

    def allows(self, shape: Shape) -> bool:
        if len(shape) != len(self.largest):
            return False
        return all(low <= size <= high for low, size, high in zip(self.smallest, shape, self.largest, strict=True))


class LoadedEngine:
    """A deserialized engine. It needs no cuda-bindings, so its layers can be audited where it cannot be run."""

    def __init__(self, trt: ModuleType, content: bytes, dla: int | None = None) -> None:
        self.product_version = product_version(trt)
        self._trt = trt
        with listening(trt) as log:
            self._runtime = log.start(trt.Runtime)
            if dla is not None:
                self._runtime.DLA_core = dla
            self._engine = self._runtime.deserialize_cuda_engine(content)
        if self._engine is None:
            raise log.failure(
                "cannot load the engine",
                "Give a file that trtexec or `deploykit build` wrote on this device. An engine loads nowhere else.",
            )
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self.inputs = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]

    def dtype(self, name: str) -> str:
        """Returns numpy's name for the type of an input or an output."""
        type_name: str = self._engine.get_tensor_dtype(name).name
        return _NUMPY_NAMES.get(type_name, type_name.lower())

    def bounds(self, name: str) -> ShapeBounds:
        shape = tuple(self._engine.get_tensor_shape(name))
        if -1 not in shape:  # TensorRT gives -1 for a dynamic axis.
            return ShapeBounds(shape, shape)
        smallest, _, largest = self._engine.get_tensor_profile_shape(name, 0)
        return ShapeBounds(tuple(smallest), tuple(largest))

    def new_context(self) -> Any:
        with listening(self._trt) as log:
            context = self._engine.create_execution_context()
        if context is None:
            raise log.failure("cannot run the engine", "Close programs that hold memory.")
        return context

    def layers(self) -> tuple[EngineLayer, ...]:
        inspector = self._engine.create_engine_inspector()
        return read_layers(inspector.get_engine_information(self._trt.LayerInformationFormat.JSON))

    def close(self) -> None:
        self._engine = None  # An engine must be destroyed before the runtime that made it.
        self._runtime = None
