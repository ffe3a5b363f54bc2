"""The four kinds of mAP: of boxes, masks, keypoints and oriented boxes. They differ in how they measure overlap."""

from collections.abc import Sequence

import cv2
import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array
from deploykit.data.batches import PlacedImage
from deploykit.data.objects import LabelledObject, Size
from deploykit.tasks.boxes import box_iou, four_corners, polygon_iou
from deploykit.tasks.candidate_boxes import LOWEST_SCORE, MOST_DETECTIONS
from deploykit.tasks.keypoints import AREA_SHARE_OF_BOX, default_sigmas, oks
from deploykit.tasks.masks import coarse_masks
from deploykit.tasks.mean_ap import THRESHOLDS, Matches, MeanAp, match
from deploykit.tasks.metrics import Metric
from deploykit.tasks.objects import FoundObjects, TrueObjects

_POINTS_ON_AN_OUTLINE = 1000  # Ultralytics draws a polygon through this many, its corners included.


class BoxMap(Metric):
    """The mAP of upright boxes. A subclass replaces the overlap for the labels that have its detail."""

    name = "mAP50-95"

    def __init__(self, nms_iou: float | None) -> None:
        nms = f"NMS by class at IoU {nms_iou:g}" if nms_iou else "no NMS"
        self.protocol = f"upright boxes, scores from {LOWEST_SCORE}, {nms}, {MOST_DETECTIONS} boxes, one input size"

    def _can_score(self, label: LabelledObject) -> bool:
        return True

    def _overlaps(self, found: FoundObjects, truth: TrueObjects, box_overlaps: Array) -> Array:
        """Returns the overlap of each detection with each label. Where this metric has none, it is the boxes'."""
        return box_overlaps

    def tally(self, decoded: FoundObjects, label: TrueObjects) -> Matches:
        is_ignored = label.is_ignored | np.array([not self._can_score(each) for each in label.objects], bool)
        is_same_class = decoded.classes[:, None] == label.classes
        box_overlaps = box_iou(decoded.corners, label.corners, label.is_crowd) * is_same_class
        overlaps = self._overlaps(decoded, label, box_overlaps) * is_same_class
        outcomes = match(overlaps, THRESHOLDS, is_ignored, label.is_crowd)
        return Matches.of(decoded.scores, decoded.classes, outcomes, label.classes[~is_ignored])

    def scoreboard(self, tallies: Sequence[Matches]) -> MeanAp:
        return MeanAp(tallies)


class MaskMap(BoxMap):
    name = "mask mAP50-95"
    part = "masks"

    def __init__(self, input_size: Size) -> None:
        self.protocol = "masks are compared by IoU at the size of the model's prototypes"
        self._input_size = input_size

    def _can_score(self, label: LabelledObject) -> bool:
        return bool(label.polygons or label.mask)

    def _overlaps(self, found: FoundObjects, truth: TrueObjects, box_overlaps: Array) -> Array:
        assert found.prototypes is not None
        columns = [index for index, each in enumerate(truth.objects) if self._can_score(each)]
        # A mask lies within its box, so only the detections that touch a label need theirs assembled.
        rows = np.flatnonzero(box_overlaps[:, columns].any(1))
        if not len(rows):
            return box_overlaps
        masks = coarse_masks(found.corners[rows], found.fields["masks"][rows], found.prototypes, self._input_size)
        true_masks = np.array(
            [self._true_mask(truth.objects[index], truth.image, masks.shape[1:]) for index in columns]
        )
        masks, true_masks = (each.reshape(len(each), -1).astype(np.float32) for each in (masks, true_masks))
        intersections = masks @ true_masks.T
        areas = masks.sum(1, keepdims=True)
        unions = np.where(truth.is_crowd[columns], areas, areas + true_masks.sum(1) - intersections)
        overlaps = box_overlaps.copy()
        overlaps[np.ix_(rows, columns)] = np.divide(intersections, unions.clip(1), dtype=float)
        return overlaps

    def _true_mask(self, label: LabelledObject, image: PlacedImage, size: tuple[int, ...]) -> Array:
        """Draws a label at the size of the input and shrinks it, as Ultralytics does in training and in validation."""
        if label.mask:
            mask = image.resampled(label.mask.decoded(), self._input_size, outside=0)
        else:
            mask = np.zeros(self._input_size, np.uint8)
            for polygon in label.polygons:
                cv2.fillPoly(mask, [_pixels_along(image.to_input(polygon))], 1)
        return cv2.resize(mask, size[::-1])


class KeypointMap(BoxMap):
    name = "keypoint mAP50-95"
    part = "keypoints"

    def __init__(self, shape: tuple[int, int]) -> None:
        self.protocol = "keypoints are compared by COCO's object keypoint similarity (OKS)"
        self._shape = shape

    def _can_score(self, label: LabelledObject) -> bool:
        return label.keypoints is not None and bool(label.keypoints[:, 2].any())

    def _overlaps(self, found: FoundObjects, truth: TrueObjects, box_overlaps: Array) -> Array:
        count, _ = self._shape
        sigmas = np.array(truth.keypoint_sigmas) if truth.keypoint_sigmas else default_sigmas(count)
        if len(sigmas) != count:
            raise DeploykitError(
                f"The dataset has {len(sigmas)} `kpt_oks_sigmas`, and the model {count} keypoints.",
                "Give one for each.",
            )
        points = found.fields["keypoints"].reshape(-1, *self._shape)[..., :2]
        _, _, width, height = truth.image.placement
        overlaps = np.empty_like(box_overlaps)
        for index, (label, corners) in enumerate(zip(truth.objects, truth.corners, strict=True)):
            top_left, bottom_right = corners[:2], corners[2:]
            size = bottom_right - top_left
            area = label.area * width * height if label.area else AREA_SHARE_OF_BOX * size.prod()
            if label.keypoints is not None and self._can_score(label):
                is_labelled = label.keypoints[:, 2] != 0
                offsets = points - truth.image.to_input(label.keypoints[:, :2])
                overlaps[:, index] = oks(offsets[:, is_labelled], area, sigmas[is_labelled])
            else:  # COCO then excuses any points that lie within a box's length of the box.
                overlaps[:, index] = oks(points - points.clip(top_left - size, bottom_right + size), area, sigmas)
        return overlaps


class RotatedMap(BoxMap):
    name = "rotated mAP50-95"
    part = "angles"

    def __init__(self) -> None:
        self.protocol = "oriented boxes are compared by their exact IoU, as in DOTA"

    def _can_score(self, label: LabelledObject) -> bool:
        return bool(label.polygons)

    def _overlaps(self, found: FoundObjects, truth: TrueObjects, box_overlaps: Array) -> Array:
        corners = four_corners(found.fields["boxes"], found.fields["angles"][:, 0])
        overlaps = box_overlaps.copy()
        for column, label in enumerate(truth.objects):
            if self._can_score(label):
                outline = truth.image.to_input(np.concatenate(label.polygons))
                true_corners = cv2.boxPoints(cv2.minAreaRect(outline.astype(np.float32)))
                for row in np.flatnonzero(box_overlaps[:, column]):
                    overlaps[row, column] = polygon_iou(corners[row], true_corners)
        return overlaps


def _pixels_along(polygon: Array) -> Array:
    """Returns the pixels that a closed outline passes through."""
    corners = np.arange(len(polygon) + 1)
    positions = np.union1d(corners, np.linspace(0, len(polygon), max(_POINTS_ON_AN_OUTLINE - len(corners), 0)))
    points = [np.interp(positions, corners, np.append(values, values[0])) for values in polygon.T]
    return np.floor(np.stack(points, 1)).astype(np.int32)
