"""What `model.onnx` says about itself, in the keys and Python literals that Ultralytics reads."""

import onnx_ir as ir

from deploykit.core.options import TaskName
from deploykit.core.signature import Signature


def describe(model: ir.Model, signature: Signature) -> None:
    model.producer_name, model.producer_version = "deploykit", None
    model.metadata_props["deploykit.signature"] = signature.model_dump_json()
    if signature.task in (TaskName.DETECT, TaskName.CLASSIFY):
        port = signature.inputs[0]
        batch, channels, *size = port.shape
        fields = {
            "task": signature.task.value,
            "stride": signature.stride,
            "batch": batch,
            "channels": channels,
            "imgsz": size,
            "names": dict(enumerate(signature.names)),
            "end2end": signature.part("labels") is not None,
            "args": {"dynamic": bool(port.dynamic_axes), "nms": False},
        }
        model.metadata_props.update({key: str(value) for key, value in fields.items()})
