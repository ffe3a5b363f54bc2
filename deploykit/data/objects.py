"""The objects that are labelled in an image, in one form for every file format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array

Size = tuple[int, int]  # An image's height and width.


class RunLengths(NamedTuple):
    """A mask in COCO's run-length encoding (RLE). The runs go down the columns, and the first is of background."""

    size: Size
    counts: Sequence[int]

    def decoded(self) -> Array:
        """Returns the mask, with 1 on the object and 0 elsewhere."""
        values = (np.arange(len(self.counts)) % 2).astype(np.uint8)
        return np.repeat(values, self.counts).reshape(self.size, order="F")


class LabelledObject(NamedTuple):
    """One object. Its coordinates are in pixels while a file is read, and then in fractions of the image."""

    class_index: int  # It is a position among the dataset's names.
    box: Sequence[float]  # x1, y1, x2, y2
    polygons: Sequence[Array] = ()  # The outlines of its pieces, or the corners of an oriented box.
    mask: RunLengths | None = None  # This stands in place of the polygons, and covers the whole image.
    keypoints: Array | None = None  # Each row is x, y and a visibility, which is 0 for a point that has no label.
    area: float | None = None  # OKS is scaled by this, if the file gives it.
    is_crowd: bool = False  # It is a region of many objects. Any number of detections may lie in it, and none counts.
    is_difficult: bool = False  # A model gains nothing by finding it, and loses nothing by missing it.

    def in_fractions_of(self, size: Size) -> "LabelledObject":
        height, width = size
        x1, y1, x2, y2 = self.box
        return self._replace(
            box=(x1 / width, y1 / height, x2 / width, y2 / height),
            polygons=[polygon / (width, height) for polygon in self.polygons],
            keypoints=None if self.keypoints is None else self.keypoints / (width, height, 1),
            area=None if self.area is None else self.area / (width * height),
        )

    def rotated(self, degrees: float) -> "LabelledObject":
        """Returns the object with its box turned clockwise about its centre, as CVAT writes oriented boxes."""
        if not degrees:
            return self
        x1, y1, x2, y2 = self.box
        corners = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])
        centre = corners.mean(0)
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        turned = centre + (corners - centre) @ [[cos, sin], [-sin, cos]]
        return self._replace(box=box_around(turned), polygons=[turned])


def box_around(points: Array) -> list[float]:
    return [*points.min(0).tolist(), *points.max(0).tolist()]


class Annotations(Protocol):
    """The labelled objects of all of a dataset's images."""

    @property
    def classes_in_use(self) -> set[int] | None:
        """The classes that have any object, if the format names them. It is None if the format only numbers them."""

    def classes_in(self, image: str) -> list[str]:
        """Returns a word for the class of each of an image's objects. It is quick, and checks nothing."""

    def objects_in(self, image: str, size: Size, keypoint_count: int) -> list[LabelledObject]:
        """Returns an image's objects, in fractions of it. `keypoint_count` is how many the model gives for each."""


class AnnotatedImage(NamedTuple):
    size: Size | None  # The size that the file states, if it states one.
    objects: list[LabelledObject]  # They are in pixels.


@dataclass(frozen=True)
class NamedAnnotations:
    """The annotations of a format that names its classes and measures in pixels, as COCO JSON and Pascal VOC do."""

    images: Mapping[str, AnnotatedImage]  # An image that is not here is background.

    @property
    def classes_in_use(self) -> set[int]:
        return {each.class_index for image in self.images.values() for each in image.objects}

    def classes_in(self, image: str) -> list[str]:
        return [str(each.class_index) for each in self.images[image].objects] if image in self.images else []

    def objects_in(self, image: str, size: Size, keypoint_count: int) -> list[LabelledObject]:
        if image not in self.images:
            return []
        stated_size, objects = self.images[image]
        if stated_size and stated_size != size and stated_size == size[::-1]:
            raise DeploykitError(
                f"{image} is {size[1]}x{size[0]} pixels, but its labels are for an image of {size[0]}x{size[1]}.",
                "It was probably labelled without its EXIF rotation. Remove that tag from the images.",
            )
        counts = {len(each.keypoints) for each in objects if each.keypoints is not None}
        if keypoint_count and (other_counts := counts - {keypoint_count}):
            raise DeploykitError(
                f"The labels of {image} have {max(other_counts)} keypoints, and the model {keypoint_count}.",
                "Give --data the model's own dataset.",
            )
        # The stated size comes first, so that labels still fit images that were resized afterwards.
        return [each.in_fractions_of(stated_size or size) for each in objects]
