"""Image classification, from logits, or from the probabilities of a softmax or of sigmoids."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from deploykit.core.choices import TaskName
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Part
from deploykit.data.arrays import labels_among
from deploykit.data.batches import LabelReader
from deploykit.data.dataset import Dataset
from deploykit.tasks.base import TINY, Task
from deploykit.tasks.class_names import require_same_classes
from deploykit.tasks.layouts import Layout, LayoutHints
from deploykit.tasks.losses import TorchOutputs, log_of, part_of, softmax_errors
from deploykit.tasks.measures import FieldErrors, Mean, Measure, Share, counts_of
from deploykit.tasks.metrics import MeanOverImages, Metric
from deploykit.tasks.predictions import Classes, View
from deploykit.tasks.probabilities import come_from_softmax, softmax

if TYPE_CHECKING:
    from torch import Tensor

# These are set by judgement.
_LEADING_CLASSES = 5  # `distance` looks at this many classes of an image. Weaker ones can hardly become the answer.
_SMALLEST_PROBABILITY = 1e-6  # Below this, a probability in FP16 has no digits left.


class _Answer(NamedTuple):
    true_class: int
    is_right: bool


class TopOne(Metric):
    name = "top-1"
    protocol = "the share of images whose label is the class with the highest score"

    def tally(self, decoded: Array, label: int) -> _Answer:
        return _Answer(label, bool(decoded.argmax() == label))

    def scoreboard(self, tallies: Sequence[_Answer]) -> MeanOverImages:
        return MeanOverImages([100 * each.is_right for each in tallies], [each.true_class for each in tallies])


class _AnswerChange(NamedTuple):
    """How two models' probabilities differ on one image."""

    answer: int  # This is the reference's top class.
    is_changed: bool
    moved: float  # This is the total variation distance.


class Classification(Task):
    task_names = (TaskName.CLASSIFY,)

    @classmethod
    def layout_of(cls, outputs: Tensors, hints: LayoutHints) -> Layout | None:
        (name, values), *others = outputs.items()
        if others or not hints.size or not _has_a_value_for_each_class(values):
            return None
        are_probabilities = name in hints.sigmoids or come_from_softmax(values, 1)
        part = Part(name="probabilities" if are_probabilities else "logits", output=name)
        return Layout(TaskName.CLASSIFY, (part,), classes=values.shape[1])

    @classmethod
    def is_suggested_by(cls, dataset: Dataset) -> bool:
        return dataset.has_class_folders or _class_numbers(dataset) is not None

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        return (TopOne(),)

    def label_reader(self, dataset: Dataset) -> LabelReader | None:
        classes = _class_numbers(dataset)
        if classes is not None:
            class_count = len(self.signature.names)
            if classes.min() < 0 or classes.max() >= class_count:
                raise DeploykitError(
                    f"The labels of {dataset.location} run from {classes.min()} to {classes.max()}, "
                    f"but the model has {class_count} classes.",
                    "Number the classes from 0. If these labels are no classes, give --task tensors.",
                )
            return lambda image: int(classes[dataset.rows[image.item]])
        if not dataset.has_class_folders:
            return None
        require_same_classes(dataset, self.signature)
        # A model that knows the folders' names may number them in its own order.
        knows_folders = set(dataset.names) <= set(self.signature.names)
        names = self.signature.names if knows_folders else dataset.names
        return lambda image: names.index(Path(image.item).parent.name)

    def _probabilities(self, outputs: Tensors) -> Array:
        values = self._first_output(outputs).astype(np.float32)
        values = values.reshape(len(values), -1)
        if self.signature.part("probabilities"):
            return values
        return softmax(values, 1)

    def decode(self, outputs: Tensors, row: int) -> Array:
        return np.asarray(self._probabilities(outputs)[row])

    def classes_found(self, outputs: Tensors) -> set[int]:
        return set(self._probabilities(outputs).argmax(1).tolist())

    def difference(self, reference: Array, candidate: Array) -> _AnswerChange:
        answer = int(reference.argmax())
        total = max(reference.sum(), 1)  # Sigmoids can add up to more than 1.
        moved = np.abs(reference - candidate).sum() / (2 * total)
        return _AnswerChange(answer, bool(candidate.argmax() != answer), float(moved))

    def agreement(self, differences: Sequence[_AnswerChange]) -> list[Measure]:
        answers, is_changed, moved = map(np.array, zip(*differences, strict=True))
        return [
            Share(
                "top1_changed", "top-1 changed", counts_of(answers[is_changed]), counts_of(answers), shows_in_score=True
            ),
            Mean("probability_moved", "probability moved", float(moved.mean()), len(moved), shows_in_score=True),
        ]

    def field_errors(self, reference: Tensors, candidate: Tensors) -> dict[str, FieldErrors]:
        """Compares logits, which show a fault even in a class whose probability stays near 0 on every sample."""
        errors = np.abs(self._logits(reference) - self._logits(candidate))
        return {"logits": FieldErrors.of(errors.reshape(len(errors), -1), weights=1)}

    def _logits(self, outputs: Tensors) -> Array:
        values = self._first_output(outputs).astype(np.float32)
        if self.signature.part("probabilities"):
            return np.asarray(np.log(values.clip(0) + _SMALLEST_PROBABILITY))
        return values

    def prediction(self, outputs: Tensors, row: int, view: View) -> Classes:
        return Classes(self.decode(outputs, row), self.signature.names, view.size)

    def distance(self, reference: Tensors, candidate: Tensors) -> float:
        """Returns how much the gaps between the leading classes' logits change.

        Probabilities would let a few close calls decide.
        """
        wanted = np.log(self._probabilities(reference).clip(0) + TINY)
        got = np.log(self._probabilities(candidate).clip(0) + TINY)
        leading_classes = np.argsort(-wanted, 1)[:, :_LEADING_CLASSES]
        changes = np.take_along_axis(wanted - got, leading_classes, 1)
        return float(changes.var(1).sum())

    def distillation_errors(self, teacher: TorchOutputs, student: TorchOutputs) -> list["Tensor"]:
        (part,) = self.signature.parts
        wanted, got = (part_of(outputs, part).flatten(1) for outputs in (teacher, student))
        if part.name == "probabilities":
            wanted, got = log_of(wanted), log_of(got)
        return [softmax_errors(wanted, got, ignores_shift=part.name == "logits")]


def _has_a_value_for_each_class(values: Array) -> bool:
    """Returns whether the shape is `[batch, classes]`, perhaps followed by axes of size 1."""
    return bool(values.ndim >= 2 and values[0].size == values.shape[1] and values.shape[1] >= 2)


def _class_numbers(dataset: Dataset) -> Array | None:
    """Returns the labels that come with ready-made images, if they are one whole number for each."""
    labels = labels_among(dataset.arrays)
    return labels.ravel() if labels is not None and labels.size == len(labels) else None
