"""Holds graphs to the reference, and makes one verdict of all the comparisons."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.options import Limits, Precision
from deploykit.core.parallel import POOLED_THREADS
from deploykit.core.plan import Plan
from deploykit.core.record import Tensors
from deploykit.core.results import Accuracy, Check, Divergence, LayerError, Parity, Verdict
from deploykit.core.target import Runner, Runtime, TargetSpec
from deploykit.data.batches import Batch
from deploykit.onnxkit.provenance import label
from deploykit.onnxkit.session import Session
from deploykit.parity.comparison import Comparison, Expected
from deploykit.parity.locate import locate
from deploykit.parity.profile import rounding_errors
from deploykit.precision.audit import precision_of
from deploykit.precision.lowering import simulate
from deploykit.targets import backend_of
from deploykit.tasks.base import Task

_SAMPLE_IMAGES, _SAMPLE_BYTES, _EMPTY_SAMPLES = 12, 40e6, 2
_WORST_LAYERS = 5
_TRANSPARENT = (Verdict.SIMULATED, Verdict.VERIFIED)  # Other runtimes do not show their inner tensors.
_RUNTIME_AT_FAULT = "The runtime computes something else than the graph. Try a higher --precision, or another --target."
_REMEDIES = {
    Precision.FP32: "The graph computes something else than the model. Export it again, from this checkpoint.",
    Precision.FP16: "Export with --data, so that ranges are measured on real images, or use --precision fp32.",
    Precision.INT8: "Use a higher --precision, keep layers in float with --keep-float, or allow more with --max-drop.",
}


class Candidate(NamedTuple):
    comparison: Comparison
    graph: ir.Model  # As plain arithmetic, which shows the inner tensors.
    runtime: str
    verdict: Verdict  # If it passes, and its decoded results agree.


def expected(reference: Runner, batches: Iterable[Batch]) -> Iterator[Expected]:
    return (Expected(batch, reference(batch.feeds)) for batch in batches)


def exact(subject: str, model: ir.Model, task: Task, remedy: str) -> Candidate:
    session = Session(model, pooled=True)
    comparison = Comparison(subject, session, Precision.FP32, task, remedy, decodes=False)
    return Candidate(comparison, model, session.name, session.verdict)


def delivered(subject: str, model: ir.Model, task: Task, limits: Limits, runtime: Runtime | None = None) -> Candidate:
    """`runtime` runs the real thing. Without one, the graph is simulated."""
    precision, graph = precision_of(model), simulate(model)
    simulated = runtime is None and precision is not Precision.FP32
    runtime = runtime or Session(graph, pooled=True)
    by_graph = runtime.verdict in _TRANSPARENT or precision is Precision.INT8
    comparison = Comparison(
        subject, runtime, precision, task, _REMEDIES[precision] if by_graph else _RUNTIME_AT_FAULT, limits
    )
    return Candidate(comparison, graph, runtime.name, Verdict.SIMULATED if simulated else runtime.verdict)


def on_target(target: TargetSpec, model: ir.Model, converted: Mapping[str, bytes]) -> Runtime | None:
    """The target's own runtime, if it is one for the CPU."""
    return None if target.builds_engine else backend_of(target).load(model, converted, POOLED_THREADS)


