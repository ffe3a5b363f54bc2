"""Running a bundle: `load`, `predict` and `bench`, and the options that move work into the graph."""

import json
import shutil
from collections import OrderedDict
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from conftest import DEMO, DEMO_DATA, contents, run
from helpers import save_checkpoint
from torch import nn

import deploykit
from deploykit.bundle.reading import Bundle
from deploykit.onnxkit.files import to_proto
from deploykit.onnxkit.lowering import Dialect
from deploykit.targets.onnxruntime.runtime import IoBindingRuntime
from deploykit.targets.registry import TARGETS

IMAGE = DEMO_DATA / "images" / "val" / "000.jpg"


@pytest.fixture(scope="module")
def plain(tmp_path_factory, few_images):
    return deploykit.export(DEMO, target="onnxruntime", data=few_images, output=tmp_path_factory.mktemp("b")).folder


def test_boxes_are_in_the_images_own_pixels(plain):
    frame = cv2.resize(cv2.imread(str(IMAGE)), (960, 960))[:700]
    labels = np.loadtxt(DEMO_DATA / "labels/val/000.txt", ndmin=2)
    labels = labels[(labels[:, 2] + labels[:, 4] / 2) * 960 < 700]
    found = deploykit.load(plain)(frame)
    centres = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
    assert len(labels)
    for label, x, y, *_ in labels:
        assert np.abs(centres[found.classes == label] - (960 * x, 960 * y)).max(1).min() < 12


