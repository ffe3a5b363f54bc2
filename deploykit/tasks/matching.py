"""Matches one model's detections with another's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deploykit.core.record import Array
from deploykit.tasks.boxes import box_iou
from deploykit.tasks.mean_ap import match
from deploykit.tasks.objects import FoundObjects

SAME_OBJECT_IOU = 0.5  # From this IoU, two boxes show one object, as in PASCAL VOC (Everingham et al. 2010).
# Set by judgement. Below this share of a detection's score, a box counts for less as its match, since some faint box
# lies close to almost anything.
_FAINT_SHARE = 0.5


class Counterparts(NamedTuple):
    """Says what the other model has in the place of each of one model's confident detections."""

    classes: Array
    scores: Array
    best_scores: Array  # The highest score among the other model's boxes on that object, or 0 if it has none.
    matched_scores: Array  # The score of the other model's closest box.
    matched_ious: Array  # The IoU with that box.

    @classmethod
    def joined(cls, pieces: Sequence["Counterparts"]) -> "Counterparts":
        return cls(*(np.concatenate(field) for field in zip(*pieces, strict=True)))


def same_class_iou(own: FoundObjects, other: FoundObjects) -> Array:
    """Returns the IoU of every pair of boxes, and 0 for a pair of different classes."""
    return np.asarray(box_iou(own.corners, other.corners) * (own.classes[:, None] == other.classes))


def counterparts(own: FoundObjects, other: FoundObjects) -> Counterparts:
    """Looks up each of one model's detections in an image among all of the other's."""
    # A detection that has no other match gets the empty box in the first column.
    iou = np.concatenate([np.zeros((len(own.scores), 1)), same_class_iou(own, other)], 1)
    other_scores = np.concatenate([[0], other.scores])
    strength = np.minimum(other_scores / _FAINT_SHARE / own.scores[:, None], 1)
    closest = (iou * strength).argmax(1)
    is_same_object = iou >= SAME_OBJECT_IOU
    return Counterparts(
        classes=own.classes.copy(),  # A view would keep the faint detections in memory too.
        scores=own.scores.copy(),
        best_scores=(is_same_object * other_scores).max(1),
        matched_scores=other_scores[closest],
        matched_ious=iou[np.arange(len(iou)), closest],
    )


def count_pairs(wanted: FoundObjects, got: FoundObjects) -> int:
    """Returns how many detections can be paired one to one, as showing the same object."""
    none = np.zeros(len(wanted.scores), bool)
    outcomes = match(same_class_iou(got, wanted), np.array([SAME_OBJECT_IOU]), is_ignored=none, is_crowd=none)
    return int(np.count_nonzero(outcomes))
