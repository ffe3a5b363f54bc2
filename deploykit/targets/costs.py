"""A latency model: launches, multiply-adds and bytes moved. It ranks equal graphs, and predicts no real time."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from deploykit.onnxkit.nodes import ACTIVATIONS, attribute, is_depthwise, made_by, operands, shape_of, variables
from deploykit.onnxkit.work import multiply_adds

_VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_TIE_BREAK = 0.01  # Between forms that run alike, prefer the one with fewer nodes.


@dataclass(frozen=True, kw_only=True)
class Roofline:
    launch: float  # Microseconds for a kernel that does nothing.
    dense_rate: float  # Multiply-adds a microsecond.
    grouped_rate: float
    depthwise_rate: float
    bandwidth: float  # Tensor elements read or written a microsecond.
    alignment: int  # Channels are padded to a multiple of this.
    slice_passes: float  # Times that a Slice moves its data, changes of layout included.
    writes_into_concat: bool  # Whether a layer can write straight into its part of a Concat.

    def __call__(self, nodes: Collection[ir.Node], /) -> float:
        return sum(self._time(node) + _TIE_BREAK for node in nodes)

    def int8_saving(self, conv: ir.Node, /) -> float:
        return (self._time(conv) - self.launch) / 2  # Half the bytes, at twice the rate.

    def conversion(self, value: ir.Value, /) -> float:
        return self.launch + 1.5 * _elements(value) / self.bandwidth

    def _time(self, node: ir.Node) -> float:
        if node.op_type in _VIEWS or _is_fused_activation(node):
            return 0
        written = sum(map(_elements, node.outputs))
        if node.op_type == "Add" and len(variables(node)) == 2 and any(map(_is_only_read_here, variables(node))):
            return written / self.bandwidth  # The layer before it adds the other operand as it writes.
        if node.op_type == "Concat" and self.writes_into_concat:
            copied = [value for value in operands(node) if not _can_be_written_in_place(value)]
            return sum(self.launch + 2 * _elements(value) / self.bandwidth for value in copied)
        if node.op_type in ("Slice", "Split", "Gather"):
            read = sum(map(_elements, variables(node)))
            return self.launch * len(node.outputs) + (2 * written + (self.slice_passes - 1) * read) / self.bandwidth
        return self.launch + self._arithmetic(node) + (written + sum(map(_elements, operands(node)))) / self.bandwidth

    def _arithmetic(self, node: ir.Node) -> float:
        if node.op_type == "AveragePool":
            return _elements(node.outputs[0]) * math.prod(attribute(node, "kernel_shape")) / self.depthwise_rate
        work = multiply_adds(node)
        if node.op_type != "Conv":
            return work / self.dense_rate
        if is_depthwise(node):
            return work / self.depthwise_rate
        groups = attribute(node, "group", 1)
        outputs, inputs = shape_of(operands(node)[1])[:2]
        padding = math.prod(-(-n // self.alignment) * self.alignment / n for n in (outputs // groups, inputs))
        return float(work * padding / (self.grouped_rate if groups > 1 else self.dense_rate))


def _elements(value: ir.Value) -> int:
    return math.prod(shape_of(value))


def _is_fused_activation(node: ir.Node) -> bool:
    if node.op_type in ACTIVATIONS:
        return made_by(operands(node)[0], *_LAYERS, "Add") is not None
    if node.op_type == "Mul":  # SiLU and its kin: a tensor times its own gate, which has paid for both.
        gates = (made_by(value, "Sigmoid", "HardSigmoid") for value in operands(node))
        return any(gate is not None and gate.inputs[0] in node.inputs for gate in gates)
    return False


def _is_only_read_here(value: ir.Value) -> bool:
    return made_by(value, *_LAYERS) is not None and len(value.uses()) == 1


def _can_be_written_in_place(value: ir.Value) -> bool:
    concats = sum(reader.op_type == "Concat" for reader, _ in value.uses())
    return concats == 1 and value.producer() is not None and not made_by(value, "Concat", "Slice", "Split")
