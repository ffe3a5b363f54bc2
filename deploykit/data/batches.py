"""Reads a dataset's items as model inputs, one batch at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Signature
from deploykit.data.arrays import matched
from deploykit.data.dataset import Dataset
from deploykit.data.objects import Size
from deploykit.data.preprocess import Placement, to_input


class PlacedImage(NamedTuple):
    """An item of a dataset, and where it lies in the model's input."""

    item: str
    size: Size
    placement: Placement

    def to_input(self, fractions: Array) -> Array:
        """Maps x and y from fractions of the image to the input's pixels."""
        left, top, width, height = self.placement
        return np.asarray(fractions * (width, height) + (left, top))

    def resampled(self, pixels: Array, input_size: Size, outside: int) -> Array:
        """Returns a map of labels that covers the image, as it lies in the input. No values are blended."""
        left, top, width, height = self.placement
        # Each of the input's pixels takes the value that lies under its centre.
        rows = np.floor((np.arange(input_size[0]) + 0.5 - top) * pixels.shape[0] / height)
        columns = np.floor((np.arange(input_size[1]) + 0.5 - left) * pixels.shape[1] / width)
        with_border = np.pad(pixels, 1, constant_values=outside)
        own_rows = with_border.take(rows.astype(int) + 1, 0, mode="clip")
        return np.asarray(own_rows.take(columns.astype(int) + 1, 1, mode="clip"))


# It returns an image's label, in the input's pixels and in whatever form its task's metrics read.
LabelReader = Callable[[PlacedImage], Any]


@dataclass(frozen=True)
class Batch:
    """The tensors for one call of a model, by the names of its inputs."""

    feeds: Tensors
    images: int = 0  # This many rows are real images. Repeats fill up the last batch, and a probe has none.
    labels: Sequence[Any] = ()  # Each image has what the task's `LabelReader` returns.


class _PreparedImage(NamedTuple):
    values: Array  # This is a batch of one.
    placed: PlacedImage


@dataclass(frozen=True)
class ImageSet:
    """Some of a dataset's items, as batches. They are read anew on each pass, so memory does not grow with them."""

    dataset: Dataset
    files: Sequence[str]
    signature: Signature
    read_label: LabelReader | None = None
    unreadable: set[str] = field(default_factory=set)  # Each pass adds the files that it has to skip.

    @property
    def labelled(self) -> bool:
        return self.read_label is not None

    @property
    def batch_size(self) -> int:
        return self.signature.inputs[0].shape[0]

    def __len__(self) -> int:
        """Returns the number of batches."""
        return math.ceil(len(self.files) / self.batch_size)

    def first(self, images: int) -> "ImageSet":
        """Returns the set of only the first so many images."""
        return replace(self, files=self.files[:images])

    def __iter__(self) -> Iterator[Batch]:
        return self._array_batches() if self.dataset.arrays else self._image_batches()

    def _array_batches(self) -> Iterator[Batch]:
        specs = self.signature.inputs
        arrays = matched(self.dataset.arrays, [spec.name for spec in specs])
        for spec in specs:
            shape = arrays[spec.name].shape
            if shape[1:] != spec.shape[1:]:
                raise DeploykitError(
                    f"{spec.name} is {list(shape)} in the samples, and {list(spec.shape)} in the model.",
                    "Only the first axis may differ: it counts the samples.",
                )
        for start in range(0, len(self.files), self.batch_size):
            items = self.files[start : start + self.batch_size]
            with_repeats = np.resize([self.dataset.rows[item] for item in items], self.batch_size)
            feeds = {spec.name: np.array(arrays[spec.name][with_repeats], spec.dtype) for spec in specs}
            labels = [self.read_label(self._filling_the_input(item)) for item in items] if self.read_label else []
            yield Batch(feeds, len(items), labels)

    def _filling_the_input(self, item: str) -> PlacedImage:
        return PlacedImage(item, self.signature.inputs[0].size, Placement.of_input(self.signature))

    def _image_batches(self) -> Iterator[Batch]:
        name = self.signature.inputs[0].name
        prepared = self._prepare_images()
        while images := list(islice(prepared, self.batch_size)):
            with_repeats = [images[row % len(images)] for row in range(self.batch_size)]
            values = np.concatenate([image.values for image in with_repeats])
            labels = [self.read_label(image.placed) for image in images] if self.read_label else []
            yield Batch({name: values}, len(images), labels)

    def _prepare_images(self) -> Iterator[_PreparedImage]:
        """Yields the images that can be read, and adds the others to `unreadable`."""
        preprocessing = self.signature.preprocessing
        assert preprocessing is not None
        for file in self.files:
            pixels = self.dataset.read(file)
            if pixels is None:
                self.unreadable.add(file)
                continue
            # Each image is shrunk as soon as it is read, since a batch of camera frames is large.
            # Ultralytics rounds its size up in training and validation, but not in prediction. On a hundred images
            # that one pixel can move a score by nearly a point, so each of the two is followed.
            values, (placement,) = to_input([pixels], self.signature.inputs[0], preprocessing, rounds_up=True)
            yield _PreparedImage(values, PlacedImage(file, pixels.shape[:2], Placement.of(placement, self.signature)))
        if self.unreadable.issuperset(self.files):
            raise DeploykitError(
                f"None of the images drawn from {self.dataset.location} can be read, such as {self.files[0]}.",
                "Check that they exist, and are whole images and not Git LFS pointers.",
            )
