"""One detector's findings, written in the layouts of SSD, DETR, YOLOX and others, decode to the same boxes."""

import cv2
import numpy as np
import pytest
import shapes
import torch
from conftest import run
from helpers import failed_ids
from shape_models import SIZE, OtherDetector, Yolo
from torch import nn

import deploykit
from deploykit.bundle.reading import Bundle
from deploykit.onnxkit.session import Session
from deploykit.tasks.boxes import box_iou
from deploykit.tasks.registry import task_for

FLOAT = {"imgsz": SIZE, "precision": "fp32"}
LETTERBOX = {"resize": "letterbox", "mean": 0, "std": 1}
DECODING = {
    "ssd": "--box-format xyxyn, --background first, NMS at IoU 0.45",
    "background last": "--box-format cxcywhn, --background last, NMS at IoU 0.45",
    "sigmoid logits": "--box-format cxcywh, --background none, NMS at IoU 0.45",
    "unsorted rows": "--box-format xyxy, --background none, NMS at IoU 0.45",
    "three outputs": "--box-format xyxy, --background none, NMS at IoU 0.45",
    "transposed": "--box-format cxcywh, --background none, NMS at IoU 0.7",
    "yolox": None,  # It is decoded as YOLOv5 is.
    "raw yolox": "--box-format grid, --background none, NMS at IoU 0.7",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return shapes.write_yolo(tmp_path_factory.mktemp("set"), "detect", shapes.splits(train=12, val=16))


def assert_finds_the_shapes(folder):
    scene = next(scene for scene in shapes.scenes(9, seed=5) if len(scene.shapes) == 2)
    found = deploykit.load(folder, provider="cpu", conf=0.5)(scene.pixels)
    iou = box_iou(np.array([shape.box for shape in scene.shapes]), found.boxes)
    assert iou.max(1).min() > 0.7
    assert iou.max(0).min() > 0.5
    assert found.classes[iou.argmax(1)].tolist() == [shape.label for shape in scene.shapes]


@pytest.mark.parametrize("layout", DECODING)
def test_a_layout_is_recognized_scored_and_predicted(backbone, data, layout):
    options = {"bgr": False} if "yolox" in layout else LETTERBOX
    result = deploykit.export(OtherDetector(backbone, layout), data=data, imgsz=SIZE, **options)
    assert result.passed
    assert result.notes[0].startswith("Task: detect")
    assert not DECODING[layout] or f"Decoding: {DECODING[layout]}." in result.notes
    assert result.parity.accuracy.reference > 60
    assert_finds_the_shapes(result.folder)
    assert deploykit.check(OtherDetector(backbone, layout), result.folder, data=data, **options).passed


@pytest.mark.parametrize("layout", ["ssd", "background last", "sigmoid logits", "three outputs", "raw yolox"])
def test_distillation_reads_a_layout_as_the_gate_does(backbone, layout):
    bundle = Bundle.open(deploykit.export(OtherDetector(backbone, layout), **FLOAT).folder)
    task = task_for(bundle.manifest.signature)
    outputs = Session(bundle.float_model())(next(iter(bundle.samples())).batch.feeds)
    tensors = task._field_tensors({name: torch.from_numpy(values) for name, values in outputs.items()})
    for name, values in task._fields(outputs).items():
        np.testing.assert_allclose(tensors[name], values, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("layout", ["yolox", "raw yolox"])
def test_yolox_implies_its_own_preprocessing(backbone, layout):
    notes = deploykit.export(OtherDetector(backbone, layout), **FLOAT).notes
    assert "Preprocessing: pad, BGR, mean 0, std 0.00392157." in notes


def test_boxes_in_doubt_are_never_guessed(backbone):
    model = OtherDetector(backbone, "corner and size")
    result = deploykit.export(model, **FLOAT)
    assert result.notes[0].startswith("Task: tensors")
    assert any("--box-format" in note for note in result.notes)
    with pytest.raises(deploykit.DeploykitError, match="--box-format"):
        deploykit.export(model, task="detect", **FLOAT)
    assert "Decoding: --box-format xywh," in deploykit.export(model, box_format="xywh", **FLOAT).notes[1]


def test_an_option_for_a_layout_that_the_model_lacks_is_refused(backbone):
    with pytest.raises(deploykit.DeploykitError, match="--background"):
        deploykit.export(Yolo(backbone, "detect"), background="first", **FLOAT)
    with pytest.raises(deploykit.DeploykitError, match="--box-format"):
        deploykit.export(Yolo(backbone, "semantic"), box_format="xyxy", **FLOAT)
    with pytest.raises(deploykit.DeploykitError, match="--top-k"):
        deploykit.export(OtherDetector(backbone, "ssd"), top_k=10, **FLOAT)


class Offsets(nn.Module):
    """An SSD whose boxes are still offsets from anchors that only its own code knows."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 7, 8, 8)

    def forward(self, images):
        offsets, logits = self.conv(images - 0.5).flatten(2).transpose(1, 2).split([4, 3], 2)
        return logits.softmax(2), offsets


def test_offsets_from_unknown_anchors_are_no_boxes():
    assert deploykit.export(Offsets(), **FLOAT).notes[0].startswith("Task: tensors")


def test_an_ssd_whose_shape_happens_to_fit_a_yolo_is_still_an_ssd():
    notes = deploykit.inspect(Offsets(), imgsz=32, box_format="xyxyn", background="first").notes
    assert notes[0].startswith("Task: detect")


class Queries(nn.Module):
    """It ranks its candidates, lets them attend to each other, and returns a dict, as a DETR does."""

    def __init__(self, backbone, shift=0.0, tie_break=0.0):
        super().__init__()
        self.detector, self.shift, self.tie_break = OtherDetector(backbone, "sigmoid logits"), shift, tie_break

    def forward(self, images):
        logits, boxes = self.detector(images)
        ranking = logits.amax(2) + self.tie_break * boxes[..., 0].sin()
        rows = torch.cat([logits, boxes / SIZE], 2).gather(1, ranking.topk(60).indices[..., None].expand(-1, -1, 6))
        hidden = (rows @ rows.transpose(1, 2)).softmax(2) @ rows
        return {"logits": rows[..., :2] + 0 * hidden[..., :2], "pred_boxes": rows[..., 2:] + self.shift, "last": hidden}


def test_queries_need_no_nms_and_may_come_in_any_order(backbone, data):
    result = deploykit.export(Queries(backbone), **FLOAT, **LETTERBOX)
    assert "Decoding: --box-format cxcywhn, --background none, no NMS." in result.notes
    assert_finds_the_shapes(result.folder)
    file = result.folder / "model.onnx"
    assert deploykit.check(Queries(backbone, tie_break=0.3), file, data=data, **LETTERBOX).passed
    assert "model.largest_error.boxes" in failed_ids(deploykit.check(Queries(backbone, shift=0.01), file))


def test_ultra_lights_face_detector_finds_the_face_in_a_crop(assets):
    assert run("export", assets / "models/ultraface_rfb320.onnx", "--mean", 0.498, "--std", 0.502).exit_code == 0
    detect = deploykit.load("ultraface_rfb320_deploy", provider="cpu", conf=0.7)
    face = cv2.resize(cv2.imread(str(min((assets / "data/faces/val").iterdir()))), (100, 100))
    (box,) = detect(np.pad(face, ((50, 90), (170, 50), (0, 0)), constant_values=110)).boxes
    assert box_iou(box[None], np.array([[170, 50, 270, 150]])) > 0.4
