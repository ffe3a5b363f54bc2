"""Builds an engine from an ONNX graph."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from deploykit.core.errors import DeploykitError, listing
from deploykit.core.options import Precision
from deploykit.targets.tensorrt.library import version
from deploykit.targets.tensorrt.request import Request


def build_engine(trt: ModuleType, onnx: bytes, request: Request, compute_capability: str | None = None) -> bytes:
    """With `compute_capability`, TensorRT-RTX builds for that GPU, and needs none to be present."""
    errors: list[str] = []
    logger = _collecting_logger(trt, errors)

    def failure(what: str, remedy: str) -> DeploykitError:
        return DeploykitError(f"{version(trt)} {what}: {' '.join(errors[:3]) or 'it gave no reason.'}", remedy)

    try:
        builder = trt.Builder(logger)
    except (TypeError, RuntimeError) as error:  # The binding reports a null builder as a TypeError.
        raise failure("cannot start", "Check the GPU and its driver. In a container, add --runtime nvidia.") from error
    network, config = builder.create_network(_network_flags(trt, request)), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(onnx):
        errors[:0] = [str(parser.get_error(index)) for index in range(parser.num_errors)]
        raise failure("cannot read the graph", "Export again, with the --target that matches this TensorRT.")
    for flag in request.flags:
        config.set_flag(getattr(trt.BuilderFlag, flag))
    if request.precision is Precision.FP32 and hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)  # It has the ten bits of FP16, and is on unless cleared.
    if request.pins:
        _pin(trt, network, request.pins)
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    if request.profile:
        profile = builder.create_optimization_profile()
        for name, shapes in request.profile.items():
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)
    if compute_capability:
        _aim_at(trt, config, compute_capability)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise failure(
            "failed to build the engine",
            "Close programs that hold memory, or keep the layer named in float with --keep-float.",
        )
    return bytes(plan)


def _collecting_logger(trt: ModuleType, errors: list[str]) -> Any:
    class Logger(trt.ILogger):  # type: ignore[name-defined, misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                errors.append(message)

    return Logger()


def _network_flags(trt: ModuleType, request: Request) -> int:
    flags = trt.NetworkDefinitionCreationFlag
    if not hasattr(flags, "STRONGLY_TYPED"):
        return 1 << int(flags.EXPLICIT_BATCH) if hasattr(flags, "EXPLICIT_BATCH") else 0
    return 1 << int(flags.STRONGLY_TYPED) if request.pins is None else 0


def _pin(trt: ModuleType, network: Any, pins: Mapping[str, Precision]) -> None:
    layers = {layer.name: layer for layer in map(network.get_layer, range(network.num_layers))}
    for name, precision in pins.items():
        if (
            layer := layers.get(name)
        ) is None:  # The parser gives some nodes no layer, such as a Cast to the same type.
            continue
        layer.precision = trt.float32 if precision is Precision.FP32 else trt.float16
        for index in range(layer.num_outputs if precision is Precision.FP32 else 0):
            if layer.get_output(index).dtype == trt.float32:
                layer.set_output_type(index, trt.float32)


def _aim_at(trt: ModuleType, config: Any, compute_capability: str) -> None:
    known = {
        f"{name[2:-1]}.{name[-1]}": each
        for name, each in trt.ComputeCapability.__members__.items()
        if name.startswith("SM")
    }
    config.num_compute_capabilities = 1
    # Only the result of the call tells of a failure.
    if compute_capability not in known or not config.set_compute_capability(known[compute_capability], 0):
        raise DeploykitError(
            f"{version(trt)} cannot build for compute capability {compute_capability}.",
            f"Choose one of {listing(known)}. A Jetson's engine is built on the board, without this option.",
        )
