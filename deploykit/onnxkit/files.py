"""Reading and writing ONNX."""

import math
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from deploykit.core import sizes
from deploykit.core.errors import DeploykitError

IR_VERSION = 10  # The first with metadata on nodes, and the last that JetPack 6's ONNX Runtime opens.


def load(path: Path) -> ir.Model:
    too_large = f"The size of {path} in bytes", "Use a smaller model."
    sizes.require_at_most(sizes.WEIGHT_BYTES, path.stat().st_size, *too_large)
    try:
        proto = within_limits(onnx.load(path, format="protobuf", load_external_data=False))
        stored = sum(math.prod(tensor.dims) for tensor in proto.graph.initializer)
        sizes.require_at_most(sizes.WEIGHT_BYTES, 4 * stored, *too_large)
        onnx.load_external_data_for_model(proto, str(path.parent))  # It refuses files outside that folder.
        onnx.checker.check_model(proto)
    except (DecodeError, onnx.checker.ValidationError, ValueError, OSError) as error:
        raise DeploykitError(
            f"{path} is not a valid ONNX file: {error}", "Copy or export it again, with any external data beside it."
        ) from error
    weights = {tensor.name for tensor in proto.graph.initializer}
    for port in [port for port in proto.graph.input if port.name in weights]:  # Old exporters list the weights too.
        proto.graph.input.remove(port)
    proto.ir_version = IR_VERSION
    return from_proto(proto)


def within_limits(proto: onnx.ModelProto) -> onnx.ModelProto:
    remedy = "Look for a long loop in the model's forward, which a trace unrolls."
    sizes.require_at_most(sizes.GRAPH_NODES, len(proto.graph.node), "The number of nodes in the graph", remedy)
    return proto


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """A model whose tensors carry every type and shape that can be inferred."""
    return ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(proto, data_prop=True))


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Drops inner types and shapes, which edits leave stale and every reader infers again."""
    proto = ir.serde.serialize_model(model)
    del proto.graph.value_info[:]
    return proto


def to_bytes(model: ir.Model) -> bytes:
    return bytes(to_proto(model).SerializeToString())


def for_old_readers(model: ir.Model) -> ir.Model:
    """A copy at the lowest IR version that its opset allows, which has no place for metadata on nodes."""
    proto = to_proto(model)
    proto.ir_version = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    for node in proto.graph.node:
        del node.metadata_props[:]
    return from_proto(proto)
