"""From an image file to the numbers that a model reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from deploykit.core import sizes
from deploykit.core.options import Resize
from deploykit.core.record import Array
from deploykit.core.signature import Port, Preprocessing

LETTERBOX_GREY = 114
CROP_MARGIN = 1.2  # PFLD's training crop is a square this much larger than the points' box.


class Placement(NamedTuple):
    """Where the whole image lies in the model's input, in pixels. A crop starts outside it."""

    left: int
    top: int
    width: int
    height: int


def read_image(path: str) -> Array | None:
    """8-bit BGR, upright by its EXIF tag, or None where the file is missing, too large or no image."""
    try:
        if Path(path).stat().st_size > sizes.IMAGE_FILE_BYTES:
            return None
        return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)  # imread fails on non-ASCII Windows paths.
    except (OSError, cv2.error):
        return None


def to_input(images: Sequence[Array], port: Port, how: Preprocessing) -> tuple[Array, list[Placement]]:
    """BGR images of any size, as one batch. Only the pixels that show are converted; the border is filled."""
    batch, placements = np.empty((len(images), *port.shape[1:]), np.uint8 if port.takes_frames else np.float32), []
    for image, slot in zip(images, batch, strict=True):
        placements.append(placement := _placed(image.shape, port.size, how))
        left, top, width, height = placement
        pixels = image if image.shape[:2] == (height, width) else cv2.resize(image, (width, height))
        pixels = pixels[max(-top, 0) :, max(-left, 0) :][: port.size[0], : port.size[1]]
        top, left = max(top, 0), max(left, 0)
        bottom, right = top + pixels.shape[0], left + pixels.shape[1]
        planes = slot.transpose(2, 0, 1) if port.takes_frames else slot
        gains, offsets = _scaling(port, how)
        for border in (planes[:, :top], planes[:, bottom:], planes[:, :, :left], planes[:, :, right:]):
            border[:] = (LETTERBOX_GREY * gains + offsets)[:, None, None]
        if port.channels == 1:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)[..., None]
        if port.takes_frames:
            slot[top:bottom, left:right] = pixels if how.bgr else pixels[..., ::-1]
            continue
        sources = cv2.split(pixels)[:: 1 if how.bgr else -1]
        for source, plane, gain, offset in zip(sources, planes, gains, offsets, strict=True):
            # The one OpenCV call that widens, scales and shifts in a single pass.
            cv2.addWeighted(source, gain, source, 0, offset, plane[top:bottom, left:right], cv2.CV_32F)
    return batch.astype(port.dtype, copy=False), placements


def to_image(row: Array, port: Port, how: Preprocessing) -> Array:
    """One row of an input, back to BGR bytes."""
    gains, offsets = _scaling(port, how)
    pixels = ((row if port.takes_frames else row.transpose(1, 2, 0)) - offsets) / gains
    pixels = np.broadcast_to(pixels if how.bgr else pixels[..., ::-1], (*port.size, 3))
    return np.asarray(pixels.round().clip(0, 255), np.uint8, order="C")


def face_crop(image: Array, points: Array) -> tuple[Array, Array]:
    """The square around some points, black beyond the image; and where its corner lies."""
    corner, side = face_square(points)
    return cv2.warpAffine(image, np.c_[np.eye(2), -corner], (side, side), flags=cv2.INTER_NEAREST), corner


def face_square(points: Array) -> tuple[Array, int]:
    side = max(round(float(np.ptp(points, axis=0).max()) * CROP_MARGIN), 1)
    return np.round((points.min(0) + points.max(0) - side) / 2), side


def _placed(shape: tuple[int, ...], size: tuple[int, int], how: Preprocessing) -> Placement:
    height, width = rows, columns = size
    if how.resize is not Resize.STRETCH:
        ratios = (height / shape[0], width / shape[1])
        scale = min(ratios) if how.resize is Resize.LETTERBOX else max(ratios) / how.crop_fraction
        rows, columns = (max(round(side * scale), 1) for side in shape[:2])
    return Placement((width - columns) // 2, (height - rows) // 2, columns, rows)


def _scaling(port: Port, how: Preprocessing) -> tuple[Array, Array]:
    """For each of the model's channels, the factor and the offset that turn a byte into its value."""
    ones = np.ones(port.channels)
    return (ones, 0 * ones) if port.takes_frames else (ones / 255 / how.std, -ones * how.mean / how.std)
