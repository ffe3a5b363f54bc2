"""Finds the network in a PyTorch checkpoint, and what the checkpoint says about its use."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from deploykit.core.choices import Interpolation, Resize, TaskName
from deploykit.core.errors import DeploykitError, listing
from deploykit.core.signature import Preprocessing
from deploykit.sources import architectures
from deploykit.sources.formats import Format, format_of
from deploykit.sources.missing_classes import require_classes
from deploykit.sources.options import SourceOptions
from deploykit.sources.running import tensors_in
from deploykit.sources.source import Hints, Source, as_names, as_pair, as_task, require_no_arch
from deploykit.sources.tracing import trace
from deploykit.sources.unpickling import Placeholder, is_layer, load_as_data

# A network is looked for under these keys, in order. Training evaluates the averaged weights, if it keeps any.
_AVERAGED_KEYS = ("ema", "state_dict_ema", "model_ema", "ema_state_dict")
_NETWORK_KEYS = (*_AVERAGED_KEYS, "model", "state_dict", "model_state_dict", "net", "module")
# The search opens this many nested containers. It is set by judgement, and also stops at one that holds itself.
_MOST_CONTAINERS = 3
# Ultralytics records each task's score under these keys. Its score for oriented boxes is not the task's first metric.
_BOX_MAP = "metrics/mAP50-95(B)"
_SCORE_KEYS: dict[str, str] = {
    TaskName.DETECT: _BOX_MAP,
    TaskName.SEGMENT: _BOX_MAP,
    TaskName.POSE: _BOX_MAP,
    TaskName.CLASSIFY: "metrics/accuracy_top1",
    TaskName.SEMANTIC: "metrics/mIoU",
}


def from_file(path: Path, options: SourceOptions) -> Source:
    """Loads a checkpoint that holds a whole network or a state dict, and traces it."""
    content = _load_safetensors(path) if format_of(path) is Format.SAFETENSORS else load_as_data(path)
    network = _network_in(content)
    if network is None:
        raise DeploykitError(
            f"{path} holds no model and no state dict.",
            f"Save one on its own, or under one of: {listing(_NETWORK_KEYS)}.",
        )
    if isinstance(network, Mapping):
        model, hints = architectures.build(options.arch, network)
        return trace(model, hints, options)
    require_no_arch(options, path)
    require_classes(network, path)
    return trace(network, _recorded_hints(network, content), options)


def from_memory(model: object, options: SourceOptions) -> Source:
    """Traces a copy of a live module, so that the caller's own keeps its mode, precision and device."""
    if not isinstance(model, nn.Module):
        raise DeploykitError(f"A {type(model).__name__} is not a model.", "Give a path, or a torch.nn.Module.")
    require_no_arch(options, "The module")
    # Ultralytics' YOLO class keeps its network in `model`, and the checkpoint that it was loaded from in `ckpt`.
    checkpoint = getattr(model, "ckpt", None)
    network = model if is_layer(type(model)) else getattr(model, "model", None)
    if not isinstance(network, nn.Module):
        raise DeploykitError(
            f"A {type(model).__name__} is a trainer, not a network.", "Give the network that it holds."
        )
    network = _copy_of(network)
    return trace(network, _recorded_hints(network, checkpoint), options)


def _copy_of(network: nn.Module) -> nn.Module:
    try:
        # A tensor that a forward has cached may be part of an autograd graph, which deepcopy refuses.
        tensors = (tensor for module in network.modules() for tensor in tensors_in(vars(module)))
        already_copied = {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf}
        return copy.deepcopy(network, already_copied)
    except Exception as error:  # The user's classes may raise anything.
        raise DeploykitError(
            f"The module cannot be copied: {error!r}.", "Save its state_dict, and export that with --arch."
        ) from error


def _load_safetensors(path: Path) -> object:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise DeploykitError(f"{path} is cut short or damaged: {error}.", "Copy or download it again.") from error


def _network_in(item: object, depth: int = _MOST_CONTAINERS) -> Any:
    """Returns the module or the state dict in `item`, or None.

    It may lie within a wrapper, such as a trainer's own class for the exponential moving average (EMA) of the weights.
    """
    if isinstance(item, nn.Module | Placeholder) and "_modules" in vars(item):
        return item
    fields = vars(item) if isinstance(item, Placeholder) else item
    if not isinstance(fields, Mapping) or depth == 0:
        return None
    if _is_state_dict(fields):
        return fields
    for key in _NETWORK_KEYS:
        network = _network_in(fields.get(key), depth - 1)
        if network is not None:
            return network
    return None


def _is_state_dict(fields: Mapping[object, object]) -> bool:
    if not fields:
        return False
    return all(isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in fields.items())


def _recorded_hints(network: nn.Module, checkpoint: object) -> Hints:
    """Reads what the network and its checkpoint record about their use, by Ultralytics' conventions."""
    fields = checkpoint if isinstance(checkpoint, Mapping) else {}
    training_options = _training_options(fields)
    task = as_task(training_options.get("task") or getattr(network, "task", None))
    is_from_ultralytics = "task" in training_options or (task is not None and hasattr(network, "yaml"))
    dataset = training_options.get("data")
    return Hints(
        size=as_pair(training_options.get("imgsz")),
        task=task,
        names=as_names(getattr(network, "names", None) or _names_in_config(network)),
        stride=_largest_stride(network),
        keypoints=_keypoint_shape(network),
        preprocessing=_ultralytics_preprocessing(task) if is_from_ultralytics else None,
        dataset=str(dataset) if dataset else None,
        score=_score_in_points(fields, task),
    )


def _names_in_config(network: nn.Module) -> object:
    """Returns the class names of a model from Hugging Face's Transformers, unless they only number the classes."""
    names = getattr(getattr(network, "config", None), "id2label", None)
    return None if "LABEL_0" in as_names(names) else names


def _training_options(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in ("train_args", "opt"):  # YOLOv5 uses the second.
        options = fields.get(key)
        if isinstance(options, Mapping):
            return options
    return {}


def _largest_stride(network: nn.Module) -> int:
    strides = getattr(network, "stride", 1)
    return int(torch.as_tensor(strides).max()) if isinstance(strides, torch.Tensor | int) else 1


def _keypoint_shape(network: nn.Module) -> tuple[int, int] | None:
    for module in network.modules():
        if hasattr(module, "kpt_shape"):
            return as_pair(module.kpt_shape)
    return None


def _ultralytics_preprocessing(task: str | None) -> Preprocessing:
    if task == TaskName.CLASSIFY:  # Ultralytics prepares these images with torchvision, and all others with OpenCV.
        return Preprocessing(resize=Resize.CROP, interpolation=Interpolation.BILINEAR)
    return Preprocessing(resize=Resize.LETTERBOX)


def _score_in_points(fields: Mapping[str, Any], task: str | None) -> float | None:
    metrics = fields.get("train_metrics") or {}
    score = metrics.get(_SCORE_KEYS.get(task or TaskName.DETECT))
    return None if score is None else 100 * float(score)
