"""The places that a model can run, as data. Their back ends are imported only when used."""

import importlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import cast

import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.options import Precision
from deploykit.core.parallel import POOLED_THREADS
from deploykit.core.target import Backend, Dialect, Int8Kernels, Runtime, TargetSpec
from deploykit.targets.costs import Roofline
from deploykit.targets.jetson import board_target
from deploykit.targets.tensorrt import operators

# An Orin Nano in FP16, derated from its data sheet. No board has been timed against these constants.
_ORIN = Roofline(
    launch=5,
    dense_rate=2e6,
    grouped_rate=5e5,
    depthwise_rate=1.5e5,
    bandwidth=2.2e4,
    busy_outputs=8192,
    softmax_row=0.002,
    alignment=8,
    slice_passes=1,
    fuses_concat=True,
)
# One x86 core with ONNX Runtime's blocked layout, which a Slice has to leave and enter again.
_CPU = Roofline(
    launch=1.5,
    dense_rate=5.5e4,
    grouped_rate=5e4,
    depthwise_rate=1.5e4,
    bandwidth=1e4,
    busy_outputs=1,
    softmax_row=0.15,
    alignment=16,
    slice_passes=3,
    fuses_concat=False,
)

_JETPACK6 = TargetSpec(
    name="jetpack6",
    dialect=Dialect.WEAK,
    opset=17,
    precisions=(Precision.FP16, Precision.INT8, Precision.FP32),
    cost=_ORIN,
    alignment=_ORIN.alignment,
    operators=operators.SINCE_8_6,
)
# Without VNNI, x86 adds each pair of products in 16 bits, and saturates. With 7-bit weights, no pair can.
_CPU_INT8 = Int8Kernels(unsigned=True, dense_levels=63, shares=(0.98, 0.96, *Int8Kernels.shares))
_ONNXRUNTIME = TargetSpec(
    name="onnxruntime",
    backend="ort",
    dialect=Dialect.PLAIN,
    opset=17,
    precisions=(Precision.FP32, Precision.INT8),
    cost=_CPU,
    alignment=_CPU.alignment,
    operators=None,
    # Its float and INT8 kernels have different layouts. Before opset 20, it does not fuse a GELU after a DQ.
    int8=replace(_CPU_INT8, write_floats=False, island_passes=2, opset=20),
)
# On AVX2, OpenVINO and NCNN are 4% slower with channels padded to 16.
_OPENVINO = replace(
    _ONNXRUNTIME, name="openvino", backend="openvino", cost=replace(_CPU, alignment=8), alignment=8, int8=_CPU_INT8
)
TARGETS = {
    target.name: target
    for target in (
        # TensorRT 8.5 fails on an INT8 depthwise convolution: NVIDIA/TensorRT#3385.
        replace(_JETPACK6, name="jetpack5", operators=operators.SINCE_8_5, int8=Int8Kernels(depthwise=False)),
        _JETPACK6,
        replace(_JETPACK6, name="jetpack7"),
        replace(_JETPACK6, name="tensorrt", dialect=Dialect.STRONG, opset=19),
        _ONNXRUNTIME,
        _OPENVINO,
        # Its FP16 is weakly typed: weights are stored so, and a CPU that can computes so, but for the pinned layers.
        replace(
            _OPENVINO,
            name="ncnn",
            backend="ncnn",
            dialect=Dialect.WEAK,
            precisions=(Precision.FP32, Precision.FP16),
            plain_ends=True,
        ),
    )
}


def in_one_of(dialects: Collection[Dialect], target: TargetSpec) -> TargetSpec:
    """The target itself, or else the same in TensorRT's other dialect."""
    if target.dialect in dialects:
        return target
    other = TARGETS["tensorrt"] if target.dialect is Dialect.WEAK else _JETPACK6
    return replace(target, dialect=other.dialect, opset=other.opset)


def target_named(name: str | None) -> TargetSpec:
    name = name or board_target() or _JETPACK6.name
    if name not in TARGETS:
        raise DeploykitError(f"There is no target called {name}.", f"Choose one of: {', '.join(TARGETS)}.")
    return TARGETS[name]


def backend_of(target: TargetSpec) -> Backend:
    assert target.backend is not None
    return cast(Backend, importlib.import_module(f"{__name__}.{target.backend}"))


def cpu_runtime(target: TargetSpec, model: ir.Model, converted: Mapping[str, bytes]) -> Runtime | None:
    """Returns the target's own runtime if it is one for the CPU, with one worker's share of the cores."""
    return None if target.builds_engine else backend_of(target).load(model, converted, POOLED_THREADS)
