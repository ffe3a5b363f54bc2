"""The parity gate: a bundle against its own samples, or any export against the model that it came from."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path

from deploykit.bundle import metadata
from deploykit.bundle.folder import writing
from deploykit.bundle.manifest import sha256
from deploykit.bundle.reading import Bundle
from deploykit.core.errors import DeploykitError
from deploykit.core.options import DEFAULT_CONF, CheckOptions, Precision, SourceOptions
from deploykit.core.progress import SILENT, Progress
from deploykit.core.results import Block, Check, CheckResult
from deploykit.core.signature import Signature
from deploykit.core.target import Runner
from deploykit.data.batches import ImageSet
from deploykit.data.dataset import Dataset
from deploykit.data.finding import open_dataset
from deploykit.gate import descriptions, stages
from deploykit.gate.candidates import delivered
from deploykit.gate.checks import requirement
from deploykit.gate.comparison import TaskComparison
from deploykit.gate.engine_layers import audit_layers
from deploykit.gate.policy import Policy, Recorded, require_effect
from deploykit.gate.samples import Expected, SampleChooser, example_of, expected, made_up
from deploykit.gate.verdict import Judgement, conclude
from deploykit.onnxkit.session import Session
from deploykit.onnxkit.simulation import precision_of
from deploykit.pipeline import foreign
from deploykit.pipeline.bundle_gate import BundleGate
from deploykit.pipeline.ends import with_ends
from deploykit.pipeline.evidence import evidence_from
from deploykit.pipeline.images import images_to_check, skipped
from deploykit.pipeline.subject import Subject, study
from deploykit.predictor.loading import open_engine
from deploykit.report import ci
from deploykit.report.page import check_page
from deploykit.sources import Model, is_onnx, name_of_model, open_source
from deploykit.sources.onnx_file import recorded_hints
from deploykit.targets.tensorrt.runtime import EngineRuntime
from deploykit.tasks import task_for

_FILE_DIFFERS = {
    Precision.FP32: "The graph computes something else than the model. Export it again, from this checkpoint.",
    Precision.FP16: "Export it again from this checkpoint, with `deploykit export` or in FP32.",
    Precision.INT8: "Export it again from this checkpoint, with `deploykit export` or in a higher precision.",
}


def check(first: Model, second: Path | None, options: CheckOptions, progress: Progress = SILENT) -> CheckResult:
    if second is None:
        if not isinstance(first, Path) or first.is_file():
            raise DeploykitError(
                f"{name_of_model(first)} is a model, and only a bundle can be checked on its own.",
                "Write `deploykit check MODEL EXPORTED`.",
            )
        bundle = Bundle.open(first)
        _require_no_loading_options(options)
        if options.engine is None:
            return check_bundle(bundle, None, options, progress)
        with closing(open_engine(options.engine)) as runtime:
            return check_bundle(bundle, runtime, options, progress)
    if options.engine:
        raise DeploykitError("An engine is checked against its bundle alone.", "Write `check BUNDLE --engine FILE`.")
    if second.is_dir():
        return _bundle_against(first, Bundle.open(second), options, progress)
    return _file_against(first, second, options, progress)


def _require_no_loading_options(options: CheckOptions) -> None:
    for field in fields(SourceOptions):
        value = getattr(options, field.name)
        if field.name != "data" and value not in (field.default, []):
            flag = "--rgb" if field.name == "bgr" and not value else f"--{field.name}"
            raise DeploykitError(
                f"{flag} says how to load a model, and a bundle on its own is checked without one.",
                f"Drop {flag}, or write `deploykit check MODEL BUNDLE`.",
            )


def check_bundle(
    bundle: Bundle, engine: EngineRuntime | None, options: CheckOptions, progress: Progress
) -> CheckResult:
    dataset = open_dataset(options.data) if options.data else None
    images = _images(dataset, bundle.manifest.signature, options, bundle.manifest.calibrated_on)
    at_export = bundle.manifest.result.parity.accuracy
    gate = BundleGate(bundle, options, engine, Recorded(at_export.reference, comparable=False) if at_export else None)
    # The samples tie float.onnx to PyTorch, so it can stand in for PyTorch on other images.
    cases = _cases(Session(gate.float_model, pooled=True), images, progress) if images else None
    if engine is None:
        return _result(str(bundle.folder), gate.judge(gate.stored, cases), options, images)
    layers = engine.engine.layers()
    audit = audit_layers(gate.float_model.graph, bundle.plan(), layers)
    result = _result(str(bundle.folder), gate.judge(gate.stored, cases, audit.checks), options, images, audit.notes)
    return result.model_copy(update={"layers": layers, "unconfirmed": audit.unconfirmed})


def _bundle_against(model: Model, bundle: Bundle, options: CheckOptions, progress: Progress) -> CheckResult:
    signature, name = bundle.manifest.signature, str(bundle.folder)
    loading = _shaped_like(signature, options)
    with open_source(model, loading, progress) as source:
        own = study(source, loading, signature.task)
        subject = _with_the_ends_of(own, signature)
        source, reference = subject.source, subject.source.reference
        images = _images(subject.dataset, signature, options, bundle.manifest.calibrated_on)
        gate = BundleGate(bundle, options, recorded=subject.recorded)
        checks = [
            *_freshness(bundle, source.file),
            *descriptions.no_frozen_branch(source.frozen),
            *_described_alike(name, own.signature, signature, signature.names),
        ]
        samples = [Expected(each.batch, reference(each.batch.feeds)) if each.outputs else each for each in gate.stored]
        cases = (
            chain(made_up(reference, signature, options.seed), _cases(reference, images, progress)) if images else None
        )
        other_sizes = stages.at_other_sizes(gate.float_model, reference, gate.task, options.seed)
        judgement = gate.judge(samples, cases, checks, other_sizes, source.raw)
        title, blocks = f"{name} against {source.file or source.name}", bundle.manifest.result.rewrites.blocks
        return _result(title, judgement, options, images, subject.image_notes, blocks)


def _shaped_like(signature: Signature, options: CheckOptions) -> CheckOptions:
    """Returns the options that load the model at the bundle's own input shape."""
    port = signature.inputs[0]
    size = port.size if signature.takes_images else options.size
    batch, dynamic = port.shape[0] if port.shape else None, bool(port.dynamic_axes)
    if options.size not in (None, size) or options.batch not in (None, batch) or (options.dynamic and not dynamic):
        raise DeploykitError(
            f"The bundle was exported for {'dynamic' if dynamic else 'fixed'} inputs of {list(port.shape)}.",
            "Drop --imgsz, --batch and --dynamic.",
        )
    return replace(options, imgsz=size, batch=batch, dynamic=dynamic)


