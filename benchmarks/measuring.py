"""An entry on its real runtime: how far it strays from the float model, and how long it takes on one thread."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx

from deploykit.core.choices import Precision, TaskName
from deploykit.core.parallel import ordered_map
from deploykit.core.plan import Plan
from deploykit.core.timing import seconds_taken, take_turns
from deploykit.data.batches import PlacedImage
from deploykit.data.objects import LabelledObject
from deploykit.data.preprocess import Rectangle
from deploykit.gate import agreement
from deploykit.gate.accuracy import LabelScores
from deploykit.gate.policy import Policy
from deploykit.onnxkit import files
from deploykit.onnxkit.session import OrtRuntime, Session, session_options
from deploykit.onnxkit.simulation import precision_of
from deploykit.targets import runtimes
from deploykit.targets.registry import TARGETS
from deploykit.tasks.objects import TrueObjects
from deploykit.tasks.registry import task_for

RUNS, _SECONDS_EACH, _FEWEST_CALLS = 5, 0.2, 6
_FILES = {
    "openvino": {"model_openvino_model/model.xml": "*.xml", "model_openvino_model/model.bin": "*.bin"},
    "ncnn": {"model_ncnn_model/model.ncnn.param": "*.ncnn.param", "model_ncnn_model/model.ncnn.bin": "*.ncnn.bin"},
}


def files_of(entry):
    patterns = _FILES.get(entry.runtime)
    return {name: next(entry.path.glob(each)) for name, each in patterns.items()} if patterns else {"": entry.path}


def runner(entry, bundle):
    """From the one input to the one output. Every tool's file goes through the same loader."""
    graph = bundle.exported_model() if entry.runtime in _FILES else files.load(entry.path)
    if entry.runtime == "onnxruntime":
        runtime = OrtRuntime(onnx.load(entry.path), session_options(1))
    elif entry.runtime == "tensorrt":  # A file that is FP32 is narrowed, and any other is built as it is.
        plan = Plan.all_in(Precision(entry.precision) if precision_of(graph) is Precision.FP32 else Precision.FP32)
        runtime = runtimes.for_timing(TARGETS["tensorrt"], graph, plan, [], None)
    else:
        converted = {name: path.read_bytes() for name, path in files_of(entry).items()}
        runtime = TARGETS[entry.runtime].load(graph, converted, 1)
    return lambda values: next(iter(runtime({graph.graph.inputs[0].name: values}).values()))


@dataclass(frozen=True)
class Quality:
    error: float
    score: float | None
    within_budget: bool


def scoreboard_of(metric, decoded, labels):
    return metric.scoreboard([metric.tally(*image) for image in zip(decoded, labels, strict=True)])


def _as_labels(found):
    """Lets one model's detections stand as the truth for another."""
    objects = [LabelledObject(label, box) for label, box in zip(found.classes, found.corners, strict=True)]
    return TrueObjects(objects, PlacedImage("", (1, 1), Rectangle(0, 0, 1, 1)))


class Judge:
    def __init__(self, traced, bundle, images):
        self.task = task_for(bundle.manifest.signature, bundle.manifest.conf)
        batches, session = list(images.judge), Session(files.load(traced), pooled=True)
        self.inputs = [next(iter(batch.feeds.values())) for batch in batches]
        self._labels = [label for batch in batches for label in batch.labels]
        self._reference = list(ordered_map(lambda batch: self.task.decode(session(batch.feeds), 0), batches))

    def __call__(self, run):
        """The budget is the task's metric where there are labels, which is kinder to a peer than the whole gate."""
        task, name = self.task, self.task.signature.outputs[0].name
        decoded = list(ordered_map(lambda values: task.decode({name: run(values)}, 0), self.inputs))
        policy, score = Policy(Precision.INT8), None
        readings = agreement.readings(
            task.agreement(list(map(task.difference, self._reference, decoded))), task, policy
        )
        error = 100 * readings[0].value
        if task.signature.task == TaskName.DETECT:
            truth = [_as_labels(found.confident(task.conf)) for found in self._reference]
            error = 100 - scoreboard_of(task.metrics[0], decoded, truth).score(np.ones(len(truth)))
        if self._labels:
            metric = task.metrics[0]
            boards = (scoreboard_of(metric, side, self._labels) for side in (self._reference, decoded))
            scores = LabelScores(metric, *boards, len(decoded), task, policy)
            readings, score = list(scores.readings()), scores.accuracy.exported
        return Quality(error, score, all(each.value <= each.limit for each in readings))


def milliseconds(runners, values):
    """For each runner, one figure from each of the runs. They take turns, so that a busy spell slows all alike."""

    def fast_call(run):
        (spent,) = take_turns([partial(seconds_taken, run, values)], seconds=_SECONDS_EACH, fewest=_FEWEST_CALLS)
        return 1e3 * np.percentile(spent, 20)

    return np.array([[fast_call(run) for run in runners] for _ in range(RUNS)]).T
