"""Builds an engine from an ONNX graph."""

from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import psutil

from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError, counted, listing
from deploykit.targets.options import EngineOptions
from deploykit.targets.tensorrt.library import product_version
from deploykit.targets.tensorrt.log import Log, listening
from deploykit.targets.tensorrt.monitor import run_interruptibly
from deploykit.targets.tensorrt.request import Request

_GIB = 2**30
# The default workspace is a part of the free memory, within two bounds. All three are set by judgement: a larger
# workspace lets the builder try more tactics, but a Jetson's GPU takes it from the system's own memory.
_WORKSPACE_DIVISOR = 4
_SMALLEST_WORKSPACE = _GIB // 4
_LARGEST_WORKSPACE = 4 * _GIB


class BuiltEngine(NamedTuple):
    content: bytes
    timing_cache: bytes  # It holds the earlier timings, and all that this build measured.
    memory_warning: str  # It is empty unless the builder had to skip tactics for lack of memory.


def build_engine(
    trt: ModuleType,
    onnx_bytes: bytes,
    request: Request,
    options: EngineOptions,
    timing_cache: bytes | None = None,
    report: Callable[[float], None] = lambda _: None,
    write_log: Callable[[str], object] = lambda _: None,
) -> BuiltEngine:
    """Builds a serialized engine, and calls `report` with the fraction of the build that is done.

    `timing_cache` is the one from an earlier build. Empty bytes start a new cache, and None builds without one.
    """
    with listening(trt, write_log) as log:
        return _build(trt, log, onnx_bytes, request, options, timing_cache, report)


def _build(
    trt: ModuleType,
    log: Log,
    onnx_bytes: bytes,
    request: Request,
    options: EngineOptions,
    timing_cache: bytes | None,
    report: Callable[[float], None],
) -> BuiltEngine:
    builder = log.start(trt.Builder)
    network = builder.create_network(_network_flags(trt, request))
    config = builder.create_builder_config()
    parser = trt.OnnxParser(network, log.logger)
    if options.dla is not None:
        _use_dla(trt, builder, config, parser, request, options.dla)
    if not parser.parse(onnx_bytes):
        parser_errors = [str(parser.get_error(index)) for index in range(parser.num_errors)]
        log.errors[:0] = parser_errors  # They go first, since only the first few errors are shown.
        raise log.failure("cannot read the graph", "Export again, with the --target that matches this TensorRT.")

    _set_precisions(trt, network, config, request)
    if request.profile:
        profile = builder.create_optimization_profile()
        for name, shapes in request.profile.items():
            profile.set_shape(name, shapes.min, shapes.opt, shapes.max)
        config.add_optimization_profile(profile)
    if options.compute_capability:
        _set_compute_capability(trt, config, options.compute_capability)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _workspace_bytes(options.workspace))
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Otherwise the inspector shows no precisions.
    cache = None
    if timing_cache is not None:
        # A cache that is damaged, or from another device, is replaced by an empty one.
        cache = _attach_cache(config, timing_cache) or _attach_cache(config, b"")
    log.errors.clear()  # A cache that was refused is no reason for a later failure.

    content = run_interruptibly(trt, config, lambda: builder.build_serialized_network(network, config), report)
    if content is None:
        raise log.failure(
            "failed to build the engine",
            "Close programs that hold memory, change --workspace, or keep the layer named in float with --keep-float.",
        )
    return BuiltEngine(bytes(content), bytes(cache.serialize()) if cache else b"", log.memory_warning)


def _workspace_bytes(gibibytes: float | None) -> int:
    """Returns the limit on the builder's scratch memory. TensorRT's own default is all of the GPU's memory."""
    if gibibytes:
        return int(gibibytes * _GIB)
    share_of_free = int(psutil.virtual_memory().available) // _WORKSPACE_DIVISOR
    return min(max(share_of_free, _SMALLEST_WORKSPACE), _LARGEST_WORKSPACE)


def _attach_cache(config: Any, content: bytes) -> Any:
    """Gives the configuration a timing cache with this content. Returns the cache, or None if TensorRT refuses it."""
    cache = config.create_timing_cache(content)
    if cache is None:
        return None
    is_attached = config.set_timing_cache(cache, False)  # False refuses a cache that was made on another device.
    return cache if is_attached else None


