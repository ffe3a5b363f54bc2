"""From a bundle to a TensorRT engine. Nothing here imports PyTorch."""

import shutil
from pathlib import Path

import onnx_ir as ir

from deploykit.bundle.folder import replace_file
from deploykit.bundle.manifest import Role
from deploykit.bundle.reading import Bundle
from deploykit.bundle.writing import engine_name
from deploykit.core.errors import DeploykitError
from deploykit.core.options import BuildOptions
from deploykit.core.progress import SILENT, Progress
from deploykit.core.results import BuildResult, Verdict
from deploykit.core.signature import Signature
from deploykit.core.target import Dialect, TargetSpec
from deploykit.onnxkit import files
from deploykit.precision.audit import precision_of
from deploykit.precision.lowering import lower, pins_of
from deploykit.targets import in_other_dialect, jetson, target_named
from deploykit.targets.tensorrt import library
from deploykit.targets.tensorrt.builder import build_engine
from deploykit.targets.tensorrt.request import Request


def can_build_here(target: TargetSpec) -> bool:
    """Whether this is the board that the target names or, for plain TensorRT, a machine with NVIDIA's driver."""
    board = jetson.board_target()
    fits = target.name == board if target.dialect is Dialect.WEAK else bool(board or shutil.which("nvidia-smi"))
    return target.builds_engine and fits and library.is_installed()


def request_for(model: ir.Model, signature: Signature) -> Request:
    return Request(precision_of(model), pins_of(model), signature.inputs, signature.stride)


def build(folder: Path, options: BuildOptions, progress: Progress = SILENT) -> BuildResult:
    bundle = Bundle.open(folder)
    target = target_named(bundle.manifest.result.target)
    if not target.builds_engine:
        raise DeploykitError(
            f"{folder} was exported for {target.name}, which runs model.onnx as it is.",
            "For an engine, export with --target jetpack6 or --target tensorrt.",
        )
    trt = library.load(rtx=options.compute_capability is not None)
    if target.dialect in library.dialects(trt):
        model = bundle.graph(Role.MODEL)
    else:
        model = lower(bundle.graph(Role.FLOAT), bundle.plan(), in_other_dialect(target))
    with progress.stage(f"Building with {library.version(trt)}"):
        request = request_for(model, bundle.manifest.signature)
        engine = build_engine(trt, files.to_bytes(model), request, options.compute_capability)
    path = folder / engine_name(options.compute_capability)
    replace_file(path, engine)
    return BuildResult(engine=path, engine_bytes=len(engine), tensorrt=library.version(trt), verdict=Verdict.BUILT)
