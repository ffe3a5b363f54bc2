"""FP32 latency on ONNX Runtime (median ratio of five runs), and TensorRT-RTX's plan in FP16"""

import statistics

from benchmarks import peers
from benchmarks.common import FASTERNET, PFLD, YOLO11, YOLO13, export, judge, record

ENGINES = {YOLO11: (110, 41, 26), PFLD: (79, 22, 16.1), FASTERNET: (72, 28, 10.0)}


def fp32(model, *options):
    return export(f"{model.name}.fp32{''.join(map(str, options))}", *model.source, "--target", "onnxruntime", *options)


def _ratio(peer, run):
    return statistics.median(judge().speed(peer, run.onnx)["ratio"] for _ in range(5))


def measure():
    for size, run in ((256, fp32(YOLO11)), (640, fp32(YOLO11, "--imgsz", 640))):
        record(
            f"yolo11n_partial at {size} px against Ultralytics", _ratio(peers.by_ultralytics(size), run), at_least=1.25
        )
    record("yolov13n_partial against onnxslim", _ratio(peers.slimmed(YOLO13), fp32(YOLO13)), at_least=1.1)
    for model, limits in ENGINES.items():
        engine = judge().engine(export(f"{model.name}.fp16", *model.source, "--target", "tensorrt").onnx)
        for (figure, value), limit in zip(engine.items(), limits, strict=True):
            record(f"{model.name}: {figure}", value, at_most=limit)
