"""ONNX Runtime, OpenVINO and NCNN, each on the real runtime."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import faults
import numpy as np
import onnx
import pytest
import torch
from conftest import DEMO, DEMO_DATA, run
from torch import nn

import deploykit
from deploykit.core.signature import YOLO_IOU
from deploykit.targets.registry import TARGETS

IMAGES = sorted((DEMO_DATA / "images" / "val").iterdir())[:4]
VERDICTS = {"onnxruntime": "verified on ONNX Runtime", "openvino": "verified on OpenVINO", "ncnn": "verified on NCNN"}
LOADED_BY_ULTRALYTICS = {"onnxruntime": "model.onnx", "openvino": "model_openvino_model", "ncnn": "model_ncnn_model"}
PRECISIONS = [(name, str(precision)) for name in VERDICTS for precision in TARGETS[name].precisions]


@pytest.fixture(scope="module", params=PRECISIONS, ids="-".join)
def exported(request, tmp_path_factory, few_images):
    target, precision = request.param
    return deploykit.export(
        DEMO, target=target, precision=precision, data=few_images, output=tmp_path_factory.mktemp("b")
    )


def test_the_demo_is_verified_checked_and_run(exported):
    assert exported.parity.verdict == VERDICTS[exported.target]
    assert deploykit.check(exported.folder).parity.verdict == VERDICTS[exported.target]
    assert exported.parity.accuracy.exported > 70

    predictor = deploykit.load(exported.folder, threads=1)
    with ThreadPoolExecutor(2) as pool:
        in_threads = [each.as_json() for each in pool.map(predictor, IMAGES * 3)]
    alone = [each.as_json() for each in predictor(IMAGES)]
    assert in_threads == alone * 3

    against = None if exported.precision == "fp32" else "fp32"
    timed = deploykit.bench(exported.folder, seconds=0.01, against=against)
    assert timed.speed.runtime == exported.parity.runtime
    assert (timed.against is None) == (against is None)


def test_ultralytics_predicts_and_validates_with_it(exported, few_images):
    from ultralytics import YOLO

    model = YOLO(exported.folder / LOADED_BY_ULTRALYTICS[exported.target])
    (predictions,) = model.predict(IMAGES[0], iou=YOLO_IOU, verbose=False)
    assert model.task == "detect"
    assert predictions.names[2] == "rust"
    np.testing.assert_allclose(predictions.boxes.xyxy, deploykit.load(exported.folder)(IMAGES[0]).boxes, atol=1)
    if exported.precision == "fp32":
        data = Path(shutil.copytree(few_images, "data"))  # It writes a cache into the dataset.
        score = model.val(data=data / "data.yaml", plots=False, workers=0, project=Path.cwd(), verbose=False).box.map
        assert 100 * score == pytest.approx(exported.parity.accuracy.exported, abs=3)


def test_no_pair_of_int8_products_can_saturate_16_bits(exported):
    graph = onnx.load(exported.folder / "model.onnx").graph
    kernels = [
        onnx.numpy_helper.to_array(each) for each in graph.initializer if each.data_type == onnx.TensorProto.INT8
    ]
    largest = [np.abs(kernel).max() for kernel in kernels if kernel.ndim == 4 and kernel.shape[1] > 1]
    assert bool(largest) == (exported.precision == "int8")
    assert 2 * 255 * int(max(largest, default=0)) < 2**15


def convolutions_before(*activations):
    """Returns a model that has a convolution before each of these modules."""
    model = nn.Sequential()
    for activation in activations:
        model.extend([nn.LazyConv2d(32, 3, padding=1), activation])
    return model


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_every_kind_of_activation_leaves_its_convolution_in_int8(target, few_images):
    model = convolutions_before(
        nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.1), nn.Hardswish(), nn.GELU(), nn.MaxPool2d(2), nn.Identity()
    )
    model(torch.zeros(1, 3, 32, 32))
    result = deploykit.export(model, target=target, precision="int8", data=few_images, mean=0.5, imgsz=32, dynamic=True)
    assert result.parity.passed
    assert result.int8_share > 0.95


def test_convolutions_that_fall_back_to_float_fail_the_gate(few_images, monkeypatch):
    target = TARGETS["onnxruntime"]
    monkeypatch.setattr(target, "int8", replace(target.int8, has_float_outputs=True))
    outcome = run("export", DEMO, "--target", "onnxruntime", "--precision", "int8", "--data", few_images)
    assert outcome.exit_code == 1, outcome.output
    assert "INT8 convolutions that ran in float" in outcome.stdout


def test_openvino_stays_in_fp32_and_reports_to_nobody():
    folder = deploykit.export(nn.Conv2d(3, 4, 3), imgsz=32, target="openvino").folder
    script = f"""
