"""From a checkpoint to a bundle."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from deploykit.bundle import metadata, writing
from deploykit.bundle.manifest import FORMAT, Manifest, sha256
from deploykit.core.errors import DeploykitError, counted, listing
from deploykit.core.options import BuildOptions, ExportOptions, Precision
from deploykit.core.plan import Plan
from deploykit.core.progress import SILENT, Progress
from deploykit.core.results import Check, ExportResult, Parity, Rewrites
from deploykit.core.target import TargetSpec
from deploykit.onnxkit.session import Session, annotate_shapes
from deploykit.onnxkit.work import size_of
from deploykit.parity.comparison import Expected
from deploykit.pipeline import gate
from deploykit.pipeline.build import build, can_build_here, request_for
from deploykit.pipeline.images import Images, choose_images
from deploykit.pipeline.rewriting import rewrite
from deploykit.pipeline.subject import Subject, study
from deploykit.precision import audit
from deploykit.precision.lowering import deployed_bytes, lower
from deploykit.precision.planning import RANGE_IMAGES, Int8Planner, plan_fp16
from deploykit.report.page import render_page
from deploykit.sources import open_source
from deploykit.targets import compiler_for, target_named
from deploykit.targets.support import require_support
from deploykit.tasks import task_for
from deploykit.tasks.base import Task
from deploykit.tuning import Stopwatch

_LEAST_INT8_SHARE = 0.25


def export(path: Path, options: ExportOptions, progress: Progress = SILENT) -> ExportResult:
    target = target_named(options.target)
    precision = options.precision_or(target.precisions[0])
    if precision not in target.precisions:
        raise DeploykitError(
            f"The {target.name} target has no {precision}.",
            f"Use --precision {' or '.join(target.precisions)}, or another --target.",
        )
    stopwatch = Stopwatch(compiler_for(target)) if options.tune else None
    folder = options.output or Path(f"{path.stem}_deploy")
    writing.require_usable(folder)
    # numpy's idle threads spin, and would hold cores against the runtimes that do the real work.
    with threadpool_limits(1, "blas"), open_source(path, options, progress) as source:
        subject = study(source, path, options, options.data)
        images = choose_images(subject.dataset, options.calib, subject.signature, int8=precision is Precision.INT8)
        if precision is Precision.INT8 and images is None:
            raise DeploykitError(
                " ".join(["INT8 needs images to calibrate on, and there are none.", *subject.notes[2:]]),
                "Name a data.yaml or a folder of images with --data, put images in ./calibration, or use --precision fp16.",
            )
        task = task_for(subject.signature, options.conf)
        result = _Export(path, folder, options, target, precision, subject, task, images, progress).run(stopwatch)
    if result.parity.passed and can_build_here(target):
        return result.model_copy(update={"engine": build(folder, BuildOptions(), progress)})
    return result


@dataclass(frozen=True)
class _Export:
    path: Path
    folder: Path
    options: ExportOptions
    target: TargetSpec
    precision: Precision
    subject: Subject
    task: Task
    images: Images | None
    progress: Progress

    def run(self, stopwatch: Stopwatch | None) -> ExportResult:
        signature, raw = self.subject.signature, self.subject.source.raw
        float_model, rewrites = rewrite(self.subject, self.target, self.options.pconv, self.progress, stopwatch)
        require_support(float_model.graph, self.target)
        plan, within_budget = self._plan(float_model, rewrites)
        deployed = lower(float_model, plan, self.target)
        metadata.describe(deployed, signature)
        annotate_shapes(deployed, gate.one_of_each_shape(signature)[0])
        parity, samples = self._judge(float_model, deployed, rewrites, within_budget=within_budget)
        result = ExportResult(
            source=self.path.name,
            folder=self.folder if parity.passed else writing.failure_folder(self.folder),
            target=self.target.name,
            precision=self.precision,
            rewrites=rewrites,
            before=size_of(raw.graph),
            after=size_of(float_model.graph).model_copy(update={"weight_bytes": deployed_bytes(float_model, plan)}),
            int8_share=audit.int8_share(deployed.graph),
            conversions=audit.conversions(deployed.graph),
            pconvs_in_fp16=len(audit.untouched_by_int8(deployed.graph, rewrites.blocks))
            * (self.precision is Precision.INT8),
            parity=parity,
            notes=(*self.subject.notes, *self._notes(rewrites)),
        )
        with self.progress.stage("Writing the bundle"):
            self._write(result, float_model, deployed, plan, samples)
        return result

    def _plan(self, model: ir.Model, rewrites: Rewrites) -> tuple[Plan, bool]:
        if self.precision is Precision.FP32:
            return Plan(Precision.FP32), True
        if self.images is None:
            return plan_fp16(model, self.task, gate.probes(self.subject.signature)), True
        if self.precision is Precision.FP16:
            batches = chain(gate.probes(self.subject.signature), self.images.calibrate.first(RANGE_IMAGES))
            return plan_fp16(model, self.task, batches), True
        search, reference = self.images.search, Session(model, pooled=True)

        def within_budget(plan: Plan) -> bool:
            trial = gate.delivered("a trial", lower(model, plan, self.target), self.task, self.options.max_drop)
            trial.over(gate.expected(reference, self.progress.track(search, "Trying the plan", len(search))))
            return all(check.passed for check in trial.checks())

        planner = Int8Planner(model, rewrites.blocks, self.task, self.target, self.options, self.progress)
        return planner.plan(self.images.calibrate, search, within_budget)

    def _judge(
        self, float_model: ir.Model, deployed: ir.Model, rewrites: Rewrites, *, within_budget: bool
    ) -> tuple[Parity, list[Expected]]:
        source, task = self.subject.source, self.task
        remedy = "The forward does something that a trace cannot record, such as branching on a tensor's values."
        earlier = [gate.exact("the traced graph", source.raw, task, remedy)] if source.traced else []
        earlier.append(gate.exact("float.onnx", float_model, task, "A rewrite is at fault. Please report this model."))
        broken = audit.violations(deployed.graph, self.target)
        if self.options.fp16_pconv:
            kept = audit.untouched_by_int8(deployed.graph, rewrites.blocks)
            broken += [
                f"{block.name}: INT8 reaches a PConv"
                for block in rewrites.blocks
                if block.convolutions and block not in kept
            ]
        checks = [
            Check(
                subject=writing.MODEL,
                name="placement rules broken",
                value=len(broken),
                limit=0,
                remedy=listing(broken, 3),
            )
        ]
        if not within_budget:
            name = f"no plan with {_LEAST_INT8_SHARE:.0%} of the work in INT8 meets the budget"
            checks.append(Check(subject="the search", name=name, value=1, limit=0, remedy="Use --precision fp16."))
        judged = (
            self.progress.track(self.images.judge, "Checking parity", len(self.images.judge)) if self.images else ()
        )
        cases = gate.expected(source.reference, chain(gate.probes(self.subject.signature), judged))
        judge = gate.Gate(earlier, gate.delivered(writing.MODEL, deployed, task, self.options.max_drop))
        return judge.run(cases, checks, self.subject.recorded_score), judge.samples

    def _notes(self, rewrites: Rewrites) -> Iterator[str]:
        if self.options.fp16_pconv and not rewrites.blocks:
            yield "The model has no PConv, so --fp16-pconv is plain INT8."
        if self.images and self.precision is Precision.INT8:
            calibrate, judge = self.images.calibrate, self.images.judge
            others = "the same" if set(calibrate.files) & set(judge.files) else f"{len(judge.files)} other"
            yield f"Calibrated on {counted(len(calibrate.files), 'image')} from {calibrate.dataset.location}, and judged on {others} ones."
        if self.images and (unreadable := sorted(self.images.unreadable)):
            yield f"Skipped {counted(len(unreadable), 'unreadable image')}: {listing(unreadable, 3)}."

    def _write(
        self, result: ExportResult, float_model: ir.Model, deployed: ir.Model, plan: Plan, samples: list[Expected]
    ) -> None:
        signature, report = self.subject.signature, render_page(result, float_model.graph, plan)
        if not result.parity.passed:
            writing.write_failure(result, report)
            return
        manifest = Manifest(
            format=FORMAT,
            deploykit=version("deploykit"),
            source_sha256=sha256(self.path),
            signature=signature,
            conf=self.options.conf,
            max_drop=self.options.max_drop,
            result=result.model_copy(update={"folder": Path(self.folder.name)}),
        )
        script = (
            request_for(deployed, signature).trtexec(writing.MODEL, writing.engine_name())
            if self.target.builds_engine
            else None
        )
        writing.write_bundle(
            self.folder, manifest, writing.Contents(deployed, float_model, plan, samples, report, script)
        )
