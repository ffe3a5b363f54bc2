"""Assembles instance masks from prototypes and coefficients, as in YOLACT (Bolya et al. 2019)."""

import cv2
import numpy as np

from deploykit.core.record import Array
from deploykit.tasks.predictions import View


def assemble_masks(
    corners: Array, coefficients: Array, prototypes: Array, input_size: tuple[int, int], view: View
) -> list[Array]:
    """Returns each detection's mask in the image's pixels. To save time, a mask covers only its own box."""
    # This is the width and height of one of the prototypes' pixels, in the image's pixels.
    cell = np.divide(input_size, prototypes.shape[1:])[::-1] * view.scale
    masks = []
    for box, own_coefficients in zip(corners, coefficients, strict=True):
        top_left = box[:2].astype(int)
        bottom_right = np.ceil(box[2:]).astype(int)
        width, height = (bottom_right - top_left).clip(0)
        origin = (top_left + 0.5 - view.offset) / cell - 0.5  # The halves align the pixels' centres.
        mask_to_prototypes = np.c_[np.diag(1 / cell), origin]
        logits = cv2.warpAffine(
            mask_logits(own_coefficients, prototypes),
            mask_to_prototypes,
            (max(width, 1), max(height, 1)),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        masks.append(logits[:height, :width] > 0)
    return masks


def mask_logits(coefficients: Array, prototypes: Array) -> Array:
    """Returns the logits of one mask or of several, at the size of the prototypes and not yet cut to their boxes."""
    return np.tensordot(coefficients, prototypes, 1)


def within_boxes(corners: Array, size: tuple[int, ...], input_size: tuple[int, int]) -> Array:
    """Returns, for each box, which pixels of a map of this size have their centres in it."""
    y, x = ((np.arange(count) + 0.5) * side / count for count, side in zip(size, input_size, strict=True))
    x1, y1, x2, y2 = corners.T[..., None]
    return np.asarray(((y1 <= y) & (y < y2))[:, :, None] & ((x1 <= x) & (x < x2))[:, None])


def coarse_masks(corners: Array, coefficients: Array, prototypes: Array, input_size: tuple[int, int]) -> Array:
    """Returns each detection's mask at the size of the prototypes, which cover the whole input."""
    return np.asarray(
        (mask_logits(coefficients, prototypes) > 0) & within_boxes(corners, prototypes.shape[1:], input_size)
    )
