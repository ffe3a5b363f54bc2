"""Lists the tasks, and chooses the one that fits a model."""

from deploykit.core.choices import TaskName
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Tensors
from deploykit.core.signature import Head, Signature
from deploykit.data.dataset import Dataset
from deploykit.tasks.base import Task
from deploykit.tasks.classification import Classification
from deploykit.tasks.detection import Detection
from deploykit.tasks.end_to_end import EndToEndDetection
from deploykit.tasks.landmarks import Landmarks
from deploykit.tasks.layouts import AmbiguousLayoutError, Layout, LayoutHints
from deploykit.tasks.options import DEFAULT_CONF
from deploykit.tasks.semantic import SemanticSegmentation

TASKS: list[type[Task]] = [
    Task,
    Detection,
    Classification,
    SemanticSegmentation,
    Landmarks,
]


def task_class(name: str) -> type[Task]:
    """Returns the class of the task that `--task` calls by this name."""
    for task in TASKS:
        if name in task.task_names:
            return task
    known = ", ".join(name for task in TASKS for name in task.task_names)
    raise DeploykitError(f"There is no task called {name}.", f"Choose one of: {known}.")


def task_for(signature: Signature, conf: float | None = None, iou: float | None = None) -> Task:
    """Returns the task that decodes and judges the outputs of a model with this signature."""
    task = task_class(signature.task)
    has_picked_its_boxes = signature.head.reorders if signature.head else signature.part("labels")
    if task is Detection and has_picked_its_boxes:
        task = EndToEndDetection
    return task(signature, conf or DEFAULT_CONF, iou)


def task_suggested_by(dataset: Dataset) -> str | None:
    """Returns the name of the task that this dataset's labels are for, if they show it."""
    return next((task.task_names[0] for task in TASKS if task.is_suggested_by(dataset)), None)


def find_layout(outputs: Tensors, hints: LayoutHints, wanted: str | None) -> Layout:
    """Works out what a model's outputs mean. `wanted` is the task that the user named.

    Most detectors identify themselves. A bare vector fits several tasks, so it needs the user's word or a hint.
    """
    if hints.box_format or hints.background:
        wanted = wanted or hints.likely or TaskName.DETECT
    hints = hints._replace(likely=wanted or hints.likely)
    layouts, doubts = _fitting_layouts(outputs, hints, wanted)
    if certain := next((layout for layout in layouts.values() if layout.is_certain), None):
        # Even as plain tensors, its boxes and scores are each held to their own range.
        layouts[TaskName.TENSORS] = certain._replace(task=TaskName.TENSORS, head=None, preprocessing=None)
        wanted = wanted or certain.task
    if wanted and wanted not in layouts:
        shapes = ", ".join(str(list(values.shape)) for values in outputs.values())
        raise DeploykitError(
            f"--task {wanted} does not fit a model whose outputs are {shapes}.",
            f"Choose one of: {', '.join(layouts)}. Any model can be scored with --metric.",
        )
    layout = next(layouts[task] for task in (wanted, hints.likely, TaskName.TENSORS) if task in layouts)
    _require_effect(hints, layout)
    if wanted or layout.task != TaskName.TENSORS:
        return layout
    if others := [task for task in layouts if task != TaskName.TENSORS]:
        doubts.append(f"The outputs would also fit --task {' or '.join(others)}.")
    return layout._replace(notes=tuple(doubts))


def _fitting_layouts(outputs: Tensors, hints: LayoutHints, wanted: str | None) -> tuple[dict[str, Layout], list[str]]:
    """Returns each task's reading of the outputs, and a note for each task that cannot tell without an option."""
    layouts = {}
    doubts = []
    for task in TASKS:
        try:
            if layout := task.layout_of(outputs, hints):
                layouts[layout.task] = layout
        except AmbiguousLayoutError as error:
            if wanted in task.task_names:
                raise
            doubts.append(f"{error.cause} {error.remedy}")
    return layouts, doubts


def _require_effect(hints: LayoutHints, layout: Layout) -> None:
    head = layout.head or Head()
    if hints.box_format and not layout.head:
        raise DeploykitError(f"--box-format is for a detector, and the task is {layout.task}.", "Drop it.")
    if hints.background not in (None, head.background):
        raise DeploykitError(
            "--background names one of a box's class scores, and these outputs have none such.", "Drop it."
        )
