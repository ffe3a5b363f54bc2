"""Compares the details of two matched detections. A detail is a mask, a set of keypoints or an angle."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from deploykit.core.choices import TaskName
from deploykit.core.record import Array
from deploykit.tasks.boxes import box_iou
from deploykit.tasks.matching import SAME_OBJECT_IOU
from deploykit.tasks.measures import Mean, counts_of
from deploykit.tasks.predictions import Detections


def _mask_errors(wanted: Detections, wanted_index: int, got: Detections, got_index: int) -> Array:
    """Returns one less the masks' IoU, or no value at all if both masks are empty."""
    wanted_mask = wanted.mask(wanted_index)
    got_mask = got.mask(got_index)
    union = np.count_nonzero(wanted_mask | got_mask)
    if not union:
        return np.array([])
    return np.array([np.count_nonzero(wanted_mask ^ got_mask) / union])


def _keypoint_errors(wanted: Detections, wanted_index: int, got: Detections, got_index: int) -> Array:
    """Returns each keypoint's drift over the box's diagonal, or half its change in visibility if that is more."""
    assert wanted.keypoints is not None and got.keypoints is not None
    change = wanted.keypoints[wanted_index] - got.keypoints[got_index]
    box = wanted.boxes[wanted_index]
    diagonal = math.dist(box[:2], box[2:]) + 1  # The extra pixel keeps an empty box from dividing by zero.
    drift = np.linalg.norm(change[:, :2], axis=1) / diagonal
    visibility_change = np.abs(change[:, 2:]).sum(1)
    return np.asarray(np.maximum(drift, visibility_change / 2))


def _angle_errors(wanted: Detections, wanted_index: int, got: Detections, got_index: int) -> Array:
    """Returns the difference as a share of a right angle. Half a turn leaves a box as it was."""
    assert wanted.angles is not None and got.angles is not None
    difference = math.remainder(wanted.angles[wanted_index] - got.angles[got_index], math.pi)
    return np.array([abs(difference) / (math.pi / 2)])


class Mismatch(NamedTuple):
    """How far one matched detection's mask, angle, or each of its keypoints differs."""

    label: int  # The detection's class.
    errors: Array


class Detail(NamedTuple):
    """One kind of detail, with the id and the name of its measure."""

    id: str
    name: str
    errors: Callable[[Detections, int, Detections, int], Array]
    has_keypoints: bool = False

    def mismatches(self, wanted: Detections, got: Detections) -> list[Mismatch]:
        """Returns how far the detail differs, for each object that both sides find in one image."""
        iou = box_iou(wanted.boxes, got.boxes) * (wanted.classes[:, None] == got.classes)
        mismatches = []
        for index in np.flatnonzero(iou.max(1, initial=0) >= SAME_OBJECT_IOU).tolist():
            errors = self.errors(wanted, index, got, int(iou[index].argmax()))
            if errors.size:
                mismatches.append(Mismatch(int(wanted.classes[index]), errors))
        return mismatches

    def measures(self, mismatches: Sequence[Mismatch], class_name: Callable[[int], str]) -> list[Mean]:
        """Returns the mean mismatch, and that of each class and each keypoint, which the mean would hide."""
        if not mismatches:
            return [Mean(self.id, self.name, value=0, cases=0)]
        classes = np.array([mismatch.label for mismatch in mismatches])
        errors = np.array([mismatch.errors for mismatch in mismatches])
        measures = [Mean(self.id, self.name, float(errors.mean()), len(errors))]
        for class_index, count in counts_of(classes).items():
            class_errors = errors[classes == class_index].mean(0)
            for keypoint, error in enumerate(class_errors.tolist()):
                name = f"{self.name}, for {class_name(class_index)}"
                if self.has_keypoints:
                    name += f", keypoint {keypoint}"
                measures.append(Mean(f"worst_{self.id}", name, error, count, minor=True))
        return measures


DETAILS: dict[str, Detail] = {
    TaskName.SEGMENT: Detail("mask_mismatch", "mask mismatch (1 - IoU)", _mask_errors),
    TaskName.POSE: Detail(
        "keypoint_drift", "keypoint drift, of the box's diagonal", _keypoint_errors, has_keypoints=True
    ),
    TaskName.OBB: Detail("angle_mismatch", "angle mismatch, of a right angle", _angle_errors),
}
