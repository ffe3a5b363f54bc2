"""Builds a bundle's engine, verifies it, and puts it in its place. Nothing here imports PyTorch."""

from contextlib import closing
from pathlib import Path

from deploykit.bundle.checking import judge_alone, manifest_check
from deploykit.bundle.reading import Bundle
from deploykit.core.atomic import new_log_file
from deploykit.core.checks import requirement
from deploykit.core.errors import DeploykitError
from deploykit.core.logs import logged_stage
from deploykit.core.options import ImageCount
from deploykit.core.progress import Progress
from deploykit.data.dataset import Dataset
from deploykit.gate.options import ParityOptions
from deploykit.gate.own_metric import OwnMetric
from deploykit.gate.verdict import conclude, verdict_without_a_run
from deploykit.onnxkit.audit import int8_fusion
from deploykit.results import BuildResult
from deploykit.targets import runtimes
from deploykit.targets.device import BUILD_LOG, BuildJob, CannotRunError, DeviceTarget
from deploykit.targets.engines import (
    EngineOrigin,
    SerializedEngine,
    marked,
    write_engine,
)
from deploykit.targets.options import EngineOptions
from deploykit.targets.results import EngineAudit


def build_bundle(
    bundle: Bundle,
    options: EngineOptions,
    progress: Progress,
    dataset: Dataset | None = None,
    val_images: ImageCount | None = None,
    metric: OwnMetric | None = None,
) -> BuildResult:
    """Builds and verifies the engine. It is always run on the samples, and scored by any dataset or metric."""
    target = runtimes.device_target(bundle.target, bundle.folder)
    signature = bundle.manifest.signature
    # A build takes minutes, so whatever can be refused is refused first.
    _require_whole(bundle)
    target.require_buildable(signature, options, must_run=bool(dataset or metric))

    with logged_stage("build"):
        origin = target.origin_here(options)
        model = target.model_in(target.builder_dialects(options), bundle)
        notes: list[str] = []
        with new_log_file(bundle.folder / BUILD_LOG) as log:
            job = BuildJob(model, signature.inputs, signature.stride, options, progress, log.write, notes.append)
            content = target.build(job)
    result = BuildResult(
        engine=bundle.folder / target.file_to_build(options),
        engine_bytes=len(content),
        tensorrt=origin.builder,
        device=target.describe_device(origin),
        verdict=verdict_without_a_run(checks=()),
        log=bundle.folder / BUILD_LOG,
        fusion=int8_fusion(model.graph),
    )
    is_accepted = True
    if options.is_for_this_device:
        with logged_stage("gate"):
            engine = SerializedEngine(content, origin)
            gate_options = ParityOptions(val_images=val_images, metric=metric.function if metric else None)
            result = _verified(result, bundle, target, engine, dataset, gate_options, metric, progress)
        result = _in_its_place(result, target, origin)
        is_accepted = result.engine.name == target.engine_file

    result = result.model_copy(update={"notes": (*notes, *result.notes)})
    origin = origin.model_copy(update={"verified": result.passed and result.parity is not None})
    write_engine(result.engine, content, origin)
    if is_accepted:
        target.write_other_forms(bundle.folder, content, origin, signature, options)
    return result


def _require_whole(bundle: Bundle) -> None:
    bundle.verify()
    check = manifest_check(bundle, bundle.exported_model())
    if not check.passed:
        raise DeploykitError(f"{bundle.folder / check.subject} is outdated: {check.problem}.", check.remedy)


def _verified(
    built: BuildResult,
    bundle: Bundle,
    target: DeviceTarget,
    engine: SerializedEngine,
    dataset: Dataset | None,
    options: ParityOptions,
    metric: OwnMetric | None,
    progress: Progress,
) -> BuildResult:
    """Adds the audit of the engine's layers to the result, and the gate's verdict if the engine runs."""
    audit = target.audit_engine(bundle, engine)
    built = built.model_copy(
        update={"layers": audit.layers, "unconfirmed": audit.unconfirmed, "fusion": audit.fusion or built.fusion}
    )
    try:
        runtime = target.load(engine)
    except DeploykitError as error:
        return _not_run(built, audit, error)
    with closing(runtime):
        judgement, notes = judge_alone(bundle, dataset, options, metric, progress, runtime, audit.checks)
        parity = conclude(judgement)
    return built.model_copy(update={"verdict": parity.verdict, "parity": parity, "notes": (*audit.notes, *notes)})


def _not_run(built: BuildResult, audit: EngineAudit, error: DeploykitError) -> BuildResult:
    """An engine that does not start has failed, unless it is only deploykit that cannot run it."""
    checks, notes = audit.checks, audit.notes
    if isinstance(error, CannotRunError):
        notes = (f"The engine was not run. {error.cause} {error.remedy}", *notes)
    else:
        checks += (requirement("engine.starts", "the engine", "it starts", problem=error.cause, remedy=error.remedy),)
    return built.model_copy(update={"verdict": verdict_without_a_run(checks), "checks": checks, "notes": notes})


def _in_its_place(result: BuildResult, target: DeviceTarget, here: EngineOrigin) -> BuildResult:
    """An engine that failed goes beside the earlier one. So does one that was not run, if the earlier one was."""
    if not result.passed:
        return result.model_copy(update={"engine": result.engine.with_name(marked(target.engine_file, "failed"))})
    if result.parity is None and _may_be_verified(target, result.engine, here):
        note = f"{result.engine} is kept, since the new engine has not been verified. Remove it to have it replaced."
        beside = result.engine.with_name(marked(target.engine_file, "unverified"))
        return result.model_copy(update={"engine": beside, "notes": (*result.notes, note)})
    return result


def _may_be_verified(target: DeviceTarget, path: Path, here: EngineOrigin) -> bool:
    """Returns whether an engine lies at `path` that may have passed the gate, and that this builder can still load."""
    try:
        origin = target.read_engine(path).origin
    except DeploykitError:
        return False
    return origin is None or (origin.verified is not False and origin.builder == here.builder)
