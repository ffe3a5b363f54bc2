"""Finds the shape of every tensor in a graph, for one set of inputs."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from deploykit.core.record import Tensors
from deploykit.onnxkit import files
from deploykit.onnxkit.nodes import MEASURED_SHAPE, name_of
from deploykit.onnxkit.session import OrtRuntime, Session, add_outputs, library, session_options


def annotate_shapes(model: ir.Model, feeds: Tensors) -> None:
    """Records, for `shape_of`, the shape that each tensor has on these inputs.

    Where ONNX's shape inference falls short, ONNX Runtime's is asked. The graph is run only if that falls short too.
    """
    computed = [value for node in model.graph for value in node.outputs if value.name]
    unknown = [value for value in (*model.graph.inputs, *computed) if not _has_static_shape(value)]
    if not unknown:
        return
    shapes = _shapes_by_constant_folding(model, unknown, feeds)
    if shapes is None:
        _annotate_by_running(model, unknown, feeds)
        return
    for value, shape in shapes.items():
        value.meta[MEASURED_SHAPE] = shape


def _has_static_shape(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def _shapes_by_constant_folding(
    model: ir.Model, unknown: Sequence[ir.Value], feeds: Tensors
) -> dict[ir.Value, tuple[int, ...]] | None:
    """Returns the shape of each of these tensors, or None if any of them stays open.

    ONNX Runtime works out the arithmetic on shapes as it loads a graph, which needs neither the weights nor a run.
    """
    proto, _ = files.without_weights(model)
    for spec in proto.graph.input:
        if spec.name in feeds:
            element_type = spec.type.tensor_type.elem_type
            spec.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type, feeds[spec.name].shape))
    for spec in proto.graph.output:
        spec.type.tensor_type.ClearField("shape")
    add_outputs(proto, map(name_of, unknown))
    options = session_options(1)
    options.graph_optimization_level = library().GraphOptimizationLevel.ORT_ENABLE_BASIC
    reported = {spec.name: spec.shape for spec in OrtRuntime(proto, options).session.get_outputs()}
    shapes = {}
    for value in unknown:
        shape = tuple(reported[value.name])
        # It reports an empty shape both for a scalar and for an unknown rank, so only a known scalar can be trusted.
        is_known_scalar = value.shape is not None and value.shape.rank() == 0
        has_rank = bool(shape) or is_known_scalar
        if value.dtype is None or not has_rank or not all(isinstance(size, int) for size in shape):
            return None
        shapes[value] = shape
    return shapes


def _annotate_by_running(model: ir.Model, unknown: Sequence[ir.Value], feeds: Tensors) -> None:
    taps = [name_of(value) for value in unknown if value.producer()]
    tensors = feeds | Session(model, taps, optimize=False)(feeds)
    for value in unknown:
        measured = tensors[name_of(value)]
        if hasattr(measured, "shape"):  # A sequence has none.
            value.meta[MEASURED_SHAPE] = measured.shape
            value.dtype = ir.DataType.from_numpy(measured.dtype)
