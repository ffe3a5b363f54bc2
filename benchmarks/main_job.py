"""The main job, and the gate's own speed"""

import os
import shutil
import statistics

from benchmarks import peers
from benchmarks.common import DEMO, MODELS, ROOT, WORK, YOLO11, command, export, judge, record
from benchmarks.int8 import fusion_of, strongly_typed


def measure():
    run = export("main", *YOLO11.source, "--fp16-pconv", timed=True)
    scores = judge().error(YOLO11.dataset, peers.traced(YOLO11), run.onnx)
    record("yolo11n_partial --fp16-pconv: seconds", run.seconds, at_most=60)
    record("  peak GB", run.gigabytes, at_most=3)
    record("  PConvs in FP16", run.result["pconvs_in_fp16"], at_least=7)
    record("  percent of the work in INT8", judge().share(run.onnx)["share"], at_least=75)
    record("  percent of the INT8 convolutions that can write INT8", fusion_of(run), at_least=72)
    record("  points of mAP50-95 lost", scores["reference"] - scores["candidate"], at_most=1)
    record("  error", scores["error"])
    record("  TensorRT-RTX: kernels", (engine := judge().engine(strongly_typed(run)))["kernels"])
    record("  TensorRT-RTX: MB moved", engine["megabytes"])
    large = export("main640", *YOLO11.source, "--fp16-pconv", "--imgsz", 640, timed=True)
    record("  at 640 px: exit code", large.code, at_most=0)
    record("  at 640 px: seconds", large.seconds, at_most=240)

    demo = export("demo", DEMO, "--fp16-pconv", timed=True)
    record("the demo --fp16-pconv: seconds", demo.seconds)
    for arguments, limit in ((("check", demo.onnx.parent), 3), (("--help",), 0.3)):
        seconds = statistics.median(command(*arguments).seconds for _ in range(5))
        record(f"deploykit {arguments[0]}: seconds", seconds, at_most=limit)
    few, many = (_calibrated_on(count).gigabytes for count in (200, 2000))
    record("peak memory with 2,000 calibration images, over that with 200", many / few, at_most=1.2)

    if fork := os.environ.get("DEPLOYKIT_YOLOV13"):
        code = ("--code", MODELS, "--code", fork)  # In its own process, since the fork replaces `ultralytics`.
        forked = export("fork", MODELS / "yolov13n_partial.pt", *code, "--fp16-pconv", timed=True)
        record("yolov13n_partial.pt with its fork: exit code", forked.code, at_most=0)
    else:
        print("     yolov13n_partial.pt was not tried: set DEPLOYKIT_YOLOV13 to a checkout of iMoonLab/yolov13")


def _calibrated_on(count):
    images = sorted((ROOT / "calibration/demo/images/train").iterdir())
    (folder := WORK / f"images{count}").mkdir(exist_ok=True)
    for index in range(count):
        shutil.copyfile(images[index % len(images)], folder / f"{index}.jpg")
    return export(f"demo{count}", DEMO, "--fp16-pconv", "--calib", folder, timed=True)
