"""Semantic segmentation: a class for each pixel, from a map of scores or from a map of class numbers."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from deploykit.core.choices import TaskName
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Part
from deploykit.data.arrays import labels_among
from deploykit.data.batches import LabelReader, PlacedImage
from deploykit.data.class_masks import IGNORED
from deploykit.data.dataset import Dataset
from deploykit.tasks.base import Task
from deploykit.tasks.class_names import require_same_leading_classes
from deploykit.tasks.layouts import Layout, LayoutHints
from deploykit.tasks.losses import TorchOutputs, part_of, probability_errors, softmax_errors
from deploykit.tasks.mean_iou import NO_LABEL, MeanIou
from deploykit.tasks.measures import Mean, Measure, Share
from deploykit.tasks.metrics import Metric
from deploykit.tasks.predictions import ClassMap, View
from deploykit.tasks.probabilities import come_from_softmax, sigmoid, softmax

if TYPE_CHECKING:
    from torch import Tensor

# These are set by judgement.
# A full-size map with fewer channels is as likely to be an image, a depth map or a flow field, so it needs a hint.
_FEWEST_CERTAIN_CLASSES = 5
_CLEAR_LEAD = 2  # A class stands out if it is this many times as likely as by chance.
_SMALLEST_REGION = 0.005  # A class counts as present in an image from this share of its pixels.
_DISTANCE_PIXELS = 128**2  # `distance` looks at about this many pixels, evenly spaced.


class _PixelChanges(NamedTuple):
    """How two class maps of one image differ."""

    share: float  # The share of the pixels that change.
    present: list[int]  # The classes that either side has a region of.
    lost: list[int]  # Those of them whose larger region is mostly something else on the other side.


class SemanticSegmentation(Task):
    task_names = (TaskName.SEMANTIC,)

    @classmethod
    def layout_of(cls, outputs: Tensors, hints: LayoutHints) -> Layout | None:
        (name, values), *others = outputs.items()
        if others or not hints.size or values.ndim not in (3, 4) or not _is_scaled(hints.size, values.shape[-2:]):
            return None
        channels = values.shape[1] if values.ndim == 4 else 1
        if channels == 1 and (name in hints.decisions or values.dtype.kind != "f"):
            return Layout(TaskName.SEMANTIC, (Part(name="classes", output=name, discrete=True),), classes=None)
        is_softmax = channels > 1 and come_from_softmax(values, 1)
        part = Part(name="probabilities" if is_softmax or name in hints.sigmoids else "logits", output=name)
        is_full_size = hints.upsamples and values.shape[-2:] == hints.size
        has_many_classes = channels >= _FEWEST_CERTAIN_CLASSES and name not in hints.sigmoids
        is_certain = (
            is_full_size and has_many_classes and _has_clear_leaders(values if is_softmax else softmax(values, 1))
        )
        return Layout(TaskName.SEMANTIC, (part,), classes=max(channels, 2), is_certain=is_certain)

    @classmethod
    def is_suggested_by(cls, dataset: Dataset) -> bool:
        return dataset.read_mask is not None or _label_maps(dataset) is not None

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        return (MeanIou(),)

    @property
    def _part(self) -> Part:
        return self.signature.parts[0]

    def _channels(self, outputs: Tensors) -> Array:
        """Returns the output as batch, channels, height and width."""
        values = self._first_output(outputs)
        return values if values.ndim == 4 else values[:, None]

    # Decoding

    def decode(self, outputs: Tensors, row: int) -> Array:
        """Returns the class of each of the input's pixels. A smaller map of scores is first enlarged, bilinearly."""
        channels = self._channels(outputs)[row]
        height, width = self.signature.network_size
        if self._part.discrete:
            classes = channels[0].astype(np.uint16)
            return np.asarray(cv2.resize(classes, (width, height), interpolation=cv2.INTER_NEAREST_EXACT))
        if channels.shape[1:] != (height, width):
            channels = np.array([cv2.resize(channel.astype(np.float32), (width, height)) for channel in channels])
        if len(channels) == 1:
            threshold = 0.5 if self._part.name == "probabilities" else 0
            return np.asarray(channels[0] > threshold, np.uint16)
        return _leading_channel(channels)

    def prediction(self, outputs: Tensors, row: int, view: View) -> ClassMap:
        height, width = view.size
        # The halves align the pixels' centres.
        scale = np.array(view.scale, float)
        input_to_image = np.c_[np.diag(scale), view.offset + scale / 2 - 0.5]
        classes = cv2.warpAffine(
            self.decode(outputs, row),
            input_to_image,
            (width, height),
            flags=cv2.INTER_NEAREST,
            borderMode=cv2.BORDER_REPLICATE,
        )
        return ClassMap(classes, self.signature.names)

    def classes_found(self, outputs: Tensors) -> set[int]:
        channels = self._sampled(outputs)
        return set() if channels.shape[1] == 1 else set(np.unique(channels.argmax(1)).tolist())

    # Labels

    def label_reader(self, dataset: Dataset) -> LabelReader | None:
        maps = _label_maps(dataset)
        if maps is not None:
            return lambda image: self._in_input(maps[dataset.rows[image.item]], image)
        read_mask = dataset.read_mask
        if read_mask is None:
            return None
        if not dataset.annotations and self._channels_in_output > 1:  # With annotations, the names are the objects'.
            require_same_leading_classes(dataset, self.signature)
        return lambda image: self._in_input(read_mask(image.item), image)

    @property
    def _channels_in_output(self) -> int:
        shape = self.signature.outputs[0].shape
        return shape[1] if len(shape) == 4 else 1

    def _in_input(self, mask: Array | None, image: PlacedImage) -> Array:
        """Returns the true class of each of the input's pixels. A border, and an image with no mask, have none."""
        input_size = self.signature.network_size
        if mask is None:
            return np.full(input_size, NO_LABEL)
        classes = image.resampled(mask.astype(np.int32), input_size, outside=NO_LABEL)
        class_count = len(self.signature.names)
        if class_count == 2 and not (classes == 1).any():
            classes[classes == IGNORED] = 1  # A mask of one class is usually saved in black and white.
        if class_count <= IGNORED:
            classes[classes == IGNORED] = NO_LABEL
        if class_count and classes.max() >= class_count:
            raise DeploykitError(
                f"The mask of {image.item} has class {classes.max()}, but the model has {class_count}.",
                f"Number the classes from 0, with {IGNORED} for pixels to ignore, or give data.yaml a `label_mapping`.",
            )
        return classes.clip(NO_LABEL)

    # Comparing two models

    def difference(self, reference: Array, candidate: Array) -> _PixelChanges:
        is_same = reference == candidate
        length = int(max(reference.max(), candidate.max())) + 1
        wanted, got, kept = (
            np.bincount(each.ravel(), minlength=length) for each in (reference, candidate, reference[is_same])
        )
        larger = np.maximum(wanted, got)
        is_present = larger >= _SMALLEST_REGION * reference.size
        is_lost = is_present & (kept < larger / 2)
        return _PixelChanges(
            1 - float(is_same.mean()), np.flatnonzero(is_present).tolist(), np.flatnonzero(is_lost).tolist()
        )

    def agreement(self, differences: Sequence[_PixelChanges]) -> list[Measure]:
        changed = float(np.mean([image.share for image in differences]))
        return [
            Mean("pixels_changed", "pixels changed", changed, len(differences), shows_in_score=True),
            Share(
                "clearly_lost",
                "the share of regions that are clearly lost or gained",
                events=Counter(label for image in differences for label in image.lost),
                cases=Counter(label for image in differences for label in image.present),
                minor=True,
            ),
        ]

    def _sampled(self, outputs: Tensors) -> Array:
        channels = self._channels(outputs)
        spacing = max(round(np.sqrt(channels[0, 0].size / _DISTANCE_PIXELS)), 1)
        return channels[..., ::spacing, ::spacing]

    def distance(self, reference: Tensors, candidate: Tensors) -> float:
        """Returns the squared error of the probabilities, which is large only where the class is a close call."""
        if self._part.discrete:
            return super().distance(reference, candidate)
        wanted, got = (self._sampled(outputs).astype(np.float32) for outputs in (reference, candidate))
        if self._part.name == "logits":
            wanted, got = (sigmoid(logits) if logits.shape[1] == 1 else softmax(logits, 1) for logits in (wanted, got))
        return float(np.square(wanted - got).sum() / wanted[0, 0].size)

    def distillation_errors(self, teacher: TorchOutputs, student: TorchOutputs) -> list["Tensor"]:
        wanted, got = (part_of(outputs, self._part) for outputs in (teacher, student))
        if self._part.name == "probabilities":
            return [probability_errors(wanted, got)]
        if self._channels_in_output == 1:
            return [probability_errors(wanted.sigmoid(), got.sigmoid())]
        return [softmax_errors(wanted, got)]


