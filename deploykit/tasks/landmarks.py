"""Facial landmarks, which a model gives as interleaved x and y.

The metric is the normalized mean error (NME), with the inter-ocular distance as the unit. That is the protocol of
300-W (Sagonas et al. 2013) and of WFLW (Wu et al. 2018).
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from deploykit.core.choices import TaskName
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Part
from deploykit.data.batches import LabelReader
from deploykit.data.dataset import Dataset
from deploykit.tasks.base import Task
from deploykit.tasks.layouts import Layout, LayoutHints
from deploykit.tasks.losses import TorchOutputs
from deploykit.tasks.measures import FieldErrors, Mean, Measure
from deploykit.tasks.metrics import MeanOverImages, Metric
from deploykit.tasks.predictions import Faces, View

if TYPE_CHECKING:
    from torch import Tensor

_OUTER_EYE_CORNERS = {98: (60, 72), 68: (36, 45)}  # These are the indices among WFLW's 98 points and 300-W's 68.
# Set by judgement. If a face's median coordinate is below this, its coordinates are fractions of the input, not pixels.
_LARGEST_FRACTION = 2


def _inter_ocular_distance(points: Array) -> float:
    """Returns the distance between the outer eye corners, or 1 in place of 0.

    For an unknown set of points it returns half the diagonal of their box, which is close to that distance.
    """
    if len(points) in _OUTER_EYE_CORNERS:
        left, right = _OUTER_EYE_CORNERS[len(points)]
        distance = float(np.linalg.norm(points[left] - points[right]))
    else:
        distance = float(np.linalg.norm(np.ptp(points, axis=0))) / 2
    return distance or 1.0


def _normalized_errors(points: Array, true_points: Array) -> Array:
    """Returns each point's distance from the true one, over the true inter-ocular distance."""
    return np.asarray(np.linalg.norm(points - true_points, axis=1) / _inter_ocular_distance(true_points))


class NormalizedMeanError(Metric):
    name = "NME"
    protocol = "the mean distance from the labelled points, in percent of the distance between the outer eye corners"
    lower_is_better = True

    def tally(self, decoded: Array, label: Array) -> float:
        return 100 * float(_normalized_errors(decoded, label).mean())

    def scoreboard(self, tallies: Sequence[float]) -> MeanOverImages:
        return MeanOverImages(tallies)


class Landmarks(Task):
    task_names = (TaskName.LANDMARKS,)
    agreement_bounds_score = True  # By the triangle inequality, the NME cannot grow by more than the drift.

    @classmethod
    def layout_of(cls, outputs: Tensors, hints: LayoutHints) -> Layout | None:
        (name, values), *others = outputs.items()
        is_flat = values.ndim == 2 and values.shape[1] % 2 == 0
        is_in_pairs = values.ndim == 3 and values.shape[2] == 2
        if others or not hints.size or not (is_flat or is_in_pairs):
            return None
        return Layout(TaskName.LANDMARKS, (Part(name="landmarks", output=name),))

    @classmethod
    def is_suggested_by(cls, dataset: Dataset) -> bool:
        return bool(dataset.points)

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        return (NormalizedMeanError(),)

    def label_reader(self, dataset: Dataset) -> LabelReader | None:
        if not dataset.points:
            return None
        labelled = next(iter(dataset.points.values())).size // 2
        predicted = math.prod(self.signature.outputs[0].shape[1:]) // 2
        if labelled != predicted:
            raise DeploykitError(
                f"The model has {predicted} points, but {dataset.location} has {labelled}.",
                "Give --data the model's own dataset.",
            )
        return lambda image: image.to_input(dataset.points[image.item])

    def decode(self, outputs: Tensors, row: int) -> Array:
        """Returns x and y of each point in the input's pixels, whether the model gives those or fractions."""
        points = np.array(self._first_output(outputs)[row], np.float32).reshape(-1, 2)
        if np.median(np.abs(points)) < _LARGEST_FRACTION:
            height, width = self.signature.network_size
            return points * (width, height)
        return points

    def difference(self, reference: Array, candidate: Array) -> Array:
        return _normalized_errors(candidate, reference)

    def agreement(self, differences: Sequence[Array]) -> list[Measure]:
        drift = np.array(differences)
        faces = len(drift)
        return [
            Mean("mean_drift", "mean drift", float(drift.mean()), faces, shows_in_score=True),
            Mean("worst_face_drift", "worst drift", float(drift.mean(1).max()), faces, shows_in_score=True),
            Mean("worst_point_drift", "the drift of the worst point", float(drift.mean(0).max()), faces, minor=True),
        ]

    def field_errors(self, reference: Tensors, candidate: Tensors) -> dict[str, FieldErrors]:
        rows = range(len(self._first_output(reference)))
        drift = [self.difference(self.decode(reference, row), self.decode(candidate, row)) for row in rows]
        return {"landmarks": FieldErrors.of(np.array(drift), weights=1)}

    def distillation_errors(self, teacher: TorchOutputs, student: TorchOutputs) -> list["Tensor"]:
        """Returns each point's drift, in units of the spread of that face's points."""
        (part,) = self.signature.parts
        wanted, got = (outputs[part.output].reshape(len(outputs[part.output]), -1, 2) for outputs in (teacher, student))
        spread = (wanted - wanted.mean(1, keepdim=True)).square().mean((1, 2), keepdim=True).sqrt()
        return [(got - wanted) / spread.where(spread > 0, 1)]

    def prediction(self, outputs: Tensors, row: int, view: View) -> Faces:
        return Faces(view.to_image(self.decode(outputs, row))[None])
