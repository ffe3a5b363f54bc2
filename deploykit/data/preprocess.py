"""From an image file to the numbers that a model reads."""

from typing import NamedTuple

import cv2
import numpy as np

from deploykit.core.options import Resize
from deploykit.core.record import Array
from deploykit.core.signature import Preprocessing

LETTERBOX_GREY = 114


class Placement(NamedTuple):
    """Where the whole image lies in the model's input, in pixels. A crop starts outside it."""

    left: int
    top: int
    width: int
    height: int


def read_image(path: str) -> Array | None:
    """8-bit BGR, upright by its EXIF tag, or None where the file is missing or no image."""
    try:
        return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)  # imread fails on non-ASCII Windows paths.
    except (OSError, cv2.error):
        return None


def fit(image: Array, size: tuple[int, ...], how: Preprocessing) -> tuple[Array, Placement]:
    height, width = rows, columns = size
    if how.resize is not Resize.STRETCH:
        ratios = (height / image.shape[0], width / image.shape[1])
        scale = min(ratios) if how.resize is Resize.LETTERBOX else max(ratios) / how.crop_fraction
        rows, columns = (max(round(side * scale), 1) for side in image.shape[:2])
    top, left = (height - rows) // 2, (width - columns) // 2
    visible = cv2.resize(image, (columns, rows))[max(-top, 0) :, max(-left, 0) :][:height, :width]
    canvas = np.full((height, width, 3), LETTERBOX_GREY, np.uint8)
    canvas[max(top, 0) :, max(left, 0) :][:rows, :columns] = visible
    return canvas, Placement(left, top, columns, rows)


def normalise(frames: Array, channels: int, how: Preprocessing) -> Array:
    """NHWC BGR bytes to NCHW floats."""
    if channels == 1:
        planes = np.stack([cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY) for frame in frames])[:, None]
    else:
        planes = (frames if how.bgr else frames[..., ::-1]).transpose(0, 3, 1, 2)
    values = planes.astype(np.float32, order="C")
    values /= 255
    values -= np.array(how.mean, np.float32)[:, None, None]
    values /= np.array(how.std, np.float32)[:, None, None]
    return values


def denormalise(planes: Array, how: Preprocessing) -> Array:
    """One CHW input, back to BGR bytes."""
    pixels = (planes.transpose(1, 2, 0) * how.std + how.mean) * 255
    return np.asarray((pixels if how.bgr else pixels[..., ::-1]).round().clip(0, 255), np.uint8, order="C")
