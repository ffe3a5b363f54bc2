"""The parity gate: a bundle against its own samples, or any export against the model that it came from."""

from collections.abc import Iterable, Sequence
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
from deploykit.core.results import Block, Check, CheckResult
from deploykit.core.signature import Signature
from deploykit.data.batches import Batch, probes
from deploykit.data.dataset import Dataset
from deploykit.data.finding import open_dataset
from deploykit.onnxkit.session import Session
from deploykit.parity.comparison import Expected
from deploykit.pipeline import foreign
from deploykit.pipeline.evidence import evidence_from
from deploykit.pipeline.gate import Gate, delivered, exact, expected
from deploykit.pipeline.images import choose_images
from deploykit.pipeline.subject import study
from deploykit.report import ci
from deploykit.report.page import check_page
from deploykit.sources import open_source
from deploykit.sources.formats import is_checkpoint
from deploykit.tasks import task_for

_RUNTIME_DIFFERS = "The bundle was made from another model, or this ONNX Runtime gives other results."
_SAMPLE_SLACK = 1.5  # A dozen samples stray from the many images that the export passed on.


def check(first: Path, second: Path | None, options: CheckOptions, progress: Progress = SILENT) -> CheckResult:
    if second is None:
        if first.is_file():
            raise DeploykitError(
                f"{first} is a file, and only a bundle can be checked on its own.",
                "Write `deploykit check MODEL EXPORTED`.",
            )
        return _bundle_alone(Bundle.open(first), options, progress)
    if second.is_dir():
        return _bundle_against(first, Bundle.open(second), options, progress)
    return _file_against(first, second, options, progress)


def _bundle_alone(bundle: Bundle, options: CheckOptions, progress: Progress) -> CheckResult:
    gate = _gate_for(bundle, options)
    if options.data is None:
        gate.final.comparison.slack = _SAMPLE_SLACK
        return _judge(str(bundle.folder), gate, bundle.samples(), options)
    # The samples tie float.onnx to PyTorch, so it can stand in for PyTorch on other images.
    images = _images(open_dataset(options.data), bundle.manifest.signature, options, progress)
    probed = (sample for sample in bundle.samples() if not sample.batch.images)
    stand_in = exact("float.onnx, on the samples", gate.original, gate.final.comparison.task, _RUNTIME_DIFFERS)
    gate.earlier = ()
    cases = chain(probed, expected(Session(gate.original, pooled=True), images))
    return _judge(str(bundle.folder), gate, cases, options, stand_in.comparison.over(bundle.samples()).checks())


def _bundle_against(model: Path, bundle: Bundle, options: CheckOptions, progress: Progress) -> CheckResult:
    signature, gate = bundle.manifest.signature, _gate_for(bundle, options)
    if (port := signature.inputs[0]).is_image:
        options = replace(options, imgsz=(port.shape[2], port.shape[3]), batch=port.shape[0])
    with open_source(model, replace(options, dynamic=bool(port.dynamic_axes)), progress) as source:
        subject = study(source, model, options, options.data)
        fresh = Check(
            subject=str(bundle.folder),
            name=f"the number of files that differ from the {bundle.manifest.result.source} that it was made from",
            value=sha256(model) != bundle.manifest.source_sha256,
            limit=0,
            remedy="The bundle comes from another checkpoint. Export it again.",
        )
        gate.original, gate.recorded_score = source.raw, subject.recorded_score
        batches: Iterable[Batch] = (sample.batch for sample in bundle.samples())
        if subject.dataset:
            batches = chain(probes(signature, options.seed), _images(subject.dataset, signature, options, progress))
        else:
            gate.final.comparison.slack = _SAMPLE_SLACK
        cases, blocks = expected(source.reference, batches), bundle.manifest.result.rewrites.blocks
        return _judge(f"{bundle.folder} against {model}", gate, cases, options, [fresh], subject.image_notes, blocks)


def _file_against(model: Path, exported: Path, options: CheckOptions, progress: Progress) -> CheckResult:
    graph = foreign.load_foreign(exported)
    options = foreign.shaped_like(graph, options, can_vary=is_checkpoint(model) or options.dynamic)
    with open_source(model, options, progress) as source:
        subject = study(source, model, options, options.data)
        signature = foreign.adopt(graph, subject.signature)
        task = task_for(signature, options.conf or DEFAULT_CONF)
        gate = Gate(
            delivered(exported.name, graph, task, options.limits), (), source.raw, recorded_score=subject.recorded_score
        )
        images = _images(subject.dataset, signature, options, progress) if subject.dataset else ()
        cases = expected(source.reference, chain(probes(signature, options.seed), images))
        return _judge(
            f"{exported} against {model}", gate, cases, options, notes=(*subject.input_notes, *subject.image_notes)
        )


def _gate_for(bundle: Bundle, options: CheckOptions) -> Gate:
    bundle.verify()
    manifest, float_model = bundle.manifest, bundle.graph(Role.FLOAT)
    task = task_for(manifest.signature, options.conf or manifest.conf)
    limits = replace(options.limits, max_drop=manifest.max_drop if options.max_drop is None else options.max_drop)
    final = delivered(MODEL, bundle.graph(Role.MODEL), task, limits)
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
