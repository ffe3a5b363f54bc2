"""Object detection, with any masks, keypoints or angles."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from deploykit.core.choices import BoxFormat, TaskName
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Tensors
from deploykit.core.signature import Head, Part
from deploykit.data.batches import LabelReader, PlacedImage
from deploykit.data.dataset import Dataset
from deploykit.tasks import candidate_errors, details, matching
from deploykit.tasks.base import Task
from deploykit.tasks.boxes import four_corners, non_maximum_suppression, to_corners
from deploykit.tasks.candidate_boxes import LOWEST_SCORE, MOST_DETECTIONS, angles_of, scores_of, scoring_above, take
from deploykit.tasks.class_names import model_classes_of
from deploykit.tasks.detector_layouts import detector_layout
from deploykit.tasks.heads import in_common_form, tensors_in_common_form
from deploykit.tasks.layouts import Layout, LayoutHints
from deploykit.tasks.losses import TorchOutputs, part_of, relative_errors
from deploykit.tasks.masks import assemble_masks
from deploykit.tasks.measures import DetectionChanges, FieldErrors, Mean, Measure, Share, counts_of
from deploykit.tasks.metrics import Metric
from deploykit.tasks.object_metrics import BoxMap, KeypointMap, MaskMap, RotatedMap
from deploykit.tasks.objects import FoundObjects, TrueObjects
from deploykit.tasks.predictions import Detections, View
from deploykit.tasks.yolo_layouts import yolo_layout

if TYPE_CHECKING:
    from torch import Tensor

# These are set by judgement.
# Details are compared for this many of an image's best detections, since each pair of masks takes time.
_MOST_DETAILS_COMPARED = 20
# A detection is clearly lost or gained if the other side scores its object below this share of `conf`.
# Any rounding at all tips a few that sit right on the threshold.
_NEAR_THRESHOLD = 0.8
_FIELD_AXIS = 2  # The fields are laid out as batch, candidates and numbers.


class _DetectionDifference(NamedTuple):
    """How two models' confident detections differ on one image."""

    forward: matching.Counterparts  # The reference's detections, as the candidate has them.
    backward: matching.Counterparts
    pairs: int  # How many of them can be paired one to one.
    mismatches: list[details.Mismatch]


