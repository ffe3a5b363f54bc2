"""The precision of every layer, and the numbers that go with it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from deploykit.core.options import Precision
from deploykit.core.record import Array, Record

# Metadata of a lowered graph, since a weakly typed one cannot say these in its types.
PRECISION_KEY, PINS_KEY = "deploykit.precision", "deploykit.pins"


class LayerPlan(Record):
    precision: Precision
    reason: str = ""
    pinned: bool = False  # A builder that chooses precisions for itself must be told to keep this one.
    error: float | None = None  # Its share of the output error that INT8 everywhere would cause, where measured.


class Weights(NamedTuple):
    kernel: Array  # Integers, where there are steps.
    bias: Array
    steps: Array | None = None  # The INT8 step of each output channel.


@dataclass(frozen=True)
class Plan:
    """Everything `lower` needs beside the float graph. Layers and weights are keyed by node name."""

    precision: Precision
    layers: dict[str, LayerPlan] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)  # The step at which INT8 layers read each tensor.
    weights: dict[str, Weights] = field(default_factory=dict)  # These replace the float graph's.
    saturated: frozenset[str] = frozenset()  # ReLUs that are left out, because INT8's lower limit does their work.
    zeros: dict[str, int] = field(default_factory=dict)  # The zero point of each tensor, where they are unsigned.
    written: frozenset[str] = frozenset()  # Tensors that exist only in INT8, so that float layers read that too.

    def layer(self, name: str) -> LayerPlan:
        """An unlisted node is FP16, or FP32 in an FP32 plan."""
        usual = Precision.FP32 if self.precision is Precision.FP32 else Precision.FP16
        return self.layers.get(name) or LayerPlan(precision=usual)

    def layers_in(self, precision: Precision) -> set[str]:
        return {name for name, layer in self.layers.items() if layer.precision is precision}
