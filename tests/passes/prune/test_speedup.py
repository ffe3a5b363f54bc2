"""`--speedup` from end to end: on the demo, and on a small classifier that is quick to prune again and again."""

import re
import shutil
from pathlib import Path

import cv2
import faults
import numpy as np
import onnx_ir as ir
import pytest
import torch
from conftest import DEMO, DEMO_DATA, contents, run
from helpers import failed_ids, save_checkpoint
from stand_ins import install
from torch import nn

import deploykit
from deploykit.bundle.reading import Bundle
from deploykit.core.checks import Check
from deploykit.core.errors import DeploykitError
from deploykit.data import sampling
from deploykit.onnxkit import files
from deploykit.passes.prune.advice import with_advice
from deploykit.passes.prune.recovery import recipe
from deploykit.passes.prune.recovery.distillation import Distillation
from deploykit.passes.prune.results import Pruning, PruningRound
from deploykit.targets.onnxruntime.target import OnnxRuntime

SIZE, CLASSES = 8, 3


def test_the_demo_becomes_one_and_a_half_times_as_fast():
    """So short a distillation loses nearly a point, and another CPU may prune other channels."""
    outcome = run("export", DEMO, "--speedup", 1.5, "--effort", 0.02, "--max-drop", 2, "--target", "onnxruntime")
    assert outcome.exit_code == 0, outcome.output
    result = Bundle.open(Path("best_deploy")).manifest.result
    assert result["pruning"]["estimated_speedup"] >= 1.5
    assert result["parity"]["accuracy"]["exported"] >= result["parity"]["accuracy"]["reference"] - 2
    assert "timed here in FP32" in outcome.stdout
    assert "What each module lost" in Path("best_deploy/report.html").read_text()
    assert run("check", DEMO, "best_deploy", "--data", DEMO_DATA, "--val-images", "all").exit_code == 0


def picture(label, rng):
    """Its class is the colour that leads, often narrowly."""
    pixels = rng.uniform(60, 160, (SIZE, SIZE, 3))
    pixels[..., 2 - label] += rng.uniform(10, 40)
    return pixels.astype(np.uint8)


@pytest.fixture(scope="module")
def trained_classifier(tmp_path_factory):
    """The arguments that export a trained classifier, which is much wider than its task needs."""
    root, rng = tmp_path_factory.mktemp("classifier"), np.random.default_rng(0)
    for split in ("train", "val"):
        for index in range(45):
            (folder := root / "data" / split / str(index % CLASSES)).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(folder / f"{split}{index}.png"), picture(index % CLASSES, rng))
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 48, 3),
        nn.ReLU(),
        nn.Conv2d(48, 48, 3),
        nn.ReLU(),
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, CLASSES))
    optimizer, labels = torch.optim.Adam(model.parameters(), 0.003), torch.arange(24) % CLASSES
    for _ in range(40):
        images = torch.tensor(np.array([picture(label, rng)[..., ::-1] for label in labels])).permute(0, 3, 1, 2)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model((images / 255 - 0.5) / 0.1), labels).backward()
        optimizer.step()
    checkpoint = save_checkpoint(root / "colours.pt", model, SIZE)
    return {"model": checkpoint, "data": root / "data", "mean": 0.5, "std": 0.1, "resize": "stretch"}


@pytest.fixture
def quickly(monkeypatch):
    """A tiny model needs fewer images than a real one."""
    monkeypatch.setattr("deploykit.passes.prune.stages._TIMING_SECONDS", 0)
    monkeypatch.setattr("deploykit.passes.prune.recovery.teacher._SAMPLE_BATCHES", 4)
    monkeypatch.setattr("deploykit.passes.prune.recovery.teacher._SAMPLE_IMAGES", 48)
    monkeypatch.setattr("deploykit.passes.prune.recovery.teacher._BATCH_PIXELS", 12 * SIZE**2)


@pytest.fixture
def classifier(trained_classifier, quickly):
    return trained_classifier


def export(classifier, **options):
    usual = {"speedup": 1.3, "effort": 0.02, "target": "onnxruntime", "max_drop": 5}  # One image is 2.2 points.
    return deploykit.export(**usual | classifier | options)


def model_of(result):
    return (result.folder / "model.onnx").read_bytes()


