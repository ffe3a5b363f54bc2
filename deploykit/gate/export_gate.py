"""Judges what an export's stages have made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import onnx_ir as ir

from deploykit.core.checks import Check
from deploykit.core.choices import Precision
from deploykit.core.plan import Plan
from deploykit.core.progress import Progress
from deploykit.data.batches import ImageSet
from deploykit.gate import exact
from deploykit.gate.accuracy import OwnMetricJudge
from deploykit.gate.candidates import Candidate, exported_candidate
from deploykit.gate.comparison import Comparison, TaskComparison
from deploykit.gate.descriptions import no_frozen_branch
from deploykit.gate.policy import Policy
from deploykit.gate.samples import Expected, Reference, SampleChooser, made_up, on_images, run_again
from deploykit.gate.verdict import Judgement
from deploykit.onnxkit.files import MODEL_FILE
from deploykit.onnxkit.session import Session
from deploykit.targets import runtimes
from deploykit.targets.base import ConvertedFiles, Target
from deploykit.tasks.base import Task

_LOWERING_DIFFERS = "The precision or the runtime is at fault. Try another --precision or --target."


class StageGraph(NamedTuple):
    """The float graph as an exact stage left it."""

    stage: str
    model: ir.Model


@dataclass(frozen=True, kw_only=True)
class Submission:
    """One attempt at an export."""

    model: ir.Model  # It becomes model.onnx.
    converted: ConvertedFiles
    float_model: ir.Model
    plan: Plan
    exact_graphs: Sequence[StageGraph]  # In the order of the stages.
    checks: Sequence[Check]  # Those that the stages have made themselves.
    remedy: str  # What to tell the user if the model fails, once every safer plan has been tried.


@dataclass
class ExportGate:
    """Holds each attempt of one export to the same reference, images and policy."""

    reference: Reference
    task: Task
    target: Target
    policy: Policy
    images: ImageSet | None
    seed: int
    progress: Progress
    own_metric: OwnMetricJudge | None = None
    # Attempts usually share their float graph, which is then compared at other sizes only once.
    _at_other_sizes: dict[ir.Model, list[Comparison]] = field(default_factory=dict, init=False)

    def judge(self, submission: Submission) -> Judgement:
        model, converted, reference = submission.model, submission.converted, self.reference
        runtime = runtimes.for_gate(self.target, model, converted)
        candidate = exported_candidate("model", MODEL_FILE, model, submission.remedy, runtime)
        chooser = SampleChooser(self.task)
        cases = chain(self._made_up_cases, on_images(reference.run, self.images, self.progress))
        exported = TaskComparison(candidate, self.task, self.policy, chooser.watching(cases), self.own_metric)
        samples = chooser.samples

        earlier = self._compare_exact_graphs(submission, exported, samples)
        last_exact = submission.exact_graphs[-1].model if submission.exact_graphs else reference.traced_model
        if last_exact not in self._at_other_sizes:
            self._at_other_sizes[last_exact] = exact.at_other_sizes(last_exact, reference.run, self.task, self.seed)
        earlier += self._at_other_sizes[last_exact]
        reference_graph = reference.traced_model
        if self.policy.pruned:
            # From here on the pruned float graph is the reference, so that every later step is held as tightly as ever.
            samples = run_again(Session(submission.float_model), samples)
            if all(comparison.passed for comparison in earlier):
                reference_graph = submission.float_model
            earlier += self._compare_with_pruned_graph(candidate, samples)
        checks = [*no_frozen_branch(reference.frozen_branches)] if reference.has_own_reference else []
        checks += submission.checks
        if self.policy.precision is Precision.FP16:
            checks += self.target.audit_fp16(model, converted, (sample.batch.feeds for sample in samples))
            if runtime is not None:
                earlier.append(self._simulate_fp16(submission, exported, samples))
        planned = (submission.float_model, submission.plan)
        return Judgement(exported, reference_graph, samples, earlier, checks, planned)

    @cached_property
    def _made_up_cases(self) -> list[Expected]:
        return made_up(self.reference.run, self.task.signature, self.seed)

    def _compare_exact_graphs(
        self, submission: Submission, exported: TaskComparison, samples: Sequence[Expected]
    ) -> list[Comparison]:
        """Goes back through the exact stages until one is sound, and returns the comparisons in the stages' order.

        A graph that should be exact shows a fault at once, so the samples are enough for it.
        """
        if self.policy.precision is Precision.FP32 and not self.policy.pruned and exported.passed:
            return []  # The exported model is itself exact, and so is all that led to it.
        comparisons: list[Comparison] = []
        for stage, model in reversed(submission.exact_graphs):
            if model is submission.float_model:
                comparison = exact.of_float_graph(model, self.task, samples, exact.blaming(stage))
            else:
                comparison = exact.after_stage(stage, model, self.task, samples)
            comparisons.insert(0, comparison)
            if comparison.passed:
                return comparisons
        if self.reference.has_own_reference:
            comparisons.insert(0, exact.of_trace(self.reference.traced_model, self.task, samples))
        return comparisons

    def _compare_with_pruned_graph(self, exported: Candidate, samples: Sequence[Expected]) -> Iterator[Comparison]:
        """Holds a float export to the graph that it was lowered from. The score alone would hide a fault in that."""
        if self.policy.precision is not Precision.INT8:
            subject = f"{exported.subject}, against the pruned float.onnx"
            candidate = replace(exported, id_prefix="lowered", subject=subject, remedy=_LOWERING_DIFFERS)
            yield Comparison(candidate, self.task, self.policy.unpruned(), samples)

    def _simulate_fp16(
        self, submission: Submission, exported: TaskComparison, samples: Sequence[Expected]
    ) -> Comparison:
        """Simulates FP16 beside a real runtime, since only some CPUs compute in FP16 and this may not be one."""
        candidate = exported_candidate("simulation", "FP16 arithmetic, simulated", submission.model, submission.remedy)
        worst = [Expected(outlier.batch, outlier.outputs[0]) for outlier in exported.outliers if outlier.outputs]
        if self.policy.pruned:
            worst = run_again(Session(submission.float_model), worst)
        return Comparison(candidate, self.task, self.policy.unpruned(), [*samples, *worst])
