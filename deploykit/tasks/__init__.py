"""One file a task: how to decode its outputs, score them, and tell whether two models agree."""

from deploykit.core.options import DEFAULT_IOU, TaskName
from deploykit.core.signature import Signature
from deploykit.tasks.base import Task
from deploykit.tasks.classification import Classification
from deploykit.tasks.detection import Detection
from deploykit.tasks.end_to_end import EndToEndDetection
from deploykit.tasks.landmarks import Landmarks

_OTHERS = {TaskName.CLASSIFY: Classification, TaskName.LANDMARKS: Landmarks, TaskName.TENSORS: Task}


def task_for(signature: Signature, conf: float, iou: float = DEFAULT_IOU) -> Task:
    if signature.task.finds_objects:
        return (EndToEndDetection if signature.part("labels") else Detection)(signature, conf, iou)
    return _OTHERS[signature.task](signature, conf)
