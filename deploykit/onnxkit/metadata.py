"""Writes and reads the exported model's metadata: its signature, and the keys that Ultralytics reads."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import onnx_ir as ir
import yaml
from pydantic import ValidationError

from deploykit.core.choices import Precision, TaskName
from deploykit.core.signature import Signature
from deploykit.onnxkit.lowering import PRECISION_KEY
from deploykit.onnxkit.simulation import precision_of

_SIGNATURE_KEY = "deploykit.signature"
_TASKS_OF_ULTRALYTICS = (TaskName.DETECT, TaskName.SEGMENT, TaskName.POSE, TaskName.OBB, TaskName.CLASSIFY)


def suits_ultralytics(signature: Signature) -> bool:
    """Returns whether Ultralytics' own predictor can run a model with this signature."""
    return bool(for_ultralytics(signature)) and not signature.inputs[0].takes_frames and not signature.top_k


def for_ultralytics(signature: Signature) -> dict[str, Any]:
    """Returns the metadata that Ultralytics reads. It is empty for outputs that it would decode wrongly."""
    if signature.task not in _TASKS_OF_ULTRALYTICS or signature.head:
        return {}
    spec = signature.inputs[0]
    fields: dict[str, Any] = {
        "task": signature.task,
        "stride": signature.stride,
        "batch": spec.shape[0],
        "channels": spec.channels,
        "imgsz": list(spec.size),
        "names": dict(enumerate(signature.names)),
        "end2end": signature.part("labels") is not None,
        "args": {"dynamic": bool(spec.dynamic_axes), "nms": False},
    }
    if signature.keypoints:
        fields["kpt_shape"] = list(signature.keypoints)
    return fields


def write_signature(model: ir.Model, signature: Signature) -> None:
    """Writes the signature, and the keys that Ultralytics reads, into the model's metadata."""
    model.producer_name = "deploykit"
    model.producer_version = None
    model.metadata_props[_SIGNATURE_KEY] = signature.model_dump_json()
    model.metadata_props.update({key: str(value) for key, value in for_ultralytics(signature).items()})


def signature_in(model: ir.Model) -> Signature | None:
    """Returns the signature that deploykit wrote into a model, if it has a whole one."""
    try:
        return Signature.model_validate_json(model.metadata_props.get(_SIGNATURE_KEY, ""))
    except ValidationError:
        return None


def differences(model: ir.Model, signature: Signature, precision: Precision) -> list[str]:
    """Returns the names of the fields in which the model's metadata differs from this signature and precision."""
    own = signature_in(model)
    if own is None:
        return ["the signature"]
    found = [name for name, value in signature if getattr(own, name) != value]
    described = for_ultralytics(signature)
    for key in ("names", "task"):
        if key in described and model.metadata_props.get(key) != str(described[key]):
            found.append(key)
    is_quantized = precision_of(model) is Precision.INT8
    if model.metadata_props.get(PRECISION_KEY) != precision or is_quantized != (precision is Precision.INT8):
        found.append("precision")
    return list(dict.fromkeys(found))


def with_metadata_files(files: Mapping[str, bytes], signature: Signature | None) -> Mapping[str, bytes]:
    """Returns these files, with the `metadata.yaml` that Ultralytics reads in each folder that they lie in."""
    if signature is None:
        return files
    content = yaml.safe_dump(for_ultralytics(signature), allow_unicode=True, sort_keys=False).encode()
    metadata_files = {f"{PurePosixPath(name).parent}/metadata.yaml": content for name in files}
    return {**files, **metadata_files}
