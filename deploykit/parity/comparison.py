"""One graph against the reference, a batch at a time."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.options import Limits, Precision
from deploykit.core.parallel import ordered_map
from deploykit.core.record import Array, Tensors
from deploykit.core.results import Accuracy, Check
from deploykit.core.target import Runner
from deploykit.data.batches import Batch
from deploykit.parity.accuracy import accuracy_measures, paired_accuracy
from deploykit.parity.numeric import PartError, logits
from deploykit.tasks.base import Measure, Task

_CANNOT_RUN, _WRONG_SHAPE = "the number of batches that it cannot run", "the number of wrong output shapes"
_WRONG_TYPE, _NOT_FINITE = "the number of wrong output types", "the number of NaN or infinite values"
_WORST_KEPT = 4


@dataclass(frozen=True)
class Expected:
    """A batch, and what the reference makes of it."""

    batch: Batch
    outputs: Tensors


class Outlier(NamedTuple):
    """A batch on which the two differ most."""

    distance: float
    batch: Batch
    sides: tuple[Tensors, ...] = ()  # The reference's outputs and the candidate's, unless those are malformed.


@dataclass
class Comparison:
    subject: str
    runner: Runner
    precision: Precision
    task: Task
    remedy: str = ""
    limits: Limits = field(default_factory=Limits)
    decodes: bool = True  # An intermediate graph is only compared numerically.
    slack: float = 1  # Widens the limits on agreement.
    outliers: list[Outlier] = field(default_factory=list)  # The worst first.
    run_error: str = ""
    _faults: Counter[str] = field(default_factory=Counter)
    _errors: dict[str, PartError] = field(default_factory=dict)
    _has_findings: bool = False
    _reference: list[Array] = field(default_factory=list)
    _candidate: list[Array] = field(default_factory=list)
    _mismatches: list[float] = field(default_factory=list)
    _labels: list[Array] = field(default_factory=list)

    def over(self, cases: Iterable[Expected]) -> "Comparison":
        for case, got in ordered_map(lambda case: (case, self._run(case.batch.feeds)), cases):
            if faults := _malformed(case.outputs, got):
                self._faults += faults
                self._remember(Outlier(math.inf, case.batch))
            elif case.batch.images or self.precision is not Precision.INT8:  # A probe lies outside INT8's ranges.
                self._add(case.batch, case.outputs, got)
        return self

    def _run(self, feeds: Tensors) -> Tensors:
        try:
            return self.runner(feeds)
        except DeploykitError as error:
            self.run_error = error.cause
            return {}

    def _add(self, batch: Batch, wanted: Tensors, got: Tensors) -> None:
        task, aligned = self.task, self.task.aligned(wanted, got)
        self._has_findings = self._has_findings or task.has_findings(wanted) or task.has_findings(got)
        for part in task.signature.parts:
            self._error(part.name).add(part.of(wanted), part.of(aligned))
            if part.name in task.score_parts and not self._has_findings:
                self._error(f"logits of {part.name}").add(logits(part.of(wanted)), logits(part.of(aligned)))
        for row in range(batch.images if self.decodes else 0):
            self._reference.append(task.decode(wanted, row))
            self._candidate.append(task.decode(got, row))
            self._mismatches += task.mismatches(wanted, got, row)
        self._labels += batch.labels if self.decodes else ()
        self._remember(Outlier(task.distance(wanted, got), batch, (wanted, got)))

    def _error(self, name: str) -> PartError:
        return self._errors.setdefault(name, PartError(name, self.limits))

    def _remember(self, outlier: Outlier) -> None:
        """The worst probe, and the worst few batches of images."""
        ranked = sorted([*self.outliers, outlier], key=lambda each: -each.distance)
        probes, real = ([each for each in ranked if bool(each.batch.images) == kind] for kind in (False, True))
        self.outliers = sorted([*probes[:1], *real[:_WORST_KEPT]], key=lambda each: -each.distance)

    @property
    def images(self) -> int:
        return len(self._reference)

    @cached_property
    def agreement(self) -> list[Measure]:
        measures = self.task.agreement(self._reference, self._candidate) if self.images else []
        measures += self.task.mismatch_measures(self._mismatches) if self._mismatches else []
        return [measure._replace(limit=measure.limit * self.slack) for measure in measures]

    @cached_property
    def accuracy(self) -> Accuracy | None:
        return (
            paired_accuracy(self.task, self._reference, self._candidate, self._labels, self.limits)
            if self._labels
            else None
        )

    def checks(self) -> list[Check]:
        # With nothing detected every score is nearly zero, and only their logits can tell two models apart.
        by_logits = not self._has_findings and not self.limits.elementwise
        unused = self.task.score_parts if by_logits else [f"logits of {name}" for name in self.task.score_parts]
        errors = [error for name, error in self._errors.items() if name not in unused]
        measures = [
            *(Measure(name, self._faults[name], 0) for name in (_CANNOT_RUN, _WRONG_SHAPE, _WRONG_TYPE, _NOT_FINITE)),
            *(measure for error in errors for measure in error.measures(self.precision)),
            *self.agreement,
            *(accuracy_measures(self.task, self.accuracy, self.limits) if self.accuracy else ()),
        ]
        remedy = self.run_error or self.remedy
        return [
            Check(subject=self.subject, name=each.name, value=each.value, limit=each.limit, remedy=remedy)
            for each in measures
        ]


def _malformed(wanted: Tensors, got: Tensors) -> Counter[str]:
    if not got:
        return Counter([_CANNOT_RUN])
    faults = Counter[str]()
    for name, values in wanted.items():
        if name not in got or got[name].shape != values.shape:
            faults[_WRONG_SHAPE] += 1
        elif got[name].dtype.kind != values.dtype.kind:
            faults[_WRONG_TYPE] += 1
        else:
            faults[_NOT_FINITE] += int(values.size - np.isfinite(got[name]).sum())
    return +faults
