"""A target, a task and a stage each take one class and one line of registration."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from blocks import cb, seq
from conftest import run
from helpers import failed_ids, randomised, save_checkpoint
from torch import nn

import deploykit
from deploykit.core.choices import Precision
from deploykit.core.signature import Part
from deploykit.onnxkit import files
from deploykit.onnxkit.lowering import Dialect
from deploykit.onnxkit.session import Session
from deploykit.passes import stages
from deploykit.passes.stage import Change, Stage
from deploykit.targets.device import DeviceTarget
from deploykit.targets.engines import EngineOrigin
from deploykit.targets.host import CPU_COST
from deploykit.targets.registry import TARGETS
from deploykit.tasks import registry
from deploykit.tasks.base import Task
from deploykit.tasks.layouts import Layout
from deploykit.tasks.metrics import MeanOverImages, Metric

CLASSIFIER = {"task": "classify", "mean": 0.5}


@pytest.fixture
def checkpoint():
    layers = seq(cb(3, 3, 16), nn.ReLU(), cb(3, 16, 16), nn.ReLU(), cb(1, 16, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return save_checkpoint("net.pt", randomised(layers))


class Npu(DeviceTarget):
    """An accelerator that is present while a file `npu` exists. Its engine is the graph behind a header."""

    name = "npu"
    dialect = Dialect.PLAIN
    precisions = (Precision.FP32, Precision.INT8)
    cost = CPU_COST
    engine_file = "model.npu"

    def has_device(self):
        return Path("npu").exists()

    def origin_here(self, options):
        return EngineOrigin(builder="NPU kit 1.0", device=Path("npu").read_text())

    def build(self, job):
        return b"NPU" + files.to_bytes(job.model)

    def load(self, engine):
        return Session(files.from_proto(onnx.load_from_string(engine.content.removeprefix(b"NPU"))))


class TestATargetThatBuildsOnItsDevice:
    @pytest.fixture(autouse=True)
    def _registered(self, monkeypatch):
        monkeypatch.setitem(TARGETS, "npu", Npu())

    @pytest.fixture
    def exported(self, checkpoint, few_images):
        return deploykit.export(checkpoint, target="npu", precision="int8", data=few_images / "images", **CLASSIFIER)

    def test_it_is_simulated_on_a_workstation(self, exported):
        assert exported.parity.verdict == "simulated on the CPU"
        assert exported.next_step == "on the device: deploykit build net_deploy"
        with pytest.warns(UserWarning, match="The device is not here"):
            deploykit.load(exported.folder)

    def test_every_command_works_on_the_device(self, exported, checkpoint, few_images):
        Path("npu").write_text("the first board")
        built = deploykit.build(exported.folder)
        assert built.verdict == "verified on the device"
        assert (exported.folder / "model.npu").read_bytes().startswith(b"NPU")
        assert deploykit.check(exported.folder, engine=built.engine).parity.place == "device"
        assert deploykit.predict(exported.folder, few_images / "images/val").images == 16
        assert deploykit.bench(exported.folder, against="fp32", seconds=0.01).against.precision == "fp32"
        assert deploykit.inspect(checkpoint).unsupported["npu"] == []

    def test_an_export_on_the_device_builds_at_once(self, checkpoint):
        Path("npu").write_text("the first board")
        assert deploykit.export(checkpoint, target="npu", tune=True).engine.parity.place == "device"

    def test_it_inherits_the_safeguards(self, exported, monkeypatch):
        Path("npu").write_text("the first board")
        engine = deploykit.build(exported.folder).engine
        verified = engine.read_bytes()
        assert "no use for --dla" in run("build", exported.folder, "--dla", 0).stderr

        def build_with_a_fault(self, job):
            scale_first_kernel(job.model, 2)
            return b"NPU" + files.to_bytes(job.model)

        monkeypatch.setattr(Npu, "build", build_with_a_fault)
        assert not deploykit.build(exported.folder).passed
        assert engine.read_bytes() == verified

        Path("npu").write_text("another board")
        with pytest.raises(deploykit.DeploykitError, match="the first board"):
            deploykit.load(exported.folder)

    def test_a_new_export_removes_its_engines(self, exported, checkpoint):
        for name in ("model.npu", "model.npu.json", "model.failed.npu"):
            (exported.folder / name).write_text("outdated")
        deploykit.export(checkpoint, target="npu")
        assert list(exported.folder.glob("*npu*")) == []


def scale_first_kernel(model, factor):
    kernel = next(value for value in model.graph.initializers.values() if value.const_value.numpy().ndim == 4)
    kernel.const_value = ir.tensor(kernel.const_value.numpy() * np.float32(factor), name=kernel.name)


class MeanAbsoluteError(Metric):
    name = "MAE"
    lower_is_better = True

    def tally(self, decoded, label):
        return 100 * abs(decoded - label)

    def scoreboard(self, tallies):
        return MeanOverImages(tallies)


class Brightness(Task):
    """Regression of one number, whose label lies in a text file beside each image."""

    task_names = ("brightness",)
    metrics = (MeanAbsoluteError(),)

    @classmethod
    def layout_of(cls, outputs, hints):
        (name, values), *others = outputs.items()
        return Layout("brightness", (Part(name="level", output=name),)) if values[0].size == 1 and not others else None

    def label_reader(self, dataset):
        return lambda image: float(Path(image.item).with_suffix(".level").read_text())

    def decode(self, outputs, row):
        return self.signature.part("level").of(outputs)[row].item()


class TestATaskWithLabels:
    @pytest.fixture(autouse=True)
    def _registered(self, monkeypatch):
        monkeypatch.setattr(registry, "TASKS", [*registry.TASKS, Brightness])

    @pytest.fixture
    def export(self):
        """The model averages its input, and each label is 0.02 more than that, so its MAE is 2 points."""
        Path("greys").mkdir()
        for level in range(10, 250, 10):
            cv2.imwrite(f"greys/{level}.png", np.full((8, 8, 3), level, np.uint8))
            Path(f"greys/{level}.level").write_text(str(level / 255 + 0.02))
        average = nn.Conv2d(3, 1, 1, bias=False)
        average.weight = nn.Parameter(torch.full((1, 3, 1, 1), 1 / 3))
        checkpoint = save_checkpoint("net.pt", seq(average, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
        return lambda *more: run("export", checkpoint, "--task", "brightness", "--data", "greys", "--mean", 0, *more)

    def test_its_own_metric_judges_the_export_and_the_bundle(self, export):
        outcome = export("--json")
        assert outcome.exit_code == 0, outcome.output
        parity = json.loads(outcome.stdout)["parity"]
        assert parity["verdict"] == "simulated on the CPU"
        assert parity["evidence"] == "labels"
        assert parity["accuracy"]["metric"] == "MAE"
        assert parity["accuracy"]["reference"] == pytest.approx(2, abs=1e-3)
        assert deploykit.check("net_deploy", data="greys").parity.accuracy.exported == pytest.approx(2, abs=0.05)

    def test_a_score_that_is_not_met_fails(self, export):
        assert export("--min-score", 2.5).exit_code == 0
        assert export("--min-score", 1.5).exit_code == 1


class Sharpen(Stage):
    """It claims to be exact, which it is only while its factor is 1."""

    name = "sharpen"
    may_change = Change.NONE
    factor = 1

    def run(self, state):
        model = state.float_model.clone()
        scale_first_kernel(model, self.factor)
        model.doc_string = "sharpened"
        return replace(state, float_model=model, notes=(*state.notes, "It was sharpened."))


class TestAStage:
    @pytest.fixture(autouse=True)
    def _registered(self, monkeypatch):
        monkeypatch.setattr(stages, "STAGES", [stages.STAGES[0], Sharpen, *stages.STAGES[1:]])

    def test_it_is_run_timed_and_exported(self, checkpoint):
        outcome = run("export", checkpoint, "--verbose")
        assert outcome.exit_code == 0, outcome.output
        assert "Stage 'sharpen' took" in outcome.stderr
        assert "It was sharpened." in outcome.stderr
        assert onnx.load("net_deploy/model.onnx").doc_string == "sharpened"

    @pytest.mark.parametrize("is_last_to_change_the_graph", [True, False])
    def test_the_gate_names_it_if_it_changes_the_outputs(self, checkpoint, monkeypatch, is_last_to_change_the_graph):
        monkeypatch.setattr(Sharpen, "factor", 1.01)  # The limits of FP16 alone would let this through.
        if not is_last_to_change_the_graph:
            stages.STAGES[:2] = reversed(stages.STAGES[:2])
        result = deploykit.export(checkpoint)
        first_failure = next(check for check in result.parity.checks if not check.passed)
        assert "The stage 'sharpen'" in first_failure.remedy
        assert not any(id.startswith(("trace.", "model.")) for id in failed_ids(result))

    def test_a_crash_names_it_and_leaves_the_earlier_bundle(self, checkpoint, monkeypatch):
        earlier = shutil.copy(deploykit.export(checkpoint).folder / "manifest.json", ".")
        monkeypatch.setattr(Sharpen, "factor", "sharp")
        outcome = run("export", checkpoint)
        assert outcome.exit_code == 3
        assert "crashed in the stage 'sharpen': ValueError" in outcome.stderr
        assert Path("net_deploy/manifest.json").read_bytes() == Path(earlier).read_bytes()