def test_a_frame_leaves_nothing_behind_for_the_next(plain):
    predictor = deploykit.load(plain)
    rng = np.random.default_rng(0)
    for height, width in ((160, 160), (270, 480), (800, 400), (800, 400), (180, 320)):
        frame = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
        scale = 160 / max(height, width)
        shrunk = cv2.resize(frame, None, fx=scale, fy=scale)[..., ::-1]
        border = [((160 - side) // 2,) * 2 for side in shrunk.shape[:2]]
        wanted = np.pad(shrunk, [*border, (0, 0)], constant_values=114).transpose(2, 0, 1) / 255
        np.testing.assert_allclose(predictor.prepare([frame]).feeds["images"][0], wanted, atol=1e-6)


def test_the_cpu_says_that_it_stands_in(bundle):
    with pytest.warns(UserWarning, match="no NVIDIA GPU"):
        assert len(deploykit.load(bundle)(IMAGE))
    assert "no NVIDIA GPU" in run("bench", bundle, "--seconds", 0.01).stderr
    assert "on the device" in run("bench", bundle, "--against", "fp16").stderr


def test_images_of_any_kind_give_one_result_or_an_error(plain):
    predictor = deploykit.load(plain)
    image = cv2.imread(str(IMAGE))
    kinds = [str(IMAGE), cv2.cvtColor(image, cv2.COLOR_BGR2BGRA), np.ascontiguousarray(image[..., ::-1])[..., ::-1]]
    assert [each.as_json() for each in predictor(kinds)] == [predictor(image).as_json()] * 3
    assert predictor(np.zeros((1, 900), np.uint8)).size == (1, 900)
    assert predictor([]) == []
    for wrong in (None, "absent.jpg", image / 255, image.transpose(2, 0, 1), image[:0]):
        with pytest.raises(deploykit.DeploykitError, match="image"):
            predictor(wrong)


def test_a_landmark_model_crops_each_face_as_it_was_trained():
    head = nn.Linear(3, 4)  # Two points: one fixed, and one that moves right with the crop's share of white.
    head.weight.data[:] = 0
    head.bias.data[:] = head.bias.new_tensor([0.25, 0.5, 0, 0])
    head.weight.data[2, 0] = 1
    checkpoint = save_checkpoint("faces.pt", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head), 120)
    predictor = deploykit.load(deploykit.export(checkpoint, task="landmarks", mean=0, target="onnxruntime").folder)
    frame = np.full((300, 400, 3), 255, np.uint8)
    faces = predictor(frame, boxes=[[100, 120, 200, 180], [-50, 100, 50, 200]])
    np.testing.assert_allclose(faces.points, [[[120, 150], [210, 90]], [[-30, 150], [0, 90]]], atol=0.1)
    assert predictor(frame, boxes=[]).points.shape == (0, 2, 2)


def test_predict_draws_a_folder_and_skips_what_is_no_image(plain):
    Path("in/sub").mkdir(parents=True)
    for name in ("in/a.jpg", "in/sub/缺陷.png"):
        Path(name).write_bytes(IMAGE.read_bytes())
    Path("in/broken.jpg").write_text("no image")
    earlier = contents(Path("in"))
    outcome = run("predict", plain, "in")
    assert outcome.exit_code == 0, outcome.stderr
    assert "Skipped 1" in outcome.stderr
    first, second = json.loads(Path("in_predictions/predictions.json").read_text())
    assert second["image"] == "sub/缺陷.png"
    assert first["detections"] == second["detections"] != []
    assert np.abs(cv2.imread("in_predictions/a.jpg") - cv2.imread(str(IMAGE)).astype(int)).max() > 100
    into_source = run("predict", plain, "in/a.jpg", "-o", "in")
    assert into_source.exit_code == 2, into_source.output
    assert contents(Path("in")) == earlier


def test_predict_draws_a_video(plain):
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (320, 240))
    for _ in range(5):
        writer.write(cv2.resize(cv2.imread(str(IMAGE)), (320, 240)))
    writer.release()
    result = deploykit.predict(plain, "clip.avi")
    assert result.images == 5
    assert result.objects >= 5
    assert cv2.VideoCapture("clip_predictions/clip.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 5


def test_bench_splits_the_time_into_stages(plain):
    speed = json.loads(run("bench", plain, "--seconds", 0.01, "--image", IMAGE, "--json").stdout)["speed"]
    assert list(speed["stages"]) == ["preprocess", "inference", "postprocess", "total"]
    assert all(0 < stage["median"] <= stage["p99"] for stage in speed["stages"].values())


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_the_profile_puts_a_heavy_module_first(target):
    light, heavy = nn.Conv2d(3, 64, 1), nn.Conv2d(64, 64, 9)  # The second has over a thousand times the work.
    model = nn.Sequential(OrderedDict(light=light, relu=nn.ReLU(), heavy=heavy))
    folder = deploykit.export(model, imgsz=48, mean=0, task="tensors", target=target).folder
    modules = deploykit.bench(folder, profile=True, seconds=0.01, threads=1).modules
    assert modules[0].module == "heavy"
    assert "light" in {each.module for each in modules}
    assert "heavy" in run("bench", folder, "--profile", "--seconds", 0.01).stdout


def test_bound_inputs_and_outputs_run_the_graph_that_a_gpu_provider_gets(bundle):
    typed = TARGETS["jetpack6"].model_in([Dialect.STRONG], Bundle.open(bundle))
    on_cpu = deploykit.load(bundle, provider="cpu")
    feeds, views = on_cpu.prepare([cv2.imread(str(IMAGE))])
    (found,) = on_cpu.decode(IoBindingRuntime(to_proto(typed), ["CPUExecutionProvider"], "cpu")(feeds), views)
    np.testing.assert_allclose(np.sort(found.boxes, 0), np.sort(on_cpu(IMAGE).boxes, 0), atol=1)


@pytest.mark.parametrize("options", [{"precision": "fp32", "batch": 2}, {"fp16_pconv": True}], ids=str)
def test_raw_input_and_top_k_find_the_same(plain, few_images, options):
    result = deploykit.export(DEMO, raw_input=True, top_k=100, data=few_images, **options)
    assert result.parity.passed
    graph = onnx.load(result.folder / "model.onnx").graph
    batch = options.get("batch", 1)
    shapes = [[size.dim_value for size in spec.type.tensor_type.shape.dim] for spec in (*graph.input, *graph.output)]
    assert shapes == [[batch, 160, 160, 3], [batch, 100, 6]]
    frame = cv2.resize(cv2.imread(str(IMAGE)), (400, 300))
    ours = deploykit.load(result.folder, provider="cpu")(frame)
    usual = deploykit.load(plain)(frame)
    np.testing.assert_allclose(np.sort(ours.boxes, 0), np.sort(usual.boxes, 0), atol=0.01 if batch > 1 else 3)
    assert deploykit.check(DEMO, result.folder, data=few_images).parity.passed


@pytest.mark.parametrize("channels", [1, 3])
def test_raw_input_holds_the_mean_and_the_channel_order(channels):
    checkpoint = save_checkpoint("net.pt", nn.Conv2d(channels, 4, 3, padding=1))
    how = {"mean": [0.2, 0.4, 0.6][:channels], "std": [0.3, 0.2, 0.1][:channels], "target": "onnxruntime"}
    usual, raw = (
        deploykit.export(checkpoint, raw_input=each, output=str(each), **how).folder for each in (False, True)
    )
    wanted, got = (deploykit.load(folder)(IMAGE).tensors["output"] for folder in (usual, raw))
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert deploykit.check(checkpoint, shutil.copytree(raw, "copy")).parity.passed
