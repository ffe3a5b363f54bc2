"""The forms in which a task reports how two models differ. The gate holds the limit that goes with each `id`."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from deploykit.core.record import Array, Record


class Mean(NamedTuple):
    """An average over `cases` detections, images or faces."""

    id: str
    name: str
    value: float
    cases: int
    minor: bool = False  # It is worth a line in the summary only when it fails.
    shows_in_score: bool = False  # Any harm that it measures also worsens the task's metric.


class Share(NamedTuple):
    """How often something happened, and how often it could have, for each class."""

    id: str
    name: str
    events: Counter[int]
    cases: Counter[int]
    minor: bool = False
    shows_in_score: bool = False

    @property
    def value(self) -> float:
        return self.events.total() / (self.cases.total() or 1)


Measure = Mean | Share


def counts_of(classes: Array) -> Counter[int]:
    """Returns how often each class occurs."""
    labels, counts = np.unique(classes, return_counts=True)
    return Counter(dict(zip(labels.astype(int).tolist(), counts.tolist(), strict=True)))


class FieldErrors(NamedTuple):
    """A sum of absolute errors for each field, such as a class or a coordinate, and the weight to divide it by."""

    errors: Array
    weights: Array

    @classmethod
    def of(cls, errors: Array, weights: Array | float) -> "FieldErrors":
        """Sums the errors and their weights over all axes but the last, which holds the fields."""
        other_axes = tuple(range(errors.ndim - 1))
        all_weights = np.broadcast_to(weights, errors.shape)
        return cls(errors.sum(other_axes, float), all_weights.sum(other_axes, float))


class DetectionChanges(Record):
    """How the detections that a user sees, at the `--conf` in use, differ between the reference and the export."""

    conf: float
    reference: int  # The number of detections that the reference has.
    lost: int
    gained: int
