"""The shared models as other tools export them."""

import shutil
import sys
from functools import cache

import onnx
import onnxslim
import timm
import torch

from benchmarks.common import MOBILEONE, MODELS, PFLD, WORK, YOLO11
from deploykit.onnxkit import files
from deploykit.sources.loading import open_source
from deploykit.sources.options import SourceOptions


@cache
def traced(model):
    """PyTorch's trace, untouched: the reference, and what the graph tools start from."""
    if model.file.endswith(".onnx"):
        return MODELS / model.file
    given = dict(zip(model.loading[::2], model.loading[1::2], strict=True))
    options = SourceOptions(code=[MODELS] * MODELS.is_dir(), arch=given.get("--arch"), imgsz=given.get("--imgsz"))
    with open_source(MODELS / model.file, options) as source:
        (path := WORK / f"{model.name}.traced.onnx").write_bytes(files.to_bytes(source.traced_model))
    return path


@cache
def slimmed(model):
    onnx.save(onnxslim.slim(onnx.load(traced(model))), path := WORK / f"{model.name}.onnxslim.onnx")
    return path


@cache
def by_ultralytics(size):
    from ultralytics import YOLO

    sys.path.append(str(MODELS))
    name = size if isinstance(size, int) else "x".join(map(str, size))
    return YOLO(shutil.copyfile(MODELS / YOLO11.file, WORK / f"ultralytics{name}.pt")).export(format="onnx", imgsz=size)


def merged_by_authors(model):
    if model is PFLD:  # In a newer opset, since the published 11 has no Q/DQ by channel.
        published = onnx.load(MODELS / "pfld_ghostone.published.onnx")
        onnx.save(onnx.version_converter.convert_version(published, 17), path := WORK / "pfld_ghostone.published.onnx")
        return path
    if model is not MOBILEONE:
        return None
    network, path = timm.create_model(model.name, num_classes=100), WORK / f"{model.name}.timm.onnx"
    network.load_state_dict(torch.load(MODELS / model.file))
    merged = timm.utils.reparameterize_model(network.eval())
    torch.onnx.export(merged, (torch.zeros(1, 3, 128, 128),), path, dynamo=False)
    return path
