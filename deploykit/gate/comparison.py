"""Runs one candidate on the reference's inputs, a batch at a time, and turns the differences into checks."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from deploykit.core.checks import Check
from deploykit.core.errors import DeploykitError
from deploykit.core.parallel import ordered_map
from deploykit.core.record import Tensors
from deploykit.data.batches import Batch
from deploykit.gate import agreement, limits
from deploykit.gate.accuracy import LabelScores, OwnMetricJudge, Scores
from deploykit.gate.candidates import Candidate
from deploykit.gate.checks import Reading
from deploykit.gate.deviation import Deviations, DeviationSums
from deploykit.gate.numeric import PartChanges, PartError, logits
from deploykit.gate.policy import Policy
from deploykit.gate.samples import Expected
from deploykit.tasks.base import Task
from deploykit.tasks.measures import DetectionChanges, Measure
from deploykit.tasks.metrics import Metric

# These faults leave no values to compare. Each is a check, whose id is the key and whose limit is zero.
_FAULT_NAMES = {
    "runs": "the number of batches that it cannot run",
    "shapes": "the number of wrong output shapes",
    "types": "the number of wrong output types",
    "finite": "the number of NaN or infinite values",
}
_BROKEN_REFERENCE = "The model itself gives them on some inputs. Look for a division by zero or a logarithm in it."
# Set by judgement. The report shows four pictures, and each batch that is kept holds both models' outputs in memory.
_WORST_IMAGE_BATCHES = 4


class Outlier(NamedTuple):
    """One of the batches on which the candidate differs most from the reference."""

    distance: float
    batch: Batch
    outputs: tuple[Tensors, ...] = ()  # The reference's and then the candidate's. Malformed outputs are not kept.


class Comparison:
    """Holds a candidate's output tensors to the limits of the policy's precision.

    **The constructor does all the work**: it consumes `cases` and runs the candidate on each. After that, `checks`
    and the other properties only report what was found. So a subclass must set up its own attributes before it calls
    `super().__init__`. It extends `_compare` to gather more from each batch, and `_readings` to say what is checked.
    """

    def __init__(self, candidate: Candidate, task: Task, policy: Policy, cases: Iterable[Expected]) -> None:
        self.candidate = candidate
        self.task = task
        self.policy = policy
        self.outliers: list[Outlier] = []  # The worst comes first.
        self.run_error = ""  # The runtime's message, if it could not run a batch.
        self._batches_run = 0
        self._batches_compared = 0
        self._not_finite_in_reference = 0
        self._faults: Counter[str] = Counter()
        self._detects_anything = False

        # Each of these has an entry for a part of the output, such as the boxes or the scores.
        self._changes: dict[str, PartChanges] = {}
        self._errors: dict[str, PartError] = {}
        self._logit_errors: dict[str, PartError] = {}
        for part in task.signature.parts:
            if task.is_discrete(part):
                self._changes[part.name] = PartChanges(part.name, policy)
                continue
            self._errors[part.name] = PartError(part.name, policy)
            if part.name in task.score_parts:
                self._logit_errors[part.name] = PartError(f"logits of {part.name}", policy)

        for case, actual in ordered_map(self._run, cases):
            self._record(case, actual)

    def _run(self, case: Expected) -> tuple[Expected, Tensors]:
        """Returns the case with the candidate's outputs, which are empty if it failed to run."""
        try:
            return case, self.candidate.runtime(case.batch.feeds)
        except DeploykitError as error:
            self.run_error = error.cause
            return case, {}

    def _record(self, case: Expected, actual: Tensors) -> None:
        """Counts the faults in one batch's outputs, and compares their values if there are none."""
        self._batches_run += 1
        expected = case.outputs
        if not_finite := _count_not_finite(expected):
            self._not_finite_in_reference += not_finite
            return
        if faults := _count_faults(expected, actual):
            self._faults += faults
            self._keep_if_among_worst(Outlier(math.inf, case.batch))
            return
        if not expected:
            return  # On a blank frame, the outputs need only be finite.
        if self.policy.is_approximate and not case.batch.images:
            return  # A probe is unlike the images that the model was calibrated or distilled on.
        self._batches_compared += 1
        self._compare(case.batch, expected, actual)
        self._keep_if_among_worst(Outlier(self.task.distance(expected, actual), case.batch, (expected, actual)))

    def _compare(self, batch: Batch, expected: Tensors, actual: Tensors) -> None:
        """Adds one batch's differences to the totals."""
        if not self._detects_anything:
            self._detects_anything = self.task.detects_anything(expected) or self.task.detects_anything(actual)
        for name, (expected_part, actual_part) in self.task.paired_parts(expected, actual).items():
            if name in self._changes:
                self._changes[name].add(expected_part, actual_part)
            else:
                self._errors[name].add(expected_part, actual_part)
            if name in self._logit_errors and not self._detects_anything:
                self._logit_errors[name].add(logits(expected_part), logits(actual_part))

    def _keep_if_among_worst(self, outlier: Outlier) -> None:
        """Keeps the worst probe, and the worst few batches of images."""
        ranked = _worst_first([*self.outliers, outlier])
        probes = [each for each in ranked if not each.batch.images]
        image_batches = [each for each in ranked if each.batch.images]
        self.outliers = _worst_first([*probes[:1], *image_batches[:_WORST_IMAGE_BATCHES]])

    @cached_property
    def checks(self) -> list[Check]:
        """All the checks of the candidate."""
        readings = list(self._fault_readings())
        # If a fault left nothing to compare, it is the only failure worth reporting.
        has_faults = bool(self._faults or self._not_finite_in_reference)
        if self._batches_compared or not has_faults:
            readings += self._readings()
        return [self.candidate.check(reading) for reading in readings]

    def _fault_readings(self) -> Iterator[Reading]:
        for fault, name in _FAULT_NAMES.items():
            yield Reading(fault, name, self._faults[fault], 0, self._batches_run, remedy=self.run_error)

    @property
    def passed(self) -> bool:
        """Whether this one candidate passed its checks. `verdict.conclude` decides for the whole result."""
        return all(check.passed for check in self.checks)

    @property
    def overflowed(self) -> bool:
        """Whether the candidate gave NaN or infinity where the reference did not."""
        return self._faults["finite"] > 0

    def reference_readings(self) -> Iterator[Reading]:
        """Yields what the comparison showed about the reference itself."""
        name = _FAULT_NAMES["finite"]
        yield Reading("finite", name, self._not_finite_in_reference, 0, self._batches_run, remedy=_BROKEN_REFERENCE)

    def _readings(self) -> Iterator[Reading]:
        yield from self._error_readings(has_predictions=False)
        yield from self._change_readings()

    def _error_readings(self, *, has_predictions: bool) -> Iterator[Reading]:
        errors = self._errors
        if not self._detects_anything and not self.policy.has_tolerance:
            # Every score is then nearly zero, and only the logits can tell two models apart.
            errors = self._errors | self._logit_errors
        for error in errors.values():
            yield from error.readings(has_predictions=has_predictions)

    def _change_readings(self) -> Iterator[Reading]:
        for changes in self._changes.values():
            yield from changes.readings()


