"""One pass over real checkpoints. Their speed and their INT8 error are measured by `make acceptance`."""

import re
import shutil
from pathlib import Path

import faults
import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import run

import deploykit
from deploykit.bundle.reading import Bundle
from deploykit.onnxkit.provenance import origin_of
from deploykit.sources.loading import open_source
from deploykit.sources.options import SourceOptions

FROM_TIMM = {"imgsz": 128, "resize": "stretch"}
# On fewer images a score is noisier, so the budget is wider.
FEWER_IMAGES = {"cifar100": {"val_images": 300, "max_drop": 4}}
MODELS = {
    "yolo11n_partial.pt": (None, 7, {}),
    "pfld_ghostone.pth": ("faces", 0, {"arch": "pfld_ghostone"}),
    "mobileone_s0.pth": ("cifar100", 0, {"arch": "timm:mobileone_s0", **FROM_TIMM}),
    "fasternet_t0.pth": ("cifar100", 13, {"arch": "timm:fasternet_t0", **FROM_TIMM}),
}


def layer_types(path):
    """For each ONNX node, the types of the tensors that its kernel reads, from TensorRT-RTX's own log."""
    trt, lines = pytest.importorskip("tensorrt_rtx_bindings"), []

    class Log(trt.ILogger):
        def log(self, _, message):
            lines.extend(message.splitlines())

    log = Log()
    builder = trt.Builder(log)
    network, config = builder.create_network(0), builder.create_builder_config()
    config.num_compute_capabilities, config.profiling_verbosity = 1, trt.ProfilingVerbosity.DETAILED
    assert config.set_compute_capability(trt.ComputeCapability.SM86, 0)
    parser = trt.OnnxParser(network, log)
    assert parser.parse_from_file(str(path))
    assert builder.build_serialized_network(network, config)
    kernels = [line for line in lines if "LayerType: " in line and "LayerType: kgen" not in line]
    return {
        node: set(re.findall(r"Datatype: (\w+)", line.partition("Outputs:")[0]))
        for line in kernels
        for node in re.findall(r"\[ONNX Layer: ([^\]]+)\]", line)
    }


def a_few_images(assets, data):
    """A float graph shows a fault at once, and `make acceptance` scores the whole sets."""
    Path("images").mkdir()
    for image in sorted((assets / "data" / (data or "neu-det").partition("/")[0]).rglob("val/**/*.??g"))[::7][:8]:
        shutil.copyfile(image, f"images/{image.parent.name}{image.name}")
    return "images"


@pytest.mark.parametrize("file", MODELS)
def test_mixed_int8_and_fp16_pass_and_build(assets, file, monkeypatch):
    data, pconvs, options = MODELS[file]
    options = {"code": assets / "models", "target": "tensorrt", **options}
    if file != "yolo11n_partial.pt":  # The main model is exported in full. The others get fewer images.
        monkeypatch.setattr("deploykit.passes.quantize.search._SENSITIVITY_WORK", 1e11)
        monkeypatch.setattr("deploykit.passes.quantize.search._SETTINGS_WORK", 3e10)
        options |= FEWER_IMAGES.get(data, {})
    result = deploykit.export(
        assets / "models" / file, fp16_pconv=True, data=data and assets / "data" / data, **options
    )
    assert (result.parity.verdict, result.pconvs_in_fp16) == ("simulated on the CPU", pconvs)
    assert result.int8_share >= (0.75 if file == "yolo11n_partial.pt" else 0.4)
    assert all(check.value < 1e-4 for check in result.parity.checks if check.subject == "float.onnx")
    if accuracy := result.parity.accuracy:
        assert accuracy.reference - accuracy.exported <= options.get("max_drop", 1)

    graph = Bundle.open(result.folder).float_model().graph
    assert "BatchNormalization" not in {node.op_type for node in graph}
    if file.startswith("yolo"):
        names = {block.name for block in result.rewrites.blocks}
        assert not [node for node in graph if node.op_type in ("Slice", "Split") and origin_of(node).modules & names]

    types = layer_types(result.folder / "model.onnx")
    assert any("Int8" in each for each in types.values())
    for name in (name for block in result.rewrites.blocks for name in block.convolutions):
        assert "Half" in types[name]
        assert "Int8" not in types[name]
    assert deploykit.build(result.folder, compute_capability="8.6").verdict == "built, not run"


@pytest.mark.parametrize("file", MODELS)
def test_each_passes_on_the_three_cpu_runtimes(assets, file):
    data, _, options = MODELS[file]
    images = a_few_images(assets, data)
    for target, runtime in (("onnxruntime", "ONNX Runtime"), ("openvino", "OpenVINO"), ("ncnn", "NCNN")):
        result = deploykit.export(
            assets / "models" / file, code=assets / "models", target=target, data=images, **options
        )
        assert result.parity.verdict == f"verified on {runtime}"


def test_the_deepest_model_passes_and_builds_in_fp16(assets):
    """Its INT8 search is the slowest of all, and is left to `make acceptance`."""
    result = deploykit.export(
        assets / "models/yolov13n_partial.onnx", target="tensorrt", data=a_few_images(assets, None)
    )
    assert (result.precision, result.passed, len(result.rewrites.blocks)) == ("fp16", True, 5)
    pytest.importorskip("tensorrt_rtx_bindings")
    assert deploykit.build(result.folder, compute_capability="8.6").engine_bytes > 1e6


def test_pfld_merges_into_the_published_model(assets):
    outcome = run("export", assets / "models/pfld_ghostone.pth", "--arch", "pfld_ghostone", "--precision", "fp32")
    ours, published = Path("pfld_ghostone_deploy/model.onnx"), assets / "models/pfld_ghostone.published.onnx"
    assert outcome.exit_code == 0
    assert sum(node.op_type == "Conv" for node in onnx.load(ours).graph.node) <= 51
    feeds = {"input": np.random.default_rng(0).uniform(-1, 1, (1, 3, 112, 112)).astype(np.float32)}
    np.testing.assert_allclose(
        *(onnxruntime.InferenceSession(path).run(None, feeds) for path in (ours, published)), 0, 1e-5
    )


def test_code_that_has_lost_a_residual_fails(assets):
    source = (assets / "models/partial_blocks.py").read_text()
    Path("partial_blocks.py").write_text(source.replace("return x + self.cv3", "return self.cv3"))
    outcome = run("export", assets / "models/yolo11n_partial.pt", "--code", ".", "--precision", "fp32")
    assert (outcome.exit_code, "--code" in outcome.stdout) == (1, True)


def test_pytorchs_default_epsilon_in_a_yolo_is_caught_and_located(assets, few_images):
    checkpoint, code = assets / "models/yolo11n_partial.pt", [assets / "models"]
    with open_source(checkpoint, SourceOptions(code=code)) as source:
        source.reference.model.get_submodule("model.6.m.0.bn").eps = 1e-5
        faults.export(source.reference.model, "faulty.onnx", 256)
    parity = deploykit.check(checkpoint, "faulty.onnx", code=code, data=few_images / "images").parity
    assert not parity.passed
    assert parity.divergence.module.startswith("model.6.m.0")
