"""`deploykit export`: loads a model, runs the stages in `passes/stages.py` on it, and writes the bundle."""

from pathlib import Path

from threadpoolctl import threadpool_limits

from deploykit.bundle import writing
from deploykit.bundle.building import build_bundle
from deploykit.bundle.reading import Bundle
from deploykit.commands.options import ExportOptions
from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError
from deploykit.core.logs import logged_stage
from deploykit.core.progress import SILENT, Progress
from deploykit.data.image_sets import choose_images, notes_on_reading
from deploykit.gate.accuracy import OwnMetricJudge
from deploykit.gate.export_gate import ExportGate
from deploykit.gate.own_metric import OwnMetric
from deploykit.gate.policy import Policy, require_effect
from deploykit.gate.verdict import conclude
from deploykit.onnxkit import audit
from deploykit.onnxkit.lowering import exported_bytes
from deploykit.onnxkit.work import size_of
from deploykit.passes.prune.advice import with_advice
from deploykit.passes.quantize.config import QuantizationConfig
from deploykit.passes.rewrite.tuning import require_tunable
from deploykit.passes.runner import Outcome, run_export
from deploykit.passes.stage import Job
from deploykit.passes.stages import stages_for
from deploykit.report.details import report_details
from deploykit.report.page import export_page
from deploykit.results import ExportResult
from deploykit.sources.in_graph import with_work_in_graph
from deploykit.sources.loading import name_of_model, open_source
from deploykit.sources.signature_inference import LoadedModel, infer_signature
from deploykit.targets.base import Target
from deploykit.targets.options import EngineOptions
from deploykit.targets.registry import target_named
from deploykit.tasks.registry import task_for


def run(options: ExportOptions, progress: Progress = SILENT) -> ExportResult:
    target = target_named(options.target)
    precision = Precision.INT8 if options.implies_int8 else options.precision or target.precisions[0]
    target.require_precision(precision)
    if options.tune:
        require_tunable(target)
    folder = options.output or Path(f"{Path(name_of_model(options.model)).stem}_deploy")
    writing.require_usable(folder)
    metric = OwnMetric.from_options(options)

    # numpy's idle threads spin, and would hold cores against the runtimes that do the real work.
    with threadpool_limits(1, "blas"), open_source(options.model, options, progress) as source:
        loaded = with_work_in_graph(
            infer_signature(source, options),
            frame=options.frame_size,
            raw_input=options.raw_input,
            top_k=options.top_k,
            resize_form=target.resize_form,
        )
        job = _job(loaded, target, precision, options, progress)
        judging = job.images.judge if job.images else None
        require_effect(options, job.task, judging)
        judge = OwnMetricJudge(metric, loaded.reference.run, job.task, job.policy) if metric else None
        gate = ExportGate(loaded.reference, job.task, target, job.policy, judging, options.seed, progress, judge)
        outcome = run_export(stages_for(job, is_quantized=loaded.is_quantized), loaded.source.traced_model, gate)

        with logged_stage("write"):
            result = _result(loaded, job, outcome, folder)
            with progress.working("Writing the bundle" if result.passed else "Writing the report"):
                pconvs = () if result.pruning else result.rewrites.blocks  # They count the unpruned graph's channels.
                report = export_page(result, report_details(outcome.judgement, pconvs))
                if result.passed:
                    writing.write_bundle(result, report, source.file, job, outcome)
                else:
                    writing.write_failure(result, report)

    if result.passed and target.can_build_here():
        engine = build_bundle(Bundle.open(folder), EngineOptions(), progress, metric=metric)
        return result.model_copy(update={"engine": engine})
    return result


@logged_stage("draw images")
def _job(loaded: LoadedModel, target: Target, precision: Precision, options: ExportOptions, progress: Progress) -> Job:
    target.require_signature(loaded.signature)
    if loaded.is_quantized:
        _require_options_for_quantized_file(options)
        precision = Precision.INT8
        target.require_precision(precision)
    task = task_for(loaded.signature, options.conf)
    is_int8 = precision is Precision.INT8
    is_pruned = options.speedup is not None
    images = choose_images(
        loaded.dataset,
        options.calib.dataset if options.calib else None,
        task,
        seed=options.seed,
        int8=is_int8,
        distils=is_pruned,
        count=options.val_images,
        labelled=options.metric is None,
    )
    if is_int8 and images is None:
        raise DeploykitError(
            " ".join(["INT8 needs images to calibrate on, and there are none.", *loaded.image_notes]),
            "Name a data.yaml or a folder with --data, put images in ./calibration, "
            f"or use --precision {target.precisions[0]}.",
        )
    policy = Policy.for_export(precision, options, loaded.recorded)
    if is_pruned:
        policy = policy.for_pruning(task, images.judge if images else None)
    return Job(
        task=task,
        target=target,
        policy=policy,
        images=images,
        seed=options.seed,
        pconv_form=options.pconv,
        tune=options.tune,
        quantization=QuantizationConfig(
            fp16_pconv=options.fp16_pconv,
            head_only=options.int8_head,
            share=options.int8_share and options.int8_share / 100,
            keep_float=options.keep_float,
        ),
        speedup=options.speedup,
        effort=1 if options.effort is None else options.effort,
        progress=progress,
    )


def _require_options_for_quantized_file(options: ExportOptions) -> None:
    if options.speedup:
        raise DeploykitError(
            "The file is quantized already, and --speedup can only prune a float model.",
            "Give the model from before it was quantized.",
        )
    if options.implies_int8 or options.keep_float or options.precision not in (None, Precision.INT8):
        raise DeploykitError(
            "The file is quantized already, and is exported with its own Q/DQ.",
            "Drop the options that choose precisions, or give the model from before it was quantized.",
        )


def _result(loaded: LoadedModel, job: Job, outcome: Outcome, folder: Path) -> ExportResult:
    state, precision = outcome.state, job.policy.precision
    parity = conclude(outcome.judgement)
    graph = state.exported_model.graph
    pconvs_in_float = audit.untouched_by_int8(graph, state.rewrites.blocks) if precision is Precision.INT8 else []
    weight_bytes = exported_bytes(state.float_model, state.plan)
    return ExportResult(
        source=loaded.source.name,
        folder=folder if parity.passed else writing.failure_folder(folder),
        target=job.target.name,
        precision=precision,
        float_precision=state.plan.float_precision,
        rewrites=state.rewrites,
        pruning=with_advice(state.pruning, outcome.judgement.exported.checks) if state.pruning else None,
        before=size_of(loaded.source.traced_model.graph),
        after=size_of(state.float_model.graph).model_copy(update={"weight_bytes": weight_bytes}),
        int8_share=audit.int8_share(graph),
        conversions=audit.conversions(graph),
        pconvs_in_fp16=len(pconvs_in_float),
        parity=parity,
        plans_judged=outcome.attempts,
        notes=(*loaded.input_notes, *loaded.image_notes, *state.notes, *notes_on_reading(job.images)),
        next_step=job.target.next_step(folder, job.task.signature) if parity.passed else "",
    )
