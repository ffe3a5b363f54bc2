"""The layers that pruning narrows and retrains: each Conv and Gemm whose weights are constants."""

import numpy as np
import onnx_ir as ir

from deploykit.core.record import Array
from deploykit.onnxkit.nodes import add_constant, attribute, constant, operands, variables
from deploykit.onnxkit.operators import Trait, has_trait
from deploykit.passes.rewrite.flow import layer_of
from deploykit.passes.rewrite.reading import forget

KERNEL, BIAS = 1, 2  # These are their positions among a layer's inputs.


def is_layer(node: ir.Node) -> bool:
    """Returns whether the node is a layer in the form that `standardize_layers` gives it."""
    if not has_trait(node, Trait.KERNEL_BY_OUTPUT) or variables(node) != operands(node)[:1]:
        return False
    bias = constant(node, BIAS)
    is_plain = attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID") and not attribute(node, "transA")
    return is_plain and bias is not None and bias.ndim == 1


def is_dense(node: ir.Node) -> bool:
    """Returns whether the node is a layer in which every output channel reads every input channel."""
    return is_layer(node) and attribute(node, "group", 1) == 1


def standardize_layers(graph: ir.Graph) -> None:
    """Gives each layer a kernel and a bias that no other node shares, with the output channels first."""
    for node in graph:
        layer = layer_of(node)
        if layer is None:
            continue
        node.resize_inputs(3)
        set_constant(node, KERNEL, layer.affine.kernel.astype(np.float32))
        set_constant(node, BIAS, layer.bias.astype(np.float32))
        if node.op_type == "Gemm":
            node.attributes.clear()
            node.attributes["transB"] = ir.AttrInt64("transB", 1)
    forget(graph)


def set_constant(node: ir.Node, position: int, array: Array) -> None:
    """Gives the node a new constant input. The old one is not changed, since other nodes may read it."""
    assert isinstance(node.graph, ir.Graph)
    node.replace_input_with(position, add_constant(node.graph, array, f"{node.name}/input{position}"))
