"""A model's prediction for one image, in that image's own pixels. Each kind gives its JSON, and the marks to draw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Signature
from deploykit.data.preprocess import Placement

_LEAST_VISIBILITY = 0.5  # A keypoint is drawn if it is at least as likely to be visible as not.
_CLASSES_DRAWN = 3  # Set by judgement. More captions would hide the image.
_LEAST_CAPTIONED_SHARE = 0.005  # Set by judgement. A smaller region would be hidden by its own caption.
_CLASSES_LISTED = 5  # The JSON lists the customary top five.
_RECTANGLE_POINTS = [[0, 1], [2, 1], [2, 3], [0, 3]]  # These pick a box's four corners out of x1, y1, x2, y2.


class View(NamedTuple):
    """How a model's input shows an image. A point of the input lies at `point * scale + offset` in the image."""

    size: tuple[int, ...]  # The image's height and width.
    scale: tuple[float, float] = (1, 1)
    offset: tuple[float, float] = (0, 0)

    @classmethod
    def of(cls, size: tuple[int, ...], placement: Placement) -> "View":
        """Returns the view of an image of this height and width, which lies at `placement` in the input."""
        scale_x = size[1] / placement.width
        scale_y = size[0] / placement.height
        return cls(size, (scale_x, scale_y), (-placement.left * scale_x, -placement.top * scale_y))

    @classmethod
    def of_input(cls, signature: Signature) -> "View":
        """Returns the view of an image that is the graph's whole input."""
        return cls.of(signature.inputs[0].size, Placement.of_input(signature))

    def to_image(self, points: Array) -> Array:
        """Maps x and y from the input's pixels to the image's."""
        return np.asarray(points * np.array(self.scale, np.float32) + np.array(self.offset, np.float32))


class Mark(NamedTuple):
    """Something to draw. Several points are a closed outline. One point is a dot or, if it has text, a caption."""

    points: Array
    text: str = ""
    label: int = 0  # The class, which chooses the colour.


def class_name(names: Sequence[str], label: float) -> str:
    return names[int(label)] if 0 <= label < len(names) else f"class_{int(label)}"


def _outlines_of(mask: Array) -> list[Array]:
    """Returns the outer outline of each piece of a mask."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [contour[:, 0] for contour in contours]


def _rounded(values: Array, digits: int = 2) -> Any:
    return np.round(values.astype(float), digits).tolist()


@dataclass(frozen=True)
class Detections:
    """The objects that a detector predicts, best first."""

    boxes: Array  # Each row is x1, y1, x2, y2. An oriented box gives the upright one around it.
    scores: Array
    classes: Array
    names: Sequence[str]  # The names of all the model's classes.
    size: tuple[int, ...]  # The image's height and width.
    keypoints: Array | None = None  # Each detection's points have x, y and, if the model gives it, a visibility.
    corners: Array | None = None  # The four corners of each oriented box.
    angles: Array | None = None  # The angle of each oriented box, in radians.
    masks: Sequence[Array] | None = None  # Each covers only its box, from the pixel that holds x1, y1.

    def __len__(self) -> int:
        return len(self.scores)

    def mask(self, index: int) -> Array:
        """Returns one detection's mask at the size of the image."""
        assert self.masks is not None, "only a segmentation model has masks"
        left, top = self._top_left(index)
        height, width = self.masks[index].shape
        whole = np.zeros(self.size, bool)
        whole[top : top + height, left : left + width] = self.masks[index]
        return whole

    def _top_left(self, index: int) -> Array:
        return self.boxes[index, :2].astype(int)

    def _mask_outlines(self, index: int) -> list[Array]:
        if self.masks is None or not self.masks[index].size:
            return []
        return [outline + self._top_left(index) for outline in _outlines_of(self.masks[index])]

    def _box_outline(self, index: int) -> Array:
        if self.corners is None:
            return self.boxes[index, _RECTANGLE_POINTS]
        return np.asarray(self.corners[index])

    def marks(self) -> Iterator[Mark]:
        for index, label in enumerate(self.classes.tolist()):
            caption = f"{class_name(self.names, label)} {self.scores[index]:.2f}"
            yield Mark(self._box_outline(index), caption, label)
            for outline in self._mask_outlines(index):
                yield Mark(outline, label=label)
            if self.keypoints is not None:
                for keypoint in self.keypoints[index]:
                    visibility = keypoint[2:]  # It is empty if the model gives none, and then the point is drawn.
                    if (visibility >= _LEAST_VISIBILITY).all():
                        yield Mark(keypoint[None, :2], label=label)

    def as_json(self) -> dict[str, Any]:
        return {"detections": [self._one_as_json(index, label) for index, label in enumerate(self.classes.tolist())]}

    def _one_as_json(self, index: int, label: int) -> dict[str, Any]:
        entry = {
            "class": label,
            "name": class_name(self.names, label),
            "score": _rounded(self.scores[index], 4),
            "box": _rounded(self.boxes[index]),
        }
        if self.keypoints is not None:
            entry["keypoints"] = _rounded(self.keypoints[index])
        if self.corners is not None:
            entry["corners"] = _rounded(self.corners[index])
        if self.angles is not None:
            entry["angle"] = _rounded(self.angles[index], 4)
        if self.masks is not None:
            entry["outlines"] = [outline.tolist() for outline in self._mask_outlines(index)]
        return entry


