"""The target `ncnn`."""

from collections.abc import Iterable

import onnx_ir as ir

from deploykit.core.checks import Check
from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Tensors
from deploykit.core.runtime import Runtime
from deploykit.core.signature import Signature
from deploykit.onnxkit import metadata
from deploykit.onnxkit.lowering import Dialect
from deploykit.targets.base import ConvertedFiles
from deploykit.targets.host import CPU_COST_ALIGNED_TO_8, CPU_COST_OF_NARROW_LAYERS, HostTarget
from deploykit.targets.ncnn import runtime


class Ncnn(HostTarget):
    """NCNN on a CPU, which reads the graph after pnnx has converted it."""

    name = "ncnn"
    # Its FP16 is weakly typed: a CPU that has FP16 arithmetic uses it, in all but the pinned layers.
    dialect = Dialect.WEAK
    precisions = (Precision.FP32, Precision.FP16)
    cost = CPU_COST_ALIGNED_TO_8
    pruning_cost = CPU_COST_OF_NARROW_LAYERS
    knows_its_operators = False

    def require_signature(self, signature: Signature) -> None:
        takes_the_inputs = all(
            spec.shape[:1] == (1,) and spec.dtype == "float32" and not spec.dynamic_axes for spec in signature.inputs
        )
        if signature.top_k or not takes_the_inputs:
            raise DeploykitError(
                f"The {self.name} target takes one FP32 input of a fixed size at a time, and has no TopK.",
                "Drop --batch, --dynamic, --frame, --raw-input and --top-k.",
            )

    def convert(self, model: ir.Model, signature: Signature | None) -> ConvertedFiles:
        return metadata.with_metadata_files(runtime.convert(model), signature)

    def load(self, model: ir.Model, converted: ConvertedFiles, threads: int | None) -> Runtime:
        return runtime.NcnnRuntime(model, converted, threads)

    def audit_fp16(self, model: ir.Model, converted: ConvertedFiles, inputs: Iterable[Tensors]) -> list[Check]:
        overflows = runtime.fp16_overflows(model, converted, inputs)
        if not overflows:  # Every layer is kept in FP32.
            return []
        check = Check(
            id="runtime.fp16_range",
            subject=f"the files for {self.name}",
            name="the number of FP16 tensors that overflow on a CPU with FP16",
            value=sum(overflows.values()),
            limit=0,
            compared=len(overflows),
            remedy="Export again, with --precision fp32.",
        )
        return [check]
