"""The parity gate: a bundle against its own samples, or any export against the model that it came from."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

from deploykit.bundle.folder import writing
from deploykit.bundle.manifest import Role, sha256
from deploykit.bundle.reading import Bundle
from deploykit.bundle.writing import MODEL
from deploykit.core.errors import DeploykitError
from deploykit.core.options import DEFAULT_CONF, CheckOptions
from deploykit.core.progress import SILENT, Progress
from deploykit.core.results import Block, Check, CheckResult, Verdict
from deploykit.core.signature import Signature
from deploykit.core.target import Runtime
from deploykit.data.batches import Batch, probes
from deploykit.data.dataset import Dataset
from deploykit.data.finding import open_dataset
from deploykit.onnxkit.session import Session
from deploykit.parity.comparison import Expected
from deploykit.pipeline import foreign
from deploykit.pipeline.ends import with_ends
from deploykit.pipeline.engine_audit import audit_layers
from deploykit.pipeline.evidence import evidence_from
from deploykit.pipeline.gate import Gate, delivered, exact, expected, on_target
from deploykit.pipeline.images import choose_images
from deploykit.pipeline.subject import study
from deploykit.predictor.loading import open_engine
from deploykit.report import ci
from deploykit.report.page import check_page
from deploykit.sources import Model, is_onnx, name_of_model, open_source
from deploykit.targets.tensorrt.runtime import EngineRuntime
from deploykit.tasks import task_for

_RUNTIME_DIFFERS = "The bundle was made from another model, or this ONNX Runtime gives other results."
_SAMPLE_SLACK = 1.5  # A dozen samples stray from the many images that the export passed on.


def check(first: Model, second: Path | None, options: CheckOptions, progress: Progress = SILENT) -> CheckResult:
    if second is None:
        if not isinstance(first, Path) or first.is_file():
            raise DeploykitError(
                f"{name_of_model(first)} is a model, and only a bundle can be checked on its own.",
                "Write `deploykit check MODEL EXPORTED`.",
            )
        bundle = Bundle.open(first)
        if options.engine is None:
            return _bundle_alone(bundle, _gate_for(bundle, options), options, progress)
        with closing(open_engine(options.engine)) as runtime:
            return check_engine(bundle, runtime, options, progress)
    if options.engine:
        raise DeploykitError("An engine is checked against its bundle alone.", "Write `check BUNDLE --engine FILE`.")
    if second.is_dir():
        return _bundle_against(first, Bundle.open(second), options, progress)
    return _file_against(first, second, options, progress)


def check_engine(bundle: Bundle, runtime: EngineRuntime, options: CheckOptions, progress: Progress) -> CheckResult:
    layers = runtime.engine.layers()
    checks, notes = audit_layers(bundle, layers)
    gate = _gate_for(bundle, options, runtime)
    gate.final.comparison.subject = "the engine"
    gate.final.comparison.remedy = "If `deploykit check BUNDLE` passes, TensorRT is at fault: try a higher --precision."
    gate.earlier = ()
    result = _bundle_alone(bundle, gate, options, progress, checks)
    return result.model_copy(update={"layers": layers, "notes": tuple(notes)})


def _bundle_alone(
    bundle: Bundle, gate: Gate, options: CheckOptions, progress: Progress, checks: Sequence[Check] = ()
) -> CheckResult:
    if options.data is None:
        gate.final.comparison.slack = _SAMPLE_SLACK
        return _judge(str(bundle.folder), gate, _within_reach(bundle, gate), options, checks)
    # The samples tie float.onnx to PyTorch, so it can stand in for PyTorch on other images.
    images = _images(open_dataset(options.data), bundle.manifest.signature, options, progress)
    probed = (sample for sample in _within_reach(bundle, gate) if not sample.batch.images)
    stand_in = exact("float.onnx, on the samples", gate.original, gate.final.comparison.task, _RUNTIME_DIFFERS)
    gate.earlier = ()
    cases = chain(probed, expected(Session(gate.original, pooled=True), images))
    checks = [*checks, *stand_in.comparison.over(bundle.samples()).checks()]
    return _judge(str(bundle.folder), gate, cases, options, checks)


def _within_reach(bundle: Bundle, gate: Gate) -> Iterable[Expected]:
    """The samples. For a dynamic engine, a probe's batch is cut to the exported one, where its profile ends."""
    port = bundle.manifest.signature.inputs[0]
    for sample in bundle.samples():
        if gate.final.verdict is Verdict.ON_DEVICE and 0 in port.dynamic_axes and not sample.batch.images:
            feeds, outputs = (
                {name: values[: port.shape[0]] for name, values in each.items()}
                for each in (sample.batch.feeds, sample.outputs)
            )
            sample = Expected(Batch(feeds), outputs)
        yield sample