def _is_scaled(input_size: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Returns whether a map of this size covers the input at one stride, allowing for sides that were rounded."""
    stride = max(round(input_size[0] / size[0]), 1)
    return min(size) > 1 and all(abs(side / stride - count) <= 1 for side, count in zip(input_size, size, strict=True))


def _has_clear_leaders(probabilities: Array) -> bool:
    """Returns whether one class stands out at most pixels. In a stack of heatmaps, none does."""
    return bool(np.median(probabilities.max(1)) > _CLEAR_LEAD / probabilities.shape[1])


def _label_maps(dataset: Dataset) -> Array | None:
    """Returns the labels that come with ready-made inputs, if they give a class for each pixel."""
    labels = labels_among(dataset.arrays)
    if labels is not None and labels.ndim == 4 and labels.shape[1] == 1:
        return labels[:, 0]
    return labels if labels is not None and labels.ndim == 3 else None


def _leading_channel(channels: Array) -> Array:
    """Does what `argmax(0)` does, several times as fast, since it never transposes the map."""
    leader = np.zeros(channels.shape[1:], np.uint16)
    best = channels[0].copy()
    for index, channel in enumerate(channels[1:], 1):
        np.maximum(leader, (channel > best) * np.uint16(index), out=leader)
        np.maximum(best, channel, out=best)
    return leader
