"""Reads YOLO label files. Each line has a class, and then a box or a polygon in fractions of the image."""

from pathlib import Path

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array
from deploykit.data.dataset import mirrored, text_lines
from deploykit.data.objects import LabelledObject, Size, box_around

# Set by judgement. A label may reach a little beyond its image, but larger numbers must be pixels.
_LARGEST_FRACTION = 1.5
_BOX_NUMBERS = 4


def label_file(image: str) -> Path:
    """Returns where an image's labels are: under `labels` in place of the last `images` folder, or else beside it."""
    return (mirrored(image, "images", "labels") or Path(image)).with_suffix(".txt")


class YoloAnnotations:
    """Reads each image's label file when it is asked for. An image that has none is background."""

    classes_in_use = None

    def classes_in(self, image: str) -> list[str]:
        return [line.split()[0] for line in _lines_of(label_file(image)) if line.strip()]

    def objects_in(self, image: str, size: Size, keypoint_count: int) -> list[LabelledObject]:
        file = label_file(image)
        objects = []
        for number, line in enumerate(_lines_of(file), 1):
            if not line.strip():
                continue
            try:
                objects.append(_parse_line(line, keypoint_count))
            except ValueError as error:
                keypoints = f" and then the model's {keypoint_count} keypoints" if keypoint_count else ""
                raise DeploykitError(
                    f"Line {number} of {file} is not a YOLO label: {line.strip()!r}.",
                    f"Write `class x y width height`{keypoints}, with spaces between, as fractions of the image.",
                ) from error
        return objects


def _lines_of(file: Path) -> list[str]:
    return text_lines(file) if file.exists() else []


def _parse_line(line: str, keypoint_count: int) -> LabelledObject:
    """For a model with keypoints, the numbers after a box are those, and not more points of a polygon."""
    class_index, *numbers = map(float, line.split())
    pairs = np.reshape(numbers[:_BOX_NUMBERS] if keypoint_count else numbers, (-1, 2))
    is_class = class_index >= 0 and class_index.is_integer()
    if not is_class or len(pairs) < 2 or not _are_fractions(pairs):
        raise ValueError(line)
    if len(pairs) > 2:
        return LabelledObject(int(class_index), box_around(pairs), polygons=[pairs])
    centre, size = pairs
    box = box_around(np.array([centre - size / 2, centre + size / 2]))
    after_box = numbers[_BOX_NUMBERS:]
    return LabelledObject(int(class_index), box, keypoints=_keypoints(after_box, keypoint_count) if after_box else None)


def _keypoints(numbers: list[float], count: int) -> Array:
    points = np.reshape(numbers, (count, -1))
    if points.shape[1] == 2:  # With no visibility, a negative coordinate marks a point that has no label.
        points = np.c_[points, (points >= 0).all(1)]
    if points.shape[1] != 3 or not _are_fractions(points[points[:, 2] != 0, :2]):
        raise ValueError(numbers)
    return points


def _are_fractions(values: Array) -> bool:
    return bool(np.abs(values).max(initial=0) < _LARGEST_FRACTION)
