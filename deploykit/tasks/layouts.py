"""Works out what a model's outputs mean, from their shapes and values."""

import math
from collections.abc import Collection
from itertools import accumulate, combinations
from typing import NamedTuple

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.options import TaskName
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Part

_STRIDES = (4, 8, 16, 32, 64, 128)
ROW_FIELDS = {"boxes": 4, "scores": 1, "labels": 1}  # How each row of an end-to-end head starts.


class Layout(NamedTuple):
    task: TaskName
    parts: tuple[Part, ...]
    classes: int | None = 0  # None where the outputs do not show their number.
    stride: int = 1
    keypoints: tuple[int, int] | None = None


class Clues(NamedTuple):
    """What is known apart from the outputs."""

    size: tuple[int, ...]  # Empty if the input is no image.
    classes: int
    keypoints: tuple[int, int] | None
    likely: TaskName | None
    sigmoids: Collection[str] = ()  # The outputs that come out of a Sigmoid.
    decisions: Collection[str] = ()  # Those that come out of an argmax or a comparison.


def find_layout(outputs: Tensors, clues: Clues, wanted: TaskName | None) -> Layout:
    """A YOLO layout identifies itself. A bare vector needs `wanted` (the user's word) or a clue."""
    (name, values), *others = outputs.items()
    whole = tuple(_whole(each, outputs[each], clues) for each in outputs)
    layouts = {TaskName.TENSORS: Layout(TaskName.TENSORS, whole)}
    if clues.size and (yolo := _detector(outputs, clues._replace(likely=wanted or clues.likely))):
        layouts |= {TaskName.TENSORS: yolo._replace(task=TaskName.TENSORS), yolo.task: yolo}
        wanted = wanted or yolo.task
    elif clues.size and not others:
        layouts |= {
            layout.task: layout for layout in (_classes(name, values, clues), _landmarks(name, values)) if layout
        }
    if wanted and wanted not in layouts:
        shapes = ", ".join(str(list(values.shape)) for values in outputs.values())
        raise DeploykitError(
            f"--task {wanted} does not fit a model whose outputs are {shapes}.", f"Choose one of: {', '.join(layouts)}."
        )
    return next(layouts[task] for task in (wanted, clues.likely, TaskName.TENSORS) if task in layouts)


def _whole(output: str, values: Array, clues: Clues) -> Part:
    whole_numbers = values.dtype.kind != "f" or bool((values == values.round()).all())
    return Part(name=output, output=output, discrete=output in clues.decisions and whole_numbers)


def parts_along(output: str, axis: int, widths: dict[str, int]) -> tuple[Part, ...]:
    stops = accumulate(widths.values())
    spans = zip(widths.items(), stops, strict=True)
    return tuple(
        Part(name=name, output=output, axis=axis, start=stop - width, stop=stop)
        for (name, width), stop in spans
        if width
    )


def _are_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def _detector(outputs: Tensors, clues: Clues) -> Layout | None:
    (name, values), *others = outputs.items()
    prototypes = others[0][1].shape[1] if len(others) == 1 and others[0][1].ndim == 4 else 0
    expected = prototypes or math.prod(clues.keypoints or (0,)) or int(clues.likely is TaskName.OBB)
    if (head := _dense_head(values, clues, expected) or _end_to_end_head(values)) is None:
        return None
    axis, widths, classes, stride = head
    extra, keypoints = values.shape[axis] - sum(widths.values()), None
    rest = tuple(_whole(*other, clues) for other in others)
    if extra and extra == prototypes:
        task, detail, rest = TaskName.SEGMENT, "masks", (Part(name="prototypes", output=others[0][0]),)
    elif extra > 1 and not others and (clues.keypoints or clues.likely is TaskName.POSE):
        keypoints = clues.keypoints or ((extra // 2, 2) if extra % 3 else (extra // 3, 3))
        task, detail = TaskName.POSE, "keypoints"
    elif extra == 1 and not others:
        task, detail = TaskName.OBB, "angles"
    else:  # Fields of unknown meaning are not decoded, but are still held to their own range.
        task, detail = TaskName.TENSORS if extra or others else TaskName.DETECT, "other fields"
    if keypoints and math.prod(keypoints) != extra:
        task, keypoints = TaskName.TENSORS, None
    return Layout(task, (*parts_along(name, axis, widths | {detail: extra}), *rest), classes, stride, keypoints)


class _Head(NamedTuple):
    axis: int  # Along which a candidate's fields lie.
    widths: dict[str, int]
    classes: int | None
    stride: int = 1


def _dense_head(values: Array, clues: Clues, extra: int) -> _Head | None:
    for axis, objectness, anchors in ((1, 0, (1,)), (2, 1, (3, 4, 2))) if values.ndim == 3 else ():
        room = values.shape[axis] - 4 - objectness
        classes = min(clues.classes or room - extra, room)
        scores = values.take(range(4, 4 + objectness + classes), axis)
        stride = _coarsest_stride(values.shape[3 - axis], clues.size, anchors)
        if classes > 0 and stride and _are_probabilities(scores) and values.max() > 1:
            return _Head(axis, {"boxes": 4, "objectness": objectness, "scores": classes}, classes, stride)
    return None


def _end_to_end_head(values: Array) -> _Head | None:
    if values.ndim != 3 or values.shape[2] < 6 or not _are_probabilities(values[..., 4]):
        return None
    fits = not (values[..., 5] % 1).any() and (np.diff(values[..., 4]) <= 0).all() and values[..., :4].max() > 1
    return _Head(2, ROW_FIELDS, None) if fits else None


def _coarsest_stride(candidates: int, size: tuple[int, ...], anchors: tuple[int, ...]) -> int | None:
    """Of the feature pyramid that has this many candidates. An end-to-end head's fixed 300 rows match none."""
    for first, last in combinations(range(len(_STRIDES) + 1), 2):
        cells = sum(-(-size[0] // stride) * -(-size[1] // stride) for stride in _STRIDES[first:last])
        if any(cells * count == candidates and (count == 1 or last - first > 1) for count in anchors):
            return _STRIDES[last - 1]
    return None


def _classes(name: str, values: Array, clues: Clues) -> Layout | None:
    if values.ndim < 2 or values[0].size != values.shape[1] or values.shape[1] < 2:
        return None
    normalised = name in clues.sigmoids or (values.min() >= 0 and np.allclose(values.sum(1), 1, atol=1e-3))
    return Layout(
        TaskName.CLASSIFY, (Part(name="probabilities" if normalised else "logits", output=name),), values.shape[1]
    )


def _landmarks(name: str, values: Array) -> Layout | None:
    pairs = (values.ndim == 2 and values.shape[1] % 2 == 0) or (values.ndim == 3 and values.shape[2] == 2)
    return Layout(TaskName.LANDMARKS, (Part(name="landmarks", output=name),)) if pairs else None
