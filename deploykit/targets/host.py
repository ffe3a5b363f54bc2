"""The kind of target whose runtime is a library on the CPU, so that the gate can run the real thing."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from deploykit.core.checks import Check
from deploykit.core.runtime import Runtime
from deploykit.core.signature import Signature
from deploykit.onnxkit.audit import is_int8
from deploykit.targets.base import ConvertedFiles, Int8Support, Target, quoted
from deploykit.targets.costs import Roofline

# One x86 core with ONNX Runtime's blocked layout, which a Slice has to leave and enter again.
CPU_COST = Roofline(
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


# On AVX2, OpenVINO and NCNN are 4% slower with channels padded to 16.
CPU_COST_ALIGNED_TO_8 = replace(CPU_COST, alignment=8)
# But their narrow layers run far below the peak, and with AVX-512 a multiple of 8 gains nothing. These constants were
# fitted to their times for five pruned graphs of one detector, on a CPU with AVX-512.
CPU_COST_OF_NARROW_LAYERS = replace(CPU_COST, launch=8, bandwidth=3e3)
CPU_INT8 = Int8Support(
    unsigned=True,
    counts_reformats=False,
    # Without VNNI, x86 adds each pair of products in 16 bits, and saturates. With 7-bit weights, no pair can.
    largest_dense_weight=63,
    # A float layer among integer ones costs a CPU much, so the search starts nearer to full INT8.
    shares=(0.98, 0.96, *Int8Support.shares),
    # Those first plans lie near the limits on agreement, where a narrow pass on `train` may fail on other images.
    search_margin=0.85,
    # So near to full INT8, only the very worst layers can stay in float, and a few images show which those are.
    remeasured_share=0,
)


class HostTarget(Target):
    """A target that runs on the machine that exports. A subclass writes `load`, and `convert` if it needs to."""

    @abstractmethod
    def load(self, model: ir.Model, converted: ConvertedFiles, threads: int | None) -> Runtime:
        """Loads an exported graph. `converted` is what `convert` made of it."""

    def next_step(self, folder: Path, signature: Signature) -> str:
        if signature.preprocessing is None:  # Nothing says how to feed it images.
            return f"deploykit bench {quoted(folder)}"
        return f"deploykit predict {quoted(folder)} IMAGES"

    def _int8_check(self, model: ir.Model, ran_in_int8: int) -> Check:
        """Returns the check for `audit_int8`. A runtime with no INT8 kernel for a layer silently runs it in float."""
        planned = sum(map(is_int8, model.graph))
        return Check(
            id="runtime.int8_kernels",
            subject=f"the profile of {self.name}",
            name="the number of INT8 convolutions that ran in float",
            value=planned - ran_in_int8,
            limit=0,
            compared=planned,
            remedy="This CPU or this version has no INT8 kernel for them. Use --keep-float, or --precision fp32.",
        )
