"""Reads a written graph, with no plan to go by: which layers are INT8, and whether TensorRT's rules for Q/DQ hold."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from deploykit.core.errors import DeploykitError, listing
from deploykit.core.results import Block
from deploykit.core.target import TargetSpec
from deploykit.onnxkit.activations import NON_LINEAR
from deploykit.onnxkit.nodes import constant, is_depthwise, made_by, operands, variables
from deploykit.onnxkit.provenance import label
from deploykit.onnxkit.work import multiply_adds
from deploykit.precision.placement import data_inputs, layers_behind, moves_int8, upstream

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"


def is_int8(node: ir.Node) -> bool:
    return node.op_type == "Conv" and all(made_by(value, _DQ) for value in operands(node)[:2])


def int8_share(graph: ir.Graph) -> float:
    return sum(multiply_adds(node) for node in graph if is_int8(node)) / (sum(map(multiply_adds, graph)) or 1)


def conversions(graph: ir.Graph) -> int:
    """The tensors that pass from float into INT8, and the INT8 layers whose output is written as float."""
    count, stays_int8 = 0, set()
    for node in graph:
        if node.op_type == _Q and variables(node):
            maker = operands(node)[0].producer()
            layers = set(filter(is_int8, layers_behind(operands(node)[0])))
            stays_int8 |= layers
            count += not layers and not (maker and _moves_dequantised(maker))
    return count + sum(is_int8(node) and node not in stays_int8 for node in graph)


def _moves_dequantised(node: ir.Node) -> bool:
    return moves_int8(node) and all(made_by(value, _DQ) for value in data_inputs(node))


def untouched_by_int8(graph: ir.Graph, blocks: Iterable[Block]) -> list[Block]:
    """The PConvs whose convolutions read nothing that has been through Q/DQ since the layer before."""
    nodes = {node.name: node for node in graph}

    def is_clear(name: str) -> bool:
        return not any(made_by(value, _DQ) for source in operands(nodes[name]) for value in upstream(source))

    return [block for block in blocks if block.convolutions and all(map(is_clear, block.convolutions))]


def _is_symmetric(node: ir.Node) -> bool:
    zero = constant(node, 2)
    return zero is not None and zero.dtype == np.int8 and not zero.any()


def require_symmetric(graph: ir.Graph) -> None:
    if others := [label(node) for node in graph if node.op_type in (_Q, _DQ) and not _is_symmetric(node)]:
        raise DeploykitError(
            f"TensorRT reads only INT8 with a zero point of 0, and the file has other Q/DQ: {listing(others, 3)}.",
            "Give the model from before it was quantised, or use --target onnxruntime or openvino.",
        )


def violations(graph: ir.Graph, target: TargetSpec) -> list[str]:
    return [f"{label(node)}: {rule}" for node in graph for rule in _broken_rules(node, target)]


def _broken_rules(node: ir.Node, target: TargetSpec) -> Iterator[str]:
    if node.op_type in (_Q, _DQ):
        scale = constant(node, 1)
        if not _is_symmetric(node) or "axis" not in node.attributes:
            yield "Q/DQ needs an axis, and an INT8 zero point of 0"
        if scale is None or not (np.isfinite(scale) & (scale > 0)).all():
            yield "a scale is not a number above 0"
        elif node.op_type == _Q and variables(node) and scale.size > 1:
            yield "an activation has more than one scale"
        if node.op_type == _Q and made_by(operands(node)[0], "Pad"):
            yield "Q/DQ lies between a Pad and its Conv"
    elif node.op_type == "Conv":
        if any(made_by(value, _DQ) for value in operands(node)) and not is_int8(node):
            yield "only one of the input and the weights is INT8"
        if is_int8(node) and is_depthwise(node) and not target.int8.depthwise:
            yield f"{target.name} fails to build INT8 depthwise convolutions"
    elif node.op_type in NON_LINEAR | {"Mul"}:
        if any(made_by(value, _DQ) for value in operands(node)):
            yield "Q/DQ lies between a layer and its activation"
    elif moves_int8(node):
        sides = [side for side in (*node.predecessors(), *node.successors()) if side.op_type in (_Q, _DQ)]
        if len({np.asarray(constant(side, 1)).tobytes() for side in sides}) > 1:
            yield f"the scales around a {node.op_type} differ"
