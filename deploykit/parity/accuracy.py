"""The task metric of two models on the same images, and how sure their difference is."""

from collections.abc import Sequence

import numpy as np

from deploykit.core.options import Limits
from deploykit.core.record import Array
from deploykit.core.results import Accuracy
from deploykit.tasks.base import Measure, Task

_RESAMPLES = 400


def paired_accuracy(
    task: Task, reference: Sequence[Array], exported: Sequence[Array], labels: Sequence[Array], limits: Limits
) -> Accuracy:
    before, after, images = task.scorer(reference, labels), task.scorer(exported, labels), len(labels)
    resamples = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), _RESAMPLES)
    losses = [task.better * (before(counts) - after(counts)) for counts in resamples]
    low, high = np.percentile(losses, (2.5, 97.5))
    once, other = np.ones(images, int), task.class_scores(exported, labels)
    return Accuracy(
        metric=task.metric,
        protocol=task.protocol,
        images=images,
        reference=before(once),
        exported=after(once),
        drop_interval=(low, high),
        max_drop=task.max_drop if limits.max_drop is None else limits.max_drop,
        by_class=[
            (task.class_name(label), score, other[label])
            for label, score in task.class_scores(reference, labels).items()
        ],
    )


def accuracy_measures(task: Task, accuracy: Accuracy, limits: Limits) -> list[Measure]:
    """A loss fails only if the whole interval lies beyond the budget."""
    measures = [Measure(f"the least loss of {accuracy.metric} (95%)", accuracy.drop_interval[0], accuracy.max_drop)]
    if limits.min_score is not None:
        shortfall = task.better * (limits.min_score - accuracy.exported)
        measures.append(Measure(f"the shortfall of {accuracy.metric} from --min-score", shortfall, 0))
    return measures
