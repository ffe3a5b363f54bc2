"""Scores the reference and the exported model on the same labelled images, and holds the loss to the budget."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from deploykit.core.checks import Check
from deploykit.core.record import Array, Record
from deploykit.gate import limits
from deploykit.gate.chance import bonferroni, most_events
from deploykit.gate.checks import Reading, closest_to_failing
from deploykit.gate.policy import Policy, RecordedScore
from deploykit.gate.results import Accuracy
from deploykit.tasks.base import Task

# Set by judgement. More resamples steady the ends of the interval, but each one scores both models again.
_RESAMPLES = 400
# These percentiles bound the conventional 95% interval.
_LOW_PERCENTILE = 2.5
_HIGH_PERCENTILE = 97.5

LOSS_CHECKS = ("loss", "class_loss")  # The ids of the checks that hold a score to the budget.

_WRONG_MODEL = "Check --code and the preprocessing. If this score is right, give a --min-score that it meets."


def _points_worse(task: Task, score: float, *, than: float) -> float:
    """Returns how far `score` is worse than another, whether the task's metric should be high or low."""
    return task.metric_sign * (than - score)


def _loss(task: Task, reference_score: float, exported_score: float) -> float:
    loss = _points_worse(task, exported_score, than=reference_score)
    return round(loss, 9)  # Rounding makes one image in a hundred exactly one point.


class AccuracyAtExport(Record):
    """The scores that a bundle's manifest records, in points."""

    metric: str
    images: int
    reference: float
    exported: float


def loss_at_export(accuracy: AccuracyAtExport, task: Task, policy: Policy) -> Check:
    """Holds the loss that a manifest records to the budget, which a bundle of format 1 or 2 may have exceeded."""
    loss = _loss(task, accuracy.reference, accuracy.exported)
    budget = policy.budget(task.signature.task)
    reading = Reading("loss", f"the loss of {accuracy.metric}", loss, budget, accuracy.images)
    return reading.to_check("export", "the bundle, at its export", "Export it again, which finds a safer plan.")


