"""Estimates latency from launches, multiply-adds and memory traffic.

The estimates rank graphs that compute the same thing. They predict no real time.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import onnx_ir as ir

from deploykit.onnxkit.activations import activation_before, in_activation, opens_activation
from deploykit.onnxkit.nodes import attribute, is_depthwise, made_by, operands, shape_of, variables
from deploykit.onnxkit.operators import Trait, has_trait, operators_with
from deploykit.onnxkit.provenance import PCONVS_KEY
from deploykit.onnxkit.work import multiply_adds

# Each node adds this many microseconds, so that of two forms that run alike, the one with fewer nodes wins. It is set
# by judgement, far below the cost of a launch.
_TIE_BREAK = 0.01
# INT8 moves half the bytes of FP16, and tensor cores multiply it at twice the rate.
_INT8_SPEEDUP = 2
# Quantizing reads a tensor in FP16, and writes it at half the size.
_QUANTIZATION_TRAFFIC = 1.5
# SiLU has two nodes. TensorRT-RTX fuses such an activation into a layer that writes into a Concat, but not a GELU.
_MOST_NODES_FUSED_BEFORE_CONCAT = 2


class CostModel(Protocol):
    """Estimates a target's latency, so that rewrites and INT8 layers can be chosen without running on it."""

    @property
    def alignment(self) -> int:
        """Convolutions are quickest when their channel counts are multiples of this."""

    def __call__(self, nodes: Collection[ir.Node], /) -> float:
        """Returns the microseconds that these nodes take, where they stand in their graph."""

    def with_fp16_pconv(self) -> "CostModel":
        """Returns the cost model for a graph in which the PConvs are kept in FP16, and the other layers are INT8."""

    def with_reformats(self) -> "CostModel":
        """Returns the cost model for an INT8 graph, which charges for the forms that make a layer write floats."""

    def working_time(self, layer: ir.Node, /) -> float:
        """Returns the microseconds that a layer takes, beyond the fixed cost of launching it."""

    def int8_saving(self, conv: ir.Node, /) -> float:
        """Returns the microseconds that a convolution saves by running in INT8."""

    def conversion(self, value: ir.Value, /) -> float:
        """Returns the microseconds that quantizing a tensor takes, as a GPU kernel of its own."""


