"""Mean average precision (mAP), from any measure of overlap between detections and labels.

mAP50-95 is the metric of COCO (Lin et al. 2014). Matching and sampling follow its rules, as pycocotools does.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deploykit.core.record import Array
from deploykit.tasks.metrics import MeanOverClasses

THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)  # Each precision-recall curve is sampled at these.
# What a detection is at one threshold. One that is excused lies on an ignored label, and counts neither way.
MISS, HIT, EXCUSED = 0, 1, 2


def match(overlaps: Array, thresholds: Array, is_ignored: Array, is_crowd: Array) -> Array:
    """Returns what each detection is at each threshold. Each takes the closest label that no better one has claimed.

    `overlaps` has a row for each detection, best first, and a column for each label. It is 0 between different classes.
    """
    outcomes = np.full((len(overlaps), len(thresholds)), MISS, np.int8)
    is_claimed = np.zeros((len(thresholds), overlaps.shape[1]), bool)
    each_threshold = np.arange(len(thresholds))
    preference = np.where(is_ignored, 1, 3)  # A label that counts comes before an ignored one, however close that is.
    outcome_of = np.where(is_ignored, EXCUSED, HIT)
    for index in np.flatnonzero(overlaps.max(1, initial=0) >= thresholds[0]):
        is_available = (overlaps[index] >= thresholds[:, None]) & ~is_claimed
        closest = (is_available * (overlaps[index] + preference)).argmax(1)
        is_matched = is_available[each_threshold, closest]
        outcomes[index] = is_matched * outcome_of[closest]
        is_claimed[each_threshold, closest] |= is_matched & ~is_crowd[closest]
    return outcomes


class Matches(NamedTuple):
    """What mAP keeps of one image."""

    scores: Array  # This and the next have an entry for each detection.
    classes: Array
    is_on_label: Array  # Whether the detection is anything but a miss at some threshold. Most are not.
    outcomes: Array  # These are the outcomes of only those that are.
    label_classes: Array  # The class of each label that is not ignored.

    @classmethod
    def of(cls, scores: Array, classes: Array, outcomes: Array, label_classes: Array) -> "Matches":
        is_on_label = np.asarray(outcomes.any(1))
        small_classes = classes.astype(np.min_scalar_type(classes.max(initial=0)))
        return cls(scores.astype(np.float32), small_classes, is_on_label, outcomes[is_on_label], label_classes)


class _Ranking(NamedTuple):
    """One class's detections over all the images, best first."""

    label_images: Array  # The image that each label is in.
    detection_images: Array  # The image that each detection is in.
    ranks_on_labels: Array  # The ranks of the detections that are anything but a miss.
    is_hit: Array  # These two have a row for each threshold, and a column for each of those ranks.
    is_excused: Array

    def average_precision(self, weights: Array) -> float | None:
        """Returns the mean over the thresholds, or None if no label is in the images that count."""
        label_count = weights[self.label_images].sum()
        if not label_count:
            return None
        detection_weights = weights[self.detection_images]
        weights_on_labels = detection_weights[self.ranks_on_labels]
        hits = (self.is_hit * weights_on_labels).cumsum(1)
        detections = detection_weights.cumsum()[self.ranks_on_labels]
        if self.is_excused.any():
            detections = detections - (self.is_excused * weights_on_labels).cumsum(1)
        total = 0.0
        for own_hits, precision in zip(hits, hits / detections.clip(1), strict=True):
            # The interpolated precision is the best one at this recall or any higher.
            interpolated = np.maximum.accumulate(precision[::-1])[::-1]
            reached = np.searchsorted(own_hits / label_count, _RECALLS)
            total += interpolated[reached[reached < len(own_hits)]].sum()
        return 100 * total / (len(_RECALLS) * len(hits))


class MeanAp(MeanOverClasses):
    """It ranks the detections only once, so that each bootstrap resample costs only a few cumulative sums."""

    def __init__(self, images: Sequence[Matches]) -> None:
        super().__init__(len(images))
        joined = Matches(*(np.concatenate(field) for field in zip(*images, strict=True)))
        detection_images = _image_of_each([image.scores for image in images])
        label_images = _image_of_each([image.label_classes for image in images])
        outcome_rows = joined.is_on_label.cumsum(dtype=np.int32) - 1
        self._rankings: dict[int, _Ranking] = {}
        for class_index in np.unique(joined.label_classes).tolist():
            of_class = np.flatnonzero(joined.classes == class_index)
            ranked = of_class[np.argsort(-joined.scores[of_class], kind="stable")]
            ranks_on_labels = np.flatnonzero(joined.is_on_label[ranked])
            outcomes = np.ascontiguousarray(joined.outcomes[outcome_rows[ranked[ranks_on_labels]]].T)
            self._rankings[class_index] = _Ranking(
                label_images=label_images[joined.label_classes == class_index],
                detection_images=detection_images[ranked],
                ranks_on_labels=ranks_on_labels,
                is_hit=outcomes == HIT,
                is_excused=outcomes == EXCUSED,
            )

    def _by_class(self, weights: Array) -> dict[int, float]:
        scores = {label: ranking.average_precision(weights) for label, ranking in self._rankings.items()}
        return {label: score for label, score in scores.items() if score is not None}

    @property
    def labels_by_class(self) -> Counter[int]:
        return Counter({label: len(ranking.label_images) for label, ranking in self._rankings.items()})


def _image_of_each(rows_by_image: Sequence[Array]) -> Array:
    return np.repeat(np.arange(len(rows_by_image), dtype=np.int32), [len(rows) for rows in rows_by_image])
