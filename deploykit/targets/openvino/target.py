"""The target `openvino`."""

import onnx_ir as ir

from deploykit.core.checks import Check
from deploykit.core.choices import Precision, ResizeForm
from deploykit.core.record import Tensors
from deploykit.core.runtime import Runtime
from deploykit.core.signature import Signature
from deploykit.onnxkit import metadata
from deploykit.onnxkit.lowering import Dialect
from deploykit.targets.base import ConvertedFiles
from deploykit.targets.host import CPU_COST_ALIGNED_TO_8, CPU_COST_OF_NARROW_LAYERS, CPU_INT8, HostTarget
from deploykit.targets.openvino import runtime


class OpenVino(HostTarget):
    """OpenVINO's CPU plugin, which reads the graph after a conversion to OpenVINO's own format."""

    name = "openvino"
    dialect = Dialect.PLAIN
    precisions = (Precision.FP32, Precision.INT8)
    cost = CPU_COST_ALIGNED_TO_8
    resize_form = ResizeForm.GATHER_PIXELS
    pruning_cost = CPU_COST_OF_NARROW_LAYERS
    int8 = CPU_INT8
    knows_its_operators = False

    def convert(self, model: ir.Model, signature: Signature | None) -> ConvertedFiles:
        return metadata.with_metadata_files(runtime.convert(model), signature)

    def load(self, model: ir.Model, converted: ConvertedFiles, threads: int | None) -> Runtime:
        return runtime.OpenVinoRuntime(model, converted, threads)

    def audit_int8(self, model: ir.Model, converted: ConvertedFiles, feeds: Tensors) -> list[Check]:
        return [self._int8_check(model, runtime.int8_convolutions(model, converted, feeds))]
