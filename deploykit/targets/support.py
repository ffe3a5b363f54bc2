"""Which of a graph's nodes a target cannot run."""

import onnx_ir as ir

from deploykit.core.errors import DeploykitError, listing
from deploykit.core.options import Precision
from deploykit.core.signature import Signature
from deploykit.core.target import TargetSpec
from deploykit.onnxkit.nodes import attribute, constant, operands, shape_of
from deploykit.onnxkit.provenance import label

_LARGEST_TOP_K = 3840


def unsupported(graph: ir.Graph, target: TargetSpec) -> list[str]:
    """Each as an operator and the module that it is in."""
    if target.operators is None:
        return []
    found = (
        (node, node.op_type if node.domain or node.op_type not in target.operators else _beyond_limits(node))
        for node in graph.all_nodes()
    )
    return list(dict.fromkeys(f"{what} in {label(node)}" for node, what in found if what))


def require_precision(target: TargetSpec, precision: Precision) -> None:
    if precision not in target.precisions:
        raise DeploykitError(
            f"The {target.name} target has no {precision}.",
            f"Choose {' or '.join(target.precisions)}, or another --target.",
        )


def require_ends(signature: Signature, target: TargetSpec) -> None:
    plain = all(
        port.shape[:1] == (1,) and port.dtype == "float32" and not port.dynamic_axes for port in signature.inputs
    )
    if target.plain_ends and (signature.top_k or not plain):
        raise DeploykitError(
            f"The {target.name} target takes one FP32 input of a fixed size at a time, and has no TopK.",
            "Drop --batch, --dynamic, --raw-input and --top-k.",
        )


def require_support(graph: ir.Graph, target: TargetSpec) -> None:
    if problems := unsupported(graph, target):
        raise DeploykitError(
            f"The {target.name} target cannot run {listing(problems, 5)}.",
            "Replace that in the model's code, or choose another --target: `deploykit inspect` shows which can.",
        )


def _beyond_limits(node: ir.Node) -> str | None:
    """TensorRT has these operators, but not in these forms."""
    match node.op_type:
        case "ScatterND" | "ScatterElements" if attribute(node, "reduction", "none") != "none":
            return f"{node.op_type} with a reduction"
        case "MaxPool" if set(attribute(node, "dilations", [1])) != {1} or any(
            each.uses() for each in node.outputs[1:]
        ):
            return "MaxPool with dilation or indices"
        case "Resize" if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
            return "Resize with a crop"
        case "GridSample" if len(shape_of(operands(node)[0])) > 4:
            return "GridSample of a volume"
        case "TopK" if (count := constant(node, 1)) is not None and count.max() > _LARGEST_TOP_K:
            return f"TopK of more than {_LARGEST_TOP_K}"
    return None
