"""From a bundle to a verified TensorRT engine. Nothing here imports PyTorch."""

import re
from contextlib import closing, suppress
from pathlib import Path
from types import ModuleType

import onnx_ir as ir

from deploykit.bundle import engines, metadata
from deploykit.bundle.folder import replace_file
from deploykit.bundle.manifest import Role
from deploykit.bundle.reading import Bundle
from deploykit.core.errors import DeploykitError
from deploykit.core.options import BuildOptions, CheckOptions
from deploykit.core.progress import SILENT, Progress
from deploykit.core.results import BuildResult, Verdict
from deploykit.core.signature import Signature
from deploykit.core.target import Dialect, TargetSpec
from deploykit.data.finding import open_dataset
from deploykit.gate.checks import requirement
from deploykit.gate.engine_layers import audit_layers
from deploykit.onnxkit import files
from deploykit.onnxkit.simulation import pins_of, precision_of
from deploykit.pipeline.bundle_gate import manifest_check
from deploykit.pipeline.check import check_bundle
from deploykit.predictor.loading import this_device
from deploykit.targets import jetson
from deploykit.targets.cache import cache_folder
from deploykit.targets.tensorrt import cuda, library
from deploykit.targets.tensorrt.builder import build_engine
from deploykit.targets.tensorrt.engine import Engine
from deploykit.targets.tensorrt.request import Request
from deploykit.targets.tensorrt.runtime import EngineRuntime, UnsizedOutputError


def can_build_here(target: TargetSpec) -> bool:
    """Whether this is the board that the target names or, for plain TensorRT, a machine with an NVIDIA GPU."""
    if not target.builds_engine or not library.is_installed():
        return False
    return target.name == jetson.board_target() if target.dialect is Dialect.WEAK else jetson.has_gpu()


def request_for(model: ir.Model, signature: Signature) -> Request:
    return Request(precision_of(model), pins_of(model), signature.inputs, signature.stride)


def plan_for_this_device(
    trt: ModuleType, model: ir.Model, request: Request, options: BuildOptions, progress: Progress = SILENT
) -> bytes:
    """Timings are shared by every build on one GPU with one TensorRT."""
    here = this_device(trt)
    cache = cache_folder() / (re.sub(r"\W+", "-", f"{here.tensorrt} {here.gpu or jetson.board()}") + ".timings")
    with progress.fractions(f"Building with {here.tensorrt}") as report:
        timings = cache.read_bytes() if cache.is_file() else b""
        built = build_engine(trt, files.to_bytes(model), request, options, timings, report)
    with suppress(DeploykitError):  # With no home to write to, the next build is only slower.
        replace_file(cache, built.timings)
    return built.plan


def build(folder: Path, options: BuildOptions, progress: Progress = SILENT) -> BuildResult:
    bundle = Bundle.open(folder)
    _require_buildable(bundle, options)
    trt = library.load(rtx=options.compute_capability is not None)
    model = bundle.graph_in(library.dialects(trt))
    request = request_for(model, bundle.manifest.signature)
    if capability := options.compute_capability:
        with progress.fractions(f"Building with {library.version(trt)}") as report:
            plan = build_engine(trt, files.to_bytes(model), request, options, report=report).plan
        origin = engines.Origin(tensorrt=library.version(trt), gpu=f"compute capability {capability}")
        result = _unverified(folder / engines.rtx_engine(capability), plan, origin)
    else:
        plan = plan_for_this_device(trt, model, request, options, progress)
        origin = this_device(trt).model_copy(update={"dla": options.dla})
        result = _verified(bundle, trt, plan, _unverified(folder / engines.ENGINE, plan, origin), options, progress)
        result = _in_its_place(result, origin)
    origin = origin.model_copy(update={"verified": result.passed and result.parity is not None})
    engines.write_engine(result.engine, plan, origin)
    if options.ultralytics and result.engine.name not in (engines.FAILED_ENGINE, engines.UNVERIFIED_ENGINE):
        header = metadata.for_ultralytics(bundle.manifest.signature) | (
            {} if options.dla is None else {"dla": options.dla}
        )
        engines.write_engine(folder / engines.ULTRALYTICS_ENGINE, plan, origin, header)
    return result


