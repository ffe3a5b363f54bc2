"""TensorRT-RTX really builds. The TensorRT of a Jetson cannot run here, so its calls are read by a strict stand-in."""

import enum
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import onnx
import pytest
from conftest import DEMO, contents, run

import deploykit
from deploykit.targets import jetson


@pytest.fixture
def rtx():
    return pytest.importorskip("tensorrt_rtx_bindings")


def test_a_jetpack_bundle_is_lowered_again_and_built(rtx, bundle):
    earlier, outcome = contents(bundle), run("build", bundle, "--compute-capability", "8.6")
    after = contents(bundle)
    assert (outcome.exit_code, "built, not run" in outcome.stdout) == (0, True)
    assert len(after.pop(Path("model.rtx-sm86.engine"))) > 1e5
    assert after == earlier


@pytest.mark.parametrize(
    "options", [{"precision": "fp32"}, {"dynamic": True}, {"dynamic": True, "fp16_pconv": True}], ids=str
)
def test_other_precisions_and_shapes_build(rtx, few_images, options):
    folder = deploykit.export(DEMO, target="tensorrt", data=few_images, **options).folder
    assert deploykit.build(folder, compute_capability="8.9").engine_bytes > 1e5


def test_a_failed_build_keeps_the_earlier_engine(rtx, bundle):
    (bundle / "model.rtx-sm87.engine").write_text("earlier")
    outcome = run("build", bundle, "--compute-capability", "8.7")
    assert (outcome.exit_code, "on the board" in outcome.stderr) == (2, True)
    assert (bundle / "model.rtx-sm87.engine").read_text() == "earlier"


def test_without_tensorrt_the_remedy_is_given(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    outcome = run("build", bundle)
    assert (outcome.exit_code, "--system-site-packages" in outcome.stderr) == (2, True)


class Recorder:
    """Has the named attributes and no others, as a binding's objects do."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __setattr__(self, name, value):
        getattr(self, name)
        vars(self)[name] = value


def stand_in(major):
    trt, seen = ModuleType("tensorrt"), SimpleNamespace(flags=set(), layers=[], network_flags=None, graph=None)
    weak = ["FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS"] * (major < 11)
    creation = {"EXPLICIT_BATCH": 0} if major < 11 else {}
    creation |= {"STRONGLY_TYPED": int(major < 11)} if major >= 10 else {}

    def parse(content):
        seen.graph = onnx.load_from_string(content)
        for node in seen.graph.graph.node:
            types = {}
            pinning = {"precision": None, "set_output_type": types.__setitem__} if major < 11 else {}
            output = SimpleNamespace(dtype="float32")
            seen.layers.append(
                Recorder(name=node.name, num_outputs=1, get_output=lambda _, o=output: o, types=types, **pinning)
            )
        vars(network)["num_layers"] = len(seen.layers)
        return True

    def create_network(flags):
        seen.network_flags = flags
        return network

    network = Recorder(get_layer=seen.layers.__getitem__)
    config = Recorder(set_flag=lambda flag: seen.flags.add(flag.name), profiling_verbosity=None)
    vars(trt).update(
        __version__=f"{major}.0",
        __spec__=SimpleNamespace(),
        float32="float32",
        float16="float16",
        ILogger=type("ILogger", (), {}),
        BuilderFlag=enum.IntEnum("BuilderFlag", ["TF32", *weak]),
        NetworkDefinitionCreationFlag=enum.IntEnum("Creation", creation),
        ProfilingVerbosity=enum.IntEnum("Verbosity", ["DETAILED"]),
        OnnxParser=lambda *_: Recorder(parse=parse),
        Builder=lambda _: Recorder(
            create_network=create_network,
            create_builder_config=lambda: config,
            build_serialized_network=lambda *_: b"plan",
        ),
    )
    return trt, seen


@pytest.mark.parametrize(("major", "network_flags"), [(8, 1), (10, 0)])
def test_a_weakly_typed_builder_gets_flags_and_pins(bundle, monkeypatch, major, network_flags):
    trt, seen = stand_in(major)
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    assert deploykit.build(bundle).engine.read_bytes() == b"plan"
    assert (seen.network_flags, seen.flags) == (network_flags, {"FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS"})
    assert sum(layer.precision == "float16" for layer in seen.layers) >= 3
    assert (seen.layers[-1].precision, seen.layers[-1].types) == ("float32", {0: "float32"})


def test_tensorrt_11_gets_types_and_no_flags(bundle, monkeypatch):
    trt, seen = stand_in(11)
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    deploykit.build(bundle)
    assert (seen.flags, seen.graph.opset_import[0].version) == (set(), 19)
    assert any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in seen.graph.graph.initializer)


def test_on_a_board_export_targets_it_and_builds(few_images, monkeypatch):
    Path("release").write_text("# R38 (release), REVISION: 2.0, GCID: 1, BOARD: generic, EABI: aarch64\n")
    monkeypatch.setattr(jetson, "RELEASE_FILE", Path("release"))
    monkeypatch.setitem(sys.modules, "tensorrt", stand_in(10)[0])
    result = deploykit.export(DEMO, data=few_images)
    assert (result.target, result.engine.engine) == ("jetpack7", Path("best_deploy/model.engine"))


def test_the_trtexec_script_passes_the_pins(bundle):
    Path("trtexec").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    Path("trtexec").chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    words = subprocess.check_output(["sh", bundle / "trtexec.sh", "--verbose"], env=environment, text=True).splitlines()
    assert {"--onnx=model.onnx", "--fp16", "--int8", "--precisionConstraints=obey", "--verbose"} <= set(words)
    pins = dict(pin.split(":") for pin in next(w for w in words if "layerPrecisions" in w).partition("=")[2].split(","))
    assert pins.keys() <= {node.name for node in onnx.load(bundle / "model.onnx").graph.node}
    assert set(pins.values()) == {"fp16", "fp32"}
