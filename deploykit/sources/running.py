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
    """Yields every tensor in a nest of mappings, lists and tuples, in order."""
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        items = output.values() if isinstance(output, Mapping) else output
        for item in items:
            yield from tensors_in(item)


def outputs_in(returned: object) -> list[torch.Tensor]:
    """Returns the tensors that a forward has returned, in order.

    Of a DETR, only the predictions are taken. It also returns its hidden states and its auxiliary heads.
    """
    if isinstance(returned, Mapping) and "pred_boxes" in returned:
        returned = [returned[name] for name in returned if name == "logits" or str(name).startswith("pred_")]
    return list(tensors_in(returned))


def forward(model: nn.Module, examples: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Runs the model, and returns every tensor that it gives. A failure becomes an error that names the layer."""
    try:
        with torch.no_grad():
            copies = [example.clone() for example in examples]  # A forward may write to its input.
            outputs = outputs_in(model(*copies))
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
    """Returns a clause that names the innermost of the user's modules that was running, or else an empty one.

    The usual cause of a failure is a class from another fork, which the file's path gives away.
    """
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_locals.get("self")
        file = Path(frame.f_code.co_filename)
        if isinstance(module, nn.Module) and not file.is_relative_to(Path(torch.__file__).parent):
            return f", in {type(module).__name__} at {file}:{line}"
    return ""


@dataclass(frozen=True)
class TorchRunner:
    """Runs a PyTorch model on arrays, as the gate's reference.

    It remembers the outputs for the example that was traced, since signature inference and the gate ask for them again.
    """

    model: nn.Module
    example: Tensors
    example_outputs: Tensors
    output_positions: Sequence[int]  # These say which of the tensors that the model returns are the outputs.

    def __call__(self, feeds: Tensors) -> Tensors:
        if all(np.array_equal(feeds[name], values) for name, values in self.example.items()):
            return self.example_outputs
        threads = torch.get_num_threads()
        torch.set_num_threads(max(CORES // 2, 1))  # ONNX Runtime runs beside it, and threads that share a core spin.
        try:
            outputs = forward(self.model, [torch.from_numpy(feeds[name]) for name in self.example])
        finally:
            torch.set_num_threads(threads)
        if len(outputs) <= max(self.output_positions):
            raise DeploykitError(
                "The model returns fewer tensors for some inputs than for others.", "Make it return the same ones."
            )
        arrays = [outputs[position].numpy() for position in self.output_positions]
        return dict(zip(self.example_outputs, arrays, strict=True))


def _is_wrapper(model: nn.Module) -> bool:
    is_compiled = "_orig_mod" in model._modules
    return is_compiled or isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)


def _require_weight_size(model: nn.Module) -> None:
    weight_count = sum(tensor.numel() for tensor in model.state_dict().values() if isinstance(tensor, torch.Tensor))
    what = "The size of the FP32 weights in bytes"
    sizes.require_at_most(sizes.WEIGHT_BYTES, torch.float32.itemsize * weight_count, what, "Use a smaller model.")


def _convert_plain_attributes(module: nn.Module) -> None:
    """Brings to the CPU and to FP32 the tensors that `float()` misses, since they are not parameters or buffers."""
    attributes = vars(module)
    for name, value in attributes.items():
        if isinstance(value, torch.Tensor):
            attributes[name] = value.cpu().float() if value.is_floating_point() else value.cpu()
    if hasattr(module, "anchors") and isinstance(attributes.get("shape"), tuple):
        attributes["shape"] = None  # A YOLO head then makes its anchors anew. Training cached them in FP16.


def prepare_for_inference(model: nn.Module) -> nn.Module:
    """Puts the network on the CPU, in FP32 and in eval mode, in place. It returns it without any wrappers."""
    while _is_wrapper(model):
        (model,) = model.children()
    _require_weight_size(model)
    for module in model.modules():
        _convert_plain_attributes(module)
    try:
        model.cpu().float().eval()
    except Exception as error:  # An override may raise anything.
        raise DeploykitError(
            f"The model cannot be put in eval mode{_whereabouts(error)}: {error!r}.",
            "Give a method that trains it another name than `train`.",
        ) from error
    return model
