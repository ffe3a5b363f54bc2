"""What an export promises about its graph, beyond the outputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from deploykit.bundle.writing import MODEL
from deploykit.core.errors import listing
from deploykit.core.record import Tensors
from deploykit.core.results import Block, Check
from deploykit.core.target import TargetSpec
from deploykit.gate.checks import requirement
from deploykit.gate.samples import Expected
from deploykit.precision import audit
from deploykit.targets import backend_of


def placement(deployed: ir.Model, target: TargetSpec, in_float: Sequence[Block]) -> Check:
    """TensorRT's rules for Q/DQ hold, and INT8 does not reach these PConvs."""
    broken = audit.violations(deployed.graph, target) if target.builds_engine else []
    kept = audit.untouched_by_int8(deployed.graph, in_float)
    broken += [f"{block.name}: INT8 reaches it" for block in in_float if block.convolutions and block not in kept]
    return Check(
        id="graph.placement",
        subject=MODEL,
        name="the number of broken placement rules",
        value=len(broken),
        limit=0,
        compared=len(deployed.graph),
        remedy=listing(broken, 3),
    )


def int8_kernels(deployed: ir.Model, converted: Mapping[str, bytes], target: TargetSpec, feeds: Tensors) -> Check:
    """A runtime that finds no INT8 kernel for a layer runs it in float: slower than FP32, and without a word."""
    ran = backend_of(target).int8_convolutions(deployed, converted, feeds)
    planned = sum(map(audit.is_int8, deployed.graph))
    return Check(
        id="runtime.int8_kernels",
        subject=f"the profile of {target.name}",
        name="the number of INT8 convolutions that ran in float",
        value=planned - ran,
        limit=0,
        compared=planned,
        remedy="This CPU or this version has no INT8 kernel for them. Use --keep-float, or --precision fp32.",
    )


def fp16_range(
    deployed: ir.Model, converted: Mapping[str, bytes], target: TargetSpec, samples: Iterable[Expected]
) -> Iterator[Check]:
    """A CPU runtime's own file keeps in FP32 all that FP16 cannot hold. It yields nothing if all of it is FP32."""
    if overflows := backend_of(target).fp16_overflows(deployed, converted, (each.batch.feeds for each in samples)):
        yield Check(
            id="runtime.fp16_range",
            subject=f"the files for {target.name}",
            name="the number of FP16 tensors that overflow on a CPU with FP16",
            value=sum(overflows.values()),
            limit=0,
            compared=len(overflows),
            remedy="Export again, with --precision fp32.",
        )


def missed_budget(target: TargetSpec, remedy: str) -> Check:
    shares = target.int8.shares
    return requirement(
        "search.budget",
        "the search",
        "some plan is within the limits on the search images",
        problem=f"no plan is within the limits, down to {shares[-1]:.0%} of the work in INT8",
        remedy=remedy,
        compared=len(shares),
    )
