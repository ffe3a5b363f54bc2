"""Chooses where a bundle runs. It is never the CPU in place of a GPU that is there, unless that is asked for."""

from pathlib import Path
from types import ModuleType

from deploykit.bundle import engines
from deploykit.bundle.manifest import Role
from deploykit.bundle.reading import Bundle
from deploykit.core.errors import DeploykitError
from deploykit.core.options import Provider, RunOptions
from deploykit.core.target import Dialect, Runtime
from deploykit.onnxkit.session import Session
from deploykit.onnxkit.simulation import simulate
from deploykit.predictor import Predictor
from deploykit.targets import backend_of, jetson, ort
from deploykit.targets.tensorrt import cuda, library
from deploykit.targets.tensorrt.runtime import EngineRuntime
from deploykit.tasks import task_for

NO_GPU = "There is no NVIDIA GPU here, so ONNX Runtime simulates the engine on the CPU. Its speed is not the device's."


def load(bundle: Bundle, options: RunOptions) -> Predictor:
    manifest = bundle.manifest
    task = task_for(manifest.signature, options.conf or manifest.conf, options.iou)
    stands_in = bundle.target.builds_engine and not (options.engine or options.provider or jetson.has_gpu())
    provider = Provider.CPU if stands_in else options.provider
    return Predictor(task, _runtime(bundle, options, provider), [NO_GPU] if stands_in else [])


def _runtime(bundle: Bundle, options: RunOptions, provider: Provider | None) -> Runtime:
    if provider is Provider.CPU and bundle.target.builds_engine:
        return Session(simulate(bundle.graph(Role.MODEL)), threads=options.threads)
    if provider is Provider.CPU:
        return ort.load(bundle.graph(Role.MODEL), {}, options.threads)
    if provider:
        typed = [Dialect.STRONG] if bundle.target.builds_engine else [bundle.target.dialect]
        return ort.on_gpu(bundle.graph_in(typed), provider)
    if options.engine:
        return open_engine(options.engine)
    if not bundle.target.builds_engine:
        return backend_of(bundle.target).load(bundle.graph(Role.MODEL), bundle.converted(), options.threads)
    if not (path := bundle.folder / engines.ENGINE).exists():
        raise DeploykitError(
            f"{bundle.folder} has no engine yet.", "Run `deploykit build` on it, or choose --provider cpu or cuda."
        )
    return open_engine(path)


def this_device(trt: ModuleType) -> engines.Origin:
    return engines.Origin(tensorrt=library.version(trt), gpu=cuda.gpu_name() if cuda.is_installed() else None)


def open_engine(path: Path) -> EngineRuntime:
    trt = library.load(rtx=False)
    plan, origin = engines.read_engine(path)
    if origin:
        engines.require_origin(path, origin, this_device(trt))
    return EngineRuntime(trt, plan, origin.dla if origin else None)