def _require_buildable(bundle: Bundle, options: BuildOptions) -> None:
    """A build takes minutes, so whatever can be refused is refused first."""
    if not bundle.target.builds_engine:
        raise DeploykitError(
            f"{bundle.folder} was exported for {bundle.target.name}, which needs no engine.",
            "For an engine, export with --target jetpack6 or --target tensorrt.",
        )
    bundle.verify()
    if not (described := manifest_check(bundle, bundle.graph(Role.MODEL))).passed:
        raise DeploykitError(f"{bundle.folder / described.subject} is outdated: {described.problem}.", described.remedy)
    signature = bundle.manifest.signature
    if options.ultralytics and not metadata.suits_ultralytics(signature):
        raise DeploykitError(
            "Ultralytics runs only its own tasks, and not with --raw-input or --top-k.", "Drop --ultralytics."
        )
    if options.data:
        open_dataset(options.data)
        cuda.Stream()  # A score needs the engine to run.


def _unverified(path: Path, plan: bytes, origin: engines.Origin) -> BuildResult:
    device = ", ".join(filter(None, (jetson.board(), origin.gpu)))
    return BuildResult(
        engine=path, engine_bytes=len(plan), tensorrt=origin.tensorrt, device=device, verdict=Verdict.BUILT
    )


def _verified(
    bundle: Bundle, trt: ModuleType, plan: bytes, built: BuildResult, options: BuildOptions, progress: Progress
) -> BuildResult:
    try:
        runtime = EngineRuntime(trt, plan, options.dla)
    except DeploykitError as error:
        return _not_run(bundle, Engine(trt, plan, options.dla), built, error)
    with closing(runtime):
        checked = check_bundle(
            bundle, runtime, CheckOptions(data=options.data, val_images=options.val_images), progress
        )
    found = {name: getattr(checked, name) for name in ("layers", "unconfirmed", "parity", "notes")}
    return built.model_copy(update={"verdict": checked.parity.verdict, **found})


def _not_run(bundle: Bundle, engine: Engine, built: BuildResult, error: DeploykitError) -> BuildResult:
    """Audits the layers all the same. The engine has failed, unless it is only deploykit that cannot run it."""
    with closing(engine):
        layers = engine.layers()
    audit = audit_layers(bundle.graph(Role.FLOAT).graph, bundle.plan(), layers)
    checks, notes = list(audit.checks), list(audit.notes)
    if cuda.is_installed() and not isinstance(error, UnsizedOutputError):
        checks.append(requirement("engine.starts", "the engine", "it starts", problem=error.cause, remedy=error.remedy))
    else:
        notes.insert(0, f"The engine was not run. {error.cause} {error.remedy}")
    verdict = Verdict.BUILT if all(check.passed for check in checks) else Verdict.FAILED
    found = {"layers": layers, "checks": tuple(checks), "unconfirmed": audit.unconfirmed, "notes": tuple(notes)}
    return built.model_copy(update={"verdict": verdict, **found})


def _in_its_place(result: BuildResult, here: engines.Origin) -> BuildResult:
    """An engine that failed goes beside the earlier one. So does one that was not run, if the earlier one was."""
    if not result.passed:
        return result.model_copy(update={"engine": result.engine.with_name(engines.FAILED_ENGINE)})
    if result.parity is None and engines.may_be_verified(result.engine, here):
        note = f"{result.engine} is kept, since the new engine has not been verified. Remove it to have it replaced."
        return result.model_copy(
            update={"engine": result.engine.with_name(engines.UNVERIFIED_ENGINE), "notes": (*result.notes, note)}
        )
    return result
