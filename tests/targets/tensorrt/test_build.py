"""Building, verifying and running engines.

TensorRT-RTX really builds. A Jetson's TensorRT cannot run here, so a strict stand-in takes its place.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import faults
import numpy as np
import onnx
import onnx.parser
import pytest
from conftest import DEMO, DEMO_DATA, ROOT, contents, run
from helpers import save_checkpoint
from stand_ins import NAMES, install
from torch import nn

import deploykit
from deploykit.report import wording
from deploykit.results import Latency
from deploykit.targets.tensorrt.builder import layers_of_constants
from deploykit.targets.tensorrt.log import listening

IMAGE = DEMO_DATA / "images" / "val" / "000.jpg"


@pytest.fixture
def rtx():
    return pytest.importorskip("tensorrt_rtx_bindings")


def test_a_jetpack_bundle_is_lowered_again_and_built(rtx, bundle):
    earlier = contents(bundle)
    outcome = run("build", bundle, "--compute-capability", "8.6")
    after = contents(bundle)
    assert outcome.exit_code == 0, outcome.output
    assert "built, not run" in outcome.stdout
    assert len(after.pop(Path("model.rtx-sm86.engine"))) > 1e5
    assert b"TensorRT-RTX" in after.pop(Path("model.rtx-sm86.engine.json"))
    assert b"[VERBOSE]" in after.pop(Path("build.log"))
    assert after == earlier
    assert "can be INT8 both in and out" in outcome.stdout


@pytest.mark.parametrize(
    "options",
    [{"precision": "fp32"}, {"dynamic": True, "raw_input": True, "top_k": 50}, {"dynamic": True, "fp16_pconv": True}],
    ids=str,
)
def test_other_precisions_and_shapes_build(rtx, few_images, options):
    folder = deploykit.export(DEMO, target="tensorrt", data=few_images, **options).folder
    assert deploykit.build(folder, compute_capability="8.9").engine_bytes > 1e5


def test_a_failed_build_keeps_the_earlier_engine(rtx, bundle):
    (bundle / "model.rtx-sm87.engine").write_text("earlier")
    outcome = run("build", bundle, "--compute-capability", "8.7")
    assert outcome.exit_code == 2, outcome.output
    assert "on the board" in outcome.stderr
    assert (bundle / "model.rtx-sm87.engine").read_text() == "earlier"


def test_without_tensorrt_the_remedy_is_given(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    outcome = run("build", bundle)
    assert outcome.exit_code == 2, outcome.output
    assert "--system-site-packages" in outcome.stderr


@pytest.mark.parametrize("version", NAMES)
def test_each_version_builds_verifies_and_runs(bundle, monkeypatch, version):
    on_cpu = deploykit.load(bundle, provider="cpu")(IMAGE)
    board = install(monkeypatch, version)
    result = deploykit.build(bundle)
    assert result.verdict == "verified on the device"
    assert result.parity.images == 12
    assert result.notes == ()
    assert {layer.precision for layer in result.layers} >= {"int8", "fp16"}
    if board.major < 11:
        assert board.flags == {"FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS"}
        assert board.output_types[board.layers[-1].name] == board.trt.float32
    else:
        assert board.flags == set()
        assert board.model.opset_import[0].version == 19
    assert 2**28 <= board.memory_limits["WORKSPACE"] <= 2**32
    with deploykit.load(bundle) as predictor:
        np.testing.assert_allclose(predictor(IMAGE).boxes, on_cpu.boxes, atol=0.5)
    assert not board.gpu.live
    assert board.has_plugins
    assert len(board.loggers) == 1


@pytest.mark.parametrize("version", NAMES)
def test_each_version_builds_dynamic_fp32(dynamic_bundle, monkeypatch, version):
    board = install(monkeypatch, version)
    assert deploykit.build(shutil.copytree(dynamic_bundle, "copy"), workspace=0.5).verdict == "verified on the device"
    assert board.flags == {"no TF32"}
    assert board.memory_limits == {"WORKSPACE": 2**29}
    assert board.profiles == {"images": ((1, 3, 32, 32), (2, 3, 160, 160), (2, 3, 320, 320))}
    with deploykit.load("copy") as predictor:
        assert [len(each) for each in predictor([IMAGE] * 3)] == [len(predictor(IMAGE))] * 3
        with pytest.raises(deploykit.DeploykitError, match="larger --batch"):
            predictor.runtime({"images": np.zeros((3, 3, 160, 160), np.float32)})


@pytest.mark.parametrize("version", NAMES)
def test_each_version_builds_for_the_dla(half_bundle, monkeypatch, version):
    board = install(monkeypatch, version)
    folder = shutil.copytree(half_bundle, "copy")
    assert "finds 0 DLA cores" in run("build", folder, "--dla", 1).stderr
    board.dla_cores = 2
    assert deploykit.build(folder, dla=1).passed
    assert board.config.DLA_core == 1
    assert board.config.default_device_type.name == "DLA"
    assert "GPU_FALLBACK" in board.flags
    assert [flag.name for flag in board.parser_flags] == (["ADJUST_FOR_DLA"] if board.major > 10 else [])
    assert board.gpu.replays == 0
    deploykit.load(folder).close()
    assert board.runtime.DLA_core == 1


@pytest.fixture(scope="module")
def dynamic_bundle(tmp_path_factory, few_images):
    options = {"target": "tensorrt", "precision": "fp32", "dynamic": True, "batch": 2}
    return deploykit.export(DEMO, data=few_images, output=tmp_path_factory.mktemp("dynamic"), **options).folder


@pytest.fixture(scope="module")
def half_bundle(tmp_path_factory, few_images):
    return deploykit.export(DEMO, data=few_images, output=tmp_path_factory.mktemp("half")).folder


@pytest.fixture
def board(monkeypatch, bundle):
    return install(monkeypatch, "10.3.0")


@pytest.fixture
def built(board, bundle):
    return deploykit.build(bundle).engine


def test_timings_are_kept_for_one_device_and_a_damaged_cache_is_dropped(board, bundle, built):
    deploykit.build(bundle)
    assert board.timing_cache == b"timings"
    next(Path("cache").rglob("*.timings")).write_text("damaged")
    assert deploykit.build(bundle).passed
    board.gpu.multiprocessors = 16
    deploykit.build(bundle)
    assert board.timing_cache == b""
    assert len(list(Path("cache").rglob("*.timings"))) == 2


@pytest.mark.parametrize(
    ("fault", "exit_code", "message"),
    [
        ({"build_error": "Could not find any implementation"}, 2, "Could not find any implementation"),
        ({"obeys_pins": False}, 1, "layers that had to be FP16 and are not is"),
        ({"obeys_pins": False}, 1, "layers that had to be FP32 and are not is 6"),
        ({"creates_contexts": False}, 1, "cannot run the engine"),
        ({"change_output": lambda y: y * np.float32([1, 1, 1, 1, 1, 0, 1, 1])[:, None]}, 1, "field 1 of scores"),
        ({"change_output": lambda y: y + np.float32([1, 0, 0, 0, 0, 0, 0, 0])[:, None]}, 1, "field 0 of boxes"),
        ({"change_output": lambda y: 0.7 * y}, 1, "the engine: "),
    ],
)
def test_a_bad_build_is_named_and_leaves_the_earlier_engine(board, bundle, fault, exit_code, message):
    (bundle / "model.engine").write_text("earlier")
    vars(board).update(fault)
    outcome = run("build", bundle)
    assert outcome.exit_code == exit_code, outcome.output
    assert message in outcome.output
    assert (bundle / "model.engine").read_text() == "earlier"


def test_a_builder_that_is_short_of_memory_says_so_and_its_log_is_kept(board, bundle):
    board.build_warning = "Tactic Device request: 514MB Available: 3MB. Device memory is insufficient to use tactic."
    result = deploykit.build(bundle)
    assert "skipped tactics" in result.notes[0]
    assert not list(Path("cache").rglob("*.timings"))
    board.build_error = "Could not find any implementation"
    assert "memory is insufficient" in run("build", bundle).stderr
    assert [line.split()[0] for line in result.log.read_text().splitlines()] == ["[INFO]", "[WARNING]", "[ERROR]"]


def test_the_log_is_never_written_through_a_link(board, bundle):
    Path("precious").write_text("kept")
    (bundle / "build.log").symlink_to(Path("precious").resolve())
    deploykit.build(bundle)
    assert Path("precious").read_text() == "kept"


def test_build_counts_the_engines_own_int8_convolutions(board, bundle):
    outcome = run("build", bundle, "--json")
    graph = onnx.load(bundle / "model.onnx").graph
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    int8_convs = [node for node in graph.node if node.op_type == "Conv" and node.input[1] in dequantized]
    fusion = json.loads(outcome.stdout)["fusion"]
    assert (fusion["convolutions"], fusion["is_measured"]) == (len(int8_convs), True)
    assert 0 < fusion["in_and_out"] < len(int8_convs)


def test_the_profile_sums_an_engines_layers_by_module(board, bundle, built):
    result = deploykit.bench(bundle, profile=True, seconds=0.01)
    operators = [node.op_type for node in onnx.load(bundle / "model.onnx").graph.node]
    wanted = sum(1.0 if name == "Conv" else 0.25 for name in operators if name in board.inspected_operators)
    times = {each.module: each.milliseconds for each in result.modules}
    assert sum(times.values()) == pytest.approx(wanted)
    assert times["fine.0"] == 1
    assert "(other)" not in times


class DepthwiseResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.position = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.odd_groups, self.last = nn.Conv2d(16, 12, 3, groups=2), nn.Conv2d(12, 16, 3)

    def forward(self, x):
        x = self.stem(x).relu()
        return self.last(self.odd_groups((x.sigmoid() + self.position(x)).relu()).relu())


def test_what_tensorrt_cannot_build_in_int8_stays_in_fp16_or_is_refused(few_images, monkeypatch):
    options = {"imgsz": 32, "mean": 0, "task": "tensors", "data": few_images / "images", "int8_share": 100}
    usual = deploykit.export(DepthwiseResidual(), **options).folder
    assert "multiple of 4" in (usual / "plan.json").read_text()
    older = deploykit.export(DepthwiseResidual(), target="jetpack6.0", output="older", **options).folder
    install(monkeypatch, "8.6.1")
    assert "--target jetpack6.0" in run("build", usual).stderr
    assert deploykit.build(older).passed


def test_a_top_k_limits_the_smallest_size_and_keeps_its_indices(rtx, few_images):
    folder = deploykit.export(DEMO, dynamic=True, top_k=100, data=few_images).folder
    script = (folder / "trtexec.sh").read_text()
    assert "--minShapes=images:1x3x96x96" in script  # 64 pixels give 64 candidates, and 96 give 144.
    precisions, output_types = (
        re.search(f"--{name}=.*", script)[0] for name in ("layerPrecisions", "layerOutputTypes")
    )
    assert "TopK" in precisions
    assert "TopK" not in output_types
    assert "not self-consistent" not in deploykit.build(folder, compute_capability="8.6").log.read_text()


def test_a_constant_is_pinned_with_the_layers_that_broadcast_it(rtx):
    text = """<ir_version: 9, opset_import: ["": 17]> g (float[1,2,4,4] x) => (float[1,2,4,4] y) <float c = {1e6}> {
        [relu] r = Relu(x)
        [scale] y = Mul(r, c)
    }"""
    with listening(rtx) as log:
        builder = log.start(rtx.Builder)
        network = builder.create_network(0)
        parser = rtx.OnnxParser(network, log.logger)
        assert parser.parse(onnx.parser.parse_model(text).SerializeToString())
    layers = {layer.name: layer for layer in map(network.get_layer, range(network.num_layers))}
    makers = {layer.get_output(0).name: layer for layer in layers.values()}
    assert [layer.type.name for layer in layers_of_constants(rtx, layers["scale"], makers)] == ["SHUFFLE", "CONSTANT"]
    assert list(layers_of_constants(rtx, layers["relu"], makers)) == []


def test_nothing_that_a_board_does_with_an_engine_imports_onnx_runtime(board, bundle, built):
    """The stand-in needs ONNX Runtime itself, so it is deploykit's own way to it that is barred."""
    script = f"""
        import sys, pytest, deploykit.commands.bench, deploykit.commands.build, deploykit.commands.predict
        assert "onnxruntime" not in sys.modules
        sys.path.append({str(ROOT / "tests")!r})
        import stand_ins
        stand_ins.install(pytest.MonkeyPatch(), "10.3.0")
        sys.modules["onnxruntime"] = None
        assert deploykit.build("best_deploy").verdict == "verified on the device"
        assert deploykit.predict("best_deploy", {str(IMAGE)!r}).objects
        assert deploykit.bench("best_deploy", seconds=0.01, profile=True).modules
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


@pytest.mark.parametrize("version", ["8.6.1", "10.3.0"])
def test_ctrl_c_ends_the_build(bundle, monkeypatch, version):
    board = install(monkeypatch, version)
    earlier = contents(bundle)
    has_returned = threading.Event()

    def press_ctrl_c():
        time.sleep(0.3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        has_returned.wait(60 if board.major == 8 else 0.7)
        board.has_finished = True

    board.during_build = press_ctrl_c
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
    assert run("build", bundle).exit_code == 130
    # TensorRT 8 cannot be cancelled, so the command ends while its build is still under way.
    assert not hasattr(board, "has_finished") if board.major == 8 else board.was_cancelled
    has_returned.set()
    (bundle / "build.log").unlink()
    assert contents(bundle) == earlier


def test_without_cuda_bindings_the_layers_are_still_audited(bundle, monkeypatch):
    board = install(monkeypatch, "10.3.0", cuda=False)
    result = deploykit.build(bundle)
    assert result.verdict == "built, not run"
    assert "install-jetson.sh" in result.notes[0]
    board.obeys_pins = False
    assert not deploykit.build(bundle).passed


def test_an_engine_that_was_not_run_never_replaces_a_verified_one(bundle, built, monkeypatch):
    record = bundle / "model.engine.json"
    verified = record.read_bytes()
    install(monkeypatch, "10.3.0", cuda=False)
    assert deploykit.build(bundle).engine.name == "model.unverified.engine"
    assert record.read_bytes() == verified
    built.unlink()
    assert [deploykit.build(bundle).engine for _ in range(2)] == [built, built]


def test_a_pin_that_the_inspector_does_not_show_is_unconfirmed_and_not_counted(board, bundle):
    board.inspected_operators = {"Conv"}
    result = deploykit.build(bundle)
    pins = {check.id for check in result.parity.checks if check.id.endswith("_pins")}
    assert result.passed
    assert pins == {"engine.fp16_pins"}
    assert len(result.unconfirmed) == 6
    assert "unconfirmed: head" in result.notes[0]


def test_a_small_dynamic_model_is_verified_within_its_profile(monkeypatch):
    folder = deploykit.export(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()), imgsz=48, dynamic=True).folder
    install(monkeypatch, "10.3.0")
    result = deploykit.build(folder)
    assert result.passed
    assert any("another_size" in check.id for check in result.parity.checks)


def test_a_dataset_is_scored_on_the_engine(board, bundle, few_images):
    assert deploykit.build(bundle, data=few_images).parity.accuracy.exported > 70


def test_an_engine_from_elsewhere_is_refused_before_it_is_loaded(board, bundle, built, monkeypatch):
    board.gpu.multiprocessors = 16
    board.engines_loaded = 0
    assert "8 multiprocessors" in run("predict", bundle, IMAGE).stderr
    newer = install(monkeypatch, "10.16.1.11")
    assert "built with TensorRT 10.3.0" in run("check", bundle, "--engine", built).stderr
    assert board.engines_loaded == 0
    assert newer.engines_loaded == 0


def test_an_engine_from_trtexec_is_checked(board, bundle, built):
    bare = shutil.copy(built, "trtexec.engine")
    assert deploykit.check(bundle, engine=bare).parity.verdict == "verified on the device"
    assert "Give a file that trtexec" in run("check", bundle, "--engine", bundle / "model.onnx").stderr
    board.has_layer_details = False
    assert "--profilingVerbosity=detailed" in run("check", bundle, "--engine", bare).stderr


def test_an_engine_with_ultralytics_header_is_written_and_read(board, bundle):
    from ultralytics.nn.backends.base import BaseBackend

    engine = deploykit.build(bundle, ultralytics=True).engine
    with_header = bundle / "model.ultralytics.engine"
    start, metadata = BaseBackend.engine_header(with_header)
    assert with_header.read_bytes()[start:] == engine.read_bytes()
    assert metadata["task"] == "detect"
    assert metadata["names"]["2"] == "rust"
    assert deploykit.check(bundle, engine=with_header).parity.passed


def test_threads_share_one_engine_that_allocates_nothing_and_replays_a_graph(board, bundle, built):
    images = sorted(IMAGE.parent.iterdir())[:8]
    with deploykit.load(bundle) as predictor, ThreadPoolExecutor(4) as pool:
        alone = [each.as_json() for each in predictor(images)]  # This also warms the engine up.
        on_the_gpu = board.gpu.live.keys() - board.gpu.pinned
        board.gpu.launches = 0
        board.gpu.uploaded_from.clear()
        board.gpu.replays = 0
        assert [each.as_json() for each in pool.map(predictor, images)] == alone
        assert board.gpu.live.keys() - board.gpu.pinned == on_the_gpu
        assert len(set(board.gpu.uploaded_from)) <= 4  # Each thread writes its frames into one pinned buffer.
        feeds, _ = predictor.prepare([cv2.imread(str(IMAGE))])
        assert feeds["images"].ctypes.data in board.gpu.pinned
    assert board.gpu.replays == len(images)
    assert board.gpu.launches == 0
    with pytest.raises(deploykit.DeploykitError, match="closed"):
        predictor(IMAGE)


def test_with_a_gpu_there_the_cpu_never_stands_in_unasked(board, bundle):
    assert "no engine yet" in run("predict", bundle, IMAGE).stderr
    for provider in ("cuda", "tensorrt"):
        assert "would run on the CPU" in run("predict", bundle, IMAGE, "--provider", provider).stderr


def test_bench_builds_fp16_to_compare_with(board, bundle, built):
    result = deploykit.bench(bundle, against="fp16", seconds=0.01)
    assert result.against.precision == "fp16"
    assert "FP16" in board.flags
    assert "INT8" not in board.flags

    def summary_if_fp16_takes(times_as_long):
        median = times_as_long * result.speed.stages["inference"].median
        against = result.against.model_copy(update={"stages": {"inference": Latency(median=median, p99=0)}})
        rows = dict(wording.bench_rows(result.model_copy(update={"against": against})))
        return rows["In FP16"]

    assert "does not pay" in summary_if_fp16_takes(1.0)
    assert "does not pay" not in summary_if_fp16_takes(1.5)


def test_on_a_board_export_targets_it_tunes_and_builds(few_images, monkeypatch):
    install(monkeypatch, "10.16.1.11")
    Path("release").write_text("# R38 (release), REVISION: 2.0, GCID: 1, BOARD: generic, EABI: aarch64\n")
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU(), faults.demo_model().fine[3])
    result = deploykit.export(save_checkpoint("best.pt", model), tune=True)
    assert result.target == "jetpack7"
    assert result.engine.engine == Path("best_deploy/model.engine")
    assert result.engine.parity.passed
    assert result.rewrites.timings


def test_doctor_gives_the_fix(monkeypatch):
    install(monkeypatch, "10.3.0")
    Path("nvpmodel").write_text("#!/bin/sh\nprintf 'NV Power Mode: 15W\\n0\\n'")
    Path("nvpmodel").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    outcome = run("doctor")
    assert outcome.exit_code == 0, outcome.output
    assert "15W" in outcome.stdout
    assert "nvpmodel -m" in outcome.stdout
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    outcome = run("doctor")
    assert outcome.exit_code == 2, outcome.output
    assert "python3-libnvinfer" in outcome.stdout


def test_the_trtexec_script_passes_the_pins(bundle):
    Path("trtexec").write_text('#!/bin/sh\ntest "$1" = --help && cat help || printf "%s\\n" "$@"')
    (bundle / "help").write_text("  --fp16  Enable fp16 precision")
    Path("trtexec").chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    words = subprocess.check_output(["sh", bundle / "trtexec.sh", "--verbose"], env=environment, text=True).splitlines()
    assert {"--onnx=model.onnx", "--fp16", "--int8", "--precisionConstraints=obey", "--verbose"} <= set(words)
    assert "--memPoolSize=workspace:1024" in words
    own = subprocess.check_output(
        ["sh", bundle / "trtexec.sh", "--memPoolSize=workspace:9"], env=environment, text=True
    )
    assert own.count("--memPoolSize") == 1
    (bundle / "help").write_text("  --stronglyTyped")
    refused = subprocess.run(["sh", bundle / "trtexec.sh"], env=environment, capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "--target tensorrt" in refused.stderr
    (argument,) = [word for word in words if word.startswith("--layerPrecisions=")]
    entries = argument.removeprefix("--layerPrecisions=").split(",")
    pins = dict(entry.split(":") for entry in entries)
    assert pins.keys() <= {node.name for node in onnx.load(bundle / "model.onnx").graph.node}
    assert set(pins.values()) == {"fp16", "fp32"}
