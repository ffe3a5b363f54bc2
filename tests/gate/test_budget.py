"""The accuracy budget is a maximum, for the whole and for each class, and an export works to stay inside it."""

import json
import math
import re
import shutil
from pathlib import Path

import cv2
import faults
import numpy as np
import pytest
import torch
from conftest import DEMO, DEMO_DATA, run
from helpers import failed_ids, save_checkpoint
from torch import nn

import deploykit
from deploykit.core.choices import Precision
from deploykit.core.signature import Part, Signature, TensorSpec
from deploykit.gate.accuracy import LabelScores
from deploykit.gate.policy import Policy
from deploykit.tasks.registry import task_for


def scores_of(counts, lost, gained=0, **policy):
    """Scores a classifier on `counts` images of each class, and an export that loses and gains so many of each."""
    classes = len(counts)
    signature = Signature(
        task="classify",
        inputs=[TensorSpec(name="x", shape=(1, 3, 8, 8))],
        outputs=[TensorSpec(name="y", shape=(1, classes))],
        parts=[Part(name="logits", output="y")],
    )
    task = task_for(signature, 0.25)
    labels = np.repeat(range(classes), counts)
    position = np.concatenate([np.arange(count) for count in counts])
    wrong_after = position < np.repeat(lost, counts)
    wrong_before = position >= np.repeat(np.subtract(counts, gained), counts)
    before, after = (list(np.eye(classes)[(labels + wrong) % classes]) for wrong in (wrong_before, wrong_after))
    (metric,) = task.metrics
    boards = (metric.scoreboard(list(map(metric.tally, side, labels))) for side in (before, after))
    return LabelScores(metric, *boards, len(labels), task, Policy(Precision.INT8, **policy))


def failed(scores):
    return {reading.id for reading in scores.readings() if reading.value > reading.limit}


def test_a_loss_beyond_the_budget_fails_however_wide_its_interval():
    scores = scores_of([15, 15], lost=[1, 0])
    assert scores.accuracy.drop_interval[0] <= 0
    assert failed(scores) == {"loss"}
    assert failed(scores_of([15, 15], lost=[1, 0], max_drop=3.4)) == set()


def test_a_loss_that_equals_the_budget_passes():
    assert failed(scores_of([50, 50], lost=[1, 0])) == set()


def test_a_loss_inside_the_budget_passes_and_says_how_many_images_would_settle_it():
    scores = scores_of([200, 200], lost=[3, 3], gained=[2, 2])
    assert failed(scores) == set()
    more_images = 1.25 * scores.accuracy.images_to_settle  # It is an estimate, so this takes a quarter more.
    factor = 1 + math.ceil(more_images / 400)
    more = scores_of([200 * factor] * 2, lost=[3 * factor] * 2, gained=[2 * factor] * 2)
    assert more.accuracy.images_to_settle is None
    assert factor < 20


@pytest.mark.parametrize(
    ("counts", "lost", "fails"),
    [
        ([1000, 1000, 8], [0, 0, 8], True),
        ([1000, 1000, 40], [0, 0, 14], True),
        ([1000, 1000, 40], [0, 0, 4], False),
        ([1000, 1000, 1], [0, 0, 1], False),
        ([10] * 100, [8] + [0] * 99, True),
        ([10] * 100, [4] + [0] * 99, False),  # Among a hundred classes, one does this by chance.
        ([1000, 1000, 10], [0, 0, 4], True),
    ],
)
def test_one_class_fails_on_a_loss_that_its_count_makes_significant(counts, lost, fails):
    assert failed(scores_of(counts, lost)) == ({"class_loss"} if fails else set())


def shifted_int8_file(pixels):
    def change(graph):
        faults.insert_after(graph, "/fine/fine.0/activation/Relu", *faults.quantized(0.05))
        shift = np.float32([pixels, 0, 0, 0, 0, 0, 0, 0])[:, None]
        faults.insert_after(graph, graph.node[-1].name, ("Add", [shift], {}))

    return faults.in_graph(change)("shifted.onnx")


@pytest.mark.parametrize("pixels", [0.6, 2])
def test_the_budget_that_a_remedy_names_does_pass(pixels):
    path = shifted_int8_file(pixels)
    outcome = run("check", DEMO, path)
    assert outcome.exit_code == 1
    assert "the loss of mAP50-95 is" in outcome.stdout
    offered = re.search(r"give --max-drop ([\d.]+)\.", outcome.stdout)
    # A shift of two pixels ruins whole classes, which no budget excuses.
    assert bool(offered) == (pixels < 1)
    if offered:
        assert run("check", DEMO, path, "--max-drop", offered[1]).exit_code == 0


@pytest.mark.parametrize("option", [("--max-drop", 2), ("--min-score", 50)])
def test_a_limit_that_cannot_be_measured_is_an_error(bundle, few_images, option):
    unlabelled = ("--data", few_images / "images")
    background = Path(shutil.copytree(few_images, "background"))
    for file in background.rglob("*.txt"):
        file.write_text("")
    for command in (("check", bundle), ("export", DEMO, *unlabelled), ("check", bundle, "--data", background)):
        outcome = run(*command, *option)
        assert outcome.exit_code == 2, (command, outcome.output)
        assert "label" in outcome.stderr


