"""Acceptance on a board: real TensorRT builds, verifies and runs.

DEPLOYKIT_BUNDLE names a bundle. Without it the demo is exported here, which needs PyTorch.
"""

import os
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from conftest import DEMO, DEMO_DATA, run

import deploykit
from deploykit.onnxkit.session import library
from deploykit.targets import jetson
from deploykit.targets.registry import TARGETS

pytestmark = pytest.mark.gpu
IMAGES = sorted((DEMO_DATA / "images" / "val").iterdir())[:16]
TARGET = None if jetson.board() else "tensorrt"


@pytest.fixture(scope="module")
def build_result(tmp_path_factory):
    pytest.importorskip("tensorrt")
    folder = tmp_path_factory.mktemp("board") / "bundle"
    if given := os.environ.get("DEPLOYKIT_BUNDLE"):
        shutil.copytree(given, folder)
    else:
        deploykit.export(DEMO, fp16_pconv=True, target=TARGET, output=folder)
    return deploykit.build(folder)


@pytest.fixture
def built_bundle(build_result):
    return build_result.engine.parent


def test_the_machine_is_ready():
    outcome = run("doctor")
    assert outcome.exit_code == 0, outcome.stdout


def test_the_engine_is_verified_and_every_pconv_is_seen(build_result):
    assert build_result.passed
    assert build_result.notes == ()
    assert build_result.parity.runtime.startswith("TensorRT")


def test_trtexec_builds_an_engine_that_passes(built_bundle):
    folder = Path(shutil.copytree(built_bundle, "copy"))
    subprocess.run(["sh", folder / "trtexec.sh"], check=True)
    assert deploykit.check(folder, engine=folder / "model.engine").parity.passed


def test_int8_with_a_frame_and_a_top_k_builds_and_is_profiled():
    """Ultralytics has seen TensorRT 10.3 crash on a TopK in INT8, though with a calibrator: ultralytics#23841."""
    pytest.importorskip("tensorrt")
    pytest.importorskip("torch")
    result = deploykit.export(DEMO, fp16_pconv=True, frame="1280x720", top_k=100, target=TARGET)
    assert result.engine.parity.passed
    assert result.engine.fusion.in_and_out > 0
    assert "fine.0" in {each.module for each in deploykit.bench(result.folder, profile=True, seconds=1).modules}


def test_threads_get_the_same_results_and_memory_is_flat(built_bundle):
    with deploykit.load(built_bundle) as predictor, ThreadPoolExecutor(4) as pool:
        alone = [each.as_json() for each in predictor(IMAGES)]
        assert [each.as_json() for each in pool.map(predictor, IMAGES * 8)] == alone * 8
        before = psutil.Process().memory_info().rss
        for index in range(10_000):
            predictor(IMAGES[index % len(IMAGES)])
        assert psutil.Process().memory_info().rss - before < 20e6


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_onnx_runtimes_gpu_providers_find_what_the_cpu_does(built_bundle, provider):
    if f"{provider}executionprovider" not in map(str.lower, library().get_available_providers()):
        pytest.skip("it needs onnxruntime-gpu")
    on_gpu = deploykit.load(built_bundle, provider=provider)
    on_cpu = deploykit.load(built_bundle, provider="cpu")
    assert provider in on_gpu.runtime.name.lower()

    def counts(predictor):
        return [len(list(each.marks())) for each in predictor(IMAGES)]

    pairs = list(zip(counts(on_gpu), counts(on_cpu), strict=True))
    assert sum(gpu_count != cpu_count for gpu_count, cpu_count in pairs) <= 2, pairs


def test_we_are_faster_than_ultralytics_engine_with_fewer_copies(assets, monkeypatch):
    pytest.importorskip("tensorrt")
    YOLO = pytest.importorskip("ultralytics").YOLO  # noqa: N806
    monkeypatch.setattr(sys, "path", [*sys.path, str(assets / "models")])
    checkpoint = shutil.copy(assets / "models" / "yolo11n_partial.pt", ".")
    ours = deploykit.export(checkpoint, code=assets / "models", target=TARGET).engine.engine
    theirs = Path(YOLO(checkpoint).export(format="engine", half=True, imgsz=256, verbose=True))  # With layer details.

    def latency(engine):
        return deploykit.bench(ours.parent, engine=engine, seconds=2).speed.stages["inference"].median

    def copies(engine):
        target = TARGETS[TARGET]
        layers = target.load(target.read_engine(engine)).engine.layers()
        assert layers
        return sum(layer.kind in ("Reformat", "Slice") for layer in layers)

    ratio = statistics.median(latency(theirs) / latency(ours) for _ in range(5))
    print(f"{ratio:.2f} times as fast, with {copies(ours)} copy layers against {copies(theirs)}")
    assert ratio > 1
    assert copies(ours) < copies(theirs)
