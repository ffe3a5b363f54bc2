"""Decides whether a result passes. It does so in `conclude`, when every check in a `Judgement` has passed.

Three callers gather a `Judgement`: `export_gate.py` for an export, `file_gate.py` for an ONNX file from any exporter,
and `bundle/checking.py` for a bundle or its engine. They choose what is compared, and leave the decision to this file.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from deploykit.core.checks import Check
from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError
from deploykit.core.plan import Plan
from deploykit.core.record import Tensors
from deploykit.gate import deviation, diagnosis
from deploykit.gate.candidates import NOTHING_COMPARED_REMEDY
from deploykit.gate.comparison import Comparison, TaskComparison, deviations_of
from deploykit.gate.results import Divergence, EvidenceKind, LayerError, Parity, Verdict
from deploykit.gate.samples import Expected, example_of


@dataclass(frozen=True)
class Judgement:
    """All that one run of the gate has gathered, for `conclude` to decide on."""

    exported: TaskComparison  # The comparison of the exported model, or of the engine that was built from it.
    reference_graph: ir.Model  # It stands for the reference where inner tensors are needed.
    samples: Sequence[Expected]  # The few inputs that a bundle keeps.
    # The other comparisons come in the order of the stages, so the first that fails is the one at fault.
    earlier: Sequence[Comparison] = ()
    requirements: Sequence[Check] = ()  # The checks that come from no comparison, such as that of the class names.
    planned: tuple[ir.Model, Plan] | None = None  # The float graph and its plan, if deploykit exported the model.

    @property
    def comparisons(self) -> list[Comparison]:
        return [*self.earlier, self.exported]

    @property
    def checks(self) -> list[Check]:
        """Every check. Causes come before their effects, so the first failure has the remedy to follow."""
        checks = list(self.requirements)
        checks += [reading.to_check("reference", "the loaded model") for reading in self.exported.reference_readings()]
        for comparison in self.comparisons:
            checks += comparison.checks
        return checks

    @property
    def blames_the_plan(self) -> bool:
        """Whether something failed, and only in a model of lower precision, so that a safer plan might pass."""
        failed = {check.id for check in self.checks if not check.passed}
        curable = {check.id for comparison in self._below_fp32 for check in comparison.checks if check.compared}
        return bool(failed) and failed <= curable

    @property
    def example(self) -> Tensors:
        """The one input on which inner tensors are measured for the report."""
        return example_of(self.samples)

    def deviations(self) -> dict[str, list[float]] | None:
        """Runs the samples, and returns the errors that later builds are held to. FP32 must be exact, and has none."""
        runs = [
            deviations_of(comparison.candidate, comparison.task, comparison.policy.unpruned(), self.samples)
            for comparison in self._below_fp32
        ]
        return deviation.largest(runs) or None

    @property
    def _below_fp32(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.policy.precision is not Precision.FP32]


def conclude(judgement: Judgement) -> Parity:
    """Returns the result, which has passed if every check has. A check that compared nothing has not passed.

    Raises a `DeploykitError` if no check found a fault, but the inputs were too poor to judge by.
    """
    checks = judgement.checks
    exported = judgement.exported
    found_a_fault = any(check.compared and not check.passed for check in checks)
    if not found_a_fault:
        _require_evidence(exported)

    passed = all(check.passed for check in checks)  # This is the decision. The rest only describes it.

    accuracies = tuple(scores.accuracy for scores in exported.scores)
    return Parity(
        passed=passed,
        verdict=_verdict_on_a_pass(exported) if passed else Verdict.FAILED,
        evidence=_strongest_evidence(exported),
        place=exported.candidate.place,
        precision=exported.policy.precision,
        runtime=exported.candidate.runtime.name,
        images=exported.images,
        checks=diagnosis.with_budget_offered(checks, exported),
        agreement=_agreement_figures(exported),
        detections=exported.detections,
        accuracy=accuracies[0] if accuracies else None,
        part_accuracy=accuracies[1:],
        unscored=tuple(exported.unscored),
        divergence=_first_divergence(judgement),
        worst_layers=_worst_int8_layers(judgement),
    )


def verdict_without_a_run(checks: Iterable[Check]) -> Verdict:
    """Returns the verdict on an engine that was not run, from any checks that need no run.

    "Built, not run" only says that the build has worked. It has no `Parity`, and never counts as verified.
    """
    return Verdict.BUILT if all(check.passed for check in checks) else Verdict.FAILED


def could_pass(trial: TaskComparison) -> bool:
    """Returns whether a plan that was tried on `train` images is worth judging on `val` images. It passes nothing.

    A loss on so few images is mostly luck, so it rules a plan out only if its whole interval lies beyond the budget.
    """
    failed = {check.id for check in trial.checks if check.compared and not check.passed}
    for accuracy in (scores.accuracy for scores in trial.scores):
        if accuracy.drop_interval and min(accuracy.drop_interval) <= accuracy.max_drop:
            failed.discard(f"{trial.candidate.id_prefix}.{accuracy.id_of('loss')}")
    return not failed


def _require_evidence(comparison: TaskComparison) -> None:
    """Raises an error that names the missing input, if there was nothing to judge by."""
    policy = comparison.policy
    if policy.has_own_metric:
        return
    what = "pruning" if policy.pruned else "INT8"
    if policy.is_approximate and not comparison.images:
        raise DeploykitError(f"Only real images can judge {what}, and there are none.", "Name some with --data.")
    if policy.is_approximate and comparison.task.finds_objects and not comparison.measures:
        raise DeploykitError(
            f"Neither model detects anything at --conf {comparison.task.conf:g}, so {what} cannot be judged.",
            NOTHING_COMPARED_REMEDY,
        )
    if policy.needs_labels and not comparison.scores:
        raise DeploykitError(
            "The accuracy cannot be measured, since none of the images that were drawn has a label.",
            "Give --data a dataset with labelled objects, or draw more images with --val-images.",
        )


def _verdict_on_a_pass(comparison: TaskComparison) -> str:
    if comparison.measures:
        return comparison.candidate.verdict_if_passed
    # A detector that detects nothing at --conf has shown nothing of what its user will see, whatever its score.
    if comparison.scores and (comparison.policy.has_own_metric or not comparison.task.finds_objects):
        return comparison.candidate.verdict_if_passed
    return Verdict.NUMERIC_ONLY


def _strongest_evidence(comparison: TaskComparison) -> EvidenceKind:
    if comparison.scores:
        return EvidenceKind.LABELS
    if comparison.measures:
        return EvidenceKind.AGREEMENT
    return EvidenceKind.NUMBERS


def _agreement_figures(comparison: TaskComparison) -> dict[str, float]:
    """Returns the figures of agreement that a summary shows, by their names."""
    figures = {}
    if detections := comparison.detections:
        changed = detections.lost + detections.gained
        figures[f"detections lost or gained at {detections.conf:g}"] = changed / max(detections.reference, 1)
    for measure in comparison.measures:
        if not measure.minor:
            figures[measure.name] = measure.value
    return figures


def _first_divergence(judgement: Judgement) -> Divergence | None:
    for comparison in judgement.comparisons:
        if not comparison.passed:
            # A pruned model departs from the reference in every layer, so no one module is at fault.
            return None if comparison.policy.pruned else diagnosis.divergence(comparison, judgement.reference_graph)
    return None


def _worst_int8_layers(judgement: Judgement) -> tuple[LayerError, ...]:
    if judgement.exported.policy.precision is not Precision.INT8:
        return ()
    return diagnosis.worst_layers(judgement.exported, judgement.planned, judgement.example)
