"""Loads an ONNX file as the source. The file itself is then the reference."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import TensorSpec
from deploykit.data.arrays import matched
from deploykit.onnxkit import files, half, provenance
from deploykit.onnxkit.nodes import fixed_sizes, name_of
from deploykit.onnxkit.opsets import with_opset
from deploykit.onnxkit.session import Session
from deploykit.sources.options import SourceOptions
from deploykit.sources.source import (
    OPSET,
    Hints,
    Source,
    as_names,
    as_pair,
    as_task,
    fitted_to_frame,
    require_input_size,
    require_no_arch,
)


def load_onnx(path: Path, options: SourceOptions) -> Source:
    """Reads the file as FP32. Any open axes are fixed, unless `--dynamic` is given."""
    require_no_arch(options, path)
    model = files.load(path)
    hints = recorded_hints(model.metadata_props)
    were_fp16 = half.cast_to_fp32(model)
    if were_fp16:
        note = f"{path.name} is FP16. It is read as FP32, and its inputs and outputs become FP32 too."
        hints = replace(hints, notes=(note,))
    model.metadata_props.clear()
    reference = Session(model)

    graph = model.graph
    samples = _samples_for(graph, options)
    specs = tuple(_input_spec(value, hints, options, samples.get(name_of(value))) for value in graph.inputs)
    require_input_size(specs)
    has_open_axes = any(value.shape is not None and value.shape.is_dynamic() for value in graph.inputs)
    if (options.dynamic or options.dynamic_batch) and not any(spec.dynamic_axes for spec in specs):
        flag = "--dynamic" if options.dynamic else "--dynamic-batch"
        raise DeploykitError(f"{path} has fixed shapes, which {flag} cannot undo.", "Export from the checkpoint.")
    if has_open_axes and not options.dynamic:
        _fix_input_shapes(graph, specs)
    provenance.stamp(graph)
    traced_model = with_opset(files.inferred(model), OPSET)
    return Source(traced_model, reference, specs, hints, has_own_reference=False)


def _samples_for(graph: ir.Graph, options: SourceOptions) -> Tensors:
    """Returns the arrays of --data under the names of the graph's inputs, or none if it has no arrays."""
    arrays = options.sample_arrays
    return matched(arrays, [name_of(value) for value in graph.inputs]) if arrays else {}


def _fix_input_shapes(graph: ir.Graph, specs: Sequence[TensorSpec]) -> None:
    """Gives the inputs these shapes, and clears the sizes of the outputs so that they are inferred again."""
    for value, spec in zip(graph.inputs, specs, strict=True):
        value.shape = ir.Shape(["batch" if axis in spec.dynamic_axes else size for axis, size in enumerate(spec.shape)])
    for value in graph.outputs:
        if value.shape:
            value.shape = ir.Shape([None] * value.shape.rank())


def recorded_hints(metadata: dict[str, str]) -> Hints:
    """Reads the hints that Ultralytics writes into a file's metadata, as Python literals."""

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


def _sizes_by_axis(rank: int, batch: int | None, image_size: tuple[int, int] | None) -> dict[int, int]:
    """Returns the size of each axis that a batch size and an image size settle, in an input of this rank."""
    sizes = {}
    if batch and rank > 0:
        sizes[0] = batch
    if image_size and rank == 4:
        sizes[2], sizes[3] = image_size
    return sizes


def _input_spec(value: ir.Value, hints: Hints, options: SourceOptions, sample: Array | None) -> TensorSpec:
    """Returns an input's spec. An open axis takes its size from the options, or else the sample, or else the hints."""
    declared = fixed_sizes(value)
    asked = _sizes_by_axis(len(declared), options.batch, options.imgsz)
    if any(declared[axis] not in (None, size) for axis, size in asked.items()):
        raise DeploykitError(
            f"The file's input {value.name} is fixed at {value.shape}, which --imgsz and --batch cannot change.",
            "Drop those options, or export from the checkpoint.",
        )
    defaults = _sizes_by_axis(len(declared), 1, hints.size)
    if sample is not None:
        defaults.update(enumerate(sample.shape[1:], start=1))
    chosen = defaults | asked
    if len(declared) == 4 and declared[2] is declared[3] is None and {2, 3} <= chosen.keys():
        chosen[2], chosen[3] = fitted_to_frame((chosen[2], chosen[3]), hints, options)
    shape = tuple(size or chosen.get(axis, 0) for axis, size in enumerate(declared))
    if 0 in shape or value.dtype is None:
        raise DeploykitError(
            f"The file's input {value.name} has the open shape {value.shape}.",
            "Give --imgsz, or samples with --data FILE.npz.",
        )
    open_axes = tuple(axis for axis, size in enumerate(declared) if size is None)
    dynamic_axes = tuple(axis for axis in open_axes if options.dynamic or (options.dynamic_batch and axis == 0))
    return TensorSpec(name=name_of(value), shape=shape, dtype=value.dtype.numpy().name, dynamic_axes=dynamic_axes)
