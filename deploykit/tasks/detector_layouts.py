"""Recognizes the outputs of the detectors that are not YOLOs of Ultralytics' kind.

Their shapes show which output holds the boxes and which the scores. How those are written is read from their values
on one input. Where the values do not settle that, a message names the option that does.
"""

import math

import numpy as np

from deploykit.core.choices import Background, BoxFormat, Resize, TaskName
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Head, Part, Preprocessing
from deploykit.tasks.layouts import AmbiguousLayoutError, Layout, LayoutHints, parts_along
from deploykit.tasks.probabilities import are_probabilities, come_from_softmax
from deploykit.tasks.yolo_layouts import BOX_NUMBERS, LETTERBOXED, ROW_FIELDS, pyramid_strides

_FIELD_AXIS = 2  # Every output here is laid out as batch, candidates and fields.
_YOLOX_INPUT = Preprocessing(resize=Resize.PAD, std=(1 / 255,), bgr=True)
_SSD_IOU = 0.45  # This is the threshold for NMS in SSD (Liu et al. 2016).

# These are set by judgement.
_MOST_QUERIES = 1000  # DINO has 900. A head with more candidates is a dense one, and needs NMS.
_FEWEST_BOXES = 16  # Fewer boxes do not show how they are written.
_NEARLY_ALL = 0.98  # A rule about boxes holds if this share of them obeys it, since a weak one may be malformed.
_LARGE_MAJORITY = 0.9  # A rule about boxes is broken if a smaller share of them obeys it.
_LARGEST_FRACTION = 2  # If nearly all coordinates are below this, they are fractions of the input.
_FARTHEST_EDGE = 1.02  # A box counts as inside the image if it ends before this multiple of the image's side.
_FAINT = 0.1  # A typical cell shows background, so a score for an object stays far below this there.


def detector_layout(outputs: Tensors, hints: LayoutHints) -> Layout | None:
    """Returns the layout of a detector's outputs, or None if they are not one's."""
    first, *others = outputs.values()
    if any(values.ndim not in (2, 3) or values.shape[:2] != first.shape[:2] for values in outputs.values()):
        return None
    if others:
        return _separate_outputs({name: np.atleast_3d(values) for name, values in outputs.items()}, hints)
    (name,) = outputs
    if first.ndim != 3 or first.shape[2] <= BOX_NUMBERS:
        return None
    return _rows(name, first, hints) or _cells(name, first, hints) or _queries(name, first, hints)


def _rows(name: str, values: Array, hints: LayoutHints) -> Layout | None:
    """Recognizes rows of a box, a score and a class, in any order of rows."""
    if values.shape[2] != sum(ROW_FIELDS.values()):
        return None
    boxes, scores, classes = parts = parts_along(name, _FIELD_AXIS, ROW_FIELDS)
    outputs = {name: values}
    if not are_probabilities(scores.of(outputs)) or not _are_class_numbers(classes.of(outputs)):
        return None
    box_format = _box_format(boxes.of(outputs), hints)
    if box_format is None:
        return None
    head = Head(box_format=box_format, nms_iou=_nms_iou_for_rows(values, hints), reorders=True)
    preprocessing = Preprocessing() if box_format.is_normalized else LETTERBOXED  # Ultralytics' RT-DETR is stretched.
    return Layout(TaskName.DETECT, parts, None, head=head, preprocessing=preprocessing, is_certain=True)


def _cells(name: str, values: Array, hints: LayoutHints) -> Layout | None:
    """Recognizes one box for each cell of a feature pyramid, as YOLOX, YOLOv6 and a transposed YOLOv8 give."""
    strides = pyramid_strides(values.shape[1], hints.size, anchor_counts=(1,))
    boxes, scores = values[..., :BOX_NUMBERS], values[..., BOX_NUMBERS:]
    if len(strides) < 2 or not are_probabilities(scores):
        return None
    are_positions = _follow_their_cells(boxes, columns=math.ceil(hints.size[1] / strides[0]))
    box_format = _box_format(boxes, hints) if are_positions else hints.box_format or BoxFormat.GRID
    if box_format is None:
        return None
    has_objectness = _has_objectness(scores, hints, is_likely=box_format is BoxFormat.GRID)
    widths = {"boxes": BOX_NUMBERS, "objectness": int(has_objectness), "scores": scores.shape[2] - has_objectness}
    is_yolox = has_objectness and scores[..., 0].min() < 1  # YOLOv6 has an objectness too, which is always 1.
    is_like_yolov5 = has_objectness and box_format is BoxFormat.CXCYWH and not hints.box_format
    return Layout(
        TaskName.DETECT,
        parts_along(name, _FIELD_AXIS, widths),
        widths["scores"],
        stride=strides[-1],
        head=None if is_like_yolov5 else Head(box_format=box_format, strides=strides),
        preprocessing=_YOLOX_INPUT if is_yolox else LETTERBOXED,
        # Offsets are taken on trust only if some lie outside 0 to 1, and most cells score as background.
        is_certain=are_positions or (not are_probabilities(boxes) and bool(np.median(scores[..., 0]) < _FAINT)),
    )


