"""Draws a prediction on its image."""

import colorsys

import cv2
import numpy as np

from deploykit.core.record import Array
from deploykit.tasks.predictions import ClassMap, Prediction

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_BLACK = (0, 0, 0)
_WHITE = (255, 255, 255)
_DARK = 200  # A caption is white on a colour whose brightest channel is below this.
_TINT = 0.4  # A class's colour has this share in each of its pixels.
_FIRST_HUE = 0.14  # The first class is yellow.
_HUE_STEP = 0.618  # Steps of the golden ratio keep the hues apart for any number of classes.
_CLASSES_IN_A_SHADE = 8  # After so many steps the hues nearly repeat, so the next classes get another shade.
_SHADES = ((0.8, 1), (1, 0.65), (0.35, 1))  # Each is a saturation and a value.
# Lines and text grow with the image. They have their usual size when its longer side is this many pixels.
_USUAL_SIDE = 640
_SMALLEST_ZOOM = 0.6  # Smaller text would be illegible.


def with_prediction_drawn(image: Array, prediction: Prediction) -> Array:
    """Returns a copy of the image with the prediction's outlines, points and captions on it."""
    picture = image.copy()
    zoom = max(max(image.shape[:2]) / _USUAL_SIDE, _SMALLEST_ZOOM)
    thickness = max(round(1.5 * zoom), 1)
    if isinstance(prediction, ClassMap):
        palette = np.array([_colour_of(label) for label in range(prediction.classes.max() + 1)], np.uint8)
        cv2.addWeighted(picture, 1 - _TINT, palette[prediction.classes], _TINT, 0, picture)
    # The captions come last, so that no line crosses one.
    for mark in sorted(prediction.marks(), key=lambda mark: bool(mark.text) and len(mark.points) == 1):
        colour = _colour_of(mark.label)
        points = mark.points.round().astype("int32")
        left, top = points.min(0).tolist()
        if len(points) > 1:
            cv2.polylines(picture, [points], isClosed=True, color=colour, thickness=thickness, lineType=cv2.LINE_AA)
        elif not mark.text:
            cv2.circle(picture, (left, top), thickness + 1, colour, cv2.FILLED, cv2.LINE_AA)
        if mark.text:
            _draw_caption(picture, mark.text, left, top, colour, font_scale=0.5 * zoom)
    return picture


def _colour_of(label: int) -> list[float]:
    hue = (_FIRST_HUE + label * _HUE_STEP) % 1
    saturation, value = _SHADES[label // _CLASSES_IN_A_SHADE % len(_SHADES)]
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
    return [255 * blue, 255 * green, 255 * red]


def _draw_caption(picture: Array, text: str, left: int, bottom: int, colour: list[float], font_scale: float) -> None:
    """Writes text on a coloured patch, which is moved as far as is needed to stay in the picture."""
    (width, ascent), descent = cv2.getTextSize(text, _FONT, font_scale, 1)
    left = max(min(left, picture.shape[1] - width), 0)
    baseline = max(bottom - descent, ascent)
    cv2.rectangle(picture, (left, baseline - ascent), (left + width, baseline + descent), colour, cv2.FILLED)
    cv2.putText(
        picture, text, (left, baseline), _FONT, font_scale, _BLACK if max(colour) > _DARK else _WHITE, 1, cv2.LINE_AA
    )
