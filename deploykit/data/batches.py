"""Model inputs, one batch at a time: from image files or from arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Signature
from deploykit.data.arrays import matched
from deploykit.data.dataset import Dataset
from deploykit.data.preprocess import Placement, to_input
from deploykit.data.yolo import label_file, read_boxes


@dataclass(frozen=True)
class Batch:
    feeds: Tensors
    images: int = 0  # The leading rows that are real images. Repeats fill the last batch, and a probe has none.
    labels: Sequence[Array] = ()  # For each image a class, or points, or rows of class and corners, in pixels.


@dataclass(frozen=True)
class ImageSet:
    """Reads its files anew on each pass, so memory does not grow with their number."""

    dataset: Dataset
    files: Sequence[str]
    signature: Signature
    labelled: bool = False
    unreadable: set[str] = field(default_factory=set)

    @property
    def batch_size(self) -> int:
        return self.signature.inputs[0].shape[0]

    def __len__(self) -> int:
        return -(-len(self.files) // self.batch_size)

    def first(self, images: int) -> "ImageSet":
        return replace(self, files=self.files[:images])

    def __iter__(self) -> Iterator[Batch]:
        return self._of_arrays() if self.dataset.arrays else self._of_images()

    def _of_arrays(self) -> Iterator[Batch]:
        ports = self.signature.inputs
        arrays = matched(self.dataset.arrays, [port.name for port in ports])
        if port := next((port for port in ports if arrays[port.name].shape[1:] != port.shape[1:]), None):
            raise DeploykitError(
                f"{port.name} is {list(arrays[port.name].shape)} in the samples, and {list(port.shape)} in the model.",
                "Only the first axis may differ: it counts the samples.",
            )
        for start in range(0, len(self.files), self.batch_size):
            rows = [int(item.rpartition("#")[2]) for item in self.files[start : start + self.batch_size]]
            filled = np.resize(rows, self.batch_size)
            yield Batch({port.name: arrays[port.name][filled].astype(port.dtype) for port in ports}, len(rows))

    def _of_images(self) -> Iterator[Batch]:
        port, how = self.signature.inputs[0], self.signature.preprocessing
        assert how is not None
        # Each image is shrunk as soon as it is read, since a batch of camera frames is large.
        rows = ((file, *to_input([image], port, how)) for file, image in self._read())
        while group := list(islice(rows, self.batch_size)):
            values = np.concatenate([group[row % len(group)][1] for row in range(self.batch_size)])
            labels = [self._label(file, placement) for file, _, (placement,) in group] if self.labelled else []
            yield Batch({port.name: values}, len(group), labels)

    def _read(self) -> Iterator[tuple[str, Array]]:
        for file in self.files:
            if (image := self.dataset.read(file)) is None:
                self.unreadable.add(file)
            else:
                yield file, image
        if self.unreadable.issuperset(self.files):
            raise DeploykitError(
                f"None of the images drawn from {self.dataset.location} can be read, such as {self.files[0]}.",
                "Check that they exist, and are whole images and not Git LFS pointers.",
            )

    def _label(self, file: str, placement: Placement) -> Array:
        if self.dataset.points:
            return np.asarray(self.dataset.points[file] * placement[2:] + placement[:2])
        if self.dataset.has_class_folders:
            # A model that knows the folders' names may number them in its own order.
            names = self.signature.names if set(self.dataset.names) <= set(self.signature.names) else self.dataset.names
            return np.array(names.index(Path(file).parent.name))
        boxes = read_boxes(file, then_keypoints=self.signature.keypoints is not None)
        if self.signature.names and (boxes[:, 0] >= len(self.signature.names)).any():
            raise DeploykitError(
                f"{label_file(file)} has class {boxes[:, 0].max():.0f}, but the model has {len(self.signature.names)}.",
                "Number the classes from 0, and use the dataset that the model was trained on.",
            )
        boxes[:, 1:] = boxes[:, 1:] * np.tile(placement[2:], 2) + np.tile(placement[:2], 2)
        return boxes