@dataclass(frozen=True, kw_only=True)
class Roofline:
    """A model after the roofline (Williams, Waterman and Patterson 2009), with a fixed cost for each launch.

    The roofline takes the larger of the times for arithmetic and for memory traffic. This model adds the two.
    """

    launch: float  # The microseconds that a GPU kernel takes when it does nothing.
    # The multiply-adds per microsecond of each kind of convolution.
    dense_rate: float
    grouped_rate: float
    depthwise_rate: float
    bandwidth: float  # The tensor elements that are read or written per microsecond.
    busy_outputs: int  # A convolution with fewer output elements than this leaves part of the device idle.
    softmax_row: float  # The microseconds that a Softmax takes for each row, however short the row is.
    alignment: int  # Channels are padded to a multiple of this.
    slice_passes: float  # How often a Slice moves its data, changes of layout included.
    pconv_handicap: float = 1  # How many times slower a PConv's arithmetic and traffic are than any other layer's.
    charges_reformats: bool = False  # Whether the graph is INT8, and a layer that writes floats costs more kernels.
    adds_after_activation: bool = False  # Whether a layer can fuse a residual Add that follows its activation.
    fuses_concat: bool  # Whether a layer or a Slice can write straight into its part of a Concat.

    def __call__(self, nodes: Collection[ir.Node], /) -> float:
        return sum(self._time(node) + _TIE_BREAK for node in nodes)

    def with_fp16_pconv(self) -> "Roofline":
        return replace(self, pconv_handicap=_INT8_SPEEDUP)

    def with_reformats(self) -> "Roofline":
        return replace(self, charges_reformats=True)

    def working_time(self, layer: ir.Node, /) -> float:
        return self._time(layer) - self.launch

    def int8_saving(self, conv: ir.Node, /) -> float:
        return self.working_time(conv) * (1 - 1 / _INT8_SPEEDUP)

    def conversion(self, value: ir.Value, /) -> float:
        return self.launch + _QUANTIZATION_TRAFFIC * _elements(value) / self.bandwidth

    def _time(self, node: ir.Node) -> float:
        if has_trait(node, Trait.VIEW) or _is_fused_activation(node):
            return 0
        op_type = node.op_type
        if op_type == "Add" and self._is_fused_residual(node):
            return _total_elements(node.outputs) / self.bandwidth
        if op_type == "Concat":
            return self._concat_time(node)
        if op_type in ("Slice", "Split", "Gather"):
            return self._slice_time(node)
        return self._layer_time(node) + self._reformat_time(node)

    def _reformat_time(self, node: ir.Node) -> float:
        """An activation or a scale after a Concat fuses into no layer, so the data leaves INT8 and enters it again."""
        if not self.charges_reformats:
            return 0
        is_elementwise = has_trait(node, Trait.FUSES_INTO_LAYER) or node.op_type == "BatchNormalization"
        if not is_elementwise or len(variables(node)) != 1:
            return 0
        concat = made_by(variables(node)[0], "Concat")
        if concat is None or len(shape_of(concat.outputs[0])) != 4:  # Only feature maps are ever INT8.
            return 0
        return sum(map(self.conversion, (*operands(concat), *concat.outputs)))

    def _is_fused_residual(self, add: ir.Node) -> bool:
        """Returns whether the layer before this Add can add the other operand as it writes its own output."""
        terms = variables(add)
        return len(terms) == 2 and any(self._ends_a_layer(term) for term in terms if len(term.uses()) == 1)

    def _ends_a_layer(self, value: ir.Value) -> bool:
        maker = value.producer()
        is_activated = self.adds_after_activation and maker is not None and in_activation(maker)
        activation = activation_before(value) if is_activated else None
        return made_by(activation.input if activation else value, *operators_with(Trait.HAS_KERNEL)) is not None

    def _concat_time(self, concat: ir.Node) -> float:
        parts = operands(concat)
        if self.fuses_concat:
            copied = [part for part in parts if not (_can_be_written_in_place(part) and self._is_aligned(part))]
            return self.launch + self._copy_time(copied) if copied else 0
        if all(map(self._is_aligned, parts)):
            return self._layer_time(concat)
        # Unaligned parts have to leave the blocked layout, as they do for a Slice.
        return self.launch + 2 * self.slice_passes * _total_elements(concat.outputs) / self.bandwidth

    def _slice_time(self, node: ir.Node) -> float:
        if self.fuses_concat and node.op_type != "Gather":
            copied = [value for value in node.outputs if not _is_only_concatenated(value)]
            return self.launch * len(copied) + self._copy_time(copied)
        copy_traffic = 2 * _total_elements(node.outputs)
        layout_traffic = (self.slice_passes - 1) * _total_elements(variables(node))
        return self.launch * len(node.outputs) + (copy_traffic + layout_traffic) / self.bandwidth

    def _copy_time(self, values: Iterable[ir.Value]) -> float:
        """Returns the time to read each tensor once and to write it once."""
        return 2 * _total_elements(values) / self.bandwidth

    def _layer_time(self, node: ir.Node) -> float:
        traffic = _total_elements(node.outputs) + _total_elements(operands(node))
        working_time = self._arithmetic_time(node) + traffic / self.bandwidth
        if PCONVS_KEY in node.metadata_props:
            working_time *= self.pconv_handicap
        return self.launch + working_time

    def _is_aligned(self, value: ir.Value) -> bool:
        shape = shape_of(value)
        return len(shape) != 4 or shape[1] % self.alignment == 0

    def _arithmetic_time(self, node: ir.Node) -> float:
        output = node.outputs[0]
        if node.op_type == "Conv":
            return self._convolution_time(node)
        if node.op_type == "Softmax":
            axis: int = attribute(node, "axis", -1)
            return self.softmax_row * _elements(output) / shape_of(output)[axis]
        if node.op_type == "AveragePool":
            window = int(math.prod(attribute(node, "kernel_shape")))
            return _elements(output) * window / self.depthwise_rate
        return multiply_adds(node) / self.dense_rate

    def _convolution_time(self, conv: ir.Node) -> float:
        work = multiply_adds(conv)
        if is_depthwise(conv):
            return work / self.depthwise_rate
        groups: int = attribute(conv, "group", 1)
        output_channels, inputs_per_group = shape_of(operands(conv)[1])[:2]
        padding = self._padding_factor(output_channels // groups) * self._padding_factor(inputs_per_group)
        idleness = max(self.busy_outputs / _elements(conv.outputs[0]), 1)
        rate = self.grouped_rate if groups > 1 else self.dense_rate
        return work * (padding * idleness) / rate

    def _padding_factor(self, channels: int) -> float:
        """Returns how many times more work these channels are, once they are padded to the alignment."""
        return math.ceil(channels / self.alignment) * self.alignment / channels


def _elements(value: ir.Value) -> int:
    return math.prod(shape_of(value))


def _total_elements(values: Iterable[ir.Value]) -> int:
    return sum(map(_elements, values))


def _is_fused_activation(node: ir.Node) -> bool:
    """Returns whether the node is a part of an activation that costs nothing.

    An activation is at most one GPU kernel, which its first node pays for. After a layer or an Add, it is none.
    """
    if not in_activation(node):
        return False
    if not opens_activation(node):
        return True
    return made_by(variables(node)[0], *operators_with(Trait.HAS_KERNEL), "Add") is not None


def _is_only_concatenated(value: ir.Value) -> bool:
    return {reader.op_type for reader in value.consumers()} == {"Concat"}


def _can_be_written_in_place(value: ir.Value) -> bool:
    """Returns whether the node that makes this tensor can write it straight into the output of a Concat."""
    concats = sum(reader.op_type == "Concat" for reader, _ in value.uses())
    if concats != 1 or value.producer() is None or made_by(value, "Concat", "Slice", "Split"):
        return False
    activation = activation_before(value) if made_by(value, "Mul") else None
    return activation is None or len(activation.nodes) <= _MOST_NODES_FUSED_BEFORE_CONCAT