@dataclass
class Gate:
    final: Candidate
    earlier: Sequence[Candidate]
    original: ir.Model  # Stands for the reference, where inner tensors are needed.
    planned: tuple[ir.Model, Plan] | None = None  # The float graph and the plan behind `final`, if it is ours.
    recorded_score: float | None = None
    # Earlier stages still, which are run only to find the one at fault.
    suspects: Callable[[], Sequence[Candidate]] = tuple
    samples: list[Expected] = field(default_factory=list)
    _shown: bool = False

    def run(self, cases: Iterable[Expected], other_checks: Sequence[Check] = ()) -> Parity:
        final = self.final.comparison.over(map(self._kept, cases))
        stages = [*self._on_samples(self.earlier), (self.final, final.checks())]
        if not all(check.passed for check in stages[0][1]):
            stages[:0] = self._on_samples(self.suspects())
        checks = [
            *self._against_recorded(final.accuracy),
            *other_checks,
            *(check for _, each in stages for check in each),
        ]
        passed = all(check.passed for check in checks)
        if passed:
            self._require_evidence()
        culprit = next((candidate for candidate, each in stages if not all(check.passed for check in each)), None)
        return Parity(
            verdict=self._verdict() if passed else Verdict.FAILED,
            precision=final.precision,
            runtime=self.final.runtime,
            images=final.images,
            checks=tuple(checks),
            agreement={measure.name: measure.value for measure in final.agreement if not measure.minor},
            accuracy=final.accuracy,
            divergence=self._divergence(culprit) if culprit and culprit.verdict in _TRANSPARENT else None,
            worst_layers=self._worst_layers() if final.precision is Precision.INT8 else (),
        )

    def _on_samples(self, candidates: Sequence[Candidate]) -> list[tuple[Candidate, list[Check]]]:
        """A graph that should be exact shows a fault at once, so the samples are enough for it."""
        return [(each, each.comparison.over(self.samples).checks()) for each in candidates]

    def _verdict(self) -> Verdict:
        return self.final.verdict if self.final.comparison.agreement else Verdict.NUMERIC_ONLY

    def _require_evidence(self) -> None:
        """A check that had nothing to go on must not pass."""
        final = self.final.comparison
        if final.precision is Precision.INT8 and not final.images:
            raise DeploykitError(
                "INT8 can only be judged on real images, and there are none.", "Name some with --data."
            )
        if final.precision is Precision.INT8 and final.task.signature.task.finds_objects and not final.agreement:
            raise DeploykitError(
                f"Neither model detects anything at --conf {final.task.conf:g}, so INT8 cannot be judged.",
                "Give --data images that show the model's objects, or lower --conf.",
            )
        if final.limits.min_score is not None and final.accuracy is None:
            raise DeploykitError(
                "--min-score needs labelled images, and there are none.", "Name a labelled dataset with --data."
            )

    def _against_recorded(self, accuracy: Accuracy | None) -> Iterator[Check]:
        """A wrongly rebuilt model agrees with its own export. Only the score from training can expose it."""
        if accuracy and self.recorded_score is not None:
            yield Check(
                subject="the loaded model",
                name=f"the shortfall of {accuracy.metric} from the checkpoint's recorded {self.recorded_score:.1f}",
                value=self.recorded_score - accuracy.reference,
                limit=max(self.recorded_score / 5, 2),  # Protocols differ by up to a tenth.
                remedy="The code or the preprocessing differs from training. Point --code at the training code.",
            )

    def _divergence(self, culprit: Candidate) -> Divergence | None:
        comparison, graph = culprit.comparison, culprit.graph
        if comparison.run_error:  # ONNX Runtime quotes the node that failed.
            failed = (node for node in graph.graph if f"'{node.name}'" in comparison.run_error)
            return next((Divergence(module=label(node), error_before=None, error_after=None) for node in failed), None)
        if graph is not self.original and comparison.outliers:
            with suppress(DeploykitError):  # The verdict stands, even if a graph cannot be tapped.
                feeds, parts = comparison.outliers[0].batch.feeds, comparison.task.signature.parts
                return locate(self.original, graph, feeds, comparison.precision, parts)
        return None

    def _worst_layers(self) -> tuple[LayerError, ...]:
        if self.planned:
            model, plan = self.planned
            errors, meaning = dict[str, float](), "of the error that INT8 adds"
            for node in model.graph:
                if (layer := plan.layers.get(node.name or "")) and layer.precision is Precision.INT8 and layer.error:
                    errors[label(node)] = errors.get(label(node), 0) + layer.error
            errors = {module: error / sum(errors.values()) for module, error in errors.items()}
        elif self.final.comparison.run_error:
            return ()
        else:
            errors, meaning = rounding_errors(self.final.graph, self.example), "change to a typical channel"
        worst = sorted(errors, key=errors.__getitem__, reverse=True)[:_WORST_LAYERS]
        return tuple(LayerError(module=module, error=errors[module], meaning=meaning) for module in worst)

    @property
    def example(self) -> Tensors:
        """One input, real if there is any."""
        return max(self.samples, key=lambda sample: sample.batch.images).batch.feeds

    def _kept(self, case: Expected) -> Expected:
        """The probes, and the first images that show something: they were drawn across the classes."""
        real = [sample for sample in self.samples if sample.batch.images]
        size = sum(
            array.nbytes for sample in real for array in (*sample.batch.feeds.values(), *sample.outputs.values())
        )
        has_room = sum(sample.batch.images for sample in real) < _SAMPLE_IMAGES and size < _SAMPLE_BYTES
        shows = self.final.comparison.task.has_findings
        if (
            not case.batch.images
            or len(real) < _EMPTY_SAMPLES
            or ((has_room or not self._shown) and shows(case.outputs))
        ):
            self.samples.append(Expected(Batch(case.batch.feeds, case.batch.images), case.outputs))
            self._shown = self._shown or (bool(case.batch.images) and shows(case.outputs))
        return case
