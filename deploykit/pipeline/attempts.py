"""Shows an export's plans to the gate, each safer than the last, until one passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import onnx_ir as ir

from deploykit.bundle import metadata
from deploykit.bundle.writing import MODEL
from deploykit.core.options import ExportOptions, Precision
from deploykit.core.plan import Plan
from deploykit.core.progress import Progress
from deploykit.core.results import Block, Check
from deploykit.core.target import Dialect, TargetSpec
from deploykit.data.batches import Batch
from deploykit.data.probes import one_of_each_shape, probes
from deploykit.gate import deviation, limits, stages
from deploykit.gate.candidates import delivered
from deploykit.gate.comparison import Comparison, TaskComparison, deviations_of
from deploykit.gate.descriptions import no_frozen_branch
from deploykit.gate.policy import Policy
from deploykit.gate.samples import Expected, SampleChooser, example_of, expected, made_up
from deploykit.gate.verdict import Judgement, could_pass
from deploykit.onnxkit.session import Session
from deploykit.onnxkit.shapes import annotate_shapes
from deploykit.pipeline import promises
from deploykit.pipeline.images import Images
from deploykit.pipeline.subject import Subject
from deploykit.precision import audit
from deploykit.precision.lowering import lower
from deploykit.precision.planning import RANGE_IMAGES, Int8Planner, plan_fp16, widened, without_fp16
from deploykit.targets import backend_of, cpu_runtime
from deploykit.tasks.base import Task


@dataclass(frozen=True)
class Attempt:
    """One plan, the files that it gives, and what the gate made of them."""

    plan: Plan
    deployed: ir.Model
    converted: dict[str, bytes]
    samples: Sequence[Expected]
    judgement: Judgement

    def deviations(self) -> dict[str, list[float]] | None:
        """Returns the errors on the samples that later builds are held to. FP32 is simply held to be exact."""
        lossy = self.judgement.lossy
        return (
            deviation.largest(deviations_of(each.candidate, each.task, each.policy, self.samples) for each in lossy)
            or None
        )


@dataclass(frozen=True)
class Attempts:
    subject: Subject
    task: Task
    images: Images | None
    float_model: ir.Model
    blocks: Sequence[Block]
    target: TargetSpec
    precision: Precision
    options: ExportOptions
    progress: Progress

    def first_to_pass(self) -> tuple[Attempt, int]:
        """Returns the attempt that passed, or else the last one; and how many plans the judge saw."""
        judged = 0
        for plan, objections in self._plans():
            attempt = self._judge(plan, objections)
            judged += 1
            if attempt.judgement.blames_the_plan and (wider := self._widened(attempt)):
                attempt = self._judge(wider, objections)
                judged += 1
            if not attempt.judgement.blames_the_plan:
                break
        return attempt, judged

    def _plans(self) -> Iterator[tuple[Plan, Sequence[Check]]]:
        """Yields each plan that is worth judging, with any check that it has failed already."""
        model, images = self.float_model, self.images
        if self.precision is Precision.FP32:
            yield Plan(Precision.FP32), ()
        elif self.subject.quantised and not self.target.builds_engine:
            yield without_fp16(Plan(Precision.INT8), model.graph), ()
        elif self.precision is Precision.FP16 or self.subject.quantised or images is None:
            if self.subject.quantised:
                audit.require_symmetric(model.graph)
            ranges = chain(
                probes(self.task.signature, self.options.seed), images.calibrate.first(RANGE_IMAGES) if images else ()
            )
            yield replace(plan_fp16(model, self.task, ranges), precision=self.precision), ()
        else:
            planner = Int8Planner(model, self.blocks, self.task, self.target, self.options, self.progress)
            ruled_out = None
            for plan in planner.plans(images.calibrate, images.search):
                ruled_out = None if self._could_pass(plan, images) else plan
                if ruled_out is None:
                    yield plan, ()
            if ruled_out:  # The last plan is judged all the same, for the report.
                yield ruled_out, [promises.missed_budget(self.target, self._remedy)]

    def _could_pass(self, plan: Plan, images: Images) -> bool:
        deployed = lower(self.float_model, plan, self.target)
        candidate = delivered(
            "trial", "a trial", deployed, "", cpu_runtime(self.target, deployed, self._converted(deployed))
        )
        margin = 1 if self.target.builds_engine else limits.CPU_SEARCH_MARGIN
        policy = Policy(self.precision, self.options.max_drop, margin=margin)
        batches = self.progress.track(images.search, "Trying the plan", len(images.search))
        return could_pass(
            TaskComparison(candidate, self.task, policy, expected(Session(self.float_model, pooled=True), batches))
        )

    def _widened(self, refused: Attempt) -> Plan | None:
        """The ranges came from a few images, and one of those that judge may reach further."""
        if self.images is None or self.target.dialect is Dialect.PLAIN:
            return None
        if self.precision is Precision.INT8 and not refused.judgement.final.overflowed:
            return None  # Its rounding is far more likely to be at fault, and the next plan has less of that.
        return widened(refused.plan, self.float_model, self.task, self._judged("Measuring more ranges"))

    def _judged(self, description: str) -> Iterator[Batch]:
        if self.images:
            yield from self.progress.track(self.images.judge, description, len(self.images.judge))

    def _converted(self, deployed: ir.Model) -> dict[str, bytes]:
        converted = {} if self.target.builds_engine else backend_of(self.target).convert(deployed)
        return converted | metadata.beside(converted, self.subject.signature)

    def _judge(self, plan: Plan, objections: Sequence[Check]) -> Attempt:
        source, signature, task = self.subject.source, self.subject.signature, self.task
        deployed = lower(self.float_model, plan, self.target)
        metadata.describe(deployed, signature)
        annotate_shapes(deployed, one_of_each_shape(signature)[0])
        converted = self._converted(deployed)
        runtime = cpu_runtime(self.target, deployed, converted)

        policy, chooser = Policy.of(self.precision, self.options, self.subject.recorded), SampleChooser(task)
        cases = chain(self._made_up, expected(source.reference, self._judged("Checking parity")))
        candidate = delivered("model", MODEL, deployed, self._remedy, runtime)
        final = TaskComparison(candidate, task, policy, chooser.watching(cases))
        samples = chooser.samples

        earlier = self._exact_stages(final, samples)
        checks = [*no_frozen_branch(source.frozen)] if source.traced else []
        checks += [*self._promises(deployed, converted), *objections]
        if runtime and self.precision is Precision.FP16:  # Only some CPUs compute in FP16, and this may not be one.
            simulated = delivered("simulation", "FP16 arithmetic, simulated", deployed, self._remedy)
            worst = [Expected(each.batch, each.sides[0]) for each in final.outliers if each.sides]
            earlier.append(Comparison(simulated, task, policy, [*samples, *worst]))
            checks += promises.fp16_range(deployed, converted, self.target, samples)
        judgement = Judgement(final, source.raw, example_of(samples), earlier, checks, (self.float_model, plan))
        return Attempt(plan, deployed, converted, samples, judgement)

    @cached_property
    def _made_up(self) -> list[Expected]:
        return made_up(self.subject.source.reference, self.subject.signature, self.options.seed)

    def _exact_stages(self, final: TaskComparison, samples: Sequence[Expected]) -> list[Comparison]:
        """A graph that should be exact shows a fault at once, so the samples are enough for it.

        A stage is run only to find the one at fault, if the stage after it is itself held to be exact.
        """
        source, found = self.subject.source, list[Comparison]()
        if self.precision is not Precision.FP32 or not final.passed:
            found.append(stages.of_float_graph(self.float_model, self.task, samples, stages.REWRITE_AT_FAULT))
        if source.traced and found and not found[0].passed:
            found.insert(0, stages.of_trace(source.raw, self.task, samples))
        return [*found, *self._other_sizes]

    @cached_property
    def _other_sizes(self) -> list[Comparison]:
        source = self.subject.source
        return stages.at_other_sizes(self.float_model, source.reference, self.task, self.options.seed)

    @property
    def _remedy(self) -> str:
        """Every safer plan has been tried by the time that this is read."""
        if self.precision is Precision.FP32:
            return "The runtime computes something else than the graph. Try another --target."
        if self.subject.quantised:
            return "Give the model from before it was quantised."
        higher = self.target.precisions[0] if self.precision is Precision.INT8 else Precision.FP32
        implied = ", without --fp16-pconv and --int8-head" if self.options.fp16_pconv or self.options.int8_head else ""
        return f"{self.precision.name} does not suit this model. Use --precision {higher}{implied}."

    def _promises(self, deployed: ir.Model, converted: dict[str, bytes]) -> Iterator[Check]:
        if self.subject.quantised:  # Its Q/DQ is its maker's.
            return
        yield promises.placement(deployed, self.target, self.blocks if self.options.fp16_pconv else ())
        if self.precision is Precision.INT8 and not self.target.builds_engine:
            yield promises.int8_kernels(deployed, converted, self.target, one_of_each_shape(self.subject.signature)[0])
