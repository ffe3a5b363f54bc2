"""What each tool makes of a model, for each runtime, and what making it cost."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.common import MODELS, ROOT, WORK, YOLO11, Run, export, process
from deploykit.bundle.reading import Bundle
from deploykit.data.image_sets import choose_images
from deploykit.data.opening import open_dataset
from deploykit.onnxkit import files
from deploykit.passes.quantize.fp32_layers import after_last_layer
from deploykit.targets.registry import TARGETS
from deploykit.targets.tensorrt import library
from deploykit.tasks.registry import task_class, task_for

OURS = "deploykit"
RUNTIMES = ("onnxruntime", "openvino", "ncnn", *["tensorrt"] * library.is_installed())
# ModelOpt replaces onnxruntime with the GPU build, so it has an environment of its own.
MODELOPT = ROOT / ".venv-modelopt" / "bin" / "python"
IN_A_BUNDLE = {"openvino": "model_openvino_model", "ncnn": "model_ncnn_model"}
_CALIBRATION_VALUES, _MOST_IMAGES = 4e7, 128


@dataclass(frozen=True)
class Entry:
    tool: str
    setting: str
    runtime: str
    precision: str
    path: Path
    run: Run


def ours(model, runtime, precision):
    name = f"{model.name}.{runtime}.{precision}"
    run = export(name, *model.source, *model.data, "--target", runtime, "--precision", precision, timed=True)
    return Entry(OURS, "", runtime, precision, WORK / name / IN_A_BUNDLE.get(runtime, "model.onnx"), run)


def reference(model):
    """The bundle that says how the model is fed, and the images that calibrate and judge it."""
    bundle = Bundle.open(ours(model, "onnxruntime", "fp32").path.parent)
    return bundle, choose_images(
        open_dataset(model.data[1]), None, task_for(bundle.manifest.signature), seed=0, int8=True
    )


def by_peer(model, tool, setting, runtime, precision, source, *arguments, python=None):
    suffix = ".onnx" if runtime in ("onnxruntime", "tensorrt") else ""
    path = WORK / f"{model.name}.{tool}.{setting.replace(' ', '_')}.{runtime}.{precision}{suffix}"
    shutil.rmtree(path, ignore_errors=True)
    run = process(
        Path(__file__).with_name("tools.py"), tool.lower().split()[-1], source, path, *arguments, python=python
    )
    return Entry(tool, setting, runtime, precision, path, run)


def calibration_files(model, source):
    bundle, images = reference(model)
    spec, graph = bundle.manifest.signature.inputs[0], files.load(source).graph
    count = min(int(_CALIBRATION_VALUES / np.prod(spec.shape)), _MOST_IMAGES)
    np.save(WORK / "images.npy", np.concatenate([batch.feeds[spec.name] for batch in images.calibrate.first(count)]))
    decoding = after_last_layer(graph) if task_class(bundle.manifest.signature.task).finds_objects else []
    (WORK / "nodes.json").write_text(json.dumps([node.name for node in decoding]))
    return WORK / "images.npy", WORK / "nodes.json"


def entries(model):
    for runtime in RUNTIMES:
        yield from (ours(model, runtime, str(precision)) for precision in TARGETS[runtime].precisions)
    yield (slim := by_peer(model, "onnxslim", "", "onnxruntime", "fp32", peers.traced(model)))
    yield by_peer(model, "onnxsim", "", "onnxruntime", "fp32", peers.traced(model))
    # No peer merges branches, so from here on each starts from the authors' own merge, where there is one.
    if merged := peers.merged_by_authors(model):
        yield (slim := by_peer(model, "onnxslim", "authors' merge", "onnxruntime", "fp32", merged))
    start, given = slim.path, calibration_files(model, slim.path)
    yield by_peer(model, "OpenVINO", "", "openvino", "fp32", start)
    yield by_peer(model, "pnnx", "", "ncnn", "fp32", start)
    for operators in ("all operators", "convolutions"):
        yield by_peer(model, "ORT quantizer", operators, "onnxruntime", "int8", start, *given, operators)
    for preset in ("performance", "mixed"):
        yield by_peer(model, "NNCF", preset, "openvino", "int8", start, *given, preset)
    yield by_peer(model, "ModelOpt", "max", "onnxruntime", "int8", start, *given, "fp32", python=MODELOPT)
    if "tensorrt" in RUNTIMES:
        yield by_peer(model, "ModelOpt", "max", "tensorrt", "int8", start, *given, "fp16", python=MODELOPT)
        yield Entry(slim.tool, slim.setting, "tensorrt", "fp16", slim.path, slim.run)
    if model is YOLO11:  # The one that Ultralytics can load.
        data = shutil.copytree(model.data[1], WORK / "data", dirs_exist_ok=True) / "data.yaml"  # It writes a cache.
        for runtime, kind in (("onnxruntime", "onnx"), ("openvino", "openvino"), ("ncnn", "ncnn")):
            yield by_peer(model, "Ultralytics", "", runtime, "fp32", MODELS / model.file, 256, kind)
            if runtime != "ncnn":
                yield by_peer(model, "Ultralytics", "", runtime, "int8", MODELS / model.file, 256, kind, data)
