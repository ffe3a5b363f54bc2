"""One graph against the reference, a batch at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from deploykit.core.options import Precision
from deploykit.core.parallel import ordered_map
from deploykit.core.record import Array, Tensors
from deploykit.core.results import Accuracy, Check
from deploykit.core.target import Runner
from deploykit.data.batches import Batch
from deploykit.parity.accuracy import paired_accuracy
from deploykit.parity.numeric import PartError
from deploykit.tasks.base import Measure, Task


@dataclass(frozen=True)
class Expected:
    """A batch, and what the reference makes of it."""

    batch: Batch
    outputs: Tensors


@dataclass
class Comparison:
    subject: str
    runner: Runner
    precision: Precision
    task: Task
    remedy: str = ""
    decodes: bool = True  # An intermediate graph is only compared numerically.
    max_drop: float | None = None
    _wrong_shapes: int = 0
    _not_finite: int = 0
    _errors: dict[str, PartError] = field(default_factory=dict)
    _reference: list[Array] = field(default_factory=list)
    _candidate: list[Array] = field(default_factory=list)
    _labels: list[Array] = field(default_factory=list)

    def over(self, cases: Iterable[Expected]) -> "Comparison":
        for case, got in ordered_map(lambda case: (case, self.runner(case.batch.feeds)), cases):
            self._add(case.batch, case.outputs, got)
        return self

    def _add(self, batch: Batch, wanted: Tensors, got: Tensors) -> None:
        if any(name not in got or got[name].shape != values.shape for name, values in wanted.items()):
            self._wrong_shapes += 1
            return
        if broken := sum(int(np.size(got[name]) - np.isfinite(got[name]).sum()) for name in wanted):
            self._not_finite += broken
            return
        if batch.images or self.precision is not Precision.INT8:  # A probe lies outside the calibrated ranges.
            for part in self.task.signature.parts:
                self._errors.setdefault(part.name, PartError(part.name)).add(part.of(wanted), part.of(got))
        if self.decodes:
            self._reference += [self.task.decode(wanted, row) for row in range(batch.images)]
            self._candidate += [self.task.decode(got, row) for row in range(batch.images)]
            self._labels += batch.labels

    @property
    def images(self) -> int:
        return len(self._reference)

    @cached_property
    def agreement(self) -> list[Measure]:
        return self.task.agreement(self._reference, self._candidate) if self.images else []

    @cached_property
    def accuracy(self) -> Accuracy | None:
        if not self._labels or self.task.metric is None:
            return None
        reference, exported = (
            self.task.scorer(decoded, self._labels) for decoded in (self._reference, self._candidate)
        )
        assert reference and exported
        max_drop = self.task.max_drop if self.max_drop is None else self.max_drop
        return paired_accuracy(self.task.metric, reference, exported, self.images, max_drop)

    def checks(self) -> list[Check]:
        measures = [
            Measure("batches with a wrong output shape", self._wrong_shapes, 0),
            Measure("values that are NaN or infinite", self._not_finite, 0),
            *(measure for error in self._errors.values() for measure in error.measures(self.precision)),
            *self.agreement,
        ]
        if accuracy := self.accuracy:
            name = f"points of {accuracy.metric} lost, at the least (95%)"
            measures.append(Measure(name, accuracy.drop_interval[0], accuracy.max_drop))
        return [
            Check(subject=self.subject, name=each.name, value=each.value, limit=each.limit, remedy=self.remedy)
            for each in measures
        ]
