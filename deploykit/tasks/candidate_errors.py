"""Measures how two models' candidate boxes differ before NMS, for the samples, the INT8 search and distillation.

Both sides are the fields that `candidate_boxes.py` describes, for a batch, with the same candidate at each position.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Signature
from deploykit.tasks.boxes import to_corners
from deploykit.tasks.candidate_boxes import scores_of
from deploykit.tasks.keypoints import AREA_SHARE_OF_BOX, default_sigmas, tolerances
from deploykit.tasks.losses import probability_errors
from deploykit.tasks.masks import mask_logits, within_boxes
from deploykit.tasks.measures import FieldErrors
from deploykit.tasks.probabilities import sigmoid

if TYPE_CHECKING:
    from torch import Tensor

# These are set by judgement.
# A score counts towards the field errors above this share of its class's greatest weight. The background is left out
# that way, since it outnumbers all else.
_BACKGROUND_WEIGHT = 0.25
_SMALLEST_SCORE = 1e-6  # Below this, a runtime's Sigmoid has no digits left.
_MASKS_COMPARED = 16  # The masks of this many of an image's best candidates stand for all of them.
# In distillation, a box that is off by a sixth of its size counts as much as a score that is off by about a half.
_GEOMETRY_WEIGHT = 6
_SMALLEST_BOX = 8  # In pixels. A smaller box counts as this large, or its errors would swamp all the others.
# OKS is a Gaussian of a point's distance, and this is its steepest slope. It turns a distance into a loss of OKS.
_OKS_SLOPE = math.exp(-0.5)


def field_errors(wanted: Tensors, got: Tensors, signature: Signature) -> dict[str, FieldErrors]:
    """Weights confident boxes most. Scores are compared by their ratio, which shows a fault in an absent class."""
    wanted_scores = scores_of(wanted).clip(0) + _SMALLEST_SCORE
    got_scores = scores_of(got).clip(0) + _SMALLEST_SCORE
    weights = np.sqrt(wanted_scores + got_scores)
    weights *= weights > weights.max((0, 1), initial=0) * _BACKGROUND_WEIGHT
    log_ratios = np.abs(np.log(wanted_scores / got_scores))
    errors = {"scores": FieldErrors.of(weights * log_ratios, weights)}

    box_weights = np.square(wanted_scores.max(2, keepdims=True))
    sizes = _sizes_of(wanted)
    units: dict[str, Array | int] = {"boxes": np.tile(sizes, 2), "angles": 1, "masks": 1}
    if signature.keypoints:
        keypoint_count, numbers_in_each = signature.keypoints
        is_position = np.tile(np.arange(numbers_in_each) < 2, keypoint_count)  # A third number is a visibility.
        units["keypoints"] = np.where(is_position, sizes.mean(2, keepdims=True), 1)
    for name, unit in units.items():
        if name in wanted:
            errors[name] = FieldErrors.of(box_weights * np.abs((wanted[name] - got[name]) / unit), box_weights)
    return errors


def _sizes_of(fields: Tensors) -> Array:
    return np.asarray(np.abs(fields["boxes"][..., 2:]) + 1)


def distance(wanted: Tensors, got: Tensors, signature: Signature, prototypes: tuple[Array, Array] | None) -> float:
    """Returns the squared error of the scores, plus that of each box and its detail, weighted by its best score.

    The error of a box or a detail is about what it takes from the overlap that its own kind of mAP goes by.
    """
    wanted_scores = scores_of(wanted)
    weights = np.square(wanted_scores.max(2))
    errors = np.square((wanted["boxes"] - got["boxes"]) / np.tile(_sizes_of(wanted), 2)).sum(2)
    if "angles" in wanted:
        errors += _angle_errors(wanted, got)
    if signature.keypoints:
        errors += _keypoint_errors(wanted, got, signature.keypoints)
    total = np.square(wanted_scores - scores_of(got)).sum() + (weights * errors).sum()
    if prototypes:
        total += _mask_error(wanted, got, weights, prototypes, signature.network_size)
    return float(total)


def _angle_errors(wanted: Tensors, got: Tensors) -> Array:
    """A turn takes more from the overlap of a long box than from that of a square one."""
    sizes = _sizes_of(wanted)
    aspect_ratios = sizes.max(2) / sizes.min(2)
    return np.asarray(np.square(np.sin(wanted["angles"] - got["angles"])[..., 0] * aspect_ratios / 2))


def _keypoint_errors(wanted: Tensors, got: Tensors, shape: tuple[int, int]) -> Array:
    """Only the points that the reference takes to be visible count, since no others have labels."""
    points, other_points = (side["keypoints"].reshape(*side["keypoints"].shape[:2], *shape) for side in (wanted, got))
    changes = np.square(points - other_points)
    areas = AREA_SHARE_OF_BOX * _sizes_of(wanted).prod(2, keepdims=True)
    oks_losses = changes[..., :2].sum(3) * np.square(_OKS_SLOPE / tolerances(areas, default_sigmas(shape[0])))
    visibilities = points[..., 2:].clip(0, 1).prod(3)  # The product is 1 for a model that gives none.
    return np.asarray((visibilities * oks_losses + changes[..., 2:].sum(3)).mean(2))


def _mask_error(
    wanted: Tensors, got: Tensors, weights: Array, prototypes: tuple[Array, Array], input_size: tuple[int, int]
) -> float:
    """Returns the squared share of each mask that changes, with these weights."""
    total = 0.0
    # Matched rows are joined into one image, so of a batch of those only the first image's prototypes are read.
    for image, own_weights in enumerate(weights):
        best = np.argsort(-own_weights, kind="stable")[:_MASKS_COMPARED]
        is_inside = within_boxes(to_corners(wanted["boxes"][image, best]), prototypes[0].shape[2:], input_size)
        owners, _, _ = is_inside.nonzero()
        before, after = (
            sigmoid(mask_logits(side["masks"][image, best], own_prototypes[image])[is_inside])
            for side, own_prototypes in zip((wanted, got), prototypes, strict=True)
        )
        shares = np.bincount(owners, np.abs(before - after), len(best)) / (np.bincount(owners, before, len(best)) + 1)
        if own_weights.any():
            total += float(own_weights.sum() * np.average(np.square(shares), weights=own_weights[best]))
    return total


def distillation_errors(
    wanted: dict[str, "Tensor"], got: dict[str, "Tensor"], signature: Signature, prototype_errors: "Tensor | None"
) -> list["Tensor"]:
    """Returns the errors of the scores, and those of each box and its details, weighted by its best score."""
    wanted_scores, got_scores = (side["scores"] * side.get("objectness", 1) for side in (wanted, got))
    errors = [probability_errors(wanted_scores, got_scores)]

    weights = _GEOMETRY_WEIGHT * wanted_scores.amax(2, keepdim=True).sqrt()
    sizes = wanted["boxes"][..., 2:].clamp(min=_SMALLEST_BOX)
    errors.append(weights * (got["boxes"] - wanted["boxes"]) / sizes.tile(2))
    if signature.keypoints:
        changes = (got["keypoints"] - wanted["keypoints"]).reshape(*sizes.shape[:2], *signature.keypoints)
        weights_of_each = weights[..., None] / math.sqrt(changes.shape[2])
        errors.append(weights_of_each * changes[..., :2] / sizes[:, :, None])
        errors.append(weights_of_each * changes[..., 2:] / _GEOMETRY_WEIGHT)  # These are the visibilities.
    for name in wanted.keys() & {"angles", "masks"}:  # A model has at most one of the two.
        errors.append(weights * (got[name] - wanted[name]) / math.sqrt(wanted[name].shape[2]))
    if prototype_errors is not None:
        errors.append(weights.square().sum().sqrt() * prototype_errors)
    return errors
