"""The base of every metric. A metric scores a model in two steps, so that memory hardly grows with the images.

As each image passes, `Metric.tally` reduces its prediction and its label to the few numbers that the score needs.
`Metric.scoreboard` then joins the tallies of all the images.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from deploykit.core.record import Array
from deploykit.tasks.measures import counts_of


class Scoreboard(ABC):
    """One model's results on a set of images, by one metric."""

    @abstractmethod
    def score(self, weights: Array) -> float:
        """Returns the metric in points, when each image counts so many times. The bootstrap calls it many times."""

    @property
    def has_labels(self) -> bool:
        """Whether any image has a label that this metric reads."""
        return bool(self.labels_by_class)

    @property
    def labels_by_class(self) -> Counter[int]:
        return Counter()

    def scores_by_class(self) -> dict[int, float]:
        """Returns the metric for each class that has labels, in points."""
        return {}


class Metric(ABC):
    """A way to score predictions against labels."""

    name: str  # Such as "top-1".
    protocol: str = ""  # It tells the report's reader how the metric is computed.
    part: str = ""  # It ends the ids of the checks of any metric but a task's first, as in `model.loss.keypoints`.
    lower_is_better = False

    @abstractmethod
    def tally(self, decoded: Any, label: Any) -> Any:
        """Returns what the score needs of one image, from what the task's `decode` and `label_reader` give."""

    @abstractmethod
    def scoreboard(self, tallies: Sequence[Any]) -> Scoreboard:
        """Joins the tallies of all the images."""


class MeanOverClasses(Scoreboard):
    """The scoreboard of a metric that scores each class over all the images, and then averages the classes."""

    def __init__(self, image_count: int) -> None:
        self._image_count = image_count

    @abstractmethod
    def _by_class(self, weights: Array) -> dict[int, float]:
        """Returns the score of each class that has labels, when each image counts so many times."""

    def score(self, weights: Array) -> float:
        scores = list(self._by_class(weights).values())
        return float(np.mean(scores)) if scores else 0.0

    def scores_by_class(self) -> dict[int, float]:
        return self._by_class(np.ones(self._image_count, int))


class MeanOverImages(Scoreboard):
    """The scoreboard of a metric that gives each image a score of its own."""

    def __init__(self, scores: Sequence[float], classes: Sequence[int] = ()) -> None:
        """`scores` are in points. `classes` holds the true class of each image, if the task has classes."""
        self._scores = np.array(scores)
        self._classes = np.array(classes, int)

    def score(self, weights: Array) -> float:
        return float(np.average(self._scores, weights=weights))

    @property
    def has_labels(self) -> bool:
        return True

    @property
    def labels_by_class(self) -> Counter[int]:
        return counts_of(self._classes)

    def scores_by_class(self) -> dict[int, float]:
        return {label: float(self._scores[self._classes == label].mean()) for label in self.labels_by_class}
