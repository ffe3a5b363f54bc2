"""What it means to run a model."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors


class Runner(Protocol):
    """Any function from a model's inputs to its outputs, both by name."""

    def __call__(self, feeds: Tensors, /) -> Tensors: ...


class LayerTime(NamedTuple):
    """How long one of a runtime's own layers takes."""

    names: tuple[str, ...]  # Each is, or starts with, the name of an ONNX node or tensor that went into the layer.
    milliseconds: float
    is_reformat: bool = False  # The layer only changes a tensor's type or layout.


class Runtime(ABC):
    """A model that a real runtime has loaded. Several threads may call it at once, and each gets arrays of its own."""

    product: str  # Such as "ONNX Runtime".
    name: str  # The product with its version and its processor.

    @abstractmethod
    def __call__(self, feeds: Tensors, /) -> Tensors:
        """Runs the model on one batch."""

    def empty_input(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Returns a new array in the memory that this runtime reads fastest."""
        return np.empty(shape, dtype)

    def layer_times(self, feeds: Tensors, runs: int) -> list[LayerTime]:
        """Runs the model so many times under the runtime's own profiler, and returns each layer's usual time."""
        raise DeploykitError(
            f"{self.product} does not report the time of each layer.", "Drop --profile, or add --provider cpu."
        )

    def close(self) -> None:  # noqa: B027
        """Frees a device's memory now. A runtime on the CPU has none to free."""