def _follow_their_cells(boxes: Array, columns: int) -> bool:
    """Returns whether the boxes move across the image along the first row of cells, as offsets from a cell do not."""
    left_to_right = boxes[0, :columns, :2].max(1)
    return bool(left_to_right[-1] > 2 * abs(left_to_right[0]) and np.mean(np.diff(left_to_right) > 0) > 0.5)


def _has_objectness(scores: Array, hints: LayoutHints, *, is_likely: bool) -> bool:
    """Returns whether the first score is an objectness. Beside one, the class scores are high on the background too."""
    count: int = scores.shape[2]
    if count == 1 or hints.named_classes in (count, count - 1):
        return count > 1 and hints.named_classes == count - 1
    first, best_other = np.median(scores[..., 0]), np.median(scores[..., 1:].max(2))
    if is_likely or scores[..., 0].min() == 1 or (best_other > _FAINT and first < _FAINT**2):
        return True
    if max(first, best_other) < _FAINT**2:
        return False
    raise AmbiguousLayoutError(
        f"The model may be a detector with {count} classes, or with an objectness and {count - 1}.",
        "Name its classes with --names.",
    )


def _queries(name: str, values: Array, hints: LayoutHints) -> Layout | None:
    """Recognizes a box and then its class scores, as earlier releases of Ultralytics' RT-DETR give."""
    boxes, scores = parts = parts_along(
        name, _FIELD_AXIS, {"boxes": BOX_NUMBERS, "scores": values.shape[2] - BOX_NUMBERS}
    )
    # Many heads have this shape, so it is read as a detector's only for a transformer, or if the user says so.
    if not _has_queries(values, hints) and hints.likely != TaskName.DETECT:
        return None
    outputs = {name: values}
    if not are_probabilities(scores.of(outputs)):
        return None
    layout = _with_class_scores(parts, boxes.of(outputs), scores.of(outputs), hints)
    is_stretched = layout and layout.head and layout.head.box_format.is_normalized and _has_queries(values, hints)
    return layout._replace(preprocessing=Preprocessing()) if layout and is_stretched else layout


def _separate_outputs(outputs: Tensors, hints: LayoutHints) -> Layout | None:
    """Recognizes boxes beside class scores, as SSD and DETR give, or beside one score and one class each."""
    # Where the scores are four wide as well, it is the values or the name that tell which output holds the boxes.
    four_wide = [name for name, values in outputs.items() if values.shape[2] == BOX_NUMBERS]
    if not four_wide:
        return None
    boxes = max(four_wide, key=lambda name: ("box" in name.lower(), _resemblance_to_boxes(outputs[name])))
    others = {name: values for name, values in outputs.items() if name != boxes}
    box_part = Part(name="boxes", output=boxes)
    if len(others) == 1:
        ((name, scores),) = others.items()
        if scores.dtype.kind != "f":
            return None
        score_part = Part(name="scores" if are_probabilities(scores) else "logits", output=name)
        return _with_class_scores((box_part, score_part), outputs[boxes], scores, hints)

    if len(others) != 2 or any(values.shape[2] != 1 for values in others.values()):
        return None
    scores_name, classes_name = sorted(
        others, key=lambda name: (_are_class_numbers(others[name]), name in hints.decisions)
    )
    if not are_probabilities(others[scores_name]) or not _are_class_numbers(others[classes_name]):
        return None
    box_format = _box_format(outputs[boxes], hints)
    if box_format is None:
        return None
    parts = (box_part, Part(name="scores", output=scores_name), Part(name="labels", output=classes_name))
    head = Head(box_format=box_format, nms_iou=_nms_iou_for_rows(outputs[boxes], hints), reorders=True)
    return Layout(TaskName.DETECT, parts, None, head=head, is_certain=True)


