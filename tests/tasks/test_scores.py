"""Each part of a task is scored as its own field scores it, and has the budget to itself."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
import shapes
from helpers import failed_ids
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shape_models import SIZE, Yolo, as_input

import deploykit
from deploykit.bundle.reading import Bundle
from deploykit.data.batches import PlacedImage
from deploykit.data.objects import LabelledObject
from deploykit.data.preprocess import Rectangle
from deploykit.onnxkit.session import Session
from deploykit.report import wording
from deploykit.tasks.boxes import four_corners, polygon_iou
from deploykit.tasks.object_metrics import BoxMap
from deploykit.tasks.objects import FoundObjects, TrueObjects
from deploykit.tasks.registry import task_for

FLOAT = {"imgsz": SIZE, "precision": "fp32"}
# Each task's part, Ultralytics' letter for it, and a fault that costs it several points.
PARTS = {"segment": ("masks", "M", 3), "pose": ("keypoints", "P", 1.5), "obb": ("angles", "B", 0.15)}


def test_mean_ap_of_a_case_worked_by_hand():
    objects = [LabelledObject(0, (0, 0, 10, 10)), LabelledObject(0, (20, 20, 30, 30))]
    truth = TrueObjects(objects, PlacedImage("", (1, 1), Rectangle(0, 0, 1, 1)))
    # A hit, a miss, and an IoU of 0.72, which is a hit at five of the ten thresholds.
    corners = np.array([[0, 0, 10, 10], [50, 50, 60, 60], [20, 20, 30, 27.2]])
    found = FoundObjects(corners, {"scores": np.array([0.9, 0.8, 0.7]), "labels": np.zeros(3, int)})
    metric = BoxMap(nms_iou=None)
    # Of the 101 recalls, 51 are reached with the first hit and 50 with the second.
    wanted = 100 * (51 + 50 * 2 / 3 * 1 / 2) / 101
    assert metric.scoreboard([metric.tally(found, truth)]).score(np.ones(1)) == pytest.approx(wanted)


def test_the_iou_of_oriented_boxes_holds_when_their_sides_coincide():
    for angle in np.linspace(-1.6, 1.6, 41):
        boxes = np.array([[900, 700, 80, 20], [900, 700, 40, 20], [900, 700, 20, 80]], np.float32)
        whole, half, crossing = four_corners(boxes, np.full(3, angle, np.float32))
        ious = [polygon_iou(whole, other) for other in (whole, whole[::-1], half, crossing, whole + 100)]
        assert ious == pytest.approx([1, 1, 1 / 2, 1 / 7, 0], abs=1e-3)


@pytest.mark.parametrize("task", PARTS)
def test_a_part_scores_as_in_ultralytics_and_fails_on_its_own(backbone, task):
    part, letter, fault = PARTS[task]
    data = shapes.write_yolo("set", task, shapes.splits(train=8, val=80))
    result = deploykit.export(Yolo(backbone, task), data=data, **FLOAT)
    boxes, detail = result.parity.scores
    assert result.passed
    assert detail.reference > 40

    from ultralytics import YOLO

    theirs = YOLO(result.folder / "model.onnx").val(data=str(data.resolve()), imgsz=SIZE, plots=False, workers=0)
    assert detail.exported == pytest.approx(100 * theirs.results_dict[f"metrics/mAP50-95({letter})"], abs=0.3)
    if task != "obb":
        assert boxes.exported == pytest.approx(100 * theirs.results_dict["metrics/mAP50-95(B)"], abs=0.3)

    faulty = deploykit.export(Yolo(backbone, task, fault), output="faulty", **FLOAT).folder / "model.onnx"
    checked = deploykit.check(Yolo(backbone, task), faulty, data=data, atol=1e3, max_drop=3)
    assert f"model.loss.{part}" in failed_ids(checked)
    assert task == "obb" or "model.loss" not in failed_ids(checked)


@pytest.mark.parametrize("task", PARTS)
def test_the_int8_search_sees_a_part_that_no_box_shows(backbone, task):
    *_, fault = PARTS[task]
    feeds = {"input": as_input(shapes.scenes(1, seed=3))}
    outputs = []
    for size in (0, fault / 4, fault):
        bundle = Bundle.open(deploykit.export(Yolo(backbone, task, size), **FLOAT).folder)
        outputs.append(Session(bundle.float_model())({"images": feeds["input"]}))
    same, near, far = (task_for(bundle.manifest.signature).distance(outputs[0], each) for each in outputs)
    assert same == 0
    assert far > 4 * near > 0


@pytest.mark.parametrize("task", PARTS)
def test_an_int8_bundle_records_each_part_and_holds_it_to_the_budget(backbone, task):
    data = shapes.write_yolo("set", task)
    result = deploykit.export(Yolo(backbone, task), data=data, imgsz=SIZE, precision="int8", max_drop=3)
    assert f"{result.parity.part_accuracy[0].metric} for each class" in (result.folder / "report.html").read_text()
    assert deploykit.check(result.folder).passed
    file = result.folder / "manifest.json"
    manifest = json.loads(file.read_text())
    manifest["scores"][1]["exported"] -= 10
    file.write_text(json.dumps(manifest))
    assert failed_ids(deploykit.check(result.folder)) == {f"export.loss.{PARTS[task][0]}"}


@pytest.mark.parametrize("task", PARTS)
def test_a_part_with_no_labels_is_said_to_be_unscored(backbone, task):
    parity = deploykit.export(Yolo(backbone, task), data=shapes.write_yolo("set", "detect"), **FLOAT).parity
    assert parity.passed
    assert parity.part_accuracy == ()
    assert "only boxes" in dict(wording.parity_rows(parity))["Not scored"]


def by_pycocotools(file, folder, kind):
    """Returns its mAP for the bundle's detections, which are those that the gate scores."""
    detections = []
    with deploykit.load(folder, provider="cpu") as predictor:
        for number, scene in enumerate(shapes.splits()["val"]):
            feeds, (view,) = predictor.prepare([scene.pixels])
            found = predictor.task.decode(predictor.runtime(feeds), 0)
            for index, (top_left, bottom_right) in enumerate(view.to_image(found.corners.reshape(-1, 2, 2))):
                entry = {"image_id": 100 + number, "category_id": (3, 8)[found.classes[index]]}
                if kind == "bbox":
                    entry["bbox"] = [*top_left.tolist(), *(bottom_right - top_left).tolist()]
                else:
                    points = view.to_image(found.fields["keypoints"][index].reshape(-1, 3)[:, :2])
                    entry["keypoints"] = np.c_[points, np.ones(len(points))].ravel().tolist()
                detections.append(entry | {"score": float(found.scores[index])})
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(file))
        evaluation = COCOeval(truth, truth.loadRes(detections), kind)
        evaluation.params.kpt_oks_sigmas = np.full(shapes.KEYPOINTS, 1 / shapes.KEYPOINTS)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0]


