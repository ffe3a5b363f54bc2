"""The base class of every task. On its own, it serves outputs whose meaning is unknown."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from deploykit.core.choices import TaskName
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Part, Signature
from deploykit.data.batches import LabelReader
from deploykit.data.dataset import Dataset
from deploykit.tasks.layouts import Layout, LayoutHints, whole_part
from deploykit.tasks.losses import TorchOutputs, part_of, relative_errors
from deploykit.tasks.measures import DetectionChanges, FieldErrors, Measure
from deploykit.tasks.metrics import Metric
from deploykit.tasks.predictions import Outputs, Prediction, View, class_name

if TYPE_CHECKING:
    from torch import Tensor

Pair = tuple[Array, Array]  # It holds the reference's values, and then the candidate's.
TINY = 1e-30  # Adding this keeps a zero out of a divisor or a logarithm.
_MOST_CHANNELS = 1024  # Set by judgement. A longer axis is taken to hold positions, and not channels.


@dataclass(frozen=True)
class Task:
    """A kind of model. Subclass this, and add the subclass to `registry.TASKS`.

    Every task sets `task_names` and writes `layout_of`. One with labels also writes `metrics`, `label_reader` and
    `decode`. All else has a default that treats the outputs as plain tensors.
    """

    signature: Signature
    conf: float  # The lowest score at which a detection is used.
    iou: float | None = None  # The IoU above which NMS drops a box, if the user wants another than the head's own.

    task_names: ClassVar[tuple[str, ...]] = (TaskName.TENSORS,)  # These are its names for `--task`.
    finds_objects: ClassVar[bool] = False
    # Whether the score can change by no more than the predictions do, so that a pruned model needs no labels.
    agreement_bounds_score: ClassVar[bool] = False
    score_parts: ClassVar[tuple[str, ...]] = ()  # The parts that are all but zero where nothing is found.

    @classmethod
    def layout_of(cls, outputs: Tensors, hints: LayoutHints) -> Layout | None:
        """Returns what the parts of these outputs mean for this task, or None if they do not fit it."""
        return Layout(TaskName.TENSORS, tuple(whole_part(name, values, hints) for name, values in outputs.items()))

    @classmethod
    def is_suggested_by(cls, dataset: Dataset) -> bool:
        """Returns whether the dataset's labels could only be for this task."""
        return False

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        """The metrics that labels allow. The budget holds for each, and `--min-score` for the first."""
        return ()

    def label_reader(self, dataset: Dataset) -> LabelReader | None:
        """Returns the reader of this task's labels, or None if the dataset has none. It raises if they do not fit."""
        return None

    def detects_anything(self, outputs: Tensors) -> bool:
        """Returns whether this batch gives any prediction. Only a detector can give none."""
        return True

    def classes_found(self, outputs: Tensors) -> set[int]:
        """Returns the classes that the model reports anywhere in this batch."""
        return set()

    def is_discrete(self, part: Part) -> bool:
        """Returns whether the part's values can only be equal or not, and never close."""
        return part.discrete

    def paired_parts(self, reference: Tensors, candidate: Tensors) -> dict[str, Pair]:
        """Returns the values of each part that can be compared one by one."""
        return {part.name: (part.of(reference), part.of(candidate)) for part in self.signature.parts}

    def field_errors(self, reference: Tensors, candidate: Tensors) -> dict[str, FieldErrors]:
        """Returns errors that are steady enough on a dozen inputs to tell one build of a model from another."""
        errors = {}
        for part in self.signature.parts:
            if self.is_discrete(part):
                continue
            wanted = _channels_last(part.of(reference))
            got = _channels_last(part.of(candidate))
            typical_size = np.abs(wanted).mean() if wanted.size else 0
            errors[part.name] = FieldErrors.of(np.abs(wanted - got), typical_size)
        return errors

    def decode(self, outputs: Tensors, row: int) -> Any:
        """Returns what `difference` and the metrics read of one image in the batch. It is not kept."""
        return None

    def difference(self, reference: Any, candidate: Any) -> Any:
        """Returns what `agreement` needs to know of two models' decoded image. It is kept for every image."""
        return None

    def agreement(self, differences: Sequence[Any]) -> list[Measure]:
        """Returns measures of how far the decoded images differ, or none if they give nothing to compare."""
        return []

    def detection_changes(self, differences: Sequence[Any]) -> DetectionChanges | None:
        """Returns how many detections are lost and gained, or None if the task has no detections."""
        return None

    def class_name(self, label: float) -> str:
        return class_name(self.signature.names, label)

    def prediction(self, outputs: Tensors, row: int, view: View) -> Prediction:
        """Returns the prediction for one image in the batch, as a user gets it."""
        batch_axis = self.signature.inputs[0].shape[:1]
        batched = {spec.name for spec in self.signature.outputs if spec.shape[:1] == batch_axis}
        return Outputs({name: values[row] if name in batched else values for name, values in outputs.items()})

    def distance(self, reference: Tensors, candidate: Tensors) -> float:
        """Returns the error by which the INT8 search ranks layers and plans.

        It is a smooth squared error, so that what several layers add is about the sum of what each adds.
        """
        total = 0.0
        for part in self.signature.parts:
            wanted = part.of(reference).astype(float)
            got = part.of(candidate).astype(float)
            if self.is_discrete(part):
                total += np.count_nonzero(wanted != got) / max(wanted.size, 1)
            else:
                total += float(np.square(wanted - got).sum() / (np.square(wanted).sum() + TINY))
        return total

    def distillation_errors(self, teacher: TorchOutputs, student: TorchOutputs) -> list["Tensor"]:
        """Returns errors whose sum of squares is the loss for `--speedup`. Only their relative sizes matter.

        Errors, and not a loss, are asked for because their gradients also give each channel's saliency.
        """
        parts = (part for part in self.signature.parts if not self.is_discrete(part))
        return [relative_errors(part_of(teacher, part), part_of(student, part)) for part in parts]

    def _first_output(self, outputs: Tensors) -> Array:
        return outputs[self.signature.outputs[0].name]


def _channels_last(values: Array) -> Array:
    """Moves the channels to the last axis. Values that have no channels are treated as one."""
    has_channels = values.ndim > 1 and values.shape[1] <= _MOST_CHANNELS
    moved = np.moveaxis(values, 1, -1) if has_channels else values.reshape(-1, 1)
    return moved.astype(np.float32)
