"""Holds a bundle, or an engine that was built from it, to the policy in its manifest."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from deploykit.bundle.manifest import FILE_NAME, sha256
from deploykit.bundle.reading import Bundle
from deploykit.core.checks import Check, requirement
from deploykit.core.choices import Precision
from deploykit.core.errors import listing
from deploykit.core.progress import Progress
from deploykit.core.runtime import Runner, Runtime
from deploykit.data.batches import Batch
from deploykit.data.dataset import Dataset
from deploykit.data.image_sets import notes_on_reading
from deploykit.gate import exact
from deploykit.gate.accuracy import OwnMetricJudge, loss_at_export
from deploykit.gate.candidates import engine_candidate, exported_candidate
from deploykit.gate.comparison import Comparison, SampleComparison, TaskComparison, deviations_of
from deploykit.gate.descriptions import expected_precision
from deploykit.gate.deviation import Deviations
from deploykit.gate.options import ParityOptions
from deploykit.gate.own_metric import OwnMetric
from deploykit.gate.policy import Policy, RecordedScore, images_for_check
from deploykit.gate.samples import Expected, Reference, made_up, on_images, run_again
from deploykit.gate.verdict import Judgement
from deploykit.onnxkit import metadata
from deploykit.onnxkit.files import MODEL_FILE
from deploykit.onnxkit.session import Session
from deploykit.targets import runtimes
from deploykit.tasks.registry import task_for

_RUNTIME_DIFFERS = "The bundle was made from another model, or this ONNX Runtime gives other results."
_MODEL_DIFFERS = "The bundle no longer gives what it gave at its export, or this test is harder. Export it again."
_ENGINE_DIFFERS = "If `deploykit check BUNDLE` passes, the builder is at fault: export with a higher --precision."


def manifest_check(bundle: Bundle, model: ir.Model) -> Check:
    """Holds the manifest to model.onnx. It has no hash, yet it says how to prepare images and name the classes."""
    differing = metadata.differences(model, bundle.manifest.signature, bundle.manifest.precision)
    problem = f"it differs from {MODEL_FILE} in {listing(differing)}" if differing else ""
    remedy = "One of the two has been edited. Export the bundle again."
    return requirement("manifest", FILE_NAME, f"it describes {MODEL_FILE}", problem=problem, remedy=remedy)


def source_check(bundle: Bundle, file: Path | None) -> Iterator[Check]:
    """Yields the check that the bundle was made from this file. A module in memory has no hash, so it has none."""
    manifest = bundle.manifest
    if file and manifest.source_sha256:
        differs = sha256(file) != manifest.source_sha256
        yield requirement(
            "source",
            str(bundle.folder),
            "it was made from this checkpoint",
            problem=f"it was made from a different {manifest.source}" if differs else "",
            remedy="The bundle comes from another checkpoint. Export it again.",
        )


class BundleJudgement(NamedTuple):
    judgement: Judgement
    notes: Sequence[str]


def judge_alone(
    bundle: Bundle,
    dataset: Dataset | None,
    options: ParityOptions,
    metric: OwnMetric | None,
    progress: Progress,
    engine: Runtime | None = None,
    engine_checks: Sequence[Check] = (),
) -> BundleJudgement:
    """Judges a bundle, or an engine that was built from it, without the model that it came from."""
    manifest = bundle.manifest
    has_task_score = manifest.scores and not manifest.own_metric
    recorded = RecordedScore(manifest.scores[0].reference, comparable=False) if has_task_score else None
    gate = BundleGate(bundle, options, engine, recorded)
    images = images_for_check(dataset, gate.task, options, manifest.calibrated_on)
    # The export has tied this graph to PyTorch, so it can stand in for PyTorch on other images.
    cases = on_images(Session(gate.unpruned_model, pooled=True), images, progress) if images else None
    if metric:
        gate.score_by(metric, Session(gate.unpruned_model))
    judgement = gate.judge(gate.samples, cases, engine_checks)
    return BundleJudgement(judgement, notes_on_reading(images))


def judge_against(
    bundle: Bundle,
    reference: Reference,
    dataset: Dataset | None,
    options: ParityOptions,
    metric: OwnMetric | None,
    description_checks: Iterable[Check],
    progress: Progress,
) -> BundleJudgement:
    """Judges a bundle against the model that it came from, which also gives the samples' outputs anew."""
    gate = BundleGate(bundle, options, recorded=reference.recorded)
    images = images_for_check(dataset, gate.task, options, bundle.manifest.calibrated_on)
    if metric:
        gate.score_by(metric, reference.run)
    samples = run_again(reference.run, gate.samples)
    cases = None
    if images:
        made_up_cases = made_up(reference.run, gate.task.signature, options.seed)
        cases = chain(made_up_cases, on_images(reference.run, images, progress))
    earlier = exact.at_other_sizes(gate.unpruned_model, reference.run, gate.task, options.seed)
    checks = list(description_checks)
    if bundle.manifest.pruned:
        earlier.append(exact.of_unpruned_graph(gate.unpruned_model, gate.task, samples, _RUNTIME_DIFFERS))
        is_same_model = all(comparison.passed for comparison in earlier)
        judgement = gate.judge(gate.samples, cases, checks, earlier, None if is_same_model else reference.traced_model)
    else:
        judgement = gate.judge(samples, cases, checks, earlier, reference.traced_model)
    return BundleJudgement(judgement, notes_on_reading(images))