class Scores:
    """Both models' scores, from their predictions and the labels of each image. The constructor computes them.

    The interval on the loss comes from a paired percentile bootstrap (Efron and Tibshirani, 1993): the images are
    resampled with replacement, and both models are scored on each resample.
    """

    def __init__(
        self, task: Task, policy: Policy, reference: Sequence[Array], exported: Sequence[Array], labels: Sequence[Array]
    ) -> None:
        self._task = task
        self._policy = policy
        self._images = len(labels)
        self._labels_by_class = task.class_counts(labels)
        self._reference_by_class = task.class_scores(reference, labels)
        self._exported_by_class = task.class_scores(exported, labels)

        # A scorer takes the number of times that each image counts.
        score_reference = task.scorer(reference, labels)
        score_exported = task.scorer(exported, labels)
        each_once = np.ones(self._images, int)
        self._reference_score = score_reference(each_once)
        self._exported_score = score_exported(each_once)

        rng = np.random.default_rng(0)
        equal_chances = np.full(self._images, 1 / self._images)
        self._resampled_reference = np.empty(_RESAMPLES)
        self._resampled_exported = np.empty(_RESAMPLES)
        for resample in range(_RESAMPLES):
            times_drawn = rng.multinomial(self._images, equal_chances)
            self._resampled_reference[resample] = score_reference(times_drawn)
            self._resampled_exported[resample] = score_exported(times_drawn)

    @property
    def loss(self) -> float:
        """The points by which the exported model is worse than the reference. A gain is negative."""
        return _loss(self._task, self._reference_score, self._exported_score)

    @cached_property
    def accuracy(self) -> Accuracy:
        """The scores as a result reports them."""
        task = self._task
        resampled_losses = task.metric_sign * (self._resampled_reference - self._resampled_exported)
        least_loss, most_loss = np.percentile(resampled_losses, (_LOW_PERCENTILE, _HIGH_PERCENTILE))
        budget = self._policy.budget(task.signature.task)
        by_class = [
            (task.class_name(label), score, self._exported_by_class[label])
            for label, score in self._reference_by_class.items()
        ]
        return Accuracy(
            metric=task.metric,
            protocol=task.protocol,
            images=self._images,
            reference=self._reference_score,
            exported=self._exported_score,
            drop_interval=(least_loss, most_loss),
            max_drop=budget,
            by_class=by_class,
            images_to_settle=self._images_to_settle(budget, most_loss),
        )

    def _images_to_settle(self, budget: float, most_loss: float) -> int | None:
        """Returns about how many more images would bring the interval inside the budget, if the loss is inside it."""
        if not self.loss < budget < most_loss:
            return None
        narrowing = (most_loss - self.loss) / (budget - self.loss)
        # An interval narrows with the square root of the number of images.
        return math.ceil(self._images * (narrowing**2 - 1))

    def readings(self) -> Iterator[Reading]:
        """Yields the readings of the exported model: its loss, its worst class, and any --min-score."""
        # The budget is a maximum, so the measured loss is held to it however wide its interval is.
        yield Reading("loss", f"the loss of {self._task.metric}", self.loss, self.accuracy.max_drop, self._images)
        yield from closest_to_failing(self._class_losses())
        if self._policy.min_score is not None:
            yield self._min_score_reading(self._exported_score, self._policy.min_score)

    def _class_losses(self) -> Iterator[Reading]:
        """Yields each class's loss, with a limit from an exact binomial test under the Bonferroni correction.

        So that the test applies, a class's score is read as the percentage of its labels that the model gets right.
        """
        significance = bonferroni(limits.CLASS_SIGNIFICANCE, tests=len(self._labels_by_class))
        for label, label_count in self._labels_by_class.items():
            reference_score = self._reference_by_class[label]
            loss = reference_score - self._exported_by_class[label]
            right = round(label_count * reference_score / 100)
            may_lose = most_events(right, limits.CLASS_LOSS, significance)
            if may_lose >= right:
                continue  # The class has too few labels for any loss to be significant.
            # The limit lies halfway between the last count that passes and the first that fails.
            significant_loss = reference_score * (may_lose + 0.5) / right
            limit = max(significant_loss, self.accuracy.max_drop)
            name = f"the loss of {self._task.metric} for {self._task.class_name(label)}"
            yield Reading("class_loss", name, loss, limit, label_count)

    def reference_readings(self) -> Iterator[Reading]:
        """Yields the readings of the reference's own score.

        A model that was loaded or fed wrongly still agrees with its own export, so only its score can expose it.
        """
        min_score = self._policy.min_score
        if min_score is not None:  # The user has said what score to expect, which replaces the checks below.
            of_reference = self._min_score_reading(self._reference_score, min_score)
            of_exported = self._min_score_reading(self._exported_score, min_score)
            # The exported model's score decides. If both fall short, this reading says that no other plan can help.
            if of_reference.value > 0 and of_exported.value > 0:
                yield of_reference._replace(remedy=_WRONG_MODEL)
            return
        if self._task.metric_sign < 0:
            return  # The checks below suit only a metric that should be high.
        recorded = self._policy.recorded
        if recorded and recorded.comparable:
            yield self._recorded_score_reading(recorded)
        if not recorded or recorded.score > limits.NEAR_ZERO_SCORE + limits.LEAST_RECORDED_SHORTFALL:
            yield self._near_zero_reading()

    def _min_score_reading(self, score: float, min_score: float) -> Reading:
        name = f"the shortfall of {self._task.metric} from --min-score"
        return Reading("min_score", name, _points_worse(self._task, score, than=min_score), 0, self._images)

    def _recorded_score_reading(self, recorded: RecordedScore) -> Reading:
        # These may be only a few of the dataset's images, so the top of the score's interval is what counts.
        score_at_best = float(np.percentile(self._resampled_reference, _HIGH_PERCENTILE))
        shortfall = recorded.score - score_at_best
        limit = max(limits.RECORDED_SHORTFALL * recorded.score, limits.LEAST_RECORDED_SHORTFALL)
        name = f"the shortfall of {self._task.metric} from the checkpoint's recorded {recorded.score:.1f}"
        return Reading("recorded_score", name, shortfall, limit, self._images, remedy=_WRONG_MODEL)

    def _near_zero_reading(self) -> Reading:
        metric = self._task.metric
        shortfall = limits.NEAR_ZERO_SCORE - self._reference_score
        name = f"the shortfall of {metric} from {limits.NEAR_ZERO_SCORE:g}"
        problem = f"its {metric} is {self._reference_score:.1f}, so it gets next to nothing right"
        return Reading("near_zero_score", name, shortfall, 0, self._images, problem=problem, remedy=_WRONG_MODEL)
