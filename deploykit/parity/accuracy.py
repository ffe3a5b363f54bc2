"""The task metric of two models on the same images, and how sure their difference is."""

import numpy as np

from deploykit.core.results import Accuracy
from deploykit.tasks.base import Scorer

_RESAMPLES = 400


def paired_accuracy(metric: str, reference: Scorer, exported: Scorer, images: int, max_drop: float) -> Accuracy:
    resamples = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), _RESAMPLES)
    low, high = np.percentile([reference(counts) - exported(counts) for counts in resamples], (2.5, 97.5))
    once = np.ones(images, int)
    return Accuracy(
        metric=metric,
        images=images,
        reference=reference(once),
        exported=exported(once),
        drop_interval=(low, high),
        max_drop=max_drop,
    )
