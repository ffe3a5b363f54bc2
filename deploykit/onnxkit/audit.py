"""Reads which layers are INT8 from the exported model itself, without trusting the plan."""

from collections.abc import Iterable

import onnx_ir as ir

from deploykit.core.pconv import PConvBlock
from deploykit.core.record import Record
from deploykit.onnxkit.int8_paths import final_readers, fused_with, origins, upstream
from deploykit.onnxkit.nodes import made_by, operands, variables
from deploykit.onnxkit.work import multiply_adds


def _is_dequantized(value: ir.Value) -> bool:
    return made_by(value, "DequantizeLinear") is not None


def is_int8(node: ir.Node) -> bool:
    """Returns whether the node is a convolution whose input and kernel both come from a DQ."""
    return node.op_type == "Conv" and all(map(_is_dequantized, operands(node)[:2]))


class Int8Fusion(Record):
    """How well the INT8 layers of a graph, or of an engine, pass INT8 on to each other."""

    convolutions: int  # The number of INT8 convolutions.
    in_and_out: int  # The number of those that write INT8 too.
    reformats: int
    is_measured: bool = False  # If set, these are the engine's own layers. Otherwise they are what the graph allows.


def int8_fusion(graph: ir.Graph) -> Int8Fusion | None:
    """Returns what the graph's Q/DQ nodes allow a builder to fuse, or None if it has no INT8 convolution."""
    convs = list(filter(is_int8, graph))
    if not convs:
        return None
    return Int8Fusion(convolutions=len(convs), in_and_out=sum(map(writes_int8, convs)), reformats=conversions(graph))


def int8_share(graph: ir.Graph) -> float:
    """Returns the share of the graph's multiply-adds that are in INT8, from 0 to 1."""
    in_int8 = sum(multiply_adds(node) for node in graph if is_int8(node))
    total = sum(map(multiply_adds, graph))
    return in_int8 / total if total else 0.0


def writes_int8(conv: ir.Node) -> bool:
    """Returns whether a convolution is INT8 both in and out, since a Q can fuse into its kernel."""
    if not is_int8(conv):
        return False
    fused = fused_with(conv)
    has_float_skip = fused.skip is not None and not _is_dequantized(fused.skip)
    readers = final_readers(fused.output)
    return not has_float_skip and all(reader and reader.op_type == "QuantizeLinear" for reader in readers)


def conversions(graph: ir.Graph) -> int:
    """Counts the tensors that pass from float into INT8, and the INT8 layers that write their output as float."""
    int8_convs = list(filter(is_int8, graph))
    written_in_int8 = {fused_with(conv).output for conv in int8_convs if writes_int8(conv)}
    quantized = [operands(node)[0] for node in graph if node.op_type == "QuantizeLinear" and variables(node)]
    from_float = [
        value
        for value in quantized
        if not all(source in written_in_int8 or _is_dequantized(source) for source in origins(value))
    ]
    return len(from_float) + len(int8_convs) - len(written_in_int8)


def untouched_by_int8(graph: ir.Graph, blocks: Iterable[PConvBlock]) -> list[PConvBlock]:
    """Returns the PConvs whose convolutions read nothing that has been through Q/DQ since the layer before."""
    nodes = {node.name: node for node in graph}

    def reads_only_floats(name: str) -> bool:
        sources = (value for operand in operands(nodes[name]) for value in upstream(operand))
        return not any(map(_is_dequantized, sources))

    return [block for block in blocks if block.convolutions and all(map(reads_only_floats, block.convolutions))]
