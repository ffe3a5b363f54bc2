"""What every task provides. On its own, it serves outputs whose meaning is unknown."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from deploykit.core.options import DEFAULT_IOU
from deploykit.core.record import Array, Tensors
from deploykit.core.signature import Signature
from deploykit.tasks.findings import Findings, Outputs, View, class_name

Scorer = Callable[[Array], float]  # From how often each image is counted, to the metric in points.


class Measure(NamedTuple):
    name: str
    value: float
    limit: float
    minor: bool = False  # Worth a line in the summary only when it fails.


@dataclass(frozen=True)
class Task:
    signature: Signature
    conf: float
    iou: float = DEFAULT_IOU

    metric: ClassVar[str] = ""
    protocol: ClassVar[str] = ""
    better: ClassVar[int] = 1  # -1 where a lower score is the better one.
    max_drop: ClassVar[float] = 1.0
    score_parts: ClassVar[tuple[str, ...]] = ()  # The parts that are all but zero where nothing is found.

    def has_findings(self, outputs: Tensors) -> bool:
        return True

    def aligned(self, reference: Tensors, candidate: Tensors) -> Tensors:
        """The candidate's outputs, in an order that can be compared with the reference's value by value."""
        return candidate

    def decode(self, outputs: Tensors, row: int) -> Array:
        """One image's result, small enough to keep for every image."""
        return np.empty(0)

    def agreement(self, reference: Sequence[Array], candidate: Sequence[Array]) -> list[Measure]:
        """How far the decoded results differ. Empty if they give nothing to compare."""
        return []

    def scorer(self, decoded: Sequence[Array], labels: Sequence[Array]) -> Scorer:
        raise NotImplementedError("only a task with a metric is given labels")

    def class_scores(self, decoded: Sequence[Array], labels: Sequence[Array]) -> dict[int, float]:
        return {}

    def class_name(self, label: float) -> str:
        return class_name(self.signature.names, label)

    def findings(self, outputs: Tensors, row: int, view: View) -> Findings:
        """One image's result, as a user gets it."""
        batch = self.signature.inputs[0].shape[:1]
        batched = {port.name for port in self.signature.outputs if port.shape[:1] == batch}
        return Outputs({name: values[row] if name in batched else values for name, values in outputs.items()})

    def mismatches(self, reference: Tensors, candidate: Tensors, row: int) -> list[float]:
        """For each result that both sides have in one image, how far the parts that `decode` leaves out differ."""
        return []

    def mismatch_measures(self, mismatches: Sequence[float]) -> list[Measure]:
        return []

    def distance(self, reference: Tensors, candidate: Tensors) -> float:
        """A smooth squared error, so that what several layers add is about the sum of what each adds."""
        pairs = ((part.of(reference).astype(float), part.of(candidate).astype(float)) for part in self.signature.parts)
        return sum(float(np.square(a - b).sum() / (np.square(a).sum() + 1e-30)) for a, b in pairs)

    def _output(self, outputs: Tensors) -> Array:
        return outputs[self.signature.outputs[0].name]


def share_of(name: str, events: Array, rate: float) -> Measure:
    """A share whose limit is `rate`, plus the three standard errors that so few cases allow."""
    return Measure(name, float(events.mean()), min(rate + 3 * math.sqrt(rate * (1 - rate) / len(events)), 1))
