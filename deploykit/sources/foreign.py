"""Prepares an ONNX file from any exporter, so that `check` can compare it with a model."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.signature import Signature, TensorSpec
from deploykit.onnxkit import files, provenance
from deploykit.onnxkit.nodes import fixed_sizes
from deploykit.sources.loading import is_onnx
from deploykit.sources.options import SourceOptions


def load_foreign(path: Path) -> ir.Model:
    """Reads the file, and records which module each node came from."""
    if not is_onnx(path):
        raise DeploykitError(
            f"{path} is a checkpoint, not an export.", "Write `deploykit check MODEL EXPORTED`, in that order."
        )
    model = files.load(path)
    provenance.stamp(model.graph)
    return model


def shaped_like(model: ir.Model, options: SourceOptions, *, can_vary: bool) -> SourceOptions:
    """Returns the options that load the source at the file's own input shape.

    `can_vary` says whether the source can be given dynamic axes, if the file has them.
    """
    first_input = model.graph.inputs[0]
    sizes = fixed_sizes(first_input)
    if len(sizes) != 4:
        return options
    batch, _, height, width = sizes
    size = (height, width) if height and width else None
    size_conflicts = size is not None and options.imgsz not in (None, size)
    batch_conflicts = batch is not None and options.batch not in (None, batch)
    if size_conflicts or batch_conflicts:
        raise DeploykitError(f"The file's input is fixed at {first_input.shape}.", "Drop --imgsz and --batch.")
    is_dynamic = can_vary and None in sizes
    return replace(
        options,
        imgsz=size or options.imgsz,
        batch=batch or options.batch,
        dynamic=is_dynamic,
        dynamic_batch=options.dynamic_batch and not is_dynamic,
    )


def rename_to_match(model: ir.Model, signature: Signature) -> Signature:
    """Renames the file's inputs and outputs to those of the signature, and returns the signature that both satisfy.

    In that signature, an axis stays dynamic only if it is dynamic in the file too.
    """
    graph = model.graph
    if len(graph.inputs) != len(signature.inputs):
        raise DeploykitError(
            f"The file has {len(graph.inputs)} inputs, and the model {len(signature.inputs)}.",
            "Check a file that was exported from this model.",
        )
    _rename_inputs_and_outputs(graph, signature)
    inputs = tuple(map(_with_shared_dynamic_axes, signature.inputs, graph.inputs))
    return signature.model_copy(update={"inputs": inputs})


def _rename_inputs_and_outputs(graph: ir.Graph, signature: Signature) -> None:
    """Pairs the tensors by position, except that outputs are paired by name if the file has all the names."""
    input_names = [spec.name for spec in signature.inputs]
    output_names = [spec.name for spec in signature.outputs]
    outputs = list(graph.outputs)
    outputs_by_name = {value.name: value for value in outputs}
    if all(name in outputs_by_name for name in output_names):
        outputs = [outputs_by_name[name] for name in output_names]
    new_names = dict(zip(graph.inputs, input_names, strict=True))
    new_names.update(zip(outputs, output_names, strict=False))

    # Any tensor that has one of the new names gives it up first.
    computed = [value for node in graph for value in node.outputs]
    for value in (*graph.initializers.values(), *computed):
        if value.name in new_names.values():
            value.name = f"{value.name}/own"
    for value, name in new_names.items():
        value.name = name


def _with_shared_dynamic_axes(spec: TensorSpec, value: ir.Value) -> TensorSpec:
    open_axes = {axis for axis, size in enumerate(fixed_sizes(value)) if size is None}
    shared_axes = tuple(axis for axis in spec.dynamic_axes if axis in open_axes)
    return spec.model_copy(update={"dynamic_axes": shared_axes})
