"""The precision of every layer, and the numbers that go with it."""

from dataclasses import dataclass, field

from deploykit.core.options import Precision
from deploykit.core.record import Record, Tensors


class LayerPlan(Record):
    precision: Precision
    reason: str
    pinned: bool = False  # A builder that chooses precisions for itself must be told to keep this one.


@dataclass(frozen=True)
class Plan:
    """Everything `lower` needs beside the float graph. Layers are keyed by node name."""

    precision: Precision
    layers: dict[str, LayerPlan] = field(default_factory=dict)  # An unlisted node is FP16, or FP32 in an FP32 plan.
    scales: dict[str, float] = field(default_factory=dict)  # The INT8 step of each quantised tensor.
    weight_scales: Tensors = field(default_factory=dict)  # The INT8 step of each output channel of each INT8 layer.
    weights: Tensors = field(default_factory=dict)  # Replacements for the float graph's initializers.

    def layers_in(self, precision: Precision) -> set[str]:
        return {name for name, layer in self.layers.items() if layer.precision is precision}