def _use_dla(trt: ModuleType, builder: Any, config: Any, parser: Any, request: Request, core: int) -> None:
    """Puts the engine on a DLA core, and on the GPU for the layers that the DLA lacks."""
    product = product_version(trt)
    if not 0 <= core < builder.num_DLA_cores:
        raise DeploykitError(
            f"--dla {core} names no core: {product} finds {counted(builder.num_DLA_cores, 'DLA core')} here.",
            "Cores count from 0. Orin Nano and Thor have none, and TensorRT 10.8 to 11.3 cannot use them.",
        )
    # Before TensorRT 11, the DLA takes INT8 only from a calibrator, and not from Q/DQ.
    precisions = [Precision.FP16, Precision.INT8] if request.is_strongly_typed else [Precision.FP16]
    if request.precision not in precisions or request.profile:
        raise DeploykitError(
            f"With {product}, the DLA runs only {' or '.join(precisions)} graphs of a fixed shape.",
            "Export with --precision fp16 and without --dynamic, or drop --dla.",
        )
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = core
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    if request.is_strongly_typed and hasattr(trt.OnnxParserFlag, "ADJUST_FOR_DLA"):
        parser.set_flag(trt.OnnxParserFlag.ADJUST_FOR_DLA)


def _set_precisions(trt: ModuleType, network: Any, config: Any, request: Request) -> None:
    for flag in request.precision_flags:
        config.set_flag(getattr(trt.BuilderFlag, flag))
    if request.precision is Precision.FP32 and hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)  # TF32 has only FP16's ten bits of mantissa, and is on by default.
    if request.pins:
        _pin_layers(trt, network, request.pins)
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)


def _network_flags(trt: ModuleType, request: Request) -> int:
    flags = trt.NetworkDefinitionCreationFlag
    if hasattr(flags, "STRONGLY_TYPED"):
        return 1 << int(flags.STRONGLY_TYPED) if request.is_strongly_typed else 0
    if hasattr(flags, "EXPLICIT_BATCH"):  # TensorRT 8's ONNX parser needs this flag.
        return 1 << int(flags.EXPLICIT_BATCH)
    return 0


def _pin_layers(trt: ModuleType, network: Any, pins: Mapping[str, Precision]) -> None:
    layers = {layer.name: layer for layer in map(network.get_layer, range(network.num_layers))}
    makers = {layer.get_output(0).name: layer for layer in layers.values() if layer.num_outputs}
    for name, precision in pins.items():
        layer = layers.get(name)
        if layer is None:  # The parser gives some nodes no layer, such as a Cast to the same type.
            continue
        if precision is Precision.FP32:
            for own in (layer, *layers_of_constants(trt, layer, makers)):
                _keep_in_fp32(trt, own)
        else:
            layer.precision = trt.float16


def layers_of_constants(trt: ModuleType, layer: Any, makers: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the layers that hold a layer's float constants, and those that the parser adds to broadcast them.

    Unless they are pinned too, the builder may store a constant in FP16: NVIDIA/TensorRT#3224.
    """
    for tensor in map(layer.get_input, range(layer.num_inputs)):
        if tensor is None or tensor.dtype != trt.float32:
            continue
        chain = [makers.get(tensor.name)]
        while chain[-1] is not None and chain[-1].type == trt.LayerType.SHUFFLE:
            chain.append(makers.get(chain[-1].get_input(0).name))
        if chain[-1] is not None and chain[-1].type == trt.LayerType.CONSTANT:
            yield from chain


def _keep_in_fp32(trt: ModuleType, layer: Any) -> None:
    """Pins a layer's arithmetic and its float outputs, which the builder could otherwise still store in FP16."""
    layer.precision = trt.float32
    for index in range(layer.num_outputs):
        if layer.get_output(index).dtype == trt.float32:
            layer.set_output_type(index, trt.float32)


def _set_compute_capability(trt: ModuleType, config: Any, compute_capability: str) -> None:
    """Makes TensorRT-RTX build for a GPU that need not be present."""
    known = {}
    for name, member in trt.ComputeCapability.__members__.items():
        if name.startswith("SM"):
            digits = name.removeprefix("SM")  # SM86 is 8.6, and SM120 is 12.0.
            known[f"{digits[:-1]}.{digits[-1]}"] = member
    config.num_compute_capabilities = 1
    # The call raises nothing when it fails, and only returns False.
    is_set = compute_capability in known and config.set_compute_capability(known[compute_capability], 0)
    if not is_set:
        raise DeploykitError(
            f"{product_version(trt)} cannot build for compute capability {compute_capability}.",
            f"Choose one of {listing(known)}. A Jetson's engine is built on the board, without this option.",
        )
