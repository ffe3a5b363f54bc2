"""Turns an image into the numbers that a model reads. The predictor runs `Canvas.write` for every frame."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from deploykit.core import sizes
from deploykit.core.choices import Interpolation, Resize
from deploykit.core.record import Array
from deploykit.core.signature import Preprocessing, Signature, TensorSpec

LETTERBOX_GREY = 114  # Ultralytics' LetterBox pads with this value.
_PILLOW_FILTERS = {Interpolation.BILINEAR: Image.Resampling.BILINEAR, Interpolation.BICUBIC: Image.Resampling.BICUBIC}


class Rectangle(NamedTuple):
    """Where the whole resized image lies in the model's input, in pixels. A cropped image starts outside the input."""

    left: int
    top: int
    width: int
    height: int


class Placement(NamedTuple):
    """Where an image lies in the pixels that the network reads, which the outputs' positions refer to."""

    left: float
    top: float
    width: float
    height: float

    @classmethod
    def of(cls, in_input: Rectangle, signature: Signature) -> "Placement":
        """Follows a rectangle of the input through any resizing that the graph does itself."""
        resize = signature.frame
        if resize is None:
            return cls(*in_input)
        frame_height, frame_width = signature.inputs[0].size
        scale_x, scale_y = resize.width / frame_width, resize.height / frame_height
        left, top, width, height = in_input
        return cls(resize.left + left * scale_x, resize.top + top * scale_y, width * scale_x, height * scale_y)

    @classmethod
    def of_input(cls, signature: Signature) -> "Placement":
        """Returns the placement of an image that is the graph's whole input."""
        height, width = signature.inputs[0].size
        return cls.of(Rectangle(0, 0, width, height), signature)


def read_image(path: str) -> Array | None:
    """Returns 8-bit BGR pixels, upright by the EXIF tag, or None if the file is missing, too large or no image."""
    try:
        if Path(path).stat().st_size > sizes.IMAGE_FILE_BYTES:
            return None
        return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)  # imread fails on non-ASCII Windows paths.
    except (OSError, cv2.error):
        return None


class Canvas:
    """A buffer for one batch of input, which is used again for the next.

    A camera's frames all leave the same letterbox border, so the border is painted only when the placement changes.
    """

    def __init__(
        self,
        spec: TensorSpec,
        preprocessing: Preprocessing,
        batch_size: int,
        *,
        rounds_up: bool = False,
        empty: Callable[[tuple[int, ...], Any], Array] = np.empty,
    ) -> None:
        """With `rounds_up`, a letterboxed image's shorter side is rounded up, and not to the nearest pixel.

        `empty` allocates the buffer, as the numpy function of that name does.
        """
        self._rounds_up = rounds_up
        self._preprocessing = preprocessing
        self._size = spec.size
        self._takes_frames = spec.takes_frames
        self._is_grey = spec.channels == 1
        self._channel_step = 1 if preprocessing.bgr else -1
        self._normalization = _gains_and_offsets(spec, preprocessing)
        self._placements: list[Rectangle | None] = [None] * batch_size
        dtype = np.uint8 if spec.takes_frames else np.float32
        self.values = empty((batch_size, *spec.shape[1:]), dtype)
        self.values.fill(0)

    def write(self, row: int, image: Array) -> Rectangle:
        """Resizes and normalizes a BGR image of any size into one row of the batch, and returns where it lies."""
        slot = self.values[row]
        input_height, input_width = self._size
        placement = placement_of(image.shape, self._size, self._preprocessing, self._rounds_up)
        left, top, width, height = placement
        leaves_border = height < input_height or width < input_width
        if leaves_border and placement != self._placements[row]:
            self._fill_with_grey(slot)
        self._placements[row] = placement

        resized = _resized(image, height, width, self._preprocessing.interpolation)
        # A negative left or top crops the image, and a positive one leaves a border.
        crop_left, crop_top = max(-left, 0), max(-top, 0)
        border_left, border_top = max(left, 0), max(top, 0)
        pixels = resized[crop_top : crop_top + input_height, crop_left : crop_left + input_width]
        if self._is_grey:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)[..., None]
        region = np.s_[border_top : border_top + pixels.shape[0], border_left : border_left + pixels.shape[1]]

        if self._takes_frames:
            slot[region] = pixels[..., :: self._channel_step]
        else:
            channels = cv2.split(pixels)[:: self._channel_step]
            for channel, plane, (gain, offset) in zip(channels, slot, self._normalization, strict=True):
                # This is the one OpenCV call that converts to float, scales and shifts in a single pass.
                cv2.addWeighted(channel, gain, channel, 0, offset, plane[region], cv2.CV_32F)
        return placement

    def _fill_with_grey(self, slot: Array) -> None:
        if self._takes_frames:
            slot.fill(LETTERBOX_GREY)
            return
        for plane, (gain, offset) in zip(slot, self._normalization, strict=True):
            plane.fill(LETTERBOX_GREY * gain + offset)