import sys, deploykit
print(deploykit.load({str(folder)!r}).runtime.compiled.get_property("INFERENCE_PRECISION_HINT"))
print([name for name in sys.modules if name.startswith("openvino_telemetry")])
"""
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    precision, telemetry_modules = printed.splitlines()[:2]
    assert precision == "<Type: 'float32'>"
    assert telemetry_modules == "[]"
    assert 'element_type="f16"' not in (folder / "model_openvino_model/model.xml").read_text()


@pytest.mark.parametrize("target", ["openvino", "ncnn"])
def test_tune_times_forms_on_the_runtime(target):
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU(), faults.demo_model().fine[3])
    result = deploykit.export(model, imgsz=32, target=target, tune=True)
    assert result.parity.passed
    assert len(result.rewrites.timings) > 1


class Outputs(nn.Module):
    def forward(self, x):
        return x.sum(2, keepdim=True), x.tanh(), x.mean((2, 3))


def test_ncnn_keeps_outputs_in_order_and_a_new_target_removes_its_folder():
    assert deploykit.export(Outputs(), imgsz=(8, 12), target="ncnn").parity.passed
    assert deploykit.export(Outputs(), imgsz=8, target="onnxruntime").parity.passed
    assert not Path("Outputs_deploy/model_ncnn_model").exists()


class Sorted(nn.Module):
    def forward(self, x):
        return x.flatten(1).topk(3)[0].atan2(x.flatten(1)[:, :3].nonzero().sum().float())


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (nn.Tanh(), {"target": "ncnn", "precision": "int8"}, "has no int8"),
        (nn.Tanh(), {"target": "openvino", "precision": "fp16"}, "has no fp16"),
        (nn.Tanh(), {"target": "ncnn", "batch": 2}, "Drop --batch"),
        (Sorted(), {"target": "ncnn"}, "NCNN has no layer|pnnx cannot"),
    ],
)
def test_what_a_target_lacks_is_a_clear_error(model, options, cause):
    with pytest.raises(deploykit.DeploykitError, match=cause):
        deploykit.export(model, imgsz=8, **options)


def test_inspect_says_what_would_leave_the_dla():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(9), nn.Hardswish(), nn.Conv2d(8, 8, 1, stride=9))
    assert deploykit.inspect(model, imgsz=64).dla_fallbacks == {
        "a pooling window is larger than 8": ["2"],
        "it has no HardSwish": ["3"],
        "a stride is larger than 8": ["4"],
    }
    dynamic = json.loads(run("inspect", DEMO, "--dynamic", "--json").stdout)
    assert list(dynamic["dla_fallbacks"]) == ["it needs fixed shapes"]


def test_openvino_runs_its_first_inference_alone_and_later_ones_together(monkeypatch):
    """Two threads that make OpenVINO's first inference at once can hang for ever."""
    predictor = deploykit.load(deploykit.export(nn.Conv2d(3, 4, 1), imgsz=8, target="openvino").folder)
    infer = predictor.runtime._infer
    later_calls = threading.Barrier(3, timeout=30)
    events = []

    def watched(feeds):
        events.append("start")
        if len(events) == 1:
            time.sleep(0.2)  # The other threads would start meanwhile, if they could.
        else:
            later_calls.wait()
        outputs = infer(feeds)
        events.append("end")
        return outputs

    monkeypatch.setattr(predictor.runtime, "_infer", watched)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(predictor.runtime, [{"input": np.zeros((1, 3, 8, 8), np.float32)}] * 4))
    assert events[:5] == ["start", "end", "start", "start", "start"]
