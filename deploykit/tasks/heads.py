"""Turns what a detector's head gives into boxes in pixels and scores that are probabilities.

Each conversion is written in two forms, side by side: for numpy, and for the PyTorch tensors of distillation.
"""

import math
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from deploykit.core.choices import Background, BoxFormat
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Head
from deploykit.data.objects import Size
from deploykit.tasks.probabilities import sigmoid, softmax

if TYPE_CHECKING:
    from torch import Tensor

# Each matrix takes a box's four numbers to its centre's x and y, its width and its height.
_TO_CENTRE_AND_SIZE: dict[str, list[list[float]]] = {
    "cxcywh": [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]],
    "xyxy": [[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]],
    "yxyx": [[0, 0.5, 0, -1], [0.5, 0, -1, 0], [0, 0.5, 0, 1], [0.5, 0, 1, 0]],
    "xywh": [[1, 0, 0, 0], [0, 1, 0, 0], [0.5, 0, 1, 0], [0, 0.5, 0, 1]],
}
_OBJECT_CLASSES = {Background.NONE: slice(None), Background.FIRST: slice(1, None), Background.LAST: slice(-1)}
_LARGEST_LOG_SIZE = 10  # A box of e¹⁰ cells is larger than any image, and one much larger would overflow.


def in_common_form(fields: Tensors, head: Head, size: Size) -> Tensors:
    """Returns the fields with boxes as centres and sizes in pixels, and a probability for each class of objects."""
    fields = fields | {"boxes": _boxes(fields["boxes"], head, size)}
    if "logits" in fields:
        logits = fields.pop("logits")
        fields["scores"] = sigmoid(logits) if head.background is Background.NONE else softmax(logits, -1)
    fields["scores"] = fields["scores"][..., _OBJECT_CLASSES[head.background]]
    return fields


def tensors_in_common_form(fields: dict[str, "Tensor"], head: Head, size: Size) -> dict[str, "Tensor"]:
    """Does what `in_common_form` does, to tensors that have gradients."""
    fields = fields | {"boxes": _box_tensors(fields["boxes"], head, size)}
    if "logits" in fields:
        logits = fields.pop("logits")
        fields["scores"] = logits.sigmoid() if head.background is Background.NONE else logits.softmax(-1)
    fields["scores"] = fields["scores"][..., _OBJECT_CLASSES[head.background]]
    return fields


def _boxes(values: Array, head: Head, size: Size) -> Array:
    if head.box_format is BoxFormat.CXCYWH:
        return values
    if head.box_format is not BoxFormat.GRID:
        return np.asarray(values @ _matrix(head.box_format, size))
    offsets, strides = _grid(head.strides, size)
    if len(offsets) != values.shape[-2]:
        return values  # It is a probe of another size, whose boxes are only compared and never used.
    in_cells = np.concatenate([values[..., :2], np.exp(values[..., 2:].clip(None, _LARGEST_LOG_SIZE))], -1)
    return np.asarray((in_cells + offsets) * strides)


def _box_tensors(values: "Tensor", head: Head, size: Size) -> "Tensor":
    if head.box_format is not BoxFormat.GRID:
        return values @ values.new_tensor(_matrix(head.box_format, size))
    offsets, strides = map(values.new_tensor, _grid(head.strides, size))
    in_cells = values.clone()
    in_cells[..., 2:] = values[..., 2:].clamp(max=_LARGEST_LOG_SIZE).exp()
    return (in_cells + offsets) * strides


@cache
def _matrix(box_format: BoxFormat, size: Size) -> Array:
    height, width = size if box_format.is_normalized else (1, 1)
    order = box_format.removesuffix("n")
    return np.asarray(np.multiply(_TO_CENTRE_AND_SIZE[order], (width, height, width, height)), np.float32)


@cache
def _grid(strides: tuple[int, ...], size: Size) -> tuple[Array, Array]:
    """Returns, for each cell of a feature pyramid, what its position adds to a box, and its stride."""
    height, width = size
    cells = [
        (x, y, 0, 0, stride)
        for stride in strides
        for y in range(math.ceil(height / stride))
        for x in range(math.ceil(width / stride))
    ]
    table = np.array(cells, np.float32)
    return table[:, :4], table[:, 4:]
