"""Holds the loss of a score to the budget. The score comes from labels, or from the user's own metric."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from deploykit.core.checks import Check
from deploykit.core.errors import DeploykitError
from deploykit.core.runtime import Runner
from deploykit.gate import limits
from deploykit.gate.chance import bonferroni, most_events
from deploykit.gate.checks import Reading, closest_to_failing
from deploykit.gate.own_metric import Measurement, OwnMetric
from deploykit.gate.policy import Policy, RecordedScore
from deploykit.gate.results import Accuracy, ScorePair
from deploykit.tasks.base import Task
from deploykit.tasks.metrics import Metric, Scoreboard

# Set by judgement. More resamples steady the ends of the interval, but each one scores both models again.
_RESAMPLES = 400
# These percentiles bound the conventional 95% interval.
_LOW_PERCENTILE = 2.5
_HIGH_PERCENTILE = 97.5

LOSS_CHECKS = ("loss", "class_loss")  # The measures that hold a score to the budget.

_WRONG_MODEL = "Check --code and the preprocessing. If this score is right, give a --min-score that it meets."


def _loss_reading(pair: ScorePair, budget: float) -> Reading:
    return Reading(pair.id_of("loss"), f"the loss of {pair.metric}", pair.loss, budget, pair.images)


def loss_at_export(recorded: ScorePair, task: Task, policy: Policy) -> Check:
    """Holds the loss that a manifest records to the budget, which a bundle of format 1 or 2 may have exceeded."""
    reading = _loss_reading(recorded, policy.budget(task.signature.task))
    return reading.to_check("export", "the bundle, at its export", "Export it again, which finds a safer plan.")


class Scores(ABC):
    """Both models' scores by one metric, and the readings that hold them to the policy."""

    def __init__(self, pair: ScorePair, task: Task, policy: Policy) -> None:
        self.pair = pair
        self._task = task
        self._policy = policy
        self._budget = policy.budget(task.signature.task)
        self._min_score = None if pair.part else policy.min_score

    @property
    @abstractmethod
    def accuracy(self) -> Accuracy:
        """The scores as a result reports them."""

    def readings(self) -> Iterator[Reading]:
        """Yields the readings of the exported model: its loss, and any --min-score."""
        # The budget is a maximum, so the measured loss is held to it however wide its interval is.
        yield _loss_reading(self.pair, self._budget)
        if self._min_score is not None:
            yield self._min_score_reading(self.pair.exported, self._min_score)

    def reference_readings(self) -> Iterator[Reading]:
        """Yields the readings of the reference's own score.

        A model that was loaded or fed wrongly still agrees with its own export, so only its score can expose it.
        """
        if self._min_score is not None:
            of_reference = self._min_score_reading(self.pair.reference, self._min_score)
            of_exported = self._min_score_reading(self.pair.exported, self._min_score)
            # The exported model's score decides. If both fall short, this reading says that no other plan can help.
            if of_reference.value > 0 and of_exported.value > 0:
                yield of_reference._replace(remedy=_WRONG_MODEL)

    def _min_score_reading(self, score: float, min_score: float) -> Reading:
        name = f"the shortfall of {self.pair.metric} from --min-score"
        return Reading("min_score", name, self.pair.points_worse(score, than=min_score), 0, self.pair.images)


class LabelScores(Scores):
    """Scores from labelled images.

    The interval on the loss comes from a paired percentile bootstrap (Efron and Tibshirani, 1993): the images are
    resampled with replacement, and both models are scored on each resample.
    """

    def __init__(
        self, metric: Metric, reference: Scoreboard, exported: Scoreboard, images: int, task: Task, policy: Policy
    ) -> None:
        each_once = np.ones(images, int)
        pair = ScorePair(
            metric=metric.name,
            part=metric.part,
            lower_is_better=metric.lower_is_better,
            images=images,
            reference=reference.score(each_once),
            exported=exported.score(each_once),
        )
        super().__init__(pair, task, policy)
        self._protocol = metric.protocol
        self._labels_by_class = reference.labels_by_class
        self._reference_by_class = reference.scores_by_class()
        self._exported_by_class = exported.scores_by_class()

        rng = np.random.default_rng(0)
        equal_chances = np.full(images, 1 / images)
        self._resampled_reference = np.empty(_RESAMPLES)
        self._resampled_losses = np.empty(_RESAMPLES)
        for resample in range(_RESAMPLES):
            times_drawn = rng.multinomial(images, equal_chances)
            self._resampled_reference[resample] = before = reference.score(times_drawn)
            self._resampled_losses[resample] = pair.points_worse(exported.score(times_drawn), than=before)

    @cached_property
    def accuracy(self) -> Accuracy:
        least_loss, most_loss = np.percentile(self._resampled_losses, (_LOW_PERCENTILE, _HIGH_PERCENTILE))
        by_class = [
            (self._task.class_name(label), score, self._exported_by_class[label])
            for label, score in self._reference_by_class.items()
        ]
        return Accuracy(
            **self.pair.model_dump(),
            protocol=self._protocol,
            drop_interval=(least_loss, most_loss),
            max_drop=self._budget,
            by_class=by_class,
            images_to_settle=self._images_to_settle(most_loss),
        )

    def _images_to_settle(self, most_loss: float) -> int | None:
        """Returns about how many more images would bring the interval inside the budget, if the loss is inside it."""
        loss = self.pair.loss
        if not loss < self._budget < most_loss:
            return None
        narrowing = (most_loss - loss) / (self._budget - loss)
        # An interval narrows with the square root of the number of images.
        return math.ceil(self.pair.images * (narrowing**2 - 1))

    def readings(self) -> Iterator[Reading]:
        yield from super().readings()
        yield from closest_to_failing(self._class_losses())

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
            limit = max(significant_loss, self._budget)
            name = f"the loss of {self.pair.metric} for {self._task.class_name(label)}"
            yield Reading(self.pair.id_of("class_loss"), name, loss, limit, label_count)

    def reference_readings(self) -> Iterator[Reading]:
        yield from super().reference_readings()
        # The checks below suit only a main score that should be high, and --min-score replaces them.
        if self.pair.part or self.pair.lower_is_better or self._min_score is not None:
            return
        recorded = self._policy.recorded
        if recorded and recorded.comparable:
            yield self._recorded_score_reading(recorded)
        if not recorded or recorded.score > limits.NEAR_ZERO_SCORE + limits.LEAST_RECORDED_SHORTFALL:
            yield self._near_zero_reading()

    def _recorded_score_reading(self, recorded: RecordedScore) -> Reading:
        # These may be only a few of the dataset's images, so the top of the score's interval is what counts.
        score_at_best = float(np.percentile(self._resampled_reference, _HIGH_PERCENTILE))
        shortfall = recorded.score - score_at_best
        limit = max(limits.RECORDED_SHORTFALL * recorded.score, limits.LEAST_RECORDED_SHORTFALL)
        name = f"the shortfall of {self.pair.metric} from the checkpoint's recorded {recorded.score:.1f}"
        return Reading("recorded_score", name, shortfall, limit, self.pair.images, remedy=_WRONG_MODEL)

    def _near_zero_reading(self) -> Reading:
        pair = self.pair
        shortfall = limits.NEAR_ZERO_SCORE - pair.reference
        name = f"the shortfall of {pair.metric} from {limits.NEAR_ZERO_SCORE:g}"
        problem = f"its {pair.metric} is {pair.reference:.1f}, so it gets next to nothing right"
        return Reading("near_zero_score", name, shortfall, 0, pair.images, problem=problem, remedy=_WRONG_MODEL)


