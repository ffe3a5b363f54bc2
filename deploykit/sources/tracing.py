"""Runs and traces a PyTorch model as it was trained: unfused, in FP32 and in eval mode."""

import io
import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from deploykit.core.errors import DeploykitError
from deploykit.core.options import SourceOptions
from deploykit.core.parallel import CORES
from deploykit.core.record import Tensors
from deploykit.core.signature import Port
from deploykit.onnxkit import files, provenance
from deploykit.onnxkit.opsets import with_opset
from deploykit.sources.respelling import Respelling
from deploykit.sources.source import DYNAMIC_AXES, OPSET, Hints, Source

_YOLO_SIZE = (640, 640)


def _tensors_in(output: object) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(item)


def _forward(model: nn.Module, example: torch.Tensor) -> list[torch.Tensor]:
    try:
        with torch.no_grad():
            outputs = list(_tensors_in(model(example.clone())))  # A forward may write to its input.
    except Exception as error:  # The user's code may raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not Path(frame.filename).is_relative_to(Path(torch.__file__).parent)][-1]
        raise DeploykitError(
            f"The model fails on a {list(example.shape)} input, at {theirs.filename}:{theirs.lineno}: {error!r}.",
            "Check --imgsz, and that --code names the same code that trained it.",
        ) from error
    if not outputs:
        raise DeploykitError("The model returns no tensors.", "Make its forward return a tensor, or a tuple of them.")
    return outputs


@dataclass(frozen=True)
class TorchRunner:
    model: nn.Module
    output_names: list[str]

    def __call__(self, feeds: Tensors) -> Tensors:
        (images,) = feeds.values()
        threads = torch.get_num_threads()
        torch.set_num_threads(max(CORES // 2, 1))  # ONNX Runtime runs beside it, and threads that share a core spin.
        try:
            outputs = _forward(self.model, torch.from_numpy(images))
        finally:
            torch.set_num_threads(threads)
        return {name: output.numpy() for name, output in zip(self.output_names, outputs, strict=True)}


def _for_inference(model: nn.Module, dynamic: bool) -> nn.Module:
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    for module in model.modules():
        # A YOLO head with this switch returns its predictions alone. Its anchors are cached from training, in FP16.
        if isinstance(getattr(module, "export", None), bool):
            vars(module).update(export=True, format="onnx", dynamic=dynamic, shape=None)
    return model.float().eval()


def _input_shape(model: nn.Module, hints: Hints, options: SourceOptions) -> tuple[int, ...]:
    size = options.size or hints.size or (_YOLO_SIZE if hints.stride > 1 else None)
    if size is None:
        raise DeploykitError("The checkpoint does not record an image size.", "Give it with --imgsz.")
    if size == options.size and any(side % hints.stride for side in size):
        below, above = (
            "x".join(str(max(int(to(side / hints.stride)), 1) * hints.stride) for side in size)
            for to in (np.floor, np.ceil)
        )
        raise DeploykitError(
            f"--imgsz {size[0]}x{size[1]} is not a multiple of the model's stride, {hints.stride}.",
            f"Use {below} or {above}.",
        )
    channels = next((module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)), 3)
    # Training rounds a recorded size up to the stride. A stem that reads more than four channels has folded pixels in.
    return (
        options.batch or 1,
        channels if channels <= 4 else 3,
        *(-(-side // hints.stride) * hints.stride for side in size),
    )


def _with_dynamic_axes(model: nn.Module, port: Port, stride: int) -> Port:
    """Batch, height and width; or the batch alone, where the network only takes the size that it was made for."""
    free = port.model_copy(update={"dynamic_axes": tuple(DYNAMIC_AXES)})
    try:
        _forward(model, torch.zeros(free.grown(stride).shape))
    except DeploykitError:
        return port.model_copy(update={"dynamic_axes": (0,)})
    return free


def trace(model: nn.Module, hints: Hints, options: SourceOptions) -> Source:
    model = _for_inference(model, options.dynamic)
    example = torch.rand(_input_shape(model, hints, options), generator=torch.Generator().manual_seed(0))
    outputs = _forward(model, example)
    is_yolo = hints.stride > 1 or bool(hints.names)
    input_name = "images" if is_yolo else "input"
    output_names = [f"output{index}" for index in range(len(outputs))] if is_yolo or len(outputs) > 1 else ["output"]
    port = Port(name=input_name, shape=tuple(example.shape))
    if options.dynamic:
        port = _with_dynamic_axes(model, port, hints.stride)
    axes = {input_name: {axis: DYNAMIC_AXES[axis] for axis in port.dynamic_axes}} | {
        name: {0: "batch"} for name in output_names
    }
    buffer = io.BytesIO()
    try:
        with warnings.catch_warnings(), torch.no_grad(), Respelling(fixed_size=len(port.dynamic_axes) < 2):
            warnings.simplefilter(
                "ignore"
            )  # The tracer warns of what it may get wrong; the gate finds out what it did.
            torch.onnx.export(
                model,
                (example,),
                buffer,  # type: ignore[arg-type]
                input_names=[input_name],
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
    raw = with_opset(files.from_proto(onnx.load_from_string(buffer.getvalue())), OPSET)
    provenance.stamp(raw.graph)
    raw.ir_version = files.IR_VERSION
    return Source(raw, TorchRunner(model, output_names), (port,), hints, traced=True)
