"""The geometry of boxes: conversions, IoU and NMS.

An argument called `corners` holds x1, y1, x2, y2. One called `boxes` holds the centre's x and y, the width and the
height, and comes with `angles`, in radians, if the boxes are oriented.
"""

from typing import NamedTuple

import cv2
import numpy as np

from deploykit.core.record import Array

_UNIT_SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]], np.float32)
# These conversions are matrices, since for a frame's few boxes it is the number of numpy calls that takes the time.
_TO_CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], np.float32)
_TO_LEFT_TOP_SIZE = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [-0.5, 0, 1, 0], [0, -0.5, 0, 1]])  # OpenCV reads this form.
# Set by judgement. The memory for ProbIoU grows with the square of the number of boxes.
_MOST_ORIENTED_BOXES = 3000


def box_iou(corners: Array, other_corners: Array, is_crowd: Array | bool = False) -> Array:
    """Returns the intersection over union (IoU) of every pair, with a row for each of the first boxes.

    Where the other box is a crowd, it is the share of the first box that lies in it, as in COCO.
    """
    x1, y1, x2, y2 = corners.T[..., None]
    other_x1, other_y1, other_x2, other_y2 = other_corners.T
    widths = np.minimum(x2, other_x2) - np.maximum(x1, other_x1)
    heights = np.minimum(y2, other_y2) - np.maximum(y1, other_y1)
    intersection = np.maximum(widths, 0) * np.maximum(heights, 0)
    union = _areas(corners)[:, None] + np.where(is_crowd, 0, _areas(other_corners) - intersection)
    return np.asarray(intersection / (union + 1e-9))


def _areas(corners: Array) -> Array:
    return np.asarray((corners[:, 2:] - corners[:, :2]).prod(1))


def four_corners(boxes: Array, angles: Array) -> Array:
    """Returns x and y of all four corners of each oriented box."""
    cos, sin = np.cos(angles), np.sin(angles)
    rotations = np.stack([cos, sin, -sin, cos], 1).reshape(-1, 2, 2)
    centres = boxes[:, None, :2]
    sizes = boxes[:, None, 2:4]
    return np.asarray(centres + (_UNIT_SQUARE * sizes) @ rotations)


def to_corners(boxes: Array, angles: Array | None = None) -> Array:
    """Returns x1, y1, x2, y2 of each box. An oriented box gives the upright one around it."""
    if angles is None:
        return np.asarray(boxes @ _TO_CORNERS)
    points = four_corners(boxes, angles)
    return np.concatenate([points.min(1), points.max(1)], 1)


def non_maximum_suppression(
    boxes: Array, scores: Array, classes: Array, iou: float, angles: Array | None = None
) -> Array:
    """Applies non-maximum suppression (NMS) within each class, and returns the indices that stay, best first.

    Upright boxes get greedy NMS (as in Felzenszwalb et al. 2010), from OpenCV. Oriented boxes get Fast NMS (Bolya et
    al. 2019) on ProbIoU, as they do in Ultralytics: any better box suppresses, even one that is suppressed itself.
    """
    if angles is None:
        rectangles = boxes @ _TO_LEFT_TOP_SIZE
        indices = cv2.dnn.NMSBoxesBatched(rectangles, scores, classes.astype(np.int32), 0, iou)  # type: ignore[arg-type]
        return np.array(indices, int)
    best_first = np.argsort(-scores, kind="stable")[:_MOST_ORIENTED_BOXES]
    is_kept = np.zeros(len(scores), bool)
    for class_index in np.unique(classes):
        of_class = best_first[classes[best_first] == class_index]
        oriented = np.c_[boxes[of_class], angles[of_class]]
        iou_with_better = np.triu(probiou(oriented, oriented), 1)
        is_kept[of_class] = ~(iou_with_better > iou).any(0)
    return np.asarray(best_first[is_kept[best_first]])


class _Gaussians(NamedTuple):
    """The mean and the covariance of the points in each of some oriented boxes."""

    x: Array
    y: Array
    xx: Array
    yy: Array
    xy: Array
    root_determinants: Array

    @classmethod
    def of(cls, oriented: Array) -> "_Gaussians":
        x, y, width, height, angles = np.moveaxis(oriented.astype(float), -1, 0)
        # A uniform distribution of width w has the variance w² / 12.
        along, across = ((np.square(side) / 12).clip(1e-6) for side in (width, height))
        half_sum, half_difference = (along + across) / 2, (along - across) / 2
        rotated = half_difference * np.cos(2 * angles)
        xy = half_difference * np.sin(2 * angles)
        return cls(x, y, half_sum + rotated, half_sum - rotated, xy, np.sqrt(along * across))


def probiou(oriented: Array, other_oriented: Array) -> Array:
    """Returns the ProbIoU (Llerena et al. 2021, arXiv:2106.06072) of every pair. Each row is a box and its angle.

    Each box is taken as the Gaussian with its mean and covariance. ProbIoU is one less their Hellinger distance.
    """
    own, other = _Gaussians.of(oriented[:, None]), _Gaussians.of(other_oriented)
    # From here on, each array holds a value for every pair, and xx, yy and xy are the pair's mean covariance.
    xx, yy, xy = (own.xx + other.xx) / 2, (own.yy + other.yy) / 2, (own.xy + other.xy) / 2
    dx, dy = own.x - other.x, own.y - other.y
    determinant = (xx * yy - xy**2).clip(1e-12)
    centre_term = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / (8 * determinant)
    shape_factor = np.sqrt(own.root_determinants * other.root_determinants / determinant)
    bhattacharyya_coefficient = np.exp(-centre_term) * shape_factor
    hellinger_distance = np.sqrt((1 - bhattacharyya_coefficient).clip(0))
    return np.asarray(1 - hellinger_distance)
