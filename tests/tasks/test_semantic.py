"""Semantic segmentation, from its labels to its pictures."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapes
from conftest import run
from helpers import failed_ids
from shape_models import SIZE, Yolo, as_input
from torch import nn

import deploykit

FLOAT = {"imgsz": SIZE, "precision": "fp32", "resize": "letterbox"}
SCENES = shapes.splits()["val"]


class Ending(nn.Module):
    def __init__(self, backbone, ending):
        super().__init__()
        self.model, self.ending = Yolo(backbone, "semantic"), ending

    def forward(self, images):
        logits = nn.functional.interpolate(self.model(images), scale_factor=4, mode="bilinear")
        if self.ending == "one channel":
            return logits[:, 1:].amax(1, keepdim=True) - logits[:, :1]
        return logits.argmax(1) if self.ending == "argmax" else logits.softmax(1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return shapes.write_yolo(tmp_path_factory.mktemp("set"), "semantic")


@pytest.fixture(scope="module")
def exported(backbone, data, tmp_path_factory):
    return deploykit.export(Yolo(backbone, "semantic"), data=data, output=tmp_path_factory.mktemp("out"), **FLOAT)


def test_its_score_is_the_miou_of_its_own_predictions(exported):
    segment = deploykit.load(exported.folder, provider="cpu")
    got = np.array([segment(scene.pixels).classes for scene in SCENES])
    wanted = np.array([scene.classes for scene in SCENES])
    ious = [
        ((got == label) & (wanted == label)).sum() / ((got == label) | (wanted == label)).sum() for label in range(3)
    ]
    assert exported.parity.accuracy.metric == "mIoU"
    assert exported.parity.accuracy.exported == pytest.approx(100 * np.mean(ious))
    assert np.mean(ious) > 0.75


@pytest.mark.parametrize("ending", ["argmax", "softmax"])
def test_each_ending_scores_alike(backbone, data, exported, ending):
    result = deploykit.export(Ending(backbone, ending), data=data, **FLOAT | {"precision": "int8"})
    assert result.passed
    assert result.parity.accuracy.reference == pytest.approx(exported.parity.accuracy.reference, abs=0.01)


def test_a_lost_class_fails_with_labels_and_without(backbone, data, exported):
    options = {"resize": "letterbox", "atol": 1e3}
    faulty = deploykit.export(Yolo(backbone, "semantic", fault=50), **FLOAT).folder / "model.onnx"
    labelled = deploykit.check(Yolo(backbone, "semantic"), faulty, data=data, **options)
    assert {"model.loss", "model.class_loss"} <= failed_ids(labelled)
    photos = Path("photos")
    photos.mkdir()
    for number, scene in enumerate(SCENES):
        cv2.imwrite(f"photos/{number}.png", scene.pixels)
    unlabelled = deploykit.check(Yolo(backbone, "semantic"), faulty, data=photos, **options)
    assert "model.clearly_lost_in_class" in failed_ids(unlabelled)
    assert deploykit.check(Yolo(backbone, "semantic"), exported.folder / "model.onnx", data=photos, **options).passed


def write(images, masks, convert=lambda classes: classes, ending=".png"):
    for folder in (images, masks):
        Path(folder).mkdir(parents=True, exist_ok=True)
    for number, scene in enumerate(SCENES):
        cv2.imwrite(f"{images}/{number}.png", scene.pixels)
        cv2.imwrite(f"{masks}/{number}{ending}", convert(scene.classes))


def test_masks_as_people_save_them_give_one_score(exported):
    write("plain/images", "plain/masks")
    write("roboflow/valid", "roboflow/valid", ending="_mask.png")
    write("deep/images/val", "deep/masks/val", lambda classes: classes.astype(np.uint16))
    write("grey/images", "grey/masks", lambda classes: cv2.cvtColor(classes, cv2.COLOR_GRAY2BGRA))
    write("large/images", "large/masks", lambda classes: classes.repeat(2, 0).repeat(2, 1))
    write("voc/JPEGImages", "voc/SegmentationClass")
    for number, scene in enumerate(SCENES):
        shapes.write_palette_mask(f"voc/SegmentationClass/{number}.png", scene.classes)
    write("mapped/images", "mapped/ids", lambda classes: 7 * classes + 7)
    Path("mapped/data.yaml").write_text("train: images\nmasks_dir: ids\nlabel_mapping: {7: 0, 14: 1, 21: 2}")
    for folder in ("plain", "roboflow", "deep", "grey", "large", "voc", "mapped"):
        accuracy = deploykit.check(exported.folder, data=folder).parity.accuracy
        assert (accuracy.images, accuracy.exported) == (len(SCENES), exported.parity.accuracy.exported), folder


def test_ignored_pixels_do_not_count(exported):
    write("set/images", "set/masks", lambda classes: np.where(classes == 2, 255, classes).astype(np.uint8))
    assert [name for name, *_ in deploykit.check(exported.folder, data="set").parity.accuracy.by_class] == [
        "ground",
        "bar",
    ]


def test_black_and_white_masks_score_a_model_with_one_channel(backbone):
    write("set/images", "set/masks", lambda classes: 255 * (classes > 0).astype(np.uint8))
    accuracy = deploykit.export(Ending(backbone, "one channel"), data="set", **FLOAT).parity.accuracy
    assert len(accuracy.by_class) == 2
    assert accuracy.exported > 80


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda classes: np.dstack([classes, 0 * classes, classes]), "holds colours"),
        (lambda classes: classes + 4, "has class "),
    ],
)
def test_a_mask_that_is_something_else_is_named(exported, convert, cause):
    write("set/images", "set/masks", convert)
    outcome = run("check", exported.folder, "--data", "set", "--val-images", "all")
    assert outcome.exit_code == 2
    assert cause in outcome.stderr


def test_a_loader_of_images_and_masks_judges(backbone, exported):
    masks = np.pad([scene.classes for scene in SCENES], ((0, 0), (12, 12), (0, 0)), constant_values=255)
    accuracy = deploykit.check(exported.folder, data=[(as_input(SCENES), masks)]).parity.accuracy
    assert accuracy.exported == pytest.approx(exported.parity.accuracy.exported)


def test_predict_draws_and_lists_each_region_in_the_images_own_pixels(exported):
    scene = next(scene for scene in SCENES if len({shape.label for shape in scene.shapes}) == 2)
    cv2.imwrite("large.png", scene.pixels.repeat(5, 0).repeat(5, 1))
    deploykit.predict(exported.folder, "large.png", provider="cpu")
    (entry,) = json.loads(Path("large_predictions/predictions.json").read_text())
    regions = {region["name"]: region for region in entry["regions"]}
    for shape in scene.shapes:
        outline = np.array(max(regions[shapes.NAMES[shape.label]]["outlines"], key=len))
        np.testing.assert_allclose(np.r_[outline.min(0), outline.max(0)] / 5, shape.box, atol=6)
    (picture,) = Path("large_predictions").glob("*.jpg")
    assert np.abs(cv2.imread(str(picture)) - cv2.imread("large.png").astype(int)).mean() > 20


def test_a_map_that_could_be_anything_needs_the_option(backbone):
    result = deploykit.export(Ending(backbone, "softmax"), **FLOAT)
    assert result.notes[0].startswith("Task: tensors")
    assert "The outputs would also fit --task semantic." in result.notes


@pytest.mark.parametrize(("gain", "task"), [(1, "tensors"), (100, "semantic")])
def test_heatmaps_are_told_from_the_scores_of_many_classes(gain, task):
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.ConvTranspose2d(8, 17, 4, 4))
    model[2].weight.data *= gain
    assert deploykit.inspect(model, imgsz=32).notes[0].startswith(f"Task: {task}")


def test_espnet_needs_no_option(assets):
    assert "Task: semantic" in deploykit.inspect(assets / "models/espnet.onnx").notes[0]