class TaskComparison(Comparison):
    """Also decodes both models' predictions, and holds them to each other and to any labels.

    With the user's own metric there may be no cases at all, since that brings its own data.
    """

    def __init__(
        self,
        candidate: Candidate,
        task: Task,
        policy: Policy,
        cases: Iterable[Expected],
        own_metric: OwnMetricJudge | None = None,
    ) -> None:
        self._own_metric = own_metric
        self._differences: list[Any] = []  # There is one for each image.
        # Each metric has the reference's tallies, and then the candidate's.
        self._tallies: dict[Metric, tuple[list[Any], list[Any]]] = {}
        super().__init__(candidate, task, policy, cases)

    def _compare(self, batch: Batch, expected: Tensors, actual: Tensors) -> None:
        super()._compare(batch, expected, actual)
        task = self.task
        for row in range(batch.images):
            sides = task.decode(expected, row), task.decode(actual, row)
            self._differences.append(task.difference(*sides))
            for metric in task.metrics if batch.labels else ():
                for tallies, decoded in zip(self._tallies.setdefault(metric, ([], [])), sides, strict=True):
                    tallies.append(metric.tally(decoded, batch.labels[row]))

    @property
    def images(self) -> int:
        """The number of real images that were compared."""
        return len(self._differences)

    @cached_property
    def measures(self) -> list[Measure]:
        """How far the two models' predictions differ. The list is empty if there are no predictions."""
        measures = self.task.agreement(self._differences) if self.images else []
        # A measure with no cases would fail. In float, the numeric limits are strict enough without it.
        return [measure for measure in measures if measure.cases or self.policy.is_approximate]

    @cached_property
    def detections(self) -> DetectionChanges | None:
        """The detections that are lost and gained at --conf, or None if there are no detections to count."""
        return self.task.detection_changes(self._differences) if self.measures else None

    @cached_property
    def scores(self) -> list[Scores]:
        """The scores by the user's metric, or else by each of the task's that has labels. The main one is first."""
        if self._own_metric:
            # The user's code would be blamed for what malformed outputs did to it.
            return [] if self._faults else [self._own_metric.scores_of(self.candidate.runtime)]
        scores: list[Scores] = []
        for metric, tallies in self._tallies.items():
            reference, exported = map(metric.scoreboard, tallies)
            if reference.has_labels:
                scores.append(LabelScores(metric, reference, exported, self.images, self.task, self.policy))
        return scores

    @property
    def unscored(self) -> list[str]:
        """The names of the metrics that the labels give nothing for, though they do for another."""
        scored = {scores.pair.metric for scores in self.scores}
        return [metric.name for metric in self._tallies if scored and metric.name not in scored]

    def reference_readings(self) -> Iterator[Reading]:
        if self._batches_run or not self._own_metric:
            yield from super().reference_readings()
        for scores in self.scores:
            yield from scores.reference_readings()

    def _fault_readings(self) -> Iterator[Reading]:
        if self._batches_run or not self._own_metric:
            yield from super()._fault_readings()

    def _readings(self) -> Iterator[Reading]:
        if self._batches_compared or not self._own_metric:
            yield from self._tensor_readings()
        yield from agreement.readings(self._limited_measures(), self.task, self.policy)
        for scores in self.scores:
            yield from scores.readings()

    def _tensor_readings(self) -> Iterator[Reading]:
        # Pruning is free to change the values that no prediction uses, such as the boxes of the background.
        if not self.policy.pruned or self.policy.has_tolerance:
            yield from self._error_readings(has_predictions=bool(self.measures) or self.policy.has_own_metric)
        yield from self._change_readings()

    def _limited_measures(self) -> list[Measure]:
        scored_images = self.scores[0].pair.images if self.scores else 0
        if self.policy.pruned and scored_images >= limits.FEWEST_IMAGES_TO_REPLACE_AGREEMENT:
            return [measure for measure in self.measures if not measure.shows_in_score]
        return self.measures


