"""From a checkpoint to a bundle."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from threadpoolctl import threadpool_limits

from deploykit.bundle import engines, writing
from deploykit.bundle.manifest import FORMAT, Manifest, sha256
from deploykit.core.errors import DeploykitError, counted
from deploykit.core.options import DEFAULT_CONF, BuildOptions, ExportOptions, Precision
from deploykit.core.progress import SILENT, Progress
from deploykit.core.results import ExportResult, Rewrites
from deploykit.core.target import TargetSpec
from deploykit.gate.policy import require_effect
from deploykit.gate.verdict import conclude
from deploykit.onnxkit.work import size_of
from deploykit.pipeline.attempts import Attempt, Attempts
from deploykit.pipeline.build import build, can_build_here, request_for
from deploykit.pipeline.compiling import compiler_for
from deploykit.pipeline.ends import with_ends
from deploykit.pipeline.evidence import evidence_from
from deploykit.pipeline.images import Images, choose_images, skipped
from deploykit.pipeline.rewriting import rewrite
from deploykit.pipeline.subject import Subject, study
from deploykit.precision import audit
from deploykit.precision.eligibility import kept_float
from deploykit.precision.lowering import deployed_bytes
from deploykit.report.page import export_page
from deploykit.sources import Model, name_of_model, open_source
from deploykit.targets import target_named
from deploykit.targets.support import require_ends, require_precision, require_support
from deploykit.tasks import task_for
from deploykit.tasks.base import Task
from deploykit.tuning import Stopwatch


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
        images = choose_images(
            subject.dataset, options.calib, subject.signature, seed=options.seed, int8=int8, count=options.val_images
        )
        if int8 and images is None:
            raise DeploykitError(
                " ".join(["INT8 needs images to calibrate on, and there are none.", *subject.image_notes]),
                "Name a data.yaml or a folder with --data, put images in ./calibration, "
                f"or use --precision {target.precisions[0]}.",
            )
        has_labels = images is not None and images.judge.labelled
        require_effect(options, subject.signature.task, has_images=images is not None, has_labels=has_labels)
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
        target = (
            replace(self.target, cost=self.target.cost.with_fp16_pconv()) if self.options.fp16_pconv else self.target
        )
        float_model, rewrites = rewrite(self.subject, target, self.options.pconv, self.progress, stopwatch)
        require_support(float_model.graph, self.target)
        kept_float(float_model.graph, self.options.keep_float)  # A mistyped pattern is an error at any precision.
        attempts = Attempts(
            self.subject,
            self.task,
            self.images,
            float_model,
            rewrites.blocks,
            self.target,
            self.precision,
            self.options,
            self.progress,
        )
        attempt, plans_judged = attempts.first_to_pass()
        deployed, plan, parity = attempt.deployed, attempt.plan, conclude(attempt.judgement)
        kept = audit.untouched_by_int8(deployed.graph, rewrites.blocks)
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
            plans_judged=plans_judged,
            notes=(*self.subject.input_notes, *self.subject.image_notes, *self._notes(rewrites)),
        )
        with self.progress.stage("Writing the bundle" if parity.passed else "Writing the report"):
            report = export_page(result, evidence_from(attempt.judgement, rewrites.blocks))
            if parity.passed:
                request = request_for(deployed, self.subject.signature) if self.target.builds_engine else None
                script = request.trtexec(writing.MODEL, engines.ENGINE) if request else None
                contents = writing.Contents(
                    deployed, float_model, plan, attempt.samples, report, script, attempt.converted
                )
                writing.write_bundle(self.folder, self._manifest(result, attempt), contents)
            else:
                writing.write_failure(result, report)
        return result

    def _notes(self, rewrites: Rewrites) -> Iterator[str]:
        if self.options.fp16_pconv and not rewrites.blocks:
            yield "The model has no PConv, so --fp16-pconv is plain INT8."
        if self.subject.quantised:
            yield "The file is quantised already. Its Q/DQ is kept, so nothing is rewritten or calibrated."
        elif self.images and self.precision is Precision.INT8:
            calibrate, judge = self.images.calibrate, self.images.judge
            others = counted(len(judge.files), "other")
            drawn = f"{counted(len(calibrate.files), 'image')} from {calibrate.dataset.location}"
            yield f"Calibrated on {drawn}, and judged on {others}."
        if self.images:
            yield from skipped(sorted(self.images.unreadable))

    def _manifest(self, result: ExportResult, attempt: Attempt) -> Manifest:
        calibrated = self.precision is Precision.INT8 and not self.subject.quantised
        return Manifest(
            format=FORMAT,
            deploykit=version("deploykit"),
            source_sha256=sha256(file) if (file := self.subject.source.file) else "",
            signature=self.subject.signature,
            conf=self.task.conf,
            max_drop=self.options.max_drop,
            min_score=self.options.min_score,
            deviations=attempt.deviations(),
            calibrated_on=self.images.calibrated if self.images and calibrated else (),
            result=result.model_copy(update={"folder": Path(self.folder.name)}),
        )