class _OwnScores(Scores):
    """Scores from the user's function. It gives one number for each model, so there is no interval."""

    def __init__(self, pair: ScorePair, task: Task, policy: Policy, calls: int) -> None:
        super().__init__(pair, task, policy)
        self._calls = calls

    @property
    def accuracy(self) -> Accuracy:
        protocol = "the function that --metric names, on its own data"
        return Accuracy(**self.pair.model_dump(), protocol=protocol, max_drop=self._budget, calls=self._calls)

    def readings(self) -> Iterator[Reading]:
        yield from super().readings()
        # An export is never much better than its model, so such a gain is a loss that is read the wrong way round.
        pair = self.pair
        limit = max(limits.MOST_GAIN_IN_BUDGETS * self._budget, limits.MOST_GAIN_SHARE * abs(pair.reference))
        remedy = "If a higher score is better, drop" if pair.lower_is_better else "If a lower score is better, give"
        name = f"the gain of {pair.metric}"
        yield Reading("gain", name, max(-pair.loss, 0), limit, pair.images, remedy=f"{remedy} --lower-is-better.")


class OwnMetricJudge:
    """Calls the user's metric as seldom as it can: on the reference, at once, and on each finished model."""

    def __init__(
        self, metric: OwnMetric, reference: Runner, task: Task, policy: Policy, *, is_budget_in_its_unit: bool = True
    ) -> None:
        """`is_budget_in_its_unit` is false if the policy's --max-drop was given for another metric."""
        self._metric = metric
        self._task = task
        self._policy = policy
        self._calls = 0
        self._reference = self._measure(reference)
        self._require_meaningful_budget(self._reference.score, is_budget_in_its_unit and policy.max_drop is not None)

    def _measure(self, model: Runner) -> Measurement:
        self._calls += 1
        return self._metric.measure(model, self._task.signature)

    def _require_meaningful_budget(self, score: float, was_given: bool) -> None:
        returned = f"Your metric `{self._metric.name}` returned {score:.4g} for the model itself"
        if not math.isfinite(score):
            raise DeploykitError(f"{returned}.", "Make it return a finite score.")
        budget = self._policy.budget(self._task.signature.task)
        if not was_given and abs(score) < limits.LEAST_OWN_SCORE_IN_BUDGETS * budget:
            raise DeploykitError(
                f"{returned}, so the budget of {budget:g} would let a ruined model pass.",
                "Return points from 0 to 100, or give --max-drop in the metric's own unit.",
            )

    def scores_of(self, candidate: Runner) -> Scores:
        metric, reference = self._metric, self._reference
        exported = self._measure(candidate)
        if exported.score == reference.score:  # A healthy model can tie, and so can any model that is never looked at.
            self._calls += 1
            if not metric.reads_the_outputs(exported.score, candidate, self._task.signature):
                raise DeploykitError(
                    f"Your metric `{metric.name}` returns {exported.score:.4g} even when every output is zero.",
                    "Compute the score from what `run` returns, and not from your own copy of the model.",
                )
        pair = ScorePair(
            metric=metric.name,
            lower_is_better=metric.lower_is_better,
            is_own_metric=True,
            images=exported.samples,
            reference=reference.score,
            exported=exported.score,
        )
        return _OwnScores(pair, self._task, self._policy, self._calls)