class SampleComparison(TaskComparison):
    """Holds an FP16 or INT8 model, on a bundle's samples, to the deviations that its export recorded on them.

    Those replace the usual limits on errors and on agreement.
    """

    def __init__(
        self, candidate: Candidate, task: Task, policy: Policy, cases: Iterable[Expected], recorded: Deviations
    ) -> None:
        self._recorded = recorded
        self.deviations = DeviationSums()
        super().__init__(candidate, task, policy, cases)

    def _compare(self, batch: Batch, expected: Tensors, actual: Tensors) -> None:
        super()._compare(batch, expected, actual)
        suffix = self._kind_of_input(batch)
        for part, errors in self.task.field_errors(expected, actual).items():
            self.deviations.add(part + suffix, errors)

    def _kind_of_input(self, batch: Batch) -> str:
        """Returns the words that follow a part's name, since each kind of input has deviations of its own."""
        if batch.images:
            return ""
        spec = self.task.signature.inputs[0]
        has_exported_size = batch.feeds[spec.name].shape[1:] == spec.shape[1:]
        return " on probes" if has_exported_size else " at another size"

    def _readings(self) -> Iterator[Reading]:
        if self.policy.has_tolerance:
            yield from self._error_readings(has_predictions=True)
        else:
            yield from self.deviations.readings(self._recorded, self.policy.precision)
        yield from self._change_readings()


def deviations_of(candidate: Candidate, task: Task, policy: Policy, samples: Iterable[Expected]) -> Deviations:
    """Runs the candidate on the samples, and returns its mean errors for a manifest to record."""
    return SampleComparison(candidate, task, policy, samples, recorded={}).deviations.means


def _worst_first(outliers: Iterable[Outlier]) -> list[Outlier]:
    return sorted(outliers, key=lambda outlier: -outlier.distance)


def _count_not_finite(outputs: Tensors) -> int:
    return sum(int(values.size - np.isfinite(values).sum()) for values in outputs.values())


def _count_faults(expected: Tensors, actual: Tensors) -> Counter[str]:
    """Counts each of `_FAULT_NAMES` in a candidate's outputs. The counter is empty if they are well formed."""
    faults: Counter[str] = Counter()
    if not actual:
        faults["runs"] = 1
        return faults
    if not_finite := _count_not_finite(actual):
        faults["finite"] = not_finite
    for name, values in expected.items():
        if name not in actual or actual[name].shape != values.shape:
            faults["shapes"] += 1
        elif actual[name].dtype.kind != values.dtype.kind:
            faults["types"] += 1
    return faults
