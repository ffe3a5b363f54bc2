"""Makes the inputs that a PyTorch model is traced on: images of its own size, or arrays like the user's samples."""

import inspect
from itertools import takewhile

import numpy as np
import torch
from torch import nn

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Tensors
from deploykit.core.signature import TensorSpec
from deploykit.data.arrays import are_positional, matched, without_labels
from deploykit.data.probes import probe
from deploykit.sources.options import SourceOptions
from deploykit.sources.running import forward
from deploykit.sources.source import DYNAMIC_AXES, Hints, fitted_to_frame, require_input_size, round_up

# This is Ultralytics' default size. It is taken for a model that records a stride but no size.
_YOLO_SIZE = (640, 640)
# An image has at most this many channels, as RGBA does. A first convolution that reads more follows a space-to-depth
# layer such as YOLOv5's Focus, and the model is taken to read RGB.
_MOST_IMAGE_CHANNELS = 4


def _require_multiple_of_stride(size: tuple[int, int], stride: int) -> None:
    if all(side % stride == 0 for side in size):
        return
    below = "x".join(str(max(side // stride, 1) * stride) for side in size)
    above = "x".join(str(round_up(side, stride)) for side in size)
    height, width = size
    raise DeploykitError(
        f"--imgsz {height}x{width} is not a multiple of the model's stride, {stride}.", f"Use {below} or {above}."
    )


def _image_size(hints: Hints, options: SourceOptions) -> tuple[int, int]:
    if options.imgsz:
        _require_multiple_of_stride(options.imgsz, hints.stride)
        return options.imgsz
    if not hints.size and hints.stride <= 1:
        raise DeploykitError("The checkpoint does not record an image size.", "Give it with --imgsz.")
    height, width = hints.size or _YOLO_SIZE
    # Training rounds a recorded size up to the stride in the same way.
    return round_up(height, hints.stride), round_up(width, hints.stride)


def _image_channels(model: nn.Module) -> int:
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    if first is None or first.in_channels > _MOST_IMAGE_CHANNELS:
        return 3
    return first.in_channels


def _with_dynamic_axes(model: nn.Module, spec: TensorSpec, stride: int) -> TensorSpec:
    """Makes the batch, the height and the width dynamic, or the batch alone if the model fails at another size."""
    fully_dynamic = spec.model_copy(update={"dynamic_axes": tuple(DYNAMIC_AXES)})
    try:
        forward(model, [torch.zeros(fully_dynamic.grown(stride).shape)])
    except DeploykitError:
        return spec.model_copy(update={"dynamic_axes": (0,)})
    return fully_dynamic


def _image_spec(model: nn.Module, hints: Hints, options: SourceOptions, name: str) -> TensorSpec:
    height, width = fitted_to_frame(_image_size(hints, options), hints, options)
    spec = TensorSpec(name=name, shape=(options.batch or 1, _image_channels(model), height, width))
    require_input_size([spec])
    if options.dynamic_batch:
        return spec.model_copy(update={"dynamic_axes": (0,)})
    return _with_dynamic_axes(model, spec, hints.stride) if options.dynamic else spec


def _arrays_for(model: nn.Module, arrays: Tensors, image_name: str) -> Tensors:
    """Returns those of the arrays that the forward reads, in its order and under the names that the inputs get."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    declared = inspect.signature(model.forward).parameters.values()
    parameters = [each for each in declared if each.kind in kinds]
    required = [each.name for each in parameters if each.default is each.empty]
    if are_positional(arrays):  # Whatever follows the required arguments is labels.
        names = required if len(required) > 1 else [image_name]
        return dict(zip(names, arrays.values(), strict=False))
    # They are passed by position, so only the leading arguments can be given.
    leading = list(takewhile(arrays.__contains__, (each.name for each in parameters)))
    inputs = without_labels(arrays)
    if len(leading) >= max(len(required), 1):
        return {name: arrays[name] for name in leading if name in required or name in inputs}
    takes_any_number = any(each.kind is each.VAR_POSITIONAL for each in declared)
    if len(inputs) > len(parameters) and not takes_any_number:
        return matched(arrays, required)  # It raises, and lists both sets of names.
    return inputs if len(inputs) >= len(required) else arrays


def _specs_like(samples: Tensors, options: SourceOptions) -> list[TensorSpec]:
    specs = [
        TensorSpec(
            name=name,
            shape=(options.batch or 1, *samples[name].shape[1:]),
            dtype="float32" if samples[name].dtype.kind == "f" else samples[name].dtype.name,
            dynamic_axes=(0,) if options.dynamic or options.dynamic_batch else (),
        )
        for name in samples
    ]
    require_input_size(specs)
    return specs


def example_inputs(
    model: nn.Module, hints: Hints, options: SourceOptions, image_name: str
) -> tuple[list[TensorSpec], Tensors]:
    """Returns the model's input specs, and one batch that fits them. An image input is called `image_name`."""
    if options.sample_arrays:
        samples = _arrays_for(model, options.sample_arrays, image_name)
        specs = _specs_like(samples, options)
        first_rows = {spec.name: samples[spec.name][: spec.shape[0]] for spec in specs}
        feeds = {spec.name: np.resize(np.array(first_rows[spec.name], spec.dtype), spec.shape) for spec in specs}
        return specs, feeds
    specs = [_image_spec(model, hints, options, image_name)]
    return specs, probe(specs, hints.preprocessing, 0).feeds
