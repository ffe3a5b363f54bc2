"""Works out what a model's outputs mean, from their shapes and values."""

from itertools import accumulate, combinations
from typing import NamedTuple

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.options import TaskName
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Part

_STRIDES = (4, 8, 16, 32, 64, 128)
_EXTRAS = "masks, keypoints or angles"


class Layout(NamedTuple):
    task: TaskName
    parts: tuple[Part, ...]
    classes: int | None = 0  # None where the outputs do not show their number.
    stride: int = 1


def find_layout(
    outputs: Tensors, size: tuple[int, ...], known_classes: int, wanted: TaskName | None, likely: TaskName | None
) -> Layout:
    """A YOLO layout identifies itself. A bare vector needs `wanted` (the user's word) or `likely` (a hint)."""
    (name, values), *others = outputs.items()
    whole = tuple(Part(name=each, output=each) for each in outputs)
    layouts = {TaskName.TENSORS: Layout(TaskName.TENSORS, whole)}
    if yolo := _yolo(name, values, size, known_classes) or _end_to_end(name, values) if size else None:
        # Masks, keypoints and angles are not decoded, but each is still held to its own range.
        parts = yolo.parts + whole[1:]
        layouts[TaskName.TENSORS] = yolo._replace(task=TaskName.TENSORS, parts=parts)
        layouts |= {} if others or parts[-1].name == _EXTRAS else {TaskName.DETECT: yolo}
    elif size and not others:
        layouts |= {layout.task: layout for layout in (_classes(name, values), _landmarks(name, values)) if layout}
    if wanted and wanted not in layouts:
        shapes = ", ".join(str(list(values.shape)) for values in outputs.values())
        raise DeploykitError(
            f"--task {wanted} does not fit a model whose outputs are {shapes}.", f"Choose one of: {', '.join(layouts)}."
        )
    return next(layouts[task] for task in (wanted, TaskName.DETECT, likely, TaskName.TENSORS) if task in layouts)


def _parts(output: str, axis: int, widths: dict[str, int]) -> tuple[Part, ...]:
    stops = accumulate(widths.values())
    spans = zip(widths.items(), stops, strict=True)
    return tuple(
        Part(name=name, output=output, axis=axis, start=stop - width, stop=stop)
        for (name, width), stop in spans
        if width
    )


def _are_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def _yolo(name: str, values: Array, size: tuple[int, ...], known_classes: int) -> Layout | None:
    for axis, objectness, anchors in ((1, 0, (1,)), (2, 1, (3, 4, 2))) if values.ndim == 3 else ():
        room, stride = values.shape[axis] - 4 - objectness, _coarsest_stride(values.shape[3 - axis], size, anchors)
        classes = min(known_classes or room, room)
        scores = values.take(range(4, 4 + objectness + classes), axis)
        if classes > 0 and stride and _are_probabilities(scores) and values.max() > 1:
            widths = {"boxes": 4, "objectness": objectness, "scores": classes, _EXTRAS: room - classes}
            return Layout(TaskName.DETECT, _parts(name, axis, widths), classes, stride)
    return None


def _end_to_end(name: str, values: Array) -> Layout | None:
    if values.ndim != 3 or values.shape[2] != 6 or not _are_probabilities(values[..., 4]):
        return None
    fits = not (values[..., 5] % 1).any() and (np.diff(values[..., 4]) <= 0).all() and values[..., :4].max() > 1
    return Layout(TaskName.DETECT, _parts(name, 2, {"boxes": 4, "scores": 1, "labels": 1}), None) if fits else None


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
