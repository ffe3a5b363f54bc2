"""FP32 latency on ONNX Runtime (median ratio of five runs), and TensorRT-RTX's plan in FP16"""

import statistics

from benchmarks import peers
from benchmarks.common import FASTERNET, MOBILEONE, MODELS, PFLD, SHARED, YOLO11, YOLO13, export, judge, record

NO_SLOWER = 0.97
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
    authors = {PFLD: MODELS / "pfld_ghostone.published.onnx", MOBILEONE: peers.merged_by_timm(MOBILEONE)}
    for model, merged in authors.items():
        record(f"{model.name} against its authors' merged form", _ratio(merged, fp32(model)), at_least=NO_SLOWER)
    for model in SHARED:
        for tool in ("onnxslim", "onnxsim"):
            least = 1.1 if (model, tool) == (YOLO13, "onnxslim") else NO_SLOWER
            record(f"{model.name} against {tool}", _ratio(peers.simplified(model, tool), fp32(model)), at_least=least)
    for model, limits in ENGINES.items():
        engine = judge().engine(export(f"{model.name}.fp16", *model.source, "--target", "tensorrt").onnx)
        for (figure, value), limit in zip(engine.items(), limits, strict=True):
            record(f"{model.name}: {figure}", value, at_most=limit)