def _with_class_scores(parts: tuple[Part, ...], boxes: Array, scores: Array, hints: LayoutHints) -> Layout | None:
    box_format = _box_format(boxes, hints)
    if box_format is None:
        return None
    background = hints.background or _background(scores)
    head = Head(
        box_format=box_format,
        background=background,
        nms_iou=None if _has_queries(boxes, hints) else _SSD_IOU,
        reorders=hints.has_top_k_or_nms,
    )
    classes = scores.shape[2] - (background is not Background.NONE)
    return Layout(TaskName.DETECT, parts, classes, head=head, is_certain=True) if classes else None


def _has_queries(values: Array, hints: LayoutHints) -> bool:
    """Returns whether the candidates come from a transformer's decoder, which is trained to give no duplicates."""
    return hints.has_attention and values.shape[1] <= _MOST_QUERIES


def _nms_iou_for_rows(values: Array, hints: LayoutHints) -> float | None:
    """Rows that the graph has neither picked nor made from queries come from a dense head, and hold duplicates."""
    is_picked = hints.has_top_k_or_nms and values.shape[1] <= _MOST_QUERIES
    return None if is_picked or _has_queries(values, hints) else _SSD_IOU


def _are_class_numbers(values: Array) -> bool:
    return bool(values.min() >= -1 and not (values % 1).any())  # Rows that only fill up the output may have -1.


def _resemblance_to_boxes(values: Array) -> float:
    """Boxes are spread over the image, while the scores of the background are all alike, or add up to 1."""
    if come_from_softmax(values, -1) or np.mean(values < 0) > 1 - _LARGE_MAJORITY:
        return 0
    return float(np.median(np.abs(values - np.median(values, 1, keepdims=True))))


def _box_format(boxes: Array, hints: LayoutHints) -> BoxFormat | None:
    """Returns how these boxes are written, or None if they are none, as offsets from unknown anchors are not."""
    if hints.box_format:
        return None if hints.box_format is BoxFormat.GRID else hints.box_format
    boxes = boxes[boxes.any(2)]  # Rows of zeros only fill up the output.
    first_pair, second_pair = boxes[:, :2], boxes[:, 2:]
    if len(boxes) and np.mean((second_pair >= 0).all(1)) < _NEARLY_ALL:
        return None
    suffix = "n" if len(boxes) and np.quantile(boxes, _NEARLY_ALL) < _LARGEST_FRACTION else ""
    if len(boxes) >= _FEWEST_BOXES:
        share_in_order = np.mean((second_pair >= first_pair).all(1))
        if share_in_order >= _NEARLY_ALL:
            return BoxFormat("xyxy" + suffix)
        # A centre and a whole size often add up to more than the image, and a corner and a size hardly ever do.
        image = (1, 1) if suffix else hints.size[::-1]
        share_inside = np.mean((first_pair + second_pair <= np.multiply(_FARTHEST_EDGE, image)).all(1))
        if share_in_order < _LARGE_MAJORITY and share_inside < _NEARLY_ALL:
            return BoxFormat("cxcywh" + suffix)
    raise AmbiguousLayoutError(
        "The model may be a detector, but its outputs do not show how its boxes are written.",
        f"Say how with --box-format: {', '.join(each for each in BoxFormat if each is not BoxFormat.GRID)}.",
    )


def _background(scores: Array) -> Background:
    """Returns which class stands for no object. Most candidates show none, so it leads on most of them."""
    is_softmax = scores.shape[2] > 1 and come_from_softmax(scores, -1)
    if not is_softmax and (are_probabilities(scores) or scores.shape[2] == 1):
        return Background.NONE
    if not is_softmax and np.mean(scores.max(2) < 0) > 0.5:
        return Background.NONE  # These logits are for sigmoids, which say "no" to every class.
    leaders = scores.argmax(2)
    if np.mean(leaders == 0) > 0.5:
        return Background.FIRST
    if np.mean(leaders == scores.shape[2] - 1) > 0.5:
        return Background.LAST
    raise AmbiguousLayoutError(
        "The model may be a detector, but its outputs do not show which class stands for no object.",
        f"Say which with --background: {', '.join(Background)}.",
    )
