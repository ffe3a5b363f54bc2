"""Runs a PyTorch model as it was trained: unfused, in FP32 and in eval mode."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from deploykit.core import sizes
from deploykit.core.errors import DeploykitError
from deploykit.core.parallel import CORES
from deploykit.core.record import Tensors


def tensors_in(output: object) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(item)


def forward(model: nn.Module, examples: Sequence[torch.Tensor]) -> list[torch.Tensor]:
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
    example: Tensors  # What it was traced on. The layout and the gate ask for that again.
    example_outputs: Tensors
    kept: Sequence[int]  # Which of the tensors that the model returns are the outputs.

    def __call__(self, feeds: Tensors) -> Tensors:
        if all(np.array_equal(feeds[name], values) for name, values in self.example.items()):
            return self.example_outputs
        threads = torch.get_num_threads()
        torch.set_num_threads(max(CORES // 2, 1))  # ONNX Runtime runs beside it, and threads that share a core spin.
        try:
            outputs = forward(self.model, [torch.from_numpy(feeds[name]) for name in self.example])
        finally:
            torch.set_num_threads(threads)
        if len(outputs) <= max(self.kept):
            raise DeploykitError(
                "The model returns fewer tensors for some inputs than for others.", "Make it return the same ones."
            )
        return {name: outputs[index].numpy() for name, index in zip(self.example_outputs, self.kept, strict=True)}


def for_inference(model: nn.Module) -> nn.Module:
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or "_orig_mod" in model._modules:
        (model,) = model.children()  # The last is torch.compile's wrapper.
    weights = 4 * sum(tensor.numel() for tensor in model.state_dict().values() if isinstance(tensor, torch.Tensor))
    sizes.require_at_most(sizes.WEIGHT_BYTES, weights, "The size of the FP32 weights in bytes", "Use a smaller model.")
    for module in model.modules():
        for name, value in vars(module).items():  # `float()` reaches only parameters and buffers.
            if isinstance(value, torch.Tensor):
                vars(module)[name] = value.cpu().float() if value.is_floating_point() else value.cpu()
        if hasattr(module, "anchors") and isinstance(vars(module).get("shape"), tuple):
            vars(module)["shape"] = None  # A YOLO head then makes its anchors anew. Training cached them in FP16.
    try:
        model.cpu().float().eval()
    except Exception as error:  # An override may raise anything.
        raise DeploykitError(
            f"The model cannot be put in eval mode{_whereabouts(error)}: {error!r}.",
            "Give a method that trains it another name than `train`.",
        ) from error
    return model
