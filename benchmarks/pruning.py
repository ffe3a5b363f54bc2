"""--speedup beside the peers, and the largest speedup that passes for each model"""

import shutil
import statistics
from itertools import takewhile
from pathlib import Path

import cv2
import numpy as np

from benchmarks import peers
from benchmarks.common import (
    FASTERNET,
    MOBILEONE,
    MODELS,
    PFLD,
    WORK,
    YOLO5,
    YOLO11,
    YOLO13,
    export,
    judge,
    process,
    record,
)
from benchmarks.entries import IN_A_BUNDLE, OURS, Entry, by_peer, calibration_files
from benchmarks.int8 import strongly_typed
from benchmarks.measuring import milliseconds, runner
from deploykit.bundle.reading import Bundle

SPEEDUPS = {"onnxruntime": 2, "openvino": 2.2, "ncnn": 2.2}
STEPS_OF_SPEEDUP = (1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 1.8, 2.2, 2.6, 3, 3.5, 4)
# Where each model's search starts, and its effort. The two that have much to spare get less, which saves half an hour.
SEARCHES = {YOLO13: (3, 0.25), FASTERNET: (2.6, 0.25), MOBILEONE: (1.2, 1), PFLD: (1.2, 1)}


def pruned(model, target, speedup, *options):
    name = ".".join(map(str, (model.name, target, speedup, *options)))
    return export(name, *model.source, *model.data, "--target", target, "--speedup", speedup, *options, timed=True)


def against_ultralytics(path):
    """Returns the speed over Ultralytics' FP32 export, and the points of mAP lost."""
    ratio = statistics.median(judge().speed(peers.by_ultralytics(256), path)["ratio"] for _ in range(5))
    scores = judge().error(YOLO11.dataset, peers.traced(YOLO11), path)
    return ratio, scores["reference"] - scores["candidate"]


def _main_job():
    runs = [pruned(YOLO11, "onnxruntime", 2, *["--seed", seed] * bool(seed)) for seed in range(3)]
    ratio, loss = np.mean([against_ultralytics(run.onnx) for run in runs], 0)
    record("yolo11n_partial --speedup 2, mean of three seeds: speed over Ultralytics'", ratio, at_least=2.5)
    record("  points of mAP50-95 lost", loss, at_most=1)
    record("  minutes", max(run.seconds for run in runs) / 60, at_most=15)
    record("  peak GB", max(run.gigabytes for run in runs))

    source, output = shutil.copyfile(MODELS / YOLO11.file, WORK / "torch_pruning.pt"), WORK / "torch_pruning.onnx"
    share_of_work = runs[0].result["after"]["multiply_adds"] / runs[0].result["before"]["multiply_adds"]
    process(
        Path(__file__).with_name("torch_pruning_peer.py"), source, output, _own_data(), share_of_work, runs[0].seconds
    )
    ratio, loss = against_ultralytics(output)
    record("Torch-Pruning, with the same images, multiply-adds and time: speed over Ultralytics'", ratio)
    record("  points of mAP50-95 lost", loss)


def _own_data():
    """Ultralytics writes a cache beside the labels."""
    return shutil.copytree(YOLO11.data[1], WORK / "data", dirs_exist_ok=True) / "data.yaml"


def fastest_peer(runtime, precision, size):
    """The fastest in docs/comparison.md, whether or not it is within the budget."""
    if (runtime, precision) != ("onnxruntime", "int8"):
        kind = "onnx" if runtime == "onnxruntime" else runtime
        data = [_own_data()] * (precision == "int8")
        return by_peer(YOLO11, "Ultralytics", str(size), runtime, precision, MODELS / YOLO11.file, size, kind, *data)
    start = Path(peers.by_ultralytics(size))
    images, nodes = calibration_files(YOLO11, start)
    # Only the speed is compared here, so a few images are enough.
    np.save(images, np.array([[cv2.resize(plane, (size, size)) for plane in image] for image in np.load(images)[:16]]))
    return by_peer(YOLO11, "ORT quantizer", str(size), runtime, precision, start, images, nodes, "all operators")


def speed_over_peer(folder, runtime, precision, size):
    bundle = Bundle.open(folder)
    ours = Entry(OURS, "", runtime, precision, folder / IN_A_BUNDLE.get(runtime, "model.onnx"), None)
    runners = [runner(entry, bundle) for entry in (fastest_peer(runtime, precision, size), ours)]
    peer_times, own_times = milliseconds(runners, np.random.default_rng(0).random((1, 3, size, size), np.float32))
    return float(np.median(peer_times / own_times))


def _each_runtime(size):
    # The model was trained at 256 px and finds little at 640, so only its speed is of interest there.
    options = ("--imgsz", size, "--effort", 0, "--max-drop", 50, "--val-images", 40) if size != 256 else ()
    for runtime, speedup in SPEEDUPS.items():
        for precision in ("fp32",) if runtime == "ncnn" else ("fp32", "int8"):
            run = pruned(YOLO11, runtime, speedup, *options, *["--precision", precision] * (precision == "int8"))
            ratio = speed_over_peer(run.onnx.parent, runtime, precision, size) if run.code == 0 else 0
            record(f"{size} px, {runtime}, {precision.upper()}: speed over the fastest peer's", ratio, at_least=2)


def _tensorrt():
    engine = judge().engine(strongly_typed(pruned(YOLO11, "jetpack6", 1.6)))
    exact = judge().engine(export(f"{YOLO11.name}.fp16", *YOLO11.source, "--target", "tensorrt").onnx)
    record("--speedup 1.6 for a Jetson: kernels in TensorRT-RTX's plan", engine["kernels"], at_most=exact["kernels"])
    record("  MB moved", engine["megabytes"], at_most=33.3 / 2)


def _largest_that_passes(model):
    """Raises the speedup while the model passes, or lowers it until the model does."""
    start, effort = SEARCHES[model]

    def passes(speedup):
        return pruned(model, "onnxruntime", speedup, "--effort", effort).code == 0

    if passes(start):
        largest = max(takewhile(passes, (step for step in STEPS_OF_SPEEDUP if step >= start)))
    else:
        largest = next(filter(passes, (step for step in reversed(STEPS_OF_SPEEDUP) if step < start)), 1)
    record(f"{model.name}: the largest speedup that passes", largest, at_least=1.3)


def _with_little_to_spare():
    run = pruned(YOLO5, "onnxruntime", 1.3, "--effort", 0.25)
    is_advised = run.code == 1 and bool(run.result["pruning"]["advice"])
    record("yolov5n --speedup 1.3 passes, or exits 1 with advice", run.code == 0 or is_advised, at_least=1)
    record("  peak GB", run.gigabytes)


def measure():
    _main_job()
    _each_runtime(256)
    _each_runtime(640)
    _tensorrt()
    for model in SEARCHES:
        _largest_that_passes(model)
    _with_little_to_spare()
