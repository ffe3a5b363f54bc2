"""What a model says about itself, in the keys that Ultralytics reads."""

from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

import onnx_ir as ir
import yaml

from deploykit.core.options import TaskName
from deploykit.core.signature import Signature


def suits_ultralytics(signature: Signature) -> bool:
    return bool(for_ultralytics(signature)) and not signature.inputs[0].takes_frames and not signature.top_k


def for_ultralytics(signature: Signature) -> dict[str, Any]:
    """Empty for a task that Ultralytics does not have."""
    if not (signature.task.finds_objects or signature.task is TaskName.CLASSIFY):
        return {}
    port = signature.inputs[0]
    return {
        "task": signature.task.value,
        "stride": signature.stride,
        "batch": port.shape[0],
        "channels": port.channels,
        "imgsz": list(port.size),
        "names": dict(enumerate(signature.names)),
        "end2end": signature.part("labels") is not None,
        "args": {"dynamic": bool(port.dynamic_axes), "nms": False},
    } | ({"kpt_shape": list(signature.keypoints)} if signature.keypoints else {})


def describe(model: ir.Model, signature: Signature) -> None:
    model.producer_name, model.producer_version = "deploykit", None
    model.metadata_props["deploykit.signature"] = signature.model_dump_json()
    model.metadata_props.update({key: str(value) for key, value in for_ultralytics(signature).items()})


def beside(files: Iterable[str], signature: Signature) -> dict[str, bytes]:
    """A `metadata.yaml` for each folder that these files lie in."""
    content = yaml.safe_dump(for_ultralytics(signature), allow_unicode=True, sort_keys=False).encode()
    return {f"{PurePosixPath(name).parent}/metadata.yaml": content for name in files}
