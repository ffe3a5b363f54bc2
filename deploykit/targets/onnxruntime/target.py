"""The target `onnxruntime`."""

from dataclasses import replace

import onnx_ir as ir

from deploykit.core.checks import Check
from deploykit.core.choices import Precision, ResizeForm
from deploykit.core.record import Tensors
from deploykit.core.runtime import Runtime
from deploykit.onnxkit.lowering import Dialect
from deploykit.targets.base import ConvertedFiles
from deploykit.targets.host import CPU_COST, CPU_INT8, HostTarget
from deploykit.targets.onnxruntime import runtime


class OnnxRuntime(HostTarget):
    """ONNX Runtime's CPU provider, which reads model.onnx as it is."""

    name = "onnxruntime"
    dialect = Dialect.PLAIN
    precisions = (Precision.FP32, Precision.INT8)
    cost = CPU_COST
    resize_form = ResizeForm.GATHER_ROWS
    int8 = replace(
        CPU_INT8,
        has_float_outputs=False,
        fallback_copies=2,  # Its float and its INT8 convolutions use different memory layouts.
        opset=20,  # Before opset 20, it does not fuse a GELU that follows a DQ.
    )

    def load(self, model: ir.Model, converted: ConvertedFiles, threads: int | None) -> Runtime:
        return runtime.on_cpu(model, threads)

    def audit_int8(self, model: ir.Model, converted: ConvertedFiles, feeds: Tensors) -> list[Check]:
        return [self._int8_check(model, runtime.int8_convolutions(model, feeds))]
