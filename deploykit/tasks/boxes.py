"""The geometry of boxes: conversions, IoU and NMS.

An argument called `corners` holds x1, y1, x2, y2. One called `boxes` holds the centre's x and y, the width and the
height, and comes with `angles`, in radians, if the boxes are oriented.
"""

import cv2
import numpy as np

from deploykit.core.record import Array

_UNIT_SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]], np.float32)
# These conversions are matrices, since for a frame's few boxes it is the number of numpy calls that takes the time.
_TO_CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], np.float32)
_TO_LEFT_TOP_SIZE = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [-0.5, 0, 1, 0], [0, -0.5, 0, 1]])  # OpenCV reads this form.
_CLASS_SPACING = 1e7  # No box is so many pixels wide, and float64 still holds fractions of a pixel at its multiples.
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


def polygon_iou(points: Array, other_points: Array) -> float:
    """Returns the exact IoU of two convex polygons."""
    origin = points.mean(0)  # Near the origin, FP32 has the most digits to spare.
    own, other = ((each - origin).astype(np.float32) for each in (points, other_points))
    intersection, _ = cv2.intersectConvexConvex(own, other)
    return intersection / (cv2.contourArea(own) + cv2.contourArea(other) - intersection + 1e-9)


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
        # Each class is moved to a place of its own. NMSBoxesBatched does the same, but Ubuntu's OpenCV lacks it.
        rectangles[:, 0] += _CLASS_SPACING * classes
        indices = cv2.dnn.NMSBoxes(rectangles, scores, 0, iou)  # type: ignore[arg-type]
        return np.array(indices, int)
    best_first = np.argsort(-scores, kind="stable")[:_MOST_ORIENTED_BOXES]
    is_kept = np.zeros(len(scores), bool)
    for class_index in np.unique(classes):
        of_class = best_first[classes[best_first] == class_index]
        iou_with_better = np.triu(_probiou(boxes[of_class], angles[of_class]), 1)
        is_kept[of_class] = ~(iou_with_better > iou).any(0)
    return np.asarray(best_first[is_kept[best_first]])


def _probiou(boxes: Array, angles: Array) -> Array:
    """Returns the ProbIoU (Llerena et al. 2021, arXiv:2106.06072) of every pair of these boxes.

    Each box is taken as the Gaussian with its mean and covariance. ProbIoU is one less their Hellinger distance.
    """
    # A uniform distribution of width w has the variance w² / 12.
    variance_along, variance_across = (np.square(boxes[:, 2:4].T, dtype=float) / 12).clip(1e-6)
    half_sum = (variance_along + variance_across) / 2
    half_difference = (variance_along - variance_across) / 2
    rotated = half_difference * np.cos(2 * angles)
    covariance = (half_sum + rotated, half_sum - rotated, half_difference * np.sin(2 * angles))
    root_determinants = np.sqrt(variance_along * variance_across)

    # From here on, each array holds a value for every pair, and xx, yy and xy are the pair's mean covariance.
    xx, yy, xy = ((entry[:, None] + entry) / 2 for entry in covariance)
    dx, dy = (centres[:, None] - centres for centres in boxes[:, :2].T)
    determinant = (xx * yy - xy**2).clip(1e-12)
    centre_term = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / (8 * determinant)
    shape_factor = np.sqrt(root_determinants[:, None] * root_determinants / determinant)
    bhattacharyya_coefficient = np.exp(-centre_term) * shape_factor
    hellinger_distance = np.sqrt((1 - bhattacharyya_coefficient).clip(0))
    return np.asarray(1 - hellinger_distance)
