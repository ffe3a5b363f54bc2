"""Pre- and post-processing beside Ultralytics' predictor, on the same 1080p frames and ONNX file"""

import statistics
import time
from functools import partial

import cv2
import numpy as np
import psutil
from ultralytics import YOLO

import deploykit
from benchmarks.common import DATA, DEMO, YOLO11, export, record
from benchmarks.speed import fp32
from deploykit.core.signature import YOLO_IOU

FRAMES = 40


def _frames():
    files = sorted((DATA / "neu-det").rglob("val/*.jpg"))[::4][:FRAMES]
    return [cv2.resize(cv2.imread(str(file)), (1920, 1080)) for file in files]


def host_milliseconds(predictor, frame):
    start = time.perf_counter()
    feeds, views = predictor.prepare([frame])
    prepared = time.perf_counter()
    outputs = predictor.runtime(feeds)
    inferred = time.perf_counter()
    predictor.decode(outputs, views)
    return 1e3 * (prepared - start + time.perf_counter() - inferred)


def _compare(size, run):
    ours, frames = deploykit.load(run.onnx.parent), _frames()
    theirs = partial(YOLO(run.onnx), iou=YOLO_IOU, verbose=False)
    pairs = [(ours(frame), theirs(frame)[0].boxes.data.numpy()) for frame in frames]
    record(f"{size} px: detections", sum(len(own) for own, _ in pairs), at_least=10)
    record("  frames where their number differs", sum(len(own) != len(other) for own, other in pairs), at_most=0)
    apart = (np.abs(np.c_[own.boxes, own.scores, own.classes] - other).max(initial=0) for own, other in pairs)
    record("  the largest difference, in pixels or score", max(apart), at_most=0.01)
    rounds = []
    for _ in range(5):
        speeds = [theirs(frame)[0].speed for frame in frames]
        other = statistics.median(speed["preprocess"] + speed["postprocess"] for speed in speeds)
        rounds.append((statistics.median(host_milliseconds(ours, frame) for frame in frames), other))
    record("  our milliseconds", statistics.median(own for own, _ in rounds))
    record("  as a share of Ultralytics'", statistics.median(own / other for own, other in rounds), at_most=0.5)


def measure():
    for size, run in ((256, fp32(YOLO11)), (640, fp32(YOLO11, "--imgsz", 640))):
        _compare(size, run)
    predictor, frames, sizes = (
        deploykit.load(export("demo.cpu", DEMO, "--target", "onnxruntime").onnx.parent),
        _frames(),
        [],
    )
    for index in range(10_000):
        predictor(frames[index % FRAMES])
        sizes += [psutil.Process().memory_info().rss / 1e6] * (index in (100, 9_999))
    record("megabytes gained from the 100th frame to the 10,000th", sizes[1] - sizes[0], at_most=5)
