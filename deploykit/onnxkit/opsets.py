"""Changes a model's opset. ONNX's converter goes up; it has no way down from 18, where today's exporters start."""

import onnx
import onnx_ir as ir
from onnx import inliner, version_converter
from onnx_ir.passes import common

from deploykit.core.errors import DeploykitError
from deploykit.onnxkit import provenance
from deploykit.onnxkit.files import IR_VERSION, from_proto, to_proto
from deploykit.onnxkit.nodes import attribute, constant, drop_unused_constants, even_split

_DEFINED_AS_FUNCTIONS = [("", name) for name in ("Gelu", "GroupNormalization", "Mish", "RMSNormalization", "Swish")]
_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def opset_of(model: ir.Model) -> int:
    return model.opset_imports[""]


def with_opset(model: ir.Model, opset: int) -> ir.Model:
    if opset_of(model) == opset:
        return model
    try:
        if opset > opset_of(model):
            converted = from_proto(version_converter.convert_version(to_proto(model), opset))
        else:
            converted = _lowered(model, opset)
    except (RuntimeError, version_converter.ConvertError, onnx.checker.ValidationError, onnx.defs.SchemaError) as error:
        raise DeploykitError(
            f"The graph is opset {opset_of(model)}, and cannot be converted to opset {opset}: {error}",
            f"Give deploykit the checkpoint, or an ONNX file exported with opset {opset}.",
        ) from error
    converted.ir_version = IR_VERSION
    provenance.restore(converted.graph, model.graph)
    return converted


def _lowered(newer: ir.Model, opset: int) -> ir.Model:
    typed = onnx.shape_inference.infer_shapes(to_proto(newer))
    model = from_proto(inliner.inline_selected_functions(typed, _DEFINED_AS_FUNCTIONS, inline_schema_functions=True))
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for node in model.graph.all_nodes():
        if not node.domain:
            _lower_node(node, *(onnx.defs.get_schema(node.op_type, version) for version in (opset_of(newer), opset)))
    drop_unused_constants(model.graph)
    model.opset_imports[""] = opset
    onnx.checker.check_model(to_proto(model))  # It rejects whatever the older opset cannot say.
    return model


def _lower_node(node: ir.Node, new: onnx.defs.OpSchema, old: onnx.defs.OpSchema) -> None:
    if "axes" in old.attributes and "axes" not in new.attributes and (axes := constant(node, 1)) is not None:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes.tolist())
        node.resize_inputs(1)
    if node.op_type == "Split" and "num_outputs" in node.attributes:
        del node.attributes["num_outputs"]
        even_split(node)
    if node.op_type == "GridSample" and (mode := _GRID_MODES.get(attribute(node, "mode"))):
        node.attributes["mode"] = ir.AttrString("mode", mode)
    for name in node.attributes.keys() - old.attributes.keys():
        value, default = attribute(node, name), new.attributes[name].default_value
        is_default = bool(default.name) and value == ir.serde.deserialize_attribute(default).value
        if is_default or (name == "dilations" and set(value) == {1}):
            del node.attributes[name]
