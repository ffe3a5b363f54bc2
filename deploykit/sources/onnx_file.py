"""An ONNX file as the source. The file itself is then the reference."""

import ast
from pathlib import Path

import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.options import SourceOptions
from deploykit.core.signature import Port
from deploykit.onnxkit import files, provenance
from deploykit.onnxkit.nodes import fixed_sizes, name_of
from deploykit.onnxkit.opsets import with_opset
from deploykit.onnxkit.session import Session
from deploykit.sources.source import OPSET, Hints, Source, as_names, as_pair, as_task


def load_onnx(path: Path, options: SourceOptions) -> Source:
    if options.arch:
        raise DeploykitError(f"{path} holds a whole network, so --arch has no use.", "Drop --arch.")
    model = files.load(path)
    _require_fp32(model, path)
    reference, hints = Session(model), _recorded(model.metadata_props)
    graph = model.graph
    fed = graph.inputs
    inputs = tuple(_port(value, hints, options) for value in fed)
    dynamic = any(value.shape is not None and value.shape.is_dynamic() for value in fed)
    if options.dynamic and not dynamic:
        raise DeploykitError(f"{path} has fixed shapes, which --dynamic cannot undo.", "Export from the checkpoint.")
    if dynamic and not options.dynamic:
        for value, port in zip(fed, inputs, strict=True):
            value.shape = ir.Shape(port.shape)
        for value in graph.outputs:
            value.shape = value.shape and ir.Shape([None] * value.shape.rank())
    provenance.stamp(graph)
    raw = with_opset(files.from_proto(files.to_proto(model)), OPSET)
    return Source(raw, reference, inputs, hints, traced=False)


def _require_fp32(model: ir.Model, path: Path) -> None:
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    quantised = any(node.op_type == "DequantizeLinear" for node in model.graph)
    if quantised or any(value.dtype == ir.DataType.FLOAT16 for value in values):
        raise DeploykitError(
            f"{path} is already {'quantised' if quantised else 'FP16'}.",
            "Give the checkpoint, or an FP32 export of it.",
        )


def _recorded(metadata: dict[str, str]) -> Hints:
    """Ultralytics writes its metadata as Python literals."""

    def literal(key: str) -> object:
        try:
            return ast.literal_eval(metadata.get(key, "None"))
        except (ValueError, SyntaxError):
            return None

    stride = literal("stride")
    return Hints(
        size=as_pair(literal("imgsz")),
        task=as_task(metadata.get("task")),
        names=as_names(literal("names")),
        keypoints=as_pair(literal("kpt_shape")),
        stride=stride if isinstance(stride, int) else 1,
    )


def _port(value: ir.Value, hints: Hints, options: SourceOptions) -> Port:
    declared = fixed_sizes(value)
    asked = dict(zip((2, 3), options.size or (), strict=False)) if len(declared) == 4 else {}
    asked |= {0: options.batch} if options.batch and declared else {}
    if any(declared[axis] not in (None, size) for axis, size in asked.items()):
        raise DeploykitError(
            f"The file's input {value.name} is fixed at {value.shape}, which --imgsz and --batch cannot change.",
            "Drop those options, or export from the checkpoint.",
        )
    defaults = {0: 1} | (dict(zip((2, 3), hints.size, strict=True)) if hints.size and len(declared) == 4 else {})
    shape = [size or asked.get(axis) or defaults.get(axis, 0) for axis, size in enumerate(declared)]
    if not all(shape) or value.dtype is None:
        raise DeploykitError(f"The file's input {value.name} has the open shape {value.shape}.", "Give --imgsz.")
    dynamic_axes = tuple(axis for axis, size in enumerate(declared) if size is None and options.dynamic)
    return Port(name=name_of(value), shape=tuple(shape), dtype=value.dtype.numpy().name, dynamic_axes=dynamic_axes)
