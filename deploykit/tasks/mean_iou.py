"""Mean intersection over union (mIoU), the metric of segmentation since PASCAL VOC (Everingham et al. 2010)."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deploykit.core.record import Array
from deploykit.tasks.metrics import MeanOverClasses, Metric, Scoreboard

NO_LABEL = -1  # A pixel that has this for its true class is left out.


class PixelCounts(NamedTuple):
    """What mIoU keeps: counts of pixels, with the classes along the last axis."""

    labelled: Array
    predicted: Array
    right: Array


class MeanIou(Metric):
    name = "mIoU"
    protocol = (
        "each class's IoU over all labelled pixels at the input's size, averaged over the classes that have labels"
    )

    def tally(self, decoded: Array, label: Array) -> PixelCounts:
        has_label = label != NO_LABEL
        truth, predicted = label[has_label], decoded[has_label]
        return PixelCounts(np.bincount(truth), np.bincount(predicted), np.bincount(truth[truth == predicted]))

    def scoreboard(self, tallies: Sequence[PixelCounts]) -> Scoreboard:
        class_count = max(len(counts) for tally in tallies for counts in tally)
        padded = [[np.pad(counts, (0, class_count - len(counts))) for counts in tally] for tally in tallies]
        return _IouScoreboard(PixelCounts(*np.array(padded, float).swapaxes(0, 1)))


class _IouScoreboard(MeanOverClasses):
    def __init__(self, by_image: PixelCounts) -> None:
        super().__init__(len(by_image.labelled))
        self._by_image = by_image

    def _by_class(self, weights: Array) -> dict[int, float]:
        labelled, predicted, right = (weights @ counts for counts in self._by_image)
        unions = labelled + predicted - right
        return {label: 100 * float(right[label] / unions[label]) for label in np.flatnonzero(labelled).tolist()}

    @property
    def labels_by_class(self) -> Counter[int]:
        """An image that shows a class is one label of it, since its pixels are far from independent."""
        images = np.count_nonzero(self._by_image.labelled, axis=0)
        return Counter({label: int(images[label]) for label in np.flatnonzero(images).tolist()})
