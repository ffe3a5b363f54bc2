"""Traces a PyTorch model into ONNX, with every branch and BatchNorm that it has."""

import io
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import onnx
import onnx_ir as ir
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from deploykit.core.errors import DeploykitError
from deploykit.core.signature import TensorSpec
from deploykit.onnxkit import files, provenance
from deploykit.onnxkit.opsets import with_opset
from deploykit.sources.branches import ValueReads, only_validates
from deploykit.sources.export_switch import find_outputs, switched
from deploykit.sources.inputs import example_inputs
from deploykit.sources.options import SourceOptions
from deploykit.sources.respelling import Respelling
from deploykit.sources.running import TorchRunner, forward, outputs_in, prepare_for_inference
from deploykit.sources.source import DYNAMIC_AXES, OPSET, Hints, Source


def trace(model: nn.Module, hints: Hints, options: SourceOptions) -> Source:
    """Returns the model's traced graph, with the model itself as the reference. It puts the model in eval mode."""
    model = prepare_for_inference(model)
    # A YOLO model's inputs and outputs get the names that Ultralytics gives them.
    is_yolo = hints.stride > 1 or bool(hints.names)
    specs, feeds = example_inputs(model, hints, options, "images" if is_yolo else "input")
    examples = tuple(map(torch.from_numpy, feeds.values()))
    returned = forward(model, examples)
    outputs = find_outputs(model, examples, returned)
    output_names = _output_names(len(outputs.positions), is_yolo=is_yolo)

    reads = ValueReads()
    with switched(model, export=outputs.by_switch, dynamic=options.dynamic):
        with ExitStack() as hooks:
            if not outputs.by_switch:
                hooks.enter_context(_returning(model, outputs.positions))
            hooks.enter_context(reads.watching(model))
            hooks.enter_context(_with_own_defaults(model, len(examples)))
            content = _to_onnx(model, examples, specs, output_names)
        frozen_branches = [str(line) for line in reads.lines if not only_validates(line, model, examples)]
    traced_model = _read_trace(content)

    arrays = [returned[position].numpy() for position in outputs.positions]
    example_outputs = dict(zip(output_names, arrays, strict=True))
    return Source(
        traced_model=traced_model,
        reference=TorchRunner(model, feeds, example_outputs, outputs.positions),
        inputs=tuple(specs),
        hints=replace(hints, notes=(*hints.notes, *outputs.notes)),
        has_own_reference=True,
        frozen_branches=tuple(dict.fromkeys(frozen_branches)),
    )


def _output_names(count: int, *, is_yolo: bool) -> list[str]:
    if is_yolo or count > 1:
        return [f"output{index}" for index in range(count)]
    return ["output"]


def _read_trace(content: bytes) -> ir.Model:
    proto = files.within_limits(onnx.load_from_string(content))
    # The opset is read back, since the exporter can keep another without saying so.
    model = with_opset(files.from_proto(proto), OPSET)
    provenance.stamp(model.graph)
    model.ir_version = files.IR_VERSION
    return model


def _with_own_defaults(model: nn.Module, input_count: int) -> RemovableHandle:
    """Hooks the model so that it gets only its inputs. The exporter would make inputs of its defaults too."""
    return model.register_forward_pre_hook(lambda _, arguments: arguments[:input_count], prepend=True)


def _returning(model: nn.Module, positions: Sequence[int]) -> RemovableHandle:
    """Hooks the model so that it returns only these of its tensors. A wrapper would change every module's path."""

    def pick(_: nn.Module, __: object, output: object) -> tuple[torch.Tensor, ...]:
        tensors = outputs_in(output)
        return tuple(tensors[position] for position in positions)

    return model.register_forward_hook(pick)


def _to_onnx(
    model: nn.Module, examples: tuple[torch.Tensor, ...], specs: Sequence[TensorSpec], output_names: list[str]
) -> bytes:
    axes = {spec.name: {axis: DYNAMIC_AXES[axis] for axis in spec.dynamic_axes} for spec in specs}
    axes |= {name: {0: "batch"} for name in output_names}
    has_fixed_size = len(specs[0].dynamic_axes) < 2  # At most the batch is dynamic.
    buffer = io.BytesIO()
    try:
        with warnings.catch_warnings(), torch.no_grad(), Respelling(fixed_size=has_fixed_size):
            warnings.simplefilter("ignore")  # It warns of what it may get wrong; the gate finds out what it did.
            torch.onnx.export(
                model,
                examples,
                buffer,  # type: ignore[arg-type]
                input_names=[spec.name for spec in specs],
                output_names=output_names,
                opset_version=OPSET,
                dynamic_axes=axes if specs[0].dynamic_axes else None,
                do_constant_folding=False,
                dynamo=False,  # The TorchScript exporter is several times faster, and names nodes after modules.
            )
    except Exception as error:  # The exporter runs the user's code, which may raise anything.
        raise DeploykitError(
            f"PyTorch cannot export the model to ONNX: {str(error).splitlines()[0]}",
            "Replace that operation in the model's code with one that ONNX has.",
        ) from error
    return buffer.getvalue()
