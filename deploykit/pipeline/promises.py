"""What an export promises about its graph, beyond the outputs."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from deploykit.bundle.writing import MODEL
from deploykit.core.errors import listing
from deploykit.core.record import Tensors
from deploykit.core.results import Block, Check
from deploykit.core.target import TargetSpec
from deploykit.precision import audit
from deploykit.targets import backend_of


def placement(deployed: ir.Model, target: TargetSpec, in_float: Sequence[Block]) -> Check:
    """TensorRT's rules for Q/DQ hold, and INT8 does not reach these PConvs."""
    broken = audit.violations(deployed.graph, target) if target.builds_engine else []
    kept = audit.untouched_by_int8(deployed.graph, in_float)
    broken += [f"{block.name}: INT8 reaches it" for block in in_float if block.convolutions and block not in kept]
    name = "the number of broken placement rules"
    return Check(subject=MODEL, name=name, value=len(broken), limit=0, remedy=listing(broken, 3))


def int8_kernels(deployed: ir.Model, converted: Mapping[str, bytes], target: TargetSpec, feeds: Tensors) -> Check:
    """A runtime that finds no INT8 kernel for a layer runs it in float: slower than FP32, and without a word."""
    ran = backend_of(target).int8_convolutions(deployed, converted, feeds)
    return Check(
        subject=f"the profile of {target.name}",
        name="the number of INT8 convolutions that ran in float",
        value=sum(map(audit.is_int8, deployed.graph)) - ran,
        limit=0,
        remedy="This CPU or this version has no INT8 kernel for them. Use --keep-float, or --precision fp32.",
    )


def missed_budget(target: TargetSpec) -> Check:
    shares = target.int8.shares
    return Check(
        subject="the search",
        name=f"the number of plans that miss the budget, down to {shares[-1]:.0%} of the work in INT8,",
        value=len(shares),
        limit=len(shares) - 1,
        remedy=f"INT8 does not suit this model. Use --precision {target.precisions[0]}.",
    )
