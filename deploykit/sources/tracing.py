"""Runs and traces a PyTorch model as it was trained: unfused, in FP32 and in eval mode."""

import inspect
import io
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from deploykit.core import sizes
from deploykit.core.errors import DeploykitError
from deploykit.core.options import SourceOptions
from deploykit.core.parallel import CORES
from deploykit.core.record import Tensors
from deploykit.core.signature import Port
from deploykit.data.arrays import is_npz, read_arrays
from deploykit.data.batches import probe
from deploykit.onnxkit import files, provenance
from deploykit.onnxkit.opsets import with_opset
from deploykit.sources.respelling import Respelling
from deploykit.sources.source import DYNAMIC_AXES, OPSET, Hints, Source, require_input_size

_YOLO_SIZE = (640, 640)


def tensors_in(output: object) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(item)


def _forward(model: nn.Module, examples: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    try:
        with torch.no_grad():
            outputs = list(tensors_in(model(*(each.clone() for each in examples))))  # A forward may write to its input.
    except Exception as error:  # The user's code may raise anything.
        shapes = ", ".join(str(list(each.shape)) for each in examples)
        raise DeploykitError(
            f"The model fails on a {shapes} input{_whereabouts(error)}: {error!r}.",
            "Check --imgsz, and that --code names the same code that trained it. Other inputs need --data FILE.npz.",
        ) from error
    if not outputs:
        raise DeploykitError("The model returns no tensors.", "Make its forward return a tensor, or a tuple of them.")
    return outputs


def _whereabouts(error: Exception) -> str:
    """The innermost of the user's classes that was running. One from another fork is the usual cause."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module, file = frame.f_locals.get("self"), Path(frame.f_code.co_filename)
        if isinstance(module, nn.Module) and not file.is_relative_to(Path(torch.__file__).parent):
            return f", in {type(module).__name__} at {file}:{line}"
    return ""


@dataclass(frozen=True)
class TorchRunner:
    model: nn.Module
    input_names: list[str]
    output_names: list[str]

    def __call__(self, feeds: Tensors) -> Tensors:
        threads = torch.get_num_threads()
        torch.set_num_threads(max(CORES // 2, 1))  # ONNX Runtime runs beside it, and threads that share a core spin.
        try:
            outputs = _forward(self.model, [torch.from_numpy(feeds[name]) for name in self.input_names])
        finally:
            torch.set_num_threads(threads)
        return {name: output.numpy() for name, output in zip(self.output_names, outputs, strict=True)}


def _for_inference(model: nn.Module, dynamic: bool) -> nn.Module:
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or "_orig_mod" in model._modules:
        (model,) = model.children()  # The last is torch.compile's wrapper.
    weights = 4 * sum(tensor.numel() for tensor in model.state_dict().values() if isinstance(tensor, torch.Tensor))
    sizes.require_at_most(sizes.WEIGHT_BYTES, weights, "The size of the FP32 weights in bytes", "Use a smaller model.")
    for module in model.modules():
        for name, value in vars(module).items():  # `float()` reaches only parameters and buffers.
            if isinstance(value, torch.Tensor):
                vars(module)[name] = value.cpu().float() if value.is_floating_point() else value.cpu()
        # A YOLO head with this switch returns its predictions alone. Its anchors are cached from training, in FP16.
        if isinstance(getattr(module, "export", None), bool):
            vars(module).update(export=True, format="onnx", dynamic=dynamic, shape=None)
    model.cpu().float().eval()  # An override may not return the module.
    return model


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
        _forward(model, [torch.zeros(free.grown(stride).shape)])
    except DeploykitError:
        return port.model_copy(update={"dynamic_axes": (0,)})
    return free


def _image_input(model: nn.Module, hints: Hints, options: SourceOptions, name: str) -> list[Port]:
    require_input_size([port := Port(name=name, shape=_input_shape(model, hints, options))])
    return [_with_dynamic_axes(model, port, hints.stride) if options.dynamic else port]


def _inputs_like(samples: Tensors, model: nn.Module, options: SourceOptions) -> list[Port]:
    """In the order of the forward's arguments if the arrays are named after those, and else in the file's."""
    arguments = [name for name in inspect.signature(model.forward).parameters if name in samples]
    ports = [
        Port(
            name=name,
            shape=(options.batch or 1, *samples[name].shape[1:]),
            dtype="float32" if samples[name].dtype.kind == "f" else samples[name].dtype.name,
            dynamic_axes=(0,) if options.dynamic else (),
        )
        for name in (arguments if len(arguments) == len(samples) else samples)
    ]
    require_input_size(ports)
    return ports


def trace(model: nn.Module, hints: Hints, options: SourceOptions) -> Source:
    model = _for_inference(model, options.dynamic)
    is_yolo = hints.stride > 1 or bool(hints.names)
    if options.data and is_npz(options.data):
        ports = _inputs_like(samples := read_arrays(options.data), model, options)
        feeds = {port.name: np.resize(samples[port.name], port.shape).astype(port.dtype) for port in ports}
    else:
        feeds = probe(ports := _image_input(model, hints, options, "images" if is_yolo else "input"), None, 0).feeds
    examples = tuple(map(torch.from_numpy, feeds.values()))
    count = len(_forward(model, examples))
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
    return Source(raw, TorchRunner(model, list(feeds), output_names), tuple(ports), hints, traced=True)
