"""Which layers Orin's DLA leaves to the GPU, by NVIDIA's published restrictions. A build has the last word."""

from collections import defaultdict

import onnx_ir as ir

from deploykit.onnxkit.nodes import attribute, fixed_sizes, operands, shape_of, variables
from deploykit.onnxkit.provenance import label

_NATIVE = """
    Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose Flatten Gemm Identity LeakyRelu MatMul Max MaxPool
    Min Mul PRelu Relu Reshape Resize Sigmoid Slice Softmax Split Sub Tanh Transpose
"""
_LONGEST_AXIS, _LARGEST_KERNEL, _LARGEST_STRIDE, _LARGEST_WINDOW = 8192, 32, 8, 8


def fallbacks(graph: ir.Graph) -> dict[str, list[str]]:
    """The modules, by reason."""
    if any(None in fixed_sizes(value) for value in graph.inputs):
        return {"it needs fixed shapes": ["the whole model"]}
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for node in graph:
        if reason := _reason(node):
            found[reason][label(node)] = None
    return {reason: list(modules) for reason, modules in found.items()}


def _reason(node: ir.Node) -> str | None:
    shapes = [shape_of(value) for value in (*variables(node), *node.outputs)]
    if node.op_type not in _NATIVE.split():
        return f"it has no {node.op_type}"
    if max((size for shape in shapes for size in shape[1:]), default=0) > _LONGEST_AXIS:
        return f"an axis is longer than {_LONGEST_AXIS}"
    match node.op_type:
        case "Conv" | "ConvTranspose" if max(shape_of(operands(node)[1])[2:]) > _LARGEST_KERNEL:
            return f"a kernel is larger than {_LARGEST_KERNEL}"
        case "Conv" if max(attribute(node, "strides", [1])) > _LARGEST_STRIDE:
            return f"a stride is larger than {_LARGEST_STRIDE}"
        case "ConvTranspose" if any(attribute(node, "pads", ())) or attribute(node, "group", 1) > 1:
            return "a transposed convolution has padding or groups"
        case "MaxPool" | "AveragePool" if max(attribute(node, "kernel_shape")) > _LARGEST_WINDOW:
            return f"a pooling window is larger than {_LARGEST_WINDOW}"
        case "Gemm" | "MatMul" if len(variables(node)) > 1:
            return "it multiplies matrices only by weights"
        case "Concat" if attribute(node, "axis") % len(shapes[0]) != 1:
            return "it joins tensors only along their channels"
        case "Concat" | "Reshape" | "Slice" | "Split" | "Transpose" if {len(shape) for shape in shapes} != {4}:
            return "it moves only 4-D tensors"
        case "Resize" if any(b % a for a, b in zip(shapes[0], shapes[-1], strict=True)):
            return "it resizes only by whole factors"
    return None
