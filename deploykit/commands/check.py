"""`deploykit check`: compares a bundle with its own samples, or any export with the model that it came from."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from deploykit.bundle.checking import judge_against, judge_alone, source_check
from deploykit.bundle.reading import Bundle
from deploykit.commands.options import CheckOptions
from deploykit.core.atomic import write_in_place
from deploykit.core.errors import DeploykitError
from deploykit.core.logs import logged_stage
from deploykit.core.pconv import PConvBlock
from deploykit.core.progress import SILENT, Progress
from deploykit.data.dataset import Dataset
from deploykit.data.image_sets import notes_on_reading
from deploykit.gate.descriptions import described_alike, no_frozen_branch
from deploykit.gate.file_gate import judge_file
from deploykit.gate.own_metric import OwnMetric
from deploykit.gate.policy import images_for_check
from deploykit.gate.verdict import Judgement, conclude
from deploykit.onnxkit import metadata
from deploykit.report import ci
from deploykit.report.details import report_details
from deploykit.report.page import check_page
from deploykit.results import CheckResult
from deploykit.sources import foreign
from deploykit.sources.loading import is_onnx, name_of_model, open_source
from deploykit.sources.matching import options_matching, with_same_work_in_graph
from deploykit.sources.onnx_file import recorded_hints
from deploykit.sources.signature_inference import infer_signature
from deploykit.targets import runtimes
from deploykit.tasks.registry import task_for


def run(options: CheckOptions, progress: Progress = SILENT) -> CheckResult:
    if options.exported is None:
        return _bundle_alone(options, progress)
    if options.engine:
        raise DeploykitError("An engine is checked against its bundle alone.", "Write `check BUNDLE --engine FILE`.")
    if options.exported.is_dir():
        return _bundle_against_model(Bundle.open(options.exported), options, progress)
    return _file_against_model(options.exported, options, progress)


def _bundle_alone(options: CheckOptions, progress: Progress) -> CheckResult:
    if not isinstance(options.model, Path) or options.model.is_file():
        raise DeploykitError(
            f"{name_of_model(options.model)} is a model, and only a bundle can be checked on its own.",
            "Write `deploykit check MODEL EXPORTED`.",
        )
    bundle = Bundle.open(options.model)
    if flags := options.loading_flags_given():
        raise DeploykitError(
            f"{flags[0]} says how to load a model, and a bundle on its own is checked without one.",
            f"Drop {flags[0]}, or write `deploykit check MODEL BUNDLE`.",
        )
    dataset = options.data.dataset if options.data else None
    if options.engine:
        return _engine_against_bundle(options.engine, bundle, dataset, options, progress)
    with logged_stage("gate"):
        judgement, notes = judge_alone(bundle, dataset, options, OwnMetric.from_options(options), progress)
    return _report(str(bundle.folder), judgement, notes, options)


def _engine_against_bundle(
    path: Path, bundle: Bundle, dataset: Dataset | None, options: CheckOptions, progress: Progress
) -> CheckResult:
    target = runtimes.reader_of_engines(bundle.target)
    engine = target.read_engine_to_run(path)
    with logged_stage("gate"):
        audit = target.audit_engine(bundle, engine)
        with closing(target.load(engine)) as runtime:
            judgement, notes = judge_alone(
                bundle, dataset, options, OwnMetric.from_options(options), progress, runtime, audit.checks
            )
    result = _report(str(bundle.folder), judgement, (*audit.notes, *notes), options)
    return result.model_copy(update={"layers": audit.layers, "unconfirmed": audit.unconfirmed})


def _bundle_against_model(bundle: Bundle, options: CheckOptions, progress: Progress) -> CheckResult:
    exported = bundle.manifest.signature
    metric = OwnMetric.from_options(options)
    loading = options_matching(exported, options)
    with open_source(options.model, loading, progress) as source:
        as_trained = infer_signature(source, loading, exported.task)
        loaded = with_same_work_in_graph(as_trained, exported)
        checks = [
            *source_check(bundle, source.file),
            *no_frozen_branch(source.frozen_branches),
            *described_alike(str(bundle.folder), as_trained.signature, exported, exported.names),
        ]
        with logged_stage("gate"):
            judgement, notes = judge_against(
                bundle, loaded.reference, loaded.dataset, options, metric, checks, progress
            )
    pconvs = () if bundle.manifest.pruned else bundle.manifest.pconvs  # They count the unpruned graph's channels.
    title = f"{bundle.folder} against {source.file or source.name}"
    return _report(title, judgement, (*loaded.image_notes, *notes), options, pconvs)


def _file_against_model(path: Path, options: CheckOptions, progress: Progress) -> CheckResult:
    metric = OwnMetric.from_options(options)
    model = foreign.load_foreign(path)
    loading = foreign.shaped_like(model, options, can_vary=not is_onnx(options.model) or options.dynamic)
    described = metadata.signature_in(model)
    with open_source(options.model, loading, progress) as source:
        loaded = infer_signature(source, loading, described.task if described else None)
        task = task_for(foreign.rename_to_match(model, loaded.signature), options.conf)
        images = images_for_check(loaded.dataset, task, options)
        checks = described_alike(path.name, loaded.signature, described, recorded_hints(model.metadata_props).names)
        with logged_stage("gate"):
            judgement = judge_file(path.name, model, loaded.reference, task, images, options, metric, checks, progress)
    notes = (*loaded.input_notes, *loaded.image_notes, *notes_on_reading(images))
    return _report(f"{path} against {source.file or source.name}", judgement, notes, options)


def _report(
    title: str, judgement: Judgement, notes: Sequence[str], options: CheckOptions, pconvs: Sequence[PConvBlock] = ()
) -> CheckResult:
    """Makes the result, and writes it in each form that the options ask for."""
    with logged_stage("report"):
        result = CheckResult(subject=title, parity=conclude(judgement), notes=tuple(notes))
        if options.junit:
            write_in_place(options.junit, ci.junit(result))
        if options.markdown:
            write_in_place(options.markdown, ci.markdown(result))
        if options.report:
            write_in_place(options.report, check_page(result, report_details(judgement, pconvs)).encode())
    return result