def _bundle_against(model: Model, bundle: Bundle, options: CheckOptions, progress: Progress) -> CheckResult:
    signature, gate = bundle.manifest.signature, _gate_for(bundle, options)
    port = signature.inputs[0]
    if signature.takes_images:
        options = replace(options, imgsz=port.size)
    options = replace(options, batch=port.shape[0] if port.shape else None)
    with open_source(model, replace(options, dynamic=bool(port.dynamic_axes)), progress) as source:
        subject = study(source, _prepared_as(bundle, options))
        subject = with_ends(subject, raw_input=port.takes_frames, top_k=signature.top_k)
        source = subject.source
        gate.original, gate.recorded_score = source.raw, subject.recorded_score
        batches: Iterable[Batch] = (sample.batch for sample in bundle.samples())
        if subject.dataset:
            batches = chain(probes(signature, options.seed), _images(subject.dataset, signature, options, progress))
        else:
            gate.final.comparison.slack = _SAMPLE_SLACK
        cases, blocks = expected(source.reference, batches), bundle.manifest.result.rewrites.blocks
        return _judge(
            f"{bundle.folder} against {source.file or source.name}",
            gate,
            cases,
            options,
            _freshness(bundle, source.file),
            subject.image_notes,
            blocks,
        )


def _freshness(bundle: Bundle, file: Path | None) -> list[Check]:
    """A module in memory has no hash, so its outputs alone decide."""
    if file is None or not bundle.manifest.source_sha256:
        return []
    name = f"the number of files that differ from the {bundle.manifest.result.source} that it was made from"
    differs = sha256(file) != bundle.manifest.source_sha256
    remedy = "The bundle comes from another checkpoint. Export it again."
    return [Check(subject=str(bundle.folder), name=name, value=differs, limit=0, remedy=remedy)]


def _prepared_as(bundle: Bundle, options: CheckOptions) -> CheckOptions:
    """A graph that takes frames holds the preprocessing that it was exported with, so the model needs the same."""
    how = bundle.manifest.signature.within_graph
    return replace(options, mean=how.mean, std=how.std, bgr=how.bgr) if how else options


def _file_against(model: Model, exported: Path, options: CheckOptions, progress: Progress) -> CheckResult:
    graph = foreign.load_foreign(exported)
    options = foreign.shaped_like(graph, options, can_vary=not is_onnx(model) or options.dynamic)
    with open_source(model, options, progress) as source:
        subject = study(source, options)
        signature = foreign.adopt(graph, subject.signature)
        task = task_for(signature, options.conf or DEFAULT_CONF)
        gate = Gate(
            delivered(exported.name, graph, task, options.limits), (), source.raw, recorded_score=subject.recorded_score
        )
        images = _images(subject.dataset, signature, options, progress) if subject.dataset else ()
        cases = expected(source.reference, chain(probes(signature, options.seed), images))
        return _judge(
            f"{exported} against {source.file or source.name}",
            gate,
            cases,
            options,
            notes=(*subject.input_notes, *subject.image_notes),
        )


def _gate_for(bundle: Bundle, options: CheckOptions, runtime: Runtime | None = None) -> Gate:
    bundle.verify()
    manifest, float_model = bundle.manifest, bundle.graph(Role.FLOAT)
    task = task_for(manifest.signature, options.conf or manifest.conf)
    limits = replace(options.limits, max_drop=manifest.max_drop if options.max_drop is None else options.max_drop)
    model = bundle.graph(Role.MODEL)
    final = delivered(MODEL, model, task, limits, runtime or on_target(bundle.target, model, bundle.converted()))
    return Gate(
        final, [exact("float.onnx", float_model, task, _RUNTIME_DIFFERS)], float_model, (float_model, bundle.plan())
    )


def _images(dataset: Dataset, signature: Signature, options: CheckOptions, progress: Progress) -> Iterable[Batch]:
    images = choose_images(dataset, None, signature, seed=options.seed, int8=False)
    assert images is not None
    return progress.track(images.judge, "Checking parity", len(images.judge))


def _judge(
    title: str,
    gate: Gate,
    cases: Iterable[Expected],
    options: CheckOptions,
    other_checks: Sequence[Check] = (),
    notes: Sequence[str] = (),
    blocks: Sequence[Block] = (),
) -> CheckResult:
    result = CheckResult(subject=title, parity=gate.run(cases, other_checks), notes=tuple(notes))
    if options.junit:
        _save(options.junit, ci.junit(result))
    if options.markdown:
        _save(options.markdown, ci.markdown(result))
    if options.report:
        _save(options.report, check_page(result, evidence_from(gate, blocks)).encode())
    return result


def _save(path: Path, content: bytes) -> None:
    """In place, since a CI runner may hand over a pipe, or a file that it holds open."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
