"""Predicts, for any choice of INT8 layers, which of them TensorRT lets write INT8, and where it has to reformat.

An INT8 convolution is fast only if it writes INT8 too. Otherwise it writes FP32, and its activation and the change of
layout for the next layer become kernels of their own (NVIDIA/TensorRT#993).

A layer here is a convolution, or a residual Add that fuses into one. Such an Add is INT8 if it reads its skip input in
INT8, which its convolution needs in order to write INT8.
"""

from collections.abc import Collection, Set

import onnx_ir as ir

from deploykit.onnxkit.int8_paths import final_readers, fused_with, origins
from deploykit.onnxkit.nodes import operands
from deploykit.passes.quantize.layers import is_learned


class Fusions:
    """Holds what the graph's structure says about each of the convolutions that may be INT8."""

    def __init__(self, graph: ir.Graph, convs: Collection[ir.Node]) -> None:
        self._written: dict[ir.Node, ir.Value] = {}  # The output of each convolution's kernel.
        self._needs: dict[ir.Node, set[ir.Node | None]] = {}  # It can write INT8 once all of these are INT8.
        self._conv_of: dict[ir.Node, ir.Node] = {}  # The convolution that each Add fuses into.
        self._read = {conv: origins(operands(conv)[0]) for conv in convs}
        for conv in convs:
            output, add, skip = fused_with(conv)
            self._written[conv] = output
            self._needs[conv] = set(final_readers(output))
            if add and skip:
                self._needs[conv].add(add)
                self._conv_of[add] = conv
                self._read[add] = origins(skip)
        self._before_convolutions = _nodes_before_convolutions(graph)

    @property
    def adds(self) -> list[ir.Node]:
        return list(self._conv_of)

    def without_idle_adds(self, layers: Set[ir.Node]) -> set[ir.Node]:
        """Leaves out each Add whose rounding lets neither its own convolution nor an earlier one write INT8."""
        possible = {layer for layer in layers if self._conv_of.get(layer, layer) in layers}
        writing_int8 = self._writing_int8(possible)
        written = {self._written[conv] for conv in writing_int8}
        idle = {
            add
            for add, conv in self._conv_of.items()
            if conv not in writing_int8 and written.isdisjoint(self._read[add])
        }
        return possible - idle

    def reformatted(self, layers: Set[ir.Node]) -> list[ir.Value]:
        """Returns the tensors that need a kernel of their own to pass between INT8 and float, once for each way."""
        writing_int8 = self._writing_int8(layers)
        # A last layer's output has to leave the convolutions' layout in any precision, so INT8 adds nothing there.
        writing_floats = (self._before_convolutions & self._written.keys() & layers) - writing_int8
        read_in_int8 = {value for layer in layers for value in self._read[layer]}
        into_int8 = read_in_int8.difference(self._written[conv] for conv in writing_int8)
        return [*(conv.outputs[0] for conv in writing_floats), *into_int8]

    def _writing_int8(self, layers: Set[ir.Node]) -> set[ir.Node]:
        return {conv for conv, needs in self._needs.items() if conv in layers and needs <= layers}


def _nodes_before_convolutions(graph: ir.Graph) -> set[ir.Node]:
    """Returns the nodes whose output some later convolution with learned weights depends on."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if node in found or (node.op_type == "Conv" and is_learned(node)):
            found.update(node.predecessors())
    return found
