"""Ultralytics' own heads, with random weights, and its loader reading our file."""

from functools import partial

import cv2
import numpy as np
import pytest
import torch
from conftest import DEMO_DATA

import deploykit
from deploykit.core.signature import YOLO_IOU, Preprocessing, TensorSpec
from deploykit.data.preprocess import to_input
from deploykit.data.probes import probe

IMAGES = sorted((DEMO_DATA / "images" / "val").iterdir())[:8]
FRAME = cv2.resize(cv2.imread(str(IMAGES[0])), (320, 240))
# Ultralytics' defaults for the IoU and the masks' size differ between its releases.
PREDICT_OPTIONS = {"iou": YOLO_IOU, "retina_masks": False, "verbose": False}


@pytest.fixture(scope="module")
def ultralytics():
    return pytest.importorskip("ultralytics")


def lively(network, images):
    """A fresh network's activations fade to nothing. With BatchNorm measured on real images, its outputs vary."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.weight.data.fill_(0.3)  # Small enough that rounding is not amplified.
    with torch.no_grad():
        network.train()(images)
    return network.eval()


@pytest.mark.parametrize("suffix", ["", "-seg", "-pose", "-obb", "-cls"])
@pytest.mark.parametrize("family", ["yolo11n", "yolo26n"])
def test_each_task_exports_and_agrees_with_its_own_predictor(ultralytics, family, suffix):
    wanted, conf = untrained(ultralytics, f"{family}{suffix}")
    result = deploykit.export("best.pt", target="onnxruntime", conf=conf)
    assert result.parity.passed
    found = deploykit.load(result.folder)(wanted.orig_img)
    assert_same(found, wanted)
    # Their loader reads the task, the names and the keypoints' shape from our file.
    (again,) = ultralytics.YOLO(result.folder / "model.onnx").predict(wanted.orig_img, conf=conf, **PREDICT_OPTIONS)
    assert_same(found, again)


def untrained(ultralytics, name):
    """Saves best.pt, and gives what Ultralytics predicts with it, at a score that a dozen candidates reach."""
    model = ultralytics.YOLO(f"{name}.yaml")
    if name.startswith("yolo26") and model.task != "classify":
        model.model.end2end = True
    spec, how = TensorSpec(name="images", shape=(1, 3, 160, 160)), Preprocessing(resize="letterbox")
    real = to_input([FRAME, *(cv2.imread(str(file)) for file in IMAGES)], spec, how)[0]
    images = torch.tensor(np.concatenate([real, *(probe([spec], how, seed).feeds["images"] for seed in range(4))]))
    network = lively(model.model, images).half()
    torch.save({"model": network, "train_args": {"imgsz": 160, "task": model.task}}, "best.pt")
    frame = cv2.imread(str(IMAGES[0])) if model.task == "classify" else FRAME
    predict = partial(ultralytics.YOLO("best.pt").predict, frame, rect=False, nms=False, **PREDICT_OPTIONS)
    if model.task == "classify":
        return predict()[0], 0.25
    (everything,) = predict(conf=1e-6)
    conf = float((everything.obb or everything.boxes).conf[11:13].mean())
    return predict(conf=conf)[0], conf


def in_their_order(found, indices, wanted):
    """Scores that nearly tie come in an order that depends on the CPU, so each of theirs takes the closest of ours."""
    boxes = wanted.obb or wanted.boxes
    ours, theirs = (found.corners.mean(1), boxes.xywhr[:, :2]) if wanted.obb else (found.boxes, boxes.xyxy)
    apart = np.abs(theirs.numpy()[:, None] - ours).sum(2) + 1e3 * (boxes.cls.numpy()[:, None] != found.classes)
    apart += np.abs(boxes.conf.numpy()[:, None] / found.scores - 1)
    if wanted.keypoints is not None:  # Boxes that are cut to the frame can be equal.
        points = found.keypoints.clip(0, (320, 240, 1))
        apart += np.abs(wanted.keypoints.data.numpy()[:, None] - points).sum((2, 3))
    if wanted.masks is not None:
        masks = np.array([cv2.resize(found.mask(index) * 1.0, (160, 120)) > 0.5 for index in range(len(found))])
        apart += (masks != (wanted.masks.data[:, None, 20:140].numpy() > 0)).mean((2, 3))
    left, order = list(indices), []
    for distances in apart:
        order.append(left.pop(distances[left].argmin()))
    return order


def assert_same(found, wanted):
    if wanted.probs is not None:
        np.testing.assert_allclose(found.probabilities, wanted.probs.data, rtol=1e-3)
        return
    boxes = wanted.obb or wanted.boxes
    # They drop a detection whose mask is empty.
    kept = [index for index in range(len(found)) if found.masks is None or found.masks[index].any()]
    assert len(kept) == len(boxes) > 0
    kept = in_their_order(found, kept, wanted)
    assert found.classes[kept].tolist() == boxes.cls.tolist()
    np.testing.assert_allclose(found.scores[kept], boxes.conf, rtol=1e-3)
    if wanted.obb:
        np.testing.assert_allclose(np.sort(found.corners[kept], 1), np.sort(boxes.xyxyxyxy, 1), atol=0.1)
    else:
        np.testing.assert_allclose(found.boxes[kept], boxes.xyxy, atol=0.1)
    if wanted.keypoints is not None:
        np.testing.assert_allclose(found.keypoints[kept].clip(0, (320, 240, 1)), wanted.keypoints.data, atol=0.1)
    if wanted.masks is not None:  # Theirs are in the input's pixels: half the size, below 20 rows of border.
        for index, theirs in zip(kept, wanted.masks.data[:, 20:140].numpy() > 0, strict=True):
            left, top, right, bottom = (found.boxes[index] / 2).astype(int)
            ours = cv2.resize(found.mask(index) * 1.0, (160, 120)) > 0.5
            differing = (ours != theirs)[top + 1 : bottom, left + 1 : right]  # Each rounds the box in its own way.
            assert differing.sum() <= 0.03 * differing.size + 1


def test_its_predictor_finds_the_demos_defects_in_our_file(ultralytics, bundle):
    (found,) = ultralytics.YOLO(bundle / "model.onnx").predict(DEMO_DATA / "images/val/000.jpg", **PREDICT_OPTIONS)
    labels = np.loadtxt(DEMO_DATA / "labels/val/000.txt", ndmin=2)
    assert found.names[2] == "rust"
    assert sorted(found.boxes.cls.tolist()) == sorted(labels[:, 0])


def test_a_live_yolo_object_is_exported_and_not_trained(ultralytics):
    result = deploykit.export(ultralytics.YOLO("yolo11n.yaml"), imgsz=64, precision="fp32")
    assert (result.parity.passed, result.notes[0].startswith("Task: detect")) == (True, True)