@dataclass(frozen=True)
class Classes:
    """The probability that a classifier gives to each class."""

    probabilities: Array
    names: Sequence[str]
    size: tuple[int, ...]  # The image's height and width.

    def top(self, count: int = 1) -> list[tuple[str, float]]:
        """Returns the name and the probability of each of the likeliest classes."""
        best = np.argsort(-self.probabilities, kind="stable")[:count]
        return [(class_name(self.names, label), float(self.probabilities[label])) for label in best]

    def marks(self) -> Iterator[Mark]:
        line_height = self.size[1] / 15
        for line, (name, probability) in enumerate(self.top(_CLASSES_DRAWN)):
            baseline = line_height * (1.2 + line)
            yield Mark(np.array([[0, baseline]]), f"{name} {probability:.2f}")

    def as_json(self) -> dict[str, Any]:
        return {"classes": [{"name": name, "score": round(score, 4)} for name, score in self.top(_CLASSES_LISTED)]}


@dataclass(frozen=True)
class ClassMap:
    """The class that a semantic segmentation model gives to each pixel."""

    classes: Array  # It has the image's height and width.
    names: Sequence[str]

    def shares(self) -> dict[int, float]:
        """Returns the share of the image that each class covers, the largest first."""
        counts = np.bincount(self.classes.ravel())
        largest_first = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return {int(label): float(counts[label] / self.classes.size) for label in largest_first}

    def mask(self, label: int) -> Array:
        """Returns which pixels are of one class."""
        return np.asarray(self.classes == label)

    def marks(self) -> Iterator[Mark]:
        for label, share in self.shares().items():
            mask = self.mask(label)
            yield from (Mark(outline, label=label) for outline in _outlines_of(mask) if len(outline) > 1)
            if share >= _LEAST_CAPTIONED_SHARE:
                # The caption goes where the class is widest.
                depth = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
                _, _, _, deepest = cv2.minMaxLoc(depth)
                yield Mark(np.array([deepest]), class_name(self.names, label), label)

    def as_json(self) -> dict[str, Any]:
        regions = [
            {
                "class": label,
                "name": class_name(self.names, label),
                "share": round(share, 4),
                "outlines": [outline.tolist() for outline in _outlines_of(self.mask(label))],
            }
            for label, share in self.shares().items()
        ]
        return {"regions": regions}


@dataclass(frozen=True)
class Faces:
    """The landmarks that a model predicts for one face or for several."""

    points: Array  # It holds x and y for each face and each point.

    def marks(self) -> Iterator[Mark]:
        return (Mark(point) for point in self.points.reshape(-1, 1, 2))

    def as_json(self) -> dict[str, Any]:
        return {"faces": _rounded(self.points)}


@dataclass(frozen=True)
class Outputs:
    """The plain outputs of a model whose task is unknown."""

    tensors: Tensors

    def marks(self) -> Iterator[Mark]:
        return iter(())

    def as_json(self) -> dict[str, Any]:
        return {"outputs": {name: values.tolist() for name, values in self.tensors.items()}}


Prediction = Detections | Classes | ClassMap | Faces | Outputs
