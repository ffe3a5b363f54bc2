"""What the rest of the toolchain may know about a place that a model runs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Protocol

from deploykit.core.options import Precision
from deploykit.core.record import Tensors
from deploykit.core.results import Verdict

if TYPE_CHECKING:
    import onnx_ir as ir


class Runner(Protocol):
    def __call__(self, feeds: Tensors, /) -> Tensors: ...


class Runtime(ABC):
    """A `Runner` on a real runtime. Several threads may call it at once, and each gets arrays of its own."""

    name: str
    verdict: Verdict  # What a gate that passes on it may claim.

    @abstractmethod
    def __call__(self, feeds: Tensors, /) -> Tensors: ...

    def close(self) -> None:  # noqa: B027
        """Frees a device's memory now. A runtime on the CPU has none."""


class Backend(Protocol):
    """A module that runs a lowered graph on a CPU."""

    def convert(self, model: "ir.Model") -> dict[str, bytes]:
        """The runtime's own files, by their paths in the bundle."""

    def load(self, model: "ir.Model", converted: Mapping[str, bytes], threads: int | None) -> Runtime: ...

    def int8_convolutions(self, model: "ir.Model", converted: Mapping[str, bytes], feeds: Tensors) -> int:
        """How many run in INT8, by the runtime's own profile. Only a target with INT8 has this."""

    def fp16_overflows(
        self, model: "ir.Model", converted: Mapping[str, bytes], inputs: Iterable[Tensors]
    ) -> dict[str, bool]:
        """For each tensor that may be FP16, whether it leaves that range. Only a target with FP16 has this."""


class CostModel(Protocol):
    def __call__(self, nodes: Collection["ir.Node"], /) -> float:
        """The microseconds that these nodes take, where they stand in their graph."""

    def with_fp16_pconv(self) -> "CostModel":
        """The costs when the PConvs alone miss out on INT8."""

    def int8_saving(self, conv: "ir.Node", /) -> float:
        """The microseconds that a convolution is quicker in INT8."""

    def conversion(self, value: "ir.Value", /) -> float:
        """The microseconds that quantising a tensor takes, as a kernel of its own."""


class Referee(Protocol):
    def __call__(self, what: str, before: "ir.Model", after: "ir.Model", /) -> float | None:
        """The microseconds that `after` is measured to save, or None if the two cannot be told apart."""


class Dialect(Enum):
    WEAK = "weakly typed"  # FP32 tensors; the metadata says what the builder may and must narrow.
    STRONG = "strongly typed"  # Tensor types are the precisions.
    PLAIN = "plain"  # What is not INT8 is FP32.


@dataclass(frozen=True, kw_only=True)
class Int8Kernels:
    """What a target's INT8 convolutions want. The defaults are TensorRT's."""

    unsigned: bool = False  # Activations are 0 to 255 with a zero point, and not symmetric about 0.
    dense_levels: int = 127  # The largest weight in a convolution that sums over channels.
    write_floats: bool = True  # If not, a convolution is INT8 only when Q/DQ follows it at once.
    island_passes: float = 0  # Times that a tensor is moved between an INT8 layer and a float one, if it cannot fuse.
    depthwise: bool = True
    opset: int | None = None  # If not the target's own.
    # The shares of the work to keep in INT8. Each is tried only if the one before it misses the budget.
    shares: tuple[float, ...] = (0.9, 0.8, 0.65, 0.45, 0.25)


@dataclass(frozen=True, kw_only=True)
class TargetSpec:
    name: str
    dialect: Dialect
    opset: int
    precisions: tuple[Precision, ...]  # The default comes first.
    cost: CostModel
    alignment: int  # Channels are best in multiples of this.
    operators: frozenset[str] | None  # None for every standard one.
    backend: str | None = None  # Its module in `targets`. None for TensorRT, whose engine is built on the device.
    int8: Int8Kernels = Int8Kernels()
    plain_ends: bool = False  # It takes one FP32 image of a fixed size, and gives what the layers give.

    @property
    def builds_engine(self) -> bool:
        return self.backend is None
