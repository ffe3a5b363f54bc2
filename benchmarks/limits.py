"""The gate's measured limits, taken anew from healthy models, and written to measured.json and docs/limits.md"""

import json
import math
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import onnx
import timm
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import nn

import deploykit
from benchmarks import peers
from benchmarks.common import DATA, DEMO, MODELS, ROOT, SHARED, WORK, YOLO5, YOLO11, record
from benchmarks.other_builds import other_builds
from deploykit.bundle.checking import BundleGate
from deploykit.bundle.reading import Bundle
from deploykit.gate import limits
from deploykit.gate.options import ParityOptions

SEEDS = (10, 11)  # The section `gate` counts false alarms with other seeds.
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_PAGE = """# Measured limits

`make acceptance SECTIONS=limits` writes this page and `deploykit/gate/measured.json`. It exports healthy models with
these limits lifted, so that only the accuracy budget steers them, and takes the worst figure that each check gives. A
limit is that figure times its headroom, rounded up to two digits. [The parity gate](parity.md) applies them.

The models are the six of the [benchmarks](benchmarks.md) with seeds 10 and 11, the demo, YOLO11n-pose, ResNet-18, DETR,
Ultra-Light's face detector, and ESPNet with and without its argmax. The limits on a build's deviation come from
**simulated** builds: one that accumulates in FP16, one that never rounds to it, and one that sums in another order.

| Limit | Measures | Worst figure | From | Headroom | Value |
|---|---|--:|---|--:|--:|
"""


class Figure(NamedTuple):
    limit: str
    value: float
    source: str


class Detr(nn.Module):
    def __init__(self):
        from transformers import DetrForObjectDetection

        super().__init__()
        self.detector = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def forward(self, images):
        found = self.detector(pixel_values=images)
        return found.logits, found.pred_boxes


def detr_options():
    return {"imgsz": 320, "data": DATA / "coco" / "images", "val_images": 48, "task": "tensors", **_IMAGENET}


def _with_argmax(path):
    model = onnx.load(path)
    scores = model.graph.output.pop()
    model.graph.node.append(onnx.helper.make_node("ArgMax", [scores.name], ["classes"], axis=1, keepdims=0))
    model.graph.output.append(onnx.helper.make_tensor_value_info("classes", onnx.TensorProto.INT64, [1, None, None]))
    onnx.save(model, WORK / "espnet_argmax.onnx")
    return WORK / "espnet_argmax.onnx"


def _healthy_exports():
    """Yields a name, a model and the options of each export."""
    from ultralytics import YOLO

    for model in SHARED:
        source, options = MODELS / model.file, model.options
        yield from ((model.name, source, options | {"precision": each}) for each in ("fp32", "fp16"))
        yield from ((model.name, source, options | {"precision": "int8", "seed": seed}) for seed in SEEDS)
    yield YOLO11.name, MODELS / YOLO11.file, YOLO11.options | {"fp16_pconv": True}
    yield "the demo", DEMO, {"int8_head": True}
    yield from (("DETR", Detr(), detr_options() | {"precision": each}) for each in ("fp32", "fp16"))

    torch.save(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict(), WORK / "resnet18.pth")
    pose = YOLO(shutil.copyfile(MODELS / "yolo11n-pose.pt", WORK / "yolo11n-pose.pt"))
    photos = {"data": DATA / "coco" / "images"}
    # With no labels, nothing says that these models' predictions are healthy, so they set only the limits on numbers.
    undecoded = photos | {"task": "tensors"}
    streets = undecoded | {"bgr": True, "mean": (0.284, 0.325, 0.287), "std": (45.3, 46.2, 44.9), "val_images": 32}
    others = {
        "the demo": (DEMO, {}),
        "YOLO11n-pose": (pose, {"imgsz": 320, "data": DATA / "coco-pose"}),
        "ResNet-18": (WORK / "resnet18.pth", photos | {"arch": "timm:resnet18.a1_in1k"}),
        "Ultra-Light": (MODELS / "ultraface_rfb320.onnx", undecoded | {"mean": 0.498, "std": 0.502}),
        "ESPNet": (MODELS / "espnet.onnx", streets),
        "ESPNet with argmax": (_with_argmax(MODELS / "espnet.onnx"), streets),
    }
    for name, (source, options) in others.items():
        yield from ((name, source, options | {"precision": each}) for each in ("fp16", "int8"))


def _figures_in(checks, precision, source):
    for check in checks:
        stage, measure, *_ = [*check.id.split("."), ""]
        own = "fp32" if stage == "float" else precision
        for name in {measure, f"{own}.{measure}"} & limits.MEASURED.keys():
            yield Figure(name, check.value, source)


def _of_other_builds(folder, source):
    bundle = Bundle.open(folder)
    for how, runtime in other_builds(bundle.exported_model()).items():
        gate = BundleGate(bundle, ParityOptions(), runtime)
        checks = [check for check in gate.judge(gate.samples, None).checks if "_deviation" in check.id]
        yield from _figures_in(checks, bundle.manifest.precision, f"{source}, {how}")


def _of_foreign_fp16():
    """Other tools leave the box decoding in FP16 too."""
    for model in (YOLO11, YOLO5):
        half = convert_float_to_float16(onnx.load(peers.slimmed(model)), keep_io_types=True)
        OnnxModel.graph_topological_sort(half.graph)
        onnx.save(half, WORK / "half.onnx")
        checks = deploykit.check(MODELS / model.file, WORK / "half.onnx", **model.options).parity.checks
        yield from _figures_in(checks, "fp16", f"{model.name}, by ONNX Runtime's FP16 converter")


def _figures():
    for number, (name, model, options) in enumerate(_healthy_exports()):
        result = deploykit.export(model, output=WORK / "limits" / str(number), **options)
        source = f"{name} in {result.precision.name}"
        record(f"{source}: failed checks", sum(not check.passed for check in result.parity.checks), at_most=0)
        if result.passed:
            yield from _figures_in(result.parity.checks, result.precision, source)
        if result.passed and result.precision != "fp32":
            yield from _of_other_builds(result.folder, source)
    yield from _of_foreign_fp16()


def _rounded_up(value):
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit) * unit:.2g}")


def write(figures):
    entries, rows = {}, []
    for name, (headroom, meaning) in limits.MEASURED.items():
        _, worst, source = max((each for each in figures if each.limit == name), key=lambda each: each.value)
        worst = float(f"{worst:.3g}")
        limit = _rounded_up(worst * headroom)
        entries[name] = {"limit": limit, "worst": worst, "from": source}
        rows.append(f"| `{name}` | {meaning} | {worst:g} | {source} | {headroom:g} | {limit:g} |\n")
        record(f"the limit {name}", limit)
    Path(limits.__file__).with_name("measured.json").write_text(json.dumps(entries, indent=1) + "\n")
    (ROOT / "docs" / "limits.md").write_text(_PAGE + "".join(rows))
    limits.LIMITS.update({name: entry["limit"] for name, entry in entries.items()})  # For the sections that follow.


def measure():
    # A share's limit stays below 1, or its check would be left out as one that cannot fail.
    lifted = {name: math.inf if "deviation" in name else 0.6 for name in limits.MEASURED}
    with mock.patch.dict(limits.LIMITS, lifted):
        figures = list(_figures())
    (WORK / "figures.json").write_text(json.dumps(figures))
    write(figures)
