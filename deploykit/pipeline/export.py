"""From a checkpoint to a bundle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from deploykit.bundle import engines, metadata, writing
from deploykit.bundle.manifest import FORMAT, Manifest, sha256
from deploykit.core.errors import DeploykitError, counted
from deploykit.core.options import DEFAULT_CONF, BuildOptions, ExportOptions, Precision
from deploykit.core.plan import Plan
from deploykit.core.progress import SILENT, Progress
from deploykit.core.results import Block, Check, ExportResult, Rewrites
from deploykit.core.target import Runtime, TargetSpec
from deploykit.data.batches import one_of_each_shape, probes
from deploykit.onnxkit.session import Session
from deploykit.onnxkit.shapes import annotate_shapes
from deploykit.onnxkit.work import size_of
from deploykit.parity.comparison import Expected
from deploykit.pipeline import promises
from deploykit.pipeline.build import build, can_build_here, request_for
from deploykit.pipeline.compiling import compiler_for
from deploykit.pipeline.ends import with_ends
from deploykit.pipeline.evidence import evidence_from
from deploykit.pipeline.gate import Gate, delivered, exact, expected, on_target
from deploykit.pipeline.images import Images, choose_images, skipped
from deploykit.pipeline.rewriting import rewrite
from deploykit.pipeline.subject import Subject, study
from deploykit.precision import audit
from deploykit.precision.eligibility import kept_float
from deploykit.precision.lowering import deployed_bytes, lower
from deploykit.precision.planning import RANGE_IMAGES, Int8Planner, plan_fp16, without_fp16
from deploykit.report.page import export_page
from deploykit.sources import Model, name_of_model, open_source
from deploykit.targets import backend_of, target_named
from deploykit.targets.support import require_ends, require_precision, require_support
from deploykit.tasks import task_for
from deploykit.tasks.base import Task
from deploykit.tuning import Stopwatch

_CPU_MARGIN = 0.85  # A CPU's search starts near the limits, where a narrow pass may fail on other images.


def export(model: Model, options: ExportOptions, progress: Progress = SILENT) -> ExportResult:
    target = target_named(options.target)
    precision = options.precision_or(target.precisions[0])
    require_precision(target, precision)
    stopwatch = Stopwatch(compiler_for(target)) if options.tune else None
    folder = options.output or Path(f"{Path(name_of_model(model)).stem}_deploy")
    writing.require_usable(folder)
    # numpy's idle threads spin, and would hold cores against the runtimes that do the real work.
    with threadpool_limits(1, "blas"), open_source(model, options, progress) as source:
        subject = study(source, options)
        subject = with_ends(subject, raw_input=options.raw_input, top_k=options.top_k)
        require_ends(subject.signature, target)
        precision = _as_quantised(options, target) if subject.quantised else precision
        int8 = precision is Precision.INT8
        images = choose_images(subject.dataset, options.calib, subject.signature, seed=options.seed, int8=int8)
        if int8 and images is None:
            raise DeploykitError(
                " ".join(["INT8 needs images to calibrate on, and there are none.", *subject.image_notes]),
                "Name a data.yaml or a folder with --data, put images in ./calibration, "
                f"or use --precision {target.precisions[0]}.",
            )
        task = task_for(subject.signature, options.conf or DEFAULT_CONF)
        result = _Export(folder, options, target, precision, subject, task, images, progress).run(stopwatch)
    if result.parity.passed and can_build_here(target):
        return result.model_copy(update={"engine": build(folder, BuildOptions(), progress)})
    return result


def _as_quantised(options: ExportOptions, target: TargetSpec) -> Precision:
    chooses_layers = options.fp16_pconv or options.int8_head or options.keep_float
    if chooses_layers or options.precision not in (None, Precision.INT8):
        raise DeploykitError(
            "The file is quantised already, and is deployed with its own Q/DQ.",
            "Drop the options that choose precisions, or give the model from before it was quantised.",
        )
    require_precision(target, Precision.INT8)
    return Precision.INT8


@dataclass(frozen=True)
class _Export:
    folder: Path
    options: ExportOptions
    target: TargetSpec
    precision: Precision
    subject: Subject
    task: Task
    images: Images | None
    progress: Progress

    def run(self, stopwatch: Stopwatch | None) -> ExportResult:
        signature = self.subject.signature
        target = (
            replace(self.target, cost=self.target.cost.with_fp16_pconv()) if self.options.fp16_pconv else self.target
        )
        float_model, rewrites = rewrite(self.subject, target, self.options.pconv, self.progress, stopwatch)
        require_support(float_model.graph, self.target)
        plan, within_budget = self._plan(float_model, rewrites)
        deployed = lower(float_model, plan, self.target)
        metadata.describe(deployed, signature)
        annotate_shapes(deployed, one_of_each_shape(signature)[0])
        kept = audit.untouched_by_int8(deployed.graph, rewrites.blocks)

        converted = self._converted(deployed)
        gate = self._gate(float_model, plan, deployed, on_target(self.target, deployed, converted))
        checks = [*self._promises(deployed, converted, rewrites.blocks)]
        parity = gate.run(self._cases(), checks if within_budget else [*checks, promises.missed_budget(self.target)])
        result = ExportResult(
            source=self.subject.source.name,
            folder=self.folder if parity.passed else writing.failure_folder(self.folder),
            target=self.target.name,
            precision=self.precision,
            rewrites=rewrites,
            before=size_of(self.subject.source.raw.graph),
            after=size_of(float_model.graph).model_copy(update={"weight_bytes": deployed_bytes(float_model, plan)}),
            int8_share=audit.int8_share(deployed.graph),
            conversions=audit.conversions(deployed.graph),
            pconvs_in_fp16=len(kept) if self.precision is Precision.INT8 else 0,
            parity=parity,
            notes=(*self.subject.input_notes, *self.subject.image_notes, *self._notes(rewrites)),
        )
        with self.progress.stage("Writing the bundle" if parity.passed else "Writing the report"):
            report = export_page(result, evidence_from(gate, rewrites.blocks))
            if parity.passed:
                request = request_for(deployed, signature) if self.target.builds_engine else None
                script = request.trtexec(writing.MODEL, engines.ENGINE) if request else None
                contents = writing.Contents(deployed, float_model, plan, gate.samples, report, script, converted)
                writing.write_bundle(self.folder, self._manifest(result), contents)
            else:
                writing.write_failure(result, report)
        return result

    def _plan(self, model: ir.Model, rewrites: Rewrites) -> tuple[Plan, bool]:
        kept_float(model.graph, self.options.keep_float)  # A mistyped pattern is an error at any precision.
        if self.precision is Precision.FP32:
            return Plan(Precision.FP32), True
        if self.subject.quantised and not self.target.builds_engine:
            return without_fp16(Plan(Precision.INT8), model.graph), True
        if self.subject.quantised:
            audit.require_symmetric(model.graph)
        if self.precision is Precision.FP16 or self.subject.quantised or self.images is None:
            images = self.images.calibrate.first(RANGE_IMAGES) if self.images else ()
            plan = plan_fp16(model, self.task, chain(probes(self.subject.signature, self.options.seed), images))
            return replace(plan, precision=self.precision), True
        search, reference = self.images.search, Session(model, pooled=True)

        def within_budget(plan: Plan) -> bool:
            graph = lower(model, plan, self.target)
            runtime = on_target(self.target, graph, self._converted(graph))
            trial = delivered("a trial", graph, self.task, self.options.limits, runtime).comparison
            trial.slack = 1 if self.target.builds_engine else _CPU_MARGIN
            trial.over(expected(reference, self.progress.track(search, "Trying the plan", len(search))))
            return all(check.passed for check in trial.checks())

        planner = Int8Planner(model, rewrites.blocks, self.task, self.target, self.options, self.progress)
        return planner.plan(self.images.calibrate, search, within_budget)

    def _converted(self, deployed: ir.Model) -> dict[str, bytes]:
        converted = {} if self.target.builds_engine else backend_of(self.target).convert(deployed)
        return converted | metadata.beside(converted, self.subject.signature)

    def _gate(self, float_model: ir.Model, plan: Plan, deployed: ir.Model, runtime: Runtime | None) -> Gate:
        source, task = self.subject.source, self.task
        untraceable = "The forward does something that a trace cannot record, such as branching on a tensor's values."
        stages = [("the traced graph", source.raw, task, untraceable)] if source.traced else []
        stages.append(("float.onnx", float_model, task, "A rewrite is at fault. Please report this model."))
        # In FP32 the final graph is itself held to the exact limits.
        earlier = [] if self.precision is Precision.FP32 else [exact(*stages.pop())]
        if runtime and self.precision is Precision.FP16:  # Only some CPUs compute in FP16, and this may not be one.
            earlier.append(delivered("FP16 arithmetic, simulated", deployed, task, self.options.limits))
            earlier[-1].comparison.decodes = False
        final = delivered(writing.MODEL, deployed, task, self.options.limits, runtime)
        return Gate(
            final,
            earlier,
            source.raw,
            (float_model, plan),
            self.subject.recorded_score,
            lambda: [exact(*stage) for stage in stages],
        )

    def _cases(self) -> Iterator[Expected]:
        judged = (
            self.progress.track(self.images.judge, "Checking parity", len(self.images.judge)) if self.images else ()
        )
        return expected(self.subject.source.reference, chain(probes(self.subject.signature, self.options.seed), judged))

    def _promises(self, deployed: ir.Model, converted: dict[str, bytes], blocks: Sequence[Block]) -> Iterator[Check]:
        if self.subject.quantised:  # Its Q/DQ is its maker's.
            return
        yield promises.placement(deployed, self.target, blocks if self.options.fp16_pconv else ())
        if self.precision is Precision.INT8 and not self.target.builds_engine:
            yield promises.int8_kernels(deployed, converted, self.target, one_of_each_shape(self.subject.signature)[0])

    def _notes(self, rewrites: Rewrites) -> Iterator[str]:
        if self.options.fp16_pconv and not rewrites.blocks:
            yield "The model has no PConv, so --fp16-pconv is plain INT8."
        if self.subject.quantised:
            yield "The file is quantised already. Its Q/DQ is kept, so nothing is rewritten or calibrated."
        elif self.images and self.precision is Precision.INT8:
            calibrate, judge = self.images.calibrate, self.images.judge
            others = "the same ones" if set(calibrate.files) & set(judge.files) else counted(len(judge.files), "other")
            drawn = f"{counted(len(calibrate.files), 'image')} from {calibrate.dataset.location}"
            yield f"Calibrated on {drawn}, and judged on {others}."
        if self.images:
            yield from skipped(sorted(self.images.unreadable))

    def _manifest(self, result: ExportResult) -> Manifest:
        return Manifest(
            format=FORMAT,
            deploykit=version("deploykit"),
            source_sha256=sha256(file) if (file := self.subject.source.file) else "",
            signature=self.subject.signature,
            conf=self.task.conf,
            max_drop=self.options.max_drop,
            result=result.model_copy(update={"folder": Path(self.folder.name)}),
        )
