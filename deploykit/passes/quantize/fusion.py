"""Predicts, for any choice of INT8 layers, which of them TensorRT lets write INT8, and where it has to reformat.

An INT8 convolution is fast only if it writes INT8 too. Otherwise it writes FP32, and its activation and the change of
layout for the next layer become kernels of their own (NVIDIA/TensorRT#993).
"""

from collections.abc import Collection, Set

import onnx_ir as ir

from deploykit.onnxkit.int8_paths import final_readers, fused_with, origins
from deploykit.onnxkit.nodes import operands
from deploykit.passes.quantize.layers import is_learned


class Fusions:
    """Holds what the graph's structure says about each of the convolutions that may be INT8."""

    def __init__(self, graph: ir.Graph, convs: Collection[ir.Node]) -> None:
        self._fused = {conv: fused_with(conv) for conv in convs}
        host_of = {fused.add: conv for conv, fused in self._fused.items() if fused.add}
        # A convolution can write INT8 once all of these are INT8. A reader that is no convolution never is.
        self._readers = {
            conv: {host_of.get(reader, reader) if reader else None for reader in final_readers(fused.output)}
            for conv, fused in self._fused.items()
        }
        self._inputs = {conv: origins(operands(conv)[0]) for conv in convs}
        self._skips = {conv: origins(fused.skip) for conv, fused in self._fused.items() if fused.skip}
        self._before_convolutions = _nodes_before_convolutions(graph)

    def quantized_skips(self, in_int8: Set[ir.Node]) -> dict[ir.Node, ir.Value]:
        """Returns the skip input of each convolution whose residual Add should read it in INT8.

        That is worth its rounding only if it lets the convolution, or one that makes the skip input, write INT8.
        """
        writing_int8 = self._writing_int8(in_int8)
        written = self._outputs_of(writing_int8)
        return {
            conv: skip
            for conv, sources in self._skips.items()
            if conv in in_int8
            and (conv in writing_int8 or not written.isdisjoint(sources))
            and (skip := self._fused[conv].skip)
        }

    def reformatted(self, in_int8: Set[ir.Node]) -> list[ir.Value]:
        """Returns the tensors that need a kernel of their own to pass between INT8 and float, once for each way."""
        writing_int8 = self._writing_int8(in_int8)
        # A last layer's output has to leave the convolutions' layout in any precision, so INT8 adds nothing there.
        into_float = [conv.outputs[0] for conv in (in_int8 - writing_int8) & self._before_convolutions]
        read_in_int8 = {value for conv in in_int8 for value in self._inputs[conv]}
        read_in_int8.update(value for conv in self.quantized_skips(in_int8) for value in self._skips[conv])
        return [*into_float, *(read_in_int8 - self._outputs_of(writing_int8))]

    def _writing_int8(self, in_int8: Set[ir.Node]) -> set[ir.Node]:
        return {conv for conv in in_int8 if self._readers[conv] <= in_int8}

    def _outputs_of(self, convs: Collection[ir.Node]) -> set[ir.Value]:
        return {self._fused[conv].output for conv in convs}


def _nodes_before_convolutions(graph: ir.Graph) -> set[ir.Node]:
    """Returns the nodes whose output some later convolution with learned weights depends on."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if node in found or (node.op_type == "Conv" and is_learned(node)):
            found.update(node.predecessors())
    return found
