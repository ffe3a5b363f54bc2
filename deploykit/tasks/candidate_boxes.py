"""Selects among the candidate boxes that a detector's head gives before NMS. The predictor does so for every frame.

They are held as fields: an array for each part of the output, by the part's name, with a row for each candidate box.
`boxes` and `scores` are always there, as centres and sizes in pixels and as probabilities.
`objectness`, `labels`, `angles`, `keypoints` and `masks` depend on the head.
"""

import numpy as np

from deploykit.core.record import Array, Tensors

LOWEST_SCORE = 0.001  # This is `conf` in Ultralytics' validator.
MOST_DETECTIONS = 300  # This is `max_det` in Ultralytics' validator.
# Set by judgement. It bounds the time of NMS, and is ten times the number of detections that are kept after it.
_MOST_BOXES_INTO_NMS = 3000


def scores_of(fields: Tensors) -> Array:
    """Returns each box's final score for each class. YOLOv5's is the product with the box's objectness."""
    if "objectness" in fields:
        return np.asarray(fields["scores"] * fields["objectness"])
    return fields["scores"]


def angles_of(fields: Tensors) -> Array | None:
    return fields["angles"][:, 0] if "angles" in fields else None


def take(fields: Tensors, indices: Array) -> Tensors:
    return {name: values[indices] for name, values in fields.items()}


def scoring_above(fields: Tensors, lowest: float, *, every_class: bool) -> Tensors:
    """Returns one image's boxes that score above `lowest`, best first, each with one score and one label.

    With `every_class`, a box is listed for each class that scores enough, as mAP needs. Otherwise only its best counts.
    """
    # Most boxes are background, and an upper bound on their scores rules them out cheaply.
    upper_bounds = fields["objectness"][:, 0] if "objectness" in fields else np.maximum.reduce(fields["scores"], 1)
    (indices,) = (upper_bounds > lowest).nonzero()
    class_scores = fields["scores"][indices]
    if "objectness" in fields:
        class_scores *= fields["objectness"][indices]

    if every_class:
        positions, classes = (class_scores > lowest).nonzero()
        indices, scores = indices[positions], class_scores[positions, classes]
    else:
        classes, scores = class_scores.argmax(1), np.maximum.reduce(class_scores, 1)
    count = min(len(scores[scores > lowest]), _MOST_BOXES_INTO_NMS)
    best_first = (-scores).argsort(kind="stable")[:count]

    indices = indices[best_first]
    selected = {name: values[indices] for name, values in fields.items() if name != "scores"}
    selected["scores"] = scores[best_first]
    if "labels" in selected:  # An end-to-end head has chosen each box's class already.
        selected["labels"] = selected["labels"][:, 0].astype(int)
    else:
        selected["labels"] = classes[best_first]
    return selected