@pytest.mark.parametrize("target", ["jetpack6", "onnxruntime"])
def test_a_graph_that_takes_whole_frames_is_pruned(classifier, target):
    result = export(classifier, frame=(2 * SIZE + 5, 2 * SIZE), interpolation="opencv", speedup=1.1, target=target)
    assert result.passed
    assert result.pruning.estimated_speedup >= 1.1


def test_a_pruned_bundle_is_checked_alone_with_data_and_against_its_model(classifier):
    result = export(classifier)
    assert result.passed
    assert result.after.multiply_adds < result.before.multiply_adds / 1.3
    assert deploykit.check(result.folder).passed
    scored = deploykit.check(result.folder, data=classifier["data"])
    assert scored.passed
    # The loss is that against the unpruned model, so the budget cannot be spent a second time.
    assert scored.parity.agreement == pytest.approx(result.parity.agreement, abs=1e-4)
    assert scored.parity.agreement["probability moved"] > 1e-4
    assert deploykit.check(exported=result.folder, **classifier).passed

    other = torch.load(classifier["model"], weights_only=False)["model"]
    other[-1].bias.data[0] += 0.05
    against_other = deploykit.check(exported=result.folder, **classifier | {"model": other})
    assert any(check.startswith("unpruned.") for check in failed_ids(against_other))


def test_a_fault_that_is_smaller_than_the_pruning_is_still_caught(classifier, monkeypatch):
    def with_fault(model):
        bias = list(model.graph)[-1].inputs[2]
        bias.const_value = ir.tensor(bias.const_value.numpy() + np.float32(0.01), name=bias.name)
        return model

    folder = export(classifier).folder
    (folder / "model.onnx").write_bytes(files.to_bytes(with_fault(files.load(folder / "model.onnx"))))
    faults.rehash(folder)
    assert "model_samples.typical_error.logits" in failed_ids(deploykit.check(folder))

    load = OnnxRuntime.load
    monkeypatch.setattr(OnnxRuntime, "load", lambda self, model, *rest: load(self, with_fault(model.clone()), *rest))
    assert "lowered.typical_error.logits" in failed_ids(export(classifier))


@pytest.mark.parametrize(
    "options", [{"precision": "int8"}, {"target": "ncnn", "precision": "fp16"}, {"raw_input": True}]
)
def test_it_composes_with_other_options(classifier, options):
    result = export(classifier, **options)
    assert result.passed
    assert deploykit.check(result.folder, data=classifier["data"]).passed


def test_a_device_gets_an_estimate_and_builds_the_pruned_engine(classifier, monkeypatch):
    outcome = export(classifier, target="jetpack6", speedup=1.1)
    assert (outcome.passed, outcome.pruning.timing) == (True, None)
    install(monkeypatch, "10.3.0")
    assert deploykit.build(outcome.folder, data=classifier["data"]).verdict == "verified on the device"


