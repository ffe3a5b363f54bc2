"""Faults in real INT8 and FP16 files, each sized to cost two to five times the budget"""

import json
import math
import shutil
import sys
from collections import Counter

import numpy as np
import onnx

import deploykit
from benchmarks.common import MODELS, PFLD, ROOT, SHARED, WORK, record
from benchmarks.int8 import fp16, int8
from benchmarks.measuring import scoreboard_of
from deploykit.bundle.reading import Bundle
from deploykit.core.parallel import ordered_map
from deploykit.data.image_sets import images_to_check
from deploykit.data.opening import open_dataset
from deploykit.onnxkit import files
from deploykit.onnxkit.session import Session
from deploykit.onnxkit.simulation import simulate
from deploykit.tasks.registry import task_class, task_for

sys.path.append(str(ROOT / "tests"))
import faults

LEAST_LOSS, MOST_LOSS = 2, 5
_TRIES, _FEW_IMAGES = 9, 30


def _convolution(graph, depth):
    convs = [node for node in graph.node if node.op_type == "Conv"]
    return convs[int(depth * len(convs))]


def _at_the_output(graph, signature, part, op_type, values):
    """`values` go to the first fields of one part of the output."""
    spec = signature.outputs[0]
    found = signature.part(part) or signature.parts[0]
    axis = found.axis or 1
    operand = np.full(spec.shape[axis], op_type == "Mul", np.float32)
    operand[found.start : found.start + len(values)] = values
    last = next(node for node in graph.node if spec.name in node.output)
    faults.insert_after(graph, last.name, (op_type, [operand.reshape(-1, *[1] * (len(spec.shape) - axis - 1))], {}))


def _wrong_scale(graph, signature, size):
    faults.insert_after(graph, _convolution(graph, 0.2).name, ("Mul", [np.float32(1 / (1 + size))], {}))


def _coarse_rounding(graph, signature, size):
    step = np.float32(size)
    faults.insert_after(
        graph, _convolution(graph, 0.1).name, ("Div", [step], {}), ("Round", [], {}), ("Mul", [step], {})
    )


def _wrong_zero_point(graph, signature, size):
    faults.insert_after(graph, _convolution(graph, 0.4).name, ("Add", [np.float32(size)], {}))


def _lost_classes(graph, signature, size):
    count = min(math.ceil(size * len(signature.names) / 2), len(signature.names))
    step = ("Mul", [0] * count) if task_class(signature.task).finds_objects else ("Add", [-100] * count)
    _at_the_output(graph, signature, "scores", *step)


def _shifted_boxes(graph, signature, size):
    _at_the_output(graph, signature, "boxes", "Add", [10 * size])


def _larger_boxes(graph, signature, size):
    _at_the_output(graph, signature, "boxes", "Mul", [1, 1, 1 + size / 2, 1 + size / 2])


def _favoured_classes(graph, signature, size):
    _at_the_output(graph, signature, "logits", "Add", [5 * size] * (len(signature.names) // 10))


def _kinds(signature):
    own = (_shifted_boxes, _larger_boxes) if task_class(signature.task).finds_objects else (_favoured_classes,)
    return (_wrong_scale, _coarse_rounding, _wrong_zero_point, _lost_classes, *own)


class Planter:
    def __init__(self, model, bundle):
        self.bundle, self._signature = bundle, bundle.manifest.signature
        self._task = task_for(self._signature, bundle.manifest.conf)
        self._batches = list(images_to_check(open_dataset(model.data[1]), self._task, seed=0, count="all"))
        self._score_in_float = self._score(bundle.float_model())

    def _score(self, graph):
        session, task = Session(simulate(graph), pooled=True), self._task
        decoded = list(ordered_map(lambda batch: task.decode(session(batch.feeds), 0), self._batches))
        labels = [batch.labels[0] for batch in self._batches]
        return scoreboard_of(task.metrics[0], decoded, labels).score(np.ones(len(decoded)))

    def plant(self, kind, folder):
        """Bisects the fault's size, and returns its loss; or None, if no size costs the right amount."""
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.bundle.folder, folder)
        low, high = 0.005, 12
        for _ in range(_TRIES):
            size, model = math.sqrt(low * high), onnx.load(self.bundle.folder / "model.onnx")
            kind(model.graph, self._signature, size)
            onnx.save(model, folder / "model.onnx")
            loss = self._score_in_float - self._score(files.load(folder / "model.onnx"))
            if LEAST_LOSS <= loss <= MOST_LOSS:
                faults.rehash(folder)
                return loss
            low, high = (size, high) if loss < LEAST_LOSS else (low, size)
        return None


def _healthy():
    """Yields a model and the folder of one of its bundles. PFLD has no labels, so no loss to size a fault by."""
    for model in (model for model in SHARED if model is not PFLD):
        yield from ((model, run.onnx.parent) for run in (int8(model), fp16(model)))


def _planted():
    """Yields a model, the folder of a faulty bundle, and its loss."""
    for model, healthy in _healthy():
        planter = Planter(model, Bundle.open(healthy))
        for kind in _kinds(planter.bundle.manifest.signature):
            folder = WORK / "faults" / f"{healthy.name}.{kind.__name__.strip('_')}"
            if (loss := planter.plant(kind, folder)) is not None:
                yield model, folder, loss


def _outcomes(model, folder, seed):
    source, file, few = MODELS / model.file, folder / "model.onnx", {"val_images": _FEW_IMAGES, "seed": seed}
    return {
        "the bare file, on all of val": deploykit.check(source, file, **model.options),
        "the bare file, on 30 images": deploykit.check(source, file, **model.options, **few),
        "the bundle, on 30 images": deploykit.check(folder, data=model.data[1], **few),
        "the bundle, on its samples alone": deploykit.check(folder),
    }


def _without_faults():
    """A check that failed every file would catch every fault too."""
    passed, bundles = Counter(), list(_healthy())
    for seed, (model, folder) in enumerate(bundles):
        for how, result in _outcomes(model, folder, seed).items():
            passed[how] += result.passed
            for check in (check for check in result.parity.checks if not check.passed):
                record(f"{folder.name} with no fault, {how}: {check.id}", check.value)
    for how, count in passed.items():
        # On a few images, chance alone can put a loss beyond the budget, which is a maximum.
        record(f"passed with no fault, of {len(bundles)}: {how}", count, at_least=None if "30" in how else len(bundles))


def measure():
    _without_faults()
    caught, planted = Counter(), 0
    for planted, (model, folder, loss) in enumerate(_planted(), 1):
        outcomes = _outcomes(model, folder, seed=planted)
        caught.update({how: int(not result.passed) for how, result in outcomes.items()})
        missed = [how for how, result in outcomes.items() if result.passed]
        record(f"{folder.name}: points lost" + (f"; passed as {' and as '.join(missed)}" if missed else ""), loss)
        results = {how: result.parity.model_dump(mode="json") for how, result in outcomes.items()}
        folder.with_name(f"{folder.name}.json").write_text(json.dumps(results))
    record("faults planted", planted, at_least=30)
    for how, count in caught.items():
        record(f"  percent caught: {how}", 100 * count / planted, at_least=100 if "all of val" in how else 90)