def _with_the_ends_of(subject: Subject, exported: Signature) -> Subject:
    """A graph that takes frames normalises them itself, so the reference needs the same to be comparable."""
    if exported.within_graph:
        subject = replace(
            subject, signature=subject.signature.model_copy(update={"preprocessing": exported.within_graph})
        )
    return with_ends(subject, raw_input=exported.inputs[0].takes_frames, top_k=exported.top_k)


def _described_alike(subject: str, own: Signature, exported: Signature | None, names: Sequence[str]) -> Iterator[Check]:
    yield from descriptions.same_names(subject, own.names, names)
    if exported:
        yield from descriptions.same_preprocessing(
            subject, own.preprocessing, exported.within_graph or exported.preprocessing
        )


def _freshness(bundle: Bundle, file: Path | None) -> Iterator[Check]:
    """A module in memory has no hash, so its outputs alone decide."""
    if file and bundle.manifest.source_sha256:
        differs = sha256(file) != bundle.manifest.source_sha256
        yield requirement(
            "source",
            str(bundle.folder),
            "it was made from this checkpoint",
            problem=f"it was made from a different {bundle.manifest.result.source}" if differs else "",
            remedy="The bundle comes from another checkpoint. Export it again.",
        )


def _file_against(model: Model, exported: Path, options: CheckOptions, progress: Progress) -> CheckResult:
    graph = foreign.load_foreign(exported)
    options = foreign.shaped_like(graph, options, can_vary=not is_onnx(model) or options.dynamic)
    with open_source(model, options, progress) as source:
        described = metadata.signature_in(graph)
        subject = study(source, options, described.task if described else None)
        signature = foreign.adopt(graph, subject.signature)
        task = task_for(signature, options.conf or DEFAULT_CONF)
        images = _images(subject.dataset, signature, options)

        chooser, found = SampleChooser(task), precision_of(graph)
        policy = Policy.for_bare_file(
            found, options, subject.recorded, has_labels=images is not None and images.labelled
        )
        precision = policy.precision
        candidate = delivered("model", exported.name, graph, _FILE_DIFFERS[precision])
        cases = chain(made_up(source.reference, signature, options.seed), _cases(source.reference, images, progress))
        final = TaskComparison(candidate, task, policy, chooser.watching(cases))

        remedy = _precision_remedy(found, options, has_images=images is not None)
        checks = [
            descriptions.expected_precision(exported.name, found, precision, remedy),
            *descriptions.no_frozen_branch(source.frozen, graph),
            *_described_alike(exported.name, subject.signature, described, recorded_hints(graph.metadata_props).names),
        ]
        # A lower precision hides a small difference, so the model's own trace then stands for any other.
        exact_graph = graph if found is Precision.FP32 else source.raw
        other_sizes = stages.at_other_sizes(exact_graph, source.reference, task, options.seed)
        judgement = Judgement(final, source.raw, example_of(chooser.samples), other_sizes, checks)
        notes = (*subject.input_notes, *subject.image_notes)
        return _result(f"{exported} against {source.file or source.name}", judgement, options, images, notes)


def _precision_remedy(found: Precision, options: CheckOptions, *, has_images: bool) -> str:
    if options.precision:
        return f"Export it in {options.precision.name}, or expect --precision {found}."
    images = " and give --data any images" if found is Precision.INT8 and not has_images else ""
    return f"Give --data labelled images. Or say with --precision {found} that this precision is expected{images}."


def _images(
    dataset: Dataset | None, signature: Signature, options: CheckOptions, calibrated: Sequence[str] = ()
) -> ImageSet | None:
    images = None
    if dataset:
        images = images_to_check(dataset, signature, seed=options.seed, count=options.val_images, calibrated=calibrated)
    require_effect(options, signature.task, has_images=bool(dataset), has_labels=images is not None and images.labelled)
    return images


def _cases(reference: Runner, images: ImageSet | None, progress: Progress) -> Iterator[Expected]:
    return expected(reference, progress.track(images, "Checking parity", len(images)) if images else ())


def _result(
    title: str,
    judgement: Judgement,
    options: CheckOptions,
    images: ImageSet | None,
    notes: Sequence[str] = (),
    blocks: Sequence[Block] = (),
) -> CheckResult:
    unreadable = skipped(sorted(images.unreadable)) if images else []
    result = CheckResult(subject=title, parity=conclude(judgement), notes=(*notes, *unreadable))
    if options.junit:
        _save(options.junit, ci.junit(result))
    if options.markdown:
        _save(options.markdown, ci.markdown(result))
    if options.report:
        _save(options.report, check_page(result, evidence_from(judgement, blocks)).encode())
    return result


def _save(path: Path, content: bytes) -> None:
    """In place, since a CI runner may hand over a pipe, or a file that it holds open."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
