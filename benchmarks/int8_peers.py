"""INT8 beside the peers, in one run: TensorRT-RTX's plans, models that nothing was tuned on, and full INT8 share"""

import math

import onnx
import timm
import torch
from onnxruntime import quantization

import deploykit
from benchmarks import peers
from benchmarks.common import DATA, DEMO, MOBILEONE, PFLD, ROOT, SHARED, WORK, export, judge, record
from benchmarks.entries import MODELOPT, by_peer, calibration_files
from benchmarks.int8 import error_of, int8, strongly_typed
from deploykit.bundle.reading import Bundle
from deploykit.data.image_sets import choose_images
from deploykit.data.opening import open_dataset
from deploykit.tasks.registry import task_for


def _images(bundle, dataset):
    return choose_images(open_dataset(dataset), None, task_for(bundle.manifest.signature), seed=0, int8=True)


def _feeds(bundle, dataset, count):
    return [batch.feeds for batch in _images(bundle, dataset).calibrate.first(count)]


def _against_modelopt(model):
    """ModelOpt is given our graph where there are branches to merge, since it merges none itself."""
    source = int8(model).onnx.with_name("float.onnx") if model in (PFLD, MOBILEONE) else peers.slimmed(model)
    images, nodes = calibration_files(model, source)
    nodes.write_text("[]")  # Its own placement.
    peer = by_peer(model, "ModelOpt", "max", "tensorrt", "int8", source, images, nodes, "fp16", python=MODELOPT)
    ours, theirs = judge().engine(strongly_typed(int8(model))), judge().engine(peer.path)
    for figure in ("kernels", "megabytes"):
        record(f"{model.name}: ModelOpt's {figure}", theirs[figure])
        record("  ours", ours[figure], at_most=math.nextafter(theirs[figure], 0))


def _at_full_share(model):
    """The budget is lifted. A model that the gate refuses even so has no bundle to measure."""
    run = export(f"{model.name}.full", *model.source, *model.data, "--int8-share", 100, "--max-drop", 100)
    if run.code:
        record(f"{model.name}: exit code at full share", run.code)
        return
    path = run.onnx
    record(f"{model.name}: error with {judge().share(path)['share']:.0f}% of the work in INT8", error_of(model, path))


def _against_onnxruntime(name, measure, source, dataset, **options):
    """Its quantizer is tuned as TensorRT needs: symmetric, by channel, min-max, and on Conv inputs only."""
    ours = deploykit.export(source, precision="int8", data=dataset, output=WORK / name, **options)
    feeds = iter(_feeds(Bundle.open(ours.folder), dataset, 96))
    quantization.quantize_static(
        onnx.load(ours.folder / "float.onnx"),
        WORK / "ort.onnx",
        type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})(),
        op_types_to_quantize=["Conv"],
        per_channel=True,
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": ["Conv"],
        },
    )
    theirs = deploykit.check(source, WORK / "ort.onnx", data=dataset, **options).parity.agreement[measure]
    record(
        f"{name}: {measure}, percent, against ONNX Runtime's",
        100 * ours.parity.agreement[measure],
        at_most=100 * theirs,
    )


def measure():
    torch.save(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict(), WORK / "resnet18.pth")
    _against_onnxruntime(
        "resnet18", "probability moved", WORK / "resnet18.pth", DATA / "coco" / "images", arch="timm:resnet18"
    )
    _against_onnxruntime("demo", "box mismatch (1 - IoU)", DEMO, ROOT / "calibration" / "demo")
    for model in SHARED:
        _against_modelopt(model)
    for model in SHARED:
        _at_full_share(model)
        record("  error with the images of seed 1", error_of(model, int8(model, 1).onnx))
