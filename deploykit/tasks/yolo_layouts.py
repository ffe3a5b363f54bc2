"""Recognizes the outputs of a YOLO detector from their shapes and values."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from deploykit.core.choices import BoxFormat, Resize, TaskName
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Head, Part, Preprocessing
from deploykit.tasks.layouts import Layout, LayoutHints, parts_along, whole_part
from deploykit.tasks.probabilities import are_probabilities

BOX_NUMBERS = 4
_PYRAMID_STRIDES = (4, 8, 16, 32, 64, 128)  # These are the levels P2 to P7.
ROW_FIELDS = {"boxes": BOX_NUMBERS, "scores": 1, "labels": 1}  # Each row of an end-to-end head starts with these.
LETTERBOXED = Preprocessing(resize=Resize.LETTERBOX)


class _DenseForm(NamedTuple):
    """One way in which a dense head arranges its candidate boxes."""

    field_axis: int
    box_axis: int
    objectness: int  # This is 1 if an objectness score follows each box, and otherwise 0.
    anchor_counts: tuple[int, ...]  # These are the numbers of boxes that one cell may have.


_DENSE_FORMS = (
    _DenseForm(field_axis=1, box_axis=2, objectness=0, anchor_counts=(1,)),  # YOLOv8 onwards
    _DenseForm(field_axis=2, box_axis=1, objectness=1, anchor_counts=(3, 4, 2)),  # YOLOv5
)


class _Fields(NamedTuple):
    field_axis: int  # The fields of one candidate box lie along this axis.
    widths: dict[str, int]  # The size of each field, up to any detail.
    classes: int | None
    stride: int = 1


def yolo_layout(outputs: Tensors, hints: LayoutHints) -> Layout | None:
    """Returns the layout of a detector's outputs, or None if the first output is no YOLO head."""
    name, *other_names = outputs
    values = outputs[name]
    may_be_prototypes = len(other_names) == 1 and outputs[other_names[0]].ndim == 4
    prototype_count = outputs[other_names[0]].shape[1] if may_be_prototypes else 0
    head = _dense_head(values, hints, _expected_detail_width(hints, prototype_count)) or _end_to_end_head(values)
    if head is None or hints.box_format is BoxFormat.GRID:
        return None

    # Whatever follows the box and its scores is a detail: mask coefficients, keypoints or an angle.
    detail_width = values.shape[head.field_axis] - sum(head.widths.values())
    other_parts = tuple(whole_part(other, outputs[other], hints) for other in other_names)
    keypoints = None
    if detail_width and detail_width == prototype_count:
        task = TaskName.SEGMENT
        detail = "masks"
        other_parts = (Part(name="prototypes", output=other_names[0]),)
    elif detail_width > 1 and not other_names and (hints.keypoints or hints.likely == TaskName.POSE):
        keypoints = _keypoint_shape(detail_width, hints)
        task = TaskName.POSE if keypoints else TaskName.TENSORS
        detail = "keypoints"
    elif detail_width == 1 and not other_names:
        task = TaskName.OBB
        detail = "angles"
    else:  # Fields of unknown meaning are not decoded, but are still held to their own range.
        task = TaskName.TENSORS if detail_width or other_names else TaskName.DETECT
        detail = "other fields"
    head_parts = parts_along(name, head.field_axis, head.widths | {detail: detail_width})
    return Layout(
        task,
        (*head_parts, *other_parts),
        head.classes,
        head.stride,
        keypoints,
        is_certain=True,
        head=_as_the_user_says(hints, is_end_to_end=head.classes is None),
        preprocessing=None if task == TaskName.TENSORS else LETTERBOXED,
    )


def _as_the_user_says(hints: LayoutHints, *, is_end_to_end: bool) -> Head | None:
    if not hints.box_format:
        return None
    if is_end_to_end:
        return Head(box_format=hints.box_format, nms_iou=None, reorders=True)
    return Head(box_format=hints.box_format)


def _expected_detail_width(hints: LayoutHints, prototype_count: int) -> int:
    """Returns how many numbers should follow the class scores. The head's shape alone does not show where those end."""
    if prototype_count:
        return prototype_count
    if hints.keypoints:
        return math.prod(hints.keypoints)
    return 1 if hints.likely == TaskName.OBB else 0


def _keypoint_shape(width: int, hints: LayoutHints) -> tuple[int, int] | None:
    """Returns the number of keypoints and the numbers in each, or None if no such shape fills `width`."""
    numbers_in_each = 2 if width % 3 else 3
    shape = hints.keypoints or (width // numbers_in_each, numbers_in_each)
    return shape if math.prod(shape) == width else None


def _dense_head(values: Array, hints: LayoutHints, detail_width: int) -> _Fields | None:
    if values.ndim != 3:
        return None
    for form in _DENSE_FORMS:
        scores_start = BOX_NUMBERS + form.objectness
        room = values.shape[form.field_axis] - scores_start
        classes = min(hints.classes or room - detail_width, room)
        objectness_and_scores = values.take(range(BOX_NUMBERS, scores_start + classes), form.field_axis)
        strides = pyramid_strides(values.shape[form.box_axis], hints.size, form.anchor_counts)
        if form.objectness and _is_anchor_free(values.shape[form.box_axis], hints.size):
            continue
        has_boxes = _are_in_pixels(values) or hints.box_format
        if classes > 0 and strides and has_boxes and are_probabilities(objectness_and_scores):
            widths = {"boxes": BOX_NUMBERS, "objectness": form.objectness, "scores": classes}
            return _Fields(form.field_axis, widths, classes, strides[-1])
    return None


def _is_anchor_free(box_count: int, size: tuple[int, ...]) -> bool:
    """One box for each cell from stride 8, as YOLOX has, is just as many as four anchors from stride 16."""
    strides = pyramid_strides(box_count, size, anchor_counts=(1,))
    return len(strides) > 1 and strides[0] >= 8


def _end_to_end_head(values: Array) -> _Fields | None:
    if values.ndim != 3 or values.shape[2] < sum(ROW_FIELDS.values()):
        return None
    boxes, scores, classes = values[..., :BOX_NUMBERS], values[..., BOX_NUMBERS], values[..., BOX_NUMBERS + 1]
    has_whole_classes = not (classes % 1).any()
    is_best_first = (np.diff(scores) <= 0).all()
    # A normalized box may reach a little beyond 1, but not so far.
    if are_probabilities(scores) and has_whole_classes and is_best_first and boxes.max() > 2:
        return _Fields(field_axis=2, widths=ROW_FIELDS, classes=None)
    return None


def _are_in_pixels(values: Array) -> bool:
    return bool(values.max() > 1)


def pyramid_strides(box_count: int, size: tuple[int, ...], anchor_counts: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the strides of a feature pyramid that gives this many boxes at this input size, if one does.

    An end-to-end head's fixed 300 rows match none.
    """
    height, width = size[:2]
    for start, stop in combinations(range(len(_PYRAMID_STRIDES) + 1), 2):
        strides = _PYRAMID_STRIDES[start:stop]
        cells = sum(math.ceil(height / stride) * math.ceil(width / stride) for stride in strides)
        for anchors in anchor_counts:
            # One level with several anchors would match by chance, as 3 x 10 x 10 matches 300 rows.
            if cells * anchors == box_count and (anchors == 1 or len(strides) > 1):
                return strides
    return ()
