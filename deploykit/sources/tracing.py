"""Traces a PyTorch model into ONNX, with every branch and BatchNorm that it has."""

import io
import warnings

import onnx
import torch
from torch import nn

from deploykit.core.errors import DeploykitError
from deploykit.core.options import SourceOptions
from deploykit.onnxkit import files, provenance
from deploykit.onnxkit.opsets import with_opset
from deploykit.sources.inputs import example_inputs
from deploykit.sources.respelling import Respelling
from deploykit.sources.running import TorchRunner, for_inference, forward
from deploykit.sources.source import DYNAMIC_AXES, OPSET, Hints, Source


def trace(model: nn.Module, hints: Hints, options: SourceOptions) -> Source:
    model = for_inference(model, options.dynamic)
    is_yolo = hints.stride > 1 or bool(hints.names)
    ports, feeds = example_inputs(model, hints, options, "images" if is_yolo else "input")
    examples = tuple(map(torch.from_numpy, feeds.values()))
    count = len(outputs := forward(model, examples))
    output_names = [f"output{index}" for index in range(count)] if is_yolo or count > 1 else ["output"]
    axes = {port.name: {axis: DYNAMIC_AXES[axis] for axis in port.dynamic_axes} for port in ports}
    axes |= {name: {0: "batch"} for name in output_names}
    buffer = io.BytesIO()
    try:
        with warnings.catch_warnings(), torch.no_grad(), Respelling(fixed_size=len(ports[0].dynamic_axes) < 2):
            warnings.simplefilter("ignore")  # It warns of what it may get wrong; the gate finds out what it did.
            torch.onnx.export(
                model,
                examples,
                buffer,  # type: ignore[arg-type]
                input_names=list(feeds),
                output_names=output_names,
                opset_version=OPSET,
                dynamic_axes=axes if options.dynamic else None,
                do_constant_folding=False,
                dynamo=False,  # Several times faster, and it names each node after its module.
            )
    except Exception as error:
        raise DeploykitError(
            f"PyTorch cannot export the model to ONNX: {str(error).splitlines()[0]}",
            "Replace that operation in the model's code with one that ONNX has.",
        ) from error
    # The opset is read back, since the exporter can keep another without saying so.
    raw = with_opset(files.from_proto(files.within_limits(onnx.load_from_string(buffer.getvalue()))), OPSET)
    provenance.stamp(raw.graph)
    raw.ir_version = files.IR_VERSION
    runner = TorchRunner(model, feeds, {name: each.numpy() for name, each in zip(output_names, outputs, strict=True)})
    return Source(raw, runner, tuple(ports), hints, traced=True)
