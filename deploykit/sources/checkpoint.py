"""Finds the network in a PyTorch checkpoint, and what the checkpoint says about its use."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deploykit.core.errors import DeploykitError, listing
from deploykit.core.options import Resize, SourceOptions, TaskName
from deploykit.core.signature import Preprocessing
from deploykit.sources import architectures
from deploykit.sources.source import Hints, Source, as_names, as_pair, as_task
from deploykit.sources.tracing import trace
from deploykit.sources.unpickling import Placeholder, load_as_data

# In order of preference: training evaluates the averaged weights, where it keeps them.
_NETWORK_KEYS = ("ema", "state_dict_ema", "model_ema", "model", "state_dict", "model_state_dict", "net")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
# An oriented model's record is of oriented boxes, which is not what the gate scores.
_RECORDED_SCORES = dict.fromkeys((TaskName.DETECT, TaskName.SEGMENT, TaskName.POSE), "metrics/mAP50-95(B)") | {
    TaskName.CLASSIFY: "metrics/accuracy_top1"
}


def load_checkpoint(path: Path, options: SourceOptions) -> Source:
    content = load_as_data(path)
    fields = content if isinstance(content, Mapping) else {}
    network = next((fields[key] for key in _NETWORK_KEYS if _is_network(fields.get(key))), content)
    if not _is_network(network):
        raise DeploykitError(
            f"{path} holds no model and no state dict.",
            f"Save one on its own, or under one of: {listing(_NETWORK_KEYS)}.",
        )
    if isinstance(network, Mapping):
        if options.arch is None:
            raise DeploykitError(f"{path} holds weights, but not the network.", architectures.ARCH_CHOICES)
        model, hints = architectures.build(options.arch, _unprefixed(network))
    else:
        if options.arch is not None:
            raise DeploykitError(f"{path} holds a whole network, so --arch has no use.", "Drop --arch.")
        _require_classes(network, path)
        model, hints = network, _recorded(network, fields)
    return trace(model, hints, options)


def _is_network(item: object) -> bool:
    if isinstance(item, Mapping):
        return bool(item) and all(isinstance(value, torch.Tensor) for value in item.values())
    return isinstance(item, nn.Module | Placeholder) and "_modules" in vars(item)


def _unprefixed(state: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    for prefix in _WRAPPER_PREFIXES:
        if all(key.startswith(prefix) for key in state):
            return _unprefixed({key.removeprefix(prefix): value for key, value in state.items()})
    return state


def _modules(network: Any) -> Iterator[Any]:
    """Like `modules()`, but it also looks inside placeholders."""
    pending, seen = [network], set()
    while pending:
        if (module := pending.pop()) is not None and id(module) not in seen:
            seen.add(id(module))
            pending += vars(module).get("_modules", {}).values()
            yield module


def _require_classes(network: Any, path: Path) -> None:
    missing = {each.stands_for: each.why_missing for each in _modules(network) if isinstance(each, Placeholder)}
    if not missing:
        return
    packages = sorted({name.partition(".")[0] for name in missing})
    places = dict.fromkeys((*path.resolve().parents[:4], Path.cwd()))
    nearby = [
        place
        for place in places
        if any((place / f"{name}.py").exists() or (place / name / "__init__.py").exists() for name in packages)
    ]
    if "__main__" in packages:
        remedy = "Its classes lay in a script. Save its state_dict, and export with --arch script:callable --code DIR."
    elif nearby:
        remedy = f"Add --code {nearby[0]}"
    else:
        remedy = (
            f"Add --code DIR, where DIR holds the {listing(packages)} code that trained it, or install that package."
        )
    reasons = sorted({why or "it is not an nn.Module" for why in missing.values()})
    raise DeploykitError(
        f"{path} needs classes that cannot be imported: {', '.join(sorted(missing))} ({listing(reasons, 2)}).", remedy
    )


def _recorded(network: nn.Module, fields: Mapping[str, Any]) -> Hints:
    """Reads Ultralytics' conventions; YOLOv5 calls the training options `opt`."""
    arguments: Mapping[str, Any] = next(
        (fields[key] for key in ("train_args", "opt") if isinstance(fields.get(key), Mapping)), {}
    )
    task = as_task(arguments.get("task"))
    score = (fields.get("train_metrics") or {}).get(_RECORDED_SCORES.get(task or TaskName.DETECT))
    stride, dataset = getattr(network, "stride", 1), arguments.get("data")
    resize = Resize.CROP if task is TaskName.CLASSIFY else Resize.LETTERBOX
    return Hints(
        size=as_pair(arguments.get("imgsz")),
        task=task,
        names=as_names(getattr(network, "names", None)),
        stride=int(torch.as_tensor(stride).max()) if isinstance(stride, torch.Tensor | int) else 1,
        keypoints=next((as_pair(each.kpt_shape) for each in network.modules() if hasattr(each, "kpt_shape")), None),
        preprocessing=Preprocessing(resize=resize) if "task" in arguments else None,
        dataset=str(dataset) if dataset else None,
        score=None if score is None else 100 * float(score),
    )
