"""Holds the graphs of an export to the reference."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.options import Precision, TaskName
from deploykit.core.record import Tensors
from deploykit.core.results import Check, Parity
from deploykit.core.signature import Signature
from deploykit.core.target import Runner
from deploykit.data.batches import Batch, probe
from deploykit.onnxkit.session import Session
from deploykit.parity import against_recorded, verdict_on
from deploykit.parity.comparison import Comparison, Expected
from deploykit.precision.audit import precision_of
from deploykit.precision.lowering import simulate
from deploykit.tasks.base import Task

_SAMPLE_IMAGES, _SAMPLE_BYTES = 12, 40e6
_REMEDIES = {
    Precision.FP32: "The graph computes something else than the model.",
    Precision.FP16: "Export with --data, so that ranges are measured on real images, or use --precision fp32.",
    Precision.INT8: "Use --precision fp16, keep more layers in float with --keep-float, or allow more with --max-drop.",
}


def probes(signature: Signature) -> list[Batch]:
    """Two seeded inputs. The second has another shape, where the model is dynamic."""
    shapes = (signature.inputs, [port.grown(signature.stride) for port in signature.inputs])
    return [probe(ports, signature.preprocessing, seed) for seed, ports in enumerate(shapes)]


def one_of_each_shape(signature: Signature) -> list[Tensors]:
    dynamic = any(port.dynamic_axes for port in signature.inputs)
    return [batch.feeds for batch in probes(signature)[: 1 + dynamic]]


def expected(reference: Runner, batches: Iterable[Batch]) -> Iterator[Expected]:
    return (Expected(batch, reference(batch.feeds)) for batch in batches)


def exact(subject: str, model: ir.Model, task: Task, remedy: str) -> Comparison:
    return Comparison(subject, Session(model, pooled=True), Precision.FP32, task, remedy, decodes=False)


def delivered(subject: str, model: ir.Model, task: Task, max_drop: float | None) -> Comparison:
    precision = precision_of(model)
    return Comparison(
        subject, Session(simulate(model), pooled=True), precision, task, _REMEDIES[precision], max_drop=max_drop
    )


@dataclass
class Gate:
    earlier: Sequence[Comparison]
    final: Comparison
    samples: list[Expected] = field(default_factory=list)

    def run(
        self, cases: Iterable[Expected], other_checks: Sequence[Check] = (), recorded_score: float | None = None
    ) -> Parity:
        self.final.over(map(self._kept, cases))
        for comparison in self.earlier:  # A graph that should be exact shows a fault at once.
            comparison.over(self.samples)
        checks = [*(check for comparison in self.earlier for check in comparison.checks()), *other_checks]
        if recorded_score is not None and self.final.accuracy:
            checks.insert(0, against_recorded(self.final.accuracy, recorded_score))
        parity = verdict_on(self.final, checks)
        undetected = self.final.task.signature.task is TaskName.DETECT and not self.final.agreement
        if (
            parity.passed
            and undetected
            and self.final.precision is Precision.INT8
            and self.final.images > _SAMPLE_IMAGES
        ):
            raise DeploykitError(
                f"Neither model detects anything at --conf {self.final.task.conf:g}, so INT8 cannot be judged.",
                "Give --data images that show the model's objects, or lower --conf.",
            )
        return parity

    def _kept(self, case: Expected) -> Expected:
        """The probes, and the first images: they were drawn across the classes."""
        images = sum(kept.batch.images for kept in self.samples)
        size = sum(
            array.nbytes for kept in self.samples for array in (*kept.batch.feeds.values(), *kept.outputs.values())
        )
        if not images or (images < _SAMPLE_IMAGES and size < _SAMPLE_BYTES):
            self.samples.append(Expected(Batch(case.batch.feeds, case.batch.images), case.outputs))
        return case
