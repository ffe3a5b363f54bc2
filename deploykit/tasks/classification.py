"""Image classification, from logits, or from the probabilities of a softmax or of sigmoids."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deploykit.core.choices import TaskName
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Part
from deploykit.data.batches import LabelReader
from deploykit.data.dataset import Dataset
from deploykit.tasks.base import TINY, Scorer, Task
from deploykit.tasks.class_names import require_same_classes
from deploykit.tasks.layouts import Layout, LayoutHints
from deploykit.tasks.losses import TorchOutputs, log_of, part_of
from deploykit.tasks.measures import FieldErrors, Mean, Measure, Share, counts_of
from deploykit.tasks.predictions import Classes, View

if TYPE_CHECKING:
    from torch import Tensor

# These are set by judgement.
_LEADING_CLASSES = 5  # `distance` looks at this many classes of an image. Weaker ones can hardly become the answer.
_SOFTMAX_TOLERANCE = 1e-3  # The outputs of a softmax add up to 1 this closely, even after rounding.
_SMALLEST_PROBABILITY = 1e-6  # Below this, a probability in FP16 has no digits left.
_TEMPERATURE = 2  # Softer probabilities teach a student about more classes of each image (Hinton et al. 2015).


class Classification(Task):
    task_names = (TaskName.CLASSIFY,)
    metric = "top-1"
    protocol = "the share of images whose folder names the class with the highest score"

    @classmethod
    def layout_of(cls, outputs: Tensors, hints: LayoutHints) -> Layout | None:
        (name, values), *others = outputs.items()
        if others or not hints.size or not _has_a_value_for_each_class(values):
            return None
        are_probabilities = name in hints.sigmoids or _comes_from_softmax(values)
        part = Part(name="probabilities" if are_probabilities else "logits", output=name)
        return Layout(TaskName.CLASSIFY, (part,), classes=values.shape[1])

    @classmethod
    def is_suggested_by(cls, dataset: Dataset) -> bool:
        return dataset.has_class_folders

    def label_reader(self, dataset: Dataset) -> LabelReader | None:
        if not dataset.has_class_folders:
            return None
        require_same_classes(dataset, self.signature)
        # A model that knows the folders' names may number them in its own order.
        knows_folders = set(dataset.names) <= set(self.signature.names)
        names = self.signature.names if knows_folders else dataset.names
        return lambda file, _: np.array(names.index(Path(file).parent.name))

    def _probabilities(self, outputs: Tensors) -> Array:
        values = self._first_output(outputs).astype(np.float32)
        values = values.reshape(len(values), -1)
        if self.signature.part("probabilities"):
            return values
        return _softmax(values)

    def decode(self, outputs: Tensors, row: int) -> Array:
        return np.asarray(self._probabilities(outputs)[row])

    def classes_found(self, outputs: Tensors) -> set[int]:
        return set(self._probabilities(outputs).argmax(1).tolist())

    def agreement(self, reference: Sequence[Array], candidate: Sequence[Array]) -> list[Measure]:
        wanted, got = np.array(reference), np.array(candidate)
        answers = wanted.argmax(1)
        is_changed = answers != got.argmax(1)
        totals = np.maximum(wanted.sum(1), 1)  # Sigmoids can add up to more than 1.
        moved = np.abs(wanted - got).sum(1) / (2 * totals)  # This is the total variation distance.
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

    def scorer(self, decoded: Sequence[Array], labels: Sequence[Array]) -> Scorer:
        is_right = np.argmax(decoded, 1) == np.array(labels)
        return lambda weights: 100 * float(np.average(is_right, weights=weights))

    def class_scores(self, decoded: Sequence[Array], labels: Sequence[Array]) -> dict[int, float]:
        answers = np.argmax(decoded, 1)
        truth = np.array(labels)
        return {int(label): 100 * float(np.mean(answers[truth == label] == label)) for label in np.unique(truth)}

    def class_counts(self, labels: Sequence[Array]) -> Counter[int]:
        return counts_of(np.array(labels))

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
        """Returns the second-order form of the KL divergence between the softened probabilities."""
        (part,) = self.signature.parts
        wanted, got = (part_of(outputs, part).flatten(1) for outputs in (teacher, student))
        if part.name == "probabilities":
            wanted, got = log_of(wanted), log_of(got)
        weights = (wanted / _TEMPERATURE).softmax(1)
        changes = got - wanted
        # A softmax ignores a shift of all its logits, but sigmoids do not.
        common_shift = (weights * changes).sum(1, keepdim=True) if part.name == "logits" else 0
        return [weights.sqrt() * (changes - common_shift)]


def _has_a_value_for_each_class(values: Array) -> bool:
    """Returns whether the shape is `[batch, classes]`, perhaps followed by axes of size 1."""
    return bool(values.ndim >= 2 and values[0].size == values.shape[1] and values.shape[1] >= 2)


def _comes_from_softmax(values: Array) -> bool:
    return bool(values.min() >= 0 and np.allclose(values.sum(1), 1, atol=_SOFTMAX_TOLERANCE))


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))