def test_crowds_and_hidden_keypoints_count_as_in_pycocotools(backbone):
    scenes = shapes.splits()["val"]
    content = shapes.coco_content(scenes, ids=(3, 8))
    for annotation in content["annotations"][::5]:
        annotation |= {"iscrowd": 1, "bbox": [0, 0, 96, 72], "keypoints": [0] * 9, "num_keypoints": 0}
    for annotation in content["annotations"][1::5]:
        annotation["keypoints"][3:6] = [0, 0, 0]
    for annotation in content["annotations"]:
        annotation["area"] /= 16  # Otherwise the sigmas for three points would forgive any error.
    file = shapes.write_coco("set/labels.json", "set", scenes, content)
    result = deploykit.export(Yolo(backbone, "pose", fault=1), data=file, **FLOAT)
    for score, kind in zip(result.parity.scores, ("bbox", "keypoints"), strict=True):
        assert 10 < score.exported < 95
        assert score.exported == pytest.approx(by_pycocotools(file, result.folder, kind), abs=0.05)


def test_masks_score_alike_as_polygons_and_as_both_kinds_of_run_lengths(backbone):
    scenes = shapes.splits()["val"]
    content = shapes.coco_content(scenes)
    file = shapes.write_coco("set/labels.json", "set", scenes, content)
    folder = deploykit.export(Yolo(backbone, "segment"), **FLOAT).folder

    def mask_map():
        Path(file).write_text(json.dumps(content))
        return deploykit.check(folder, data=file).parity.part_accuracy[0].exported

    of_polygons = mask_map()
    masks = []
    for annotation in content["annotations"]:
        (encoded,) = coco_masks.frPyObjects(annotation["segmentation"], shapes.HEIGHT, shapes.WIDTH)
        annotation["segmentation"] = encoded | {"counts": encoded["counts"].decode()}
        masks.append(coco_masks.decode(encoded).ravel(order="F"))
    of_strings = mask_map()
    for annotation, mask in zip(content["annotations"], masks, strict=True):
        changes = np.flatnonzero(np.diff(mask, prepend=0))
        annotation["segmentation"]["counts"] = np.diff([0, *changes, mask.size]).tolist()
    assert mask_map() == of_strings
    assert of_strings == pytest.approx(of_polygons, abs=15)  # Each tool has its own rule for the pixels on an outline.
