"""`--frame` and `--dynamic-batch`: a graph that takes a camera's own bytes."""

import shutil

import cv2
import numpy as np
import onnx
import pytest
import shapes
from conftest import DEMO, DEMO_DATA, run
from helpers import failed_ids
from shape_models import SIZE, Yolo
from stand_ins import install
from torch import nn

import deploykit
from deploykit.sources import frame

IMAGE = DEMO_DATA / "images" / "val" / "000.jpg"
FLOAT = {"precision": "fp32"}


def noise(width, height):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def input_shape(folder):
    (spec,) = onnx.load(folder / "model.onnx").graph.input
    return [size.dim_value or size.dim_param for size in spec.type.tensor_type.shape.dim]


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "jetpack6"])
@pytest.mark.parametrize(
    ("size", "channels", "how"),
    [
        ((192, 108), 3, {"resize": "letterbox"}),  # An odd whole ratio.
        ((128, 72), 3, {"resize": "letterbox", "mean": [0.2, 0.4, 0.6], "std": [0.3, 0.2, 0.1]}),
        ((1920, 1080), 3, {"resize": "stretch", "bgr": True}),
        ((45, 50), 3, {"resize": "pad"}),  # It is enlarged.
        ((101, 203), 1, {"resize": "letterbox", "mean": 0.5}),
        ((64, 64), 3, {"resize": "stretch"}),
    ],
    ids=str,
)
def test_the_graph_prepares_a_frame_as_training_does_to_within_one_level(target, size, channels, how):
    model = nn.Conv2d(channels, channels, 1, bias=False)
    nn.init.dirac_(model.weight)
    options = {"imgsz": 64, "task": "tensors", "target": target, **FLOAT, **how}
    usual = deploykit.export(model, output="usual", **options)
    framed = deploykit.export(model, frame=size, **options)
    assert framed.passed
    wanted, got = (
        deploykit.load(each.folder, provider="cpu")(noise(*size)).tensors["output"] for each in (usual, framed)
    )
    roundings = 2 if channels == 1 else 1  # On the host, making an image grey rounds it to bytes again.
    np.testing.assert_allclose(got, wanted, atol=roundings / 255 / min(how.get("std", [1])))


@pytest.mark.parametrize("fault", ["the border's colour", "half a pixel"])
def test_the_gate_catches_a_graph_that_prepares_frames_otherwise(monkeypatch, few_images, fault):
    if fault == "half a pixel":
        taps = frame._taps
        monkeypatch.setattr(frame, "_taps", lambda *sides: [taps(*sides)[0]._replace(weights=np.ones(sides[1]))])
    else:
        monkeypatch.setattr(frame, "LETTERBOX_GREY", 0)
    result = deploykit.export(DEMO, frame="320x180", target="onnxruntime", data=few_images)
    assert any(check.startswith("trace") for check in failed_ids(result))


def test_a_frame_is_padded_only_to_the_stride_and_its_boxes_are_in_its_own_pixels(few_images):
    result = deploykit.export(DEMO, frame="480x270", top_k=50, data=few_images, target="onnxruntime")
    usual = deploykit.export(DEMO, imgsz=(96, 160), data=few_images, target="onnxruntime", output="usual")
    predictor = deploykit.load(result.folder)
    assert input_shape(result.folder) == [1, 270, 480, 3]
    assert predictor.signature.network_size == (96, 160)
    image = cv2.resize(cv2.imread(str(IMAGE)), (480, 480))[100:370]
    assert len(predictor(image))
    np.testing.assert_allclose(predictor(image).boxes, deploykit.load(usual.folder)(image).boxes, atol=0.01)
    assert deploykit.check(DEMO, shutil.copytree(result.folder, "copy"), data=few_images).passed
    with pytest.raises(deploykit.DeploykitError, match="takes frames of 480x270, and this one is 270x480"):
        predictor(np.ascontiguousarray(image.swapaxes(0, 1)))


@pytest.mark.parametrize("task", ["segment", "pose", "semantic"])
def test_labels_follow_an_image_into_the_frame_and_on_into_the_network(backbone, task):
    options = {
        "imgsz": SIZE,
        "mean": 0,
        "resize": "letterbox",
        "data": shapes.write_yolo("set", task, shapes.splits(train=4, val=30)),
        **FLOAT,
    }
    usual = deploykit.export(Yolo(backbone, task), output="usual", **options).parity.scores
    framed = deploykit.export(Yolo(backbone, task), frame=(3 * SIZE, 3 * shapes.HEIGHT), **options).parity.scores
    assert min(score.exported for score in usual) > 30
    assert [score.exported for score in framed] == pytest.approx([score.exported for score in usual], abs=1)


def test_an_int8_engine_takes_any_batch_of_frames_from_pinned_memory(few_images, monkeypatch):
    options = {"frame": "320x320", "dynamic_batch": True, "batch": 2, "int8_share": 90}
    folder = deploykit.export(DEMO, data=few_images, **options).folder
    assert input_shape(folder) == ["batch", 320, 320, 3]
    pytest.importorskip("tensorrt_rtx_bindings")
    assert deploykit.build(folder, compute_capability="8.6").engine_bytes > 1e5

    board = install(monkeypatch, "10.3.0")
    assert deploykit.build(folder).verdict == "verified on the device"
    assert board.profiles == {"images": ((1, 320, 320, 3), (2, 320, 320, 3), (2, 320, 320, 3))}
    image = cv2.resize(cv2.imread(str(IMAGE)), (320, 320))
    video = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (320, 320))
    video.write(image)
    video.release()
    with deploykit.load(folder) as predictor:
        assert [len(each) for each in predictor([image] * 3)] == [len(predictor(image))] * 3
        (result,) = predictor.stream("clip.avi")
        assert board.gpu.uploaded_from[-1] == result.image.ctypes.data
    assert np.abs(result.image - image.astype(int)).mean() < 5  # It outlives the engine.
    del result
    assert not board.gpu.live


def test_an_onnx_file_keeps_only_its_batch_open(few_images):
    options = {"data": few_images, "target": "onnxruntime"}
    file = deploykit.export(DEMO, dynamic=True, output="open", **options).folder / "model.onnx"
    result = deploykit.export(file, dynamic_batch=True, frame="320x180", **options)
    assert input_shape(result.folder) == ["batch", 180, 320, 3]
    assert deploykit.load(result.folder).signature.network_size == (96, 160)
    assert deploykit.check(file, result.folder, data=few_images).passed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--frame", "1080"], "the width and then the height"),
        (["--frame", "640x480", "--dynamic"], "--dynamic-batch"),
        (["--dynamic", "--dynamic-batch"], "Drop one"),
        (["--frame", "640x480", "--interpolation", "bicubic"], "--raw-input"),
        (["--frame", "99999x99999"], "input values"),
    ],
)
def test_what_cannot_work_is_refused(arguments, message):
    outcome = run("export", DEMO, *arguments)
    assert outcome.exit_code == 2, outcome.output
    assert message in outcome.stderr
