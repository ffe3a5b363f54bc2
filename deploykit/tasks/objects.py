"""The objects in one image, as a detector finds them and as its labels give them. Both are in the input's pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deploykit.core.record import Array, Tensors
from deploykit.data.batches import PlacedImage
from deploykit.data.objects import LabelledObject


@dataclass(frozen=True)
class FoundObjects:
    """A detector's boxes after NMS, best first, down to the faint ones that mAP needs."""

    corners: Array  # Each row is x1, y1, x2, y2. An oriented box gives the upright one around it.
    fields: Tensors  # These are the fields that `candidate_boxes.py` describes.
    prototypes: Array | None = None  # The masks are assembled from these.

    @property
    def scores(self) -> Array:
        return self.fields["scores"]

    @property
    def classes(self) -> Array:
        return self.fields["labels"]

    def best(self, count: int) -> "FoundObjects":
        fields = {name: values[:count] for name, values in self.fields.items()}
        return FoundObjects(self.corners[:count], fields, self.prototypes)

    def confident(self, conf: float) -> "FoundObjects":
        """Returns the boxes that score at least `conf`."""
        return self.best(int(np.count_nonzero(self.scores >= conf)))


@dataclass(frozen=True)
class TrueObjects:
    """The labels of one image."""

    objects: Sequence[LabelledObject]  # These are still in fractions of the image, but have the model's classes.
    image: PlacedImage
    keypoint_sigmas: Sequence[float] = ()

    @cached_property
    def corners(self) -> Array:
        fractions = np.reshape([each.box for each in self.objects], (-1, 2, 2))
        return self.image.to_input(fractions).reshape(-1, 4)

    @cached_property
    def classes(self) -> Array:
        return np.array([each.class_index for each in self.objects], int)

    @cached_property
    def is_crowd(self) -> Array:
        return np.array([each.is_crowd for each in self.objects], bool)

    @cached_property
    def is_ignored(self) -> Array:
        return np.array([each.is_crowd or each.is_difficult for each in self.objects], bool)