def test_a_miss_exits_1_keeps_the_earlier_bundle_and_says_what_would_fit(classifier, monkeypatch):
    folder = export(classifier).folder
    earlier = contents(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    # With no refit, the layers that read a bypassed one keep their kernels of zeros.
    monkeypatch.setattr(recipe, "refit", lambda *_: None)
    words = [word for name, value in classifier.items() if name != "model" for word in (f"--{name}", value)]
    outcome = run("export", classifier["model"], *words, "--target", "onnxruntime", "--speedup", 2, "--effort", 0)
    assert outcome.exit_code == 1
    assert "the loss of top-1" in outcome.stdout
    assert "would probably pass" in outcome.stdout or "No speedup is likely to pass" in outcome.stdout
    assert contents(folder) == earlier


def test_an_interrupted_or_longer_run_goes_on_and_ends_as_a_fresh_one_does(classifier, monkeypatch):
    fresh = export(classifier, effort=0.04, output="fresh", seed=1)
    assert fresh.pruning.distillation_helped
    assert model_of(fresh) != model_of(export(classifier, effort=0.04))

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    assert export(classifier, seed=1).pruning.steps_reused == 0
    monkeypatch.setattr(recipe, "measure_saliency", None)  # No later run may prune again.
    take_steps = Distillation.run

    def interrupted(self, steps):
        for _ in take_steps(self, steps):
            yield
            if self.step == 15:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Distillation, "run", interrupted)
        patch.setattr(recipe, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
        export(classifier, effort=0.04, seed=1)
    resumed = export(classifier, effort=0.04, seed=1)
    assert resumed.pruning.steps_reused == 15
    assert model_of(resumed) == model_of(fresh)
    in_int8 = export(classifier, effort=0.04, seed=1, precision="int8")
    assert in_int8.pruning.steps_reused == in_int8.pruning.steps


def test_landmarks_without_labels_are_judged_by_their_drift(classifier):
    model = torch.load(classifier["model"], weights_only=False)["model"]
    model[-1] = nn.Linear(48, 10)
    model[-1].bias.data = torch.rand(10)
    faces = classifier | {"model": model, "imgsz": SIZE, "task": "landmarks", "max_drop": None, "effort": 0}
    faces["data"] = Path(shutil.copytree(classifier["data"] / "train" / "0", "faces"))

    model[-1].weight.data *= 1e-3
    parity = export(faces).parity
    assert (parity.passed, parity.evidence) == (True, "agreement")
    model[-1].weight.data *= 1e3  # Now the points hang on the channels that are lost.
    assert "model.mean_drift" in failed_ids(export(faces, speedup=2))


@pytest.mark.parametrize(
    ("check", "times_the_limit", "advice"),
    [
        ("model.loss", 1.4, r"--speedup 1.75 would probably pass. --effort 4 may be enough for --speedup 2,"),
        ("model.loss", 2.8, r"--speedup 1.5 would probably pass. It has"),
        ("model.mean_drift", 2.8, r"--speedup 1.2 would"),
        ("model.loss", 100, r"No speedup is likely to pass"),
        ("model.loss", 0.9, r"$"),
    ],
)
def test_the_advice_follows_the_errors_of_the_rounds(check, times_the_limit, advice):
    rounds = [
        PruningRound(speedup=speedup, error=error) for speedup, error in ((1.25, 0.8), (1.5, 2), (1.75, 4), (2, 8))
    ]
    pruning = Pruning.model_construct(speedup=2, effort=1, rounds=rounds, images=100, advice="")
    checks = [Check(id=check, subject="", name="", value=times_the_limit, limit=1, compared=1, remedy="")]
    assert re.match(advice, with_advice(pruning, checks).advice)


def test_ctrl_c_ends_with_a_message(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("deploykit.commands.export.run", interrupt)
    outcome = run("export", DEMO, "--speedup", 2)
    assert outcome.exit_code == 130
    assert "It will go on from here" in outcome.stderr


def test_a_damaged_or_unwritable_cache_only_costs_time(classifier, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := Path("cache").resolve()))
    wanted = model_of(export(classifier, effort=0))
    for file in cache.rglob("*.pt"):
        file.write_bytes(file.read_bytes()[:1000])
    assert model_of(export(classifier, effort=0)) == wanted
    monkeypatch.setenv("XDG_CACHE_HOME", str(classifier["model"]))
    assert model_of(export(classifier, effort=0)) == wanted


def test_no_image_that_it_learns_from_judges_it(classifier):
    data = Path(shutil.copytree(classifier["data"] / "train", "unsplit"))
    result = export(classifier | {"data": data}, effort=0, max_drop=20)
    assert (result.pruning.images, result.parity.images) == (30, 15)
    learned = set(Bundle.open(result.folder).manifest.calibrated_on)
    assert len(learned & {sampling.fingerprint(str(file)) for file in data.rglob("*.png")}) == 30
    assert deploykit.check(result.folder, data=data).parity.images == 15
    # So few labels cannot replace the limits on agreement.
    assert "model.probability_moved" in {check.id for check in result.parity.checks}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speedup": 1}, "--speedup 1.0 is out of range"),
        ({"speedup": 50}, "out of reach"),
        ({"speedup": None}, "there is no --speedup"),
        ({"effort": -1}, "--effort -1.0 is out of range"),
        ({"task": "tensors"}, "needs a score"),
        ({"data": DEMO_DATA / "images" / "val", "task": "classify"}, "needs labelled images"),
    ],
)
def test_what_cannot_work_is_refused_before_any_pruning(classifier, options, cause, monkeypatch):
    monkeypatch.setattr(recipe, "prune_and_recover", None)
    with pytest.raises(DeploykitError, match=cause):
        export(classifier, **options)
