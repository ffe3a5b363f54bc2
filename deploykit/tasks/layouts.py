"""Works out what a model's outputs mean, from their shapes and values."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.options import TaskName
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Part

_STRIDES = (4, 8, 16, 32, 64, 128)


class Layout(NamedTuple):
    task: TaskName
    parts: tuple[Part, ...]
    classes: int = 0
    stride: int = 1


def find_layout(outputs: Tensors, size: tuple[int, ...], wanted: TaskName | None, likely: TaskName | None) -> Layout:
    """A YOLO layout identifies itself. A bare vector needs `wanted` (the user's word) or `likely` (a hint)."""
    layouts = {TaskName.TENSORS: Layout(TaskName.TENSORS, tuple(Part(name=name, output=name) for name in outputs))}
    if len(outputs) == 1 and size:
        ((name, values),) = outputs.items()
        found = (_yolo(name, values, size), _classes(name, values), _landmarks(name, values))
        layouts |= {layout.task: layout for layout in found if layout}
    if wanted and wanted not in layouts:
        shapes = ", ".join(str(list(values.shape)) for values in outputs.values())
        raise DeploykitError(
            f"--task {wanted} does not fit a model whose outputs are {shapes}.", f"Choose one of: {', '.join(layouts)}."
        )
    return next(layouts[task] for task in (wanted, TaskName.DETECT, likely, TaskName.TENSORS) if task in layouts)


def _yolo(name: str, values: Array, size: tuple[int, ...]) -> Layout | None:
    if values.ndim != 3:
        return None
    for axis, fields, anchors in ((1, ("scores",), (1,)), (2, ("objectness", "scores"), (3, 4, 2))):
        classes = values.shape[axis] - 3 - len(fields)
        stride = _coarsest_stride(values.shape[3 - axis], size, anchors)
        probabilities = Part(name="", output=name, axis=axis, start=4).of({name: values})
        if classes > 0 and stride and probabilities.min() >= 0 and probabilities.max() <= 1 < values.max():
            edges = [0, *range(4, 4 + len(fields)), None]
            spans = zip(("boxes", *fields), edges, edges[1:], strict=False)
            parts = tuple(
                Part(name=part, output=name, axis=axis, start=start or 0, stop=stop) for part, start, stop in spans
            )
            return Layout(TaskName.DETECT, parts, classes, stride)
    return None


def _coarsest_stride(candidates: int, size: tuple[int, ...], anchors: tuple[int, ...]) -> int | None:
    """Of the feature pyramid that has this many candidates. An end-to-end head's fixed 300 rows match none."""
    for first, last in combinations(range(len(_STRIDES) + 1), 2):
        cells = sum(-(-size[0] // stride) * -(-size[1] // stride) for stride in _STRIDES[first:last])
        if any(cells * count == candidates and (count == 1 or last - first > 1) for count in anchors):
            return _STRIDES[last - 1]
    return None


def _classes(name: str, values: Array) -> Layout | None:
    if values.ndim < 2 or values[0].size != values.shape[1] or values.shape[1] < 2:
        return None
    normalised = values.min() >= 0 and np.allclose(values.sum(1), 1, atol=1e-3)
    return Layout(
        TaskName.CLASSIFY, (Part(name="probabilities" if normalised else "logits", output=name),), values.shape[1]
    )


def _landmarks(name: str, values: Array) -> Layout | None:
    pairs = (values.ndim == 2 and values.shape[1] % 2 == 0) or (values.ndim == 3 and values.shape[2] == 2)
    return Layout(TaskName.LANDMARKS, (Part(name="landmarks", output=name),)) if pairs else None