def to_input(
    images: Sequence[Array], spec: TensorSpec, preprocessing: Preprocessing, *, rounds_up: bool = False
) -> tuple[Array, list[Rectangle]]:
    """Returns BGR images as one batch of the model's input, and where each of them lies in it."""
    canvas = Canvas(spec, preprocessing, len(images), rounds_up=rounds_up)
    placements = [canvas.write(row, image) for row, image in enumerate(images)]
    return canvas.values.astype(spec.dtype, copy=False), placements


def to_image(row: Array, spec: TensorSpec, preprocessing: Preprocessing) -> Array:
    """Turns one row of an input back into BGR bytes."""
    pixels = row
    if not spec.takes_frames:
        gains, offsets = np.transpose(_gains_and_offsets(spec, preprocessing))
        pixels = (row.transpose(1, 2, 0) - offsets) / gains
    if not preprocessing.bgr:
        pixels = pixels[..., ::-1]
    in_colour = np.broadcast_to(pixels, (*spec.size, 3))
    return np.asarray(in_colour.round().clip(0, 255), np.uint8, order="C")


def _resized(image: Array, height: int, width: int, interpolation: Interpolation) -> Array:
    if interpolation in _PILLOW_FILTERS:
        return np.asarray(Image.fromarray(image).resize((width, height), _PILLOW_FILTERS[interpolation]))
    ratio = image.shape[0] // height
    is_odd_whole_ratio = ratio % 2 == 1 and image.shape[:2] == (ratio * height, ratio * width)
    if not is_odd_whole_ratio:
        return cv2.resize(image, (width, height))
    if ratio == 1:
        return image
    # At such a ratio, as from 1080p to 640, each bilinear sample falls on one pixel and needs no blending.
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)


def placement_of(
    image_shape: tuple[int, ...], input_size: tuple[int, int], preprocessing: Preprocessing, rounds_up: bool = False
) -> Rectangle:
    """Returns where an image of this shape lies in the model's input."""
    input_height, input_width = input_size
    resize = preprocessing.resize
    if resize is Resize.STRETCH:
        return Rectangle(0, 0, input_width, input_height)
    if resize is Resize.SQUASH or (resize is Resize.CROP and preprocessing.interpolation in _PILLOW_FILTERS):
        return _torchvision_placement(image_shape, input_size, preprocessing)
    image_height, image_width = image_shape[:2]
    ratios = (input_height / image_height, input_width / image_width)
    scale = min(ratios) if resize in (Resize.LETTERBOX, Resize.PAD) else max(ratios) / preprocessing.crop_fraction
    height = max(round(image_height * scale), 1)
    width = max(round(image_width * scale), 1)
    if rounds_up and resize is Resize.LETTERBOX:
        height = min(math.ceil(image_height * scale), input_height)
        width = min(math.ceil(image_width * scale), input_width)
    if resize is Resize.PAD:
        return Rectangle(0, 0, width, height)
    return Rectangle((input_width - width) // 2, (input_height - height) // 2, width, height)


def _torchvision_placement(
    image_shape: tuple[int, ...], input_size: tuple[int, int], preprocessing: Preprocessing
) -> Rectangle:
    """Rounds as timm and torchvision do, since a crop that is one pixel off already changes some answers."""
    image_height, image_width = image_shape[:2]
    input_height, input_width = input_size
    # A squashed image has exactly this size before the crop. One that keeps its aspect ratio has at least this size.
    height = math.floor(input_height / preprocessing.crop_fraction)
    width = math.floor(input_width / preprocessing.crop_fraction)
    if preprocessing.resize is Resize.CROP and input_height == input_width:
        short_side = min(image_height, image_width)
        resized_short_side = height
        height = int(resized_short_side * image_height / short_side)
        width = int(resized_short_side * image_width / short_side)
    elif preprocessing.resize is Resize.CROP:
        shrink = min(image_height / height, image_width / width)
        height = round(image_height / shrink)
        width = round(image_width / shrink)
    return Rectangle(-round((width - input_width) / 2), -round((height - input_height) / 2), width, height)


def _gains_and_offsets(spec: TensorSpec, preprocessing: Preprocessing) -> list[tuple[float, float]]:
    """Returns a gain and an offset for each of the model's channels, which reads `byte * gain + offset`."""
    channels = zip(range(spec.channels), cycle(preprocessing.mean), cycle(preprocessing.std))
    return [(1 / 255 / std, -mean / std) for _, mean, std in channels]
