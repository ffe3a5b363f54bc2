"""INT8 error by the outside judge, in percent, against half the best peer's"""

from benchmarks import peers
from benchmarks.common import DEMO_MODEL, SHARED, WORK, YOLO11, export, judge, record
from deploykit.bundle.reading import Bundle
from deploykit.onnxkit import files
from deploykit.targets.registry import TARGETS

HALF_THE_BEST = dict(zip(SHARED, (2.6, 3.7, 6.8, 0.34, 8.3, 2.9), strict=True))


def fp16(model):
    return export(f"{model.name}.fp16.0", *model.source, *model.data, "--precision", "fp16", "--seed", 0)


def int8(model, seed=0):
    return export(f"{model.name}.int8.{seed}", *model.source, *model.data, "--precision", "int8", "--seed", seed)


def error_of(model, path):
    return judge().error(model.dataset, peers.traced(model), path)["error"]


def fusion_of(run):
    return judge().fusion(run.onnx)["fused"]


def strongly_typed(run):
    """The same plan in the only dialect that TensorRT-RTX reads, as `deploykit build` writes it."""
    bundle, path = Bundle.open(run.onnx.parent), WORK / f"{run.onnx.parent.name}.strong.onnx"
    path.write_bytes(files.to_bytes(TARGETS["tensorrt"].lower(bundle.float_model(), bundle.plan())))
    return path


def measure():
    for model, target in HALF_THE_BEST.items():
        run = int8(model)
        record(f"{model.name}: exit code", run.code, at_most=0)
        record("  error", error_of(model, run.onnx), at_most=target)
        record("  percent of the work in INT8", judge().share(run.onnx)["share"], at_least=90)
        record(
            "  percent of the INT8 convolutions that can write INT8",
            fusion_of(run),
            at_least=80 if model is YOLO11 else None,
        )
    demo = int8(DEMO_MODEL)
    record("the demo: percent of the work in INT8", judge().share(demo.onnx)["share"], at_least=90)
    record("  percent of the INT8 convolutions that can write INT8", fusion_of(demo), at_least=80)
