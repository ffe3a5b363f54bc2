"""From a bundle to a verified TensorRT engine. Nothing here imports PyTorch."""

import re
from contextlib import closing, suppress
from pathlib import Path
from types import ModuleType

import onnx_ir as ir

from deploykit.bundle import engines, metadata
from deploykit.bundle.folder import replace_file
from deploykit.bundle.reading import Bundle
from deploykit.core.errors import DeploykitError
from deploykit.core.options import BuildOptions, CheckOptions
from deploykit.core.progress import SILENT, Progress
from deploykit.core.results import BuildResult, Verdict
from deploykit.core.signature import Signature
from deploykit.core.target import Dialect, TargetSpec
from deploykit.data.finding import open_dataset
from deploykit.onnxkit import files
from deploykit.pipeline.check import check_engine
from deploykit.pipeline.engine_audit import audit_layers
from deploykit.precision.audit import precision_of
from deploykit.precision.lowering import pins_of
from deploykit.predictor.loading import this_device
from deploykit.targets import jetson
from deploykit.targets.cache import cache_folder
from deploykit.targets.tensorrt import cuda, library
from deploykit.targets.tensorrt.builder import build_engine
from deploykit.targets.tensorrt.engine import Engine
from deploykit.targets.tensorrt.request import Request
from deploykit.targets.tensorrt.runtime import EngineRuntime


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
    engines.write_engine(result.engine, plan, origin)
    if options.ultralytics and result.passed:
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
    """An engine that fails goes beside the earlier one, and not in its place."""
    try:
        runtime = EngineRuntime(trt, plan, options.dla)
    except DeploykitError as error:  # Another program may well run it, so the minutes of the build are not thrown away.
        with closing(Engine(trt, plan, options.dla)) as engine:
            layers = engine.layers()
        checks, notes = audit_layers(bundle, layers)
        verdict = Verdict.BUILT if all(check.passed for check in checks) else Verdict.FAILED
        notes.append(f"The engine was not run. {error.cause} {error.remedy}")
        found: dict[str, object] = {"layers": layers, "checks": tuple(checks), "notes": tuple(notes)}
    else:
        with closing(runtime):
            checked = check_engine(bundle, runtime, CheckOptions(data=options.data), progress)
        verdict = checked.parity.verdict
        found = {"layers": checked.layers, "parity": checked.parity, "notes": checked.notes}
    path = built.engine.with_name(engines.FAILED_ENGINE) if verdict is Verdict.FAILED else built.engine
    return built.model_copy(update={"engine": path, "verdict": verdict, **found})