class Detection(Task):
    """A detector whose candidate boxes always come in the same order, as those of a dense head do."""

    task_names = (TaskName.DETECT, TaskName.SEGMENT, TaskName.POSE, TaskName.OBB)
    finds_objects = True
    score_parts = ("objectness", "scores")

    @classmethod
    def layout_of(cls, outputs: Tensors, hints: LayoutHints) -> Layout | None:
        if not hints.size:
            return None
        as_yolo = yolo_layout(outputs, hints)
        if as_yolo and as_yolo.task != TaskName.TENSORS:
            return as_yolo
        return detector_layout(outputs, hints) or as_yolo

    # Decoding

    @cached_property
    def head(self) -> Head:
        """How the outputs are written. A signature that does not say follows Ultralytics' conventions."""
        signature = self.signature
        if signature.head:
            return signature.head
        if not signature.part("labels"):
            return Head()
        box_format = BoxFormat.CXCYWH if signature.part("angles") else BoxFormat.XYXY
        rows = Head(box_format=box_format, reorders=True)
        # The rows of --top-k come from a dense head, so they still hold duplicates.
        return rows if signature.top_k else rows.model_copy(update={"nms_iou": None})

    @cached_property
    def _field_parts(self) -> list[Part]:
        """The parts that have a row for each candidate box."""
        return [part for part in self.signature.parts if part.name != "prototypes"]

    def _fields(self, outputs: Tensors, row: int | slice = slice(None)) -> Tensors:
        """Returns the fields that `candidate_boxes.py` describes, for one image or for the batch."""
        fields = {}
        for part in self._field_parts:
            values = part.of(outputs)
            with_field_axis = values if values.ndim > _FIELD_AXIS else values[..., None]
            fields[part.name] = with_field_axis.swapaxes(part.axis or _FIELD_AXIS, _FIELD_AXIS)[row]
        return in_common_form(fields, self.head, self.signature.network_size)

    def _found(self, outputs: Tensors, row: int, lowest: float, *, every_class: bool) -> FoundObjects:
        fields = scoring_above(self._fields(outputs, row), lowest, every_class=every_class)
        if self.head.nms_iou:
            iou = self.iou or self.head.nms_iou
            kept = non_maximum_suppression(fields["boxes"], fields["scores"], fields["labels"], iou, angles_of(fields))
            fields = take(fields, kept[:MOST_DETECTIONS])
        prototypes = self.signature.part("prototypes")
        corners = to_corners(fields["boxes"], angles_of(fields))
        return FoundObjects(corners, fields, prototypes.of(outputs)[row] if prototypes else None)

    def decode(self, outputs: Tensors, row: int) -> FoundObjects:
        return self._found(outputs, row, min(LOWEST_SCORE, self.conf / 2), every_class=True)

    def prediction(self, outputs: Tensors, row: int, view: View) -> Detections:
        return self._in_image(self._found(outputs, row, self.conf, every_class=False), view)

    def _in_image(self, found: FoundObjects, view: View) -> Detections:
        signature, fields = self.signature, found.fields
        corner_points = view.to_image(found.corners.reshape(-1, 2, 2))
        image_corner = np.array(view.size[::-1], np.float32)
        corners = np.minimum(np.maximum(corner_points, 0), image_corner).reshape(-1, 4)
        detections = Detections(corners, found.scores, found.classes, signature.names, view.size)

        if (angles := angles_of(fields)) is not None:
            return replace(detections, angles=angles, corners=view.to_image(four_corners(fields["boxes"], angles)))
        if signature.keypoints:
            keypoints = fields["keypoints"].reshape(-1, *signature.keypoints)
            positions = view.to_image(keypoints[..., :2])
            visibilities = keypoints[..., 2:]
            return replace(detections, keypoints=np.concatenate([positions, visibilities], 2))
        if found.prototypes is not None:
            masks = assemble_masks(corners, fields["masks"], found.prototypes, signature.network_size, view)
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

    # Labels and metrics

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        signature = self.signature
        boxes = BoxMap(self.head.nms_iou)
        if signature.keypoints:
            return boxes, KeypointMap(signature.keypoints)
        if signature.part("prototypes"):
            return boxes, MaskMap(signature.network_size)
        return (boxes, RotatedMap()) if signature.part("angles") else (boxes,)

    def label_reader(self, dataset: Dataset) -> LabelReader | None:
        annotations = dataset.annotations
        if annotations is None:
            return None
        model_classes = model_classes_of(dataset, self.signature)
        class_count = len(self.signature.names)
        keypoint_count, _ = self.signature.keypoints or (0, 0)

        def read_objects(image: PlacedImage) -> TrueObjects:
            objects = annotations.objects_in(image.item, image.size, keypoint_count)
            if model_classes:
                objects = [each._replace(class_index=model_classes[each.class_index]) for each in objects]
            highest_class = max((each.class_index for each in objects), default=0)
            if class_count and highest_class >= class_count:
                raise DeploykitError(
                    f"A label of {image.item} has class {highest_class}, but the model has {class_count}.",
                    "Number the classes from 0, and use the dataset that the model was trained on.",
                )
            return TrueObjects(objects, image, dataset.keypoint_sigmas)

        return read_objects

    # Comparing two models' detections

    def difference(self, reference: FoundObjects, candidate: FoundObjects) -> _DetectionDifference:
        wanted, got = reference.confident(self.conf), candidate.confident(self.conf)
        mismatches = []
        if detail := details.DETAILS.get(self.signature.task):
            # The candidate's list is longer, so that a close call in the ranking loses no match.
            sides = (wanted.best(_MOST_DETAILS_COMPARED), got.best(2 * _MOST_DETAILS_COMPARED))
            mismatches = detail.mismatches(*(self._in_image(side, View(self.signature.network_size)) for side in sides))
        return _DetectionDifference(
            forward=matching.counterparts(wanted, candidate),
            backward=matching.counterparts(got, reference),
            pairs=matching.count_pairs(wanted, got),
            mismatches=mismatches,
        )

    def agreement(self, differences: Sequence[_DetectionDifference]) -> list[Measure]:
        forward = matching.Counterparts.joined([image.forward for image in differences])
        backward = matching.Counterparts.joined([image.backward for image in differences])
        both = matching.Counterparts.joined([forward, backward])
        cases = len(both.classes)
        if not cases:
            return []
        # Asking both ways cancels the luck of the detections that only just pass the threshold.
        forward_rise = (forward.matched_scores - forward.scores).sum()
        backward_rise = (backward.matched_scores - backward.scores).sum()
        score_shift = abs(forward_rise - backward_rise) / both.scores.sum()
        box_mismatch = 1 - both.matched_ious.mean()
        is_missed = both.best_scores < self.conf * _NEAR_THRESHOLD
        measures: list[Measure] = [
            Mean("score_shift", "shift in scores", float(score_shift), cases),
            Mean("box_mismatch", "box mismatch (1 - IoU)", float(box_mismatch), cases, shows_in_score=True),
            Share(
                "clearly_lost",
                "the share of detections that are clearly lost or gained",
                events=counts_of(both.classes[is_missed]),
                cases=counts_of(both.classes),
                minor=True,
            ),
        ]
        if detail := details.DETAILS.get(self.signature.task):
            measures += detail.measures([each for image in differences for each in image.mismatches], self.class_name)
        return measures

    def detection_changes(self, differences: Sequence[_DetectionDifference]) -> DetectionChanges:
        before = sum(len(image.forward.scores) for image in differences)
        after = sum(len(image.backward.scores) for image in differences)
        pairs = sum(image.pairs for image in differences)
        return DetectionChanges(conf=self.conf, reference=before, lost=before - pairs, gained=after - pairs)

    # Comparing two models' candidate boxes, before NMS

    def _paired_fields(self, reference: Tensors, candidate: Tensors) -> tuple[Tensors, Tensors]:
        """Returns both sides' fields, with the same candidate box at each position."""
        return self._fields(reference), self._fields(candidate)

    def field_errors(self, reference: Tensors, candidate: Tensors) -> dict[str, FieldErrors]:
        errors = candidate_errors.field_errors(*self._paired_fields(reference, candidate), self.signature)
        if self.signature.part("prototypes"):
            errors["prototypes"] = super().field_errors(reference, candidate)["prototypes"]
        return errors

    def distance(self, reference: Tensors, candidate: Tensors) -> float:
        part = self.signature.part("prototypes")
        prototypes = (part.of(reference), part.of(candidate)) if part else None
        return candidate_errors.distance(*self._paired_fields(reference, candidate), self.signature, prototypes)

    def distillation_errors(self, teacher: TorchOutputs, student: TorchOutputs) -> list["Tensor"]:
        part = self.signature.part("prototypes")
        prototype_errors = relative_errors(part_of(teacher, part), part_of(student, part)) if part else None
        wanted, got = self._field_tensors(teacher), self._field_tensors(student)
        return candidate_errors.distillation_errors(wanted, got, self.signature, prototype_errors)

    def _field_tensors(self, outputs: TorchOutputs) -> dict[str, "Tensor"]:
        fields = {}
        for part in self._field_parts:
            values = part_of(outputs, part)
            fields[part.name] = values.reshape(*values.shape[:2], -1).swapaxes(part.axis or _FIELD_AXIS, _FIELD_AXIS)
        return tensors_in_common_form(fields, self.head, self.signature.network_size)