class BundleGate:
    """Compares model.onnx, or an engine, with the bundle's samples and with any images."""

    def __init__(
        self,
        bundle: Bundle,
        options: ParityOptions,
        engine: Runtime | None = None,
        recorded: RecordedScore | None = None,
    ) -> None:
        bundle.verify()
        manifest = bundle.manifest
        self._bundle = bundle
        self._options = options
        self._is_engine = engine is not None
        self.task = task_for(manifest.signature, options.conf or manifest.conf)
        self.float_model = bundle.float_model()
        self._model = bundle.exported_model()
        self._own_metric: OwnMetricJudge | None = None
        # A --min-score for one metric says nothing about another. `score_by` restores that of the user's own.
        recorded_min_score = None if options.metric or manifest.own_metric else manifest.min_score
        self._policy = replace(
            Policy.for_check(manifest.precision, options, recorded),
            max_drop=manifest.max_drop if options.max_drop is None else options.max_drop,
            min_score=recorded_min_score if options.min_score is None else options.min_score,
            pruned=manifest.pruned,
        )
        if engine:
            self._candidate = engine_candidate(self._model, _ENGINE_DIFFERS, engine)
        else:
            runtime = runtimes.for_gate(bundle.target, self._model, bundle.converted())
            self._candidate = exported_candidate("model", MODEL_FILE, self._model, _MODEL_DIFFERS, runtime)

    def score_by(self, metric: OwnMetric, reference: Runner) -> None:
        """Makes the user's metric judge. If it judged the export, the bundle remembers what was asked of it."""
        manifest, options = self._bundle.manifest, self._options
        at_export = manifest.own_metric
        is_same_metric = at_export is not None and at_export.metric == metric.name
        if at_export and is_same_metric:
            metric = replace(metric, lower_is_better=metric.lower_is_better or at_export.lower_is_better)
            if options.min_score is None:
                self._policy = replace(self._policy, min_score=manifest.min_score)
        is_budget_in_its_unit = options.max_drop is not None or (is_same_metric and manifest.max_drop is not None)
        self._own_metric = OwnMetricJudge(
            metric, reference, self.task, self._policy, is_budget_in_its_unit=is_budget_in_its_unit
        )

    @cached_property
    def unpruned_model(self) -> ir.Model:
        return self._bundle.unpruned_model() if self._policy.pruned else self.float_model

    @cached_property
    def samples(self) -> list[Expected]:
        """The bundle's samples. For a dynamic engine, a probe's batch is cut to where its profile ends."""
        spec = self.task.signature.inputs[0]
        samples = list(self._bundle.samples())
        if self._is_engine and 0 in spec.dynamic_axes:
            return [_first_rows(sample, spec.shape[0]) for sample in samples]
        return samples

    def judge(
        self,
        samples: Sequence[Expected],
        dataset: Iterable[Expected] | None,
        checks: Sequence[Check] = (),
        earlier: Sequence[Comparison] = (),
        traced_model: ir.Model | None = None,
    ) -> Judgement:
        """Judges the samples, and the dataset if there is one. The samples show faults too small for a score."""
        comparisons = list(earlier)
        is_scored = dataset is not None or self._own_metric is not None
        if not self._is_engine or is_scored:
            comparisons.append(exact.of_float_graph(self.float_model, self.task, samples, _RUNTIME_DIFFERS))
        exported = self._on_samples(samples, ", on the samples" if is_scored else "")
        if is_scored:
            comparisons.append(exported)
            exported = TaskComparison(self._candidate, self.task, self._policy, dataset or (), self._own_metric)
        requirements = [*self._requirements(), *checks]
        scored = {scores.pair.part for scores in exported.scores}
        for at_export in self._bundle.manifest.scores:
            if at_export.part not in scored:
                requirements.append(loss_at_export(at_export, self.task, self._policy))
        planned = self.float_model, self._bundle.plan()
        return Judgement(exported, traced_model or self.float_model, samples, comparisons, requirements, planned)

    def _on_samples(self, samples: Sequence[Expected], suffix: str) -> TaskComparison:
        own = self._candidate
        candidate = replace(own, id_prefix=f"{own.id_prefix}_samples", subject=own.subject + suffix)
        policy = self._policy.unpruned()  # The samples of a pruned bundle hold the pruned graph's own outputs.
        if policy.precision is Precision.FP32:
            return TaskComparison(candidate, self.task, policy, samples)
        return SampleComparison(candidate, self.task, policy, samples, self._deviations())

    def _deviations(self) -> Deviations:
        """Formats 1 and 2 record none, so theirs are simulated anew, from the plan and not from the file under test."""
        bundle = self._bundle
        if bundle.manifest.deviations is not None:
            return bundle.manifest.deviations
        planned = exported_candidate("plan", "the plan", bundle.target.lower(self.float_model, bundle.plan()), "")
        return deviations_of(planned, self.task, self._policy, self.samples)

    def _requirements(self) -> list[Check]:
        bundle, precision = self._bundle, self._policy.precision
        checks = [manifest_check(bundle, self._model)]
        if expected := self._options.precision:
            checks.append(
                expected_precision(MODEL_FILE, precision, expected, f"Export it with --precision {expected}.")
            )
        if precision is Precision.FP16:
            inputs = (sample.batch.feeds for sample in self.samples)
            checks += bundle.target.audit_fp16(self._model, bundle.converted(), inputs)
        return checks


def _first_rows(sample: Expected, rows: int) -> Expected:
    if sample.batch.images:
        return sample
    feeds = {name: values[:rows] for name, values in sample.batch.feeds.items()}
    return Expected(Batch(feeds), {name: values[:rows] for name, values in sample.outputs.items()})
