"""A 1080p video through `stream`, beside Ultralytics' predictor on its own exports; and what `--frame` costs a frame"""

import statistics
import time
from functools import partial

import cv2
import numpy as np
import torch
from ultralytics import YOLO

import deploykit
from benchmarks import peers
from benchmarks.common import DATA, NO_SLOWER, WORK, YOLO11, export, record
from benchmarks.host import host_milliseconds
from deploykit.core.signature import YOLO_IOU
from deploykit.core.timing import seconds_taken, take_turns

FRAMES = 90
RUNS = 5
_STEP = 24  # The camera moves so many pixels from one frame to the next.


def _video():
    """A camera that pans along a strip of steel surfaces, each of which has a defect."""
    files = sorted((DATA / "neu-det").rglob("val/*.jpg"))[::7]
    tiles = [cv2.resize(cv2.imread(str(file)), (540, 540)) for file in files[:20]]
    strip = np.vstack([np.hstack(tiles[:10]), np.hstack(tiles[10:])])
    writer = cv2.VideoWriter(str(path := WORK / "1080p.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (1920, 1080))
    for left in range(0, FRAMES * _STEP, _STEP):
        writer.write(np.ascontiguousarray(strip[:, left : left + 1920]))
    writer.release()
    return path


def _predictor(target, *options):
    run = export(f"stream.{target}{''.join(map(str, options))}", *YOLO11.source, "--target", target, *options)
    return deploykit.load(run.onnx.parent)


def _frames_a_second(results):
    start = time.perf_counter()
    count = sum(1 for _ in results())
    assert count == FRAMES
    return count / (time.perf_counter() - start)


def _median_ratio(above, below):
    return statistics.median(one / other for one, other in zip(above, below, strict=True))


def _against_ultralytics(video):
    ours = _predictor("onnxruntime", "--imgsz", 640, "--frame", "1920x1080")
    square, fitted = (
        partial(YOLO(peers.by_ultralytics(size)), video, stream=True, iou=YOLO_IOU) for size in (640, (384, 640))
    )
    record("detections in the video", sum(len(result.prediction) for result in ours.stream(video)), at_least=FRAMES)
    record("  by Ultralytics at 384 by 640", sum(map(len, fitted())))
    _frames_a_second(square)  # Its first call loads the model.
    torch.set_num_threads(1)  # PyTorch's idle threads would hold a core against Ultralytics' own ONNX Runtime.
    timings = [partial(_frames_a_second, results) for results in (partial(ours.stream, video), square, fitted)]
    own, at_640, at_384 = take_turns(timings, seconds=0, fewest=RUNS)
    for name, rates in (("deploykit", own), ("Ultralytics at 640", at_640), ("Ultralytics at 384 by 640", at_384)):
        record(f"{name}: frames a second", statistics.median(rates))
    record("ours over Ultralytics' at 640", _median_ratio(own, at_640), at_least=2)
    record("ours over Ultralytics' at 384 by 640", _median_ratio(own, at_384), at_least=1.3)

    def our_work():
        frames = [result.image for result in ours.stream(video) if result.index % 3 == 0]
        return statistics.median(host_milliseconds(ours, frame) for frame in frames)

    def their_work():
        return statistics.median(result.speed["preprocess"] + result.speed["postprocess"] for result in fitted())

    own, theirs = take_turns([our_work, their_work], seconds=0, fewest=RUNS)
    record("milliseconds outside decoding and the runtime: ours", statistics.median(own))
    record("  Ultralytics' at 384 by 640", statistics.median(theirs))
    record("  ours as a share of those", _median_ratio(own, theirs), at_most=0.2)


def _cost_of_frame(video, target, size, imgsz):
    """The other side runs the network at the same size, and resizes with OpenCV."""
    framed = _predictor(target, "--imgsz", imgsz, "--frame", "x".join(map(str, size)))
    usual = _predictor(target, "--imgsz", "x".join(map(str, framed.signature.network_size)))
    frame = cv2.resize(cv2.VideoCapture(video).read()[1], size)
    timings = [partial(seconds_taken, predictor, frame) for predictor in (usual, framed)]
    runs = [np.median(take_turns(timings, seconds=0, fewest=25, calls_in_a_turn=5), axis=1) for _ in range(RUNS)]
    what = f"{target}, {size[0]}x{size[1]} at {imgsz}: a whole frame's speed with --frame over that without"
    record(what, _median_ratio(*zip(*runs, strict=True)), at_least=NO_SLOWER)


def measure():
    video = _video()
    _against_ultralytics(video)
    for target in ("onnxruntime", "openvino"):
        for size, imgsz in (((1920, 1080), 640), ((1280, 720), 640), ((1920, 1080), 256)):
            _cost_of_frame(video, target, size, imgsz)
