"""Faults caught and false alarms, beside Polygraphy at its defaults"""

import shutil
import sys
from bisect import bisect_left

import numpy as np
import onnx
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator
from polygraphy.logger import G_LOGGER

import deploykit
from benchmarks import peers
from benchmarks.common import DEMO, MODELS, ROOT, SHARED, WORK, YOLO11, export, record
from benchmarks.int8 import int8

sys.path.append(str(ROOT / "tests"))
import faults

LADDER = [step * 10.0**power for power in range(-5, 1) for step in (1, 2, 5)]


def _polygraphy_passes(reference, candidate):
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    try:
        runners = [OnnxrtRunner(SessionFromOnnx(str(path)), name=str(path)) for path in (reference, candidate)]
        return bool(Comparator.compare_accuracy(Comparator.run(runners)))
    except Exception:
        return False


def _planted():
    healthy = faults.export(faults.demo_model(), WORK / "healthy.onnx")
    (images := WORK / "few").mkdir(exist_ok=True)
    for image in sorted((ROOT / "calibration/demo/images/val").iterdir())[:16]:
        shutil.copy(image, images)
    ours = theirs = 0
    for plant, _ in faults.FAULTS.values():
        path = plant(WORK / "faulty.onnx")
        ours += not deploykit.check(DEMO, path, data=images).parity.passed
        theirs += not _polygraphy_passes(healthy, path)
    record(f"planted faults caught, of {len(faults.FAULTS)}", ours, at_least=len(faults.FAULTS))
    record("  by Polygraphy", theirs)


def _smallest(precision, rows, op_type):
    """The least size, on a ladder, at which a fault in these rows of the demo's output is caught."""
    original = export(f"demo.{precision}", DEMO, "--precision", precision).onnx

    def is_caught(size):
        model, operand = onnx.load(original), np.full((1, 8, 1), op_type == "Mul", np.float32)
        operand[:, rows] -= size
        faults.insert_after(model.graph, model.graph.node[-1].name, (op_type, [operand], {}))
        onnx.save(model, WORK / "faulty.onnx")
        return not deploykit.check(DEMO, WORK / "faulty.onnx").parity.passed

    return LADDER[bisect_left(LADDER, True, key=is_caught)]


def _healthy():
    """The float exports read every labelled image at seed 0; the other seeds would only read them again."""
    runs = []
    for model in SHARED:
        for seed in range(3):
            data = () if seed else model.data
            for precision in ("fp32", "fp16"):
                runs.append(
                    (
                        model,
                        export(
                            f"{model.name}.{precision}.{seed}",
                            *model.source,
                            *data,
                            "--precision",
                            precision,
                            "--seed",
                            seed,
                        ),
                    )
                )
            runs.append((model, int8(model, seed)))
    foreign = deploykit.check(MODELS / YOLO11.file, peers.by_ultralytics(256), code=MODELS).parity
    pairs = [(peers.traced(model), run.onnx) for model, run in runs] + [
        (peers.traced(YOLO11), peers.by_ultralytics(256))
    ]
    record(f"false alarms, of {len(pairs)}", sum(run.code != 0 for _, run in runs) + (not foreign.passed), at_most=0)
    record(
        "  by Polygraphy, which does not round FP16 as the device does",
        sum(not _polygraphy_passes(*pair) for pair in pairs),
    )


def measure():
    _planted()
    for precision in ("fp32", "fp16", "int8"):
        record(f"{precision}: the smallest shift of boxes that is caught, in pixels", _smallest(precision, [0], "Add"))
        record(
            f"{precision}: the smallest share taken off all scores that is caught",
            _smallest(precision, [4, 5, 6, 7], "Mul"),
        )
    _healthy()