def test_a_bundle_is_held_to_the_limits_in_its_manifest(few_images):
    folder = deploykit.export(DEMO, data=few_images, max_drop=0.5, min_score=60).folder
    parity = deploykit.check(folder, data=few_images).parity
    assert parity.accuracy.max_drop == 0.5
    assert "model.min_score" in {check.id for check in parity.checks}


def test_a_bundle_whose_export_lost_more_than_its_budget_fails_on_its_own(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["scores"][0]["exported"] -= 3
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert failed_ids(deploykit.check(bundle)) == {"export.loss"}


class Tinted(nn.Module):
    """Tells a tint of two grey levels, which INT8 rounds away in a branch that does a fifth of the work."""

    def __init__(self):
        super().__init__()
        self.plain = nn.Sequential(nn.Conv2d(3, 64, 1))
        for _ in range(2):
            self.plain.extend([nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1)])
        self.fine = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU6(), nn.Conv2d(64, 32, 3, padding=1), nn.ReLU6())
        first, second = self.fine[0], self.fine[2]
        for layer in (first, second):
            layer.weight.data[:3] = layer.bias.data[:3] = 0
        first.weight.data[:3, :, 0, 0] = torch.tensor([[0.15, 0.85, 0], [0, 1, 0], [0, 0, 1]])
        second.weight.data[range(3), range(3), 1, 1] = 1

    def forward(self, x):
        fine = self.fine(x).mean((2, 3))
        tinted, green, blue = fine[:, :3].unbind(1)
        rest = 0.1 * (self.plain(x).relu().mean((1, 2, 3)) + fine.mean(1))  # So that no layer is dead.
        return torch.stack([136 * (blue - green) - 8, rest, 6800 * (tinted - green) - 6.5], 1)


def write_parts(split, counts):
    rng = np.random.default_rng(len(split))
    for (name, channel, tint), count in zip((("blue", 0, 30), ("good", 0, 0), ("stain", 2, 2)), counts, strict=True):
        Path("parts", split, name).mkdir(parents=True)
        for index in range(count):
            image = np.full((16, 16, 3), rng.integers(40, 220), np.uint8)
            image[..., channel] += tint
            cv2.imwrite(f"parts/{split}/{name}/{index}.png", image)


def test_an_export_that_loses_a_rare_class_tries_a_safer_plan():
    write_parts("train", (40, 40, 0))  # The search never sees the class, so only the judge can refuse a plan.
    write_parts("val", (200, 200, 12))
    options = {"imgsz": 16, "data": "parts", "mean": 0, "precision": "int8", "max_drop": 5}
    result = deploykit.export(Tinted(), **options)
    assert result.passed
    assert result.plans_judged > 1
    assert result.parity.accuracy.by_class[2] == ("stain", 100, 100)
    assert 0.25 <= result.int8_share < 0.9


class TestTheFloatScore:
    @pytest.fixture
    def weakened(self):
        """Saves a checkpoint from another machine, which scores about half of what it records."""
        checkpoint = torch.load(DEMO, weights_only=False)
        checkpoint["model"].head.box[1].bias.data += 0.4
        checkpoint["train_args"]["data"] = "/content/datasets/defects/data.yaml"
        torch.save(checkpoint, "best.pt")
        return "best.pt"

    def test_a_moved_dataset_is_still_held_to_the_recorded_score(self, weakened, few_images):
        options = {"precision": "fp32", "data": few_images}
        assert failed_ids(deploykit.export(weakened, **options)) == {"reference.recorded_score"}
        assert deploykit.export(weakened, min_score=10, **options).passed
        assert deploykit.export(weakened, imgsz=192, **options).passed

    def test_another_dataset_of_the_same_classes_is_not(self, weakened, few_images):
        field = Path(shutil.copytree(few_images, "field"))
        renamed = (field / "data.yaml").rename(field / "field.yaml")
        assert deploykit.export(weakened, precision="fp32", data=renamed).passed

    def test_a_copy_of_a_dataset_that_is_still_there_is_recognized(self, few_images):
        checks = deploykit.export(DEMO, precision="fp32", data=few_images).parity.checks
        assert next(check for check in checks if check.id == "reference.recorded_score").passed

    @pytest.mark.parametrize(("recorded", "passes"), [(None, False), (0.9, False), (0.001, True)])
    def test_one_near_zero_fails_unless_the_checkpoint_records_one_too(self, few_images, recorded, passes):
        path = save_checkpoint("best.pt", faults.demo_model(), 160, train_metrics={"metrics/mAP50-95(B)": recorded})
        result = deploykit.export(path, precision="fp32", data=few_images, std=255)
        assert failed_ids(result) == (set() if passes else {"reference.near_zero_score"})


def test_the_summary_counts_detections_that_only_just_cross_the_threshold():
    path = faults.in_graph(lambda graph: faults.scaled_scores_in_int8(graph, 0.94))("fainter.onnx")
    arguments = ("check", DEMO, path, "--data", DEMO_DATA, "--val-images", 32, "--conf", 0.95)
    parity = json.loads(run(*arguments, "--json").stdout)["parity"]
    counts = parity["detections"]
    assert counts["lost"] > 0
    assert parity["agreement"]["detections lost or gained at 0.95"] == counts["lost"] / counts["reference"]
    assert f"Of {counts['reference']} detections, it loses {counts['lost']} and gains 0" in run(*arguments).stdout
