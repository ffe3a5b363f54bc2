"""Object detection, in the layouts of YOLOv5 and of YOLOv8 onwards, with any masks, keypoints or angles."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from deploykit.core.choices import TaskName
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.data.batches import LabelReader
from deploykit.data.dataset import Dataset
from deploykit.data.preprocess import Rectangle
from deploykit.data.yolo_labels import label_file, read_boxes
from deploykit.tasks import matching
from deploykit.tasks.base import TINY, Scorer, Task
from deploykit.tasks.boxes import box_iou, four_corners, non_maximum_suppression, to_centre_and_size, to_corners
from deploykit.tasks.candidate_boxes import angles_of, scores_of, scoring_above, take
from deploykit.tasks.class_names import require_same_classes
from deploykit.tasks.details import DETAILS
from deploykit.tasks.layouts import Layout, LayoutHints
from deploykit.tasks.losses import TorchOutputs, part_of, probability_errors, relative_errors
from deploykit.tasks.masks import assemble_masks
from deploykit.tasks.mean_ap import MeanAp
from deploykit.tasks.measures import DetectionChanges, FieldErrors, Mean, Measure, Mismatch, Share, counts_of
from deploykit.tasks.options import DEFAULT_IOU
from deploykit.tasks.predictions import Detections, View
from deploykit.tasks.rows import LABEL_BOX, LABEL_CLASS, as_detections
from deploykit.tasks.yolo_layouts import yolo_layout

if TYPE_CHECKING:
    from torch import Tensor

LOWEST_SCORE = 0.001  # This is `conf` in Ultralytics' validator.
MOST_DETECTIONS = 300  # This is `max_det` in Ultralytics' validator.

# The rest are set by judgement.
# Details are compared for this many of an image's best detections, since each pair of masks takes time.
_MOST_DETAILS_COMPARED = 20
# A detection is clearly lost or gained if the other side scores its object below this share of `conf`.
# Any rounding at all tips a few that sit right on the threshold.
_NEAR_THRESHOLD = 0.8
# A score counts towards the field errors above this share of its class's greatest weight. The background is left out
# that way, since it outnumbers all else.
_BACKGROUND_WEIGHT = 0.25
_SMALLEST_SCORE = 1e-6  # Below this, a runtime's Sigmoid has no digits left.
# In distillation, a box that is off by a sixth of its size counts as much as a score that is off by about a half.
_GEOMETRY_WEIGHT = 6
_SMALLEST_BOX = 8  # In pixels. A smaller box counts as this large, or its errors would swamp all the others.


class Detection(Task):
    """A detector with a dense head, which gives a candidate box for each cell of a feature pyramid and needs NMS."""

    task_names = (TaskName.DETECT, TaskName.SEGMENT, TaskName.POSE, TaskName.OBB)
    finds_objects = True
    metric = "mAP50-95"
    protocol = (
        f"upright boxes, scores from {LOWEST_SCORE}, NMS by class at IoU {DEFAULT_IOU}, "
        f"{MOST_DETECTIONS} boxes, one input size"
    )
    score_parts = ("objectness", "scores")

    @classmethod
    def layout_of(cls, outputs: Tensors, hints: LayoutHints) -> Layout | None:
        return yolo_layout(outputs, hints) if hints.size else None

    # Decoding

    def _fields(self, outputs: Tensors, row: int | slice = slice(None)) -> Tensors:
        """Returns the fields of the candidate boxes, for one image or for the batch. Boxes are centres and sizes."""
        # A part with no axis is a whole output, such as the prototypes, and does not belong to any one box.
        parts = (part for part in self.signature.parts if part.axis)
        return {part.name: part.of(outputs).swapaxes(part.axis, 2)[row] for part in parts}

    def _after_nms(self, fields: Tensors, iou: float, angles: Array | None) -> Tensors:
        kept = non_maximum_suppression(fields["boxes"], fields["scores"], fields["labels"], iou, angles)
        return take(fields, kept[:MOST_DETECTIONS])

    def decode(self, outputs: Tensors, row: int) -> Array:
        """Returns the rows of detections that `rows.py` describes, down to the faint ones that mAP needs."""
        lowest = min(LOWEST_SCORE, self.conf / 2)
        fields = scoring_above(self._fields(outputs, row), lowest, every_class=True)
        # Oriented boxes are judged by the upright ones around them, and their angles by `mismatches`.
        corners = to_corners(fields["boxes"], angles_of(fields))
        upright = fields | {"corners": corners, "boxes": to_centre_and_size(corners)}
        kept = self._after_nms(upright, DEFAULT_IOU, angles=None)
        return as_detections(kept["corners"], kept["scores"], kept["labels"])

    def prediction(self, outputs: Tensors, row: int, view: View) -> Detections:
        signature = self.signature
        fields = scoring_above(self._fields(outputs, row), self.conf, every_class=False)
        kept = self._after_nms(fields, self.iou, angles_of(fields))
        angles = angles_of(kept)

        corner_points = view.to_image(to_corners(kept["boxes"], angles).reshape(-1, 2, 2))
        image_corner = np.array(view.size[::-1], np.float32)
        corners = np.minimum(np.maximum(corner_points, 0), image_corner).reshape(-1, 4)
        detections = Detections(corners, kept["scores"], kept["labels"], signature.names, view.size)

        if angles is not None:
            return replace(detections, angles=angles, corners=view.to_image(four_corners(kept["boxes"], angles)))
        if signature.keypoints:
            keypoints = kept["keypoints"].reshape(-1, *signature.keypoints)
            positions = view.to_image(keypoints[..., :2])
            visibilities = keypoints[..., 2:]
            return replace(detections, keypoints=np.concatenate([positions, visibilities], 2))
        if part := signature.part("prototypes"):
            masks = assemble_masks(corners, kept["masks"], part.of(outputs)[row], signature.inputs[0].size, view)
            return replace(detections, masks=masks)
        return detections

    def detects_anything(self, outputs: Tensors) -> bool:
        return bool(scores_of(self._fields(outputs)).max() >= self.conf)

    def classes_found(self, outputs: Tensors) -> set[int]:
        fields = self._fields(outputs)
        is_confident = scores_of(fields) >= self.conf
        if "labels" in fields:
            return set(fields["labels"][is_confident].astype(int).tolist())
        return set(np.flatnonzero(is_confident.any((0, 1))).tolist())

    # Labels and the metric

    def label_reader(self, dataset: Dataset) -> LabelReader | None:
        if not dataset.has_boxes:
            return None
        require_same_classes(dataset, self.signature)
        return self._read_labels

    def _read_labels(self, file: str, placement: Rectangle) -> Array:
        """Returns an image's labels as the rows that `rows.py` describes."""
        labels = read_boxes(file, then_keypoints=self.signature.keypoints is not None)
        classes = labels[:, LABEL_CLASS]
        class_count = len(self.signature.names)
        if class_count and (classes >= class_count).any():
            raise DeploykitError(
                f"{label_file(file)} has class {classes.max():.0f}, but the model has {class_count}.",
                "Number the classes from 0, and use the dataset that the model was trained on.",
            )
        scale = np.tile((placement.width, placement.height), 2)
        offset = np.tile((placement.left, placement.top), 2)
        labels[:, LABEL_BOX] = labels[:, LABEL_BOX] * scale + offset
        return labels

    def class_counts(self, labels: Sequence[Array]) -> Counter[int]:
        return counts_of(np.concatenate(labels)[:, LABEL_CLASS])

    def scorer(self, decoded: Sequence[Array], labels: Sequence[Array]) -> Scorer:
        return MeanAp(decoded, labels)

    def class_scores(self, decoded: Sequence[Array], labels: Sequence[Array]) -> dict[int, float]:
        return MeanAp(decoded, labels).by_class(np.ones(len(labels)))

    # Comparing two models' detections

    def agreement(self, reference: Sequence[Array], candidate: Sequence[Array]) -> list[Measure]:
        forward = matching.counterparts(reference, candidate, self.conf)
        backward = matching.counterparts(candidate, reference, self.conf)
        both = matching.Counterparts.joined([forward, backward])
        cases = len(both.classes)
        if not cases:
            return []
        # Asking both ways cancels the luck of the detections that only just pass the threshold.
        forward_rise = (forward.matched_scores - forward.scores).sum()
        backward_rise = (backward.matched_scores - backward.scores).sum()
        score_shift = abs(forward_rise - backward_rise) / both.scores.sum()
        is_missed = both.best_scores < self.conf * _NEAR_THRESHOLD
        return [
            Mean("score_shift", "shift in scores", float(score_shift), cases),
            Mean(
                "box_mismatch",
                "box mismatch (1 - IoU)",
                float(1 - both.matched_ious.mean()),
                cases,
                shows_in_score=True,
            ),
            Share(
                "clearly_lost",
                "the share of detections that are clearly lost or gained",
                events=counts_of(both.classes[is_missed]),
                cases=counts_of(both.classes),
                minor=True,
            ),
        ]

    def detection_changes(self, reference: Sequence[Array], candidate: Sequence[Array]) -> DetectionChanges:
        return matching.changes(reference, candidate, self.conf)

    def mismatches(self, reference: Tensors, candidate: Tensors, row: int) -> list[Mismatch]:
        detail = DETAILS.get(self.signature.task)
        if detail is None:
            return []
        view = View(self.signature.inputs[0].size)
        wanted = self.prediction(reference, row, view)
        got = self.prediction(candidate, row, view)
        is_same_class = wanted.classes[:, None] == got.classes
        iou = (box_iou(wanted.boxes, got.boxes) * is_same_class)[:_MOST_DETAILS_COMPARED]
        has_match = iou.max(1, initial=0) >= matching.SAME_OBJECT_IOU
        mismatches = []
        for index in np.flatnonzero(has_match).tolist():
            errors = detail.errors(wanted, index, got, int(iou[index].argmax()))
            if errors.size:
                mismatches.append(Mismatch(int(wanted.classes[index]), errors))
        return mismatches

    def mismatch_measures(self, mismatches: Sequence[Mismatch]) -> list[Mean]:
        """Returns the mean mismatch, and that of each class and each keypoint, which the mean would hide."""
        detail = DETAILS.get(self.signature.task)
        if detail is None:
            return []
        if not mismatches:
            return [Mean(detail.id, detail.name, value=0, cases=0)]
        classes = np.array([mismatch.label for mismatch in mismatches])
        errors = np.array([mismatch.errors for mismatch in mismatches])
        measures = [Mean(detail.id, detail.name, float(errors.mean()), len(errors))]
        for class_index, count in counts_of(classes).items():
            class_errors = errors[classes == class_index].mean(0)
            for keypoint, error in enumerate(class_errors.tolist()):
                name = f"{detail.name}, for {self.class_name(class_index)}"
                if self.signature.keypoints:
                    name += f", keypoint {keypoint}"
                measures.append(Mean(f"worst_{detail.id}", name, error, count, minor=True))
        return measures

    # Comparing two models' candidate boxes, before NMS

    def _paired_fields(self, reference: Tensors, candidate: Tensors) -> tuple[Tensors, Tensors]:
        """Returns both sides' fields, with the same candidate box at each position."""
        return self._fields(reference), self._fields(candidate)

    def field_errors(self, reference: Tensors, candidate: Tensors) -> dict[str, FieldErrors]:
        """Weights confident boxes most. Scores are compared by their ratio, which shows a fault in an absent class."""
        wanted, got = self._paired_fields(reference, candidate)
        wanted_scores = scores_of(wanted).clip(0) + _SMALLEST_SCORE
        got_scores = scores_of(got).clip(0) + _SMALLEST_SCORE
        weights = np.sqrt(wanted_scores + got_scores)
        weights *= weights > weights.max((0, 1), initial=0) * _BACKGROUND_WEIGHT
        log_ratios = np.abs(np.log(wanted_scores / got_scores))
        errors = {"scores": FieldErrors.of(weights * log_ratios, weights)}

        box_weights = np.square(wanted_scores.max(2, keepdims=True))
        for name, change in self._geometry_changes(wanted, got).items():
            errors[name] = FieldErrors.of(box_weights * np.abs(change), box_weights)
        if self.signature.part("prototypes"):
            errors["prototypes"] = super().field_errors(reference, candidate)["prototypes"]
        return errors

    def distance(self, reference: Tensors, candidate: Tensors) -> float:
        """Returns the squared error of the scores, plus that of each box's geometry weighted by its best score."""
        wanted, got = self._paired_fields(reference, candidate)
        wanted_scores = scores_of(wanted)
        confidence = wanted_scores.max(2, keepdims=True)
        total = 0.0
        for name, change in self._geometry_changes(wanted, got).items():
            # All the numbers of a detail, such as the keypoints, together count as much as one coordinate of the box.
            divisor = 1 if name == "boxes" else change.shape[2]
            total += float(np.square(confidence * change).sum()) / divisor
        if part := self.signature.part("prototypes"):
            prototypes = part.of(reference)
            squared_error = np.square(prototypes - part.of(candidate)).sum()
            energy = np.square(prototypes).sum() + TINY
            total += float(np.square(confidence).sum() * squared_error / energy)
        return total + float(np.square(wanted_scores - scores_of(got)).sum())

    def _geometry_changes(self, wanted: Tensors, got: Tensors) -> Tensors:
        """Returns the change in each candidate box and in its details. Positions are in units of that box's size."""
        sizes = np.abs(wanted["boxes"][..., 2:]) + 1
        units: dict[str, Array | int] = {"boxes": np.tile(sizes, 2), "angles": 1, "masks": 1}
        if self.signature.keypoints:
            keypoint_count, numbers_in_each = self.signature.keypoints
            is_position = np.tile(np.arange(numbers_in_each) < 2, keypoint_count)  # A third number is a visibility.
            units["keypoints"] = np.where(is_position, sizes.mean(2, keepdims=True), 1)
        return {name: (wanted[name] - got[name]) / unit for name, unit in units.items() if name in wanted}

    # Distillation

    def distillation_errors(self, teacher: TorchOutputs, student: TorchOutputs) -> list["Tensor"]:
        """Returns the errors of the scores, and those of each box and its details, weighted by its best score."""
        parts = [part for part in self.signature.parts if part.axis and not self.is_discrete(part)]
        wanted = {part.name: part_of(teacher, part).swapaxes(part.axis, 2) for part in parts}
        got = {part.name: part_of(student, part).swapaxes(part.axis, 2) for part in parts}
        wanted_scores, got_scores = (side["scores"] * side.get("objectness", 1) for side in (wanted, got))
        errors = [probability_errors(wanted_scores, got_scores)]

        weights = _GEOMETRY_WEIGHT * wanted_scores.amax(2, keepdim=True).sqrt()
        sizes = self._sizes_of(wanted["boxes"]).clamp(min=_SMALLEST_BOX)
        errors.append(weights * (got["boxes"] - wanted["boxes"]) / sizes.tile(2))
        if self.signature.keypoints:
            changes = (got["keypoints"] - wanted["keypoints"]).reshape(*sizes.shape[:2], *self.signature.keypoints)
            weights_of_each = weights[..., None] / math.sqrt(changes.shape[2])
            errors.append(weights_of_each * changes[..., :2] / sizes[:, :, None])
            errors.append(weights_of_each * changes[..., 2:] / _GEOMETRY_WEIGHT)  # These are the visibilities.
        for name in wanted.keys() & {"angles", "masks"}:  # A model has at most one of the two.
            errors.append(weights * (got[name] - wanted[name]) / math.sqrt(wanted[name].shape[2]))
        if part := self.signature.part("prototypes"):
            total_weight = weights.square().sum().sqrt()
            errors.append(total_weight * relative_errors(part_of(teacher, part), part_of(student, part)))
        return errors

    def _sizes_of(self, boxes: "Tensor") -> "Tensor":
        """Returns the widths and the heights of boxes that are as the graph gives them."""
        return boxes[..., 2:]
