"""Holds a bundle, or an engine that was built from it, to the policy in its manifest."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from deploykit.bundle import metadata
from deploykit.bundle.manifest import FILE_NAME, Role
from deploykit.bundle.reading import Bundle
from deploykit.bundle.writing import MODEL
from deploykit.core.errors import listing
from deploykit.core.options import CheckOptions, Precision
from deploykit.core.results import Check
from deploykit.core.target import Runtime
from deploykit.data.batches import Batch
from deploykit.gate import stages
from deploykit.gate.accuracy import loss_at_export
from deploykit.gate.candidates import delivered
from deploykit.gate.checks import requirement
from deploykit.gate.comparison import Comparison, SampleComparison, TaskComparison, deviations_of
from deploykit.gate.descriptions import expected_precision
from deploykit.gate.deviation import Deviations
from deploykit.gate.policy import Policy, Recorded
from deploykit.gate.samples import Expected, example_of
from deploykit.gate.verdict import Judgement
from deploykit.pipeline import promises
from deploykit.precision.lowering import lower
from deploykit.targets import cpu_runtime
from deploykit.tasks import task_for

_RUNTIME_DIFFERS = "The bundle was made from another model, or this ONNX Runtime gives other results."
_MODEL_DIFFERS = "The bundle no longer gives what it gave at its export, or these images are harder. Export it again."
_ENGINE_DIFFERS = "If `deploykit check BUNDLE` passes, TensorRT is at fault: export with a higher --precision."


def manifest_check(bundle: Bundle, model: ir.Model) -> Check:
    """The manifest has no hash, and it says how images are prepared and what the classes are called."""
    differing = metadata.differences(model, bundle.manifest.signature, bundle.manifest.result.precision)
    problem = f"it differs from {MODEL} in {listing(differing)}" if differing else ""
    remedy = "One of the two has been edited. Export the bundle again."
    return requirement("manifest", FILE_NAME, f"it describes {MODEL}", problem=problem, remedy=remedy)


class BundleGate:
    def __init__(
        self, bundle: Bundle, options: CheckOptions, engine: Runtime | None = None, recorded: Recorded | None = None
    ) -> None:
        bundle.verify()
        manifest = bundle.manifest
        self._bundle, self._options, self._is_engine = bundle, options, engine is not None
        self.task = task_for(manifest.signature, options.conf or manifest.conf)
        self.float_model, self._model = bundle.graph(Role.FLOAT), bundle.graph(Role.MODEL)
        self._policy = replace(
            Policy.of(manifest.result.precision, options, recorded),
            max_drop=manifest.max_drop if options.max_drop is None else options.max_drop,
            min_score=manifest.min_score if options.min_score is None else options.min_score,
        )
        if engine:
            self._candidate = delivered("engine", "the engine", self._model, _ENGINE_DIFFERS, engine)
        else:
            runtime = cpu_runtime(bundle.target, self._model, bundle.converted())
            self._candidate = delivered("model", MODEL, self._model, _MODEL_DIFFERS, runtime)

    @cached_property
    def stored(self) -> list[Expected]:
        """The bundle's samples. For a dynamic engine, a probe's batch is cut to where its profile ends."""
        port = self.task.signature.inputs[0]
        samples = list(self._bundle.samples())
        if self._is_engine and 0 in port.dynamic_axes:
            return [_first_rows(sample, port.shape[0]) for sample in samples]
        return samples

    def judge(
        self,
        samples: Sequence[Expected],
        dataset: Iterable[Expected] | None,
        checks: Sequence[Check] = (),
        earlier: Sequence[Comparison] = (),
        original: ir.Model | None = None,
    ) -> Judgement:
        """The samples are always judged, since they show a small fault that a few other images would not."""
        found = list(earlier)
        if not self._is_engine or dataset is not None:
            found.append(stages.of_float_graph(self.float_model, self.task, samples, _RUNTIME_DIFFERS))
        final = self._on_samples(samples, "" if dataset is None else ", on the samples")
        if dataset is not None:
            found.append(final)
            final = TaskComparison(self._candidate, self.task, self._policy, dataset)
        requirements = [*self._requirements(), *checks]
        at_export = self._bundle.manifest.result.parity.accuracy
        if at_export and not final.scores:
            requirements.append(loss_at_export(at_export, self.task, self._policy))
        planned = self.float_model, self._bundle.plan()
        return Judgement(final, original or self.float_model, example_of(samples), found, requirements, planned)

    def _on_samples(self, samples: Sequence[Expected], suffix: str) -> TaskComparison:
        own = self._candidate
        candidate = replace(own, stage=f"{own.stage}_samples", subject=own.subject + suffix)
        if self._policy.precision is Precision.FP32:
            return TaskComparison(candidate, self.task, self._policy, samples)
        return SampleComparison(candidate, self.task, self._policy, samples, self._deviations())

    def _deviations(self) -> Deviations:
        """Formats 1 and 2 record none, so theirs are simulated anew, from the plan and not from the file under test."""
        bundle = self._bundle
        if bundle.manifest.deviations is not None:
            return bundle.manifest.deviations
        planned = delivered("plan", "the plan", lower(self.float_model, bundle.plan(), bundle.target), "")
        return deviations_of(planned, self.task, self._policy, self.stored)

    def _requirements(self) -> list[Check]:
        bundle, precision = self._bundle, self._policy.precision
        checks = [manifest_check(bundle, self._model)]
        if expected := self._options.precision:
            checks.append(expected_precision(MODEL, precision, expected, f"Export it with --precision {expected}."))
        if precision is Precision.FP16 and not bundle.target.builds_engine:
            checks += promises.fp16_range(self._model, bundle.converted(), bundle.target, self.stored)
        return checks


def _first_rows(sample: Expected, rows: int) -> Expected:
    if sample.batch.images:
        return sample
    feeds = {name: values[:rows] for name, values in sample.batch.feeds.items()}
    return Expected(Batch(feeds), {name: values[:rows] for name, values in sample.outputs.items()})
