"""The stages of an export, in order. A stage that an export does not need, such as `Quantize` in FP16, is skipped."""

from deploykit.passes.for_target import AuditPrecision, CheckSupport, Convert, Lower
from deploykit.passes.prune.stages import Prune
from deploykit.passes.quantize.stages import KeepQuantization, PlanFp16, Quantize
from deploykit.passes.rewrite.stages import Legalize, Rewrite
from deploykit.passes.stage import Job, Stage

STAGES: list[type[Stage]] = [
    Rewrite,
    CheckSupport,
    Prune,
    PlanFp16,
    Quantize,
    Lower,
    Convert,
    AuditPrecision,
]

# A file that comes with Q/DQ nodes keeps them, since the model may have been trained for those very scales.
STAGES_WHEN_QUANTIZED: list[type[Stage]] = [
    Legalize,
    CheckSupport,
    KeepQuantization,
    Lower,
    Convert,
]


def stages_for(job: Job, *, is_quantized: bool) -> list[Stage]:
    stages = (stage(job) for stage in (STAGES_WHEN_QUANTIZED if is_quantized else STAGES))
    return [stage for stage in stages if stage.is_needed()]
