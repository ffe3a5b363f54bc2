"""One file a task: how to decode its outputs, score them, and tell whether two models agree."""

from deploykit.core.options import TaskName
from deploykit.core.signature import Signature
from deploykit.tasks.base import Task
from deploykit.tasks.classification import Classification
from deploykit.tasks.detection import Detection
from deploykit.tasks.end_to_end import EndToEndDetection
from deploykit.tasks.landmarks import Landmarks

_TASKS = {
    TaskName.DETECT: Detection,
    TaskName.CLASSIFY: Classification,
    TaskName.LANDMARKS: Landmarks,
    TaskName.TENSORS: Task,
}


def task_for(signature: Signature, conf: float) -> Task:
    end_to_end = signature.task is TaskName.DETECT and signature.part("labels")
    return (EndToEndDetection if end_to_end else _TASKS[signature.task])(signature, conf)
