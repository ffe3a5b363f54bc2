"""Reads the JSON in which TensorRT's engine inspector describes an engine's layers."""

import json
import re
from typing import Any

from deploykit.core.choices import Precision
from deploykit.targets.results import EngineLayer

# A type is spelled in a phrase such as "Row major linear FP32", or in one word such as "Half".
_SPELLINGS = {Precision.INT8: "int8", Precision.FP16: "fp16|half", Precision.FP32: "fp32|float"}
_ONNX_NODE = re.compile(r"\[ONNX Layer: ([^\]]+)\]")


def read_layers(description: str) -> tuple[EngineLayer, ...]:
    """Returns the layers, or none for an engine that was built without detailed profiling and lists only names."""
    layers = json.loads(description, strict=False)["Layers"]  # The metadata is joined with a control character.
    return tuple(_read_layer(layer) for layer in layers if isinstance(layer, dict))


def _read_layer(layer: dict[str, Any]) -> EngineLayer:
    inputs = layer.get("Inputs")
    outputs = layer.get("Outputs")
    # TensorRT 8.5 has no metadata, but joins the nodes' names into the layer's.
    nodes = _ONNX_NODE.findall(layer.get("Metadata", "")) or layer["Name"].split(" + ")
    return EngineLayer(
        name=layer["Name"],
        kind=layer.get("LayerType", ""),
        precision=_precision_of(inputs[0]) if inputs else None,
        nodes=tuple(nodes),
        output_precision=_precision_of(outputs[0]) if outputs else None,
    )


def _precision_of(tensor: dict[str, Any]) -> Precision | None:
    # The key is "Format/Datatype" up to TensorRT 10, and "Datatype" from 11.
    datatype = " ".join(str(value) for key, value in tensor.items() if "datatype" in key.lower())
    for precision, pattern in _SPELLINGS.items():
        if re.search(pattern, datatype, re.IGNORECASE):
            return precision
    return None
